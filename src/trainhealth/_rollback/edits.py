"""Noticing what a program has done to the weights on purpose: a load, a reset, pruning.

Earlier weights would do better after those, so no trial can tell them from damage. Most raise a
tensor's version or replace the tensor, which a memory fault does not. But so do clamping and an
EMA's swap, in healthy runs and all the time. So an edit does not count if it is a habit, or if it
has left the values as they were.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from statistics import median
from typing import Any

import torch
from torch import nn

from .._batches.tree import version
from .._model.modules import ModelContents, walk
from .._values.tensors import elements, wide

#: A tensor that is edited again within so many steps is edited as a habit.
_HABIT = 10
#: A swap and its reverse leave a norm as it was, up to rounding, or up to what a habit does to it.
_TOLERANCE, _TOLERANCE_WITH_HABIT = 1e-5, 1e-2
#: No update leaves this share of a tensor exactly 0.
_PRUNED_SHARE = 0.05
#: A constraint that costs a model its level takes a weight's norm below this share.
_SHRUNK_SHARE = 0.95
#: A weight that is drawn anew has turned away without growing, while the others have hardly moved.
#: A learning rate that is far too high turns them all.
_REDRAWN_COSINE, _REDRAWN_GROWTH, _UNMOVED_COSINE = 0.5, 1.5, 0.9
_SMALLEST_REDRAWN = 32
#: Of each weight, so many initial values are kept.
_SAMPLED = 256

_Slot = tuple[nn.Module, str]


class EditWatcher:
    """Compares a model's tensors before an update with how the last update has left them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._step = 0
        self._contents: ModelContents | None = None
        self._tensors: dict[_Slot, torch.Tensor] = {}
        self._versions: list[int] = []
        #: For each tensor and number of writes, the last step before which it was edited so. A
        #: load in a loop that clamps is one write more than the habit.
        self._edited_at: defaultdict[_Slot, dict[int, int]] = defaultdict(dict)
        self._habitual: set[_Slot] = set()
        #: Those that are edited rarely, and norms as the last update has left them.
        self._rare: set[_Slot] = set()
        self._norms: dict[_Slot, torch.Tensor] = {}
        self._has_edit = False
        #: For each weight, the share of its norm that the program has left it in this trouble.
        self._kept_shares: dict[_Slot, float] = {}

    def note_update(self, *, measures_all: bool = False) -> None:
        """Take the tensors as they are now for the ones to compare with. Never waits for a GPU.

        Only with `measures_all` can a tensor's very first edit be seen to have changed nothing.
        """
        self._note_versions()
        self._has_edit = False
        if not measures_all:
            self._kept_shares.clear()
        slots = self._tensors.keys() if measures_all else self._rare & self._tensors.keys()
        self._norms = {slot: _norm(self._tensors[slot]) for slot in slots}

    def has_edit(self) -> bool:
        """Whether the program has edited the model since `note_update`. May wait for the device."""
        before, versions = self._tensors, self._versions
        if not before:
            return False
        self._step += 1
        now = before if self._is_same_model() else _tensors_of(self._model)
        if now is not before or list(map(version, before.values())) != versions:
            counts = [
                self._counts(slot, now[slot], version(tensor) - old)
                for (slot, tensor), old in zip(before.items(), versions, strict=True)
                if slot in now and (version(tensor) != old or now[slot] is not tensor)
            ]
            self._has_edit |= any(counts) or now.keys() != before.keys()
            self._note_versions()
        return self._has_edit

    def has_rare_write(self) -> bool:
        """Whether a tensor that is not edited as a habit has just been written to."""
        versions = zip(self._tensors.items(), self._versions, strict=True)
        written = {slot for (slot, tensor), old in versions if version(tensor) != old}
        return not written <= self._habitual

    def look_for_shrinking(self) -> None:
        """Measure what has been taken from each weight since the update. Waits for the device.

        That shows a clamp, a maximum norm or a decay by hand, even through `.data`.
        """
        for slot, before in self._norms.items():
            if slot[1] in slot[0]._parameters and slot in self._tensors and before > 0:
                share = float(_norm(self._tensors[slot]) / before)
                self._kept_shares[slot] = self._kept_shares.get(slot, 1.0) * share

    def is_held_down(self, weight: torch.Tensor) -> bool:
        """Whether the program has taken enough from this weight to explain that it is smaller."""
        slots = (slot for slot, share in self._kept_shares.items() if share < _SHRUNK_SHARE)
        held = (self._tensors[slot] for slot in slots if slot in self._tensors)
        return weight.data_ptr() in (tensor.data_ptr() for tensor in held)

    def _note_versions(self) -> None:
        if not self._is_same_model():
            self._contents = ModelContents(self._model, "_parameters", "_buffers")
            self._tensors = _tensors_of(self._model)
        self._versions = list(map(version, self._tensors.values()))

    def _counts(self, slot: _Slot, tensor: torch.Tensor, writes: int) -> bool:
        edited_at, is_buffer = self._edited_at[slot], slot[1] in slot[0]._buffers
        writes = 0 if is_buffer else writes  # each forward pass writes to some, from the first on
        last, edited_at[writes] = edited_at.get(writes, 0 if is_buffer else None), self._step
        if last is not None and self._step - last <= _HABIT:
            self._habitual.add(slot)
            self._rare -= {slot} if len(edited_at) == 1 else set()
            return False
        self._rare.add(slot)
        tolerance = _TOLERANCE_WITH_HABIT if slot in self._habitual else _TOLERANCE
        return not math.isclose(self._norms.get(slot, math.nan), _norm(tensor), rel_tol=tolerance)

    def _is_same_model(self) -> bool:
        return self._contents is not None and not self._contents.have_changed()


