"""`Guard` and `protect`: a `StepMonitor` for a loop of the user's own."""

import contextlib
import itertools
import math
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._batches.tracking import Batches, Tracked
from .._checks import loading, positive_integer
from .._diagnose.finding import Describe, Finding
from .._diagnose.passes import BatchKeeper, BatchRegistry, Pass
from .._diagnose.replay import LossFn, require_loss
from .._diagnose.tracked_batch import TrackedBatch
from .._errors import TrainingHealthError
from .._hooks import Handle
from .._layers import LayerWatcher
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._rollback.settings import Rollback, settings_of
from .._values.tensors import eager, require
from .._values.transfer import PendingValue
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of
from .counting import Step, beside, suffix_of
from .final_check import FinalCheck
from .hooks import LoopHooks, after_backward, weakly
from .step import GuardSettings, StepMonitor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Batch = TypeVar("_Batch")

#: Version 2 has added keys.
_VERSION = 2
#: How far a prefetcher may run ahead of a plain loop, for a batch still to be replayed.
PREFETCH_DEPTH = 3
#: Not "loss": the user may give the watchdog that tag too, and a step would count twice in it.
_TAG = "guard/loss"
WATCH_EVERY = 50
_RL_LIBRARIES = "gym", "gymnasium", "dm_env", "pettingzoo"
#: Those of all guards that have not been removed.
monitors: weakref.WeakSet[StepMonitor] = weakref.WeakSet()


