"""When to roll back, how far, and at what learning rate: numbers in, decisions out.

There are no tensors, clocks or files here, and all ranks feed it the same numbers. Steps are the
guard's, and keep counting forward through a rollback.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal, NamedTuple, TypeAlias

#: What a rollback is meant to cure, besides damaged weights.
Suspect: TypeAlias = Literal["data", "rate"] | None

# The learning rate.


_RATES_KEPT = 512
#: A warm-up never takes the rate so far above the highest in the first half of the run.
_RATE_JUMP = 5.0
_RATE_RISE = 1.2
#: A fall by more than this in one step is the end of a glitch, rather than a decay.
_SUDDEN_FALL = 0.98
_MIN_CEILING_WAIT = 1000


@dataclass(slots=True)
class RateControl:
    """Gives the factor on the scheduled learning rate. The fields are a stored format.

    It is made of two parts. `backoff` is the plain lowering. The `ceiling` is for a schedule that
    has itself run away, where halving would use up the attempts long before it helped: it scales
    the schedule's highest rate down to one at which the run was well, and so keeps its decay.
    """

    backoff: float = 1.0
    ceiling: float | None = None
    ceiling_since: int = 0
    #: The median rate of the run when the ceiling was set.
    usual: float = 0.0
    #: The highest scheduled rate under this ceiling, and the latest.
    peak: float = 0.0
    latest: float = 0.0
    #: Steps and their scheduled rates, evenly spread over the run.
    history: list[list[float]] = field(default_factory=list)
    stride: int = 1
    #: The last step at which the rate fell as far as it does when a glitch ends.
    dropped_at: int | None = None

    def schedule(self, step: int, rate: float) -> None:
        if _RATE_JUMP * rate < self.latest:
            self.dropped_at = step
        if rate < _SUDDEN_FALL * self.latest:
            self.peak *= rate / self.latest
            if self.ceiling and rate < min(self.latest / 2, _RATE_JUMP * self.usual):
                self.ceiling = None
        self.peak, self.latest = max(self.peak, rate), rate
        if not self.history or step >= self.history[-1][0] + self.stride:
            self.history.append([step, rate])
            if len(self.history) > _RATES_KEPT:
                self.history, self.stride = self.history[::2], 2 * self.stride

    @property
    def factor(self) -> float:
        is_capped = self.ceiling is not None and self.peak > self.ceiling
        return self.backoff * (self.ceiling / self.peak if self.ceiling and is_capped else 1.0)

    def has_risen(self, onset: int, ratio: float) -> bool:
        """Whether the rate was `ratio` times its old peak at `onset`, and still is, uncapped."""
        before = [rate for when, rate in self.history if when < onset]
        at_onset = next((rate for when, rate in self.history if when >= onset), self.latest)
        if self.ceiling or not before or median(before) <= 0:
            return False
        return min(at_onset, self.latest) > ratio * max(before[: (len(before) + 1) // 2])

    def cap_if_risen(self, step: int, onset: int, ratio: float) -> bool:
        if not self.has_risen(onset, ratio):
            return False
        usual = median(rate for when, rate in self.history if when < onset)
        self.ceiling, self.ceiling_since, self.peak = usual * self.backoff, step, self.latest
        self.usual, self.backoff = usual, 1.0
        return True

    def start_of_rise(self) -> float:
        """The last step at which the rate was near the usual one."""
        limit = _RATE_RISE * self.usual
        return max((when for when, rate in self.history if rate <= limit), default=0)

    def lift_ceiling(self, step: int, lr_factor: float) -> bool:
        """One notch each time that the run has doubled in length: the schedule is not trusted."""
        if self.ceiling is None or not self.history:
            return False
        wait = max(_MIN_CEILING_WAIT, self.ceiling_since - self.history[0][0])
        if step - self.ceiling_since < wait:
            return False
        lifted = self.ceiling / lr_factor
        self.ceiling, self.ceiling_since = lifted if lifted < self.peak else None, step
        return True


# Snapshots, trouble and decisions.


#: By default the snapshots grow further apart, to this share of the run, within a bound.
_SPACING_SHARE, _MAX_SPACING = 0.03, 10
#: The oldest snapshot is about this many intervals old, and at most twice that.
_HORIZON = 16
#: Damage to the weights shows in the next loss at the earliest, and a rise starts unseen.
_LEAD_OF_FAILURE, _LEAD_OF_RISE = 1, 4
#: The steps that a divergence is given to heal. It gets them again as long as it halves each time.
_GRACE, _MAX_GRACES = 24, 8
_MIN_WAIT_FOR_DATA = 10
#: The run has been well for a while after this share of its steps, within bounds.
_WELL_SHARE, _MIN_WELL, _MAX_WELL = 0.08, 200, 4000
#: Data that has raised the loss through so many rollbacks has changed for good.
_CHANGED_AFTER = 3
#: Of the loss at one snapshot, as a share of that at the one before.
_STEADY, _PLUNGE = 0.75, 0.5
_LEVEL_WINDOW = 8
_STEPS_KEPT = 512


#: A glitch is one in the scheduled rate, and is over.
_Sort: TypeAlias = Literal["glitch", "rise", "failure"]


class Incident(NamedTuple):
    """Trouble that began at the step `onset`, and was found at the end of the step `found`."""

    onset: int
    found: int
    #: False for values that are not finite, which no waiting mends.
    may_heal: bool
    #: Whether it began with a rise of the loss.
    rose: bool
    #: Whether the weights have grown manyfold since, so that a falling loss is no healing.
    blew_up: bool = False


@dataclass(frozen=True, slots=True)
class Attempt:
    """At the end of `step`, the run went back to the end of `to_step`. A stored format."""

    step: int
    to_step: int
    #: On the scheduled learning rate, from then on.
    factor: float
    suspect: Suspect


class _Seen(NamedTuple):
    step: int
    loss: float | None
    is_bad: bool


class _SnapshotLosses(NamedTuple):
    """A snapshot, and the median and the highest of the losses just before it."""

    step: int
    level: float | None
    highest: float | None


class RollbackPolicy:
    """Is told of each step, says which snapshots to take and to drop, and decides on trouble.

    With `adapts`, `every` is the least distance between snapshots, and grows with the run.
    """

    def __init__(self, every: int, attempts: int, lr_factor: float, *, adapts: bool) -> None:
        self._every, self._adapts = every, adapts
        self._max_attempts, self._lr_factor = attempts, lr_factor
        self.rate = RateControl()
        #: All so far, and those since the run was last well for a while.
        self.rollbacks = 0
        self.attempts: list[Attempt] = []
        self._steps = 0
        #: The step of the last rollback or raise, and how many whiles the next raise waits.
        self._changed_at, self._caution = 0, 1
        self._has_raised = False
        self._first_loss: float | None = None
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._marks: list[_SnapshotLosses] = []
        self._seen: deque[_Seen] = deque(maxlen=_STEPS_KEPT)
        #: The snapshot that was restored, until the next step shows what the data is like.
        self._restored: _SnapshotLosses | None = None
        self._is_data_bad = False
        #: What the trouble was like that led to the last rollback.
        self._last_sort: _Sort | None = None
        #: When a steady loss was last seen to have halved, and the last snapshot from before that.
        self._plunge: tuple[int, int] | None = None

    def note_step(self, step: int, loss: float | None, *, is_bad: bool) -> None:
        """`is_bad` for a step that was skipped as not finite or as extreme."""
        loss = loss if loss is not None and math.isfinite(loss) else None
        self._steps += 1
        self._seen.append(_Seen(step, loss, is_bad))
        if self._first_loss is None and not is_bad:
            self._first_loss = loss
        if mark := self._restored:
            # No update has touched these weights, so the rate is not to blame for this loss.
            self._restored, self._is_data_bad = None, is_bad or _is_far_above(loss, mark)

    def note_well(self, step: int) -> None:
        """No trouble is known at `step`. After a while of that, raise the rate by one notch."""
        if self.rate.lift_ceiling(step, self._lr_factor):
            self._changed_at, self._has_raised = step, True
        well_for = step - self._changed_at
        if well_for < self._while:
            return
        self.attempts, self._has_raised = [], False
        if self.rate.backoff < 1 and well_for >= self._while * self._caution:
            self.rate.backoff = min(1.0, self.rate.backoff / self._lr_factor)
            self._changed_at, self._has_raised = step, True

    @property
    def _while(self) -> float:
        return min(max(_WELL_SHARE * self._steps, _MIN_WELL), _MAX_WELL)

    # Snapshots.

    @property
    def snapshots(self) -> list[int]:
        """The steps of those to keep, oldest first."""
        return [it.step for it in self._marks]

    @property
    def _interval(self) -> float:
        spacing = _SPACING_SHARE * self._steps if self._adapts else 0
        return min(max(spacing, self._every), _MAX_SPACING * self._every)

    def wants_snapshot(self, step: int) -> bool:
        last = max([self._marks[-1].step, *(it.step for it in self.attempts[-1:])])
        return step - last >= self._interval and not (self._seen and self._seen[-1].is_bad)

    def add_snapshot(self, step: int, capacity: int) -> None:
        """The others are thinned, so that their ages stay as near as can be to a geometric row."""
        losses = self._losses(step, _GRACE)
        marks = self._marks
        marks.append(
            _SnapshotLosses(step, median(losses) if losses else None, max(losses, default=None))
        )
        self._note_plunge()
        if len(marks) > capacity:
            ages = [step - it.step + self._interval for it in marks]
            gaps = {at: ages[at - 1] / ages[at + 1] for at in range(1, len(marks) - 2)}
            is_stale = max(ages[0] / 2, ages[1]) > _HORIZON * self._interval
            del marks[0 if is_stale or not gaps else min(gaps, key=gaps.__getitem__)]

    def _note_plunge(self) -> None:
        """Corrupt data may be easy to learn. It then shows as trouble only when it is over."""
        if len(self._marks) < 3:
            return
        first, second, last = self._marks[-3:]
        if first.level is None or second.level is None or last.level is None:
            return
        if second.level > _STEADY * first.level > 0 and last.level < _PLUNGE * second.level:
            began_earlier = _is_far_above(second.highest, first)
            self._plunge = last.step, (first if began_earlier else second).step

    # Trouble.

    def is_due(self, incident: Incident, step: int) -> bool:
        """Whether to act now. Till then the trouble may heal, or the bad data come to an end."""
        waited = step - incident.found
        returns = len(self.attempts) if self._blames_data() else 0
        if not incident.may_heal:
            is_over = not (self._seen and self._seen[-1].is_bad)
            return not returns or is_over or waited >= _MIN_WAIT_FOR_DATA << returns - 1
        least = _GRACE << max(returns - 1, 0)
        if incident.blew_up:
            return not self.attempts or waited >= least
        if waited < least or (waited - least) % (_GRACE // 2):
            return False
        return waited >= least + _MAX_GRACES * _GRACE or not self.is_healing(incident, step)

    def _blames_data(self) -> bool:
        return self._is_data_bad and bool(self.attempts)

    def is_healing(self, incident: Incident, step: int) -> bool:
        """Whether the loss is back at its level, or has lately come half of the way."""
        if incident.blew_up or not incident.may_heal:
            return False
        mark = self._last_mark_before(incident.onset)
        now, earlier = self._level(step), self._level(step - _GRACE)
        if now is None or earlier is None or mark is None:
            return step - incident.found < 2 * _GRACE
        home = self._first_loss if mark.level is None else mark.level
        assert home is not None
        is_home = now <= (home if mark.highest is None else mark.highest)
        # A fall from 1e9 to 1e6 is no sign of coming home.
        is_near = now <= max(self._first_loss or home, home + abs(home))
        return is_home or (is_near and now - home <= (earlier - home) / 2)

    def has_data_changed(self, incident: Incident, step: int) -> bool:
        """Whether new data keeps the loss up, and the model is still far better than at first."""
        is_lasting = len(self.attempts) >= min(_CHANGED_AFTER, self._max_attempts)
        if not (incident.may_heal and is_lasting and self._blames_data()):
            return False
        now, first = self._level(step), self._first_loss
        mark = self._last_mark_before(incident.onset)
        if now is None or first is None or mark is None or (before := mark.level) is None:
            return False
        return before < first and now < (first + before) / 2

    def accept(self) -> None:
        """Take the run as it stands for a new beginning."""
        self.attempts = []
        self._forget_steps()

    def decide(self, incident: Incident, step: int, usable: Collection[int]) -> Attempt | None:
        """Go back to one of the `usable` snapshots. None to give up."""
        marks = [it for it in self._marks if it.step in usable]
        if not marks or len(self.attempts) >= self._max_attempts:
            return None
        onset = self._first_bad_step(incident.onset)
        is_gradual = incident.rose and not self._is_sudden(onset)
        before = onset - (_LEAD_OF_RISE if is_gradual else _LEAD_OF_FAILURE)
        if incident.rose and self._plunge and onset - self._plunge[0] < self._while:
            before = min(before, self._plunge[1] + 1)
        self._plunge = None
        place = sum(it.step < before for it in marks) - 1

        suspect: Suspect = None
        sort = self._sort_of(incident, onset)
        # A rate that creeps up may take longer than a while to do its harm again.
        rose_again = is_gradual and sort == self._last_sort == "rise"
        creeps = rose_again and self.rate.has_risen(onset, _RATE_RISE)
        has_returned, self._last_sort = creeps or self._has_returned(sort, onset), sort
        if self._blames_data():
            suspect = "data"
        elif has_returned:
            self.rate.backoff *= self._lr_factor
            self._caution *= 4 if self._has_raised else 1
            place = self._further_back(marks, place, onset)
        ratio = _RATE_RISE if has_returned and incident.rose else _RATE_JUMP
        if not suspect and self._lr_factor < 1 and self.rate.cap_if_risen(step, onset, ratio):
            suspect, place = "rate", self._best_during_rise(marks, place)

        mark = self._restored = marks[max(place, 0)]
        self._marks = marks[: max(place, 0) + 1]
        self._seen.clear()
        self._changed_at, self._has_raised, self._is_data_bad = step, False, False
        self.rollbacks += 1
        self.attempts.append(Attempt(step, mark.step, self.rate.factor, suspect))
        return self.attempts[-1]

    def _sort_of(self, incident: Incident, onset: int) -> _Sort:
        dropped_at = self.rate.dropped_at
        if dropped_at is not None and dropped_at >= onset - _LEAD_OF_RISE:
            return "glitch"
        return "rise" if incident.rose else "failure"

    def _has_returned(self, sort: _Sort, onset: int) -> bool:
        """A second fault of another sort, once the run was well, is no return of the first."""
        if len(self.attempts) == 1 and self._last_sort and onset - self.attempts[0].step > _GRACE:
            return sort == self._last_sort != "glitch"
        return bool(self.attempts) or self._has_raised

    def _further_back(self, marks: list[_SnapshotLosses], place: int, onset: int) -> int:
        """If the trouble came back soon, it lay in the very state that was restored."""
        if self.attempts and onset - self.attempts[-1].step < self._while / 2:
            place = min(place, sum(it.step <= self.attempts[-1].to_step for it in marks) - 1)
        return place - 1

    def _best_during_rise(self, marks: list[_SnapshotLosses], place: int) -> int:
        """A rate that creeps up does harm long before the loss is seen to diverge."""
        began = self.rate.start_of_rise()
        first = max(sum(it.step <= began for it in marks) - 1, 0)
        levels = {at: it for at in range(first, place + 1) if (it := marks[at].level) is not None}
        return min(levels, key=levels.__getitem__, default=place)

    def _first_bad_step(self, onset: int) -> int:
        """The watchdog never saw the extreme steps that were skipped just before `onset`."""
        for seen in reversed(self._seen):
            if seen.step < onset and not seen.is_bad:
                break
            onset = min(onset, seen.step)
        return onset

    def _is_sudden(self, onset: int) -> bool:
        seen = next((it for it in self._seen if it.step == onset), None)
        mark = self._last_mark_before(onset)
        return bool(seen and mark and (seen.is_bad or _is_far_above(seen.loss, mark)))

    def _last_mark_before(self, step: int) -> _SnapshotLosses | None:
        return next((it for it in reversed(self._marks) if it.step < step), None)

    def _losses(self, last_step: int, count: int) -> list[float]:
        losses = []
        for step, loss, _ in reversed(self._seen):
            if step <= last_step - count:
                break
            if step <= last_step and loss is not None:
                losses.append(loss)
        return losses

    def _level(self, step: int) -> float | None:
        losses = self._losses(step, _LEVEL_WINDOW)
        return median(losses) if losses else None

    # State.

    def state_dict(self) -> dict[str, Any]:
        """Plain data. Snapshots end with the process, so it says nothing of them."""
        return {
            "rollbacks": self.rollbacks,
            "attempts": [asdict(it) for it in self.attempts],
            "rate": asdict(self.rate),
            "steps": self._steps,
            "changed_at": self._changed_at,
            "caution": self._caution,
            "has_raised": self._has_raised,
            "first_loss": self._first_loss,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rate = RateControl(**state["rate"])
        self.rate.history = list(self.rate.history)
        self.rollbacks = state["rollbacks"]
        self.attempts = [Attempt(**it) for it in state["attempts"]]
        self._steps, self._first_loss = state["steps"], state["first_loss"]
        self._changed_at, self._caution = state["changed_at"], state["caution"]
        self._has_raised = state["has_raised"]
        self._forget_steps()


def _is_far_above(loss: float | None, mark: _SnapshotLosses) -> bool:
    if loss is None or mark.level is None or mark.highest is None:
        return False
    return loss > mark.highest + (mark.highest - mark.level) / 2
