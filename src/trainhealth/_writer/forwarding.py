"""Forwarding sanitized events to experiment trackers, and to a file writer of the user's.

Experiment trackers patch torch's classes. W&B wraps the constructor of `EventFileWriter` to learn a
directory, and then reads the files. ClearML and MLflow wrap `FileWriter.add_event`, and others the
methods of torch's `SummaryWriter`. So where one of these is patched, the events also pass through
torch's own objects, whose file is the null device.

A file writer that the user assigns gets the events of the main run, in place of our file.

Events are collected on any thread, and forwarded only on a caller's, with no lock of the recorder
held: MLflow's active run belongs to a thread.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import writer as torch_writer
from torch.utils.tensorboard.writer import FileWriter
from torch.utils.tensorboard.writer import SummaryWriter as TorchWriter

from .._events.buffer import EventBuffer
from .._events.destination import Destination
from .._events.records import FOOTER, HEADER
from .._events.sanitize import chart_of
from .._rules import journal
from .._values.tensors import explain

_ORIGINAL_MODULES = (
    "torch.utils.tensorboard.writer",
    "tensorboard.summary.writer.event_file_writer",
)


class EventForwarder:
    """Passes events from the encoder to the buffer, and to whoever else wants them."""

    def __init__(self, destination: Destination, buffer: EventBuffer) -> None:
        self._destination = destination
        self._buffer = buffer
        #: The file writer that the user has assigned.
        self.replacement: Any = None
        #: The runs and records that have yet to be forwarded.
        self.outbox: deque[tuple[str, bytes]] = deque()
        self._methods: tuple[object, ...] = ()
        self._wants_directories = self.tracker_wants_events = False
        self._file_writers: dict[str, FileWriter | None] = {}
        self._forwarding = threading.Lock()
        self._forwarding_on: int | None = None

    def is_needed(self) -> bool:
        """Whether anyone else wants events or directories. Cheap while no patch has changed."""
        events: Any = torch_writer.EventFileWriter  # type: ignore[attr-defined]
        methods = (
            events.__init__,
            getattr(events, "add_event", None),
            FileWriter.add_event,
            FileWriter.add_summary,
            TorchWriter.add_scalar,
        )
        if methods != self._methods and self._destination.enabled:
            self._methods = methods
            self._wants_directories = _is_patched(methods[0])
            self.tracker_wants_events = any(map(_is_patched, methods[1:]))
        return self._wants_directories or self._takes_events

    @property
    def _takes_events(self) -> bool:
        """Whether someone takes the events themselves, rather than reading the files."""
        return self.tracker_wants_events or self.replacement is not None

    @property
    def is_forwarding(self) -> bool:
        """Whether this thread is inside `forward`."""
        return self._forwarding_on == threading.get_ident()

    def put(self, run: str, record: bytes, reserve: int = 0) -> None:
        """Buffer a record, as `EventBuffer.put` does, and queue it for `forward`."""
        if run or self.replacement is None:
            self._buffer.put(run, record, reserve)
        if self._takes_events or run not in self._file_writers:
            self.outbox.append((run, record))

    def announce(self) -> None:
        """Tell the trackers of the log directory, as torch's constructor does."""
        if self.is_needed():
            self._file_writer("")

    def forward(self) -> None:
        """Empty the outbox, unless another call is doing so. Never raises."""
        while self.outbox and self._forwarding.acquire(blocking=False):
            try:
                self._forwarding_on = threading.get_ident()
                for _ in range(len(self.outbox)):
                    with self._warning_on_error():
                        self._send(*self.outbox.popleft())
            finally:
                self._forwarding_on = None
                self._forwarding.release()

    def hparams(self, hparams: Mapping[str, Any], metrics: Mapping[str, Any], *rest: Any) -> None:
        """Call a patched `add_hparams`: MLflow reads hyperparameters from the call, not events."""
        if self._destination.enabled and _is_patched(TorchWriter.add_hparams):
            # The patch runs, and then torch's method fails for want of a file writer. Otherwise it
            # would write the run a second time.
            with suppress(Exception):
                self._summary_writer(None).add_hparams(dict(hparams), _finite(metrics), *rest)

    def flush(self) -> None:
        if self.replacement is not None and not self.is_forwarding:
            with self._warning_on_error():
                self.replacement.flush()

    def end(self) -> None:
        """Forget the announced directories, so that a tracker's next run is told of them too."""
        self._file_writers = {}

    def _send(self, run: str, record: bytes) -> None:
        is_replaced = not run and self.replacement is not None
        target = self.replacement if is_replaced else self._file_writer(run)
        if target is None or not (is_replaced or self.tracker_wants_events):
            return
        event = Event.FromString(record[HEADER.size : -FOOTER.size])
        stamp = event.step, event.wall_time
        if not event.summary.value:
            target.add_event(event, *stamp)
            return
        value = event.summary.value[0]
        if chart_of(value) == journal.PLUGIN and not is_replaced:
            return
        if not run and value.HasField("simple_value") and _is_patched(TorchWriter.add_scalar):
            self._summary_writer(target).add_scalar(value.tag, value.simple_value, *stamp)
        else:
            target.add_summary(event.summary, *stamp)

    def _file_writer(self, run: str) -> FileWriter | None:
        if run not in self._file_writers:
            self._file_writers[run] = None  # a tracker that fails is not asked again
            with self._warning_on_error():
                self._file_writers[run] = _null_file_writer(self._destination.directory(run))
        return self._file_writers[run]

    def _summary_writer(self, file_writer: Any) -> Any:
        """An instance of torch's class that writes to `file_writer`."""
        writer: Any = object.__new__(TorchWriter)
        writer.log_dir, writer._get_file_writer = self._destination.root, lambda: file_writer
        return writer

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._buffer.warn_once(
                "forwarding",
                f"A tracker or an assigned file_writer missed an event because {explain(error)}. "
                "It will still be given later ones.",
            )


def _is_patched(method: object) -> bool:
    """Whether a method's code is from another module. A patch may copy the original's names."""
    return (
        type(method) is not FunctionType or method.__globals__["__name__"] not in _ORIGINAL_MODULES
    )


class _Discard:
    """Replaces the queue and the thread of an `EventFileWriter`, and drops everything."""

    def write(self, *_: object) -> None:
        pass

    flush = close = write


def _null_file_writer(directory: str) -> FileWriter:
    """torch's `FileWriter` with all its patches, and with no file or thread.

    It must make no file, not even an empty one: W&B and TensorBoard's Python loader read only the
    newest file of a directory.
    """
    no_file = {"_file_name": property(lambda _: os.devnull, lambda *_: None)}
    patched = torch_writer.EventFileWriter  # type: ignore[attr-defined]
    events = type(patched.__name__, (patched,), no_file)(directory)
    events._async_writer.close()
    events._async_writer = _Discard()
    file_writer = object.__new__(FileWriter)
    file_writer.event_writer = events
    return file_writer


def _finite(metrics: Mapping[str, Any]) -> dict[str, float]:
    finite = {}
    for name, value in metrics.items():
        with suppress(Exception):  # the writer refuses it, and says so
            if math.isfinite(number := float(value)):
                finite[name] = number
    return finite
