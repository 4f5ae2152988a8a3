"""Console output as a run: the series among warnings, settings, tracebacks and source code.

`console_lines` says what a line's numbers are. Here lines are put together: one without a step
takes that of the lines before it, a step that is drawn again or by several ranks counts once, and
a name that is printed with one value only is a setting.
"""

import heapq
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import chain, count, groupby, islice, zip_longest
from operator import itemgetter
from typing import IO, NamedTuple

from .._counts import STEP_LIMIT
from .._globs import Globs
from .._rules.detection import Detection
from .._text import counted, listed, quoted, shortened
from .cells import MULTIPLES
from .console_lines import (
    NUMBER,
    Counter,
    Layout,
    heading_in,
    is_evaluation,
    layout_of,
)
from .console_text import as_pairs, header_in, prints_in, without_escapes
from .endings import CHATTER, STEP, TICK, EndingReader
from .lines import Line
from .passes import (
    StepCounter,
    Track,
    is_loss,
    is_watched,
    numbered,
    passes_of,
    with_blanks_as_nan,
)
from .series import UNNAMED, Point, Run, Series

_MAX_LAYOUTS = 2000
#: Free text makes up names without end.
_MAX_TAGS = 2000
_MAX_LOOPS = 8
#: Those after it are told apart by their steps alone.
_MAX_JOBS = 100
_SETTLED_VALUES = 256
_KINDS_IN_NOTE = 3
_UNNAMED_TAGS = tuple(f"\0{number}" for number in range(8))

_DRAWING = re.compile(r"[\s#=>.━─╸╺█-▏]+")
_CODE = re.compile(
    r"""\s*(?: (?:def|class)\ \w+[(:] | import\ \w | from\ [\w.]+\ import\b | return\b | assert\b
             | (?:if|elif|for|while|with)\ .*:\s*(?:\#.*)?$ | (?:print\w*|[\w.]+\.\w+)\(["'f]
             | [\w.\[\]]+(?::\ \w+)?\ [-+*/]?=\ .*
               (?:[\d)]\ [-+*/]\ [a-z(]\S*$|\.\w+\(.*\)\s*$|\ \#\ |float\()
             | [\w.]+\ [-+*/]=\ | File\ ".*",\ line | --\w
          ) | .*(?:Namespace|Arguments|Config)\(""",
    re.VERBOSE,
)
#: Comments and docstrings, if code is at most so many lines above.
_PROSE = re.compile(r"""\s*(?:\#\ |\"{3})|\ {4}\D*\b(?:if|the|when)\b\D*$""", re.IGNORECASE)
_PROSE_WITHIN = 50
#: A heading, and the lines under it, are at most so many lines from the last line with a loss.
_HEADING_WITHIN = 6
_NO_NUMBER = re.compile(r"[=:] ?(?:True|False|None|true|false|null)\b")
_RESUME = re.compile(
    r"\bresum(?:ed|ing)\b|\b(?:load|restor)(?:ed|ing)\b.*(?:checkpoint|ckpt)", re.I
)
#: Our own alerts, after which the earlier losses no longer count.
_ROLLBACK = re.compile(r"(Rolled back from step \d+ to .*)|Nothing was rolled back, and the")
#: What a name says of a number that is no measurement of this step.
_SUMMARY = re.compile(
    r"best|lowest|improved|(?:de|in)creased|(?<![a-z])(?:min|prev|previous|last|old)(?![a-z])", re.I
)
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


class _Axis(IntEnum):
    """What stands for the steps of a series. Each is an index into a `_LinePosition`."""

    STEP = 0
    EPOCH = 1
    ORDER = 2


@dataclass(slots=True, eq=False)
class _Loop:
    """A count that lines print, such as that of the training steps or of a download."""

    total: int
    #: Lines without a step take that of the loop with the highest.
    merit: int
    counter: StepCounter = field(default_factory=StepCounter)
    position: int | None = None
    has_moved: bool = False
    #: The epoch in which it has come to its end.
    ended: int | None = -1


class _Key(NamedTuple):
    """The mean of an epoch is not the loss of a step, though both may be called `loss`."""

    tag: str
    loop: _Loop | None
    has_epoch: bool


