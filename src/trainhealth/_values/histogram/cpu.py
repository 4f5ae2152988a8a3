"""The reduction on the CPU, with no sort and no search.

A float's sign, exponent and first four mantissa bits name a *cell* that is at most 6.25% wide.
Bucket edges are 10% apart, so a cell holds one edge at most. A table gives each cell an offset such
that adding it to the float's bits carries out of the low bits exactly at that edge, and leaves the
slot in the high bits. That is one lookup and one addition for an element, and exact. A large tensor
of a 16-bit type is simpler still: all follows from how often each bit pattern occurs.

Both loops are in `_kernel.c`, and again in numpy for installs that had no compiler.
"""

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ..._counts import FLOAT32_OVERFLOW
from ..._events.sanitize import storable
from .buckets import CUTS, NAN_SLOT, SLOTS, Reduction, chunks, merged

try:
    from . import _kernel
except ImportError:
    HAS_KERNEL = False
else:
    HAS_KERNEL = True

Elements: TypeAlias = torch.Tensor | NDArray[Any]

# The unit of work for a thread. It is fixed, so that sums do not depend on the number of threads.
_TASK = 1 << 21
# What is copied at a time. A copy and numpy's temporaries for it stay in the L2 cache.
_CHUNK = 1 << 16
_PATTERN_CHUNK = 1 << 18
_PATTERNS = 1 << 16
# Bits grow with a negative number's magnitude, so its slot is stored mirrored, as `_MIRROR - slot`.
# A NaN with the sign bit set comes after -Inf, as if its slot were -1.
_MIRROR = 2 * SLOTS - 1
_CODES = _MIRROR + 2
_NO_ELEMENTS = (math.inf, -math.inf, 0.0, 0.0)


class _Table(NamedTuple):
    offsets: NDArray[Any]
    shift: np.unsignedinteger[Any]


def reduce(elements: Elements) -> Reduction:
    """The reduction of an array, or of a strided tensor on the CPU."""
    array, values = _as_array(elements)
    if not array.size:
        return _assemble(np.zeros(_CODES), *_NO_ELEMENTS)
    if values is not None:
        if array.size > _PATTERNS:
            return _reduce_patterns(array, values)
        array = np.asarray(values.take(array))
    if array.size <= _TASK:
        return _reduce_floats(array)
    return merged(_in_threads(_reduce_floats, list(chunks(array, _TASK))))


