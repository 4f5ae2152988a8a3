"""The rule for a loss's level: what is normal, then spikes, divergence and recovery.

The level is a running median, so a few wild values do not move it. Comparisons stand in for `min`
and `max` where every value passes: in Python 3.11 those calls are slow.

A value is *high* when it is more than the baseline's margin above the best level, and *home* when
it is within half of that.

- Divergence: the level is high, or eleven values in a row are very high, or high values climb
  ever higher. The baseline learns nothing more until the level is back, which is the recovery.
- Spike: values jump far beyond the usual jumps, and come back before that is a divergence. It is
  reported when it is over, since only then is it known to have been one.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from .detection import Change

#: Larger values must be given as this, so that no difference or multiple of them overflows.
HUGE = 1e300

#: The median's window grows with the series. A curve of forty values cannot wait for twenty, and
#: a curve of a million meets every run of bad luck that a short window can hold.
_MIN_WINDOW = 5
_MAX_WINDOW = 41
_GROWTH = 8

#: Values this many steps apart are averages or evaluations, as a rule, and not single batches.
#: Three in a row are a long time, and wide scatter is itself a symptom: it excuses only so much.
_SPARSE_STEPS = 500
_SPARSE_GROWTH = 64
_SPARSE_SCATTER = 1.25
#: Near zero any scatter is wide beside the level, so it may also be this share of the progress.
_SPARSE_SCATTER_OF_PROGRESS = 0.1

#: A change of schedule or of data moves a healthy loss by up to a third or so.
_DRIFT = 0.4
#: Half of that is too much if it gives back a quarter of the progress, or dwarfs the wandering.
_LEAST_DRIFT = 0.2
_PROGRESS_LOST = 0.25
_WANDER_RISE = 40
#: Momentum makes a loss rebound at the start: at step 30, by up to a third of what it has gained.
_SETTLING_STEPS = 10
_SETTLED_STEPS = 200
#: The share of its progress that a loss can always give back. Near zero, nothing else tells that
#: a rise from 1e-9 to 1e-6 does not matter.
_NEGLIGIBLE = 0.02
#: About three standard deviations: more than a full window's median wanders in a million
#: values. It is doubled at `_NOISE_DOUBT` values, when the noise is still poorly known.
_NOISE_RISE = 5.5
_NOISE_DOUBT = 20
#: Noise is a mean over about the last quarter of the series, but over no more values than this.
_NOISE_MEMORY = 300
#: Noise is no excuse once three values in four are this many times what the loss started at.
_BEYOND_NOISE = 4

#: The values in a row that end a spike, and the fewest that make a level high.
_CALM = 3
#: So many values in a row, at so many margins, need not wait for the median.
_VERY_HIGH_VALUES = 11
_VERY_HIGH = 1.5
#: A rise that has not proved to be a divergence after so many values is no longer suspected.
_SUSPECT_VALUES = 100
#: A climb is a divergence once it has grown tenfold over three values, or a thousandfold over two.
_CLIMB_OF_THREE = 10
_CLIMB_OF_TWO = 1000
_SPIKE_WARM_UP = 10
#: Half of a jump is forgotten by when the series, plus this many values, is twice as long.
_JUMP_MEMORY = 500
#: A loss within this share of its progress from zero is thrown about by any change of the rate.
#: It has this many steps to come back, unless it has lost all of its progress.
_SOLVED = 0.05
_SOLVED_STEPS = 100
#: The least and the most that a filling mean's rise is of its first.
_FILLING = 0.6, 1.3
#: In a long series nothing moves fast, so of the ordinary values only one in a stride is studied.
_LONG = 4 * _NOISE_MEMORY
_STRIDE = 16
#: How often the slow rules look at the level, and the margin is fitted. Each falls on a stride.
LOOK_EVERY = 4
_FIT_EVERY = 16
#: A first loss of 1e12 must not hide all later trouble. So progress and noise count only up to
#: these multiples of the best level, or of 1 if that is more.
_MAX_PROGRESS = 1000
_MAX_NOISE = 4
#: A sudden fall may be to easier data, so it sets no best level until the run is this much older.
_DIP_AGE = 1.5
#: A log that lacks more values than this at its start did not see the run begin.
_LATE = 5


def begins_late(first_step: int, step: int, count: int) -> bool:
    """Whether `count` values between those steps are of a run that was resumed."""
    return count > 1 and first_step > _LATE * max(1.0, (step - first_step) / (count - 1))


class Leeway(NamedTuple):
    """What the rest of the run says of a rise just now."""

    #: The share of its progress that the loss is expected to give back.
    excused: float = 0.0
    #: A factor on the user's.
    sensitivity: float = 1.0
    #: Whether the reward has stopped improving, so that a moving target has no reason to grow.
    is_reward_past_best: bool = False


@dataclass(slots=True)
class Baseline:
    """What is normal for a loss: its level, its best level, and how far above that is too far."""

    first_step: int
    count: int = 0
    sparse: bool = False
    #: The window in the order of arrival, and sorted.
    recent: list[float] = field(default_factory=list)
    ordered: list[float] = field(default_factory=list)
    level: float = 0.0
    #: The level over the first few values. The very first is often thousands of times higher.
    start: float = 0.0
    #: The highest of the first three values, which luck cannot make much too low.
    top: float = 0.0
    best: float = 0.0
    noise: float = 0.0
    #: The mean height above the level. Unlike `noise`, it shows in a curve that was smoothed.
    wander: float = 0.0
    margin: float = 0.0
    is_resumed: bool = False
    #: The level before the latest sudden fall, its step, and the count up to which it may be a dip.
    dip_from: float = 0.0
    dip_step: int = 0
    dip_until: int = 0

    @property
    def progress(self) -> float:
        """The fall since the start. A resumed run is taken to have halved its loss, at least."""
        fall = min(self.start - self.best, _MAX_PROGRESS * max(abs(self.best), 1.0))
        return max(fall, abs(self.best)) if self.is_resumed else fall

    @property
    def established(self) -> bool:
        return self.count >= (_MIN_WINDOW if self.sparse else 2 * _MIN_WINDOW)

    @property
    def is_improving(self) -> bool:
        """Whether the latest value is the recent minimum, and below the best level."""
        return self.count > 2 and self.ordered[0] == self.recent[-1] < self.best

    def follow(self, value: float) -> None:
        """Move the level. Wherever Ctrl-C interrupts this, `ordered` holds all of `recent`."""
        recent, ordered = self.recent, self.ordered
        insort(ordered, value)
        recent.append(value)
        self.count += 1
        size = len(recent)
        if size > _MAX_WINDOW or size > self._room():
            del ordered[bisect_left(ordered, recent.pop(0))]
        self.level = ordered[(len(ordered) - 1) // 2]

    def _room(self) -> int:
        return _MIN_WINDOW + self.count // (_SPARSE_GROWTH if self.sparse else _GROWTH)

    def learn(self) -> None:
        """Take the value just followed as normal."""
        count, level, margin = self.count, self.level, self.margin
        if count >= 3:
            # Only a zigzag is noise: how far a value sticks out from both of its neighbours.
            # A climb, a descent and a lasting jump all measure 0.
            recent = self.recent
            low, middle, high = recent[-3], recent[-2], recent[-1]
            if low > high:
                low, high = high, low
            zigzag = middle - high if middle > high else low - middle if middle < low else 0.0
            if zigzag > margin:
                zigzag = margin  # or one spike would hide all that follows
            if low > 2 * self.top > 0 and middle > 2 * self.top:
                zigzag = min(zigzag, self.noise)  # the swings of a blow-up are no noise
            # Noise follows the loss. It is quick to do so on the way down, and slow on the way
            # up, where the margin would keep ahead of a noisy climb.
            if level - self.best > 0.5 * margin:
                memory = count - 2
            elif count < _LONG:
                memory = min(count - 2, _NOISE_DOUBT + count // 4, _NOISE_MEMORY)
            else:
                memory = _NOISE_MEMORY
            self.noise += (zigzag - self.noise) / memory
            if middle - self.best < margin:
                self.wander += ((middle - level if middle > level else 0.0) - self.wander) / memory
        if count < self.dip_until and level < self.dip_from:
            level = self.dip_from
        if level < self.best or count <= 3:
            self.best = level
        if count <= 3:
            self.top = self.ordered[-1]
        if count <= _MIN_WINDOW:
            self.start = level

    def notice_dip(self, step: int) -> None:
        """Take note if the latest values have suddenly left a level that was steady."""
        level, count, ordered = self.level, self.count, self.ordered
        is_steady = ordered[3 * len(ordered) // 4] - level < self.margin / 4
        if is_steady and max(self.recent[-_CALM:]) < level - self.margin / 2:
            if count >= self.dip_until:
                spacing = (step - self.first_step) / (count - 1)
                self.dip_from, self.dip_step = level, round(step - (_CALM - 1) * spacing)
            if level > self.dip_from - self.margin / 2:
                self.dip_from, self.dip_until = level, int(count * _DIP_AGE)

    def fit_margin(self, step: int, sensitivity: float) -> None:
        steps = max(step - self.first_step + 1, self.count)
        self.sparse = steps > _SPARSE_STEPS * max(self.count - 1, 1)
        self.is_resumed = begins_late(self.first_step, step, self.count)
        self.noise = min(self.noise, _MAX_NOISE * max(abs(self.best), 1.0))
        self.margin = self._allowance(steps) / sensitivity

    def _allowance(self, steps: int) -> float:
        size, progress = abs(self.best), self.progress
        if self.best < 0:
            # Zero is no floor for this loss, so its distance from zero may be any constant.
            size = min(size, max(progress, size / 10))
        settling = _SETTLING_STEPS / steps
        scatter = self.noise * _NOISE_RISE * (1 + _NOISE_DOUBT / self.count)
        drift = min(size * _DRIFT, self.wander * _WANDER_RISE)
        if steps > _SETTLED_STEPS:
            drift = min(drift, progress * _PROGRESS_LOST + scatter / 3)
        drift = max(drift, size * _LEAST_DRIFT) + size * _DRIFT * settling
        if self.best > 0 and self.ordered[0] > 0:
            if self.ordered[len(self.ordered) // 4] > _BEYOND_NOISE * self.top > 0:
                scatter = min(scatter, self.top)
            if self.sparse:
                excused = max(size * _SPARSE_SCATTER, progress * _SPARSE_SCATTER_OF_PROGRESS)
                scatter = min(scatter, excused)
        return max(drift, scatter, progress * max(settling, _NEGLIGIBLE))


@dataclass(slots=True)
class Trend:
    """What the rule remembers beside the baseline."""

    #: Goes up with each value away from home and down with each at home, so that one lucky value
    #: does not move `left_at`, the step at which it rose from 0.
    away: int = 0
    left_at: int = 0
    #: How many values in a row were very high.
    very_high: int = 0
    #: How many values in a row have risen, from a high one that was `foot` above the best level.
    climb: int = 0
    foot: float = 0.0
    #: The largest recent jump above the level that was no spike, and one that may yet become one.
    usual_jump: float = 0.0
    open_jump: float = 0.0
    spike_at: int | None = None
    peak: float = 0.0
    diverged_at: int | None = None
    calm: int = 0
    #: The first rise for each step, if the series began as a running mean from 0 does.
    filling_slope: float = 0.0


class TrendRule:
    """Detects spikes, divergence and recovery in the finite values of one loss."""

    __slots__ = ("_leeway", "_sensitivity", "baseline", "trend")

    def __init__(self, sensitivity: float, leeway: Callable[[], Leeway]) -> None:
        self._sensitivity = sensitivity
        self._leeway = leeway
        self.baseline: Baseline | None = None
        self.trend = Trend()

    def is_leaving(self, step: int) -> bool:
        """Whether the loss is very high, or has recently been high for longer than noise is."""
        trend, base = self.trend, self.baseline
        if base is None or trend.away <= _CALM:
            return trend.very_high > 0
        spacing = (step - base.first_step) / base.count
        return trend.very_high > 0 or step - trend.left_at <= _SUSPECT_VALUES * spacing

    def pass_over(self, value: float) -> bool:
        """The fast path: only update the level, if the value is an ordinary one."""
        base, trend = self.baseline, self.trend
        if base is None or base.count < _LONG or base.count % _STRIDE == _STRIDE - 1:
            return False
        if trend.away or trend.spike_at is not None or trend.diverged_at is not None:
            return False
        is_usual = -0.5 * base.margin < value - base.level <= trend.usual_jump
        if not (is_usual and value - base.best <= 0.5 * base.margin):
            return False
        base.follow(value)
        return True

    def observe(self, value: float, step: int) -> Change | None:
        base, trend = self.baseline, self.trend
        if base is None or (base.count == 1 and self._is_mean_filling(base, value, step)):
            self._begin(value, step)
            return None
        base.follow(value)
        if trend.diverged_at is not None:
            return self._await_recovery(base, trend.diverged_at, value, step)

        margin = base.margin
        if value - base.best > 0.5 * margin:
            if divergence := self._stay_away(base, value, step):
                return divergence
        elif trend.away:
            trend.away -= 1
            trend.climb = trend.very_high = 0

        jump = value - (base.level if base.level > base.best else base.best)
        if jump < -0.5 * margin:
            base.notice_dip(step)
        spike = None
        if jump > margin and self._is_spike(base, jump):
            self._extend_spike(value, step)
        elif trend.spike_at is not None:
            spike = self._await_end_of_spike(base, trend.spike_at, value, step)
        elif jump > trend.open_jump:
            # It is usual only once it has passed, or a spike's first steps would excuse the rest.
            trend.open_jump = jump if base.count > _SPIKE_WARM_UP else min(jump, 2 * base.noise)
        else:
            usual = trend.usual_jump * (1 - 1 / (base.count + _JUMP_MEMORY))
            trend.usual_jump = usual if usual > trend.open_jump else trend.open_jump
            trend.open_jump = 0.0
        if trend.spike_at is None:
            self._learn(base, step)
        return spike

    def accept_level(self, step: int) -> Change | None:
        """Take a risen level as normal, since evaluation has improved. That ends a divergence."""
        base, began = self.baseline, self.trend.diverged_at
        if base is None or base.level - base.best <= 0.5 * base.margin:
            return None
        base.best, base.top = base.level, max(base.top, base.level)
        base.start = max(base.start, base.level)
        self.trend = Trend(usual_jump=self.trend.usual_jump)
        text = (
            f"is still high at step {step}, but evaluation has improved, so the rise did no harm."
        )
        return None if began is None else Change("recovered", "divergence", began, text)

    def _learn(self, base: Baseline, step: int) -> None:
        base.learn()
        if base.count < 100 or not base.count % _FIT_EVERY:
            base.fit_margin(step, self._sensitivity * self._leeway().sensitivity)

    def _begin(self, value: float, step: int) -> None:
        if value:  # a term that is exactly 0 from the start has not been switched on yet
            base = Baseline(step)
            base.follow(value)
            self._learn(base, step)
            self.baseline = base

    def _is_mean_filling(self, base: Baseline, value: float, step: int) -> bool:
        """Whether the rise is that of a running mean from 0: by its first value, then by less."""
        trend, gap = self.trend, max(1, step - base.first_step)
        slope = (value - base.level) / gap
        if trend.filling_slope:
            return 0 < slope < _FILLING[1] * trend.filling_slope
        first = base.level / min(max(1, base.first_step), gap)
        if is_filling := _FILLING[0] * first < slope < _FILLING[1] * first:
            trend.filling_slope = first
        return is_filling

    def _stay_away(self, base: Baseline, value: float, step: int) -> Change | None:
        trend, excess = self.trend, value - base.best
        if not trend.away:
            trend.left_at = step
        trend.away = min(trend.away + 1, len(base.recent))
        trend.very_high = trend.very_high + 1 if excess > _VERY_HIGH * base.margin else 0
        if self._climbs_away(base, value) and not self._may_heal(base, value, step):
            return self._diverge(base, value, step, "and climbing")
        if trend.very_high >= _VERY_HIGH_VALUES:
            now = median(base.recent[-_VERY_HIGH_VALUES:])
        elif base.level - base.best > base.margin and base.established and trend.away >= _CALM:
            now = median(base.recent[-1 - len(base.recent) // 2 :])
        else:
            return None
        if self._may_heal(base, now, step):
            return None
        return self._diverge(base, now, step, "and staying there")

    def _climbs_away(self, base: Baseline, value: float) -> bool:
        trend, excess = self.trend, value - base.best
        if trend.climb and value > base.recent[-2]:
            trend.climb += 1
            growth = _CLIMB_OF_TWO if trend.climb == 2 else _CLIMB_OF_THREE
            return excess > growth * trend.foot
        trend.climb = int(excess > base.margin)
        trend.foot = max(excess, trend.usual_jump)
        return False

    def _may_heal(self, base: Baseline, now: float, step: int) -> bool:
        """Whether to wait before alerting: a loss near zero may rise briefly."""
        progress, began = base.progress, self.trend.left_at
        is_brief = step - began < min(_SOLVED_STEPS, began - base.first_step)
        leeway = self._leeway()
        is_thrown = is_brief and abs(base.best) < _SOLVED * progress and leeway.sensitivity == 1
        share = 1.0 if is_thrown else leeway.excused
        return (now - base.best) * self._sensitivity < share * progress

    def _diverge(self, base: Baseline, now: float, step: int, how: str) -> Change:
        began = self.trend.left_at
        self.trend = Trend(usual_jump=self.trend.usual_jump, diverged_at=began)
        text = (
            f"has been diverging since step {began}: it was about {base.best:.4g} before, and at "
            f"step {step} it is {now:.4g} {how}."
        )
        return Change("divergence", "divergence", began, text)

    def _await_recovery(self, base: Baseline, began: int, value: float, step: int) -> Change | None:
        trend = self.trend
        trend.calm = trend.calm + 1 if value <= base.best + base.margin else 0
        # A margin that noise has widened must not let a loss be called back that is far from it.
        near = max(abs(base.best), _PROGRESS_LOST * base.progress)
        home = base.best + min(base.margin / 2, near if base.best > 0 else HUGE)
        if trend.calm < max(_CALM, len(base.recent) // 2) or base.level > home:
            return None
        trend.diverged_at = None
        text = (
            f"has recovered from the divergence that began at step {began}: it was about "
            f"{base.best:.4g} before, and at step {step} it is back at {value:.4g}."
        )
        return Change("recovered", "divergence", began, text)

    def _is_spike(self, base: Baseline, jump: float) -> bool:
        # Batch losses have long tails, of which a short series has seen little.
        unusual = (1 + 2 / self._sensitivity) * (1 + 2 * _SPIKE_WARM_UP / base.count)
        return base.count > _SPIKE_WARM_UP and jump > unusual * self.trend.usual_jump

    def _extend_spike(self, value: float, step: int) -> None:
        trend = self.trend
        if trend.spike_at is None:
            trend.spike_at, trend.peak, trend.open_jump = step, value, 0.0
        trend.peak = max(trend.peak, value)
        trend.calm = 0

    def _await_end_of_spike(
        self, base: Baseline, began: int, value: float, step: int
    ) -> Change | None:
        trend = self.trend
        back = value <= min(base.best + base.margin, base.level + base.margin / 2)
        trend.calm = trend.calm + 1 if back else 0
        if trend.calm < _CALM:
            return None
        trend.spike_at = None
        trend.usual_jump *= 1.5  # spikes that keep coming are this loss's noise
        text = (
            f"spiked at step {began}: it was about {base.best:.4g} before, reached "
            f"{trend.peak:.4g}, and at step {step} it is back at {value:.4g}."
        )
        return Change("spike", "divergence", began, text)
