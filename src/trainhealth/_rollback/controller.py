"""The part of a `StepMonitor` that takes snapshots, holds trials and rolls back.

The watchdog may find trouble inside any logging call, on one rank alone. That only opens a case.
All ranks act at the end of a step, once they have heard of it through a vote that travels with the
step's figures, so a healthy step has no collective of its own here.

In a trial the earlier weights are only lent: from the first pass of a step to its check. Between
steps the model is as it would be without a trial, for an evaluation, an EMA or a checkpoint.
"""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from .._events.encode import PLAIN
from .._fs import local_path
from .._hooks import Handle
from .._log import log
from .._model.hooks import hidden_from_copies
from .._model.modules import walk
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._model.weights import WeightHistory
from .._rules.analyzer import Levels
from .._rules.detection import Detection
from .._text import counted
from .._values.tensors import explain
from .._watchdog.core import Stop, Trouble, WatchdogCore
from .._writer.watchdog_link import WatchdogLink
from . import wording
from .edits import EditWatcher, looks_edited, looks_reloaded, sampled, shrunk
from .policy import Attempt, Incident, RollbackPolicy
from .rate import LoweredRates, RateControl
from .settings import Rollback
from .snapshots import Loan, Snapshot, Snapshots
from .storage import Copies, Directory, HostMemory, Storage, processes_on_host
from .trial import Trial

_EVERY_IN_MEMORY, _EVERY_ON_DISK = 25, 100
_MOST_SNAPSHOTS, _FEWEST_SNAPSHOTS = 6, 3
#: The age that is assumed of trouble whose tag's steps do not count forward.
_UNKNOWN_AGE = 50
#: No load, reset or pruning multiplies the weights' norm by so much.
_LARGEST_EDIT = 5.0
#: A weight decay that is raised so much explains weights that shrink.
_DECAY_RISE = 2
#: A rise that begins up to so many steps after an edit is put down to it.
_AFTER_EDIT = 10
#: For so many steps after a divergence is found, the weights are checked for a blow-up.
_BLOW_UP_STEPS = 24
_CHARTS = ("rollback/count", "rollback/rate_factor")


class Learned(Protocol):
    """What the guard has learned from the steps, which goes back with them."""

    @property
    def largest_gradient(self) -> float: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Votes(NamedTuple):
    """What a rank has to tell the others, or the sum over all of them."""

    is_open: float = 0
    is_due: float = 0
    has_edit: float = 0
    #: Whether the step was meant to be computed with a snapshot's weights, and was not.
    has_missed_loan: float = 0


class _Case(NamedTuple):
    """Open trouble: the watchdog's detection, if it is no retrial, and the policy's view of it."""

    detection: Detection | None
    incident: Incident

    def _mildness(self) -> tuple[bool, bool]:
        return not self.detection, self.incident.is_finite

    def merged(self, other: "_Case") -> "_Case":
        """Combine two cases into the graver one, with the earlier onset of the detected ones."""
        graver, lesser = sorted((self, other), key=_Case._mildness)
        if not lesser.detection:
            return graver
        onset = min(self.incident.onset, other.incident.onset)
        rose = self.incident.rose or other.incident.rose
        return graver._replace(incident=graver.incident._replace(onset=onset, rose=rose))


@dataclass(slots=True)
class _Saved:
    """A snapshot, and what the guard itself had learned by then."""

    snapshot: Snapshot
    levels: Levels
    #: By tag, its last step and how many values it had.
    positions: dict[str, tuple[int, int]]
    learned: dict[str, Any]
    weight_decays: list[float]


