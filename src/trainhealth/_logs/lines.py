"""The lines of a text file, in bounded memory."""

import re
from collections.abc import Callable
from typing import NamedTuple

from .._json.load import decode, decoder_for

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


def why_not_text(start: bytes) -> str | None:
    """The reason for refusing a binary file. None for text."""
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return f"it is {kind}, and not an event file or a log in text"
    text = decode(start[:4096])
    if 50 * len(_BINARY.findall(text)) > len(text.replace("\0", "")):
        return "it is a binary file, and not an event file or a log in text"
    return None


class LineReader:
    """Splits bytes into lines, and passes on all but blank ones and Markdown's fences.

    A carriage return gets a line number only in a file without line feeds.
    """

    def __init__(self, start: bytes, take: Callable[[Line], None]) -> None:
        """`start` is enough of the file to show its encoding."""
        self._take = take
        self._decoder = decoder_for(start)
        self._end = "\n" if "\n" in decode(start) or b"\r" not in start else "\r"
        self._number = 1
        self._rest = ""

    def feed(self, data: bytes) -> None:
        text = self._rest + self._decoder.decode(data).replace("\ufeff", "")
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._rest = text[end : end + MAX_LINE_CHARS]
        other_end = "\r" if self._end == "\n" else "\n"
        for line in text[:end].split(self._end):
            for part in line.split(other_end):
                if part and not part.isspace() and not part.startswith("```"):
                    self._take(Line(self._number, part))
            self._number += 1
        self._number -= 1

    def finish(self) -> None:
        """Pass on what follows the last line end. A power cut leaves zeros where it was to go."""
        text, self._rest = self._rest.rstrip("\0"), ""
        if text.strip() and not text.startswith("```"):
            self._take(Line(self._number, text, may_be_cut=True))


def lines_in(start: bytes) -> list[Line]:
    lines: list[Line] = []
    reader = LineReader(start, lines.append)
    reader.feed(start)
    reader.finish()
    return lines
