"""Checking the weights that a plain loop leaves behind, since it never says that it is over.

A loop may break at its first NaN, or die in its last few steps. So a model is read when the
script lets go of it, or else when the script ends.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch
from torch import nn

from .._lifecycle import failed_exit, uncaught_error
from .._values.tensors import bad_kinds, elements, is_capturing
from .modules import joined

_Modules = Iterable[tuple[str, nn.Module]]


class TrainedWeights:
    """Knows by name which of a model's weights were trained at first, and which held an Inf."""

    def __init__(self, model: nn.Module) -> None:
        self._process = os.getpid()
        trained = {
            name: each for name, each in _weights(model.named_modules()) if each.requires_grad
        }
        self._trained = set(trained)
        self._infinite = {name for name, each in trained.items() if "posinf" in _bad_kinds(each)}

    def can_be_read(self) -> bool:
        # After a crash, the device may be waiting for a rank that is gone.
        has_crashed = uncaught_error() or failed_exit()
        return not (has_crashed or is_capturing()) and self._process == os.getpid()

    def first_bad(self, modules: _Modules) -> str | None:
        """The name of one that holds NaN, or a new +Inf. It may have been frozen since."""
        for name, weight in _weights(modules):
            harmful = {"nan"} if name in self._infinite else {"nan", "posinf"}
            if (weight.requires_grad or name in self._trained) and harmful & _bad_kinds(weight):
                return name
        return None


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
        weights = TrainedWeights(model)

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


def _weights(modules: _Modules) -> Iterator[tuple[str, torch.Tensor]]:
    for name, module in modules:
        for key, weight in module.named_parameters(recurse=False):
            yield joined(name, key), weight


def _bad_kinds(weight: torch.Tensor) -> set[str]:
    """Offloading leaves some without memory, and a script may have left them in any state."""
    with suppress(Exception):
        if elements(weight).untyped_storage().nbytes():
            return set(bad_kinds(weight))
    return set()
