"""`Recorder`: keeps a writer's values in order, waits for devices, and resets counters on resume.

A tag's values leave in call order, because TensorBoard erases the points after a step that arrives
out of order. Across tags, a value that is there overtakes one that is not, so a busy GPU does not
keep host values from the disk. Whoever holds the recorder's lock may use it, on any thread.

    caller -> FIFO -> encoder (classify, count, encode) -> buffer -> background thread -> file
                                                       -> forwarder -> trackers, if there are any

One lock guards the FIFO and the encoder. It is reentrant, for signal handlers that log, and never
held while waiting for a device or a file, or while logging. A value that need not wait goes
through on the caller's thread; one that did is delivered by whichever thread next drains the FIFO.
"""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter

from .. import _lifecycle
from .._counts import COUNTER_PREFIX, Kind, parse_counter_tag
from .._events.buffer import RESERVE_BYTES
from .._events.destination import Destination, Urgency
from .._events.encode import PLAIN, ScalarStyle
from .._events.files import existing_files
from .._events.records import payloads
from .._events.sanitize import ValueCounts
from .._globs import Globs
from .._rules.journal import JournalValue
from .._rules.roles import Roles
from .._text import quoted
from .._values.histogram import Reading
from .._values.tensors import explain
from .._values.transfer import PendingValue
from .bad_value_log import BadValueLog
from .counters import Counters, read_state
from .encoder import EventEncoder, SubRun
from .forwarding import EventForwarder
from .journal import GatheredValues
from .thread import WriterThread

#: A caller that finds this many values waiting waits for the device.
CAPACITY = 2048
_POLL_SECONDS = 0.01


class QueuedValue(NamedTuple):
    tag: str
    step: int | None
    #: What must arrive before `deliver` is called.
    pending: PendingValue | None
    deliver: Callable[[], None]


class Fifo:
    """The one queue for host and device values."""

    def __init__(self) -> None:
        self._queued: dict[int, QueuedValue] = {}
        self._serial = itertools.count()
        #: How many values wait, for the tags that have any.
        self.waiting: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._queued)

    def put(self, queued: QueuedValue) -> None:
        if queued.pending is None and queued.tag not in self.waiting:
            queued.deliver()
        else:
            self.waiting[queued.tag] += 1
            self._queued[next(self._serial)] = queued

    def awaited(self) -> list[PendingValue]:
        """What the values wait for, oldest first."""
        return [
            queued.pending for queued in list(self._queued.values()) if queued.pending is not None
        ]

    def drain(self, has_failed: Callable[[QueuedValue], bool] = lambda queued: False) -> None:
        """Deliver all that can be. A value that has not arrived is dropped if it `has_failed`."""
        blocked = set()
        for serial, queued in list(self._queued.items()):
            arrived = queued.pending is None or queued.pending.ready()
            if queued.tag in blocked or not (arrived or has_failed(queued)):
                blocked.add(queued.tag)
            elif self._queued.pop(serial, None):  # unless a signal handler has drained it
                self.waiting[queued.tag] -= 1
                if not self.waiting[queued.tag]:
                    del self.waiting[queued.tag]
                if arrived:
                    queued.deliver()


