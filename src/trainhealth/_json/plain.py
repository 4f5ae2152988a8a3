"""The fast path: data that needs nothing but a copy with names in place of its NaN and Inf.

It is taken a small piece at a time, because orjson reserves some 250 bytes of address space for
each value, and crashes the process if a limit such as `ulimit -v` refuses them.

The loop is in `_copier.c`, and again in Python for installs that had no compiler.
"""

import re
import struct
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, reduce
from math import inf, isfinite
from operator import countOf, iadd
from typing import Any, NamedTuple

from .numbers import Names

try:
    from . import _copier
except ImportError:
    HAS_COPIER = False
else:
    HAS_COPIER = True

#: The most that a piece may weigh. A value weighs 1, and so do this many characters of a string
#: or of a key.
MAX_WEIGHT = 8192
_CHARACTERS, _KEY_CHARACTERS = 16, 48
#: A piece that is not plain is cut down to this many items, which are then walked one by one.
_FEW = 8
#: The Python copier takes several frames a level, so it leaves deeper data to the walk.
_PYTHON_LEVELS = 16
_MIN_INT, _MAX_INT = -(2**63), 2**63 - 1
_ONLY_STR, _NUMBERS, _ROWS = frozenset({str}), frozenset({int, float}), frozenset({list, tuple})
#: The top byte of a float64 that is NaN, or 2**49 or more in magnitude.
_LARGE = re.compile(rb"[\x43-\x7f\xc3-\xff]")

