"""Local paths and fsspec URLs, and replacing a file atomically."""

import contextlib
import errno
import io
import os
import re
import stat
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO, TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]

#: The mode of files that hold training data or weights.
OWNER_ONLY = 0o600

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# These show an object only once its upload is complete, and have no directories to create.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az", "oss"})
#: How long a save waits for a reader to close the file, where that is in the way.
_READER_SECONDS = 5.0


def local_path(path: StrPath) -> str | None:
    """The path on this machine, or None for a remote URL."""
    text = os.fsdecode(path)
    if text.startswith("file://"):
        return text.removeprefix("file://")
    return None if _URL.match(text) else text


def remote_filesystem(url: StrPath) -> tuple[Any, str]:
    """The fsspec file system for a URL, and the path within it."""
    from fsspec.core import url_to_fs  # slow to import, and most runs are local

    filesystem, path = url_to_fs(os.fsdecode(url))
    return filesystem, path


def replacing(path: StrPath, max_mode: int = 0o7777) -> contextlib.AbstractContextManager[BinaryIO]:
    """Yield a binary file that takes the place of `path`, a local path or an fsspec URL.

    When the block ends, the new content is on stable storage. If it raises, the old file is
    untouched and nothing is left beside it. Missing directories are created, a symbolic link is
    followed, and the old file's permissions are kept. A local file never has a permission that
    `max_mode` lacks, not even while it is written.
    """
    local = local_path(path)
    return _replacing_remote(path) if local is None else _replacing_local(local, max_mode)


@contextlib.contextmanager
def _replacing_local(path: str, max_mode: int) -> Iterator[BinaryIO]:
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if not os.path.basename(path) or (old and not stat.S_ISREG(old.st_mode)):
        # A pipe or a device must stay what it is, and for a directory `open` has the right error.
        with open(path, "wb") as file:
            yield file
        return

    target = os.path.realpath(path)
    directory = os.path.dirname(target)
    _make_directory(directory)
    draft = os.path.join(directory, _draft_name())
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o666 & max_mode)) as file:
            if old:
                _inherit_access(draft, old, max_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, draft):
            raise OSError(error.errno, error.strerror, path) from error  # the name the user knows
        raise
    _sync_directory(directory)


def _replace(draft: str, target: str) -> None:
    """Rename a file over another, with retries.

    Windows refuses while a reader, an indexer or a virus scanner has either file open. So does a
    Windows share that is mounted elsewhere.
    """
    deadline, pause = time.monotonic() + _READER_SECONDS, 0.005
    while True:
        try:
            return os.replace(draft, target)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.25)


def _draft_name() -> str:
    # Not derived from the target's name, which may be as long as names get, or hold "tfevents".
    return f".trainhealth-{os.urandom(8).hex()}.tmp"


def _inherit_access(path: str, old: os.stat_result, max_mode: int) -> None:
    """Copy owner and mode, as far as this user and this file system are allowed to."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with contextlib.suppress(OSError):
        os.chmod(path, old.st_mode & max_mode)


def _make_directory(directory: str) -> None:
    parent = os.path.dirname(directory)
    if parent != directory and not os.path.isdir(directory):
        _make_directory(parent)
        os.makedirs(directory, exist_ok=True)
        _sync_directory(parent)


def _sync_directory(directory: str) -> None:
    """Make a new name survive a power cut. Windows and some network file systems cannot."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _replacing_remote(url: StrPath) -> Iterator[BinaryIO]:
    filesystem, path = remote_filesystem(url)
    buffer = io.BytesIO()
    yield buffer

    protocol = filesystem.protocol
    if _OBJECT_STORES.intersection([protocol] if isinstance(protocol, str) else protocol):
        filesystem.pipe_file(path, buffer.getvalue())
        return
    directory, separator, _ = path.rpartition("/")
    if directory:
        filesystem.makedirs(directory, exist_ok=True)
    draft = directory + separator + _draft_name()
    try:
        filesystem.pipe_file(draft, buffer.getvalue())
        _move(filesystem, draft, path)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(draft)
        raise


def _move(filesystem: Any, source: str, target: str) -> None:
    from fsspec import AbstractFileSystem

    if getattr(filesystem.mv, "__func__", None) is AbstractFileSystem.mv:
        # The same two steps, but the inherited method would read "run[1]" as a pattern.
        filesystem.cp_file(source, target)
        filesystem.rm_file(source)
    else:
        filesystem.mv(source, target)
