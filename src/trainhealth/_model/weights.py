"""What has become of a model's weights: which have gone bad, and how their norm has grown."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from .._counts import Kind
from .._text import counted
from .._values.tensors import bad_kinds, elements
from .buffers import STATISTIC_NAMES
from .modules import joined

#: No working model holds such a number.
ENORMOUS = 1e12
#: The weights' norm is taken every so many steps, and the last few are kept.
_NORM_EVERY, _NORMS_KEPT = 16, 3
#: No healthy run multiplies it by so much within those, or in all.
_SUDDEN_GROWTH, _TOTAL_GROWTH = 2, 100

_Modules = Iterable[tuple[str, nn.Module]]


class WeightCheck:
    """Finds the parameters and buffers that have gone bad. It waits for the device.

    Some values are intended: -Inf, which rules a class out, any infinity in a buffer, and what a
    tensor began with, unless training can put a NaN there. A frozen parameter may hold packed 4-bit
    numbers, whose bits read as NaN, and a buffer may stand for "no value yet".

    It goes by names, and so keeps no model alive.
    """

    def __init__(self, model: nn.Module, *, reads_all_buffers: bool = True) -> None:
        self._reads_all_buffers = reads_all_buffers
        flaws = set(self._flaws(model.named_modules()))
        parameters = dict(_named(model.named_modules(), "_parameters"))
        frozen = {name for name, weight in parameters.items() if not weight.requires_grad}
        nans = {name for name, kind in flaws if kind == "nan"} - frozen
        harmful = (name for name in nans if name in parameters or name.endswith(STATISTIC_NAMES))
        self._intended = flaws - {(name, "nan") for name in harmful}
        #: In a checkpoint that is resumed, a buffer's NaN may just as well be what killed the run.
        self.initial_nan = min(nans, default=None)

    def first_bad(self, modules: _Modules) -> str | None:
        """The name of a bad tensor in the model's named modules. Parameters come first."""
        return next((flaw[0] for flaw in self._flaws(modules) if flaw not in self._intended), None)

    def _flaws(self, modules: _Modules) -> Iterator[tuple[str, Kind]]:
        modules = list(modules)
        for name, weight in _named(modules, "_parameters"):
            yield from ((name, kind) for kind in _read(weight) if kind != "neginf")
        for name, buffer in _named(modules, "_buffers"):
            is_wanted = self._reads_all_buffers or name.endswith(STATISTIC_NAMES)
            if is_wanted and "nan" in _read(buffer):
                yield name, "nan"


def _named(modules: _Modules, table: str) -> Iterator[tuple[str, Any]]:
    """The tensors of a table, by names that stay the same when a part is compiled."""
    for name, module in modules:
        for key, tensor in getattr(module, table).items():
            if tensor is not None:
                yield joined(name, key).replace("_orig_mod.", ""), tensor


def _read(tensor: Any) -> tuple[Kind, ...]:
    """A tensor's `bad_kinds`. It may be lazy or offloaded, or left in any other state."""
    tensor = getattr(tensor, "ds_tensor", tensor)  # where ZeRO 3 keeps this rank's part
    with suppress(Exception):
        if elements(tensor).untyped_storage().nbytes():
            return bad_kinds(tensor)
    return ()


class WeightHistory:
    """The norm of the trained weights at a few past steps. Only a question waits for the device.

    Weights that have just been damaged fail first on whichever samples are hardest, and no replay
    can tell those from bad ones.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._steps = 0
        self._first: list[torch.Tensor] = []
        self._recent: deque[tuple[int, list[torch.Tensor]]] = deque(maxlen=_NORMS_KEPT)

    def note_step(self) -> None:
        if self._steps % _NORM_EVERY == 0:
            self._recent.append((self._steps, self._norms()))
            self._first = self._first or self._recent[0][1]
        self._steps += 1

    def norm(self) -> float:
        return _total(self._norms())

    def began_badly(self) -> bool:
        """Whether no update has been made, or the weights were bad before the first."""
        pairs = zip(self._first, self._weights(), strict=False)
        bad = (weight for norm, weight in pairs if not float(norm) < ENORMOUS)
        return not self._steps or any("neginf" not in bad_kinds(weight) for weight in bad)

    def has_turned_bad(self) -> bool:
        """Whether more weights are non-finite than at first, when an infinity may be a mask."""
        now, first = (
            [*map(math.isfinite, norms)].count(False) for norms in (self._norms(), self._first)
        )
        return now > first and bool(self._first)

    def growth(self, *, or_since_start: bool = False) -> str:
        """Describe a growth that no healthy run shows, or return ""."""
        if not self._recent:
            return ""
        now, (step, norms) = self._norms(), self._recent[0]
        spans = [(norms, f"in the last {counted(self._steps - step, 'step')}", _SUDDEN_GROWTH)]
        spans += [(self._first, "since the run began", _TOTAL_GROWTH)] if or_since_start else []
        for before, span, factor in spans:
            if _has_grown(before, now, factor):
                change = f"from {_total(before):.3g} to {_total(now):.3g}"
                return f"The weights' norm has grown {change} {span}."
        return ""

    def has_grown(self, factor: float) -> bool:
        """Whether the norm is more than `factor` times what it was at the last few steps."""
        return bool(self._recent) and _has_grown(self._recent[0][1], self._norms(), factor)

    def _weights(self) -> list[torch.Tensor]:
        trained = (weight for weight in self._model.parameters() if weight.requires_grad)
        return [elements(weight) for weight in trained if not nn.parameter.is_lazy(weight)]

    def _norms(self) -> list[torch.Tensor]:
        return list(torch._foreach_norm(weights)) if (weights := self._weights()) else []


def _has_grown(before: list[torch.Tensor], now: list[torch.Tensor], factor: float) -> bool:
    """A model that starts near zero grows by any factor, so a norm counts as 1 at least."""
    return _total(now) > factor * max(_total(before), 1.0)


def _total(norms: list[torch.Tensor]) -> float:
    """The norm of all parameters but those that hold an infinity, which may be intended."""
    return math.hypot(*filter(math.isfinite, map(float, norms)))
