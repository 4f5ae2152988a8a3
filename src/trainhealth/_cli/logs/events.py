"""The event files of one directory as a run, read as far as they go, and further when they grow.

trainhealth's writer leaves a bad value out and writes a counter at its step. Here the counter is
put back as a bad value of its tag, so that all writers' runs look alike.
"""

import math
from typing import IO, Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from ..._counts import Kind, parse_counter_tag
from ..._events.read import MAX_RECORD_BYTES, RecordReader
from ..._text import counted, quoted
from ..files import File, Progress
from .run import Run
from .series import TOO_LARGE, Point
from .shortcut import Shortcut
from .summaries import scalar_in, worst_in

_STAND_INS = {"nan": math.nan, "posinf": math.inf, "neginf": -math.inf, "overflow": TOO_LARGE}


class EventLog:
    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self.run = Run(name, spool)
        self._readers: dict[str, RecordReader] = {}
        self._undecodable = 0
        self._shortcut = Shortcut()
        self._counters = _Counters()
        self._scalar_tags: set[str] = set()
        #: The step of each tag's last bad value, until a value of that tag follows.
        self._just_counted: dict[str, int] = {}
        #: The step of the first value that was not usable, by tag.
        self._unusable: dict[str, int] = {}

    @property
    def file_count(self) -> int:
        return len(self._readers)

    @property
    def has_records(self) -> bool:
        return any(reader.offset for reader in self._readers.values())

    def continues_in(self, files: list[File]) -> bool:
        """Whether all that was read is still there."""
        sizes = {file.name: file.size for file in files}
        return all(sizes.get(name, -1) >= it.offset for name, it in self._readers.items())

    def read(self, file: File, progress: Progress) -> None:
        """Take in what has not been read of `file`."""
        reader = self._readers.setdefault(file.name, RecordReader())
        if reader.offset >= file.size:
            return
        with file.open() as stream:
            done = stream.seek(reader.offset)
            for batch in reader.batches(stream):
                for payload in self._shortcut.take(batch):
                    self._take_event(payload)
                progress(reader.offset - done)
                done = reader.offset
        for series in self.run.series.values():
            series.spill()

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
        if number is not None and (counter := parse_counter_tag(tag)):
            if self._counters.has_grown(tag, number, step):
                self._put_back(*counter, step)
            return
        series = self.run.series_for(tag)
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

    def _put_back(self, tag: str, kind: Kind, step: int) -> None:
        if kind == "invalid":
            self._unusable.setdefault(tag, step)
            return
        series = self.run.series_for(tag)
        # One histogram can make several counters grow.
        if series.is_scalar or self._just_counted.get(tag) != step:
            series.add(step, _STAND_INS[kind])
        self._just_counted[tag] = step
        self._shortcut.may_have_marks.add(series)

    def _purge(self, step: int) -> None:
        for series in self.run.series.values():
            series.abandon(step)
        self._counters.resume(step)
        self._just_counted.clear()
        self._unusable = {tag: first for tag, first in self._unusable.items() if first < step}


class _Counters:
    """A counter is written when it grows, but also when a resume sets it back."""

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
