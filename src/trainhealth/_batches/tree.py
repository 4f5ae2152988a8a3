"""Batches as trees: nested lists, tuples, mappings and plain objects, with arrays at the leaves."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from .._text import printable
from .._values.tensors import bad_kinds

Path: TypeAlias = tuple[Any, ...]

ARRAYS = (torch.Tensor, np.ndarray)
_SCALARS = (int, float, str, bytes, type(None))
#: A longer list of scalars, such as token ids, is one leaf: walking it at each step would be slow.
_SHORT_LIST = 16


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, or None for a leaf."""
    if isinstance(node, ARRAYS + _SCALARS):
        return None
    if isinstance(node, dict | UserDict):
        return dict(node)
    if _is_pyg_data(node):
        return dict(node.items())
    if isinstance(node, list | tuple):
        is_flat = len(node) > _SHORT_LIST and all(isinstance(node[i], _SCALARS) for i in (0, -1))
        return None if is_flat else dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    attributes = getattr(node, "__dict__", {})
    holds_arrays = any(isinstance(value, ARRAYS) for value in attributes.values())
    return dict(attributes) if holds_arrays and not callable(node) else None


def _is_pyg_data(node: Any) -> bool:
    """Whether it is a PyTorch Geometric batch, which works as a mapping."""
    module = sys.modules.get("torch_geometric.data")
    return isinstance(node, getattr(module, "Data", ()))


def with_children(node: Any, parts: dict[Any, Any]) -> Any:
    """A container like `node` that holds `parts` instead."""
    if isinstance(node, list | tuple):
        return getattr(type(node), "_make", type(node))(list(parts.values()))
    twin = copy.copy(node)
    for key, part in parts.items():
        if isinstance(twin, dict | UserDict) or _is_pyg_data(twin):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)  # a dataclass may be frozen
    return twin


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. An empty container counts as one."""
    if parts := children(node):
        for key, part in parts.items():
            yield from leaves(part, (*path, key))
    else:
        yield path, node


def tensors(node: Any) -> dict[Path, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(node) if isinstance(leaf, torch.Tensor)}


def versions(node: Any) -> list[tuple[torch.Tensor, int]]:
    """The tensors with their versions. Faster than `tensors`, since it makes no paths."""
    if isinstance(node, torch.Tensor):
        return [(node, version(node))]
    is_short_list = type(node) in (list, tuple) and len(node) <= _SHORT_LIST
    parts = node if is_short_list else (children(node) or {}).values()
    return [pair for part in parts for pair in versions(part)]


def are_unchanged(versioned: Iterable[tuple[torch.Tensor, int]]) -> bool:
    return all(version(tensor) == before for tensor, before in versioned)


def mapped(node: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Rebuild a tree with `change` applied to each leaf."""
    parts = children(node)
    if parts is None:
        return change(path, node)
    return with_children(node, {k: mapped(v, change, (*path, k)) for k, v in parts.items()})


