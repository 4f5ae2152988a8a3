"""What each rank of a job has printed so far: its loops, its position and its series."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import IO, NamedTuple

from .console_lines import Counter, Layout
from .lines import Line
from .passes import StepCounter, Track

_MAX_LOOPS = 8
_SETTLED_VALUES = 256
UNNAMED_TAGS = tuple(f"\0{number}" for number in range(8))


class Axis(IntEnum):
    """What stands for the steps of a series. Each is an index into a `LinePosition`."""

    STEP = 0
    EPOCH = 1
    ORDER = 2


@dataclass(slots=True, eq=False)
class Loop:
    """A count that lines print, such as that of the training steps or of a download."""

    total: int
    #: Lines without a step take that of the loop with the highest.
    priority: int
    counter: StepCounter = field(default_factory=StepCounter)
    position: int | None = None
    has_moved: bool = False
    #: The epoch in which it has come to its end.
    ended: int | None = -1


class SeriesKey(NamedTuple):
    """Identifies a series. An epoch's mean and a step's loss may both be called `loss`."""

    tag: str
    loop: Loop | None
    has_epoch: bool


class LinePosition(NamedTuple):
    """Where a line is, on each axis. -1 if that is not known."""

    step: int
    epoch: int
    #: Among the lines with numbers.
    order: int


class PrintedSeries:
    """What one rank printed under one key. Each axis is kept until it shows which one counts."""

    def __init__(self, line: Line, counter: StepCounter | None, scratch: IO[bytes]) -> None:
        self.first_line, self.counter = line, counter
        self.tracks = {axis: Track(scratch) for axis in Axis}
        self.size = self.first_order = 0
        #: How many values came at a new step, and at a new epoch.
        self.advances = [0, 0]
        self.varies = self.is_measured = self.has_bad = False
        self.last, self.place = math.nan, LinePosition(-1, -1, -1)
        self._step_before = self._first_step = -1
        self._may_be_left_over = self._is_repeated = False

    def add(
        self, value: float, place: LinePosition, *, once_a_step: bool, is_bar: bool = False
    ) -> None:
        """Add a value. With `once_a_step`, a step that is printed again keeps one value."""
        self.has_bad = self.has_bad or not math.isfinite(value)
        self.varies = self.varies or (self.size > 0 and value != self.last)
        self.is_measured = self.is_measured or _has_three_digits(value)
        step, last_step = place.step, self.place.step
        # Ranks do not print in step with each other.
        is_late = self._first_step < self._step_before <= step < last_step
        if once_a_step and self.size and (step == last_step or is_late):
            if not (is_late and math.isfinite(value)):
                self._redraw(value, place)
            return
        self.advances[Axis.STEP] += step != last_step
        self.advances[Axis.EPOCH] += place.epoch != self.place.epoch
        if step < last_step or not self.size:
            self._first_step = self._step_before = step
        elif step > last_step:
            self._step_before = last_step
        # A bar draws a new step with the value of the one before, which at first may be NaN.
        self._may_be_left_over = is_bar and not math.isfinite(self.last)
        self.last, self.place, self._is_repeated = value, place, False
        self.first_order = self.first_order or place.order
        for axis, track in self.tracks.items():
            track.add(max(place[axis], 0), value)
        self.size += 1
        if self.size == _SETTLED_VALUES and self.counter and self.axis(Axis.EPOCH) is Axis.STEP:
            self.tracks = {Axis.STEP: self.tracks[Axis.STEP]}

    def _redraw(self, value: float, place: LinePosition) -> None:
        """Replace the value of a step that is printed again, unless the earlier one was bad."""
        self.last = value if math.isfinite(self.last) or self._may_be_left_over else self.last
        self._may_be_left_over &= not math.isfinite(value)
        for axis, track in self.tracks.items():
            if axis is Axis.ORDER:
                track.add(place.order, value)
            else:
                track.replace_last(self.last)

    def add_again(self, value: float, order: int) -> None:
        """Add a value without a step to the last step. One repeat of a bad value is ignored."""
        if self._is_repeated or math.isfinite(self.last):
            self.advances = [advances + (advances > 0) for advances in self.advances]
            self.add(value, self.place._replace(order=order), once_a_step=False)
        self._is_repeated = True

    def count_all(self) -> int:
        """The number of values, including each time that a step was printed again."""
        return max(map(len, self.tracks.values()))

    def has_gone_bad(self) -> bool:
        return self.is_measured and self.varies and not math.isfinite(self.last)

    def is_left_over(self, value: float, epoch: int) -> bool:
        """Whether a progress bar still shows the last evaluation."""
        both_bad = not (math.isfinite(value) or math.isfinite(self.last))
        return self.size > 0 and (value == self.last or (both_bad and epoch <= self.place.epoch))

    def goes_by(self, axis: Axis) -> bool:
        """Whether most values came at a new position on this axis."""
        if len(self.tracks) == 1:
            return axis in self.tracks
        # A count that never moves is that of a loop which is run again and again.
        is_stuck = self.size == 1 and self.count_all() > 2
        return not is_stuck and self.advances[axis] > 0.6 * self.size

    def axis(self, preferred: Axis) -> Axis:
        axes = sorted([Axis.STEP, Axis.EPOCH], key=lambda axis: axis is not preferred)
        return next(filter(self.goes_by, axes), Axis.ORDER)


@dataclass(slots=True)
class Rank:
    """What one process of one job printed, and how far it has got."""

    values: dict[SeriesKey, PrintedSeries] = field(default_factory=dict)
    loops: dict[tuple[Counter, bool, bool], list[Loop]] = field(default_factory=dict)
    #: The position for lines that have none, and how good its source is.
    step: int = -1
    priority: int = 0
    epoch: int | None = None
    #: The last step and epoch as they were printed.
    count: int = -1
    exact_epoch: float | None = None
    #: The first line with a loss and an epoch, and the epochs of the first and last like it.
    first_layout: Layout | None = None
    first_epoch: float = 0
    last_epoch: float = 0
    #: The names in the last line with a training loss, and the epoch and step of the last like it.
    full_line: frozenset[str] = frozenset()
    full_count: tuple[int, int] = (-1, -1)
    #: How many lines like it have lacked the loss: since that line, and before it.
    blanks: int = 0
    earlier_blanks: int = 0
    #: Where the lines were when a checkpoint was loaded.
    resumes: tuple[LinePosition, ...] = ()

    def starts_over(self, layout: Layout) -> bool:
        """Whether a line with a loss is from another job, and not just from a rank that lags."""
        if (epoch := self.exact_epoch) is None:
            return False
        if self.first_layout is None:
            self.first_layout, self.first_epoch = layout, epoch
        if layout.values != self.first_layout.values:
            return False
        first, last, self.last_epoch = self.first_epoch, self.last_epoch, epoch
        if 0 < first < 1:  # the Trainer's, which depends on how often it logs
            return epoch <= 2 * first and last > 4 * first
        return epoch <= first and last >= first + 2

    def next_job(self) -> "Rank":
        """The state for a new job at the current position. This job's values go to disk."""
        for values in self.values.values():
            for track in values.tracks.values():
                track.spill()
        return replace(self, values={}, loops={}, step=self.count, priority=0, resumes=())

    def loop(self, counter: Counter, total: int, *, has_loss: bool, is_inner: bool) -> Loop:
        """Find or add the loop of about this length. A loop over other data differs a lot."""
        loops = self.loops.setdefault((counter, has_loss, is_inner), [])
        for loop in loops:
            if counter > Counter.BATCH or abs(loop.total - total) <= total // 10:
                return loop
        if len(loops) < _MAX_LOOPS:
            loops.append(Loop(total, max(Counter) + 1 if has_loss else counter))
        return loops[-1]

    def is_between_epochs(self, counter: Counter, total: int) -> bool:
        """Whether a count is that of a short loop after an epoch's end, as over validation data."""
        loops = self.loops.get((counter, True, False), ()) if counter <= Counter.BATCH else ()
        return any(0 < 2 * total <= loop.total and loop.ended == self.epoch for loop in loops)

    def move(self, loop: Loop, step: int, total: int) -> int:
        """The position of a line with its own step, counted on across epochs."""
        position = loop.counter.place(step, self.epoch, total)
        loop.has_moved = loop.has_moved or loop.position not in (None, position)
        loop.position, self.count = position, step
        loop.ended = self.epoch if total and 10 * step >= 9 * total else -1
        if loop.priority >= self.priority:
            self.step, self.priority = position, loop.priority if loop.has_moved else self.priority
        return position


def _has_three_digits(value: float) -> bool:
    """Whether a value looks measured. Settings are round numbers."""
    return math.isfinite(value) and value != float(f"{value:.1e}")
