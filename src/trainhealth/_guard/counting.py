"""Counting steps by their outcome, and what a watchdog hears of them.

A watchdog judges the loss of each step under the guard's own tag, and NaN for one that failed, so
`patience` failures in a row stop the run. Bad data has done the model no harm and may come to an
end, so it is counted here instead, with much more patience.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from torch.optim import Optimizer

from .._model.optimizers import Stepper
from .._rules.detection import Detection
from .._text import counted
from .._values.scalars import read_scalar
from .._watchdog.core import WatchdogCore

#: Only an "applied" step has changed the weights. An "overflow" is a GradScaler finding its scale.
#: "bad_data" and "failed" are not finite, the first through no fault of the model's. An "idle" step
#: had no backward pass and no gradient, and a "trial" was computed with a snapshot's weights.
Outcome: TypeAlias = Literal["applied", "idle", "overflow", "spike", "bad_data", "failed", "trial"]

#: Times the watchdog's patience.
PATIENCE_WITH_DATA = 20
#: An optimizer that has not stepped for this many steps is no longer waited for.
_MAX_BETWEEN_TURNS = 100


@dataclass(slots=True)
class Step:
    """One turn of the optimizers, or what the loop did instead."""

    number: int
    #: None until the gradients have been checked.
    outcome: Outcome | None = None
    #: Those whose gradients were checked.
    optimizers: set[Optimizer] = field(default_factory=set)
    #: The mean over the ranks, if it is known.
    loss: float | None = None
    gradient_norm: float = math.nan
    lowers_scale: bool = False
    #: Whether it was applied though its loss was NaN, as a mean of nothing is.
    has_empty_term: bool = False

    @property
    def is_skipped(self) -> bool:
        return self.outcome not in (None, "applied", "idle")


class StepCounter:
    """Counts a guard's steps, and feeds them to its watchdog.

    `gauge_tag` turns a name such as "learning_rate" into its tag.
    """

    def __init__(
        self, core: WatchdogCore, stepper: Stepper, tag: str, gauge_tag: Callable[[str], str]
    ) -> None:
        self._core = core
        self._stepper = stepper
        self.tag = tag
        #: Stands in for the loss of a step that shows none.
        self.gradient_tag = beside(tag, "grad_norm")
        self._gauge_tags = list(map(gauge_tag, ("learning_rate", "loss_scale", "grad_norm")))
        #: The optimizers whose last step failed, with its number.
        self._failing: dict[Optimizer, int] = {}
        #: Since the last finite step: the numbers of those with bad data, and of those that
        #: failed where the other ranks could not be told.
        self._bad_data: list[int] = []
        self._unshared: list[int] = []
        self._has_alerted = False
        #: The numbers of the steps in a row that had an empty term.
        self._empty: list[int] = []
        self._has_told_of_empty = False
        core.guarded_tags.update((self.tag, self.gradient_tag))

    @property
    def is_in_long_bad_data(self) -> bool:
        return len(self._bad_data) >= self._core.settings.patience

    def count(self, step: Step, *, is_shared: bool = True) -> Detection | None:
        """Count a step, and return an alert or a stop if one is due. The watchdog may raise too.

        A step that `is_shared` is counted alike by all ranks.
        """
        if step.outcome == "bad_data":
            return self._count_bad_data(step)
        if not is_shared:
            return self._count_unshared(step) if step.outcome == "failed" else None
        if step.outcome not in ("spike", "trial") and not self._another_optimizer_is_failing(step):
            if step.outcome != "failed":
                self.reset()
            self._feed(step)
        return self._count_empty(step) if step.outcome == "applied" else None

    def reset(self) -> None:
        self._bad_data, self._unshared, self._failing = [], [], {}

    def _count_bad_data(self, step: Step) -> Detection | None:
        steps, patience = self._bad_data, self._core.settings.patience
        steps.append(step.number)
        limit = PATIENCE_WITH_DATA * patience
        fact = f"The data was bad for {_in_a_row(steps)}."
        if len(steps) >= limit:
            self._bad_data = []
            return self._detection("stopped", steps, f"{fact} The weights are sound.")
        if len(steps) == patience and not self._has_alerted:
            self._has_alerted = True
            outlook = f"They were skipped, and the run goes on. {limit} in a row would stop it."
            return self._detection("nonfinite", steps, f"{fact} {outlook}")
        return None

    def _count_empty(self, step: Step) -> Detection | None:
        if self._has_told_of_empty:
            return None
        steps = self._empty = [*self._empty, step.number] if step.has_empty_term else []
        if len(steps) < PATIENCE_WITH_DATA * self._core.settings.patience:
            return None
        self._has_told_of_empty = True
        text = (
            f"The loss was NaN for {_in_a_row(steps)}, since a term is a mean of nothing. The "
            "other terms are being trained. If that is not intended, check its mask or its labels."
        )
        return self._detection("nonfinite", steps, text)

    def _count_unshared(self, step: Step) -> Detection | None:
        steps = self._unshared
        steps.append(step.number)
        if len(steps) < self._core.settings.patience:
            return None
        self._unshared = []
        text = f"The loop skipped {_in_a_row(steps)} whose loss or gradient was not finite."
        return self._detection("stopped", steps, text)

    def _detection(self, kind: Any, steps: list[int], text: str) -> Detection:
        last_finite = self._core.detector_of(self.tag).last_finite
        return Detection(kind, self.tag, steps[0], steps[-1], text, len(steps), (), last_finite)

    def _another_optimizer_is_failing(self, step: Step) -> bool:
        """Whether an optimizer that did not take part in this step failed at its last turn.

        In a GAN, the critic's good steps must not end the generator's streak.
        """
        if step.outcome == "failed":
            self._failing |= dict.fromkeys(step.optimizers, step.number)
            return False
        self._failing = self._failing and {
            optimizer: number
            for optimizer, number in self._failing.items()
            if optimizer not in step.optimizers and step.number - number <= _MAX_BETWEEN_TURNS
        }
        return bool(self._failing)

    def _feed(self, step: Step) -> None:
        """Give the watchdog the step's loss and its gauges.

        The gauges explain an alert, and tell a warm restart from a divergence.
        """
        stepper, (rate_tag, scale_tag, norm_tag) = self._stepper, self._gauge_tags
        gauges = {}
        if (rate := stepper.learning_rate) is not None:
            gauges[rate_tag] = rate if type(rate) is float else read_scalar(rate)
        if stepper.scaler:
            gauges[scale_tag] = stepper.last_scale
        if step.loss is not None:
            if step.outcome == "applied":
                gauges[norm_tag] = step.gradient_norm
            self._core.update(self.tag, step.loss, step.number, gauges)
        elif step.outcome != "overflow":
            self._core.update(self.gradient_tag, step.gradient_norm, step.number, gauges)

    def state_dict(self) -> dict[str, Any]:
        return {"bad_data": list(self._bad_data), "has_alerted": self._has_alerted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._bad_data, self._has_alerted = list(state["bad_data"]), state["has_alerted"]


def beside(loss_tag: str, name: str) -> str:
    """The tag of a gauge that goes with a loss: "guard_2/loss_scale" for "guard/loss_2".

    With the number at its end, that would be taken for a term of a multi-scale loss.
    """
    return f"{loss_tag.partition('/loss')[0]}{suffix_of(loss_tag)}/{name}"


def suffix_of(loss_tag: str) -> str:
    """What tells a later guard's tag from the first one's: "_2" for "guard/loss_2"."""
    return loss_tag.partition("/loss")[2]


def _in_a_row(steps: list[int]) -> str:
    return f"{counted(len(steps), 'step')} in a row ({steps[0]} to {steps[-1]})"
