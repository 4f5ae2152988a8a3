"""Whether a file in a directory is a log, judged by samples so that no data set is read whole."""

import re
from collections import Counter

from .._globs import Globs
from .._json.load import decode, decoder_for
from .csv_logs import find_header
from .files import JSON_SUFFIXES, File, Unpacked
from .json_logs import looks_like_json
from .lines import lines_in
from .table import VALUE_NAMES, find_name

_SAMPLE_BYTES = 2**18
_LOG_NAME = re.compile(r"(?<![a-z])(?:logs?|out|output|err|stdout|stderr)(?![a-z])|\.[oe]\d+$")
_LIST_OF_STEPS = re.compile(r'(?:step|epoch|iter|iteration)s?"\s*:\s*\[\s*\d')
#: After a name: a list or an object, the end of a label in a row, or a number.
_VALUE = r"""(?:"\s*:\s*(?P<nested>[\[{])|",\ ?"|[\s"':=(\[|-]+(?:[-+.]?\d|nan|inf|tensor))"""


def is_log(file: File, start: bytes, stream: Unpacked, watched: Globs, *, growing: bool) -> bool:
    """Whether a watched name shows with values at the file's start, middle or end."""
    if watched.match(file.name):
        return bool(start.strip())
    name, words = file.name.lower(), _words(watched)
    is_called_log = _LOG_NAME.search(name) and not name.endswith((*JSON_SUFFIXES, ".csv", ".tsv"))
    if is_called_log and not growing:
        return _mentions(stream, words + ["traceback ("] * name.endswith(".out"), start)
    text = decode(_samples(file, start, stream))
    lower = text.replace("\u0130", "I").lower()  # the one letter that would become two
    is_json = looks_like_json(text)
    if is_json and file.size > len(start) and _LIST_OF_STEPS.search(lower):
        return True  # the names of the lists after it may lie anywhere
    if not any(word in lower for word in words):
        return False
    if is_called_log:
        return True
    head = lines_in(start[: 2**16])
    header = None if is_json else find_header(head)
    if header and header.share_of_rows(head) >= 0.5:
        has_tags = find_name(header.names, VALUE_NAMES) and header.has_column(watched)
        return bool(has_tags) or any(map(watched.match, header.names))
    # A tokenizer has each name once.
    return _has_values(text, lower, words, times=1 if is_json and file.size <= len(start) else 2)


def _samples(file: File, start: bytes, stream: Unpacked) -> bytes:
    samples = [start]
    if file.size > len(start) and not stream.is_packed:
        for offset in (file.size // 2, file.size - _SAMPLE_BYTES):
            stream.seek(max(offset, len(start)) // 4 * 4)  # not into a character of UTF-32
            samples.append(stream.read(_SAMPLE_BYTES))
    return b"".join(samples)


def _mentions(stream: Unpacked, words: list[str], start: bytes) -> bool:
    """Whether one of the `words` is anywhere in the file. Warnings can fill all samples."""
    stream.seek(0)
    decoder = decoder_for(start)
    while data := stream.read(_SAMPLE_BYTES):
        if any(map(decoder.decode(data).lower().__contains__, words)):
            return True
    return False


def _words(watched: Globs) -> list[str]:
    """For each glob, a text that all its tags hold, wherever in a file their parts stand."""
    parts = (re.split(r"\[.*?\]|[*?/]", pattern.lower()) for pattern in watched.patterns)
    return [max(reversed(pieces), key=len) for pieces in parts]


def _has_values(text: str, lower: str, words: list[str], *, times: int) -> bool:
    """Whether a name with one of the `words` leads a list, or leads numbers so many `times`."""
    seen: Counter[str] = Counter()
    for word in words:
        for found in re.finditer(rf"({re.escape(word)}[\w/.@-]{{0,80}}+){_VALUE}", lower):
            name = re.split(r"[^\w/.@▁-]", text[max(0, found.start() - 40) : found.end(1)])[-1]
            seen[name] += 1
            if found["nested"] or seen[name] >= times:
                return True
    return False
