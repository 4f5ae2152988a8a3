"""The part of a scan that needs no model: which batches to load, and what is wrong with them.

`load` runs in the loader's workers.
"""

import contextlib
import copy
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._batches.failure import Failure
from .._batches.reload import Keys, Recipe
from .._batches.tracking import (
    Member,
    as_index,
    draws_lists,
    key_like,
    keys_as_loaded,
    keys_of,
    why_untrackable,
)
from .._batches.tree import cloned, leaves, spelled
from .._counts import KINDS, Kind, kind_of
from .._values.tensors import bad_kinds

#: These only choose among the samples, and say nothing about which of them go together.
_CHOOSERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
#: How far into a loader its state is looked for, and the longest list that is looked into.
_DEPTH, _SHORT = 6, 64


@dataclass(slots=True)
class Loaded:
    """One batch of a scan, made of the samples that could be loaded."""

    keys: list[Any]
    #: A `Failure` if these samples could not be made into one.
    batch: Any = None
    faults: list[tuple[Any, Failure]] = field(default_factory=list)
    #: Samples that contradict themselves, as `StatedLengths` sees it.
    odd: list[Any] = field(default_factory=list)


def load(recipe: Recipe, keys: Keys, *, for_model: bool) -> Loaded:
    """Load and check a batch. For a model, NaN or an empty array may be intended, and passes."""
    loaded = Loaded(list(keys))
    try:
        fetched = _fetch(recipe, loaded)
    except Exception as error:
        loaded.batch = Failure.of(error, during="while loading")
        return loaded
    if not loaded.keys:
        return loaded
    loaded.keys = list(keys_as_loaded(loaded.keys, fetched))
    samples = recipe.as_samples(fetched, loaded.keys)
    if for_model:
        loaded.odd = [loaded.keys[i] for i in recipe.lengths.odd_ones(samples or [])]
    elif not recipe.stacks and (samples or flaw_in(fetched)):  # collate_fn may pad or change them
        _inspect(recipe, loaded, samples)
    try:
        loaded.batch = recipe.collate(fetched)
    except Exception as error:
        loaded.batch = Failure.of(error, during="while collating")
    if not for_model:
        is_failure = isinstance(loaded.batch, Failure)
        if recipe.stacks and (is_failure or flaw_in(loaded.batch)):
            _inspect(recipe, loaded, samples)
        loaded.batch = loaded.batch if is_failure else None
    return loaded


def _fetch(recipe: Recipe, loaded: Loaded) -> Any:
    """Fetch what can be fetched, and move the keys of the rest to the faults."""
    keys, loaded.keys, parts = loaded.keys, [], []
    if recipe.fetches_in_bulk:
        with contextlib.suppress(Exception):
            fetched, loaded.keys = recipe.fetch(keys), keys
            return fetched
    for key in keys:
        try:
            parts.append(recipe.fetch([key]))
            loaded.keys.append(key)
        except Exception as error:
            loaded.faults.append((key, Failure.of(error, during="while loading")))
    if not loaded.keys:
        return None
    return recipe.fetch(loaded.keys) if recipe.fetches_in_bulk else [part[0] for part in parts]


def _inspect(recipe: Recipe, loaded: Loaded, samples: Sequence[Any] | None) -> None:
    for position, key in enumerate(loaded.keys):
        if flaw := flaw_in(recipe.fetch([key]) if samples is None else samples[position]):
            loaded.faults.append((key, flaw))


def flaw_in(sample: Any) -> Failure | None:
    """The first part of a sample that is empty or not finite."""
    if sample is None or (isinstance(sample, str | bytes) and not sample):
        return Failure("data", "Empty sample")
    for path, leaf in leaves(sample):
        if _is_empty(leaf):
            return Failure("data", f"Empty {spelled('sample', path)}")
        if kind := _bad_kind(leaf):
            # All items of a list have the same meaning, so they make one cause.
            is_item = isinstance(leaf, float) and len(path) > 1 and isinstance(path[-1], int)
            return Failure(
                "data", f"{KINDS[kind]} in {spelled('sample', path[: len(path) - is_item])}"
            )
    return None


