"""What a forward pass may change in the modules, saved so that a replay leaves no trace."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from .._model.context import OwnGenerators

#: Copying larger buffers at each step would show in its time. They are tables, not statistics.
STEP_BUFFER_LIMIT = 2**18
#: And a second copy of these might not fit in memory.
_REPLAY_BUFFER_LIMIT = 2**26
#: How many elements of all parameters together are copied to the host before replays.
_REPLAY_PARAMETER_LIMIT = 2**26


class Buffers:
    """A copy of the modules' buffers. Making it never waits for a GPU."""

    def __init__(self, modules: Iterable[nn.Module], limit: int) -> None:
        self._slots = [
            (module._buffers, key, buffer)
            for module in modules
            for key, buffer in module._buffers.items()
            if buffer is not None and _is_plain(buffer) and buffer.numel() <= limit
        ]
        # Through `.data`, since a buffer whose version changes breaks a pending backward pass.
        groups = defaultdict(list)
        for _, _, buffer in self._slots:
            groups[buffer.device, buffer.dtype].append(buffer.data)
        self._pairs = [(live, list(map(torch.empty_like, live))) for live in groups.values()]
        for live, saved in self._pairs:
            torch._foreach_copy_(saved, live)

    def restore(self) -> None:
        for live, saved in self._pairs:
            torch._foreach_copy_(live, saved)
        for slots, key, buffer in self._slots:
            # One that has changed shape is a cache, and its module remembers the new size.
            if key in slots and getattr(slots[key], "shape", None) == buffer.shape:
                slots[key] = buffer


class Parameters:
    """A copy, on the host, of the parameters that a forward pass may well change.

    Those are the small (a clamped temperature), the frozen (a momentum encoder) and the tables of
    `Embedding(max_norm=...)`. Copying all would show in the time of a short scan.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = {
            it
            for module in modules
            for it in module._parameters.values()
            if it is not None and _is_plain(it) and not it.is_meta
            if it.numel() <= STEP_BUFFER_LIMIT
            or not it.requires_grad
            or getattr(module, "max_norm", None)
        }
        plain = sorted(found, key=torch.numel)
        totals = itertools.accumulate(map(torch.numel, plain))
        self._pairs = [
            (parameter, parameter.data.to("cpu", copy=True))
            for parameter, total in zip(plain, totals, strict=True)
            if total <= _REPLAY_PARAMETER_LIMIT
        ]

    def restore(self) -> None:
        for parameter, saved in self._pairs:
            if parameter.shape == saved.shape and not parameter.is_inference():
                parameter.data.copy_(saved)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and 0 not in tensor.stride()  # an expanded constant cannot be written to
    )


class ModuleState:
    """All that a forward pass commonly changes: buffers, attributes and private generators."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # A lazy module's first forward pass cannot be undone.
        ready = [module for module in modules if not hasattr(module, "_initialize_hook")]
        tables = (table for module in ready for table in (vars(module), module._buffers))
        # TorchScript keeps its buffers in a table that is no dict, and has fixed keys.
        self._dicts = [(live, dict(live)) for live in tables if isinstance(live, dict)]
        self._buffers = Buffers(ready, _REPLAY_BUFFER_LIMIT)
        self._generators = OwnGenerators(ready)
        # Metrics add to their tensors in place, and modules collect outputs in lists.
        attributes = [it for module in ready for it in vars(module).values()]
        self._lists = [(it, list(it)) for it in attributes if type(it) is list]
        self._tensors = [
            (it.data, it.data.clone())
            for it in attributes
            if isinstance(it, torch.Tensor) and _is_plain(it) and not it.is_inference()
            if it.numel() <= STEP_BUFFER_LIMIT
        ]

    def restore(self) -> None:
        for live, saved in self._dicts:
            live.clear()
            live.update(saved)
        for items, before in self._lists:
            items[:] = before
        self._generators.restore()
        self._buffers.restore()
        for tensor, values in self._tensors:
            tensor.copy_(values)
