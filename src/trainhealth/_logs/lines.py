"""The lines of a text file, in bounded memory."""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

from .._json.load import decode, decoder_for
from .files import InputError
from .series import Run

#: The rest of a longer line is left out, which makes a row torn.
MAX_LINE_CHARS = 8 * 2**20
_SIGNATURES = {
    b"PK\3\4": "a zip archive, such as a workbook or a checkpoint",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
}
#: Terminals know the others. A power cut leaves long runs of zeros.
_BINARY = re.compile("[\1-\6\x0e-\x1a\x1c-\x1f]|(?<!\0)\0{1,7}(?=[^\0])")


class Line(NamedTuple):
    number: int
    text: str
    #: The file ends before the line does.
    may_be_cut: bool = False


class LineFormat(Protocol):
    """Reads one of the formats that have a record on each line."""

    def take(self, line: Line) -> None: ...

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        """The runs in the lines so far. What has to be copied goes into `scratch`."""


def check_is_text(start: bytes) -> None:
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"it is {kind}, and not an event file or a log in text")
    text = decode(start[:4096])
    if 50 * len(_BINARY.findall(text)) > len(text.replace("\0", "")):
        raise InputError("it is a binary file, and not an event file or a log in text")


class LineReader:
    """Splits bytes into lines. A carriage return gets a line number only without line feeds."""

    def __init__(self, start: bytes) -> None:
        """`start` is enough of the file to show its encoding."""
        self._decoder = decoder_for(start)
        self._end = "\n" if "\n" in decode(start) or b"\r" not in start else "\r"
        self._number = 1
        self._rest = ""

    def feed(self, data: bytes) -> Iterator[Line]:
        """The lines that `data` completes, without blank ones and Markdown's fences."""
        text = self._rest + self._decoder.decode(data).replace("\ufeff", "")
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._rest = text[end : end + MAX_LINE_CHARS]
        other_end = "\r" if self._end == "\n" else "\n"
        for line in text[:end].split(self._end):
            for part in line.split(other_end):
                if part and not part.isspace() and not part.startswith("```"):
                    yield Line(self._number, part)
            self._number += 1
        self._number -= 1

    def last_line(self) -> list[Line]:
        """What follows the last line end. A power cut leaves zeros where it was to go."""
        text, self._rest = self._rest.rstrip("\0"), ""
        is_line = text.strip() and not text.startswith("```")
        return [Line(self._number, text, may_be_cut=True)] if is_line else []


def lines_in(start: bytes) -> list[Line]:
    reader = LineReader(start)
    return [*reader.feed(start), *reader.last_line()]
