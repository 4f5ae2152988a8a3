"""Text from bytes, however an editor or a shell saved them."""

import codecs

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def decode(data: bytes, *, strict: bool = False) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else Windows-1252.

    A character that is cut off at the end, as in a log that is still being written, is left out,
    and other damage becomes U+FFFD. With `strict`, both raise `UnicodeDecodeError`.
    """
    encoding = _wide_encoding(data) or _narrow_encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)("strict" if strict else "replace")
    return decoder.decode(data, final=strict).removeprefix("\ufeff")


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # JSON and logs begin with ASCII, whose padding gives away the width and the byte order.
    match [byte != 0 for byte in data[:4]]:
        case [True, False, False, False]:
            return "utf-32-le"
        case [False, False, False, True]:
            return "utf-32-be"
        case [True, False, *_]:
            return "utf-16-le"
        case [False, True, *_]:
            return "utf-16-be"
    return None


def _narrow_encoding(data: bytes) -> str:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        # Windows-1252 hardly ever forms a valid sequence, so one is enough to mean damaged UTF-8.
        if data.decode(errors="ignore").isascii():
            return "cp1252"
    return "utf-8"
