"""Copying small results from a GPU to the host without waiting.

A copy is queued on the current stream of the tensor's GPU, which makes it a snapshot, into a pinned
slot filled with a sentinel. The value has arrived when no word of the slot is the sentinel any
more. Any thread can see that without a CUDA call, which matters because querying an event on
another thread breaks a graph capture on the main one. For the same reason slots are pooled and
never freed: releasing pinned memory is a CUDA call too.

A device that has no memory for this, or lacks an operation, can still be read with a blocking copy.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from .._log import log
from .tensors import Unusable, explain

_Result = TypeVar("_Result")

# A signalling NaN: arithmetic never produces one, and widening from float32 leaves the low bits 0.
_SENTINEL = 0x7FF4_7EA1_74EA_17A1
_SLOTS_PER_SLAB = 128
_WORDS_PER_SLAB = 1 << 16  # fewer slots where they are large
_SPIN_SECONDS = 0.002
_POLL_SECONDS = 50e-6


class Transport:
    """Copies tensors from a CUDA device to pinned memory, on the stream that made them."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate host memory that the device can reach without making the host wait."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def check_usable(self) -> None:
        """Raise `Unusable` if work queued now would not simply run."""
        # A captured copy would write into its slot at every replay, long after the slot's reuse.
        if torch.cuda.is_current_stream_capturing():
            raise Unusable("it was logged inside a CUDA graph capture; log it after the replay")

    def retain(self, tensor: torch.Tensor) -> None:
        """Keep a tensor's memory from being reused before the work queued now has read it."""
        # The allocator assumes that only the stream which allocated a tensor ever reads it.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def send(self, source: torch.Tensor, slot: torch.Tensor) -> Callable[[], bool]:
        """Queue a copy. Its result says if the queue is empty, or raises the device's error."""
        slot.copy_(source, non_blocking=True)
        return torch.cuda.current_stream(source.device).query


#: By device type. Tensors on any other device are read with a blocking copy.
TRANSPORTS: dict[str, Transport] = {"cuda": Transport()}


class _Slot(NamedTuple):
    tensor: torch.Tensor
    bits: NDArray[np.int64]


_free: defaultdict[int, list[_Slot]] = defaultdict(list)
_retired: list[object] = []
_warned_of: set[Transport] = set()


def _forget_pool() -> None:
    """Start a new pool in a forked child, which must neither read nor free the pinned pages."""
    global _free
    _retired.append(_free)
    _free = defaultdict(list)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


def _take_slot(transport: Transport, words: int) -> _Slot:
    """A slot of at least `words`. Sizes are powers of two, so that the pools stay few."""
    words = 1 << (words - 1).bit_length()
    free = _free[words]
    while True:
        try:
            return free.pop()
        except IndexError:
            # A slab made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                slots = min(_SLOTS_PER_SLAB, max(1, _WORDS_PER_SLAB // words))
                slab = transport.allocate((slots, words), torch.float64)
                bits = slab.numpy().view(np.int64)
                bits.fill(_SENTINEL)
                free.extend(map(_Slot, slab.unbind(), bits))


class PendingValue:
    """float64 numbers that a device will deliver."""

    __slots__ = ("_bits", "_idle", "_pool", "_settled", "_slot")

    def __init__(self, transport: Transport, source: torch.Tensor) -> None:
        """Start copying `source`, a detached tensor of any real dtype."""
        self._settled = False
        self._pool: object = None
        transport.retain(source)
        # `copy_` would apply a lazy negation on the host, before the numbers have arrived.
        numbers = source.reshape(-1).to(torch.float64).resolve_neg()
        words = numbers.numel()
        self._slot = target, self._bits = _take_slot(transport, words)
        if len(self._bits) > words:
            target, self._bits = target[:words], self._bits[:words]
        self._idle = transport.send(numbers, target)
        self._pool = _free  # only now, or each copy that is refused would retire a slot for good

    def ready(self) -> bool:
        """Whether the numbers have arrived. Safe on any thread."""
        if not self._settled and self._pool is _free:
            bits = self._bits
            self._settled = bool(bits[0] != _SENTINEL and (len(bits) == 1 or _SENTINEL not in bits))
        return self._settled

    def wait(self, deadline: float | None = None, *, ask_device: bool = True) -> None:
        """Block until `ready`, though not for work queued later.

        Raises if the numbers will not arrive by `deadline` on the monotonic clock. Asking the
        device brings out its failure, as its own error, but is only for the caller's thread.
        """
        spin_until = time.monotonic() + _SPIN_SECONDS
        while not self.ready():
            if self._pool is not _free:
                raise RuntimeError("a GPU value logged before a fork cannot be read after it")
            if ask_device and self._idle():
                self._settled = True  # even a value that happens to equal the sentinel
            elif deadline is not None and time.monotonic() > deadline:
                raise TimeoutError("the device did not finish in time")
            elif time.monotonic() > spin_until:
                time.sleep(_POLL_SECONDS)

    def numbers(self, start: int = 0, stop: int | None = None) -> NDArray[np.float64]:
        """A copy of the numbers, or of a range of them, once `ready`."""
        return self._bits[start:stop].view(np.float64).copy()

    def __float__(self) -> float:
        """The first number, once `ready`."""
        return float(self._bits.view(np.float64)[0])

    def __del__(self) -> None:
        if self._pool is None:
            return
        if self._pool is _free and self.ready():
            self._bits.fill(_SENTINEL)
            _free[len(self._slot.bits)].append(self._slot)
        else:
            _retired.append(self._slot)  # the copy may still land, so the slot cannot be reused


def without_waiting(
    tensor: torch.Tensor,
    queue: Callable[[Transport], _Result],
    read: Callable[[], _Result],
) -> _Result:
    """`queue` work for the tensor's device. If it has no transport, or that fails, `read` it now.

    A device that cannot be read either has failed for good, and the error of `read` is raised.
    """
    transport = TRANSPORTS.get(tensor.device.type)
    if transport is None:
        return read()
    transport.check_usable()
    try:
        return queue(transport)
    except Exception as error:
        reason = explain(error)
    result = read()  # only now, as the error's traceback held on to the device's memory
    if transport not in _warned_of:
        _warned_of.add(transport)
        log.warning(
            "A value could not be processed on %s, because %s. Such values are copied to the CPU "
            "instead: none is lost, but logging them waits for the device.",
            tensor.device,
            reason,
        )
    return result


def read_number(tensor: torch.Tensor) -> float | PendingValue:
    """Snapshot a detached, strided tensor of one element."""
    if tensor.device.type not in TRANSPORTS:
        return float(tensor.item())
    queue: Callable[[Transport], float | PendingValue] = partial(PendingValue, source=tensor)
    return without_waiting(tensor, queue, lambda: float(tensor.item()))
