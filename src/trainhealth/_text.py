"""Users' text, made harmless for the place where it is shown."""

import re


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
