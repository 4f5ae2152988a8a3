"""`writer.file_writer` and `all_writers`, as torch has them.

Frameworks send protos of their own through the first. Subclasses assign and change both.
"""

import weakref
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter

from .._events.encode import ScalarStyle
from .._events.records import frame
from .._events.sanitize import chart_of, sanitize_value
from .._muting import is_muted
from .intake import Intake
from .recorder import Recorder

# These describe the run. They are not values of a tag, and are not counted.
_DESCRIPTIONS = ("hparams", "custom_scalars")


class FileWriters:
    """What a writer's two attributes hold: our own file writer, or what the user has put there."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: `all_writers`, which the user may set to None. Ours is made at its first use.
        self._by_directory: Any = None
        self._is_assigned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return FileWriters, (self._recorder,)

    def main(self, writer: Intake) -> Any:
        if self._recorder.forwarder.replacement is None:
            return RawWriter(writer) if self._by_directory or not self._is_assigned else None
        self._recorder.settle()  # whoever asks for it may be about to flush or close it
        return self._recorder.forwarder.replacement

    def assign_main(self, writer: Intake, file_writer: Any) -> None:
        is_own = isinstance(file_writer, RawWriter) and file_writer._writer == writer
        self._recorder.replace_file(None if is_own else file_writer)

    def all(self, writer: Intake) -> Any:
        if self._by_directory is None and not self._is_assigned:
            # A proxy, so that a writer is still closed as soon as its last reference goes.
            self._by_directory = {str(writer.log_dir): RawWriter(weakref.proxy(writer))}
        return self._by_directory

    def assign_all(self, file_writers: Any) -> None:
        self._by_directory, self._is_assigned = file_writers, True

    def reopen(self) -> None:
        if not self._by_directory:
            self._by_directory, self._is_assigned = None, False

    def flush(self) -> None:
        if file_writers := self._user_writers():
            self._recorder.settle()
        for file_writer in file_writers:
            file_writer.flush()

    def close(self) -> None:
        """Close the user's file writers. Later events go to our own file."""
        if file_writers := self._user_writers():
            self._recorder.replace_file(None)
            self._by_directory, self._is_assigned = None, False
        for file_writer in file_writers:
            file_writer.flush()
            file_writer.close()

    def _user_writers(self) -> list[Any]:
        every = [self._recorder.forwarder.replacement, *(self._by_directory or {}).values()]
        own = (RawWriter, type(None))
        return list({id(each): each for each in every if not isinstance(each, own)}.values())


class RawWriter(FileWriter):
    """A `FileWriter` that sanitizes and counts. Every inherited `add_` ends in `add_event`."""

    def __init__(self, writer: Intake, run: str = "") -> None:
        self._writer = writer
        self._run = run

    @property
    def event_writer(self) -> "RawEventWriter":
        return RawEventWriter(self._writer, self._run)

    def get_logdir(self) -> str:
        return str(self._writer.log_dir)

    def add_summary(
        self, summary: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        # Not inherited, or a tracker that has patched torch's would see it before it is sanitized.
        self.add_event(Event(summary=_copy_as(Summary, summary)), global_step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        writer, event = self._writer, _copy_as(Event, event)
        if step is None and event.step:
            step = event.step
        # A file writer of the user's may wrap this one, and bring back what has been counted.
        is_counted = writer._recorder.forwarder.is_forwarding
        values = event.summary.value
        if (
            values
            and not is_counted
            and not any(chart_of(value) in _DESCRIPTIONS for value in values)
        ):
            for value in values:
                self._add_value(value, step, walltime)
            return
        if is_muted():
            return
        try:
            event.step, event.wall_time = writer._stamp(step, walltime)
        except ValueError as error:
            writer._refuse(values[0].tag if values else "event", event, step, error)
        else:
            writer._recorder.record(self._run, frame(event.SerializeToString()))

    def _add_value(self, value: Any, step: Any, walltime: float | None) -> None:
        outcome = sanitize_value(value)
        if outcome.scalar is None:
            encoded = (Summary(value=[value]) if outcome.kept else None, outcome.value_counts)
            self._writer._add_summary(value.tag, value, step, walltime, lambda _: encoded)
            return
        style = ScalarStyle(
            value.HasField("tensor"),
            bool(value.tensor.double_val),
            value.metadata.display_name,
            value.metadata.summary_description,
        )
        self._writer._add_scalar(value.tag, style, None, outcome.scalar, step, walltime)

    # Not through the writer's public methods: a subclass's may well call these.

    def flush(self) -> None:
        self._writer._link.flush()

    def close(self) -> None:
        self._writer._link.close()

    def reopen(self) -> None:
        """Nothing to do: the next event opens a file."""


class RawEventWriter(RawWriter):
    """`writer.file_writer.event_writer`, whose events bring their own wall time."""

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        super().add_event(event, step, walltime or event.wall_time or None)

    # Neither torch nor tensorboardX has a public name for the event file, so programs use these.

    @property
    def _file_name(self) -> str | None:
        return self._writer._recorder.thread.buffer.path

    @property
    def _ev_writer(self) -> "RawEventWriter":
        return self


def _copy_as(kind: Any, message: Any) -> Any:
    """Copy a proto into our class for it: tensorboardX and TensorFlow have their own."""
    if getattr(getattr(message, "DESCRIPTOR", None), "name", None) != kind.DESCRIPTOR.name:
        raise TypeError(f"Expected a proto of type {kind.__name__}, got {type(message).__name__}")
    return kind.FromString(message.SerializeToString())
