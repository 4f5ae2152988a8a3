"""Why a batch could not be loaded: a sample that fails by itself, or one that fits no other."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from .exhibit import Exhibit
from .failure import Failure
from .finding import Finding
from .lineups import outsiders
from .tracking import as_index
from .workers import Keys, Refetcher

#: A random transform may fail only now and then.
_ATTEMPTS = 5
#: Keeps the sorting linear when no two samples fit.
_CAMPS_TRIED = 8


def investigate_loading(
    failure: Failure, exhibit: Exhibit, good: Exhibit | None, refetcher: Refetcher | None
) -> Finding:
    finding = Finding("inconclusive", _symptom=failure.symptom, _message=failure.message)
    origin = exhibit.origin
    batches = [origin.keys] if origin.keys else origin.in_flight
    if not (batches and refetcher):
        return finding
    others = [
        key for group in outsiders(exhibit, None) or outsiders(exhibit, good) for key in group
    ]
    keys = [key for batch in batches for key in batch]
    for seed in range(_ATTEMPTS if origin.keys else 1):
        guilty = unloadable(keys, others, refetcher, seed, together=len(batches) == 1)
        if len(guilty) == len(keys) and all(_alone(key, refetcher, seed) for key in others):
            return replace(finding, _reason="No sample that was tried can be loaded.")
        if guilty:
            samples = distinct(key for key, _ in guilty)
            reason = f"Tried by itself: {guilty[0][1]}"
            return replace(finding, verdict="sample", samples=samples, _reason=reason)
    return replace(finding, _reason="When its samples were loaded again, none was found at fault.")


def unloadable(
    keys: Keys, others: Keys, refetcher: Refetcher, seed: int = 0, *, together: bool = True
) -> list[tuple[Any, Failure]]:
    """The samples that keep a batch from being made. `others` are probably healthy."""
    alone = [(key, _alone(key, refetcher, seed)) for key in keys]
    guilty = [(key, result) for key, result in alone if result]
    loadable = [key for key, result in alone if not result]
    if together and len(loadable) > 1 and isinstance(refetcher.build(loadable, seed), Failure):
        guilty += _misfits(loadable, others, refetcher, seed)
    return guilty


def _misfits(
    keys: Keys, others: Keys, refetcher: Refetcher, seed: int
) -> list[tuple[Any, Failure]]:
    """Sort the samples into camps that collate together. All but the largest camp are misfits."""
    camps: list[list[Any]] = []
    sizes: list[int] = []
    for key in keys:
        joined = _first_fit(key, camps, refetcher, seed)
        if joined is None:
            camps.append([key])
            sizes.append(1)
        else:
            camps[joined].append(key)
            sizes[joined] += 1
    for key in others:
        if (joined := _first_fit(key, camps, refetcher, seed)) is not None:
            sizes[joined] += 1
    # Without a clear majority the samples simply vary, and it is collate_fn that must pad.
    if 2 * max(sizes) <= len(keys) + len(others):
        return []
    normal = camps.pop(sizes.index(max(sizes)))[0]
    results = [(key, refetcher.build([normal, key], seed)) for camp in camps for key in camp]
    return [(key, result) for key, result in results if isinstance(result, Failure)]


def _first_fit(key: Any, camps: Sequence[Keys], refetcher: Refetcher, seed: int) -> int | None:
    for number, camp in enumerate(camps[:_CAMPS_TRIED]):
        if not isinstance(refetcher.build([camp[0], key], seed), Failure):
            return number
    return None


def _alone(key: Any, refetcher: Refetcher, seed: int) -> Failure | None:
    """Twice over, since a collate_fn may need two samples. It is loaded only once."""
    result = refetcher.build([key, key], seed)
    return result if isinstance(result, Failure) else None


def distinct(keys: Iterable[Any]) -> tuple[Any, ...]:
    """Indices, each once, and in order if they are integers."""
    indices = {repr(index): index for index in map(as_index, keys)}.values()
    return tuple(sorted(indices) if all(isinstance(i, int) for i in indices) else indices)
