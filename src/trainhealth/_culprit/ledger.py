"""The calls of `loss_fn` since the last step, kept so that the step can be undone and replayed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .batches import cloned, mapped, tensors
from .conditions import Conditions
from .exhibit import Exhibit, version
from .modules import STEP_BUFFER_LIMIT, Buffers, devices_of, walk
from .replay import one_number

#: Bounds the memory of a long accumulation, or of a loop that never steps.
_MAX_CALLS = 64


@dataclass(slots=True)
class Call:
    exhibit: Exhibit
    conditions: Conditions
    buffers_before: Buffers


class Ledger:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._devices: tuple[str, ...] | None = None
        self._entries: list[tuple[Call, torch.Tensor]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        #: Whether `loss_fn` changes its batch in place. Assumed until a call has shown otherwise.
        self._spoils_batches: bool | None = None

    def open(self, exhibit: Exhibit) -> Call:
        """Take note of all that `loss_fn` is about to change."""
        if self._devices is None:  # only now, since the model may be moved after `Guard(...)`
            self._devices = devices_of(self._model)
        batch = exhibit.batch
        self._versions = [(tensor, version(tensor)) for tensor in tensors(batch).values()]
        # New containers in any case: `batch.pop("labels")` is common.
        kept = mapped(batch, _itself) if self._spoils_batches is False else cloned(batch)
        buffers = Buffers(walk(self._model), STEP_BUFFER_LIMIT)
        return Call(exhibit.holding(kept), Conditions.capture(self._devices), buffers)

    def close(self, call: Call, loss: torch.Tensor) -> None:
        changed = any(version(tensor) != before for tensor, before in self._versions)
        self._spoils_batches = bool(self._spoils_batches or changed)
        self._versions = []
        if not call.conditions.grad_enabled:
            return  # an evaluation, which is no part of a step
        self._entries.append((call, one_number(loss)))
        if len(self._entries) > _MAX_CALLS:
            # The first has the buffers to go back to, and the second may be the first bad one.
            del self._entries[1 if math.isfinite(self._entries[1][1]) else 2]

    def settle(self) -> list[tuple[Call, float]]:
        """The calls of the step, with their losses. Waits for the device."""
        entries, self._entries = self._entries, []
        if not entries:
            raise RuntimeError("guard.step() needs a call of guard.loss(batch) since the last step")
        return [(call, float(loss)) for call, loss in entries]


def _itself(_: object, leaf: Any) -> Any:
    return leaf
