"""Hyperparameters: a number if it is one and finite, otherwise text."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import summary as encoders

from .._text import encodable
from .tensors import TooLarge, real_array, real_number


def summaries(
    hparams: Mapping[Any, object], metrics: Iterable[str], domains: Mapping[Any, Any] | None
) -> list[Any]:
    """The experiment, session start and session end summaries."""
    plain = {_text(key): _plain(value) for key, value in hparams.items() if value is not None}
    choices = {}
    for key, domain in (domains or {}).items():
        if (name := _text(key)) in plain:
            options = [_plain(option) for option in domain]
            # A column has one type, so one option that is text makes them all text.
            if any(isinstance(option, str) for option in (plain[name], *options)):
                plain[name], options = _text(hparams[key]), list(map(_text, domain))
            choices[name] = options
    return list(encoders.hparams(plain, dict.fromkeys(metrics), choices))


def _plain(value: object) -> float | str:
    try:
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        number = real_number(real_array(value).item() if is_array else value)
    except (ValueError, TypeError, RuntimeError):
        return _text(value)
    if isinstance(number, TooLarge):
        return _text(value)
    return number if math.isfinite(number) else str(number)


def _text(value: object) -> str:
    try:
        return encodable(os.fsdecode(value) if isinstance(value, os.PathLike) else str(value))
    except Exception:
        return f"<{type(value).__name__}>"
