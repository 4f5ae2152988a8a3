"""Layers whose update ratio, weights or activations run away.

A figure has *moved* when it is many times its own recent level, and large in itself. That is no
alert, since all layers move together in a warm-up, but the first to move is named if the loss then
diverges. It *runs away* when it has also left the other layers behind, twice in a row.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median, median_low
from typing import NamedTuple

from .._text import listed, quoted
from .detection import Detection
from .layer_figures import LayerFigures, ModelFigures


class _Statistic(NamedTuple):
    """A figure that may run away, with its thresholds."""

    label: str
    read: Callable[[LayerFigures], float | None]
    #: Below this it is harmless, however it has risen.
    floor: float
    #: How many times the other layers' median it must be.
    lead: float


_UPDATES = _Statistic("update ratio", lambda layer: layer.update_ratio, 0.02, 10)
_WEIGHTS = _Statistic(
    "weight size", lambda layer: layer.weight_norm / math.sqrt(layer.size), 1.0, 3
)
_OUTPUTS = _Statistic("largest activation", lambda layer: layer.max_activation, 100.0, 10)
#: A cause comes before its effect.
_STATISTICS = (_UPDATES, _WEIGHTS, _OUTPUTS)

#: A figure's level is its median over this many steps, so slow growth is no movement.
_WINDOW = 500
_MIN_MEASUREMENTS = 2
_MIN_SPACING = 5
#: Times its level: where a figure has moved, and where its movement began and is over.
_MOVED, _SETTLED = 10.0, 2.0
#: How many times the other layers' rise a runaway's must be.
_FASTER = 3.0
#: Weights of this size were initialized to 0, or nearly, and are meant to grow.
_NEARLY_ZERO = 1e-3

_Values = Mapping[_Statistic, Mapping[str, float]]


@dataclass(slots=True)
class _Movement:
    """A figure of one layer that is far above its level."""

    layer: str
    statistic: _Statistic
    since: int
    level: float
    value: float
    #: The measurements in a row in which it has left the others behind, and their median then.
    measurements_ahead: int = 0
    others: float = 0.0
    has_run_away: bool = False

    @property
    def text(self) -> str:
        return f"{self.statistic.label} {float(f'{self.value / self.level:.2g}'):,.0f}x"

    def rank(self) -> tuple[bool, int, int, float]:
        """A sort key: those that lead the other layers first, then the likeliest cause."""
        is_ahead = self.measurements_ahead > 0 or self.has_run_away
        return not is_ahead, self.since, _STATISTICS.index(self.statistic), -self.value / self.level


class RunawayDetector:
    """Says which layer has moved first, whenever that changes, and alerts once on a runaway.

    Only the alert has a message. A detection without a `movement` says that a layer has settled.
    """

    def __init__(self) -> None:
        self._history: deque[tuple[int, _Values]] = deque()
        self._movements: dict[tuple[str, _Statistic], _Movement] = {}
        self._first: _Movement | None = None
        self._has_alerted = False

    @property
    def wants_confirmation(self) -> bool:
        """Whether a layer has just begun to look as if it ran away."""
        return not self._has_alerted and any(
            movement.measurements_ahead for movement in self._movements.values()
        )

    def observe(self, figures: ModelFigures) -> list[Detection]:
        step, history = figures.step, self._history
        if not all(math.isfinite(layer.weight_norm) for layer in figures.layers):
            return []  # what had moved before that stands
        while len(history) > _MIN_MEASUREMENTS and history[0][0] < step - _WINDOW:
            history.popleft()
        values = {
            statistic: {
                layer.name: value
                for layer in figures.layers
                if (value := statistic.read(layer)) and math.isfinite(value)
            }
            for statistic in _STATISTICS
        }
        for statistic, by_layer in values.items():
            self._follow(statistic, by_layer, step)
        if not history or step - history[-1][0] >= _MIN_SPACING:
            history.append((step, values))
        return list(self._news(step))

    def _past(self, statistic: _Statistic, layer: str) -> list[tuple[int, float]]:
        return [
            (step, values[statistic][layer])
            for step, values in self._history
            if layer in values[statistic]
        ]

    def _level(self, statistic: _Statistic, layer: str) -> float | None:
        past = [value for _, value in self._past(statistic, layer)]
        if len(past) < _MIN_MEASUREMENTS or (statistic is _WEIGHTS and past[0] < _NEARLY_ZERO):
            return None
        return median_low(past)

    def _follow(self, statistic: _Statistic, values: Mapping[str, float], step: int) -> None:
        moved = []
        for layer, value in values.items():
            movement = self._movements.get((layer, statistic))
            if movement is None and value < statistic.floor:
                continue
            level = self._level(statistic, layer)
            if level is None or value < _SETTLED * level:
                self._movements.pop((layer, statistic), None)
            elif value >= max(_MOVED * level, statistic.floor):
                if movement is None:
                    since = self._onset(statistic, layer, level, step)
                    movement = _Movement(layer, statistic, since, level, value)
                    self._movements[layer, statistic] = movement
                movement.value = value
                moved.append(movement)
            elif movement:
                movement.measurements_ahead = 0
        if moved:
            self._compare(moved, statistic, values)

    def _onset(self, statistic: _Statistic, layer: str, level: float, step: int) -> int:
        for earlier, value in reversed(self._past(statistic, layer)):
            if value < _SETTLED * level:
                break
            step = earlier
        return step

    def _compare(
        self, moved: list[_Movement], statistic: _Statistic, values: Mapping[str, float]
    ) -> None:
        levels = {layer: self._level(statistic, layer) for layer in values}
        rises = {layer: values[layer] / level for layer, level in levels.items() if level}
        for movement in moved:
            others = [layer for layer in rises if layer != movement.layer]
            usual_rise = median(rises[layer] for layer in others) if others else math.inf
            if statistic is _OUTPUTS:
                # Growth that reaches the output may be what the targets ask for. The loss tells.
                usual_rise = max(usual_rise, rises[next(reversed(rises))])
            movement.others = median(values[layer] for layer in others) if others else math.inf
            is_ahead = (
                rises[movement.layer] >= _FASTER * usual_rise
                and movement.value >= statistic.lead * movement.others
            )
            movement.measurements_ahead = movement.measurements_ahead + 1 if is_ahead else 0
            movement.has_run_away |= movement.measurements_ahead >= 2

    def _news(self, step: int) -> Iterator[Detection]:
        movements = sorted(self._movements.values(), key=_Movement.rank)
        runaways = [movement for movement in movements if movement.has_run_away]
        last, self._first = self._first, next(iter(runaways or movements), None)
        if last and (self._first is None or self._first.layer != last.layer):
            yield Detection("layer", last.layer, last.since, step, "")
        if (first := self._first) is None:
            return
        alert = _describe(runaways) if runaways and not self._has_alerted else ""
        self._has_alerted |= bool(alert)
        if alert or first is not last:
            yield Detection("layer", first.layer, first.since, step, alert, movement=first.text)


def _describe(runaways: list[_Movement]) -> str:
    first = runaways[0]
    label = first.statistic.label
    lines = [
        f"{quoted(first.layer)} is running away: {first.text} since step {first.since}.",
        f"Its {label} went from {first.level:.3g} to {first.value:.3g}, "
        f"while the other layers' median is {first.others:.3g}.",
    ]
    if others := list(dict.fromkeys(movement.layer for movement in runaways))[1:]:
        lines.append(f"Also running away: {listed(others, 5)}.")
    lines.append("The loss may follow. Try a lower learning rate, or more weight decay, for it.")
    return "\n".join(lines)
