"""Handing a measurement to the charts, the rules and the alerts."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._rules.layer_faults import FaultDetector
from .._rules.layer_figures import ModelFigures
from .._rules.layer_runaway import RunawayDetector
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of
from . import charts
from .result import MeasurementResult

#: A measurement is waited for, at the end, for this long: its device may be lost or hung.
_WAIT_SECONDS = 10.0


class Publisher:
    """Charts and judges each result. Alerts go through `watchdog`, or else the writer's.

    The writer may be any with an `add_scalar`. Ours takes a result before it has arrived, so
    that `flush` and `close` write the last one too.
    """

    def __init__(self, writer: Any, watchdog: Watchdog | None, prefix: str) -> None:
        link = link_of(writer) if isinstance(writer, SummaryWriter) else None
        self._writer, self._recorder = writer, link and link.recorder
        watchdog = watchdog or (link.watchdog if link else None)
        self._core = core_of(watchdog or Watchdog())
        if link and watchdog is None:
            self._core.dispatcher.attach(link)
        self._prefix = prefix
        self._faults, self._runaways = FaultDetector(), RunawayDetector()
        #: With whether it has yet to be charted.
        self._sent: deque[tuple[MeasurementResult, bool]] = deque()
        #: The layers that alerts have named, which get charts of their own.
        self._named: frozenset[str] = frozenset()

    @property
    def is_waiting(self) -> bool:
        return bool(self._sent)

    @property
    def wants_confirmation(self) -> bool:
        return self._runaways.wants_confirmation

    def reset(self) -> None:
        self._sent.clear()
        self._faults.forget()
        self._runaways = RunawayDetector()

    def publish(self, result: MeasurementResult, *, is_charted: bool) -> None:
        if is_charted and self._recorder:
            read = partial(charts.scalars, result, self._named, self._prefix)
            self._recorder.scalars(
                "layers", result.readings.pending, read, result.step, time.time()
            )
        self._sent.append((result, is_charted and self._writer and not self._recorder))

    def judge_arrived(self, *, wait: bool) -> Iterator[MeasurementResult]:
        while self._sent:
            pending = self._sent[0][0].readings.pending
            if pending and not (wait or pending.ready()):
                return
            result, needs_charts = self._sent.popleft()
            if pending:
                pending.wait(time.monotonic() + _WAIT_SECONDS)
            if needs_charts:
                for tag, value in charts.scalars(result, self._named, self._prefix):
                    self._writer.add_scalar(tag, value, result.step)
            if result.figures:
                self._judge(result.figures)
            yield result

    def _judge(self, figures: ModelFigures) -> None:
        for found in self._faults.observe(figures) + self._runaways.observe(figures):
            if found.message:
                self._named |= {found.tag}
            self._core.record_layer(
                found.tag,
                found.first_step,
                found.step,
                movement=found.movement,
                alert=found.message,
            )
