"""Loading a dataset's samples again, in the kind of process that its loader would use.

A dataset may work only in a worker (`worker_init_fn`, `get_worker_info`), and loading from it in
the main process may open handles that later workers inherit, or crash. So if the loader has
workers, jobs run in workers too. A job is a picklable callable that takes the `Recipe`.
"""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    default_collate,
    get_worker_info,
)

from .._model.context import OwnGenerators, RandomState, reseed
from .failure import Failure, OutOfBudget, is_out_of_memory, is_worker_lost
from .tracking import Member, as_draw, as_index, draws_lists
from .tree import ARRAYS, Path, cloned, leaves

_Result = TypeVar("_Result")
Keys: TypeAlias = Sequence[Any]
#: The integer at the first path is the size of the array at the second, in this dimension.
_Rule: TypeAlias = tuple[Path, Path, int]

#: Most datasets state no lengths, and this many samples of each batch are enough to see that.
_GLANCE = 3


class StatedLengths:
    """Notices samples whose stated length disagrees with their data.

    Such a sample may fail only when it is the longest of its batch, which one pass cannot arrange.
    So where an integer gives the size of an array in most samples, the exceptions become suspects,
    to be tried by themselves.
    """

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


class Recipe(Dataset[Any]):
    """How a loader turns keys into a batch. As a dataset, its keys are jobs."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batches_itself = loader.batch_sampler is None
        self._draws_lists = draws_lists(loader)
        self._worker_init_fn = loader.worker_init_fn
        #: What this process has learnt about the samples during a scan.
        self.lengths = StatedLengths()
        self._seed = 0
        self._samples: dict[str, Any] = {}
        #: Whether the dataset takes all keys at once. A `Subset` only passes that on.
        self.fetches_in_bulk = self._batches_itself or any(
            getattr(layer, "__getitems__", None) and type(layer) is not Subset
            for layer in layers(self.dataset)
        )
        #: Whether row i of a batch is known to be sample i, unchanged.
        self.stacks = self._collate is default_collate and not self._batches_itself

    def __getitem__(self, job: Callable[[Self], _Result]) -> _Result:
        return job(self)

    def start_worker(self, worker_id: int) -> None:
        # The user's code expects to find its own dataset there.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._worker_init_fn:
            self._worker_init_fn(worker_id)

    def fetch(self, keys: Keys) -> Any:
        """What `collate_fn` is given: normally a list of samples."""
        if isinstance(keys[0], Member):
            return self.dataset[as_draw(keys)]
        if self._batches_itself:
            return self.dataset[list(keys) if self._draws_lists else keys[0]]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(list(keys))
        return [self.dataset[key] for key in keys]

    def as_samples(self, fetched: Any, keys: Keys) -> list[Any] | None:
        """The list of samples, or None if the dataset has already joined them."""
        if not (self._draws_lists or isinstance(keys[0], Member)):
            return [fetched]
        is_list = not self._batches_itself and type(fetched) is list and len(fetched) == len(keys)
        return fetched if is_list else None

    def collate(self, fetched: Any) -> Any:
        return self._collate(fetched)

    def build(self, keys: Keys, seed: int) -> Any:
        """A batch, or a `Failure`. Under one seed a sample is the same in every batch."""
        if seed != self._seed:
            self._seed, self._samples = seed, {}
        during = "while loading"
        try:
            fetched = self._fetch_once(keys)
            during = "while collating"
            reseed(seed)
            return self.collate(fetched)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Failure.of(error, during=during)

    def _fetch_once(self, keys: Keys) -> Any:
        """As `fetch`, but each sample is loaded once for a seed, if it can be loaded by itself."""
        names = [repr(as_index(key)) for key in keys]  # a key need not be hashable
        for name, key in zip(names, keys, strict=True):
            if name not in self._samples:
                reseed(self._seed * 2**16 + len(self._samples))
                fetched = None if self._batches_itself else self.fetch([key])
                if fetched is None or not self.as_samples(fetched, [key]):
                    reseed(self._seed)
                    return self.fetch(keys)
                self._samples[name] = fetched[0]
        return [cloned(self._samples[name]) for name in names]  # collate_fn may change them

    def forget(self) -> None:
        self._samples = {}


def job_loader(
    loader: DataLoader[Any],
    jobs: Iterable[Any],
    workers: int,
    deadline: float = math.inf,
    **options: Any,
) -> DataLoader[Any]:
    """A loader of the jobs' results, whose workers are started as those of `loader` are."""
    recipe = Recipe(loader)
    if workers:
        timeout = min(loader.timeout or math.inf, max(deadline - time.monotonic(), 0.1))
        options.update(
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            timeout=timeout if timeout < math.inf else 0,
            worker_init_fn=recipe.start_worker,
        )
    return DataLoader(
        recipe,
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=workers,
        generator=torch.Generator(),
        **options,
    )


