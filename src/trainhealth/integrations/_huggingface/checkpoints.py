"""The Trainer's checkpoints: keeping the right ones, resuming from them, and writing their JSON.

Every checkpoint is written as usual. One that is still needed goes by another name during the save,
so rotation neither counts nor deletes it. The first save that does not need it rotates it away.
"""

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..._json import load_json, save_json
from ..._log import log
from .._checkpoints import Checkpoint, Checkpoints
from .._rates import lower_rates
from .._run import RunMonitor

_OURS = "trainhealth.json"


@contextmanager
def saving(trainer: Trainer, monitor: RunMonitor, run_folder: str) -> Iterator[None]:
    """Keep needed checkpoints from rotation while the Trainer saves into `run_folder`."""
    args, state = trainer.args, trainer.state
    folder = os.path.join(run_folder, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
    coming = Checkpoint(folder, state.global_step, monitor.weights_are_sound())
    with ExitStack() as stack:
        if args.should_save:
            ours = {"learning_rate": args.learning_rate, "best_metric": _best_metric(state)}
            save_json(monitor.state_dict() | ours, os.path.join(folder, _OURS))
        if args.should_save and args.save_total_limit:
            _backdate_abandoned(run_folder, state.global_step)
            # The Trainer keeps the best one itself, and checks that it is there.
            in_use = {
                os.path.realpath(path) for path in (folder, state.best_model_checkpoint) if path
            }
            needed = monitor.needed(coming, final=trainer.control.should_training_stop)
            for path in set(map(os.path.realpath, needed)) - in_use:
                if os.path.dirname(path) == os.path.realpath(run_folder):
                    stack.enter_context(_hidden(path))
        yield
    monitor.checkpoints.add(coming)


def after_rollback(trainer: Trainer, known: Checkpoints, step: int, abandoned: list[str]) -> None:
    """Keep checkpoints after `step` from being the best or the latest."""
    state = trainer.state
    if abandoned:
        trainer.control.should_save = True  # for `resume_from_checkpoint=True`
    best_step = getattr(state, "best_global_step", None) or 0
    if best_step <= step and state.best_model_checkpoint not in abandoned:
        return
    metric = "eval_" + (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
    scores = {entry["step"]: float(entry[metric]) for entry in state.log_history if metric in entry}
    rivals = [
        (scores[checkpoint.step], checkpoint.path, checkpoint.step)
        for checkpoint in known.sound()
        if math.isfinite(scores.get(checkpoint.step, math.nan)) and os.path.isdir(checkpoint.path)
    ]
    best = (max if trainer.args.greater_is_better else min)(rivals, default=(None, None, None))
    state.best_metric, state.best_model_checkpoint, state.best_global_step = best


def allow_lower_rate(args: TrainingArguments, folder: str) -> str:
    """Mark the checkpoint that a stop names, so that the advice to lower the rate works."""
    path = os.path.join(folder, _OURS)
    if args.should_save:
        with suppress(OSError, ValueError):  # then `resume_rate` warns
            save_json(load_json(path) | {"named_by_stop": True}, path)
    return "With HealthCallback, a resume from there follows a lower `learning_rate`."


def resume_rate(trainer: Trainer, ours: dict[str, Any] | None, *, may_lower: bool) -> None:
    """Follow a learning rate that was lowered since the checkpoint.

    Unasked, it only warns: a script may count on the checkpoint to bring back its rate.
    """
    old, new = (ours or {}).get("learning_rate"), trainer.args.learning_rate
    if not (ours and old and new < old):
        return
    optimizer: Any = trainer.optimizer
    rates = [group.get("initial_lr") for group in optimizer.param_groups]
    if new in rates:  # the checkpoint had no optimizer in it
        return
    if may_lower or ours.get("named_by_stop"):
        lower_rates(optimizer, [trainer.lr_scheduler], [new / old] * len(rates))
    else:
        log.warning(
            "learning_rate is %g, but the Trainer has restored the checkpoint's %g. With "
            "HealthCallback(protect=True), a resume follows the lower one.",
            new,
            old,
        )


def _backdate_abandoned(run_folder: str, step: int) -> None:
    """Have rotation begin with the checkpoints of later steps, which a resume has left behind.

    It goes by age, but by number if all ages are within a second, and would then keep just those.
    """
    paths = list(Path(run_folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*"))
    for path in paths:
        with suppress(OSError, ValueError):
            if int(path.name.rpartition("-")[2]) > step:
                earlier = min(path.stat().st_mtime for path in paths) - 2
                os.utime(path, (earlier, earlier))


@contextmanager
def _hidden(path: str) -> Iterator[None]:
    folder, name = os.path.split(path)
    alias = os.path.join(folder, f"kept-{name}")
    while os.path.lexists(alias):  # from a run that was killed during a save
        alias += "_"
    os.rename(path, alias)
    try:
        yield
    finally:
        os.rename(alias, path)


class _StrictState(TrainerState):
    """Differs in `save_to_json` alone: it compares, prints, copies and pickles as its base."""

    def save_to_json(self, json_path: str) -> None:
        _save_strictly(self, json_path)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return TrainerState

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerState, (), vars(self)


def make_strict(state: TrainerState) -> None:
    """Have this state saved as strict JSON for as long as it lives, by `save_state()` too."""
    if type(state) is TrainerState:
        state.__class__ = _StrictState


def _save_strictly(state: TrainerState, json_path: str) -> None:
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    # The Trainer compares this with the next metric. Without our callback it would get the text
    # "Infinity", and fail; from None it starts at infinity again.
    best = _best_metric(state)
    fields["best_metric"] = best if best is not None and math.isfinite(best) else None
    save_json(fields, json_path, indent=2, sort_keys=True)


def _best_metric(state: TrainerState) -> float | None:
    return None if state.best_metric is None else float(state.best_metric)


def restore(folder: str, state: TrainerState) -> dict[str, Any] | None:
    """Give `state` its NaN and Inf back, and return our own state, if the checkpoint has one."""
    path = os.path.join(folder, _OURS)
    if not os.path.isfile(path):
        return None
    ours: dict[str, Any] = load_json(path)
    state.log_history = load_json(os.path.join(folder, TRAINER_STATE_NAME))["log_history"]
    if state.best_metric is None:
        state.best_metric = ours.get("best_metric")
    return ours
