"""The files at or under a path, on this machine, at an fsspec URL or in a pipe."""

import contextlib
import errno
import gzip
import os
import re
import stat
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, cast

from .._events.records import starts_with_record
from .._fs import local_path, remote_filesystem
from .._text import printable

#: A JSON document is held in memory, and so is any JSON that is repaired.
MAX_TEXT_BYTES = 256 * 2**20
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
STANDARD_INPUT = "-"
_GZIP_SIGNATURE = b"\x1f\x8b"
_SCRATCH_IN_MEMORY_BYTES = 2**20


class InputError(Exception):
    """Input that cannot be used. The message names the cause, and is shown without a traceback."""


def explain(error: Exception) -> str:
    """The cause, on one line and without the name of the file."""
    if isinstance(error, MemoryError):
        return "out of memory"
    return printable((isinstance(error, OSError) and error.strerror) or str(error) or repr(error))


class ScratchError(Exception):
    """The temporary folder has failed. Values are lost, so no run may get a verdict."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(
            f"cannot keep the values in a temporary file: {explain(cause)}. "
            "Set TMPDIR to a folder with room."
        )


class Scratch(tempfile.SpooledTemporaryFile[bytes]):
    """A temporary file for series or a pipe. Its errors are kept apart from those of the logs."""

    def __init__(self) -> None:
        super().__init__(_SCRATCH_IN_MEMORY_BYTES)

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise ScratchError(error) from error

    def seek(self, *arguments: Any) -> int:
        try:
            return super().seek(*arguments)  # writes what was buffered
        except OSError as error:
            raise ScratchError(error) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@dataclass(frozen=True, slots=True)
class File:
    path: str
    size: int
    #: Differs after the file has been written to.
    version: object
    #: Whether the user named the file itself, and not a directory above it.
    named: bool
    open: Callable[[], contextlib.AbstractContextManager[BinaryIO]]
    #: Whether nothing more can come, as when a pipe has closed.
    has_ended: bool = False

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def holds_events(self) -> bool:
        """Whether it is an event file: by its name or, if the user named it, by its content."""
        if "tfevents" in self.name:
            return True
        if not self.named:
            return False
        with self.open() as stream:
            return starts_with_record(stream.read(64))

    @contextlib.contextmanager
    def open_unpacked(self) -> Iterator["Unpacked"]:
        with self.open() as stream:
            try:
                yield Unpacked(stream)
            except (gzip.BadGzipFile, zlib.error) as error:
                raise InputError(f"its compressed data is damaged: {error}") from None

    def read_whole(self) -> bytes:
        check_fits_memory(self.size)
        with self.open() as stream:
            return stream.read()


class Unpacked:
    """Reads a file, and decompresses it if it is gzipped."""

    def __init__(self, stream: BinaryIO) -> None:
        self.is_packed = stream.read(2) == _GZIP_SIGNATURE
        #: Whether a read has found that the compressed data is cut off.
        self.is_cut = False
        stream.seek(0)
        packed = gzip.GzipFile(fileobj=stream, mode="rb") if self.is_packed else None
        self.seek = (packed or stream).seek
        # Gzip's own `read` would lose what the file holds before it is cut off.
        self._read_some = packed.read1 if packed else stream.read

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or as many as there are."""
        data = b""
        try:
            while len(data) < size and (more := self._read_some(size - len(data))):
                data += more
        except EOFError:
            self.is_cut = True
        return data


def check_fits_memory(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"the limit for JSON that is held in memory is {MAX_TEXT_BYTES >> 20} MiB")


class Pipe:
    """Standard input or a named pipe, which a thread copies to a temporary file as it comes."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = 0
        self._error: OSError | ScratchError | None = None
        self._copy = Scratch()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._take_in, daemon=True)
        self._thread.start()

    @staticmethod
    def is_at(path: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return path == STANDARD_INPUT or stat.S_ISFIFO(os.stat(path).st_mode)
        return False

    def file(self, *, wait: bool) -> File:
        """The input so far, once there is some. With `wait`, all of the input."""
        self._thread.join(None if wait else 0.1)
        while not self._size and self._thread.is_alive():
            self._thread.join(0.1)
        has_ended = not self._thread.is_alive()
        if self._error:
            raise self._error
        name = "standard input" if self._path == STANDARD_INPUT else self._path
        return File(name, self._size, self._size, True, self._opened, has_ended)

    def close(self) -> None:
        with self._lock:
            self._copy.close()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._lock:
            self._copy.seek(0)
            yield cast(BinaryIO, self._copy)

    def _take_in(self) -> None:
        try:
            if self._path == STANDARD_INPUT:
                # Python cannot exit while a thread waits in a buffered read.
                self._copy_all(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
            else:
                with open(self._path, "rb", buffering=0) as source:
                    self._copy_all(source)
        except (OSError, ScratchError) as error:
            self._error = error

    def _copy_all(self, source: Any) -> None:
        while data := source.read(2**20):
            with self._lock:
                if self._copy.closed:
                    return
                self._copy.seek(self._size)
                self._size += self._copy.write(data)


def files_at(path: str, on_error: Callable[[OSError], None]) -> list[File]:
    """The file that `path` names, or those under it that are not hidden, in natural order.

    What goes wrong with `path` itself is raised, and what goes wrong under it goes to `on_error`.
    """
    local = local_path(path)
    if local is None:
        files = _remote_files(path)
    elif stat.S_ISDIR((status := os.stat(local)).st_mode):
        files = list(_walk(os.path.normpath(local), on_error))
    elif stat.S_ISREG(status.st_mode):
        files = [_local_file(os.path.normpath(local), status, named=True)]
    else:
        raise InputError("it is a pipe or a device: save its content to a file first")
    return sorted(files, key=lambda file: natural_order(file.path))


def natural_order(path: str) -> list[str]:
    """A key that puts `run9` before `run10`."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path).split(os.sep)


def _local_file(path: str, status: os.stat_result, *, named: bool) -> File:
    version = status.st_size, status.st_mtime_ns
    return File(path, status.st_size, version, named, lambda: open(path, "rb"))


def _walk(top: str, on_error: Callable[[OSError], None]) -> Iterator[File]:
    seen = set()  # links such as `latest` lead to a run a second time, or in a circle
    for directory, children, names in os.walk(top, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(directory)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(
            (child for child in children if not child.startswith(".")),
            key=lambda child: os.path.islink(os.path.join(directory, child)),
        )
        for path in (os.path.join(directory, name) for name in names if not name.startswith(".")):
            try:
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    yield _local_file(os.path.normpath(path), status, named=False)
            except FileNotFoundError:
                continue  # a dangling link, or a file that a live run has just removed
            except OSError as error:
                on_error(error)


def _remote_files(url: str) -> list[File]:
    with _remote_errors():
        filesystem, top = remote_filesystem(url)
        filesystem.invalidate_cache()
        found = filesystem.find(top, detail=True)
    if not found:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)

    @contextlib.contextmanager
    def opened(path: str) -> Iterator[BinaryIO]:
        with _remote_errors(), filesystem.open(path, "rb") as stream:
            yield stream

    top = top.rstrip("/")
    return [
        File(url.rstrip("/") + below, info["size"], info, not below, partial(opened, path))
        for path, info in found.items()
        if "/." not in (below := path.removeprefix(top))
    ]


@contextlib.contextmanager
def _remote_errors() -> Iterator[None]:
    """Turn any store's own exceptions, as for a missing driver or credentials, into ours."""
    try:
        yield
    except (InputError, ScratchError, MemoryError):
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from error
