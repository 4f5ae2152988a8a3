"""Sending a webhook's alerts: the POST, the rate limit, and the thread.

Nothing that leaves this module holds any part of the URL, so it passes on neither a library's
message nor a server's: both may quote it.

A fatal alert or a flush means that the process may be about to end. The sender then hurries:
earlier alerts go only while they hold nothing up, and the last one goes whatever the throttle says.

One condition guards all state. The thread is a daemon, so that a hung server cannot keep the
process alive; `flush` is what keeps it alive for the alerts.
"""

import base64
import codecs
import json
import math
import os
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from ssl import SSLError
from typing import NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from .._log import log
from .alert import FATAL_KINDS, Alert
from .formats import Post

_MAX_ANSWER_BYTES = 4096
_BURST = 10
_SECONDS_PER_ALERT = 10.0
_CAPACITY = 20
_ATTEMPTS = 5
_FIRST_BACKOFF = 0.25
_LONGEST_RETRY_AFTER = 3600.0
#: How long earlier alerts may keep the last one waiting, in a hurry.
_GRACE = 3.0

# Otherwise the first request imports this on its thread, and a child forked meanwhile is left with
# half of it, and can resolve no host name.
codecs.lookup("idna")


class SendFailure(NamedTuple):
    reason: str
    transient: bool
    #: Seconds for which the server asked to be left alone.
    retry_after: float = 0.0


class _NoRedirects(HTTPRedirectHandler):
    """Refuses redirects: urllib would follow with a GET, lose the alert and report success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def check_url(url: object) -> str:
    """Return a usable URL, or raise. Whitespace is stripped, as it may come from a file."""
    if not isinstance(url, str):
        raise TypeError(f"The webhook's URL must be a string, not {type(url).__name__}")
    url = url.strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not (usable and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(
            "The webhook's URL must start with https:// or http://, name a host and hold only "
            "ASCII without spaces. It is not shown here because it is a secret."
        )
    return url


def post(request: Post, timeout: float) -> SendFailure | None:
    try:
        build_opener(_NoRedirects).open(_with_login(*request), timeout=timeout).close()
    except HTTPError as answer:
        with answer:
            transient = answer.code in (408, 429) or answer.code >= 500
            return SendFailure(f"HTTP {answer.code}", transient, _retry_after(answer))
    except (OSError, HTTPException) as error:
        cause = error.reason if isinstance(error, URLError) else error
        return SendFailure(_name(cause), transient=True)
    return None


def _with_login(url: str, body: bytes, headers: dict[str, str]) -> Request:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    if login:  # which urllib would take for a part of the host's name
        secret = base64.b64encode(unquote(login).encode()).decode()
        headers = {**headers, "Authorization": f"Basic {secret}"}
    return Request(parts._replace(netloc=host).geturl(), body, headers)


def _name(cause: object) -> str:
    number = getattr(cause, "errno", None)
    if isinstance(number, int) and number > 0 and not isinstance(cause, SSLError):
        return os.strerror(number)
    return type(cause).__name__


def _retry_after(answer: HTTPError) -> float:
    """The seconds to wait: from the header, as seconds or a date, or from Discord's body."""
    header = answer.headers.get("Retry-After")
    try:
        if header is None:
            seconds = float(json.loads(answer.read(_MAX_ANSWER_BYTES))["retry_after"])
        elif ":" in header:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        else:
            seconds = float(header)
    except (OSError, HTTPException, ValueError, TypeError, LookupError, ArithmeticError):
        return 0.0
    return seconds if 0 < seconds < math.inf else 0.0


class RateLimitedQueue:
    """A bounded queue behind a token bucket: a burst goes at once, and the rest trickles.

    When it is full, the oldest alert is dropped. A fatal one is dropped only if all are fatal.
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
            self._waiting.remove(min(self._waiting, key=_is_fatal))
            self._skipped += 1

    def skip_to_last(self) -> None:
        """Give up all but the newest fatal alert, or else the newest of any kind."""
        self._skipped += len(self._waiting) - 1
        self._waiting = [max(reversed(self._waiting), key=_is_fatal)]

    def delay(self, now: float) -> float:
        """Seconds until the next alert's turn."""
        return max(0.0, self._paid_until - (_BURST - 1) * _SECONDS_PER_ALERT - now)

    def take(self, now: float) -> tuple[Alert, int]:
        """The oldest alert, and how many were given up since the last one was taken."""
        if not self.delay(now):
            self._paid_until = max(self._paid_until, now) + _SECONDS_PER_ALERT
        skipped, self._skipped = self._skipped, 0
        return self._waiting.pop(0), skipped


def _is_fatal(alert: Alert) -> bool:
    return alert.kind in FATAL_KINDS


class WebhookSender:
    """Sends one webhook's alerts in order, on a thread that lives only while there are some."""

    def __init__(self, send: Callable[[Alert, int], SendFailure | None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._queue = RateLimitedQueue()
        self._running = False
        self._hurried_at: float | None = None
        self._quiet_until = 0.0
        self._last_failure: str | None = None
        #: Whether a flush has run out of time since the last alert was added.
        self.overdue = False

    def add(self, alert: Alert) -> None:
        with self._changed:
            self._queue.add(alert)
            self.overdue = False
            if not self._running:
                self._start()
            if _is_fatal(alert):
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
            alert, skipped = self._queue.take(time.monotonic())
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
            while self._queue:
                now = time.monotonic()
                throttled = self._queue.delay(now)
                if now < self._quiet_until:
                    self._changed.wait(self._quiet_until - now)
                elif throttled and self._hurried_at is None:
                    self._changed.wait(throttled)
                else:
                    if throttled or self._out_of_grace():
                        self._queue.skip_to_last()
                    return self._queue.take(now)
            self._running, self._hurried_at = False, None
            self._changed.notify_all()
            return None

    def _deliver(self, alert: Alert, skipped: int) -> SendFailure | None:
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
                if self._queue and self._out_of_grace() and not _is_fatal(alert):
                    break
        return failure

    def _report(self, alert: Alert, failure: SendFailure | None) -> None:
        reason = failure.reason if failure else None
        if reason and reason != self._last_failure:
            log.warning("A webhook could not deliver a %r alert: %s.", alert.kind, reason)
        self._last_failure = reason
