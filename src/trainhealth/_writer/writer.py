"""`SummaryWriter`: its constructor, its state and its end. The `add_` files have the logging.

torch's constructor is not called: it would start torch's own file writer. Graphs and custom-scalar
layouts hold no values, so torch's own methods send them to `file_writer`.
"""

import os
import socket
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from importlib import import_module
from typing import Any, Literal, Self

from torch.utils import tensorboard

from .._alerts.alert import Alert
from .._checks import positive_number
from .._counts import Counts
from .._events.destination import Destination
from .._fs import StrPath, local_path
from .._globs import Globs
from .._json import save_json
from .._values import media
from .._values.scalars import read_step
from .._values.tensors import Unusable, eager
from .._watchdog.watchdog import Watchdog
from .add_histograms import HistogramMethods
from .add_media import MediaMethods
from .add_scalars import ScalarMethods
from .counters import read_state, with_counts
from .defaults import with_installed_options
from .encoder import Exports, tag_text
from .file_writer import FileWriters
from .projector import Projector
from .recorder import Recorder
from .watchdog_link import WatchdogLink

_PICKLE_VERSION = 2
_PARTS = ("_link", "_recorder", "_projector", "_file_writers")
_TORCH_ATTRIBUTES = ("log_dir", "logdir", "purge_step", "flush_secs", "filename_suffix")


