"""Faults that keep layers from learning. Each is reported once, however many layers have it.

A fault is a condition that has held in several measurements in a row. What healthy models do that
looks like one is ruled out first: see `_symptoms`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .detection import Detection
from .layer_figures import Fault, LayerFigures, ModelFigures
from .layer_wording import Evidence, describe, describe_bad_statistics


class _Patience(NamedTuple):
    """How long a symptom must last to be a fault."""

    measurements: int
    steps: int


#: The steps let a chain of layers that start from 0, as LoRA's do, get going.
_USUAL = _Patience(3, 8)
#: For a symptom that already compares two measurements.
_COMPARED = _Patience(2, 4)
#: For a rate of 0 that a scheduler may yet raise.
_SCHEDULED = _Patience(3, 99)
#: For a layer that is not meant to learn in every step, such as an expert.
_OCCASIONAL = _Patience(20, 2000)

#: For experts, most of which get no token. A balancing loss brings them back sooner.
_COLLAPSED = _Patience(5, 200)

_DEAD_SHARE = 0.9
_MIN_UNITS = 8
#: If more of a layer's live units than this are new in a measurement, the others may wake as well.
_NEW_SHARE = 0.01
_LOST_SHARE = 0.75
#: Below this part of its peak, a rate is in its decay, where updates are meant to fade.
_DECAYED = 0.5


def has_dead_units(layer: LayerFigures) -> bool:
    dead, units = layer.dead_units or (0, 0)
    return units >= _MIN_UNITS and dead >= _DEAD_SHARE * units


@dataclass(slots=True)
class _Past:
    """One layer's history."""

    last: LayerFigures | None = None
    peak_rate: float = 0.0
    has_moved: bool = False
    has_had_gradient: bool = False
    #: Whether it has gone without a gradient, and then had one.
    is_occasional: bool = False
    #: The last step by which it had a gradient, and the measurements since then.
    used_at: int = 0
    idle_measurements: int = 0
    #: The first step and the number of the measurements in a row with each symptom.
    streaks: dict[Fault, tuple[int, int]] = field(default_factory=dict)

    def take(self, layer: LayerFigures, step: int) -> None:
        last = self.last
        has_gradient = not layer.is_silent
        if layer.grad_norm is None:  # an optimizer moves no weight that has no gradient
            has_gradient = layer.has_moved
        elif last and last.second_moment is not None and layer.second_moment is not None:
            has_gradient |= layer.second_moment > last.second_moment
        was_silent = last is not None and last.is_silent and self.has_had_gradient
        self.is_occasional |= has_gradient and (was_silent or layer.is_silent)
        self.has_had_gradient |= has_gradient
        self.used_at = step if has_gradient or last is None else self.used_at
        self.idle_measurements = 0 if has_gradient else self.idle_measurements + 1
        self.has_moved |= layer.has_moved
        self.peak_rate = max(self.peak_rate, layer.learning_rate or 0.0)
        if has_gradient and layer.is_silent:
            self.streaks.pop("no gradient", None)
            self.streaks.pop("dead", None)

    def is_starved(self, step: int) -> bool:
        return (
            self.idle_measurements >= _COLLAPSED.measurements
            and step - self.used_at >= _COLLAPSED.steps
        )


class FaultDetector:
    """Keeps each layer's past, and counts the measurements for which its symptoms have lasted."""

    def __init__(self) -> None:
        self._pasts: dict[str, _Past] = {}
        self._told: set[str] = set()

    def forget(self) -> None:
        """Drop the layers' history after a load. No fault is reported twice."""
        self._pasts.clear()

    def observe(self, figures: ModelFigures) -> list[Detection]:
        layers, step = figures.layers, figures.step
        # Once weights or gradients are not finite, the watchdog reports that.
        if not all(math.isfinite(layer.weight_norm + (layer.grad_norm or 0.0)) for layer in layers):
            return []
        pasts = [self._pasts.setdefault(layer.name, _Past()) for layer in layers]
        for layer, past in zip(layers, pasts, strict=True):
            past.take(layer, step)
        model = _Model(layers, has_moved=any(past.has_moved for past in pasts))
        sick: dict[Fault, list[LayerFigures]] = {}
        since: dict[Fault, int] = {}
        if starved := _starved_experts(layers, pasts, step):
            sick["routing"] = [layer for layer in layers if layer.name in starved]
            since["routing"] = max(starved.values())
        for layer, past in zip(layers, pasts, strict=True):
            earlier, past.streaks = past.streaks, {}
            for fault, patience in () if layer.name in starved else _symptoms(layer, past, model):
                first, measurements = earlier.get(fault, (step, 0))
                past.streaks[fault] = first, measurements + 1
                if measurements + 1 >= patience.measurements and step - first >= patience.steps:
                    since[fault] = min(first, since.get(fault, first))
                if patience is not _OCCASIONAL or fault in since:
                    sick.setdefault(fault, []).append(layer)
            past.last = layer
        found = []
        for fault, first in since.items():
            if self._is_news(fault):
                evidence = Evidence(sick[fault], first, model.has_moved, model.is_silent)
                name, message = describe(fault, evidence)
                found.append(Detection("layer", name, first, step, message))
        if figures.bad_statistics and self._is_news("bad statistics"):
            message = describe_bad_statistics(figures.bad_statistics, step)
            found.append(Detection("layer", figures.bad_statistics[0], step, step, message))
        return found

    def _is_news(self, fault: str) -> bool:
        is_news = fault not in self._told
        self._told.add(fault)
        return is_news


