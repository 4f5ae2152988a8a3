"""What it means when the steps of one file go back.

| The step goes back         | It is                                                        |
|----------------------------|--------------------------------------------------------------|
| as the epoch goes on       | The batch's index. Steps are counted on across the epochs    |
| to where it started        | A new pass: another run, or the next epoch of the same one   |
| to anywhere else           | A resume, which takes back the values from there on          |
| in a third of the rows     | A table that someone has sorted by another column            |
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise, repeat
from operator import itemgetter
from statistics import median_low
from typing import IO

from .._counts import STEP_LIMIT
from .._globs import Globs
from .._rules.roles import GAUGES, guess
from .._text import counted, quoted
from .series import UNNAMED, Point, Run, Series, is_bad

_SORTED_AT_ONCE = 2**16
#: Passes that are shorter than this are told apart by their values alone.
_SHORTEST_RUN = 3


def is_watched(tag: str, watched: Globs) -> bool:
    return tag == UNNAMED or watched.match(tag)


def is_loss(tag: str, watched: Globs) -> bool:
    """Whether it is watched, and is not just a gauge such as `loss_scale`."""
    return is_watched(tag, watched) and guess(tag) not in GAUGES


def with_blanks_as_nan(run: Run, tag: str, steps: Iterable[int]) -> None:
    """Add a NaN to the tag for each of the last `steps`, at which the log has no value of it."""
    series = run.series[tag]
    run.series[tag] = Track.of(chain(series, zip(steps, repeat(math.nan))), run.scratch)
    run.notes.append(
        f"{quoted(tag)} is blank after step {series.last_step}, while the log goes on. That is how "
        "pandas, orjson and Megatron write NaN, so it was read as NaN."
    )


class StepCounter:
    """Counts steps on across the epochs, if the log counts them from the start of each."""

    def __init__(self) -> None:
        self.restarts = False
        self._offsets: dict[int, int] = {}
        self._offset = self._first = self._last = self._total = 0
        self._spacing = 1
        self._epoch: int | None = None
        self._has_begun = False

    def place(self, step: int, epoch: int | None, total: int = 0) -> int:
        """The step counted from the run's start. `total` is the epoch's length, if it is known."""
        # A progress bar shows the next epoch's number beside the last step of the one before.
        is_stale = step == self._last != self._first
        if epoch is not None and epoch != self._epoch and not is_stale:
            self._begin_epoch(step, epoch)
        elif step > self._last:
            self._spacing = step - self._last
        self._last, self._total, self._has_begun = step, total, True
        return min(step + self._offset, STEP_LIMIT - 1)

    def _begin_epoch(self, step: int, epoch: int) -> None:
        # Some programs name the first epoch only when it is over.
        if self._has_begun and (self._epoch is not None or epoch <= 1) and step <= self._last:
            if self._epoch is not None and epoch < self._epoch:
                self._offset = self._offsets.get(epoch, 0)
            else:
                known = self._total and self._total >= self._last + (step <= 0)
                self._offset += self._total if known else _length(self._last, self._spacing, step)
                self.restarts = True
        if self._offset:
            self._offsets[epoch] = self._offset
        self._epoch, self._first = epoch, step


def _length(last_step: int, spacing: int, next_step: int) -> int:
    """What to add to `next_step`, for it to follow `last_step`."""
    return last_step + max(0, spacing - next_step)


class Track(Series):
    """A tag's values in the order of the file. None is taken back until `passes_of` knows why."""

    def __init__(self, scratch: IO[bytes]) -> None:
        super().__init__(scratch)
        self.descents = 0

    def abandon(self, step: int) -> None:
        self.descents += 1
        if not self.descents % 512:
            self.spill()


@dataclass(slots=True)
class _Pass:
    first_step: int
    first_value: float
    #: A step below this is a return to the start.
    second_step: int | None = None
    last_step: int = 0
    size: int = 0
    last_values: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    @property
    def spacing(self) -> int:
        return 1 if self.second_step is None else self.second_step - self.first_step


def numbered(runs: list[Run]) -> list[Run]:
    """Give each pass of one file, after the first, its number in its name."""
    if len(runs) > 1:
        note = f"The steps begin again, so this is the first of {len(runs):,} runs in the file."
        runs[0].notes.append(note)
    for number, run in enumerate(runs[1:], 2):
        run.name += f" [pass {number}]"
    return runs


