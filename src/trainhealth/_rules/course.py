"""Rules for the course of a loss that no margin above its best level can see.

Each is a dataclass whose fields are its whole state, and a stored format. It gives "recovered"
when its trouble is over.
"""

import math
from dataclasses import dataclass, field
from statistics import median

from .._text import counted
from .detection import Change
from .trend import Baseline, begins_late

#: A loss that lives near zero, as a policy's does, moves by large factors and is none the worse.
_SMALLEST_SIZE = 0.05
_FIRST_VALUES = 9
#: The usual size may grow as this power of the number of values. An explosion outruns any power.
_GROWTH_POWER = 2
_IN_A_ROW = 3
#: A runaway is reported again after so many. A heavy-tailed term often has a few in a row.
_LASTING_VALUES = 20
#: A loss is back when it is within this many times its usual size.
_BACK = 4


@dataclass(slots=True)
class Runaway:
    """Finds values that are orders of magnitude beyond the usual size, of either sign."""

    count: int = 0
    first_sizes: list[float] = field(default_factory=list)
    usual: float = 0.0
    #: The step since which the values have been larger than usual, if they are.
    above_since: int | None = None
    #: How many values in a row were beyond the bar, or below it if negative, and the largest.
    beyond: int = 0
    peak: float = 0.0
    began: int | None = None

    @property
    def has_lasted(self) -> bool:
        return self.beyond >= _LASTING_VALUES

    def observe(
        self, value: float, step: int, factor: float, *, may_grow: bool = True
    ) -> Change | None:
        size = abs(value)
        self.count += 1
        if size <= self.usual and not self.beyond:
            self.usual *= 1 - 1 / self.count
            self.above_since = None
            return None
        if self.count <= _FIRST_VALUES:
            self.first_sizes.append(size)
            self.usual = median(self.first_sizes) if self.count == _FIRST_VALUES else 0.0
            return None
        if self.above_since is None:
            self.above_since = step
        usual = max(self.usual, _SMALLEST_SIZE)
        if size > usual * (factor if self.began is None else _BACK):
            return self._go_beyond(value, step, self.above_since)
        if self.beyond:
            return self._come_back(value, step, self.above_since)
        if may_grow:
            self.usual = min(size, usual * (1 + _GROWTH_POWER / self.count))
        return None

    def _go_beyond(self, value: float, step: int, since: int) -> Change | None:
        self.beyond = max(self.beyond, 0) + 1
        self.peak = max(self.peak, value, key=abs)
        if self.beyond != (_IN_A_ROW if self.began is None else _LASTING_VALUES):
            return None
        self.began = since
        text = (
            f"has run away since step {since}: its size was about {self.usual:.4g} before, and at "
            f"step {step} it is {value:.4g}."
        )
        return Change("divergence", "divergence", since, text, is_runaway=True)

    def _come_back(self, value: float, step: int, since: int) -> Change | None:
        self.beyond = min(self.beyond, 0) - 1
        if self.beyond > -_IN_A_ROW:
            return None
        began, peak = self.began, self.peak
        self.began, self.above_since, self.beyond, self.peak = None, None, 0, 0.0
        back = f"at step {step} it is back at {value:.4g}"
        if began is not None:
            text = f"has recovered from running away at step {began}: {back}."
            return Change("recovered", "divergence", began, text, is_runaway=True)
        if abs(value) > _BACK * max(self.usual, _SMALLEST_SIZE):
            return None
        text = f"spiked at step {since}: it reached {peak:.4g}, and {back}."
        return Change("spike", "divergence", since, text, is_runaway=True)


#: A likelihood may be negative, but it levels off within this many times its first size, or 1.
_DEEPEST = 100


def has_no_floor(base: Baseline, step: int) -> Change | None:
    """Find a loss that falls without bound, as a power of time: too slowly for `Runaway`."""
    if base.level >= -_DEEPEST * max(abs(base.top), 1.0):
        return None
    text = (
        f"has run away downwards: it began at about {base.top:.4g}, and at step {step} it is "
        f"{base.recent[-1]:.4g}. Look for a wrong sign, or labels out of range."
    )
    return Change("divergence", "divergence", base.dip_step or base.first_step, text)


#: A loss that has come below this share of its start may be rounded to 0, or be a satisfied hinge.
_NEARLY_SOLVED = 0.01
#: So may any below this, in a log of three or four decimals.
_ROUNDED = 1e-3
_ZEROS_FROM_THE_START = 20
#: Each zero of the longest earlier streak asks for this many more.
_ZEROS_PER_ZERO = 10


