"""Keeping the checkpoint from before the trouble, whatever `ModelCheckpoint` rotates.

Every checkpoint is written as usual. Removing one that is still needed is put off until it no
longer is, and one that is about to be overwritten, such as last.ckpt, is first copied. All ranks
keep the same books, and rank 0 handles the files.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsspec.core import url_to_fs

from ..._fs import StrPath, local_path
from ..._log import log
from ..._text import printable
from ..._values.tensors import explain
from .._checkpoints import Checkpoint
from .._rates import lower_rates
from .._run import RunMonitor
from . import internals, parent

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

HOW_TO_LOWER = (
    "Lightning restores the old one with the checkpoint, unless the run resumes under "
    "HealthCallback(protect=True)."
)


def rates_of(trainer: "Trainer") -> list[list[float]]:
    """The rates as configured, before any scheduler has changed them."""
    return [
        [float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


def resume_rates(trainer: "Trainer", then: list[list[float]], now: list[list[float]]) -> None:
    """Follow the rates that are configured `now`, where they are lower than they were `then`.

    A group that has been added since follows the others.
    """
    for optimizer, old, new in zip(trainer.optimizers, then, now, strict=False):
        groups = optimizer.param_groups
        factors = [b / a if 0 < b < a else 1.0 for a, b in zip(old, new, strict=False)]
        if (lowest := min(factors, default=1)) < 1:
            schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
            own = [scheduler for scheduler in schedulers if scheduler.optimizer is optimizer]
            lower_rates(optimizer, own, factors + [lowest] * (len(groups) - len(factors)))


def canonical(path: StrPath) -> str:
    """One spelling for each file. With `save_last="link"`, last.ckpt is another name."""
    local = local_path(path)
    return os.fspath(path) if local is None else os.path.realpath(os.path.expanduser(local))


def exists(path: str) -> bool:
    filesystem, inner = url_to_fs(path)
    try:
        return bool(filesystem.exists(inner))
    except OSError:  # a store that does not answer has not lost it
        return True


class CheckpointRetention:
    """Stands between Lightning and its checkpoint files for one run."""

    def __init__(self, trainer: "Trainer", monitor: RunMonitor) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._remove = trainer.strategy.remove_checkpoint
        #: What is on disk only thanks to this object.
        self._spared: set[str] = set()

    def save(self, save: Callable[..., None], filepath: StrPath, *args: Any, **kwargs: Any) -> None:
        """Wraps `Trainer.save_checkpoint`."""
        with parent.forwarding_stops(self._trainer):
            self._monitor.settle()  # the last loss decides what the save may replace
        path = canonical(filepath)
        coming = Checkpoint(path, self._trainer.global_step - 1, self._monitor.weights_are_sound())
        if doomed := self._monitor.needed(coming).get(path):
            self._copy_aside(doomed)
        save(filepath, *args, **kwargs)
        self._monitor.checkpoints.add(coming)
        self._spared.discard(path)
        self.release()

    def remove(self, _: object, filepath: StrPath) -> None:
        """Wraps `Strategy.remove_checkpoint`."""
        self._spared.add(canonical(filepath))
        self.release()

    def release(self, *, final: bool = False) -> None:
        """Remove what rotation wanted removed, unless it is needed."""
        if not self._spared:
            return
        for path in self._spared - self._monitor.needed(final=final).keys():
            self._spared.remove(path)
            self._monitor.checkpoints.forget(path)
            self._remove(path)

    def after_rollback(self, step: int, abandoned: list[str]) -> None:
        """Keep checkpoints of the abandoned steps from being among the best, or the last."""
        saver: Any
        for saver in self._trainer.checkpoint_callbacks:
            if not hasattr(saver, "best_k_models"):
                continue
            ranked = [path for path in {*saver.best_k_models, saver.best_model_path} if path]
            if dropped := [path for path in ranked if canonical(path) in abandoned]:
                self._spared.update(map(canonical, dropped if saver.save_top_k > 0 else []))
                self._rank_without(saver, dropped)
                saver._last_checkpoint_saved = saver.best_model_path  # what save_last links to
            if (last := saver.last_model_path) and canonical(last) in abandoned:
                if self._trainer.is_global_zero and os.path.islink(last):
                    os.unlink(last)
                self._trainer.strategy.barrier()
                self._trainer.save_checkpoint(last, saver.save_weights_only)
        self.release()

    def _rank_without(self, saver: Any, dropped: list[str]) -> None:
        scores = {path: score for path, score in saver.best_k_models.items() if path not in dropped}
        order = sorted(scores, key=scores.__getitem__, reverse=saver.mode == "max") or [""]
        saver.best_k_models, saver.kth_best_model_path = scores, order[-1]
        saver.kth_value = scores.get(order[-1], saver.kth_value)
        saver.best_model_path, saver.best_model_score = order[0], scores.get(order[0])
        if saver.monitor is None and (path := internals.next_checkpoint_path(self._trainer, saver)):
            saver.best_model_path = path  # without a metric, the best is the latest
            self._trainer.save_checkpoint(path, saver.save_weights_only)

    def before_stop(self) -> None:
        """Keep the checkpoint that a stop is about to name.

        `save_on_exception` saves once more, after the error has named its checkpoint.
        """
        needed = self._monitor.needed(final=True)
        callback: Any
        for callback in self._trainer.checkpoint_callbacks:
            if getattr(callback, "save_on_exception", False):
                name = internals.next_checkpoint_path(self._trainer, callback)
                for path in needed.keys() & map(canonical, [name, callback.last_model_path]):
                    self._copy_aside(needed.pop(path))

    def _copy_aside(self, checkpoint: Checkpoint) -> None:
        # Lightning takes any name that begins with "last" for a candidate for ckpt_path="last".
        folder, name = os.path.split(checkpoint.path)
        copy = os.path.join(folder, f"kept-step={checkpoint.step + 1}-{name}")
        self._monitor.checkpoints.forget(checkpoint.path)
        try:
            if self._trainer.is_global_zero:
                _copy(checkpoint.path, copy)
        except OSError as error:
            log.warning(
                "'%s' is about to be overwritten, and could not be copied because %s.",
                printable(checkpoint.path),
                explain(error),
            )
        else:
            self._monitor.checkpoints.add(checkpoint._replace(path=copy))
            self._spared.add(copy)


def _copy(source: str, target: str) -> None:
    """Copy a checkpoint.

    A sharded checkpoint is a directory. fsspec's `copy` would take [ and ] for a pattern.
    """
    filesystem, source = url_to_fs(source)
    _, target = url_to_fs(target)
    for file in filesystem.find(source):
        twin = target + file.removeprefix(source)
        filesystem.makedirs(os.path.dirname(twin), exist_ok=True)
        filesystem.cp_file(file, twin)
