"""Keeping our code out of compiled graphs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Under `torch.compile`, break the graph at this call instead of tracing into it.

    Traced, a logging call would be recompiled for each tag and step. Costs under a microsecond.
    """
    return cast(_Function, torch.compiler.disable(function))
