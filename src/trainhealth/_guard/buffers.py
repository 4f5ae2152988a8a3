"""A model's buffers as a step found them, such as BatchNorm's statistics.

Those of one device and dtype are one flat tensor, so that any number of them costs a few kernels.
Only `turned_bad` waits for a GPU.
"""

import math
from collections import defaultdict
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from .._diagnose.module_state import STEP_BUFFER_LIMIT
from .._model.modules import walk

_flatten: Any = torch._utils._flatten_dense_tensors
_unflatten: Any = torch._utils._unflatten_dense_tensors


class BufferSlot(NamedTuple):
    module: nn.Module
    key: str
    buffer: torch.Tensor
    size: int

    def present(self) -> torch.Tensor | None:
        """What the slot holds now, unless that has changed its form, as a cache does."""
        table, old = vars(self.module)["_buffers"], self.buffer
        new = table[self.key] if self.key in table else None  # noqa: SIM401 (TorchScript has no get)
        if new is None or new.numel() != self.size:
            return None
        if new is old:
            return new
        is_alike = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
        return new if is_alike and _is_covered(new) else None


class _Group(NamedTuple):
    slots: list[BufferSlot]
    saved: torch.Tensor

    def live(self) -> list[torch.Tensor]:
        """For a buffer that is gone, its saved copy stands in."""
        live, start = [], 0
        for slot in self.slots:
            now, end = slot.present(), start + slot.size
            live.append(self.saved[start:end] if now is None else now)
            start = end
        return live


class SavedBuffers:
    """A copy of the small buffers, which tells whether one has turned bad, and puts them back."""

    def __init__(self, layout: list[list[BufferSlot]]) -> None:
        self._groups = [_Group(it, _flat([slot.buffer for slot in it])) for it in layout]
        self._turned: list[tuple[_Group, torch.Tensor]] = []

    def compare(self) -> list[torch.Tensor]:
        """For each group, whether an element that was finite is so no longer."""
        self._turned = [
            (it, (it.saved.abs() < math.inf) > (_flat(it.live()).abs() < math.inf))
            for it in self._groups
            if it.saved.is_floating_point()
        ]
        return [mask.any() for _, mask in self._turned]

    def turned_bad(self) -> list[BufferSlot]:
        """The buffers in which `compare` found such an element."""
        return [
            slot
            for group, mask in self._turned
            for slot, part in zip(
                group.slots, mask.cpu().split([it.size for it in group.slots]), strict=True
            )
            if part.any()
        ]

    def restore(self, only_if: torch.Tensor | None = None) -> None:
        for group in self._groups:
            # Through `.data`: a buffer whose version changes breaks a pending backward pass.
            live = [it.data for it in group.live()]
            wanted = saved = group.saved
            if only_if is not None:
                wanted = saved.where(only_if.to(saved.device, non_blocking=True), _flat(live))
            torch._foreach_copy_(live, _unflatten(wanted, live))


class BufferSaver:
    """Sorts a model's buffers into groups, and does so again only when they are others."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._buffers_seen: list[torch.Tensor | None] = []
        self._layout: list[list[BufferSlot]] = []

    def save(self) -> SavedBuffers:
        modules = [it for it in walk(self._model) if vars(it)["_buffers"]]
        buffers = [buffer for it in modules for buffer in vars(it)["_buffers"].values()]
        is_same = len(buffers) == len(self._buffers_seen) and all(
            map(is_, buffers, self._buffers_seen)
        )
        if is_same and all(it.buffer.numel() == it.size for slots in self._layout for it in slots):
            return SavedBuffers(self._layout)
        groups = defaultdict(list)
        for module in modules:
            for key, buffer in vars(module)["_buffers"].items():
                if buffer is not None and _is_covered(buffer):
                    slot = BufferSlot(module, key, buffer, buffer.numel())
                    groups[buffer.device, buffer.dtype].append(slot)
        # A lazy module's buffer stays the same object when it gets its shape.
        self._buffers_seen = [] if any(map(nn.parameter.is_lazy, buffers)) else buffers
        self._layout = list(groups.values())
        return SavedBuffers(self._layout)


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        flat: torch.Tensor = _flatten(tensors)
        return flat.clone() if len(tensors) == 1 else flat  # of one tensor it is a view


def _is_covered(buffer: torch.Tensor) -> bool:
    return (
        type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and 0 < buffer.numel() <= STEP_BUFFER_LIMIT
        and not (buffer.is_meta or buffer.is_quantized or buffer.is_inference())
        and (buffer.element_size() > 1 or not buffer.is_floating_point())  # float8 has few kernels
        and 0 not in buffer.stride()  # an expanded constant cannot be written to
    )
