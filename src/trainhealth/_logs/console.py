"""Reads console output line by line: finds the values among warnings, settings and tracebacks.

`console_lines` says what a line's numbers are, `console_ranks` collects them, and `console_runs`
makes runs of them.

| In the log                                        | Is read as                                |
|---------------------------------------------------|-------------------------------------------|
| A line without a step                             | The step before it, the epoch, or a count |
| A step that a bar or another rank prints again    | One value, which is bad if any was        |
| Lines that go on to the end without the loss      | NaN, which Megatron does not print        |
| `Test:` or `Validating...` before the values      | A prefix of their tags: `test/Loss`       |
| One name in lines of two kinds                    | Two series: `loss` and `loss #2`          |
| An epoch that returns to the first                | Another job: `PATH [pass 2]`              |
| `Loaded checkpoint`, `Resuming`                   | A resume                                  |
| Times, paths, code, settings, `best_loss`         | Nothing                                   |
"""

import math
import re
from itertools import chain
from typing import IO

from .._counts import STEP_LIMIT
from .._globs import Globs
from .cells import MULTIPLES
from .console_lines import NUMBER, Counter, Layout, heading_in, is_evaluation, layout_of
from .console_ranks import UNNAMED_TAGS, LinePosition, PrintedSeries, Rank, SeriesKey
from .console_runs import RunBuilder
from .console_text import as_pairs, header_in, prints_in
from .endings import CHATTER, STEP, TICK, EndingReader
from .lines import Line
from .passes import is_loss, numbered
from .series import Run

_MAX_LAYOUTS = 2000
#: The limit on names for each rank, since free text gives ever new ones.
_MAX_TAGS = 2000
#: Any further jobs in one file are told apart by their steps alone.
_MAX_JOBS = 100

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
#: Our own alerts. After the first two, the earlier losses no longer count. The others quote values.
_ROLLBACK = re.compile(r"(?P<kept>Rolled back from step \d+ to .*)|\d+\D+Nothing was rolled back,")
_OUR_MESSAGE = re.compile(
    r"'[^']+'(?: (?:was|has|held|keeps|spiked) \D|: [\d,]+ (?:NaN|[-+]Inf))|Last finite value"
    r"|(?:Non-finite|Extreme) [a-z ]+ at step \d+ \(rank|Extreme steps keep|those weights had a"
)
#: What a name says of a number that is no measurement of this step.
_SUMMARY = re.compile(
    r"best|lowest|improved|(?:de|in)creased|(?<![a-z])(?:min|prev|previous|last|old)(?![a-z])", re.I
)


