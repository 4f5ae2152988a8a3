"""Which of a script's optimizers train a model, and whether each is guarded or only watched.

The optimizers that exist at a backward pass, and are new since the last, begin a run together.
"""

import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._guard.counting import Step
from .._guard.guard import is_rl_library_imported
from .._guard.injected import (
    InjectedGuard,
    Scaled,
    SharedLoaders,
    as_far_as_possible,
    is_guarded_by_program,
)
from .._model.modules import walk
from .._model.optimizers import parameters_of, steps_taken, trained_parameters
from .._rollback.settings import Rollback
from . import models
from .job import Job, Run, describe_guard, numbered
from .losses import LossWatch

_WATCHED, _GUARDED = "backward/loss", "guard/loss"
#: A line that keeps making optimizers, as for each epoch or client, begins only so many runs.
_MOST_RUNS = 8
#: After that, optimizers with fewer steps are an inner loop's, as in meta-learning. The second
#: bound is for those of one and the same model, which need not be searched for again.
_BRIEF, _BRIEF_FOR_ONE_MODEL = 20, 6
_LONGEST_PROBATION = 1000
#: A model that has had no part in so many of its run's steps is no longer trained.
_ACTIVE_STEPS = 16

_Weights = Callable[[], list[torch.Tensor]]


@dataclass(eq=False)
class _Line:
    """A line of the script that makes optimizers."""

    count: int = 0
    latest: "_Record | None" = None
    #: The models that they have trained.
    roots: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    #: For all that come after the first `_MOST_RUNS`.
    shared_run: Run | None = None
    inner_loop: Callable[[], LossWatch] | None = None


@dataclass(eq=False)
class _Record:
    """What is known of an optimizer."""

    line: _Line = field(default_factory=_Line)
    #: The steps that it must outlast to be placed.
    probation: int = 0
    steps: int = 0
    is_placed: bool = False
    #: Whether it works on something other than a model, such as an adversarial example.
    is_auxiliary: bool = False
    #: Its steps when it was last guarded.
    guarded_at: int | None = None


