"""A batch as evidence: its tensors, where it came from, and how to load its samples again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from .._batches.rows import is_taken_from
from .._batches.tracking import Origin
from .._batches.tree import row_count, row_of, same, tensors
from .calls import ModelCall
from .finding import Describe, Finding, described


@dataclass(slots=True)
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
    def keys(self) -> tuple[Any, ...]:
        """The keys of its samples, or () if they are unknown."""
        return self.origin.keys or ()

    @property
    def size(self) -> int:
        """How many samples it holds, or 0 if that is unknown."""
        return self.rows or len(self.keys) or row_count(self.batch) or 0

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
        batches = self, *self.earlier
        sources = (tracked for tracked in batches if is_taken_from(call.inputs, tracked.batch))
        return next(sources, self)

    def at_positions(self, finding: Finding, rows: Iterable[int]) -> Finding:
        """Give the verdict against rows whose dataset indices are unknown."""
        positions = tuple((self.origin.position, row) for row in rows)
        return replace(finding, verdict="sample", positions=positions)

    def accusing_rows(self, finding: Finding, rows: Sequence[int]) -> Finding:
        """As `at_positions`, for the loader's own rows: without indices, `describe` gets those."""
        batch = self.batch if self.loaded is None else self.loaded
        can_describe = self.describe and self.origin.keys is None and self.is_faithful()
        samples = [row_of(batch, row, self.size) for row in rows] if can_describe else []
        finding = replace(finding, descriptions=described(samples, self.describe))
        return self.at_positions(finding, rows)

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
        named = finding.samples or finding.suspects
        return replace(
            finding,
            batch=origin.indices,
            descriptions=finding.descriptions or described(named, self.describe),
            _reason=reason.strip(),
        )
