"""Which dataset indices went into each batch of a DataLoader.

`Batches(loader)` stands in for `iter(loader)`, with the same data, order, workers and use of random
numbers. After each `next`, whether it returned or raised, `.origin` says where that batch came
from. The dataset and `collate_fn` are not touched: only the sampler is listened to.

A batch is matched to its indices by elimination: of the index lists drawn so far, exactly one must
have left the loader's table of outstanding tasks. That holds with `in_order=False` too, where a
plain queue goes wrong. Whenever it does not hold, the origin has no indices and says why.
"""

import itertools
import operator
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, SupportsIndex, TypeAlias, TypeVar

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .._text import listed_indices
from .tree import with_rows

_Batch = TypeVar("_Batch")


@dataclass(slots=True)
class Origin:
    """Where a batch came from."""

    #: How many batches of this pass came before it.
    position: int
    #: What the sampler gave for it, in the sampler's order, which `collate_fn` may have changed.
    keys: tuple[Any, ...] | None = None
    #: If `keys` is None, completes "Dataset indices are unknown, because".
    why_unknown: str = ""
    #: The batches that workers were busy with, if one of them died or timed out.
    in_flight: tuple[tuple[Any, ...], ...] = ()

    @property
    def indices(self) -> tuple[Any, ...]:
        return tuple(map(as_index, self.keys or ()))


#: What went into one batch, by the name of its loader. A lone loader's name is "".
Sources: TypeAlias = Mapping[str, Sequence[Origin]]


@dataclass(frozen=True, slots=True)
class Member:
    """The key of one sample, where the sampler hands the dataset whole batches, as lhotse's do."""

    item: Any
    #: The type of such a batch.
    container: Any


def as_index(key: Any) -> Any:
    """A numpy or tensor integer as an int, and a cut as its id. Other keys stay as they are."""
    if isinstance(key, Member):
        key = key.item.id if isinstance(getattr(key.item, "id", None), str | int) else key.item
    try:
        return operator.index(key)
    except TypeError:
        return key


def without_repeats(keys: Iterable[Any]) -> list[Any]:
    """One key for each sample. A key need not be hashable."""
    return list({repr(as_index(key)): key for key in keys}.values())


def distinct(keys: Iterable[Any]) -> tuple[Any, ...]:
    """Indices, each once, and in order if they are integers."""
    indices = list(map(as_index, without_repeats(keys)))
    return tuple(sorted(indices) if all(isinstance(i, int) for i in indices) else indices)


def key_like(key: Any, index: int) -> Any:
    return Member(index, key.container) if isinstance(key, Member) else index


def keys_of(draw: Any, is_list: bool) -> tuple[Any, ...]:
    """The samples' keys in one draw from a sampler. A tuple is one key, as for a matrix."""
    if is_list:
        return tuple(draw)
    if isinstance(draw, torch.Tensor | np.ndarray):
        items = draw.tolist() if draw.ndim == 1 else []
    else:
        is_batch = isinstance(draw, Sized) and isinstance(draw, Iterable)
        items = (
            list(draw) if is_batch and not isinstance(draw, tuple | str | bytes | Mapping) else []
        )
    return tuple(Member(item, type(draw)) for item in items) or (draw,)


def keys_as_loaded(keys: Sequence[Any], batch: Any) -> tuple[Any, ...]:
    """The keys, or one key if a list such as `[start, stop]` gave a batch of more rows."""
    if keys and isinstance(keys[0], Member) and keys[0].container is list:
        lengths = {length for field in with_rows(batch).values() for length in field.shape[:2]}
        if lengths and len(keys) not in lengths:
            return (as_draw(keys),)
    return tuple(keys)


def as_draw(members: Sequence[Member]) -> Any:
    """What the sampler would have given for these samples."""
    items, container = [member.item for member in members], members[0].container
    if container in (list, range):
        return items
    if issubclass(container, torch.Tensor | np.ndarray):
        return torch.tensor(items) if issubclass(container, torch.Tensor) else np.array(items)
    # Each once: lhotse's datasets refuse a CutSet in which an id is repeated.
    return container([member.item for member in without_repeats(members)])


