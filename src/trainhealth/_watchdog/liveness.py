"""Whether a job is alive: the thread that sees hangs and slowdowns, and the alert on a crash.

The training thread only stores its step. The watching thread is a daemon that makes no CUDA call
and runs no collective. It lives from the first step until training is over, and a later step, as
in a forked child or a notebook's next cell, starts another.
"""

import atexit
import multiprocessing
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from torch.utils.data import get_worker_info

from .._alerts.alert import AlertKind
from .._alerts.dispatch import AlertDispatcher, AttachedWriter
from .._errors import TrainingHealthError
from .._lifecycle import at_worker_exit, failed_exit, record_exits, uncaught_error, worker_error
from .._log import log
from .._rules.journal import ending_entry
from .._rules.pace import Pace, Standstill
from .._rules.roles import guess
from .._text import duration, printable, shortened
from .distributed import RankSync
from .peers import THREAD, Peers, Status, has_peers, whereabouts, within
from .stacks import Place, TrainingThread

#: The share of the process group's time-out after which the alert must go.
_BEFORE_TIMEOUT = 0.8
#: For the writers, and for a webhook's time-out.
_ALERT_SECONDS = 20.0
#: What a handler of SIGINT or SIGTERM exits with, by custom.
_SIGNAL_STATUSES = 130, 143

#: Those that have seen a step, and that no later run has replaced.
_current: "weakref.WeakSet[Liveness]" = weakref.WeakSet()
#: The last run that an exception ended, and its writers, in case nothing catches that exception.
_interrupted: "dict[Liveness, set[AttachedWriter]]" = {}


