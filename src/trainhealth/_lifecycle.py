"""What happens to every writer when the process forks or ends. No signal handler is involved."""

import atexit
import builtins
import dis
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from types import FrameType
from typing import Any, NoReturn, Protocol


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
    _record_worker_errors()


_worker_error: BaseException | None = None


def worker_error() -> BaseException | None:
    """For a function given to `at_worker_exit`: the exception that is ending the child, if any."""
    return sys.exception() or _worker_error


@cache
def _record_worker_errors() -> None:
    """Note the exception as multiprocessing handles it. Recent Pythons finalize only afterwards."""
    if sys.version_info >= (3, 12):

        def record(*_: object) -> None:
            global _worker_error
            _worker_error = _worker_error or sys.exception()

        monitoring, line = sys.monitoring, sys.monitoring.events.LINE
        for tool in (4, 3):  # the two ids that are not set aside for debuggers and the like
            with suppress(ValueError):  # it is in use
                monitoring.use_tool_id(tool, "trainhealth")
                monitoring.register_callback(tool, line, record)
                monitoring.set_local_events(tool, multiprocessing.Process._bootstrap.__code__, line)
                return


# The status of `sys.exit`, which Python shows to no exit handler.

#: The last call's exception, and the stack that it came from, innermost frame first.
_last_exit: tuple[SystemExit, list[tuple[FrameType, int]]] | None = None


@cache
def record_exits() -> None:
    """Wrap `sys.exit`, and in a script the built-in `exit` and `quit`, for `failed_exit`."""
    sys.exit = _recording(sys.exit)
    for name in () if hasattr(sys, "ps1") else {"exit", "quit"} & vars(builtins).keys():
        setattr(builtins, name, _recording(getattr(builtins, name)))


def _recording(original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    @wraps(original)
    def recording_exit(*status: Any, **named: Any) -> NoReturn:
        global _last_exit
        try:
            original(*status, **named)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _last_exit = error, list(traceback.walk_stack(sys._getframe(1)))
            raise

    return recording_exit


def failed_exit() -> tuple[BaseException, list[tuple[FrameType, int]]] | None:
    """The `sys.exit` that has ended the program with an error, if any."""
    if not (_last_exit and _last_exit[0].code):
        return None
    program = _last_exit[1][-1][0]
    was_caught = dis.opname[program.f_code.co_code[program.f_lasti]].startswith("RETURN")
    is_running = any(frame is program for frame, _ in traceback.walk_stack(sys._getframe()))
    return None if was_caught or is_running else _last_exit


def uncaught_error() -> BaseException | None:
    """The exception that has ended the program, if any."""
    last = getattr(sys, "last_traceback", None)
    # Notebooks and test runners set it too, for errors that they have caught.
    return sys.last_value if last and not (last.tb_frame.f_back or hasattr(sys, "ps1")) else None
