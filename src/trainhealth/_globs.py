"""Tag patterns, as `Watchdog(tags=...)` and `SummaryWriter(history=...)` take them."""

import fnmatch
import re
from collections.abc import Iterable


class Globs:
    """Shell-style patterns that ignore letter case. `*` crosses slashes.

    A pattern also matches its own text, so that a tag such as `loss[0]` can be named as it is.
    """

    def __init__(self, patterns: str | Iterable[str] | None, argument: str) -> None:
        given = () if patterns is None else patterns
        if isinstance(given, str) or not isinstance(given, Iterable):
            given = (given,)
        self.patterns = tuple(given)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"{argument} must be a glob or several globs, got {patterns!r}")
        choices = [rf"{fnmatch.translate(p)}|{re.escape(p)}\Z" for p in self.patterns]
        self._regex = re.compile("|".join(choices) or "(?!)", re.IGNORECASE)

    def match(self, tag: str) -> bool:
        return self._regex.match(tag) is not None