class _LinePosition(NamedTuple):
    """Where a line is, on each axis. -1 if that is not known."""

    step: int
    epoch: int
    #: Among the lines with numbers.
    order: int


class _Values:
    """What one rank printed under one key. Each axis is kept until it shows which one counts."""

    def __init__(self, line: Line, counter: StepCounter | None, scratch: IO[bytes]) -> None:
        self.first_line, self.counter = line, counter
        self.tracks = {axis: Track(scratch) for axis in _Axis}
        self.size = self.first_order = 0
        #: How many values came at a new step, and at a new epoch.
        self.advances = [0, 0]
        self.varies = self.is_measured = self.has_bad = False
        self.last, self.place = math.nan, _LinePosition(-1, -1, -1)
        self._step_before = self._first_step = -1
        self._may_be_left_over = self._is_repeated = False

    def add(
        self, value: float, place: _LinePosition, *, once_a_step: bool, is_bar: bool = False
    ) -> None:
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
        self.advances[_Axis.STEP] += step != last_step
        self.advances[_Axis.EPOCH] += place.epoch != self.place.epoch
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
        if self.size == _SETTLED_VALUES and self.counter and self.axis(_Axis.EPOCH) is _Axis.STEP:
            self.tracks = {_Axis.STEP: self.tracks[_Axis.STEP]}

    def _redraw(self, value: float, place: _LinePosition) -> None:
        """The last value of a step stands, unless one before it was bad."""
        self.last = value if math.isfinite(self.last) or self._may_be_left_over else self.last
        self._may_be_left_over &= not math.isfinite(value)
        for axis, track in self.tracks.items():
            if axis is _Axis.ORDER:
                track.add(place.order, value)
            else:
                track.replace_last(self.last)

    def add_again(self, value: float, order: int) -> None:
        """For the step that was printed last, or soon after it. One may repeat its bad value."""
        if self._is_repeated or math.isfinite(self.last):
            self.advances = [it + (it > 0) for it in self.advances]
            self.add(value, self.place._replace(order=order), once_a_step=False)
        self._is_repeated = True

    def count_all(self) -> int:
        """With each time that a step was printed again."""
        return max(map(len, self.tracks.values()))

    def has_gone_bad(self) -> bool:
        return self.is_measured and self.varies and not math.isfinite(self.last)

    def is_left_over(self, value: float, epoch: int) -> bool:
        """Whether a progress bar still shows the last evaluation."""
        both_bad = not (math.isfinite(value) or math.isfinite(self.last))
        return self.size > 0 and (value == self.last or (both_bad and epoch <= self.place.epoch))

    def goes_by(self, axis: _Axis) -> bool:
        if len(self.tracks) == 1:
            return axis in self.tracks
        # A count that never moves is that of a loop which is run again and again.
        is_stuck = self.size == 1 and self.count_all() > 2
        return not is_stuck and self.advances[axis] > 0.6 * self.size

    def axis(self, preferred: _Axis) -> _Axis:
        axes = sorted([_Axis.STEP, _Axis.EPOCH], key=lambda axis: axis is not preferred)
        return next(filter(self.goes_by, axes), _Axis.ORDER)


@dataclass(slots=True)
class _Rank:
    """What one process of one job printed, and how far it has got."""

    values: dict[_Key, _Values] = field(default_factory=dict)
    loops: dict[tuple[Counter, bool, bool], list[_Loop]] = field(default_factory=dict)
    #: The position for lines that have none, and how good its source is.
    step: int = -1
    merit: int = 0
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
    resumes: tuple[_LinePosition, ...] = ()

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

    def next_job(self) -> "_Rank":
        """It begins where the last lines are. What this one holds goes to disk."""
        for values in self.values.values():
            for track in values.tracks.values():
                track.spill()
        return replace(self, values={}, loops={}, step=self.count, merit=0, resumes=())

    def loop(self, counter: Counter, total: int, *, has_loss: bool, is_inner: bool) -> _Loop:
        """Epochs may differ a little in length, but a loop over other data differs a lot."""
        loops = self.loops.setdefault((counter, has_loss, is_inner), [])
        for loop in loops:
            if counter > Counter.BATCH or abs(loop.total - total) <= total // 10:
                return loop
        if len(loops) < _MAX_LOOPS:
            loops.append(_Loop(total, max(Counter) + 1 if has_loss else counter))
        return loops[-1]

    def is_between_epochs(self, counter: Counter, total: int) -> bool:
        """Whether a count is that of a short loop after an epoch's end, as over validation data."""
        loops = self.loops.get((counter, True, False), ()) if counter <= Counter.BATCH else ()
        return any(0 < 2 * total <= it.total and it.ended == self.epoch for it in loops)

    def move(self, loop: _Loop, step: int, total: int) -> int:
        """The position of a line with its own step, counted on across epochs."""
        position = loop.counter.place(step, self.epoch, total)
        loop.has_moved = loop.has_moved or loop.position not in (None, position)
        loop.position, self.count = position, step
        loop.ended = self.epoch if total and 10 * step >= 9 * total else -1
        if loop.merit >= self.merit:
            self.step, self.merit = position, loop.merit if loop.has_moved else self.merit
        return position


