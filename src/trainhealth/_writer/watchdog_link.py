"""The link between a writer and its watchdog, and alerts as TensorBoard text."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils.tensorboard.summary import text

from .._alerts.alert import Alert
from .._events import encode
from .._events.buffer import RESERVE_BYTES
from .._events.destination import Urgency
from .._hooks import Hooks
from .._rules.detection import BadStretch
from .._rules.journal import JournalValue
from .._rules.roles import Roles
from .._text import code_span, printable
from .._values.scalars import read_step
from .._values.transfer import PendingValue
from .._watchdog.watchdog import Watchdog, core_of
from .counters import MAX_TAGS
from .journal import record_of
from .recorder import Recorder

#: After so many scalars, a watchdog that has been given none says so, without waiting for `close`.
_IDLE_AFTER = 1000


class WatchdogLink:
    """Connects a writer to its watchdog. It implements `AttachedWriter`."""

    def __init__(self, recorder: Recorder, watchdog: Watchdog | None) -> None:
        self.recorder = recorder
        self.watchdog = watchdog
        self.run = recorder.destination.root
        #: Are given the tag, value and step of each scalar, before the watchdog is.
        self.scalar_hooks: Hooks[tuple[str, float | PendingValue, int]] = Hooks()
        self._watched: dict[str, bool] = {}
        self._unwatched_values = 0
        self._last_alert: Alert | None = None
        self._core = None if watchdog is None else core_of(watchdog)
        if self._core:
            self._core.attach(self)

    def __reduce__(self) -> tuple[object, ...]:
        return WatchdogLink, (self.recorder, self.watchdog)

    @property
    def is_open(self) -> bool:
        return self.recorder.is_open

    def reopen(self) -> None:
        """Get the journal and the alerts again. Many loops close their writer in each epoch."""
        self.recorder.is_open = True

    def drop_watchdog(self) -> None:
        self.watchdog = self._core = None

    def offer(self, tag: str, value: float | PendingValue, step: int) -> None:
        """Have a scalar judged, if its tag is watched. Raises the watchdog's verdict."""
        if self.scalar_hooks:
            self.scalar_hooks((tag, value, step))
        if (core := self._core) is None:
            return
        watched = self._watched.get(tag)
        if watched is None:
            watched = core.watches(tag)
            if len(self._watched) < MAX_TAGS:
                self._watched[tag] = watched
        if watched:
            core.feed(tag, value, step)
            return
        self._unwatched_values += 1
        if self._unwatched_values == _IDLE_AFTER:
            self.warn_if_idle()

    def flush(self) -> None:
        self.recorder.flush()
        self.check()

    def close(self) -> None:
        # Not `eager`: in torch 2.6 that imports at each call, which fails in a `__del__` at exit.
        try:
            if self.recorder.settle(bounded=True):
                self.check()
            if self._core:
                with _unmasking():
                    self._core.raise_postponed()
            self.warn_if_idle()
        finally:
            if self._core and self.is_open:
                self._core.note_end()
            self.recorder.close()

    def check(self) -> None:
        """Raise a verdict that is due, unless that would mask an exception on its way up."""
        if self.watchdog is not None:
            with _unmasking():
                self.watchdog.check()

    def warn_if_idle(self) -> None:
        if self._core:
            self._core.warn_if_idle(list(self._watched))

    def add_alert(self, alert: Alert) -> None:
        if alert is self._last_alert:  # the writer both feeds the watchdog and is one of its sinks
            return
        self._last_alert = alert
        lines = alert.message.splitlines()
        if alert.tag not in alert.message:
            lines.insert(0, f"{alert.tag}:")
        markdown = "\n\n".join(code_span(line) for line in lines if line.strip())
        body = encode.summary_body(text(f"alerts/{printable(alert.kind)}", markdown))
        record = encode.record(body, read_step(alert.step), time.time())
        self.recorder.record("", record, RESERVE_BYTES)
        if alert.kind == "stopped":
            self.persist()

    def add_entry(self, entry: str, step: int) -> None:
        self.recorder.record("", record_of(entry, step), RESERVE_BYTES)

    def add_values(self, values: list[JournalValue], roles: Roles) -> None:
        self.recorder.journal_values(values, roles)

    def persist(self) -> None:
        self.recorder.persist()

    def write_out(self) -> None:
        self.recorder.thread.flush(Urgency.NOW)

    def bad_stretches(self) -> list[BadStretch]:
        with self.recorder.locked(bounded=True) as encoder:
            return encoder.counters.bad_stretches()


@contextmanager
def _unmasking() -> Iterator[None]:
    """During cleanup for one exception, another becomes a note on it instead of replacing it."""
    original = sys.exception()
    try:
        yield
    except Exception as error:
        if original is None:
            raise
        original.add_note(f"While cleaning up, trainhealth met {type(error).__name__}: {error}")
