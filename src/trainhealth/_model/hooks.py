"""Hooks on a user's modules that no copy, pickle or script of the model takes along."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, TypeVar

from torch.utils.hooks import RemovableHandle

from .._hooks import Handle
from .._values.tensors import eager

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The ids of our hooks on all models.
_our_hooks: set[int] = set()


def hidden_from_copies(handles: Sequence[RemovableHandle], *, is_forward: bool = False) -> Handle:
    """Hide module hooks from `deepcopy` and `pickle`, until the result removes them all.

    Forward hooks are hidden from TorchScript too. It compiles the `values` of their tables, while
    a call of the module goes by the `items`.
    """
    references = (reference for h in handles for reference in (h.hooks_dict_ref, *h.extra_dict_ref))
    tables = [table for reference in references if (table := reference()) is not None]
    _our_hooks.update(handle.id for handle in handles)
    methods: dict[str, Any] = {"__reduce_ex__": _reduce}
    if is_forward:
        methods["values"] = _values
    for table in tables:
        vars(table).update({name: MethodType(method, table) for name, method in methods.items()})

    def remove() -> None:
        for handle in handles:
            handle.remove()
            _our_hooks.discard(handle.id)
        for table in tables:
            if _our_hooks.isdisjoint(table):
                for name in methods:
                    vars(table).pop(name, None)

    return Handle(remove)


def uncompiled(hook: _Function) -> _Function:
    """As `eager` where it is called from Python. Inside a graph it is traced, with no break."""
    vars(eager(hook)).pop("_torchdynamo_disable", None)
    return hook


def _without_ours(table: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in table.items() if key not in _our_hooks}


def _reduce(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_without_ours(table).items())


def _values(table: dict[int, Any]) -> Any:
    return _without_ours(table).values()