class ConsoleLog:
    """With `guesses`, a log in which nothing is called a loss is searched for what may be one."""

    def __init__(self, watched: Globs, scratch: IO[bytes], *, guesses: bool) -> None:
        self._watched, self._scratch, self._guesses = watched, scratch, guesses
        self._layouts: dict[str, tuple[Layout | None, bool, bool]] = {}
        self._endings = EndingReader()
        self._has_progressed = False
        #: Where the last line with numbers was, and each rollback since the start.
        self._place = _LinePosition(-1, -1, -1)
        self._rollbacks: list[tuple[_LinePosition, str]] = []
        #: One for each job that has written to the file.
        self._ranks: dict[str, list[_Rank]] = {}
        self._header: list[list[str]] = []
        self._heading = ""
        #: The last line with a loss, and the last epoch and step that such lines gave.
        self._last_layout: Layout | None = None
        self._last_count = (-1, -1)
        #: That line, if it is a remark unless the next is like it.
        self._held: tuple[list[str], Line] | None = None
        self._last_code_line = self._last_loss_line = -math.inf
        self._order = 0
        self._is_resuming = False
        self._cut: int | None = None

    def take(self, line: Line) -> None:
        if line.number > self._last_loss_line + _HEADING_WITHIN:
            self._heading = ""
        *earlier, last = prints_in(line.text)
        for text in earlier:
            self._take_text(text, Line(line.number, text))
        self._take_text(last, line._replace(text=last) if earlier else line)

    def _take_text(self, text: str, line: Line) -> None:
        if line.number < self._last_code_line + _PROSE_WITHIN and _PROSE.match(text):
            return
        if self._header and (pairs := as_pairs(text, self._header)):
            text = pairs
        parts = NUMBER.split(text)
        shape = _DRAWING.sub("", "\0".join(parts[::2]))
        if shape not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[shape] = *self._layout_of(text), True
        layout, has_loss, may_end = self._layouts[shape]
        if may_end and (rollback := _ROLLBACK.search(text)):
            self._rollbacks.append((self._place, rollback[1] or ""))
            return
        if may_end and not (may_end := self._endings.take(text)):
            self._layouts[shape] = layout, has_loss, False
        if layout is None:
            self._last_code_line = line.number
            return
        if not self._has_progressed:  # the steps may be printed to another file
            self._endings.note_progress(CHATTER)
        if line.number <= self._last_loss_line + _HEADING_WITHIN and not layout.values:
            self._heading = layout.heading or self._heading
        if not has_loss and _RESUME.search(text):
            self._is_resuming = self._last_layout is not None
        if layout.values or layout.unnamed or layout.counter or layout.epoch is not None:
            self._take_numbers(parts[1::2], layout, has_loss, line)
            if not may_end:
                self._note_progress(parts[1::2], layout, has_loss)
        elif header := header_in(text):
            self._header = header

    def _note_progress(self, numbers: list[str], layout: Layout, has_loss: bool) -> None:
        """Count a line as progress if an earlier one of its shape had another step or loss.

        The summaries and messages at a job's exit have steps too, but each comes only once.
        """
        places = [place for place in (layout.step, layout.epoch) if place is not None]
        is_counted = (
            layout.is_bar or layout.epoch is not None or (layout.counter or 0) > Counter.FRACTION
        )
        if has_loss or is_counted:
            mark = [numbers[place] for place in places or (place for place, _ in layout.values)]
            if layout.last_mark not in (None, mark):
                self._has_progressed = True
                self._endings.note_progress(STEP if has_loss and not layout.is_bar else TICK)
            layout.last_mark = mark

    def _layout_of(self, text: str) -> tuple[Layout | None, bool]:
        """None for source code and tracebacks. The flag says whether it has a training loss."""
        if _CODE.match(text):
            return None, False
        is_settings = len(_NO_NUMBER.findall(text)) > 3
        layout = Layout() if is_settings else layout_of(text)
        layout.heading = heading_in(text)
        layout.values = [it for it in layout.values if not _SUMMARY.search(it[1])]
        tags = [tag for _, tag in layout.values if not is_evaluation(tag)]
        return layout, any(map(self._watched.match, tags))

    def _take_numbers(self, numbers: list[str], layout: Layout, has_loss: bool, line: Line) -> None:
        if layout.total is not None and layout.epoch is None:
            _notice_epoch_over_step(layout, numbers)
        step, epoch = _whole(numbers, layout.step), _whole(numbers, layout.epoch)
        if layout.is_bar and step == 0:
            return  # what it shows is left from before
        if has_loss:
            held, self._held = self._held, None
            if held and layout is self._last_layout:  # it began a job that prints in another way
                self._take_numbers(held[0], layout, has_loss, held[1])
            if self._looks_back(layout, epoch, step):
                self._held = numbers, line
                return
        rank = self._rank_of(numbers, layout, has_loss and not line.may_be_cut)
        rank.epoch = rank.epoch if epoch is None else epoch
        if has_loss:
            self._last_loss_line = line.number
            layout = self._under_heading(layout, rank.epoch, step)
        counter = layout.counter if step is not None else None
        if layout.is_evaluation and counter and (rank.step >= 0 or rank.epoch is not None):
            counter = None
        loop, position = None, rank.step
        total = _whole(numbers, layout.total) or 0
        if counter and has_loss and rank.is_between_epochs(counter, total):
            step = None
        if counter and step is not None:
            loop = rank.loop(counter, total, has_loss=has_loss, is_inner=layout.has_second_count)
            if 0 <= rank.count - step < 1000 and numbers[layout.step or 0][-1] in MULTIPLES:
                step = rank.count + 1  # several lines in a row are rounded to the same 12K
            last_position, position = loop.position or 0, rank.move(loop, step, total)
            if line.may_be_cut and position < last_position:
                self._cut = line.number
                return
        values = layout.values
        if layout.unnamed and self._guesses:
            values = [*zip(layout.unnamed, _UNNAMED_TAGS, strict=False), *values]
        self._order += 1
        place = _LinePosition(position, -1 if rank.epoch is None else rank.epoch, self._order)
        self._place = place
        if self._is_resuming and has_loss:
            self._is_resuming, rank.resumes = False, (*rank.resumes[-_MAX_JOBS:], place)
        if not (layout.is_evaluation or line.may_be_cut) and (counter or epoch is not None):
            self._count_blanks(rank, layout, (place.epoch, step or 0), line.text)
        has_epoch = loop is None and layout.epoch is not None
        for index, tag in values:
            value, key = _value(numbers[index]), _Key(tag, loop, has_epoch)
            series = rank.values.get(key)
            is_message = not (series or counter or has_epoch or math.isfinite(value))
            if is_message and (series := _stepped(rank, tag)):
                series.add_again(value, self._order)  # as in "Loss is nan, stopping training"
            elif series := series or self._begin(rank, key, line):
                is_old = layout.is_bar and series.is_left_over(value, place.epoch)
                if not (is_old and is_evaluation(tag) and not layout.is_evaluation):
                    series.add(value, place, once_a_step=step is not None, is_bar=layout.is_bar)

    def _count_blanks(self, rank: _Rank, layout: Layout, at: tuple[int, int], text: str) -> None:
        """Count the lines that go on as before, but leave out the loss or its number."""
        tags = frozenset(tag for _, tag in layout.values)
        if tags == rank.full_line or any(is_loss(tag, self._watched) for tag in tags):
            rank.earlier_blanks += rank.blanks
            rank.full_line, rank.full_count, rank.blanks = tags, at, 0
            return
        is_alike = 2 * len(tags) >= len(rank.full_line) or self._watched.match(text)
        if at > rank.full_count and tags < rank.full_line and is_alike:
            rank.full_count, rank.blanks = at, rank.blanks + 1

    def _looks_back(self, layout: Layout, epoch: int | None, step: int | None) -> bool:
        """A remark such as "Best model: step 200, loss 1.2" is no resume."""
        last_epoch, last_step = self._last_count
        count = (last_epoch if epoch is None else epoch, last_step if step is None else step)
        is_usual = layout.has_led or layout is self._last_layout
        self._last_layout = layout
        # A count with a total is that of a loop.
        if count < self._last_count and not is_usual and layout.total is None:
            return True
        layout.has_led |= count > self._last_count
        self._last_count = count
        return False

    def _rank_of(self, numbers: list[str], layout: Layout, may_start_job: bool) -> _Rank:
        name = "" if layout.rank is None else numbers[layout.rank]
        if name not in self._ranks and len(self._ranks) >= _MAX_TAGS:
            name = ""
        jobs = self._ranks.get(name) or self._ranks.setdefault(name, [_Rank()])
        rank = jobs[-1]
        if layout.epoch is not None:
            rank.exact_epoch = _value(numbers[layout.epoch])
        if may_start_job and len(jobs) < _MAX_JOBS and rank.starts_over(layout):
            jobs.append(rank.next_job())
        return jobs[-1]

    def _under_heading(self, layout: Layout, epoch: int | None, step: int | None) -> Layout:
        """An evaluation may print the training's lines, for a part of the epoch that is over."""
        last_epoch, last_step = layout.last_count
        is_over = step is None or step < (last_step or 0)
        if not (self._heading and is_over and epoch is not None and epoch == last_epoch):
            self._heading, layout.last_count = "", (epoch, step)
            return layout
        if step is None:  # nothing would show where the training goes on
            layout.last_count = None, None
        return layout.under(self._heading)

    def _begin(self, rank: _Rank, key: _Key, line: Line) -> _Values | None:
        if len(rank.values) >= _MAX_TAGS * (2 if self._watched.match(key.tag) else 1):
            return None
        counter = key.loop.counter if key.loop else None
        line = Line(line.number, line.text[:400])
        return rank.values.setdefault(key, _Values(line, counter, self._scratch))

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        passes = [
            [run for job in jobs for run in self._runs_of(job, name, scratch)]
            for jobs in self._ranks.values()
        ]
        judged = [it for it in passes if it and any(map(self._is_watched, it[0].series))]
        passes = sorted(judged or passes, key=_size, reverse=True)
        found = [_worst_of([*filter(None, runs)]) for runs in zip_longest(*passes)]
        if (ending := self._endings.ending) and (found or ending.kind != "finished"):
            found = found or [Run(name, scratch)]
            found[-1].ending = ending
        return numbered(found)

    def _is_watched(self, tag: str) -> bool:
        return is_watched(tag, self._watched)

    def _runs_of(self, rank: _Rank, name: str, scratch: IO[bytes]) -> list[Run]:
        found = self._with_loss(_named(_series_of(rank, self._watched)))
        if not found:
            return []
        judged = {tag: it for tag, it in found.items() if self._is_watched(tag)} or found
        stepped = [it for it in judged.values() if it.counter and it.goes_by(_Axis.STEP)]
        main = max(stepped or judged.values(), key=lambda it: it.size)
        restarts = bool(main.counter and main.counter.restarts)
        once_an_epoch = restarts and main.advances[_Axis.EPOCH] == main.advances[_Axis.STEP]
        axis = main.axis(_Axis.STEP if stepped and not once_an_epoch else _Axis.EPOCH)
        run = Run(name, scratch, notes=[*_notes(judged, main, axis), *self._other_notes(found)])
        for tag, values in found.items():
            run.series[tag] = _on_axis(values, main, axis, scratch)
            run.series[tag].spill()
        for tag, series in run.series.items():
            has_turned_blank = rank.blanks > 1 and len(series) > max(1, 10 * rank.earlier_blanks)
            if has_turned_blank and tag in rank.full_line and is_loss(tag, self._watched):
                last, before = (step for step, _ in islice(series.backwards(STEP_LIMIT), 2))
                gap = max(1, last - before)
                with_blanks_as_nan(run, tag, range(last + gap, STEP_LIMIT, gap)[: rank.blanks])
        run.resumes = [place[axis] for place in rank.resumes if axis is not _Axis.ORDER]
        for place, text in self._rollbacks:
            earlier = (order <= place.order for order, _ in main.tracks.get(_Axis.ORDER, ()))
            step = sum(earlier) - 1 if axis is _Axis.ORDER else place[axis]
            run.events.append(Detection("rollback", "", step, step, text))
        return passes_of(run, self._watched, counts_whole_run=restarts or axis is _Axis.EPOCH)

    def _with_loss(self, found: dict[str, _Values]) -> dict[str, _Values]:
        """Without the numbers that have no name, unless one has to be taken for the loss."""
        unnamed = [it for tag, it in found.items() if tag in _UNNAMED_TAGS and it.count_all() > 2]
        found = {tag: it for tag, it in found.items() if not tag.startswith(_UNNAMED_TAGS)}
        if not self._guesses or any(map(self._watched.match, found)):
            return found
        guesses = [it for names in _LOSS_NAMES for it in found if re.fullmatch(names, it, re.I)]
        if not unnamed:  # a wrong guess among these cannot call a run healthy
            guesses += [tag for tag, it in found.items() if it.counter and it.has_gone_bad()]
        if guesses:
            return {f"{it} (loss)" if it == guesses[0] else it: found[it] for it in found}
        if unnamed:
            return {UNNAMED: max(unnamed, key=lambda it: it.has_bad)} | found
        return found

    def _other_notes(self, found: dict[str, _Values]) -> Iterator[str]:
        for tag in found:
            if tag == UNNAMED or tag.endswith(" (loss)"):
                what = "a number without a name" if tag == UNNAMED else quoted(tag[:-7])
                yield f"Nothing is called a loss, so {what} was taken for it. See --tags."
        if self._cut:
            yield f"Line {self._cut} is cut off, and was left out."