def _tensors_of(model: nn.Module) -> dict[_Slot, torch.Tensor]:
    """This rank's part of each tensor that a checkpoint would hold."""
    return {
        (module, key): getattr(tensor, "_local_tensor", tensor)
        for module in walk(model)
        for key, tensor in chain(module._parameters.items(), module._buffers.items())
        if tensor is not None
        and not nn.parameter.is_lazy(tensor)
        and key not in getattr(module, "_non_persistent_buffers_set", ())
    }


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    values = elements(tensor)
    norm: torch.Tensor = torch.linalg.vector_norm(values.to(wide(values.dtype)))
    return norm


def looks_edited(
    now: Mapping[Any, torch.Tensor], then: Mapping[Any, torch.Tensor], *, is_recent: bool
) -> bool:
    """Whether some weight has been pruned or drawn anew, which through `.data` leaves no trace.

    Unless `then` is recent, training too may have turned a weight all the way.
    """
    is_any_redrawn, others = False, []
    for key in now.keys() & then.keys():
        if now[key].ndim < 2 or now[key].shape != then[key].shape:
            continue
        new, old = now[key].float().flatten(), then[key].to(now[key].device).float().flatten()
        if ((new == 0) & (old != 0)).float().mean() > _PRUNED_SHARE:
            return True
        cosine = float(torch.cosine_similarity(new, old, dim=0).abs())
        if cosine >= _REDRAWN_COSINE:
            others.append(cosine)
        elif len(new) >= _SMALLEST_REDRAWN and new.norm() < _REDRAWN_GROWTH * old.norm():
            is_any_redrawn = True
    return is_recent and is_any_redrawn and median(others or [1]) > _UNMOVED_COSINE


def shrunk(
    now: Mapping[Any, torch.Tensor], then: Mapping[Any, torch.Tensor]
) -> dict[torch.Tensor, bool]:
    """For each weight matrix, whether it has become clearly smaller."""
    return {
        now[key]: float(_norm(now[key])) < _SHRUNK_SHARE * float(_norm(then[key]))
        for key in now.keys() & then.keys()
        if now[key].ndim > 1
    }


def sampled(weights: Mapping[Any, torch.Tensor]) -> dict[Any, torch.Tensor]:
    """A copy of the first values of each weight matrix."""
    matrices = ((key, weight) for key, weight in weights.items() if weight.ndim > 1)
    return {
        key: weight.flatten()[:_SAMPLED].to("cpu", torch.float32, copy=True)
        for key, weight in matrices
    }


def looks_reloaded(
    now: Mapping[Any, torch.Tensor],
    then: Mapping[Any, torch.Tensor],
    first: Mapping[Any, torch.Tensor],
) -> bool:
    """Whether the weights have turned half of the way back to `first`, which `sampled` gave.

    Neither training nor damage does that, but the next fold of a cross-validation does.
    """

    def turn(weights: Mapping[Any, torch.Tensor]) -> float:
        pairs = ((first.get(key), values) for key, values in sampled(weights).items())
        alike = [(old, new) for old, new in pairs if old is not None and old.shape == new.shape]
        return sum(1 - float(torch.cosine_similarity(*pair, dim=0)) for pair in alike)

    return 2 * turn(now) + _TOLERANCE < turn(then)
