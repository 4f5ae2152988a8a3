"""The learning rate after a rollback: the factor on the scheduled one, and applying it."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from torch.optim import Optimizer

_RATES_KEPT = 512
#: A warm-up never takes the rate so far above the highest in the first half of the run. Once a
#: divergence has returned, the second ratio is suspect enough.
RATE_JUMP, RATE_RISE = 5.0, 1.2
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

    def schedule(self, step: int, rate: float) -> None:
        if rate < _SUDDEN_FALL * self.latest:
            self.peak *= rate / self.latest
            if self.ceiling and rate < min(self.latest / 2, RATE_JUMP * self.usual):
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

    def cap_if_risen(self, step: int, onset: int, ratio: float) -> bool:
        """Set the ceiling if the rate was `ratio` times its old peak at `onset`, and still is."""
        before = [rate for when, rate in self.history if when < onset]
        at_onset = next((rate for when, rate in self.history if when >= onset), self.latest)
        if self.ceiling or not before or (usual := median(before)) <= 0:
            return False
        if min(at_onset, self.latest) <= ratio * max(before[: (len(before) + 1) // 2]):
            return False
        self.ceiling, self.ceiling_since, self.peak = usual * self.backoff, step, self.latest
        self.usual, self.backoff = usual, 1.0
        return True

    def lift_ceiling(self, step: int, lr_factor: float) -> bool:
        """Raise the ceiling by one stage, each time that the run has doubled in length."""
        if self.ceiling is None or not self.history:
            return False
        wait = max(_MIN_CEILING_WAIT, self.ceiling_since - self.history[0][0])
        if step - self.ceiling_since < wait:
            return False
        lifted = self.ceiling / lr_factor
        self.ceiling, self.ceiling_since = lifted if lifted < self.peak else None, step
        return True


class LoweredRates:
    """Lowers an optimizer's rates for the length of each update alone.

    So a scheduler, or a loop that sets the rate by hand, always finds what it has left there, and
    so does a checkpoint.
    """

    def __init__(self) -> None:
        #: For each optimizer, the keys of its groups that its update changes, as Prodigy's does.
        self.group_state: defaultdict[Optimizer, set[str]] = defaultdict(set)
        #: During an update: each group's optimizer, the group, its scheduled rate, and a copy.
        self._groups: list[tuple[Optimizer, dict[str, Any], Any, dict[str, Any]]] = []

    def begin(self, optimizer: Optimizer, factor: float) -> None:
        self.end()
        for group in optimizer.param_groups:
            rate = group.get("lr")
            if factor != 1 and rate is not None:
                group["lr"] = rate * factor
            self._groups.append((optimizer, group, rate, dict(group)))

    def end(self) -> None:
        for optimizer, group, rate, before in self._groups:
            changed = (key for key, value in group.items() if before.get(key) is not value)
            self.group_state[optimizer].update(changed)
            if rate is not None and group.get("lr") is before["lr"]:
                group["lr"] = rate
        self._groups = []
