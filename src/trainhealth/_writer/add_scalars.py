"""`SummaryWriter`'s methods for scalars and hyperparameters."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._events.destination import run_name as safe_run_name
from .._events.encode import PLAIN, ScalarStyle
from .._fs import StrPath
from .._json import save_json
from .._muting import is_muted
from .._values import summaries
from .._values.tensors import Unusable, eager
from .encoder import SubRun, tag_text
from .file_writer import RawWriter
from .intake import Intake


class ScalarMethods(Intake):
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
        """Log a number, its text, or a one-element array, tensor or list.

        A GPU tensor is not waited for. If the tag is watched, this may raise the watchdog's error.
        `display_name` and `summary_description` are tensorboardX's.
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
        """Log scalars to one chart, each in the run `main_key` and counted as `main/key`."""
        main = tag_text(main_tag)
        if not hasattr(tag_scalar_dict, "items"):
            self._refuse(main, tag_scalar_dict, global_step, Unusable("it is not a dict"))
            return
        prefix = main.replace("/", "_")
        values = [(tag_text(key), value) for key, value in tag_scalar_dict.items()]
        self._add_each(
            [(f"{main}/{key}", SubRun(f"{prefix}_{key}", main), value) for key, value in values],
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
        """Log hyperparameters and their metrics as a run. `name` is tensorboardX's `run_name`.

        A hyperparameter that is not a finite number is written as text. The metrics are counted,
        but reach neither the watchdog nor a history.
        """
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
        scalars = [(tag, SubRun(run, tag, of_hparams=True), value) for tag, value in metrics]
        self._add_each(scalars, global_step, None)

    def export_scalars_to_json(self, path: StrPath) -> None:
        """Save what `add_scalars` has logged since the last export, as tensorboardX does.

        The file is strict JSON. Up to 500,000 new points are kept, with a warning beyond that.
        """
        with self._recorder.locked() as encoder:
            table = encoder.exports.table(self.log_dir)
        save_json(table, path)
        table.clear()

    def _relative(self, run: str) -> str:
        """Make a run name relative: people pass the log directory itself as `run_name`."""
        root = self._recorder.destination.root
        return Path(run).relative_to(root).as_posix() if Path(run).is_relative_to(root) else run

    def _add_each(
        self, scalars: Iterable[tuple[str, SubRun, Any]], step: Any, walltime: Any
    ) -> None:
        """Log every scalar at one wall time. Then raise the watchdog's error, or else any other."""
        if walltime is None:
            with suppress(Unusable):  # a bad default, for which each value is refused below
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


def _style(new_style: bool | str, double: bool | str, name: str, description: str) -> ScalarStyle:
    if isinstance(new_style, str):  # tensorboardX has the two texts in these positions
        name, new_style = new_style, False
    if isinstance(double, str):
        description, double = double, False
    texts = (tag_text(text or "") for text in (name, description))
    return ScalarStyle(bool(new_style), bool(new_style and double), *texts)
