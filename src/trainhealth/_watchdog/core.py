"""The inside of a watchdog: values in, alerts and errors out, all on the caller's thread.

Hooks and sinks are called after the queue's lock is released, so they may call back.
"""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from .._alerts.alert import AlertKind
from .._alerts.dispatch import AlertDispatcher, AttachedWriter
from .._errors import DivergenceError, NonFiniteLossError, TrainingHealthError
from .._hooks import Handle, Hooks
from .._log import log
from .._rules import journal, wording
from .._rules.analyzer import Levels, RunAnalyzer, Summary
from .._rules.detection import BadStretch, Detection
from .._rules.detector import Detector
from .._rules.roles import DECIDING, Settings
from .._text import quoted
from .._values.transfer import PendingValue
from .distributed import RankSync, RankSyncError
from .liveness import Liveness
from .queue import Entry, UpdateQueue

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_TAGS_SHOWN = 20
#: More than a loop logs of one tag in a step. By then it has gone on to another model.
_MAX_VALUES_A_STEP = 128
_NO_WRITER_WITH_GROUP = (
    "A writer cannot feed a Watchdog that has a group: a writer often lives on rank 0 alone, and "
    "the other ranks would never vote. Instead call watchdog.update(loss, step) on every rank, and "
    "pass alerts=[writer.add_alert] where there is a writer."
)


@dataclass(slots=True)
class Stop:
    """The error that is about to be raised, for stop hooks to add what they know."""

    detection: Detection
    #: The analyzer's. A hook that has seen the weights may know a later one.
    resume_before_step: int | None
    #: Lines that take the place of the message's usual last one.
    advice: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    findings: list[Any] = field(default_factory=list)

    def as_error(self) -> TrainingHealthError:
        detection = replace(self.detection, resume_before_step=self.resume_before_step)
        error = _error_for(detection, "\n".join(self.advice))
        error.resume_before_step = self.resume_before_step
        error.checkpoint, error.findings = self.checkpoint, self.findings
        for finding in self.findings:
            error.add_note(str(finding))
        return error


@dataclass(slots=True)
class Trouble:
    """A divergence, a reward's collapse or a would-be stop, as trouble hooks see it."""

    core: "WatchdogCore"
    detection: Detection
    #: Whether an error follows, unless a hook sets `handled`.
    stops: bool
    #: False where going back would not help, or the run is not at stake: see `RunAnalyzer`.
    can_roll_back: bool
    #: For the alert: the last checkpoint from before the trouble.
    checkpoint: str | None = None
    handled: bool = False


