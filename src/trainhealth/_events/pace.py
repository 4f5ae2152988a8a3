"""When waiting events are due to be written. Pure rules: the time is an argument."""

import math
from enum import IntEnum

_RETRY_SECONDS = 0.25
_REMOTE_RETRY_SECONDS = 5.0
_REMOTE_BATCH_BYTES = 8 << 20
#: Frameworks flush after every log call. So many flushes upload at once, then one an interval.
_FLUSH_BURST = 8
_FLUSH_INTERVAL = 10.0


class Urgency(IntEnum):
    ROUTINE = 0
    FLUSH = 1
    #: The process may be about to end, or the buffer is full.
    NOW = 2


class Pace:
    """For a local disk: always, except for a pause after a failure."""

    retry_seconds = _RETRY_SECONDS

    def __init__(self) -> None:
        self._retry_at = -math.inf

    def due(self, now: float, urgency: Urgency, backlog: int) -> bool:
        return urgency > Urgency.ROUTINE or now >= self._retry_at

    def failed(self, now: float) -> None:
        self._retry_at = now + self.retry_seconds


class RemotePace(Pace):
    """For an object store, where each write is a request and a new object."""

    retry_seconds = _REMOTE_RETRY_SECONDS

    def __init__(self, flush_secs: float, now: float) -> None:
        super().__init__()
        self._interval = max(flush_secs, 1.0)
        self._last = now
        self._flush_owed = False
        self._next_flush = -math.inf

    def due(self, now: float, urgency: Urgency, backlog: int) -> bool:
        self._flush_owed |= urgency is Urgency.FLUSH
        if urgency is not Urgency.NOW:
            if now < self._retry_at:
                return False
            if self._flush_owed and now >= self._next_flush:
                earliest = now - (_FLUSH_BURST - 1) * _FLUSH_INTERVAL
                self._next_flush = max(self._next_flush, earliest) + _FLUSH_INTERVAL
            elif backlog < _REMOTE_BATCH_BYTES and now < self._last + self._interval:
                return False
        self._last, self._flush_owed = now, False
        return True
