"""Bringing a stop and the findings from spawned or forked ranks to the process that called `fit`.

torch raises only the text of a child's traceback in the parent. So the child adds a note to its
error, from which the parent makes it again. When a run ends well, Lightning calls no hook in the
parent, but unpickles the first rank's results there.
"""

import json
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NoReturn

from torch.multiprocessing.spawn import ProcessRaisedException

from ..._diagnose.finding import Finding
from ..._errors import DivergenceError, NonFiniteLossError, TrainingHealthError
from ..._wrappers import Wrappers
from .._callback import MonitoringCallback, private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PREFIX = "For the parent process: "
_ERRORS = {
    kind.__name__: kind for kind in (TrainingHealthError, NonFiniteLossError, DivergenceError)
}

#: By id, the callbacks of this process, for their copies in its children to find.
callbacks: weakref.WeakValueDictionary[int, MonitoringCallback] = weakref.WeakValueDictionary()


def _launcher(trainer: "Trainer") -> Any:
    """The trainer's launcher, if it is one that spawns or forks."""
    launcher = trainer.strategy.launcher
    return launcher if hasattr(launcher, "get_extra_results") else None


class _ForParent:
    """Unpickling it hands the findings over."""

    def __init__(self, callback_id: int, findings: list[Finding]) -> None:
        self._arguments = callback_id, findings

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


def _receive(callback_id: int, findings: list[Finding]) -> None:
    if callback := callbacks.get(callback_id):
        callback._findings = findings


def send_findings(trainer: "Trainer", callback: MonitoringCallback, copy_of: int | None) -> None:
    """Send a rank's findings to `copy_of`, the id of the parent's callback."""
    if launcher := _launcher(trainer):
        if copy_of is None or getattr(launcher, "_start_method", "") == "fork":
            copy_of = id(callback)  # which is where it was in the parent
        result = {"trainhealth": _ForParent(copy_of, callback.findings)}
        Wrappers().wrap(launcher, "get_extra_results", lambda get, trainer: get(trainer) | result)


@contextmanager
def forwarding_stops(trainer: "Trainer") -> Iterator[None]:
    """In a child, add the note to any of our errors that is raised inside."""
    try:
        yield
    except TrainingHealthError as error:
        if _launcher(trainer):
            fields = {**vars(error), "findings": list(map(asdict, error.findings))}
            note = json.dumps([type(error).__name__, str(error), fields], default=str)
            error.add_note(_PREFIX + note)
        raise


def error_of_child(exception: BaseException) -> TrainingHealthError | None:
    if not isinstance(exception, ProcessRaisedException):
        return None
    if not (notes := re.findall(f"^{_PREFIX}(.+)$", str(exception), re.MULTILINE)):
        return None
    name, message, fields = json.loads(notes[-1], object_hook=_with_tuples)
    error = _ERRORS[name](message)
    vars(error).update(fields)
    error.findings = [Finding(**fields) for fields in error.findings]
    error.__notes__ = list(fields.get("__notes__", ()))
    error.__cause__ = exception
    return error


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def raise_after_teardown(trainer: "Trainer", error: TrainingHealthError) -> None:
    """Raise later, so that the other callbacks and the loggers hear of the error first."""
    if not (teardown := private(trainer, "_teardown", "later callbacks do not hear of the stop")):
        raise error

    def teardown_and_raise() -> NoReturn:
        del trainer._teardown
        teardown()
        trainer.state.stage = None
        raise error

    vars(trainer)["_teardown"] = teardown_and_raise
