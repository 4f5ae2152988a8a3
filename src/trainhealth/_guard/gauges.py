"""What the watchdog is told of a step beside its loss: learning rate, gradient norm, loss scale.

They explain an alert, and tell a warm restart from a divergence. Nothing here waits for a GPU.
"""

from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from .._model.optimizers import Stepper
from .._values.scalars import read_scalar
from .._watchdog.core import WatchdogCore
from .step import Step


class Gauges:
    """`tag_of` turns a gauge's name into its tag."""

    def __init__(self, core: WatchdogCore, stepper: Stepper, tag_of: Callable[[str], str]) -> None:
        self._core = core
        self._stepper = stepper
        self._tag_of = tag_of
        self._squares: list[torch.Tensor] | None = None

    def measure(self, optimizers: Sequence[Optimizer] | None = None) -> None:
        """The gradient of a step that is not protected. All ranks must measure the same steps.

        A GradScaler, or the user's own check, may skip every step while the loss stays finite.
        """
        stepper = self._stepper
        if not stepper.why_unskippable:
            squares = stepper.squared_norms(optimizers or stepper.optimizers)
            self._squares = [*(self._squares or ()), *squares]

    def report(self, step: Step) -> None:
        """Raises the watchdog's verdict on measured gradients that stay non-finite."""
        stepper, (squares, self._squares) = self._stepper, (self._squares, None)
        self._add("learning_rate", stepper.learning_rate, step)
        if stepper.scaler:
            self._add("loss_scale", stepper.scale_tensor, step)
        if squares is not None:
            zero = torch.zeros((), device=stepper.device)
            norm = sum((it.to(zero) for it in squares), zero).sqrt()
            self._add("grad_norm", norm, step, stops=True)
        elif step.outcome == "applied" and step.judged_loss is not None:
            # A protected step that fails is a bad loss, and one with no loss is judged by its norm.
            self._add("grad_norm", step.gradient_norm, step)

    def _add(self, name: str, value: object, step: Step, *, stops: bool = False) -> None:
        if value is not None:
            self._core.add_metric(self._tag_of(name), read_scalar(value), step.number, stops=stops)
