"""Encoding events as bytes.

Scalars and histograms are the hot paths, so their protobuf wire format is written directly; field
numbers are those of TensorBoard's event.proto and summary.proto. A *body* is the part of an Event
that follows its wall time and step.
"""

import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT, DT_STRING

from .records import frame

#: Names the writer in each file's first event, with the version of our conventions for tags.
SOURCE = "trainhealth:1"

_one_byte = struct.Struct("B").pack
_two_bytes = struct.Struct("BB").pack
_three_bytes = struct.Struct("BBB").pack
_stamp = struct.Struct("<BdB").pack
_statistics = struct.Struct("<" + "Bd" * 5).pack
_float32 = struct.Struct("<f").pack
_float64 = struct.Struct("<d").pack


class ScalarStyle(NamedTuple):
    """How a scalar is stored. Only a tensor can be `double`."""

    as_tensor: bool = False
    double: bool = False
    name: str = ""
    description: str = ""

    @property
    def pack(self) -> Callable[[float], bytes]:
        return _float64 if self.double else _float32


PLAIN = ScalarStyle()


class Histogram(NamedTuple):
    """A finished histogram. `limits[i]` is the right edge of the bucket with `counts[i]`."""

    min: float
    max: float
    num: float
    sum: float
    sum_squares: float
    limits: NDArray[Any]
    counts: NDArray[Any]


def _varint(number: int) -> bytes:
    if 0 <= number < 1 << 7:
        return _one_byte(number)
    if 0 <= number < 1 << 14:
        return _two_bytes(number & 127 | 128, number >> 7)
    if 0 <= number < 1 << 21:
        return _three_bytes(number & 127 | 128, number >> 7 & 127 | 128, number >> 14)
    rest = number >> 14 & (1 << 50) - 1  # a negative number is its 64-bit two's complement
    return _two_bytes(number & 127 | 128, number >> 7 & 127 | 128) + _varint(rest)


def _field(number: int, payload: bytes) -> bytes:
    return _one_byte(number << 3 | 2) + _varint(len(payload)) + payload


def _value_body(tag: str, content: bytes) -> bytes:
    return _field(5, _field(1, _field(1, tag.encode()) + content))


def record(body: bytes, step: int, walltime: float) -> bytes:
    """A whole event, framed for the file."""
    return frame(_stamp(0x09, walltime, 0x10) + _varint(step) + body)


def scalar_prefix(tag: str, style: ScalarStyle = PLAIN) -> bytes:
    """Encode the constant start of a scalar's body. `style.pack(value)` completes it."""
    metadata = SummaryMetadata(display_name=style.name, summary_description=style.description)
    zero = style.pack(0)
    if style.as_tensor:
        metadata.plugin_data.plugin_name = "scalars"
        dtype, numbers = (DT_DOUBLE, 6) if style.double else (DT_FLOAT, 5)
        content = _field(8, bytes((0x08, dtype)) + _field(numbers, zero))
    else:
        content = b"\x15" + zero
    if metadata.ByteSize():
        content = _field(9, metadata.SerializeToString()) + content
    return _value_body(tag, content)[: -len(zero)]


def scalar_body(tag: str, value: float) -> bytes:
    return _value_body(tag, b"\x15" + _float32(value))


def histogram_body(tag: str, histogram: Histogram) -> bytes:
    low, high, num, total, squares, limits, counts = histogram
    content = (
        _statistics(0x09, low, 0x11, high, 0x19, num, 0x21, total, 0x29, squares)
        + _field(6, np.asarray(limits, "<f8").tobytes())
        + _field(7, np.asarray(counts, "<f8").tobytes())
    )
    return _value_body(tag, _field(5, content))


def plugin_text_body(tag: str, plugin: str, text: str) -> bytes:
    """Encode text as a string tensor, which TensorBoard shows only if it has `plugin`."""
    metadata = _field(1, _field(1, plugin.encode()))
    tensor = bytes((0x08, DT_STRING)) + _field(8, text.encode())
    return _value_body(tag, _field(9, metadata) + _field(8, tensor))


def summary_body(summary: Any) -> bytes:
    return _field(5, summary.SerializeToString())


def file_header(purge_step: int | None = None) -> bytes:
    """The records that open a file. With `purge_step`, readers forget all from that step on."""
    now = time.time()
    events = [
        Event(wall_time=now, file_version="brain.Event:2", source_metadata={"writer": SOURCE})
    ]
    if purge_step is not None:
        # Twice, because TensorBoard's Python loader ignores the first START of a run.
        start = SessionLog(status=SessionLog.START)
        events += 2 * [Event(wall_time=now, step=purge_step, session_log=start)]
    return b"".join(frame(event.SerializeToString()) for event in events)
