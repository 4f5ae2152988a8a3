"""Keeping our code out of compiled graphs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Under `torch.compile`, break the graph at this call instead of tracing into it.

    Traced, a logging call would be recompiled for each tag and step. `torch.compiler.disable` does
    the job, but imports the compiler, which takes seconds, and its wrapper is a fifth of the cost
    of a scalar. So where torch has them, we set the two marks that have the same effect for free.
    """
    marked: Any = function
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        # Compile neither this frame nor those that it calls.
        frames.set_code_exec_strategy(marked.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(_Function, torch.compiler.disable(function))
    marked._torchdynamo_disable = True  # nor inline it into a caller that is being traced
    return function
