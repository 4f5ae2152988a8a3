"""Histograms with the user's own `bins`: a number, a rule's name or edges, as numpy takes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._counts import FLOAT32_MAX
from ..._events.encode import Histogram
from ..._events.sanitize import ValueCounts, count_values, storable
from ..tensors import Unusable, explain, real_array
from .buckets import trim

MAX_BINS = 1_000_000
# A rule such as "auto" sees at most this many of a sparse tensor's zeros.
_MAX_ZEROS = 1 << 22
# These rules divide the range by the interquartile range, so one outlier can ask for terabytes.
_UNBOUNDED_RULES = {"fd"} if np.lib.NumpyVersion(np.__version__) >= "2.3.0" else {"fd", "auto"}


def histogram(
    array: NDArray[Any], zeros: int, given: object, max_bins: int | None
) -> tuple[Histogram | None, ValueCounts] | None:
    """Count into the given bins. None if they cannot be made, like ten from 1e17 to 1e17."""
    bins = _checked(given)
    value_counts = count_values(array)
    value_counts = ValueCounts(value_counts.total + zeros, value_counts.bad)
    stored_zeros = min(zeros, _MAX_ZEROS)
    good = np.concatenate([array[storable(array)], np.zeros(stored_zeros)], dtype=np.float64)
    if not good.size:
        return None, value_counts
    if isinstance(bins, str) and bins in _UNBOUNDED_RULES and _has_far_outlier(good):
        return None
    try:
        counts, edges = np.histogram(good, bins)
    except (ValueError, IndexError, MemoryError):
        return None
    if zeros > stored_zeros:
        counts += (zeros - stored_zeros) * np.histogram([0.0], edges)[0]
    low, high, num = good.min(), good.max(), good.size + zeros - stored_zeros
    # Like torch, leave out what lies outside the given edges, unless that is everything.
    below = 0 if counts.any() else int((good < edges[0]).sum())
    above = 0 if counts.any() else num - below
    limits, counts = trim(edges, np.concatenate([[below], counts, [above]]), max_bins, high)
    limits = np.maximum.accumulate(np.nan_to_num(limits, neginf=low, posinf=high))
    limits = limits.clip(-FLOAT32_MAX, FLOAT32_MAX)
    return Histogram(low, high, num, good.sum(), float(good @ good), limits, counts), value_counts


def _checked(given: object) -> Any:
    bins = given if isinstance(given, str) else real_array(given)[()]
    if not isinstance(bins, str):
        if np.isnan(bins).any() or (bins.ndim and bins.size < 2):
            raise Unusable("bins needs two edges or more, and no NaN")
        if (bins.size if bins.ndim else bins) > MAX_BINS:
            raise Unusable(f"it asks for more than {MAX_BINS:,} bins")
    try:
        np.histogram_bin_edges([], bins)
    except (ValueError, TypeError) as error:
        raise Unusable(f"bins is wrong, because {explain(error)}") from None
    return bins


def _has_far_outlier(values: NDArray[np.float64]) -> bool:
    lower, upper = np.percentile(values, [25, 75])
    width = 2 * (upper - lower) / np.cbrt(values.size)
    return bool(0 < width * MAX_BINS < np.ptp(values))