def _is_empty(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return not leaf.numel()
    return not leaf.size if isinstance(leaf, np.ndarray) else type(leaf) is list and not leaf


def _bad_kind(leaf: Any) -> Kind | None:
    if isinstance(leaf, torch.Tensor):
        return next(iter(bad_kinds(leaf)), None)
    if isinstance(leaf, np.ndarray):
        is_bad = leaf.dtype.kind in "fc" and not np.isfinite(leaf).all()
        return kind_of(float(leaf[~np.isfinite(leaf)][0].real)) if is_bad else None
    for item in leaf if isinstance(leaf, list | tuple) else [leaf]:
        if isinstance(item, float | np.floating) and not math.isfinite(item):
            return kind_of(float(item))
    return None


def expendable(loader: Any) -> Any:
    """Copy a plain DataLoader, so that going through it leaves the user's as it was.

    A sampler or a stream may count epochs, shuffle a list in place, or hold its place for a resume.
    `deepcopy` would copy all their data, and fail on a generator or an open file.
    """
    if type(loader) is not data.DataLoader and why_untrackable(loader):
        return loader
    twin = copy.copy(loader)
    copies: dict[int, Any] = {}
    for name in ("sampler", "batch_sampler", "dataset"):
        vars(twin)[name] = _copied(getattr(loader, name), copies, _DEPTH)
    twin._iterator = None
    return twin


def _copied(node: Any, copies: dict[int, Any], depth: int) -> Any:
    is_table = isinstance(node, data.Dataset) and not isinstance(node, data.IterableDataset)
    if not depth or is_table or callable(node) or hasattr(node, "__del__"):
        return node
    if id(node) not in copies:
        copies[id(node)] = node  # until its copy is made, and if it cannot be
        with contextlib.suppress(Exception):
            copies[id(node)] = _copy(node, lambda part: _copied(part, copies, depth - 1))
    return copies[id(node)]


def _copy(node: Any, copied: Callable[[Any], Any]) -> Any:
    if isinstance(node, random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(node)
    if isinstance(node, torch.Tensor | np.ndarray):  # an order of indices, but not the data
        is_order = node.ndim == 1 and not isinstance(node, np.memmap)
        return cloned(node) if is_order else node
    if isinstance(node, torch.Generator):
        return node.clone_state()
    if type(node) in (list, tuple) and len(node) <= _SHORT:
        return type(node)(map(copied, node))
    if type(node) is dict and len(node) <= _SHORT:
        return {key: copied(part) for key, part in node.items()}
    if isinstance(node, list | dict | set | deque):
        return copy.copy(node)
    if isinstance(node, ModuleType) or not hasattr(node, "__dict__"):
        return node
    twin = object.__new__(type(node))
    vars(twin).update({name: copied(part) for name, part in vars(node).items()})
    # Or a lhotse sampler that was restored from a checkpoint would go on with its old iterator.
    if hasattr(type(twin), "allow_iter_to_reset_state"):
        twin.allow_iter_to_reset_state()
    return twin


def whole_dataset(loader: data.DataLoader[Any]) -> Iterator[list[Any]]:
    """Batches that cover every index: of the loader's size, unless its sampler may know better."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    count = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    size, inner = 1, sampler
    if type(sampler) is data.BatchSampler:
        size, inner = sampler.batch_size, sampler.sampler
    if count is not None and _chooses_among(inner, count):
        return _each_index(count, size, mixed=type(inner) is not data.SequentialSampler)
    draws: Iterator[list[Any]] = (list(keys_of(draw, draws_lists(loader))) for draw in sampler)
    if type(sampler) is data.BatchSampler:
        draws = map(list, data.BatchSampler(inner, size, drop_last=False))
    return draws if count is None else _completed(draws, count)


def _chooses_among(sampler: Any, count: int) -> bool:
    """Whether a sampler only picks indices. It may also hold the keys of a mapping."""
    keys = map(as_index, getattr(sampler, "indices", ()))
    return type(sampler) in _CHOOSERS and all(isinstance(i, int) and i < count for i in keys)


def _each_index(count: int, size: int, *, mixed: bool) -> Iterator[list[int]]:
    """Batch all indices, mixed if the loader shuffles, since alike neighbours hide faults."""
    # Steps of the golden section spread evenly, and need no table of the order.
    strides = itertools.count(round(count * 0.618)) if mixed else [1]
    stride = next(stride for stride in strides if math.gcd(stride, count) == 1)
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
    # Lists of two may be a start and a stop, which only loading them would tell.
    are_pairs = len(last) == 2 and isinstance(last[0], Member)
    if keys_are_indices and not are_pairs:
        # Each in a batch of its own copies, since only the sampler knows what it fits with.
        copies = min(len(last), 2) or 1
        missed = (index for index in range(count) if not seen[index])
        yield from ([key_like(last[0], index) if last else index] * copies for index in missed)
