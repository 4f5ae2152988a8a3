"""Numbers as programs, spreadsheets and people write them."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable

_NOT_LOGGED = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "none", "null"})
_WRAPPED = re.compile(r"(?:tensor|(?:np\.|numpy\.)?float\d+)\(([^,()]+)(?:,.*)?\)")
_NUMERIC = re.compile(r"[-+.,\d]|nan|inf|tensor|np\.|numpy\.|float")
_RESPELLED = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{INFINITY}": "inf"}
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", "")
)
#: The shapes that show which mark is the decimal one.
_SHAPES = {
    ".": re.compile(r"[+-]?(?:\d*(?:\.\d*)?(?:e[+-]?\d+)?|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?)"),
    ",": re.compile(r"[+-]?(?:\d*(?:,\d+)?(?:e[+-]?\d+)?|[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?)"),
}
_OTHER = {".": ",", ",": "."}
#: As in a step of 12K.
MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6}


class Notation:
    """How the numbers of one file are written.

    Most show by their shape whether the point or the comma is decimal. For one such as 1,234 the
    file's other numbers decide. If they cannot, its mark is taken as decimal.
    """

    def __init__(self, decimal_marks: Iterable[str] = ".", *, whole: bool = False) -> None:
        """With `whole`, a mark that can separate thousands does so."""
        self._decimal_marks = frozenset(decimal_marks)
        self._whole = whole
        #: A cell whose comma was taken as decimal for want of evidence.
        self.guessed: str | None = None

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Notation":
        shown = (_possible_marks(_respelled(cell)) for cell in cells)
        return cls(marks[0] for marks in shown if len(marks) == 1)

    def for_steps(self, cells: Collection[object]) -> "Notation":
        """The notation of the steps: 1.000 is a thousand, unless all steps have decimals."""
        marks = self._decimal_marks
        has_decimals = any(all(mark in str(cell) for cell in cells) for mark in marks)
        return self if has_decimals else Notation((), whole=True)

    def read(self, cell: object) -> float | None:
        """Parse a cell: None if it is blank, and `ValueError` if it is not a number."""
        if cell is None or type(cell) is float:
            return cell
        if type(cell) is int:
            return float(cell) if cell.bit_length() < 1024 else math.inf if cell > 0 else -math.inf
        if not isinstance(cell, str):
            raise ValueError(cell)
        if "." in self._decimal_marks or "." not in cell:
            try:
                return float(cell)
            except ValueError:
                pass
        if cell[-1:] in MULTIPLES and cell[-2:-1].isdigit():
            return round((self.read(cell[:-1]) or 0) * MULTIPLES[cell[-1]], 6)
        text = _respelled(cell)
        if text in _NOT_LOGGED:
            return None
        if not _NUMERIC.match(text):
            raise ValueError(cell)
        if wrapped := _WRAPPED.fullmatch(text):
            return float(wrapped[1])
        decimal = self._decimal_mark(text)
        if decimal is None:
            return float(text.removesuffix("(ind)"))  # Microsoft's C library prints -nan(ind)
        return float(text.replace(_OTHER[decimal], "").replace(decimal, "."))

    def _decimal_mark(self, text: str) -> str | None:
        marks = _possible_marks(text)
        if len(marks) < 2:
            return marks[0] if marks else None
        mark = "," if "," in text else "."
        if mark in self._decimal_marks:
            return mark
        if self._decimal_marks or self._whole:
            return _OTHER[mark]
        if mark == "," and not self.guessed:
            self.guessed = text
        return mark


_PLAIN = Notation()


def _respelled(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell.translate(_RESPELLED))
    return cell.strip().lower()


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, shape in _SHAPES.items() if shape.fullmatch(text)]


def is_number(cell: object) -> bool:
    try:
        return _PLAIN.read(cell) is not None
    except ValueError:
        return False
