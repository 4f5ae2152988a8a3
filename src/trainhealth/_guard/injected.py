"""Guards that `trainhealth run` puts on a program from outside, and the loaders that they share."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._batches.tracking import Batches, is_being_tracked, why_untrackable
from .._diagnose.passes import BatchRegistry
from .._diagnose.tracked_batch import TrackedBatch
from .._model.modules import walk
from .._rollback.settings import Rollback
from .._values.tensors import all_finite
from .guard import PREFETCH_DEPTH, WATCH_EVERY, Guard, monitors
from .step import StepMonitor

_Guard = TypeVar("_Guard")

_injected: weakref.WeakSet[StepMonitor] = weakref.WeakSet()


class Scaled(NamedTuple):
    """What a scaler has made of a loss."""

    scaler: GradScaler
    loss: torch.Tensor
    result: weakref.ref[torch.Tensor]


def is_guarded_by_program(optimizer: Optimizer) -> bool:
    return any(optimizer in each.stepper.optimizers for each in monitors - _injected)


def as_far_as_possible(
    make: Callable[[Rollback | None], _Guard], rollback: Rollback | None
) -> tuple[_Guard | None, str]:
    """Make a guard with rollback, or else without, or else none. Also returns why not."""
    why = ""
    for wanted in [rollback, None] if rollback else [None]:
        try:
            return make(wanted), why
        except ValueError as error:
            why = str(error)
    return None, why


class InjectedGuard(Guard):
    """A guard like `protect`'s, made at the first backward pass. It keeps `owner` alive."""

    _CHECKS_ITS_END = False  # the job does that, for all its models

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        loaders: "SharedLoaders",
        rollback: Rollback | None,
        *,
        scaled: Scaled | None,
        tag: str,
        owner: object,
        **options: Any,
    ) -> None:
        self._tag, self._owner = tag, owner
        options |= {"skip_spikes": True, "watch_every": WATCH_EVERY, "rollback": rollback}
        super().__init__(model, optimizers, None, scaler=scaled and scaled.scaler, **options)
        _reset_spoiled_statistics(model)
        self._attach(loaders.add(self))
        if self._loop and scaled and (result := scaled.result()) is not None:
            self._loop.step_wrappers.note_scaled(scaled.loss, result)
        _injected.add(self._monitor)

    @property
    def monitor(self) -> StepMonitor:
        return self._monitor

    def _free_tag(self, watchdog: object) -> str:
        return self._tag


def _reset_spoiled_statistics(model: nn.Module) -> None:
    """Undo what a bad first batch has done to norm layers. No copy of their buffers precedes it."""
    for module in walk(model):
        if hasattr(module, "reset_running_stats") and not all_finite(module.buffers()):
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.data)  # a new version would break the backward pass
            module.reset_running_stats()  # type: ignore[operator]


class SharedLoaders:
    """Tracks every DataLoader for all the guards, also before there are any."""

    def __init__(self) -> None:
        self._registry = BatchRegistry(PREFETCH_DEPTH)
        self._guards = weakref.WeakKeyDictionary[InjectedGuard, None]()

    def add(self, guard: InjectedGuard) -> BatchRegistry:
        self._guards[guard] = None
        return self._registry

    def guards(self) -> list[InjectedGuard]:
        """The guards that are attached, oldest first."""
        return [guard for guard in self._guards if guard.monitor in monitors]

    def iterate(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        """Start a tracked pass over the loader. None if it cannot be, or is tracked already."""
        if why_untrackable(loader) or is_being_tracked(loader):
            return None
        batches = Batches(loader)
        weakref.finalize(batches, self._note_leave).atexit = False
        return _Iterator(batches, lambda: self._next(loader, batches))

    def _next(self, loader: DataLoader[Any], batches: Batches) -> Any:
        if guards := self.guards():
            return guards[-1]._next(loader, None, batches)
        batch = next(batches)
        self._registry.add(TrackedBatch(batch, batches.origin, loader))
        return batch

    def _note_leave(self) -> None:
        for guard in self.guards():
            guard.monitor.note_leave(is_over=True)


class _Iterator:
    """Stands in for a DataLoader's iterator, with its length and attributes."""

    def __init__(self, batches: Batches, advance: Callable[[], Any]) -> None:
        self._original, self._advance = batches.iterator, advance

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._advance()

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)
