"""A text file as runs. Its content says whether it is JSON or CSV, whatever its name is."""

import re

from ..._globs import Globs
from ..._json.encoding import decode
from ..files import JSON_SUFFIXES
from ..refusal import Refusal
from .delimited import read_table, title_of
from .histories import Histories
from .json_text import Documents, looks_like_json, make_strict
from .run import Run
from .table import Runs

_SIGNATURES = {
    b"PK\3\4": "a zip archive, such as a workbook or a checkpoint",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
}


def read_text(data: bytes) -> str:
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise Refusal(f"it is {kind}, and not an event file, JSON or CSV")
    text = decode(data).rstrip("\0")  # a power cut can leave zeros where the last lines were to go
    if "\0" in text[:4096]:
        raise Refusal("it is a binary file, and not an event file, JSON or CSV")
    if not text.strip():
        raise Refusal("it is empty")
    return text


def is_json(text: str, path: str) -> bool:
    return looks_like_json(text) or path.lower().endswith(JSON_SUFFIXES)


def runs_in(text: str, path: str, watched: Globs, *, growing: bool) -> list[Run]:
    """In a file that is `growing`, a CSV row is not whole until its line ends."""
    runs = Runs(path, watched)
    text = unfenced(text)
    if is_json(text, path):
        documents = Documents(make_strict(text)[0])
        if path.lower().endswith((".jsonl", ".ndjson")) and isinstance(documents.values[0], dict):
            documents.lines = documents.lines or [1]  # JSON Lines with one line so far
        if documents.torn_line:
            runs.notes.append(f"Line {documents.torn_line} is cut off, and was left out.")
        Histories(runs, title_of(path)).read(documents)
    else:
        whole_lines = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
        runs.add(read_table(whole_lines if growing else text, path, runs.notes))
    return runs.finished()


def unfenced(text: str) -> str:
    """Blank the lines of a Markdown fence, which come along with text copied from a chat."""
    return re.sub(r"(?m)^```\w*", "", text) if text.lstrip().startswith("```") else text
