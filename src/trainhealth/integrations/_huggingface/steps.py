"""The Trainer's batches as the monitor's, and replaying them through its `compute_loss`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from ..._diagnose.replay import LossFn
from ..._guard.monitor import StepMonitor
from ..._wrappers import Wrappers
from . import internals
from .internals import Loaders


class TrainingSteps:
    def __init__(
        self, trainer: Trainer, monitor: StepMonitor, loaders: Loaders, wrappers: Wrappers
    ) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._loaders = loaders
        self._wrappers = wrappers
        self._is_protected = False
        #: What `training_step` was given, while it runs.
        self._inputs: Any = None
        #: The model and the further arguments with which `compute_loss` was last called.
        self._call: tuple[Any, dict[str, Any]] = trainer.model, {}
        wrappers.wrap(trainer, "training_step", self._training_step)

    def protect(self) -> LossFn:
        """Have each step checked from now on. Returns the function that replays a batch."""
        self._is_protected = True
        replay = partial(self._replay, self._trainer.compute_loss)
        self._wrappers.wrap(self._trainer, "compute_loss", self._compute_loss)
        return replay

    def _training_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        monitor, accelerator, self._inputs = self._monitor, self._trainer.accelerator, inputs
        try:
            loss = training_step(model, inputs, *args, **kwargs)
        except Exception as error:
            monitor.fail_batch(error)
            raise
        finally:
            self._inputs = None
        known = loss if isinstance(loss, torch.Tensor) else None
        if known is not None:
            monitor.add_loss(known, self._loaders.sources_of(inputs))
        if self._is_protected:
            if monitor.batch is None:  # this Trainer has a way of its own to the loss
                monitor.begin_batch(self._loaders.tracked(inputs, inputs), can_replay=False)
            monitor.end_batch(known)
            # Ahead of the Trainer's clipping, which would hide a spike.
            if accelerator.sync_gradients:
                monitor.before_update()
        elif monitor.gauges and accelerator.scaler and accelerator.sync_gradients:
            monitor.gauges.measure()
        return loss

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The batch begins only here: a Trainer for RL has sampled its completions by now."""
        if self._inputs is not None and self._monitor.batch is None:
            self._call = model, kwargs
            self._monitor.begin_batch(self._loaders.tracked(self._inputs, inputs))
        return compute_loss(model, inputs, *args, **kwargs)

    def _replay(self, compute_loss: Callable[..., Any], batch: Any) -> Any:
        trainer, (model, options) = self._trainer, self._call
        if "num_items_in_batch" in options:  # with none, every batch would fail
            options = {**options, "num_items_in_batch": options["num_items_in_batch"] or None}
        with internals.unrecorded(trainer), trainer.compute_loss_context_manager():
            return compute_loss(model, internals.on_device(trainer, batch), **options)
