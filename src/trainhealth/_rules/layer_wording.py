"""The alerts on layers' faults: which layer to name in the first line, and what to try."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._text import counted, listed, quoted
from .layer_figures import Fault, LayerFigures

_NAMES_SHOWN = 5
_BALANCE = "The router sends no tokens there. Add or strengthen a load-balancing loss."


class Evidence(NamedTuple):
    """What an alert on a fault is made from."""

    #: Those that have the fault, in the order of the forward pass.
    layers: Sequence[LayerFigures]
    since: int
    #: Of the whole model: whether any weight has ever moved, and whether no layer has a gradient.
    has_moved: bool
    is_silent: bool


def describe(fault: Fault, evidence: Evidence) -> tuple[str, str]:
    """The layer that is most to blame, and the message."""
    return _WORDINGS[fault](evidence)


def describe_bad_statistics(names: Sequence[str], step: int) -> str:
    return _lines(
        f"{_subject(names, 'has', 'have')} running statistics that are not finite at step {step}.",
        _others(names),
        "Training does not use them, but in eval mode the model's outputs are now meaningless.",
        "One huge input is enough to do this. Look for it, and call reset_running_stats().",
    )


def _no_optimizer(evidence: Evidence) -> tuple[str, str]:
    names = [name for layer in evidence.layers for name in layer.left_out]
    advice = "Give the parameters to the optimizer, or freeze them with requires_grad_(False)."
    if not evidence.has_moved:
        advice = (
            "No weight of the model has moved. The optimizer may hold another model's parameters, "
            "or have been made before the model's were replaced."
        )
    first_line = f"{_subject(names, 'is', 'are')} trainable, but in no optimizer."
    return evidence.layers[0].name, _lines(first_line, _others(names), advice)


def _no_gradient(evidence: Evidence) -> tuple[str, str]:
    # Of those that ran, the last is where the gradient ends.
    layers = sorted(evidence.layers, key=lambda layer: layer.was_called is not False)[::-1]
    names = [layer.name for layer in layers]
    if evidence.is_silent:
        advice = "No layer has one at optimizer.step(). Is zero_grad() called after backward()?"
    elif any(layer.was_checkpointed for layer in layers):
        advice = (
            "Reentrant checkpointing cuts off a block whose inputs need no gradient. Pass "
            "use_reentrant=False, or in transformers call model.enable_input_require_grads()."
        )
    elif layers[0].is_expert and not layers[0].was_called:
        advice = _BALANCE
    elif layers[0].was_called:
        advice = "It runs, but its output does not reach the loss: look for detach() or .data."
    else:
        advice = "It is unused, detached or run under no_grad(). If that is intended, freeze it."
    subject = _subject(names, "has", "have")
    first_line = f"{subject} been given no gradient since step {evidence.since}."
    return names[0], _lines(first_line, _others(names), advice)


def _routing(evidence: Evidence) -> tuple[str, str]:
    names = list(dict.fromkeys(layer.branch or layer.name for layer in evidence.layers))
    fact = f"{counted(len(names), 'expert')} had no gradient since step {evidence.since}"
    first_line = f"The routing has collapsed: {fact}, among them {quoted(names[0])}."
    return evidence.layers[0].name, _lines(first_line, _BALANCE, _others(names))


def _dead(evidence: Evidence) -> tuple[str, str]:
    # A dead layer silences all before it, and the next one too if that has no bias.
    layers = sorted(
        evidence.layers, key=lambda layer: (layer.is_never_positive, layer.max_activation != 0)
    )
    layer, names = layers[-1], [other.name for other in reversed(layers)]
    name, since = quoted(layer.name), evidence.since
    first_line = f"The gradient of {name} has been exactly 0 since step {since}."
    if layer.dead_units and not layer.has_zero_gradient:
        dead, units = layer.dead_units
        first_line = (
            f"{dead:,} of the {units:,} units of {name} are dead: "
            f"they have had no gradient since step {since}."
        )
    cause = "The activation after it may be dead or saturated, or its output multiplied by 0."
    if layer.is_never_positive:
        cause = "It is dead: none of its outputs is above 0, so a ReLU after it passes nothing."
    others = _others(names, "Also without a gradient")
    advice = "Check its initialization, its inputs and the learning rate."
    return layer.name, _lines(first_line, cause, others, advice)


def _not_zeroed(evidence: Evidence) -> tuple[str, str]:
    names = [layer.name for layer in evidence.layers]
    return names[0], _lines(
        f"The gradient{'s' * (len(names) > 1)} of {_subject(names, 'is', 'are')} never zeroed.",
        _others(names),
        "Each step adds to the gradients of all earlier ones. Call optimizer.zero_grad().",
    )


def _rounding(evidence: Evidence) -> tuple[str, str]:
    layers = sorted(evidence.layers, key=lambda layer: -layer.size)
    layer, names = layers[0], [layer.name for layer in layers]
    assert layer.lost_updates
    dtype, share = layer.lost_updates
    return layer.name, _lines(
        f"{_subject(names, 'loses its', 'lose their')} updates to {dtype} rounding.",
        f"Of its weights that have a gradient, {share:.0%} do not move at a learning rate of "
        f"{layer.learning_rate:.3g}.",
        _others(names),
        "Keep the weights in float32 and use autocast, or use an optimizer with Kahan summation or "
        "stochastic rounding.",
    )


def _no_movement(evidence: Evidence) -> tuple[str, str]:
    layers = evidence.layers
    rates = [layer.learning_rate for layer in layers if layer.learning_rate is not None]
    if not rates:
        cause = "No optimizer has stepped them. Is optimizer.step() called, and are they in it?"
    elif max(rates) == 0:
        cause = "The learning rate is 0." + " Is scheduler.step() called?" * layers[0].is_scheduled
    else:
        cause = f"At a learning rate of {max(rates):.3g}, the updates are too small to change them."
    subject = _subject([layer.name for layer in layers], "has a gradient", "have gradients")
    first_line = f"No weight has moved since step {evidence.since}, though {subject}."
    return layers[0].name, _lines(first_line, cause)


_WORDINGS: dict[Fault, Callable[[Evidence], tuple[str, str]]] = {
    "no optimizer": _no_optimizer,
    "no gradient": _no_gradient,
    "dead": _dead,
    "routing": _routing,
    "not zeroed": _not_zeroed,
    "rounding": _rounding,
    "no movement": _no_movement,
}


def _subject(names: Sequence[str], singular: str, plural: str) -> str:
    if len(names) == 1:
        return f"{quoted(names[0])} {singular}"
    return f"{quoted(names[0])} and {counted(len(names) - 1, 'other layer')} {plural}"


def _others(names: Sequence[str], label: str = "The others") -> str:
    return f"{label}: {listed(names[1:], _NAMES_SHOWN)}." if len(names) > 1 else ""


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))
