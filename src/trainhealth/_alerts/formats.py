"""An alert as the request that each service takes, with users' text kept as text."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple, TypeAlias
from urllib.parse import parse_qs, urlsplit

from .. import __version__
from .._text import encodable, printable, shortened
from .alert import FATAL_KINDS, Alert, origin

Format: TypeAlias = Literal["slack", "discord", "teams", "ntfy", "json"]

_DOMAINS: dict[str, Format] = {
    "slack.com": "slack",
    "slack-gov.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "webhook.office.com": "teams",
    "logic.azure.com": "teams",
    "api.powerplatform.com": "teams",
    "ntfy.sh": "ntfy",
}
_SLACK_LIMIT = 4000  # longer text is split into several messages
_DISCORD_LIMIT = 2000  # longer content is refused
_TEAMS_LIMIT = 2000  # which keeps the whole body under the 28 KB that Teams takes
_TEAMS_BLOCKS = 30
_NTFY_LIMIT = 4000  # in bytes; from 4,096 on, a message becomes an attachment
_DISCORD_SUPPRESS_EMBEDS = 1 << 2
# Discord may block an agent of another form. It wants a URL, and this project has no home page.
_DISCORD_AGENT = f"DiscordBot (https://trainhealth.invalid, {__version__})"
_ZERO_WIDTH_SPACE = "\u200b"


class Post(NamedTuple):
    url: str
    body: bytes
    headers: dict[str, str]


def guess_format(url: str) -> Format:
    host = urlsplit(url).hostname or ""
    known = (format for domain, format in _DOMAINS.items() if f".{host}".endswith(f".{domain}"))
    format = next(known, "ntfy" if host.startswith("ntfy.") else "json")
    return "slack" if format == "discord" and urlsplit(url).path.endswith("/slack") else format


def build_post(url: str, format: Format, alert: Alert, skipped: int) -> Post:
    """The HTTP request for an alert. `skipped` alerts were dropped before this one."""
    headers = {"Content-Type": "application/json", "User-Agent": f"trainhealth/{__version__}"}
    parts = urlsplit(url)
    if "discord" in (format, guess_format(parts._replace(path="").geturl())):
        headers["User-Agent"] = _DISCORD_AGENT
        # Without this, Discord reports success for a message that it has not saved.
        if "wait" not in parse_qs(parts.query):
            url = parts._replace(query=f"{parts.query}&wait=true".lstrip("&")).geturl()
    payload = PAYLOADS[format](alert, skipped)
    if isinstance(payload, dict):
        return Post(url, json.dumps(payload, ensure_ascii=False).encode(), headers)
    headers["Content-Type"] = "text/plain; charset=utf-8"
    if alert.kind in FATAL_KINDS:
        headers["Priority"] = "high"
    return Post(url, payload.encode(), headers)


def _slack(alert: Alert, skipped: int) -> dict[str, Any]:
    return {
        "text": _fit(alert, skipped, _escape_for_slack, _SLACK_LIMIT),
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _discord(alert: Alert, skipped: int) -> dict[str, Any]:
    # Discord cannot switch Markdown off, but shows a code block as it is.
    block = "```\n{}\n```"
    return {
        "content": block.format(_fit(alert, skipped, _escape_for_discord, _DISCORD_LIMIT - 8)),
        "allowed_mentions": {"parse": []},
        "flags": _DISCORD_SUPPRESS_EMBEDS,
    }


def _teams(alert: Alert, skipped: int) -> dict[str, Any]:
    # A `TextRun` is plain text, whereas a `TextBlock` is Markdown.
    title, *lines = _fit(alert, skipped, str, _TEAMS_LIMIT).split("\n")
    runs = [
        {"text": title, "weight": "Bolder"},
        *({"text": paragraph} for paragraph in _paragraphs(lines)),
    ]
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [
            {"type": "RichTextBlock", "inlines": [{"type": "TextRun", **run}]} for run in runs
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    # A flow of the user's own has the same kind of URL, and reads the fields of the JSON format.
    brief = replace(alert, message=shortened(alert.message, _TEAMS_LIMIT // 2))
    return {**_json(brief, skipped), "type": "message", "attachments": [attachment]}


def _paragraphs(lines: list[str]) -> list[str]:
    """A Teams text block for each line, since some clients ignore line breaks. Each is 70 bytes."""
    *first, origin_line = filter(None, lines)
    rest = " ".join(first[_TEAMS_BLOCKS:])
    return list(filter(None, [*first[:_TEAMS_BLOCKS], rest, origin_line]))


def _ntfy(alert: Alert, skipped: int) -> str:
    return _fit(alert, skipped, str, _NTFY_LIMIT, size=lambda text: len(text.encode()))


def _json(alert: Alert, skipped: int) -> dict[str, Any]:
    fields = {k: encodable(v) if isinstance(v, str) else v for k, v in asdict(alert).items()}
    # With `text`, the chat servers that imitate Slack take this format too.
    return {"version": 1, **fields, "skipped": skipped, "text": _slack(alert, skipped)["text"]}


PAYLOADS: dict[Format, Callable[[Alert, int], dict[str, Any] | str]] = {
    "slack": _slack,
    "discord": _discord,
    "teams": _teams,
    "ntfy": _ntfy,
    "json": _json,
}


def _escape_for_slack(text: str) -> str:
    # Slack decodes these three entities and no others.
    return _defuse(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _escape_for_discord(text: str) -> str:
    return re.sub("`(?=`)", f"`{_ZERO_WIDTH_SPACE}", _defuse(text))


def _defuse(text: str) -> str:
    """Break mentions for the servers that honour a bare `@channel` whatever they are told."""
    return re.sub(r"(?<![^\W_])@(?=\w)", f"@{_ZERO_WIDTH_SPACE}", text)


def _utf16_units(text: str) -> int:
    """The length in UTF-16, which is the strictest way for a server to count characters."""
    return len(text.encode("utf-16-le")) // 2


def _fit(
    alert: Alert,
    skipped: int,
    escape: Callable[[str], str],
    limit: int,
    size: Callable[[str], int] = _utf16_units,
) -> str:
    """The message, cut short if need be, between a title and a line on where it is from."""
    signature = origin(alert.run, alert.host)
    body = alert.message.removesuffix(signature).rstrip()[:limit]
    body = "\n".join(map(printable, body.split("\n")))
    signature = shortened(signature, limit // 8)
    if skipped:
        signature += f" ({skipped} earlier alerts were not sent.)"
    while True:
        text = escape(f"[trainhealth] {alert.kind}\n{body}\n{signature}")
        if size(text) <= limit or len(body) < 10:
            return text
        body = shortened(body, len(body) * 9 // 10)
