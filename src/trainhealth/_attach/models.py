"""Finding the model that an optimizer trains. A parameter does not know its module."""

import gc
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from .._model.modules import walk
from .._model.optimizers import parameters_of
from .._values.tensors import all_finite, elements
from .options import say

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel"}
_INNER_NAMES = {
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_forward_module",
    "_original_module",
}

#: So many elements of each matrix are compared, for a cosine above this.
_COMPARED, _NEAR_COSINE = 4096, 0.5

Groups: TypeAlias = dict[tuple[nn.Module, ...], list[Optimizer]]


def all_roots() -> list[nn.Module]:
    """The modules that are part of no other. This looks at every object of the process."""
    modules = [each for each in gc.get_objects() if _is_module(each)]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def are_held(optimizers: Iterable[Optimizer], roots: Iterable[nn.Module]) -> bool:
    """Whether these modules hold all of the optimizers' parameters."""
    held = set().union(*map(_held_by, roots))
    return all(id(each) in held for optimizer in optimizers for each in parameters_of(optimizer))


def by_model(optimizers: Sequence[Optimizer], candidates: Iterable[nn.Module]) -> Groups:
    """Group optimizers by the modules that hold their parameters, if any do."""
    held = [(root, _held_by(root)) for root in candidates]
    groups: Groups = {}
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
    return " and ".join(type(_unwrapped(root)).__name__ for root in roots)


def repair_copies(roots: Iterable[nn.Module]) -> None:
    """After a rollback, give the restored weights to copies that have followed them into NaN.

    An EMA or a target network would stay NaN for good, and the script cannot name it in `also`.
    A copy is a module of the same class, or a list or dict of tensors that resemble the weights.
    """
    for model in map(_unwrapped, roots):
        weights, state = list(model.parameters()), _state_of(model)
        trained = [weight for weight in weights if weight.requires_grad]
        originals = {_shapes(each): each for each in (state, weights, trained) if each}
        sizes = set(map(len, originals)) - {1}  # one tensor may have that shape by chance
        for each in gc.get_objects():
            is_twin = type(each) is type(model) and _is_module(each)
            if is_twin and not all_finite(each.parameters()):
                copy = _state_of(each)
            elif type(each) in (list, dict, OrderedDict) and len(each) in sizes:
                copy = list(each.values() if isinstance(each, dict) else each)
            else:
                continue
            original = originals.get(_shapes(copy))
            if original and _is_spoiled(copy, original) and (is_twin or _is_near(copy, original)):
                for ours, theirs in zip(original, copy, strict=True):
                    theirs.data.copy_(ours.data)
                say(f"a copy of {type(model).__name__} was not finite, and was rolled back too.")


def _state_of(model: nn.Module) -> list[torch.Tensor]:
    return [each for each in model.state_dict().values() if isinstance(each, torch.Tensor)]


def _shapes(values: Iterable[Any]) -> tuple[torch.Size | None, ...]:
    return tuple(each.shape if issubclass(type(each), torch.Tensor) else None for each in values)


def _is_spoiled(copy: Sequence[torch.Tensor], original: Sequence[torch.Tensor]) -> bool:
    pairs = zip(copy, original, strict=True)
    return any(not all_finite([theirs]) and all_finite([ours]) for theirs, ours in pairs)


def _is_near(copy: Sequence[torch.Tensor], original: Sequence[torch.Tensor]) -> bool:
    """Whether most matrices point the same way, as an average's do and gradients' do not."""
    votes = []
    for theirs, ours in zip(copy, original, strict=True):
        if ours.ndim > 1 and ours.is_floating_point():
            one, two = (
                elements(each).flatten()[:_COMPARED].cpu().float() for each in (theirs, ours)
            )
            if (known := one.isfinite()).any():
                votes.append(torch.cosine_similarity(one[known], two[known], dim=0) > _NEAR_COSINE)
    return 2 * sum(map(bool, votes)) > len(votes)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The script's own module, inside the wrappers of DDP, FSDP, compile and Fabric."""
    while module._modules and _INNER_NAMES.issuperset(module._modules.keys()):
        module = next(module.children())
    return module


def _is_module(value: object) -> bool:
    # `isinstance` would wake lazy proxies. A module's constructor may have failed.
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def _held_by(root: nn.Module) -> set[int]:
    return {id(each) for module in walk(root) for each in module._parameters.values()}


def _is_shared(root: nn.Module) -> bool:
    return any(type(module).__name__ in _WRAPPERS for module in walk(root))
