"""The vote by which all ranks judge the same numbers, and so reach the same verdicts.

Each call of `RankSync.update` is one small all-gather. A rank that dies is mostly missed elsewhere
first, in the gradients' all-reduce, so an error of the job's own is looked into as well.
"""

import math
import struct
import time
import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .._alerts.alert import AlertKind
from .._errors import TrainingHealthError
from .._hooks import Hooks
from .._rules.detection import Detection
from .._rules.streak import name_ranks
from .._text import encodable, quoted
from .._values.tensors import explain
from .._values.transfer import PendingValue
from .connection import RankConnection, connect
from .state import TagState

_UPDATE, _UPDATE_PENDING, _CHECK, _BARRIER = range(4)
_PACKED = struct.Struct("<qqqqdd")


class _Update(NamedTuple):
    call: int
    tag_checksum: int
    step: int
    given: int  # how many values the tag had been given before this call
    held: float
    value: float

    def place(self) -> tuple[int, ...]:
        """Where a rank is in its training loop."""
        return max(self.call, _UPDATE_PENDING), self.tag_checksum, self.step, self.given


class RankSyncError(Exception):
    """The ranks cannot agree any more. `calls_sinks` is true on one of those that are left."""

    def __init__(
        self, message: str, tag: str, step: int, calls_sinks: bool, kind: AlertKind = "stopped"
    ) -> None:
        super().__init__(message)
        self.tag, self.step, self.calls_sinks, self.kind = tag, step, calls_sinks, kind


