"""Counting the elements that cannot be stored, and sanitizing summaries that are already encoded.

Afterwards every number in the summary is finite. The elements behind a histogram are gone by now,
so its non-finite statistics are estimated from the buckets.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._counts import FLOAT32_OVERFLOW, Kind, kind_of
from .decode import FLOAT_TYPES, numbers_in, scalar_in


class ValueCounts(NamedTuple):
    """How many elements a value had, and how many were bad, by kind. No kind maps to 0."""

    total: int
    bad: Mapping[Kind, int]

    @classmethod
    def of(cls, total: float, **bad: float) -> "ValueCounts":
        found: dict[Any, int] = {kind: int(count) for kind, count in bad.items() if count}
        return cls(int(total), found)


#: One good value.
ONE = ValueCounts(1, {})


def storable(array: NDArray[Any], limit: float = FLOAT32_OVERFLOW) -> NDArray[np.bool_]:
    """Which elements are finite and smaller in magnitude than `limit`."""
    if array.dtype.kind == "f" and array.dtype.itemsize > 4:
        return np.asarray(np.abs(array) < limit)
    return np.asarray(np.isfinite(array))


def storable_along(array: NDArray[Any], axis: int) -> NDArray[np.bool_]:
    """Which rows along `axis` hold nothing but storable elements."""
    return np.asarray(storable(array).all(axis))


def count_values(*arrays: NDArray[Any], limit: float = FLOAT32_OVERFLOW) -> ValueCounts:
    """Count the elements of all the arrays together, and the bad ones by kind."""
    bad = np.concatenate([array[~storable(array, limit)] for array in arrays])
    return ValueCounts.of(
        sum(array.size for array in arrays),
        nan=np.isnan(bad).sum(),
        posinf=np.isposinf(bad).sum(),
        neginf=np.isneginf(bad).sum(),
        overflow=np.isfinite(bad).sum(),
    )


_CHARTS = {
    "simple_value": "scalars",
    "histo": "histograms",
    "image": "images",
    "audio": "audio",
}


class Sanitized(NamedTuple):
    """The result of sanitizing one value of a summary."""

    tag: str
    value_counts: ValueCounts
    #: The number as it was, if the value is a scalar.
    scalar: float | None
    #: False if the value was removed.
    kept: bool
    #: Whether it was removed or altered.
    changed: bool


def chart_of(value: Any) -> str:
    """The name of the TensorBoard plugin that draws a `Summary.Value`."""
    name: str = value.metadata.plugin_data.plugin_name
    return _CHARTS.get(value.WhichOneof("value"), name)


def sanitize_summary(summary: Any) -> list[Sanitized]:
    """Sanitize a `Summary` in place, removing the values of which nothing is left."""
    outcomes = [sanitize_value(value) for value in summary.value]
    for index in reversed(range(len(outcomes))):
        if not outcomes[index].kept:
            del summary.value[index]
    return outcomes


def sanitize_value(value: Any) -> Sanitized:
    """Sanitize a `Summary.Value` in place. Unless it is `kept`, it must not be written."""
    tag = value.tag
    if value.HasField("histo"):
        return _sanitize_histogram(tag, value.histo)
    if not (value.HasField("simple_value") or value.tensor.dtype in FLOAT_TYPES):
        return Sanitized(tag, ONE, None, kept=True, changed=False)
    if (scalar := scalar_in(value)) is not None:
        value_counts = ONE if math.isfinite(scalar) else ValueCounts(1, {kind_of(scalar): 1})
    else:
        limit = FLOAT32_OVERFLOW if chart_of(value) == "histograms" else math.inf
        value_counts = count_values(np.asarray(numbers_in(value.tensor)), limit=limit)
    is_bad = bool(value_counts.bad)
    return Sanitized(tag, value_counts, scalar, kept=not is_bad, changed=is_bad)


def _fits(number: float) -> bool:
    return abs(number) < FLOAT32_OVERFLOW  # TensorBoard casts a histogram's edges to float32


def _sanitize_histogram(tag: str, histo: Any) -> Sanitized:
    size = min(len(histo.bucket_limit), len(histo.bucket))
    limits, counts = np.array(histo.bucket_limit[:size]), np.array(histo.bucket[:size])
    sums = np.array([histo.num, histo.sum, histo.sum_squares])
    ends_fit = _fits(histo.min) and _fits(histo.max)
    if ends_fit and np.isfinite(np.concatenate([sums, limits])).all() and storable(counts).all():
        return Sanitized(tag, ValueCounts.of(max(histo.num, 0)), None, kept=True, changed=False)

    # An open-ended bucket is a common idiom. It holds good elements only if min or max says so.
    edges = np.clip(
        limits,
        np.where(_fits(histo.min) & (limits == -np.inf), histo.min, -np.inf),
        np.where(_fits(histo.max) & (limits > FLOAT32_OVERFLOW), histo.max, np.inf),
    )
    good = storable(edges) & storable(counts)
    edges, kept = np.maximum.accumulate(edges[good]), counts[good]
    causes = [end for end in (histo.max, histo.min) if not _fits(end)]
    causes = causes or [x for x in (*counts[~storable(counts)], *sums) if not math.isfinite(x)][:1]
    missing = histo.num - kept.sum()
    missing = missing if abs(missing) < 2**53 else 0  # or it is no count of anything
    bad = _attribute_missing(int(missing), causes or ([math.nan] if not good.all() else []))
    value_counts = ValueCounts(int(kept.sum()) + sum(bad.values()), bad)
    if not (kept > 0).any():
        return Sanitized(tag, value_counts, None, kept=False, changed=True)
    _rebuild(histo, edges, kept)
    return Sanitized(tag, value_counts, None, kept=True, changed=True)


def _attribute_missing(missing: int, causes: list[float]) -> dict[Kind, int]:
    """Blame the missing elements on the first cause. Each cause proves one element at least."""
    bad = dict.fromkeys(map(kind_of, causes), 1)
    if causes:
        bad[kind_of(causes[0])] += max(0, missing - len(bad))
    return bad


def _rebuild(histo: Any, edges: NDArray[np.float64], counts: NDArray[np.float64]) -> None:
    """Give a histogram these buckets, and estimate from them the statistics that it lost."""
    lefts = np.concatenate([edges[:1], edges[:-1]])
    occupied = np.flatnonzero(counts > 0)
    if not _fits(histo.min):
        histo.min = lefts[occupied[0]]
    if not _fits(histo.max):
        histo.max = max(histo.min, edges[occupied[-1]])
    histo.min = min(histo.min, histo.max)
    lost_some = histo.num != counts.sum()
    middles = np.clip((lefts + edges) / 2, histo.min, histo.max)
    if lost_some or not (math.isfinite(histo.sum) and math.isfinite(histo.sum_squares)):
        histo.sum, histo.sum_squares = counts @ middles, counts @ middles**2
    histo.num = counts.sum()
    histo.bucket_limit[:], histo.bucket[:] = edges.tolist(), counts.tolist()
