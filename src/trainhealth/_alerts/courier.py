"""The thread that carries a webhook's alerts, in order. It lives only while there are some.

A "stopped" alert or a flush means that the process may be about to end. The courier then hurries:
earlier alerts go only while they hold nothing up, and the last one goes whatever the throttle says.

One condition guards all state. The thread is a daemon, so that a hung server cannot keep the
process alive; `flush` is what keeps it alive for the alerts.
"""

import threading
import time
from collections.abc import Callable

from .._log import log
from .alert import Alert
from .backlog import Backlog
from .post import Failure

_ATTEMPTS = 5
_FIRST_BACKOFF = 0.25
_LONGEST_RETRY_AFTER = 3600.0
#: How long earlier alerts may keep the last one waiting, in a hurry.
_GRACE = 3.0


class Courier:
    def __init__(self, send: Callable[[Alert, int], Failure | None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._backlog = Backlog()
        self._running = False
        self._hurried_at: float | None = None
        self._quiet_until = 0.0
        self._last_failure: str | None = None
        #: Whether a flush has run out of time since the last alert was added.
        self.overdue = False

    def add(self, alert: Alert) -> None:
        with self._changed:
            self._backlog.add(alert)
            self.overdue = False
            if not self._running:
                self._start()
            if alert.kind == "stopped":
                self._hurry()

    def flush(self, seconds: float) -> bool:
        """Hurry, and wait until no alert is waiting or under way."""
        with self._changed:
            self._hurry()
            self.overdue = not self._changed.wait_for(lambda: not self._running, seconds)
            return not self.overdue

    def _start(self) -> None:
        try:
            threading.Thread(target=self._run, name="trainhealth-webhook", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread during exit
            alert, skipped = self._backlog.take(time.monotonic())
            self._report(alert, self._send(alert, skipped))
        else:
            self._running = True

    def _hurry(self) -> None:
        if self._running and self._hurried_at is None:
            self._hurried_at = time.monotonic()
            self._changed.notify_all()

    def _out_of_grace(self) -> bool:
        return self._hurried_at is not None and time.monotonic() > self._hurried_at + _GRACE

    def _run(self) -> None:
        while turn := self._next_turn():
            self._report(turn[0], self._deliver(*turn))

    def _next_turn(self) -> tuple[Alert, int] | None:
        with self._changed:
            while self._backlog:
                now = time.monotonic()
                throttled = self._backlog.delay(now)
                if now < self._quiet_until:
                    self._changed.wait(self._quiet_until - now)
                elif throttled and self._hurried_at is None:
                    self._changed.wait(throttled)
                else:
                    if throttled or self._out_of_grace():
                        self._backlog.skip_to_last()
                    return self._backlog.take(now)
            self._running, self._hurried_at = False, None
            self._changed.notify_all()
            return None

    def _deliver(self, alert: Alert, skipped: int) -> Failure | None:
        for attempt in range(_ATTEMPTS):
            failure = self._send(alert, skipped)
            if failure is None:
                break
            asked = min(failure.retry_after, _LONGEST_RETRY_AFTER)
            self._quiet_until = time.monotonic() + asked
            if not failure.transient or attempt == _ATTEMPTS - 1:
                break
            time.sleep(max(asked, _FIRST_BACKOFF * 2**attempt))
            with self._changed:
                if self._backlog and self._out_of_grace() and alert.kind != "stopped":
                    break
        return failure

    def _report(self, alert: Alert, failure: Failure | None) -> None:
        reason = failure.reason if failure else None
        if reason and reason != self._last_failure:
            log.warning("A webhook could not deliver a %r alert: %s.", alert.kind, reason)
        self._last_failure = reason
