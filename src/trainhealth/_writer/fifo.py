"""The one queue for host and device values.

A tag's values leave in call order, because TensorBoard erases the points after a step that arrives
out of order. Across tags, a value that is there overtakes one that is not, so a busy GPU does not
keep host values from the disk. Whoever holds the recorder's lock may use it, on any thread.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from .._values.late import Late

#: A caller that finds this many values waiting waits for the device.
CAPACITY = 2048


class Entry(NamedTuple):
    tag: str
    step: int | None
    #: What must arrive before `deliver` is called.
    late: Late | None
    deliver: Callable[[], None]


class Fifo:
    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._serial = itertools.count()
        #: How many entries wait, for the tags that have any.
        self.waiting: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, entry: Entry) -> None:
        if entry.late is None and entry.tag not in self.waiting:
            entry.deliver()
        else:
            self.waiting[entry.tag] += 1
            self._entries[next(self._serial)] = entry

    def awaited(self) -> list[Late]:
        """What the entries wait for, oldest first."""
        return [entry.late for entry in list(self._entries.values()) if entry.late is not None]

    def drain(self, hopeless: Callable[[Entry], bool] = lambda entry: False) -> None:
        """Deliver all that can be. An entry that has not arrived is dropped if it is `hopeless`."""
        blocked = set()
        for serial, entry in list(self._entries.items()):
            arrived = entry.late is None or entry.late.ready()
            if entry.tag in blocked or not (arrived or hopeless(entry)):
                blocked.add(entry.tag)
            elif self._entries.pop(serial, None):  # unless a signal handler has drained it
                self.waiting[entry.tag] -= 1
                if not self.waiting[entry.tag]:
                    del self.waiting[entry.tag]
                if arrived:
                    entry.deliver()