def _has_three_digits(value: float) -> bool:
    """Settings are round numbers."""
    return math.isfinite(value) and value != float(f"{value:.1e}")


def _value(number: str) -> float:
    if multiple := MULTIPLES.get(number[-1]):
        return round(_value(number[:-1]) * multiple, 6)
    return float(number.replace(",", ""))


def _whole(numbers: list[str], place: int | None) -> int | None:
    if place is None:
        return None
    number = _value(numbers[place])
    return int(number) if 0 <= number < STEP_LIMIT else None


def _notice_epoch_over_step(layout: Layout, numbers: list[str]) -> None:
    """In `Batch 3/100`, `Batch 3/200`, what looked like the total is the step."""
    step, total = _whole(numbers, layout.step), _whole(numbers, layout.total) or 0
    last, layout.last_fraction = layout.last_fraction, (step, total)
    if layout.counter is Counter.BATCH and last and step == last[0] and total > last[1]:
        layout.epoch, layout.step, layout.total = layout.step, layout.total, None


def _stepped(rank: _Rank, tag: str) -> _Values | None:
    """The values of `tag`, in any letter case, that came in lines with a step or an epoch."""
    loops = [*chain(*rank.loops.values()), None]
    keys = (_Key(it, loop, not loop) for it in (tag, tag.lower(), tag.title()) for loop in loops)
    return max(filter(None, map(rank.values.get, keys)), key=lambda it: it.size, default=None)