@dataclass(slots=True)
class Zeros:
    """Finds a loss that stays exactly 0, as with a hidden NaN or batches without labels."""

    count: int = 0
    first_step: int = 0
    longest: int = 0
    #: The level and the step before the streak. None if there has been no other value.
    level: float | None = None
    last_good_step: int | None = None
    is_abrupt: bool = False
    is_dead: bool = False

    def add(self, step: int, before: int, base: Baseline | None, patience: int) -> Change | None:
        if not self.count:
            self.first_step, self.level = step, base.level if base else None
            self.last_good_step = before if base else None
            self.is_abrupt = base is None or base.level > max(
                _NEARLY_SOLVED * abs(base.start), _ROUNDED
            )
        self.count += 1
        needed = patience + _ZEROS_PER_ZERO * self.longest
        if base is None or not base.established:  # it may be a loss that is often 0
            needed = max(needed, _ZEROS_FROM_THE_START)
        if self.is_dead or not self.is_abrupt or self.count < max(needed, _IN_A_ROW):
            return None
        self.is_dead = True
        after = "" if self.level is None else f", after about {self.level:.4g}"
        text = (
            f"has been exactly 0 since step {self.first_step}{after}. A filter that hides NaN does "
            "that, and so do labels that are all ignored."
        )
        return Change("collapse", "zero", self.first_step, text)

    def end(self, value: float, step: int) -> Change | None:
        was_dead, count = self.is_dead, self.count
        self.count, self.is_dead = 0, False
        if self.level is not None:
            self.longest = max(self.longest, count)
        if not was_dead:
            return None
        text = f"is {value:.4g} at step {step}, after {counted(count, 'zero')}."
        return Change("recovered", "zero", self.first_step, text)


#: Each repeat of the longest earlier streak, as in a log of few digits, asks for this many more.
_REPEATS = 10


@dataclass(slots=True)
class Frozen:
    """Finds a loss that repeats to the last digit: the weights no longer change."""

    repeats: int = 0
    longest: int = 0
    first_step: int = 0
    is_frozen: bool = False

    def observe(self, value: float, step: int, last: float | None) -> Change | None:
        if value != last:
            was_frozen, began = self.is_frozen, self.first_step
            self.longest = max(self.longest, self.repeats)
            self.repeats, self.first_step, self.is_frozen = 0, step, False
            if not was_frozen:
                return None
            text = f"is changing again: at step {step} it is {value:.4g}."
            return Change("recovered", "stalled", began, text)
        self.repeats += 1
        # A number of three digits or fewer may be a placeholder, or a slow loss that was rounded.
        is_due = self.repeats == _REPEATS * (1 + self.longest)
        if not is_due or math.isclose(value, float(f"{value:.2e}"), rel_tol=1e-6):
            return None
        self.is_frozen = True
        text = f"has been frozen at {value:.6g} since step {self.first_step}."
        return Change("stalled", "stalled", self.first_step, text)


#: A level holds while it stays above this share of itself.
_HOLDS = 0.8
#: A plateau is a level that held for this share of the run, and for this many values.
_PLATEAU_SHARE = 0.3
_PLATEAU_VALUES = 30
#: Below this share of the start, a fall is what a lower rate does to a problem half solved.
_HIGH_PLATEAU = 0.15
_FALL = 20


@dataclass(slots=True)
class Fall:
    """Finds a fall from a long plateau to nearly 0, far faster than the learning before it."""

    level: float = 0.0
    held_from: int = 0
    #: The last step at which the loss was no lower than the level.
    held_until: int = 0
    #: The last plateau's level, its last step, and the count by which a fall must be complete.
    plateau: float = 0.0
    left_at: int = 0
    deadline: int = 0
    has_fallen: bool = False

    def observe(self, base: Baseline, step: int) -> Change | None:
        level, count = base.level, base.count
        if self.has_fallen:
            if level < _HOLDS * self.plateau:
                return None
            self.has_fallen, self.deadline = False, 0
            text = f"is back at {level:.4g} at step {step}, after its fall."
            return Change("recovered", "collapse", self.left_at, text)
        if level < _HOLDS * self.level or not self.held_from:
            is_long = count - self.held_from >= max(_PLATEAU_VALUES, _PLATEAU_SHARE * count)
            if self.held_from and is_long and self.level > _HIGH_PLATEAU * base.start > _ROUNDED:
                # A model that had learned nothing yet may suddenly start to learn.
                has_learned = self.level < _HOLDS * base.start
                self.plateau, self.left_at = self.level, self.held_until
                self.deadline = count + int(count * (_PLATEAU_SHARE if has_learned else 0.02))
            self.level, self.held_from = level, count
        if base.recent[-1] >= _HOLDS * self.level:
            self.held_until = step
        if count > self.deadline or not 0 < level < self.plateau / _FALL or base.ordered[0] < 0:
            return None
        self.has_fallen = True
        text = (
            f"has fallen implausibly since step {self.left_at}: it had settled near "
            f"{self.plateau:.4g}, and at step {step} it is {level:.4g}. Look for a loader that "
            "repeats a batch, or labels that leak into the input."
        )
        return Change("collapse", "collapse", self.left_at, text)


