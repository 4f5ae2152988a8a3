"""When a run has hung, and when it has slowed down. Time is an argument: no clock is read here."""

import math
from collections import deque
from statistics import median
from typing import Literal, TypeAlias

from .._text import duration

#: Using no more CPU than polling does; using some; computing; or proven not to be stuck.
Effort: TypeAlias = Literal["idle", "running", "computing", "excused"]

#: Longer than nearly any wait of a healthy job, and this many times the longest that it has had.
_MIN_SILENCE, _FAR_LONGER = 600.0, 5
#: Computing in one place may be one long operation or an endless loop. It gets this many limits.
_PATIENCE_WHILE_COMPUTING = 6
#: A block has this many readings, so an evaluation slows only one. A slowdown has as many blocks.
_LASTING = 5
#: Twice the time for a step, less an allowance for noise. The episode is over below the second.
_SLOW, _NORMAL = 1.9, 1.4


class Standstill:
    """Times how long a job has neither made a step nor been visibly at work."""

    def __init__(self, max_silence: float | None) -> None:
        self._max_silence = max_silence
        #: Seconds of standstill after which the job would be killed without a word.
        self.deadline = math.inf
        self.silence = self._seconds = self._computing = self._longest = 0.0
        self._place = 0
        self._places: set[int] = set()

    @property
    def limit(self) -> float:
        learned = max(_MIN_SILENCE, _FAR_LONGER * self._longest)
        return min(self._max_silence or learned, self.deadline)

    @property
    def share(self) -> float:
        """The share of its allowed time that the standstill has used. From 1 on, the job hangs."""
        patience = _PATIENCE_WHILE_COMPUTING if 2 * self._computing > self._seconds else 1
        return self._seconds / min(patience * self.limit, self.deadline)

    def note_step(self) -> None:
        self.note_silence(0.0, 0, "excused")
        self.silence, self._places = 0.0, set()

    def note_silence(self, seconds: float, place: int, effort: Effort) -> None:
        """Count time without a step, unless the job is at work.

        Work gets to new places, or runs between known ones. A loop of retries does neither.
        """
        has_moved = place not in self._places or (place != self._place and effort != "idle")
        if effort == "excused" or (self._places and has_moved):
            self._longest = max(self._longest, self._seconds)
            self._seconds = self._computing = 0.0
        else:
            self._seconds += seconds
            self._computing += seconds * (effort == "computing")
        self.silence, self._place = self.silence + seconds, place
        self._places.add(place)


class Pace:
    """Follows the seconds that a step takes, in blocks of at least `block_seconds`."""

    def __init__(self, block_seconds: float = 60.0) -> None:
        self._block_seconds = block_seconds
        #: The first step of each block, and its seconds a step.
        self._blocks: deque[tuple[int, float]] = deque(maxlen=1000)
        self._start, self._readings, self._last_step = (0, math.inf), 0, 0
        #: Seconds a step: as a rule, and before the slowdown if there is one now.
        self.usual = self._before = 0.0

    def observe(self, step: int, time: float) -> str | None:
        """Take a step and its time. Returns a message when a slowdown begins."""
        (first_step, first_time), last_step, self._last_step = self._start, self._last_step, step
        if step < last_step or time < first_time:
            self._start, self._readings = (step, time), 0
        elif step > last_step:
            self._readings += 1
            latest = (time - first_time) / (step - first_step)
            self.usual = self.usual if self._blocks else latest
            if self._readings >= _LASTING and time - first_time >= self._block_seconds:
                self._blocks.append((first_step, latest))
                self._start, self._readings = (step, time), 0
                return self._judge([seconds for _, seconds in self._blocks])
        return None

    def _judge(self, times: list[float]) -> str | None:
        earlier, latest = times[:-_LASTING], times[-_LASTING:]
        self.usual = median(earlier or latest)
        if max(latest) < _NORMAL * self._before:
            self._before = 0.0
        if self._before or len(earlier) < _LASTING or min(latest) < _SLOW * self.usual:
            return None
        self._before = self.usual
        return (
            f"Training has slowed down since about step {self._blocks[-_LASTING][0]}: a step "
            f"takes {duration(median(latest))}, where it took {duration(self.usual)}."
        )
