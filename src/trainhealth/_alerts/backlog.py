"""Throttling, as a pure rule: which waiting alert may go next, and when."""

import math

from .alert import Alert

_BURST = 10
_SECONDS_PER_ALERT = 10.0
_CAPACITY = 20


class Backlog:
    """A bounded queue behind a token bucket: a burst goes at once, and the rest trickles.

    When it is full, its oldest alert gives way, though never a "stopped" one for another kind.
    """

    def __init__(self) -> None:
        self._waiting: list[Alert] = []
        self._skipped = 0
        self._paid_until = -math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, alert: Alert) -> None:
        self._waiting.append(alert)
        if len(self._waiting) > _CAPACITY:
            self._waiting.remove(min(self._waiting, key=_is_stop))
            self._skipped += 1

    def skip_to_last(self) -> None:
        """Give up all but the newest "stopped" alert, or else the newest of any kind."""
        self._skipped += len(self._waiting) - 1
        self._waiting = [max(reversed(self._waiting), key=_is_stop)]

    def delay(self, now: float) -> float:
        """Seconds until the next alert's turn."""
        return max(0.0, self._paid_until - (_BURST - 1) * _SECONDS_PER_ALERT - now)

    def take(self, now: float) -> tuple[Alert, int]:
        """The oldest alert, and how many were given up since the last one was taken."""
        if not self.delay(now):
            self._paid_until = max(self._paid_until, now) + _SECONDS_PER_ALERT
        skipped, self._skipped = self._skipped, 0
        return self._waiting.pop(0), skipped


def _is_stop(alert: Alert) -> bool:
    return alert.kind == "stopped"
