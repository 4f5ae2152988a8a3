"""The alert for a guarded plain loop that ends with weights that are not finite."""

import atexit
import sys
import threading
import weakref

from .._lifecycle import at_worker_exit
from .._model.last_weights import LastWeightCheck
from .._watchdog.watchdog import core_of
from .._writer.writer import link_of
from .step import StepMonitor

_checks: "weakref.WeakSet[FinalCheck]" = weakref.WeakSet()


class FinalCheck:
    """Checks the weights once: when asked to, when the guard is freed, or as the process ends."""

    def __init__(self, monitor: StepMonitor) -> None:
        self._monitor, self._weights = monitor, LastWeightCheck(monitor.model)
        self.is_done = False
        _checks.add(self)
        at_worker_exit(_at_exit)

    def run(self, *, can_wait: bool = True) -> None:
        """Alert, unless a stop has said it all. While an exception is handled, that is put off."""
        monitor, settings, ranks = self._monitor, self._monitor.settings, self._monitor.ranks
        self.is_done |= monitor.is_dormant or monitor.watchdogs.stop is not None
        is_put_off = sys.exception() and (can_wait or ranks.groups)
        if self.is_done or is_put_off or not (settings.watchdog and self._weights.can_be_read()):
            return
        self.is_done, speaks = True, ranks.is_first or ranks.is_sharded
        if speaks and (weight := self._weights.first_bad(monitor.model.named_modules())):
            closed = [] if settings.writer is None else [link_of(settings.writer)]
            last_step = monitor.step.number - 1
            core_of(settings.watchdog).note_nonfinite_end(settings.tag, weight, last_step, closed)

    def __del__(self) -> None:
        """Check now: a weak reference's callback would find the model's layers gone."""
        if self.is_done:
            return
        # The collector may run on a thread that must not use the device.
        if threading.get_ident() in (self._monitor.thread, threading.main_thread().ident):
            self.run(can_wait=False)


@atexit.register
def _at_exit() -> None:
    for final in list(_checks):
        final.run()
        final.is_done = True