def why_untrackable(loader: object) -> str:
    """The reason why the indices of this loader cannot be known, or "" if they can."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset has none"
    for name in ("__iter__", "_get_iterator", "_index_sampler"):
        if getattr(type(loader), name, None) is not getattr(DataLoader, name):
            return f"{type(loader).__name__} iterates in a way of its own"
    return ""


def draws_lists(loader: DataLoader[Any]) -> bool:
    """Whether each draw is a list of keys. With `batch_size=None` the dataset gets that list."""
    return loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)


class _Recorder:
    """One pass over a sampler, which remembers each draw until it is claimed."""

    def __init__(self, sampler: Any, lists: bool) -> None:
        self._sampler = sampler
        self._lists = lists
        self.drawn = 0
        self.unclaimed: dict[int, tuple[Any, ...]] = {}

    def __iter__(self) -> Self:
        # Not a generator: a sampler that draws its seed here must do so before the loader does.
        self._draws = iter(self._sampler)
        self.drawn = 0
        self.unclaimed.clear()
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        draw = next(self._draws)
        if self._lists and isinstance(draw, Iterator):
            draw = list(draw)
        self.unclaimed[self.drawn] = keys_of(draw, self._lists)
        self.drawn += 1
        return draw


def is_being_tracked(loader: DataLoader[Any]) -> bool:
    """Whether its `iter` has been called by `Batches`."""
    return isinstance(loader._index_sampler, _Recorder)


def _start_recording(loader: DataLoader[Any]) -> tuple[Iterator[Any], _Recorder]:
    """Start a pass whose draws are recorded, by swapping the sampler while `iter` runs.

    A copy of the loader would start persistent workers of its own, with other seeds.
    """
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    recorder = _Recorder(sampler, draws_lists(loader))

    def install(source: Any) -> None:
        vars(loader)[name] = source
        if loader._iterator is not None:
            loader._iterator._index_sampler = source

    install(recorder)
    try:
        return iter(loader), recorder
    finally:
        install(sampler)


class Batches:
    """One pass over any iterable. Like a DataLoader's iterator, it can go on after an error."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._why_unknown = why_untrackable(loader)
        self._recorder: _Recorder | None = None
        self._prepared = _PreparedPass.of(loader)
        self.iterator: Any
        if isinstance(loader, DataLoader) and not self._why_unknown:
            self.iterator, self._recorder = _start_recording(loader)
        else:
            self.iterator = self._prepared or iter(loader)
        self.origin = Origin(-1, why_unknown="no batch has been loaded yet")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = None
        try:
            return (batch := next(self.iterator))
        except Exception as error:
            _break_cycle(error)
            raise
        finally:
            self.origin = self._claim(self.origin.position + 1, batch)

    def awaited_indices(self) -> str:
        """The dataset indices of the batch that `next` is waiting for, for the hang alert."""
        drawn = list(self._recorder.unclaimed.values()) if self._recorder else []
        return listed_indices([as_index(key) for key in drawn[0]]) if drawn else ""

    def _claim(self, position: int, batch: Any) -> Origin:
        """Find the origin of the batch that `next` has just returned, or failed to load."""
        recorder = self._recorder
        if self._prepared and self._prepared.origin:
            return replace(self._prepared.origin, position=position)
        if recorder is None:
            return Origin(position, why_unknown=self._why_unknown)
        # Workers' tasks are numbered in the order drawn. Without workers there is no such table.
        outstanding = getattr(self.iterator, "_task_info", ())
        drawn = recorder.drawn
        in_step = (
            getattr(self.iterator, "_sampler_iter", None) is recorder
            and getattr(self.iterator, "_send_idx", drawn) == drawn
        )
        claimed = list(map(recorder.unclaimed.pop, recorder.unclaimed.keys() - outstanding))
        if not in_step or len(claimed) > 1:
            return Origin(position, why_unknown="the loader and its sampler fell out of step")
        if claimed:
            return Origin(position, keys_as_loaded(claimed[0], batch))
        busy = tuple(recorder.unclaimed.values())
        return Origin(position, why_unknown="no batch arrived", in_flight=busy)


