"""The watchdogs that a guard's steps concern: its own, and its writer's if that is another.

The second judges what the loop logs, and so must hear of the steps that were skipped.
"""

import math
import sys
import weakref
from collections.abc import Callable

from .._rules.detection import Detection
from .._values.transfer import PendingValue
from .._watchdog.core import Stop, Trouble, WatchdogCore
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of
from .counting import PATIENCE_WITH_DATA


class Watchdogs:
    """Speaks to all of them at once, for the guard whose loss has this `tag`."""

    def __init__(
        self,
        tag: str,
        own: Watchdog | None,
        writer: SummaryWriter | None,
        on_trouble: Callable[[Trouble], None],
        on_stop: Callable[[Stop], None],
        is_dead: Callable[[], bool],
    ) -> None:
        self._tag, self._is_dead = tag, is_dead
        watchdogs = own, link_of(writer).watchdog if writer is not None else None
        #: The last is the one that gets what the loop logs.
        self._cores = [core_of(each) for each in dict.fromkeys(watchdogs) if each is not None]
        self._handles = [core.register_stop_hook(on_stop) for core in self._cores]
        self._handles += [core.register_stop_hook(self._note_stop) for core in self._cores]
        self._handles += [core.register_trouble_hook(on_trouble) for core in self._cores]
        #: The stop that was raised since the last good step, and the bad steps after it.
        self.stop: Stop | None = None
        self._failures_since_stop, self._was_hopeless, self._is_due = 0, False, False
        #: Whether the last step was skipped for a reason that may lie in the weights.
        self.is_in_doubt = False

    def raise_postponed(self) -> None:
        """Raise a stop that was waiting for a step, unless an exception is on its way already."""
        for core in () if sys.exception() else self._cores:
            core.raise_postponed()

    def _note_stop(self, stop: Stop) -> None:
        self.stop = self.stop or stop

    def note_failure_after_stop(self) -> None:
        """Have the stop raised again if the run is beyond hope.

        It came from inside a step, where many loops catch all errors to survive a lack of memory.
        The next NaN that is logged raises it. After one more failure, so does `track`.
        """
        self._failures_since_stop += 1
        if self._was_hopeless:
            self._is_due = True
        elif self._is_hopeless():
            self._was_hopeless, self._cores[-1].reminder = True, weakref.WeakMethod(self._on_value)

    def _is_hopeless(self) -> bool:
        rounds = self._failures_since_stop // self._cores[-1].settings.patience
        return rounds >= PATIENCE_WITH_DATA or (rounds > 0 and self._is_dead())

    def _on_value(self, value: float | PendingValue) -> None:
        if isinstance(value, PendingValue):
            value.wait()
        if not math.isfinite(value):
            self._raise_again()

    def raise_again_if_due(self) -> None:
        if self._is_due:
            self._raise_again()

    def _raise_again(self) -> None:
        self._is_due, self._cores[-1].reminder = False, None
        if self.stop and self._is_hopeless():  # still: the loop may have loaded other weights
            error = self.stop.as_error()
            error.add_note("The loop has caught this error before, and its steps still fail.")
            raise error

    def forget_stop(self) -> None:
        """After a good step. The stop may be another guard's, of the last trial of a sweep."""
        self.stop, self._failures_since_stop = None, 0
        self._was_hopeless = self._is_due = False
        for core in self._cores:
            core.reminder = None

    def remove(self) -> None:
        self.note_doubt(False)
        self.forget_stop()
        while self._handles:
            self._handles.pop().remove()
        for core in self._cores:
            core.note_end()

    def note_skip(self) -> None:
        for core in self._cores:
            core.note_skip()

    def note_progress(self, step: int, skipped: int) -> None:
        for core in self._cores:
            core.note_progress(step, skipped)

    def expect_spikes(self) -> None:
        for core in self._cores:
            core.expects_spikes = True

    def note_doubt(self, is_in_doubt: bool) -> None:
        if is_in_doubt != self.is_in_doubt:
            self.is_in_doubt = is_in_doubt
            for core in self._cores:
                (core.doubted_tags.add if is_in_doubt else core.doubted_tags.discard)(self._tag)

    def are_healthy(self) -> bool:
        return all(core.is_healthy() for core in self._cores)

    def is_guarded(self, tag: str) -> bool:
        """Whether any guard reports its steps under this tag."""
        return any(tag in core.guarded_tags for core in self._cores)

    def is_training_loss(self, tag: str) -> bool:
        return any(core.is_training_loss(tag) for core in self._cores)

    def postponed(self, ignored: WatchdogCore | None) -> tuple[WatchdogCore, Detection] | None:
        """A stop that has been put off, with its watchdog."""
        cores = (core for core in self._cores if core is not ignored)
        return next(((core, core.postponed) for core in cores if core.postponed), None)
