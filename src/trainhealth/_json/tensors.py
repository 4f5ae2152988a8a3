"""Reading many tensors with few transfers. Reached only with a tensor in hand, so torch is loaded."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .objects import MAX_EXPANSION, NoJsonForm, is_instance

_BATCH_ELEMENTS = 2**20  # bounds the device memory that a batch takes


def readable(tensor: Any) -> Any:
    """A strided tensor with the same values, or a list of them. Never runs a collective."""
    torch = sys.modules["torch"]
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise NoJsonForm("this rank holds only a part; call full_tensor() on every rank first")
        tensor = tensor.to_local()
    if tensor.is_meta:
        raise NoJsonForm("a meta tensor holds no data")
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout == torch.strided:
        return tensor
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
