"""The rule for a reward: it has collapsed when it gives back most of its gain, and stays there.

Rewards are noisier than losses, often 0 or 1, and dip for a while in most healthy runs. So the rule
looks at the whole run, as one does on a chart: the values are averaged in blocks that grow with the
run, and a *level* is the mean of a few neighbouring blocks.
"""

from dataclasses import dataclass, field
from math import inf, sqrt
from statistics import fmean

from .detection import Change
from .trend import begins_late

#: At this many, blocks are merged in pairs. A level then spans 7 to 14% of the run.
_MAX_BLOCKS = 128
#: The blocks of a level. A short run must hold four levels, so there they are fewer.
_WINDOW = 9
_MIN_VALUES = 20
#: "Most" of the gain. The collapse is over when less than half as much is lost.
_LOST = 0.6
#: The best and the worst level of pure noise are up to so many mean differences apart.
_NOISE_RANGE = 2.2
#: A gain below this share of the reward's size is the wandering of a plateau.
_LEAST_GAIN = 0.3
#: A reward that is still improving, however noisily, was at its best after this share of the run.
_PAST_BEST = 0.75


@dataclass(slots=True)
class Reward:
    """Detects the collapse of a reward. The fields are its whole state, and a stored format."""

    count: int = 0
    first_step: int = 0
    blocks: list[float] = field(default_factory=list)
    block_size: int = 1
    #: The mean of the block that is not yet full.
    open_block: float = 0.0
    #: The latest step at which the level was the best so far.
    best_step: int | None = None
    #: The analyzer's: the policy's statistics at that step, by name.
    policy_at_best: dict[str, float] = field(default_factory=dict)
    is_past_best: bool = False
    #: While it has collapsed, the level at which it will have recovered.
    recovers_at: float | None = None
    #: The first level, from before any blocks were merged.
    start: float | None = None
    #: Whether it has been near its best at any time after the first level's blocks.
    has_held: bool = False

    def observe(self, value: float, step: int, sensitivity: float) -> Change | None:
        if not self._add(value, step):
            return None
        window = min(_WINDOW, (len(self.blocks) + 3) // 4)
        starts = range(len(self.blocks) - window + 1)
        levels = [_trimmed_mean(self.blocks[start : start + window]) for start in starts]
        if self.block_size == 1 or self.start is None:
            self.start = levels[0]
        first, best, level = min(self.start, levels[0]), max(levels), levels[-1]
        self.has_held = max(levels[window:], default=-inf) >= best - _LEAST_GAIN * abs(best)
        if self.best_step is None or self.blocks[-1] >= level == best:
            self.best_step = step
        if self.count < _MIN_VALUES:
            return None
        self.is_past_best = levels.index(best) < _PAST_BEST * len(levels)
        if self.recovers_at is not None:
            if level < self.recovers_at:
                return None
            self.recovers_at = None
            text = f"has recovered: at step {step} it is back at {level:.4g}."
            return Change("recovered", "reward", self.best_step + 1, text)
        noise = self._noise(window, floor=min(first, level - (best - level)))
        too_much = _LOST * self._at_stake(first, best, noise, step) / sensitivity
        # One high block may be luck, but a second shows that the reward does not stay down.
        high = sorted(self.blocks[-window:])[-2]
        if best - level <= noise or best - high <= too_much:
            return None
        self.recovers_at = best - too_much / 2
        text = (
            f"has collapsed: it began at about {first:.4g}, was best at step {self.best_step} with "
            f"about {best:.4g}, and at step {step} it is down to {level:.4g}."
        )
        return Change("collapse", "reward", self.best_step + 1, text)

    def _add(self, value: float, step: int) -> bool:
        """Add a value to the open block, and say whether that has filled it."""
        if not self.count:
            self.first_step = step
        self.open_block += value / self.block_size
        self.count += 1
        if self.count % self.block_size:
            return False
        self.blocks.append(self.open_block)
        self.open_block = 0.0
        if len(self.blocks) == _MAX_BLOCKS:
            self.blocks = list(map(fmean, zip(self.blocks[::2], self.blocks[1::2], strict=True)))
            self.block_size *= 2
        return True

    def _noise(self, window: int, floor: float) -> float:
        """How far apart chance may put two levels. A huge penalty counts only down to `floor`."""
        blocks = [max(block, floor) for block in self.blocks]
        # Many logs hold a running mean, whose next neighbours differ too little to show its noise.
        pairs = zip(blocks, blocks[2:], strict=False)
        difference = fmean(abs(later - earlier) for earlier, later in pairs)
        return _NOISE_RANGE * difference * sqrt(_WINDOW / window)

    def _at_stake(self, first: float, best: float, noise: float, step: int) -> float:
        """The gain or, for a model that was as good from the start, the whole reward."""
        gain, is_resumed = best - first, begins_late(self.first_step, step, self.count)
        if gain > max(noise, _LEAST_GAIN * abs(best)) and not is_resumed:
            return gain
        # A reward that has never been above zero has nothing to lose: exploration makes it dip.
        return max(gain, abs(best)) if is_resumed or best > noise else inf


def _trimmed_mean(blocks: list[float]) -> float:
    """The mean without the two extremes. A median of rewards that are 0 or 1 would jump about."""
    return fmean(sorted(blocks)[1:-1] or blocks)
