"""The event files of one directory as a run, read as far as they go, and further when they grow.

trainhealth's writer leaves a bad value out and writes a counter at its step. Here the counter is
put back as a bad value of its tag, so that all writers' runs look alike.

Nearly every event of a run is `wall time, step, body`, where the body differs from an earlier one
only in the four bytes of a float32. Once protobuf has shown where in a body those are, the rest of
the body says which series the number belongs to.

`add_scalars(main_tag, {key: value})` writes the tag `main_tag` into a directory for each key. The
watchdog and the counters know the value as `main_tag/key`, and so does the report.
"""

import heapq
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import PurePath
from typing import IO, Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from .._counts import STEP_LIMIT, Kind, parse_counter_tag
from .._events.decode import scalar_in, worst_in
from .._events.records import MAX_RECORD_BYTES, RecordReader
from .._rules import journal
from .._rules.pace import Pace
from .._rules.roles import guess
from .._text import counted, quoted
from .files import File, natural_order
from .journal import take_entry
from .passes import Track, is_return
from .series import TOO_LARGE, LoggedStop, Point, Progress, Run, Series, is_bad

_STAND_INS = {"nan": math.nan, "posinf": math.inf, "neginf": -math.inf, "overflow": TOO_LARGE}
_STOP_ALERT = "alerts/stopped/text_summary"
_FLOAT32 = struct.Struct("<f")
_PROBE = 1234.5677490234375  # a float32 of four different bytes
#: The wire key of the wall time, which is skipped, that of the step, and four bytes of its varint.
_START = struct.Struct("<B8xB4B")
_WALL_TIME_KEY, _STEP_KEY = 0x09, 0x10


