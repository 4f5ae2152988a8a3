"""The reduction on a GPU, in torch operations that never make the host wait.

Every shape is known on the host. That rules out `bincount` and boolean masks, which synchronize,
and float `histc`, which is inexact and refused in deterministic mode.

Tensors are cut into chunks, and each chunk becomes a *row*: the counts of its slots, then five
statistics. All rows cross to the host in one copy, and become reductions there. A large chunk costs
what it moves through memory: 40 bytes an element in float32, and 10 in a 16-bit type, whose bit
patterns are counted. A small one costs its launches, so those of one shape share them all.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._counts import FLOAT32_OVERFLOW
from ..transfer import PendingValue, Transport
from .buckets import CUTS, SLOTS, ZERO_SLOT, Reduction, chunks, estimated_sums, merged
from .cpu import pattern_values

_ROW = SLOTS + 5
_PATTERNS = 1 << 16
#: The size of a batch of chunks as floats. Temporaries come to twice that, or thrice with a copy.
_BATCH_BYTES = 1 << 26
_SMALL = 1 << 16
#: How many chunks' pattern counts become rows together.
_PATTERN_BATCH = 32
# Before 2.8, deterministic mode refuses `histc` for integers too.
_HISTC_IS_DETERMINISTIC = torch.__version__ >= "2.8"


class Rows(NamedTuple):
    """The rows of one tensor, within a copy that is on its way to the host."""

    pending: PendingValue
    indices: Sequence[int]

    def assemble(self) -> Reduction:
        """Merge the rows into a reduction. Call on any thread, once the copy has arrived."""
        rows = (self.pending.numbers(index * _ROW, (index + 1) * _ROW) for index in self.indices)
        return merged([_reduction(row) for row in rows])


def reduce(transport: Transport, tensors: Sequence[torch.Tensor]) -> list[Rows]:
    """Queue the work for strided tensors on one device, none of them empty, and one copy."""
    alike: defaultdict[object, list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for owner, tensor in enumerate(tensors):
        transport.retain(tensor)
        for chunk in chunks(tensor, _BATCH_BYTES // _exact_type(tensor.dtype).itemsize):
            alike[chunk.dtype, None if _by_patterns(chunk) else chunk.shape].append((owner, chunk))

    blocks: list[torch.Tensor] = []
    for group in alike.values():
        parts = [chunk for _, chunk in group]
        blocks += (_pattern_rows if _by_patterns(parts[0]) else _float_rows)(transport, parts)
    pending = PendingValue(transport, blocks[0] if len(blocks) == 1 else torch.cat(blocks))

    indices: list[list[int]] = [[] for _ in tensors]
    for row, (owner, _) in enumerate(chain.from_iterable(alike.values())):
        indices[owner].append(row)
    return [Rows(pending, owned) for owned in indices]


def _by_patterns(chunk: torch.Tensor) -> bool:
    return chunk.dtype in (torch.float16, torch.bfloat16) and chunk.numel() > _SMALL


def _float_rows(transport: Transport, parts: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The rows of chunks that have one type and shape."""
    size, given, device = parts[0].numel(), parts[0].dtype, parts[0].device
    dtype = torch.float64 if size <= _SMALL else _exact_type(given)
    bounds = _send(_bounds(transport, dtype), device)
    per_batch = _BATCH_BYTES // (dtype.itemsize * max(size, _ROW))
    for start in range(0, len(parts), per_batch):
        batch = parts[start : start + per_batch]
        cleaned = torch.empty((len(batch), size), dtype=dtype, device=device)
        if size <= _SMALL and len(batch) > 1:
            batch = [torch.stack(batch)]
        counts = []
        for part, out in zip(batch, cleaned.chunk(len(batch)), strict=True):
            values = part.reshape(out.shape).to(dtype).contiguous()
            counts.append(_count_slots(values, bounds))
            if given == torch.float64:
                values = values.masked_fill(values.abs() >= FLOAT32_OVERFLOW, math.nan)
            torch.nan_to_num(values, math.inf, math.inf, math.inf, out=out)
        all_counts = counts[0] if len(counts) == 1 else torch.cat(counts)
        yield torch.cat([all_counts.double(), _statistics(cleaned).double()], dim=1)