def _series_of(rank: _Rank, watched: Globs) -> dict[_Key, _Values]:
    """Without settings, which each rank may print, and without what the source code says."""
    counted_losses = (
        it for key, it in rank.values.items() if key.loop and it.size > 1 and watched.match(key.tag)
    )
    start = min((it.first_order for it in counted_losses), default=0)
    return {
        key: it
        for key, it in rank.values.items()
        if _is_series(key, it) and not (it.place.order < start and _may_be_preamble(key, it))
    }


def _may_be_preamble(key: _Key, values: _Values) -> bool:
    """A numbered row, as in a model's summary, seems to have a step."""
    if key.loop:
        return values.size == 1 and not (values.is_measured or values.has_bad)
    return values.size < 5


def _is_series(key: _Key, values: _Values) -> bool:
    if key.loop or key.has_epoch:
        return values.size > 1 or not _SETTING.search(key.tag)
    if _SETTING.search(key.tag) and not (values.goes_by(_Axis.STEP) and values.size > 2):
        return False
    if values.has_bad:
        return values.size > 1 or (key.tag.lower().endswith("loss") and math.isnan(values.last))
    is_placed = values.axis(_Axis.STEP) is not _Axis.ORDER
    if values.size == 1:
        return is_placed and values.is_measured
    is_noisy = values.varies and (values.is_measured or values.size > 4)
    return is_noisy or (is_placed and values.size > 2)


