"""Seeing the forward and backward passes of a loop that was not written for a guard."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._batches.tree import children
from .._diagnose.calls import ModelCall
from .._diagnose.own_loss import LossReader, LossSettings
from .._diagnose.passes import BatchRegistry, Pass
from .._hooks import Handle
from .._log import log
from .._model.hooks import hidden_from_copies, uncompiled
from .._muting import is_muted, muted_threads
from .._values.tensors import is_traced, one_number
from .._watchdog.peers import has_peers
from .optimizers import StepWrappers, Turns
from .step import StepMonitor

_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__
#: Has a function called when the backward pass in progress is over.
after_backward = torch.autograd.Variable._execution_engine.queue_callback


@dataclass(slots=True)
class _Call:
    """A call of the model that is in progress."""

    #: The exception that was being handled as it began, and so is not its own.
    handled: BaseException | None
    call: ModelCall | None = None
    opened: Pass | None = None


class ForwardHooks:
    """Gives the monitor's pass in progress the model's call, as evidence.

    Where none is in progress, `loop` is asked to begin one for the call, which ends with it.
    """

    def __init__(self, monitor: StepMonitor, loop: "LoopHooks | None" = None) -> None:
        self._model = model = monitor.model
        self._monitor = monitor
        self._loop = loop
        self._calls: list[_Call] = []
        self._handles: list[Handle] = []
        if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            # Ahead of FSDP's, which gathers the weights that a trial is about to replace.
            before = model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
            after = model.register_forward_hook(self._after, always_call=True)
            self._handles = [
                hidden_from_copies([before, after], is_forward=True),
                hidden_from_copies([model.register_load_state_dict_post_hook(self._on_load)]),
            ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    # Traced into a graph, these two vanish: a break would fail under `fullgraph=True`.

    @uncompiled
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_ours(module):
            return
        monitor, entry = self._monitor, _Call(sys.exception())
        if self._calls and self._calls[0].opened:
            # Ctrl-C has ended the last call without its hook, or else the model calls itself.
            monitor.running, self._calls = None, []
        self._calls.append(entry)
        if not torch.is_grad_enabled():
            if self._loop and monitor.running is None:
                self._loop.note_call_without_gradients(module)
        elif monitor.running is None and self._loop:
            call = ModelCall(module, args, kwargs)
            entry.opened, entry.call = self._loop.begin_pass(call), call
        elif monitor.running and monitor.running.call is None:
            entry.call = monitor.running.call = ModelCall(module, args, kwargs)

    @uncompiled
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not (self._calls and self._is_ours(module)):
            return
        monitor, entry, error = self._monitor, self._calls.pop(), sys.exception()
        if entry.call is None:
            return
        if not (entry.opened and self._loop):
            entry.call.watch(output)
        elif output is None and isinstance(error, Exception) and error is not entry.handled:
            monitor.fail_pass(error)
        else:
            on_backward = weakly(self._loop.on_backward, entry.opened)
            entry.call.watch(output, on_backward, sums=monitor.pending.has_seen_left_out)
            loss = None if type(output) is torch.Tensor else (children(output) or {}).get("loss")
            monitor.end_pass(loss if isinstance(loss, torch.Tensor) else None)

    def _on_load(self, *_: object) -> None:
        self._monitor.pending.renew_buffers()

    def _is_ours(self, module: nn.Module) -> bool:
        """Whether the loop made this call, and no replay, replica, recomputation or trace."""
        return (
            module is self._model
            and not self._monitor.is_dormant
            and not (muted_threads and is_muted())
            and torch._C._current_graph_task_id() == -1
            and not is_traced()
        )


class LoopHooks:
    """Tells a monitor what a plain loop does, from hooks on the model and the optimizers.

    Gradients alone are enough. The model's own hooks never fire if the loop calls its parts, or
    from inside a compiled graph. Hooks on a few parameters then tell of the backward pass, the
    batch is the one that `track` gave last, and the buffers are those that the last step left.
    """

    def __init__(self, monitor: StepMonitor, registry: BatchRegistry) -> None:
        self._monitor = monitor
        self._registry = registry
        self._loss_reader = LossReader()
        self._turns = Turns(monitor)
        self.step_wrappers = StepWrappers(monitor, self._before_update, self._after_update)
        self._model_hooks = ForwardHooks(monitor, self)
        self._sentinel_hooks = self._hook_sentinels()
        #: Of the latest backward pass: autograd's number for it, and what the loop began it on.
        self._task = -1
        self._root: Callable[[], object] = lambda: None
        #: The pass that was made up for it, if it has reached no call of the model so far.
        self._placeholder: weakref.ref[Pass] | None = None
        #: Whether the model's hooks have seen a pass since the last update, and since the one
        #: before.
        self._sees_calls = self._has_seen_calls = self._has_unseen_passes = False
        self._has_new_batch, self._is_first_update = False, True
        monitor.pending.save_buffers(provisionally=True)

    def remove(self) -> None:
        self._model_hooks.remove()
        self.step_wrappers.remove()
        self._unhook_sentinels()

    def _hook_sentinels(self) -> list[RemovableHandle]:
        hook, sentinels = weakly(self.on_backward), self._monitor.stepper.sentinels()
        return [sentinel.register_post_accumulate_grad_hook(hook) for sentinel in sentinels]

    def _unhook_sentinels(self) -> None:
        while self._sentinel_hooks:
            self._sentinel_hooks.pop().remove()

    # Forward passes.

    def begin_pass(self, call: ModelCall) -> Pass:
        monitor = self._monitor
        wrapper = nn.parallel.DistributedDataParallel._active_ddp_module
        if wrapper and not monitor.ranks.groups:  # the user has given us the model inside it
            monitor.ranks.join([wrapper.process_group])
        self._sees_calls = self._has_seen_calls = True
        begun = monitor.begin_pass(self._registry.input_of_call(call), call)
        # For a pass that gets no backward pass, from which the settings are read.
        begun.loss_settings = LossSettings(self._loss_reader.settings.ignore_index)
        return begun

    def note_call_without_gradients(self, model: nn.Module) -> None:
        if model.training:  # which changes buffers even so
            self._monitor.pending.save_buffers()
        else:
            self._monitor.settle()

    def note_next_batch(self) -> None:
        """Record the last batch as left out, if it had no backward pass.

        Where the model's calls are not seen, only `track` shows that a batch was left out.
        """
        monitor = self._monitor
        if self._has_seen_calls or not (monitor.model.training and torch.is_grad_enabled()):
            return
        if self._has_new_batch:
            monitor.pending.add(self._unseen_pass())
        monitor.review()
        monitor.pending.note_waiting()
        self._has_new_batch = True

    def _unseen_pass(self) -> Pass:
        return Pass(self._registry.input_of_unseen_call(), self._monitor.contexts.capture())

    # Backward passes.

    def on_backward(self, reached: Pass | None = None) -> None:
        """Record a backward pass, from a hook on an output of `reached` or on a parameter."""
        if torch.compiler.is_compiling() or (muted_threads and self._is_replaying()):
            return
        monitor, task = self._monitor, torch._C._current_graph_task_id()
        if monitor.is_dormant:
            return
        is_new, self._task = task != self._task, task
        roots = _backward_roots(monitor.thread) if is_new else None
        if roots is None or roots[0] is self._root():  # the second if it is nested in another
            if reached:
                monitor.begin_backward(reached)
                self._replace_placeholder(reached)
            return
        self._root, self._has_new_batch, self._placeholder = weakref.ref(roots[0]), False, None
        after_backward(monitor.end_backward)
        if reached is None:
            if any(each.has_backward and not each.is_term for each in monitor.pending.passes):
                return  # which `Guard.loss` has recorded
            monitor.review(may_be_left_out=False)  # there may be no other chance
            reached, self._has_unseen_passes = self._unseen_pass(), True
            self._placeholder = weakref.ref(reached)
        monitor.begin_backward(reached)
        if (loss := roots[1]) is not None:
            self._note_loss(reached, loss)

    def _replace_placeholder(self, reached: Pass) -> None:
        """Give a call the loss that a parameter's hook saw first, as with a learned variance."""
        placeholder, self._placeholder = self._placeholder and self._placeholder(), None
        if placeholder and placeholder in self._monitor.pending.passes and reached.loss is None:
            self._monitor.pending.passes.remove(placeholder)
            reached.loss, reached.is_term = placeholder.loss, placeholder.is_term
            reached.loss_settings = placeholder.loss_settings
            reached.has_empty_term = placeholder.has_empty_term

    def _is_replaying(self) -> bool:
        return self._monitor.thread in muted_threads or is_muted()

    def _note_loss(self, reached: Pass, loss: torch.Tensor) -> None:
        if self._monitor.stepper.scaler:
            value = one_number(self.step_wrappers.unscaled(loss))
        elif loss.dtype is torch.float16:
            return  # scaled by hand, a healthy loss may have overflowed
        else:
            value = one_number(loss)
        reached.loss = (
            value if reached.loss is None or not reached.is_term else value + reached.loss
        )
        reached.is_term, has_failed = True, self._monitor.skipped > 0
        reached.loss_settings = self._loss_reader.read(loss, has_failed=has_failed)
        self._monitor.look_for_empty_term(reached, loss)

    # Updates.

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._is_first_update:
            self._is_first_update = False
            self._warn_if_alone()
        self._turns.before(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        sees_calls = self._has_seen_calls = self._sees_calls
        self._sees_calls = False
        try:
            self._turns.after(optimizer)
        finally:  # after the watchdog's turn, which may have rolled the model back
            self._fit_hooks(sees_calls)

    def _fit_hooks(self, sees_calls: bool) -> None:
        """Hook the parameters while the model's calls are not seen, and unhook them after."""
        if not sees_calls:
            if self._monitor.rollback:
                self._monitor.rollback.lend(early=True)
            self._monitor.pending.save_buffers(provisionally=True)
            self._sentinel_hooks = self._sentinel_hooks or self._hook_sentinels()
        elif self._sentinel_hooks and not self._has_unseen_passes:
            self._unhook_sentinels()

    def _warn_if_alone(self) -> None:
        if has_peers() and not self._monitor.ranks.groups:
            log.warning(
                "protect found neither DDP nor FSDP around the model, so this rank decides alone "
                "which steps to skip. If the ranks share their gradients in another way, pass "
                "group=torch.distributed.group.WORLD."
            )


def weakly(method: Callable[..., None], held: object = None) -> Callable[..., None]:
    """A tensor's hook that calls `method` with `held`, and keeps neither of them alive.

    torch's collector does not see a cycle through such a hook.
    """
    bound: Any = method
    return partial(
        _call_if_alive, bound.__func__, weakref.ref(bound.__self__), held and weakref.ref(held)
    )


@uncompiled
def _call_if_alive(function: Any, owner: Any, held: Any, *_: object) -> None:
    instance, argument = owner(), held and held()
    if instance and (argument or not held):
        function(instance, argument)


def _backward_roots(thread: int) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """Find the tensor that the loop has called `backward` on, and the loss if it is one.

    Autograd shows a hook only gradients, so they are read from the frame of that call. On a GPU
    the frame is that of `thread`, which ran the forward pass and now waits.
    """
    frame = _outermost_backward(sys._getframe())
    if thread != threading.get_ident():
        frame = _outermost_backward(sys._current_frames().get(thread)) or frame
    variables = frame.f_locals if frame else {}
    roots = variables.get("tensors")
    if not (isinstance(roots, tuple | list) and roots and isinstance(roots[0], torch.Tensor)):
        return None
    is_loss = len(roots) == 1 and variables.get("grad_tensors") is None
    return roots[0], roots[0] if is_loss else None


def _outermost_backward(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame:
        found = frame if frame.f_code is _BACKWARD else found
        frame = frame.f_back
    return found
