"""NaN losses that Hugging Face's Trainer has hidden.

With `logging_nan_inf_filter`, which is on by default, a step's non-finite loss is replaced by the
mean of those since the last log. When all of them were non-finite, that mean is 0.0. The gradient
norm is not filtered, and gives it away.
"""

import math
from collections.abc import Iterator

from .._logs.series import Point, Run, Series

#: The most steps that one hidden loss stands for, since steps may count tokens.
_MAX_SPELLED_OUT = 100


def gradient_norms(run: Run) -> dict[str, Series]:
    """The gradient norms, by the tag of their loss: `train/grad_norm` under `train/loss`."""
    names = {tag: tag.lower().rpartition("/") for tag in run.series}
    norms = {
        folder: run.series[tag]
        for tag, (folder, _, name) in names.items()
        if name in ("grad_norm", "grad norm")
    }
    return {
        tag: norms[folder]
        for tag, (folder, _, name) in names.items()
        if name == "loss" and folder in norms and tag not in run.updates
    }


def hidden_steps(losses: Series, norms: Series) -> Iterator[int]:
    """The steps at which the loss is 0.0 and the gradient norm is not finite."""
    bad_steps = (step for step, norm in norms if not math.isfinite(norm))
    bad_step = next(bad_steps, None)
    for step, loss in losses:
        while bad_step is not None and bad_step < step:
            bad_step = next(bad_steps, None)
        if bad_step is None:
            return
        if loss == 0 and bad_step == step:
            yield step


def unmasked(losses: Series, norms: Series) -> Iterator[Point]:
    """The losses as they were. A hidden one stands for a NaN at each step since the last log."""
    hidden = hidden_steps(losses, norms)
    next_hidden, last_step = next(hidden, None), None
    for step, loss in losses:
        if step == next_hidden and loss == 0:
            first = step if last_step is None else last_step + 1
            yield from ((hidden, math.nan) for hidden in range(first, step)[:_MAX_SPELLED_OUT])
            next_hidden, loss = next(hidden, None), math.nan
        yield step, loss
        last_step = step
