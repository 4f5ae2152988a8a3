"""Finding a loop's steps where no optimizer was given, or none steps."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._hooks import Handle, Hooks
from .._muting import is_muted
from .._values.tensors import eager

_step_hooks: Hooks[Optimizer] = Hooks()
_torch_hook: list[RemovableHandle] = []


def on_any_step(hook: Callable[[Optimizer], object]) -> Handle:
    """Call `hook` before the step of any optimizer. A bound method is held weakly."""
    if not _torch_hook:
        _torch_hook.append(register_optimizer_step_pre_hook(_before_any_step))
    handle = _step_hooks.register(hook)

    def remove() -> None:
        handle.remove()
        if _torch_hook and not _step_hooks:
            _torch_hook.pop().remove()

    return Handle(remove)


@eager
def _before_any_step(optimizer: Optimizer, *_: object) -> None:
    _step_hooks(optimizer)


class BackwardSteps:
    """Calls `on_step` at the end of each backward pass that began with a fresh gradient.

    A pass that adds to the last one's gradient is accumulation, and belongs to the same step. One
    parameter stands for all: the first that is given a gradient.
    """

    def __init__(self, model: nn.Module, on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        self._is_stopped = self._expects_step = False
        #: Of the gradient after the last pass. Zeroing it in place makes another.
        self._last_version: int | None = None
        self._handles = {
            id(parameter): parameter.register_hook(
                unserializable_hook(partial(self._before_accumulation, parameter))
            )
            for parameter in model.parameters()
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        }

    def expect_step(self) -> None:
        """Take the next pass for a new step, whatever it finds."""
        self._expects_step = True

    def stop(self, *, keep_one: bool) -> None:
        self._is_stopped = True
        self.remove(keep=next(iter(self._handles), None) if keep_one else None)

    def remove(self, keep: int | None = None) -> None:
        for key in self._handles.keys() - {keep}:
            self._handles.pop(key).remove()

    @eager
    def _before_accumulation(self, parameter: nn.Parameter, incoming: torch.Tensor) -> None:
        if self._is_stopped or is_muted() or id(parameter) not in self._handles:
            return
        self.remove(keep=id(parameter))
        held = parameter.grad
        is_new = self._expects_step or held is None or held._version != self._last_version
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(partial(self._after_pass, parameter, is_new))

    @eager
    def _after_pass(self, parameter: nn.Parameter, is_new: bool) -> None:
        if parameter.grad is None:  # it was `autograd.grad`
            return
        self._last_version, self._expects_step = parameter.grad._version, False
        if is_new:
            self._on_step()
