"""Finding the model that an optimizer trains. A parameter does not know its module."""

import gc
from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from .._model.modules import walk

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel"}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def by_model(optimizers: Sequence[Optimizer]) -> dict[tuple[nn.Module, ...], list[Optimizer]]:
    """The optimizers, by the outermost modules that hold their parameters, if any do.

    It looks at every object of the process, and so is for the beginning of a run alone.
    """
    modules = [each for each in gc.get_objects() if _is_module(each)]
    children = {id(child) for module in modules for child in module._modules.values()}
    held = [(root, _held_by(root)) for root in modules if id(root) not in children]
    groups: dict[tuple[nn.Module, ...], list[Optimizer]] = {}
    for optimizer in optimizers:
        wanted, roots = set(map(id, parameters_of(optimizer))), []
        while holders := [(root, ids) for root, ids in held if ids & wanted]:
            # Of an EMA's wrapper and DDP's around one model, the second is the one that trains.
            root, ids = max(
                holders,
                key=lambda pair: (len(pair[1] & wanted), _is_shared(pair[0]), -len(pair[1])),
            )
            wanted -= ids
            roots.append(root)
        groups.setdefault(tuple(roots), []).append(optimizer)
    return groups


def name_of(roots: Iterable[nn.Module]) -> str:
    """Name a model by the script's own classes, without DDP's or compile's wrapper."""
    names = []
    for module in roots:
        while module._modules.keys() in ({"module"}, {"_orig_mod"}, {"_fsdp_wrapped_module"}):
            (module,) = module.children()
        names.append(type(module).__name__)
    return " and ".join(names)


def _is_module(value: object) -> bool:
    # `isinstance` would wake lazy proxies. A module's constructor may have failed.
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def _held_by(root: nn.Module) -> set[int]:
    return {id(each) for module in walk(root) for each in module._parameters.values()}


def _is_shared(root: nn.Module) -> bool:
    return any(type(module).__name__ in _WRAPPERS for module in walk(root))
