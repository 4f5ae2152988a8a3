"""Copying an event file as trainhealth's writer would have written it.

An event that needs nothing is copied byte for byte.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from .._counts import COUNTER_PREFIX, FLOAT32_MAX, KINDS, Kind, counter_tag, parse_counter_tag
from .._events.encode import record, scalar_body
from .._events.records import RecordReader, frame, payloads
from .._events.sanitize import Sanitized, sanitize_summary
from .._fs import replacing
from .._logs.events import flaws
from .._logs.files import File, InputError
from .._logs.series import Progress
from .._text import counted, quoted, span


def repair_events(
    file: File, target: str, mode: int, totals: Counter[str], progress: Progress
) -> list[str]:
    """Write the copy, and return what was changed. `totals` has the run's counters, by tag."""
    repairer, reader = _Repairer(totals, _counted_tags(file)), RecordReader()
    with file.open() as stream, replacing(target, mode) as copy:
        done = 0
        for batch in reader.batches(stream):
            for payload in batch:
                copy.writelines(repairer.records_for(payload))
            progress(reader.offset - done)
            done = reader.offset
        if file.named and not reader.offset:
            raise InputError("it " + " and ".join(flaws(reader) or ["is empty"]))
    return [f"the input {flaw}" for flaw in flaws(reader)] + repairer.changes()


def _counted_tags(file: File) -> set[str]:
    """The tags whose bad values the file counts already, as with `nonfinite="mark"`."""
    tags = set()
    with file.open() as stream:
        for payload in payloads(stream):
            if COUNTER_PREFIX.encode() in payload and (event := _parse(payload)):
                counters = (parse_counter_tag(value.tag) for value in event.summary.value)
                tags |= {counter[0] for counter in counters if counter}
    return tags


def _parse(payload: bytes) -> Any:
    try:
        return Event.FromString(payload)
    except DecodeError:
        return None


@dataclass(slots=True)
class _Change:
    first_step: int
    last_step: int = 0
    values: int = 0
    kinds: set[Kind] = field(default_factory=set)


class _Repairer:
    def __init__(self, totals: Counter[str], counted_tags: set[str]) -> None:
        self._totals = totals
        self._counted_tags = counted_tags
        #: By tag, and by whether the value was kept.
        self._changes: dict[tuple[str, bool], _Change] = {}
        self._undecodable = 0
        self._bad_times = 0
        self._wall_time = 0.0

    def records_for(self, payload: bytes) -> Iterator[bytes]:
        if (event := _parse(payload)) is None:
            self._undecodable += 1
            return
        # A NaN here makes TensorBoard's default loader lose the rest of the file.
        if has_bad_time := not math.isfinite(event.wall_time):
            event.wall_time = self._wall_time
            self._bad_times += 1
        self._wall_time = event.wall_time
        changed = [outcome for outcome in sanitize_summary(event.summary) if outcome.changed]
        for outcome in changed:
            self._note(outcome, event.step)
            yield from self._counters(outcome, event.step)
        if not changed and not has_bad_time:
            yield frame(payload)
        elif event.summary.value or not changed:
            yield frame(event.SerializeToString())

    def changes(self) -> list[str]:
        lines = []
        if self._undecodable:
            lines.append(f"left out {counted(self._undecodable, 'record')} holding no valid event")
        if self._bad_times:
            times = counted(self._bad_times, "non-finite wall time")
            lines.append(f"replaced {times} by that of the event before")
        for (tag, kept), change in self._changes.items():
            what = "repaired" if kept else "left out"
            values = counted(change.values, "histogram" if kept else "value")
            kinds = ", ".join(name for kind, name in KINDS.items() if kind in change.kinds)
            steps = span(change.first_step, change.last_step)
            lines.append(f"{quoted(tag)}: {what} {values} ({kinds or 'infinite edges'}), {steps}")
        if any(change.kinds for change in self._changes.values()):
            lines.append(f"what was not finite is counted under {COUNTER_PREFIX}")
        return lines

    def _note(self, outcome: Sanitized, step: int) -> None:
        change = self._changes.setdefault((outcome.tag, outcome.kept), _Change(step))
        change.last_step = step
        change.values += 1
        change.kinds.update(outcome.value_counts.bad)

    def _counters(self, outcome: Sanitized, step: int) -> Iterator[bytes]:
        if outcome.tag not in self._counted_tags:
            for kind, count in outcome.value_counts.bad.items():
                self._totals[name := counter_tag(outcome.tag, kind)] += count
                body = scalar_body(name, min(self._totals[name], FLOAT32_MAX))
                yield record(body, step, self._wall_time)
