"""Turns what the ranks printed into runs: drops settings, picks the loss, and aligns the steps."""

import heapq
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, groupby, islice, zip_longest
from operator import itemgetter
from typing import IO

from .._counts import STEP_LIMIT
from .._globs import Globs
from .._rules.detection import Detection
from .._text import counted, listed, quoted, shortened
from .console_ranks import UNNAMED_TAGS, Axis, LinePosition, PrintedSeries, Rank, SeriesKey
from .lines import Line
from .passes import Track, is_loss, is_watched, passes_of, with_blanks_as_nan
from .series import UNNAMED, Point, Run, Series

_KINDS_IN_NOTE = 3
_SETTING = re.compile(
    r"weight|coef|lambda|factor|alpha|beta|gamma|ratio|scal|thresh|margin|type|window|hyster|"
    r"interval|freq|every|warm|start|smooth|eps(?!\w)|temperature|max|clip|limit",
    re.IGNORECASE,
)
#: If nothing is called a loss, the first of these that there is may be one.
_LOSS_NAMES = (
    r"(?:(?:train|training|avg|average|mean|total)[ _])?"
    r"(?:cost|nll|.*损失|cross.entropy|objective|obj|mse|xent|ce|elbo)",
    r"train|learn|trl|l_total|l_pix|total|avg|l",
)


@dataclass(frozen=True, slots=True)
class RunBuilder:
    """Makes the runs of one file. What has to be copied goes into `scratch`."""

    name: str
    scratch: IO[bytes]
    watched: Globs
    #: Whether to guess which series is the loss, if none is called so.
    guesses: bool
    #: By the text of its alert: where it was printed, and whether the rollback was kept.
    rollbacks: dict[str, tuple[LinePosition, bool]]

    def runs(self, ranks: Iterable[list[Rank]]) -> list[Run]:
        """One run for each job, with all of its ranks merged."""
        passes = [[run for job in jobs for run in self._runs_of(job)] for jobs in ranks]
        judged = [runs for runs in passes if runs and any(map(self._is_watched, runs[0].series))]
        passes = sorted(judged or passes, key=_size, reverse=True)
        return [_worst_of([*filter(None, runs)]) for runs in zip_longest(*passes)]

    def _is_watched(self, tag: str) -> bool:
        return is_watched(tag, self.watched)

    def _runs_of(self, rank: Rank) -> list[Run]:
        found = self._with_loss(_named(_series_of(rank, self.watched)))
        if not found:
            return []
        judged = {tag: values for tag, values in found.items() if self._is_watched(tag)} or found
        stepped = [
            values for values in judged.values() if values.counter and values.goes_by(Axis.STEP)
        ]
        main = max(stepped or judged.values(), key=lambda values: values.size)
        restarts = bool(main.counter and main.counter.restarts)
        once_an_epoch = restarts and main.advances[Axis.EPOCH] == main.advances[Axis.STEP]
        axis = main.axis(Axis.STEP if stepped and not once_an_epoch else Axis.EPOCH)
        run = Run(
            self.name, self.scratch, notes=[*_notes(judged, main, axis), *_guess_notes(found)]
        )
        for tag, values in found.items():
            run.series[tag] = _on_axis(values, main, axis, self.scratch)
            run.series[tag].spill()
        for tag, series in run.series.items():
            has_turned_blank = rank.blanks > 1 and len(series) > max(1, 10 * rank.earlier_blanks)
            if has_turned_blank and tag in rank.full_line and is_loss(tag, self.watched):
                last, before = (step for step, _ in islice(series.backwards(STEP_LIMIT), 2))
                gap = max(1, last - before)
                with_blanks_as_nan(run, tag, range(last + gap, STEP_LIMIT, gap)[: rank.blanks])
        run.resumes = [place[axis] for place in rank.resumes if axis is not Axis.ORDER]
        for text, (place, is_kept) in self.rollbacks.items():
            earlier = (order <= place.order for order, _ in main.tracks.get(Axis.ORDER, ()))
            step = sum(earlier) - 1 if axis is Axis.ORDER else place[axis]
            run.events.append(Detection("rollback", "", step - is_kept, step, text * is_kept))
        return passes_of(run, self.watched, counts_whole_run=restarts or axis is Axis.EPOCH)

    def _with_loss(self, found: dict[str, PrintedSeries]) -> dict[str, PrintedSeries]:
        """The named series, with a guessed loss if none is called so."""
        unnamed = [
            values
            for tag, values in found.items()
            if tag in UNNAMED_TAGS and values.count_all() > 2
        ]
        found = {tag: values for tag, values in found.items() if not tag.startswith(UNNAMED_TAGS)}
        if not self.guesses or any(map(self.watched.match, found)):
            return found
        guesses = [
            name for names in _LOSS_NAMES for name in found if re.fullmatch(names, name, re.I)
        ]
        if not unnamed:  # a wrong guess among these cannot call a run healthy
            guesses += [
                tag for tag, values in found.items() if values.counter and values.has_gone_bad()
            ]
        if guesses:
            return {f"{name} (loss)" if name == guesses[0] else name: found[name] for name in found}
        if unnamed:
            return {UNNAMED: max(unnamed, key=lambda values: values.has_bad)} | found
        return found


def _guess_notes(found: dict[str, PrintedSeries]) -> Iterator[str]:
    for tag in found:
        if tag == UNNAMED or tag.endswith(" (loss)"):
            what = "a number without a name" if tag == UNNAMED else quoted(tag[:-7])
            yield f"Nothing is called a loss, so {what} was taken for it. See --tags."


