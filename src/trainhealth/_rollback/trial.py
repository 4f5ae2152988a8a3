"""Whether earlier weights do better on the data that comes now: losses in, a verdict out.

A high loss does not tell damaged weights from a harder task. So a few steps are computed with a
snapshot's weights, and make no update. Each of their losses is above or below a bar, halfway
between the snapshot's old level and the present one, and a sequential test weighs how often each
kind of weights has been below it. That takes two steps to reject where the levels lie far apart,
and more where batches are noisy. Earlier weights that win must win once more, against the next
ordinary steps, since a stretch of hard data may have ended just then.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple, Self

#: A smaller rise, as a share of the old level, is not worth the steps that a rollback loses.
_LEAST_RISE = 0.075
#: By so much more often must the old losses be below the bar, for a few steps to tell them apart.
_LEAST_SEPARATION = 0.4
#: Log odds. Wrongly keeping a rollback does more harm than wrongly undoing one, which is retried.
_ODDS_TO_WIN, _ODDS_TO_LOSE = math.log(1e3), -math.log(1e2)
#: Fewer wins may all be on one of several tasks that take turns.
_FEWEST_STEPS, _MOST_STEPS = 6, 24
#: Where the loss has risen by a smaller factor, a few easy batches may look like a win.
_CLEAR_RISE = 4


def has_risen(old: float, new: float) -> bool:
    return new - old > _LEAST_RISE * abs(old)


def halfway(low: float, high: float) -> float:
    """The middle of two levels of a loss: by their ratio, if they are positive."""
    return math.sqrt(low * high) if 0 < low < high else (low + high) / 2


class Contest(NamedTuple):
    """One snapshot against the present weights."""

    snapshot: int
    bar: float
    #: The share of the losses below the bar, with the snapshot's weights then and the present ones.
    share_then: float
    share_now: float
    mean_then: float
    mean_now: float
    #: How many steps a win takes at least.
    fewest_steps: int

    @classmethod
    def of(cls, snapshot: int, then: Sequence[float], now: Sequence[float]) -> Self | None:
        """Set up a contest, or return None unless the loss is clearly higher than it was."""
        if not (then and now):
            return None
        old, new = median(then), median(now)
        bar = halfway(old, new)
        shares = [
            (sum(loss < bar for loss in each) + 0.5) / (len(each) + 1) for each in (then, now)
        ]
        if not has_risen(old, new) or shares[0] - shares[1] < _LEAST_SEPARATION:
            return None
        fewest_steps = _FEWEST_STEPS * (1 if new - old > (_CLEAR_RISE - 1) * abs(old) else 2)
        return cls(snapshot, bar, shares[0], shares[1], fmean(then), fmean(now), fewest_steps)

    def log_odds(self, losses: Iterable[float]) -> float:
        """The log odds that these losses are of the old level, rather than the present one."""
        below = math.log(self.share_then / self.share_now)
        above = math.log((1 - self.share_then) / (1 - self.share_now))
        return sum(below if loss < self.bar else above for loss in losses)


class Trial:
    """Tries snapshots in turn, until one has won or all have lost. `onset` is the trouble's."""

    def __init__(self, contests: Sequence[Contest], onset: int) -> None:
        self.onset = onset
        self._contests = list(contests)
        self._losses: list[float] = []
        self._steps = 0
        #: Of the ordinary steps after a snapshot has won. None until then.
        self._controls: list[float] | None = None
        #: The steps that have made no update.
        self.cost = 0
        self.winner: int | None = None
        #: The median loss with the winner's weights, and with the present ones after that.
        self.levels = math.nan, math.nan
        #: Whether the present weights have done as well as the winner, in the end.
        self.has_healed = False

    @property
    def is_over(self) -> bool:
        return not self._contests

    @property
    def snapshot(self) -> int | None:
        """The snapshot whose weights the next step is to be computed with, if any."""
        return self._contests[0].snapshot if self._contests and self._controls is None else None

    @property
    def snapshots(self) -> list[int]:
        """The snapshots that have not lost yet."""
        return [contest.snapshot for contest in self._contests]

    def note_step(self, loss: float | None) -> None:
        """Record a step's loss, or None if it tells nothing, as with bad data."""
        self._steps += 1
        if self._controls is None:
            self._note_attempt(self._contests[0], loss)
        else:
            self._note_control(self._contests[0], self._controls, loss)

    def _note_attempt(self, contest: Contest, loss: float | None) -> None:
        self.cost += 1
        losses = self._losses
        losses += [loss] if loss is not None and math.isfinite(loss) else []
        odds = contest.log_odds(losses)
        is_ahead = odds >= _ODDS_TO_WIN and len(losses) >= contest.fewest_steps
        if is_ahead and fmean(losses) < (contest.mean_then + contest.mean_now) / 2:
            self._controls, self._steps = [], 0
        elif odds <= _ODDS_TO_LOSE or is_ahead or self._steps >= _MOST_STEPS:
            self._contests, self._losses, self._steps = self._contests[1:], [], 0

    def _note_control(self, contest: Contest, controls: list[float], loss: float | None) -> None:
        controls += [] if loss is None else [loss]
        if len(controls) >= len(self._losses) or self._steps >= _MOST_STEPS:
            controls = controls or [contest.mean_now]
            earlier, present = self.levels = median(self._losses), median(controls)
            is_clear = present >= contest.bar or min(controls) > max(self._losses)
            self.has_healed = not (is_clear and has_risen(earlier, present))
            self.winner, self._contests = None if self.has_healed else contest.snapshot, []
