"""Record framing: a u64 length, its masked CRC32C, the payload, and the payload's masked CRC32C.

TensorBoard gives up at the first bad record. Here the reader searches on for the next record whose
two checksums hold, so only the damaged bytes are lost. A truncated last record is normal: its
writer was killed, or is still writing.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import BinaryIO

from google_crc32c import value as crc32c

#: The length and its checksum.
HEADER = struct.Struct("<QI")
#: The payload's checksum.
FOOTER = struct.Struct("<I")


def masked_crc(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(maxsize=1024)
def header(length: int) -> bytes:
    return HEADER.pack(length, masked_crc(length.to_bytes(8, "little")))


def frame(payload: bytes) -> bytes:
    """Add the length and checksums to a serialized `Event`."""
    return header(len(payload)) + payload + FOOTER.pack(masked_crc(payload))


# Reading the records of an event file, in bounded memory and past any damage.


#: A longer record is skipped as damage, without being read into memory.
MAX_RECORD_BYTES = 256 * 2**20

_CHUNK_BYTES = 2**18
#: The upper half of a length, which is zero, after a lower half that is not.
_UPPER_HALF = re.compile(rb"\0\0\0\0(?<!\0{8})")


@dataclass(slots=True)
class RecordReader:
    """How far one file has been read, and what was wrong with it up to there."""

    #: Where the last whole record ends. To read on in a file that has grown, seek to it.
    offset: int = 0
    #: How many stretches of damage lay before whole records, their size, and the first one's place.
    gaps: int = 0
    gap_bytes: int = 0
    first_gap: int | None = None
    #: The last length past `MAX_RECORD_BYTES` that a record claimed.
    oversized: int | None = None
    #: The bytes after `offset`, and whether they are anything but the start of a record.
    tail_bytes: int = 0
    tail_is_damaged: bool = False

    def batches(self, file: BinaryIO) -> Iterator[list[bytes]]:
        """Yield the payloads of a file positioned at `offset`, about a chunk at a time."""
        data, base, at = b"", self.offset, 0  # data[0] lies at `base` in the file
        ended = False
        self.tail_is_damaged = False
        while True:
            batch, end = _whole_records(data, at)
            if batch:
                self._advance(base + at, base + end)
                at = end
                yield batch
            missing = self._missing(data, at)
            if missing and not ended:
                more = file.read(max(missing, _CHUNK_BYTES))
                data, base, at, ended = data[at:] + more, base + at, 0, not more
            elif len(data) - at < HEADER.size:
                self.tail_bytes = base + len(data) - self.offset
                return
            else:
                # Even a record that runs past the end may be a torn one with whole ones after it.
                self.tail_is_damaged |= not missing and base + at == self.offset
                at = _next_candidate(data, at + 1)

    def _advance(self, start: int, end: int) -> None:
        if start > self.offset:
            self.gaps += 1
            self.gap_bytes += start - self.offset
            if self.first_gap is None:
                self.first_gap = self.offset
        self.offset = end
        self.tail_is_damaged = False

    def _missing(self, data: bytes, at: int) -> int:
        """How many more bytes might make a record at `at` whole; 0 if none can."""
        available = len(data) - at
        if available < HEADER.size:
            return HEADER.size - available
        length, _ = HEADER.unpack_from(data, at)
        if not data.startswith(header(length), at):
            return 0
        if length > MAX_RECORD_BYTES:
            self.oversized = length
            return 0
        return max(0, HEADER.size + length + FOOTER.size - available)


def payloads(file: BinaryIO) -> Iterator[bytes]:
    """The serialized `Event`s of a file, without what is damaged or truncated."""
    return chain.from_iterable(RecordReader().batches(file))


def starts_with_record(data: bytes) -> bool:
    """Whether the first bytes of a file are those of an event file."""
    return len(data) >= HEADER.size and data.startswith(header(HEADER.unpack_from(data)[0]))


def _whole_records(data: bytes, at: int) -> tuple[list[bytes], int]:
    """The payloads of the valid records that follow one another from `at`, and where they end."""
    batch: list[bytes] = []
    lengths: dict[bytes, int] = {}  # a file has few different headers, so each is checked once
    header_size, footer_size, read_footer = HEADER.size, FOOTER.size, FOOTER.unpack_from
    last_end = len(data) - footer_size
    while True:
        start = at + header_size
        length = lengths.get(head := data[at:start])
        if length is None:
            if not starts_with_record(head):
                break
            length = lengths[head] = HEADER.unpack(head)[0]
        end = start + length
        if end > last_end or read_footer(data, end)[0] != masked_crc(payload := data[start:end]):
            break
        batch.append(payload)
        at = end + footer_size
    return batch, at


def _next_candidate(data: bytes, at: int) -> int:
    """The next place where a record could start, or one too near the end of `data` to tell."""
    undecided = max(at, len(data) - HEADER.size + 1)
    found = _UPPER_HALF.search(data, at + 4)
    return min(found.start() - 4, undecided) if found else undecided
