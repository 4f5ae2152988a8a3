"""Thinning a series to columns, and drawing those in ASCII for any terminal, log file or chat."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from .._logs.series import Series, all_good, is_bad
from .._rules.detection import Detection
from .terminal import paint

WIDTH = 60
HEIGHT = 6
#: Positive values that span more than this ratio get a logarithmic axis.
_LOG_RATIO = 100
#: A few columns that are this many times taller than the others are cut off, to show the others.
_OUTLIER_RATIO = 100


@dataclass(slots=True)
class Column:
    """The values whose steps fall into one column of a plot."""

    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    good: int = 0
    bad: int = 0

    def add(self, values: list[float]) -> None:
        good = values if all_good(values) else [value for value in values if not is_bad(value)]
        self.bad += len(values) - len(good)
        if good:
            self.low, self.high = min(self.low, *good), max(self.high, *good)
            count = self.good + len(good)
            mean = self.mean * (self.good / count) + sum(value / count for value in good)
            self.mean, self.good = min(max(mean, self.low), self.high), count


def thinned(series: Series, first_step: int, last_step: int, width: int) -> list[Column]:
    """Group values into columns. Each keeps its whole range, so that no spike is lost."""

    def place(step: int) -> int:
        return _column_of(step, first_step, last_step, width)

    columns = [Column() for _ in range(width)]
    for steps, values in series.blocks():
        start = 0
        while start < len(steps):
            index = place(steps[start])
            end = bisect_left(steps, index + 1, start, key=place)
            columns[index].add(values[start:end].tolist())
            start = end
    return columns


def ceiling(columns: Sequence[Column], low: float, ratio: float) -> float:
    """The highest value, leaving out a few that are over `ratio` times as tall as the others."""
    highs = sorted(column.high for column in columns if column.good) or [-math.inf]
    usual = highs[len(highs) * 9 // 10] - low
    return max(value for value in highs if not 0 < ratio * usual < value - low)


def is_logarithmic(low: float, high: float) -> bool:
    return low > 0 and high > _LOG_RATIO * low


def plot(series: Series, alerts: list[Detection]) -> list[str]:
    first_step, last_step = series.first_step, series.last_step
    columns = thinned(series, first_step, last_step, WIDTH)
    marks = ["x" if column.bad else " " for column in columns]
    for alert in alerts:
        index = _column_of(alert.first_step, first_step, last_step, WIDTH)
        if alert.kind in ("spike", "divergence") and marks[index] == " ":
            marks[index] = "^"

    low = min(column.low for column in columns)
    high = ceiling(columns, low, _OUTLIER_RATIO)
    is_log = is_logarithmic(low, high)
    lines = _canvas(columns, low, high, is_log) if low <= high else []
    painted = {" ": "-", "x": paint("x", "red"), "^": paint("^", "yellow")}
    shown = {
        "x non-finite": "x" in marks,
        "^ spike or divergence": "^" in marks,
        "log scale": is_log,
    }
    legend = [entry for entry, is_shown in shown.items() if is_shown]
    middle = ", ".join(legend).center(WIDTH - len(f"{first_step}{last_step}") - 2)
    return [
        *lines,
        f"{'':>10} +" + "".join(painted[mark] for mark in marks),
        f"{'step':>10}  {first_step} {middle} {last_step}",
    ]


def _column_of(step: int, first_step: int, last_step: int, width: int) -> int:
    index = (step - first_step) * (width - 1) // max(1, last_step - first_step)
    return min(max(index, 0), width - 1)


def _canvas(columns: list[Column], low: float, high: float, is_log: bool) -> list[str]:
    if low == high:
        return [
            f"{low:>10.4g} |"
            + "".join("*" if column.low == low else " " for column in columns).rstrip()
        ]

    def scaled(value: float) -> float:
        return math.log(value) if is_log else value / max(abs(low), abs(high))

    def level(value: float) -> int:
        share = (scaled(min(value, high)) - scaled(low)) / (scaled(high) - scaled(low))
        return round(share * (HEIGHT - 1))

    spans = [
        range(level(column.low), level(column.high) + 1) if column.low <= column.high else ()
        for column in columns
    ]
    is_cut = any(column.high > high for column in columns)
    labels = {0: f"{low:.4g}", HEIGHT - 1: f"{high:.4g}{'+' * is_cut}"}
    return [
        f"{labels.get(row, ''):>10} |"
        + "".join("*" if row in span else " " for span in spans).rstrip()
        for row in reversed(range(HEIGHT))
    ]