class RankSync:
    """Lets the ranks vote on each value. It connects at the first vote, not when it is made."""

    def __init__(self, group: "dist.ProcessGroup", timeout: float | None) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD after init_process_group(); got {group!r}"
            )
        self._rank = group.rank()
        self.ranks = dist.get_process_group_ranks(group)
        self._timeout = timeout_of(group) if timeout is None else timedelta(seconds=timeout)
        self._store: Any = dist.distributed_c10d._get_process_group_store(group)
        self._connection: RankConnection | None = None
        self._place = ("", 0)  # the tag and the step of the last vote
        self._failure: str | None = None
        #: Whether this is the rank that calls the sinks.
        self.calls_sinks = self._rank == 0
        #: Are told of a failure that is found outside a vote, and so is not raised.
        self.failure_hooks: Hooks[RankSyncError] = Hooks()

    def update(
        self, tag_state: TagState, value: float | PendingValue, step: int
    ) -> list[Detection | None]:
        """Judge the held value, and this one too unless it is late on some rank."""
        if isinstance(value, PendingValue):
            updates = self._exchange(_UPDATE_PENDING, tag_state, step)
        else:
            updates = self._exchange(_UPDATE, tag_state, step, value)
        detections = [self._judge_held(tag_state, updates)]
        tag_state.step = step
        if any(update.call == _UPDATE_PENDING for update in updates):
            tag_state.held = value
        else:
            detections.append(self._judge(tag_state, [update.value for update in updates]))
        return detections

    def settle(self, tag_state: TagState) -> Detection | None:
        """Judge the held value. All ranks hold one or none does, so all vote or none does."""
        if tag_state.held is None or self._failure:
            return None
        return self._judge_held(tag_state, self._exchange(_CHECK, tag_state, tag_state.step))

    def barrier(self) -> None:
        """Wait for the rank that calls the sinks: a launcher kills all ranks once one exits."""
        try:
            self._gather(_Update(_BARRIER, 0, 0, 0, 0.0, 0.0))
        except RuntimeError as error:  # the verdict is on its way, and matters more
            self._failure = f"A rank was lost while the run stopped, because {explain(error)}."

    def look_into(self, error: BaseException) -> bool:
        """Announce a lost rank, if there is one. Returns whether any failure has been announced.

        This is no collective.
        """
        is_explained = self._failure or isinstance(error, TrainingHealthError | KeyboardInterrupt)
        if not is_explained and self._connection and (lost := self._connection.lost()):
            tag, step = self._place
            cause = explain(error) if isinstance(error, Exception) else "it was told to exit"
            self._failure = (
                f"The job has lost {name_ranks([self.ranks[peer] for peer in lost])} after step "
                f"{step}: look for the cause there.\n"
                f"It was noticed on rank {self.ranks[self._rank]}, because {cause}."
            )
            self.failure_hooks(RankSyncError(self._failure, tag, step, self.claim_alert(), "crash"))
        return self._failure is not None

    def _judge_held(self, tag_state: TagState, updates: Sequence[_Update]) -> Detection | None:
        if tag_state.held is None:
            return None
        tag_state.held = None
        return self._judge(tag_state, [update.held for update in updates])

    def _judge(self, tag_state: TagState, values: Sequence[float]) -> Detection | None:
        bad = {r: v for r, v in zip(self.ranks, values, strict=True) if not math.isfinite(v)}
        if bad:
            return tag_state.judge(next(iter(bad.values())), bad.keys())
        # Rounding can carry a mean out of its values' range, and so out of the floats' range.
        mean = sum(value / len(values) for value in values)
        return tag_state.judge(min(max(mean, min(values)), max(values)))

    def _exchange(
        self, call: int, tag_state: TagState, step: int, value: float = 0.0
    ) -> list[_Update]:
        if self._failure:
            raise TrainingHealthError(self._failure)
        held = tag_state.peek()
        checksum = zlib.crc32(encodable(tag_state.tag).encode())
        given = tag_state.seen + (held is not None)
        started, self._place = time.monotonic(), (tag_state.tag, step)
        try:
            updates = self._gather(_Update(call, checksum, step, given, held or 0.0, value))
        except RuntimeError as error:
            self._failure = (
                f"Rank {self.ranks[self._rank]} gave up on the other ranks after "
                f"{time.monotonic() - started:.0f} s, at step {step} of {quoted(tag_state.tag)}: "
                "one has died, or is out of step and did not call Watchdog.update within the "
                f"time-out of {self._timeout.total_seconds():g} s. Look at the other ranks' logs."
            )
            calls_sinks = self.claim_alert()
            raise RankSyncError(
                self._failure, tag_state.tag, step, calls_sinks=calls_sinks
            ) from error
        if len({update.place() for update in updates}) > 1:
            self._failure = self._describe_disorder(updates)
            raise RankSyncError(self._failure, tag_state.tag, step, calls_sinks=self.calls_sinks)
        return updates

    def _gather(self, update: _Update) -> list[_Update]:
        if self._connection is None:
            # Each rank's nth watchdog meets the others' nth.
            nth = self._store.add(f"trainhealth/watchdogs/{self._rank}", 1)
            self._store = dist.PrefixStore(f"trainhealth/{nth}", self._store)  # type: ignore[attr-defined]
            self._connection = connect(
                self._store, self._rank, self.ranks, _PACKED.size, self._timeout
            )
        votes = self._connection.all_gather(_PACKED.pack(*update))
        return [_Update._make(_PACKED.unpack(vote)) for vote in votes]

    def claim_alert(self) -> bool:
        """Whether this rank is the first to notice the failure, and so calls the sinks."""
        try:
            return bool(self._store.add("trainhealth/failed", 1) == 1)
        except RuntimeError:  # the store has died with rank 0
            return self._rank == 1

    def _describe_disorder(self, updates: Sequence[_Update]) -> str:
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank, update in zip(self.ranks, updates, strict=True):
            groups.setdefault(update.place(), []).append(rank)
        places = [
            f"{name_ranks(ranks)} in {'check' if call == _CHECK else 'update'}() at step {step}, "
            f"after {given} values" + ("" if tag == updates[0].tag_checksum else " of another tag")
            for (call, tag, step, given), ranks in list(groups.items())[:4]
        ]
        return (
            f"The ranks are out of step: {'; '.join(places)}. Every rank must make the same calls "
            "to its watchdog, load_state_dict included, with the same tags and steps."
        )


def timeout_of(group: Any) -> timedelta:
    """The timeout of the group's own collectives, which torch does not make public."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.constants.default_pg_timeout
    return timeout
