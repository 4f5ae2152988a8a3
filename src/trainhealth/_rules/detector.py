"""All the rules for one tag: numbers in, detections out, in constant time and memory."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from math import isfinite
from typing import Any, ClassVar

from .._text import counted, quoted, span
from .budget import AlertCounts
from .course import DataChange, Fall, Frozen, Runaway, Stall, Zeros, has_no_floor
from .detection import Cause, Change, Detection
from .gauges import LossScale, Schedule, ThinnedValues
from .reward import Reward
from .roles import Role
from .streak import StreakRule, Stretch
from .trend import HUGE, LOOK_EVERY, Baseline, Leeway, Trend, TrendRule

#: If so many values have not shown a loss to be stalled, more will not.
_YOUNG = 1000
#: What makes a runaway, and what does once the loss has diverged or the reward is past its best.
_RUNAWAY = 200
_RUNAWAY_IF_SUSPECT = 50
#: A loss that begins at exactly 0 and goes on below this is GRPO's, or like it.
_SMALL_AFTER_ZERO = 0.01
#: A GradScaler may need a step for each halving, from 2**24.
_SCALER_STEPS = 24


def _plain(rule: Any) -> dict[str, Any]:
    """`asdict` without the deep copy of each number, which would slow a rollback's snapshots."""

    def copied(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return list(map(list, value)) if value and isinstance(value[0], list) else list(value)

    return {name: copied(getattr(rule, name)) for name in rule.__slots__}


class Detector:
    """Judges one tag's values in order. This class knows only of non-finite ones."""

    #: The attributes that are rules with a state of their own.
    _RULES: ClassVar[tuple[str, ...]] = ()

    def __init__(self, tag: str, patience: int) -> None:
        self.tag = tag
        self.patience = patience
        self._streaks = StreakRule(tag, patience)
        self.seen = 0
        #: The step and the value.
        self.last_finite: tuple[int, float] | None = None
        #: The trouble that is not over. A streak that was long enough to stop a run never is.
        self.troubles: dict[Cause, Detection] = {}
        #: The analyzer's: those that it has passed on, each with what `seen` was then.
        self.told: dict[Cause, int] = {}
        self.alerts = AlertCounts()

    def pass_over(self, value: float, step: int) -> bool:
        """The fast path of `observe`, for a value that cannot change the verdict."""
        return False

    def observe(self, value: float, step: int, ranks: Collection[int] = ()) -> Detection | None:
        """Take the next value. `ranks` are those on which it was not finite."""
        self.seen += 1
        if not isfinite(value):
            if not (streak := self._observe_nonfinite(value, step, ranks)):
                return None
            streak = self._with_history(streak)
            if streak.kind == "stopped":
                self.troubles[streak.cause] = streak
            return streak
        change = self._observe_finite(value, step)
        self.last_finite = step, value
        return self.record(change, step) if change else None

    def record(self, change: Change, step: int) -> Detection:
        """Open or close the trouble that a rule has found at `step`."""
        kind, cause = change.kind, change.cause
        detection = Detection(
            kind,
            self.tag,
            change.first_step,
            step,
            f"{quoted(self.tag)} {change.text}",
            cause=cause,
            is_runaway=change.is_runaway,
            last_finite=change.last_finite,
        )
        if kind == "recovered" and (trouble := self.troubles.pop(cause, None)):
            self.alerts.longest = max(self.alerts.longest, step - trouble.first_step)
        elif kind == "collapse" or (kind == "divergence" and cause not in self.troubles):
            self.troubles[cause] = detection
        return detection

    def _observe_finite(self, value: float, step: int) -> Change | None:
        return None

    def _observe_nonfinite(
        self, value: float, step: int, ranks: Collection[int]
    ) -> Detection | None:
        return self._streaks.observe(value, step, self.seen, ranks)

    def _with_history(self, streak: Detection) -> Detection:
        return replace(streak, last_finite=self.last_finite, rising_since=self._high_since())

    def unfinished_streak(self) -> Detection | None:
        """The streak at the end of the series, however short."""
        if not (streak := self.streak):
            return None
        steps = span(streak.first_step, streak.last_step)
        text = f"ends in {counted(streak.count, 'non-finite value')} ({steps})."
        return self._with_history(streak.detection("nonfinite", self.tag, text))

    def nonfinite_end(self, weight: str, last_step: int) -> Detection:
        """The detection for a run that has ended with a `weight` that is not finite."""
        first = min(self.trouble_since or last_step, last_step)
        text = f"Training has ended after step {last_step}, and {quoted(weight)} is not finite."
        return Detection("stopped", self.tag, first, last_step, text, last_finite=self.last_finite)

    @property
    def streak(self) -> Stretch | None:
        """The non-finite values at the end of the series, if it ends in any."""
        streak = self._streaks.streak
        return streak if streak and streak.end == self.seen else None

    @property
    def last_streak(self) -> Stretch | None:
        """The latest non-finite values in a row, even if finite ones have followed."""
        return self._streaks.streak

    @property
    def divergence(self) -> Detection | None:
        """The divergence from which the series has not recovered, if there is one."""
        return self.troubles.get("divergence")

    @property
    def last_step(self) -> int:
        if streak := self.streak:
            return streak.last_step
        return self.last_finite[0] if self.last_finite else -1

    @property
    def trouble_since(self) -> int | None:
        """The first step of the present divergence, spike or streak; None while all is well."""
        since = self._high_since()
        return self.streak.first_step if since is None and self.streak else since

    @property
    def suspect_since(self) -> int | None:
        """As `trouble_since`, or earlier: the step to which a divergence would now be dated."""
        return self.trouble_since

    @property
    def is_calm(self) -> bool:
        """Whether there is neither trouble nor a sign of it, beyond one noisy value."""
        return self.trouble_since is None

    def _high_since(self) -> int | None:
        return self.divergence.first_step if self.divergence else None

    def state_dict(self) -> dict[str, Any]:
        """Plain data. Its keys are the fields of the rules' dataclasses, and a stored format."""
        last, streaks = self.last_finite, self._streaks
        return {
            "seen": self.seen,
            "last_finite": last and list(last),
            "streak": streaks.streak and _plain(streaks.streak),
            "episode": streaks.episode and _plain(streaks.episode),
            "baseline": None,
            "trend": None,
            "troubles": [
                asdict(trouble) for trouble in self.troubles.values() if trouble.kind != "stopped"
            ],
            "told": dict(self.told),
            **{name: _plain(getattr(self, name)) for name in ("alerts", *self._RULES)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. A streak that had stopped the run stops it again if it goes on."""
        self.seen = state["seen"]
        self.last_finite = state["last_finite"] and tuple(state["last_finite"])
        self._streaks.streak = state["streak"] and Stretch(**state["streak"])
        self._streaks.episode = state["episode"] and Stretch(**state["episode"])
        self.troubles = {
            trouble.cause: trouble
            for trouble in map(Detection.from_dict, state.get("troubles", ()))
        }
        self.told = dict(state.get("told", {}))
        for name in ("alerts", *self._RULES):
            if name in state:
                setattr(self, name, type(getattr(self, name))(**state[name]))


class LossDetector(Detector):
    """Judges a loss of any kind."""

    _RULES = ("runaway", "zeros", "fall", "stall", "frozen", "data_change")

    def __init__(
        self,
        tag: str,
        patience: int = 5,
        sensitivity: float = 1.0,
        leeway: Callable[[], Leeway] = Leeway,
    ) -> None:
        super().__init__(tag, patience)
        #: None for a loss whose target moves, and which so has no level to keep.
        self.trends: TrendRule | None = TrendRule(sensitivity, leeway)
        self.runaway, self.zeros, self.fall, self.stall = Runaway(), Zeros(), Fall(), Stall()
        self.frozen, self.data_change = Frozen(), DataChange()
        self._leeway = leeway

    @property
    def has_fractions(self) -> bool:
        """Whether any of its first values was no whole number, which shows that it is no count."""
        return any(size % 1 for size in self.runaway.first_sizes)

    @property
    def baseline(self) -> Baseline | None:
        return self.trends.baseline if self.trends else None

    def pass_over(self, value: float, step: int) -> bool:
        trends = self.trends
        if not (trends and value) or self.troubles or self.zeros.count:
            return False
        is_repeated = self.frozen.repeats or (self.last_finite and value == self.last_finite[1])
        if is_repeated or not trends.pass_over(value):
            return False
        self.seen += 1
        self.last_finite = step, value
        return True

    def follow_moving_target(self) -> None:
        if self.trends:
            self.trends = None
            self.troubles = {
                cause: trouble
                for cause, trouble in self.troubles.items()
                if trouble.kind == "stopped" or trouble.is_runaway
            }

    def _observe_finite(self, value: float, step: int) -> Change | None:
        if not -HUGE < value < HUGE:
            value = HUGE if value > 0 else -HUGE
        if (trends := self.trends) is None:
            return self._observe_moving_target(value, step)
        factor = _RUNAWAY if trends.trend.diverged_at is None else _RUNAWAY_IF_SUSPECT
        is_on = value or self.runaway.count  # a term may be switched on late, at any size
        runaway = self.runaway.observe(value, step, factor) if is_on else None
        if (not value or self.zeros.count) and (zeros := self._observe_zeros(trends, value, step)):
            return zeros
        if self.zeros.is_abrupt and self.zeros.count > 2:
            return None  # these are no losses, and must not become the level
        trend = trends.observe(value, step)
        is_young = self.stall.count < _YOUNG or self.stall.is_told
        if is_young:
            self.stall.add(value, step)
        if runaway and runaway.kind == "divergence":
            return runaway
        if trend or runaway:  # the level decides on spikes, and on recovery if it has diverged
            is_over = runaway and runaway.kind == "recovered" and trends.trend.diverged_at is None
            return trend or (runaway if is_over else None)
        last = self.last_finite and self.last_finite[1]
        frozen = self.frozen.observe(value, step, last)
        if frozen or not (base := trends.baseline):
            return frozen
        if value < 0 and not self.divergence and (plunge := has_no_floor(base, step)):
            return plunge
        if base.count % LOOK_EVERY:
            return None
        fall = self.fall.observe(base, step)
        return fall or (self.stall.observe(base, step) if is_young else None)

    def _observe_moving_target(self, value: float, step: int) -> Change | None:
        """Judge a loss that grows with the reward: past the best reward, by its size then."""
        if not value:
            return None  # a group whose rewards are all equal says nothing of the loss's size
        is_held = abs(value) > self.runaway.usual and self._leeway().is_reward_past_best
        factor = _RUNAWAY_IF_SUSPECT if is_held else _RUNAWAY
        return self.runaway.observe(value, step, factor, may_grow=not is_held)

    def _observe_zeros(self, trends: TrendRule, value: float, step: int) -> Change | None:
        if not value:
            before = self.last_finite[0] if self.last_finite else step
            return self.zeros.add(step, before, trends.baseline, self.patience)
        recovery = self.zeros.end(value, step)
        if trends.baseline is None and abs(value) < _SMALL_AFTER_ZERO:
            self.follow_moving_target()
        return recovery

    @property
    def suspect_since(self) -> int | None:
        steps = [self.trouble_since]
        if self.trends and self.trends.trend.away:
            steps.append(self.trends.trend.left_at)
        return min((step for step in steps if step is not None), default=None)

    @property
    def is_calm(self) -> bool:
        return super().is_calm and not (self.trends and self.trends.is_leaving(self.last_step))

    def _high_since(self) -> int | None:
        since = super()._high_since()
        return self.trends.trend.spike_at if since is None and self.trends else since

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"has_moving_target": self.trends is None}
        if self.trends:
            state["baseline"] = self.trends.baseline and _plain(self.trends.baseline)
            state["trend"] = _plain(self.trends.trend)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("has_moving_target"):
            self.trends = None
        elif self.trends and state["baseline"]:
            self.trends.baseline = Baseline(**state["baseline"])
            self.trends.trend = Trend(**state["trend"])
            began = self.trends.trend.diverged_at
            if began is not None and "troubles" not in state:  # version 1 kept only the step
                message = f"{quoted(self.tag)} has been diverging since step {began}."
                known = Detection("divergence", self.tag, began, began, message, cause="divergence")
                self.troubles["divergence"], self.told["divergence"] = known, self.seen


class RewardDetector(Detector):
    """Judges the reward of RL, which can collapse. Non-finite values do not count."""

    _RULES = ("reward",)

    def __init__(self, tag: str, patience: int, sensitivity: float) -> None:
        super().__init__(tag, patience)
        self.reward, self._sensitivity = Reward(), sensitivity

    def _observe_finite(self, value: float, step: int) -> Change | None:
        return self.reward.observe(max(-HUGE, min(value, HUGE)), step, self._sensitivity)

    @property
    def trouble_since(self) -> int | None:
        return self.suspect_since if "reward" in self.troubles else None

    @property
    def suspect_since(self) -> int | None:
        """The step after the best. A reward falls slowly, so any later step may prove too late."""
        return None if self.reward.best_step is None else self.reward.best_step + 1


class StatisticDetector(Detector):
    """Judges a value that is not a loss, and is trouble only if it explodes."""

    _RULES: ClassVar[tuple[str, ...]] = ("runaway",)

    def __init__(self, tag: str, patience: int) -> None:
        super().__init__(tag, patience)
        self.runaway = Runaway()

    def _observe_finite(self, value: float, step: int) -> Change | None:
        # Ratios and shares go from 0 to 1 in health.
        return self.runaway.observe(min(max(abs(value), 1.0), HUGE), step, _RUNAWAY)


class GradientDetector(StatisticDetector):
    """Judges the gradient norm, which may be non-finite while a GradScaler finds its scale."""

    _RULES = ("runaway", "history")

    def __init__(self, tag: str, patience: int) -> None:
        super().__init__(tag, patience)
        self.history = ThinnedValues()

    def _observe_finite(self, value: float, step: int) -> Change | None:
        self.history.add(step, value)
        if self.troubles and (dead := self.troubles.get("gradients")):
            text = f"is finite again at step {step}."
            return Change("recovered", "gradients", dead.first_step, text)
        return super()._observe_finite(value, step)

    def _observe_nonfinite(
        self, value: float, step: int, ranks: Collection[int]
    ) -> Detection | None:
        detection = super()._observe_nonfinite(value, step, ranks)
        streak = self.streak
        assert streak
        is_long = streak.count >= self.patience and step - streak.first_step >= _SCALER_STEPS
        if not is_long or "gradients" in self.troubles:
            return detection
        text = (
            f"has been {streak.describe()} since step {streak.first_step}, and still is at step "
            f"{step}. No weight can learn from such gradients."
        )
        return replace(streak.detection("stopped", self.tag, text), cause="gradients")


class RateDetector(Detector):
    _RULES = ("history", "schedule")

    def __init__(self, tag: str, patience: int) -> None:
        super().__init__(tag, patience)
        self.history, self.schedule = ThinnedValues(), Schedule()

    def _observe_finite(self, value: float, step: int) -> None:
        self.history.add(step, value)
        self.schedule.observe(value, step)


class ScaleDetector(Detector):
    _RULES = ("scale",)

    def __init__(self, tag: str, patience: int) -> None:
        super().__init__(tag, patience)
        self.scale = LossScale()

    def _observe_finite(self, value: float, step: int) -> Change | None:
        return self.scale.observe(value, step)


#: For the roles that are no loss.
DETECTORS: dict[Role, type[Detector]] = {
    "gradient_norm": GradientDetector,
    "learning_rate": RateDetector,
    "loss_scale": ScaleDetector,
    "reward": Detector,  # one that is not judged, such as a reward's deviation
    "other": StatisticDetector,
}
