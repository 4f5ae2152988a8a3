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
#: The wire keys of the wall time and of the step, which are nine bytes apart.
_KEYS = b"\x09\x10"
_STEP_AT = 10


class Shortcut:
    def __init__(self) -> None:
        #: The series in which a NaN may repeat what a counter has said, and needs a closer look.
        self.may_have_marks: set[Series] = set()
        #: Known bodies, without their number.
        self._series: dict[bytes, Series] = {}
        #: How far the number is from the end. A tensor's metadata follows it, a plain one is last.
        self._from_end = _FLOAT32.size
        #: The body of the event that `take` has just yielded.
        self._unknown = b""

    def take(self, payloads: list[bytes]) -> Iterator[bytes]:
        """Add the scalars that are known to their series, and yield all other events in turn."""
        known, read_number = self._series.get, _FLOAT32.unpack_from
        with_marks = self.may_have_marks
        for payload in payloads:
            if payload[:_STEP_AT:9] != _KEYS:
                self._unknown = b""
                yield payload
                continue
            step, shift, at = 0, 0, _STEP_AT
            for byte in payload[_STEP_AT:19]:  # a longer varint is negative, and finds no body
                step |= (byte & 127) << shift
                at += 1
                if byte < 128:
                    break
                shift += 7
            cut = len(payload) - self._from_end
            series = known(payload[at:cut] + payload[cut + 4 :])
            if series is None or cut < at:
                self._unknown = payload[at:]
                yield payload
            elif (number := read_number(payload, cut)[0]) != number and series in with_marks:
                self._unknown = b""
                yield payload
            else:
                series.add(step, number)

    def notice(self, series: Series, number: float) -> None:
        """Learn from the event just yielded, in which protobuf found `number` for `series`."""
        body, self._unknown = self._unknown, b""
        try:
            before, found, after = body.rpartition(_FLOAT32.pack(number))
            event = Event.FromString(before + _FLOAT32.pack(_PROBE) + after) if found else Event()
        except (OverflowError, DecodeError):
            return
        if list(map(scalar_in, event.summary.value)) == [_PROBE] and not event.step:
            self._series[before + after] = series
            self._from_end = _FLOAT32.size + len(after)
