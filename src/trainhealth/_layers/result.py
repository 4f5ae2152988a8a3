"""From the numbers of a measurement to each layer's figures.

Nothing here holds a model or a tensor of a device, so the writer's thread may use it and drop it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .._rules.layer_figures import LayerFigures, ModelFigures
from .readings import Readings

#: A gradient is mostly 0 if at most this share of it is not.
_MOSTLY_ZERO = 0.2


class TensorFacts(NamedTuple):
    """What the host knows of a parameter."""

    size: int
    #: How many elements this rank holds, and how many of those are in the sample.
    held: int
    sampled: int
    dtype: str
    #: Of its parameter group: None if it is in none, and NaN if the rate is on a device.
    rate: float | None
    is_scheduled: bool


class LayerFacts(NamedTuple):
    """What the host knows of a layer."""

    name: str
    branch: str | None
    tensors: tuple[str, ...]
    has_units: bool


@dataclass
class MeasurementResult:
    """What the host knew during a measurement, and the readings that the devices will deliver."""

    step: int = 0
    readings: Readings = field(default_factory=Readings)
    layers: list[LayerFacts] = field(default_factory=list)
    tensors: dict[str, TensorFacts] = field(default_factory=dict)
    #: Whether each hooked layer ran. Those that did come first, in their order.
    calls: dict[str, bool] = field(default_factory=dict)
    #: The layers that ran inside an autograd function, which may never be recomputed.
    checkpointed: set[str] = field(default_factory=set)
    unit_counts: dict[str, int] = field(default_factory=dict)
    #: Whether the measurement spanned a whole step, and so has seen updates that no optimizer made.
    spans_step: bool = False

    @cached_property
    def _table(self) -> Mapping[str, Mapping[str, float]]:
        return self.readings.read()

    @cached_property
    def figures(self) -> ModelFigures | None:
        """The layers' figures, or None for a step that a fused optimizer has skipped."""
        if any(self._table["overflow"].values()):
            return None
        order = {name: index for index, (name, ran) in enumerate(self.calls.items()) if ran}
        placed, place = [], -1
        for layer in self.layers:
            place = order.get(layer.name, place)  # one that did not run stays by its neighbour
            if tensors := {key: self.tensors[key] for key in layer.tensors if key in self.tensors}:
                placed.append((place, self._figures_of(layer, tensors)))
        placed.sort(key=lambda pair: pair[0])
        variances = self._table["running_variance"]
        bad = tuple(name for name, variance in variances.items() if not math.isfinite(variance))
        return ModelFigures(self.step, tuple(layer for _, layer in placed), bad)

    def mostly_zero(self) -> set[str]:
        """The layers that have a gradient, of which most is 0."""
        return {
            layer.name
            for layer in self.layers
            if (key := layer.tensors[0]) in self._table["gradient"]
            and self._count("nonzero", key) <= _MOSTLY_ZERO * self.tensors[key].sampled
        }

    def _count(self, quantity: str, key: str) -> int:
        """Count the ones in a mask, from its norm."""
        return round(self._table[quantity].get(key, 0.0) ** 2)

    def _norm(self, quantity: str, tensors: Mapping[str, TensorFacts]) -> float | None:
        """Estimate the norm of the whole tensors from the elements that were read."""
        norms, is_sampled = self._table[quantity], quantity == "update"
        parts = [
            norms[key] * math.sqrt(facts.size / (facts.sampled if is_sampled else facts.held))
            for key, facts in tensors.items()
            if key in norms
        ]
        return math.hypot(*parts) if parts else None

    def _figures_of(self, layer: LayerFacts, tensors: dict[str, TensorFacts]) -> LayerFigures:
        name, table = layer.name, self._table
        rates = [table["rate"].get(key, facts.rate) for key, facts in tensors.items()]
        rate = max((known for known in rates if known is not None), default=None)
        moved = {key for key in tensors if table["change"].get(key) or table["update"].get(key)}
        unheld = [key for key, facts in tensors.items() if facts.rate is None]
        unmoved = [key for key in unheld if key in table["gradient"] and key not in moved]
        left_out = [] if self.spans_step else unmoved
        key, largest = max(tensors.items(), key=lambda pair: pair[1].size)
        lost = None
        if key in table["lost"] and (due := self._count("nonzero", key)):
            lost = (largest.dtype, self._count("lost", key) / due)
        dead = None
        if units := self.unit_counts.get(name):
            dead = (units - round(table["live_units"][name]), units)
        grad_norm = self._norm("gradient", tensors)
        # A norm is 0 also when its squares underflow. Nor does a shard of an embedding tell much.
        is_zero = grad_norm == 0 and not any(self._count("nonzero", tensor) for tensor in tensors)
        low = table["output_min"].get(name)
        # An optimizer that we do not know of makes its update at another time.
        sees_update = rate is not None or self.spans_step
        return LayerFigures(
            name=name,
            size=sum(facts.size for facts in tensors.values()),
            weight_norm=self._norm("weight", tensors) or 0.0,
            grad_norm=grad_norm,
            update_norm=self._norm("update", tensors) if sees_update else None,
            output=None if low is None else (low, table["output_max"][name]),
            learning_rate=rate,
            is_scheduled=largest.is_scheduled,
            has_moved=bool(moved),
            was_called=self.calls.get(name),
            was_checkpointed=name in self.checkpointed and not self.calls.get(name),
            branch=layer.branch,
            left_out=(name,) if len(left_out) == len(tensors) else tuple(left_out),
            kept_gradient=bool(table["kept_gradient"].get(name)),
            has_zero_gradient=is_zero and (largest.held == largest.size or layer.has_units),
            second_moment=table["second_moment"].get(name),
            dead_units=dead,
            lost_updates=lost,
        )
