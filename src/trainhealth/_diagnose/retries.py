"""Loading accused samples again and again, to see whether they fail only by chance.

A search of the real batch shows whose rows make it fail. But a random transform may spoil the row
of any sample.
"""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .._batches.failure import OutOfBudget
from .._batches.tracking import as_index
from .finding import Finding, only_suspected, with_remark
from .trial_batches import Fails, TrialBatches

#: A crop that is bad once in ten times recurs in 97% of so many reloads.
_RELOADS = 32
#: A sample that fails in half of the first few reloads needs no more.
_FIRST_RELOADS = 6
#: Two groups of up to so many other samples must both fail, since one may hold a bad sample.
_GROUP_SIZE = 8

_ANY_SAMPLE = (
    "It depends on chance: other samples sometimes fail too when reloaded. Look at the random "
    "draws of the dataset and of collate_fn."
)
_NOT_AGAIN = "It did not recur on reloading, so look at random transforms and at the storage."


def cleared_if_random(
    finding: Finding, trials: TrialBatches, fails: Fails, *, is_data_bad: bool
) -> Finding:
    """Clear the accused samples if a random draw of the loader's may hit any sample.

    Those that do not fail again stay accused only if `is_data_bad` in the real batch.
    """
    accused = [key for key in trials.keys if as_index(key) in finding.samples]
    if not accused or trials.is_repeatable or not trials.can_load():
        return finding
    others = trials.other_keys(2 * _GROUP_SIZE)

    def fails_reloaded(keys: list[Any], seed: int) -> bool:
        batch = trials.filled_with(keys, seed)
        return batch is not None and fails(batch)

    def recurrences(seeds: range) -> Iterator[int]:
        """The seeds under which the accused fail, and not collate_fn's draw for any sample."""
        return (
            seed
            for seed in seeds
            if fails_reloaded(accused, seed) and not fails_reloaded(others[:1], seed)
        )

    def sometimes_fails(keys: list[Any]) -> bool:
        outcomes = (fails_reloaded(keys, seed) for seed in range(_RELOADS))
        first = next(outcomes)
        return any(outcome != first for outcome in outcomes)

    with contextlib.suppress(OutOfBudget):
        first = list(islice(recurrences(range(_FIRST_RELOADS)), _FIRST_RELOADS // 2))
        if len(first) == _FIRST_RELOADS // 2:
            return finding
        if sometimes_fails(others[::2]) and sometimes_fails(others[1::2]):
            return only_suspected(finding, "rng", _ANY_SAMPLE)
        if first or any(recurrences(range(_FIRST_RELOADS, _RELOADS))):
            return finding
        if is_data_bad:
            return with_remark(finding, _NOT_AGAIN)
        return only_suspected(finding, "inconclusive", _NOT_AGAIN)
    return finding
