"""Running `loss_fn` on a batch and leaving no trace of it.

Inside `Replayer.session`, each `run` starts from the same buffers and module attributes. Afterwards
these, the weights, gradients and random state are as they were, whatever was raised. A replay uses
this rank alone: DDP's wrapper is bypassed, and any other collective is refused before it starts.
"""

import contextlib
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from .._batches.failure import (
    BAD_BUFFER,
    BAD_GRADIENT,
    BAD_LOSS,
    Failure,
    OutOfBudget,
    is_environmental,
    is_out_of_memory,
    unless_device_is_lost,
)
from .._batches.tree import cloned, moved
from .._model.context import ForwardContext, OwnGenerators, RandomState, devices_of, reseed
from .._model.modules import Names, is_sharded
from .._muting import muted
from .._values.tensors import all_finite, describe, elements, one_number, wide
from .causes import KnownCause
from .gradients import gradients_on_host, visit_gradients
from .module_state import ModuleState, Parameters
from .tracing import Source, Tracer

LossFn: TypeAlias = Callable[[Any], Any]

#: How schedulers and users ask a job to save and leave. Windows has only the first two.
_NOTICES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SECONDS_AFTER_SIGNAL = 2.0


class Unsafe(Exception):
    """Replay cannot be done. The message completes "It was not replayed, because"."""


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """How a replay ended."""

    failure: Failure | None
    loss: float = math.nan
    gradient_norm: float = math.nan
    #: The rest is filled in by a traced run.
    source: Source | None = None
    raising_op: str | None = None
    cause: KnownCause | None = None
    was_random: bool = False


def require_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss_fn must return the loss as a tensor, got {describe(loss)}")
    return loss


class Replayer:
    """Runs `loss_fn` as the failed pass ran it, and says how that ended.

    Args:
        grad_scale: What the loss is multiplied by for the backward pass.
        deadline: A time of `time.monotonic`, after which `run` raises `OutOfBudget`.
        checks_buffers: Whether a pass also fails by leaving a finite buffer non-finite.
    """

    def __init__(
        self,
        model: nn.Module | None,
        loss_fn: LossFn,
        grad_scale: float = 1.0,
        *,
        deadline: float = math.inf,
        checks_buffers: bool = False,
    ) -> None:
        self.names = Names(model)
        self.model = model
        self.loss_fn = loss_fn
        #: What a finding calls the argument of `loss_fn`.
        self.batch_name = "batch"
        self._grad_scale = grad_scale
        self._deadline = deadline
        self._checks_buffers = checks_buffers
        self._restorers: list[Callable[[], None]] = []
        self._has_run = self._has_made_room = False

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        if is_sharded(self.model):
            raise Unsafe("the model is sharded, and cannot run on one rank alone")
        with contextlib.ExitStack() as stack:
            self._session, self._has_made_room = stack, False
            if self._deadline < math.inf:  # which it is in the middle of training
                stack.enter_context(_signals_deferred(self._hurry))
            self.own_generators = OwnGenerators([self.loss_fn])
            stack.callback(self.own_generators.restore)
            # A `loss_fn` may log its parts, which must reach neither charts nor watchdog.
            stack.enter_context(muted())
            self.devices = devices_of(self.model)
            stack.callback(unless_device_is_lost()(RandomState.capture(self.devices).restore))
            stack.callback(self._restorers.clear)
            self._protect(list(self.names.modules))
            if "torch._dynamo" in sys.modules:  # or else nothing is compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Hidden, not ignored: a warning that the user has made an error must stay one.
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = lambda *_, **__: None
            warnings.filterwarnings("ignore", message=".*global hooks on modules")
            yield

    def _hurry(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AFTER_SIGNAL)

    def run(
        self,
        batch: Any,
        context: ForwardContext,
        *,
        backward: bool,
        seed: int | None = None,
        trace: bool = False,
    ) -> ReplayResult:
        """Replay a batch. Raises `Unsafe`, `OutOfBudget`, and errors of the machine."""
        if time.monotonic() > self._deadline:
            raise OutOfBudget
        while True:
            try:
                return self._run_and_restore(batch, context, backward, seed, trace)
            except Exception as error:
                can_save = not self._has_made_room or (context.grad_enabled and not backward)
                if not (is_out_of_memory(error) and can_save):
                    raise
            if not self._has_made_room:
                self._has_made_room = True
                self._session.enter_context(gradients_on_host(self.trained()))
            else:  # the traceback of a pass that raised still holds its activations
                context = replace(context, grad_enabled=False)

    def trained(self) -> list[nn.Parameter]:
        return [parameter for _, _, parameter in self.names.parameters()]

    def _run_and_restore(
        self, batch: Any, context: ForwardContext, backward: bool, seed: int | None, trace: bool
    ) -> ReplayResult:
        batch = cloned(batch)
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore)
            if dist.is_available() and dist.is_initialized():
                stack.enter_context(_alone(self._deadline))
            tracer = Tracer(self.names, batch, self.batch_name) if trace else None
            if tracer or not self._has_run or self.model is None:
                self._watch_modules(stack, tracer)
            self._has_run = True
            context.random.restore()
            if seed is not None:
                reseed(seed, context.random.torch)
            return self._run(batch, context, backward, tracer)

    def _run(
        self, batch: Any, context: ForwardContext, backward: bool, tracer: Tracer | None
    ) -> ReplayResult:
        tracing = tracer or contextlib.nullcontext()
        buffers = self._buffers() if self._checks_buffers else {}
        were_finite = [key for key, buffer in buffers.items() if all_finite([buffer])]
        gradients = _GradientNorm(tracer)

        def failed(failure: Failure, source: Source | None = None) -> ReplayResult:
            if not tracer:
                return ReplayResult(failure)
            return ReplayResult(
                failure,
                source=source,
                raising_op=tracer.raising_op,
                cause=source.cause if source and failure.kind != "error" else tracer.error_cause,
                was_random=context.random.has_advanced(),
            )

        try:
            with context.applied(), tracing:
                loss = self.loss_fn(batch)
            if isinstance(loss, torch.Tensor) and not all_finite([loss]):
                return failed(BAD_LOSS, tracer.source_of([loss]) if tracer else None)
            buffers_now = [*map(self._buffers().__getitem__, were_finite)] if were_finite else []
            if not all_finite(buffers_now):
                return failed(BAD_BUFFER, tracer.source_of(buffers_now) if tracer else None)
            if backward and getattr(loss, "grad_fn", None):
                with tracing:
                    visit_gradients(loss, self._grad_scale, self.trained(), gradients.add)
                if not gradients.are_finite():
                    return failed(BAD_GRADIENT, gradients.source)
        except Exception as error:
            if isinstance(error, Unsafe | OutOfBudget) or is_environmental(error):
                raise
            return failed(Failure.of(error, self.names), tracer.newest if tracer else None)
        value = float(one_number(require_loss(loss)))
        return ReplayResult(None, value, gradients.total() / self._grad_scale)

    def _buffers(self) -> dict[tuple[nn.Module, str], torch.Tensor]:
        return {
            (module, key): buffer
            for module in self.names.modules
            for key, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and not nn.parameter.is_lazy(buffer)
        }

    def _watch_modules(self, stack: contextlib.ExitStack, tracer: Tracer | None) -> None:
        """Hook all modules, since `loss_fn` may call some that are no part of the model."""

        def enter(module: nn.Module, _: Any) -> None:
            if module not in self.names.modules:
                known = len(self.names.modules)
                self.names.add(module, type(module).__name__)
                self._protect(list(self.names.modules)[known:])
            if tracer:
                tracer.enter(module)

        stack.enter_context(register_module_forward_pre_hook(enter))
        if tracer:
            leave = register_module_forward_hook(lambda *_: tracer.leave(), always_call=True)
            stack.enter_context(leave)

    def _protect(self, modules: list[nn.Module]) -> None:
        parameters = Parameters(modules)
        self._restorers += [ModuleState(modules).restore, parameters.restore_frozen]
        # The others are put back once: doing so for each run would show in the time of a scan.
        self._session.callback(unless_device_is_lost()(parameters.restore))

    def _restore(self) -> None:
        for restore in self._restorers:
            restore()


