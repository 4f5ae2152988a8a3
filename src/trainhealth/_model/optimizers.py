"""The optimizers of a step and their GradScaler: measuring the gradient, and stepping or not.

All that depends on the scaler's private members is here.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from .._values.tensors import all_finite, elements, is_plain_float, require, wide

#: Gradients that are not finite even at this scale have not merely overflowed.
PROBE_SCALE = 2.0**-8
_WRAPPERS = {"AcceleratedOptimizer": "optimizer", "LightningOptimizer": "_optimizer"}


class Stepper:
    """The optimizers that step together, and their scaler."""

    def __init__(self, optimizers: Any, scaler: Any) -> None:
        given = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        if not given:
            raise ValueError("optimizer must be an optimizer, or a list with at least one")
        #: As the user steps them, and as they are inside the wrappers of accelerate and Lightning.
        self.given: list[Any] = list(dict.fromkeys(given))
        self.optimizers = [_unwrapped(it) for it in self.given]
        self.why_unskippable = next(filter(None, map(_why_unskippable, self.optimizers)), "")
        self.has_stepped = False
        self.scaler: GradScaler | None = None
        # accelerate's wrapper has the scaler, and steps past any wrapper of ours on its optimizer.
        is_accelerates = "AcceleratedOptimizer" in _class_names(given[0])
        self.set_scaler(scaler or (given[0].scaler if is_accelerates else None))

    def set_scaler(self, scaler: Any) -> None:
        require(isinstance(scaler, GradScaler | None), "scaler", "a GradScaler", scaler)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def device(self) -> torch.device:
        groups = (group for it in self.optimizers for group in it.param_groups)
        device: torch.device = next(it for group in groups for it in group["params"]).device
        return device

    @property
    def learning_rate(self) -> float | torch.Tensor | None:
        groups = getattr(self.optimizers[0], "param_groups", ())
        return groups[0].get("lr") if groups else None

    @property
    def scale_tensor(self) -> torch.Tensor | None:
        """None until a loss has been scaled."""
        return self.scaler._scale if self.scaler else None

    def is_fused(self) -> bool:
        """Whether a flag on the device can skip the step.

        Not the first: fused SGD would keep its momentum as uninitialized memory.
        """
        return self.has_stepped and all(
            it.state and type(it).__module__.startswith("torch.optim.") and group.get("fused")
            for it in self.optimizers
            for group in it.param_groups
        )

    def squared_norms(self, optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
        """They add up to that of this rank's unscaled gradient. Never waits for a GPU."""
        parts = []
        for optimizer in optimizers:
            squares = squared_norms_of(gradients_of(optimizer))
            if self.scaler:
                state = self.scaler._per_optimizer_states[id(optimizer)]
                if state["stage"] is OptState.READY:
                    squares = [self.unscaled(self.unscaled(it)) for it in squares]
                # Clipping by value after `unscale_` may have hidden an overflow that it had seen.
                found = state["found_inf_per_device"].values()
                squares += [torch.where(it > 0, math.inf, 0.0).reshape(()) for it in found]
            parts += squares
        return parts

    def unscaled(self, value: torch.Tensor) -> torch.Tensor:
        return value / self._required_scale().to(value.device) if self.scaler else value

    def gradients_are_finite(self, optimizers: Sequence[Optimizer]) -> bool:
        """For when their norm is not, which may have overflowed by itself."""
        scaler = self.scaler
        if scaler and any(any(scaler._found_inf_per_device(it).values()) for it in optimizers):
            return False
        return all_finite(gradient for it in optimizers for gradient in gradients_of(it))

    def _required_scale(self) -> torch.Tensor:
        if self.scale_tensor is None:
            raise RuntimeError(
                "The Guard has a scaler, but the loss was not scaled: write "
                "scaler.scale(guard.loss(batch)).backward()"
            )
        return self.scale_tensor

    def scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def has_collapsed(self) -> bool:
        """At a scale of 1 or less, scaling is not what makes the gradients overflow."""
        return self.scale() <= 1

    def skip(self, optimizer: Optimizer, *, lower_scale: bool) -> None:
        """In place of a step. Bad samples must not lower the scale: that takes long to undo."""
        if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            vars(optimizer)["_opt_called"] = True  # or the scheduler warns of the calls' order
        if self.scaler:
            found = torch.full_like(self._required_scale(), lower_scale)
            state = self.scaler._per_optimizer_states[id(optimizer)]
            state.update(stage=OptState.STEPPED, found_inf_per_device={found.device: found})


def gradients_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                yield gradient


def squared_norms_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Parts that add up to the squared norm of them all: one for each device and dtype."""
    groups = defaultdict(list)
    for tensor in tensors:
        values = tensor if is_plain_float(tensor) else elements(tensor)
        groups[values.device, values.dtype].append(values)
    squares = []
    with torch.no_grad():
        for (device, dtype), group in groups.items():
            if device.type == "cpu" and dtype == wide(dtype):  # BLAS is the fastest pass there
                squares.append(
                    torch.stack([it.dot(it) for it in map(_in_memory_order, group)]).sum()
                )
            else:
                norms = torch.stack(torch._foreach_norm(group, dtype=wide(dtype)))
                squares.append(norms.square().sum())
    return squares


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, with no copy of one that is channels-last or transposed."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def _unwrapped(optimizer: Any) -> Optimizer:
    for wrapper, inner in _WRAPPERS.items():
        if wrapper in _class_names(optimizer) and not _is_deepspeeds(optimizer):
            return _unwrapped(getattr(optimizer, inner))
    is_optimizer = hasattr(optimizer, "param_groups") or _is_deepspeeds(optimizer)
    require(is_optimizer, "optimizer", "an optimizer", optimizer)
    return optimizer  # type: ignore[no-any-return]


def _why_unskippable(optimizer: Optimizer) -> str:
    if _is_deepspeeds(optimizer):
        return "Steps cannot be skipped under DeepSpeed, which keeps the gradients to itself."
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        return (
            f"Steps of {type(optimizer).__name__} cannot be skipped: it needs a closure, and "
            "changes the weights between its calls."
        )
    return ""


def _is_deepspeeds(optimizer: object) -> bool:
    """Its plain optimizers, such as DeepSpeedCPUAdam, are like any other."""
    kind = type(optimizer)
    is_named = "DeepSpeed" in kind.__name__ and not kind.__module__.startswith("deepspeed.ops")
    return is_named or kind.__module__.startswith("deepspeed.runtime")


def _class_names(value: object) -> set[str]:
    return {base.__name__ for base in type(value).__mro__}
