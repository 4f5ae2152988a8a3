"""Sending alerts to the logger, the writers that feed the watchdog, and the user's sinks.

All of it happens on the caller's thread, and no listener's failure reaches the caller.
"""

import logging
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from .._log import log
from .._text import printable, shortened
from .alert import FATAL_KINDS, Alert, AlertKind, Sink, signed_alert
from .webhook import flush_webhooks


class AttachedWriter(Protocol):
    """A writer, as the watchdog that it feeds sees it. The watchdog holds it weakly."""

    @property
    def run(self) -> str:
        """The log directory."""

    @property
    def is_open(self) -> bool:
        """Whether it gets alerts: False from its `close` until it logs again."""

    def add_alert(self, alert: Alert) -> None: ...

    def add_entry(self, entry: str, step: int) -> None:
        """Write an entry of the journal."""

    def add_values(self, values: list[tuple[str, int, float]], roles: Any) -> None:
        """Have the journal's values written soon, in one entry with those that follow."""

    def persist(self) -> None:
        """Put all that was logged on disk, within a bounded time. Never raises."""

    def write_out(self) -> None:
        """As `persist`, but without the values on a device, and so with no CUDA call."""

    def bad_stretches(self) -> list[Any]:
        """Each tag's latest `BadStretch`."""


class AlertDispatcher:
    """Sends each alert to the logger, the writers and the sinks. A sink's error is only logged."""

    def __init__(self, sinks: Sink | Iterable[Sink] | None, run: str | None) -> None:
        if sinks is None:
            sinks = ()
        self.sinks = list(sinks) if isinstance(sinks, Iterable) else [sinks]
        if not all(map(callable, self.sinks)):
            # What was given is not shown, since it is most likely a secret URL.
            raise TypeError(
                "alerts must be callables that take an Alert; for a URL, pass [Webhook(url)]"
            )
        self.run = None if run is None else str(run)
        #: Whether a writer has been attached whose log lacks the watchdog's settings.
        self.has_newcomer = False
        self._writers: list[weakref.ref[AttachedWriter]] = []
        self._failed: set[str] = set()

    def attach(self, writer: AttachedWriter) -> None:
        others = (ref for ref in self._writers if ref() not in (None, writer))
        self._writers = [*others, weakref.ref(writer)]
        self.has_newcomer = True

    def writers(self) -> list[AttachedWriter]:
        return [writer for ref in self._writers if (writer := ref()) and writer.is_open]

    def record(self, entry: str, step: int) -> None:
        for writer in self.writers():
            writer.add_entry(entry, step)

    def record_last(self, entry: str, step: int, closed: Iterable[AttachedWriter]) -> None:
        """Write an entry that ends the log, also to writers that have been `closed`."""
        for writer in {*closed, *self.writers()}:
            writer.persist()  # values after the entry would mean that the run went on
            writer.add_entry(entry, step)

    def announce(
        self, kind: AlertKind, tag: str, step: int, text: str, *, to_sinks: bool = True
    ) -> None:
        writers = self.writers()
        alert = signed_alert(kind, tag, step, text, self._run_name(writers))
        log.log(logging.ERROR if kind in FATAL_KINDS else logging.WARNING, "%s", alert.message)
        for writer in writers:
            self._call(writer.add_alert, alert)
        for sink in self.sinks if to_sinks else ():
            self._call(sink, alert)

    def flush(self, *, waits_for_device: bool = True) -> None:
        """Wait, for a bounded time, until what was announced would outlive the process."""
        for writer in self.writers():
            (writer.persist if waits_for_device else writer.write_out)()
        flush_webhooks()

    def _run_name(self, writers: list[AttachedWriter]) -> str:
        logged_to = ", ".join(dict.fromkeys(writer.run for writer in writers))
        return self.run or logged_to or os.path.basename(sys.argv[0] if sys.argv else "")

    def _call(self, sink: Sink, alert: Alert) -> None:
        try:
            sink(alert)
        except Exception as error:
            # No repr and no traceback: a sink's arguments may hold a secret.
            name = getattr(sink, "__qualname__", type(sink).__qualname__)
            if name not in self._failed:
                self._failed.add(name)
                log.warning(
                    "The alert sink %s raised %s: %s. It will still be given later alerts.",
                    name,
                    type(error).__name__,
                    printable(shortened(str(error))),
                )
