"""CSV and its relatives: finding the separator and the header among whatever else is there."""

import contextlib
import csv
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import IO, NamedTuple

from .._globs import Globs
from .._text import quoted
from .cells import Notation, is_number
from .files import InputError
from .lines import Line
from .series import UNNAMED, Run
from .table import EPOCH_NAMES, STEP_NAMES, VALUE_NAMES, Row, Table, find_name, plain_name

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100  # lines
_MAX_LINES_IN_CELL = 1000
_TELLING_NAMES = frozenset(STEP_NAMES + EPOCH_NAMES + VALUE_NAMES)


class Header(NamedTuple):
    line: int
    names: list[str]
    separator: str

    def share_of_rows(self, lines: Sequence[Line]) -> float:
        """How many of the `lines` below it are rows that fit."""
        below = [line for line in lines[: _HEADER_WITHIN * 3] if line.number > self.line]
        rows = [cells for _, cells in _rows(below, self.separator) if cells != self.names]
        fits = sum(len(row) <= len(self.names) and any(map(is_number, row)) for row in rows)
        return fits / max(1, len(rows))

    def has_column(self, watched: Globs) -> bool:
        """Whether a name shows that this is a log: that of a step, an epoch or a watched tag."""
        axis = find_name(self.names, STEP_NAMES + EPOCH_NAMES)
        return axis is not None or any(map(watched.match, self.names))


class CsvLog(Table):
    """Reads CSV. `head` is the first lines, which show the notation. They are fed again."""

    def __init__(
        self, header: Header, head: Sequence[Line], path: str, watched: Globs, scratch: IO[bytes]
    ) -> None:
        names = Counter(header.names)
        if twice := [name for name, times in names.items() if name and times > 1]:
            raise InputError(f"line {header.line}: two columns are called {quoted(twice[0])}")
        super().__init__(watched, scratch, title=title_of(path), notation=_notation(head, header))
        self._header = header
        self._exported = _exported_runs(header.names)
        self._shared = [index for index, name in enumerate(header.names) if " - " not in name]
        self._open: list[Line] = []
        self._has_rows = False

    def take(self, line: Line) -> None:
        if line.number <= self._header.line:
            return
        if self._open or _ends_in_quotes(line.text, self._header.separator):
            self._take_quoted(line)
        else:
            self._take_row(line)

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        if self._open and not growing:
            self._give_up_on_quotes()
        return super().runs(name, scratch, growing=growing)

    def _take_quoted(self, line: Line) -> None:
        """Join the lines of a quoted cell, allowing for a torn row that lacks its last quote."""
        separator = self._header.separator
        is_row = False
        if self._open and not _ends_in_quotes(line.text, separator):
            cells = _cells(line.text, separator)
            is_row = len(cells) == len(self._header.names) and is_number(cells[0])
        if is_row or len(self._open) >= _MAX_LINES_IN_CELL:
            self._give_up_on_quotes()
            self.take(line)
            return
        self._open.append(line)
        text = "\n".join(quoted_line.text for quoted_line in self._open)
        if not _ends_in_quotes(text, separator):
            number, self._open = self._open[0].number, []
            self._take_row(Line(number, text, line.may_be_cut))

    def _give_up_on_quotes(self) -> None:
        (first, *rest), self._open = self._open, []
        self._misfit(first, f"line {first.number} opens a quote that is not closed")
        for line in rest:
            self._take_row(line)

    def _take_row(self, line: Line) -> None:
        names = self._header.names
        try:
            cells = _cells(line.text, self._header.separator)
        except csv.Error as error:
            self._misfit(line, f"line {line.number}: {error}")
            return
        width = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if not cells or cells == names:  # a resumed run repeats the header
            return
        if not any(map(is_number, cells)):
            if self._has_rows and _telling_names(cells) > 1:
                raise InputError(
                    f"line {line.number} is a second header, with other columns: split the file"
                )
            self.skipped.foreign(line.number)
        elif len(cells) > len(names):
            self._misfit(
                line,
                f"line {line.number} has {len(cells)} cells, but the header has {len(names)} "
                "(a number with a comma in it needs quotes, or semicolons between the cells)",
            )
        elif line.may_be_cut and width < len(names):
            self.skipped.cut = line.number
        else:
            self._has_rows = True
            cells += [""] * (len(names) - len(cells))
            for row in self._rows_in(cells):
                self.add(row, line.number, may_be_cut=line.may_be_cut)

    def _rows_in(self, cells: list[str]) -> Iterator[Row]:
        names = self._header.names
        if not self._exported:
            row: Row = dict(zip(names, cells, strict=True))
            row.pop("", None)
            yield row
        for run, columns in self._exported.items():
            if any(cells[index] for index in columns):
                own = {tag: cells[index] for index, tag in columns.items()}
                yield {**{names[index]: cells[index] for index in self._shared}, **own, "run": run}

    def _misfit(self, line: Line, cause: str) -> None:
        self.skipped.misfit(line.number, cause, may_be_cut=line.may_be_cut and self._has_rows)


