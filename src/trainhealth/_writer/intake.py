"""The path that every `add_` method takes: set the step and time, read the value, or refuse it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from .._counts import STEP_LIMIT
from .._events.encode import ScalarStyle
from .._fs import StrPath
from .._muting import is_muted, muted_threads
from .._text import quoted
from .._values.media import Encoded
from .._values.scalars import read_scalar, read_step, read_walltime
from .._values.tensors import Unusable, describe, explain
from .encoder import SubRun, tag_text
from .projector import Projector
from .recorder import Recorder
from .watchdog_link import WatchdogLink

#: The step and the wall time that `use_metadata` has set in this thread or task, by writer id.
_METADATA: ContextVar[dict[int, tuple[Any, Any]] | None] = ContextVar("metadata", default=None)


class Intake:
    """The base of `SummaryWriter`'s groups of methods. Its constructor sets the attributes."""

    log_dir: StrPath
    _link: WatchdogLink
    _recorder: Recorder
    _projector: Projector
    _strict: bool

    @contextmanager
    def use_metadata(
        self, *, global_step: Any = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """Set the default step and wall time in a block, for this thread or task. Blocks nest."""
        outer = _METADATA.get() or {}
        step, seconds = outer.get(id(self), (None, None))
        step = step if global_step is None else global_step
        token = _METADATA.set(
            {**outer, id(self): (step, seconds if walltime is None else walltime)}
        )
        try:
            yield self
        finally:
            _METADATA.reset(token)

    def _stamp(self, step: Any, walltime: Any) -> tuple[int, float]:
        """Return a call's step and wall time, or raise `Unusable`."""
        if (metadata := _METADATA.get()) and (defaults := metadata.get(id(self))):
            step = defaults[0] if step is None else step
            walltime = defaults[1] if walltime is None else walltime
        if type(step) is not int or not -STEP_LIMIT <= step < STEP_LIMIT:
            step = read_step(step)
        return step, time.time() if walltime is None else read_walltime(walltime)

    def _add_scalar(
        self,
        tag: str,
        style: ScalarStyle,
        where: SubRun | None,
        given: object,
        step: Any,
        walltime: Any,
    ) -> None:
        if muted_threads and is_muted():
            return
        try:
            step, walltime = self._stamp(step, walltime)
            value = given if type(given) is float else read_scalar(given)
        except Exception as error:
            self._refuse(tag, given, step, error)
        else:
            self._recorder.scalar(tag, style, where, value, step, walltime)
            if where is None or not where.of_hparams:
                self._link.offer(tag, value, step)

    def _add_summary(
        self, tag: object, given: object, step: Any, walltime: Any, build: Callable[[str], Encoded]
    ) -> None:
        if is_muted():
            return
        tag = tag_text(tag)
        try:
            step, walltime = self._stamp(step, walltime)
            with np.errstate(all="ignore"):  # whatever the user has set: bad values are counted
                summary, value_counts = build(tag)
        except Exception as error:
            self._refuse(tag, given, step, error)
        else:
            self._recorder.summary(tag, summary, value_counts, step, walltime)

    def _refuse(self, tag: str, given: object, step: Any, error: Exception) -> None:
        """Count a value as invalid, and warn once or, with `strict`, raise."""
        if is_muted():
            return
        try:
            step = self._stamp(step, 0)[0]
        except Unusable:
            step = None
        when = "" if step is None else f" at step {step}"
        refusal = f"Cannot log {quoted(tag)}{when} ({describe(given)}) because {explain(error)}."
        self._recorder.unusable(tag, None if self._strict else refusal, step)
        if self._strict:
            raise ValueError(refusal) from (None if isinstance(error, Unusable) else error)
