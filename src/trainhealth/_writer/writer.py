"""`SummaryWriter`: torch's writer, except that bad values are counted instead of written.

A call fixes its step, wall time and value at once, and never changes or keeps the caller's tensor.
torch's constructor is not called: it would start torch's own file writer. Graphs and custom-scalar
layouts hold no values, so torch's own methods send them to `file_writer`.
"""

import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch.utils import tensorboard
from torch.utils.tensorboard import summary as encoders

from .._alerts.alert import Alert
from .._checks import positive_number
from .._counts import STEP_LIMIT, Counts
from .._events.destination import Destination
from .._events.destination import run_name as safe_run_name
from .._events.encode import PLAIN, ScalarStyle
from .._events.sanitize import ONE
from .._fs import StrPath, local_path
from .._globs import Globs
from .._json import save_json
from .._muting import is_muted, muted_threads
from .._text import encodable, quoted
from .._values import media, summaries
from .._values.histogram import DEFAULT_BINS, read_histogram, read_histograms
from .._values.media import Encoded, embedding
from .._values.scalars import read_scalar, read_step, read_walltime
from .._values.tensors import Unusable, describe, eager, explain, weights_and_gradients
from .._watchdog.watchdog import Watchdog
from .counters import read_state, with_counts
from .defaults import with_installed_options
from .encoder import Exports, SubRun, tag_text
from .file_writer import FileWriters, RawWriter
from .projector import Projector
from .recorder import Recorder
from .watchdog_link import WatchdogLink

_PICKLE_VERSION = 2
_PARTS = ("_link", "_recorder", "_projector", "_file_writers")
_TORCH_ATTRIBUTES = ("log_dir", "logdir", "purge_step", "flush_secs", "filename_suffix")
#: The step and the wall time that `use_metadata` has set in this thread or task, by writer id.
_METADATA: ContextVar[dict[int, tuple[Any, Any]] | None] = ContextVar("metadata", default=None)


