"""One measurement: measuring the layers around one step, without waiting for a device.

Norms are exact. What compares weights with earlier ones, such as the update ratio, is worked out on
a fixed sample of each tensor, so that a large model is never copied. A rank measures the shards
that it holds, and scales their norms up to the whole tensor.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._model.optimizers import trained_parameters
from .._rules.layer_faults import has_dead_units
from .._text import quoted
from .._values.tensors import elements
from .model import Layer, Layers, groups_of
from .probes import OutputProbe, StaleGradientProbe, hookable
from .readings import Sample, alike
from .result import LayerFacts, MeasurementResult, TensorFacts

#: Elements in the sample of a whole model, and the least and the most for one tensor.
_SAMPLE_TOTAL, _SAMPLE_MIN, _SAMPLE_MAX = 2**21, 2**9, 2**14
_WITH_UNITS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.modules.batchnorm._NormBase)


@dataclass(slots=True)
class Memory:
    """What a measurement leaves for the next."""

    #: The sampled weights after their update.
    samples: dict[Sample, Tensor] = field(default_factory=dict)
    #: By layer: the `id` of a gradient, and which units have recently had any.
    gradients: dict[str, int] = field(default_factory=dict)
    live_units: dict[str, Tensor] = field(default_factory=dict)
    #: The layers whose gradient was mostly 0. Only these are worth an operation of their own.
    mostly_zero: Collection[str] = ()
    #: The `id` of each parameter that was read.
    trainable: Collection[int] = ()

    def update(self, result: MeasurementResult) -> None:
        self.mostly_zero = result.mostly_zero()
        layers = result.figures.layers if result.figures else ()
        dead = {layer.name for layer in layers if has_dead_units(layer)}
        self.live_units = {name: units for name, units in self.live_units.items() if name in dead}


@dataclass(slots=True)
class _Batch:
    """Tensors of one device and dtype, on their way through an update."""

    parameters: dict[str, nn.Parameter]
    sample: Sample
    before: Tensor
    has_gradient: Tensor | None = None


class Measurement:
    """Reads weights, gradients and update, in this order, for each optimizer. Then it is sent.

    In place of an optimizer, None stands for the tensors that are in none. `leave_out` is told what
    cannot be measured, and why. With `hooks`, it must be made before the step's forward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        memory: Memory,
        leave_out: Callable[[str, str], None],
        *,
        hooks: bool,
        step: Callable[[], int] | None,
    ) -> None:
        self.result = MeasurementResult()
        #: The optimizers whose weights have been read, and those whose update has been too.
        self.begun: set[Optimizer | None] = set()
        self.finished: set[Optimizer | None] = set()
        self._readings, self._memory, self._leave_out = self.result.readings, memory, leave_out
        self._batches: dict[Optimizer | None, list[_Batch]] = {}
        self._model, self._layers = model, Layers(model, memory.trainable)
        self._read: set[int] = set()
        self._samples: dict[Sample, Tensor] = {}
        self._outputs = OutputProbe(hookable(self._layers, leave_out) if hooks else (), step)
        self._stale = StaleGradientProbe(self._maybe_stale() if hooks else {})

    def _maybe_stale(self) -> dict[str, nn.Parameter]:
        """The weights whose gradient is the same tensor as last time, and may not be zeroed."""
        return {
            layer.name: layer.first
            for layer in self._layers.trainable
            if layer.first.requires_grad and type(layer.first.grad) is Tensor
            if id(layer.first.grad) == self._memory.gradients.get(layer.name)
        }

    def remove_hooks(self) -> None:
        self._outputs.remove()
        self._stale.remove()

    def read_weights(self, optimizer: Optimizer | None, known: Iterable[Optimizer] = ()) -> None:
        self.begun.add(optimizer)
        groups = {} if optimizer is None else groups_of(optimizer)
        trained = () if optimizer is None else trained_parameters(optimizer)
        if not self._layers.ids.issuperset(map(id, trained)):
            self._layers = Layers(self._model, self._layers.ids)  # it has been unfrozen
        held = {key for other in known for key in groups_of(other)}
        wanted = self._layers.ids - held if optimizer is None else groups
        named = {
            key: parameter
            for layer in self._layers.trainable
            for key, parameter in layer.parameters.items()
            if id(parameter) in wanted
            and parameter.requires_grad
            and key not in self.result.tensors
        }
        self._read.update(map(id, named.values()))
        limit = min(max(_SAMPLE_TOTAL // max(len(self._layers.ids), 1), _SAMPLE_MIN), _SAMPLE_MAX)
        weights = self._plain(named)
        self._readings.add_norms("weight", weights)
        batches = self._batches[optimizer] = []
        for same in alike(weights):
            sample = Sample.of(same, limit)
            batches.append(_Batch({key: named[key] for key in same}, sample, sample.take(same)))
            for (key, values), sampled in zip(same.items(), sample.sizes, strict=True):
                group = groups.get(id(named[key]))
                self.result.tensors[key] = TensorFacts(
                    size=named[key].numel() * (2 if named[key].is_complex() else 1),
                    held=values.numel(),
                    sampled=sampled,
                    dtype=str(values.dtype).removeprefix("torch."),
                    rate=None if group is None else self._rate(key, group),
                    is_scheduled=group is not None and "initial_lr" in group,
                )

    def _rate(self, key: str, group: Mapping[str, Any]) -> float:
        rate = group.get("lr")
        if isinstance(rate, Tensor) and not rate.is_cpu:
            self._readings.add("rate", {key: rate.reshape(())})
            return math.nan
        return 1.0 if rate is None else float(rate)  # Adafactor may work out its own

    def _plain(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The elements that this process holds, of the tensors that have any."""
        found = {}
        for key, tensor in tensors.items():
            values = elements(tensor.coalesce() if tensor.is_sparse else tensor)
            if type(values) is not Tensor:
                self._leave_out(
                    f"tensors such as {quoted(key)}", f"they are of type {type(values).__name__}"
                )
            elif values.numel() and not values.is_meta:
                found[key] = values
        return found

    def read_gradients(self, optimizer: Optimizer | None) -> None:
        for batch in self._batches[optimizer]:
            given = {
                key: parameter.grad
                for key, parameter in batch.parameters.items()
                if parameter.grad is not None
            }
            gradients = self._plain(given)
            self._readings.add_norms("gradient", gradients)
            dense = {
                key: gradient
                for key, gradient in gradients.items()
                if given[key].layout == torch.strided
            }
            batch.has_gradient = batch.sample.take(dense).ne_(0)
            self._readings.add_norms("nonzero", batch.sample.split(batch.has_gradient))
        for layer in self._layers_of(optimizer):
            if (gradient := layer.first.grad) is not None:
                self._memory.gradients[layer.name] = id(gradient)
                if layer.name in self._memory.mostly_zero:
                    self._count_units(layer, gradient)
        if isinstance(overflow := getattr(optimizer, "found_inf", None), Tensor):
            self._readings.add("overflow", {str(id(optimizer)): overflow.sum()})

    def _layers_of(self, optimizer: Optimizer | None) -> list[Layer]:
        held = {
            id(parameter)
            for batch in self._batches[optimizer]
            for parameter in batch.parameters.values()
        }
        return [layer for layer in self._layers.trainable if id(layer.first) in held]

    def _count_units(self, layer: Layer, gradient: Tensor) -> None:
        module = layer.module
        if not isinstance(module, _WITH_UNITS) or type(gradient) is not Tensor:
            return
        # The bias tells of the unit alone. A row of the weight is 0 also when the input is.
        bias = getattr(module.bias, "grad", None)
        gradient = gradient if bias is None else bias
        if gradient.layout == torch.strided and gradient.dim():
            live = gradient.reshape(len(gradient), -1).any(1)
            earlier = self._memory.live_units.get(layer.name)
            if earlier is not None and (earlier.shape, earlier.device) == (live.shape, live.device):
                live |= earlier
            self._memory.live_units[layer.name] = live
            self.result.unit_counts[layer.name] = len(live)
            self._readings.add("live_units", {layer.name: live.sum(dtype=torch.float32)})

    def read_update(self, optimizer: Optimizer | None) -> None:
        self.finished.add(optimizer)
        if optimizer is not None:
            self._outputs.remove()
            self._read_second_moments(optimizer)
        for batch in self._batches.pop(optimizer):
            sample = batch.sample
            weights = {key: elements(parameter) for key, parameter in batch.parameters.items()}
            after = self._samples[sample] = sample.take(weights)
            change = after - self._memory.samples.pop(sample, batch.before)
            self._readings.add_norms("update", sample.split(after - batch.before))
            self._readings.add_norms("change", sample.split(change))
            if sample.dtype.itemsize == 2 and batch.has_gradient is not None:
                self._readings.add_norms("lost", sample.split(batch.has_gradient * (change == 0)))

    def _read_second_moments(self, optimizer: Optimizer) -> None:
        if not self._memory.mostly_zero:
            return
        groups, moments = groups_of(optimizer), {}
        for layer in self._layers_of(optimizer):
            group = groups[id(layer.first)]
            moment = optimizer.state.get(layer.first, {}).get("exp_avg_sq")
            # Adam's own weight decay is added to the gradient, so it too makes the moment grow.
            is_decoupled = group.get("decoupled_weight_decay", "AdamW" in type(optimizer).__name__)
            is_telling = type(moment) is Tensor and (is_decoupled or not group.get("weight_decay"))
            if is_telling and layer.name in self._memory.mostly_zero:
                moments[layer.name] = moment
        self._readings.add_norms("second_moment", self._plain(moments), 1)

    def send(self) -> MeasurementResult:
        """Start the one transfer."""
        self.remove_hooks()
        self._outputs.record(self.result)
        self._stale.record(self.result)
        variances = self._plain(self._layers.running_variances())
        self._readings.add_norms("running_variance", variances, math.inf)
        self._readings.send()
        self._memory.trainable, self._memory.samples = self._read, self._samples
        for layer in self._layers.trainable:
            has_units = isinstance(layer.module, _WITH_UNITS)
            facts = LayerFacts(layer.name, layer.branch, tuple(layer.parameters), has_units)
            self.result.layers.append(facts)
        return self.result