class _Model:
    """What a layer's symptoms depend on, besides the layer."""

    def __init__(self, layers: Sequence[LayerFigures], *, has_moved: bool) -> None:
        self.layers = layers
        self.has_moved = has_moved
        self.is_silent = all(layer.is_silent for layer in layers)
        heard = [index for index, layer in enumerate(layers) if not layer.is_silent]
        #: The layers before the first that has a gradient: a cut or a dead layer silences those.
        self.cut_off = {layer.name for layer in layers[: heard[0] if heard else len(layers)]}
        self.active_branches = {layers[index].branch for index in heard}


def _starved_experts(
    layers: Sequence[LayerFigures], pasts: Sequence[_Past], step: int
) -> dict[str, int]:
    """The layers of experts that their router has given up, with the step of their last token."""
    # The members of a list are experts by their name, or by a router beside the list.
    parts = (layer.name.rpartition(".") for layer in layers)
    routed = {parent for parent, _, name in parts if name in ("gate", "router", "gating")}
    lists: dict[str, dict[str, list[tuple[str, _Past]]]] = {}
    for layer, past in zip(layers, pasts, strict=True):
        holder = (layer.branch or "").rpartition(".")[0]
        if layer.branch and (layer.is_expert or holder.rpartition(".")[0] in routed):
            lists.setdefault(holder, {}).setdefault(layer.branch, []).append((layer.name, past))
    starved: dict[str, int] = {}
    for experts in (members.values() for members in lists.values()):
        busy = sum(any(not past.idle_measurements for _, past in expert) for expert in experts)
        idle = [expert for expert in experts if all(past.is_starved(step) for _, past in expert)]
        # With few tokens in a batch, a sound router too uses few experts, but others each time.
        if len(idle) >= len(experts) - len(idle) and 0 < len(experts) - len(idle) <= 2 * busy:
            starved |= {name: past.used_at for expert in idle for name, past in expert}
    return starved


def _symptoms(layer: LayerFigures, past: _Past, model: _Model) -> Iterator[tuple[Fault, _Patience]]:
    rate = layer.learning_rate
    if layer.left_out and past.last:  # only a second measurement can tell that nobody else moves it
        yield "no optimizer", _COMPARED
    if layer.kept_gradient and (rate is not None or layer.has_moved):  # else that is the fault
        yield "not zeroed", _COMPARED
    if layer.grad_norm is None:
        # With no optimizer either it is as good as frozen. If it has learned, its phase is over.
        is_expected = rate is None or (
            past.has_had_gradient and not (layer.was_called or layer.was_checkpointed)
        )
        # Every BERT comes with a pooler, and most tasks ignore it.
        is_expected |= "pooler" in layer.name and layer.name not in model.cut_off
        if not is_expected and not layer.has_moved:
            yield "no gradient", _patience_for(layer, past, model)
    elif _is_dead(layer, past, model):
        yield "dead", _patience_for(layer, past, model)
    elif layer.lost_updates and layer.lost_updates[1] >= _LOST_SHARE and rate:
        is_rising = past.last is None or rate > (past.last.learning_rate or 0.0)
        if not is_rising and rate >= _DECAYED * past.peak_rate:
            yield "rounding", _USUAL
    elif not model.has_moved and not layer.left_out and not layer.has_zero_gradient:
        yield "no movement", _SCHEDULED if layer.is_scheduled else _USUAL


def _is_dead(layer: LayerFigures, past: _Past, model: _Model) -> bool:
    if layer.learning_rate == 0:  # what starts from 0 stays there
        return False
    if not layer.has_zero_gradient:
        # A loss may well use only a few of the model's outputs.
        return (
            has_dead_units(layer) and not _is_sparse(layer, past) and layer is not model.layers[-1]
        )
    # So may a loss come down to exactly 0, and take all gradients with it.
    return not (model.is_silent and past.has_had_gradient) or layer.is_never_positive


def _is_sparse(layer: LayerFigures, past: _Past) -> bool:
    """Whether its live units change: a few tokens reach 3% of T5's, and the next few others."""
    if not (layer.dead_units and past.last and past.last.dead_units):
        return False
    (dead, units), (dead_before, _) = layer.dead_units, past.last.dead_units
    return dead_before - dead > _NEW_SHARE * (units - dead)


def _patience_for(layer: LayerFigures, past: _Past, model: _Model) -> _Patience:
    if layer.was_checkpointed and layer.grad_norm is None:
        return _USUAL
    if past.is_occasional or layer.is_expert:
        return _OCCASIONAL
    if layer.branch is None or layer.branch in model.active_branches or model.is_silent:
        return _USUAL
    # A whole member of a list is silent. Is it one of several choices, or a link in a chain?
    is_cut_off = layer.name in model.cut_off and layer.was_called is not False
    is_detached = layer.grad_norm is None and layer.was_called
    return _USUAL if is_cut_off or is_detached or layer.is_never_positive else _OCCASIONAL
