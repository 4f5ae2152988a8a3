"""A series as an SVG chart that needs no script, and stays readable after a blow-up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Literal, NamedTuple

from .._logs.series import Series
from .._text import counted
from .plot import Column, ceiling, is_logarithmic, thinned

_WIDTH, _LEFT, _RIGHT = 900, 72, 12
_TOP, _BOTTOM = 22, 22
_COLUMNS = _WIDTH - _LEFT - _RIGHT
#: Values up to this many times the usual range beyond it share its scale. Others are compressed.
_NEAR = 3
#: The share of a chart's height for the compressed values on either side.
_BAND = 0.25
#: Larger values are drawn as this, so that no difference overflows.
_HUGE = 1e300
_LABEL_WIDTH = 7


class Mark(NamedTuple):
    """A vertical line at `step`, or a shaded stretch from there to `until`."""

    kind: Literal["onset", "spike", "rollback", "layer"]
    step: int
    #: Is written above the line where there is room. `text` shows under the pointer.
    label: str
    text: str
    until: int | None = None


@dataclass(frozen=True, slots=True)
class StepAxis:
    """The horizontal axis, which the charts of one run share."""

    first: int
    last: int

    @classmethod
    def over(cls, drawn: Sequence[Series]) -> "StepAxis":
        first = min((series.first_step for series in drawn), default=0)
        return cls(first, max((series.last_step for series in drawn), default=0))

    def x(self, step: int) -> float:
        step = min(max(step, self.first), self.last)
        return _LEFT + (step - self.first) * (_COLUMNS - 1) / max(1, self.last - self.first)


class ValueAxis:
    """The vertical axis: the usual range, and beyond it logarithmic bands for what ran away."""

    def __init__(self, columns: Sequence[Column], usual: Sequence[Column]) -> None:
        self.lowest = max(min(column.low for column in columns), -_HUGE)
        self.highest = min(max(column.high for column in columns), _HUGE)
        low = min(max(min(column.low for column in usual), -_HUGE), _HUGE)
        high = min(max(ceiling(usual, low, 2 * _NEAR), low), _HUGE)
        self._is_log = self.lowest > 0 and is_logarithmic(low, high)
        self._low, self._high = self._linear(low), self._linear(high)
        reach = _NEAR * (self._high - self._low or abs(self._high) or 1.0)
        top, bottom = self._linear(self.highest), self._linear(self.lowest)
        self.has_top_band = top > self._high + reach
        self.has_bottom_band = bottom < self._low - reach
        self._high = self._high if self.has_top_band else top
        self._low = self._low if self.has_bottom_band else bottom
        if self._low == self._high:
            margin = abs(self._high) / 2 or 0.5
            self._high += min(margin, (top - self._high) / 2) if self.has_top_band else margin
            self._low -= min(margin, (self._low - bottom) / 2) if self.has_bottom_band else margin
        self.floor = _BAND * self.has_bottom_band
        self.roof = 1 - _BAND * self.has_top_band

    def _linear(self, value: float) -> float:
        return math.log10(value) if self._is_log else value

    def share(self, value: float) -> float:
        """A value's height: from 0 at the bottom of the chart to 1 at its top."""
        value = self._linear(min(max(value, -_HUGE), _HUGE))
        span = self._high - self._low

        def depth(edge: float, end: float) -> float:
            def distance(to: float) -> float:
                return math.log(span + abs(to - edge)) - math.log(span)

            return _BAND * distance(value) / distance(self._linear(end))

        if value > self._high and self.has_top_band:
            return self.roof + depth(self._high, self.highest)
        if value < self._low and self.has_bottom_band:
            return self.floor - depth(self._low, self.lowest)
        return self.floor + (self.roof - self.floor) * (value - self._low) / span

    def ticks(self, count: int) -> list[float]:
        ticks = _round_numbers(self._low, self._high, count, whole=self._is_log)
        ticks = [10**tick for tick in ticks] if self._is_log else ticks
        return ticks + [self.highest] * self.has_top_band + [self.lowest] * self.has_bottom_band


