"""Hooks on a user's modules that no copy or pickle of the model takes along."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from .._hooks import Handle
from .._values.tensors import eager
from .modules import walk

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The ids of our hooks on all models.
_our_hooks: set[int] = set()


def hidden_from_copies(handles: Sequence[RemovableHandle]) -> Handle:
    """Keep module hooks out of `deepcopy` and `pickle`, until the result removes them all."""
    references = (it for h in handles for it in (h.hooks_dict_ref, *h.extra_dict_ref))
    tables = [table for it in references if (table := it()) is not None]
    _our_hooks.update(handle.id for handle in handles)
    for table in tables:  # both look for this on the instance
        vars(table)["__reduce_ex__"] = MethodType(_without_our_hooks, table)

    def remove() -> None:
        for handle in handles:
            handle.remove()
            _our_hooks.discard(handle.id)
        for table in tables:
            if _our_hooks.isdisjoint(table):
                vars(table).pop("__reduce_ex__", None)

    return Handle(remove)


@contextmanager
def forward_hooks_lifted(model: nn.Module) -> Iterator[None]:
    """Take our forward hooks off for a while. TorchScript would try to compile them."""
    tables = [
        table for each in walk(model) for table in (each._forward_pre_hooks, each._forward_hooks)
    ]
    saved = [(table, dict(table)) for table in tables if not _our_hooks.isdisjoint(table)]
    for table, hooks in saved:
        for key in _our_hooks & hooks.keys():
            table.pop(key, None)
    try:
        yield
    finally:
        for table, hooks in saved:
            table.clear()
            table.update(hooks)


def uncompiled(hook: _Function) -> _Function:
    """As `eager` where it is called from Python. Inside a graph it is traced, with no break."""
    vars(eager(hook)).pop("_torchdynamo_disable", None)
    return hook


def _without_our_hooks(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    items = [(key, hook) for key, hook in table.items() if key not in _our_hooks]
    return OrderedDict, (), None, None, iter(items)
