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
import zipfile
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch

from .._fs import OWNER_ONLY, StrPath, replacing
from .._model.ranks import Ranks
from .._text import printable
from .._values.transfer import TRANSPORTS

#: By their place in the state.
Tensors: TypeAlias = dict[tuple[Any, ...], torch.Tensor]

#: Training needs memory too.
_SHARE_OF_MEMORY = 0.5
_SHARE_OF_DISK = 0.9
#: How torchrun, Slurm and Open MPI say how many processes they have started on this host.
_LOCAL_SIZES = "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"
#: For each version of cgroups: its controller's name and folder, the limit's file, and the entry of
#: memory.stat for what cannot be reclaimed.
_CGROUPS = ("", "memory.max", "anon "), ("memory", "memory.limit_in_bytes", "total_rss ")


class Copies(Protocol):
    """Copies of tensors, which take up room for as long as this object lives."""

    def exists(self) -> bool: ...

    def is_intact(self) -> bool: ...

    def read(self) -> Tensors: ...


class Storage(Protocol):
    #: Complete "They do not fit in ..." and stand after it.
    place: str
    remedy: str

    def room(self) -> float:
        """The bytes that all processes of this job on this host may use together."""

    def size_of(self, tensor: torch.Tensor) -> int:
        """The bytes that its copy takes."""

    def keep(self, tensors: Tensors, spare: Copies | None) -> Copies: ...

    def close(self) -> None: ...


def processes_on_host(ranks: Ranks) -> int:
    """How many processes share this host's memory.

    Collective. Launchers know of processes in other groups too, but not all of them tell.
    """
    stated = (os.environ.get(name, "") for name in _LOCAL_SIZES)
    host = socket.gethostname()
    return max([ranks.share(host).count(host), *(int(size) for size in stated if size.isdecimal())])


class _InMemory:
    def __init__(self, tensors: Tensors, devices: set[torch.device]) -> None:
        self.tensors, self._devices = tensors, devices

    def exists(self) -> bool:
        return True

    is_intact = exists

    def read(self) -> Tensors:
        while self._devices:
            torch.cuda.synchronize(self._devices.pop())
        return self.tensors


class HostMemory:
    """Keeps snapshots in host memory.

    From a GPU, tensors are copied on the training stream, so no later write overtakes them.
    """

    place = "host memory"
    remedy = "Keep them on a disk with Rollback(directory=...)."

    def room(self) -> float:
        return _SHARE_OF_MEMORY * _available_memory()

    def size_of(self, tensor: torch.Tensor) -> int:
        """torch rounds a pinned block up to a power of two."""
        size = _bytes_of(tensor)
        return 1 << (size - 1).bit_length() if tensor.device.type in TRANSPORTS else size

    def keep(self, tensors: Tensors, spare: Copies | None) -> Copies:
        old = spare.tensors if isinstance(spare, _InMemory) else {}
        copies = {path: _host_twin(tensor, old.get(path)) for path, tensor in tensors.items()}
        for path, tensor in tensors.items():
            copies[path].copy_(tensor, non_blocking=tensor.is_cuda)
        return _InMemory(copies, {tensor.device for tensor in tensors.values() if tensor.is_cuda})

    def close(self) -> None:
        pass


def _bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _host_twin(tensor: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    """A host tensor to copy into: the old one, if it fits.

    Memory that was used before has no page faults left to pay, and need not be pinned again.
    """
    if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
        return old
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    with torch.inference_mode(False):
        if is_plain and (transport := TRANSPORTS.get(tensor.device.type)):
            return transport.allocate(tuple(tensor.shape), tensor.dtype)
        return torch.empty_like(tensor, device="cpu") if is_plain else tensor.to("cpu", copy=True)


def _available_memory() -> float:
    """Free bytes, by the tightest limit of the machine, a cgroup and `ulimit -v`."""
    limits = [float("inf")]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError, StopIteration):
        limits.append(_figure("/proc/meminfo", "MemAvailable:") * 1024)
    for controller, limit, usage in _CGROUPS:
        for folder in _cgroup_folders(controller):
            with contextlib.suppress(OSError, ValueError, StopIteration):
                most = int((folder / limit).read_text())
                limits.append(most - _figure(folder / "memory.stat", usage))
    with contextlib.suppress(OSError, ValueError, StopIteration):
        most = _figure("/proc/self/limits", "Max address space")
        limits.append(most - _figure("/proc/self/status", "VmSize:") * 1024)
    return min(limits)


def _cgroup_folders(controller: str) -> list[Path]:
    """The cgroups whose limits apply.

    This process's own and those above it. Slurm limits the job's, and a container the root.
    """
    root, own = Path("/sys/fs/cgroup", controller), Path()
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/")) if controller in controllers.split(",") else own
    return [root / folder for folder in (own, *own.parents)]


def _figure(path: StrPath, label: str) -> int:
    line = next(line for line in Path(path).read_text().splitlines() if line.startswith(label))
    return int(line.removeprefix(label).split()[0])


class _InFile:
    def __init__(self, path: str, tensors: Tensors) -> None:
        self._path, self._keys = path, list(tensors)
        with replacing(path, OWNER_ONLY) as file:
            torch.save(list(tensors.values()), file)
        weakref.finalize(self, _remove, path, os.getpid())

    def exists(self) -> bool:
        """Scratch disks are swept while jobs run."""
        return os.path.isfile(self._path)

    def is_intact(self) -> bool:
        try:
            with zipfile.ZipFile(self._path) as archive:  # which is what torch writes
                return archive.testzip() is None or not torch.serialization.get_crc32_options()
        except (OSError, EOFError, zipfile.BadZipFile):
            return False

    def read(self) -> Tensors:
        tensors = torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)
        return dict(zip(self._keys, tensors, strict=True))


class Directory:
    """Keeps snapshots in files, in a folder for each process, so that jobs can share a directory.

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
        return _SHARE_OF_DISK * shutil.disk_usage(self._folder).free

    def size_of(self, tensor: torch.Tensor) -> int:
        return _bytes_of(tensor)

    def keep(self, tensors: Tensors, spare: Copies | None) -> Copies:
        return _InFile(os.path.join(self._folder, f"{next(self._numbers)}.pt"), tensors)

    def close(self) -> None:
        self._finalizer()


def _prefix() -> str:
    """The start of a folder's name.

    With the host's name, since some cluster file systems show a lock to one host only.
    """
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