def _round_numbers(low: float, high: float, count: int, *, whole: bool = False) -> list[float]:
    """Round numbers for the ticks in a range, at most about `count` of them."""
    rough = max((high - low) / count, 1 if whole else 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.ceil(low / stride)
    return [
        index * stride for index in range(first, min(math.floor(high / stride), first + count) + 1)
    ]


class Chart(NamedTuple):
    svg: str
    #: The classes that need a key in a legend: the kinds of marks, "bad" and "band".
    shown: set[str]


def chart(
    series: Series,
    title: str,
    steps: StepAxis,
    marks: Sequence[Mark],
    height: int,
    onset: int | None,
) -> Chart:
    """Draw one series. The values before `onset` set the scale."""
    columns = thinned(series, steps.first, steps.last, _COLUMNS)
    bottom = height - _BOTTOM
    parts: list[str] = []
    shown: set[str] = {"bad"} if any(column.bad for column in columns) else set()
    if filled := [column for column in columns if column.good]:
        before = _before(columns, steps, onset)
        scale = ValueAxis(filled, before if len(before) > 1 + len(filled) // 20 else filled)
        if scale.has_top_band or scale.has_bottom_band:
            shown.add("band")
        parts += _value_axis(scale, bottom)
        parts.append(_curve(columns, scale, bottom))
    parts += _step_axis(steps, bottom)
    parts += _bad_values(columns, bottom)
    parts += _marks(marks, steps, bottom)
    return Chart(_svg(title, parts, height), shown.union(mark.kind for mark in marks))


class RunLoss(NamedTuple):
    series: Series
    name: str
    colour: str
    onset: int | None


def overlay(losses: Sequence[RunLoss], height: int) -> str:
    """Draw the losses of several runs on one scale."""
    steps, bottom = StepAxis.over([loss.series for loss in losses]), height - _BOTTOM
    runs = [(loss, thinned(loss.series, steps.first, steps.last, _COLUMNS)) for loss in losses]
    if not (filled := [column for _, columns in runs for column in columns if column.good]):
        return ""
    usual = [column for loss, columns in runs for column in _before(columns, steps, loss.onset)]
    scale = ValueAxis(filled, usual or filled)
    parts = [*_value_axis(scale, bottom), *_step_axis(steps, bottom)]
    for loss, columns in runs:
        title, curve = f"<title>{escape(loss.name)}</title>", _curve(columns, scale, bottom)
        parts.append(f'<a style="--line: {loss.colour}">{title}{curve}</a>')
    return _svg("the runs' losses", parts, height)


def _before(columns: list[Column], steps: StepAxis, onset: int | None) -> list[Column]:
    end = _COLUMNS if onset is None else int(steps.x(onset)) - _LEFT
    return [column for column in columns[:end] if column.good]


def _svg(title: str, parts: list[str], height: int) -> str:
    label, body = escape(f"Chart of {title}"), "\n".join(parts)
    body = f'<text class="title" x="{_LEFT}" y="13">{escape(title)}</text>\n{body}'
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">\n{body}\n</svg>'


def _y(share: float, bottom: int) -> float:
    return bottom - share * (bottom - _TOP)


def _value_axis(scale: ValueAxis, bottom: int) -> Iterator[str]:
    for start, end in ((scale.roof, 1), (0, scale.floor)):
        if start < end:
            top, height = _y(end, bottom), _y(start, bottom) - _y(end, bottom)
            yield (
                f'<rect class="band" x="{_LEFT}" y="{top:.1f}" width="{_COLUMNS}" '
                f'height="{height:.1f}"><title>Compressed, on a log scale</title></rect>'
            )
    for tick in scale.ticks(int((bottom - _TOP) * (scale.roof - scale.floor)) // 40 + 2):
        y = _y(scale.share(tick), bottom)
        yield f'<path class="grid" d="M{_LEFT} {y:.1f}h{_COLUMNS}"/>'
        text = f"{tick:.3g}" if tick in (scale.highest, scale.lowest) else f"{tick:.5g}"
        yield f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{text}</text>'


def _step_axis(steps: StepAxis, bottom: int) -> Iterator[str]:
    yield f'<path class="axis" d="M{_LEFT} {bottom}h{_COLUMNS}"/>'
    for step in map(round, _round_numbers(steps.first, steps.last, 8, whole=True)):
        yield f'<text x="{steps.x(step):.1f}" y="{bottom + 16}" text-anchor="middle">{step}</text>'


def _curve(columns: Sequence[Column], scale: ValueAxis, bottom: int) -> str:
    """The mean as a line, over the range as a lighter one. Only bad values make a gap."""

    def y(value: float) -> str:
        return f"{_y(scale.share(value), bottom):.1f}"

    placed = _placed(columns)
    ranges = "".join(
        f"M{x} {y(column.low)}V{y(column.high)}" for x, column in placed if column.low < column.high
    )
    stretches = (
        list(group) for good, group in groupby(placed, lambda pair: pair[1].good > 0) if good
    )
    # "h0" makes a dot of a stretch with one value.
    line = "".join(
        f"M{' '.join(f'{x} {y(c.mean)}' for x, c in stretch)}h0" for stretch in stretches
    )
    return f'<path class="range" d="{ranges}"/><path class="line" d="{line}"/>'


def _bad_values(columns: Sequence[Column], bottom: int) -> Iterator[str]:
    for is_bad, group in groupby(_placed(columns), lambda pair: pair[1].bad > 0):
        if is_bad:
            stretch = list(group)
            left, right = stretch[0][0] - 2, stretch[-1][0] + 2
            text = counted(sum(column.bad for _, column in stretch), "non-finite value")
            yield (
                f'<rect class="bad" x="{left}" y="{bottom - 9}" width="{right - left}" '
                f'height="12"><title>{text}</title></rect>'
            )


def _placed(columns: Sequence[Column]) -> list[tuple[int, Column]]:
    """The columns that hold a value, each with its x."""
    return [
        (_LEFT + index, column) for index, column in enumerate(columns) if column.good or column.bad
    ]


def _marks(marks: Sequence[Mark], steps: StepAxis, bottom: int) -> Iterator[str]:
    """Draw the marks. Where labels would overlap, the earlier mark in the list keeps its own."""
    taken: list[tuple[float, float]] = []
    drawn = set()
    for mark in marks:
        x = steps.x(mark.step)
        if (mark.kind, round(x)) in drawn:
            continue
        drawn.add((mark.kind, round(x)))
        parts = [f"<title>{escape(mark.text)}</title>", f'<path d="M{x:.1f} {_TOP}V{bottom}"/>']
        if mark.until is not None:
            width, height = steps.x(mark.until) - x, bottom - _TOP
            parts.append(f'<rect x="{x:.1f}" y="{_TOP}" width="{width:.1f}" height="{height}"/>')
        width = _LABEL_WIDTH * len(mark.label)
        left = x - 4 - width if x + 4 + width > _WIDTH else x + 4
        if mark.label and all(left > end or left + width < start for start, end in taken):
            taken.append((left, left + width))
            place = f'x="{x + 4:.1f}"' if left > x else f'x="{x - 4:.1f}" text-anchor="end"'
            parts.append(f'<text {place} y="{_TOP + 12}">{escape(mark.label)}</text>')
        yield f'<g class="{mark.kind}">{"".join(parts)}</g>'
