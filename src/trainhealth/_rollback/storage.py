"""Where the tensors of snapshots are kept: in host memory, or in files of this process's own."""

import contextlib
import glob
import itertools
import os
import shutil
import socket
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch

from .._fs import OWNER_ONLY, replacing
from .._text import printable
from .._values.transfer import TRANSPORTS

#: By their place in the state.
Tensors: TypeAlias = dict[tuple[Any, ...], torch.Tensor]

#: Training needs memory too, and torch rounds pinned blocks up to a power of two.
_SHARE_OF_MEMORY = 0.5
_SHARE_OF_DISK = 0.9


class Copies(Protocol):
    """They take up room for as long as this object lives."""

    def exists(self) -> bool: ...

    def read(self) -> Tensors: ...


class Storage(Protocol):
    #: Complete "They do not fit in ..." and stand after it.
    place: str
    remedy: str

    def room(self) -> float:
        """The bytes that this process may use, if the others on its machine use as many."""

    def keep(self, tensors: Tensors, spare: Copies | None) -> Copies: ...

    def before_change(self) -> None:
        """Is called before the tensors that `keep` was given are next written to."""

    def close(self) -> None: ...


class _InMemory:
    def __init__(self, tensors: Tensors, streams: list[Any]) -> None:
        self.tensors, self._streams = tensors, streams

    def exists(self) -> bool:
        return True

    def read(self) -> Tensors:
        for stream in self._streams:
            stream.synchronize()
        return self.tensors


class HostMemory:
    """From a GPU, weights and optimizer state travel on a side stream, during the next passes.

    Only the next update waits for them. Everything else may change sooner, and is copied in order.
    """

    place = "host memory"
    remedy = "Keep them on a disk with Rollback(directory=...)."

    def __init__(self) -> None:
        self._side_streams: dict[torch.device, Any] = {}
        #: Held so that their memory is not handed out again while a side stream reads it.
        self._in_flight: list[torch.Tensor] = []

    def room(self) -> float:
        return _SHARE_OF_MEMORY * _available_memory() / _local_processes()

    def keep(self, tensors: Tensors, spare: Copies | None) -> Copies:
        old = spare.tensors if isinstance(spare, _InMemory) else {}
        copies = {path: _host_twin(it, old.get(path)) for path, it in tensors.items()}
        overlapped: dict[torch.device, list[tuple[Any, ...]]] = {}
        for path, tensor in tensors.items():
            if tensor.is_cuda:
                overlapped.setdefault(tensor.device, [])
            if tensor.is_cuda and path[0] in ("parameters", "optimizers"):
                overlapped[tensor.device].append(path)
            else:
                copies[path].copy_(tensor, non_blocking=tensor.is_cuda)
        for device, paths in overlapped.items():
            if device not in self._side_streams:
                self._side_streams[device] = torch.cuda.Stream(device)
            self._side_streams[device].wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(self._side_streams[device]):
                for path in paths:
                    copies[path].copy_(tensors[path], non_blocking=True)
                    self._in_flight.append(tensors[path])
        return _InMemory(copies, [self._side_streams[device] for device in overlapped])

    def before_change(self) -> None:
        if self._in_flight:
            for device, stream in self._side_streams.items():
                torch.cuda.current_stream(device).wait_stream(stream)
            self._in_flight = []

    def close(self) -> None:
        self.before_change()


def _host_twin(tensor: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    """Memory that was used before has no page faults left to pay, and need not be pinned again."""
    if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
        return old
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    with torch.inference_mode(False):
        if is_plain and (transport := TRANSPORTS.get(tensor.device.type)):
            return transport.allocate(tuple(tensor.shape), tensor.dtype)
        return torch.empty_like(tensor, device="cpu") if is_plain else tensor.to("cpu", copy=True)


def _available_memory() -> float:
    """By the tightest limit that Linux shows: the machine's, a container's, or `ulimit -v`."""
    limits = [float("inf")]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError, StopIteration):
        limits.append(_figure("/proc/meminfo", "MemAvailable:") * 1024)
    cgroups = [("memory.max", "memory.stat", "anon ")]
    cgroups += [("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss ")]
    for limit, usage, label in cgroups:
        with contextlib.suppress(OSError, ValueError, StopIteration):
            most = int(Path("/sys/fs/cgroup", limit).read_text())
            limits.append(most - _figure(f"/sys/fs/cgroup/{usage}", label))
    with contextlib.suppress(OSError, ValueError, StopIteration):
        most = _figure("/proc/self/limits", "Max address space")
        limits.append(most - _figure("/proc/self/status", "VmSize:") * 1024)
    return min(limits)


def _figure(path: str, label: str) -> int:
    line = next(it for it in Path(path).read_text().splitlines() if it.startswith(label))
    return int(line.removeprefix(label).split()[0])


def _local_processes() -> int:
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdigit() and int(count) else 1


class _InFile:
    def __init__(self, path: str, tensors: Tensors) -> None:
        self._path, self._keys = path, list(tensors)
        with replacing(path, OWNER_ONLY) as file:
            torch.save(list(tensors.values()), file)
        weakref.finalize(self, _remove, path, os.getpid())

    def exists(self) -> bool:
        """Scratch disks are swept while jobs run."""
        return os.path.isfile(self._path)

    def read(self) -> Tensors:
        tensors = torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)
        return dict(zip(self._keys, tensors, strict=True))


class Directory:
    """Each process has a folder of its own, so that ranks and jobs can share the directory.

    It holds a lock on that folder. One whose lock is free was left by a killed run, and is removed.
    """

    remedy = "Free some space, or give Rollback another directory."

    def __init__(self, parent: str) -> None:
        self.place = f"'{printable(parent)}'"
        try:
            os.makedirs(parent, exist_ok=True)
            self._folder = tempfile.mkdtemp(prefix=_prefix(), dir=os.path.abspath(parent))
        except OSError as error:
            error.add_note("Rollback's `directory` must be a directory that can be written to.")
            raise
        _remove_abandoned(parent)
        self._numbers = itertools.count()
        draft = os.path.join(self._folder, "unlocked")
        self._lock = open(draft, "wb")  # noqa: SIM115
        if _try_lock(self._lock):  # only then may others find it
            os.rename(draft, os.path.join(self._folder, "lock"))
        self._finalizer = weakref.finalize(self, _remove, self._folder, os.getpid(), self._lock)

    def room(self) -> float:
        return _SHARE_OF_DISK * shutil.disk_usage(self._folder).free / _local_processes()

    def keep(self, tensors: Tensors, spare: Copies | None) -> Copies:
        return _InFile(os.path.join(self._folder, f"{next(self._numbers)}.pt"), tensors)

    def before_change(self) -> None:
        pass

    def close(self) -> None:
        self._finalizer()


def _prefix() -> str:
    """With the host's name, since some cluster file systems show a lock to one host only."""
    return f"snapshots-{socket.gethostname()}@"


def _try_lock(file: Any) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_abandoned(parent: str) -> None:
    for lock in Path(parent).glob(f"{glob.escape(_prefix())}*/lock"):
        with contextlib.suppress(OSError), lock.open("ab") as file:
            if _try_lock(file):
                shutil.rmtree(lock.parent)


def _remove(path: str, owner: int, lock: Any = None) -> None:
    if os.getpid() != owner:  # a forked worker's copy
        return
    if lock:
        lock.close()
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)
