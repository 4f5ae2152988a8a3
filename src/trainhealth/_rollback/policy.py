"""When to try a rollback, how far to go, and at what learning rate: numbers in, decisions out.

There are no tensors, clocks or files here, and all ranks feed it the same numbers. Steps are the
guard's, and keep counting forward through a rollback. A snapshot goes by the step that it ends.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from .._rules.detection import known_fields
from .rate import RATE_JUMP, RATE_RISE, RateControl
from .trial import Contest, Trial, halfway, has_risen

#: By default the snapshots grow further apart, to this share of the run, within a bound.
_SPACING_SHARE, _MAX_SPACING = 0.03, 10
#: The oldest snapshot is about this many intervals old, and at most twice that.
_HORIZON = 16
#: Damage to the weights shows in the next loss at the earliest, and a rise starts unseen.
_LEAD_OF_FAILURE, _LEAD_OF_RISE = 1, 4
#: The steps that a divergence is given to heal. It gets them again as long as it halves each time.
_GRACE, _MAX_GRACES = 24, 8
#: The run has been well for a while after this share of its steps, within bounds.
_WELL_SHARE, _MIN_WELL, _MAX_WELL = 0.08, 200, 4000
#: The losses that make a level, and the most and the fewest that a trial compares.
_LEVEL_WINDOW, _TRIAL_WINDOW, _FEWEST_LOSSES = 8, 16, 4
#: After each trial in a row that was undone, the next waits so many times its cost in steps. The
#: first waits are short, since corrupt data may be over by then. The last bounds the steps lost.
_WAITS = 12, 60, 300
#: A loss that drops to this share of what it was at the last trial ends the wait.
_DROP = 0.25
#: New data has been learned after so many steps with a loss within this ratio of the old one, or
#: nearer to that than to the untrained model's.
_LEARNED_STEPS, _NEAR_OLD_LOSS = 72, 1.25
#: A short phase that keeps coming is a task. So many are rolled back, and later ones stay.
_MOST_ERASED_PHASES, _FIRST_LEARNED_STEPS = 2, 8
_MAX_SKIPPED = 64


class Incident(NamedTuple):
    """Trouble that began at the step `onset`, and was found at the end of the step `found`."""

    onset: int
    found: int
    #: False for values that are not finite, which need no trial.
    is_finite: bool
    #: Whether it began with a rise of the loss.
    rose: bool
    #: Whether the weights have just grown manyfold, so that a falling loss is no healing.
    blew_up: bool = False


@dataclass(frozen=True, slots=True)
class Attempt:
    """At the end of `step`, the run went back to the end of `to_step`. A stored format."""

    step: int
    to_step: int
    #: On the scheduled learning rate, from then on.
    factor: float
    #: What is to blame besides the weights: "data" if no update has been made since the last.
    suspect: Literal["data", "rate"] | None


@dataclass(slots=True)
class _Mark:
    """A snapshot, and the losses of its weights: those just before it, or else just after."""

    step: int
    losses: list[tuple[int, float]]
    #: The step at which the loss left this level, if that makes the snapshot worth keeping.
    upset: int | None = None
    trials: int = 0
    #: The steps since the upset at which the loss was that of a model which has learned its data.
    learned: int = 0
    #: Whether new data has been learned since. Then only NaN is a reason to go back to it.
    is_outdated: bool = False

    def is_before_a_phase(self) -> bool:
        """Whether its upset was other data: it has lost a trial, or the data is being learned."""
        return self.trials > 0 or self.learned > _FIRST_LEARNED_STEPS

    def level(self) -> float:
        return median(loss for _, loss in self.losses)

    def losses_before(self, step: float) -> list[float]:
        return [loss for when, loss in self.losses if when < step]


class RollbackPolicy:
    """Is told of each step, says which snapshots to take and to drop, and decides on trouble.

    With `adapts`, `every` is the least distance between snapshots, and grows with the run.
    """

    def __init__(self, every: int, attempts: int, lr_factor: float, *, adapts: bool) -> None:
        self._every, self._adapts = every, adapts
        self._max_attempts, self._lr_factor = attempts, lr_factor
        self.rate = RateControl()
        #: All that were kept, and those since the run was last well for a while.
        self.rollbacks = 0
        self.attempts: list[Attempt] = []
        self._steps = 0
        #: The step of the last rollback or raise, and how many whiles the next raise waits.
        self._changed_at, self._raise_delay = 0, 1
        self._has_raised = False
        self._has_updated = True
        self._first_loss: float | None = None
        #: The trials in a row that were undone, and the first step at which the next may begin.
        self._undone = self._next_trial = 0
        self._trial_level, self._next_trial_if_dropped = 0.0, 0
        #: Between the two levels of the trial that the last rollback has won.
        self._bar = math.inf
        self._was_high_at_once = False
        self._erased_phases = 0
        self.forget_snapshots()

    def forget_snapshots(self) -> None:
        self._marks: list[_Mark] = []
        self._skipped: deque[int] = deque(maxlen=_MAX_SKIPPED)
        self._losses: deque[tuple[int, float]] = deque(maxlen=_GRACE + _LEVEL_WINDOW)

    def note_step(self, step: int, loss: float | None, *, is_applied: bool) -> None:
        self._steps += 1
        self._has_updated |= is_applied
        if not is_applied:
            self._skipped.append(step)
        if loss is None or not math.isfinite(loss):
            return
        if not self._losses:
            self._was_high_at_once = loss > self._bar
        self._losses.append((step, loss))
        if is_applied and self._first_loss is None:
            self._first_loss = loss
        if is_applied and self._marks and len(self._marks[-1].losses) < _LEVEL_WINDOW:
            self._marks[-1].losses.append((step, loss))
        for mark in self._upset_marks() if is_applied else ():
            mark.learned += self._is_learned(mark, step)
            is_task = self._erased_phases >= _MOST_ERASED_PHASES and mark.is_before_a_phase()
            if is_task or mark.learned > _LEARNED_STEPS:  # which going back would now erase
                for earlier in self._marks[: self._marks.index(mark) + 1]:
                    earlier.upset, earlier.trials, earlier.is_outdated = None, 0, True

    def _is_learned(self, mark: _Mark, step: int) -> bool:
        """Whether the loss is that of a trained model, so that the new data is a real task.

        Garbage leaves it where it was before any training, and a constant takes it towards zero.
        """
        before, now = mark.losses_before(mark.upset or 0), self._level(step)
        if not before or now is None:
            return False
        old = median(before)
        return _DROP * old < now < max(_NEAR_OLD_LOSS * old, halfway(old, self._first_loss or old))

    def note_well(self, step: int) -> None:
        """Record a step without trouble. After enough, raise a lowered rate by one stage."""
        if self.rate.lift_ceiling(step, self._lr_factor):
            self._changed_at, self._has_raised = step, True
        well_for = step - self._changed_at
        if well_for < self._while:
            return
        self.attempts, self._has_raised = [], False
        if self.rate.backoff < 1 and well_for >= self._while * self._raise_delay:
            self.rate.backoff = min(1.0, self.rate.backoff / self._lr_factor)
            self._changed_at, self._has_raised = step, True

    @property
    def _while(self) -> float:
        return min(max(_WELL_SHARE * self._steps, _MIN_WELL), _MAX_WELL)

    # Snapshots.

    @property
    def snapshots(self) -> list[int]:
        """The steps of those to keep, oldest first."""
        return [mark.step for mark in self._marks]

    @property
    def _interval(self) -> float:
        spacing = _SPACING_SHARE * self._steps if self._adapts else 0
        return min(max(spacing, self._every), _MAX_SPACING * self._every)

    def wants_snapshot(self, step: int) -> bool:
        last = max([self._marks[-1].step, *(attempt.step for attempt in self.attempts[-1:])])
        return step - last >= self._interval

    def add_snapshot(self, step: int, capacity: int) -> None:
        """Add a snapshot, and thin the others so that their ages stay about geometric."""
        marks = self._marks
        for mark in marks:
            if mark.upset is not None and not mark.trials and step - mark.upset > 2 * self._while:
                mark.upset = None
        marks.append(_Mark(step, list(self._losses)[-_TRIAL_WINDOW:]))
        if len(marks) > capacity:
            ages = [step - mark.step + self._interval for mark in marks]
            free = [at for at, mark in enumerate(marks[:-1]) if mark.upset is None] or [0]
            gaps = {at: ages[at - 1] / ages[at + 1] for at in free if 0 < at < len(marks) - 2}
            is_stale = max(ages[0] / 2, ages[1]) > _HORIZON * self._interval and free[0] == 0
            del marks[free[0] if is_stale or not gaps else min(gaps, key=gaps.__getitem__)]

    def note_upset(self, onset: int) -> None:
        """Keep the snapshot from before the loss left its level, in case that did harm.

        Corrupt data that is easy to learn shows as a short spike, and as trouble only at its end.
        """
        marks = self._current_marks()
        before = [mark for mark in marks if mark.step < onset - _LEAD_OF_RISE]
        before = before or [mark for mark in marks[:1] if mark.step < onset]
        if before and before[-1].upset is None:
            before[-1].upset, before[-1].learned = onset, 0
            for mark in self._upset_marks()[1:-1]:
                mark.upset, mark.trials = None, 0

    def first_upset_step(self, onset: int) -> int:
        """Move `onset` back over the extreme steps before it, which the watchdog never saw."""
        while onset - 1 in self._skipped:
            onset -= 1
        return onset

    def _current_marks(self) -> list[_Mark]:
        return [mark for mark in self._marks if not mark.is_outdated]

    def _upset_marks(self) -> list[_Mark]:
        return [mark for mark in self._marks if mark.upset is not None]

    # Trials.

    def is_due(self, incident: Incident, step: int) -> bool:
        """Whether to act now. A finite loss is first given time to recover."""
        if not incident.is_finite:
            return True
        waited = step - incident.found
        if step < self._next_trial or (waited < _GRACE and not incident.blew_up):
            return False
        return waited >= (1 + _MAX_GRACES) * _GRACE or not self.is_healing(incident, step)

    def is_fresh(self, incident: Incident, step: int) -> bool:
        """Whether the latest losses may still be mostly from before the trouble."""
        return step - incident.found < _TRIAL_WINDOW

    def is_healing(self, incident: Incident, step: int) -> bool:
        """Whether the loss is back at its level, or has recently come half of the way."""
        marks = [mark for mark in self._marks if mark.losses_before(incident.onset)]
        now, earlier = self._level(step, since=incident.onset), self._level(step - _GRACE)
        if not marks or now is None:
            return False
        home = median(marks[-1].losses_before(incident.onset))
        if not has_risen(home, now):
            return True
        # A fall from 1e9 to 1e6 is no sign of coming home.
        is_near = now <= max(self._first_loss or home, home + abs(home)) and not incident.blew_up
        return is_near and earlier is not None and now - home <= (earlier - home) / 2

    def retrial(self, step: int) -> Incident | None:
        """The trouble of an undone trial, when it is time to see whether the data is as before."""
        tried = [mark for mark in self._marks if mark.trials and mark.upset is not None]
        if tried and self._has_dropped(step) and step >= self._next_trial_if_dropped:
            self._next_trial = min(self._next_trial, step)
        if not tried or step < self._next_trial:
            return None
        incident = Incident(tried[0].upset or 0, step - _GRACE, is_finite=True, rose=True)
        return None if self.is_healing(incident, step) else incident

    def plan_trial(self, onset: int, usable: Collection[int]) -> Trial:
        """Plan a trial of the snapshots from before an upset, newest first. It may be empty."""
        self._marks = [mark for mark in self._marks if mark.step in usable]
        self.note_upset(onset)
        now = [loss for step, loss in self._losses if step >= onset][-_TRIAL_WINDOW:]
        # One from after the onset may be half damaged, and still win.
        marks = sorted(self._upset_marks(), key=lambda mark: (mark.step >= onset, -mark.step))
        contests = [
            Contest.of(mark.step, mark.losses_before(mark.upset or 0), now) for mark in marks
        ]
        if (current := self._current_marks()) and current[0].step >= onset:
            # The loss rose with an edit or a new task, which left no earlier snapshot. Damage may
            # have followed, at any step since.
            known = (mark for mark in current if mark.losses)
            if best := min(known, key=_Mark.level, default=None):
                latest = now[-_FEWEST_LOSSES:]
                contests = [Contest.of(best.step, best.losses_before(math.inf), latest)]
        return Trial([contest for contest in contests if contest], onset)

    def note_undone(self, trial: Trial, step: int) -> None:
        """Put the next trial off, for longer each time, unless a drop of the loss prompted it."""
        counts = not (self._has_dropped(step) and self._undone)
        for mark in self._upset_marks():
            is_pointless = not (trial.cost or mark.trials)
            mark.trials = max(mark.trials + counts, 1)
            if mark.trials >= len(_WAITS) or is_pointless:
                mark.upset, mark.trials = None, 0
        if not trial.cost:  # the loss may have been between two levels
            self._next_trial = self._next_trial_if_dropped = step + _GRACE
        else:
            is_in_a_row = step - self._next_trial < _WAITS[-1] * trial.cost
            self._undone = self._undone + counts if is_in_a_row else 1
            self._next_trial = step + trial.cost * _WAITS[min(self._undone, len(_WAITS)) - 1]
            self._next_trial_if_dropped = step + trial.cost * _WAITS[0]
            self._trial_level = self._level(step) or 0.0

    def _has_dropped(self, step: int) -> bool:
        return 0 < (self._level(step) or 0) < _DROP * self._trial_level

    def _level(self, until: int, since: float = -math.inf) -> float | None:
        losses = [loss for step, loss in self._losses if since <= step <= until][-_LEVEL_WINDOW:]
        return median(losses) if losses else None

    # Going back.

    def was_undone_by_program(self, onset: int) -> bool:
        """Whether weights that had won a trial were bad again before their first update.

        Then the loop has changed them, as by a clamp, and would do so after each rollback.
        """
        return self._was_high_at_once and any(onset <= each.step + 1 for each in self.attempts[-1:])

    def has_rise_returned(self, onset: int) -> bool:
        """Whether weights that had won a trial have lost their level again, and soon."""
        return self._bar < math.inf and self._follows_rollback(onset)

    def _follows_rollback(self, onset: int) -> bool:
        return bool(self.attempts) and onset - self.attempts[-1].step < self._while / 2

    def target(self, incident: Incident, usable: Collection[int], winner: int | None) -> int | None:
        """The snapshot to restore: a trial's winner, or else the last before the onset.

        It is an earlier one if the trouble has returned, and None if the attempts are spent.
        """
        marks = [mark for mark in self._marks if mark.step in usable]
        current = [mark for mark in marks if not (incident.is_finite and mark.is_outdated)]
        steps = [mark.step for mark in current or marks]
        if not steps or len(self.attempts) >= self._max_attempts:
            return None
        lead = _LEAD_OF_RISE if incident.rose else _LEAD_OF_FAILURE
        limit = incident.onset - lead if winner is None else winner + 1
        if self._follows_rollback(incident.onset):
            limit = min(limit, self.attempts[-1].to_step)  # it lay in the state that was restored
        return max((step for step in steps if step < limit), default=steps[0])

    def note_rollback(
        self, incident: Incident, step: int, to_step: int, trial: Trial | None = None
    ) -> Attempt:
        """Record a rollback. Lowers the rate if trouble has returned or the schedule ran away."""
        has_returned = bool(self.attempts) or self._has_raised
        suspect: Literal["data", "rate"] | None = None
        if not self._has_updated:
            suspect = "data"
        elif has_returned:
            self.rate.backoff *= self._lr_factor
            self._raise_delay *= 4 if self._has_raised else 1
        ratio = RATE_RISE if has_returned and incident.rose else RATE_JUMP
        may_cap = not suspect and self._lr_factor < 1
        if may_cap and self.rate.cap_if_risen(step, incident.onset, ratio):
            suspect = "rate"
        if trial:
            erased = (mark for mark in self._upset_marks() if mark.step >= to_step)
            self._erased_phases += any(mark.is_before_a_phase() for mark in erased)
        kept = [mark for mark in self._marks if mark.step <= to_step]
        keeps_learning = not all(mark.is_outdated for mark in kept)
        self._marks = [
            _Mark(mark.step, mark.losses, is_outdated=mark.is_outdated and keeps_learning)
            for mark in kept
        ]
        self._losses.clear()
        self._bar = fmean(trial.levels) if trial else math.inf
        self._changed_at, self._has_raised, self._has_updated = step, False, False
        self._undone = self._next_trial = 0
        self.rollbacks += 1
        self.attempts.append(Attempt(step, to_step, self.rate.factor, suspect))
        return self.attempts[-1]

    # State.

    def state_dict(self) -> dict[str, Any]:
        """The policy's state as plain data, without the snapshots, which end with the process."""
        return {
            "rollbacks": self.rollbacks,
            "attempts": list(map(asdict, self.attempts)),
            "rate": asdict(self.rate),
            "steps": self._steps,
            "changed_at": self._changed_at,
            "caution": self._raise_delay,
            "has_raised": self._has_raised,
            "first_loss": self._first_loss,
            "trials": [self._undone, self._next_trial],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rate = RateControl(**known_fields(RateControl, state["rate"]))
        self.rate.history = list(self.rate.history)
        self.rollbacks = state["rollbacks"]
        self.attempts = [Attempt(**attempt) for attempt in state["attempts"]]
        self._steps, self._first_loss = state["steps"], state["first_loss"]
        self._changed_at, self._raise_delay = state["changed_at"], state["caution"]
        self._has_raised = state["has_raised"]
        self._undone, self._next_trial = state.get("trials", (0, 0))  # version 1 has none
        self.forget_snapshots()
