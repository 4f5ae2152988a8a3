"""Resuming at a lower learning rate. Both frameworks restore the old one with the checkpoint."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._log import log

_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")


def lower_rates(optimizer: Any, schedulers: Iterable[Any], factors: Sequence[float]) -> None:
    """Multiply each group's rate by its factor, now and for the rest of its schedule."""
    for group, factor in zip(optimizer.param_groups, factors, strict=True):
        for key in _RATE_KEYS:
            if group.get(key) is not None:
                group[key] = group[key] * factor
    for scheduler in schedulers:
        _lower_schedule(getattr(scheduler, "scheduler", scheduler), factors)
    log.warning(
        "The learning rate is set lower than when the checkpoint was written, so the run resumes "
        "at %.3g times its old schedule.",
        min(factors),
    )


def _lower_schedule(scheduler: Any, factors: Sequence[float]) -> None:
    for name in ("base_lrs", "max_lrs", "_last_lr"):
        if rates := getattr(scheduler, name, ()):  # which lack a group that was added later
            setattr(scheduler, name, [rate * by for rate, by in zip(rates, factors, strict=False)])
    for part in getattr(scheduler, "_schedulers", ()):
        _lower_schedule(part, factors)
