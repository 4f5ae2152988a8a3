"""Reading many tensors with few transfers.

Tensors of one device, dtype and shape are stacked where they are, and cross to the host together.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .kinds import MAX_EXPANSION, NoJsonForm, is_instance

_BATCH_ELEMENTS = 2**20  # bounds the device memory that a batch takes


class Unread(NamedTuple):
    """A strided tensor, fit for `read_all`."""

    tensor: Any


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def unread(tensor: Any) -> Unread | list[Any]:
    """Prepare any tensor, or split a nested one into its parts. Never runs a collective."""
    torch = sys.modules["torch"]
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        whole = tensor.device_mesh.size() == 1 or all(p.is_replicate() for p in tensor.placements)
        if not whole:
            raise NoJsonForm("this rank holds only a part; call full_tensor() on every rank first")
        tensor = tensor.to_local()
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise NoJsonForm("it holds no data")
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return Unread(tensor.dequantize())
    return Unread(tensor if tensor.layout == torch.strided else _dense(tensor))


def _dense(tensor: Any) -> Any:
    if tensor.numel() > MAX_EXPANSION:
        raise NoJsonForm(f"more than {MAX_EXPANSION:,} elements when dense")
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()  # float8 has no sparse kernels
    return tensor.to_dense()


def read_all(tensors: Sequence[Any]) -> list[Any]:
    """Each tensor's `tolist()`, or the exception that reading it raised."""
    values: list[Any] = [None] * len(tensors)
    with sys.modules["torch"].no_grad():
        for batch in _batches(tensors):
            for index, value in zip(batch, _read([tensors[i] for i in batch]), strict=True):
                values[index] = value
    return values


def _batches(tensors: Sequence[Any]) -> Iterator[list[int]]:
    """The indices of tensors that can be stacked."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[type(tensor), tensor.device, tensor.dtype, tensor.shape].append(index)
    for (*_, shape), indices in groups.items():
        size = max(1, _BATCH_ELEMENTS // max(1, shape.numel()))
        for start in range(0, len(indices), size):
            yield indices[start : start + size]


def _read(tensors: list[Any]) -> list[Any]:
    try:
        if len(tensors) == 1:
            return [tensors[0].tolist()]
        return list(sys.modules["torch"].stack(tensors).tolist())
    except Exception as error:
        if len(tensors) == 1:
            return [error]
        # A device that is out of memory cannot stack, but it can still be read.
        return [value for tensor in tensors for value in _read([tensor])]
