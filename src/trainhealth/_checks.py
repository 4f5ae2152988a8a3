"""Checks of the numbers that a writer, a watchdog or a webhook is set up with, and of states."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def positive_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value!r}")
    return operator.index(value)


def positive_number(value: Any, name: str) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


@contextmanager
def loading(what: str, state: Mapping[str, Any], version: int) -> Iterator[None]:
    """Turns whatever is wrong with a saved state into a ValueError that says so."""
    try:
        if state["version"] > version:
            raise ValueError(f"its version, {state['version']}, needs a newer trainhealth")
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot load {what}: {cause}.") from None