def _exported_runs(names: list[str]) -> dict[str, dict[int, str]]:
    """The tags of each run by their column, if this is the export of one of W&B's charts.

    After the chart's axis, it has the columns `RUN - TAG`, `RUN - TAG__MIN` and `RUN - TAG__MAX`.
    """
    has_ranges = any(name.upper().endswith("__MIN") for name in names)
    if not (has_ranges or (names[0] == "Step" and all(" - " in name for name in names[1:]))):
        return {}
    runs: dict[str, dict[int, str]] = {}
    for index, name in enumerate(names):
        run, _, tag = name.rpartition(" - ")
        if run and not tag.upper().endswith(("__MIN", "__MAX")):
            runs.setdefault(run, {})[index] = tag
    return runs


def _ends_in_quotes(text: str, separator: str) -> bool:
    """Whether a line ends inside a quoted cell. Only a quote at a cell's start opens one."""
    if not text.count('"') % 2:
        return False
    cell_start = f"(?:^|(?<={re.escape(separator)})) *+"
    closed = re.sub(f'{cell_start}"(?:[^"]|"")*+"', "", text)
    return re.search(f'{cell_start}"', closed) is not None


def _cells(text: str, separator: str) -> list[str]:
    if '"' in text:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    else:
        cells = text.split(separator)
    return [cell.strip() for cell in cells]


def _rows(lines: Sequence[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, without the empty cells at their ends."""
    for line in lines:
        # With a wrong separator, a wide row is one cell that is too long.
        with contextlib.suppress(csv.Error):
            cells = _cells(line.text, separator)
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line.number, cells


def find_header(lines: Sequence[Line]) -> Header | None:
    lines = lines[:_HEADER_WITHIN]
    if candidates := [candidate for mark in _SEPARATORS for candidate in _candidates(lines, mark)]:
        return max(candidates, key=itemgetter(0))[1]
    if lines and all(is_number(line.text) and "," not in line.text for line in lines):
        return Header(0, ["value"], ";")
    return None


def _candidates(lines: Sequence[Line], separator: str) -> Iterator[tuple[tuple[int, ...], Header]]:
    """The rows without numbers that could be the header, each after its score."""
    above: list[tuple[int, list[str]]] = []
    for number, row in _rows(lines, separator):
        if not any(map(is_number, row)):
            above.append((number, row))
            continue
        for line, cells in above:
            names = [cells[0].lstrip("# "), *cells[1:]]  # numpy.savetxt puts # before a header
            telling = _telling_names(names)
            # One that is plainly the header stands, so that a row which does not fit is refused.
            if len(names) >= len(row) or telling > 1:
                yield (telling, len(names), -number, line), Header(line, names, separator)
        if is_number(row[0]) and any(_telling_names(cells) for _, cells in above):
            return  # the table has begun
        above.clear()


def _telling_names(names: list[str]) -> int:
    return sum(name in _TELLING_NAMES or "loss" in name for name in map(plain_name, names))


def _notation(head: Sequence[Line], header: Header) -> Notation:
    def cells() -> Iterator[str]:
        rows = _rows([line for line in head if line.number > header.line], header.separator)
        return chain.from_iterable(cells for _, cells in rows)

    if header.separator == "," and not any('"' in line.text for line in head):
        return Notation()
    if header.separator == ";" or any("," in cell and is_number(cell) for cell in cells()):
        return Notation.of(cells())
    return Notation()


def title_of(path: str) -> str:
    """The tag in the name of a file that was downloaded from TensorBoard."""
    name = os.path.splitext(os.path.basename(path).removesuffix(".gz"))[0]
    found = re.fullmatch(r"run[-_].*?[-_]tag[-_](.+)", name)
    return found[1] if found else UNNAMED
