"""The fast path for a long list of plain scalars, or of flat lists, tuples and dicts of those.

This is where the time of a history goes, so the loop is written out: a function call for each item
would cost more than orjson takes to write it.
"""

import re
from collections.abc import Callable
from math import isfinite
from operator import countOf
from typing import Any

from .numbers import NONFINITE_NAMES

_ONLY_STR = frozenset({str})
_COPIERS: dict[type, type] = {list: list, tuple: list, dict: dict}
_FALSE = re.compile(b"\0")


def finish_flat(items: list[Any], spell: Callable[[float], object]) -> list[int]:
    """Replace the flat items that hold NaN or Inf, using `spell`. The items are never changed.

    Returns the indices of the items that are not flat and plain, which are left as they were.
    """
    if items and type(items[0]) is float and countOf(map(type, items), float) == len(items):
        for found in _FALSE.finditer(bytes(map(isfinite, items))):
            items[found.start()] = spell(items[found.start()])
        return []

    others = []
    for index, item in enumerate(items):
        if type(item) is list or type(item) is tuple:
            cells: Any = item
        elif type(item) is dict and _ONLY_STR.issuperset(map(type, item)):
            cells = item.values()
        else:
            cells = (item,)
        finite = True
        for cell in cells:
            kind = type(cell)
            if kind is float:
                if not isfinite(cell):
                    finite = False
            elif not (
                (kind is int and cell.bit_length() < 64)
                or (kind is str and cell not in NONFINITE_NAMES)
                or kind is bool
                or cell is None
            ):
                others.append(index)
                break
        else:
            if not finite:
                items[index] = _spelled(item, spell)
    return others


def _spelled(item: Any, spell: Callable[[float], object]) -> object:
    if type(item) is float:
        return spell(item)
    if type(item) is dict:
        return {key: spell(cell) if type(cell) is float else cell for key, cell in item.items()}
    return [spell(cell) if type(cell) is float else cell for cell in item]


def copy_rows(items: list[Any]) -> list[Any]:
    """The same items, with new lists and dicts in place of the lists, tuples and dicts."""
    return [_COPIERS[type(item)](item) if type(item) in _COPIERS else item for item in items]