#: Overfitting at the start of an epoch, where the training loss falls too, stays well below this.
_FAR_WORSE = 1.5


@dataclass(slots=True)
class DataChange:
    """Finds an evaluation loss that is far worse since the training loss changed its level."""

    #: The step of that change, and the evaluation before it, or 0 if it was rising already.
    step: int = 0
    before: float = 0.0
    is_worse: bool = False

    def note_change(self, step: int, own: Baseline, rising_since: int | None) -> None:
        """Record that the training loss changed at `step`, perhaps some evaluations ago."""
        if step <= self.step or self.is_worse:
            return
        self.step, self.before = step, 0.0
        if rising_since is not None and rising_since >= step:
            self.before = own.best
        elif _HOLDS * own.level <= own.best:
            self.before = min(own.recent[-5:])

    def observe(self, own: Baseline, training: Baseline, step: int) -> Change | None:
        latest, value, was_worse = own.recent[-2:], own.recent[-1], self.is_worse
        bar = _FAR_WORSE * self.before
        self.is_worse = (max if was_worse else min)(latest) > bar > 0
        if max(latest) <= bar and training.count >= training.dip_until:
            self.before = 0.0  # what comes so long after the fall is not its doing
        if self.is_worse == was_worse:
            return None
        if was_worse:
            text = f"is back at {value:.4g} at step {step}."
            return Change("recovered", "collapse", self.step, text)
        text = (
            f"has risen from {self.before:.4g} to {value:.4g} since the training loss suddenly "
            f"changed at step {self.step}. Look for a change in the data there."
        )
        return Change("collapse", "collapse", self.step, text)


#: The values that show where the loss started, and all that it takes to judge.
_START_VALUES = 20
_STALL_VALUES = 50
#: In wider scatter a gain could hide, as it does in fine-tuning and in diffusion models.
_MAX_SCATTER = 0.1
#: A loss has learned once it has surely gained this share of its start.
_GAIN = 0.03


@dataclass(slots=True)
class Stall:
    """Finds no gain since the start, in a loss that is steady enough to show one."""

    count: int = 0
    first_step: int = 0
    first: float = 0.0
    start: float = 0.0
    mean: float = 0.0
    #: The mean squared distance from the mean, as a share of its square.
    variance: float = 0.0
    has_learned: bool = False
    is_told: bool = False

    def add(self, value: float, step: int) -> None:
        self.count += 1
        if self.count == 1:
            self.first_step, self.first = step, value
        distance = value - self.mean
        self.mean += distance / self.count
        if self.count <= _START_VALUES:
            self.start = self.mean
        if self.count > 1:
            share = min(abs(distance) / (abs(self.mean) or 1.0), 1e3)
            self.variance += (share * share - self.variance) / (self.count - 1)

    def is_flat(self, step: int) -> bool:
        """Whether the loss has shown no gain.

        Never for a log that begins late: that run was resumed, and did its learning before.
        """
        if self.count < 2 * _START_VALUES or self.has_learned or self.variance > _MAX_SCATTER**2:
            return False
        if self.first - self.mean > max(_GAIN, 3 * math.sqrt(self.variance)) * abs(self.mean):
            return False  # it learned at once
        gain, error = self._gain()
        return abs(gain) <= 2 * error and not begins_late(self.first_step, step, self.count)

    def _gain(self) -> tuple[float, float]:
        """How far the later values are below the first, and the standard error of that."""
        later = self.count - _START_VALUES
        error = math.sqrt(self.variance * (1 / _START_VALUES + 1 / later)) * abs(self.mean)
        return (self.start - self.mean) * self.count / later, error

    def observe(self, base: Baseline, step: int) -> Change | None:
        """Give "stalled" each time that the loss is flat, until the analyzer sets `is_told`."""
        if self.count <= _START_VALUES:
            return None
        (gain, error), least = self._gain(), _GAIN * abs(self.start)
        scatter = math.sqrt(self.variance) * abs(self.mean)
        latest = (base.recent[-1] + base.recent[-2]) / 2
        has_dropped = self.start - base.level > max(least, 3 * scatter)
        self.has_learned = has_dropped or gain > max(least, 4 * error)
        if self.has_learned and self.is_told:
            self.is_told = False
            text = f"is learning now: at step {step} it is {base.level:.4g}."
            return Change("recovered", "stalled", self.first_step, text)
        if self.is_told or self.count < _STALL_VALUES or not self.is_flat(step):
            return None
        if abs(self.start - latest) > 2 * scatter:
            return None  # it may be taking off just now
        text = (
            f"has not improved since the start: it began at about {self.start:.4g}, and at step "
            f"{step} it is {base.level:.4g}."
        )
        return Change("stalled", "stalled", self.first_step, text)
