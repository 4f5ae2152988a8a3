"""Finding the Trainer that is calling a callback.

A callback is given neither the Trainer, nor the loss, nor the other callbacks, nor the checkpoint
that the run resumes from. The Trainer's methods further up the stack have them all.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainingArguments


def calling_trainer(args: TrainingArguments) -> Trainer:
    for variables in _trainer_frames(args):
        trainer: Trainer = variables["self"]
        return trainer
    raise RuntimeError(
        "HealthCallback cannot see the loss, because it was not called by a transformers.Trainer. "
        "In a loop of your own, call Watchdog.update(loss, step) instead."
    )


def resume_path(args: TrainingArguments) -> str | None:
    """The innermost method has the path that `resume_from_checkpoint=True` came to."""
    for variables in _trainer_frames(args):
        if "resume_from_checkpoint" in variables:
            path = variables["resume_from_checkpoint"]
            return str(path) if path else None
    return None


def _trainer_frames(args: TrainingArguments) -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and getattr(owner, "args", None) is args:
                yield frame.f_locals
