"""Checking the weights that a plain loop leaves behind, since it never says that it is over.

A loop may break at its first NaN, or die in its last few steps. So a model is read when the
script lets go of it, or else when the script ends.
"""

import os
import sys
import weakref
from collections.abc import Callable

from torch import nn

from .._lifecycle import failed_exit, uncaught_error
from .._values.tensors import is_capturing
from .weights import WeightCheck


class LastWeightCheck(WeightCheck):
    """A check for a model's end, which may come in a fork or after a crash."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, reads_all_buffers=False)  # a metric may well hold 0 / 0
        self._process = os.getpid()

    def can_be_read(self) -> bool:
        # After a crash, the device may be waiting for a rank that is gone.
        has_crashed = uncaught_error() or failed_exit()
        return not (has_crashed or is_capturing()) and self._process == os.getpid()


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
        weights = LastWeightCheck(model)

        def check() -> None:
            alive = ((name, each) for name, weak in modules.items() if (each := weak()) is not None)
            if not sys.exception() and weights.can_be_read() and (name := weights.first_bad(alive)):
                on_bad_weight(name)

        self._checks[model] = weakref.finalize(model, check)
        self._checks[model].atexit = False

    def check_all(self) -> None:
        for check in list(self._checks.values()):
            if found := check.detach():  # which, unlike a call, works in an exit handler too
                found[1]()
