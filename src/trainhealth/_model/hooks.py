"""Hooks on a user's modules that no copy or pickle of the model takes along."""

from collections import OrderedDict
from collections.abc import Sequence
from types import MethodType
from typing import Any

from torch.utils.hooks import RemovableHandle

from .._hooks import Handle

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


def _without_our_hooks(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    items = [(key, hook) for key, hook in table.items() if key not in _our_hooks]
    return OrderedDict, (), None, None, iter(items)
