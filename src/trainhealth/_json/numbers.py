"""Spelling NaN and Inf, which JSON lacks, and integers too long for `str` and `int`."""

from decimal import Decimal
from typing import Literal, TypeAlias

Nonfinite: TypeAlias = Literal["string", "null"]
#: What is written for NaN, +Inf and -Inf.
Names: TypeAlias = tuple[str | None, str | None, str | None]

NONFINITE_NAMES = ("NaN", "Infinity", "-Infinity")

#: Converting to and from decimal takes quadratic time: a fraction of a second at this length.
MAX_DIGITS = 100_000
_MAX_BITS = 332_192  # the most that always fit in MAX_DIGITS


def names_for(nonfinite: Nonfinite) -> Names:
    if nonfinite not in ("string", "null"):
        raise ValueError(f"nonfinite must be 'string' or 'null', not {nonfinite!r}")
    return NONFINITE_NAMES if nonfinite == "string" else (None, None, None)


def nonfinite_name(number: float) -> str:
    if number != number:
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def is_too_long(number: int) -> bool:
    return number.bit_length() > _MAX_BITS and abs(number) >= 10**MAX_DIGITS


def format_integer(number: int) -> str:
    """`str(number)`, by way of `Decimal`, which is exempt from Python's limit of 4,300 digits."""
    return str(Decimal(number))


def parse_integer(text: str) -> int:
    """`int(text)`, with our limit in place of Python's."""
    if len(text) < 100:
        return int(text)
    if (digits := len(text.removeprefix("-"))) > MAX_DIGITS:
        raise ValueError(f"an integer has {digits:,} digits, and the limit is {MAX_DIGITS:,}")
    return int(Decimal(text))
