"""Trial batches for the bisection, both when a batch fails in the model and when it cannot load.

There are two ways to make one, and each is blind where the other sees:

- Load the samples again and collate them anew. Padding and stated lengths stay consistent, and a
  sample's index is beyond doubt; but a random crop comes out differently.
- Rearrange the rows of the real batch. That keeps the very data, but a row tells its index only if
  `collate_fn` keeps the order.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import torch

from .._batches.failure import Failure, is_out_of_memory
from .._batches.reload import Keys, Refetcher
from .._batches.tracking import as_index, key_like, without_repeats
from .._batches.tree import (
    Path,
    nonfinite_rows,
    placed_like,
    row_count,
    same,
    sample_lists,
    take_rows,
    tensors,
    with_rows,
)
from .._values.tensors import bad_kinds
from .bisection import Isolation, Trial, Unbuildable, isolate
from .finding import Finding, accusing, opening
from .tracked_batch import TrackedBatch

_FETCHES = 3
#: Masking 15% of three tokens picks none of them so often in a row once in 2,400 times.
_MASKINGS = 16
_MIN_OUTSIDERS = 8
_OTHER_BATCHES = 4
#: How many random pairs of samples are tried, at least and at most, to see what is usual.
_MIN_PAIRS, _MAX_PAIRS = 4, 12
#: A random transform may fail to load only now and then.
_ATTEMPTS = 5
#: Keeps the sorting linear when no two samples collate together.
_GROUPS_TRIED = 8
#: So many samples vote on which form is the usual one, and it takes this share of them.
_VOTERS, _CLEAR_MAJORITY = 64, 2 / 3
#: Samples of a rare form that fill more of a batch have been sorted by size, on purpose.
_BATCHED_TOGETHER = 0.75

Fails: TypeAlias = Callable[[Any], bool]
_FailureOf: TypeAlias = Callable[[Keys], Failure | None]


@dataclass(kw_only=True)
class Search(Isolation):
    """What one way of making trials found."""

    build: Callable[[Trial], Any]
    size: int
    #: The key of each member, or of each guilty one, or None if members are rows of unknown origin.
    keys: Keys | None = None
    #: Whether the evidence is from samples loaded anew that differ from the real batch.
    is_indirect: bool = False

    def filled_with(self, members: Sequence[int]) -> Any:
        """A batch of the real one's size, in which these members are repeated."""
        return self.build(_repeated(members, self.size))

    def narrowed_to(self, proofs: dict[int, Trial]) -> Self:
        """Keep only these culprits. The batch is not known to pass with the others in it."""
        return self if proofs == self.proofs else replace(self, proofs=proofs, rest=None)