class _GradientNorm:
    """The norm of gradients that come one by one. Only a traced pass waits for each."""

    def __init__(self, tracer: Tracer | None) -> None:
        self._tracer = tracer
        self._norms: list[torch.Tensor] = []
        self._extremes: list[torch.Tensor] = []
        self.source: Source | None = None

    def add(self, gradient: torch.Tensor) -> None:
        if self._tracer and not self.source:
            self.source = self._tracer.source_of([gradient])
        if (values := elements(gradient)).numel():
            # The norm also overflows when the elements are merely large.
            self._norms.append(torch.linalg.vector_norm(values, dtype=wide(values.dtype)))
            self._extremes += values.aminmax()

    def are_finite(self) -> bool:
        return all_finite(self._extremes)

    def total(self) -> float:
        norms = [norm.to(self._norms[0]) for norm in self._norms]
        return math.hypot(*torch.stack(norms).tolist()) if norms else math.nan


class _Alone(TorchDispatchMode):
    """Refuses collectives, and ends a pass at the deadline: the other ranks are waiting."""

    def __init__(self, deadline: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._deadline = deadline

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Unsafe(f"it runs a collective ({func.overloadpacket}), which needs all ranks")
        if time.monotonic() > self._deadline:
            raise OutOfBudget
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _alone(deadline: float) -> Iterator[None]:
    """Run on this rank alone: bypass DDP, and refuse any other collective."""

    def forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            args, kwargs = moved((args, kwargs), ddp.device)
        return ddp.module(*args, **kwargs)

    # On the class, since `loss_fn` may hold a wrapper that we were not given.
    wrapper: Any = nn.parallel.DistributedDataParallel
    original, wrapper.forward = wrapper.forward, forward
    try:
        with _Alone(deadline):
            yield
    finally:
        wrapper.forward = original


@contextlib.contextmanager
def _signals_deferred(on_signal: Callable[[], None]) -> Iterator[None]:
    """Hold the program's own handlers back, so that none saves the state that a replay has made."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        received.append(number)
        on_signal()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _NOTICES if is_main and hasattr(signal, name)]
    handlers = {
        number: handler
        for number in numbers
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }
    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            handlers[number](number, sys._getframe())
