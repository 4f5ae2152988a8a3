"""Standard output and error, which may be a terminal, a file, or a pipe that closes early."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Literal, TypeAlias

from .._logs.series import Progress
from .._text import printable

Colour: TypeAlias = Literal["red", "green", "yellow"]

_CODES = {"red": "1;31", "green": "1;32", "yellow": "1;33"}
#: A read that takes less time than this shows no bar.
_PROGRESS_AFTER_SECONDS = 0.5


def paint(text: str, colour: Colour) -> str:
    wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    # Of Windows's terminals, only the one that sets WT_SESSION is sure to understand the codes.
    able = sys.stdout.isatty() and (os.name != "nt" or "WT_SESSION" in os.environ)
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m" if wanted and able else text


def show(text: str) -> None:
    """Write lines that are already safe to show. Once nobody reads them, they go nowhere."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again at exit, and would complain then and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stderr.write(f"trainhealth: {printable(message)}\n")


@contextlib.contextmanager
def progress_bar(total: int, doing: str = "Reading", unit: str = "B") -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=doing,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=_PROGRESS_AFTER_SECONDS,
        leave=False,
    ) as bar:
        yield bar.update