class TrialBatches:
    """Makes the trials of one failed batch, and turns the bisection's answer into keys."""

    def __init__(
        self, tracked_batch: TrackedBatch, good: TrackedBatch | None, refetcher: Refetcher | None
    ) -> None:
        self._tracked_batch = tracked_batch
        self.keys = tracked_batch.keys
        self._refetcher = refetcher
        self._outsiders = outsiders(tracked_batch, good)

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether loading the samples again gives the real batch. One match may be chance."""
        again = (self.anew(self.keys, seed) for seed in (0, 1))
        return all(batch is not None and same(batch, self._tracked_batch.batch) for batch in again)

    def search(self, fails: Fails) -> Search | None:
        """The most telling result, or None if the batch cannot be taken apart."""
        if self.is_repeatable:
            return self._by_samples(fails, 0)
        by_rows = self._by_rows(fails, self.anew(self.keys))
        if by_rows and by_rows.keys and by_rows.rest:
            return by_rows
        for seed in range(_FETCHES):
            batch = self.anew(self.keys, seed)
            if batch is not None and fails(batch):
                by_samples = self._by_samples(fails, seed)
                if by_samples.proofs or not by_rows:
                    return replace(by_samples, is_indirect=True)
                break
        return by_rows and self._with_keys(by_rows)

    def _with_keys(self, search: Search) -> Search:
        """Add the keys of the guilty rows, which may be known where the order of all is not."""
        rows, batch = list(search.proofs), self._tracked_batch
        is_wanted = rows and not search.keys and search.size == len(self.keys)
        if is_wanted and batch.is_faithful() and (keys := self.keys_of_rows(rows, batch.batch)):
            found = dict(zip(rows, keys, strict=True))
            return replace(search, keys=[found.get(row) for row in range(search.size)])
        return search

    def fails_at_this_size_only(self, fails: Fails) -> bool:
        """Whether healthy samples fail too when there are as few as in this batch."""
        size, healthy = len(self.keys), next(iter(self._outsiders), ())
        if not 0 < size < len(healthy):
            return False
        few, many = self.anew(healthy[:size]), self.anew(healthy)
        return few is not None and many is not None and fails(few) and not fails(many)

    def fails_for_most_pairs(self, named: Keys, fails: Fails) -> bool:
        """Whether the accused pass by themselves, and others fail in company just as they do.

        A model that cannot bear padding passes only where lengths happen to agree, and stand-ins
        from such a batch make nearly every sample look guilty.
        """

        def outcome(keys: Keys) -> bool | None:
            batch = self.filled_with(keys)
            return None if batch is None else fails(batch)

        others = _picked(self._tracked_batch, 2 * _MAX_PAIRS)
        pairs = list(zip(others[::2], others[1::2], strict=False))
        if len(pairs) < _MIN_PAIRS or any(outcome([key]) is not False for key in named):
            return False
        passing, half = (pair for pair in pairs if not outcome(pair)), math.ceil(len(pairs) / 2)
        return len(list(itertools.islice(passing, half))) < half

    def passes_among_others(self, row: int, fails: Fails) -> bool:
        """Whether a row's sample passes in at least half of a few batches of random samples."""
        if not self.is_repeatable:
            return False
        room = len(self.keys) - 1
        others = _picked(self._tracked_batch, _OTHER_BATCHES * room)
        groups = zip(*[iter(others)] * room, strict=False)
        batches = [self.anew([*group[:row], self.keys[row], *group[row:]]) for group in groups]
        passed = [not fails(batch) for batch in batches if batch is not None]
        return 2 * sum(passed) >= len(passed) > 0

    def passes_when_loaded_anew(self, fails: Fails) -> bool:
        """Whether the batch's samples are ever made into another batch, and one that passes."""
        real = self._tracked_batch.batch
        batches = (self.anew(self.keys, seed) for seed in range(_MASKINGS))
        return any(not (batch is None or same(batch, real) or fails(batch)) for batch in batches)

    def can_load(self) -> bool:
        return self.anew(self.keys) is not None

    def keys_of_rows(self, rows: Sequence[int], loaded: Any) -> list[Any] | None:
        """The keys of these rows of the loader's batch, if all can be told beyond doubt."""
        size = len(self.keys)
        if not (self._refetcher and size):
            return None
        if size == 1 or self._refetcher.stacks:
            return [self.keys[min(row, size - 1)] for row in rows]
        anew, stacked = self.anew(self.keys), with_rows(loaded, size)
        if (stacked or sample_lists(loaded, size)) and self._rows_are_in_order(anew):
            return [self.keys[row] for row in rows]
        # A collate_fn that sorts: find the sample that gives the row by itself.
        again = tensors(anew)
        fields = {path: field for path, field in stacked.items() if same(field, again.get(path))}
        corrupt = [p for p, bad in nonfinite_rows(loaded, size).items() if bad == sorted(rows)]
        singles = [tensors(self.anew([key])) for key in self.keys] if fields or corrupt else []
        found = [_sample_of_row(row, fields, singles) for row in rows]
        if None not in found:
            return [self.keys[i] for i in found if i is not None]
        # Augmentation changes the values, but not which samples hold NaN.
        for path in corrupt:
            holders = [
                i for i, single in enumerate(singles) if path in single and bad_kinds(single[path])
            ]
            if len(holders) == len(rows):
                return [self.keys[i] for i in holders]
        return None

    def anew(self, keys: Keys, seed: int = 0) -> Any:
        """The samples loaded and collated again, or None if that cannot be done."""
        batch = self._refetcher.build(keys, seed) if self._refetcher and keys else None
        return None if isinstance(batch, Failure) else placed_like(batch, self._tracked_batch.batch)

    def filled_with(self, keys: Keys, seed: int = 0) -> Any:
        """As `anew`, with the samples repeated up to the real batch's size."""
        return self.anew(_repeated(keys, len(self.keys)), seed)

    def other_keys(self, count: int) -> list[Any]:
        """Up to so many samples from outside the batch, first those that are known to pass."""
        known = itertools.chain(*self._outsiders[:1], _picked(self._tracked_batch, count))
        return without_repeats(known)[:count]

    def _by_samples(self, fails: Fails, seed: int) -> Search:
        everyone, groups = list(self.keys), []
        for group in self._outsiders:
            groups.append(tuple(range(len(everyone), len(everyone) + len(group))))
            everyone += group

        def build(trial: Trial) -> Any:
            if (batch := self.anew([everyone[i] for i in trial], seed)) is None:
                raise Unbuildable
            return batch

        return replace(_search(len(self.keys), build, fails, groups), keys=self.keys)

    def _by_rows(self, fails: Fails, anew: Any) -> Search | None:
        batch = self._tracked_batch.batch
        lengths = {len(tensor) for tensor in tensors(batch).values() if tensor.ndim}
        stated = self._tracked_batch.size
        is_listed = any(map(tensors, sample_lists(batch, stated).values()))
        size = stated if is_listed else row_count(batch) or (stated if stated in lengths else 0)
        if size < 2:
            return None
        search = _search(size, partial(take_rows, batch, size=size), fails)
        has_keys = size == len(self.keys) and self._rows_are_in_order(anew)
        return replace(search, keys=self.keys) if has_keys else search

    def _rows_are_in_order(self, anew: Any) -> bool:
        """Whether row i of the real batch is sample i. `anew` is the batch loaded again."""
        if not (self._refetcher and self._tracked_batch.is_faithful()):
            return False
        if self._refetcher.stacks:
            return True
        size = len(self.keys)
        turned = [*range(1, size), 0]
        rotated = self.anew([self.keys[row] for row in turned])
        if anew is None or not same(take_rows(anew, turned, size), rotated):
            return False
        # A stable sort passes that test if the new lengths all tie. The real ones would be sorted.
        again = tensors(anew)
        for path, real in tensors(self._tracked_batch.batch).items():
            if real.shape == (size,) and not same(real, again.get(path)):
                values = real.tolist()
                if values in (sorted(values), sorted(values, reverse=True)):
                    return False
        return True


