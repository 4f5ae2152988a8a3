"""`SummaryWriter`: the facade's methods for scalars and histograms, on top of the others.

A call fixes its step, wall time and value at once, and never changes or keeps the caller's tensor.
Graphs and custom-scalar layouts hold no values, so torch's own methods send them to `file_writer`.
"""

import os
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import torch

from .._alerts.alert import Alert
from .._events.destination import run_name as safe_run_name
from .._events.encode import PLAIN, ScalarStyle
from .._json import save_json
from .._log import log
from .._paths import StrPath
from .._values import hparams, tables
from .._values.eager import eager
from .._values.histogram import DEFAULT_BINS, read_histogram, read_histograms
from .._values.tensors import Unusable
from .charts import tag_text
from .exports import MAX_POINTS, Exports
from .media import MediaWriter
from .raw import RawWriter
from .scribe import SubRun


class SummaryWriter(MediaWriter):
    """torch's `SummaryWriter`, except that bad values are counted instead of written."""

    __module__ = "trainhealth"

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
            summaries = hparams.summaries(hparam_dict, dict(metrics), hparam_domain_discrete)
        except Exception as error:
            self._refuse("hparams", hparam_dict, global_step, error)
            return
        for summary in summaries:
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

        On a GPU, tensors of one shape are reduced together, and nothing is waited for.
        """
        named = [(tag_text(name), parameter) for name, parameter in model.named_parameters()]
        tensors: dict[str, torch.Tensor] = {
            **{f"weights/{name}": it for name, it in named if _has_elements(it)},
            **{f"gradients/{name}": it.grad for name, it in named if _has_elements(it.grad)},
        }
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
            tables.histogram_raw, statistics=statistics, limits=bucket_limits, counts=bucket_counts
        )
        self._add_summary(tag, bucket_counts, global_step, walltime, build)

    @eager
    def add_alert(self, alert: Alert) -> None:
        """Write an alert to the text tab, under `alerts/<kind>`. This method is an alert sink."""
        self._feed.add_alert(alert)

    def export_scalars_to_json(self, path: StrPath) -> None:
        """Save what `add_scalars` has logged since the last export, in tensorboardX's layout."""
        with self._recorder.books() as scribe:
            exports, scribe.exports = scribe.exports, Exports()
        try:
            table = exports.table()
            save_json({f"{os.path.join(self.log_dir, '')}{tag}": table[tag] for tag in table}, path)
        except BaseException:
            scribe.exports = exports
            raise
        if exports.missed:
            log.warning(
                "The export lacks the last %s points: only %s are kept between two exports. "
                "The event files have them all.",
                f"{exports.missed:,}",
                f"{MAX_POINTS:,}",
            )

    @property
    def file_writer(self) -> RawWriter:  # type: ignore[override]
        return RawWriter(self)

    @property
    def all_writers(self) -> dict[str, RawWriter]:  # type: ignore[override]
        return {str(self.log_dir): self.file_writer}

    def _get_file_writer(self) -> RawWriter:
        return self.file_writer


def _style(new_style: bool | str, double: bool | str, name: str, description: str) -> ScalarStyle:
    if isinstance(new_style, str):  # tensorboardX has the two texts in these positions
        name, new_style = new_style, False
    if isinstance(double, str):
        description, double = double, False
    texts = (tag_text(text or "") for text in (name, description))
    return ScalarStyle(bool(new_style), bool(new_style and double), *texts)


def _has_elements(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    """Not so a lazy parameter, or a shard of which this rank holds nothing."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return False
    return bool(getattr(tensor, "_local_tensor", tensor).numel())