class Liveness:
    """Watches the training process for hangs, slowdowns and crashes. See `Watchdog`."""

    def __init__(self, dispatcher: AlertDispatcher, max_silence: float | None, hang: str) -> None:
        self._dispatcher, self._max_silence, self._hang = dispatcher, max_silence, hang
        #: A callback may know the path of the last good one.
        self.last_checkpoint: Callable[[], str | None] = lambda: None
        self.reset()

    def reset(self) -> None:
        #: By tag, the steps since the last look.
        self._steps: dict[str, int] = {}
        self._training: TrainingThread | None = None
        #: The one that has begun to train, also once training is over.
        self.thread: threading.Thread | None = None
        #: Keeps the process from ending while the watching thread announces a recovery.
        self._taking = threading.RLock()
        self._sync: RankSync | None = None
        self._peers: Peers | None = None
        self._standstill = Standstill(self._max_silence)
        self._pace = Pace(self._standstill.limit / 10)
        #: For about as many looks as a slowdown lasts.
        self._loading: deque[bool] = deque(maxlen=int(self._standstill.limit / 2 / self._interval))
        self._tag, self._step, self._clock, self._note_due = "", -1, 0.0, 0.0
        self._is_hung = self._has_begun = False
        #: Whether training is over, and no other has begun. Then only a wait for data or for other
        #: ranks is a hang.
        self._lingers = False
        #: Those that were open when training ended. The process may still crash after that.
        self._last_writers: weakref.WeakSet[AttachedWriter] = weakref.WeakSet()

    @property
    def _interval(self) -> float:
        return min(1.0, self._standstill.limit / 20)

    def note_progress(self, step: int, tag: str = "") -> None:
        self._steps[tag] = step
        if self._training is None:
            self._training = TrainingThread()
            if not (get_worker_info() or sys.is_finalizing()):  # a worker is idle by nature
                self.enlist()
                self.thread = None if guess(tag) == "evaluation" else self._training.thread
                if self.thread not in (None, threading.main_thread()):
                    _report_thread_crashes()
                arguments = weakref.ref(self), self._training, self._interval
                with suppress(RuntimeError):  # exit handlers are running
                    threading.Thread(None, _watch, THREAD, arguments, daemon=True).start()

    def enlist(self, sync: RankSync | None = None) -> None:
        """Report crashes from now on, in place of this thread's earlier runs, as in a sweep."""
        for earlier in set(_current) - {self}:
            training = earlier._training
            is_replaced = not training or training.thread is threading.current_thread()
            if earlier._lingers or (is_replaced and not self._has_begun):
                earlier._training = None
                _current.discard(earlier)
        _current.add(self)
        record_exits()
        self._has_begun, self._sync = True, sync or self._sync
        if has_peers():
            self._peers = self._peers or Peers()
            self._standstill.deadline = _BEFORE_TIMEOUT * self._peers.timeout
        if multiprocessing.parent_process():
            at_worker_exit(_at_exit)

    def note_end(self, *, may_linger: bool = False) -> None:
        """Record the end of training, and stop watching unless this `may_linger`.

        If an exception ended training, the exit shows whether it was a crash.
        """
        with self._taking:
            self._take_steps()
            self._lingers = may_linger and not any(
                each._training for each in set(_current) - {self}
            )
            self._training = self._training if self._lingers else None
        if self._has_begun and (error := sys.exception()):
            if isinstance(error, KeyboardInterrupt):  # which frameworks turn into an exit
                self._dispatcher.record(ending_entry("killed", "KeyboardInterrupt"), self._step)
            writers = {*_interrupted.get(self, ()), *self._dispatcher.writers()}
            _interrupted.clear()
            _interrupted[self] = writers
        elif self._has_begun:
            self._last_writers.update(self._dispatcher.writers())
            self._dispatcher.record(ending_entry("finished"), self._step)

    def note_exit(self, error: BaseException, place: Place) -> None:
        """Report the error that ends this process, before a launcher kills the other ranks."""
        self.note_end()
        cause = printable(shortened(traceback.format_exception_only(error)[0].strip(), 500))
        is_signals = isinstance(error, SystemExit) and error.code in _SIGNAL_STATUSES
        is_crash = not (isinstance(error, KeyboardInterrupt) or is_signals)
        checkpoint = self.last_checkpoint()
        entry = ending_entry("crashed" if is_crash else "killed", cause, checkpoint)
        closed = *_interrupted.get(self, ()), *self._last_writers
        self._dispatcher.record_last(entry, self._step, closed)
        if self._peers and place.is_collective:
            time.sleep(1)  # the rank that has made the collective fail speaks first
        if is_crash and not (self._sync and self._sync.look_into(error)):
            who = f"Rank {self._peers.rank}" if self._peers else "The job"
            when = "before the first step" if self._step < 0 else f"after step {self._step}"
            advice = f"\nLast good checkpoint: '{printable(checkpoint)}'." if checkpoint else ""
            self._announce("crash", f"{who} crashed {when}, at {place.line}.\n{cause}{advice}")
        self._dispatcher.flush()

    def look(self, training: TrainingThread, seconds: float) -> bool:
        """Judge the last `seconds`, on the watching thread. False once `training` is over."""
        if self._training is not training or not (place := training.place()):
            self._training = None if self._training is training else self._training
            return False
        standstill, slowdown = self._standstill, None
        self._clock += seconds
        self._loading.append(place.is_loading)
        with self._taking:
            has_stepped = self._take_steps()
        if has_stepped:
            slowdown = self._pace.observe(self._step, self._clock)
        else:
            effort = training.effort(place, seconds)
            is_done = self._lingers and not (place.is_loading or place.is_collective)
            standstill.note_silence(seconds, place.key, "excused" if is_done else effort)
        is_occupied = standstill.silence > standstill.limit / 2 and standstill.share < 0.5
        blame = 2 if place.is_loading else 0 if place.is_collective else 1
        status = Status(place.text, blame, is_occupied, sum(self._loading) / len(self._loading))
        if self._peers and self._clock >= self._note_due:
            self._note_due = self._clock + standstill.limit / 8  # at half the limit it is overdue
            self._peers.publish(status)
        if slowdown:
            loading, rank = max((each.loading, n) for n, each in self._statuses(status).items())
            # Had the data halved the speed, it would take half of the time.
            share = f"{loading:.0%} of the time goes" if loading > 0.25 else "The time does not go"
            where = f" on rank {rank}" if self._peers and loading > 0.25 else ""
            self._announce("slowdown", f"{slowdown}\n{share} into waiting for data{where}.")
        elif standstill.share >= 1 and not self._is_hung and self._hang != "ignore":
            statuses = self._statuses(status)
            if not any(each.is_occupied for each in statuses.values()):
                alone = [f"The training thread is {place.text}"]
                self._on_hang(whereabouts(statuses) if self._peers else alone)
        return True

    def _take_steps(self) -> bool:
        steps, self._steps = self._steps, {}
        # Evaluations are often numbered by the epoch.
        trained = [(step, tag) for tag, step in list(steps.items()) if guess(tag) != "evaluation"]
        self._step, self._tag = max(trained, default=(self._step, self._tag))
        if steps and self._is_hung:
            self._is_hung, silence = False, duration(self._standstill.silence)
            self._announce(
                "recovered", f"Training continues at step {self._step}, after {silence}."
            )
        if steps:
            self._standstill.note_step()
            self._lingers = False
        return bool(steps)

    def _statuses(self, own: Status) -> dict[int, Status]:
        peers = self._peers
        return peers.statuses(self._standstill.limit / 2) | {peers.rank: own} if peers else {0: own}

    def _on_hang(self, lines: list[str]) -> None:
        self._is_hung, silence = True, duration(self._standstill.silence)
        usual = f" (usually {duration(self._pace.usual)})" if self._pace.usual else ""
        lines.insert(0, f"No training step for {silence}{usual}. The last was step {self._step}.")

        def tell() -> None:
            names = {thread.ident: thread.name for thread in threading.enumerate()}
            for ident, frame in sys._current_frames().items():
                stack = map(printable, "".join(traceback.format_stack(frame)).splitlines())
                if names.get(ident) != THREAD:
                    log.warning("Thread %r:\n%s", names.get(ident), "\n".join(stack))
            self._dispatcher.record(ending_entry("hung", " ".join(lines[:2])), self._step)
            self._announce("hang", "\n".join(lines + ["The job exits."] * (self._hang == "exit")))
            self._dispatcher.flush(waits_for_device=False)
            sys.stdout.flush()

        within(_ALERT_SECONDS, tell)
        if self._hang == "exit":
            if self._peers:  # a launcher kills all ranks once one exits, and another may be sending
                time.sleep(min(self._standstill.limit, _ALERT_SECONDS))
            for worker in multiprocessing.active_children():  # one that hangs would be left behind
                worker.kill()
            os._exit(124)  # as `timeout` does

    def _announce(self, kind: AlertKind, text: str) -> None:
        """Send an alert. Every rank logs it, and the first that has sinks calls them."""
        to_sinks = True
        if self._dispatcher.sinks and self._peers:
            votes = self._sync if kind == "crash" else None  # whose survivors may alert too
            to_sinks = votes.claim_alert() if votes else self._peers.claim(kind)
        self._dispatcher.announce(kind, self._tag, max(self._step, 0), text, to_sinks=to_sinks)


