"""The options of `trainhealth run`, which reach its processes through the environment."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from .._text import printable

_VARIABLE = "TRAINHEALTH_RUN"


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    #: Arguments of `Watchdog`.
    watchdog: dict[str, Any]
    webhook: str | None
    protect: bool
    rollback: bool
    #: Gets a folder for each run that has no writer of its own. It is made when first needed.
    directory: str
    #: Begins the path of a file by which ranks tell their launcher that they have had work.
    marker: str

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self | None:
        saved = os.environ.get(_VARIABLE)
        return cls(**json.loads(saved)) if saved else None


def say(text: str) -> None:
    """One line on standard error. Not through `logging`, which the script may have silenced."""
    with suppress(OSError, ValueError):  # it is closed
        sys.stderr.write(f"trainhealth: {printable(text)}\n")
