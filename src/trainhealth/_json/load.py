"""Reading our JSON, and what other tools call JSON.

The parser is the standard library's: orjson refuses NaN and lone surrogates, and silently rounds
integers beyond 64 bits.
"""

import codecs
import json
import os
import re
from typing import Any, cast

from .._fs import StrPath, local_path, remote_filesystem
from .._text import printable
from .numbers import parse_integer

# A whole string, so not one that starts at an escaped quote; written without escapes; not a key.
_QUOTED_NONFINITE = re.compile(r'"(?<!\\")(NaN|-?Infinity)"(?![ \t\r\n]*:)')
#: An error handler, with which a file that Windows saved in its code page reads as well.
_OR_CP1252 = "trainhealth.cp1252"
codecs.register_error(_OR_CP1252, lambda error: _as_cp1252(cast(UnicodeDecodeError, error)))


def loads(data: str | bytes | bytearray | memoryview) -> Any:
    """Parse JSON, turning "NaN", "Infinity" and "-Infinity" back into floats.

    Keys stay strings, and so do strings that `dumps` escaped. Also accepts bare NaN and Infinity, a
    byte-order mark, UTF-16, UTF-32 and Windows-1252. Raises `ValueError` for invalid JSON, integers
    of over 100,000 digits and nesting beyond Python's recursion limit. That is a
    `json.JSONDecodeError` where there is a position to give.
    """
    if isinstance(data, bytes | bytearray | memoryview):
        data = decoder_for(bytes(data[:4])).decode(bytes(data), final=True)
    elif not isinstance(data, str):
        hint = "; load_json reads a file" if isinstance(data, os.PathLike) else ""
        raise TypeError(f"loads takes str or bytes, not {type(data).__name__}{hint}")
    # Tabs for the quotes keep errors at their positions. Being illegal inside a string, they also
    # cannot turn broken JSON such as "a "NaN" loss" into valid JSON.
    text = _QUOTED_NONFINITE.sub(lambda found: f"\t{found[1]}\t", data.removeprefix("\ufeff"))
    try:
        return _parse(text)
    except RecursionError:
        raise ValueError("the JSON is nested more deeply than Python's recursion limit") from None


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python's limit on digits; the hook that lifts it slows every integer down
        return json.loads(text, parse_int=parse_integer)


def load_json(path: StrPath) -> Any:
    """Read a local file or an fsspec URL as `loads` does. Errors name the file.

    A caching URL, such as `simplecache::s3://...`, keeps returning the cached copy.
    """
    data = _read(path)
    name = printable(os.fsdecode(path))
    try:
        return loads(data)
    except json.JSONDecodeError as error:
        problem = error.msg if error.doc.strip() else "the file is empty"
        raise json.JSONDecodeError(f"{name}: {problem}", error.doc, error.pos) from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read(path: StrPath) -> bytes:
    local = local_path(path)
    if local is None:
        filesystem, inner = remote_filesystem(path)
        return bytes(filesystem.cat_file(inner))
    with open(os.path.expanduser(local), "rb") as file:
        return file.read()


def decode(data: bytes) -> str:
    """Decode a whole text, without a character that is cut off at its end."""
    return decoder_for(data).decode(data).removeprefix("\ufeff")


def decoder_for(start: bytes) -> codecs.IncrementalDecoder:
    """Return a decoder for the Unicode that `start` begins. Invalid bytes are Windows-1252."""
    return codecs.getincrementaldecoder(json.detect_encoding(start))(_OR_CP1252)


def _as_cp1252(error: UnicodeDecodeError) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end
