"""One HTTP POST, and what to make of the answer.

Nothing that leaves this module holds any part of the URL, so it passes on neither a library's
message nor a server's: both may quote it.
"""

import base64
import codecs
import json
import math
import os
import time
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from ssl import SSLError
from typing import NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from .. import __version__

_MAX_ANSWER_BYTES = 4096

# Otherwise the first request imports this on its thread, and a child forked meanwhile is left with
# half of it, and can resolve no host name.
codecs.lookup("idna")


class Failure(NamedTuple):
    reason: str
    transient: bool
    #: Seconds for which the server asked to be left alone.
    retry_after: float = 0.0


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow with a GET, which loses the alert and looks like success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def check_url(url: object) -> str:
    """The URL without the space around it, as when it was read from a file."""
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


def post(url: str, body: bytes, timeout: float) -> Failure | None:
    try:
        build_opener(_NoRedirects).open(_request(url, body), timeout=timeout).close()
    except HTTPError as answer:
        with answer:
            transient = answer.code in (408, 429) or answer.code >= 500
            return Failure(f"HTTP {answer.code}", transient, _retry_after(answer))
    except (OSError, HTTPException) as error:
        cause = error.reason if isinstance(error, URLError) else error
        return Failure(_name(cause), transient=True)
    return None


def _request(url: str, body: bytes) -> Request:
    # Discord's firewall may turn away a library's default agent.
    headers = {"Content-Type": "application/json", "User-Agent": f"trainhealth/{__version__}"}
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    if login:  # which urllib would take for a part of the host's name
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    return Request(parts._replace(netloc=host).geturl(), body, headers)


def _name(cause: object) -> str:
    number = getattr(cause, "errno", None)
    if isinstance(number, int) and number > 0 and not isinstance(cause, SSLError):
        return os.strerror(number)
    return type(cause).__name__


def _retry_after(answer: HTTPError) -> float:
    """From the header, as seconds or as a date; failing that from the body, as Discord has it."""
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
