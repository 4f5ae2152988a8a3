"""Counting the elements of an array that cannot be stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._counts import FLOAT32_OVERFLOW, Kind


class Census(NamedTuple):
    """How many elements a value had, and how many were bad, by kind. No kind maps to 0."""

    total: int
    bad: Mapping[Kind, int]

    @classmethod
    def of(cls, total: float, **bad: float) -> "Census":
        found: dict[Any, int] = {kind: int(count) for kind, count in bad.items() if count}
        return cls(int(total), found)


#: One good value.
ONE = Census(1, {})


def storable(array: NDArray[Any], limit: float = FLOAT32_OVERFLOW) -> NDArray[np.bool_]:
    """Which elements are finite and smaller in magnitude than `limit`."""
    if array.dtype.kind == "f" and array.dtype.itemsize > 4:
        return np.asarray(np.abs(array) < limit)
    return np.asarray(np.isfinite(array))


def storable_along(array: NDArray[Any], axis: int) -> NDArray[np.bool_]:
    """Which rows along `axis` hold nothing but storable elements."""
    return np.asarray(storable(array).all(axis))


def take_census(*arrays: NDArray[Any], limit: float = FLOAT32_OVERFLOW) -> Census:
    """One census for all the arrays together."""
    bad = np.concatenate([array[~storable(array, limit)] for array in arrays])
    return Census.of(
        sum(array.size for array in arrays),
        nan=np.isnan(bad).sum(),
        posinf=np.isposinf(bad).sum(),
        neginf=np.isneginf(bad).sum(),
        overflow=np.isfinite(bad).sum(),
    )
