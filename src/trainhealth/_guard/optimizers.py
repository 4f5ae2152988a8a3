"""Making a loop's optimizers obey a monitor. None of it travels with a copy or a pickle.

The methods themselves are wrapped. A hook of torch's cannot cancel a step, and hiding the gradients
does not either: some optimizers take a missing one for zero, and go on by momentum.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._batches.tree import version
from .._model.optimizers import gradients_of, squared_norms_of
from .._values.tensors import eager
from .._wrappers import Wrappers
from .step import StepMonitor

#: How far up the stack a GradScaler's `step` may be, from the optimizer's.
_FRAMES_TO_SCALER, _SCALER_METHODS = 8, ("step", "_maybe_opt_step")

#: The wrappers that each optimizer's steps go through.
_wrappers_by_optimizer: weakref.WeakKeyDictionary[Any, weakref.ref["StepWrappers"]]
_wrappers_by_optimizer = weakref.WeakKeyDictionary()


class _Skipped(Exception):
    """Leaves `optimizer.step` from its closure."""


class StepWrappers:
    """Has each step of the optimizers skipped if the monitor says so.

    `before` is given the optimizer once its gradients are there, and must leave the monitor's step
    checked. `after` is given it when it has stepped or skipped. A framework's closure holds the
    last pass of the step, and is always called first.
    """

    def __init__(
        self,
        monitor: StepMonitor,
        before: Callable[[Optimizer], None],
        after: Callable[[Optimizer], None] = lambda optimizer: None,
        *,
        is_closure_the_frameworks: bool = False,
    ) -> None:
        self._is_closure_the_frameworks = is_closure_the_frameworks
        self._monitor, self._stepper = monitor, monitor.stepper
        self._before, self._after = before, after
        self._wrappers = Wrappers()
        self._is_bypassed = False
        self._scalers: list[GradScaler] = []
        #: What the scaler has last made of a loss, and that loss.
        self._scaled: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self.on_replaced: Callable[[], None] = self.remove
        for optimizer in self._stepper.optimizers:
            reference = _wrappers_by_optimizer.get(optimizer)
            if earlier := reference and reference():
                earlier.on_replaced()  # as when a notebook's cell is run again
            _wrappers_by_optimizer[optimizer] = weakref.ref(self)
            self._wrappers.wrap(optimizer, "step", self._stepping(optimizer))
        if self._stepper.scaler:
            self._wrap_scaler(self._stepper.scaler)

    def remove(self) -> None:
        self._wrappers.remove()

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Let the optimizer step unchecked, because the check has been made."""
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False

    def unscaled(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss that a scaled one was made from. At a huge scale, dividing would give Inf."""
        if self._scaled and self._scaled[0]() is loss:
            return self._scaled[1]
        return self._stepper.unscaled(loss.detach())

    def _stepping(self, optimizer: Optimizer) -> Callable[..., Any]:
        def step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._is_bypassed:
                return method(*args, **kwargs)
            self._look_for_scaler()
            closure = kwargs.get("closure") or (args[0] if args and callable(args[0]) else None)
            if closure is None:
                result = method(*args, **kwargs) if self._allows(optimizer) else None
            else:
                result = self._step_with_closure(method, optimizer, closure, args, kwargs)
            self._finish(optimizer)
            return result

        return step

    def _step_with_closure(
        self, method: Any, optimizer: Optimizer, closure: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Step, and check the gradients as soon as they exist.

        Most optimizers call it first. SAM has moved the weights by earlier gradients by then.
        """
        is_checked = self._has_gradients_already(optimizer)
        if is_checked and not self._allows(optimizer):
            return None
        results = []

        def checked() -> Any:
            results.append(closure())
            if is_checked or len(results) > 1:
                self._zero_if_bad(optimizer)
            elif not self._allows(optimizer):
                raise _Skipped
            return results[-1]

        try:
            return method(checked, *args[1:]) if args else method(**kwargs | {"closure": checked})
        except _Skipped:
            return results[0]

    def _has_gradients_already(self, optimizer: Optimizer) -> bool:
        """Whether it may use them before it calls its closure, as none of torch's own does."""
        is_torchs = type(optimizer).__module__.startswith("torch.")
        has_backward = any(each.has_backward for each in self._monitor.pending.passes)
        return has_backward and not (is_torchs or self._is_closure_the_frameworks)

    @eager
    def _zero_if_bad(self, optimizer: Optimizer) -> None:
        """Zero the gradients of a later closure call if they are not finite.

        An optimizer that has moved the weights must be let finish, so as to put them back.
        """
        gradients, pending = gradients_of(optimizer), self._monitor.pending
        is_bad = not all(map(math.isfinite, squared_norms_of(gradients)))
        if self._monitor.ranks.poll(is_bad):
            torch._foreach_zero_(gradients)
            pending.restore_buffers()
        pending.clear()

    @eager
    def _allows(self, optimizer: Optimizer) -> bool:
        self._before(optimizer)
        return self._monitor.begin_turn(optimizer)

    @eager
    def _finish(self, optimizer: Optimizer) -> None:
        self._monitor.end_turn()
        self._after(optimizer)

    # A GradScaler, which does not call the optimizer for a gradient that is not finite.

    def _wrap_scaler(self, scaler: GradScaler) -> None:
        self._scalers.append(scaler)
        self._wrappers.wrap(scaler, "step", self._scaler_step)
        self._wrappers.wrap(scaler, "scale", partial(self._scale_loss, scaler))
        self._wrappers.wrap(scaler, "__getstate__", _state_without_wrappers)

    def _scale_loss(self, scaler: GradScaler, scale: Callable[[Any], Any], outputs: Any) -> Any:
        self._stepper.scaler = scaler  # each optimizer may have its own
        scaled = scale(outputs)
        if isinstance(scaled, torch.Tensor) and not torch.compiler.is_compiling():
            self.note_scaled(outputs, scaled)
        return scaled

    def note_scaled(self, loss: torch.Tensor, scaled: torch.Tensor) -> None:
        self._scaled = weakref.ref(scaled), loss.detach()

    def _scaler_step(
        self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_bypassed or optimizer not in self._stepper.optimizers:
            return step(optimizer, *args, **kwargs)
        result = None
        if self._allows(optimizer):
            with self.bypassed():
                result = step(optimizer, *args, **kwargs)
        self._finish(optimizer)
        return result

    @eager
    def _look_for_scaler(self) -> None:
        """Find a GradScaler that the user did not pass, on the stack of its first step."""
        frame: Any = sys._getframe()
        for _ in range(_FRAMES_TO_SCALER):
            if (frame := frame.f_back) is None:
                return
            is_step = frame.f_code.co_name in _SCALER_METHODS and frame.f_globals is not globals()
            scaler = frame.f_locals.get("self") if is_step else None
            if isinstance(scaler, GradScaler) and scaler.is_enabled():
                if scaler not in self._scalers:
                    self._adopt(scaler)
                return

    def _adopt(self, scaler: GradScaler) -> None:
        stepper, pending = self._stepper, self._monitor.pending
        assumed = 1 if stepper.scale_tensor is None else stepper.scale_tensor
        stepper.set_scaler(scaler)
        self._wrap_scaler(scaler)
        pending.measures_each_pass = False
        pending.discarded.clear()  # its overflows
        for each in pending.passes:
            if each.is_term and each.loss is not None:
                each.loss = stepper.unscaled(each.loss * assumed)


def _state_without_wrappers(get_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    ours = "step", "scale", "__getstate__"
    return {name: value for name, value in get_state().items() if name not in ours}


class Turns:
    """Tells when a plain loop's step is over, and whose gradients to check at each turn.

    Optimizers that step on one backward pass are checked together, at the first turn. One with a
    pass or a pace of its own, as in a GAN, is checked only at its own turn: what it holds at
    another's is left over.
    """

    def __init__(self, monitor: StepMonitor) -> None:
        self._monitor = monitor
        self._optimizers = monitor.stepper.optimizers
        self._stepped: list[Optimizer] = []
        #: The gradients that the others had at the first turn.
        self._checked: dict[Optimizer, object] = {}
        self._independent: set[Optimizer] = set()

    def before(self, optimizer: Optimizer) -> None:
        monitor, optimizers = self._monitor, self._optimizers
        if len(optimizers) == 1:
            monitor.check()
            return
        if optimizer in self._stepped:  # the others take turns less often, if at all
            self._independent.update(each for each in optimizers if each not in self._stepped)
            self._end_step()
        if not self._stepped:
            excluded = {optimizer, *self._independent}
            others = [each for each in optimizers if each not in excluded]
            monitor.check([optimizer, *others])
            self._checked = {each: _fingerprint(each) for each in others}
        elif any(each.has_backward for each in monitor.pending.passes):
            self._independent.update([self._stepped[0], optimizer])
            monitor.check([optimizer])
        elif self._checked.get(optimizer) != _fingerprint(optimizer):
            self._independent.discard(optimizer)
            monitor.check([optimizer])

    def after(self, optimizer: Optimizer) -> None:
        self._stepped.append(optimizer)
        if len(self._stepped) == len(self._optimizers):
            self._end_step()

    def _end_step(self) -> None:
        self._stepped = []
        self._monitor.end_step()


def _fingerprint(optimizer: Optimizer) -> list[tuple[int, int]]:
    return [(id(gradient), version(gradient)) for gradient in gradients_of(optimizer)]