class ConsoleLog:
    """Reads console output. With `guesses`, it picks a loss even if none is called so."""

    def __init__(self, watched: Globs, scratch: IO[bytes], *, guesses: bool) -> None:
        self._watched, self._scratch, self._guesses = watched, scratch, guesses
        self._layouts: dict[str, Layout] = {}
        self._endings = EndingReader()
        self._has_progressed = False
        #: Where the last line with numbers was, and each rollback since the start.
        self._place = LinePosition(-1, -1, 0)
        self._rollbacks: dict[str, tuple[LinePosition, bool]] = {}
        #: One for each job that has written to the file.
        self._ranks: dict[str, list[Rank]] = {}
        self._header: list[list[str]] = []
        self._heading = ""
        #: The last line with a loss, and the last epoch and step that such lines gave.
        self._last_layout: Layout | None = None
        self._last_count = (-1, -1)
        #: That line, if its step went back. It is only a remark, unless the next has its shape.
        self._held: tuple[list[str], Line] | None = None
        self._last_code_line = self._last_loss_line = -math.inf
        self._is_resuming = False
        self._cut: int | None = None

    def take(self, line: Line) -> None:
        if line.number > self._last_loss_line + _HEADING_WITHIN:
            self._heading = ""
        *earlier, last = prints_in(line.text)
        for text in earlier:
            self._take_print(Line(line.number, text))
        self._take_print(Line(line.number, last, line.may_be_cut))

    def _take_print(self, line: Line) -> None:
        text = line.text
        if line.number < self._last_code_line + _PROSE_WITHIN and _PROSE.match(text):
            return
        if self._header and (pairs := as_pairs(text, self._header)):
            text = pairs
        parts = NUMBER.split(text)
        shape = _DRAWING.sub("", "\0".join(parts[::2]))
        layout = self._layouts.get(shape) or self._learn_layout(shape, text)
        if layout.may_end and (rollback := _ROLLBACK.search(text)):
            self._rollbacks.setdefault(rollback[0], (self._place, bool(rollback["kept"])))
            return
        layout.may_end = layout.may_end and self._endings.take(text)
        if layout.is_code:
            self._last_code_line = line.number
            return
        if not self._has_progressed:  # the steps may be printed to another file
            self._endings.note_progress(CHATTER)
        if line.number <= self._last_loss_line + _HEADING_WITHIN and not layout.values:
            self._heading = layout.heading or self._heading
        if not layout.has_loss and _RESUME.search(text):
            self._is_resuming = self._last_layout is not None
        if layout.values or layout.unnamed or layout.counter or layout.epoch is not None:
            self._take_numbers(parts[1::2], layout, line)
            if not layout.may_end:
                self._note_progress(parts[1::2], layout)
        elif header := header_in(text):
            self._header = header

    def _note_progress(self, numbers: list[str], layout: Layout) -> None:
        """Count a line as progress if an earlier one of its shape had another step or loss.

        The summaries and messages at a job's exit have steps too, but each comes only once.
        """
        places = [place for place in (layout.step, layout.epoch) if place is not None]
        is_counted = (
            layout.is_bar or layout.epoch is not None or (layout.counter or 0) > Counter.FRACTION
        )
        if layout.has_loss or is_counted:
            mark = [numbers[place] for place in places or (place for place, _ in layout.values)]
            if layout.last_mark not in (None, mark):
                self._has_progressed = True
                self._endings.note_progress(STEP if layout.has_loss and not layout.is_bar else TICK)
            layout.last_mark = mark

    def _learn_layout(self, shape: str, text: str) -> Layout:
        """Work out the layout of a line, and keep it for others of its shape."""
        if _CODE.match(text):
            layout = Layout(is_code=True)
        else:
            is_settings = len(_NO_NUMBER.findall(text)) > 3
            layout = Layout() if is_settings or _OUR_MESSAGE.search(text) else layout_of(text)
            layout.heading = heading_in(text)
            layout.values = [pair for pair in layout.values if not _SUMMARY.search(pair[1])]
            tags = [tag for _, tag in layout.values if not is_evaluation(tag)]
            layout.has_loss = any(map(self._watched.match, tags))
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[shape] = layout
        return layout

    def _take_numbers(self, numbers: list[str], layout: Layout, line: Line) -> None:
        """Move the line's rank to the step that it shows, and add its values there."""
        has_loss = layout.has_loss
        if layout.total is not None and layout.epoch is None:
            _notice_epoch_over_step(layout, numbers)
        step, epoch = _whole(numbers, layout.step), _whole(numbers, layout.epoch)
        if layout.is_bar and step == 0:
            return  # what it shows is left from before
        if has_loss:
            held, self._held = self._held, None
            if held and layout is self._last_layout:  # it began a job that prints in another way
                self._take_numbers(held[0], layout, held[1])
            if self._is_about_earlier_step(layout, epoch, step):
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
            values = [*zip(layout.unnamed, UNNAMED_TAGS, strict=False), *values]
        order = self._place.order + 1
        place = LinePosition(position, -1 if rank.epoch is None else rank.epoch, order)
        self._place = place
        if self._is_resuming and has_loss:
            self._is_resuming, rank.resumes = False, (*rank.resumes[-_MAX_JOBS:], place)
        if not (layout.is_evaluation or line.may_be_cut) and (counter or epoch is not None):
            self._count_blanks(rank, layout, (place.epoch, step or 0), line.text)
        has_epoch = loop is None and layout.epoch is not None
        for index, tag in values:
            value, key = _value(numbers[index]), SeriesKey(tag, loop, has_epoch)
            series = rank.values.get(key)
            is_message = not (series or counter or has_epoch or math.isfinite(value))
            if is_message and (series := _series_with_steps(rank, tag)):
                series.add_again(value, order)  # as in "Loss is nan, stopping training"
            elif series := series or self._begin(rank, key, line):
                is_old = layout.is_bar and series.is_left_over(value, place.epoch)
                if not (is_old and is_evaluation(tag) and not layout.is_evaluation):
                    series.add(value, place, once_a_step=step is not None, is_bar=layout.is_bar)

    def _count_blanks(self, rank: Rank, layout: Layout, at: tuple[int, int], text: str) -> None:
        """Count the lines that go on as before, but leave out the loss or its number."""
        tags = frozenset(tag for _, tag in layout.values)
        if tags == rank.full_line or any(is_loss(tag, self._watched) for tag in tags):
            rank.earlier_blanks += rank.blanks
            rank.full_line, rank.full_count, rank.blanks = tags, at, 0
            return
        is_alike = 2 * len(tags) >= len(rank.full_line) or self._watched.match(text)
        if at > rank.full_count and tags < rank.full_line and is_alike:
            rank.full_count, rank.blanks = at, rank.blanks + 1

    def _is_about_earlier_step(self, layout: Layout, epoch: int | None, step: int | None) -> bool:
        """Whether a line is a remark such as "Best model: step 200, loss 1.2", not a resume."""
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

    def _rank_of(self, numbers: list[str], layout: Layout, may_start_job: bool) -> Rank:
        """The state of the rank that printed the line: a new one if the line begins another job."""
        name = "" if layout.rank is None else numbers[layout.rank]
        if name not in self._ranks and len(self._ranks) >= _MAX_TAGS:
            name = ""
        jobs = self._ranks.get(name) or self._ranks.setdefault(name, [Rank()])
        rank = jobs[-1]
        if layout.epoch is not None:
            rank.exact_epoch = _value(numbers[layout.epoch])
        if may_start_job and len(jobs) < _MAX_JOBS and rank.starts_over(layout):
            jobs.append(rank.next_job())
        return jobs[-1]

    def _under_heading(self, layout: Layout, epoch: int | None, step: int | None) -> Layout:
        """The line's layout, as an evaluation's if it repeats an epoch under such a heading."""
        last_epoch, last_step = layout.last_count
        is_over = step is None or step < (last_step or 0)
        if not (self._heading and is_over and epoch is not None and epoch == last_epoch):
            self._heading, layout.last_count = "", (epoch, step)
            return layout
        if step is None:  # nothing would show where the training goes on
            layout.last_count = None, None
        return layout.under(self._heading)

    def _begin(self, rank: Rank, key: SeriesKey, line: Line) -> PrintedSeries | None:
        if len(rank.values) >= _MAX_TAGS * (2 if self._watched.match(key.tag) else 1):
            return None
        counter = key.loop.counter if key.loop else None
        line = Line(line.number, line.text[:400])
        return rank.values.setdefault(key, PrintedSeries(line, counter, self._scratch))

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        builder = RunBuilder(name, scratch, self._watched, self._guesses, self._rollbacks)
        found = builder.runs(self._ranks.values())
        for run in found if self._cut else ():
            run.notes.append(f"Line {self._cut} is cut off, and was left out.")
        if (ending := self._endings.ending) and (found or ending.kind != "finished"):
            found = found or [Run(name, scratch)]
            found[-1].ending = ending
        return numbered(found)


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
    """Correct a layout whose total grows, as in `Batch 3/100`, `Batch 3/200`: it is the step."""
    step, total = _whole(numbers, layout.step), _whole(numbers, layout.total) or 0
    last, layout.last_fraction = layout.last_fraction, (step, total)
    if layout.counter is Counter.BATCH and last and step == last[0] and total > last[1]:
        layout.epoch, layout.step, layout.total = layout.step, layout.total, None


def _series_with_steps(rank: Rank, tag: str) -> PrintedSeries | None:
    """The values of `tag`, in any letter case, that came in lines with a step or an epoch."""
    loops = [*chain(*rank.loops.values()), None]
    keys = (
        SeriesKey(spelling, loop, not loop)
        for spelling in (tag, tag.lower(), tag.title())
        for loop in loops
    )
    return max(
        filter(None, map(rank.values.get, keys)), key=lambda values: values.size, default=None
    )