class WatchdogCore:
    """A watchdog as the writer, the guard and the integrations use it. See `core_of`."""

    def __init__(
        self,
        settings: Settings,
        timeout: float | None,
        dispatcher: AlertDispatcher,
        liveness: Liveness,
    ) -> None:
        self.settings = settings
        self.dispatcher = dispatcher
        self.liveness = liveness
        self._timeout = timeout
        self._queue = UpdateQueue(settings)
        self._unjournaled: list[journal.JournalValue] = []
        #: The directories of the writers that have fed it.
        self._runs: set[str] = set()
        #: The process to warn if no value comes. A copy, as in a worker, is idle by nature.
        self.idle_in: int | None = os.getpid()
        self._stop_hooks: Hooks[Stop] = Hooks()
        self._trouble_hooks: Hooks[Trouble] = Hooks()
        #: Those of the guards that know of trouble which no value shows.
        self.doubted_tags: set[str] = set()
        #: Set by a guard that has said once that spikes are part of this run.
        self.expects_spikes = False
        #: A stop that a guard has put off until the end of its next step.
        self.postponed: Detection | None = None
        self._values_since_postponed = 0
        #: Set by a guard whose stop the loop has caught, and whose steps still fail.
        self.reminder: weakref.WeakMethod[Callable[[float | PendingValue], None]] | None = None

    @property
    def _analyzer(self) -> RunAnalyzer:
        return self._queue.states.analyzer

    def register_stop_hook(self, hook: Callable[[Stop], object]) -> Handle:
        """Have `hook` called before an error is made. A bound method is held weakly."""
        return self._stop_hooks.register(hook)

    def register_trouble_hook(self, hook: Callable[[Trouble], object]) -> Handle:
        """Have `hook` called before any alert or stop hook. It runs inside the caller's logging."""
        return self._trouble_hooks.register(hook)

    def postpone(self, stop: Detection) -> None:
        if self.postponed is None:
            self.postponed, self._values_since_postponed = stop, 0

    def raise_postponed(self) -> None:
        """Raise the stop that was waiting for a guard's next step, when none will come."""
        if self.postponed:
            self.stop(self.postponed)

    def remind(self, value: float | PendingValue) -> None:
        """Show a value of the loop's to the guard whose stop it has caught, if there is one."""
        if hook := self.reminder and self.reminder():
            hook(value)

    def levels(self) -> Levels:
        """The state for `roll_back`. A value that is still held is left out, so nothing waits."""
        with self._queue.lock:
            return self._analyzer.levels()

    def roll_back(self, levels: Levels, tag: str, to_step: int, step: int, text: str) -> None:
        """Go on after `step` as the run stood after `to_step`, and announce that."""
        with self._queue.lock:
            for tag_state in self._queue.states.values():
                tag_state.held = None
            self._analyzer.roll_back(levels)
        self.announce(Detection("rollback", tag, to_step, step, text, count=len(levels)))

    def accept_level(self, tag: str, onset: int, step: int, text: str) -> None:
        """Take the level since `onset` as normal from `step` on, and announce `text`, if any.

        To the journal that is a rollback which goes nowhere.
        """
        with self._queue.lock:
            self._analyzer.accept_level(onset)
        accepted = Detection("rollback", tag, step, step, text, rising_since=onset)
        self.record(accepted)
        if text:
            self._announce("recovered", accepted, text)

    def is_healthy(self, tags: Collection[str] | None = None) -> bool:
        """Whether no trouble is open or suspected in the training loss, or else in these tags."""
        with self._queue.lock:
            analyzer, states = self._analyzer, self._queue.states
            if tags is None:
                if self.postponed or self.doubted_tags:
                    return False
                deciding = (tag for tag in states if analyzer.role_of(tag) in DECIDING)
                tags = [tag for tag in deciding if states[tag].is_shared or not self.sync]
            detectors = (analyzer.detectors[tag] for tag in tags if tag in analyzer.detectors)
            return all(
                detector.is_calm or (detector.streak and analyzer.is_excused(detector.tag))
                for detector in detectors
            )

    def positions(self) -> dict[str, tuple[int, int]]:
        """By tag, its last step and the number of its values, of those that have been judged."""
        with self._queue.lock:
            return {
                tag: (detector.last_step, detector.seen)
                for tag, detector in self._analyzer.detectors.items()
            }

    def record_layer(
        self, name: str, first_step: int, step: int, *, movement: str = "", alert: str = ""
    ) -> None:
        """Say that a layer runs away, or without a `movement` that it does not. Never raises."""
        layer = Detection("layer", name, first_step, step, alert, movement=movement)
        if alert:
            self.announce(layer)
        else:
            self.record(layer)

    def record(self, detection: Detection) -> None:
        """Tell the analyzer, and write it into the journal."""
        with self._queue.lock:
            self._analyzer.observe_event(detection)
        self.dispatcher.record(journal.detection_entry(detection), detection.step)

    def announce(self, detection: Detection, text: str | None = None) -> None:
        """Record it, and alert."""
        self.record(detection)
        self._announce(detection.kind, detection, text or detection.message)

    @property
    def guarded_tags(self) -> set[str]:
        """The tags under which guards report their own steps. Each guard adds its own."""
        return self._analyzer.roles.guarded

    def note_skip(self) -> None:
        """Say that a step was kept from the model, which excuses the NaN that is logged for it."""
        with self._queue.lock:
            self._analyzer.observe_skip()

    def note_progress(self, step: int, skipped: int = 0) -> None:
        """Say that training is alive, at a step without a value. `skipped` is a guard's total."""
        self.liveness.note_progress(step)
        if skipped:
            self.dispatcher.record(journal.skipped_entry(skipped), step)

    def note_end(self) -> None:
        """Say that training is over, so that silence is no hang. A later step undoes that."""
        self.liveness.note_end()

    def note_nonfinite_end(
        self,
        tag: str,
        weight: str,
        last_step: int | None = None,
        closed: Iterable[AttachedWriter] = (),
    ) -> None:
        """Say that training has ended with a `weight` that is not finite, too late for an error."""
        detector = self.detector_of(tag)
        detection = detector.nonfinite_end(weight, max(last_step or detector.last_step, 0))
        entry = journal.stop_entry(detection, None, was_raised=False)
        self.dispatcher.record_last(entry, detection.step, closed)
        self._announce("nonfinite", detection, detection.message)
        self.dispatcher.flush()

    def is_excused(self, tag: str) -> bool:
        with self._queue.lock:
            return self._analyzer.is_excused(tag)

    def is_training_loss(self, tag: str) -> bool:
        """Whether its name, or the user, says that it is the whole of the loss."""
        roles = self._analyzer.roles
        return roles.is_watched(tag) and roles.named(tag) == "loss"

    def settle(self) -> None:
        self._judge(())

    def state_dict(self) -> dict[str, Any]:
        with self._queue.lock:
            return self._queue.states.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._queue.lock:
            self._queue.states.load_state_dict(state)

    @property
    def sync(self) -> RankSync | None:
        return self._queue.sync

    def attach(self, writer: AttachedWriter) -> None:
        if self.sync:
            raise ValueError(_NO_WRITER_WITH_GROUP)
        self.dispatcher.attach(writer)

    def join(self, group: "ProcessGroup") -> None:
        """Become what `group=` would have made of this watchdog."""
        if self.dispatcher.writers():
            raise ValueError(_NO_WRITER_WITH_GROUP)
        self._queue.sync = RankSync(group, self._timeout)
        self._queue.sync.failure_hooks.register(self._announce_failure)
        self.liveness.enlist(self._queue.sync)

    def watches(self, tag: str) -> bool:
        """Whether the tag's values are wanted. Ask of every tag: a name may tell of the run."""
        with self._queue.lock:
            if self._analyzer.roles.is_watched(tag):
                self.idle_in = None
            return self._analyzer.follows(tag)

    def feed(self, tag: str, value: float | PendingValue, step: int) -> None:
        """Judge a value that a writer has logged."""
        self.liveness.note_progress(step, tag)
        if self.dispatcher.has_newcomer:
            self._begin_log(tag, step)
        if self.reminder:
            self.remind(value)
        if self.postponed and tag == self.postponed.tag:
            self._values_since_postponed += 1
            if self._values_since_postponed > _MAX_VALUES_A_STEP:
                self.raise_postponed()
        if not (type(value) is float and self._queue.pass_over(tag, value, step)):
            self._judge([(tag, value, step)])

    def _begin_log(self, tag: str, step: int | None) -> None:
        self.dispatcher.has_newcomer = False
        self.dispatcher.record(journal.settings_entry(self.settings), step or 0)
        # The next trial of a sweep: another directory, and steps that begin again.
        earlier, self._runs = self._runs, {writer.run for writer in self.dispatcher.writers()}
        with self._queue.lock:
            states = self._queue.states
            goes_back = step is not None and tag in states and step < states[tag].step
            if earlier and earlier.isdisjoint(self._runs) and goes_back and not self.sync:
                states.reset()

    def update(
        self,
        tag: str,
        value: float | PendingValue,
        step: int | None,
        metrics: Mapping[str, float | PendingValue] | None = None,
    ) -> None:
        """Judge a value that is in no log. Whatever its role, a streak of it stops the run.

        `metrics` are of the same step, and are judged first, as by `add_metric`.
        """
        self.idle_in = None
        roles = self._analyzer.roles
        entries: list[Entry] = [
            (name, metric, step)
            for name, metric in (metrics or {}).items()
            if name in roles.metrics or self._accept_metric(name)
        ]
        if tag not in roles.updated:
            with self._queue.lock:
                roles.add_updated(tag)
        entries.append((tag, value, step))
        self._feed_unlogged(entries)

    def add_metric(
        self, tag: str, value: float | PendingValue, step: int, *, stops: bool = False
    ) -> None:
        """Judge what a framework knows beside the loss. That is no collective, and never raises.

        With `stops`, for the gradient norm, it is both: lasting bad gradients stop the run.
        """
        roles = self._analyzer.roles
        if tag in roles.metrics or self._accept_metric(tag):
            if stops:
                roles.decisive.add(tag)
            self._feed_unlogged([(tag, value, step)])

    def _accept_metric(self, tag: str) -> bool:
        with self._queue.lock:
            roles = self._analyzer.roles
            if is_wanted := tag not in roles.updated and self._analyzer.follows(tag):
                roles.metrics.add(tag)
            return is_wanted

    def _feed_unlogged(self, entries: Sequence[Entry]) -> None:
        if self.dispatcher.has_newcomer:
            self._begin_log(entries[-1][0], entries[-1][2])
        with self._queue.lock:
            for tag, _, _ in entries:
                self._queue.states[tag].journal = self._unjournaled
            tag, _, step = entries[-1]
            step = self._queue.states[tag].step + 1 if step is None else step
        self.liveness.note_progress(step, tag)
        self._judge(entries)

    def _write_journal(self) -> None:
        with self._queue.lock:
            values = self._unjournaled.copy()
            del self._unjournaled[: len(values)]
        for writer in self.dispatcher.writers():
            writer.add_values(values, self._analyzer.roles)

    def warn_if_idle(self, tags_seen: Iterable[str]) -> None:
        if self.idle_in == os.getpid() and (tags := list(islice(tags_seen, _TAGS_SHOWN + 1))):
            self.idle_in = None
            log.warning(
                "The watchdog is watching nothing: tags=%r matched no scalar. Tags seen: %s%s.",
                list(self.settings.tags),
                ", ".join(map(quoted, tags[:_TAGS_SHOWN])),
                " and more" if len(tags) > _TAGS_SHOWN else "",
            )

    def detector_of(self, tag: str) -> Detector:
        """The tag's detector, until `load_state_dict` replaces it."""
        with self._queue.lock:
            return self._queue.states[tag].analyzer.detector_of(tag)

    def reward_detector(self) -> Detector | None:
        """The detector of the run's reward, if any. Its onsets say which checkpoint to keep."""
        with self._queue.lock:
            return self._analyzer.reward

    def summary(self) -> Summary:
        """How the run is doing, by the values that have been judged."""
        stretches = self._bad_stretches()
        with self._queue.lock:
            return self._analyzer.summary(stretches)

    def _bad_stretches(self) -> list[BadStretch]:
        # What one rank's writer knows stays out of a verdict that must be the same on all.
        writers = [] if self.sync else self.dispatcher.writers()
        return [stretch for writer in writers for stretch in writer.bad_stretches()]

    def _announce_failure(self, failure: RankSyncError) -> None:
        kind, tag, step = failure.kind, failure.tag, failure.step
        self.dispatcher.announce(kind, tag, step, str(failure), to_sinks=failure.calls_sinks)
        self.dispatcher.flush()

    def _judge(self, entries: Sequence[Entry]) -> None:
        try:
            detections = self._queue.work(entries)
        except RankSyncError as failure:
            self._announce_failure(failure)
            raise TrainingHealthError(str(failure)) from failure.__cause__
        if self._unjournaled:
            self._write_journal()
        if detections:
            self._deliver(detections)

    def _deliver(self, detections: list[Detection]) -> None:
        fatal = []
        for detection in detections:
            if detection.kind == "spike" and self.expects_spikes:
                continue
            stretches = self._bad_stretches() if detection.kind == "stopped" else ()
            with self._queue.lock:
                analyzer = self._analyzer
                detection = analyzer.trace(detection, stretches)
                trouble = Trouble(
                    self, detection, analyzer.stops_on(detection), analyzer.is_at_stake(detection)
                )
            if detection.kind in ("stopped", "divergence") or (
                detection.kind == "collapse" and detection.cause == "reward"
            ):
                self._trouble_hooks(trouble)
            if detection.is_excused:
                log.warning("%s", detection.message)
            elif detection.kind != "stopped" and not detection.is_muted:
                text = wording.alert_text(detection, trouble.checkpoint, handled=trouble.handled)
                self.announce(detection, text)
            if trouble.stops and not trouble.handled:
                fatal.append(detection)
        if fatal:
            self.stop(*sorted(fatal, key=lambda detection: detection.kind != "stopped"))

    def stop(self, detection: Detection, *others: Detection) -> NoReturn:
        """Raise the error for a detection, once its reason is on disk. All ranks must do so."""
        self.postponed = None
        stop = Stop(detection, detection.resume_before_step)
        self._stop_hooks(stop)
        detection = replace(detection, resume_before_step=stop.resume_before_step)
        error = stop.as_error()
        for other in others:
            error.add_note(f"Also: {other.message}")
        self.dispatcher.record(journal.stop_entry(detection, stop.checkpoint), detection.step)
        self._announce("stopped", detection, str(error))
        self.dispatcher.flush()
        if self.sync:
            self.sync.barrier()
        raise error

    def _announce(self, kind: AlertKind, detection: Detection, text: str) -> None:
        calls_sinks = not self.sync or self.sync.calls_sinks
        self.dispatcher.announce(
            kind, detection.tag, detection.step_for(kind), text, to_sinks=calls_sinks
        )


def _error_for(detection: Detection, advice: str) -> TrainingHealthError:
    """The error to raise for a detection. `advice` replaces the message's usual last line."""
    tag, first_step, step = detection.tag, detection.first_step, detection.step
    is_divergence = detection.cause == "divergence"
    usual = wording.resume_advice(detection)
    if is_divergence:
        usual += ", with a lower learning rate."
    else:
        usual += "; trainhealth.protect can name the sample or module."
    message = "\n".join([detection.message, *wording.facts(detection), advice or usual])
    if is_divergence:
        return DivergenceError(message, tag=tag, first_step=first_step, step=step)
    return NonFiniteLossError(
        message,
        tag=tag,
        first_step=first_step,
        step=step,
        count=detection.count,
        ranks=detection.ranks,
    )
