"""The stage after the FIFO: classify a value that has arrived, count it, and encode it.

Every number that leaves here is finite, unless NaN marks were asked for, and every value that does
not leave is counted. There are no threads here: the recorder's lock covers every call.
"""

import math
import os
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._counts import FLOAT32_OVERFLOW, Kind, counter_tag, kind_of
from .._events import encode
from .._events.buffer import RESERVE_BYTES
from .._events.destination import run_name
from .._events.encode import ScalarStyle
from .._events.sanitize import ValueCounts, chart_of
from .._fs import StrPath
from .._globs import Globs
from .._log import log
from .._text import encodable, quoted
from .._values.histogram import Reading
from .._values.tensors import TooLarge
from .bad_value_log import BadValueLog
from .counters import MAX_TAGS, Counters, History, TagCounter

#: The limit on points kept for export. Every caller of `add_scalars` pays 24 bytes for each.
MAX_POINTS = 500_000
_POINT = struct.Struct("dqd")
_OTHER_TAGS = "(other tags)"
_UNUSABLE = ValueCounts(1, {"invalid": 1})


def tag_text(tag: object) -> str:
    """Convert whatever was passed as a tag to text that UTF-8 can hold."""
    if isinstance(tag, bytes):
        return tag.decode(errors="backslashreplace")
    # `str.__str__` gives the value of a string enum, as protobuf does.
    return encodable(str.__str__(tag) if isinstance(tag, str) else str(tag))


class Exports:
    """The values of `add_scalars`, kept for tensorboardX's `export_scalars_to_json`."""

    def __init__(self, table: dict[str, list[list[Any]]] | None = None) -> None:
        self._table = {} if table is None else table
        #: The points since the table was last asked for, up to the limit, and how many came.
        self._points: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._added = 0

    def add(self, tag: str, value: float, step: int, walltime: float) -> None:
        self._added += 1
        if self._added <= MAX_POINTS:
            self._points[tag] += _POINT.pack(walltime, step, value)

    def table(self, log_dir: StrPath) -> dict[str, list[list[Any]]]:
        """Return each tag's points as wall time, step and value, always in the same dict."""
        for tag, data in self._points.items():
            points = self._table.setdefault(os.path.join(log_dir, "") + tag, [])
            points.extend(map(list, _POINT.iter_unpack(data)))
        if self._added > MAX_POINTS:
            log.warning(
                "The export lacks the last %s points: only %s are kept between two exports. "
                "The event files have them all.",
                f"{self._added - MAX_POINTS:,}",
                f"{MAX_POINTS:,}",
            )
        self._points.clear()
        self._added = 0
        return self._table


class SubRun(NamedTuple):
    """The run below the log directory to which a scalar goes, and its tag there."""

    name: str
    tag: str
    #: A metric of `add_hparams` summarizes a run. It is not a point on the curve of that name.
    of_hparams: bool = False


@dataclass(slots=True)
class _Series:
    """All that stays the same from one value of a scalar to the next."""

    counter: TagCounter
    history: History | None
    run: str
    prefix: bytes
    pack: Callable[[float], bytes]
    limit: float


