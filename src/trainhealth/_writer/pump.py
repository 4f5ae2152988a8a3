"""A writer's one background thread, and every way of waiting for it.

The thread polls for late values and writes the spool. It makes no CUDA call, sleeps when there is
nothing to do, and is the only thread that a file system can hang: each wait here has a time limit.
"""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from .._events.destination import Destination
from .._events.pace import Urgency
from .._events.spool import BUFFER_BYTES, Spool
from .._text import printable, quoted

_TICK_SECONDS = 0.02
# A caller in a tight loop leaves the thread one turn at the GIL every 5 ms, and a write takes
# several turns. So after this many bytes, the caller steps aside for a tick at most.
_STEP_ASIDE_BYTES = 1 << 19


class _Request(NamedTuple):
    urgency: Urgency
    done: threading.Event


class Pump:
    def __init__(
        self, destination: Destination, purge_step: int | None, poll: Callable[[], bool]
    ) -> None:
        """`poll` moves the late values that have arrived to the spool, and says if more are due."""
        self.spool = Spool(destination, purge_step)
        self._destination = destination
        self._poll = poll
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()  # safe in a signal handler
        self._thread = threading.Thread(target=self._run, name="trainhealth", daemon=True)
        self._unstarted = [self._thread]  # popping it is atomic, so one caller starts it
        self._threadless = False
        self._awake = False
        self._stopping = False
        self._checkpoint = _STEP_ASIDE_BYTES

    def nudge(self) -> None:
        """Call after adding work, holding no lock. Waits only if the caller outruns the disk."""
        if not self._awake:
            self._send(None)
        if self.spool.accepted > self._checkpoint:
            self._checkpoint = self.spool.accepted + _STEP_ASIDE_BYTES
            if self.spool.broken:
                return
            if self.spool.full:
                self.flush(Urgency.NOW)
            else:
                self._wait(Urgency.ROUTINE, _TICK_SECONDS)

    def flush(self, urgency: Urgency) -> None:
        """Wait for one attempt to write all that has been put, or until the time is up."""
        if not self._on_thread() and not self._wait(urgency, self._patience()):
            self.spool.warn_once(
                "slow",
                f"Writing to {quoted(self._destination.root)} takes more than "
                f"{self._destination.timeout:g} s. Training goes on; up to "
                f"{BUFFER_BYTES >> 20} MB of events wait for the file system.",
            )

    def stop(self) -> int:
        """Write what can be written in time, end the thread, and return how many events are not."""
        self._stopping = True
        self._send(None)
        if self._on_thread():  # the garbage collector can close a writer from here
            return self.spool.lost
        if self._thread.is_alive():
            self._thread.join(self._patience())
        return self.spool.lost + self.spool.unwritten

    def _patience(self) -> float:
        """What is left of the time-out, which runs from the start of a write that is under way."""
        now = time.monotonic()
        return max(0, (self.spool.busy_since or now) + self._destination.timeout - now)

    def _on_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _wait(self, urgency: Urgency, seconds: float) -> bool:
        if not seconds or self._on_thread():
            return False
        request = _Request(urgency, threading.Event())
        self._send(request)
        if self._stopping:  # another thread is closing, and this request may come too late
            if self._thread.is_alive():
                self._thread.join(seconds)
            return not self._thread.is_alive()
        return request.done.wait(seconds)

    def _send(self, request: _Request | None) -> None:
        self._awake = True
        self._requests.put(request)
        if self._unstarted:
            try:
                self._unstarted.pop().start()
            except IndexError:
                pass
            except RuntimeError:  # the interpreter is shutting down, or is out of threads
                self._threadless = True
        if self._threadless:
            self._awake = False
            self._cycle(self._take(0))

    def _run(self) -> None:
        busy = True
        while True:
            requests = self._take(_TICK_SECONDS if busy else None)
            stopping = self._stopping
            if busy or requests or stopping:  # on waking, first let a batch gather for a tick
                self._cycle(requests)
            if stopping:
                return
            # Cleared before looking, so that work added meanwhile is either seen or wakes us.
            self._awake = False
            self._awake = busy = self._guarded(self._poll) or not self.spool.empty

    def _take(self, timeout: float | None) -> list[_Request]:
        requests = []
        try:
            requests.append(self._requests.get(timeout=timeout))
            while True:
                requests.append(self._requests.get_nowait())
        except Empty:
            return [request for request in requests if request is not None]

    def _cycle(self, requests: list[_Request]) -> None:
        urgency = max((request.urgency for request in requests), default=Urgency.ROUTINE)
        self._guarded(self._poll)
        self._guarded(lambda: self.spool.write(Urgency.NOW if self._stopping else urgency))
        for request in requests:
            request.done.set()

    def _guarded(self, work: Callable[[], bool | None]) -> bool:
        try:
            return bool(work())
        except Exception as error:
            self.spool.warn_once("bug", f"The logging thread met {printable(repr(error))}.")
            return True