def passes_of(
    run: Run, watched: Globs, *, counts_whole_run: bool = False, may_be_sorted: bool = False
) -> list[Run]:
    """Split `run` into one run for each pass. Its `Track`s are replaced, but never changed.

    With `counts_whole_run`, the steps are known not to restart with each epoch.
    """
    logged_ends = run.ends()
    tracks = {
        tag: values
        for tag, values in run.series.items()
        if isinstance(values, Track) and values.descents
    }
    shuffled = [tag for tag, track in tracks.items() if 3 * track.descents >= len(track)]
    if may_be_sorted and shuffled:
        run.notes.append("The rows are not in the order of their steps, and were sorted.")
        for tag in shuffled:
            run.series[tag] = Series.of(_sorted(tracks.pop(tag), run.scratch), run.scratch)

    judged = [tag for tag in run.series if is_watched(tag, watched)] or list(run.series)
    if not (leads := [tracks[tag] for tag in judged if tag in tracks]):
        # Rows of another kind, with a count of their own, have a column in common with the rest.
        for tag, track in tracks.items():
            run.series[tag] = Series.of(_held(track), run.scratch)
            run.series[tag].is_scalar = track.is_scalar
        return [run]

    passes = _passes(max(leads, key=len))
    fresh = _fresh_starts(passes, counts_whole_run)
    runs = [replace(run, series={}, notes=list(run.notes)) for _ in range(sum(fresh))]
    if epochs := fresh.count(False):
        runs[0].notes.append(
            f"The steps return to their start {counted(epochs, 'time')} while the loss goes on, "
            "as they do if each epoch counts its own. They were counted on."
        )
    for tag, values in run.series.items():
        if tag in tracks:
            _distribute(tag, tracks[tag], passes, fresh, runs)
        else:
            runs[0].series[tag] = values
    for earlier in runs[:-1]:  # what the watchdog wrote is about the last
        earlier.stop, earlier.updates, earlier.events, earlier.ending = None, {}, [], None
    _renumber_ends(runs[-1], logged_ends)
    return runs


def _renumber_ends(run: Run, logged: dict[str, int]) -> None:
    """Keep the run's stop and ending at its end, if they were there among the `logged` steps."""

    def renumbered(ends: dict[str, int]) -> dict[str, int]:
        known = ((tag, step) for tag, step in run.ends().items() if tag in ends)
        return {tag: step if ends[tag] == logged[tag] else -STEP_LIMIT for tag, step in known}

    run.stop = run.stop and replace(run.stop, ends=renumbered(run.stop.ends))
    run.ending = run.ending and replace(run.ending, ends=renumbered(run.ending.ends))


def is_return(series: Series, step: int) -> bool:
    """Whether `step` goes back to where `series` began, or nearly."""
    first = series.first_step
    return step < next((later for later, _ in series if later > first), first + 1)


def _sorted(track: Track, scratch: IO[bytes]) -> Iterator[Point]:
    points, parts = iter(track), []
    while part := sorted(islice(points, _SORTED_AT_ONCE), key=itemgetter(0)):
        parts.append(Series.of(part, scratch))
    return heapq.merge(*parts, key=itemgetter(0))


def _held(track: Track) -> Iterator[Point]:
    """The points, with any step that goes back raised to the highest step so far."""
    return accumulate(track, lambda last, point: (max(last[0], point[0]), point[1]))


def _passes(track: Track) -> list[_Pass]:
    passes: list[_Pass] = []
    now = None
    for step, value in track:
        if now is None or step < min(now.last_step, now.first_step + now.spacing):
            passes.append(now := _Pass(step, value))
        elif now.second_step is None and step > now.first_step:
            now.second_step = step
        now.last_step = step
        now.size += 1
        now.last_values.append(value)
    return passes


def _fresh_starts(passes: list[_Pass], counts_whole_run: bool) -> list[bool]:
    """For each pass, whether it is another run, and not the next epoch of the same one."""
    fresh, start = [True], passes[0].first_value
    for before, after in pairwise(passes):
        is_fresh = counts_whole_run and before.size >= _SHORTEST_RUN
        fresh.append(is_fresh or _starts_over(start, before, after.first_value))
        start = after.first_value if fresh[-1] else start
    return fresh


def _starts_over(start: float, before: _Pass, value: float) -> bool:
    """Whether the loss is back where the run began, from wherever it had got to."""
    if is_bad(value) or any(map(is_bad, before.last_values)):
        return not is_bad(value) and all(map(is_bad, before.last_values))
    end = median_low(before.last_values)
    has_moved = abs(end - start) > max(abs(start), abs(end)) / 4
    return has_moved and 3 * abs(value - start) < abs(value - end)


def _distribute(
    tag: str, track: Track, leads: list[_Pass], fresh: list[bool], runs: list[Run]
) -> None:
    """Add each pass of `track` to the run that has the same pass of the loss."""
    points, run, offset = iter(track), -1, 0
    passes = _passes(track)
    for number, stretch in enumerate(passes):
        if number < len(fresh) and fresh[number]:
            run, offset = run + 1, 0
        else:
            before = passes[number - 1]
            length = _length(before.last_step, before.spacing, stretch.first_step)
            if number < len(leads):
                lead, start = leads[number - 1], leads[number].first_step
                length = max(
                    _length(lead.last_step, lead.spacing, start),
                    before.last_step + 1 - stretch.first_step,
                )
            offset += length
        series = runs[run].series_for(tag)
        series.is_scalar = track.is_scalar
        for step, value in islice(points, stretch.size):
            series.add(min(step + offset, STEP_LIMIT - 1), value)
        series.spill()
