"""Reducing many tensors in a few operations, and bringing all the results to the host in one."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._values.tensors import wide
from .._values.transfer import TRANSPORTS, PendingValue


class Readings:
    """Collects numbers on the devices, each a quantity of a tensor or a layer, for one transfer."""

    def __init__(self) -> None:
        self.pending: PendingValue | None = None
        self._columns: list[tuple[str, list[str]]] = []
        self._vectors: list[Tensor] = []
        self._numbers: list[float] = []

    def add(self, quantity: str, numbers: Mapping[str, Tensor]) -> None:
        for group in alike(numbers):
            self._columns.append((quantity, list(group)))
            self._vectors.append(torch.stack(list(group.values())))

    def add_norms(self, quantity: str, tensors: Mapping[str, Tensor], order: float = 2) -> None:
        for group in alike(tensors):
            values = list(group.values())
            # The norm of a 16-bit tensor would be rounded, or overflow.
            dtype = torch.float32 if values[0].element_size() < 4 else None
            self._columns.append((quantity, list(group)))
            self._vectors.append(torch.stack(torch._foreach_norm(values, order, dtype=dtype)))

    def send(self) -> None:
        """Start the transfer. Only a device that has no transport is waited for."""
        vectors, self._vectors = self._vectors, []
        if not vectors:
            return
        device = next((vector.device for vector in vectors if not vector.is_cpu), vectors[0].device)
        # Never towards the host, where a copy that does not block would be read too early.
        numbers = torch.cat([vector.to(device, non_blocking=True) for vector in vectors])
        if transport := TRANSPORTS.get(device.type):
            transport.check_usable()
            self.pending = PendingValue(transport, numbers)
        else:
            self._numbers = numbers.tolist()

    def read(self) -> dict[str, dict[str, float]]:
        """The numbers by quantity and name, once they have arrived. Safe on any thread."""
        numbers = iter(self.pending.numbers().tolist() if self.pending else self._numbers)
        table: dict[str, dict[str, float]] = defaultdict(dict)
        for quantity, names in self._columns:
            table[quantity].update(zip(names, numbers, strict=False))
        return table


def alike(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Group tensors by device and dtype, as a batched operation takes them."""
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        groups[tensor.device, tensor.dtype][name] = tensor
    return list(groups.values())


class Sample(NamedTuple):
    """A choice of evenly spread elements from tensors that are `alike`.

    A tensor of at most `limit` elements is taken whole.
    """

    names: tuple[str, ...]
    strides: tuple[int, ...]
    sizes: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], limit: int) -> "Sample":
        counts = [tensor.numel() for tensor in tensors.values()]
        strides = tuple(_stride(count, limit) for count in counts)
        sizes = tuple(-(-count // stride) for count, stride in zip(counts, strides, strict=True))
        first = next(iter(tensors.values()))
        return cls(tuple(tensors), strides, sizes, first.device, first.dtype)

    def take(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Copy those elements into a vector of at least float32. A missing tensor gives zeros."""
        zero = torch.zeros((), device=self.device, dtype=self.dtype)
        parts = [
            _every(tensors[name], stride, size) if name in tensors else zero.expand(size)
            for name, stride, size in zip(self.names, self.strides, self.sizes, strict=True)
        ]
        return torch.cat(parts).to(wide(self.dtype))

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, vector.split_with_sizes(self.sizes), strict=True))


def _stride(size: int, limit: int) -> int:
    """A stride that shares no factor with the length of a row, and so visits every column."""
    stride = -(-size // limit)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _every(tensor: Tensor, stride: int, count: int) -> Tensor:
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.as_strided((count,), (stride,))
    return tensor.reshape(-1)[::stride].clone()  # so that the copy which `reshape` made is freed
