"""A checkpoint's JSON: the Trainer's state made strict, and our own beside it."""

import dataclasses
import math
import os
from functools import partial
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ..._json import load_json, save_json

_OURS = "trainhealth.json"


def make_strict(state: TrainerState) -> None:
    """For as long as this state lives, so `trainer.save_state()` is covered too."""
    vars(state)["save_to_json"] = partial(_save_strictly, state)


def _save_strictly(state: TrainerState, json_path: str) -> None:
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    # The Trainer compares this with the next metric. Without our callback it would get the text
    # "Infinity", and fail; from None it starts at infinity again.
    best = _best_metric(state)
    fields["best_metric"] = best if best is not None and math.isfinite(best) else None
    save_json(fields, json_path, indent=2, sort_keys=True)


def _best_metric(state: TrainerState) -> float | None:
    return None if state.best_metric is None else float(state.best_metric)


def save(folder: str, state: TrainerState, ours: dict[str, Any]) -> None:
    save_json({**ours, "best_metric": _best_metric(state)}, os.path.join(folder, _OURS))


def restore(folder: str, state: TrainerState) -> dict[str, Any] | None:
    """Give `state` its NaN and Inf back, and return what `save` was given, if it was called."""
    path = os.path.join(folder, _OURS)
    if not os.path.isfile(path):
        return None
    ours: dict[str, Any] = load_json(path)
    state.log_history = load_json(os.path.join(folder, TRAINER_STATE_NAME))["log_history"]
    if state.best_metric is None:
        state.best_metric = ours.get("best_metric")
    return ours
