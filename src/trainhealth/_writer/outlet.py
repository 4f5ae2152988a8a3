"""A writer's way out to its files, across closing, reopening, forking and exit."""

from collections.abc import Callable

from .._events.destination import Destination
from .._events.pace import Urgency
from .._log import log
from .._text import printable, quoted
from . import lifecycle
from .pump import Pump


class Outlet:
    """Opens on demand. Each opening has new files and a new thread, so nothing is overwritten."""

    def __init__(self, destination: Destination, poll: Callable[[], bool]) -> None:
        self.destination = destination
        self._poll = poll
        self.pump: Pump | None = None
        self._lost = 0

    @property
    def lost(self) -> int:
        pump = self.pump
        return self._lost + (pump.spool.lost if pump else 0)

    def open(self, purge_step: int | None = None) -> Pump:
        """Needs the recorder's lock."""
        if self.pump is None:
            lifecycle.cover_exit(remote=self.destination.remote)
            self.pump = Pump(self.destination, purge_step, self._poll)
        return self.pump

    def create_first_file(self, purge_step: int | None) -> None:
        """On the caller's thread, so that a wrong directory is an error before training starts."""
        try:
            self.open(purge_step).spool.open()
        except Exception as error:
            self.pump = None
            cause = printable(getattr(error, "strerror", None) or str(error))
            message = f"Cannot write events to {quoted(self.destination.root)}: {cause}"
            if isinstance(error, ImportError):
                raise ImportError(message) from error
            code = getattr(error, "errno", None)
            raise (OSError(code, message) if code else OSError(message)) from error

    def flush(self, urgency: Urgency) -> None:
        if pump := self.pump:
            pump.flush(urgency)

    def detach(self) -> Pump | None:
        """Needs the recorder's lock. Give the result to `retire`, without the lock."""
        pump, self.pump = self.pump, None
        return pump

    def retire(self, pump: Pump | None) -> None:
        if pump and (lost := pump.stop()):
            self._lost += lost
            root = quoted(self.destination.root)
            log.warning("%s events are unwritten: %s could not take them.", f"{lost:,}", root)
