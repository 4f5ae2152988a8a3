"""Lightning's hooks, turned into the monitor's calls.

A step's number is `trainer.global_step` as the step begins, so step 10 is the first after the
checkpoint "step=10".
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..._diagnose.finding import Describe
from ..._diagnose.passes import BatchKeeper, PassInput
from ..._diagnose.tracked_batch import TrackedBatch
from ..._events.sanitize import ONE
from ..._guard.step import StepMonitor
from ..._model.optimizers import Stepper
from ..._model.ranks import Ranks
from ..._rollback.settings import Rollback
from ..._rules.roles import guess
from ..._watchdog.watchdog import Watchdog
from ..._writer.writer import SummaryWriter, link_of
from .._callback import MonitoringCallback
from .._run import TrainingContext
from .._weights import Weights
from . import checkpoints, internals, parent
from .compat import Callback
from .replay import loss_in, replayed_loss

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_TAG = "training_step/loss"
#: Steps between readings of the logged metrics, and of gradients that no scaler looks at.
_MEASURE_EVERY = 10


class _Batch(NamedTuple):
    tracked: TrackedBatch
    index_in_epoch: int


class HealthCallback(MonitoringCallback, Callback):
    """Shows the watchdog every training step's loss, and keeps a checkpoint to go back to.

    Args:
        watchdog: By default `Watchdog()`. Its patience counts optimizer steps, and under DDP it
            is given the process group.
        protect: Skip bad steps and find their cause, as `trainhealth.protect` does.
        rollback: True or a `Rollback`, to go back if training diverges. It implies `protect`.
        watch_every: How often layer statistics are logged, as by `trainhealth.watch`.
        describe: Turns a dataset index into text, such as a path.
    """

    __module__ = "trainhealth.integrations.lightning"

    _TAG = _TAG
    _IF_BLIND = 'Return the loss from training_step as it is: a tensor, or under "loss" in a dict.'

    def __init__(
        self,
        watchdog: Watchdog | None = None,
        *,
        protect: bool = False,
        rollback: Rollback | bool | None = None,
        watch_every: int | None = None,
        describe: Describe | None = None,
    ) -> None:
        MonitoringCallback.__init__(
            self,
            watchdog,
            protect=protect,
            rollback=rollback,
            watch_every=watch_every,
            describe=describe,
        )
        self._retention: checkpoints.CheckpointRetention | None = None
        self._loaded: dict[str, Any] | None = None
        self._backward_losses: list[torch.Tensor] = []
        self._step = 0
        #: As `configure_optimizers` has set them, before a checkpoint brings back its own.
        self._rates: list[list[float]] = []
        self._is_tuned = False
        #: Where steps are protected: the batch in progress.
        self._batch: _Batch | None = None
        #: The id of the callback from whose pickle this one was made.
        self._copy_of: int | None = None
        parent.callbacks[id(self)] = self

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or self._monitor.state_dict() | {"rates": self._rates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Only for when training begins: `test(ckpt_path="best")` must not turn the counts back.
        # Nor must a learning rate finder's rollback in the middle of a run.
        if not self._retention:
            self._loaded = state_dict

    def __getstate__(self) -> dict[str, Any]:
        # Lightning adds the last two, which lead to the whole module, whenever it starts.
        transient = {*vars(HealthCallback()), "log", "log_dict"}
        return self._pickle({}, self._loaded, transient) | {"id": id(self)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        settings, loaded = self._unpickle(pickled)
        if "_keeper" in pickled:  # from the first release
            loaded = pickled["_loaded"]
            del vars(self)["_keeper"]
        HealthCallback.__init__(self, **settings)
        self._loaded, self._copy_of = loaded, pickled.get("id")

    # A run's life.

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._end()
        self._is_tuned |= internals.is_finding_rate(trainer)
        if stage == "fit":
            self._loaded = None
            track = partial(internals.track_indices, trainer)
            self._wrappers.wrap(trainer.strategy, "process_dataloader", track)

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # A rate that the tuner has found says nothing of what the script will set when it resumes.
        self._rates = [] if self._is_tuned else checkpoints.rates_of(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._begin(trainer, pl_module, trainer.ckpt_path)

    def _begin(self, trainer: "Trainer", pl_module: "LightningModule", resumed: Any = None) -> None:
        self._step = trainer.global_step
        self._retention = checkpoints.CheckpointRetention(trainer, self._monitor)
        writer = _writer_of(trainer)
        stepper = Stepper(trainer.optimizers, _scaler_of(trainer)) if trainer.optimizers else None
        run = TrainingContext(
            model_name=type(pl_module).__name__,
            stepper=stepper,
            guard=self._protect_run(trainer, stepper, writer) if stepper else None,
            layers=self._watch_layers(pl_module, stepper, writer),
            describe=self._settings.describe,
            weights=Weights(pl_module),
            last_step=self._step - 1,
            ranks=trainer.world_size,
            writer=writer,
            resumed_from=checkpoints.canonical(resumed) if resumed else None,
            exists=checkpoints.exists if trainer.is_global_zero else None,
            on_judged=partial(_count_if_finite, writer),
            on_stop=self._retention.before_stop,
            lower_rate=lambda path: "" if self._settings.protect else checkpoints.HOW_TO_LOWER,
            on_rollback=self._retention.after_rollback,
        )
        saved, self._loaded = self._loaded, None
        self._monitor.begin(run, saved)
        if saved and self._settings.protect:
            checkpoints.resume_rates(trainer, saved.get("rates", []), self._rates)
        self._wrappers.wrap(trainer.strategy, "remove_checkpoint", self._retention.remove)
        self._wrappers.wrap(trainer, "save_checkpoint", self._retention.save)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        with parent.forwarding_stops(trainer):
            self._monitor.finish()
        self._log_metrics(trainer, max(self._step - 1, 0))

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._end()
        if stage == "fit" and self._settings.protect:
            parent.send_findings(trainer, self, self._copy_of)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._monitor.note_error(exception)
        self._end()
        if error := parent.error_of_child(exception):
            self._findings = list(error.findings)
            parent.raise_after_teardown(trainer, error)

    def _end(self) -> None:
        self._detach()
        self._backward_losses.clear()
        self._batch = None
        if self._retention:
            self._retention.release(final=True)
            self._retention = None
            self._monitor.end()

    # Protection.

    def _protect_run(
        self, trainer: "Trainer", stepper: Stepper, writer: SummaryWriter | None
    ) -> StepMonitor | None:
        if not self._settings.protect:
            return None
        strategy, module = trainer.strategy, trainer.lightning_module
        ranks = Ranks.of_job(strategy.model or module, trainer.world_size)
        loss_fn = partial(self._replay, trainer)
        guard = self._protect(
            module,
            stepper,
            loss_fn,
            ranks=ranks,
            writer=writer,
            first_step=self._step,
            also=internals.averaged_models(trainer),
        )
        if guard:
            training_step = partial(self._training_step, module, BatchKeeper())
            self._wrappers.wrap(strategy, "training_step", training_step)
        return guard

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if (guard := self._monitor.guard) and {*guard.stepper.given} != {*trainer.optimizers}:
            self._follow_new_optimizers(trainer, pl_module)
        if guard := self._monitor.guard:
            sources = internals.take_sources(trainer)
            tracked = internals.tracked_batch(trainer, batch, sources, self._settings.describe)
            self._batch = _Batch(tracked, batch_idx)
            with parent.forwarding_stops(trainer):
                guard.review()
            guard.step.number = self._step
            if not guard.pending.passes:
                guard.pending.renew_buffers()
            guard.pending.save_buffers()

    def _follow_new_optimizers(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Go on as after a resume, since the guard and its snapshots belong to the old ones."""
        state, findings = self.state_dict(), self.findings
        self.setup(trainer, pl_module, "fit")
        self._loaded = state
        self._begin(trainer, pl_module)
        self._findings[:0] = findings

    def _training_step(
        self,
        module: "LightningModule",
        keeper: BatchKeeper,
        training_step: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        guard, batch = self._monitor.guard, self._batch
        if not (guard and batch):  # a tuner is at work, which takes the callbacks off
            return training_step(*args, **kwargs)
        tracked = batch.tracked.holding(keeper.keep(batch.tracked.batch))
        guard.begin_pass(partial(PassInput, tracked, can_replay=True))
        try:
            outputs = training_step(*args, **kwargs)
        except Exception as error:
            guard.fail_pass(error)
            raise
        guard.end_pass(loss_in(outputs) if module.automatic_optimization else None)
        return outputs

    def _replay(self, trainer: "Trainer", batch: Any) -> torch.Tensor:
        return replayed_loss(trainer, batch, self._batch.index_in_epoch if self._batch else 0)

    def on_before_optimizer_step(
        self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Any
    ) -> None:
        """Check the gradients, ahead of Lightning's clipping, which would hide a spike."""
        if guard := self._monitor.guard:
            if optimizer in guard.stepper.optimizers:
                guard.check([optimizer])
                if not pl_module.automatic_optimization:  # the next forward pass comes unannounced
                    guard.pending.save_buffers()
        elif _scaler_of(trainer) or (trainer.global_step + 1) % _MEASURE_EVERY == 0:
            self._monitor.measure_gradient([optimizer])

    # Steps.

    def on_before_backward(
        self, trainer: "Trainer", pl_module: "LightningModule", loss: torch.Tensor
    ) -> None:
        """Record the loss. With manual optimization, `training_step` need not return it."""
        guard = self._monitor.guard
        if not pl_module.automatic_optimization:
            loss = loss.detach().float().mean()
            if (scaler := _scaler_of(trainer)) is not None:
                loss = loss / scaler.scale(torch.ones_like(loss))  # `get_scale` would wait
            if guard and self._batch:
                if guard.running is None:  # the first loss has ended the pass that is replayed
                    guard.begin_pass(partial(PassInput, self._batch.tracked))
                guard.end_pass(loss)
            else:
                self._backward_losses.append(loss)
        if guard and guard.pending.passes:
            guard.begin_backward(guard.pending.passes[-1])

    def on_after_backward(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if guard := self._monitor.guard:
            guard.end_backward()

    def on_train_batch_end(
        self,
        trainer: "Trainer",
        pl_module: "LightningModule",
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if not self._monitor.guard:
            self._add_losses(trainer, loss_in(outputs))
        # A module that steps its own optimizers may stop doing so just when its loss is bad.
        if trainer.global_step != self._step or not pl_module.automatic_optimization:
            step, self._step = self._step, trainer.global_step
            if step % _MEASURE_EVERY == 0:
                self._add_metrics(trainer, step, of_evaluation=False)
            with parent.forwarding_stops(trainer):
                self._monitor.end_step(step)
            if self._step % (getattr(trainer, "log_every_n_steps", 0) or math.inf) == 0:
                self._log_metrics(trainer, step)

    def _log_metrics(self, trainer: "Trainer", step: int) -> None:
        if guard := self._monitor.guard:
            for logger in trainer.loggers:
                logger.log_metrics(guard.metrics(), step)

    def _add_losses(self, trainer: "Trainer", returned: torch.Tensor | None) -> None:
        sources = internals.take_sources(trainer)
        losses, self._backward_losses = self._backward_losses, []
        if returned is not None:
            # Lightning has divided by this, though an epoch's last step may have fewer batches.
            batches = trainer.accumulate_grad_batches
            losses = [returned if batches == 1 else returned.float() * batches]
        for loss in losses:
            self._monitor.add_loss(loss, sources)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if guard := self._monitor.guard:
            with parent.forwarding_stops(trainer):
                guard.settle()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self._add_metrics(trainer, max(trainer.global_step - 1, 0), of_evaluation=True)

    def _add_metrics(self, trainer: "Trainer", step: int, *, of_evaluation: bool) -> None:
        """Show the watchdog one loop's metrics. Lightning keeps those of all loops together."""
        metrics = trainer.callback_metrics.items()
        fresh = {
            tag: value for tag, value in metrics if (guess(tag) == "evaluation") == of_evaluation
        }
        self._monitor.add_metrics(fresh, step)


def _count_if_finite(writer: SummaryWriter | None, loss: float) -> None:
    """Count a good loss without charting it. The monitor counts the bad ones."""
    if writer is not None and math.isfinite(loss):
        link_of(writer).recorder.summary(_TAG, None, ONE, 0, 0.0)


def _scaler_of(trainer: "Trainer") -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _writer_of(trainer: "Trainer") -> SummaryWriter | None:
    experiments = (getattr(logger, "experiment", None) for logger in trainer.loggers)
    return next((writer for writer in experiments if isinstance(writer, SummaryWriter)), None)
