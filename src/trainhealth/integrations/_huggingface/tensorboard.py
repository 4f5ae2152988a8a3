"""Taking over TensorBoard logging.

The Trainer's own `TensorBoardCallback` goes on choosing the directory, the tags and the texts. It
is only given another writer, and honest numbers to write.
"""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import integration_utils
from transformers.integrations.integration_utils import TensorBoardCallback

from ..._fs import StrPath
from ..._writer.writer import SummaryWriter
from . import internals


@dataclass(slots=True)
class _Mean:
    total: float = 0.0
    finite: int = 0
    has_gap: bool = False


class TensorBoardAdapter:
    """Gives the Trainer's `TensorBoardCallback` our writer, and means without made-up losses."""

    def __init__(self, log_dir: StrPath | None, writer_options: dict[str, Any]) -> None:
        self.log_dir = log_dir
        self.options = writer_options
        self.writer: SummaryWriter | None = None
        #: The arguments of the Trainer that was last taken over.
        self.args: TrainingArguments | None = None
        #: By their keys in the logs: the mean loss since it was last logged, and the whole run's.
        self._means: dict[str, _Mean] = {}

    def take_over(self, trainer: Trainer) -> Any:
        """Give the Trainer's TensorBoard callback our writer.

        Returns the `TensorBoardCallback` if it is new, and so misses the event in progress.
        """
        handler, self.args = trainer.callback_handler, trainer.args
        callbacks: list[Any] = [
            other for other in handler.callbacks if isinstance(other, TensorBoardCallback)
        ]
        stock = [other for other in callbacks if type(other) is TensorBoardCallback]
        # One that the user made comes after the one that `report_to` did.
        callback: Any = (stock or callbacks or [TensorBoardCallback()])[-1]  # type: ignore[no-untyped-call]
        # A new list, since the handler is going through the old one.
        others = [other for other in handler.callbacks if other is callback or other not in stock]
        handler.callbacks = others if callbacks else [callback, *others]

        internals.set_writer_class(callback, partial(self._open, callback, trainer.args))
        callback.on_log = partial(self._on_log, callback)
        if isinstance(callback.tb_writer, SummaryWriter):
            self.writer = callback.tb_writer
            callback.logging_dir = os.fspath(self.writer.log_dir)
        elif callback.tb_writer is not None:
            callback.tb_writer.close()
            callback.tb_writer = self._open(callback, trainer.args, callback.tb_writer.get_logdir())
        return None if callbacks else callback

    def _open(self, callback: Any, args: TrainingArguments, log_dir: str | None) -> SummaryWriter:
        """Open the writer, or return the one that is there, for an `evaluate()` after training."""
        if log_dir == getattr(args, "logging_dir", None):  # transformers 4 forgets where it logged
            log_dir = getattr(callback, "logging_dir", log_dir)
        chosen = self.log_dir or log_dir
        log_dir = callback.logging_dir = os.fspath(chosen or _default_directory(args))
        if self.writer is None or os.fspath(self.writer.log_dir) != log_dir:
            self.writer = SummaryWriter(log_dir, **self.options)
        return self.writer

    def begin_run(self) -> None:
        self._means = {"loss": _Mean(), "train_loss": _Mean()}

    def note_loss(self, loss: float) -> None:
        for mean in self._means.values():
            if math.isfinite(loss):
                mean.total += loss
                mean.finite += 1
            else:
                mean.has_gap = True

    def _on_log(
        self,
        callback: Any,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any],
        **kwargs: Any,
    ) -> Any:
        honest = {key: _number(value) for key, value in logs.items()}
        for key in self._means.keys() & logs.keys():
            mean, self._means[key] = self._means[key], _Mean()
            # The Trainer makes up a loss for each bad step, or lets one spoil the mean. Those steps
            # have been counted one by one.
            if mean.has_gap and mean.finite:
                honest[key] = mean.total / mean.finite
            elif mean.has_gap:
                del honest[key]
        return type(callback).on_log(callback, args, state, control, logs=honest, **kwargs)


def _default_directory(args: TrainingArguments) -> str:
    """The Trainer's directory for TensorBoard.

    transformers 5 chooses this only when training begins, and before that logs to ./runs.
    """
    return os.path.join(args.output_dir or "", integration_utils.default_logdir())


def _number(value: Any) -> Any:
    """Convert a one-element tensor or array, which the Trainer's callback would drop."""
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    return value.item() if is_array and math.prod(value.shape) == 1 else value