def _watch(reference: "weakref.ref[Liveness]", training: TrainingThread, interval: float) -> None:
    while True:
        before = time.monotonic()
        time.sleep(interval)
        seconds = min(time.monotonic() - before, 2 * interval)  # being suspended is no standstill
        if not ((liveness := reference()) and liveness.look(training, seconds)):
            return
        del liveness


@atexit.register
def _at_exit() -> None:
    error = worker_error()
    if isinstance(error, SystemExit):  # which is how `torch.multiprocessing.spawn` ends a crash
        error = error.__context__ if error.code else None
    else:
        error = error or uncaught_error()
    stack = list(traceback.walk_tb(error.__traceback__))[::-1] if error else []
    if error is None and (failure := failed_exit()):
        error, stack = failure[0].__context__ or failure[0], failure[1]
    for liveness in list(_current):
        _current.discard(liveness)
        if error is None and liveness not in _interrupted:
            liveness.note_end()
        elif error and not _is_verdict(error):
            liveness.note_exit(error, Place(stack))


def _is_verdict(error: BaseException) -> bool:
    return any(isinstance(each, TrainingHealthError) for each in (error, error.__cause__))


@cache
def _report_thread_crashes() -> None:
    """Have an exception that ends a training thread reported as a crash."""
    earlier_hook = threading.excepthook

    def report(ended: threading.ExceptHookArgs) -> None:
        earlier_hook(ended)
        error = ended.exc_value
        if not isinstance(error, Exception) or _is_verdict(error):
            return
        for liveness in [each for each in _current if each.thread is ended.thread]:
            _current.discard(liveness)
            liveness.note_exit(error, Place(list(traceback.walk_tb(ended.exc_traceback))[::-1]))

    threading.excepthook = report


def _after_fork() -> None:
    while _current:
        _current.pop().reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