def _as_array(elements: Elements) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
    """The elements, not copied. For a narrow float: their bits, and the value of each pattern."""
    if isinstance(elements, np.ndarray):
        if elements.dtype == np.float16:
            return elements.view(np.uint16), pattern_values(torch.float16)
        return elements, None
    dtype = elements.dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        bits = elements.resolve_neg().view(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
        return bits.numpy(), pattern_values(dtype)
    return elements.numpy(force=True), None


@cache
def pattern_values(dtype: torch.dtype) -> NDArray[np.float32]:
    """The value of each bit pattern of a narrow float type."""
    patterns = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().numpy()


def _in_threads(
    work: Callable[[NDArray[Any]], NDArray[Any]], tasks: list[NDArray[Any]]
) -> list[NDArray[Any]]:
    """Map `work` over `tasks` in threads that end with the call, so a fork cannot lose them."""
    threads = min(torch.get_num_threads(), len(tasks))
    if HAS_KERNEL and threads > 1:  # numpy's short calls would only compete for the GIL
        quiet = partial(np.seterr, all="ignore")  # as on the caller's thread
        try:
            with ThreadPoolExecutor(threads, "trainhealth-histogram", quiet) as pool:
                return list(pool.map(work, tasks))
        except RuntimeError:
            pass  # no thread can start: the interpreter is exiting, or the process is at its limit
    return list(map(work, tasks))


def _flat(array: NDArray[Any], dtype: type, limit: int) -> Iterator[NDArray[Any]]:
    """Yield contiguous, aligned pieces in `dtype`. Only the kernel takes more than `limit`."""
    flags = array.flags
    whole = array.dtype == dtype and flags.forc and flags.aligned
    if whole and (HAS_KERNEL or array.size <= limit):
        yield array.ravel("K")
        return
    for chunk in chunks(array, limit):
        if chunk.dtype.itemsize > 8:  # a long double past float64's range is overflow, not Inf
            largest = sys.float_info.max
            chunk = np.where(np.isfinite(chunk), chunk.clip(-largest, largest), chunk)
        yield np.require(chunk, dtype, ["C", "A"]).reshape(-1)


def _reduce_floats(array: NDArray[Any]) -> Reduction:
    exact = np.float32 if array.itemsize < 4 or array.dtype == np.float32 else np.float64
    work = _reduce_in_kernel if HAS_KERNEL else _reduce_in_numpy
    return merged([work(chunk) for chunk in _flat(array, exact, _CHUNK)])


def _reduce_in_kernel(chunk: NDArray[Any]) -> Reduction:
    reduction = np.empty(SLOTS + 4)
    _kernel.reduce_floats(chunk, _table(chunk.itemsize).offsets, reduction)
    return reduction


def _reduce_in_numpy(chunk: NDArray[Any]) -> Reduction:
    codes = np.bincount(_codes(chunk), minlength=_CODES)
    low, high = float(chunk.min()), float(chunk.max())
    if not -FLOAT32_OVERFLOW < low <= high < FLOAT32_OVERFLOW:
        chunk = chunk[storable(chunk)]
        low, high = float(chunk.min(initial=math.inf)), float(chunk.max(initial=-math.inf))
    wide = chunk.astype(np.float64, copy=False)
    # Not `dot`: BLAS would wake a thread pool that competes with the data loader.
    return _assemble(codes, low, high, np.einsum("i->", wide), np.einsum("i,i->", wide, wide))


def _reduce_patterns(bits: NDArray[Any], values: NDArray[np.float32]) -> Reduction:
    # Counts add up exactly, so each thread can take its whole share, as far as 32 bits count.
    share = min(max(_TASK, -(-bits.size // torch.get_num_threads())), 1 << 31)
    first, *rest = _in_threads(_count_patterns, list(chunks(bits, share)))
    seen = sum(rest, first.astype(np.int64))
    patterns = np.flatnonzero(seen > 0)
    values, weights = values[patterns], seen[patterns]
    codes = np.bincount(_codes(values), weights, _CODES)
    good = np.isfinite(values)
    wide, weights = values[good].astype(np.float64), weights[good]
    low, high = wide.min(initial=math.inf), wide.max(initial=-math.inf)
    return _assemble(codes, low, high, (wide * weights).sum(), (wide * wide * weights).sum())


def _count_patterns(bits: NDArray[Any]) -> NDArray[Any]:
    pieces = _flat(bits, np.uint16, _PATTERN_CHUNK)
    if not HAS_KERNEL:
        return np.asarray(sum(np.bincount(piece, minlength=_PATTERNS) for piece in pieces))
    seen = np.zeros((2, _PATTERNS), np.uint32)
    for piece in pieces:
        _kernel.count_patterns(piece, seen)
    return np.asarray(seen[0] + seen[1])


def _codes(chunk: NDArray[Any]) -> NDArray[np.intp]:
    offsets, shift = _table(chunk.itemsize)
    bits = chunk.view(offsets.dtype)
    codes: NDArray[Any] = offsets.take((bits >> shift).astype(np.intp), mode="clip")
    codes += bits
    codes >>= shift
    return codes.astype(np.intp)


def _assemble(codes: NDArray[Any], *statistics: float) -> Reduction:
    reduction = np.empty(SLOTS + len(statistics))
    np.add(codes[:SLOTS], codes[_MIRROR : SLOTS - 1 : -1], out=reduction[:SLOTS])
    reduction[NAN_SLOT] += codes[-1]
    reduction[SLOTS:] = statistics
    return reduction


@cache
def _table(itemsize: int) -> _Table:
    floats, unsigned = np.dtype(f"f{itemsize}"), np.dtype(f"u{itemsize}").type
    shift = unsigned(np.finfo(floats).nmant - 4)
    width = unsigned(1) << shift

    def code(bits: NDArray[Any]) -> NDArray[Any]:
        numbers = bits.view(floats)
        with np.errstate(invalid="ignore"):
            slots = np.searchsorted(CUTS, numbers.astype(np.float64), side="right")
        negative = np.signbit(numbers)
        slots = np.where(np.isnan(numbers), np.where(negative, -1, NAN_SLOT), slots)
        return np.where(negative, _MIRROR - slots, slots).astype(unsigned)

    starts = np.arange(1 << (8 * itemsize - int(shift)), dtype=unsigned) << shift
    first = code(starts)
    # Bit by bit, find the last position within each split cell that is still in its first slot.
    split = np.flatnonzero(code(starts + (width - unsigned(1))) != first)
    last = np.zeros(len(split), unsigned)
    for bit in reversed(range(shift)):
        further = last | unsigned(1 << bit)
        last = np.where(code(starts[split] + further) == first[split], further, last)
    offsets = (first << shift) - starts
    offsets[split] += width - unsigned(1) - last
    return _Table(offsets, shift)
