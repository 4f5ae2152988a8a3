"""Forward passes as they are recorded, and telling which tracked batch a pass was of.

A healthy pass keeps references, and nothing is made of them unless it fails. Between the loader and
the model a batch may be unpacked, moved, changed or held back. It is recognised by its tensors, so
the order in which batches are fetched and used does not matter.
"""

import itertools
import math
import weakref
from collections import ChainMap, UserDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import torch

from .._batches.tracking import Origin
from .._batches.tree import are_unchanged, cloned, mapped, versions, with_children
from .._model.context import ForwardContext, RandomState
from .calls import ModelCall
from .finding import Describe
from .own_loss import LossSettings
from .tracked_batch import TrackedBatch

_Versions: TypeAlias = list[tuple[torch.Tensor, int]]

_UNTRACKED = "the batch did not come from Guard.track"


class PassInput(NamedTuple):
    """The batch that a pass was of."""

    tracked_batch: TrackedBatch
    #: Whether `loss_fn` takes it.
    can_replay: bool = False
    #: As the batch left the loader. A `loss_fn` may draw numbers before it calls the model.
    random: RandomState | None = None


def unseen_input() -> PassInput:
    return PassInput(TrackedBatch(None, Origin(0, why_unknown=_UNTRACKED)))


@dataclass(eq=False)
class Pass:
    """One forward pass of a step. Its methods wait for the device."""

    find_input: Callable[[], PassInput]
    context: ForwardContext
    #: The model's first call for it, where hooks see that.
    call: ModelCall | None = None
    loss: torch.Tensor | None = None
    loss_settings: LossSettings = LossSettings()  # noqa: RUF009 (it is a tuple)
    has_backward: bool = False
    #: Whether `loss` is what `backward` was called on, and so one term of the step's loss.
    is_term: bool = False
    #: Whether the loss's graph was read, and held a mean of no elements.
    has_empty_term: bool = False
    was_examined: bool = False

    @cached_property
    def input(self) -> PassInput:
        return self.find_input()

    def release_batch(self) -> None:
        """Let go of the tensors of its batch. Its loss and its dataset indices stay."""
        tracked = self.input.tracked_batch
        self.input = PassInput(TrackedBatch(None, tracked.origin, tracked.loader, tracked.describe))
        self.find_input, self.call = unseen_input, None

    def has_batch_of(self, other: "Pass") -> bool:
        return self.input.tracked_batch.origin is other.input.tracked_batch.origin

    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    def output_gradient_norm(self) -> float:
        gradients = self.call.output_gradients if self.call else ()
        return math.hypot(*(float(norms.norm()) for norms in gradients))


def unseen_pass() -> Pass:
    """Stands in where gradients have come from nowhere that hooks can see."""
    return Pass(unseen_input, ForwardContext.capture(()))


class BatchKeeper:
    """Keeps batches as they were for a replay. It copies them only for a loop that changes them."""

    def __init__(self) -> None:
        self._last: _Versions | None = None
        self._sees_changes = False

    def keep(self, batch: Any) -> Any:
        is_first = self._last is None
        self._sees_changes = self._sees_changes or not are_unchanged(self._last or ())
        self._last = versions(batch)
        # New containers in any case: `batch.pop("labels")` is common.
        return (
            cloned(batch) if is_first or self._sees_changes else mapped(batch, lambda _, leaf: leaf)
        )


class _Delivery(NamedTuple):
    """A batch as `track` handed it out."""

    tracked_batch: TrackedBatch
    versions: _Versions
    #: By the id of each tensor, which a later batch may hold too.
    marks: dict[int, "_Mark"]
    #: Of a mapping.
    fields: dict[Any, Any]
    #: With a `loss_fn` that the loop does not call through us: what it would be given, and when.
    kept: Any
    random: RandomState | None

    def as_input(self) -> PassInput:
        """The batch, with the fields that the loop has popped, replaced or added."""
        tracked = self.tracked_batch
        batch = tracked.batch if self.random is None else self.kept
        if self.fields:
            new = {
                key: value
                for key, value in tracked.batch.items()
                if self.fields.get(key) is not value
            }
            batch = with_children(batch, self.fields | dict(batch) | new)
        is_intact = self.random is not None or are_unchanged(self.versions)
        tracked = replace(tracked, batch=batch, delivered=None if is_intact else ())
        return PassInput(tracked, self.random is not None, self.random)