class SummaryWriter(tensorboard.SummaryWriter):
    """torch's `SummaryWriter`, except that bad values are counted instead of written."""

    __module__ = "trainhealth"

    default_bins = DEFAULT_BINS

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
        """Create the log directory and its event file.

        Args:
            log_dir: A directory or an fsspec URL. By default `runs/<time>_<host><comment>`.
            purge_step: When resuming: TensorBoard forgets what was logged from this step on.
            max_queue: Has no effect. Local events are written within milliseconds.
            flush_secs: How long events for a remote directory may gather before an upload.
            filename_suffix: Appended to the names of event files.
            nonfinite: "drop" a non-finite scalar, or "mark" it with NaN, drawn as a triangle.
            strict: Raise `ValueError` for a value that is not usable, instead of warning once.
            watchdog: Is given the scalars that its `tags` match.
            history: A glob or globs of the scalars whose values are kept for `history`.
            timeout: Seconds after which a wait for a slow or hung file system is given up.
            logdir: tensorboardX's name for `log_dir`.
            write_to_disk: If False, values are counted and watched, and nothing is written.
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
        """Settings and state as plain data, beside the watchdog and a subclass's attributes."""
        kind, ours = type(self), SummaryWriter
        if (kind.__getstate__, kind.__setstate__) != (ours.__getstate__, ours.__setstate__):
            return dict(vars(self))  # which is what a subclass's own methods expect
        destination, history, mark = self._recorder.settings
        with self._recorder.locked() as encoder:
            counters = encoder.counters.state_dict()
        return {
            "version": _PICKLE_VERSION,
            "attributes": {name: it for name, it in vars(self).items() if name not in _PARTS},
            "destination": asdict(destination),
            "history": history.patterns,
            "mark": mark,
            "counters": counters,
            "embeddings": self._projector.entries,
            "watchdog": self._watchdog,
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
        return self._recorder.destination.enabled

    @property
    def events_lost(self) -> int:
        """How many events were given up because the file system could not take them."""
        return self._recorder.thread.buffer.lost

    @property
    def _watchdog(self) -> Watchdog | None:
        return self._link.watchdog

    @eager
    def flush(self) -> None:
        """Wait for the values on a GPU, write everything, and raise a verdict that is due."""
        self._file_writers.flush()
        self._link.flush()

    def close(self) -> None:
        """Flush, sum up the bad values and end the thread. Logging afterwards opens a new file."""
        try:
            self._link.close()
        finally:
            self._file_writers.close()

    @eager
    def counts(self) -> dict[str, Counts]:
        """What each tag has been given so far."""
        with self._recorder.locked() as encoder:
            return encoder.counters.counts()

    @eager
    def history(self, tag: str) -> list[tuple[int, float]]:
        """The steps and values of a scalar, bad ones too. Empty if `history=` omits the tag."""
        with self._recorder.locked() as encoder:
            kept = encoder.counters.histories.get(tag_text(tag))
            return list(zip(kept.steps, kept.values, strict=True)) if kept else []

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Counts, histories and the watchdog's state, as plain data for a checkpoint."""
        with self._recorder.locked() as encoder:
            state = encoder.counters.state_dict()
        return {**state, "watchdog": self._watchdog and self._watchdog.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, or from the "trainhealth" key of saved metadata."""
        saved = read_state(state)  # first, so that a wrong state changes nothing
        if self._watchdog and state.get("watchdog"):
            self._watchdog.load_state_dict(state["watchdog"])
        self._recorder.restore(saved)

    @eager
    def save_metadata(self, path: StrPath, metadata: object = None) -> None:
        """Save `metadata` as strict JSON, with the counts and histories under "trainhealth"."""
        with self._recorder.locked() as encoder:
            state = encoder.counters.state_dict()
        save_json(with_counts(metadata, state), path)

    @contextmanager
    def use_metadata(
        self, *, global_step: Any = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """Within the block, these are the step and wall time of this thread's calls."""
        outer = _METADATA.get() or {}
        step, seconds = outer.get(id(self), (None, None))
        step = step if global_step is None else global_step
        token = _METADATA.set(
            {**outer, id(self): (step, seconds if walltime is None else walltime)}
        )
        try:
            yield self
        finally:
            _METADATA.reset(token)

    # Scalars and histograms.

    @eager
    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool | str = False,
        double_precision: bool | str = False,
        *,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        """Log a number, or a one-element array, tensor or list. Never waits for a GPU.

        Raises the watchdog's verdict, if this tag is watched.
        """
        style = PLAIN
        if new_style or double_precision or display_name or summary_description:
            style = _style(new_style, double_precision, display_name, summary_description)
        if type(tag) is not str or not tag.isascii():
            tag = tag_text(tag)
        self._add_scalar(tag, style, None, scalar_value, global_step, walltime)

    @eager
    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log several scalars to one chart, each in a run of its own and counted as `main/key`."""
        main = tag_text(main_tag)
        if not hasattr(tag_scalar_dict, "items"):
            self._refuse(main, tag_scalar_dict, global_step, Unusable("it is not a dict"))
            return
        prefix = main.replace("/", "_")
        values = [(tag_text(key), value) for key, value in tag_scalar_dict.items()]
        self._add_each(
            [(f"{main}/{key}", SubRun(f"{prefix}_{key}", main), it) for key, it in values],
            global_step,
            walltime,
        )

    @eager
    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: Any = None,
        global_step: Any = None,
        *,
        name: str | None = None,
    ) -> None:
        """Log hyperparameters and their metrics as a run. What is no finite number becomes text."""
        if isinstance(hparam_domain_discrete, str):  # tensorboardX: name, global_step
            name, hparam_domain_discrete = hparam_domain_discrete, None
            global_step = run_name if global_step is None else global_step
        run = self._relative(tag_text(name or run_name or time.time()))
        try:
            metrics = [(tag_text(key), value) for key, value in metric_dict.items()]
            protos = summaries.hparams(hparam_dict, dict(metrics), hparam_domain_discrete)
        except Exception as error:
            self._refuse("hparams", hparam_dict, global_step, error)
            return
        if not is_muted():
            arguments = (hparam_domain_discrete, run, global_step)
            self._recorder.forwarder.hparams(hparam_dict, dict(metrics), *arguments)
        for summary in protos:
            RawWriter(self, safe_run_name(run)).add_summary(summary, global_step)
        scalars = [(tag, SubRun(run, tag, of_hparams=True), it) for tag, it in metrics]
        self._add_each(scalars, global_step, None)

    def _relative(self, run: str) -> str:
        """People pass the log directory itself as `run_name`, to keep hyperparameters in it."""
        root = self._recorder.destination.root
        return Path(run).relative_to(root).as_posix() if Path(run).is_relative_to(root) else run

    def _add_each(
        self, scalars: Iterable[tuple[str, SubRun, Any]], step: Any, walltime: Any
    ) -> None:
        """Log every scalar at one wall time, and only then raise: a verdict before a refusal."""
        if walltime is None:
            _, walltime = self._stamp(0, None)
        errors = []
        for tag, where, value in scalars:
            try:
                self._add_scalar(tag, PLAIN, where, value, step, walltime)
            except Exception as error:
                errors.append(error)
        if errors:
            self._recorder.persist()
            raise next((error for error in errors if not isinstance(error, ValueError)), errors[0])

    @eager
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log the histogram of the finite elements. The default bins never wait for a GPU."""
        if is_muted():
            return
        tag = tag_text(tag)
        if isinstance(bins, str) and bins == "tensorflow":
            bins = self.default_bins
        try:
            step, seconds = self._stamp(global_step, walltime)
            reading = read_histogram(values, None if bins is DEFAULT_BINS else bins, max_bins)
        except Exception as error:
            self._refuse(tag, values, global_step, error)
        else:
            self._recorder.histogram(tag, reading, step, seconds)

    @eager
    def add_model_histograms(self, model: torch.nn.Module, global_step: Any) -> None:
        """Log `weights/<name>` for each parameter, and `gradients/<name>` for each that has one.

        On a GPU, all of them cross to the host in one copy, and nothing is waited for.
        """
        if is_muted():
            return
        tensors = {tag_text(tag): it for tag, it in weights_and_gradients(model).items()}
        try:
            step, seconds = self._stamp(global_step, None)
        except Unusable as error:
            self._refuse("weights", model, global_step, error)
            return
        readings = read_histograms(list(tensors.values()))
        for (tag, tensor), reading in zip(tensors.items(), readings, strict=True):
            if isinstance(reading, Exception):
                self._refuse(tag, tensor, step, reading)
            else:
                self._recorder.histogram(tag, reading, step, seconds)

    @eager
    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a computed histogram. Bad buckets are dropped, and bad statistics estimated."""
        statistics = (min, max, num, sum, sum_squares)
        build = partial(
            summaries.histogram_raw,
            statistics=statistics,
            limits=bucket_limits,
            counts=bucket_counts,
        )
        self._add_summary(tag, bucket_counts, global_step, walltime, build)

    # Media and tables. These copy their value to the host at once.

    @eager
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image. A pixel with a bad channel is black."""
        build = partial(media.image, value=img_tensor, layout=dataformats)
        self._add_summary(tag, img_tensor, global_step, walltime, build)

    @eager
    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch or a list of images as one grid. A pixel with a bad channel is black."""
        build = partial(media.image, value=img_tensor, layout=dataformats)
        self._add_summary(tag, img_tensor, global_step, walltime, build)

    @eager
    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: Any = 1,
        dataformats: Any = "CHW",
        labels: Any = None,
    ) -> None:
        """Log an image with boxes drawn on it. A bad box is dropped with its label."""
        if isinstance(rescale, str):  # tensorboardX has no `rescale` in this position
            labels = labels if isinstance(dataformats, str) else dataformats
            rescale, dataformats = 1, rescale

        def build(tag: str) -> Encoded:
            return media.image_with_boxes(tag, img_tensor, box_tensor, rescale, dataformats, labels)

        self._add_summary(tag, img_tensor, global_step, walltime, build)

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

    @eager
    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        *,
        dataformats: str = "NTCHW",
    ) -> None:
        """Log a batch of clips as one animated GIF. A pixel with a bad channel is black."""
        build = partial(media.video, value=vid_tensor, fps=fps, layout=dataformats)
        self._add_summary(tag, vid_tensor, global_step, walltime, build)

    @eager
    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Log a sound, clipped to [-1, 1]. A bad sample is silent."""
        warn = self._recorder.thread.buffer.warn_once
        build = partial(media.audio, value=snd_tensor, sample_rate=sample_rate, warn_once=warn)
        self._add_summary(tag, snd_tensor, global_step, walltime, build)

    @eager
    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log a text, which TensorBoard renders as Markdown."""

        def build(tag: str) -> Encoded:
            if not isinstance(text_string, str):
                raise Unusable("it is not a string")
            return encoders.text(tag, encodable(text_string)), ONE

        self._add_summary(tag, text_string, global_step, walltime, build)

    @eager
    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log a tensor. If it has bad elements, the others are logged, in one dimension."""
        self._add_summary(
            tag, tensor, global_step, walltime, partial(summaries.tensor, value=tensor)
        )

    @eager
    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a precision-recall curve. A bad prediction is dropped with its label and weight."""

        def build(tag: str) -> Encoded:
            return summaries.pr_curve(tag, labels, predictions, num_thresholds, weights)

        self._add_summary(tag, predictions, global_step, walltime, build)

    @eager
    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a computed precision-recall curve. A bad threshold adds no point to it."""
        positives = (true_positive_counts, false_positive_counts)
        rows = (*positives, true_negative_counts, false_negative_counts, precision, recall)
        build = partial(summaries.pr_curve_raw, rows=rows, thresholds=num_thresholds)
        self._add_summary(tag, precision, global_step, walltime, build)

    @eager
    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log meshes or point clouds. A bad vertex is dropped with its colour and its faces."""

        def build(tag: str) -> Encoded:
            return summaries.mesh(tag, vertices, colors, faces, config_dict)

        self._add_summary(tag, vertices, global_step, walltime, build)

    @eager
    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """Log points for the projector. A bad point is dropped with its label and its image."""

        def build(tag: str) -> Encoded:
            points, value_counts = embedding(mat, metadata, label_img, metadata_header)
            if self.write_to_disk and len(points.matrix):
                step, _ = self._stamp(global_step, None)
                self._projector.save(self._recorder.destination, tag, step, points)
            return None, value_counts

        self._add_summary(tag, mat, global_step, None, build)

    def add_openvino_graph(self, xmlname: StrPath) -> None:
        """Log the graph of an OpenVINO model. The parser is tensorboardX's, so that is needed."""
        try:
            parser = import_module("tensorboardX.openvino_graph")
        except ImportError:
            raise NotImplementedError("OpenVINO graphs need tensorboardX: install it") from None
        self._get_file_writer().add_onnx_graph(parser.load_openvino_graph(xmlname))

    # Alerts and exports.

    @eager
    def add_alert(self, alert: Alert) -> None:
        """Write an alert to the text tab, under `alerts/<kind>`. This method is an alert sink."""
        self._link.add_alert(alert)

    def export_scalars_to_json(self, path: StrPath) -> None:
        """Save what `add_scalars` has logged since the last export, in tensorboardX's layout."""
        with self._recorder.locked() as encoder:
            table = encoder.exports.table(self.log_dir)
        save_json(table, path)
        table.clear()

    # The attributes of the writers that this one replaces.

    @property
    def scalar_dict(self) -> Any:
        """What the next export would save, unless a subclass has an attribute of this name."""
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
        """What was assigned, which then gets the sanitized events. Otherwise a `RawWriter`."""
        return self._file_writers.main(self)

    @file_writer.setter
    def file_writer(self, file_writer: Any) -> None:
        self._initialize_if_skipped()
        self._file_writers.assign_main(self, file_writer)

    @property
    def all_writers(self) -> Any:
        return self._file_writers.all(self)

    @all_writers.setter
    def all_writers(self, file_writers: Any) -> None:
        self._initialize_if_skipped()
        self._file_writers.assign_all(file_writers)

    def _get_file_writer(self) -> Any:
        self._file_writers.reopen()
        return self.file_writer

    def _initialize_if_skipped(self) -> None:
        """For a subclass that has a copy of torch's constructor in place of a call to ours."""
        if not hasattr(self, "_recorder"):
            theirs = dict(vars(self))
            given = {name: theirs[name] for name in _TORCH_ATTRIBUTES if name in theirs}
            has_directory = bool(given.get("log_dir") or given.get("logdir"))
            SummaryWriter.__init__(self, **given, write_to_disk=has_directory)
            vars(self).update(theirs)

    # The way in, for the `add_` methods. Whatever goes wrong with a value, it is refused.

    def _stamp(self, step: Any, walltime: Any) -> tuple[int, float]:
        if (metadata := _METADATA.get()) and (defaults := metadata.get(id(self))):
            step = defaults[0] if step is None else step
            walltime = defaults[1] if walltime is None else walltime
        if type(step) is not int or not -STEP_LIMIT <= step < STEP_LIMIT:
            step = read_step(step)
        return step, time.time() if walltime is None else read_walltime(walltime)

    def _add_scalar(
        self,
        tag: str,
        style: ScalarStyle,
        where: SubRun | None,
        given: object,
        step: Any,
        walltime: Any,
    ) -> None:
        if muted_threads and is_muted():
            return
        try:
            step, walltime = self._stamp(step, walltime)
            value = given if type(given) is float else read_scalar(given)
        except Exception as error:
            self._refuse(tag, given, step, error)
        else:
            self._recorder.scalar(tag, style, where, value, step, walltime)
            if where is None or not where.of_hparams:
                self._link.offer(tag, value, step)

    def _add_summary(
        self, tag: object, given: object, step: Any, walltime: Any, build: Callable[[str], Encoded]
    ) -> None:
        if is_muted():
            return
        tag = tag_text(tag)
        try:
            step, walltime = self._stamp(step, walltime)
            with np.errstate(all="ignore"):  # whatever the user has set: bad values are counted
                summary, value_counts = build(tag)
        except Exception as error:
            self._refuse(tag, given, step, error)
        else:
            self._recorder.summary(tag, summary, value_counts, step, walltime)

    def _refuse(self, tag: str, given: object, step: Any, error: Exception) -> None:
        if is_muted():
            return
        try:
            step = self._stamp(step, 0)[0]
        except Unusable:
            step = None
        when = "" if step is None else f" at step {step}"
        refusal = f"Cannot log {quoted(tag)}{when} ({describe(given)}) because {explain(error)}."
        self._recorder.unusable(tag, None if self._strict else refusal, step)
        if self._strict:
            raise ValueError(refusal) from (None if isinstance(error, Unusable) else error)


def link_of(writer: SummaryWriter) -> WatchdogLink:
    """The interface for the other packages, which is no part of the public API."""
    return writer._link


def _default_directory(comment: str) -> str:
    return os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")


def _purge_step(step: object) -> int:
    try:
        return read_step(step)
    except Unusable:
        raise ValueError(f"purge_step must be a 64-bit integer, got {step!r}") from None


def _style(new_style: bool | str, double: bool | str, name: str, description: str) -> ScalarStyle:
    if isinstance(new_style, str):  # tensorboardX has the two texts in these positions
        name, new_style = new_style, False
    if isinstance(double, str):
        description, double = double, False
    texts = (tag_text(text or "") for text in (name, description))
    return ScalarStyle(bool(new_style), bool(new_style and double), *texts)
