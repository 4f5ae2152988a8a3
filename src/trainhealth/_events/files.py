"""The event files of one run directory, local or remote."""

import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .._fs import local_path, remote_filesystem, replacing
from .encode import file_header

_serial = itertools.count()


class EventFile:
    """The event file that a run appends to. This base class discards what it is given."""

    path: str | None = None
    #: How many bytes of a batch that failed are known to be stored.
    stored = 0

    @property
    def held(self) -> int:
        """How many bytes it keeps in memory, to send them again with the next batch."""
        return 0

    def append(self, batch: bytes) -> None:
        """Store a batch of whole records. If this raises, the next call must bring the same."""

    def release(self) -> None:
        """Forget what is held, at the price of a new file."""


class FileNames:
    """Names a writer's files alike in all its runs, so that it can recognize them later."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix
        self.renew()

    def renew(self) -> None:
        """Choose a name ending that no file has yet."""
        # Readers go through files in name order, hence the padding.
        self._ending = f".{socket.gethostname()}.{os.getpid()}.{next(_serial):06}{self._suffix}"
        self._earliest = self.new()

    def new(self) -> str:
        return f"events.out.tfevents.{int(time.time()):010}{self._ending}"

    def is_ours(self, name: str) -> bool:
        # A restarted container has the same host name and process id.
        return name.endswith(self._ending) and name >= self._earliest


class LocalFile(EventFile):
    """One growing file, and its successors if it is deleted or changed by someone else.

    A partial record followed by another makes TensorBoard lose the rest of the file, and so does
    truncating it. So a batch that failed midway is completed where it stopped.

    The file is opened for each batch. That notices a deletion, holds no descriptor for a fork to
    inherit or 2,000 runs to exhaust, and brings out errors that NFS reports only at close.
    """

    def __init__(
        self,
        directory: str,
        names: FileNames,
        purge_step: int | None,
        on_loss: Callable[[str], None],
        *,
        resumes: bool,
    ) -> None:
        """With `resumes`, append to the writer's file in this directory, if it has one."""
        self._directory = directory
        self._names = names
        self._resumes = resumes
        self._purge_step = purge_step
        self._on_loss = on_loss
        self._header = b""  # until it has been written
        self._size = 0  # after the last whole batch

    def append(self, batch: bytes) -> None:
        if self._resumes:
            self._resume()
        if self.path is not None:
            if self._continue(self.path, batch):
                return
            self._on_loss(self.path)
            self._names.renew()  # a server that has read a name does not read it again
            self.path = None
        self._header, self._size, self.stored = file_header(self._purge_step), 0, 0
        self.path = self._create()
        if not self._continue(self.path, batch):
            raise OSError(f"{self.path} vanished as soon as it was made")

    def _resume(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._directory) as files:
            for file in files:
                if self._names.is_ours(file.name):
                    self.path, self._size = file.path, file.stat().st_size
        self._resumes = False

    def _create(self) -> str:
        os.makedirs(self._directory, exist_ok=True)
        while True:
            path = Path(self._directory, self._names.new())
            try:
                path.touch(exist_ok=False)
            except FileExistsError:  # containers can share a host name and a process id
                self._names.renew()
            else:
                return str(path)

    def _continue(self, path: str, batch: bytes) -> bool:
        """Write what is missing of the batch. False if the file is not as we left it."""
        data = self._header + batch
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0))
        except (FileNotFoundError, NotADirectoryError):
            return False
        try:
            done = os.fstat(descriptor).st_size - self._size
            if not 0 <= done <= len(data) or (done and not self._holds(descriptor, data[:done])):
                return False
            while done < len(data):
                self.stored = max(0, done - len(self._header))
                done += os.write(descriptor, memoryview(data)[done:])
        finally:
            os.close(descriptor)
        self._size += len(data)
        self._header, self._purge_step, self.stored = b"", None, 0
        return True

    def _holds(self, descriptor: int, expected: bytes) -> bool:
        os.lseek(descriptor, self._size, os.SEEK_SET)
        return os.read(descriptor, len(expected)) == expected


class RemoteFile(EventFile):
    """An object that grows by being uploaded again, since an object store cannot append.

    An object for each batch would make thousands a day. TensorBoard keeps each one open, and
    silently leaves out those past its limit of descriptors. Merging them later does not help:
    a running TensorBoard erases a tag's later points when it reads the earlier ones again.
    """

    def __init__(self, url: str, names: FileNames, purge_step: int | None) -> None:
        self._url = url
        self._names = names
        self._purge_step = purge_step
        self._content = b""
        self._name: str | None = None  # kept for a retry, in case the failed upload did arrive

    @property
    def held(self) -> int:
        return len(self._content)

    def release(self) -> None:
        self._content = b""

    def append(self, batch: bytes) -> None:
        if not (self.path and self._content and self._extend(self.path, batch)):
            self.release()
            self._create(batch)

    def _extend(self, url: str, batch: bytes) -> bool:
        """Upload the object again with `batch`. False if that fails, or is forbidden."""
        content = self._content + batch
        try:
            with replacing(url) as file:
                file.write(content)
        except Exception:  # remote file systems raise their own kinds
            if _remote_size(url) != len(content):  # or only the answer was lost
                return False
        self._content = content
        return True

    def _create(self, batch: bytes) -> None:
        filesystem, directory = remote_filesystem(self._url)
        if self._name is None:
            self._names.renew()
            self._name = self._names.new()
        path = f"{directory.rstrip('/')}/{self._name}"
        data = file_header(self._purge_step) + batch
        try:
            filesystem.pipe_file(path, data)
        except FileNotFoundError:  # SFTP and the like have real directories
            top = directory[: f"{directory}/".index("/", 1)]
            if not filesystem.exists(top):  # `makedirs` would go so far as to create a bucket
                raise
            filesystem.makedirs(directory, exist_ok=True)
            filesystem.pipe_file(path, data)
        self.path, self._content = f"{self._url.rstrip('/')}/{self._name}", data
        self._name = self._purge_step = None


def _remote_size(url: str) -> int | None:
    with suppress(Exception):
        filesystem, path = remote_filesystem(url)
        filesystem.invalidate_cache(path)
        return int(filesystem.size(path))
    return None


def existing_files(directory: str) -> Iterator[BinaryIO]:
    """Open the event files of one run, one after the other, in the order of reading."""
    if (local := local_path(directory)) is not None:
        for entry in sorted(filter(Path.is_file, Path(local).glob("*tfevents*"))):
            with entry.open("rb") as file:
                yield file
        return
    filesystem, path = remote_filesystem(directory)
    for name in sorted(filesystem.find(path, maxdepth=1)):
        if "tfevents" in name.rpartition("/")[2]:
            with filesystem.open(name, "rb") as file:
                yield file
