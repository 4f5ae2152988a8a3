"""Rules for what tells of the optimizer: learning rate, gradient norm and loss scale.

Each is a dataclass whose fields are its whole state, and a stored format.
"""

from dataclasses import dataclass, field
from statistics import median

from .detection import Change, Detection

_TIER_VALUES = 8
_TIERS = 5


@dataclass(slots=True)
class ThinnedValues:
    """Steps and values: the last 8, the last 8 of every 8th, and so on."""

    count: int = 0
    tiers: list[list[tuple[int, float]]] = field(
        default_factory=lambda: [[] for _ in range(_TIERS)]
    )

    def add(self, step: int, value: float) -> None:
        count, point = self.count, (step, value)
        self.count += 1
        for tier in self.tiers:
            tier.append(point)
            if len(tier) > _TIER_VALUES:
                del tier[0]
            if count % _TIER_VALUES:
                break
            count //= _TIER_VALUES

    def is_at_a_ceiling(self) -> bool:
        """Whether the recent values have hit their maximum more than once, as clipped norms do."""
        values = dict(point for tier in self.tiers for point in tier).values()
        top = max(values, default=0.0) * (1 - 1e-5)  # clipping leaves rounding errors
        is_recent = any(value >= top for _, value in self.tiers[0])
        return is_recent and sum(value >= top for value in values) > 1

    def change(self, onset: int, step: int) -> tuple[float, float] | None:
        """The value before `onset`, and at `step`. The last one before may be the cause already."""
        points = sorted({(at, value) for tier in self.tiers for at, value in tier if at <= step})
        if not points:
            return None
        before = [value for at, value in points if at < onset][-3:] or [points[0][1]]
        return median(before) if len(before) == 3 else before[0], points[-1][1]


#: A rate is raised while it is this share of its peak above the lowest since that peak.
_RAISED = 0.02
#: A raised rate that stays the same for this many values is no cycle, but the new normal.
_STEADY_VALUES = 100
#: After so many values, no smooth warm-up jumps to this many times the peak. One that moves once
#: an epoch does, so a surge is forgotten when the run has stood it for as long again.
_SURGE = 5
_SURGE_FROM = 8
_CUT = 0.5


@dataclass(slots=True)
class Schedule:
    """The rate's cuts, its restarts up to a height that the run has stood, and its surges."""

    peak: float = 0.0
    low: float = 0.0
    last: float = 0.0
    count: int = 0
    steady: int = 0
    #: The peak before the latest surge, and the count at which it came.
    surged_from: float = 0.0
    surge_count: int = 0
    #: The last step at which the rate fell by half or more at once.
    cut_at: int | None = None
    #: The last step at which the rate was raised.
    raised_until: int | None = None
    is_raised: bool = False

    def observe(self, rate: float, step: int) -> None:
        self.count += 1
        self.steady = self.steady + 1 if rate == self.last else 0
        if 0 < rate <= _CUT * self.last:
            self.cut_at = step
        self.last = rate
        if self.count > _SURGE_FROM and rate > _SURGE * self.peak:
            self.surged_from, self.surge_count = self.peak, self.count
        if rate > self.peak * (1 + _RAISED * self.is_raised) or rate < self.low:
            self.peak, self.low = max(rate, self.peak), rate
        is_raised = rate > self.low + _RAISED * self.peak
        if is_raised and self.steady <= min(_STEADY_VALUES, self.count / 4):
            self.is_raised, self.raised_until = True, step
        else:
            self.is_raised = False

    @property
    def has_surged(self) -> bool:
        return self.last > 2 * self.surged_from > 0 and self.count <= 2 * self.surge_count

    def explains(self, fall: Detection) -> bool:
        """Whether the rate was cut during a fall of the loss, or just before it."""
        return self.cut_at is not None and self.cut_at >= 2 * fall.first_step - fall.step

    def covers(self, step: int) -> bool:
        """Whether the rate has been raised at any time since `step`."""
        return self.raised_until is not None and (self.is_raised or step <= self.raised_until)


#: A scaler that looks for its scale halves it, and has to be this far down before it is lost.
_LOST_SCALE = 1.0
_SCALE_FALL = 1000


@dataclass(slots=True)
class LossScale:
    """Finds a loss scale that has collapsed: step after step overflowed, and was skipped."""

    peak: float = 0.0
    #: The last step at which it was not falling, and its value then, or 0 if that was the first.
    held_until: int = 0
    held: float = 0.0
    last: float = 0.0
    is_lost: bool = False

    def observe(self, scale: float, step: int) -> Change | None:
        has_grown, self.peak = scale > self.last, max(scale, self.peak)
        if scale >= self.last and not self.is_lost and scale > _LOST_SCALE:
            self.held_until, self.held = step, scale if self.last else 0.0
        self.last = scale
        if self.is_lost and has_grown:  # it grows only after many good steps
            self.is_lost, self.peak = False, scale
            text = f"is growing again: at step {step} it is {scale:.4g}."
            return Change("recovered", "loss_scale", self.held_until, text)
        # No scaler starts below 1. That is a term of the loss, on the scale of something.
        if self.is_lost or self.peak < 1 or scale > min(_LOST_SCALE, self.peak / _SCALE_FALL):
            return None
        self.is_lost = True
        text = (
            f"has collapsed from {self.peak:.4g} to {scale:.4g} at step {step}. The gradients are "
            "not finite at any scale, so every step is skipped."
        )
        last_good = (self.held_until, self.held) if self.held else None
        return Change("collapse", "loss_scale", self.held_until, text, last_finite=last_good)
