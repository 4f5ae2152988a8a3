"""What was logged for a run, whatever the format, in memory that does not depend on its length.

A resume takes back values that were logged earlier, so nothing can be judged until a run has been
read to its end. Until then the values wait on disk.
"""

import io
from array import array
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from math import isfinite
from typing import IO, TypeAlias

from .._counts import FLOAT32_OVERFLOW, STEP_LIMIT, Counts
from .._rules.detection import Detection
from .._rules.journal import EndingKind
from .._rules.roles import Settings

#: Advances a progress bar by a number of bytes or values.
Progress = Callable[[int], object]
Point: TypeAlias = tuple[int, float]
#: Steps, and the values at them.
Block: TypeAlias = tuple["array[int]", "array[float]"]

#: Stands for a number of which a counter says only that it was finite, but too large to store.
TOO_LARGE = FLOAT32_OVERFLOW

_BLOCK_POINTS = 512


def is_bad(value: float) -> bool:
    return not isfinite(value) or value == TOO_LARGE


def all_good(values: Sequence[float]) -> bool:
    """Whether all values are finite, by a quick test that may also say False of huge ones."""
    return abs(sum(values)) < TOO_LARGE / 2


class Series:
    """One tag's values in step order. Most wait in `scratch`, which many series may share."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets, self._sizes = array("q"), array("H")  # of the blocks in `scratch`
        self._spilled = 0  # the points in them
        self._steps, self._values = array("q"), array("d")  # the points after those
        self.last_step = -STEP_LIMIT
        #: False for histograms and the like, whose values only say whether all was finite.
        self.is_scalar = True
        #: The latest step from which values were taken back, and how many were, good and bad.
        self.resumed_at: int | None = None
        self.abandoned = 0
        self.abandoned_bad = 0

    @classmethod
    def of(cls, points: Iterable[Point], scratch: IO[bytes]) -> "Series":
        series = cls(scratch)
        for step, value in points:
            series.add(step, value)
        return series

    def __len__(self) -> int:
        return self._spilled + len(self._steps)

    def __iter__(self) -> Iterator[Point]:
        return chain.from_iterable(zip(*block, strict=True) for block in self.blocks())

    @property
    def first_step(self) -> int:
        return next(iter(self))[0]

    def add(self, step: int, value: float) -> None:
        """Append a value. A step that goes back is a resume, as in TensorBoard; a repeat is not."""
        if step < self.last_step:
            self.abandon(step)
        elif len(self._steps) >= _BLOCK_POINTS:
            self.spill()
        self.last_step = step
        self._steps.append(step)
        self._values.append(value)

    def replace_last(self, value: float) -> None:
        self._refill()
        self._values[-1] = value

    def abandon(self, step: int) -> None:
        """Take back the values at `step` and after it."""
        while self.last_step >= step and self._refill():
            kept = bisect_left(self._steps, step)
            self.resumed_at = step
            self.abandoned += len(self._steps) - kept
            self.abandoned_bad += sum(map(is_bad, self._values[kept:]))
            del self._steps[kept:], self._values[kept:]
            self.last_step = self._steps[-1] if self._refill() else -STEP_LIMIT

    def spill(self) -> None:
        """Move the points that are in memory to `scratch`."""
        if self._steps:
            self._offsets.append(self._scratch.seek(0, io.SEEK_END))
            self._sizes.append(len(self._steps))
            self._spilled += len(self._steps)
            self._scratch.write(self._steps.tobytes() + self._values.tobytes())
            del self._steps[:], self._values[:]

    def blocks(self) -> Iterator[Block]:
        yield from map(self._read_block, self._offsets, self._sizes)
        if self._steps:
            yield self._steps, self._values

    def backwards(self, start: int) -> Iterator[Point]:
        """The points at step `start` and before it, the latest first."""
        spilled = map(self._read_block, reversed(self._offsets), reversed(self._sizes))
        for steps, values in chain([(self._steps, self._values)], spilled):
            end = bisect_left(steps, start + 1)
            yield from zip(reversed(steps[:end]), reversed(values[:end]), strict=True)

    def _refill(self) -> bool:
        """Bring the last points into memory, and say whether there are any."""
        if not self._steps and self._sizes:
            self._steps, self._values = self._read_block(self._offsets.pop(), self._sizes.pop())
            self._spilled -= len(self._steps)
        return bool(self._steps)

    def _read_block(self, offset: int, size: int) -> Block:
        self._scratch.seek(offset)
        return array("q", self._scratch.read(8 * size)), array("d", self._scratch.read(8 * size))


#: The tag of a file's only series when the file gives it no name. It is always watched.
UNNAMED = "(values)"


def unused_tag(tag: str, taken: Container[str]) -> str:
    """`tag`, or if that is taken, the first of `tag (2)`, `tag (3)` and so on that is not."""
    tags = chain([tag], (f"{tag} ({number})" for number in count(2)))
    return next(candidate for candidate in tags if candidate not in taken)


@dataclass(frozen=True, slots=True)
class LoggedStop:
    """A run's own watchdog stopped it at `step`. Without a journal, the reason is not known."""

    step: int
    #: Each tag's last step at that moment.
    ends: dict[str, int]
    reason: Detection | None = None
    checkpoint: str | None = None
    #: False if the run was found dead only after its last step.
    was_raised: bool = True


