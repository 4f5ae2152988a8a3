"""A writer's one background thread, and every way of waiting for it.

The thread polls for pending values and writes the buffer. It makes no CUDA call, and is the only
thread that a file system can hang: each wait here has a time limit.

It lives while there is work: whoever adds work and finds `_running` unlocked starts it, and it
checks for work once more after releasing `_running`. There is no "closed" state, so a value that
races with `close`, from another thread or around a signal handler, goes to the next file.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from .. import _lifecycle
from .._events.buffer import EventBuffer
from .._events.destination import Destination, Urgency
from .._log import log
from .._text import printable, quoted

_TICK_SECONDS = 0.02
_IDLE_SECONDS = 10.0
# A caller in a tight loop leaves the thread one turn at the GIL every 5 ms, and a write takes
# several turns. So after this many bytes, the caller pauses for at most one tick.
_PAUSE_BYTES = 1 << 19


class _Wakeup:
    """Wakes one waiter. It is a bare lock: a Ctrl-C can leave an `Event` locked for good."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def notify(self) -> None:
        with suppress(RuntimeError):  # it is notified already
            self._lock.release()

    def wait(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=seconds)


@dataclass(slots=True)
class _Request:
    urgency: Urgency
    closes: bool = False
    done: _Wakeup = field(default_factory=_Wakeup)
    served_by: threading.Thread | None = None


class WriterThread:
    """Writes the buffer to the files, and makes callers wait for that when they ask to.

    `poll` moves the values that have arrived to the buffer, and says if more are pending.
    """

    def __init__(self, destination: Destination, poll: Callable[[], bool]) -> None:
        self.buffer = EventBuffer(destination)
        self._destination = destination
        self._poll = poll
        self._requests: deque[_Request] = deque()
        self._requested = _Wakeup()
        self._running = threading.Lock()
        self._worker: threading.Thread | None = None
        self._next_pause = _PAUSE_BYTES
        self._reported = 0

    def note_work(self) -> None:
        """Start the thread if needed, and wait if the caller outruns the disk. Hold no lock."""
        if not self._running.locked():
            self._start()
        if self.buffer.accepted > self._next_pause:
            self._next_pause = self.buffer.accepted + _PAUSE_BYTES
            if self.buffer.broken:
                return
            if self.buffer.full:
                self.flush(Urgency.NOW)
            else:
                self._wait(_Request(Urgency.ROUTINE), _TICK_SECONDS)

    def wake(self) -> None:
        """Have the buffer written now rather than at the next tick, without waiting for it."""
        self._requested.notify()

    def flush(self, urgency: Urgency) -> None:
        """Wait for one attempt to write all that has been put, or until the time is up."""
        if not self.buffer.empty and not self._wait(_Request(urgency), self._time_left()):
            self.buffer.note_timeout()

    def close(self) -> None:
        """Write what can be written in time, end the files and the thread, and report the rest."""
        if self.buffer.ended and not self._running.locked():
            return
        request = _Request(Urgency.NOW, closes=True)
        finished = self._wait(request, self._time_left())
        if request.served_by and request.served_by is not threading.current_thread():
            request.served_by.join(self._destination.timeout)
        missing = self.buffer.lost + (0 if finished else self.buffer.unwritten)
        if missing > self._reported:
            self._reported = missing
            root = quoted(self._destination.root)
            log.warning("%s events are unwritten: %s could not take them.", f"{missing:,}", root)

    def _time_left(self) -> float:
        """What is left of the time-out, which runs from the start of a write that is under way."""
        now = time.monotonic()
        return max(0, (self.buffer.busy_since or now) + self._destination.timeout - now)

    def _wait(self, request: _Request, seconds: float) -> bool:
        """Send the thread a request and wait for it. Returns False if the time ran out."""
        if seconds or request.closes:  # requests must not pile up behind a hung write
            self._requests.append(request)
            self._requested.notify()
        if not self._running.locked() or sys.is_finalizing():
            self._start()
        # The garbage collector or a logging handler can get here on the thread itself.
        return threading.current_thread() is self._worker or request.done.wait(seconds)

    def _start(self) -> None:
        if sys.is_finalizing():
            # For a `__del__` that logs. No other thread will run again: not the worker, not a new
            # one (Python 3.11 would wait for it for ever), and not a remote file system's.
            if self.buffer.busy_since is None and not self._destination.remote:
                self._serve(self._take_requests())
            return
        _lifecycle.cover_exit(remote=self._destination.remote)
        begun = _Wakeup()
        try:
            threading.Thread(
                target=self._run, args=[begun], name="trainhealth", daemon=True
            ).start()
        except RuntimeError:  # exit handlers are running, or the process is out of threads
            self._serve_inline()
        else:
            begun.wait(self._destination.timeout)

    def _serve_inline(self) -> None:
        if self._become_worker():
            try:
                self._serve(self._take_requests())
            finally:
                self._stop_working()

    def _run(self, begun: _Wakeup) -> None:
        # The thread takes the lock itself, so an interrupted start cannot leave it held by nobody.
        alone = self._become_worker()
        begun.notify()
        if not alone:
            return
        try:
            worked_at = time.monotonic()
            while time.monotonic() < worked_at + _IDLE_SECONDS:
                self._requested.wait(_TICK_SECONDS)
                requests = self._take_requests()
                if self._has_work() or requests:
                    self._serve(requests)
                    worked_at = time.monotonic()
                if any(request.closes for request in requests):
                    break
        finally:
            self._stop_working()
        if self._has_work() or self._requests:
            self._start()

    def _become_worker(self) -> bool:
        if taken := self._running.acquire(blocking=False):
            self._worker = threading.current_thread()
        return taken

    def _stop_working(self) -> None:
        self._worker = None
        self._running.release()

    def _take_requests(self) -> list[_Request]:
        return [self._requests.popleft() for _ in range(len(self._requests))]

    def _has_work(self) -> bool:
        return self._warning_on_error(self._poll) or not self.buffer.empty

    def _serve(self, requests: list[_Request]) -> None:
        urgency = max((request.urgency for request in requests), default=Urgency.ROUTINE)
        self._warning_on_error(lambda: self.buffer.write(urgency))
        if any(request.closes for request in requests):
            self.buffer.end()
        for request in requests:
            request.served_by = threading.current_thread()
            request.done.notify()

    def _warning_on_error(self, work: Callable[[], bool | None]) -> bool:
        try:
            return bool(work())
        except Exception as error:
            self.buffer.warn_once("bug", f"The logging thread raised {printable(repr(error))}.")
            return True