def _search(
    size: int, build: Callable[[Trial], Any], fails: Fails, outsiders: Sequence[Trial] = ()
) -> Search:
    def trial_fails(trial: Trial) -> bool:
        try:
            return fails(build(trial))
        except Exception as error:
            if is_out_of_memory(error):  # long stand-ins in a batch that was sized for short ones
                raise Unbuildable from error
            raise

    return Search(**vars(isolate(size, trial_fails, outsiders)), build=build, size=size)


def _repeated(items: Sequence[Any], size: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(itertools.cycle(items), size))


def _sample_of_row(
    row: int, fields: dict[Path, torch.Tensor], singles: list[dict[Path, torch.Tensor]]
) -> int | None:
    """Which batch of one is this row, short of its padding, and no other row."""

    def begins(path: Path, row: int, single: dict[Path, torch.Tensor]) -> bool:
        if path not in single or single[path].shape[:1] != (1,):
            return False
        whole, part = fields[path][row], single[path][0]
        return whole.ndim == part.ndim and same(whole[tuple(map(slice, part.shape))], part)

    found = set()
    for path, field in fields.items():
        fitting = [i for i, single in enumerate(singles) if begins(path, row, single)]
        others = (other for other in range(len(field)) if other != row)
        if len(fitting) == 1 and not any(
            begins(path, other, singles[fitting[0]]) for other in others
        ):
            found.add(fitting[0])
    return found.pop() if len(found) == 1 else None