class EventLog:
    """The event files of one directory, as far as they have been read."""

    def __init__(self, name: str, scratch: IO[bytes]) -> None:
        self.run = Run(name, scratch)
        self._readers: dict[str, RecordReader] = {}
        self._series: dict[str, _TagSeries] = {}
        self._undecodable = 0
        self._shortcut = Shortcut()
        self._counters = _Counters()
        self._scalar_tags: set[str] = set()
        #: The step of each tag's last bad value, until a value of that tag follows.
        self._just_counted: dict[str, int] = {}
        #: The step of the first value that was not usable, by tag.
        self._unusable: dict[str, int] = {}
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._slowdown: str | None = None

    @property
    def file_count(self) -> int:
        return len(self._readers)

    @property
    def has_records(self) -> bool:
        return any(reader.offset for reader in self._readers.values())

    def continues_in(self, files: list[File]) -> bool:
        """Whether all that was read is still there."""
        sizes = {file.name: file.size for file in files}
        return all(sizes.get(name, -1) >= reader.offset for name, reader in self._readers.items())

    def read(self, file: File, progress: Progress) -> None:
        """Take in what has not been read of `file`."""
        reader = self._readers.setdefault(file.name, RecordReader())
        if reader.offset >= file.size:
            return
        if not reader.offset:
            self._expect_resume()
            self.run.resumes += set(self.run.ends().values())
        with file.open() as stream:
            done = stream.seek(reader.offset)
            for batch in reader.batches(stream):
                for payload in self._shortcut.take(batch):
                    self._take_event(payload)
                self._check_pace(batch)
                progress(reader.offset - done)
                done = reader.offset
        for series in self.run.as_judged().values():
            series.spill()

    def _check_pace(self, payloads: list[bytes]) -> None:
        """Look for a slowdown in a sample, whose stride is prime so that it meets every tag."""
        with suppress(DecodeError):
            for event in map(Event.FromString, payloads[:: 1 if len(payloads) < 2000 else 31]):
                tag = event.summary.value[0].tag if event.summary.value else ""
                if not self._slowdown and (tag == journal.TAG or guess(tag) == "loss"):
                    self._slowdown = self._paces[tag].observe(event.step, event.wall_time)

    def as_run(self, scratch: IO[bytes]) -> Run:
        """The run, as a copy that may be changed. What has to be copied goes into `scratch`."""
        series = {tag: values.with_earlier_passes(scratch) for tag, values in self._series.items()}
        return replace(self.run, scratch=scratch, series=series, notes=self.notes())

    def flaws(self, file: File) -> list[str]:
        found = flaws(self._readers[file.name]) if file.size else ["is empty"]
        return [f"it {flaw}" for flaw in found]

    def notes(self) -> list[str]:
        notes = [
            f"{quoted(name)} {flaw}."
            for name, reader in self._readers.items()
            for flaw in flaws(reader)
        ]
        if self._undecodable:
            notes.append(f"Skipped {counted(self._undecodable, 'record')} holding no valid event.")
        notes += filter(None, [self._slowdown])
        return notes + [
            f"{quoted(tag)} was given values that were not usable, first at step {step}."
            for tag, step in self._unusable.items()
        ]

    def _take_event(self, payload: bytes) -> None:
        try:
            event = Event.FromString(payload)
        except DecodeError:
            self._undecodable += 1
            return
        if event.session_log.status == SessionLog.START:
            self._purge(event.step)
        for value in event.summary.value:
            self._take_value(value, event.step)

    def _take_value(self, value: Any, step: int) -> None:
        tag, number = value.tag, scalar_in(value)
        if value.metadata.plugin_data.plugin_name == journal.PLUGIN:
            text = b"".join(value.tensor.string_val)
            self._undecodable += not take_entry(self.run, text, step)
            return
        if tag == _STOP_ALERT and not (self.run.stop and self.run.stop.step == step):
            self.run.stop = LoggedStop(step, self.run.ends())  # the writer was only a sink
        if number is not None and (counter := parse_counter_tag(tag)):
            if self._counters.has_grown(tag, number, step):
                self._put_back(*counter, step)
            return
        series = self._series_for(tag)
        # What was kept of a bad value, a histogram or a NaN as a mark, follows its counter.
        is_counted = self._just_counted.pop(tag, None) == step
        if number is not None:
            self._scalar_tags.add(tag)
            series.is_scalar = True
            self._shortcut.notice(series, number)
            if not (is_counted and math.isnan(number)):
                series.add(step, number)
        elif tag not in self._scalar_tags:
            series.is_scalar = False
            if not is_counted:
                series.add(step, worst_in(value))

    def _series_for(self, tag: str) -> "_TagSeries":
        if tag not in self._series:
            self.run.series[tag] = self._series[tag] = _TagSeries(self.run.scratch)
        return self._series[tag]

    def _put_back(self, tag: str, kind: Kind, step: int) -> None:
        if kind == "invalid":
            self._unusable.setdefault(tag, step)
            return
        series = self._series_for(tag)
        # One histogram can make several counters grow.
        if series.is_scalar or self._just_counted.get(tag) != step:
            series.add(step, _STAND_INS[kind])
        self._just_counted[tag] = step
        self._shortcut.may_have_marks.add(series)

    def _expect_resume(self) -> None:
        for series in self._series.values():
            series.expect_resume()

    def _purge(self, step: int) -> None:
        self._expect_resume()
        self.run.purge(step)
        self._counters.resume(step)
        self._just_counted.clear()
        self._unusable = {tag: first for tag, first in self._unusable.items() if first < step}


class _TagSeries(Series):
    """Keeps the pass before, when the steps return to their start within one file."""

    def __init__(self, scratch: IO[bytes]) -> None:
        super().__init__(scratch)
        self._earlier: Track | None = None
        self._size_at_resume = 0

    def expect_resume(self) -> None:
        """Note that the next value is from another file, or follows a purge."""
        self._size_at_resume = len(self)

    def abandon(self, step: int) -> None:
        if len(self) > self._size_at_resume and is_return(self, step):
            self._earlier = self._earlier or Track(self._scratch)
            for point in self:
                self._earlier.add(*point)
            resumed = self.resumed_at, self.abandoned, self.abandoned_bad
            super().abandon(-STEP_LIMIT)
            self.resumed_at, self.abandoned, self.abandoned_bad = resumed
        else:
            super().abandon(step)
            self._earlier = self._earlier if len(self) else None
        self.expect_resume()

    def with_earlier_passes(self, scratch: IO[bytes]) -> Series:
        if not self._earlier:
            return self
        track = Track.of(chain(self._earlier, self), scratch)
        track.is_scalar = self.is_scalar
        return track