class EventEncoder:
    """Counts each value, and turns its finite part into a record.

    `emit` takes a run, a record, and how far the record may overfill the buffer.
    """

    def __init__(self, history: Globs, mark: bool, emit: Callable[[str, bytes, int], None]) -> None:
        self._history = history
        self._mark = mark
        self.emit = emit
        self._series: dict[tuple[str, ScalarStyle, SubRun | None], _Series] = {}
        self.bad_values = BadValueLog()
        self.counters = Counters()
        self.exports = Exports()
        #: The kind of summary that each tag was first used for.
        self._charts: dict[str, str] = {}

    def scalar(
        self,
        tag: str,
        style: ScalarStyle,
        where: SubRun | None,
        value: float,
        step: int,
        walltime: float,
    ) -> None:
        series = self._series.get((tag, style, where)) or self._new_series(tag, style, where)
        huge = type(value) is TooLarge
        kept = math.copysign(math.inf, value) if huge else value
        if series.history is not None:
            series.history.append(step, kept)
        if where and not where.of_hparams:
            self.exports.add(series.counter.tag, kept, step, walltime)
        if abs(value) < series.limit and not huge:
            series.counter.total += 1
        else:
            # Going back in steps would erase the points of a counter that the curve shares.
            when = (
                max(step, series.counter.last_step or step) if where and where.of_hparams else step
            )
            self._count(series.counter, ValueCounts(1, {kind_of(value): 1}), when, walltime)
            if not self._mark:
                return
            value = math.nan
        self.emit(series.run, encode.record(series.prefix + series.pack(value), step, walltime), 0)

    def histogram(self, tag: str, reading: Reading, step: int, walltime: float) -> None:
        histogram, value_counts = reading.finish()
        self._count(self._counter_of(tag), value_counts, step, walltime)
        if histogram:
            body = encode.histogram_body(self._claim(tag, "histograms"), histogram)
            self.emit("", encode.record(body, step, walltime), 0)

    def summary(
        self, tag: str, summary: Any, value_counts: ValueCounts, step: int, walltime: float
    ) -> None:
        """Count a value that is sanitized already, and write its `Summary`, if it has one."""
        self._count(self._counter_of(tag), value_counts, step, walltime)
        if summary is not None:
            for value in summary.value:
                value.tag = self._claim(value.tag, chart_of(value))
            self.emit("", encode.record(encode.summary_body(summary), step, walltime), 0)

    def unusable(self, tag: str, refusal: str | None, step: int | None, walltime: float) -> None:
        self._count(self._counter_of(tag), _UNUSABLE, step, walltime, refusal)

    def counter(self, tag: str, kind: Kind, count: float, step: int, walltime: float) -> None:
        """Write a point of the curve `nonfinite/<tag>/<kind>`."""
        body = encode.scalar_body(counter_tag(tag, kind), count)
        self.emit("", encode.record(body, step, walltime), RESERVE_BYTES)

    def restore(self, counters: Counters) -> None:
        self.counters = counters
        self._series.clear()

    def _count(
        self,
        counter: TagCounter,
        value_counts: ValueCounts,
        step: int | None,
        walltime: float,
        refusal: str | None = None,
    ) -> None:
        counter.add(value_counts, step)
        if value_counts.bad:
            self.bad_values.bad(counter, value_counts, step, refusal)
            for kind in value_counts.bad:
                # Without a step of its own, it joins the last point, which erases no later one.
                self.counter(counter.tag, kind, counter.bad[kind], counter.last_step or 0, walltime)

    def _new_series(self, tag: str, style: ScalarStyle, where: SubRun | None) -> _Series:
        counter = self._counter_of(tag)
        histories = {} if where and where.of_hparams else self.counters.histories
        if tag not in histories and counter.tag == tag and self._history.match(tag):
            histories[tag] = History()
        written = where.tag if where else self._claim(tag, "scalars")
        series = _Series(
            counter,
            histories.get(tag),
            run_name(where.name) if where else "",
            encode.scalar_prefix(written, style),
            style.pack,
            math.inf if style.double else FLOAT32_OVERFLOW,
        )
        if len(self._series) < MAX_TAGS:
            self._series[tag, style, where] = series
        return series

    def _counter_of(self, tag: str) -> TagCounter:
        """Return a tag's counter. The tags past `MAX_TAGS` share one."""
        by_tag = self.counters.by_tag
        if tag not in by_tag and len(by_tag) >= MAX_TAGS:
            if _OTHER_TAGS not in by_tag:
                self.bad_values.once(
                    "tags",
                    f"More than {MAX_TAGS:,} tags have been logged, now {quoted(tag)}. "
                    "Is the step part of the tag? "
                    f"Further tags are still written, but counted together as '{_OTHER_TAGS}'.",
                )
            tag = _OTHER_TAGS
        if tag not in by_tag:
            by_tag[tag] = TagCounter(tag)
        return by_tag[tag]

    def _claim(self, tag: str, chart: str) -> str:
        """Return the tag to write a summary under. Two kinds under one would break both charts."""
        owner = self._charts.get(tag)
        if owner is None and len(self._charts) < MAX_TAGS:
            self._charts[tag] = chart
        if owner is None or owner == chart:
            return tag
        renamed = self._claim(f"{tag}/{chart}", chart)
        self.bad_values.once(
            "charts",
            f"{quoted(tag)} already holds {owner}, so its {chart} are written as "
            f"{quoted(renamed)}. The same applies to any other tag that is used for two kinds of "
            "summary.",
        )
        return renamed
