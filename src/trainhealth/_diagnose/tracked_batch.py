"""A batch as evidence, and telling which of the tracked batches `loss_fn` was given.

Between the loader and `loss_fn` a batch may be unpacked, moved, changed or held back. It is
recognised by its tensors, so the order in which batches are fetched and used does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch.utils.weak import WeakIdKeyDictionary

from .._batches.rows import is_taken_from
from .._batches.tracking import Origin
from .._batches.tree import row_count, row_of, same, tensors
from .._batches.tree import version as version
from .calls import ModelCall
from .finding import Describe, Finding, described


@dataclass(frozen=True, slots=True)
class TrackedBatch:
    """A batch, with where it came from and the means to load its samples again."""

    batch: Any
    origin: Origin
    loader: Any = None
    describe: Describe | None = None
    #: What the loader gave, if `batch` is not known to be that.
    delivered: Any = None
    #: What the loader gave, if it is still at hand. `batch` may be only a part of it.
    loaded: Any = None
    #: How many rows it has, where its tensors do not tell.
    rows: int = 0
    #: The batches that the loader gave just before: a loop that prefetches may be using those.
    earlier: tuple["TrackedBatch", ...] = ()

    @property
    def size(self) -> int:
        """How many samples it holds, or 0 if that is unknown."""
        return self.rows or len(self.origin.keys or ()) or row_count(self.batch) or 0

    def is_faithful(self) -> bool:
        """Whether the batch's tensors hold what the loader gave, row for row."""
        if self.delivered is None:
            return True
        given, ours = tensors(self.delivered).values(), tensors(self.batch).values()
        if not ours:
            return same(self.batch, self.delivered)
        return all(any(same(tensor, other) for other in given) for tensor in ours)

    def holding(self, batch: Any) -> Self:
        return replace(self, batch=batch)

    def source_of(self, call: ModelCall | None) -> "TrackedBatch":
        """This batch, unless the call's input was copied from an earlier one. Waits for a GPU."""
        if not (call and self.earlier):
            return self
        sources = (it for it in (self, *self.earlier) if is_taken_from(call.inputs, it.batch))
        return next(sources, self)

    def describe_rows(self, rows: Sequence[int]) -> tuple[str, ...]:
        """Where there are no indices, `describe` is given the loader's row instead."""
        if self.origin.keys is not None or not (self.describe and self.is_faithful()):
            return ()
        batch = self.batch if self.loaded is None else self.loaded
        return described([row_of(batch, row, self.size) for row in rows], self.describe)

    def annotate(self, finding: Finding) -> Finding:
        """Add what is known about the batch without any experiment."""
        origin, reason = self.origin, finding._reason
        if finding.batch:  # it has been here before, or is about several batches
            return finding
        is_about_batch = finding.verdict not in ("weights", "optimizer") and not finding.samples
        if origin.keys is None and is_about_batch:
            reason += f" Dataset indices are unknown, because {origin.why_unknown}."
            is_seen = self.batch is not None or self.loader is not None
            if is_seen and not finding.positions:
                reason += f" The position of the batch is {origin.position}, counting from 0."
        elif self.delivered is not None and is_about_batch:
            reason += " The indices below are those of the batch that track() gave last."
        return replace(
            finding,
            batch=origin.indices,
            descriptions=finding.descriptions or described(finding.samples, self.describe),
            _reason=reason.strip(),
        )


class _Mark(NamedTuple):
    serial: int
    version: int
    #: Whether an earlier batch held the tensor too, as each batch may hold one constant.
    is_reused: bool
    tracked_batch: TrackedBatch  # without its batch, which would keep the marked tensor alive

    def is_of_another_batch_than(self, older: "_Mark") -> bool:
        is_constant = self.is_reused and self.tracked_batch.loader is older.tracked_batch.loader
        return self.serial != older.serial and not is_constant


class BatchRegistry:
    """The batches that `track` has handed out. Only the newest is kept alive."""

    def __init__(self) -> None:
        self._marks = WeakIdKeyDictionary()
        self._newest: TrackedBatch | None = None
        self._serial = 0
        self._untracked = 0

    def add(self, tracked_batch: TrackedBatch) -> None:
        self._newest = tracked_batch
        self._serial += 1
        empty = tracked_batch.holding(None)
        parts = tensors(tracked_batch.batch).values()
        seen = {tensor for tensor in parts if tensor in self._marks}
        for tensor in parts:
            self._marks[tensor] = _Mark(self._serial, version(tensor), tensor in seen, empty)

    def identify_call(self, call: ModelCall) -> TrackedBatch:
        """The loader's whole batch that the model's input was made from, if that is at hand."""
        found, newest = self.identify(call.inputs), self._newest
        if newest is None or found.origin is not newest.origin:
            return found
        parts = tensors(newest.batch).values()
        is_intact = all(
            it in self._marks and self._marks[it].version == version(it) for it in parts
        )
        return newest if is_intact else replace(newest, delivered=())

    def identify(self, batch: Any) -> TrackedBatch:
        found, newest = self._identify(batch), self._newest
        is_newest = newest is not None and found.origin is newest.origin
        return replace(found, loaded=newest.batch) if newest and is_newest else found

    def _identify(self, batch: Any) -> TrackedBatch:
        if self._newest is None:
            self._untracked += 1
            why = "the batch did not come from Guard.track"
            return TrackedBatch(batch, Origin(self._untracked - 1, why_unknown=why))
        marks = [(self._marks.get(tensor), version(tensor)) for tensor in tensors(batch).values()]
        known: list[_Mark] = [mark for mark, _ in marks if mark]
        if not known:
            return replace(self._newest, batch=batch, delivered=self._newest.batch)
        # A tensor that is part of every batch carries the newest mark, so the oldest one counts.
        oldest = min(known, key=lambda mark: mark.serial)
        if any(mark.is_of_another_batch_than(oldest) for mark in known):
            why = "loss_fn was given several tracked batches at once"
            return TrackedBatch(
                batch, Origin(oldest.tracked_batch.origin.position, why_unknown=why)
            )
        if any(mark and mark.version != now for mark, now in marks):
            return replace(oldest.tracked_batch, batch=batch, delivered=())
        if len(known) == len(marks):
            return oldest.tracked_batch.holding(batch)
        delivered = self._newest.batch if oldest.serial == self._serial else ()
        return replace(oldest.tracked_batch, batch=batch, delivered=delivered)