class Recorder:
    """Passes a writer's values to the encoder. Owns the lock, the thread and all waiting."""

    def __init__(self, destination: Destination, history: Globs, mark: bool) -> None:
        self.destination = destination
        self.settings = (destination, history, mark)
        self._writes_through = False
        #: False from `close` until the next value.
        self.is_open = True
        #: `purge_step`, and the counters that `start` has rewritten at that step.
        self._purge: tuple[int, dict[tuple[str, Kind], float]] = (0, {})
        self._reset_pipeline()
        self._encoder = EventEncoder(history, mark, self.thread.buffer.put)
        _lifecycle.register(self)

    def _reset_pipeline(self) -> None:
        self._lock = threading.RLock()
        self._fifo = Fifo()
        self._journal = GatheredValues()
        self.thread = WriterThread(self.destination, self._poll)
        self.forwarder = EventForwarder(self.destination, self.thread.buffer)
        #: torch's `FileWriter.add_event` while no event needs forwarding, and otherwise None.
        self._unpatched: object = None

    def start(self, purge_step: int | None) -> None:
        """Create the first file. A copy skips this, and creates its file with its first event."""
        self.thread.buffer.open(purge_step)
        self.forwarder.announce()
        self._route()
        if purge_step is not None and self.destination.enabled:
            self._purge = (purge_step, abandoned_counters(self.destination.root, purge_step))
            with self._lock:
                for (tag, kind), count in self._purge[1].items():
                    self._encoder.counter(tag, kind, count, purge_step, time.time())
            self._after_work()

    # Taking values. None of these waits for a device, unless the FIFO is full.

    def scalar(
        self,
        tag: str,
        style: ScalarStyle,
        where: SubRun | None,
        value: float | PendingValue,
        step: int,
        walltime: float,
    ) -> None:
        if (
            isinstance(value, float)
            and tag not in self._fifo.waiting
            and FileWriter.add_event is self._unpatched  # a tracker may start after the writer
        ):
            with self._lock:  # the hot path: what `_put` would come to, less its allocations
                self._encoder.scalar(tag, style, where, value, step, walltime)
            self._after_work()
        else:
            deliver = partial(self._encoder.scalar, tag, style, where, step=step, walltime=walltime)
            self._put(_queued_scalar(tag, step, value, deliver))

    def scalars(
        self,
        key: str,
        pending: PendingValue | None,
        read: Callable[[], Iterable[tuple[str, float]]],
        step: int,
        walltime: float,
    ) -> None:
        """Log scalars that share one transfer, in order with others of the same `key`.

        `read` is called once the transfer has arrived, on any thread.
        """

        def deliver() -> None:
            for tag, value in read():
                self._encoder.scalar(tag, PLAIN, None, value, step, walltime)

        self._put(QueuedValue(key, step, pending, deliver))

    def histogram(self, tag: str, reading: Reading, step: int, walltime: float) -> None:
        deliver = partial(self._encoder.histogram, tag, reading, step, walltime)
        self._put(QueuedValue(tag, step, reading.pending, deliver))

    def summary(
        self, tag: str, summary: Any, value_counts: ValueCounts, step: int, walltime: float
    ) -> None:
        deliver = partial(self._encoder.summary, tag, summary, value_counts, step, walltime)
        self._put(QueuedValue(tag, step, None, deliver))

    def unusable(self, tag: str, refusal: str | None, step: int | None) -> None:
        deliver = partial(self._encoder.unusable, tag, refusal, step, time.time())
        self._put(QueuedValue(tag, step, None, deliver))

    def record(self, run: str, record: bytes, reserve: int = 0) -> None:
        """Write an event that has no numbers to count."""
        self._route()
        with self._lock:
            self._write_journal()  # the journal's entries stay in order
            # What comes back from a file writer that wraps ours must not go round again.
            put = self.thread.buffer.put if self.forwarder.is_forwarding else self._encoder.emit
            put(run, record, reserve)
        self._after_work()

    def journal_values(self, values: list[JournalValue], roles: Roles) -> None:
        """Add values to the journal. Whichever thread finds them due writes them."""
        with self._lock:
            self._journal.add(values, roles)
            if self._journal.are_due or self._writes_through:
                self._write_journal()
        self._after_work()

    def _write_journal(self) -> None:
        for record in self._journal.take_records():
            self._encoder.emit("", record, RESERVE_BYTES)

    def replace_file(self, file_writer: Any) -> None:
        """Send the main run's events to a `FileWriter` or, given None, to our own file."""
        self.settle()
        self.forwarder.replacement = file_writer
        self._route()

    def _route(self) -> None:
        """Send records straight to the buffer, unless someone else wants them too."""
        if self.forwarder.is_needed():
            self._encoder.emit, self._unpatched = self.forwarder.put, None
        else:
            self._encoder.emit, self._unpatched = self.thread.buffer.put, FileWriter.add_event

    def _put(self, queued: QueuedValue) -> None:
        if len(self._fifo) >= CAPACITY:
            self._settle(self._fifo.awaited()[: CAPACITY // 2])
        self._route()
        with self._lock:
            self._fifo.put(queued)
        if self.forwarder.tracker_wants_events:
            self.settle()  # the tracker's run may be over before this writer is called again
        self._after_work()

    def _after_work(self) -> None:
        """Log warnings, start the thread and forward events. Call with the lock released."""
        self.is_open = True
        if self._encoder.bad_values.lines:
            self._encoder.bad_values.flush()
        self.thread.note_work()
        if self._unpatched is None:
            self.forwarder.forward()
            self.thread.wake()  # W&B's `finish` reads the files at once, and for the last time
        if self._writes_through:
            # A remote worker's flushes are batched, as its exit is covered.
            self.thread.flush(Urgency.NOW if _lifecycle.is_exiting() else Urgency.FLUSH)

    def _poll(self) -> bool:
        """Deliver what has arrived, and say if more is pending. Waits only briefly for the lock."""
        if (self._fifo or self._journal.are_due) and self._lock.acquire(timeout=_POLL_SECONDS):
            try:
                self._fifo.drain()
                self._write_journal()
            finally:
                self._lock.release()
            self._encoder.bad_values.flush()
        return bool(self._fifo or self._journal)

    # Waiting.

    def _settle(
        self, awaited: list[PendingValue], deadline: float | None = None, ask: bool = True
    ) -> bool:
        """Wait for pending values and deliver them. Those that fail are counted as invalid."""
        failures: dict[PendingValue | None, Exception] = {}
        for pending in awaited:
            try:
                pending.wait(deadline, ask_device=ask)
            except Exception as error:
                failures[pending] = error

        def has_failed(queued: QueuedValue) -> bool:
            if error := failures.get(queued.pending):
                tag, reason = quoted(queued.tag), explain(error)
                refusal = f"{tag} could not be read from its device because {reason}."
                self._encoder.unusable(queued.tag, refusal, queued.step, time.time())
            return error is not None

        with self._lock:
            self._fifo.drain(has_failed)
        self._after_work()
        return not failures

    def settle(self, *, bounded: bool = False, ask_device: bool = True) -> bool:
        """Deliver every value logged so far. Returns False if any was lost."""
        deadline = time.monotonic() + self.destination.timeout if bounded else None
        if self._journal:
            with self._lock:
                self._write_journal()
        if self._fifo:
            return self._settle(self._fifo.awaited(), deadline, ask_device)
        self.forwarder.forward()  # what the background thread has delivered
        return True

    @contextmanager
    def locked(self, *, bounded: bool = False) -> Iterator[EventEncoder]:
        """Deliver every value, and yield the encoder under the lock."""
        self.settle(bounded=bounded)
        with self._lock:
            yield self._encoder

    def state_dict(self) -> dict[str, Any]:
        """Deliver every value, and return the counts and histories as plain data."""
        with self.locked() as encoder:
            return encoder.counters.state_dict()

    def restore(self, saved: Counters) -> None:
        with self.locked() as encoder:
            encoder.restore(saved)
            # Where the checkpoint knows better than the old files did, correct the counter again.
            (step, counters), self._purge = self._purge, (0, {})
            for (tag, kind), written in counters.items():
                counter = saved.by_tag.get(tag)
                if (count := counter.bad.get(kind, 0) if counter else 0) != written:
                    encoder.counter(tag, kind, count, step, time.time())
        self._after_work()

    def flush(self) -> None:
        self.settle()
        self.thread.flush(Urgency.FLUSH)

    def persist(self) -> None:
        """Put everything on disk now, within a bounded time."""
        self.settle(bounded=True)
        self.forwarder.flush()
        self.thread.flush(Urgency.NOW)

    def close(self, ask_device: bool = True) -> None:
        """Deliver and write everything, and end the thread.

        `ask_device=False` makes no CUDA call: the garbage collector may run on any thread.
        """
        self.settle(bounded=True, ask_device=ask_device)
        with self._lock:
            self._encoder.bad_values.summarize()
        self._encoder.bad_values.flush()
        self.forwarder.forward()
        self.forwarder.end()
        self.thread.close()
        self.is_open = False

    # Copies.

    def write_through(self) -> None:
        """Make each later call wait until its events are written: a worker may be killed."""
        self._writes_through = True

    def after_fork(self) -> None:
        """Drop the waiting values and events in a child, since the parent writes them."""
        self._reset_pipeline()
        self._encoder.emit, self._encoder.bad_values = self.thread.buffer.put, BadValueLog()
        self.write_through()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, self.settings, (self.state_dict(), os.getpid())

    def __setstate__(self, state: tuple[dict[str, Any], int]) -> None:
        self._encoder.restore(read_state(state[0]))
        if state[1] != os.getpid():
            self.write_through()


def _queued_scalar(
    tag: str, step: int, value: float | PendingValue, deliver: Callable[[float], None]
) -> QueuedValue:
    if isinstance(value, PendingValue):
        return QueuedValue(tag, step, value, lambda: deliver(float(value)))
    return QueuedValue(tag, step, None, partial(deliver, value))


def abandoned_counters(directory: str, purge_step: int) -> dict[tuple[str, Kind], float]:
    """The counters with a point at `purge_step` or later, and what each was just before.

    TensorBoard's Rust loader forgets a tag's later points only when that tag is logged again. A
    counter is logged only when it grows, so the abandoned branch's would still look current.
    """
    marker = COUNTER_PREFIX.encode()
    before: dict[tuple[str, Kind], float] = {}
    abandoned = []
    for file in existing_files(directory):
        for event in map(Event.FromString, (data for data in payloads(file) if marker in data)):
            for value in event.summary.value:
                if counter := parse_counter_tag(value.tag):
                    if event.step < purge_step:
                        before[counter] = value.simple_value
                    else:
                        abandoned.append(counter)
    return {counter: before.get(counter, 0.0) for counter in abandoned}