def _count_slots(rows: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    slots = torch.bucketize(rows, bounds, out_int32=True)
    size = len(rows) * SLOTS
    if len(rows) > 1:  # each row gets a range of its own, so that one launch counts all
        slots += torch.arange(0, size, SLOTS, dtype=slots.dtype, device=slots.device)[:, None]
    return _count(slots, 0, size).view(-1, SLOTS)


def _statistics(rows: torch.Tensor) -> torch.Tensor:
    """Each row's min, two candidates for its max, its mean and its standard deviation.

    The bad elements come as +Inf, and after the min they become 0, which would hide a negative max.
    But read as integers, floats go from -0 down to -Inf and then from +0 up: the least integer is
    the negative number nearest to 0, and the greatest is the largest number that is not negative.

    Mean and deviation take one pass, where the sums that follow from them would take two.
    """
    low = rows.amin(1)
    rows.nan_to_num_(posinf=0)
    integers = rows.view(torch.int32 if rows.dtype == torch.float32 else torch.int64)
    least, greatest = (bits.view(rows.dtype) for bits in integers.aminmax(dim=1))
    deviation, mean = torch.std_mean(rows, dim=1, correction=0)
    return torch.stack([low, least, greatest, mean, deviation], dim=1)


def _pattern_rows(transport: Transport, parts: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The rows of chunks that have one 16-bit type."""
    tables = _patterns(transport, parts[0].dtype)
    order, starts, values = (_send(table, parts[0].device) for table in tables)
    for start in range(0, len(parts), _PATTERN_BATCH):
        seen = torch.stack(
            [
                # As int32, because `histc` counts in the type of its input.
                _count(part.resolve_neg().view(torch.int16).int(), -_PATTERNS // 2, _PATTERNS)
                for part in parts[start : start + _PATTERN_BATCH]
            ]
        ).index_select(1, order)
        reached = torch.nn.functional.pad(seen.cumsum(1, dtype=seen.dtype), (1, 0))
        counts = reached.index_select(1, starts).diff().double()
        good = seen[:, 1 : 1 + len(values)]
        absent = good == 0
        low = values.masked_fill(absent, math.inf).amin(1)
        high = values.masked_fill(absent, -math.inf).amax(1)
        weighted = good * values
        size = counts.sum(1)
        mean = weighted.sum(1) / size
        deviation = (weighted.mul_(values).sum(1) / size - mean * mean).clamp_min_(0).sqrt_()
        yield torch.cat([counts, torch.stack([low, high, high, mean, deviation], dim=1)], dim=1)


def _count(integers: torch.Tensor, first: int, size: int) -> torch.Tensor:
    """How often each of the `size` integers from `first` on occurs, as int32."""
    integers = integers.reshape(-1)
    if integers.is_cpu:  # which has no integer histc
        return integers.double().histc(size, first, first + size).int()
    if _HISTC_IS_DETERMINISTIC or not torch.are_deterministic_algorithms_enabled():
        return integers.histc(size, first, first + size)
    return _count_by_sorting(integers, first, size)


def _count_by_sorting(integers: torch.Tensor, first: int, size: int) -> torch.Tensor:
    every = torch.arange(first, first + size + 1, dtype=integers.dtype, device=integers.device)
    return torch.searchsorted(integers.sort().values, every, out_int32=True).diff()


def _reduction(row: NDArray[np.float64]) -> Reduction:
    counts = row[:SLOTS]
    low, least, greatest, mean, deviation = row[SLOTS:].tolist()
    if counts[ZERO_SLOT:-3].any():
        high = max(greatest, 0.0)  # -0 is in the bucket of +0, but not among its integers
    else:
        high = least if low < math.inf else -math.inf
    size = float(counts.sum())
    sums = size * mean, size * (deviation * deviation + mean * mean)
    if not all(map(math.isfinite, sums)):  # squares beyond float32, from elements of 1e16 or so
        estimates = estimated_sums(counts, low, high)
        sums = sums[0] if math.isfinite(sums[0]) else estimates[0], estimates[1]
    return np.concatenate([counts, (low, high, *sums)])


def _exact_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float32 or dtype.itemsize < 4 else torch.float64


def _send(constant: torch.Tensor, device: torch.device) -> torch.Tensor:
    # At each call, since a copy kept on the device would have to be ordered against other streams.
    return constant.to(device, non_blocking=True)


def _pinned(transport: Transport, array: NDArray[np.generic], dtype: torch.dtype) -> torch.Tensor:
    tensor = transport.allocate(array.shape, dtype)
    tensor.numpy()[:] = array
    return tensor


@cache
def _bounds(transport: Transport, dtype: torch.dtype) -> torch.Tensor:
    """The largest float below each cut, then +Inf. `bucketize` puts only NaN after that."""
    floats = np.dtype(f"f{dtype.itemsize}")
    with np.errstate(over="ignore", under="ignore"):
        nearest = CUTS.astype(floats)
        below = np.where(nearest < CUTS, nearest, np.nextafter(nearest, floats.type(-np.inf)))
    return _pinned(transport, np.append(below, np.inf), dtype)


@cache
def _patterns(
    transport: Transport, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Indices that sort the patterns by value; where each slot begins then; the finite values.

    The patterns are in the order of int16. Sorted, -Inf is the first, and the finite ones follow.
    """
    with np.errstate(invalid="ignore"):
        values = np.roll(pattern_values(dtype), _PATTERNS // 2).astype(np.float64)
    order = np.argsort(values, kind="stable")
    values = values[order]
    starts = [0, *np.searchsorted(values, [*CUTS, math.nan]), _PATTERNS]
    return (
        _pinned(transport, order, torch.int32),
        _pinned(transport, np.array(starts), torch.int32),
        _pinned(transport, values[np.isfinite(values)], torch.float64),
    )
