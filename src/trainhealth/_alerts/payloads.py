"""An alert as the JSON that each service takes, with users' text kept as text."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from .._text import encodable, printable, shortened
from .alert import Alert, origin

Format: TypeAlias = Literal["slack", "discord", "json"]

_SLACK_LIMIT = 4000  # longer text is split into several messages
_DISCORD_LIMIT = 2000  # longer content is refused
_DISCORD_SUPPRESS_EMBEDS = 1 << 2
_ZERO_WIDTH_SPACE = "\u200b"


def guess_format(url: str) -> Format:
    parts = urlsplit(url)
    domain = ".".join((parts.hostname or "").split(".")[-2:])
    if domain in ("discord.com", "discordapp.com"):
        return "slack" if parts.path.endswith("/slack") else "discord"
    return "slack" if domain in ("slack.com", "slack-gov.com") else "json"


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


def _json(alert: Alert, skipped: int) -> dict[str, Any]:
    fields = {k: encodable(v) if isinstance(v, str) else v for k, v in asdict(alert).items()}
    # With `text`, the chat servers that imitate Slack take this format too.
    return {"version": 1, **fields, "skipped": skipped, "text": _slack(alert, skipped)["text"]}


PAYLOADS: dict[Format, Callable[[Alert, int], dict[str, Any]]] = {
    "slack": _slack,
    "discord": _discord,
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


def _fit(alert: Alert, skipped: int, escape: Callable[[str], str], limit: int) -> str:
    """The message, cut short if need be, between a title and a line on where it is from."""
    signature = origin(alert.run, alert.host)
    body = alert.message.removesuffix(signature).rstrip()[:limit]
    body = "\n".join(map(printable, body.split("\n")))
    signature = shortened(signature, limit // 8)
    if skipped:
        signature += f" ({skipped} earlier alerts were not sent.)"
    while True:
        text = escape(f"[trainhealth] {alert.kind}\n{body}\n{signature}")
        # UTF-16 units, the strictest way in which a server may count characters.
        if len(text.encode("utf-16-le")) // 2 <= limit or len(body) < 10:
            return text
        body = shortened(body, len(body) * 9 // 10)