class _PreparedPass:
    """One pass over a loader from `accelerator.prepare`, which runs a DataLoader a batch ahead."""

    def __init__(self, shard: Any) -> None:
        self._shard = shard
        self._batches = iter(shard)  # a generator, which has not begun
        self._queue: deque[Origin] = deque()
        self._has_begun = False
        self.origin: Origin | None = None

    @classmethod
    def of(cls, loader: object) -> Self | None:
        is_shard = type(loader).__name__ == "DataLoaderShard"
        base = vars(loader).get("base_dataloader") if is_shard else None
        return None if why_untrackable(base) else cls(loader)

    def __next__(self) -> Any:
        self.origin = None
        try:
            batch = next(self._batches) if self._has_begun else self._begin()
        except Exception:
            self.origin = self._queue[-1] if self._queue else None
            raise
        self.origin = self._queue.popleft() if self._queue else None
        return batch

    def _begin(self) -> Any:
        shard, base = self._shard, self._shard.base_dataloader
        shard.base_dataloader = tracking = IndexTrackingLoader(base)
        self._queue, self._has_begun = tracking.origins, True
        try:
            batch = next(self._batches)
        finally:
            shard.base_dataloader = base
        for _ in range(shard.skip_batches):
            self._queue.popleft()
        return batch


def _break_cycle(error: Exception) -> None:
    """Free the frame from which torch has raised a worker's error.

    That frame refers to the error, and the cycle keeps the workers alive. The garbage collector
    then ends them slowly, or tries to from within a later fork.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is ExceptionWrapper.reraise.__code__:
        frame.clear()


class Tracked(Generic[_Batch]):
    """Stands in for a loader: it has its length and attributes, and makes any number of passes.

    Each batch is fetched by `advance`, which calls `next` on the pass and can look at its origin.
    `on_leave` is called when a loop lets go of a pass: nothing else tells of an exception in the
    loop's body.
    """

    def __init__(
        self,
        loader: Iterable[_Batch],
        advance: Callable[[Batches], _Batch],
        on_leave: Callable[[], None] | None = None,
    ) -> None:
        self._on_leave = on_leave
        self._loader: Any = loader
        self._advance = advance
        self._pass: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        # After `next(tracked)`, a loop takes up where that left off.
        begun, self._pass = self._pass, None
        if begun:
            return begun
        batches = Batches(self._loader)
        if self._on_leave:
            weakref.finalize(batches, self._on_leave)
        # Unlike a generator, a map goes on after an error.
        return map(self._advance, itertools.repeat(batches))

    def __next__(self) -> _Batch:
        if self._pass is None:
            self._pass = iter(self)
        return next(self._pass)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Be a DataLoader to `accelerator.prepare`, or it would give each rank all batches.

        Other libraries build a copy of one from its attributes, which this does not have.
        """
        is_preparing = sys._getframe(1).f_globals.get("__package__") == "accelerate"
        return DataLoader if is_preparing and isinstance(self._loader, DataLoader) else Tracked

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


class IndexTrackingLoader:
    """Stands in for a DataLoader, even to `isinstance`, and queues the origin of each batch.

    The queue holds the origins of the present pass that nobody has taken yet.
    """

    __slots__ = ("loader", "origins")
    loader: Any
    origins: deque[Origin]

    def __init__(self, loader: Any) -> None:
        object.__setattr__(self, "loader", loader)
        object.__setattr__(self, "origins", deque())

    def __iter__(self) -> Iterator[Any]:
        self.origins.clear()
        # Not a generator, which would start the workers and draw their seeds too late.
        return map(self._advance, itertools.repeat(Batches(self.loader)))

    def _advance(self, batches: Batches) -> Any:
        try:
            batch = next(batches)
        except StopIteration:
            raise
        except Exception:
            self.origins.append(batches.origin)  # of the batch that could not be loaded
            raise
        self.origins.append(batches.origin)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.loader, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _itself, (self.loader,)


def _itself(loader: Any) -> Any:
    return loader


def unknown(why: str) -> list[Origin]:
    """The origin of a batch whose indices are unknown. `why` follows "because"."""
    return [Origin(0, why_unknown=why)]


def describe_sources(sources: Sources) -> str:
    """Describe a batch's dataset indices, to follow "The batch had"."""
    return " and ".join(
        _describe(origins) + (f" (from {name})" if name else "")
        for name, origins in sources.items()
    )


def _describe(origins: Sequence[Origin]) -> str:
    if indices := [index for origin in origins for index in origin.indices]:
        return f"dataset indices [{listed_indices(indices)}]"
    return f"unknown dataset indices, because {origins[0].why_unknown}"
