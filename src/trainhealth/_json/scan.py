"""Finding the few items of a long list that need any work. This is where the time goes."""

from collections.abc import Sequence
from typing import Any

from .numbers import NONFINITE_NAMES


def unfinished(items: Sequence[Any]) -> list[int]:
    """The indices of all items but plain scalars, and flat lists, tuples and dicts of them."""
    found = []
    for index, item in enumerate(items):
        kind = type(item)
        if kind is float:
            if item - item:
                found.append(index)
            continue
        if kind is list or kind is tuple:
            cells = item
        elif kind is dict and all(type(key) is str for key in item):
            cells = item.values()
        else:
            cells = (item,)
        for cell in cells:
            kind = type(cell)
            if kind is float:
                if not cell - cell:
                    continue
            elif kind is int:
                if cell.bit_length() < 64:
                    continue
            elif cell is None or kind is bool or (kind is str and cell not in NONFINITE_NAMES):
                continue
            found.append(index)
            break
    return found
