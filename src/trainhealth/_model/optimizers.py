"""The optimizers of a step and their GradScaler: measuring the gradient, and stepping or not.

All that depends on the scaler's private members is here.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._values.tensors import PLAIN_FLOATS, all_finite, elements, require, wide
from .modules import class_names

#: Gradients that are not finite even at this scale have not merely overflowed.
PROBE_SCALE = 2.0**-8
#: Under bfloat16 nothing overflows, so a scale doubles up to float32's maximum. Beyond this, the
#: square of a scaled gradient may overflow, and later the scaled loss.
_HUGE_SCALE = 2.0**32
#: Copying so many elements costs less than a call of BLAS.
_SMALL = 2**12
_flatten: Any = torch._C._nn.flatten_dense_tensors
#: Gradients of these kinds, which are nearly all, need no `elements`.
_kind = attrgetter("__class__", "layout", "dtype", "requires_grad")
_PLAIN_KINDS = {(torch.Tensor, torch.strided, dtype, False) for dtype in PLAIN_FLOATS}
#: The frameworks' wrappers, and the attribute that holds the optimizer.
_WRAPPERS = {
    "AcceleratedOptimizer": "optimizer",
    "LightningOptimizer": "_optimizer",
    "_FabricOptimizer": "_optimizer",
}


class Stepper:
    """The optimizers that step together, and their scaler."""

    def __init__(self, optimizers: Any, scaler: Any) -> None:
        given = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
        if not given:
            raise ValueError("optimizer must be an optimizer, or a list with at least one")
        #: As the user steps them, and as they are inside a framework's wrappers.
        self.given: list[Any] = list(dict.fromkeys(given))
        self.optimizers = [_unwrapped(optimizer) for optimizer in self.given]
        self.why_unskippable = next(filter(None, map(_why_unskippable, self.optimizers)), "")
        #: The scale as the host has last read it, and as it was at the last applied step.
        self.last_scale, self.survived_scale = 1.0, 0.0
        self.scaler: GradScaler | None = None
        self.set_scaler(scaler or _scaler_of_wrapper(given[0]))

    def set_scaler(self, scaler: Any) -> None:
        require(isinstance(scaler, GradScaler | None), "scaler", "a GradScaler", scaler)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def device(self) -> torch.device:
        """That of the first parameter. Lightning's stand-in for no optimizer has none."""
        devices = (each.device for one in self.optimizers for each in parameters_of(one))
        return next(devices, torch.device("cpu"))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def learning_rate(self) -> float | torch.Tensor | None:
        groups = getattr(self.optimizers[0], "param_groups", ())
        return groups[0].get("lr") if groups else None

    @property
    def scale_tensor(self) -> torch.Tensor | None:
        """The scaler's scale. None until a loss has been scaled."""
        return scale_of(self.scaler)

    def sentinels(self) -> list[torch.Tensor]:
        """The first and last trained parameter of each optimizer, to stand for all the others."""
        trained = map(trained_parameters, self.optimizers)
        return list(dict.fromkeys(end for each in trained for end in each[:1] + each[-1:]))

    def has_nan_weights(self) -> bool:
        """Whether a trained parameter of this rank holds NaN. Waits for the device."""
        return any_nan(weight for each in self.optimizers for weight in trained_parameters(each))

    def state_tensors(self) -> list[torch.Tensor]:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        return [value for value in values if isinstance(value, torch.Tensor)]

    def squared_norms(self, optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
        """Parts that add up to the squared norm of this rank's unscaled gradient. Never waits."""
        parts = []
        scale = self.scale_tensor
        for optimizer in optimizers:
            gradients = gradients_of(optimizer)
            if self.scaler is None or scale is None:
                parts += squared_norms_of(gradients)
                continue
            state = self.scaler._per_optimizer_states[id(optimizer)]
            if state["stage"] is not OptState.READY:
                parts += squared_norms_of(gradients)
                # Clipping by value after `unscale_` may have hidden an overflow that it had seen.
                found = state["found_inf_per_device"].values()
                parts += [torch.where(flag > 0, math.inf, 0.0).reshape(()) for flag in found]
            elif self.last_scale > _HUGE_SCALE:  # one by one, so as to need little memory
                for gradient in map(elements, gradients):
                    parts += squared_norms_of([self.unscaled(gradient.to(wide(gradient.dtype)))])
            else:
                parts += [
                    self.unscaled(self.unscaled(square)) for square in squared_norms_of(gradients)
                ]
        return parts

    def unscaled(self, value: torch.Tensor) -> torch.Tensor:
        scale = self.scale_tensor
        return value if scale is None else value / scale.to(value.device)

    def may_have_overflowed(self) -> bool:
        """Whether the scale is an untried or a huge one, at which even a sound batch gives NaN."""
        return self.last_scale > max(min(self.survived_scale, _HUGE_SCALE), 1)

    def gradients_are_finite(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether all gradients are finite, though their norm may have overflowed."""
        scaler = self.scaler
        if scaler and any(
            any(scaler._found_inf_per_device(optimizer).values()) for optimizer in optimizers
        ):
            return False
        return all_finite(
            gradient for optimizer in optimizers for gradient in gradients_of(optimizer)
        )

    def clean_stray_gradients(self, model: nn.Module) -> None:
        """Zero the NaN and Inf in gradients that only the model, or only an optimizer, has.

        The loop's `zero_grad` may miss those, and clipping would spread them to every later step.
        """
        stepped = {weight for each in self.optimizers for weight in parameters_of(each)}
        for weight in stepped.symmetric_difference(model.parameters()):
            if weight.is_leaf and weight.grad is not None:
                elements(weight.grad).nan_to_num_(0.0, 0.0, 0.0)

    def has_collapsed(self) -> bool:
        """Whether the scale is 1 or less, where scaling cannot be what overflows."""
        return self.last_scale <= 1

    def skip(self, optimizer: Optimizer, *, lower_scale: bool) -> None:
        """Tell the scheduler and the scaler that a step was skipped.

        In place of a step. Bad samples must not lower the scale: that takes long to undo.
        """
        if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            vars(optimizer)["_opt_called"] = True  # or the scheduler warns of the calls' order
        if self.scaler and (scale := self.scale_tensor) is not None:
            found = torch.full_like(scale, lower_scale)
            state = self.scaler._per_optimizer_states[id(optimizer)]
            state.update(stage=OptState.STEPPED, found_inf_per_device={found.device: found})


def scale_of(scaler: GradScaler | None) -> torch.Tensor | None:
    """The scale as a tensor on the device. `get_scale` would wait for it."""
    return scaler._scale if scaler else None


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for each in parameters_of(optimizer) if each.requires_grad and not is_lazy(each)]


def steps_taken(optimizer: Optimizer) -> int:
    """An optimizer's own count of steps, which survives a checkpoint. 0 for SGD."""
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    # Each count on a GPU is a wait, so the first stands for all.
    on_host = [count for count in counts if getattr(count, "is_cpu", True)]
    return max(map(int, on_host or counts[:1]), default=0)


def gradients_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [
        gradient
        for group in optimizer.param_groups
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None
    ]


def squared_norms_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Parts that add up to the squared norm of them all. Never waits for a GPU."""
    squares, small, groups = [], [], defaultdict(list)
    for tensor in tensors:
        values = tensor if _kind(tensor) in _PLAIN_KINDS else elements(tensor)
        if not (values.is_cpu and values.dtype is torch.float32):
            groups[values.device, values.dtype].append(values)
        elif values.numel() <= _SMALL:
            small.append(values)
        else:  # on a CPU, BLAS is the fastest pass
            flat = values.ravel() if values.is_contiguous() else _in_memory_order(values)
            squares.append(flat.dot(flat))
    if small:
        flat = _flatten(small)
        squares.append(flat.dot(flat))
    for (_, dtype), group in groups.items():
        norms = torch.stack(torch._foreach_norm(group, dtype=wide(dtype)))
        squares.append(norms.square().sum())
    return squares


def any_nan(tensors: Iterable[torch.Tensor]) -> bool:
    return any(map(math.isnan, squared_norms_of(tensors)))


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten a tensor that is channels-last or transposed, with no copy."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).ravel()


def _unwrapped(optimizer: Any) -> Optimizer:
    for wrapper, inner in _WRAPPERS.items():
        if wrapper in class_names(optimizer) and not _is_deepspeeds(optimizer):
            return _unwrapped(getattr(optimizer, inner))
    is_optimizer = hasattr(optimizer, "param_groups") or _is_deepspeeds(optimizer)
    require(is_optimizer, "optimizer", "an optimizer", optimizer)
    return optimizer  # type: ignore[no-any-return]


def _scaler_of_wrapper(optimizer: Any) -> Any:
    """The scaler that accelerate's or Fabric's wrapper steps, if it is one of those."""
    if "_FabricOptimizer" in class_names(optimizer):
        return getattr(optimizer._strategy.precision, "scaler", None)
    return optimizer.scaler if "AcceleratedOptimizer" in class_names(optimizer) else None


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
    """Whether DeepSpeed's engine owns it. DeepSpeedCPUAdam and the like are ordinary."""
    kind = type(optimizer)
    is_named = "DeepSpeed" in kind.__name__ and not kind.__module__.startswith("deepspeed.ops")
    return is_named or kind.__module__.startswith("deepspeed.runtime")
