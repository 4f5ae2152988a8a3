"""`Alert`, its kinds, and the line that says where it is from."""

import socket
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

from .._text import printable, quoted

AlertKind: TypeAlias = Literal[
    "nonfinite",
    "spike",
    "divergence",
    "recovered",
    "collapse",
    "stalled",
    "layer",
    "rollback",
    "stopped",
    "finding",
    "hang",
    "crash",
    "slowdown",
    # Only `report --follow` sends these.
    "unreadable",
    "silent",
]
#: The process may be about to end, so these go before any other.
FATAL_KINDS: tuple[AlertKind, ...] = ("stopped", "hang", "crash")


@dataclass(frozen=True, slots=True)
class Alert:
    """Something that happened to `tag` at `step`, in the run `run` on the machine `host`.

    `kind` is "stopped", "nonfinite", "spike", "divergence", "collapse", "stalled", "hang",
    "slowdown", "crash" or "recovered" from a watchdog; "finding", "rollback" or "layer" from a
    guard or `watch`; and "unreadable" or "silent" from `report --follow`. For a spike, a divergence
    or a collapse, `step` is where it began. `message` is plain text. The last line of a watchdog's
    message names the run and the host.
    """

    __module__ = "trainhealth"

    kind: AlertKind
    tag: str
    step: int
    message: str
    _: KW_ONLY
    run: str = ""
    host: str = field(default_factory=socket.gethostname)

    def __str__(self) -> str:
        return self.message


Sink: TypeAlias = Callable[[Alert], object]


def origin(run: str, host: str) -> str:
    """The line that says where an alert is from."""
    return f"Run {quoted(run)} on {printable(host)}." if run else f"On {printable(host)}."


def signed_alert(kind: AlertKind, tag: str, step: int, text: str, run: str) -> Alert:
    """An alert from this machine, whose message is `text` and then its origin."""
    host = socket.gethostname()
    return Alert(kind, tag, step, f"{text}\n{origin(run, host)}", run=run, host=host)