class Guard:
    """Skips training steps whose loss or gradient is not finite, and names the cause.

    ```python
    guard = Guard(model, optimizer, loss_fn, writer=writer, watchdog=Watchdog(patience=5))
    for batch in guard.track(loader, describe=lambda i: dataset.files[i]):
        guard.loss(batch).backward()
        guard.step()
        optimizer.zero_grad()
    ```

    Args:
        model: As `loss_fn` calls it: with its DDP, FSDP or `torch.compile` wrapper.
        optimizer: Is stepped by `step`. Those of a list are skipped together.
        loss_fn: Takes a batch and returns its loss. After a failure it is called many times more.
        writer: Gets each finding as text, and as a file under `findings/` in its directory.
        watchdog: Is fed each step's loss as "guard/loss", or a second guard's as "guard/loss_2".
            By default the writer's, if it has one.
        scaler: Is stepped and updated by `step`. Scale the loss yourself, as without a guard.
        start_step: The number of the first step, for a run that resumes.
        skip_spikes: Whether a finite but extreme step is skipped too.
        rollback: True or a `Rollback`, to go back and continue if training still diverges.
        watch_every: With a writer, how often layer statistics are logged, as by `watch`.
        group: The ranks that skip together. By default those of the model's DDP or FSDP.
    """

    __module__ = "trainhealth"
    _CHECKS_ITS_END = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFn | None,
        *,
        writer: SummaryWriter | None = None,
        watchdog: Watchdog | None = None,
        scaler: GradScaler | None = None,
        start_step: int = 0,
        skip_spikes: bool = False,
        rollback: Rollback | bool | None = None,
        watch_every: int | None = None,
        group: "ProcessGroup | None" = None,
    ) -> None:
        require(isinstance(model, nn.Module), "model", "a torch.nn.Module", model)
        stepper = Stepper(optimizer, scaler)
        is_function = loss_fn is None or callable(loss_fn)
        require(is_function, "loss_fn", "a function from a batch to its loss", loss_fn)
        require(isinstance(writer, SummaryWriter | None), "writer", "trainhealth's own", writer)
        require(isinstance(watchdog, Watchdog | None), "watchdog", "a Watchdog", watchdog)
        if watch_every is not None:
            watch_every = positive_integer(watch_every, "watch_every")
        if watchdog is None and writer is not None:
            watchdog = link_of(writer).watchdog
        if (rollback := settings_of(rollback)) and watchdog is None:
            watchdog = _default_watchdog()
        if watchdog is not None and writer is not None:  # which then gets the alerts too
            core_of(watchdog).dispatcher.attach(link_of(writer))
        tag = self._free_tag(watchdog)
        settings = GuardSettings(
            tag=tag,
            watchdog=watchdog,
            writer=writer,
            skip_spikes=skip_spikes,
            rollback=rollback,
            gauge_tag=partial(beside, tag),  # the loop may log the plain names
        )
        ranks = Ranks(model, group)
        self._monitor = StepMonitor(model, stepper, loss_fn, ranks, settings, int(start_step))
        self._loss_fn = loss_fn
        self._registry, self._keeper = BatchRegistry(1), BatchKeeper()
        self._loop: LoopHooks | None = None
        self._handles: list[Handle | LoopHooks | LayerWatcher] = []
        self._is_removed = False
        if writer is not None and watch_every is not None:
            self._watch_layers(watch_every)
        monitors.add(self._monitor)
        self._final_check = FinalCheck(self._monitor) if watchdog and self._CHECKS_ITS_END else None

    def _free_tag(self, watchdog: Watchdog | None) -> str:
        """A tag that no other guard gives the watchdog: its good steps would end our streaks."""
        others = (monitor.settings for monitor in monitors)
        taken = {other.tag for other in others if watchdog and other.watchdog is watchdog}
        tags = itertools.chain([_TAG], (f"{_TAG}_{number}" for number in itertools.count(2)))
        return next(tag for tag in tags if tag not in taken)

    def _watch_layers(self, every: int) -> None:
        monitor, suffix = self._monitor, suffix_of(self._monitor.settings.tag)
        layers = LayerWatcher(
            monitor.model,
            monitor.stepper.optimizers,
            writer=monitor.settings.writer,
            watchdog=monitor.settings.watchdog,
            every=every,
            step=monitor.step_counter(),
            prefix=suffix and f"model{suffix}/",
        )
        self._handles += [layers, monitor.rollback_hooks.register(lambda _: layers.reset())]

    def _attach(self, registry: BatchRegistry) -> None:
        """What `protect` adds: hooks, so that the loop need not call `loss` and `step`."""
        monitor = self._monitor
        for earlier in monitors:  # as in the next stage of training, with a new optimizer
            earlier.is_dormant |= earlier is not monitor and earlier.model is monitor.model
        self._registry = registry
        self._loop = LoopHooks(monitor, self._registry)
        self._loop.step_wrappers.on_replaced = self.remove
        self._handles.append(self._loop)
        writer, watchdog = monitor.settings.writer, monitor.settings.watchdog
        if writer is not None and watchdog and link_of(writer).watchdog is not watchdog:
            logged = _LoggedLoss(watchdog)
            # A function, since a bound method is held weakly.
            self._handles.append(monitor.step_hooks.register(partial(logged.note_step)))
            self._handles.append(link_of(writer).scalar_hooks.register(logged.note_scalar))

    @property
    def findings(self) -> list[Finding]:
        """One for each failure that was investigated, oldest first."""
        if sys.exception():  # whose traceback may be keeping the loop from letting go of its pass
            self._monitor.note_leave(is_over=False)
        return list(self._monitor.log.findings)

    @property
    def skipped(self) -> int:
        """How many steps the guard has skipped, not counting a GradScaler's ordinary overflows."""
        return self._monitor.skipped

    @property
    def rollbacks(self) -> int:
        """How often the run was rolled back. A trial that was undone does not count."""
        rollback = self._monitor.rollback
        return rollback.policy.rollbacks if rollback else 0

    @property
    def healthy(self) -> bool:
        """False while trouble is open or suspected: `if guard.healthy: torch.save(...)`.

        It is alike on all ranks, and no collective. It reads the weights, and so waits for a GPU.
        """
        return self._monitor.is_healthy()

    def metrics(self) -> dict[str, float]:
        """For any tracker: the steps skipped, the rollbacks, and the learning rate as applied."""
        return self._monitor.metrics()

    def remove(self) -> None:
        """Take all hooks off. The counts and the findings stay."""
        if self._final_check:
            self._final_check.run()
        self._is_removed, self._loop = True, None
        while self._handles:
            self._handles.pop().remove()
        monitors.discard(self._monitor)
        self._monitor.remove()

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint, with the watchdog's state in it."""
        monitor = self._monitor
        watchdog = monitor.settings.watchdog
        return {
            "version": _VERSION,
            "step": monitor.step.number,
            "watchdog": watchdog and watchdog.state_dict(),
            "rollback": monitor.rollback and monitor.rollback.state_dict(),
            **monitor.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, under this guard's own settings."""
        watchdog = self._monitor.settings.watchdog
        with loading("the guard's state", state, _VERSION):
            if watchdog is not None and state["watchdog"]:
                watchdog.load_state_dict(state["watchdog"])
            self._monitor.load_state_dict(state, state.get("rollback"), state["step"])
        if self._loop:
            self._monitor.pending.save_buffers(provisionally=True)

    def track(self, loader: Iterable[_Batch], describe: Describe | None = None) -> Tracked[_Batch]:
        """The loader's batches, unchanged. `describe` turns a dataset index into a path, say."""
        require(describe is None or callable(describe), "describe", "a function", describe)
        # Nothing else tells of an error on a line of the loop's own, such as `loss.item()`.
        on_leave = partial(self._monitor.note_leave, is_over=True)
        return Tracked(loader, partial(self._next, loader, describe), on_leave)

    def _next(self, loader: Any, describe: Describe | None, batches: Batches) -> Any:
        monitor = self._monitor
        monitor.watchdogs.raise_again_if_due()
        if self._loop:
            self._loop.note_next_batch()
        try:
            batch = next(batches)
        except (StopIteration, TrainingHealthError):
            raise
        except Exception as error:
            missing = TrackedBatch(None, batches.origin, loader, describe)
            monitor.failures.on_loading_error(error, missing, monitor.step.number)
            raise
        # Where the loop calls `loss_fn` itself, that may draw numbers before it calls the model.
        random = monitor.contexts.capture().random if self._loop and self._loss_fn else None
        self._registry.add(TrackedBatch(batch, batches.origin, loader, describe), random)
        return batch

    def loss(self, batch: Any) -> torch.Tensor:
        """`loss_fn(batch)`. If that raises, the exception gains the diagnosis as a note."""
        if self._loss_fn is None:
            raise TypeError("guard.loss(batch) needs a loss_fn: protect(model, optimizer, loss_fn)")
        try:
            begun = self._begin_pass(batch)
            loss: torch.Tensor = self._loss_fn(batch)
        except Exception as error:
            self._monitor.fail_pass(error)
            raise
        self._end_pass(begun, require_loss(loss))
        return loss

    @eager
    def _begin_pass(self, batch: Any) -> Pass:
        self._require_attached()
        kept = self._keeper.keep(batch)
        return self._monitor.begin_pass(self._registry.input_of_loss_fn(batch, kept))

    @eager
    def _end_pass(self, begun: Pass, loss: torch.Tensor) -> None:
        self._monitor.end_pass(loss)
        if loss.grad_fn is not None:
            loss.register_hook(weakly(self._on_backward, begun))

    def _on_backward(self, reached: Pass) -> None:
        self._monitor.begin_backward(reached)
        after_backward(self._monitor.end_backward)

    @eager
    def step(self) -> bool:
        """`optimizer.step()`, unless a loss or gradient since the last step is not finite.

        Returns False for a skip. Raises the watchdog's error after too many of those in a row.
        """
        self._require_attached()
        monitor, stepper = self._monitor, self._monitor.stepper
        if not (monitor.pending.passes or self._loop):
            raise RuntimeError("guard.step() needs a call of guard.loss(batch) since the last step")
        if stepper.scaler and stepper.scale_tensor is None:
            raise RuntimeError("With a scaler, call scaler.scale(guard.loss(batch)).backward()")
        with self._loop.step_wrappers.bypassed() if self._loop else contextlib.nullcontext():
            monitor.check()
            step = monitor.step
            for optimizer, inner in zip(stepper.given, stepper.optimizers, strict=True):
                if not monitor.begin_turn(inner):
                    continue
                if stepper.scaler:
                    stepper.scaler.step(inner)
                else:
                    optimizer.step()
                monitor.end_turn()
        if stepper.scaler:
            stepper.scaler.update()
        monitor.end_step()
        return not step.is_skipped

    def _require_attached(self) -> None:
        if self._is_removed:
            raise RuntimeError(
                "This guard has been removed: make a new one, or call loss_fn itself"
            )


def is_rl_library_imported() -> bool:
    """Whether a library of RL environments is imported, so that the loss need not fall."""
    return any(name in sys.modules for name in _RL_LIBRARIES)


def _default_watchdog() -> Watchdog:
    return Watchdog(roles={_TAG: "moving_target"}) if is_rl_library_imported() else Watchdog()


class _LoggedLoss:
    """Shows a watchdog that the writer does not feed the logged loss, if the steps show none."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._core = core_of(watchdog)
        self._is_wanted = False

    def note_step(self, step: Step) -> None:
        self._is_wanted = step.outcome == "applied" and step.loss is None and not self._core.sync

    def note_scalar(self, scalar: tuple[str, float | PendingValue, int]) -> None:
        tag, value, number = scalar
        # Bad steps are known by their gradients, while a running mean may stay NaN for good.
        is_finite = self._is_wanted and isinstance(value, float) and math.isfinite(value)
        if is_finite and self._core.watches(tag) and self._core.is_training_loss(tag):
            self._core.feed(tag, value, number)


def protect(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    loss_fn: LossFn | None = None,
    *,
    writer: SummaryWriter | None = None,
    watchdog: Watchdog | None = None,
    scaler: GradScaler | None = None,
    skip_spikes: bool = True,
    rollback: Rollback | bool | None = None,
    watch_every: int | None = WATCH_EVERY,
    start_step: int = 0,
    group: "ProcessGroup | None" = None,
) -> Guard:
    """Keep bad steps out of a training loop that stays as it is, and name their cause.

    ```python
    guard = protect(model, optimizer, writer=writer)
    for x, y in guard.track(loader):  # optional: gives dataset indices
        criterion(model(x), y).backward()
        optimizer.step()  # does nothing if the step is bad
        optimizer.zero_grad()
    ```

    The arguments are those of `Guard`, except:

    Args:
        loss_fn: If given, tracked batches are replayed through it. The loop need not call it.
        watchdog: By default the writer's, or else `Watchdog()`.
        scaler: Is stepped and updated by the loop, as without a guard.
    """
    if watchdog is None and not (isinstance(writer, SummaryWriter) and link_of(writer).watchdog):
        watchdog = _default_watchdog()
    guard = Guard(
        model,
        optimizer,
        loss_fn,
        writer=writer,
        watchdog=watchdog,
        scaler=scaler,
        start_step=start_step,
        skip_spikes=skip_spikes,
        rollback=rollback,
        watch_every=watch_every,
        group=group,
    )
    guard._attach(BatchRegistry(PREFETCH_DEPTH))
    return guard


protect.__module__ = "trainhealth"
