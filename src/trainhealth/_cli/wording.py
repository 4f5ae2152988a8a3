"""Small pieces of English."""

from collections.abc import Sequence

from .._text import quoted


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(first_step: int, last_step: int) -> str:
    return f"step {first_step}" if first_step == last_step else f"steps {first_step} to {last_step}"


def listed(names: Sequence[str], limit: int = 10) -> str:
    shown = ", ".join(map(quoted, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
