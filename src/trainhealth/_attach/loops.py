"""Plain loops, as the patches show them: backward passes, and the steps that they lead to."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import TrainingHealthError
from .._guard.injected import Scaled
from .._model.optimizers import gradients_of, parameters_of
from .._muting import is_muted
from .._values.tensors import all_finite, eager, explain, is_capturing, is_traced, one_number
from .job import Job
from .losses import Accumulated, LossWatch, nearest_weight
from .options import say
from .placement import Placement

_Method = TypeVar("_Method", bound=Callable[..., Any])
#: The packages whose frames lie between a script and us. An older torch has one in `eager`.
_WRAPPER_PACKAGES = __package__, "torch._dynamo"


class _Thread(threading.local):
    #: Since the last step, and what an auxiliary optimizer has stepped on after the last pass.
    accumulated: Accumulated | None = None
    shared: Accumulated | None = None
    scaled: Scaled | None = None
    #: The scaler of the last pass.
    scaler: GradScaler | None = None
    has_seen_loss = False
    watch: Callable[[], LossWatch | None] = staticmethod(lambda: None)


def _harmless(method: _Method) -> _Method:
    """If following the script fails, say so and leave it alone. Only a verdict gets through."""

    @eager
    @wraps(method)
    def guarded(loops: "Loops", *args: Any, **kwargs: Any) -> Any:
        try:
            is_wanted = not (loops.has_failed or loops.is_elsewhere())
            return method(loops, *args, **kwargs) if is_wanted else None
        except TrainingHealthError:
            raise
        except Exception as error:
            loops.has_failed = True
            say(f"no longer watching this process, because {explain(error)}.")
            return None

    return cast(_Method, guarded)


class Loops:
    """Follows a script's plain loops, and gives each watch the loss of its steps."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.has_failed = False
        self._thread = _Thread()
        self._placement = Placement(job)
        #: For loops without an optimizer, by a weight: its mean square, and then the watch.
        self._by_hand: Any = WeakIdKeyDictionary()

    def is_elsewhere(self) -> bool:
        """Whether a framework, a backward pass, a transform, a replay or a capture is running."""
        return (
            self._job.is_under_framework
            or torch._C._current_graph_task_id() != -1
            or is_traced()
            or is_muted()
            or is_capturing()
        )

    @_harmless
    def note_optimizer(self, optimizer: Optimizer) -> None:
        frame: Any = sys._getframe()
        while _is_wrapper_or_constructor(frame):
            frame = frame.f_back
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self._placement.note_new(optimizer, place)

    def note_scaled(self, scaler: GradScaler, loss: object, scaled: object) -> None:
        if isinstance(loss, torch.Tensor) and isinstance(scaled, torch.Tensor):
            self._thread.scaled = Scaled(scaler, loss.detach(), weakref.ref(scaled))

    def tracked(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        return None if self.is_elsewhere() else self._placement.loaders.iterate(loader)

    # Backward passes.

    @_harmless
    def before_backward(self, roots: Any, gradient: Any) -> bool:
        """Record the loss, and say whether there was one. May raise a verdict."""
        thread, placement = self._thread, self._placement
        roots = [roots] if isinstance(roots, torch.Tensor) else roots
        root = roots[0] if isinstance(roots, list | tuple) and roots else None
        if not isinstance(root, torch.Tensor) or root.is_meta:
            return False
        scaled = thread.scaled if thread.scaled and thread.scaled.result() is root else None
        thread.scaler, thread.shared = scaled and scaled.scaler, None
        if placement.place_newcomers(scaled):
            thread.has_seen_loss = False
        if (earlier := thread.accumulated) and earlier.is_discarded():
            thread.accumulated = None
            self._note_discarded(earlier)
        is_loss = len(roots) == root.numel() == 1 and isinstance(gradient, torch.Tensor | None)
        is_wanted = is_loss and (placement.watches or not placement.has_optimizers)
        if not is_wanted or (weight := nearest_weight(root, placement.is_weight)) is None:
            return False
        loss, thread.has_seen_loss = one_number(scaled.loss if scaled else root), True
        if gradient is not None:  # as in `critic_loss.backward(minus_one)`
            loss = loss * one_number(gradient)
        if thread.accumulated:
            thread.accumulated.add(loss)
        else:
            thread.accumulated = Accumulated(loss, weakref.ref(weight))
        return True

    @_harmless
    def after_backward(self) -> None:
        if self._thread.accumulated:
            self._thread.accumulated.note_gradient()

    def _note_discarded(self, discarded: Accumulated) -> None:
        placement = self._placement
        if not placement.has_optimizers:
            self._note_step_by_hand(discarded)
        # Before the first step, any watch will do.
        elif (
            watch := self._thread.watch() or next(iter(placement.watches.values()), lambda: None)()
        ):
            watch.note_discarded(discarded.loss)

    def _note_step_by_hand(self, discarded: Accumulated) -> None:
        """Count a pass as a step if a weight is seen to change without any optimizer."""
        if (weight := discarded.weight()) is None:
            return
        known = self._by_hand.get(weight)
        if not isinstance(known, LossWatch):
            mean = self._by_hand[weight] = one_number(weight.detach().square())
            if known is None or torch.equal(known, mean):
                return
            known = self._by_hand[weight] = self._placement.watch_by_hand(discarded.weight)
        known.note_step(discarded.loss, None, None)

    # Steps.

    @_harmless
    def skip_if_bad(self, optimizer: Optimizer) -> None:
        """Protect what has no guard, such as SAC's temperature: a NaN there would spread."""
        if self._placement.is_auxiliary(optimizer) and not all_finite(gradients_of(optimizer)):
            for parameter in parameters_of(optimizer):
                parameter.grad = None

    @_harmless
    def after_step(self, optimizer: Optimizer) -> None:
        if self._placement.note_step(optimizer):
            self._thread.has_seen_loss = False
        self._end_step(optimizer)

    @_harmless
    def after_scaler_step(self, optimizer: Optimizer) -> None:
        """End a step that the scaler has skipped, without calling the optimizer."""
        if self._thread.accumulated and optimizer in self._placement.watches:
            self._end_step(optimizer)

    def _end_step(self, optimizer: Optimizer) -> None:
        thread, make_watch = self._thread, self._placement.watches.get(optimizer)
        accumulated = thread.accumulated or thread.shared
        thread.accumulated, thread.shared = None, None if make_watch else accumulated
        if make_watch is None or (accumulated is None and thread.has_seen_loss):
            return  # the second of two optimizers on one loss has nothing to add
        watch = make_watch()
        thread.watch = weakref.ref(watch)
        if accumulated:
            watch.note_step(accumulated.loss, optimizer, thread.scaler)
        else:
            watch.note_gradient(optimizer)


def _is_wrapper_or_constructor(frame: Any) -> bool:
    """Whether a frame lies between us and the line of the script that makes an optimizer."""
    is_wrapper = frame.f_globals.get("__package__") in _WRAPPER_PACKAGES
    return is_wrapper or frame.f_code.co_name == "__init__"
