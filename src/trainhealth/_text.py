"""Users' text, made harmless for the place where it is shown, and small pieces of English."""

import re
from collections.abc import Sequence

_INDICES_SHOWN = 1024


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out line breaks, control codes and direction marks, for one line of a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quoted(text: str) -> str:
    """A tag or a name as it stands in a message."""
    return f"'{printable(shortened(text))}'"


def code_span(text: str) -> str:
    """One line of Markdown that shows `text` literally, in a span that the text cannot close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest + 1)
    return f"{fence} {printable(text)} {fence}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{float(f'{seconds:.2g}'):g} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def span(first_step: int, last_step: int) -> str:
    return f"step {first_step}" if first_step == last_step else f"steps {first_step} to {last_step}"


def joined(names: Sequence[str], limit: int) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return printable(", ".join(names[:limit])) + more


def listed(names: Sequence[str], limit: int = 10) -> str:
    return joined([*map(quoted, names[:limit]), *names[limit:]], limit)


def listed_indices(indices: Sequence[object]) -> str:
    return joined(list(map(repr, indices)), _INDICES_SHOWN)
