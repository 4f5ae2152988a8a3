"""What one measurement of a model's layers found, as plain numbers."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

#: The first part of the charts' tags, now and in older logs. TensorBoard sorts groups by name, so
#: it must come after "loss", "train" and "val", or the user's own charts are pushed off the screen.
CHART_GROUPS = ("watch_layers", "layers")

Fault: TypeAlias = Literal[
    "no optimizer", "no gradient", "dead", "not zeroed", "rounding", "no movement", "routing"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerFigures:
    """A layer's trainable tensors, taken together, in one step. None is a figure not measured."""

    name: str
    size: int
    #: Before the update.
    weight_norm: float
    #: None if it had no gradient.
    grad_norm: float | None = None
    update_norm: float | None = None
    #: The least and the greatest element of its output.
    output: tuple[float, float] | None = None

    #: None if no known optimizer holds it.
    learning_rate: float | None = None
    #: Whether a scheduler sets that rate.
    is_scheduled: bool = False
    #: Whether any weight has changed since the last measurement, or else in this step.
    has_moved: bool = False
    #: Whether the forward pass ran it, with gradients enabled and on at least one element.
    was_called: bool | None = None
    #: Whether it ran only inside an autograd function, as under reentrant checkpointing.
    was_checkpointed: bool = False
    #: The member of a `ModuleList` or `ModuleDict` that it is part of.
    branch: str | None = None
    #: Itself, or else those of its tensors that have a gradient, no optimizer and no movement.
    left_out: tuple[str, ...] = ()
    #: Whether every backward pass of this step added to an older gradient.
    kept_gradient: bool = False
    has_zero_gradient: bool = False
    #: The sum of Adam's second moment. It grows with any gradient, measured or not.
    second_moment: float | None = None
    #: How many of its output units have recently had no gradient, and how many it has.
    dead_units: tuple[int, int] | None = None
    #: For 16-bit weights: the dtype, and the share of those with a gradient that have not moved.
    lost_updates: tuple[str, float] | None = None

    @property
    def is_silent(self) -> bool:
        """Whether its gradient is missing or exactly 0."""
        return self.grad_norm is None or self.has_zero_gradient

    @property
    def is_expert(self) -> bool:
        return "expert" in self.name.lower()

    @property
    def is_never_positive(self) -> bool:
        """Whether its output is negative. All zeros rather point at a dead layer before it."""
        return self.output is not None and self.output[0] < 0 and self.output[1] <= 0

    @property
    def update_ratio(self) -> float | None:
        if self.update_norm is None or not self.weight_norm:
            return None
        return self.update_norm / self.weight_norm

    @property
    def max_activation(self) -> float | None:
        return None if self.output is None else max(self.output[1], -self.output[0])


@dataclass(frozen=True, slots=True)
class ModelFigures:
    """All layers' figures at one step."""

    step: int
    #: In the order of the forward pass, as far as that is known.
    layers: tuple[LayerFigures, ...]
    #: The normalization layers whose running statistics are not finite.
    bad_statistics: tuple[str, ...] = ()
