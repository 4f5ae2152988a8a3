"""Running a model on the CPU after its device is lost.

After a device-side assert the weights cannot be read, but their shapes can. An index that is out of
range is so under any weights, so made-up ones serve to find it. On the CPU it raises at once.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .replay import Unsafe

#: Beyond this many elements, a forward pass on the CPU takes minutes and gigabytes.
_LIMIT = 2**29


@contextlib.contextmanager
def on_cpu(model: nn.Module | None) -> Iterator[None]:
    """Give the model made-up weights and buffers, and keep on the CPU what code sends elsewhere."""
    if model is None:
        raise Unsafe("no model was given")
    slots: list[tuple[Any, str, torch.Tensor]] = [
        (table, key, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]
    if sum(tensor.numel() for tensor in {tensor for _, _, tensor in slots}) > _LIMIT:
        raise Unsafe("the model is too large to run on the CPU")
    generator, made = torch.Generator().manual_seed(0), {}
    try:
        for table, key, tensor in slots:
            if tensor not in made:  # tied weights stay tied
                made[tensor] = _made_up(tensor, generator)
            table[key] = made[tensor]
        with _StayOnCpu(), torch.device("cpu"):
            yield
    finally:
        for table, key, tensor in slots:
            table[key] = tensor


def _made_up(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Matrices are small and random, scales and masks are ones, and indices are zeros."""
    values = torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    if values.is_floating_point() and values.ndim > 1:
        values.normal_(std=0.02, generator=generator)
    elif not values.is_floating_point() and values.dtype != torch.bool:
        values.zero_()
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


class _StayOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to and args[1:] and isinstance(args[1], str | int | torch.device):
            args = (args[0], "cpu", *args[2:])
        return func(*args, **kwargs)
