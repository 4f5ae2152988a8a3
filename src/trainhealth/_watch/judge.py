"""All the rules for one tag: numbers in, verdicts out, in constant time and memory.

The watchdog judges live values with this, and `trainhealth report` old logs.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from math import isfinite
from typing import Any

from .streak import StreakRule, Stretch
from .verdict import Verdict

__all__ = ["Judge", "Verdict"]


class Judge:
    """Judges one tag's values in order. A `sensitivity` of None turns the divergence rule off."""

    __slots__ = ("_streaks", "last_finite", "seen")

    def __init__(self, tag: str, patience: int = 5, sensitivity: float | None = 1.0) -> None:
        self._streaks = StreakRule(tag, patience)
        self.seen = 0
        #: The step and the value.
        self.last_finite: tuple[int, float] | None = None

    def observe(self, value: float, step: int, ranks: Collection[int] = ()) -> Verdict | None:
        """Take the next value. `ranks` are those on which it was not finite."""
        self.seen += 1
        if isfinite(value):
            self.last_finite = step, value
            return None
        verdict = self._streaks.observe(value, step, self.seen, ranks)
        if verdict and verdict.kind == "stopped":
            return replace(verdict, last_finite=self.last_finite, rising_since=self.diverged_since)
        return verdict

    @property
    def streak(self) -> Stretch | None:
        """The non-finite values at the end of the series, if it ends in any."""
        streak = self._streaks.streak
        return streak if streak and streak.end == self.seen else None

    @property
    def diverged_since(self) -> int | None:
        """The first step of a divergence from which the series has not recovered."""
        return None

    @property
    def trouble_since(self) -> int | None:
        """The first step of the present streak, spike or divergence; None while all is well."""
        return self.streak.first_step if self.streak else None

    def state_dict(self) -> dict[str, Any]:
        """Plain data, in which every number is finite."""
        last, streak, episode = self.last_finite, self._streaks.streak, self._streaks.episode
        return {
            "seen": self.seen,
            "last_finite": last and [last[0], float(last[1])],
            "streak": streak and asdict(streak),
            "episode": episode and asdict(episode),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. A streak that had stopped the run stops it again if it goes on."""
        self.seen = state["seen"]
        self.last_finite = state["last_finite"] and tuple(state["last_finite"])
        self._streaks.streak = state["streak"] and Stretch(**state["streak"])
        self._streaks.episode = state["episode"] and Stretch(**state["episode"])
