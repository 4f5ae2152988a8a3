"""Last work in a multiprocessing child, which leaves by `os._exit` and so skips `atexit`."""

import multiprocessing.util
import os
from collections.abc import Callable
from functools import cache


def at_worker_exit(function: Callable[[], None]) -> None:
    """Have `function` called once when this process ends as a multiprocessing child."""
    _register(function, os.getpid())


@cache
def _register(function: Callable[[], None], pid: int) -> None:
    """By process, since a child starts with its parent's cache but not with its finalizers."""
    multiprocessing.util.Finalize(None, function, exitpriority=0)