class _Counters:
    """Tells a bad-value counter that has grown from one that a resume has set back."""

    def __init__(self) -> None:
        #: The step and the value that each was last written with.
        self._latest: dict[str, Point] = {}
        self._resumed_at: int | None = None
        self._to_set_back: set[str] = set()

    def resume(self, step: int) -> None:
        self._resumed_at = step
        self._to_set_back = {tag for tag, (last, _) in self._latest.items() if last >= step}

    def has_grown(self, tag: str, count: float, step: int) -> bool:
        last_step, last_count = self._latest.get(tag, (None, 0))
        self._latest[tag] = step, count
        if step == self._resumed_at and tag in self._to_set_back:
            self._to_set_back.remove(tag)
            return False
        # Loading a checkpoint may set it back further. At any other step, a count that is no
        # higher is from a writer that began again at zero.
        return count > 0 and not (step == last_step == self._resumed_at and count < last_count)


def flaws(reader: RecordReader) -> list[str]:
    """What is wrong with a file that has been read, each as the rest of a sentence about it."""
    found = []
    if reader.oversized:
        found.append(
            f"has a record that claims {reader.oversized:,} bytes, "
            f"and the limit is {MAX_RECORD_BYTES >> 20} MiB"
        )
    if reader.gaps:
        found.append(
            f"has {counted(reader.gap_bytes, 'damaged byte')} in {counted(reader.gaps, 'place')}, "
            f"the first at byte {reader.first_gap:,}; the records after them were recovered"
        )
    if reader.tail_bytes and not reader.offset:
        found.append("holds no whole record")
    elif reader.tail_bytes:
        what = "damage" if reader.tail_is_damaged else "a truncated record"
        found.append(f"ends in {what} of {counted(reader.tail_bytes, 'byte')}")
    return found


class Shortcut:
    """Reads scalar events without protobuf, which takes three times as long."""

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


def joined(logs: dict[str, EventLog], scratch: IO[bytes]) -> list[Run]:
    """The runs in some directories, parents first. The logs stay as they are."""
    runs: dict[PurePath, Run] = {}
    for directory in sorted(logs, key=lambda name: list(map(natural_order, PurePath(name).parts))):
        path, log = PurePath(directory), logs[directory]
        for parent in filter(runs.__contains__, path.parents):
            if names := _full_names(log.run, path.relative_to(parent).as_posix()):
                _adopt(runs[parent], log, names)
                break
        else:
            runs[path] = log.as_run(scratch)
    return list(runs.values())


def _full_names(run: Run, directory: str) -> dict[str, str]:
    """`main_tag/key` for each tag, if the name of the directory follows from all of them."""
    names = {}
    for tag in run.series:
        # The first is torch's layout and ours, the second tensorboardX's.
        if not directory.startswith((tag.replace("/", "_") + "_", tag + "/")):
            return {}
        names[tag] = f"{tag}/{directory[len(tag) + 1 :]}"
    return names


def _adopt(parent: Run, log: EventLog, names: dict[str, str]) -> None:
    run = log.as_run(parent.scratch)
    parent.notes += run.notes
    for tag, name in names.items():
        values = run.series[tag]
        if counted := parent.series.get(name):
            resumed = log.file_count > 1 or values.resumed_at is not None
            values = Track.of(_merged(values, counted, resumed), parent.scratch)
        parent.series[name] = values


def _merged(values: Series, counted: Series, resumed: bool) -> Iterator[Point]:
    """The values of a sub-run, and those of which only its parent's counters tell."""
    labelled = heapq.merge(
        ((step, False, value) for step, value in values),
        ((step, True, value) for step, value in counted),
        key=itemgetter(0),
    )
    for step, points in groupby(labelled, itemgetter(0)):
        marks, has_good = [], False
        for _, is_counted, value in points:
            if not is_counted and is_bad(value):
                marks.append(value)
            elif not is_counted:
                has_good = True
                yield step, value
            elif not (resumed and has_good):  # or else the step was done again, and went well
                del marks[-1:]
                yield step, value
        yield from ((step, mark) for mark in marks)