def _named(series: dict[_Key, _Values]) -> dict[str, _Values]:
    """Of the series that have one tag, the longest with steps keeps it."""
    names: dict[_Key, str] = {}
    seen: dict[str, int] = {}
    for key in sorted(series, key=lambda it: (it.loop is None, -series[it].size)):
        seen[key.tag] = number = seen.get(key.tag, 0) + 1
        names[key] = key.tag if number == 1 else f"{key.tag} #{number}"
    return {names[key]: values for key, values in series.items()}


def _on_axis(values: _Values, main: _Values, axis: _Axis, scratch: IO[bytes]) -> Series:
    """All series of a run have the axis of its main loss, so that their steps can be compared."""
    if axis is not _Axis.ORDER or len(values.tracks) == 1:
        track = values.tracks.get(axis) or values.tracks[_Axis.STEP]
        if values.counter or main.counter or (values.size == main.size and values.goes_by(axis)):
            return track
    own = values.tracks[_Axis.ORDER]
    if axis is _Axis.ORDER and len(own) == len(main.tracks[axis]):
        return Series.of(enumerate(value for _, value in own), scratch)
    orders = (order for order, _ in main.tracks[_Axis.ORDER])
    steps = count() if axis is _Axis.ORDER else (step for step, _ in main.tracks[axis])
    return Track.of(_beside(own, zip(orders, steps, strict=False)), scratch)


