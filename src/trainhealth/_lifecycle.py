"""What happens to every writer when the process forks or ends. No signal handler is involved."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Protocol


class Participant(Protocol):
    """A writer's recorder, as forks and exits see it."""

    def persist(self) -> None: ...
    def close(self) -> None: ...
    def after_fork(self) -> None: ...
    def write_through(self) -> None: ...


_participants: weakref.WeakSet[Participant] = weakref.WeakSet()
_exiting = False


def register(participant: Participant) -> None:
    _participants.add(participant)
    if _exiting:
        participant.write_through()


def is_exiting() -> bool:
    return _exiting


def cover_exit(*, remote: bool) -> None:
    """Register a flush for the exits that `atexit` misses or is too late for."""
    if multiprocessing.parent_process() is not None:
        at_worker_exit(_at_exit)
    if remote and not _exiting:
        _cover_remote(os.getpid())


@cache
def _cover_remote(pid: int) -> None:
    """Flush before executors shut down: async file systems resolve host names in one."""
    import concurrent.futures.thread  # noqa: F401  (its hook must be there first, to run second)

    if register := getattr(threading, "_register_atexit", None):
        with suppress(RuntimeError):  # it is too late already
            register(_persist_all)


def _persist_all() -> None:
    for participant in list(_participants):
        participant.persist()


@atexit.register
def _at_exit() -> None:
    global _exiting
    _exiting = True
    for participant in list(_participants):
        participant.write_through()  # for exit handlers that run after this one
        participant.close()


def _after_fork() -> None:
    for participant in list(_participants):
        participant.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


# Last work in a multiprocessing child, which leaves by `os._exit` and so skips `atexit`.


def at_worker_exit(function: Callable[[], None]) -> None:
    """Have `function` called once when this process ends as a multiprocessing child."""
    _register(function, os.getpid())


@cache
def _register(function: Callable[[], None], pid: int) -> None:
    """Register once a process: a child inherits its parent's cache, but not its finalizers."""
    multiprocessing.util.Finalize(None, function, exitpriority=0)
