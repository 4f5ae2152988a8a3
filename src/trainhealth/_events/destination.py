"""Where a writer's events go, and when they are due to be written."""

import hashlib
import math
import os
import re
from dataclasses import dataclass
from enum import IntEnum

from .._fs import local_path

_RETRY_SECONDS = 0.25
_REMOTE_RETRY_SECONDS = 5.0
#: With this much waiting, an upload starts before `flush_secs` is up.
_UPLOAD_AT_BYTES = 8 << 20
#: Frameworks flush after every log call. This many upload immediately, then one an interval.
_FLUSH_BURST = 8
_FLUSH_INTERVAL = 10.0
#: Uploads are spaced so that sending a growing object again takes this many bytes a second.
_RESEND_RATE = 256 << 10

_NAME_BYTES = 200
_RUN_BYTES = 700
# Control codes; the word that marks a directory entry as an event file; what Windows forbids.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f]|(?<=tf)e(?=vents)" + (r'|[<>:"\\|?*]|[. ]$' if os.name == "nt" else "")
)


class Urgency(IntEnum):
    ROUTINE = 0
    FLUSH = 1
    #: The process may be about to end, or the buffer is full.
    NOW = 2


class Pace:
    """When waiting events are due to be written. Pure rules: the time is an argument.

    For a local disk that is always, except for a pause after a failure.
    """

    retry_seconds = _RETRY_SECONDS

    def __init__(self) -> None:
        self._retry_at = -math.inf

    def due(self, now: float, urgency: Urgency, backlog: int, held: int = 0) -> bool:
        """Whether to write now. `backlog` bytes wait, and `held` would be sent again with them."""
        return urgency > Urgency.ROUTINE or now >= self._retry_at

    def failed(self, now: float) -> None:
        self._retry_at = now + self.retry_seconds


class RemotePace(Pace):
    """Spaces out uploads to an object store, where each write sends the whole object."""

    retry_seconds = _REMOTE_RETRY_SECONDS

    def __init__(self, flush_secs: float, now: float) -> None:
        super().__init__()
        self._interval = max(flush_secs, 1.0)
        self._last = now
        self._flush_owed = False
        self._next_flush = -math.inf

    def due(self, now: float, urgency: Urgency, backlog: int, held: int = 0) -> bool:
        self._flush_owed |= urgency is Urgency.FLUSH
        spacing = held / _RESEND_RATE
        if urgency is not Urgency.NOW:
            if now < self._retry_at:
                return False
            if self._flush_owed and now >= self._next_flush:
                earliest = now - (_FLUSH_BURST - 1) * _FLUSH_INTERVAL
                self._next_flush = max(self._next_flush, earliest) + max(_FLUSH_INTERVAL, spacing)
            elif backlog < _UPLOAD_AT_BYTES and now < self._last + max(self._interval, spacing):
                return False
        self._last, self._flush_owed = now, False
        return True


@dataclass(frozen=True, slots=True)
class Destination:
    """A writer's log directory, and its settings for writing there."""

    #: An absolute path or a URL.
    root: str
    suffix: str
    flush_secs: float
    #: Seconds after which a wait for the file system times out.
    timeout: float
    enabled: bool

    @property
    def remote(self) -> bool:
        return self.enabled and local_path(self.root) is None

    def directory(self, run: str) -> str:
        """Return the directory of `run`, which is "" for the root or comes from `run_name`."""
        return f"{self.root.rstrip('/')}/{run}" if run else self.root


def run_name(text: str) -> str:
    """A relative path that reads like `text`, stays within the root and can be created."""
    name = "/".join(_component(part) for part in text.split("/") if part not in ("", "."))
    return name if len(name.encode()) <= _RUN_BYTES else _digest(name.replace("/", "_"))


def _component(part: str) -> str:
    if part == "..":
        return "%2e%2e"
    part = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02x}", part)
    part = part.replace("::", "%3a%3a")  # fsspec's separator for chained URLs
    return part if len(part.encode()) <= _NAME_BYTES else _digest(part)


def _digest(name: str) -> str:
    start = name.encode()[: _NAME_BYTES - 17].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"
