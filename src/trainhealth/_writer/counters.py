"""What has been counted and kept for each tag, and its form as plain data. No threads, no files."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .._checks import loading
from .._counts import KINDS, STATE_VERSION, Counts, Kind
from .._events.sanitize import ValueCounts
from .._json.convert import members
from .._rules.detection import BadStretch
from .._values.tensors import describe

#: Further tags are written and sanitized like any other, but counted together.
MAX_TAGS = 20_000
_METADATA_KEY = "trainhealth"
_STEP_KEYS = ("first_step", "last_step")


@dataclass(slots=True)
class TagCounter:
    """One tag's counts, and its latest stretch of bad values."""

    tag: str
    total: int = 0
    bad: dict[Kind, int] = field(default_factory=dict)
    first_step: int | None = None
    last_step: int | None = None
    stretch: BadStretch | None = None
    #: `total` just after the last bad value, so a good value needs only to add to `total`.
    total_when_bad: int = 0

    def add(self, value_counts: ValueCounts, step: int | None) -> None:
        continues = self.total == self.total_when_bad
        self.total += value_counts.total
        if not value_counts.bad:
            return
        for kind, count in value_counts.bad.items():
            self.bad[kind] = self.bad.get(kind, 0) + count
        if step is None:
            return
        self.last_step = step
        if self.first_step is None:
            self.first_step = step
        if "invalid" not in value_counts.bad:
            self.total_when_bad = self.total
            if continues and self.stretch:
                self.stretch = self.stretch._replace(last_step=step)
            else:
                kind = next(iter(value_counts.bad))
                self.stretch = BadStretch(self.tag, kind, step, step, was_good=not continues)

    def counts(self) -> Counts:
        bad: dict[Any, int] = self.bad
        return Counts(self.total, first_step=self.first_step, last_step=self.last_step, **bad)


class History:
    """Steps and values, at 16 bytes a point."""

    __slots__ = ("steps", "values")

    def __init__(self, steps: Any = (), values: Any = ()) -> None:
        self.steps = array("q", steps)
        self.values = array("d", (math.nan if value is None else float(value) for value in values))
        if len(self.steps) != len(self.values):
            raise ValueError("a history has more steps than values, or fewer")

    def append(self, step: int, value: float) -> None:
        self.steps.append(step)
        try:
            self.values.append(value)
        except BaseException:  # a Ctrl-C between the two must not shift every later point
            del self.steps[len(self.values) :]
            raise


@dataclass(slots=True)
class Counters:
    """Each tag's counter and history."""

    by_tag: dict[str, TagCounter] = field(default_factory=dict)
    histories: dict[str, History] = field(default_factory=dict)

    def counts(self) -> dict[str, Counts]:
        return {tag: counter.counts() for tag, counter in self.by_tag.items()}

    def bad_stretches(self) -> list[BadStretch]:
        """Return each tag's latest stretch of bad values. An ongoing one has no last step."""
        return [
            counter.stretch._replace(last_step=None)
            if counter.total == counter.total_when_bad
            else counter.stretch
            for counter in self.by_tag.values()
            if counter.stretch
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "counts": {tag: asdict(counts) for tag, counts in self.counts().items()},
            "histories": {
                tag: {"steps": history.steps.tolist(), "values": history.values.tolist()}
                for tag, history in self.histories.items()
            },
        }


def read_state(state: Mapping[str, Any]) -> Counters:
    """Undo `Counters.state_dict`, or raise ValueError."""
    with loading("this as a SummaryWriter's state", state, STATE_VERSION):
        return Counters(
            {tag: _counter(tag, saved) for tag, saved in state["counts"].items()},
            {
                tag: History(kept["steps"], kept["values"])
                for tag, kept in state["histories"].items()
            },
        )


def _counter(tag: str, saved: Mapping[str, Any]) -> TagCounter:
    first, last = (None if saved[key] is None else int(saved[key]) for key in _STEP_KEYS)
    bad = {kind: int(saved[kind]) for kind in KINDS if saved[kind]}
    total = int(saved["total"])
    return TagCounter(tag, total, bad, first, last, total_when_bad=total)


def with_counts(metadata: Any, state: dict[str, Any]) -> dict[Any, Any]:
    """Add `state` to the user's metadata, replacing ours from an earlier save."""
    pairs = members({} if metadata is None else metadata)
    if pairs is None:
        raise TypeError(f"metadata must be a dict or the like, got {describe(metadata)}")
    keys = dict(pairs)
    ours = keys.get(_METADATA_KEY)
    if ours is not None and not (isinstance(ours, Mapping) and {"version", "counts"} <= set(ours)):
        raise ValueError(f"The key {_METADATA_KEY!r} is where the counts go: rename yours")
    return keys | {_METADATA_KEY: state}
