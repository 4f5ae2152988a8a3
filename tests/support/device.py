"""Stand-ins for a GPU: its queue on the CPU, and its costs on meta tensors."""

import weakref
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainhealth._values.histogram import cuda


class SlowDevice:
    """While it is installed, a CPU tensor's copy lands only when the device is told to `run`.

    A caller that waits makes the device finish one copy at a time, and `waits` counts those.
    """

    def __init__(self):
        self.queue = deque()
        self.waits = 0
        self.error = None
        self.retained = deque(maxlen=100)

    def allocate(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="cpu")

    def check_usable(self):
        pass

    def retain(self, tensor):
        self.retained.append(tensor.data_ptr())

    def send(self, source, slot):
        self.queue.append((source.clone(), slot))
        return self._idle

    def run(self, copies=None):
        for _ in range(len(self.queue) if copies is None else copies):
            source, slot = self.queue.popleft()
            slot.copy_(source)

    def _idle(self):
        if self.error:
            raise self.error
        self.waits += 1
        self.run(min(1, len(self.queue)))
        return not self.queue


class Traffic(TorchDispatchMode):
    """Counts the operations that are no views, the bytes that they move, and the peak of memory."""

    def __init__(self):
        super().__init__()
        self.launches = self.bytes = self.transfers = self.peak = self._live = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        read, written = ([*filter(torch.is_tensor, tree_leaves(it))] for it in (args, result))
        if func.is_view:
            return result
        if read and (kwargs or {}).get("dtype", read[0].dtype) != read[0].dtype:
            # On a GPU, a reduction into another type first makes a copy in that type.
            assert func is torch.ops.aten._to_copy.default, func
        if func is not torch.ops.aten.empty.memory_format:
            self.launches += 1
            self.bytes += sum(tensor.nbytes for tensor in read + written)
        for tensor in () if func._schema.is_mutable else written:
            self._allocate(tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), self._allocate, -tensor.nbytes)
        return result

    def _allocate(self, size):
        self._live += size
        self.peak = max(self.peak, self._live)


def traffic_of(tensors):
    """What the histograms of meta tensors would ask of a GPU."""
    traffic, device = Traffic(), SlowDevice()

    def send(source, slot):
        traffic.transfers += 1

    device.send = send
    cuda.reduce(device, tensors)  # tables and pinned memory are made once
    traffic.transfers = 0
    with traffic:
        cuda.reduce(device, tensors)
    return traffic


def gpt2_weights(dtype):
    """The 148 parameters of GPT-2 124M, as meta tensors."""
    layer = [(768,)] * 6 + [(2304,), (3072,), (768, 2304), (768, 768), (768, 3072), (3072, 768)]
    shapes = [(50257, 768), (1024, 768), (768,), (768,), *layer * 12]
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
