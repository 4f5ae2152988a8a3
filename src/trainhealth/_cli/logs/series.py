"""The values of one tag in step order, in memory that does not depend on their number.

A resume takes back values that were logged earlier, so nothing can be judged until a run has been
read to its end. Until then the values wait on disk.
"""

import io
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import isfinite
from typing import IO, TypeAlias

from ..._counts import FLOAT32_OVERFLOW, STEP_LIMIT

Point: TypeAlias = tuple[int, float]
#: Steps, and the values at them.
Block: TypeAlias = tuple["array[int]", "array[float]"]

#: Stands for a number of which a counter says only that it was finite, but too large to store.
TOO_LARGE = FLOAT32_OVERFLOW

_BLOCK_POINTS = 512


def is_bad(value: float) -> bool:
    return not isfinite(value) or value == TOO_LARGE


def all_good(values: Sequence[float]) -> bool:
    """A quick test. It may say False of values that are merely huge."""
    return abs(sum(values)) < TOO_LARGE / 2


class Series:
    """`spool` is a scratch file, which many series may share."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._offsets, self._sizes = array("q"), array("H")  # of the blocks in the spool
        self._spilled = 0  # the points in them
        self._steps, self._values = array("q"), array("d")  # the points after those
        self.last_step = -STEP_LIMIT
        #: False for histograms and the like, whose values only say whether all was finite.
        self.is_scalar = True
        #: The latest step from which values were taken back, and how many were, good and bad.
        self.resumed_at: int | None = None
        self.abandoned = 0
        self.abandoned_bad = 0

    @classmethod
    def of(cls, points: Iterable[Point], spool: IO[bytes]) -> "Series":
        series = cls(spool)
        for step, value in points:
            series.add(step, value)
        return series

    def __len__(self) -> int:
        return self._spilled + len(self._steps)

    def __iter__(self) -> Iterator[Point]:
        return chain.from_iterable(zip(*block, strict=True) for block in self.blocks())

    def add(self, step: int, value: float) -> None:
        """A step that goes back is a resume, as it is to TensorBoard. One that repeats is not."""
        if step < self.last_step:
            self.abandon(step)
        elif len(self._steps) >= _BLOCK_POINTS:
            self.spill()
        self.last_step = step
        self._steps.append(step)
        self._values.append(value)

    def abandon(self, step: int) -> None:
        """Take back the values at `step` and after it."""
        while self.last_step >= step and self._refill():
            kept = bisect_left(self._steps, step)
            self.resumed_at = step
            self.abandoned += len(self._steps) - kept
            self.abandoned_bad += sum(map(is_bad, self._values[kept:]))
            del self._steps[kept:], self._values[kept:]
            self.last_step = self._steps[-1] if self._refill() else -STEP_LIMIT

    def spill(self) -> None:
        """Move the points that are in memory to the spool."""
        if self._steps:
            self._offsets.append(self._spool.seek(0, io.SEEK_END))
            self._sizes.append(len(self._steps))
            self._spilled += len(self._steps)
            self._spool.write(self._steps.tobytes() + self._values.tobytes())
            del self._steps[:], self._values[:]

    def blocks(self) -> Iterator[Block]:
        yield from map(self._read_block, self._offsets, self._sizes)
        if self._steps:
            yield self._steps, self._values

    def backwards(self, start: int) -> Iterator[Point]:
        """The points at step `start` and before it, the latest first."""
        spilled = map(self._read_block, reversed(self._offsets), reversed(self._sizes))
        for steps, values in chain([(self._steps, self._values)], spilled):
            end = bisect_left(steps, start + 1)
            yield from zip(reversed(steps[:end]), reversed(values[:end]), strict=True)

    def _refill(self) -> bool:
        """Bring the last points into memory, and say whether there are any."""
        if not self._steps and self._sizes:
            self._steps, self._values = self._read_block(self._offsets.pop(), self._sizes.pop())
            self._spilled -= len(self._steps)
        return bool(self._steps)

    def _read_block(self, offset: int, size: int) -> Block:
        self._spool.seek(offset)
        return array("q", self._spool.read(8 * size)), array("d", self._spool.read(8 * size))
