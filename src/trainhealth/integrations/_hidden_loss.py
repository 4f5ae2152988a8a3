"""Noticing that a framework or its user hides the loss, so that no watchdog can stop the run."""

from .._log import log
from .._text import quoted

_PATIENCE = 10


class HiddenLossWarnings:
    """Warns once of each sign that the loss is hidden. `remedy` says how to show it."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy
        self._missing = self._zeros = 0
        self._has_seen_loss = False
        self._given: set[str] = set()

    def note_step(self, *, has_loss: bool) -> None:
        self._has_seen_loss |= has_loss
        self._missing = 0 if has_loss else self._missing + 1
        if self._missing == _PATIENCE:
            self._warn_of_missing()

    @property
    def has_vanished(self) -> bool:
        """Whether the steps showed a loss at first, and have not for a while."""
        return self._has_seen_loss and self._missing >= _PATIENCE

    def note_value(self, loss: float) -> None:
        self._zeros = self._zeros + 1 if loss == 0 else 0
        if self._zeros == _PATIENCE:
            self._warn(
                "The loss has been exactly 0 for %d training steps. If that stands in for a bad "
                "loss, the watchdog cannot stop this run.",
                self._zeros,
            )

    def note_spoiled_weight(self, name: str, step: int | None) -> None:
        self._warn(
            "%s is not finite after step %d, but the loss was. Either a gradient was not, or a bad "
            "loss is replaced with a number before the watchdog sees it.",
            quoted(name),
            step,
        )

    def note_end(self) -> None:
        if self._missing and not self._has_seen_loss:
            self._warn_of_missing()

    def _warn_of_missing(self) -> None:
        message = "The watchdog has seen no loss for %d training steps, so it cannot stop this run."
        self._warn(message, self._missing)

    def _warn(self, message: str, *arguments: object) -> None:
        if self._remedy and message not in self._given:
            self._given.add(message)
            log.warning("%s %s", message % arguments, self._remedy)