class _Mark(NamedTuple):
    """Says that a tensor came out of a tracked loader."""

    tensor: weakref.ref[torch.Tensor]
    serial: int
    version: int
    #: Whether an earlier batch held the tensor too, as each batch may hold one constant.
    is_reused: bool
    origin: Origin
    loader: Any
    describe: Describe | None

    def is_of_another_batch_than(self, older: "_Mark") -> bool:
        is_constant = self.is_reused and self.loader is older.loader
        return self.serial != older.serial and not is_constant


class BatchRegistry:
    """The batches that `track` has handed out. Only the last `depth` are kept alive.

    Each `input_of_` method returns a function that works the answer out when it is needed.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        #: The newest last.
        self._recent: tuple[_Delivery, ...] = ()
        self._marks: dict[int, _Mark] = {}
        self._keeper = BatchKeeper()
        self._serial = 0
        #: Numbers the passes, which gives a position to batches that are not tracked.
        self._passes = itertools.count()

    def add(self, tracked: TrackedBatch, random: RandomState | None = None) -> None:
        """Record a batch. With `random`, it is kept for a replay from that state."""
        batch, known = tracked.batch, self._marks
        self._serial += 1
        held = versions(batch)
        source = tracked.origin, tracked.loader, tracked.describe
        marks = {}
        for tensor, version in held:
            key = id(tensor)
            reference = weakref.ref(tensor, partial(known.pop, key))
            marks[key] = _Mark(reference, self._serial, version, key in known, *source)
        known.update(marks)
        fields = dict(batch) if isinstance(batch, dict | UserDict) else {}
        kept = None if random is None else self._keeper.keep(batch)
        delivery = _Delivery(tracked, held, marks, fields, kept, random)
        self._recent = (*self._recent, delivery)[-self._depth :]

    def input_of_loss_fn(self, batch: Any, kept: Any) -> Callable[[], PassInput]:
        """Identify a batch that `loss_fn` is about to be given. `kept` is its copy."""
        identify = partial(self._identify, kept, versions(batch), self._recent, next(self._passes))
        return lambda: PassInput(identify(), can_replay=True)

    def input_of_call(self, call: ModelCall) -> Callable[[], PassInput]:
        """The loader's whole batch that the model's input was made from, if that is at hand."""
        return partial(self._input_of_call, call, self._recent, next(self._passes))

    def input_of_unseen_call(self) -> Callable[[], PassInput]:
        return self._recent[-1].as_input if self._recent else unseen_input

    def _input_of_call(
        self, call: ModelCall, recent: tuple[_Delivery, ...], position: int
    ) -> PassInput:
        found = PassInput(self._identify(call.inputs, call.versions, recent, position))
        for delivery in recent:
            is_wanted = delivery is recent[-1] or delivery.random is not None
            if is_wanted and delivery.tracked_batch.origin is found.tracked_batch.origin:
                found = delivery.as_input()
        earlier = tuple(delivery.tracked_batch for delivery in reversed(recent[:-1]))
        return found._replace(tracked_batch=replace(found.tracked_batch, earlier=earlier))

    def _identify(
        self, batch: Any, held: _Versions, recent: tuple[_Delivery, ...], position: int
    ) -> TrackedBatch:
        if not recent:
            return TrackedBatch(batch, Origin(position, why_unknown=_UNTRACKED))
        newest = recent[-1].tracked_batch
        marks = ChainMap(*(delivery.marks for delivery in reversed(recent)), self._marks)
        known = [(marks[id(tensor)], version) for tensor, version in held if id(tensor) in marks]
        if not known:
            return replace(newest, batch=batch, delivered=newest.batch, loaded=newest.batch)
        # A tensor that is part of every batch carries the newest mark, so the oldest one counts.
        oldest = min((mark for mark, _ in known), key=lambda mark: mark.serial)
        if any(mark.is_of_another_batch_than(oldest) for mark, _ in known):
            why = "loss_fn was given several tracked batches at once"
            return TrackedBatch(batch, Origin(oldest.origin.position, why_unknown=why))
        loaded = newest.batch if oldest.origin is newest.origin else None
        found = TrackedBatch(batch, oldest.origin, oldest.loader, oldest.describe, loaded=loaded)
        if any(mark.version != version for mark, version in known):
            return replace(found, delivered=())
        if len(known) == len(held):
            return found
        return replace(found, delivered=() if loaded is None else loaded)
