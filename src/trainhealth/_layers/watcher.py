"""`watch`: when to measure a model's layers.

Between measurements, two hooks on each optimizer count its steps. The update before a measured step
puts hooks on the layers, and that step's own update takes them off. The figures are judged at the
end of the first step by which they have arrived. Nothing here is collective.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._checks import positive_integer
from .._hooks import Handle
from .._log import log
from .._model.optimizers import steps_taken
from .._values.tensors import eager, explain, is_capturing, require
from .._watchdog.watchdog import Watchdog
from .._writer.writer import SummaryWriter
from .discovery import BackwardSteps, on_any_step
from .measure import Measurement, Memory
from .model import groups_of, optimizers_of
from .publisher import Publisher

#: A measurement waits at most this many steps for an optimizer that steps less often.
_WAIT_FOR_OTHERS = 10
#: A layer that seems to run away is measured again after this part of the interval.
_CONFIRM_AFTER = 0.1
#: A GradScaler finds its scale in fewer steps, none of which reaches the optimizer.
_SCALER_STEPS = 25
_MAX_FAILURES = 3


def watch(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    writer: SummaryWriter,
    every: int = 50,
) -> Handle:
    """Chart each layer's statistics, and alert on a layer that does not learn or that blows up.

    It only observes, and never stops a run. Returns a handle whose `remove()` ends it.

    A layer is a module with trainable parameters of its own. A large model is charted by block
    ("h.17") or by range ("h.14..20"), and a layer that an alert names gets its own charts. Steps
    count the optimizer's updates from 1, or on from its own count after a resume, which SGD lacks.
    Under `protect` and the callbacks, the steps are theirs.

    A measurement keeps a sample of at most about two million weights. One that fails, as for lack
    of memory, is left out with a warning, and three in a row end the watching. If the optimizer's
    step is compiled, no activations are measured.

    Args:
        model: With or without its DDP, FSDP2 or `torch.compile` wrapper. Call `fully_shard` first.
        optimizer: One or several. By default, those that turn out to step the model's weights.
            Updates made by hand are seen too.
        writer: Is given `watch_layers/<statistic>/<name>`, and the alerts, tagged with the layer.
            Its watchdog's sinks get the alerts too.
        every: How many optimizer steps lie between measurements. The first step is measured too.
    """
    require(callable(getattr(writer, "add_scalar", None)), "writer", "a SummaryWriter", writer)
    return Handle(LayerWatcher(model, optimizer, writer=writer, every=every).remove)


class LayerWatcher:
    """Measures the first step, and then every `every`th. Only its constructor raises.

    Its hooks keep it alive. `step` gives the number of the step in progress, where another keeps
    the count. `prefix` comes before each layer's name in the charts.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: object,
        *,
        writer: SummaryWriter | None = None,
        watchdog: Watchdog | None = None,
        every: int = 50,
        step: Callable[[], int] | None = None,
        prefix: str = "",
    ) -> None:
        require(isinstance(model, nn.Module), "model", "a torch.nn.Module", model)
        self._every = positive_integer(every, "every")
        given = [] if optimizers is None else optimizers_of(optimizers)
        self._model, self._number = model, step
        self._publisher = Publisher(writer, watchdog, prefix)
        self._memory = Memory()
        self._measurement: Measurement | None = None
        self._left_out: set[str] = set()
        self._failures = 0
        self._is_busy = self._is_stopped = False
        #: The step in progress or just ended, and the optimizers that have made it.
        self._step = self._measurement_began = 0
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_stepping = self._has_stepped = self._reads_gradients_late = False
        #: The step of the next measurement, and of the next one that is charted.
        self._due = self._chart_due = max(self._every, _SCALER_STEPS if given else 2)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._removers: list[Callable[[], object]] = []
        self._is_searching = not given
        self._backward = BackwardSteps(model, self._after_backward)
        for optimizer in given:
            self._attach(optimizer)
        if not given:
            self._removers.append(on_any_step(self._consider).remove)

    def remove(self) -> None:
        """Judge the last measurement, though that may wait for it, and take off all hooks."""
        if not self._is_busy:  # or a sink has called, while torch goes through the hooks
            with self._harmless():
                if self._measurement and self._measurement.finished:
                    self._send(self._measurement)
                self._judge(wait=True)
            while self._removers:
                self._removers.pop()()
        self._stop()

    def reset(self) -> None:
        """Forget the layers' past, because older weights have been loaded."""
        self._drop_measurement()
        self._memory = Memory()
        self._publisher.reset()

    def _attach(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._removers.append(optimizer.register_step_pre_hook(self._before_update).remove)
        self._removers.append(optimizer.register_step_post_hook(self._after_update).remove)

    def _consider(self, optimizer: Optimizer) -> None:
        """Attach to an optimizer that is about to step, if it holds any of the model's weights."""
        if optimizer in self._optimizers:
            return
        if optimizer not in self._strangers:
            held = groups_of(optimizer)
            if any(id(parameter) in held for parameter in self._model.parameters()):
                self._attach(optimizer)  # in time for this step: an optimizer's own hooks run last
                return
            self._strangers.add(optimizer)
        self._backward.expect_step()

    def _stop(self) -> None:
        self._is_stopped = True
        self.reset()
        self._backward.remove()

    # A step of an optimizer.

    @eager
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_stopped:
            return
        self._is_stepping = True
        if not self._has_stepped:
            with self._harmless():
                self._start_counting(optimizer)
        if optimizer in self._stepped:
            self._step += 1
            self._stepped.clear()
        if self._step < self._due or is_capturing():
            return
        with self._harmless():
            measurement = self._open_measurement(hooks=False)
            if optimizer in measurement.begun:
                return
            if not measurement.begun:
                self._measurement_began = self._step
                measurement.result.step = self._number() if self._number else self._step
            measurement.read_weights(optimizer)
            # A closure has yet to make the gradients, and a fused optimizer to unscale them.
            has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
            is_scaled = getattr(optimizer, "grad_scale", None) is not None
            self._reads_gradients_late = has_closure or is_scaled
            if not self._reads_gradients_late:
                measurement.read_gradients(optimizer)

    @eager
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_stepping:  # a subclass's `step` has called its parent's
            return
        self._is_stepping = False
        self._stepped.add(optimizer)
        if (self._step + 1 < self._due and not self._publisher.is_waiting) or is_capturing():
            return
        with self._harmless():
            if self._measurement and self._measurement.begun:
                self._continue(self._measurement, optimizer)
            self._prepare()

    def _start_counting(self, optimizer: Optimizer) -> None:
        self._has_stepped = True
        # A search outlives its optimizers, so one hook on the model stays, to keep it alive.
        self._backward.stop(keep_one=self._is_searching)
        self.reset()
        self._step = self._due = self._chart_due = steps_taken(optimizer) + 1

    def _continue(self, measurement: Measurement, optimizer: Optimizer) -> None:
        if optimizer in measurement.begun - measurement.finished:
            if self._reads_gradients_late:
                measurement.read_gradients(optimizer)
            measurement.read_update(optimizer)
        if None not in measurement.begun:
            measurement.read_weights(None, self._optimizers)
            measurement.read_gradients(None)
            measurement.read_update(None)
        has_waited = self._step - self._measurement_began >= min(_WAIT_FOR_OTHERS, self._every)
        if has_waited or measurement.finished.issuperset(self._optimizers):
            self._send(measurement)

    # A step of a loop in which no known optimizer steps. Its update shows in the next one.

    @eager
    def _after_backward(self) -> None:
        self._step += 1
        with self._harmless():
            if (measurement := self._measurement) and measurement.begun:
                measurement.read_update(None)
                self._send(measurement)
            if self._step >= self._due:
                measurement = self._open_measurement(hooks=False)
                measurement.result.step = self._measurement_began = self._step
                measurement.result.spans_step = True
                measurement.remove_hooks()
                measurement.read_weights(None)
                measurement.read_gradients(None)
            self._prepare()

    # Measurements.

    def _open_measurement(self, *, hooks: bool) -> Measurement:
        """The measurement in progress, or else a new one."""
        self._measurement = self._measurement or Measurement(
            self._model, self._memory, self._leave_out, hooks=hooks, step=self._number
        )
        return self._measurement

    def _prepare(self) -> None:
        """Judge what has arrived, and attach the hooks of a measurement at the next step."""
        self._judge()
        if self._step + 1 >= self._due and not self._is_stopped:
            self._open_measurement(hooks=True)

    def _send(self, measurement: Measurement) -> None:
        self._measurement = None
        is_charted = self._measurement_began >= self._chart_due
        self._publisher.publish(measurement.send(), is_charted=is_charted)
        self._schedule_after(self._measurement_began)
        self._failures = 0

    def _schedule_after(self, step: int) -> None:
        self._due = self._chart_due = (step // self._every + 1) * self._every

    def _judge(self, *, wait: bool = False) -> None:
        for result in self._publisher.judge_arrived(wait=wait):
            self._memory.update(result)
            if self._publisher.wants_confirmation:
                soon = self._measurement_began + max(1, round(_CONFIRM_AFTER * self._every))
                self._due = min(self._due, soon)

    def _drop_measurement(self) -> None:
        if self._measurement:
            self._measurement.remove_hooks()
        self._measurement = None

    def _leave_out(self, what: str, why: str) -> None:
        if why not in self._left_out:
            self._left_out.add(why)
            log.warning("watch leaves out %s, because %s.", what, why)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Catch any error in a measurement, even a lack of memory, so that training goes on."""
        self._is_busy = True
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            self._drop_measurement()
            self._schedule_after(self._step)
            self._failures += 1
            if self._failures == 1:
                self._leave_out("a measurement of the layers", explain(error))
            elif self._failures == _MAX_FAILURES:
                self._stop()
        finally:
            self._is_busy = False
