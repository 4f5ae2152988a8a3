"""Writing strict JSON. No large value is ever given to orjson at once: see `plain`."""

import json
import mmap
import os
from typing import Any, NamedTuple

import orjson

from .._fs import StrPath, replacing
from .numbers import NONFINITE_NAMES, Nonfinite, format_integer, names_for
from .plain import Spelling, plain_copy
from .walk import MAX_DEPTH, Walk

# The same strings to any other reader, but `loads` converts only the spelling without an escape.
_ESCAPES = {name: orjson.Fragment(f'"\\u{ord(name[0]):04x}{name[1:]}"') for name in NONFINITE_NAMES}
_STRING_PIECE = 1 << 16
# In bytes: more than orjson reserves for any piece, plus the text written between two checks.
_HEADROOM = 1 << 24
_CHECK_EVERY = 1 << 20


def dumps(
    obj: object,
    *,
    nonfinite: Nonfinite = "string",
    indent: int | None = None,
    sort_keys: bool = False,
) -> str:
    """Return strict JSON for anything that `sanitize` accepts. `loads` restores NaN and Inf.

    A string that reads "NaN", "Infinity" or "-Infinity" is escaped, so that it loads as a string.

    Args:
        nonfinite: "string" writes NaN and Inf as those three strings, and "null" as null.
        indent: Spaces for each level. By default the text is one line.
        sort_keys: Whether to sort each object's keys.
    """
    return b"".join(_encode(obj, nonfinite, indent, sort_keys)).decode()


def save_json(
    obj: object,
    path: StrPath,
    *,
    nonfinite: Nonfinite = "string",
    indent: int | None = None,
    sort_keys: bool = False,
) -> None:
    """Write what `dumps` returns to a local file or an fsspec URL, as UTF-8 and atomically.

    A failed save raises and keeps the old file. Locally, the file and its directory are synced, `~`
    is expanded, missing directories are created, a symbolic link is followed and permissions are
    kept. Other hard links keep the old content. A pipe or device is written to directly.

    On S3, Google Cloud Storage and Azure a save is one upload. On other file systems it is an
    upload and a move, and is as atomic as that move.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"save_json(obj, path) needs a path or a URL, not {type(path).__name__}")
    parts = _encode(obj, nonfinite, indent, sort_keys)
    with replacing(os.path.expanduser(path)) as file:
        file.writelines(parts)
        file.write(b"\n")


def _encode(obj: object, nonfinite: Nonfinite, indent: int | None, sort_keys: bool) -> list[bytes]:
    if indent is not None and (not isinstance(indent, int) or indent < 0):
        raise ValueError(f"indent must be None or a number of spaces, not {indent!r}")
    options = orjson.OPT_SORT_KEYS if sort_keys else 0
    if indent is not None:
        options |= orjson.OPT_INDENT_2
    spelling = Spelling(names_for(nonfinite), _ESCAPES, True)
    if (whole := plain_copy(obj, MAX_DEPTH, spelling)) and (text := _dump(whole[0], options)):
        return [_reindented(text, indent)]
    encoder = _Encoder(options, indent)
    walked = Walk(spelling, encoder.encode_piece, sort_keys=sort_keys).run(obj)
    encoder.add(walked, b"" if indent is None else b"\n")
    return encoder.parts


def _dump(plain: object, options: int) -> bytes:
    """Encode with orjson. Returns nothing for a lone surrogate, too rare to check for first."""
    try:
        return orjson.dumps(plain, option=options)
    except orjson.JSONEncodeError:
        return b""


class _EncodedItems(NamedTuple):
    """The text of some items of a container, without the brackets."""

    text: bytes


class _Encoder:
    """Encodes the plain pieces during a walk, and then joins them with the values between.

    What it keeps are copies, since a result of orjson holds on to all the room that it reserved.
    """

    def __init__(self, options: int, indent: int | None) -> None:
        self.parts: list[bytes] = []
        self._options = options
        self._indent = indent
        self._until_check = 0

    def encode_piece(self, plain: object) -> _EncodedItems | None:
        text = self._dump(plain)
        return _EncodedItems(text[1:-1].rstrip(b"\n")) if text else None

    def add(self, value: Any, margin: bytes) -> None:
        """Append a value's text. `margin` starts a line at its level, or is empty for one line."""
        kind = type(value)
        if kind is list or kind is dict:
            self._add_container(value, margin)
        elif kind is str:
            self._add_string(value)
        elif kind is int:
            self.parts.append(format_integer(value).encode())
        else:
            self.parts.append(bytes(memoryview(self._dump(value))))

    def _add_container(self, container: list[Any] | dict[str, Any], margin: bytes) -> None:
        parts, inner = self.parts, margin + b" " * (self._indent or 0)
        is_dict = isinstance(container, dict)
        parts.append(b"{" if is_dict else b"[")
        members = container.items() if isinstance(container, dict) else enumerate(container)
        for number, (key, item) in enumerate(members):
            if number:
                parts.append(b",")
            if type(item) is _EncodedItems:
                text = _reindented(item.text, self._indent)
                parts.append(text.replace(b"\n", margin) if margin else text)
                continue
            parts.append(inner)
            if isinstance(key, str):
                self._add_string(key)
                parts.append(b": " if margin else b":")
            self.add(item, inner)
        parts.append((margin if container else b"") + (b"}" if is_dict else b"]"))

    def _add_string(self, string: str) -> None:
        self.parts.append(b'"')
        for start in range(0, len(string), _STRING_PIECE):
            piece = string[start : start + _STRING_PIECE]
            if not (quoted := self._dump(piece)):  # Python escapes a lone surrogate as JSON does
                quoted = json.dumps(piece, ensure_ascii=False).encode(errors="backslashreplace")
            self.parts.append(quoted[1:-1])
        self.parts.append(b'"')

    def _dump(self, plain: object) -> bytes:
        """Encode a piece. Raises `MemoryError` when address space is low, or orjson could crash."""
        if self._until_check <= 0:
            self._until_check = _CHECK_EVERY
            try:
                mmap.mmap(-1, _HEADROOM).close()
            except OSError:
                raise MemoryError("too little memory is left to write this JSON") from None
        text = _dump(plain, self._options)
        self._until_check -= len(text) + 1024  # and the objects around it
        return text


def _reindented(data: bytes, indent: int | None) -> bytes:
    """Change the indentation from two spaces, the only width that orjson has."""
    if indent is None or indent == 2:
        return data
    # Tabs count the levels meanwhile. Inside a string, neither they nor newlines are ever raw.
    depth = 0
    while (old := b"\n" + b"\t" * depth + b"  ") in data:
        depth += 1
        data = data.replace(old, b"\n" + b"\t" * depth)
    return data.replace(b"\t", b" " * indent)
