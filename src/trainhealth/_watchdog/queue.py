"""The order in which values are judged.

A host value is judged immediately. A GPU value is held until the next value of its tag, or until
all are settled. By then it has normally arrived, and the GPU's queue is not drained.

One lock guards the tags' states. A signal handler that interrupts the judging leaves its value in
the inbox, for the interrupted call to judge.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from .._rules.detection import Detection
from .._rules.roles import Settings
from .._values.transfer import PendingValue
from .distributed import RankSync
from .state import TagState, TagStates

#: A tag, a value and a step. Without a step, it is the tag's last one plus one.
Entry: TypeAlias = tuple[str, float | PendingValue, int | None]


class UpdateQueue:
    """Gives values to their detectors one at a time and in order, whichever thread brings them."""

    def __init__(self, settings: Settings) -> None:
        self.states = TagStates(settings)
        self.sync: RankSync | None = None
        self.lock = threading.RLock()
        self._inbox: deque[Entry] = deque()
        self._busy = False
        _queues.add(self)

    def pass_over(self, tag: str, value: float, step: int) -> bool:
        """The hot path: what `work` would come to for an ordinary value that a writer logged."""
        with self.lock:
            states = self.states
            tag_state = states.get(tag)
            if tag_state is None or self._busy or self.sync:
                return False
            if tag_state.held is not None or tag_state.journal is not None:
                return False
            tag_state.step = step
            return states.analyzer.pass_over(tag, step, value)

    def work(self, entries: Sequence[Entry]) -> list[Detection]:
        """Take values or, given none, settle all that are held. Returns what that led to."""
        detections: list[Detection] = []
        with self.lock:
            if self._busy:
                self._inbox.extend(entries)
                return detections
            try:
                self._busy = True
                for entry in entries:
                    self._take(entry, detections)
                while self._inbox:
                    self._take(self._inbox.popleft(), detections)
                # A stop settles every tag, so that none is left to raise in the user's handler.
                if not entries or (
                    detections and any(map(self.states.analyzer.stops_on, detections))
                ):
                    detections += filter(None, map(self._settle, self.states.values()))
            finally:
                self._busy = False
        return detections

    def _take(self, entry: Entry, detections: list[Detection]) -> None:
        tag, value, step = entry
        tag_state = self.states[tag]
        if step is None:
            step = tag_state.step + 1
        if self.sync and tag_state.is_shared:
            detections += filter(None, self.sync.update(tag_state, value, step))
            return
        if tag_state.held is not None and (detection := _settle(tag_state)):
            detections.append(detection)
        tag_state.step = step
        if isinstance(value, PendingValue):
            tag_state.held = value
        elif detection := tag_state.judge(float(value)):  # no subclass in the state
            detections.append(detection)

    def _settle(self, tag_state: TagState) -> Detection | None:
        if self.sync and tag_state.is_shared:
            return self.sync.settle(tag_state)
        return _settle(tag_state)

    def after_fork(self) -> None:
        """Replace the lock, whose owner is not in the child, and drop the parent's held values."""
        self.lock = threading.RLock()
        self._inbox.clear()
        self._busy = False
        for tag_state in self.states.values():
            tag_state.held = tag_state.journal = None


def _settle(tag_state: TagState) -> Detection | None:
    value = tag_state.peek()
    tag_state.held = None
    return None if value is None else tag_state.judge(value)


_queues: weakref.WeakSet[UpdateQueue] = weakref.WeakSet()


def _after_fork() -> None:
    for queue in _queues:
        queue.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
