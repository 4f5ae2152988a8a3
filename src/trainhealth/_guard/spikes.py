"""When a finite step is too extreme to apply: numbers in, decisions out, in constant memory.

Deviations from a recent mean do not serve: with small batches, a model that has nearly converged
meets a hard sample a million times its usual loss, and must learn from it. So a limit lies far
above the largest recent value, and also well above the largest that the run has ever survived.

Extreme steps that keep coming are the data, such as a rare task or a rare large reward, and are
applied. A wrong label or two that come back in each epoch are not.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

#: What is measured of each step.
MEASURES = ("loss", "gradient norm")

#: In the first steps little is known of the level, so the limit is this many times higher.
_WARM_UP, _WARM_UP_RATIO = 8, 1e4
_WINDOW = 100
_OVER_RECENT, _OVER_PEAK = 50.0, 10.0
#: Below the first nothing is extreme. The second keeps a wild start from excusing all that follows.
_LOWEST, _HIGHEST_FROM_PEAK = 10.0, 1000.0
#: An extreme step is applied if so many others, within this ratio of its size, were in the span.
_PRECEDENTS, _SIMILAR_RATIO, _SPAN = 8, 100.0, 10_000
#: Samples that come back count too, once so many different ones have been extreme.
_FEWEST_SAMPLES = 4
_MAX_REMEMBERED = 256


@dataclass(slots=True)
class _Peaks:
    """The largest magnitudes of one measure. The fields are a stored format."""

    count: int = 0
    ever: float = 0.0
    window: float = 0.0
    last_window: float = 0.0
    #: The second largest of the warm-up.
    second: float = 0.0

    def add(self, value: float) -> None:
        if self.count % _WINDOW == 0:
            self.last_window, self.window = self.window, 0.0
        self.count += 1
        if self.count <= _WARM_UP:
            self.second = max(self.second, min(self.ever, value))
        self.window, self.ever = max(self.window, value), max(self.ever, value)
        # A bad sample in the very first step must not excuse its own return in each epoch.
        if self.count == _WARM_UP and self.ever > _warm_up_limit(self.second):
            self.window = self.ever = self.second

    @property
    def recent(self) -> float:
        return max(self.window, self.last_window)

    @property
    def limit(self) -> float:
        if self.count < _WARM_UP:
            return _warm_up_limit(self.ever) if self.count else math.inf
        from_peak = min(_OVER_PEAK * self.ever, _HIGHEST_FROM_PEAK)
        return max(_OVER_RECENT * self.recent, from_peak, _LOWEST)


def _warm_up_limit(level: float) -> float:
    return _WARM_UP_RATIO * max(level, 1.0)


class SpikeRule:
    """Learns the limits for the `MEASURES` from the steps that are applied."""

    def __init__(self) -> None:
        self._peaks = [_Peaks() for _ in MEASURES]
        #: Of the latest extreme steps: the number, the measure and its size.
        self._precedents: deque[tuple[int, int, float]] = deque(maxlen=_MAX_REMEMBERED)

    def limit(self, measure: int) -> float:
        return self._peaks[measure].limit

    def recent_peak(self, measure: int) -> float:
        return self._peaks[measure].recent

    @property
    def largest_gradient(self) -> float:
        """The largest norm that has been applied."""
        return self._peaks[1].ever

    def first_over_limit(self, values: Sequence[float | None]) -> int | None:
        """The first measure whose value is finite and extreme."""
        for measure, value in enumerate(values):
            if value and _LOWEST < abs(value) < math.inf and abs(value) > self.limit(measure):
                return measure
        return None

    def note_applied(self, values: Sequence[float | None]) -> None:
        for peaks, value in zip(self._peaks, values, strict=True):
            if value is not None and math.isfinite(value):
                peaks.add(abs(value))

    def admits(self, step: int, measure: int, value: float, *, is_return: bool = False) -> bool:
        """Take note of an extreme step, and say whether enough like it have come to apply it."""
        size = abs(value)
        similar = sum(
            kind == measure and step - when <= _SPAN and _are_similar(size, other)
            for when, kind, other in self._precedents
        )
        if not is_return or similar >= _FEWEST_SAMPLES:
            self._precedents.append((step, measure, size))
        return similar >= _PRECEDENTS

    def state_dict(self) -> dict[str, Any]:
        precedents = list(map(list, self._precedents))
        return {"peaks": list(map(asdict, self._peaks)), "precedents": precedents}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._peaks = [_Peaks(**peaks) for peaks in state["peaks"]]
        # Version 1 has none.
        self._precedents = deque(map(tuple, state.get("precedents", ())), maxlen=_MAX_REMEMBERED)


def _are_similar(size: float, other: float) -> bool:
    return max(size, other) <= _SIMILAR_RATIO * min(size, other)
