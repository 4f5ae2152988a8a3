"""What a forward pass may change in the modules, saved so that a replay leaves no trace."""

import itertools
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import nn

from .._batches.tree import same
from .._model.buffers import SMALL, SavedBuffers, grouped, slots_of
from .._model.context import OwnGenerators

#: How many elements of all parameters together are copied to the host before replays.
_REPLAY_PARAMETER_LIMIT = 2**26

_Pair = tuple[nn.Parameter, torch.Tensor]


class Parameters:
    """A copy, on the host, of the parameters that a forward pass may well change.

    Those are the small (a clamped temperature), the frozen (a momentum encoder) and the tables of
    `Embedding(max_norm=...)`. Copying all would show in the time of a short scan.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = {
            parameter
            for module in modules
            for parameter in module._parameters.values()
            if parameter is not None and _is_plain(parameter) and not parameter.is_meta
            if parameter.numel() <= SMALL
            or not parameter.requires_grad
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
        _put_back(self._pairs)

    def restore_frozen(self) -> None:
        """Put back the frozen ones that the first replay has changed, such as a codebook."""
        _put_back(self._changed_frozen)

    @cached_property
    def _changed_frozen(self) -> list[_Pair]:
        frozen = (pair for pair in self._pairs if not pair[0].requires_grad)
        return [(parameter, saved) for parameter, saved in frozen if not same(parameter, saved)]


def _put_back(pairs: Iterable[_Pair]) -> None:
    for parameter, saved in pairs:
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
        tables = [table for module in ready for table in (vars(module), module._buffers)]
        # Opacus counts the forward passes in an attribute of each parameter.
        weights = (weight for module in ready for weight in module._parameters.values())
        tables += [vars(weight) for weight in weights if weight is not None]
        # TorchScript keeps its buffers in a table that is no dict, and has fixed keys.
        self._dicts = [(live, dict(live)) for live in tables if isinstance(live, dict)]
        self._buffers = SavedBuffers(grouped(slots_of(ready)))
        self._generators = OwnGenerators(ready)
        # Metrics add to their tensors in place, and modules collect outputs in lists.
        attributes = [value for module in ready for value in vars(module).values()]
        self._lists = [(value, list(value)) for value in attributes if type(value) is list]
        self._tensors = [
            (value.data, value.data.clone())
            for value in attributes
            if isinstance(value, torch.Tensor) and _is_plain(value) and not value.is_inference()
            if value.numel() <= SMALL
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