def _beside(values: Series, steps: Iterator[tuple[int, int]]) -> Iterator[Point]:
    """Gives each value the last of `steps` that was printed by then. Both are by their order."""
    _, step = following = next(steps)
    for order, value in values:
        while following[0] <= order:
            step, following = following[1], next(steps, (STEP_LIMIT, 0))
        yield step, value


def _notes(judged: dict[str, _Values], main: _Values, axis: _Axis) -> Iterator[str]:
    """Which lines were taken for what."""
    by_line: dict[Line, list[str]] = {}
    for tag, values in sorted(judged.items(), key=lambda it: -it[1].size):
        by_line.setdefault(values.first_line, []).append(tag)
    for line, tags in list(by_line.items())[:_KINDS_IN_NOTE]:
        size = len(main.tracks[axis]) if judged[tags[0]] is main else judged[tags[0]].size
        text = quoted(shortened(" ".join(without_escapes(line.text).split()), 120))
        what = f"{counted(size, 'value')} of {listed(tags, 4)}"
        yield f"Read {what} from lines such as line {line.number}: {text}."
    if axis is _Axis.ORDER:
        yield "There are no steps, so the values are counted from 0."
    elif axis is _Axis.EPOCH:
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
        all_ranks = [it.series[tag] for it in ranks if tag in it.series]
        merged = Series.of(_one_a_step(all_ranks), run.scratch) if all_ranks[1:] else all_ranks[0]
        run.series[tag] = merged
    if others:
        run.notes.append(f"{len(ranks):,} ranks print. A step is bad if it is on any of them.")
    return run


def _one_a_step(ranks: list[Series]) -> Iterator[Point]:
    for _, points in groupby(heapq.merge(*ranks, key=itemgetter(0)), itemgetter(0)):
        yield min(points, key=lambda point: math.isfinite(point[1]))
