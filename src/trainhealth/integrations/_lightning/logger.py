"""Lightning's `TensorBoardLogger`, on trainhealth's writer."""

from collections.abc import Mapping
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from ..._values.summaries import plain_hparam
from ..._writer.writer import SummaryWriter
from .compat import PACKAGES, StockLogger


class TensorBoardLogger(StockLogger):
    """Lightning's logger, for a Trainer or Fabric, with bad values counted instead of written.

    Further keyword arguments, such as `nonfinite` and `history`, go to the `SummaryWriter` that is
    its `experiment`.
    """

    __module__ = "trainhealth.integrations.lightning"

    #: What the writer had counted when the logger was pickled.
    _writer_state: dict[str, Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "root_dir" in kwargs:  # Fabric's name
            kwargs["save_dir"] = kwargs.pop("root_dir")
        super().__init__(*args, **kwargs)

    @property
    def experiment(self) -> SummaryWriter:
        """The writer. On other ranks than 0 it is Lightning's stand-in, which does nothing."""
        if self._experiment is None and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            if self.root_dir:
                self._fs.makedirs(self.root_dir, exist_ok=True)
            self._experiment = writer = SummaryWriter(self.log_dir, **self._kwargs)
            if self._writer_state:
                writer.load_state_dict(self._writer_state)
        return super().experiment  # type: ignore[no-any-return]

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # Lightning's own waits for the GPU, and turns a watchdog's error into a ValueError.
        prefix = f"{self._prefix}{self.LOGGER_JOIN_CHAR}" if self._prefix else ""
        for name, value in metrics.items():
            if isinstance(value, dict):
                self.experiment.add_scalars(f"{prefix}{name}", value, step)
            else:
                self.experiment.add_scalar(f"{prefix}{name}", value, step)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        if getattr(model, "_trainer", None) is None:
            # Fabric's logger is the next base class. It takes any module, and needs no flag.
            super(StockLogger, self).log_graph(model, input_array)
        else:
            super().log_graph(model, input_array)

    @staticmethod
    def _sanitize_params(params: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value if isinstance(value, bool) else plain_hparam(value)
            for name, value in StockLogger._sanitize_params(params).items()
        }

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(self._experiment, SummaryWriter):
            state["_writer_state"] = self._experiment.state_dict()
        return state


# `isinstance` must take it for the other package's logger too.
for _package in PACKAGES:
    _package.loggers.TensorBoardLogger.register(TensorBoardLogger)
