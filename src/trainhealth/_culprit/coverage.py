"""The batches that take a scan through a whole dataset, whatever its sampler leaves out."""

import itertools
import math
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils import data

from .tracking import as_index, draws_lists

#: These only choose among the samples, and say nothing about which of them go together.
_CHOOSERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def whole_dataset(loader: data.DataLoader[Any]) -> Iterator[list[Any]]:
    """Batches of the loader's size, unless the user's own sampler may know better."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    count = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    size, inner = 1, sampler
    if type(sampler) is data.BatchSampler:
        size, inner = sampler.batch_size, sampler.sampler
    if count is not None and _chooses_among(inner, count):
        return _each_index(count, size, mixed=type(inner) is not data.SequentialSampler)
    draws = map(list, sampler) if draws_lists(loader) else ([key] for key in sampler)
    if type(sampler) is data.BatchSampler:
        draws = map(list, data.BatchSampler(inner, size, drop_last=False))
    return draws if count is None else _completed(draws, count)


def _chooses_among(sampler: Any, count: int) -> bool:
    """A `SubsetRandomSampler` may also hold the keys of a dataset that is a mapping."""
    keys = map(as_index, getattr(sampler, "indices", ()))
    return type(sampler) in _CHOOSERS and all(isinstance(i, int) and i < count for i in keys)


def _each_index(count: int, size: int, *, mixed: bool) -> Iterator[list[int]]:
    """Neighbours are often alike, so a loader that shuffles meets faults that they hide."""
    # Steps of the golden section spread evenly, and need no table of the order.
    strides = itertools.count(round(count * 0.618)) if mixed else [1]
    stride = next(it for it in strides if math.gcd(it, count) == 1)
    for start in range(0, count, size):
        # The last batch overlaps the one before it: a small one may fail for being small.
        end = min(start + size, count)
        yield [position * stride % count for position in range(max(0, end - size), end)]


def _completed(draws: Iterator[list[Any]], count: int) -> Iterator[list[Any]]:
    """The sampler's batches, which may never end, and then the indices that it left out."""
    seen, last, keys_are_indices = bytearray(count), [], True
    for keys in itertools.islice(draws, count):
        indices = [i for i in map(as_index, keys) if isinstance(i, int) and 0 <= i < count]
        keys_are_indices &= len(indices) == len(keys)
        if not keys_are_indices or not all(seen[i] for i in indices):
            last = keys
            yield keys
        for index in indices:
            seen[index] = True
    if keys_are_indices:
        # Each in a batch of its own copies, since only the sampler knows what it fits with.
        copies = min(len(last), 2) or 1
        yield from ([index] * copies for index in range(count) if not seen[index])