@dataclass(frozen=True, slots=True)
class Ending:
    kind: EndingKind
    #: The line that shows it.
    text: str
    checkpoint: str | None = None
    #: In a journal, each tag's last step at that moment. Later values mean that training went on.
    ends: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Run:
    """What was logged for one run, whatever the format."""

    name: str
    scratch: IO[bytes] = field(default_factory=io.BytesIO)
    #: In the order in which the tags were first logged.
    series: dict[str, Series] = field(default_factory=dict)
    #: Tags of which a checkpoint kept counts, but no values.
    counts: dict[str, Counts] = field(default_factory=dict)
    #: What the user should know about the files, and about how they were read.
    notes: list[str] = field(default_factory=list)
    #: What its watchdog wrote: the settings, the values given to `update`, and the last stop.
    settings: Settings | None = None
    updates: dict[str, Series] = field(default_factory=dict)
    stop: LoggedStop | None = None
    #: The tags of `updates` that are a framework's metrics, and were not given to `update`.
    metrics: set[str] = field(default_factory=set)
    #: The tags under which a guard reported its steps.
    guarded: set[str] = field(default_factory=set)
    #: What no replay can find: rollbacks, layers and findings, in order.
    events: list[Detection] = field(default_factory=list)
    #: The steps at which the log shows a resume though its steps just go on.
    resumes: list[int] = field(default_factory=list)
    ending: Ending | None = None
    #: The steps that a guard has skipped, if that is known.
    skipped: int | None = None
    last_skipped_step: int = -1

    def series_for(self, tag: str) -> Series:
        if tag not in self.series:
            self.series[tag] = Series(self.scratch)
        return self.series[tag]

    def as_judged(self) -> dict[str, Series]:
        """The series, where the watchdog's values replace those logged under the same tag."""
        return self.series | self.updates

    def ends(self) -> dict[str, int]:
        return {tag: series.last_step for tag, series in self.as_judged().items()}

    def purge(self, step: int) -> None:
        """Take back all that was logged at `step` and after it."""
        for series in (*self.series.values(), *self.updates.values()):
            series.abandon(step)
        self.events = [event for event in self.events if event.step < step]
        if self.stop and self.stop.step >= step:
            self.stop = None

    def tags(self) -> list[str]:
        """The tags that have, or had, numbers to judge."""
        return [
            *(tag for tag, series in self.as_judged().items() if series.is_scalar and series),
            *self.counts,
        ]