def cloned(node: Any) -> Any:
    """A copy that shares no array and no autograd graph with `node`."""

    def clone(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            twin = leaf.detach().clone()
            return twin.requires_grad_() if leaf.requires_grad and leaf.is_leaf else twin
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf

    return mapped(node, clone)


def moved(node: Any, device: Any) -> Any:
    return mapped(node, lambda _, leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf)


def placed_like(node: Any, template: Any) -> Any:
    """`node` with the devices and dtypes that `template` has at the same paths."""
    models = tensors(template)

    def place(path: Path, leaf: Any) -> Any:
        return leaf.to(models[path]) if path in models and isinstance(leaf, torch.Tensor) else leaf

    return mapped(node, place)


def same(first: Any, second: Any) -> bool:
    """Whether two trees hold equal values, whatever their devices. NaN equals NaN."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(_equal(ours[p], theirs[p]) for p in ours)


def _equal(first: Any, second: Any) -> bool:
    try:
        if isinstance(first, torch.Tensor):
            first, second = first.to_dense(), second.to(first).to_dense()
        if getattr(first, "shape", None) != getattr(second, "shape", None):
            return False
        equal = (first == second) | ((first != first) & (second != second))
        return bool(equal if isinstance(equal, bool) else equal.all())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def row_count(batch: Any) -> int | None:
    """The length that all arrays share, or else all `sample_lists` and the arrays beside them."""
    if (count := _shared_length(batch)) is not None:
        return count
    for size in {len(items) for path, items in _lists(batch) if path}:
        lists = sample_lists(batch, size)
        beside = (
            leaf for path, leaf in leaves(batch) if _has_rows(leaf) and not _is_in(path, lists)
        )
        if any(map(tensors, lists.values())) and all(len(leaf) == size for leaf in beside):
            return size
    return None


def _shared_length(batch: Any) -> int | None:
    lengths = {len(leaf) for _, leaf in leaves(batch) if _has_rows(leaf)}
    return lengths.pop() if len(lengths) == 1 else None


def sample_lists(batch: Any, size: int) -> dict[Path, Sequence[Any]]:
    """The lists that have one item for each sample, as the images of a detection model have.

    `[inputs, targets]` for two samples has that length too, but is stacked, or its items differ.
    """
    is_stacked, found = _shared_length(batch) == size, dict[Path, Sequence[Any]]()
    for path, items in _lists(batch):
        if len(items) == size and not _is_in(path, found):
            forms = {_form(item) for item in items if item is not None}
            if len(forms) <= 1 and not (is_stacked and any(forms)):
                found[path] = items
    return found


def _lists(node: Any, path: Path = ()) -> Iterator[tuple[Path, Sequence[Any]]]:
    """Every list and tuple with its path, the outer ones first."""
    if type(node) in (list, tuple):
        yield path, node
    for key, part in (children(node) or {}).items():
        yield from _lists(part, (*path, key))


def _form(item: Any) -> tuple[Any, ...]:
    return next(((leaf.ndim, leaf.dtype) for _, leaf in leaves(item) if _has_rows(leaf)), ())


def _is_in(path: Path, lists: Iterable[Path]) -> bool:
    return any(path[: len(prefix)] == prefix for prefix in lists)


def with_rows(batch: Any, size: int | None = None) -> dict[Path, torch.Tensor]:
    """The tensors that have rows, or that have one for each of `size` samples."""
    lists = sample_lists(batch, size) if size else {}
    found = ((path, tensor) for path, tensor in tensors(batch).items() if not _is_in(path, lists))
    return {
        path: tensor for path, tensor in found if _has_rows(tensor) and size in (None, len(tensor))
    }


def nonfinite_rows(batch: Any, size: int | None = None) -> dict[Path, list[int]]:
    """For each such tensor or list of samples that holds NaN or Inf, the rows that do."""
    found = {
        path: (~field.isfinite()).reshape(len(field), -1).any(dim=1).nonzero().flatten().tolist()
        for path, field in with_rows(batch, size).items()
        if bad_kinds(field)
    }
    for path, items in (sample_lists(batch, size) if size else {}).items():
        if rows := [
            n for n, item in enumerate(items) if any(map(bad_kinds, tensors(item).values()))
        ]:
            found[path] = rows
    return found


def row_of(batch: Any, row: int, size: int) -> Any:
    """One sample, as it was before it was stacked."""
    return _with_fields(batch, size, lambda field: field[row])


def take_rows(batch: Any, rows: Sequence[int], size: int) -> Any:
    """The given rows of every array and list that has `size` of them. The rest stays as it is."""

    def take(field: Any) -> Any:
        return field[list(rows)] if _has_rows(field) else type(field)(field[row] for row in rows)

    return _with_fields(batch, size, take)


def _with_fields(batch: Any, size: int, change: Callable[[Any], Any]) -> Any:
    lists = sample_lists(batch, size)

    def visit(node: Any, path: Path) -> Any:
        if path in lists or (_has_rows(node) and len(node) == size):
            return change(node)
        if (parts := children(node)) is None:
            return node
        return with_children(node, {key: visit(part, (*path, key)) for key, part in parts.items()})

    return visit(batch, ())


def _has_rows(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.layout == torch.strided and not leaf.is_nested and leaf.ndim > 0
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0


def version(tensor: torch.Tensor) -> int:
    """A count that rises when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def spelled(root: str, path: Path) -> str:
    """A path as code: `batch['audio'][0]`."""
    return printable(root + "".join(f"[{key!r}]" for key in path))
