"""Watching a plain loop that is not protected: the losses on which it calls `backward`.

It only observes. Nothing here waits for a GPU or runs a collective while the run is healthy.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._batches.tree import version
from .._guard.counting import PATIENCE_WITH_DATA, beside
from .._model.hooks import hidden_from_copies, uncompiled
from .._model.optimizers import gradients_of, parameters_of, scale_of, squared_norms_of
from .._rules.detection import Detection
from .._text import quoted
from .._values.scalars import read_scalar
from .._values.tensors import elements, holds_nan_or_posinf, one_number
from .._values.transfer import PendingValue
from .._watchdog.core import Trouble
from .._watchdog.watchdog import core_of
from .._writer.writer import link_of
from .job import Run, Tally

#: No loop accumulates so many passes. One that never steps or zeroes its gradients seems to.
_MAX_PASSES = 4096


@dataclass(slots=True)
class Accumulated:
    """The sum of the losses whose gradients have been accumulated."""

    loss: torch.Tensor
    #: A weight that they have reached. Its gradient shows when the loop has zeroed them.
    weight: weakref.ref[torch.Tensor]
    passes: int = 1
    _mark: tuple[int, int] | None = None

    def add(self, loss: torch.Tensor) -> None:
        self.loss = self.loss + loss.to(self.loss.device, non_blocking=self.loss.is_cuda)
        self.passes += 1

    def note_gradient(self) -> None:
        self._mark = self._gradient()

    def is_discarded(self) -> bool:
        return not self._mark or self._gradient() != self._mark or self.passes >= _MAX_PASSES

    def _gradient(self) -> tuple[int, int] | None:
        weight = self.weight()
        gradient = None if weight is None else weight.grad
        return None if gradient is None else (id(gradient), version(gradient))


def nearest_weight(
    loss: torch.Tensor, is_weight: Callable[[torch.Tensor], bool]
) -> torch.Tensor | None:
    """The weight nearest to the loss in its graph, most often a few nodes away."""
    nodes, seen = deque([loss.grad_fn]), set()
    while nodes:
        if (node := nodes.popleft()) is None or node in seen:
            continue
        seen.add(node)
        leaf: torch.Tensor | None = getattr(node, "variable", None)
        if isinstance(leaf, torch.Tensor) and is_weight(leaf):
            return leaf
        nodes += (child for child, _ in node.next_functions)
    return None


class LossWatch:
    """Gives the watchdog one loss a step, and decides when NaN means that the run is dead.

    A loop or its GradScaler may skip bad steps by itself. While the weights are sound, it gets the
    patience that a guard has with bad data.

    Args:
        weights: Gives those of all the run's models.
        model: Gives the one whose steps these are, if that is known.
        excuses_logged: Whether that patience covers the NaN that the script logs too.
    """

    def __init__(
        self,
        run: Run,
        tag: str,
        tally: Tally,
        weights: Callable[[], Iterable[torch.Tensor]],
        model: Callable[[], nn.Module | None],
        first_step: int,
        *,
        excuses_logged: bool,
    ) -> None:
        self._run, self._core, self._tag, self._tally = run, core_of(run.watchdog), tag, tally
        self._weights, self._excuses_logged = weights, excuses_logged
        self._step = first_step
        #: The model's calls in training since the last step, and the most between two steps.
        self._calls, self._most_calls = 0, 1
        self._postponed: Detection | None = None
        self._has_alerted = False
        self._discarded: PendingValue | None = None
        self._core.guarded_tags.add(tag)
        self._core.register_trouble_hook(self._on_trouble)
        self._model, self._was_training = model, True
        if (root := model()) is not None:
            self._count_calls_of(root)

    def note_step(
        self, loss: torch.Tensor, optimizer: Optimizer | None, scaler: GradScaler | None
    ) -> None:
        metrics = {}
        if optimizer is not None:
            loss = _nan_if_gradient_is(loss, optimizer, scale_of(scaler))
            if isinstance(rate := optimizer.param_groups[0].get("lr"), float | torch.Tensor):
                metrics[beside(self._tag, "learning_rate")] = read_scalar(rate)
        self._was_training = self._is_training()
        self._discarded = None
        self._update(self._tag, read_scalar(loss), metrics)

    def note_gradient(self, optimizer: Optimizer) -> None:
        """Judge a step by its gradient's norm, in a loop that calls `backward` on no loss."""
        if squares := squared_norms_of(gradients_of(optimizer)):
            norm = torch.stack([part.to(squares[0].device) for part in squares]).sum().sqrt()
            self._update(beside(self._tag, "grad_norm"), read_scalar(norm), {})

    def note_discarded(self, loss: torch.Tensor) -> None:
        """Count a pass that no step has followed, if it was bad. A GPU's counts one late."""
        if self._was_training and not self._is_training():
            return  # an attack or a saliency map, in evaluation mode
        value = read_scalar(loss)
        if isinstance(value, PendingValue):
            earlier, self._discarded = self._discarded, value
            if earlier is None:
                return
            earlier.wait()
            value = float(earlier)
        if not math.isfinite(value):
            self._update(self._tag, value, {})

    def _count_calls_of(self, model: nn.Module) -> None:
        """Hook the model, to notice when it is called again and again with no step.

        A loop that checks its loss makes no backward pass any more once the model is dead.
        """
        if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            handle = model.register_forward_pre_hook(partial(_note_call, weakref.ref(self)))
            hidden = hidden_from_copies([handle], is_forward=True)
            weakref.finalize(self, hidden.remove).atexit = False

    def note_call(self) -> None:
        if self._was_training and not self._is_training():
            return
        self._calls += 1
        patience = self._core.settings.patience
        if self._calls == self._most_calls + patience and not self._is_sound():
            step, last_finite = self._step, self._core.detector_of(self._tag).last_finite
            text = (
                f"The weights are not finite, and the loop has made no step since step {step - 1}."
            )
            stop = Detection("stopped", self._tag, step, step, text, patience, (), last_finite)
            self._core.stop(replace(stop, resume_before_step=last_finite and last_finite[0]))

    def _update(
        self, tag: str, value: float | PendingValue, metrics: dict[str, float | PendingValue]
    ) -> None:
        step, self._step = self._step, self._step + 1
        self._most_calls, self._calls = max(self._most_calls, self._calls), 0
        self._tally.count_step()
        if self._run.writer is not None:
            link_of(self._run.writer).reopen()
        self._core.update(tag, value, step, metrics)
        if stop := self._postponed:
            self._reconsider(stop)

    def _on_trouble(self, trouble: Trouble) -> None:
        detection, is_ours = trouble.detection, trouble.detection.tag == self._tag
        is_logged = self._excuses_logged and detection.tag not in self._core.guarded_tags
        if detection.kind != "stopped" or not (is_ours or is_logged) or not self._is_sound():
            return
        if is_ours:
            limit = PATIENCE_WITH_DATA * self._core.settings.patience
            outlook = f"The weights are finite, so the run goes on. {limit} in a row would stop it."
            text = f"{detection.message} {outlook}"
            if not self._has_alerted:
                self._core.announce(replace(detection, kind="nonfinite", message=text))
            self._postponed, self._has_alerted, trouble.handled = detection, True, True
        elif self._core.detector_of(self._tag).last_streak:  # the loop has skipped steps
            self._core.note_skip()
            trouble.handled = True

    def _reconsider(self, stop: Detection) -> None:
        streak = self._core.detector_of(self._tag).unfinished_streak()
        limit = PATIENCE_WITH_DATA * self._core.settings.patience
        if streak is None or streak.first_step != stop.first_step:
            self._postponed = None
            self._core.accept_level(self._tag, stop.first_step, self._step - 1, "")
        elif streak.count >= limit or not self._is_sound():
            self._postponed = None
            text = (
                f"{quoted(self._tag)} was not finite for {streak.count} steps in a row "
                f"({streak.first_step} to {streak.step})."
            )
            self._core.stop(replace(stop, step=streak.step, count=streak.count, message=text))

    def _is_training(self) -> bool:
        return (model := self._model()) is None or model.training

    def _is_sound(self) -> bool:
        """Whether no weight holds NaN or +Inf. A subclass may hold packed bits, which seem to."""
        others = () if (model := self._model()) is None else model.parameters()
        weights = {*self._weights(), *(each for each in others if type(each) is nn.Parameter)}
        return not any(map(holds_nan_or_posinf, weights))


@uncompiled
def _note_call(watch: Callable[[], LossWatch | None], *_: object) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if alive := watch():
        alive.note_call()


def _nan_if_gradient_is(
    loss: torch.Tensor, optimizer: Optimizer, scale: torch.Tensor | None
) -> torch.Tensor:
    """The loss, or NaN if the first gradient is not finite and that is no ordinary overflow.

    One rank's NaN is in the gradients of all, so that they stop at the same step.
    """
    gradient = next((each.grad for each in parameters_of(optimizer) if each.grad is not None), None)
    if gradient is None or not elements(gradient).numel() or gradient.device != loss.device:
        return loss
    is_fine = one_number(gradient).isfinite() | ~loss.isfinite()
    if scale is not None:
        is_fine |= scale.to(loss.device) > 1
    return loss.where(is_fine, math.nan)
