"""From rows of named cells, whether of CSV, of JSON or of a tracker, to runs.

A column's name says what it is: the step, something that divides the file into runs, a label for
the row's values, or else a tag. The first rows settle that, and the rest are streamed. Nothing is
guessed in silence: a doubt becomes a note, or a refusal if the tag is watched.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import IO, NamedTuple, TypeAlias

from .._counts import STEP_LIMIT
from .._globs import Globs
from .._text import counted, quoted, shortened
from .cells import Notation
from .files import InputError
from .passes import StepCounter, Track, is_loss, is_watched, numbered, passes_of, with_blanks_as_nan
from .series import UNNAMED, Run

# Each in order of preference, and spelled as `plain_name` leaves it.
STEP_NAMES = (
    *("globalstep", "trainerglobalstep", "trainglobalstep", "step", "steps", "currentsteps"),
    *("iteration", "iterations", "iter", "numupdates", "timetotaltimesteps", "batchidx"),
)
EPOCH_NAMES = ("epoch", "epochs")
VALUE_NAMES = ("value", "values")
RUN_NAMES = ("run", "runid", "runname")
#: These divide a file too, unless the steps just go on whatever they say.
DIVIDER_NAMES = (
    *("experiment", "trial", "trialid", "model", "method", "optimizer", "variant", "config"),
    *("seed", "fold", "kfold", "repeat", "rank", "globalrank", "localrank", "worker"),
)
TAG_NAMES = ("tag", "metric", "key", "name")
_SPLIT_NAMES = ("split", "phase", "mode", "stage")

MAX_RUNS = 10_000
_HEAD_CELLS = 20_000
#: After this many cells all series go to disk, so that memory does not grow with the columns.
_SPILL_CELLS = 500_000
_MISFITS_IN_A_ROW = 3
#: A table of fewer rows may have been typed, with its steps filled in ahead of their values.
_TYPED_ROWS = 10
#: What is left of a number when its line is torn, or when other text runs into it.
_TORN_NUMBER = re.compile(r"[+-]?(\.?\d.*|\.|na?|in?|nan.*|inf.*|)", re.IGNORECASE | re.DOTALL)
#: Goes before a tag that a row gives in a cell, to keep it apart from the names of columns.
_LABELLED = "\0"

Row: TypeAlias = dict[str, object]


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_name(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """Find a column by its usual names. The user's `step` comes before a tracker's `_step`."""
    spelled = {plain_name(name): name for name in sorted(names, key=lambda name: name[:1] != "_")}
    return next((spelled[name] for name in wanted if name in spelled), None)


class SkippedLines:
    """The lines that were left out. A stray one is noted, but a file that is misread is refused."""

    def __init__(self, unit: str = "line") -> None:
        self.unit = unit
        self.cut: int | None = None
        self._foreign = self._first_foreign = 0
        self._misfits = self._in_a_row = self._last_misfit = 0
        self._first_cause = self._streak_cause = ""

    def foreign(self, line: int) -> None:
        """Count a line that is plainly not a row, such as a stray print."""
        self._foreign += 1
        self._first_foreign = self._first_foreign or line

    def misfit(self, line: int, cause: str, *, may_be_cut: bool) -> None:
        """Count a row that does not fit because of `cause`, unless it may just be cut off."""
        if may_be_cut:
            self.cut = line
            return
        if self._misfits and line == self._last_misfit + 1:
            self._in_a_row += 1
        else:
            self._in_a_row, self._streak_cause = 1, cause
        self._misfits += 1
        self._last_misfit, self._first_cause = line, self._first_cause or cause
        if self._in_a_row >= _MISFITS_IN_A_ROW:
            raise InputError(self._streak_cause)

    def notes(self, rows: int) -> list[str]:
        """Notes on the skipped lines. Raises if they are too many for this number of `rows`."""
        if self._misfits and 2 * self._misfits >= rows:
            raise InputError(self._first_cause)
        notes = []
        if self._misfits:
            lines = counted(self._misfits, f"torn {self.unit}")
            notes.append(f"Skipped {lines}. The first: {self._first_cause}.")
        if self._foreign:
            lines = counted(self._foreign, self.unit)
            notes.append(
                f"Skipped {lines} of other text, first at {self.unit} {self._first_foreign}."
            )
        if self.cut is not None:
            notes.append(f"Line {self.cut} is cut off, and was left out.")
        return notes


class _Columns(NamedTuple):
    """The names of the columns that are not tags."""

    step: str | None
    epoch: str | None
    split: str | None
    value: str | None
    tag: str | None
    dividers: list[str]


@dataclass(slots=True)
class _Blanks:
    """The rows at the end of a run that lack the watched values which each row before them had."""

    rows_before: int = 0
    #: Rows in between that lacked them too, which shows that they are not logged in each.
    earlier: int = 0
    last_full: Row = field(default_factory=dict)
    steps: Track | None = None


@dataclass(slots=True)
class _Part:
    """The rows of one run, or of one seed, fold or rank."""

    #: By split and by column or label. The flag says whether the tag is a loss.
    tracks: dict[tuple[str, str], tuple[Track, bool]] = field(default_factory=dict)
    #: By split.
    counters: dict[str, StepCounter] = field(default_factory=lambda: defaultdict(StepCounter))
    rows: int = 0
    step: int = 0
    epoch: int | None = None
    blanks: _Blanks = field(default_factory=_Blanks)

    @property
    def restarts(self) -> bool:
        """Whether its steps begin again with each epoch."""
        return any(counter.restarts for counter in self.counters.values())


class Table:
    """Takes rows one by one, and gives the runs so far. A subclass finds the rows in a format.

    `title` is the tag for a column that is only called "value", and `prefix` goes before all
    others. `unit` is what the number of a row counts, for messages.
    """

    def __init__(
        self,
        watched: Globs,
        scratch: IO[bytes],
        *,
        title: str = UNNAMED,
        prefix: str = "",
        unit: str = "line",
        notation: Notation | None = None,
    ) -> None:
        self.skipped = SkippedLines(unit)
        self._watched, self._scratch = watched, scratch
        self._title, self._prefix = title, prefix
        self._notation = self._step_notation = notation or Notation()
        self._head: list[tuple[Row, int, bool]] = []
        self._columns: _Columns | None = None
        self._epochs_are_steps = False
        self._parts: dict[tuple[str, ...], _Part] = {}
        self._labels: tuple[str, ...] = ()
        self._cells = 0
        #: How often a watched tag was null, and where first.
        self._nulls: dict[str, tuple[int, int]] = {}
        #: The first cell that was no number, of watched columns that have had no number yet.
        self._texts: dict[str, str] = {}

    def add(self, row: Row, number: int, *, may_be_cut: bool = False) -> None:
        """Add a row. The table keeps it, and changes it."""
        self._cells += len(row) + 1
        if self._columns:
            self._take(self._columns, row, number, may_be_cut)
        else:
            self._head.append((row, number, may_be_cut))
            if self._cells > _HEAD_CELLS and len(self._head) >= 8:
                self._settle()
        if self._cells > _SPILL_CELLS:
            self._spill()

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        """The runs so far. What has to be copied goes into `scratch`."""
        columns = self._columns or (self._settle() if self._head else None)
        self._spill()
        notes = self.skipped.notes(sum(part.rows for part in self._parts.values()))
        if columns is None:
            return []
        notes += self._notes()
        # A run that is followed must not change its name when a second one begins.
        differs = [growing or len(set(labels)) > 1 for labels in zip(*self._parts, strict=True)]
        found = []
        for labels, part in self._parts.items():
            label = ", ".join(
                label if plain_name(column) in RUN_NAMES else f"{column} {label}"
                for column, label, is_shown in zip(columns.dividers, labels, differs, strict=True)
                if is_shown and label
            )
            run = Run(f"{name} [{label}]" if label else name, scratch, notes=list(notes))
            self._fill(run, part, columns)
            if run.series:
                whole = part.restarts or self._epochs_are_steps
                passes = passes_of(run, self._watched, counts_whole_run=whole, may_be_sorted=True)
                found += numbered(passes)
        return found

    def _settle(self) -> _Columns:
        """Decide from the first rows what each column is, and then take those rows."""
        rows = [row for row, _, _ in self._head]
        names = dict.fromkeys(chain.from_iterable(rows))
        step, epoch = self._step_column(rows, names), find_name(names, EPOCH_NAMES)
        value = find_name(names, VALUE_NAMES)
        tag = find_name(names, TAG_NAMES) if value else None
        if step:
            steps = [row[step] for row in rows if not _is_blank(row.get(step))]
            self._step_notation = self._notation.for_steps(steps)
        elif epoch:
            epochs = [self._epoch_in(row[epoch]) for row in rows if not _is_blank(row.get(epoch))]
            are_whole = [number is not None and number.is_integer() for number in epochs]
            self._epochs_are_steps = bool(epochs) and all(are_whole)
        dividers = [name for name in [find_name(names, RUN_NAMES)] if name]
        dividers += [
            name
            for name in names
            if plain_name(name) in DIVIDER_NAMES and _divides(rows, name, step or epoch)
        ]
        split = find_name(names, _SPLIT_NAMES)
        self._columns = columns = _Columns(step, epoch, split, value, tag, dividers)
        self._labels = ("",) * len(dividers)
        for entry in self._head:
            self._take(columns, *entry)
        self._head = []
        return columns

    def _step_column(self, rows: list[Row], names: Iterable[str]) -> str | None:
        """Choose the column of the steps: one that the rows with watched values have."""
        watched = [name for name in names if self._watched.match(name)]
        judged = [
            row for row in rows if not all(_is_blank(row.get(name)) for name in watched)
        ] or rows
        filled = {
            name: sum(not _is_blank(row.get(name)) for row in judged)
            for name in names
            if plain_name(name) in STEP_NAMES
        }
        usual = [name for name, count in filled.items() if 2 * count > len(judged)]
        return find_name(usual or [name for name in filled if filled[name]], STEP_NAMES)

    def _take(self, columns: _Columns, row: Row, number: int, may_be_cut: bool) -> None:
        ends_in_step = may_be_cut and next(reversed(row)) == (columns.step or columns.epoch)
        part = self._part_of(columns, row)
        split = _label(row.pop(columns.split, None)) if columns.split else ""
        tag = _label(row.pop(columns.tag, None)) if columns.tag else ""
        if tag and columns.value in row:
            row[_LABELLED + tag] = row.pop(columns.value)
        try:
            step = self._step_of(columns, row, part)
            values = self._numbers(row, split, part, number)
        except _TornRow as error:
            cause = f"{self.skipped.unit} {number}: {error}"
            self.skipped.misfit(number, cause, may_be_cut=may_be_cut)
            return
        if ends_in_step and step < part.step:
            self.skipped.cut = number
            return
        part.step = step
        if columns.step and part.epoch is not None:
            step = part.counters[split].place(step, part.epoch)
        part.rows += 1
        has_watched = False
        for (track, watched), value in values:
            track.add(step, value)
            has_watched |= watched
        self._note_blanks(part.blanks, row, step, has_watched)

    def _part_of(self, columns: _Columns, row: Row) -> _Part:
        """The part that a row belongs to: by default, that of the row before."""
        if columns.dividers:
            labels = zip(columns.dividers, self._labels, strict=True)
            self._labels = tuple(_label(row.pop(name, None)) or last for name, last in labels)
        if self._labels not in self._parts:
            if len(self._parts) >= MAX_RUNS:
                names = ", ".join(map(quoted, columns.dividers))
                raise InputError(
                    f"{names} divides it into more than the limit of {MAX_RUNS:,} runs"
                )
            self._parts[self._labels] = _Part()
        return self._parts[self._labels]

    def _step_of(self, columns: _Columns, row: Row, part: _Part) -> int:
        """The step of a row: by default, that of the row before."""
        if columns.epoch and (epoch := self._epoch_in(row.pop(columns.epoch, None))) is not None:
            part.epoch = int(epoch)
        if not columns.step:
            return (part.epoch or 0) if self._epochs_are_steps else part.rows
        cell = row.pop(columns.step, None)
        try:
            step = self._step_notation.read(cell)
        except ValueError:
            step = math.nan
        if step is None:
            return part.step
        if not (step.is_integer() and abs(step) < STEP_LIMIT):
            raise _TornRow(f"the step {_shown(cell)} is not a whole number of 64 bits")
        return int(step)

    def _epoch_in(self, cell: object) -> float | None:
        try:
            epoch = self._notation.read(cell.partition("/")[0] if isinstance(cell, str) else cell)
        except ValueError:
            return None
        return epoch if epoch is not None and abs(epoch) < STEP_LIMIT else None

    def _numbers(
        self, row: Row, split: str, part: _Part, number: int
    ) -> list[tuple[tuple[Track, bool], float]]:
        values, read, tracks = [], self._notation.read, part.tracks
        for name, cell in row.items():
            if cell == "":
                continue
            try:
                value = read(cell)
            except ValueError:
                self._check_text(self._tag(split, name), cell, number, (split, name) in tracks)
                continue
            if value is not None:
                values.append((tracks.get((split, name)) or self._begin(part, split, name), value))
            elif cell is None and is_watched(tag := self._tag(split, name), self._watched):
                count, first = self._nulls.get(tag, (0, number))
                self._nulls[tag] = count + 1, first
        return values

    def _begin(self, part: _Part, split: str, name: str) -> tuple[Track, bool]:
        if refusal := self._texts.get(tag := self._tag(split, name)):
            raise InputError(refusal)
        entry = part.tracks[split, name] = Track(self._scratch), is_loss(tag, self._watched)
        return entry

    def _check_text(self, tag: str, cell: object, number: int, has_numbers: bool) -> None:
        """Refuse text among the numbers of a watched column. Text alone may be names."""
        if not is_watched(tag, self._watched):
            return
        cause = f"{quoted(tag)} is {_shown(cell)}, which is no number"
        if has_numbers and isinstance(cell, str) and _TORN_NUMBER.fullmatch(cell):
            raise _TornRow(cause)
        refusal = (
            f"{self.skipped.unit} {number}: {cause} "
            "(write nan for a bad value, and nothing for one that was not logged)"
        )
        if has_numbers:
            raise InputError(refusal)
        self._texts.setdefault(tag, refusal)

    def _tag(self, split: str, name: str) -> str:
        assert self._columns
        if name.startswith(_LABELLED):
            tag = name.removeprefix(_LABELLED)
        else:
            tag = self._title if name == self._columns.value else self._prefix + name
        return f"{split}/{tag}" if split else tag

    def _note_blanks(self, blanks: _Blanks, row: Row, step: int, has_watched: bool) -> None:
        if has_watched:
            blanks.rows_before += 1
            blanks.earlier += len(blanks.steps or ())
            blanks.last_full, blanks.steps = row, None
        elif row.keys() == blanks.last_full.keys() and self._lacks_only_watched(row, blanks):
            blanks.steps = blanks.steps or Track(self._scratch)
            blanks.steps.add(step, math.nan)

    def _lacks_only_watched(self, row: Row, blanks: _Blanks) -> bool:
        """Whether the row goes on as those before it did, but without the loss."""
        if 10 * blanks.earlier > blanks.rows_before:
            return False
        # What turns NaN with the loss, such as the gradient norm, is blank too.
        others = (name for name in row if not is_loss(self._tag("", name), self._watched))
        filled = [name for name in others if not _is_blank(row[name])]
        is_record = bool(filled) or None in row.values() or blanks.rows_before >= _TYPED_ROWS
        return is_record and not any(_is_blank(blanks.last_full[name]) for name in filled)

    def _fill(self, run: Run, part: _Part, columns: _Columns) -> None:
        blanks, has_watched = part.blanks, False
        for (split, name), (track, watched) in part.tracks.items():
            if not track:
                continue  # its only row was torn
            run.series[tag := self._tag(split, name)] = track
            has_watched |= watched
            was_last = not _is_blank(blanks.last_full.get(name))
            if watched and was_last and blanks.steps and blanks.rows_before > 1 and not split:
                with_blanks_as_nan(run, tag, (step for step, _ in blanks.steps))
        if not has_watched:
            return
        if part.restarts:
            run.notes.append("The steps restart each epoch, so they were counted on.")
        elif self._epochs_are_steps:
            run.notes.append("There are no steps, so epochs stand in for them.")
        elif not columns.step:
            run.notes.append("There are no steps, so the values are counted from 0.")

    def _notes(self) -> list[str]:
        notes = [
            f"{quoted(tag)} has {counted(count, 'null')}, first at {self.skipped.unit} {first}. "
            "Some programs write NaN as null."
            for tag, (count, first) in self._nulls.items()
        ]
        if cell := self._notation.guessed:
            notes.append(f"The comma in numbers such as {cell} was read as a decimal comma.")
        return notes

    def _spill(self) -> None:
        self._cells = 0
        for part in self._parts.values():
            for track, _ in part.tracks.values():
                track.spill()


class _TornRow(Exception):
    """A row that cannot be read. The message is the cause."""


def _divides(rows: list[Row], name: str, axis: str | None) -> bool:
    """Whether a column divides the file into runs, unlike a measurement or a value that varies."""
    labels = [_label(row.get(name)) for row in rows]
    if any(re.fullmatch(r"-?\d*\.\d+(e.*)?", label) for label in labels):
        return False
    if len(set(labels) - {""}) < 2:
        return True
    if axis is None:
        return sum(a != b for a, b in pairwise(labels)) * 5 < len(rows)
    firsts: dict[str, str] = {}
    steps = (str(row.get(axis)) for row in rows)
    return any(
        firsts.setdefault(step, value) != value
        for step, value in zip(steps, labels, strict=True)
        if value
    )


def _label(cell: object) -> str:
    """A cell as the label of a run. pandas writes 2 as 2.0 in a column that has gaps."""
    return "" if cell is None else re.sub(r"^(\d+)\.0$", r"\1", str(cell))


def _is_blank(cell: object) -> bool:
    return cell is None or cell == ""


def _shown(cell: object) -> str:
    return quoted(shortened(str(cell), 40))
