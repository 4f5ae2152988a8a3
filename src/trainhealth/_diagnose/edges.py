"""Operations that turn finite numbers into NaN or Inf at the edge of their domain, and remedies."""

import re
from collections.abc import Sequence

import torch

from .._values.tensors import largest_finite
from .causes import KnownCause

#: An operation that fails on arguments below this size has not simply overflowed.
_MODEST = 1e4
#: torch.where passes a gradient of 0 to the branch that it drops, and 0 times Inf is NaN.
_BEFORE = "Do so before the operation: masking its result does not protect the gradient."

_EXPONENTIALS = ("exp", "expm1", "sinh", "cosh")
#: By the operations' names: what goes wrong, and the remedy.
_EDGES = {
    "sqrt rsqrt pow linalgvectornorm": (
        "a root (sqrt, pow or norm) of 0 or less",
        f"A root is NaN below 0, and its gradient at 0 is infinite. Add an epsilon. {_BEFORE}",
    ),
    "acos asin atanh acosh logit erfinv": (
        "{} at the edge of its domain",
        "Its gradient is infinite at the edge, and it is NaN beyond. Clamp its argument to just "
        f"inside, as in clamp(-1 + 1e-6, 1 - 1e-6). {_BEFORE}",
    ),
    "log log2 log10 log1p xlogy": (
        "a logarithm of 0 or less",
        f"Use log_softmax or logsigmoid on the logits, or clamp to an epsilon. {_BEFORE}",
    ),
    "div reciprocal": (
        "a division by zero",
        f"Add an epsilon to the divisor, as F.normalize does, or clamp it. {_BEFORE}",
    ),
    "std var stdmean varmean": (
        "the standard deviation or variance of one element",
        "std and var divide by n - 1. Pass correction=0, or drop_last=True for a batch of one.",
    ),
    " ".join(_EXPONENTIALS): (
        "an overflow of {}",
        "Use logsumexp, softmax or softplus, or clamp the exponent.",
    ),
}
_BY_NAME = {name: edge for names, edge in _EDGES.items() for name in names.split()}
_MASKED_ROW = (
    "a softmax over a fully masked row",
    "Every score in the row is -inf, as when padding meets a causal or a local mask. Let each "
    "position attend to itself, or mask with torch.finfo(dtype).min.",
)
EMPTY_MEAN = KnownCause("edge", "a mean of no elements", "Divide the sum by a count of at least 1.")
_OUTSIDE_DOMAIN = "Its arguments were finite. Keep them away from the points where it is undefined."
INFINITE_MASK = KnownCause(
    "mask",
    "arithmetic on an infinite mask",
    "0 * inf and inf - inf are NaN. Mask with torch.finfo(dtype).min, or use masked_fill.",
)


def edge_of(op: str) -> KnownCause | None:
    """How an operation, such as "aten.acos" or "AcosBackward0", can fail on finite numbers."""
    if (name := _bare_name(op)) not in _BY_NAME:
        return None
    fact, advice = _BY_NAME[name]
    return KnownCause("overflow" if name in _EXPONENTIALS else "edge", fact.format(name), advice)


def edge_reached(
    op: str, given: Sequence[object], result: torch.Tensor, *, were_finite: bool
) -> KnownCause | None:
    """Why an operation has made a NaN or an Inf that it was not given. None for an overflow."""
    arguments = [value for value in given if isinstance(value, torch.Tensor)] or [result]
    first, name = arguments[0], _bare_name(op)
    if not first.numel():
        return EMPTY_MEAN
    if name.endswith("softmax") and first.isneginf().any():
        # If nothing at all is left of a sample, it may be empty, and the mask right.
        is_empty = first.ndim > 1 and first.isneginf().flatten(1).all(1).any()
        return KnownCause("edge" if is_empty else "mask", *_MASKED_ROW)
    is_modest = were_finite and max(map(largest_finite, arguments)) < _MODEST
    has_nan = bool(result.isnan().any())
    can_overflow = op.startswith(("aten.pow", "aten.std", "aten.var", "aten.linalg_vector"))
    if can_overflow and not has_nan and first.all():
        return None
    if name in _BY_NAME or not is_modest or (result.dtype == torch.float16 and not has_nan):
        return edge_of(op)
    return KnownCause("edge", f"{_short_name(op)} at the edge of its domain", _OUTSIDE_DOMAIN)


def _bare_name(op: str) -> str:
    return _short_name(op).replace("_", "").lower()


def _short_name(op: str) -> str:
    return re.sub(r"^aten\._?|Backward\d*$", "", op)
