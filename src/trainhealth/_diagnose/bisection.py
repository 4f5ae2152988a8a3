"""Which samples of a failing batch are guilty. Pure: it only asks whether a trial fails.

The batch's samples are numbered from 0, and samples from outside it continue the count. A trial
lists the samples of a trial batch. It keeps the batch's size, with stand-ins for whoever is left
out, because a sample alone may fail for that reason only (BatchNorm) or stop failing (padding).

A sample is named only if stand-ins that pass by themselves fail once it joins them. Halving finds
one among n in 2 log2(n) trials, and finds several as surely as one.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from .._batches.failure import OutOfBudget

Trial: TypeAlias = tuple[int, ...]

#: How many of the batch's own samples are tried as the only stand-in.
_SINGLES = 8


class Unbuildable(Exception):
    """These samples cannot be made into a batch, which says nothing about any one of them."""


@dataclass
class Isolation:
    """The culprits that a search has found, with their evidence."""

    #: For each culprit, a trial that fails because of it alone.
    proofs: dict[int, Trial] = field(default_factory=dict)
    #: The batch without the culprits, if that was seen to pass.
    rest: Trial | None = None
    #: How many different samples were tried as stand-ins, if none of them ever passed.
    all_failed: int = 0


def isolate(size: int, fails: Callable[[Trial], bool], outsiders: Sequence[Trial]) -> Isolation:
    """Find the guilty samples. `outsiders` are groups of samples that may be healthy."""
    fails = functools.cache(fails)
    result, tried, has_passed = Isolation(), set[int](), False
    for stand_ins in _candidates(size, outsiders):
        search = _Bisection(size, fails, stand_ins)
        try:
            if fails(search.trial(())):
                tried.update(stand_ins)
                continue
            has_passed = True
            search.run(result)
        except Unbuildable:
            continue
        except OutOfBudget:
            if not result.proofs:
                raise
            break
        if result.rest:
            break
    result.all_failed = 0 if has_passed else len(tried)
    return result


def _candidates(size: int, outsiders: Sequence[Trial]) -> Iterator[Trial]:
    """Stand-ins, from the most telling to the likeliest to pass where most samples are bad."""
    yield from outsiders
    if size > 2:
        yield tuple(range(size // 2))
        yield tuple(range(size // 2, size))
    if size > 1:
        yield from ((sample,) for sample in range(0, size, -(-size // _SINGLES)))
        yield from itertools.islice(
            ((sample,) for group in outsiders for sample in group), 2 * _SINGLES
        )


class _Bisection:
    """The search by halving, with one set of stand-ins."""

    def __init__(self, size: int, fails: Callable[[Trial], bool], stand_ins: Trial) -> None:
        self._size = size
        self._fails = fails
        self._stand_ins = stand_ins

    def trial(self, present: Iterable[int], stand_ins: Trial = ()) -> Trial:
        """Fill the places of absent samples. The others keep theirs, and their dropout masks."""
        kept, others = set(present), stand_ins or self._stand_ins
        return tuple(i if i in kept else others[i % len(others)] for i in range(self._size))

    def run(self, result: Isolation) -> None:
        suspects = [i for i in range(self._size) if i not in self._stand_ins]
        for culprit in self._culprits([i for i in suspects if i not in result.proofs]):
            result.proofs[culprit] = self.trial([culprit])
        rest = self.trial(i for i in range(self._size) if i not in result.proofs)
        if result.proofs and not self._fails(rest):
            result.rest = rest

    def _culprits(self, suspects: Sequence[int]) -> Iterator[int]:
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            if half and self._fails(self.trial(half)):
                if len(half) > 1:
                    yield from self._culprits(half)
                elif self._is_confirmed(half[0]):
                    yield half[0]

    def _is_confirmed(self, suspect: int) -> bool:
        if self._size == 1:
            return True
        if self._stand_ins[0] >= self._size and len(self._stand_ins) > 1:
            return self._is_not_mere_absence(suspect)
        # One sample, or a part of a batch that failed, may be an accomplice.
        if self._fails((suspect,) * self._size):
            return True
        halves = self._stand_ins[::2], self._stand_ins[1::2]
        return all(half and self._fails(self.trial([suspect], half)) for half in halves)

    def _is_not_mere_absence(self, suspect: int) -> bool:
        """Check that the displaced stand-in was not hiding a fault, by being the longest."""
        others = list(self.trial(()))
        del others[suspect]
        refilled = (*others[:suspect], others[suspect - 1], *others[suspect:])
        return not self._fails(refilled) or not self._fails(tuple(others))
