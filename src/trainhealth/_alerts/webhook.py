"""`Webhook`: a sink that POSTs alerts.

The URL is a secret, so a `Webhook` does not hold it. It holds a key to a table in this module, and
no repr, debugger, config dump or pickle of the object can show it.
"""

import atexit
import hashlib
import multiprocessing.context
import os
import time
import weakref
from functools import partial
from typing import Any

from .._checks import positive_number
from .._lifecycle import at_worker_exit
from .._log import log
from .alert import Alert
from .formats import PAYLOADS, Format, build_post, guess_format
from .sender import SendFailure, WebhookSender, check_url, post

#: A flush allows for one request to time out, and this long for the rest.
_SPARE_SECONDS = 5.0

_urls: dict[str, str] = {}
#: Each sender's thread keeps it here for as long as it has work, with its time for a flush.
_senders: weakref.WeakKeyDictionary[WebhookSender, float] = weakref.WeakKeyDictionary()
_exiting = False


class Webhook:
    """An alert sink for Slack, Discord, Teams, ntfy or any server that takes JSON.

    A call returns immediately, and a background thread posts the alerts in order. A failure is a
    warning. Timeouts, lost connections and the statuses 408, 429 and 5xx get up to five attempts,
    spaced as `Retry-After` asks. Redirects are not followed. `https_proxy` and `no_proxy` apply.

    Ten alerts go at once, then one every 10 s. If over twenty wait, the oldest are dropped, and
    the next one says how many. Before a watchdog raises, and at exit, it waits as in `flush`. A
    process that is killed by a signal loses what it has not sent.

    Long messages are cut: to 4,000 characters for Slack, 4,000 bytes for ntfy, and 2,000
    characters for Discord and Teams. Mentions, markup and link previews are off. "json" posts
    `version` (1), the fields of the `Alert` verbatim, `skipped`, and an escaped `text` to show in
    a chat. "teams" posts an Adaptive Card beside those fields. On ntfy, a stop, a hang and a crash
    have high priority.

    A copy works in the same process and in those that `multiprocessing` starts. Unpickled anywhere
    else it has no URL, and warns.

    Args:
        url: Where to POST, with `user:password@` for basic authentication. It is never logged,
            shown or saved.
        format: "slack", "discord", "teams", "ntfy" or "json". By default it goes by the URL's host.
        timeout: Seconds for which one request may stall.
    """

    __module__ = "trainhealth"

    _sender: WebhookSender | None

    def __init__(self, url: str, *, format: Format | None = None, timeout: float = 10.0) -> None:
        url = check_url(url)
        if format is not None and format not in PAYLOADS:
            raise ValueError(f"format must be one of {', '.join(map(repr, PAYLOADS))}, or None")
        key = hashlib.sha256(url.encode()).hexdigest()
        timeout = positive_number(timeout, "timeout")
        self.__setstate__((key, format or guess_format(url), timeout, url))

    def __call__(self, alert: Alert) -> None:
        if not isinstance(alert, Alert):
            raise TypeError(f"A Webhook takes an Alert, not {type(alert).__name__}")
        if multiprocessing.parent_process():
            at_worker_exit(_at_exit)
        self._sender_of_this_process().add(alert)
        if _exiting:
            self.flush()

    def flush(self) -> bool:
        """Wait for the alerts given so far, for at most `timeout` + 5 s. False if that ran out."""
        return _flush(self._sender_of_this_process(), self._timeout + _SPARE_SECONDS)

    def __repr__(self) -> str:
        return f"Webhook(<secret>, format={self._format!r})"

    def _sender_of_this_process(self) -> WebhookSender:
        if self._sender is None or self._sender not in _senders:
            self._sender = WebhookSender(partial(_send, self._key, self._format, self._timeout))
            _senders[self._sender] = self._timeout + _SPARE_SECONDS
        return self._sender

    def __getstate__(self) -> tuple[Any, ...]:
        # The URL travels only down the pipe to a process that is being started.
        spawning = multiprocessing.context.get_spawning_popen() is not None
        return self._key, self._format, self._timeout, _urls.get(self._key) if spawning else None

    def __setstate__(self, state: tuple[str, Format, float, str | None]) -> None:
        self._key, self._format, self._timeout, url = state
        self._sender = None
        if url:
            _urls[self._key] = url


def _send(
    key: str, format: Format, timeout: float, alert: Alert, skipped: int
) -> SendFailure | None:
    if key not in _urls:
        reason = "its URL is not saved in a pickle; create a new Webhook in this process"
        return SendFailure(reason, transient=False)
    try:
        return post(build_post(_urls[key], format, alert, skipped), timeout)
    except Exception as error:  # whose message might quote the URL
        return SendFailure(type(error).__name__, transient=False)


def _flush(sender: WebhookSender, seconds: float) -> bool:
    done = sender.flush(seconds)
    if not done:
        log.warning("Stopped waiting for a webhook: its last alert may not have been delivered.")
    return done


def flush_webhooks() -> None:
    """Flush all webhooks concurrently, except those whose last flush timed out."""
    started = time.monotonic()
    waiting = {sender: seconds for sender, seconds in _senders.items() if not sender.overdue}
    for sender in waiting:
        sender.flush(0)
    for sender, seconds in waiting.items():
        _flush(sender, started + seconds - time.monotonic())


@atexit.register
def _at_exit() -> None:
    global _exiting
    _exiting = True
    flush_webhooks()


if hasattr(os, "register_at_fork"):
    # The parent's threads do not exist in the child, and its alerts are the parent's to send.
    os.register_at_fork(after_in_child=_senders.clear)
