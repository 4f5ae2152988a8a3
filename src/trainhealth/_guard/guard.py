"""`Guard` and `protect`: a `StepMonitor` for a loop of the user's own."""

import itertools
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._batches.failure import device_error
from .._batches.tracking import Batches, Tracked
from .._checks import positive_integer
from .._diagnose.finding import Describe, Finding
from .._diagnose.replay import LossFn, require_loss
from .._diagnose.tracked_batch import BatchRegistry, TrackedBatch
from .._errors import TrainingHealthError
from .._layers import LayerWatcher, check_learning
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._values.tensors import eager, require
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of
from .buffers import SavedBuffers
from .context import TrainingContext
from .findings import FindingLog
from .loop import LoopObserver
from .monitor import StepMonitor, loading
from .protection import Protection
from .rollback import Rollback, settings_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Batch = TypeVar("_Batch")

_VERSION = 1
#: Not "loss": the user may give the watchdog that tag too, and a step would count twice in it.
_TAG = "guard/loss"
_monitors: weakref.WeakSet[StepMonitor] = weakref.WeakSet()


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
        rollback: True or a `Rollback`, for a run that is wrecked all the same to repair itself.
        watch_every: With a writer, the steps between looks at the layers, as by `watch`.
        group: The ranks that skip together. By default those of the model's DDP or FSDP.
    """

    __module__ = "trainhealth"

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
        self._stepper = Stepper(optimizer, scaler)
        is_function = loss_fn is None or callable(loss_fn)
        require(is_function, "loss_fn", "a function from a batch to its loss", loss_fn)
        require(isinstance(writer, SummaryWriter | None), "writer", "trainhealth's own", writer)
        require(isinstance(watchdog, Watchdog | None), "watchdog", "a Watchdog", watchdog)
        if watch_every is not None:
            watch_every = positive_integer(watch_every, "watch_every")
        if watchdog is None and writer is not None:
            watchdog = link_of(writer).watchdog
        if (rollback := settings_of(rollback)) and watchdog is None:
            watchdog = Watchdog()
        if watchdog is not None and writer is not None:  # which then gets the alerts too
            core_of(watchdog).dispatcher.attach(link_of(writer))
        tag = _free_tag(watchdog)
        self._loss_fn = loss_fn
        self._registry = BatchRegistry()
        self._protection = Protection(
            model,
            self._stepper,
            loss_fn,
            FindingLog(writer, watchdog, tag),
            ranks=Ranks(model, group),
            skip_spikes=skip_spikes,
        )
        self._monitor = StepMonitor(watchdog, tag)
        optimizers, step = self._stepper.optimizers, self._monitor.step_counter()
        if writer is not None and watch_every is not None:
            layers = LayerWatcher(
                model, optimizers, writer=writer, watchdog=watchdog, every=watch_every, step=step
            )
        else:
            layers = check_learning(model, optimizers, watchdog, step)
        run = TrainingContext(
            last_step=int(start_step) - 1,
            stepper=self._stepper,
            protection=self._protection,
            rollback=rollback,
            layers=layers,
        )
        self._monitor.begin(run)
        self._rollback = self._monitor.rollback
        self._loop: LoopObserver | None = None
        _monitors.add(self._monitor)

    @property
    def findings(self) -> list[Finding]:
        """One for each failure that was investigated, oldest first."""
        if sys.exception():  # whose traceback may be keeping the loop from letting go of its pass
            self._on_leave(is_over=False)
        self._catch_up()
        return list(self._protection.log.findings)

    @property
    def skipped(self) -> int:
        """How many steps were skipped, not counting a GradScaler's ordinary overflows."""
        self._catch_up()
        return self._protection.skipped

    @property
    def rollbacks(self) -> int:
        """How often the run was rolled back."""
        return self._rollback.policy.rollbacks if self._rollback else 0

    def _catch_up(self) -> None:
        """With the device, unless that is a collective: one rank alone may be asking."""
        if self._protection.ranks.group is None:
            self._protection.resolve()

    def remove(self) -> None:
        """Take all hooks off. The counts and the findings stay."""
        self._catch_up()
        if self._loop:
            self._loop.remove()
        self._monitor.end()
        _monitors.discard(self._monitor)

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint, with the watchdog's state in it."""
        self._catch_up()
        watchdog = self._monitor.watchdog
        return {
            "version": _VERSION,
            "step": self._monitor.step.number,
            "watchdog": watchdog and watchdog.state_dict(),
            "rollback": self._rollback and self._rollback.state_dict(),
            **self._protection.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, under this guard's own settings."""
        with loading("the guard's state", state, _VERSION):
            if self._monitor.watchdog is not None and state["watchdog"]:
                self._monitor.watchdog.load_state_dict(state["watchdog"])
            self._protection.load_state_dict(state)
            if self._rollback:
                self._rollback.load_state_dict(state.get("rollback"))
            self._monitor.restart_at(state["step"])

    def track(self, loader: Iterable[_Batch], describe: Describe | None = None) -> Tracked[_Batch]:
        """The loader's batches, unchanged. `describe` turns a dataset index into a path, say."""
        require(describe is None or callable(describe), "describe", "a function", describe)
        return Tracked(
            loader, lambda batches: self._next(batches, loader, describe), self._on_leave
        )

    def loss(self, batch: Any) -> torch.Tensor:
        """`loss_fn(batch)`. If that raises, the exception gains the diagnosis as a note."""
        if self._loss_fn is None:
            raise TypeError("guard.loss(batch) needs a loss_fn: protect(model, optimizer, loss_fn)")
        buffers = None
        try:
            buffers = self._begin_batch(batch)
            loss: torch.Tensor = self._loss_fn(batch)
        except Exception as error:
            self._monitor.fail_batch(error, buffers)
            raise
        self._monitor.end_batch(require_loss(loss))
        return loss

    @eager
    def step(self) -> bool:
        """`optimizer.step()`, unless a loss or gradient since the last step is not finite.

        Returns whether it stepped. Raises the watchdog's error after too many skips in a row.
        """
        step, stepper = self._monitor.step, self._stepper
        if not (step.batches or self._loop):
            raise RuntimeError("guard.step() needs a call of guard.loss(batch) since the last step")
        if not self._loop:  # whose hooks do all this
            self._monitor.before_update(may_defer=False)
        try:
            for optimizer in stepper.given:
                if step.is_skipped and not self._loop:
                    stepper.skip(optimizer, lower_scale=step.lowers_scale)
                elif stepper.scaler:
                    stepper.scaler.step(optimizer)
                else:
                    optimizer.step()
        finally:
            if stepper.scaler and step.outcome:
                stepper.scaler.update()
        if self._loop:
            self._protection.resolve()
        else:
            self._monitor.end_step()
        return not step.is_skipped

    @eager
    def _begin_batch(self, batch: Any) -> SavedBuffers | None:
        """Returns the buffers to go back to if this pass raises, unless those are the step's."""
        buffers = self._protection.buffers.save() if self._monitor.step.buffers else None
        self._monitor.begin_batch(self._registry.identify(batch))
        return buffers

    def _on_leave(self, *, is_over: bool = True) -> None:
        """Nothing else tells of an error on a line of the loop's own, such as `loss.item()`."""
        step = self._monitor.step
        if not (step.batches or self._protection.is_pending):
            return
        if error := device_error(self._protection.model):
            self._monitor.note_error(error)
        elif self._loop:
            self._loop.left_out.note_leave(is_over=is_over)

    def _next(self, batches: Batches, loader: Any, describe: Describe | None) -> Any:
        if self._loop:
            self._loop.left_out.note_next()
        try:
            batch = next(batches)
        except StopIteration:
            self._catch_up()
            raise
        except TrainingHealthError:
            raise
        except Exception as error:
            missing = TrackedBatch(None, batches.origin, loader, describe)
            self._protection.investigator.explain_loading(error, missing, self._monitor.step.number)
            raise
        tracked = TrackedBatch(batch, batches.origin, loader, describe)
        self._registry.add(tracked)
        if self._loop:
            self._loop.note_delivered(tracked)
        return batch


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
    watch_every: int | None = 50,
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
        watchdog = Watchdog()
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
    guard._loop = LoopObserver(
        guard._monitor, guard._protection, guard._registry, writer, has_loss_fn=loss_fn is not None
    )
    guard._loop.step_hooks.on_replaced = guard.remove
    return guard


protect.__module__ = "trainhealth"


def _free_tag(watchdog: Watchdog | None) -> str:
    """Under one tag, the good steps of one guard would end the streaks of another."""
    taken = {it.tag for it in _monitors if watchdog is not None and it.watchdog is watchdog}
    tags = itertools.chain([_TAG], (f"{_TAG}_{number}" for number in itertools.count(2)))
    return next(tag for tag in tags if tag not in taken)