def _unchanged(result: Any) -> Any:
    return result


def stop_workers(iterator: Any) -> None:
    """End a loader's workers, which a traceback would otherwise keep alive."""
    if hasattr(iterator, "_shutdown_workers"):
        with contextlib.suppress(RuntimeError):  # a worker's death may be reported only now
            iterator._shutdown_workers()


class Refetcher:
    """Loads chosen samples again. Its worker starts at the first request and ends at `close`.

    After `deadline`, a time of `time.monotonic`, it raises `OutOfBudget`.
    """

    def __init__(self, loader: DataLoader[Any], deadline: float = math.inf) -> None:
        self._deadline = deadline
        self.loader = loader
        self.stacks = Recipe(loader).stacks
        self._jobs: list[Any] = []
        self._server: DataLoader[Any] | None = None
        #: Put back only at the end, so that each reload draws other numbers from them.
        self._generators = OwnGenerators(layers(loader.dataset))

    def build(self, keys: Keys, seed: int = 0) -> Any:
        """A batch, or the `Failure` that prevented it."""
        return self.run(partial(Recipe.build, keys=keys, seed=seed))

    def failure_of(self, keys: Keys, seed: int = 0) -> Failure | None:
        """Why these samples cannot be made into a batch, or None if they can."""
        return result if isinstance(result := self.build(keys, seed), Failure) else None

    def run(self, job: Callable[[Recipe], _Result]) -> _Result | Failure:
        """The job's result, or a `Failure` if the worker dies or hangs."""
        # Twice, because the death of another loader's worker is raised here just the same.
        for _ in range(2):
            self._check_time()
            try:
                return self._request(job)
            except RuntimeError as error:
                if not is_worker_lost(error):
                    raise
                self.close()
                self._check_time()
                if "timed out" in str(error):
                    return Failure("error", "A worker timed out while loading")
        return Failure("error", "A worker died while loading")

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfBudget

    def forget(self) -> None:
        """Drop the samples that `build` has kept."""
        if self._server is not None:
            self._request(Recipe.forget)

    def _request(self, job: Callable[[Recipe], _Result]) -> _Result:
        workers = min(self.loader.num_workers, 1)
        if self._server is None:
            self._server = job_loader(
                self.loader, self._jobs, workers, self._deadline, persistent_workers=workers
            )
        self._jobs[:] = [job]
        state = RandomState.capture()
        try:
            result: _Result = next(iter(self._server))
            return result
        finally:
            state.restore()

    def close(self) -> None:
        self._generators.restore()
        server, self._server = self._server, None
        stop_workers(getattr(server, "_iterator", None))


def layers(dataset: Any) -> list[Any]:
    """A dataset and those that it wraps, as `Subset` and `ConcatDataset` do."""
    attributes = getattr(dataset, "__dict__", {})
    inner = dataset.datasets if isinstance(dataset, ConcatDataset) else [attributes.get("dataset")]
    return [
        dataset,
        *(layer for wrapped in inner if isinstance(wrapped, Dataset) for layer in layers(wrapped)),
    ]