def _series_of(rank: Rank, watched: Globs) -> dict[SeriesKey, PrintedSeries]:
    """The rank's series, without settings and without numbers from printed source code."""
    counted_losses = (
        values
        for key, values in rank.values.items()
        if key.loop and values.size > 1 and watched.match(key.tag)
    )
    start = min((values.first_order for values in counted_losses), default=0)
    return {
        key: values
        for key, values in rank.values.items()
        if _is_series(key, values)
        and not (values.place.order < start and _may_be_preamble(key, values))
    }


def _may_be_preamble(key: SeriesKey, values: PrintedSeries) -> bool:
    """Whether a series may be start-up output, such as the numbered rows of a model's summary."""
    if key.loop:
        return values.size == 1 and not (values.is_measured or values.has_bad)
    return values.size < 5


def _is_series(key: SeriesKey, values: PrintedSeries) -> bool:
    """Whether the values were measured as the run went, and are no setting or stray number."""
    if key.loop or key.has_epoch:
        return values.size > 1 or not _SETTING.search(key.tag)
    if _SETTING.search(key.tag) and not (values.goes_by(Axis.STEP) and values.size > 2):
        return False
    if values.has_bad:
        return values.size > 1 or (key.tag.lower().endswith("loss") and math.isnan(values.last))
    is_placed = values.axis(Axis.STEP) is not Axis.ORDER
    if values.size == 1:
        return is_placed and values.is_measured
    is_noisy = values.varies and (values.is_measured or values.size > 4)
    return is_noisy or (is_placed and values.size > 2)


def _named(series: dict[SeriesKey, PrintedSeries]) -> dict[str, PrintedSeries]:
    """The series by unique names. Of those that share a tag, the longest with steps keeps it."""
    names: dict[SeriesKey, str] = {}
    seen: dict[str, int] = {}
    for key in sorted(series, key=lambda key: (key.loop is None, -series[key].size)):
        seen[key.tag] = number = seen.get(key.tag, 0) + 1
        names[key] = key.tag if number == 1 else f"{key.tag} #{number}"
    return {names[key]: values for key, values in series.items()}


def _on_axis(values: PrintedSeries, main: PrintedSeries, axis: Axis, scratch: IO[bytes]) -> Series:
    """The series on the axis of the run's main loss, so that their steps can be compared."""
    if axis is not Axis.ORDER or len(values.tracks) == 1:
        track = values.tracks.get(axis) or values.tracks[Axis.STEP]
        if values.counter or main.counter or (values.size == main.size and values.goes_by(axis)):
            return track
    own = values.tracks[Axis.ORDER]
    if axis is Axis.ORDER and len(own) == len(main.tracks[axis]):
        return Series.of(enumerate(value for _, value in own), scratch)
    orders = (order for order, _ in main.tracks[Axis.ORDER])
    steps = count() if axis is Axis.ORDER else (step for step, _ in main.tracks[axis])
    return Track.of(_with_steps(own, zip(orders, steps, strict=False)), scratch)


def _with_steps(values: Series, steps: Iterator[tuple[int, int]]) -> Iterator[Point]:
    """Gives each value the last of `steps` that was printed by then. Both are by their order."""
    _, step = following = next(steps)
    for order, value in values:
        while following[0] <= order:
            step, following = following[1], next(steps, (STEP_LIMIT, 0))
        yield step, value


def _notes(judged: dict[str, PrintedSeries], main: PrintedSeries, axis: Axis) -> Iterator[str]:
    """Notes that say which lines were read as what."""
    by_line: dict[Line, list[str]] = {}
    for tag, values in sorted(judged.items(), key=lambda item: -item[1].size):
        by_line.setdefault(values.first_line, []).append(tag)
    for line, tags in list(by_line.items())[:_KINDS_IN_NOTE]:
        size = len(main.tracks[axis]) if judged[tags[0]] is main else judged[tags[0]].size
        text = quoted(shortened(" ".join(line.text.split()), 120))
        what = f"{counted(size, 'value')} of {listed(tags, 4)}"
        yield f"Read {what} from lines such as line {line.number}: {text}."
    if axis is Axis.ORDER:
        yield "There are no steps, so the values are counted from 0."
    elif axis is Axis.EPOCH:
        yield "Epochs stand in for steps."
    elif not main.counter:
        yield "The steps are those that the lines before them show."
    elif main.counter.restarts:
        yield "The steps restart each epoch, so they were counted on."


def _size(runs: list[Run]) -> int:
    return sum(len(series) for run in runs for series in run.series.values())


def _worst_of(ranks: list[Run]) -> Run:
    """One run, with a value for each step: the first rank's, unless that of another is bad."""
    run, *others = ranks
    for tag in dict.fromkeys(tag for other in others for tag in other.series):
        all_ranks = [rank.series[tag] for rank in ranks if tag in rank.series]
        merged = Series.of(_one_a_step(all_ranks), run.scratch) if all_ranks[1:] else all_ranks[0]
        run.series[tag] = merged
    if others:
        run.notes.append(f"{len(ranks):,} ranks print. A step is bad if it is on any of them.")
    return run


def _one_a_step(ranks: list[Series]) -> Iterator[Point]:
    for _, points in groupby(heapq.merge(*ranks, key=itemgetter(0)), itemgetter(0)):
        yield min(points, key=lambda point: math.isfinite(point[1]))
