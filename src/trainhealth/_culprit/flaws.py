"""What can be seen to be wrong with samples without a model. These run in the loader's workers."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .._counts import KINDS, Kind, kind_of
from .batches import leaves, spelled
from .failure import Failure
from .finite import bad_kinds
from .workers import Keys, Recipe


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
    """With a model, NaN or an empty array may be intended, and only what fails counts."""
    loaded = Loaded(list(keys))
    try:
        fetched = _fetch(recipe, loaded)
    except Exception as error:
        loaded.batch = Failure.of(error, during="while loading")
        return loaded
    if not loaded.keys:
        return loaded
    samples = recipe.as_samples(fetched, len(loaded.keys))
    if for_model:
        loaded.odd = [loaded.keys[i] for i in recipe.lengths.odd_ones(samples or [])]
    elif not recipe.stacks:  # before collate_fn, which may pad or change them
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
