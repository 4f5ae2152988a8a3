"""Making the optimizers of a loop obey a monitor. None of it travels with a copy or a pickle."""

import functools
import gc
import math
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._model.optimizers import Stepper
from .._values.tensors import eager
from .monitor import StepMonitor

#: The hooks that each optimizer's steps go through.
_hooks_by_optimizer: weakref.WeakKeyDictionary[Any, weakref.ref["StepHooks"]]
_hooks_by_optimizer = weakref.WeakKeyDictionary()


class _Skipped(Exception):
    """Leaves `optimizer.step` from its closure."""


class StepHooks:
    """Has each step of the optimizers obey the monitor.

    The methods themselves are wrapped. A hook of torch's cannot cancel a step, and hiding the
    gradients does not either: some optimizers take a missing one for zero, and go on by momentum.

    `before` is given the optimizer once its gradients are there, and must leave the monitor's step
    checked. `after` is given it when it has stepped or skipped.
    """

    def __init__(
        self,
        monitor: StepMonitor,
        stepper: Stepper,
        before: Callable[[Optimizer], None],
        after: Callable[[Optimizer], None] = lambda optimizer: None,
    ) -> None:
        self._monitor = monitor
        self._stepper = stepper
        self._before, self._after = before, after
        self._wrapped: list[tuple[object, str, Any, Any]] = []
        #: Whether steps pass unseen: inside the scaler's step, inside `Guard.step`, or for good.
        self.is_bypassed = False
        self._knows_scaler = stepper.scaler is not None
        self._has_searched = False
        self._scalers: list[GradScaler] = []
        for optimizer in stepper.optimizers:
            reference = _hooks_by_optimizer.get(optimizer)
            if earlier := reference and reference():
                earlier.on_replaced()  # as when a notebook's cell is run again
            _hooks_by_optimizer[optimizer] = weakref.ref(self)
            self.wrap(optimizer, "step", self._step)
        self.on_replaced: Callable[[], None] = self.remove
        if stepper.scaler:
            self._wrap_scaler(stepper.scaler)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until `remove`, calls go to `wrapper`, which is given the method and its owner first."""
        method = getattr(owner, name)

        # A bound method with the marks of the one that it wraps, as a scheduler expects to find.
        @functools.wraps(getattr(method, "__func__", method))
        def wrapped(self: object, *args: Any, **kwargs: Any) -> Any:
            return wrapper(method, self, *args, **kwargs)

        self._wrapped.append((owner, name, vars(owner).get(name), MethodType(wrapped, owner)))
        vars(owner)[name] = self._wrapped[-1][-1]

    def _wrap_scaler(self, scaler: GradScaler) -> None:
        """It does not call the optimizer for a gradient that is not finite."""
        if scaler not in self._scalers:
            self._scalers.append(scaler)
            self.wrap(scaler, "step", self._scaler_step)
            self.wrap(scaler, "__getstate__", _state_without_wrappers)

    def note_loss(self, loss: torch.Tensor, *, has_ranks: bool) -> None:
        """While the loss is bad, a scaler that we were not given makes no step to show itself.

        So before the first step, a bad loss has all scalers in use wrapped. With several ranks any
        loss does, since another's may be bad, and all must check the same steps.
        """
        if self._knows_scaler or self._has_searched or (not has_ranks and math.isfinite(loss)):
            return
        self._has_searched = True
        for it in gc.get_objects():
            if issubclass(type(it), GradScaler) and it.is_enabled():
                self._wrap_scaler(it)

    def remove(self) -> None:
        self.is_bypassed = True  # a wrapper that another has wrapped since must stay
        while self._wrapped:
            owner, name, original, ours = self._wrapped.pop()
            if vars(owner).get(name) is ours:
                del vars(owner)[name]
                if original is not None:
                    vars(owner)[name] = original

    def _step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_bypassed:
            return step(*args, **kwargs)
        if not self._knows_scaler:
            self._look_for_scaler()
        closure = kwargs.get("closure") or (args[0] if args and callable(args[0]) else None)
        if closure is None:
            result = step(*args, **kwargs) if self._allows(optimizer) else None
        else:
            result = self._step_with_closure(step, optimizer, closure, args[1:], kwargs)
        self._finish(optimizer)
        return result

    def _step_with_closure(
        self, step: Any, optimizer: Any, closure: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The gradients are made inside the step, which has changed nothing by then."""
        results = []

        def checked() -> Any:
            results.append(closure())
            if len(results) == 1 and not self._allows(optimizer):
                raise _Skipped
            return results[-1]

        try:
            return step(checked, *args) if args else step(**{**kwargs, "closure": checked})
        except _Skipped:
            return results[0]

    def _scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_bypassed or optimizer not in self._stepper.optimizers:
            return step(optimizer, *args, **kwargs)
        if not self._knows_scaler:
            self._knows_scaler = True
            self._stepper.set_scaler(scaler)
        result = None
        if self._allows(optimizer):
            # The scaler sets a flag of its own, to which ours is added just ahead of the step.
            is_pending = self._monitor.step.skip_flag is not None
            handle = optimizer.register_step_pre_hook(self._set_flag) if is_pending else None
            self.is_bypassed = True
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self.is_bypassed = False
                if handle:
                    handle.remove()
        self._finish(optimizer)
        return result

    @eager
    def _look_for_scaler(self) -> None:
        """One that the user has not given us shows itself by making the first step."""
        self._knows_scaler = True
        frame: Any = sys._getframe()
        for _ in range(8):
            if (frame := frame.f_back) is None:
                return
            is_step = frame.f_code.co_name in ("step", "_maybe_opt_step")
            if is_step and isinstance(scaler := frame.f_locals.get("self"), GradScaler):
                self._stepper.set_scaler(scaler)
                if self._stepper.scaler:
                    self._wrap_scaler(scaler)
                return

    @eager
    def _allows(self, optimizer: Optimizer) -> bool:
        self._before(optimizer)
        step = self._monitor.step
        if step.is_skipped:
            self._stepper.skip(optimizer, lower_scale=step.lowers_scale)
        self._set_flag(optimizer)
        return not step.is_skipped

    def _set_flag(self, optimizer: Optimizer, *_: object) -> None:
        if (flag := self._monitor.step.skip_flag) is not None:
            found = vars(optimizer).get("found_inf")
            flag = flag if found is None else flag.maximum(found.to(flag.device).clamp(max=1))
            vars(optimizer)["found_inf"] = flag

    @eager
    def _finish(self, optimizer: Optimizer) -> None:
        if self._monitor.step.skip_flag is not None:
            vars(optimizer).pop("found_inf", None)
        self._after(optimizer)


def _state_without_wrappers(get_state: Callable[[], dict[str, Any]], _: object) -> dict[str, Any]:
    return {name: it for name, it in get_state().items() if name not in ("step", "__getstate__")}
