"""Record framing: a u64 length, its masked CRC32C, the payload, and the payload's masked CRC32C."""

import struct
from functools import lru_cache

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
    """A serialized `Event`, as it stands in the file."""
    return header(len(payload)) + payload + FOOTER.pack(masked_crc(payload))
