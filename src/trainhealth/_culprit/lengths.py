"""Noticing samples whose stated length disagrees with their data.

Such a sample may fail only when it is the longest of its batch, which one pass cannot arrange. So
where an integer gives the size of an array in most samples, the exceptions become suspects, to be
tried by themselves.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from .batches import ARRAYS, Path, leaves

#: The integer at the first path is the size of the array at the second, in this dimension.
_Rule: TypeAlias = tuple[Path, Path, int]

#: Most datasets state no lengths, and this many samples of each batch are enough to see that.
_GLANCE = 3


class StatedLengths:
    def __init__(self) -> None:
        self._seen = 0
        self._held: Counter[_Rule] = Counter()

    def odd_ones(self, samples: Sequence[Any]) -> list[int]:
        """The positions of the samples that break a rule which at least half of all keep."""
        found = self._learn(samples[:_GLANCE])
        if not self._rules():
            return []
        found += self._learn(samples[_GLANCE:])
        rules = self._rules()
        return [position for position, kept in enumerate(found) if not rules <= kept]

    def _learn(self, samples: Sequence[Any]) -> list[set[_Rule]]:
        found = [set(_rules_kept(sample)) for sample in samples]
        self._seen += len(found)
        self._held.update(rule for kept in found for rule in kept)
        return found

    def _rules(self) -> set[_Rule]:
        return {rule for rule, count in self._held.items() if 2 * count >= self._seen}


def _rules_kept(sample: Any) -> Iterator[_Rule]:
    parts = list(leaves(sample))
    shapes = [(path, leaf.shape) for path, leaf in parts if isinstance(leaf, ARRAYS) and leaf.ndim]
    for path, leaf in parts:
        is_tensor = isinstance(leaf, torch.Tensor) and not leaf.ndim
        if is_tensor or isinstance(leaf, int | np.integer):
            stated = leaf.item() if is_tensor else leaf
            for array, shape in shapes:
                yield from ((path, array, dim) for dim, size in enumerate(shape) if size == stated)