def outsiders(tracked_batch: TrackedBatch, good: TrackedBatch | None = None) -> list[Keys]:
    """Groups of samples to stand in for the batch's own: known to be good, or picked at random."""
    indices = tracked_batch.origin.indices
    if not indices or tracked_batch.loader is None:
        return []
    dataset = tracked_batch.loader.dataset
    if good and good.origin.keys and good.loader.dataset is dataset:
        own = set(map(repr, indices))
        if others := [key for key in good.origin.keys if repr(as_index(key)) not in own]:
            return [others]
    size = len(indices)
    others = _picked(tracked_batch, size * max(2, _MIN_OUTSIDERS // size))
    return [others[start : start + size] for start in range(0, len(others), size)]


def _picked(tracked_batch: TrackedBatch, count: int) -> list[Any]:
    """Up to `count` random samples from outside the batch, the same ones each time."""
    indices = tracked_batch.origin.indices
    drawn = _drawn(tracked_batch, count + len(indices), seed=indices[0])
    return [key for key in drawn if as_index(key) not in indices][:count]


def voters_for(tracked_batch: TrackedBatch) -> list[Any]:
    """Samples that show what is usual. They are the same for all batches, so those agree."""
    return _drawn(tracked_batch, _VOTERS, seed=0)


def _drawn(tracked_batch: TrackedBatch, count: int, seed: int) -> list[Any]:
    """Up to `count` random samples of the dataset. None if its keys are not indices."""
    dataset, indices = tracked_batch.loader.dataset, tracked_batch.origin.indices
    if not (isinstance(dataset, Sized) and indices and all(isinstance(i, int) for i in indices)):
        return []
    drawn = random.Random(seed).sample(range(len(dataset)), min(count, len(dataset)))
    return [key_like(tracked_batch.keys[0], index) for index in drawn]


def investigate_loading(
    failure: Failure,
    tracked_batch: TrackedBatch,
    good: TrackedBatch | None,
    refetcher: Refetcher | None,
) -> Finding:
    """Why a batch could not be loaded: a sample that fails by itself, or fits no other."""
    origin = tracked_batch.origin
    batches = [origin.keys] if origin.keys else origin.in_flight
    if not (batches and refetcher):
        return opening(failure)
    keys = list(itertools.chain(*batches))
    others = list(itertools.chain(*outsiders(tracked_batch) or outsiders(tracked_batch, good)))
    usual = voters_for(tracked_batch) or [*keys, *others]
    for seed in range(_ATTEMPTS if origin.keys else 1):
        failure_of = partial(refetcher.failure_of, seed=seed)
        at_fault = unloadable(keys, usual, failure_of, together=len(batches) == 1)
        if len(at_fault) == len(keys) and all(failure_of([key, key]) for key in others):
            return opening(failure, "No sample that was tried can be loaded.")
        if at_fault:
            finding = opening(failure, f"Tried by itself: {at_fault[0][1]}")
            return accusing(finding, (key for key, _ in at_fault))
    return opening(failure, "When its samples were loaded again, none was found at fault.")


def unloadable(
    keys: Keys, voters: Keys, failure_of: _FailureOf, *, together: bool = True
) -> list[tuple[Any, Failure]]:
    """The samples that keep a batch from being made. `voters` stand for the dataset."""
    alone = [(key, failure_of([key, key])) for key in keys]  # a collate_fn may need two
    at_fault = [(key, failure) for key, failure in alone if failure]
    loadable = [key for key, failure in alone if not failure]
    if together and len(loadable) > 1 and failure_of(loadable):
        at_fault += _misfits(loadable, voters, failure_of)
    return at_fault


def _misfits(keys: Keys, voters: Keys, failure_of: _FailureOf) -> list[tuple[Any, Failure]]:
    """Sort the samples into groups that collate together. All but the usual one are at fault."""
    groups: list[list[Any]] = []

    def group_of(key: Any) -> list[Any] | None:
        fitting = (group for group in groups[:_GROUPS_TRIED] if not failure_of([group[0], key]))
        return next(fitting, None)

    for key in keys:
        if group := group_of(key):
            group.append(key)
        else:
            groups.append([key])
    votes = [group_of(key) for key in voters if not failure_of([key, key])]
    sizes = [sum(vote is group for vote in votes) for group in groups]
    # Without a clear majority the samples simply vary, and it is collate_fn that must pad.
    if max(sizes) < _CLEAR_MAJORITY * max(len(votes), 1):
        return []
    normal = groups.pop(sizes.index(max(sizes)))[0]
    if any(len(group) > _BATCHED_TOGETHER * len(keys) for group in groups):
        return []
    rest = itertools.chain(*groups)
    return [(key, failure) for key in rest if (failure := failure_of([normal, key]))]
