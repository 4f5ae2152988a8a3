"""Where values meet their judges: one at a time, and in order, whoever brings them.

A host value is judged in the call that brings it. A GPU value is held until the next value of its
tag, or until all are settled. By then it has normally arrived, and the GPU's queue is not drained.

One lock guards the tracks. A signal handler that interrupts the judging leaves its value in the
inbox, for the interrupted call to judge.
"""

import os
import threading
import weakref
from collections import deque
from typing import TypeAlias

from .._values.late import Late
from .ranks import Vote
from .tracks import Track, Tracks
from .verdict import Verdict

#: A tag, a value and a step. Without a step, it is the tag's last one plus one.
Entry: TypeAlias = tuple[str, float | Late, int | None]


class Desk:
    def __init__(self, tracks: Tracks, fatal_kinds: tuple[str, ...]) -> None:
        self.tracks = tracks
        self.fatal_kinds = fatal_kinds
        self.vote: Vote | None = None
        self.lock = threading.RLock()
        self._inbox: deque[Entry] = deque()
        self._busy = False
        _desks.add(self)

    def work(self, entry: Entry | None) -> list[Verdict]:
        """Take a value or, given None, settle all that are held. Returns what that led to."""
        verdicts: list[Verdict] = []
        with self.lock:
            if entry:
                self._inbox.append(entry)
            if self._busy:
                return verdicts
            try:
                self._busy = True
                while self._inbox:
                    self._take(self._inbox.popleft(), verdicts)
                # A stop settles every tag, so that none is left to raise in the user's handler.
                if not entry or (verdicts and any(v.kind in self.fatal_kinds for v in verdicts)):
                    settle = self.vote.settle if self.vote else _settle
                    verdicts += filter(None, map(settle, self.tracks.values()))
            finally:
                self._busy = False
        return verdicts

    def _take(self, entry: Entry, verdicts: list[Verdict]) -> None:
        tag, value, step = entry
        track = self.tracks[tag]
        if step is None:
            step = track.step + 1
        if self.vote:
            verdicts += filter(None, self.vote.update(track, value, step))
            return
        if track.held is not None and (verdict := _settle(track)):
            verdicts.append(verdict)
        track.step = step
        if isinstance(value, Late):
            track.held = value
        elif verdict := track.judge.observe(float(value), step):  # no subclass in the state
            verdicts.append(verdict)

    def after_fork(self) -> None:
        """The lock's owner does not exist in the child, and held values are the parent's."""
        self.lock = threading.RLock()
        self._inbox.clear()
        self._busy = False
        for track in self.tracks.values():
            track.held = None


def _settle(track: Track) -> Verdict | None:
    value = track.peek()
    track.held = None
    return None if value is None else track.judge.observe(value, track.step)


_desks: weakref.WeakSet[Desk] = weakref.WeakSet()


def _after_fork() -> None:
    for desk in _desks:
        desk.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
