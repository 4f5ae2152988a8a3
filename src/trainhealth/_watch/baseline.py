"""What is normal for a loss: its level, its best level, and how far above that is too far.

The level is a running median, so a few wild values do not move it. Comparisons stand in for `min`
and `max` where every value passes: in Python 3.11 those calls are slow.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field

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
_RELATIVE_RISE = 0.4
#: Momentum makes a loss rebound at the start: at step 30, by up to a third of what it has gained.
_SETTLING_STEPS = 10
#: The share of its progress that a loss can always give back. Near zero, nothing else tells that
#: a rise from 1e-9 to 1e-6 does not matter.
_NEGLIGIBLE = 0.002
#: About three standard deviations: more than a full window's median wanders in a million
#: values. It is doubled at `_NOISE_DOUBT` values, when the noise is still poorly known.
_NOISE_RISE = 5.5
_NOISE_DOUBT = 20
#: Noise is a mean over about the last quarter of the series, but over no more values than this.
_NOISE_MEMORY = 300


@dataclass(slots=True)
class Baseline:
    first_step: int
    count: int = 0
    sparse: bool = False
    #: The window in the order of arrival, and sorted.
    recent: list[float] = field(default_factory=list)
    ordered: list[float] = field(default_factory=list)
    level: float = 0.0
    #: The level over the first few values. The very first is often thousands of times higher.
    start: float = 0.0
    best: float = 0.0
    noise: float = 0.0
    margin: float = 0.0

    @property
    def established(self) -> bool:
        return self.count >= (_MIN_WINDOW if self.sparse else 2 * _MIN_WINDOW)

    def follow(self, value: float) -> None:
        """Move the level. Wherever Ctrl-C interrupts this, `ordered` holds all of `recent`."""
        recent, ordered = self.recent, self.ordered
        insort(ordered, value)
        recent.append(value)
        self.count += 1
        if len(recent) > _MAX_WINDOW or len(recent) > self._room():
            del ordered[bisect_left(ordered, recent.pop(0))]
        self.level = ordered[(len(ordered) - 1) // 2]

    def _room(self) -> int:
        return _MIN_WINDOW + self.count // (_SPARSE_GROWTH if self.sparse else _GROWTH)

    def learn(self, step: int, sensitivity: float) -> None:
        """Take the value just followed as normal."""
        count = self.count
        if count >= 3:
            # Only a zigzag is noise: how far a value sticks out from both of its neighbours.
            # A climb, a descent and a lasting jump all measure 0.
            recent = self.recent
            low, middle, high = recent[-3], recent[-2], recent[-1]
            if low > high:
                low, high = high, low
            zigzag = middle - high if middle > high else low - middle if middle < low else 0.0
            if zigzag > self.margin:
                zigzag = self.margin  # or one spike would hide all that follows
            # Noise follows the loss. It is quick to do so on the way down, and slow on the way
            # up, where the margin would keep ahead of a noisy climb.
            if self.level - self.best > 0.5 * self.margin:
                memory = count - 2
            elif count < 4 * _NOISE_MEMORY:
                memory = min(count - 2, _NOISE_DOUBT + count // 4, _NOISE_MEMORY)
            else:
                memory = _NOISE_MEMORY
            self.noise += (zigzag - self.noise) / memory
        if self.level < self.best or count <= 3:
            self.best = self.level
        if count <= _MIN_WINDOW:
            self.start = self.level
        # In a long series, nothing that the margin depends on moves fast.
        if count < 100 or not count % 8:
            steps = max(step - self.first_step + 1, count)
            self.sparse = steps > _SPARSE_STEPS * max(count - 1, 1)
            self.margin = self._allowance(steps) / sensitivity

    def _allowance(self, steps: int) -> float:
        size, progress = abs(self.best), self.start - self.best
        if self.best < 0:
            # Zero is no floor for this loss, so its distance from zero may be any constant.
            size = min(size, max(progress, size / 10))
        settling = _SETTLING_STEPS / steps
        drift = size * _RELATIVE_RISE * (1 + settling)
        scatter = self.noise * _NOISE_RISE * (1 + _NOISE_DOUBT / self.count)
        if self.sparse and self.best > 0 and self.ordered[0] > 0:
            excused = max(size * _SPARSE_SCATTER, progress * _SPARSE_SCATTER_OF_PROGRESS)
            scatter = min(scatter, excused)
        return max(drift, scatter, progress * max(settling, _NEGLIGIBLE))
