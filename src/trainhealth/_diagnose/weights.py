"""Whether the weights are to blame, and whether the optimizer made them so."""

import copy
import math
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._model.modules import Names, joined
from .._model.weights import ENORMOUS
from .._text import quoted
from .._values.tensors import all_finite, bad_kinds, elements, largest_finite
from .finding import Verdict

# The advice holds both where a rollback follows, and where the user must load a checkpoint.
DIVERGED = "The run has diverged, and must go back to earlier weights with a lower learning rate."
_GO_BACK = "The run must go back to earlier weights."
FROM_THE_START = (
    "No update has done that: check how the weights are initialised (torch.empty leaves any "
    "values), or the file that they were loaded from."
)
_FROZEN = "No update changes a frozen weight: check where it came from, and load it again."


class Weight(NamedTuple):
    """A parameter with its name."""

    module: str
    key: str
    parameter: nn.Parameter

    def __str__(self) -> str:
        return quoted(joined(self.module, self.key))


def advice_on_rate(optimizer: Optimizer) -> str:
    """Advice for a learning rate that is negative or not finite, or else ""."""
    rates = (float(group.get("lr") or 0) for group in optimizer.param_groups)
    bad = next((rate for rate in rates if not 0 <= rate < math.inf), None)
    return "" if bad is None else f"The learning rate is {bad:.3g}: fix the schedule."


def nonfinite_weights(names: Names, *, did_harm: bool = False) -> list[Weight]:
    """The parameters that are not finite. -Inf may be meant to forbid a transition or a class."""
    harmless = set() if did_harm else {"neginf"}
    weights = map(Weight._make, names.parameters())
    return [weight for weight in weights if set(bad_kinds(weight.parameter)) - harmless]


def largest(names: Names) -> tuple[float, Weight | None]:
    sizes = [(largest_finite(weight[2]), Weight._make(weight)) for weight in names.parameters()]
    return max(sizes, key=lambda pair: pair[0], default=(0.0, None))


def enormous(names: Names) -> str:
    size, weight = largest(names)
    return f"{weight} reaches {size:.3g}." if size > ENORMOUS else ""


def blame(weights: list[Weight], optimizer: Optimizer | None, advice: str) -> tuple[Verdict, str]:
    """Blame the weights or the optimizer for these bad parameters, or else for a buffer."""
    if not weights:
        return "weights", f"The model's state is at fault, not the samples. {advice or _GO_BACK}"
    others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
    fact = f"The weights are not finite: {weights[0]}{others}."
    for weight in weights:
        if optimizer and (fault := _fault(optimizer, weight.parameter)):
            culprit = f"{type(optimizer).__name__} did that: {fault}."
            return "optimizer", f"{fact} {advice_on_rate(optimizer) or culprit}"
    if not any(weight.parameter.requires_grad for weight in weights):
        advice = advice or _FROZEN
    return "weights", f"{fact} The samples are not to blame. {advice or _GO_BACK}"


def _fault(optimizer: Optimizer, parameter: nn.Parameter) -> str:
    for name, value in optimizer.state.get(parameter, {}).items():
        if isinstance(value, torch.Tensor) and bad_kinds(value):
            return f"its state {quoted(str(name))} is not finite"
    try:
        is_sound = _survives_a_step(optimizer, parameter)
    except Exception:  # this optimizer cannot be copied, so there is no evidence against it
        return ""
    dtype = str(parameter.dtype).removeprefix("torch.")
    hint = f"check its lr, and that its eps is not 0 in {dtype}"
    return "" if is_sound else f"its update is not finite even for a gradient of zero; {hint}"


def _survives_a_step(optimizer: Optimizer, parameter: nn.Parameter) -> bool:
    """Step a copy of the optimizer on a finite stand-in. Copies are made without hooks."""
    groups = [g for g in optimizer.param_groups if any(p is parameter for p in g["params"])]
    if not groups or hasattr(parameter, "to_local"):
        return True
    stand_in = nn.Parameter(torch.ones_like(elements(parameter)))
    stand_in.grad = torch.zeros_like(stand_in)
    twin = object.__new__(type(optimizer))
    state = {stand_in: copy.deepcopy(optimizer.state.get(parameter, {}))}
    group = {**groups[0], "params": [stand_in]}
    twin.__setstate__(
        {"defaults": dict(optimizer.defaults), "state": state, "param_groups": [group]}
    )
    twin.step()
    return all_finite([stand_in])