class SummaryWriter(ScalarMethods, HistogramMethods, MediaMethods, tensorboard.SummaryWriter):
    """torch's `SummaryWriter`, except that NaN and Inf are counted instead of written.

    A call reads its step, wall time and value immediately, and never changes or keeps the caller's
    tensor. Logging raises only the watchdog's errors and, with `strict=True`, `ValueError`. Threads
    may share a writer. A copy or a forked worker starts from the same counts, and writes its own
    file.
    """

    __module__ = "trainhealth"

    @with_installed_options
    def __init__(
        self,
        log_dir: StrPath | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        nonfinite: Literal["drop", "mark"] = "drop",
        strict: bool = False,
        watchdog: Watchdog | None = None,
        history: str | Iterable[str] | None = None,
        timeout: float = 20.0,
        logdir: StrPath | None = None,
        write_to_disk: bool = True,
        comet_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Create the log directory and its event file, or raise `OSError`.

        Args:
            log_dir: A directory or an fsspec URL. By default `runs/<time>_<host><comment>`.
            purge_step: When resuming, the first step to log again. TensorBoard hides the old events
                from there on. The run's event files are read once, to reset their counters.
            max_queue: Has no effect. Local events are written within milliseconds.
            flush_secs: Seconds between uploads to a remote directory.
            filename_suffix: Appended to the names of event files.
            nonfinite: "drop" a non-finite scalar, or "mark" it with NaN, drawn as a triangle.
            strict: Raise `ValueError` for a value that is not usable, instead of warning once.
            watchdog: Receives the scalars that its `tags` match.
            history: Case-insensitive globs of the scalars whose values are kept for `history`.
            timeout: Seconds to wait for a slow or hung file system, or for a hung GPU at the end.
            logdir: tensorboardX's name for `log_dir`.
            write_to_disk: If False, values are counted and watched, and nothing is written.
            comet_config: tensorboardX's option. Raises `NotImplementedError` unless it is disabled.
        """
        if nonfinite not in ("drop", "mark"):
            raise ValueError(f'nonfinite must be "drop" or "mark", got {nonfinite!r}')
        if not (watchdog is None or isinstance(watchdog, Watchdog)):
            raise TypeError(f"watchdog must be a Watchdog, such as Watchdog(), got {watchdog!r}")
        timeout = positive_number(timeout, "timeout")
        if any(separator in filename_suffix for separator in ("/", os.sep, "\0")):
            raise ValueError(
                f"filename_suffix must be part of a file name, got {filename_suffix!r}"
            )
        if comet_config and not comet_config.get("disabled"):
            raise NotImplementedError("Comet is not supported: leave out comet_config")
        self.log_dir: StrPath = logdir or log_dir or _default_directory(comment)
        #: tensorboardX's name for `log_dir`. No property, since subclasses of torch's assign it.
        self.logdir = self.log_dir
        self.purge_step = None if purge_step is None else _purge_step(purge_step)
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        self._strict = strict

        local = local_path(self.log_dir)
        root = os.fsdecode(self.log_dir) if local is None else os.path.abspath(local)
        destination = Destination(root, filename_suffix, flush_secs, timeout, write_to_disk)
        recorder = Recorder(destination, Globs(history, "history"), nonfinite == "mark")
        self._assemble(WatchdogLink(recorder, watchdog), Projector())
        recorder.start(self.purge_step)
        if type(self)._get_file_writer is not SummaryWriter._get_file_writer:
            self.file_writer = self.all_writers = None  # as in torch, the subclass may make one
            self.file_writer = self._get_file_writer()

    def _assemble(self, link: WatchdogLink, projector: Projector) -> None:
        self._link, self._recorder, self._projector = link, link.recorder, projector
        self._file_writers = FileWriters(self._recorder)
        weakref.finalize(self, self._recorder.close, ask_device=False).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        """Return settings and state as plain data, with the watchdog and any added attributes."""
        kind, ours = type(self), SummaryWriter
        if (kind.__getstate__, kind.__setstate__) != (ours.__getstate__, ours.__setstate__):
            return dict(vars(self))  # which is what a subclass's own methods expect
        destination, history, mark = self._recorder.settings
        return {
            "version": _PICKLE_VERSION,
            "attributes": {name: value for name, value in vars(self).items() if name not in _PARTS},
            "destination": asdict(destination),
            "history": history.patterns,
            "mark": mark,
            "counters": self._recorder.state_dict(),
            "embeddings": self._projector.entries,
            "watchdog": self._link.watchdog,
            "pid": os.getpid(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_recorder" in state:  # the writer's `__dict__`, as in version 1
            vars(self).update(state)
            link = vars(self).pop("_feed") if "_file_writers" not in state else self._link
            self._assemble(link, state.get("_projector") or Projector())
            return
        vars(self).update(state["attributes"])
        history = Globs(state["history"], "history")
        recorder = Recorder(Destination(**state["destination"]), history, state["mark"])
        recorder.__setstate__((state["counters"], state["pid"]))
        self._assemble(WatchdogLink(recorder, state["watchdog"]), Projector(state["embeddings"]))

    def __enter__(self) -> Self:
        return self

    @property
    def write_to_disk(self) -> bool:
        """Whether events are written, as set in the constructor."""
        return self._recorder.destination.enabled

    @property
    def events_lost(self) -> int:
        """How many events were dropped because the file system could not take them."""
        return self._recorder.thread.buffer.lost

    @eager
    def flush(self) -> None:
        """Wait for GPU values, write all events, and raise the watchdog's error if one is due.

        Waits at most `timeout` for the file system. Frameworks flush after every log, so after a
        burst of eight calls a remote directory gets at most one upload every ten seconds.
        """
        self._file_writers.flush()
        self._link.flush()

    def close(self) -> None:
        """Flush, log a summary of bad values and end the thread. Logging again opens a new file."""
        try:
            self._link.close()
        finally:
            self._file_writers.close()

    @eager
    def counts(self) -> dict[str, Counts]:
        """Return each tag's `Counts` so far. Waits for GPU values."""
        with self._recorder.locked() as encoder:
            return encoder.counters.counts()

    @eager
    def history(self, tag: str) -> list[tuple[int, float]]:
        """Return a scalar's `(step, value)` pairs, bad ones too, if `history=` matches its tag."""
        with self._recorder.locked() as encoder:
            kept = encoder.counters.histories.get(tag_text(tag))
            return list(zip(kept.steps, kept.values, strict=True)) if kept else []

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return the counts, histories and watchdog's state, as plain data for a checkpoint."""
        state = self._recorder.state_dict()
        return {**state, "watchdog": self._link.watchdog and self._link.watchdog.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, or from the "trainhealth" key of saved metadata.

        Any other data raises `ValueError`, and changes nothing.
        """
        saved = read_state(state)  # first, so that a wrong state changes nothing
        if self._link.watchdog and state.get("watchdog"):
            self._link.watchdog.load_state_dict(state["watchdog"])
        self._recorder.restore(saved)

    @eager
    def save_metadata(self, path: StrPath, metadata: object = None) -> None:
        """Save `metadata`, a dict or the like, as `save_json` does, and add the key "trainhealth".

        That key holds "version" (1), "counts" (for each tag, the fields of `Counts`) and
        "histories" (for each tag, "steps" and "values").
        """
        save_json(with_counts(metadata, self._recorder.state_dict()), path)

    def add_openvino_graph(self, xmlname: StrPath) -> None:
        """Log the graph of an OpenVINO model. The parser is tensorboardX's, so that is needed."""
        try:
            parser = import_module("tensorboardX.openvino_graph")
        except ImportError:
            raise NotImplementedError("OpenVINO graphs need tensorboardX: install it") from None
        self._get_file_writer().add_onnx_graph(parser.load_openvino_graph(xmlname))

    @eager
    def add_alert(self, alert: Alert) -> None:
        """Log an alert as text, under `alerts/<kind>`. This method can be an alert sink."""
        self._link.add_alert(alert)

    # What subclasses of torch's and tensorboardX's writers override, read or assign.

    @eager
    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Log a matplotlib figure, or a list of them, as an image."""
        if type(self).add_image is not SummaryWriter.add_image:
            super().add_figure(tag, figure, global_step, close, walltime)  # which calls that
            return
        build = partial(media.figure, figures=figure, close=close)
        self._add_summary(tag, figure, global_step, walltime, build)

    @property
    def scalar_dict(self) -> Any:
        """What `export_scalars_to_json` would save. Assigning a dict restarts the export from it.

        On a subclass, an assigned value is an ordinary attribute.
        """
        if "scalar_dict" in vars(self):
            return vars(self)["scalar_dict"]
        with self._recorder.locked() as encoder:
            return encoder.exports.table(self.log_dir)

    @scalar_dict.setter
    def scalar_dict(self, table: Any) -> None:
        if type(self) is SummaryWriter:
            with self._recorder.locked() as encoder:
                encoder.exports = Exports(table)
        else:
            vars(self)["scalar_dict"] = table

    @property
    def file_writer(self) -> Any:
        """A `FileWriter` that sanitizes and counts TensorBoard's and tensorboardX's protos.

        Its `event_writer._file_name` is the current event file.

        If you assign your own, or override `_get_file_writer`, that object receives the main run's
        sanitized events instead of the file, until `close`. A GPU value reaches it by the next
        `flush` or read of this attribute. What you pass to it directly is not sanitized.
        """
        return self._file_writers.main(self)

    @file_writer.setter
    def file_writer(self, file_writer: Any) -> None:
        self._initialize_if_skipped()
        self._file_writers.assign_main(self, file_writer)

    @property
    def all_writers(self) -> Any:
        """The file writers by directory. Those you add are flushed and closed with this writer."""
        return self._file_writers.all(self)

    @all_writers.setter
    def all_writers(self, file_writers: Any) -> None:
        self._initialize_if_skipped()
        self._file_writers.assign_all(file_writers)

    def _get_file_writer(self) -> Any:
        self._file_writers.reopen()
        return self.file_writer

    def _initialize_if_skipped(self) -> None:
        """Run our constructor for a subclass that copies torch's instead of calling it."""
        if not hasattr(self, "_recorder"):
            theirs = dict(vars(self))
            given = {name: theirs[name] for name in _TORCH_ATTRIBUTES if name in theirs}
            has_directory = bool(given.get("log_dir") or given.get("logdir"))
            SummaryWriter.__init__(self, **given, write_to_disk=has_directory)
            vars(self).update(theirs)


def link_of(writer: SummaryWriter) -> WatchdogLink:
    """Return the writer's interface for the other packages. It is not public API."""
    return writer._link


def _default_directory(comment: str) -> str:
    return os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")


def _purge_step(step: object) -> int:
    try:
        return read_step(step)
    except Unusable:
        raise ValueError(f"purge_step must be a 64-bit integer, got {step!r}") from None
