"""Writing a watchdog's journal to an event file. `_rules.journal` has the format."""

import time

from .._events import encode
from .._rules import journal
from .._rules.roles import Roles

#: Values gather for this long, so that a fast loop does not pay for an entry at every step. It is
#: what a kill can lose.
_GATHER_SECONDS = 0.1
_MAX_GATHERED = 1024


def record_of(entry: str, step: int) -> bytes:
    body = encode.plugin_text_body(journal.TAG, journal.PLUGIN, entry)
    return encode.record(body, step, time.time())


class GatheredValues:
    """Collects values for one journal entry. The recorder's lock guards them."""

    def __init__(self) -> None:
        self._by_roles: dict[Roles, list[journal.JournalValue]] = {}
        self._due = 0.0

    def __bool__(self) -> bool:
        return bool(self._by_roles)

    @property
    def are_due(self) -> bool:
        return bool(self._by_roles) and time.monotonic() >= self._due

    def add(self, values: list[journal.JournalValue], roles: Roles) -> None:
        if not self._by_roles:
            self._due = time.monotonic() + _GATHER_SECONDS
        gathered = self._by_roles.setdefault(roles, [])
        gathered += values
        if len(gathered) >= _MAX_GATHERED:
            self._due = 0.0

    def take_records(self) -> list[bytes]:
        by_roles, self._by_roles = self._by_roles, {}
        return [
            record_of(journal.values_entry(values, roles), min(step for _, step, _ in values))
            for roles, values in by_roles.items()
        ]
