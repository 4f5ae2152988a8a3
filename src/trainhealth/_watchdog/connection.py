"""How the ranks exchange a few bytes: over gloo connections of their own, or through the store.

Neither way touches a GPU, whatever the job's backend, and a rank that is out of step cannot pair a
vote with a gradient all-reduce. A failure or a time-out is a `RuntimeError`.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._log import log
from .._rules.streak import name_ranks
from .._values.tensors import explain

#: Once all ranks are there. A firewall that drops packets must not cost the job's whole time-out.
_CONNECT_TIMEOUT = timedelta(seconds=20)
#: gloo tries each connection this many times.
_CONNECT_ATTEMPTS = 4


class RankConnection(Protocol):
    def all_gather(self, data: bytes) -> list[bytes]:
        """Everyone's data, in the order of the ranks."""

    def lost(self) -> list[int]:
        """The ranks, within the group, that are known to be gone. Waits for nobody."""


def connect(
    store: Any, rank: int, ranks: Sequence[int], size: int, timeout: timedelta
) -> RankConnection:
    """Collective: all ranks choose alike. `ranks` are the group's, and each sends `size` bytes.

    Many clusters are set up for NCCL alone. The store is reachable even there: NCCL began with it.
    """
    through_store = StoreConnection(store, rank, len(ranks), timeout)
    patience = min(timeout, _CONNECT_TIMEOUT)
    # First alone, which shows a wrong interface without making the others wait for this rank.
    for gloo_store, place, count in [(None, 0, 1), (store, rank, len(ranks))]:
        try:
            gloo, cause = GlooConnection(gloo_store, place, count, size, patience), ""
        except Exception as error:  # torch may also have been built without gloo
            cause = explain(error)
        slack = _CONNECT_ATTEMPTS * patience if gloo_store else timedelta()
        causes = through_store.all_gather(cause.encode(), slack)
        if failed := [member for member, cause in zip(ranks, causes, strict=True) if cause]:
            if rank == 0:
                log.warning(
                    "The watchdog could not open gloo connections on %s, because %s. The ranks "
                    "vote through the job's store instead, which is slower. To use gloo, set "
                    "GLOO_SOCKET_IFNAME to an interface on which they reach each other.",
                    name_ranks(failed),
                    next(filter(None, causes)).decode(),
                )
            return through_store
    gloo.set_timeout(timeout)
    return gloo


class GlooConnection:
    """Connects the ranks through gloo. `dist.new_group` would need non-members to take part."""

    def __init__(self, store: Any, rank: int, count: int, size: int, timeout: timedelta) -> None:
        c10d: Any = dist
        self._gloo = c10d.ProcessGroupGloo(store or c10d.HashStore(), rank, count, timeout)
        self._peers = [peer for peer in range(count) if peer != rank]
        self._mine, self._everyone = bytearray(size), bytearray(size * count)
        self._tensors = [_as_tensors(self._everyone, size)], _as_tensors(self._mine, size)
        self._options = c10d.distributed_c10d.AllgatherOptions()
        self._probes: list[object] = []
        self.set_timeout(timeout)
        self.all_gather(bytes(size))  # gloo can be told to connect only when it must

    def set_timeout(self, timeout: timedelta) -> None:
        self._options.timeout = timeout

    def all_gather(self, data: bytes) -> list[bytes]:
        self._mine[:] = data
        # Kept, so that gloo's thread is never the one to release a tensor. That takes the GIL,
        # and asking for it while the interpreter exits aborts the process.
        self._work = self._gloo.allgather(*self._tensors, self._options)
        self._work.wait()
        everyone = bytes(self._everyone)
        return [everyone[at : at + len(data)] for at in range(0, len(everyone), len(data))]

    def lost(self) -> list[int]:
        """Asking for a message that never comes is harmless, and fails on a closed connection."""
        lost = []
        for peer in self._peers:
            try:
                self._probes.append(self._gloo.recv(self._tensors[1], peer, 0))
            except RuntimeError:
                lost.append(peer)
        return lost


class StoreConnection:
    """Connects the ranks through the job's store, at five or six requests a rank."""

    def __init__(self, store: Any, rank: int, count: int, timeout: timedelta) -> None:
        self._store = store
        self._rank = rank
        self._count = count
        self._timeout = timeout
        self._round = 0

    def all_gather(self, data: bytes, slack: timedelta = timedelta()) -> list[bytes]:
        self._round += 1
        lines, written, read = (f"{self._round}/{name}" for name in ("lines", "written", "read"))
        self._store.append(lines, f"{self._rank}:{data.hex()}\n")
        self._count_in(written)
        self._store.wait([f"{written}/all"], self._timeout + slack)
        by_rank = dict(line.split(":") for line in self._store.get(lines).decode().split())
        self._count_in(read)
        if self._rank == 0:  # which may be the store's host, and must not exit before they are done
            self._store.wait([f"{read}/all"], self._timeout)
            for key in (lines, written, read, f"{written}/all", f"{read}/all"):
                self._store.delete_key(key)
        return [bytes.fromhex(by_rank[str(rank)]) for rank in range(self._count)]

    def lost(self) -> list[int]:
        return []

    def _count_in(self, key: str) -> None:
        if self._store.add(key, 1) == self._count:
            self._store.set(f"{key}/all", "1")


def _as_tensors(memory: bytearray, size: int) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # or gloo's thread could not write to them
        return list(torch.frombuffer(memory, dtype=torch.uint8).split(size))