class Placement:
    """Gives each optimizer a guard, a watch or neither. It keeps no model or optimizer alive."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.loaders = SharedLoaders()
        self._records = weakref.WeakKeyDictionary[Optimizer, _Record]()
        self._lines: defaultdict[str, _Line] = defaultdict(_Line)
        #: A watch is made when it is first asked for, since some optimizers never step.
        self.watches = weakref.WeakKeyDictionary[Optimizer, Callable[[], LossWatch]]()
        #: Parameters that are no model's weights, and plain tensors that are. No others are listed,
        #: since a weak reference keeps `Module.to` from swapping a tensor.
        self._exceptions: Any = WeakIdKeyDictionary()

    @property
    def has_optimizers(self) -> bool:
        return bool(self._records)

    def is_weight(self, leaf: torch.Tensor) -> bool:
        return isinstance(leaf, nn.Parameter) != (leaf in self._exceptions)

    def is_auxiliary(self, optimizer: Optimizer) -> bool:
        return optimizer in self._records and self._records[optimizer].is_auxiliary

    def note_new(self, optimizer: Optimizer, place: str) -> None:
        """Record an optimizer that was made at `place`. An inner loop's is put on probation."""
        line = self._lines[place]
        earlier, line.count = line.latest, line.count + 1
        record = self._records[optimizer] = line.latest = _Record(line)
        if earlier is None:
            return
        record.is_auxiliary = earlier.is_auxiliary
        brief = _BRIEF_FOR_ONE_MODEL if models.are_held([optimizer], line.roots) else _BRIEF
        is_inner = line.count > _MOST_RUNS and (earlier.steps < brief or not earlier.is_placed)
        if record.is_auxiliary or is_inner:
            record.probation = min(max(earlier.probation, earlier.steps), _LONGEST_PROBATION)
        if record.probation and not record.is_auxiliary:
            line.inner_loop = line.inner_loop or cache(partial(self._watch_inner_loop, place))
            self.watches[optimizer] = line.inner_loop

    def note_step(self, optimizer: Optimizer) -> bool:
        """Count a step, and say whether it begins a run, in a loop that calls no `backward`."""
        record = self._records.setdefault(optimizer, _Record())  # a copy was never constructed
        record.steps += 1
        # Not the first: loading a distributed checkpoint makes one.
        return not record.is_placed and record.steps > 1 and self.place_newcomers(None)

    def place_newcomers(self, scaled: Scaled | None) -> bool:
        """Begin a run, if there are new optimizers, and say whether there were."""
        records = self._records
        newcomers = [
            optimizer
            for optimizer, record in list(records.items())
            if not record.is_placed and (record.steps > record.probation or not record.probation)
        ]
        for optimizer in newcomers:
            records[optimizer].is_placed, records[optimizer].is_auxiliary = True, False
            self.watches.pop(optimizer, None)
        if any(map(is_guarded_by_program, newcomers)):
            self._job.note_own_guard()
            return True
        # Where one optimizer wraps another, as SAM and ZeRO do, the inner one makes the update.
        inner = [each for each in newcomers if not _wraps_another(each, newcomers)]
        if inner and (groups := self._by_model(inner)):
            self._place(groups, records[inner[0]].line, scaled)
            return True
        return False

    def _by_model(self, optimizers: list[Optimizer]) -> models.Groups:
        """Group the optimizers. One that trains no module is left out, if any other trains one."""
        records, known = self._records, self._records[optimizers[0]].line.roots
        is_known = models.are_held(optimizers, known)
        if self._job.options.protect and not is_known:
            gc.collect()  # a guard and its model refer to each other: free the last trial's
        groups = models.by_model(optimizers, list(known) if is_known else models.all_roots())
        known.update(root for roots in groups for root in roots)
        has_models = any(groups) or any(
            record.is_placed and not record.is_auxiliary and optimizer not in optimizers
            for optimizer, record in records.items()
        )
        for optimizer in groups.pop((), []) if has_models else ():
            records[optimizer].is_auxiliary = True
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                if isinstance(parameter, nn.Parameter) == records[optimizer].is_auxiliary:
                    self._exceptions[parameter] = None
        return groups

    def _place(self, groups: models.Groups, line: _Line, scaled: Scaled | None) -> None:
        run = line.shared_run or self._begin_run(len(groups))
        if line.count > _MOST_RUNS:
            line.shared_run, run.is_shared_by_many = run, True
        everyone = [weakref.ref(each) for optimizers in groups.values() for each in optimizers]
        weights, earlier = partial(_weights_of, everyone), self.loaders.guards()
        active = deque(everyone, maxlen=_ACTIVE_STEPS * len(everyone))
        for roots, optimizers in groups.items():
            name = models.name_of(roots) or f"the tensors of {type(optimizers[0]).__name__}"
            why = ""
            if self._job.options.protect:
                why = self._protect(name, run, roots, optimizers, earlier, scaled, active)
                if not why:
                    continue
            model = weakref.ref(roots[0]) if roots else lambda: None
            for optimizer in optimizers:
                watch = partial(self._watch, name, run, weights, why, self._next_step(optimizer))
                self.watches[optimizer] = cache(partial(watch, model))

    def _begin_run(self, model_count: int, *, is_moving: bool = False) -> Run:
        is_moving |= model_count > 1 or is_rl_library_imported()
        numbers = range(1, 2 * model_count + 1) if is_moving else ()
        return self._job.begin_run(
            [numbered(tag, number) for tag in (_WATCHED, _GUARDED) for number in numbers]
        )

    def _next_step(self, optimizer: Optimizer) -> int:
        return max(steps_taken(optimizer), self._records[optimizer].steps)

    # Watches.

    def watch_by_hand(self, weight: weakref.ref[torch.Tensor]) -> LossWatch:
        """Watch a model that has no optimizer, from its second step on."""
        weights, why = partial(_alive, [weight]), "it is updated without an optimizer"
        return self._watch("a model", self._begin_run(1), weights, why, 1)

    def _watch_inner_loop(self, place: str) -> LossWatch:
        for root in list(self._lines[place].roots):
            self._displace(self.loaders.guards(), root)
        name, why = f"the inner loop at {place}", "its optimizers last only a few steps"
        run = self._begin_run(1, is_moving=True)
        return self._watch(name, run, lambda: _weights_of(self.watches.keyrefs()), why, 0)

    def _watch(
        self,
        name: str,
        run: Run,
        weights: _Weights,
        why_unprotected: str,
        first_step: int,
        model: Callable[[], nn.Module | None] = lambda: None,
    ) -> LossWatch:
        job = self._job
        how = f"watching {name}, by the loss on which the script calls backward()."
        if job.options.protect:
            how = f"watching {name}, but cannot protect it: {why_unprotected.rstrip('.')}."
        tag, tally = job.free_tag(run, _WATCHED), job.announce(name, run, how)
        job.check_at_end(_alive([model]), run, tag, tally)
        is_ours = job.has_made(run.watchdog)
        return LossWatch(run, tag, tally, weights, model, first_step, excuses_logged=is_ours)

    # Guards.

    def _protect(
        self,
        name: str,
        run: Run,
        roots: Sequence[nn.Module],
        optimizers: list[Optimizer],
        earlier: Sequence[InjectedGuard],
        scaled: Scaled | None,
        active: deque[weakref.ref[Optimizer]],
    ) -> str:
        """Guard a model. Returns why that is not possible, or "" once it is done.

        `active` has the optimizers of the run's latest steps, whichever model they were of.
        """
        records = [self._records[optimizer] for optimizer in optimizers]
        if not roots:
            return "no torch.nn.Module holds them"
        guarded = (each.steps - each.guarded_at for each in records if each.guarded_at is not None)
        if any(steps < _BRIEF for steps in guarded):
            return "it takes turns with an optimizer that was made at another time"
        model = roots[0] if len(roots) == 1 else nn.ModuleList(roots)
        self._displace(earlier, model)
        make = partial(
            InjectedGuard,
            model,
            optimizers,
            self.loaders,
            scaled=scaled,
            tag=self._job.free_tag(run, _GUARDED),
            writer=run.writer,
            watchdog=run.watchdog,
            start_step=self._next_step(optimizers[0]),
            owner=run,
        )
        guard, why = as_far_as_possible(make, Rollback() if self._job.options.rollback else None)
        if guard is None:
            return why
        own = list(map(weakref.ref, optimizers))
        guard.monitor.step_hooks.register(lambda _: active.extend(own))
        guard.monitor.failures.weights_of_run = partial(_weights_of, active)
        for record in records:
            record.guarded_at = record.steps
        guard.monitor.step_hooks.register(partial(_count_if_skipped, records))
        guard.monitor.rollback_hooks.register(lambda _: models.repair_copies(roots))
        how = f"{describe_guard(guard.monitor, name)}.{why and f' It has no rollback: {why}'}"
        tally = self._job.announce(name, run, how)
        tally.follow(guard.monitor)
        self._job.check_at_end(roots, run, guard.monitor.settings.tag, tally)
        return ""

    def _displace(self, guards: Sequence[InjectedGuard], model: nn.Module) -> None:
        """Remove a model's earlier guard. Its optimizers are placed anew if they step again."""
        modules = set(walk(model))
        for guard in guards:
            if not modules.isdisjoint(walk(guard.monitor.model)):
                guard.remove()
                for optimizer in guard.monitor.stepper.optimizers:
                    record = self._records.setdefault(optimizer, _Record())
                    record.is_placed, record.probation = False, max(record.steps, 1)


def _count_if_skipped(records: Sequence[_Record], step: Step) -> None:
    for record in records:  # whose optimizers have not been called
        record.steps += step.is_skipped


def _wraps_another(optimizer: Optimizer, others: Sequence[Optimizer]) -> bool:
    attributes = set(map(id, vars(optimizer).values()))
    return any(id(other) in attributes for other in others if other is not optimizer)


def _alive(references: Sequence[Callable[[], Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]


def _weights_of(optimizers: Sequence[Callable[[], Optimizer | None]]) -> list[torch.Tensor]:
    return [
        weight for each in dict.fromkeys(_alive(optimizers)) for weight in trained_parameters(each)
    ]
