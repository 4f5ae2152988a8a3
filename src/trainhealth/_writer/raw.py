"""`writer.file_writer`: the side door through which frameworks send protos of their own."""

from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter

from .._events.encode import ScalarStyle
from .._events.mend import chart_of, mend_value
from .._events.records import frame
from .base import BaseWriter

# These describe the run. They are not values of a tag, and are not counted.
_DESCRIPTIONS = ("hparams", "custom_scalars")


class RawWriter(FileWriter):
    """Sanitizes and counts like the writer itself. Every inherited `add_` ends in `add_event`."""

    def __init__(self, writer: BaseWriter, run: str = "") -> None:
        self._writer = writer
        self._run = run

    def get_logdir(self) -> str:
        return str(self._writer.log_dir)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        writer = self._writer
        if step is None and event.step:
            step = event.step
        values = event.summary.value
        if values and not any(chart_of(value) in _DESCRIPTIONS for value in values):
            for value in values:
                self._add_value(value, step, walltime)
            return
        stamped = Event()
        stamped.CopyFrom(event)
        try:
            stamped.step, stamped.wall_time = writer._stamp(step, walltime)
        except ValueError as error:
            writer._refuse(values[0].tag if values else "event", event, step, error)
        else:
            writer._recorder.record(self._run, frame(stamped.SerializeToString()))

    def _add_value(self, value: Any, step: Any, walltime: float | None) -> None:
        summary = Summary(value=[value])  # a copy, since mending changes it
        outcome = mend_value(summary.value[0])
        if outcome.scalar is None:
            encoded = (summary if outcome.kept else None, outcome.census)
            self._writer._add_summary(value.tag, value, step, walltime, lambda _: encoded)
            return
        style = ScalarStyle(
            value.HasField("tensor"),
            bool(value.tensor.double_val),
            value.metadata.display_name,
            value.metadata.summary_description,
        )
        self._writer._add_scalar(value.tag, style, None, outcome.scalar, step, walltime)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def reopen(self) -> None:
        """Nothing to do: the next event opens a file."""
