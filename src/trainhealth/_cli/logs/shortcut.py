"""Reading scalar events without protobuf, which takes three times as long.

Nearly every event of a run is `wall time, step, body`, where the body differs from an earlier one
only in the four bytes of a float32. Once protobuf has shown where in a body those are, the rest of
the body says which series the number belongs to.
"""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from .series import Series
from .summaries import scalar_in

_FLOAT32 = struct.Struct("<f")
_PROBE = 1234.5677490234375  # a float32 of four different bytes
#: The wire key of the wall time, which is skipped, that of the step, and four bytes of its varint.
_START = struct.Struct("<B8xB4B")
_WALL_TIME_KEY, _STEP_KEY = 0x09, 0x10


class Shortcut:
    def __init__(self) -> None:
        #: The series in which a NaN may repeat what a counter has said, and needs a closer look.
        self.may_have_marks: set[Series] = set()
        #: Known bodies, without their number.
        self._series: dict[bytes, Series] = {}
        #: How far the number is from the end. A tensor's metadata follows it, a plain one is last.
        self._from_end = _FLOAT32.size
        #: The body of the event that `take` has just yielded, if it is one to learn from.
        self._unknown = b""

    def take(self, payloads: list[bytes]) -> Iterator[bytes]:
        """Add the scalars that are known to their series, and yield all other events in turn."""
        known, with_marks = self._series.get, self.may_have_marks
        read_start, read_number = _START.unpack_from, _FLOAT32.unpack_from
        for payload in payloads:
            try:
                first_key, second_key, a, b, c, d = read_start(payload)
            except struct.error:
                first_key = 0
            if first_key != _WALL_TIME_KEY or second_key != _STEP_KEY or a & b & c & d > 127:
                yield payload
                continue
            if a < 128:
                step, at = a, 11
            elif b < 128:
                step, at = a & 127 | b << 7, 12
            elif c < 128:
                step, at = a & 127 | (b & 127) << 7 | c << 14, 13
            else:
                step, at = a & 127 | (b & 127) << 7 | (c & 127) << 14 | d << 21, 14
            cut = len(payload) - self._from_end
            series = known(payload[at:cut] + payload[cut + 4 :])
            if series is None or cut < at:
                self._unknown = payload[at:]
                yield payload
                self._unknown = b""
            elif (number := read_number(payload, cut)[0]) != number and series in with_marks:
                yield payload
            else:
                series.add(step, number)

    def notice(self, series: Series, number: float) -> None:
        """Learn from the event just yielded, in which protobuf found `number` for `series`."""
        try:
            before, found, after = self._unknown.rpartition(_FLOAT32.pack(number))
            event = Event.FromString(before + _FLOAT32.pack(_PROBE) + after) if found else Event()
        except (OverflowError, DecodeError):
            return
        if list(map(scalar_in, event.summary.value)) == [_PROBE] and not event.step:
            self._series[before + after] = series
            self._from_end = _FLOAT32.size + len(after)
