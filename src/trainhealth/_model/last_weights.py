"""Checking the weights that a plain loop leaves behind, since it never says that it is over.

A loop may break at its first NaN, or die in its last few steps. So a model is read when the
script lets go of it, or else when the script ends.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import torch
from torch import nn

from .._lifecycle import failed_exit
from .._values.tensors import elements, holds_nan_or_posinf, is_capturing
from .modules import joined


class LastWeights:
    """Reads each model once, at its end. It keeps none alive."""

    def __init__(self) -> None:
        self._checks = weakref.WeakKeyDictionary[nn.Module, "weakref.finalize[..., nn.Module]"]()

    def follow(self, model: nn.Module, on_bad_weight: Callable[[str], None]) -> None:
        """At the model's end, give `on_bad_weight` a bad weight's name. The last caller wins."""
        if earlier := self._checks.get(model):
            earlier.detach()
        # When a model is freed, its finalizer runs while its layers are still there.
        modules = {name: weakref.ref(module) for name, module in model.named_modules()}
        self._checks[model] = weakref.finalize(model, _check, modules, on_bad_weight, os.getpid())
        self._checks[model].atexit = False

    def check_all(self) -> None:
        for check in list(self._checks.values()):
            if found := check.detach():  # which, unlike a call, works in an exit handler too
                _check(*found[2])


def _check(
    modules: Mapping[str, weakref.ref[nn.Module]], on_bad_weight: Callable[[str], None], pid: int
) -> None:
    alive = ((name, module) for name, weak in modules.items() if (module := weak()) is not None)
    if pid == os.getpid() and (name := bad_last_weight(alive)):
        on_bad_weight(name)


def bad_last_weight(modules: Iterable[tuple[str, nn.Module]]) -> str | None:
    """The name of a weight that is not finite, if they can still be read. Never raises."""
    # After a crash, the device may be waiting for a rank that is gone.
    has_crashed = sys.exception() or hasattr(sys, "last_value") or failed_exit()
    bad = (
        joined(name, key)
        for name, module in modules
        for key, weight in module.named_parameters(recurse=False)
        if _is_bad(weight)
    )
    with suppress(Exception):  # the script may have left its weights in any state
        return None if has_crashed or is_capturing() else next(bad, None)
    return None


def _is_bad(weight: torch.Tensor) -> bool:
    """Whether a trained weight holds NaN or +Inf. Offloading leaves some without memory."""
    has_memory = weight.requires_grad and elements(weight).untyped_storage().nbytes()
    return bool(has_memory) and holds_nan_or_posinf(weight)
