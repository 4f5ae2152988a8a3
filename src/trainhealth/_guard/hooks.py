"""Seeing the forward and backward passes of a loop that was not written for a guard."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from .._batches.tree import children
from .._diagnose.calls import ModelCall
from .._model.hooks import hidden_from_copies
from .._muting import is_muted, muted_threads
from .._values.tensors import eager
from .monitor import StepMonitor
from .step import MicroBatch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_BACKWARD = torch.autograd.backward.__code__


def _uncompiled(function: _Function) -> _Function:
    """As `eager` where it is called from Python. Inside a graph it is traced, with no break."""
    vars(eager(function)).pop("_torchdynamo_disable", None)
    return function


@dataclass(slots=True)
class _Call:
    """A call of the model that is in progress."""

    #: The exception that was being handled as it began, and so is not its own.
    handled: BaseException | None
    call: ModelCall | None = None
    opened: MicroBatch | None = None


class ForwardHooks:
    """Gives the monitor's batch in progress the model's call, as evidence.

    Where no batch is in progress, `begin_batch` opens one for the call, which ends with it.
    `on_backward` is then given that batch when a backward pass reaches its outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        monitor: StepMonitor,
        begin_batch: Callable[[ModelCall], MicroBatch] | None = None,
        on_backward: Callable[[MicroBatch], None] = lambda batch: None,
    ) -> None:
        self._model = model
        self._monitor = monitor
        self._begin_batch = begin_batch
        self._on_backward = on_backward
        self._calls: list[_Call] = []
        #: Whether a training pass was seen since the owner last reset this.
        self.has_fired = False
        handles = []
        if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            handles.append(model.register_forward_pre_hook(self._before, with_kwargs=True))
            handles.append(model.register_forward_hook(self._after, always_call=True))
        self.remove = hidden_from_copies(handles).remove

    # Traced into a graph, these two vanish: a break would fail under `fullgraph=True`.

    @_uncompiled
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_ours(module):
            return
        monitor, entry = self._monitor, _Call(sys.exception())
        if self._calls and self._calls[0].opened:
            # Ctrl-C has ended the last call without its hook, or else the model calls itself.
            monitor.batch, self._calls = None, []
        self._calls.append(entry)
        if not torch.is_grad_enabled():
            if module.training and self._begin_batch:
                monitor.save_buffers()
        elif monitor.batch is None and self._begin_batch:
            entry.call, self.has_fired = ModelCall(module, args, kwargs), True
            entry.opened = self._begin_batch(entry.call)
            entry.opened.call = entry.call
        elif monitor.batch and monitor.batch.call is None:
            entry.call = monitor.batch.call = ModelCall(module, args, kwargs)

    @_uncompiled
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not (self._is_ours(module) and self._calls):
            return
        entry, error = self._calls.pop(), sys.exception()
        if entry.call is None:
            return
        if (batch := entry.opened) is None:
            entry.call.watch(output)
            return
        if output is None and isinstance(error, Exception) and error is not entry.handled:
            self._monitor.fail_batch(error)
            return
        batch.is_used = False
        entry.call.watch(output, partial(self._on_backward, batch))
        loss = (children(output) or {}).get("loss")
        self._monitor.end_batch(loss if isinstance(loss, torch.Tensor) else None)

    def _is_ours(self, module: nn.Module) -> bool:
        """Not a replay, a replica of DataParallel, a recomputation, a trace or a transform."""
        return (
            module is self._model
            and not is_muted()
            and torch._C._current_graph_task_id() == -1
            and not torch._C._is_tracing()
            and not torch._C._are_functorch_transforms_active()
        )


def backward_loss() -> tuple[bool, torch.Tensor | None]:
    """In a gradient hook: whether a loop has called `backward`, and the loss if that was on one.

    Autograd shows a hook only gradients, so the loss is read from the frame of that call. On a GPU
    the frame is another thread's, which waits for the pass to end.
    """
    frames, me = sys._current_frames(), threading.get_ident()
    for thread in sorted(frames, key=lambda it: it != me):
        frame: FrameType | None = frames[thread]
        while frame and frame.f_code is not _BACKWARD:
            frame = frame.f_back
        if frame and thread not in muted_threads:
            roots = frame.f_locals.get("tensors")
            is_plain = frame.f_locals.get("grad_tensors") is None and isinstance(roots, tuple)
            loss = roots[0] if is_plain and roots and len(roots) == 1 else None
            # Scaled in float16, a healthy loss may have overflowed.
            is_loss = isinstance(loss, torch.Tensor) and loss.dtype != torch.float16
            return True, loss if is_loss else None
    return False, None
