"""What the ranks know of each other when collectives no longer work: notes in the job's store."""

import json
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch.distributed as dist

from .._rules.streak import name_ranks
from .distributed import timeout_of

THREAD = "trainhealth-watch"
#: The store's host may be the rank that hangs.
_STORE_SECONDS = 10.0


class Status(NamedTuple):
    """What a rank is doing. The defaults are for one that has stopped publishing."""

    text: str = "not responding: frozen, killed or cut off."
    #: The higher, the likelier it is to hold up the others.
    blame: int = 3
    #: Whether it makes no steps because it is at other work.
    is_occupied: bool = False
    #: The share of its recent time that has gone into waiting for data.
    loading: float = 0.0


def has_peers() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def within(seconds: float, work: Callable[[], Any], otherwise: Any = None) -> Any:
    """Run `work` with a timeout, since it may need a lock or a server that is part of the hang."""
    results = [otherwise]

    def run() -> None:
        with suppress(RuntimeError):  # the store is gone
            results.append(work())

    with suppress(RuntimeError):  # Python 3.12 may start no thread during exit
        (thread := threading.Thread(target=run, name=THREAD, daemon=True)).start()
        thread.join(seconds)
    return results[-1]


class Peers:
    """The ranks of the default process group."""

    def __init__(self) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self.timeout = timeout_of(dist.group.WORLD).total_seconds()
        self._jobs_store: Any = dist.distributed_c10d._get_default_store()
        self._claims: Counter[str] = Counter()

    @cached_property
    def _store(self) -> Any:
        """Our own connection, where torch has that: the training thread may block the job's."""
        store = getattr(self._jobs_store, "clone", lambda: self._jobs_store)()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # the store outlives a restart
        return dist.PrefixStore(f"trainhealth/peers{attempt}", store)  # type: ignore[attr-defined]

    def publish(self, status: Status) -> None:
        note = json.dumps([time.time(), *status])
        within(_STORE_SECONDS, lambda: self._store.set(str(self.rank), note))

    def statuses(self, max_age: float) -> dict[int, Status]:
        """The status of each rank that has a watchdog."""
        found = {}

        def read() -> None:
            for rank in filter(lambda rank: self._store.check([str(rank)]), range(self._size)):
                written, *fields = json.loads(self._store.get(str(rank)))
                found[rank] = Status(*fields) if time.time() - written < max_age else Status()

        within(_STORE_SECONDS, read)
        return found.copy()

    def claim(self, kind: str) -> bool:
        """Whether this rank is the first to ask, and so the one that sends this alert."""
        self._claims[kind] += 1
        key = f"{kind}/{self._claims[kind]}"
        return bool(within(_STORE_SECONDS, lambda: self._store.add(key, 1), 1) == 1)


def whereabouts(statuses: dict[int, Status]) -> list[str]:
    """A line for the ranks in each place. Those that hold up the others come first."""
    groups: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for rank, status in sorted(statuses.items()):
        groups[status.blame, status.text].append(rank)
    # On a GPU a rank waits in whichever call comes next, and then only the majority tells.
    ordered = sorted((-blame, len(ranks), ranks, text) for (blame, text), ranks in groups.items())
    lines = []
    for blame, count, ranks, text in ordered[:3] + ordered[3:][-1:]:
        is_held_up = blame >= -1 and (blame, count) > ordered[0][:2]
        text = f"waiting for {name_ranks(ordered[0][2])} {text}" if is_held_up else text
        lines.append(f"{name_ranks(ranks).capitalize()} {'is' if count == 1 else 'are'} {text}")
    return lines
