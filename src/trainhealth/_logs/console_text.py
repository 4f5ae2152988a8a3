"""From what a terminal was sent to plain lines of names and numbers, one for each print."""

import re
from collections.abc import Iterator
from itertools import pairwise

from .console_lines import is_counter, without_noise

_MAX_PRINT_CHARS = 20_000
_ESCAPES = re.compile(
    r"(?:\x1b|\\x1b|\ufffd|\^\[|#033)\[[\d;?]*[A-Za-z]|[\0\b\x1b]|\[[\d;]{1,8}m(?!\w\])"
)
#: Where other output follows one of tqdm's bars without a line end, or a bar follows other output.
_BAR_END = re.compile(
    r"""(?:it/s|s/it)(?: \] | (?=\{) )
      | \[\d++:[\d:]++[<,][^][]{0,40}?(?:/s|s/\w++) (?:,(?:[^][]|\[[^][]{0,200}\]){0,2000}+)? \]
      | \}(?=\ *+\d+%\|)""",
    re.VERBOSE,
)
_KERAS_BAR = re.compile(r"(?<!\d)(\d++)/(\d++) (?:\[[=>.]{10}|━{10})")
_FIRST_WORD = re.compile(r"[^\d\s]{3,40}")
_CELL = re.compile(r"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)(?:/\d+|[%GMKs:])?|-+|n/a|#na#", re.I)


def prints_in(line: str) -> list[str]:
    """Split a line into prints: a bar's carriage returns get lost, and ranks write at once."""
    line = _ESCAPES.sub("", line)
    if not (starts := sorted(_starts_of_prints(line))):
        return [line[:_MAX_PRINT_CHARS]]
    bounds = pairwise([0, *starts, len(line)])
    return [line[start:end][:_MAX_PRINT_CHARS] for start, end in bounds if start < end]


def _starts_of_prints(line: str) -> Iterator[int]:
    if "/s" in line or "s/" in line:
        yield from (bar.end() for bar in _BAR_END.finditer(line))
    if line.count("s/step") + line.count(" - ETA: ") > 1:
        # The count is padded to the width of the total, and may touch the number before it.
        bars = _KERAS_BAR.finditer(line)
        yield from (max(bar.start(), bar.end(1) - len(bar[2])) for bar in bars)
    if (word := _FIRST_WORD.match(line)) and line.count(word[0]) > 1:
        again = re.finditer(rf"(?:(?<=[\d}}])|(?<=nan)){re.escape(word[0])}", line)
        yield from (found.start() for found in again)


def header_in(text: str) -> list[list[str]]:
    """The names of the columns, in each way to split the line, if it may head a table."""
    if not re.search("loss|epoch|step|iter", text, re.IGNORECASE):
        return []
    text = re.split(r",{3,}\S*|\s[:-]\s", without_noise(text))[-1].strip(" \t|│#")
    ways = [re.split(r"\s*[|│\t]\s*|\s{2,}", text), text.split()]
    return [
        names
        for names in ways
        if len(names) > 1
        and all(re.fullmatch(r"[^\W\d][^:=,]{0,40}", name) for name in names)
        and (is_counter(names[0]) or any("loss" in name.lower() for name in names))
    ]


def as_pairs(text: str, header: list[list[str]]) -> str | None:
    """A row of the table as a line of names and numbers, followed by its progress bar."""
    row, bar = text, ""
    if found := re.search(r":? +\d+% ?[|━─]|: \d+% ", text):
        row, bar = text[: found.start()], text[found.start() :].lstrip(":")
    row = re.sub(r"(?<!\S)\d+:\d\d(:\d\d)?(?=[\s|]*$)|No log", "-", row)
    cells = re.split(r"[\s|│]+", row.strip(" \t|│"))
    count = next(
        (i for i, cell in enumerate(reversed(cells)) if not _CELL.fullmatch(cell)), len(cells)
    )
    fits = [names for names in header if len(names) == count]
    if not fits and count == len(cells) > 1:  # the last columns are filled only now and then
        fits = [names for names in header if len(names) > count and is_counter(names[0])]
    if not fits:
        return None
    pairs = zip(fits[0], cells[-count:], strict=False)
    return ", ".join(f"{name}: {cell}" for name, cell in pairs if cell.strip("-")) + f", {bar}"
