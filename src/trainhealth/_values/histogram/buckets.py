"""torch's default buckets, and the reduction from which their histogram follows.

A *reduction* is a float64 vector of fixed size. It counts the elements in each *slot*, in this
order: -Inf, negative overflow, below the first edge, the buckets, above the last edge, positive
overflow, +Inf, NaN. Then come the min, max, sum and sum of squares of the good elements.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..._counts import FLOAT32_OVERFLOW
from ..._events.encode import Histogram
from ..._events.sanitize import ValueCounts

Reduction: TypeAlias = NDArray[np.float64]
_Array = TypeVar("_Array", torch.Tensor, NDArray[Any])


def _default_bins() -> list[float]:
    edges = [1e-12]
    while (edge := edges[-1] * 1.1) < 1e20:  # repeated products, to round as torch's do
        edges.append(edge)
    return [*(-edge for edge in reversed(edges)), 0, *edges]


DEFAULT_BINS = _default_bins()
_EDGES = np.array(DEFAULT_BINS)

#: The slot of a number that is not NaN is how many of these it reaches.
CUTS = np.array(
    [
        -sys.float_info.max,
        math.nextafter(-FLOAT32_OVERFLOW, 0),
        *_EDGES[:-1],
        math.nextafter(_EDGES[-1], math.inf),  # numpy's last bucket includes its right edge
        FLOAT32_OVERFLOW,
        math.inf,
    ]
)
SLOTS = len(CUTS) + 2
NAN_SLOT = SLOTS - 1
ZERO_SLOT = int(np.searchsorted(CUTS, 0.0, side="right"))


def finish(
    reduction: Reduction, zeros: int, max_bins: int | None
) -> tuple[Histogram | None, ValueCounts]:
    """Return the histogram and counts of a reduction plus `zeros` zeros. Modifies the reduction."""
    low, high, total, squares = reduction[SLOTS:].tolist()
    if zeros:
        reduction[ZERO_SLOT] += zeros
        low, high = min(low, 0.0), max(high, 0.0)
    neginf, too_low = reduction[:2].tolist()
    too_high, posinf, nan = reduction[SLOTS - 3 : SLOTS].tolist()
    counts = reduction[2 : SLOTS - 3]
    num = float(np.add.reduce(counts))
    overflow = too_low + too_high
    value_counts = ValueCounts.of(
        num + nan + posinf + neginf + overflow,
        nan=nan,
        posinf=posinf,
        neginf=neginf,
        overflow=overflow,
    )
    if not num:
        return None, value_counts
    limits, counts = trim(_EDGES, counts, max_bins, high)
    return Histogram(low, high, num, total, squares, limits, counts), value_counts


def trim(
    edges: NDArray[Any], counts: NDArray[Any], max_bins: int | None, high: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Right edges and counts as torch stores them: the occupied range, and one bucket before it.

    The first and the last count are of the elements outside the edges. The largest one is `high`.
    """
    buckets = len(edges) - 1
    if max_bins is not None and buckets > max_bins:
        starts = np.arange(0, buckets, buckets // max_bins)
        edges = np.append(edges[starts], edges[-1])
        counts = np.add.reduceat(counts, np.concatenate([[0], starts + 1, [buckets + 1]]))
    if counts[-1]:
        edges = np.append(edges, high)
    occupied = (counts > 0).nonzero()[0]
    kept = slice(max(occupied[0] - 1, 0), occupied[-1] + 1)
    return edges[kept], counts[kept]


def merged(reductions: Sequence[Reduction]) -> Reduction:
    """The reduction of a whole, from those of its parts."""
    if len(reductions) == 1:
        return reductions[0]
    rows = np.stack(reductions)
    whole: Reduction = rows.sum(0)
    whole[SLOTS : SLOTS + 2] = rows[:, SLOTS].min(), rows[:, SLOTS + 1].max()
    return whole


def estimated_sums(counts: NDArray[np.float64], low: float, high: float) -> tuple[float, float]:
    """The sum and sum of squares of the good elements, if each lay in the middle of its slot."""
    cuts = CUTS[1:-1].clip(low, high)
    middles, good = (cuts[:-1] + cuts[1:]) / 2, counts[2:-3]
    return float(good @ middles), float(good @ middles**2)


def chunks(array: _Array, limit: int) -> Iterator[_Array]:
    """Views of 1 to `limit` elements that together hold those of `array`, in any order.

    Axes are put in the order of memory, so a transposed or channels-last array needs no copy.
    """
    if isinstance(array, torch.Tensor):
        if not array.is_contiguous():
            array = array.permute(_slowest_first(array.stride()))
    elif not array.flags.c_contiguous:
        array = array.transpose(_slowest_first(array.strides))
    return _split(array, limit)


def _slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _split(array: _Array, limit: int) -> Iterator[_Array]:
    size = math.prod(array.shape)
    if size <= limit:
        if size:
            yield array
        return
    rows = limit // (size // len(array))
    for start in range(0, len(array), rows or 1):
        yield from _split(array[start : start + rows] if rows else array[start], limit)
