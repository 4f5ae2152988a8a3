"""Reading one number, a step or a wall time from whatever was passed for it."""

import math
import numbers
from typing import Any

import numpy as np
import torch

from .._counts import STEP_LIMIT
from .tensors import Unusable, dense, describe, local_tensor, real_array, real_number
from .transfer import PendingValue, read_number


def read_scalar(value: object) -> float | PendingValue:
    """Snapshot a number, its text, or a one-element array, tensor or list. Never waits for a GPU.

    The float is finite whenever the number is: see `TooLarge`. Raises `Unusable` for what is known
    to be no scalar, and whatever an exotic type raises when it is read.
    """
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor):
        return _read_tensor(value)
    if isinstance(value, numbers.Number):
        return real_number(value)
    if isinstance(value, str | bytes):
        return _read_text(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        _require_one(len(value))
        return read_scalar(value[0])
    array = real_array(value)
    _require_one(array.size)
    return real_number(array.flat[0])


def _read_text(text: str | bytes) -> float:
    """Parse a number: torch's writer takes "0.25", so programs log `f"{loss:.4f}"`."""
    try:
        return float(text)
    except ValueError:
        raise Unusable("it is not a number") from None


def _read_tensor(value: torch.Tensor) -> float | PendingValue:
    tensor = local_tensor(value)
    _require_one(tensor.numel())
    _require_one(value.numel())  # a DTensor's shard may have one element of many
    return read_number(dense(tensor))


def _require_one(size: int) -> None:
    if size != 1:
        raise Unusable(f"a scalar needs one element, not {size}")


def read_step(step: Any) -> int:
    """A step as torch's writer reads it: None is 0, and anything else goes through `int`."""
    try:
        number = 0 if step is None else int(step)
    except Exception:
        raise Unusable(f"its step ({describe(step)}) is not an integer") from None
    if not -STEP_LIMIT <= number < STEP_LIMIT:
        raise Unusable("its step does not fit in 64 bits")
    return number


def read_walltime(walltime: Any) -> float:
    """Read finite seconds since the epoch. After a NaN, TensorBoard loses the rest of the file."""
    try:
        seconds = float(walltime)
    except Exception:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise Unusable(f"its walltime ({describe(walltime)}) is not a finite number")
    return seconds