class RollbackController:
    """Does what the `RollbackPolicy` decides. Collective, and raises if snapshots cannot fit.

    Args:
        tags: Those that count the guard's own steps, the loss's first.
    """

    def __init__(
        self,
        settings: Rollback,
        model: nn.Module,
        stepper: Stepper,
        ranks: Ranks,
        core: WatchdogCore,
        *,
        tags: Sequence[str],
        learned: Learned,
        history: WeightHistory,
    ) -> None:
        self._settings, self._model, self._stepper = settings, model, stepper
        self._ranks, self._core = ranks, core
        self._tags, self._learned, self._history = tags, learned, history
        directory = settings.directory and local_path(settings.directory)
        self._storage: Storage = Directory(directory) if directory else HostMemory()
        every = settings.every or (_EVERY_ON_DISK if directory else _EVERY_IN_MEMORY)
        self.policy = RollbackPolicy(
            every, settings.attempts, float(settings.lr_factor), adapts=settings.every is None
        )
        self._rates = LoweredRates()
        self._snapshots = Snapshots(
            model, stepper, settings.also, self._storage, self._rates.group_state
        )
        self._capacity = self._count_that_fits()
        self._trial: Trial | None = None
        self._loan: Loan | None = None
        self._is_lent_early = self._looks_edited = False
        self._spare: Copies | None = None
        #: During a trial: the hooks that end a loan before anybody saves the model.
        self._state_hooks: Handle | None = None
        #: The steps that trials have cost.
        self.trial_steps = 0
        self._first_weights: dict[Any, torch.Tensor] = {}
        self._charted = 0, 1.0
        self._has_failed_to_keep = False
        self.restart_after(-1)

    def restart_after(self, step: int) -> None:
        """Forget all snapshots and trouble, because the weights have been replaced."""
        self._end_trial()
        self._step = self._began_after = step
        self._saved: dict[int, _Saved] = {}
        self._edits = EditWatcher(self._model)
        self._edited_at: int | None = None
        self._case: _Case | None = None
        #: A case of a finite loss that has just been opened.
        self._unexamined: _Case | None = None
        self._is_due = False

    def remove(self) -> None:
        self._rates.end()
        self.restart_after(self._step)
        self._storage.close()

    def _count_that_fits(self) -> int:
        each, shared = self._snapshots.sizes()
        room = self._storage.room() / processes_on_host(self._ranks)
        # One more is on its way before the one that it replaces goes, or holds a trial's weights.
        count = int(min((room - shared) / max(each, 1), _MOST_SNAPSHOTS + 1)) - 1
        if (count := min(self._ranks.share(count))) < _FEWEST_SNAPSHOTS:
            self._storage.close()
            needed = shared + each * (_FEWEST_SNAPSHOTS + 1)
            raise ValueError(wording.no_room(self._storage, each, needed, room))
        return count

    @property
    def has_case(self) -> bool:
        return self._case is not None and self._case.detection is not None

    @property
    def is_trying(self) -> bool:
        """Whether the step in progress is one of a trial's, and must make no update."""
        return self._trial is not None and self._trial.snapshot is not None

    # A step.

    def lend(self, *, early: bool = False) -> None:
        """Put a trial's earlier weights into the model.

        Before a step's first pass, or `early`, after the last step, where no pass is seen.
        """
        try:
            self._look_for_edit()
            if self._trial and self._trial.snapshot is not None and not self._loan:
                snapshot = self._saved[self._trial.snapshot].snapshot
                self._loan, self._is_lent_early = self._snapshots.lend(snapshot, self._spare), early
        except (OSError, MemoryError, RuntimeError) as error:
            self._warn_of_failure(error)

    def _look_for_edit(self) -> None:
        """Compare the weights with those from before new trouble, once.

        That is done before a pass, where a loop has just applied its mask. It is done soon, because
        training on corrupt data may turn a weight as far as a reset does.
        """
        case, self._unexamined = self._unexamined, None
        if case and (saved := self._saved_before(case.incident.onset)):
            now, then = self._snapshots.weights(), self._snapshots.read(saved.snapshot)
            self._looks_edited = (
                self.policy.was_undone_by_program(case.incident.onset)
                or looks_edited(now, then, is_recent=case.detection is not None)
                or looks_reloaded(now, then, self._first_weights)
            )

    def _looks_constrained(self, onset: int) -> bool:
        """Whether the program is shrinking the weights, and would do so after a rollback too.

        It may be seen to, or to have raised its weight decay. A decay that it adds to the gradient
        shows only once a rollback has not helped. A rate that is too high makes weights grow.
        """
        saved = self._saved_before(onset)
        if not (saved and saved.snapshot.exists() and saved.snapshot.is_intact()):
            return False
        has_shrunk = shrunk(self._snapshots.weights(), self._snapshots.read(saved.snapshot))
        smaller = [weight for weight, is_smaller in has_shrunk.items() if is_smaller]
        decays = zip(self._weight_decays(), saved.weight_decays, strict=False)
        return (
            any(map(self._edits.is_held_down, smaller))
            or (bool(smaller) and any(now > _DECAY_RISE * then for now, then in decays))
            or (self.policy.has_rise_returned(onset) and 2 * len(smaller) > len(has_shrunk))
        )

    def _saved_before(self, onset: int) -> _Saved | None:
        steps = (step for step in reversed(self._saved) if step < onset)
        return next(map(self._saved.get, steps), None)

    def _weight_decays(self) -> list[float]:
        return [float(group.get("weight_decay") or 0) for group in self._stepper.param_groups]

    def give_back(self, *_: object) -> None:
        loan, self._loan = self._loan, None
        if loan:
            keeps_edits = self._is_lent_early and self._edits.has_rare_write()
            loan.give_back(self._snapshots.weights(), keeps_edits=keeps_edits)
            self._spare = loan.present

    def votes(self) -> Votes:
        """End any loan, and return what this rank has to tell the others."""
        has_missed_loan = self.is_trying and not self._loan
        self.give_back()
        has_edit, self._looks_edited = self._edits.has_edit() or self._looks_edited, False
        return Votes(self.has_case, self._is_due, has_edit, has_missed_loan)

    def before_update(self, optimizer: Optimizer) -> None:
        """Take the first snapshot if there is none, and lower the rate for this update."""
        if not self.policy.snapshots:  # only now: weights may be loaded or moved after set-up
            self._first_weights = self._first_weights or sampled(self._snapshots.weights())
            self._take_snapshot()
        if self.has_case:
            self._edits.look_for_shrinking()
        self._rates.end()
        self._note_rate()
        self._rates.begin(optimizer, self.policy.rate.factor)

    def after_update(self) -> None:
        self._rates.end()
        # In trouble the snapshots matter most, and an edit that changes nothing must not drop them.
        is_calm = self._core.detector_of(self._tags[0]).is_calm
        self._edits.note_update(measures_all=self.has_case or not is_calm)

    def _note_rate(self) -> None:
        """Tell the policy the scheduled rate. One that is on a GPU is not read."""
        rates = (group.get("lr") for group in self._stepper.param_groups)
        known = [
            float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True)
        ]
        self.policy.rate.schedule(self._step + 1, max(known, default=0.0))

    def end_step(
        self, number: int, outcome: str | None, loss: float | None, votes: Votes
    ) -> Attempt | None:
        """Act on a finished step, and return any rollback. Collective, and may raise."""
        policy, is_applied = self.policy, outcome == "applied"
        self._rates.end()
        if not is_applied:
            self._note_rate()
        self._step = number
        self.trial_steps += outcome == "trial"
        if outcome in ("applied", "spike", "failed"):
            policy.note_step(number, loss, is_applied=is_applied)
        if votes.has_edit and outcome in ("applied", "spike", "trial"):
            self._honour_edit()
        self._note_upset(outcome)
        self._is_due = self._has_due_case()
        if votes.is_due if self._ranks.groups else self._is_due:
            return self._act()
        if self._trial:
            tells = outcome in ("trial", "applied", "spike") and not votes.has_missed_loan
            self._trial.note_step(loss if tells else None)
            return self._conclude(self._trial) if self._trial.is_over else None
        if not (votes.is_open if self._ranks.groups else self.has_case):
            policy.note_well(number)
            self._chart()
        if is_applied and policy.snapshots and policy.wants_snapshot(number):
            self._take_snapshot()
        return None

    def finish(self, failure: Detection | None) -> Attempt | None:
        """Repair a run that would end in `failure`, with no trial. Collective."""
        self._end_trial()
        if failure:
            self._open(failure, failure.onset)
        if self._case and self._case.incident.is_finite:
            self._case = None
        return self._act()

    # Snapshots.

    def _take_snapshot(self) -> None:
        """Take a snapshot, or open a case if the state is corrupt. All ranks list the same."""
        state, step, core = self._snapshots.state(), self._step, self._core
        flaw = self._snapshots.flaw_of(state, self._learned.largest_gradient)
        self.policy.add_snapshot(step, self._capacity)
        dropped = [self._saved.pop(each) for each in self._saved.keys() - self.policy.snapshots]
        if flaw:
            tag, text = self._tags[0], f"{flaw} after step {step}."
            last_finite = core.detector_of(tag).last_finite
            self._open(
                Detection("stopped", tag, step, step, text, last_finite=last_finite), step + 1
            )
            return
        try:
            snapshot = self._snapshots.take(state, dropped[0].snapshot if dropped else None)
        except (OSError, MemoryError, RuntimeError) as error:
            self._warn_of_failure(error)
            return
        self._saved[step] = _Saved(
            snapshot,
            core.levels(),
            core.positions(),
            self._learned.state_dict(),
            self._weight_decays(),
        )

    def _warn_of_failure(self, error: Exception) -> None:
        if not self._has_failed_to_keep:
            self._has_failed_to_keep = True
            log.warning(
                "The snapshot of step %d could not be kept in %s because %s. Training goes on, and "
                "a rollback uses those that there are.",
                self._step,
                self._storage.place,
                explain(error),
            )

    def _honour_edit(self) -> None:
        """Start over from the weights that the program has made, if they are sound. Collective."""
        flaw = self._snapshots.flaw_of(self._snapshots.state(), self._learned.largest_gradient)
        is_damage = flaw or self._history.has_grown(_LARGEST_EDIT)
        self._edits.note_update()
        if not self._ranks.poll(bool(is_damage)):
            self._begin_anew()

    def _begin_anew(self) -> None:
        self._end_trial()
        self.policy.forget_snapshots()
        self.policy.rate = RateControl()  # what was too high before may suit these weights
        self._saved, self._edited_at = {}, self._step
        self._take_snapshot()

    def _usable(self) -> set[int]:
        """The steps of the snapshots that all ranks still have. Collective."""
        kept = {step: saved for step, saved in self._saved.items() if saved.snapshot.exists()}
        if lost := len(self._saved) - len(kept):
            place = self._storage.place
            log.warning("Rollback has lost %s, deleted from %s.", counted(lost, "snapshot"), place)
        self._saved = kept
        return set.intersection(*self._ranks.share(set(kept)))

    def _drop_if_damaged(self, step: int) -> bool:
        """Drop a snapshot that is damaged here, and say if it is on any rank. Collective."""
        if not (is_intact := self._saved[step].snapshot.is_intact()):
            log.warning("The snapshot of step %d is damaged, so an older one is used.", step)
            del self._saved[step]
        return bool(self._ranks.poll(not is_intact))

    # Trouble.

    def on_trouble(self, trouble: Trouble) -> None:
        detection = trouble.detection
        has_losses = self._core.detector_of(self._tags[0]).seen  # which a trial needs
        if trouble.can_roll_back and self._saved and (detection.kind == "stopped" or has_losses):
            trouble.handled = True
            self._open(detection, self._onset_of(detection))
            if detection.kind == "stopped":
                self._core.postpone(detection)

    def _open(self, detection: Detection, onset: int) -> None:
        is_finite = detection.kind == "divergence"
        rose = is_finite or detection.rising_since is not None
        case = _Case(detection, Incident(onset, self._step + 1, is_finite, rose))
        if is_finite and not self.has_case:
            self._unexamined = case
        self._case = self._case.merged(case) if self._case else case

    def _onset_of(self, detection: Detection) -> int:
        """Convert a detection's onset to the guard's steps. A user's tag may count tokens."""
        tag, now = detection.tag, self._step + 1
        if tag in self._tags:
            return self.policy.first_upset_step(detection.onset)
        last_step, seen = self._core.positions()[tag]
        for step, saved in reversed(self._saved.items()):
            then, seen_then = saved.positions.get(tag, (last_step, 0))
            if then < detection.onset <= last_step and seen_then < seen:
                share = (last_step - detection.onset) / (last_step - then) + 1 / (seen - seen_then)
                return now - round(share * (now - step))
        return now - _UNKNOWN_AGE

    def _note_upset(self, outcome: str | None) -> None:
        step, tag = self._step, self._tags[0]
        since = self._core.detector_of(tag).trouble_since
        if since is not None or outcome == "spike":
            self.policy.note_upset(step if since is None else since)
        # The watchdog sees no skipped spike, and would take some 20 steps to find this.
        if outcome == "spike" and not self.has_case and (growth := self._history.growth()):
            text = f"Step {step} was extreme. {growth}"
            self._open(Detection("divergence", tag, step, step, text, cause="divergence"), step)

    def _has_due_case(self) -> bool:
        policy, step = self.policy, self._step
        if not self._case and not self._trial and (incident := policy.retrial(step)):
            self._case = self._unexamined = _Case(None, incident)
        if self._case is None:
            return False
        detection, incident = self._case
        if not incident.is_finite:
            return True
        if self._trial:
            return False
        if detection and not incident.blew_up:
            if step - incident.found < _BLOW_UP_STEPS and self._history.growth():
                self._case = _Case(detection, incident := incident._replace(blew_up=True))
            elif not self._core.detector_of(detection.tag).divergence:
                self._case = None
                return False
        elif detection and policy.is_healing(incident, step):
            self._case = None
            return False
        return policy.is_due(incident, step)

    def _act(self) -> Attempt | None:
        """Begin a trial if the loss is finite, or else roll back. Collective."""
        cases = [case for case in self._ranks.share(self._case) if case]
        self._is_due = False
        if not cases:  # it has healed while the vote was on its way
            return None
        case = self._case = functools.reduce(_Case.merged, cases)
        self._end_trial()
        if not case.incident.is_finite:
            if self._ranks.poll(self._edits.has_edit()):
                self._honour_edit()
            return self._roll_back(case, None)
        if self._ranks.poll(self._looks_constrained(case.incident.onset)):
            self._honour_edit()
        trial = self._plan_trial(case.incident.onset)
        if trial.is_over:
            return (
                None if self.policy.is_fresh(case.incident, self._step) else self._conclude(trial)
            )
        modules = (each for each in walk(self._model) if hasattr(each, "_state_dict_pre_hooks"))
        hooks = [module.register_state_dict_pre_hook(self.give_back) for module in modules]
        self._trial, self._state_hooks = trial, hidden_from_copies(hooks)
        return None

    def _plan_trial(self, onset: int) -> Trial:
        while True:
            trial = self._ranks.share(self.policy.plan_trial(onset, self._usable()))[0]
            if not any(map(self._drop_if_damaged, trial.snapshots)):
                return trial

    def _conclude(self, trial: Trial) -> Attempt | None:
        """Keep the rollback if a snapshot has won, or else accept the new level. Collective."""
        self._end_trial()
        case = self._case
        assert case
        if trial.winner is not None:
            return self._roll_back(case, trial)
        self.policy.note_undone(trial, self._step)
        self._case = None
        if case.detection and trial.has_healed:  # which the watchdog will say, unless it returns
            self._case = case._replace(incident=case.incident._replace(found=self._step))
        elif case.detection and trial.onset > self._began_after:  # or nothing could be tried
            is_edited = self._edited_at is not None and trial.onset <= self._edited_at + _AFTER_EDIT
            text = "" if case.detection.is_muted else wording.accepted(trial, is_edited=is_edited)
            self._core.accept_level(case.detection.tag, trial.onset, self._step, text)
        return None

    def _end_trial(self) -> None:
        self.give_back()
        if self._state_hooks:
            self._state_hooks.remove()
        self._trial = self._state_hooks = self._spare = None

    def _roll_back(self, case: _Case, trial: Trial | None) -> Attempt:
        policy, incident, step = self.policy, case.incident, self._step
        detection = case.detection or wording.lasting_rise(self._tags[0], incident.onset, step)
        self._case = self._core.postponed = None
        while True:
            to_step = policy.target(incident, self._usable(), trial.winner if trial else None)
            if to_step is None:
                self._core.stop(detection)
            if not self._drop_if_damaged(to_step):
                break
        attempt = policy.note_rollback(incident, step, to_step, trial)
        self._saved = {each: saved for each, saved in self._saved.items() if each <= to_step}
        saved = self._saved[to_step]
        left = self._snapshots.restore(saved.snapshot)
        self._edits.note_update()
        self._learned.load_state_dict(saved.learned)
        text = wording.rolled_back(policy, self._settings.attempts, detection, trial, left)
        self._core.roll_back(saved.levels, detection.tag, to_step, step, text)
        self._chart()
        return attempt

    def tell_story(self, stop: Stop) -> list[str]:
        """Lines for the error that ends the run: what was tried, and what next."""
        if not (attempts := self.policy.attempts):
            return []
        # Later checkpoints may be from a stretch that was rolled back.
        stop.resume_before_step = max(min(each.to_step for each in attempts) + 1, 0) or None
        advice = f"Resume from a checkpoint before step {stop.resume_before_step}."
        return [*wording.story(attempts), *([advice] if stop.resume_before_step else [])]

    def _chart(self) -> None:
        """Log the count and the factor: two points for each change, which make a stair."""
        now = self.policy.rollbacks, self.policy.rate.factor
        if now[0] == self._charted[0] and 0.9 < now[1] / self._charted[1] < 1.1:
            return
        writers = self._core.dispatcher.writers()
        for recorder in {link.recorder for link in writers if isinstance(link, WatchdogLink)}:
            for step, values in ((self._step - 1, self._charted), (self._step, now)):
                for tag, value in zip(_CHARTS, values, strict=True):
                    recorder.scalar(tag, PLAIN, None, float(value), step, time.time())
        self._charted = now

    # State.

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict() | {"trial_steps": self.trial_steps}

    def load_state_dict(self, state: Mapping[str, Any] | None, last_step: int) -> None:
        """Continue from `state`, which is None for a run that had no rollback."""
        state = state or RollbackPolicy(1, 1, 1, adapts=False).state_dict()
        self.policy.load_state_dict(state)
        self.trial_steps = state.get("trial_steps", 0)  # version 1 has none
        self._charted = self.policy.rollbacks, self.policy.rate.factor
        self.restart_after(last_step)