_NUMPY_SCALARS: dict[str, type] = {
    "bool_": bool,
    **{f"float{bits}": float for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": int for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class Spelling(NamedTuple):
    """What stands for NaN, +Inf and -Inf, and for the strings that could be taken for them."""

    names: Names
    escapes: dict[str, Any]
    #: Whether an item of a list may be its own copy, if it needs no change. Other lists are always
    #: copied: another thread may append a NaN to a history before the copy is written.
    may_share: bool = False

    def of(self, number: float) -> float | str | None:
        if isfinite(number):
            return number
        return self.names[1 if number > 0 else 2 if number < 0 else 0]


def pieces(
    size: int, piece: Callable[[slice], object], levels: int, spelling: Spelling
) -> Iterator[tuple[range, Any]]:
    """Cut a container of `size` items into pieces, each with its `plain_copy` or None.

    `piece` makes a container of some of the items. Pieces grow while their items are plain and
    light, and shrink around those that are not.
    """
    start, length = 0, _FEW * _FEW
    while start < size:
        stop = min(start + length, size)
        found = plain_copy(piece(slice(start, stop)), levels, spelling)
        if found is None and stop - start > _FEW:
            length = max(_FEW, (stop - start) // _FEW)
            continue
        yield range(start, stop), found and found[0]
        start = stop
        if found:
            fitting = length * MAX_WEIGHT // (MAX_WEIGHT - found[1])
            length = max(_FEW, min(length * _FEW, fitting * 3 // 4))


def plain_copy(value: object, levels: int, spelling: Spelling) -> tuple[Any, int] | None:
    """A copy, and by how much it is lighter than `MAX_WEIGHT`.

    None unless the value is light enough, at most `levels` containers deep, and made of the types
    of JSON, with integers of 64 bits, and with strings or such integers as keys that stay distinct.
    """
    converters = _converters(sys.modules.get("numpy"))
    if HAS_COPIER:
        return _copier.copy(value, levels, MAX_WEIGHT, spelling, converters)
    copier = _PythonCopier(spelling, converters)
    try:
        return copier.copy(value, min(levels, _PYTHON_LEVELS)), copier.room
    except _NotPlain:
        return None


@cache
def _converters(numpy: object) -> dict[type, type]:
    """Common types that are as good as plain, and the types that they become."""
    scalars = {getattr(numpy, name, None): plain for name, plain in _NUMPY_SCALARS.items()}
    mappings: dict[type, type] = dict.fromkeys([OrderedDict, defaultdict, Counter], dict)
    return mappings | {kind: plain for kind, plain in scalars.items() if kind}


class _NotPlain(Exception):
    pass


class _PythonCopier:
    """Makes one `plain_copy`. Scalars and flat rows are handled inline, as calls cost most."""

    def __init__(self, spelling: Spelling, converters: dict[type, type]) -> None:
        self.room = MAX_WEIGHT - 1  # any other value is weighed with its container
        self._spelling = spelling
        self._converters = converters
        #: Keys that have been seen to need no change and to weigh nothing.
        self._light_keys: set[str] = set()

    def copy(self, value: Any, levels: int) -> Any:
        kind = type(value)
        if kind is str:
            self._weigh(len(value) // _CHARACTERS)
            return self._spelling.escapes.get(value, value)
        if kind is list or kind is tuple:
            return self._copy_items(value, levels - 1, self._spelling.may_share)
        if kind is dict:
            return self._copy_dict(value, levels - 1)
        if kind is float:
            return self._spelling.of(value)
        if value is None or kind is bool or (kind is int and _MIN_INT <= value <= _MAX_INT):
            return value
        if kind in self._converters:
            return self.copy(self._converters[kind](value), levels)
        raise _NotPlain

    def _copy_items(self, items: Any, levels: int, may_share: bool) -> list[Any]:
        self._weigh(len(items))
        if levels < 0:
            raise _NotPlain
        out = list(items)
        if len(out) > _FEW and type(out[0]) is float and countOf(map(type, out), float) == len(out):
            for_nan, for_posinf, for_neginf = self._spelling.names
            name = {inf: for_posinf, -inf: for_neginf}.get
            return [x if isfinite(x) else for_nan if x != x else name(x) for x in out]
        if not (may_share and levels and len(out) > _FEW and self._copy_table(out, levels)):
            self._copy_each(out, levels, may_share)
        return out

    def _copy_table(self, rows: list[Any], levels: int) -> bool:
        """Copy equally long rows of numbers with no Python loop. False for other items."""
        if type(rows[0]) not in _ROWS or not _ROWS.issuperset(map(type, rows)):
            return False
        width, *other_widths = set(map(len, rows))
        if other_widths or width * len(rows) > self.room:
            return False
        cells: list[Any] = reduce(iadd, rows, [])
        if not _NUMBERS.issuperset(map(type, cells)):
            return False
        try:
            top_bytes = struct.pack(f"<{width * len(rows)}d", *cells)[7::8]
        except struct.error:  # an integer beyond any float
            return False
        odd = {found.start() // width for found in _LARGE.finditer(top_bytes)}
        if len(odd) > len(rows) // _FEW:
            return False
        self._weigh(width * (len(rows) - len(odd)))
        for index in odd:
            rows[index] = self.copy(rows[index], levels)
        return True

    def _copy_each(self, out: list[Any], levels: int, may_share: bool) -> None:
        """Replace each item by its copy."""
        spell, escapes = self._spelling.of, self._spelling.escapes
        has_light_keys = self._light_keys.issuperset
        room = left = self.room if levels else -1  # for the cells of flat rows
        for index, item in enumerate(out):
            if type(item) is list or type(item) is tuple:
                cells: Any = item
            elif type(item) is dict and has_light_keys(item):
                cells = item.values()
            else:
                if type(item) is float:
                    out[index] = spell(item)
                elif not (
                    (type(item) is int and item.bit_length() < 64)
                    or (type(item) is str and len(item) < _CHARACTERS and item not in escapes)
                ):
                    out[index] = self.copy(item, levels)
                continue
            left -= len(item)
            if left < 0:
                raise _NotPlain
            finite = True
            for cell in cells:
                if type(cell) is float:
                    if not isfinite(cell):
                        finite = False
                elif type(cell) is int:
                    if cell.bit_length() > 63:
                        break
                elif not (
                    (type(cell) is str and len(cell) < _CHARACTERS and cell not in escapes)
                    or cell is None
                    or type(cell) is bool
                ):
                    break
            else:
                if finite and may_share:
                    continue
                # A subclass of str passes for a light key, and a copy must not hold one.
                if cells is item or _ONLY_STR.issuperset(map(type, item)):
                    row: Any = [*item] if cells is item else {**item}
                    if not finite:
                        for key, cell in enumerate(row) if cells is item else row.items():
                            if type(cell) is float:
                                row[key] = spell(cell)
                    out[index] = row
                    continue
            left += len(item)
            out[index] = self.copy(item, levels)
        self._weigh(room - left)

    def _copy_dict(self, members: dict[Any, Any], levels: int) -> dict[str, Any]:
        if len(members) > self.room:
            raise _NotPlain
        members = members.copy()  # or another thread could part the keys from their values
        values = self._copy_items(members.values(), levels, may_share=False)
        out = dict(zip(map(self._name, members), values, strict=True))
        if len(out) < len(values):
            raise _NotPlain
        return out

    def _name(self, key: object) -> str:
        if type(key) is int and _MIN_INT <= key <= _MAX_INT:
            return str(key)
        if type(key) is not str:
            raise _NotPlain
        if len(key) < _KEY_CHARACTERS:
            self._light_keys.add(key)
        else:
            self._weigh(len(key) // _KEY_CHARACTERS)
        return key

    def _weigh(self, weight: int) -> None:
        self.room -= weight
        if self.room < 0:
            raise _NotPlain
