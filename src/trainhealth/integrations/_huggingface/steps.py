"""The Trainer's batches as the monitor's, and replaying them through its `compute_loss`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from ..._diagnose.passes import BatchKeeper, PassInput
from ..._diagnose.replay import LossFn
from ..._guard.step import StepMonitor
from ..._wrappers import Wrappers
from .._run import RunMonitor
from . import internals
from .internals import Loaders


class TrainingSteps:
    """Wraps `Trainer.training_step` for one run, and reports each batch's loss."""

    def __init__(
        self, trainer: Trainer, monitor: RunMonitor, loaders: Loaders, wrappers: Wrappers
    ) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._loaders = loaders
        self._wrappers = wrappers
        self._keeper = BatchKeeper()
        #: What `training_step` was given, while it runs.
        self._inputs: Any = None
        #: The model and the further arguments with which `compute_loss` was last called.
        self._call: tuple[Any, dict[str, Any]] = trainer.model, {}
        wrappers.wrap(trainer, "training_step", self._training_step)

    def protect(self) -> LossFn:
        """Have each step checked from now on. Returns the function that replays a batch."""
        replay = partial(self._replay, self._trainer.compute_loss)
        self._wrappers.wrap(self._trainer, "compute_loss", self._compute_loss)
        return replay

    def _training_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        monitor, accelerator, self._inputs = self._monitor, self._trainer.accelerator, inputs
        guard = monitor.guard
        try:
            loss = training_step(model, inputs, *args, **kwargs)
        except Exception as error:
            if guard:
                guard.fail_pass(error)
            else:
                monitor.note_error(error)
            raise
        finally:
            self._inputs = None
        known = loss if isinstance(loss, torch.Tensor) else None
        if guard:
            self._end_pass(guard, inputs, known)
            if accelerator.sync_gradients:  # ahead of the Trainer's clipping, which hides a spike
                guard.check()
            return loss
        if known is not None:
            monitor.add_loss(known, self._loaders.sources_of(inputs))
        if accelerator.scaler and accelerator.sync_gradients:
            monitor.measure_gradient()
        return loss

    def _end_pass(self, guard: StepMonitor, inputs: Any, loss: torch.Tensor | None) -> None:
        """Record both passes of a `training_step`, and the loss that it has divided."""
        ended = guard.running
        if ended is None:  # this Trainer has a way of its own to the loss
            ended = guard.begin_pass(partial(PassInput, self._loaders.tracked(inputs, inputs)))
        guard.end_pass(loss)
        guard.begin_backward(ended)
        ended.is_term = True

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Begin the pass. Only now has a Trainer for RL sampled its completions."""
        guard = self._monitor.guard
        if guard and self._inputs is not None and guard.running is None:
            self._call = model, kwargs
            tracked = self._loaders.tracked(self._inputs, inputs).holding(self._keeper.keep(inputs))
            guard.begin_pass(partial(PassInput, tracked, can_replay=True))
        return compute_loss(model, inputs, *args, **kwargs)

    def _replay(self, compute_loss: Callable[..., Any], batch: Any) -> Any:
        trainer, (model, options) = self._trainer, self._call
        if "num_items_in_batch" in options:  # with none, every batch would fail
            options = {**options, "num_items_in_batch": options["num_items_in_batch"] or None}
        with internals.unrecorded(trainer), trainer.compute_loss_context_manager():
            return compute_loss(model, internals.on_device(trainer, batch), **options)
