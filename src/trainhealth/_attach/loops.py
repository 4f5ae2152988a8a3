"""Plain loops, as the patches show them: which optimizers train a model, and their steps.

The optimizers that exist at a backward pass, and are new since the last, begin a run together.
Each model of it is guarded, if that was asked for and is possible, and otherwise watched.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from .._guard.injected import (
    InjectedGuard,
    SharedLoaders,
    as_far_as_possible,
    is_guarded_by_program,
)
from .._layers.model import steps_taken
from .._model.modules import walk
from .._model.optimizers import trained_parameters
from .._muting import is_muted
from .._rollback.settings import Rollback
from .._values.tensors import eager, one_number
from . import models
from .job import Job, Run, describe_guard, numbered
from .losses import Accumulated, LossWatch, nearest_weight

_WATCHED, _GUARDED = "backward/loss", "guard/loss"
#: An optimizer with fewer steps was an inner loop's, as in meta-learning, and no run.
_BRIEF = 20
#: Where these are imported, the loss is likely to be RL's, which need not fall.
_ENVIRONMENTS = "gym", "gymnasium", "dm_env", "pettingzoo"


@dataclass(eq=False)
class _Record:
    """What is known of an optimizer."""

    #: The steps that it must outlast to be taken for a run's.
    probation: int = 0
    steps: int = 0
    is_placed: bool = False
    #: Whether it works on something other than a model, such as an adversarial example.
    is_auxiliary: bool = False
    #: Its steps when it was last guarded.
    guarded_at: int | None = None


class _Scaled(NamedTuple):
    scaler: GradScaler
    loss: torch.Tensor
    scaled: weakref.ref[torch.Tensor]


class _Thread(threading.local):
    #: Since the last step, and what an auxiliary optimizer has stepped on after the last pass.
    accumulated: Accumulated | None = None
    shared: Accumulated | None = None
    scaled: _Scaled | None = None
    #: The scaler of the last pass.
    scaler: GradScaler | None = None
    has_seen_loss = False
    watch: Callable[[], LossWatch | None] = staticmethod(lambda: None)


class Loops:
    """Holds no model, optimizer or run: each is freed when the script lets go of it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread = _Thread()
        self._records = weakref.WeakKeyDictionary[Optimizer, _Record]()
        #: By the line that makes them, that of the latest optimizer.
        self._latest: dict[object, _Record] = {}
        #: A watch is made at the first step, since some optimizers never make one.
        self._watches = weakref.WeakKeyDictionary[Optimizer, LossWatch | Callable[[], LossWatch]]()
        self._is_trained: Any = WeakIdKeyDictionary()
        #: For loops without an optimizer, by a weight: its mean, and then the watch.
        self._by_hand: Any = WeakIdKeyDictionary()
        self._loaders = SharedLoaders()

    # What the patches report.

    @eager
    def note_optimizer(self, optimizer: Optimizer) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_back and (frame.f_code.co_name in ("__init__", "_init_optimizer", "wrapped")):
            frame = frame.f_back
        line = frame.f_code, frame.f_lineno
        record, earlier = _Record(), self._latest.get(line)
        if earlier and (earlier.is_auxiliary or not earlier.is_placed or earlier.steps < _BRIEF):
            record.probation = max(earlier.probation, earlier.steps)
        self._records[optimizer] = self._latest[line] = record

    def note_scaled(self, scaler: GradScaler, loss: object, scaled: object) -> None:
        if isinstance(loss, torch.Tensor) and isinstance(scaled, torch.Tensor):
            self._thread.scaled = _Scaled(scaler, loss.detach(), weakref.ref(scaled))

    def tracked(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        return None if self._is_elsewhere() else self._loaders.iterate(loader)

    @eager
    def before_backward(self, roots: Any, *, is_loss: bool) -> bool:
        """Returns whether it has recorded a loss. May raise the verdict on discarded passes."""
        thread = self._thread
        roots = [roots] if isinstance(roots, torch.Tensor) else roots
        root = roots[0] if isinstance(roots, list | tuple) and roots else None
        if not isinstance(root, torch.Tensor) or root.is_meta or self._is_elsewhere():
            return False
        scaled = thread.scaled if thread.scaled and thread.scaled.scaled() is root else None
        thread.scaler, thread.shared = scaled and scaled.scaler, None
        self._place_newcomers()
        if (earlier := thread.accumulated) and earlier.is_discarded():
            thread.accumulated = None
            self._note_discarded(earlier)
        is_loss = is_loss and len(roots) == 1 and root.numel() == 1
        is_wanted = is_loss and (self._watches or not self._records)
        if not is_wanted or (weight := nearest_weight(root, self._is_weight)) is None:
            return False
        loss, thread.has_seen_loss = one_number(scaled.loss if scaled else root), True
        if thread.accumulated:
            thread.accumulated.add(loss)
        else:
            thread.accumulated = Accumulated(loss, weakref.ref(weight))
        return True

    @eager
    def after_backward(self) -> None:
        if self._thread.accumulated:
            self._thread.accumulated.note_gradient()

    def after_step(self, optimizer: Optimizer) -> None:
        if self._is_elsewhere():
            return
        record = self._records.setdefault(optimizer, _Record())  # a copy was never constructed
        record.steps += 1
        if not record.is_placed and record.steps > 1:  # loading a checkpoint may make one
            self._place_newcomers()
        self._end_step(optimizer)

    @eager
    def after_scaler_step(self, optimizer: Optimizer) -> None:
        """It has not called the optimizer if the gradients were not finite."""
        if self._thread.accumulated and optimizer in self._watches:
            self._end_step(optimizer)

    def _is_elsewhere(self) -> bool:
        """Under a framework, or inside a backward pass, a transform, a replay or a capture."""
        if self._job.is_under_framework:
            self._records.clear()
            return True
        return (
            torch._C._current_graph_task_id() != -1
            or torch._C._are_functorch_transforms_active()
            or is_muted()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    # Steps that are watched.

    def _is_weight(self, leaf: torch.Tensor) -> bool:
        return bool(self._is_trained.get(leaf, isinstance(leaf, nn.Parameter)))

    def _end_step(self, optimizer: Optimizer) -> None:
        thread = self._thread
        accumulated = thread.accumulated or thread.shared
        watch = self._watches.get(optimizer)
        thread.accumulated, thread.shared = None, None if watch else accumulated
        if watch is None or (accumulated is None and thread.has_seen_loss):
            return  # the second of two optimizers on one loss has nothing to add
        if not isinstance(watch, LossWatch):
            watch = self._watches[optimizer] = watch()
        thread.watch = weakref.ref(watch)
        if accumulated:
            watch.note_step(accumulated.loss, optimizer, thread.scaler)
        else:
            watch.note_gradient(optimizer)

    def _note_discarded(self, discarded: Accumulated) -> None:
        if not self._records:
            self._note_step_by_hand(discarded)
            return
        watch = self._thread.watch()
        if watch is None and self._watches:  # no step has been made yet
            optimizer, first = next(iter(self._watches.items()))
            watch = self._watches[optimizer] = first if isinstance(first, LossWatch) else first()
        if watch:
            watch.note_discarded(discarded.loss)

    def _note_step_by_hand(self, discarded: Accumulated) -> None:
        """With no optimizer, a pass was a step if a weight is seen to change."""
        if (weight := discarded.weight()) is None:
            return
        known = self._by_hand.get(weight)
        if not isinstance(known, LossWatch):
            mean = self._by_hand[weight] = one_number(weight.detach().square())
            if known is None or torch.equal(known, mean):
                return
            run, why = self._begin_run(1), "it is updated without an optimizer"
            weights = partial(_alive, [discarded.weight])
            known = self._by_hand[weight] = self._watch("a model", run, weights, why, 1, ())
        known.note_step(discarded.loss, None, None)

    def _watch(
        self,
        name: str,
        run: Run,
        weights: Callable[[], list[torch.Tensor]],
        why_unprotected: str,
        first_step: int,
        roots: Sequence[weakref.ref[nn.Module]],
    ) -> LossWatch:
        job = self._job
        how = f"watching {name}, by the loss on which the script calls backward()."
        if job.options.protect:
            how = f"watching {name}, but cannot protect it: {why_unprotected.rstrip('.')}."
        tag, tally = job.free_tag(run, _WATCHED), job.announce(name, run, how)
        is_ours = job.has_made(run.watchdog)
        watch = LossWatch(run, tag, tally, weights, first_step=first_step, excuses_logged=is_ours)
        for model in _alive(roots[:1]):
            watch.count_calls_of(model)
        return watch

    # New optimizers.

    def _place_newcomers(self) -> None:
        records = self._records
        newcomers = [
            optimizer
            for optimizer, record in records.items()
            if not record.is_placed and (record.steps > record.probation or not record.probation)
        ]
        for optimizer in newcomers:
            records[optimizer].is_placed = True
        # Where one optimizer wraps another, as SAM and ZeRO do, the inner one makes the update.
        inner = [each for each in newcomers if not _wraps_another(each, newcomers)]
        if any(map(is_guarded_by_program, newcomers)):
            self._job.note_own_guard()
        elif inner:
            self._sort_out(inner)

    def _sort_out(self, optimizers: list[Optimizer]) -> None:
        """One that trains no module is auxiliary, unless the script has no other kind."""
        records = self._records
        if self._job.options.protect:
            gc.collect()  # a guard and its model refer to each other: free the last trial's
        groups = models.by_model(optimizers)
        has_models = any(groups) or any(
            record.is_placed and not record.is_auxiliary and optimizer not in optimizers
            for optimizer, record in records.items()
        )
        for optimizer in groups.pop((), []) if has_models else ():
            records[optimizer].is_auxiliary = True
        for optimizer in optimizers:
            for parameter in models.parameters_of(optimizer):
                self._is_trained[parameter] = not records[optimizer].is_auxiliary
        if groups:
            self._place(groups)

    def _begin_run(self, model_count: int) -> Run:
        is_moving = model_count > 1 or any(name in sys.modules for name in _ENVIRONMENTS)
        numbers = range(1, 2 * model_count + 1) if is_moving else ()
        return self._job.begin_run(
            [numbered(tag, number) for tag in (_WATCHED, _GUARDED) for number in numbers]
        )

    def _place(self, groups: dict[tuple[nn.Module, ...], list[Optimizer]]) -> None:
        run = self._begin_run(len(groups))
        everyone = [each for optimizers in groups.values() for each in optimizers]
        weights = partial(_weights_of, list(map(weakref.ref, everyone)))
        earlier = self._loaders.guards()
        for roots, optimizers in groups.items():
            name = models.name_of(roots) or f"the tensors of {type(optimizers[0]).__name__}"
            why, references = "", list(map(weakref.ref, roots))
            if self._job.options.protect:
                why = self._protect(name, run, roots, optimizers, earlier)
            for optimizer in optimizers if why or not self._job.options.protect else ():
                first_step = max(steps_taken(optimizer), self._records[optimizer].steps)
                watch = partial(self._watch, name, run, weights, why, first_step, references)
                self._watches[optimizer] = watch

    def _protect(
        self,
        name: str,
        run: Run,
        roots: Sequence[nn.Module],
        optimizers: list[Optimizer],
        earlier: Sequence[InjectedGuard],
    ) -> str:
        """Returns why that is not possible, or "" once it is done."""
        records = [self._records[optimizer] for optimizer in optimizers]
        if not roots:
            return "no torch.nn.Module holds them"
        if any(
            each.guarded_at is not None and each.steps < each.guarded_at + _BRIEF
            for each in records
        ):
            return "it takes turns with an optimizer that was made at another time"
        model = roots[0] if len(roots) == 1 else nn.ModuleList(roots)
        self._displace(earlier, model)
        make = partial(
            InjectedGuard,
            model,
            optimizers,
            self._loaders,
            tag=self._job.free_tag(run, _GUARDED),
            writer=run.writer,
            watchdog=run.watchdog,
            scaler=self._thread.scaler,
            start_step=max(steps_taken(optimizers[0]), records[0].steps),
            owner=run,
        )
        guard, why = as_far_as_possible(make, Rollback() if self._job.options.rollback else None)
        if guard is None:
            return why
        if (first := self._thread.scaled) and (scaled := first.scaled()) is not None:
            guard.note_scaled(first.loss, scaled)
        for record in records:
            record.guarded_at = record.steps
        how = f"{describe_guard(guard.monitor, name)}.{why and f' It has no rollback: {why}'}"
        self._job.announce(name, run, how).follow(guard.monitor)
        return ""

    def _displace(self, guards: Sequence[InjectedGuard], model: nn.Module) -> None:
        """A model has one guard. An earlier optimizer is placed anew, should it step again."""
        modules = set(walk(model))
        for guard in guards:
            if not modules.isdisjoint(walk(guard.monitor.model)):
                guard.remove()
                for optimizer in guard.monitor.stepper.optimizers:
                    record = self._records.setdefault(optimizer, _Record())
                    record.is_placed, record.probation = False, max(record.steps, 1)


def _wraps_another(optimizer: Optimizer, others: Sequence[Optimizer]) -> bool:
    attributes = set(map(id, vars(optimizer).values()))
    return any(id(other) in attributes for other in others if other is not optimizer)


def _alive(references: Sequence[Callable[[], Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]


def _weights_of(optimizers: Sequence[Callable[[], Optimizer | None]]) -> list[torch.Tensor]:
    return [weight for each in _alive(optimizers) for weight in trained_parameters(each)]
