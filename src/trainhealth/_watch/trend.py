"""The rule for finite values: spikes, divergence and recovery.

A value is *high* when it is more than the baseline's margin above the best level, and *home* when
it is within half of that.

- Divergence: the level is high, or high values climb ever higher. The baseline learns nothing
  more until the level is home again, which is the recovery.
- Spike: values jump far beyond the usual jumps, and come back before that is a divergence. It is
  reported when it is over, since only then is it known to have been one.
"""

from dataclasses import dataclass
from statistics import median

from .._text import quoted
from .baseline import Baseline
from .verdict import Verdict

#: Larger values count as this, so that no difference or multiple of them overflows.
_HUGE = 1e300
#: The values in a row that end an episode.
_CALM = 3
#: A climb is a divergence once it has grown tenfold over three values, or a thousandfold over two.
_CLIMB_OF_THREE = 10
_CLIMB_OF_TWO = 1000
_SPIKE_WARM_UP = 10
#: Half of a jump is forgotten by when the series, plus this many values, is twice as long.
_JUMP_MEMORY = 500


@dataclass(slots=True)
class Trend:
    """What the rule remembers beside the baseline."""

    #: Goes up with each value away from home and down with each at home, so that one lucky value
    #: does not move `left_at`, the step at which it rose from 0.
    away: int = 0
    left_at: int = 0
    #: How many values in a row have risen, from a high one that was `foot` above the best level.
    climb: int = 0
    foot: float = 0.0
    #: The largest recent jump above the level that was no spike.
    usual_jump: float = 0.0
    spike_at: int | None = None
    peak: float = 0.0
    diverged_at: int | None = None
    calm: int = 0


class TrendRule:
    __slots__ = ("_sensitivity", "_tag", "baseline", "trend")

    def __init__(self, tag: str, sensitivity: float) -> None:
        self._tag = tag
        self._sensitivity = sensitivity
        self.baseline: Baseline | None = None
        self.trend = Trend()

    def observe(self, value: float, step: int) -> Verdict | None:
        if not -_HUGE < value < _HUGE:
            value = _HUGE if value > 0 else -_HUGE
        base, trend = self.baseline, self.trend
        if base is None:
            self._begin(value, step)
            return None
        base.follow(value)
        if trend.diverged_at is not None:
            return self._await_recovery(base, trend.diverged_at, value, step)

        excess, margin = value - base.best, base.margin
        is_away = excess > 0.5 * margin
        if is_away:
            if not trend.away:
                trend.left_at = step
            trend.away = min(trend.away + 1, len(base.recent))
        elif trend.away:
            trend.away -= 1
        if (trend.climb or excess > margin) and self._climbs_away(base, value):
            return self._diverge(base, value, step, "and climbing")
        if is_away and base.level - base.best > margin and base.established:
            now = median(base.recent[-1 - len(base.recent) // 2 :])
            return self._diverge(base, now, step, "and staying there")

        jump = value - base.level
        verdict = None
        if jump > margin and self._is_spike(base, jump):
            self._extend_spike(value, step)
        elif trend.spike_at is not None:
            verdict = self._await_end_of_spike(base, trend.spike_at, value, step)
        else:
            trend.usual_jump *= 1 - 1 / (base.count + _JUMP_MEMORY)
            if jump > trend.usual_jump:
                trend.usual_jump = jump if base.count > _SPIKE_WARM_UP else min(jump, margin)
        base.learn(step, self._sensitivity)
        return verdict

    def _begin(self, value: float, step: int) -> None:
        if value:  # a term that is exactly 0 from the start has not been switched on yet
            base = Baseline(step)
            base.follow(value)
            base.learn(step, self._sensitivity)
            self.baseline = base

    def _climbs_away(self, base: Baseline, value: float) -> bool:
        trend, excess = self.trend, value - base.best
        if trend.climb and value > base.recent[-2]:
            trend.climb += 1
            growth = _CLIMB_OF_TWO if trend.climb == 2 else _CLIMB_OF_THREE
            return excess > growth * trend.foot
        trend.climb = int(excess > base.margin)
        trend.foot = max(excess, trend.usual_jump)
        return False

    def _diverge(self, base: Baseline, now: float, step: int, how: str) -> Verdict:
        began = self.trend.left_at
        self.trend = Trend(usual_jump=self.trend.usual_jump, diverged_at=began)
        message = (
            f"{quoted(self._tag)} has been diverging since step {began}: it was about "
            f"{base.best:.4g} before, and at step {step} it is {now:.4g} {how}."
        )
        return Verdict("divergence", self._tag, began, step, message)

    def _await_recovery(
        self, base: Baseline, began: int, value: float, step: int
    ) -> Verdict | None:
        trend, home = self.trend, base.best + base.margin / 2
        trend.calm = trend.calm + 1 if value <= home else 0
        if trend.calm < _CALM or base.level > home:
            return None
        trend.diverged_at = None
        message = (
            f"{quoted(self._tag)} has recovered from the divergence that began at step {began}: it "
            f"was about {base.best:.4g} before, and at step {step} it is back at {value:.4g}."
        )
        return Verdict("recovered", self._tag, began, step, message)

    def _is_spike(self, base: Baseline, jump: float) -> bool:
        # Batch losses have long tails, of which a short series has seen little.
        unusual = (1 + 2 / self._sensitivity) * (1 + 2 * _SPIKE_WARM_UP / base.count)
        return base.count > _SPIKE_WARM_UP and jump > unusual * self.trend.usual_jump

    def _extend_spike(self, value: float, step: int) -> None:
        trend = self.trend
        if trend.spike_at is None:
            trend.spike_at, trend.peak = step, value
        trend.peak = max(trend.peak, value)
        trend.calm = 0

    def _await_end_of_spike(
        self, base: Baseline, began: int, value: float, step: int
    ) -> Verdict | None:
        trend = self.trend
        back = value <= min(base.best + base.margin, base.level + base.margin / 2)
        trend.calm = trend.calm + 1 if back else 0
        if trend.calm < _CALM:
            return None
        trend.spike_at = None
        trend.usual_jump *= 1.5  # spikes that keep coming are this loss's noise
        message = (
            f"{quoted(self._tag)} spiked at step {began}: it was about {base.best:.4g} before, "
            f"reached {trend.peak:.4g}, and at step {step} it is back at {value:.4g}."
        )
        return Verdict("spike", self._tag, began, step, message)
