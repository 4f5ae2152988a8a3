"""The Trainer's events, turned into the monitor's calls.

The loss is what `Trainer.training_step` returns: after any `compute_loss`, and before
`logging_nan_inf_filter`. A step's number is `global_step` as the step ends, as in the logs.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import rewrite_logs

from ..._diagnose.finding import Describe
from ..._errors import TrainingHealthError
from ..._fs import StrPath, local_path
from ..._guard.step import StepMonitor
from ..._model.optimizers import Stepper
from ..._model.ranks import Ranks
from ..._rollback.settings import Rollback
from ..._watchdog.watchdog import Watchdog, core_of
from ..._writer.writer import SummaryWriter, link_of
from .._callback import MonitoringCallback
from .._run import TrainingContext
from .._weights import Weights
from . import checkpoints, internals
from .internals import Loaders
from .steps import TrainingSteps
from .tensorboard import TensorBoardAdapter


class HealthCallback(MonitoringCallback, TrainerCallback):
    """Logs to TensorBoard, shows the watchdog every step's loss, and keeps checkpoints usable.

    Args:
        watchdog: By default `Watchdog()`. Its patience counts optimizer steps, and under DDP it
            is given the process group.
        protect: Skip bad steps and find their cause, as `trainhealth.protect` does.
        rollback: True or a `Rollback`, to go back if training diverges. It implies `protect`.
        watch_every: How often layer statistics are logged, as by `trainhealth.watch`.
        describe: Turns a dataset index into text, such as a path.
        log_dir: By default the directory that `report_to="tensorboard"` logs to.
        writer_options: For the `SummaryWriter`, such as `nonfinite` and `history`.
    """

    __module__ = "trainhealth.integrations.huggingface"

    _TAG = "train/loss"
    _IF_BLIND = (
        "It sees what Trainer.training_step returns. To show it the raw loss, call "
        "callback.watchdog.update(loss, self.state.global_step + 1) in compute_loss."
    )

    def __init__(
        self,
        watchdog: Watchdog | None = None,
        *,
        log_dir: StrPath | None = None,
        protect: bool = False,
        rollback: Rollback | bool | None = None,
        watch_every: int | None = None,
        describe: Describe | None = None,
        **writer_options: Any,
    ) -> None:
        MonitoringCallback.__init__(
            self,
            watchdog,
            protect=protect,
            rollback=rollback,
            watch_every=watch_every,
            describe=describe,
        )
        self._tensorboard = TensorBoardAdapter(log_dir, writer_options)
        self._is_scaled = self._is_training = False

    @property
    def writer(self) -> SummaryWriter | None:
        """None until something is logged, and on all processes but the main one."""
        return self._tensorboard.writer

    def __getstate__(self) -> dict[str, Any]:
        settings = {"log_dir": self._tensorboard.log_dir, **self._tensorboard.options}
        return self._pickle(settings, self.writer, vars(HealthCallback()))

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        settings, writer = self._unpickle(pickled)
        if "_board" in pickled:  # from the first release
            board = vars(vars(self).pop("_board"))
            settings |= {"log_dir": board["_log_dir"], **board["_options"]}
            writer = board["writer"]
        HealthCallback.__init__(self, **settings)
        self._tensorboard.writer = writer

    # A run's life. After `add_callback`, any of the first three events may be the first.

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._tensorboard.take_over(internals.calling_trainer(args))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        checkpoints.make_strict(state)
        is_first = args is not self._tensorboard.args
        if is_first and (newcomer := self._tensorboard.take_over(internals.calling_trainer(args))):
            newcomer.on_log(args, state, control, **kwargs)
        logs = kwargs["logs"]
        self._monitor.add_metrics(rewrite_logs(logs), state.global_step)  # type: ignore[no-untyped-call]
        if isinstance(norm := logs.get("grad_norm"), float):
            if not math.isfinite(norm):  # with fp16 that is how the scaler finds its scale
                self._monitor.weights_are_sound()
            if not self._is_scaled:  # or else each step's gradient is measured
                with self._ending_on_stop():
                    self._monitor.add_gradient_norm(norm, state.global_step)
        if "train_runtime" in logs:  # by `on_train_end` the writer is closed
            with self._ending_on_stop():
                self._finish()  # if another callback has ended the run
            core_of(self.watchdog).note_end()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._end()  # no event tells of an exception in the last run
        trainer = internals.calling_trainer(args)
        if newcomer := self._tensorboard.take_over(trainer):
            newcomer.on_train_begin(args, state, control, **kwargs)
        self._tensorboard.begin_run()
        checkpoints.make_strict(state)
        resumed_from = internals.resume_path(args)
        loaders = Loaders(trainer, self._wrappers, self._settings.describe)
        steps = TrainingSteps(trainer, self._monitor, loaders, self._wrappers)
        stepper = Stepper(trainer.optimizer, trainer.accelerator.scaler)
        self._is_scaled, guard = stepper.scaler is not None, None
        if self._settings.protect:
            ranks = Ranks.of_job(trainer.model_wrapped, args.world_size)
            guard = self._protect(
                kwargs["model"],
                stepper,
                steps.protect(),
                ranks=ranks,
                writer=self.writer,
                first_step=state.global_step + 1,
                findings_directory=_unpublished_directory(args, self.writer),
            )
        if guard:
            self._wrappers.wrap(trainer, "log", partial(_log_with_metrics, guard))
        run = TrainingContext(
            model_name=type(kwargs["model"]).__name__,
            stepper=stepper,
            guard=guard,
            layers=self._watch_layers(kwargs["model"], stepper, self.writer),
            describe=self._settings.describe,
            weights=Weights(kwargs["model"]),
            last_step=state.global_step,
            sums_losses=True,  # the Trainer has divided them
            ranks=args.world_size,
            writer=self.writer,
            resumed_from=resumed_from,
            exists=os.path.isdir if args.should_save else None,
            on_judged=self._tensorboard.note_loss,
            lower_rate=partial(checkpoints.allow_lower_rate, args),
            on_rollback=partial(checkpoints.after_rollback, trainer, self._monitor.checkpoints),
        )
        saved = checkpoints.restore(resumed_from, state) if resumed_from else None
        self._monitor.begin(run, saved)
        self._is_training = True
        checkpoints.resume_rate(trainer, saved, may_lower=self._settings.protect)

        saving = partial(checkpoints.saving, trainer, self._monitor)
        internals.wrap_saving(trainer, self._wrappers, saving)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._end()

    def _end(self) -> None:
        self._is_training = False
        self._detach()
        self._monitor.end()

    # Steps.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        with self._ending_on_stop():
            self._monitor.end_step(state.global_step)
            if control.should_training_stop:
                self._finish()
            # These wait for the GPU anyway, and what they do depends on the last loss.
            elif control.should_log or control.should_evaluate or control.should_save:
                self._monitor.settle()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        with self._ending_on_stop():
            self._monitor.settle()

    def _finish(self) -> None:
        if self._is_training:
            self._is_training = False
            self._monitor.finish()

    @contextmanager
    def _ending_on_stop(self) -> Iterator[None]:
        """End the run if one of our errors is raised inside, since no event tells of that."""
        try:
            yield
        except TrainingHealthError:
            self._end()
            if self.writer is not None:
                self.writer.close()
            raise


def _log_with_metrics(
    guard: StepMonitor, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """Wraps `Trainer.log`, since the callbacks of the trackers are called ahead of ours."""
    is_of_training = "loss" in logs or "train_loss" in logs
    log(logs | guard.metrics() if is_of_training else logs, *args, **kwargs)


def _unpublished_directory(args: TrainingArguments, writer: SummaryWriter | None) -> str | None:
    """Where to save findings, which hold training data, if the logs are inside `output_dir`.

    `push_to_hub` uploads all of that, except for the checkpoints and what begins with "_".
    """
    if writer is None:
        return None
    logs, output = link_of(writer).run, os.path.abspath(args.output_dir or "")
    spellings = [(logs, output), (os.path.realpath(logs), os.path.realpath(output))]
    if local_path(logs) and any(Path(inner).is_relative_to(outer) for inner, outer in spellings):
        return os.path.join(output, "_findings", os.path.basename(logs))
    return None
