"""The values of `add_scalars`, kept for tensorboardX's `export_scalars_to_json`."""

import struct
from collections import defaultdict

#: Everyone who calls `add_scalars` pays for this, at 24 bytes a point, so it stops here.
MAX_POINTS = 500_000

_POINT = struct.Struct("dqd")


class Exports:
    def __init__(self) -> None:
        self._points: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._room = MAX_POINTS
        #: The points that came after the limit.
        self.missed = 0

    def add(self, tag: str, value: float, step: int, walltime: float) -> None:
        if self._room:
            self._room -= 1
            self._points[tag] += _POINT.pack(walltime, step, value)
        else:
            self.missed += 1

    def table(self) -> dict[str, list[tuple[float, int, float]]]:
        """Wall time, step and value, by tag."""
        return {tag: list(_POINT.iter_unpack(data)) for tag, data in self._points.items()}
