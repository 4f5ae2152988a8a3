"""A measurement as TensorBoard scalars: few enough to read, whatever the size of the model."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from string import digits

from .._rules.layer_figures import CHART_GROUPS, LayerFigures
from .._text import encodable
from .result import MeasurementResult

#: For each statistic, besides those of the whole model and of the layers that alerts have named.
MAX_CHARTS = 48
_WHOLE_MODEL = "all"
#: A page of TensorBoard's. Where whole modules make fewer charts than this, ranges are charted.
_MIN_CHARTS = 12


def scalars(
    result: MeasurementResult, singled_out: Collection[str], prefix: str
) -> Iterator[tuple[str, float]]:
    if not (figures := result.figures):
        return
    chart_of = charts(tuple(sorted((layer.name for layer in figures.layers), key=_natural)))
    members: dict[str, list[LayerFigures]] = defaultdict(list)
    for layer in figures.layers:
        own = [layer.name] if layer.name in singled_out else []
        for chart in dict.fromkeys([_WHOLE_MODEL, chart_of[layer.name], *own]):
            members[chart].append(layer)
    for chart, layers in members.items():
        for statistic, value in _statistics(layers):
            yield f"{CHART_GROUPS[0]}/{statistic}/{prefix}{encodable(chart)}", value


def _statistics(layers: Sequence[LayerFigures]) -> Iterator[tuple[str, float]]:
    """The statistics of the layers taken as one."""
    yield "weight_norm", math.hypot(*(layer.weight_norm for layer in layers))
    if gradients := [layer.grad_norm for layer in layers if layer.grad_norm is not None]:
        yield "grad_norm", math.hypot(*gradients)
    updated = [layer for layer in layers if layer.update_norm is not None]
    if weights := math.hypot(*(layer.weight_norm for layer in updated)):
        yield "update_ratio", math.hypot(*(layer.update_norm or 0.0 for layer in updated)) / weights
    if peaks := [layer.max_activation for layer in layers if layer.max_activation is not None]:
        yield "max_activation", math.nan if any(map(math.isnan, peaks)) else max(peaks)


@lru_cache(maxsize=8)
def charts(names: tuple[str, ...]) -> dict[str, str]:
    """Each layer's chart: its own, else that of a module that it is in, else of several such."""
    paths = {name: name.split(".") for name in names}
    finer = cut = {name: name for name in names}
    for depth in range(max(map(len, paths.values()), default=0), -1, -1):
        finer, cut = cut, {name: ".".join(path[:depth]) for name, path in paths.items()}
        if len(set(cut.values())) <= MAX_CHARTS:
            break
    # From eighty blocks, the next level up is the one list that holds them all.
    if cut == finer or len(set(cut.values())) >= _MIN_CHARTS:
        return cut
    ranges = _ranges(list(dict.fromkeys(finer.values())))
    return {name: ranges[module] for name, module in finer.items()}


def _ranges(modules: list[str]) -> dict[str, str]:
    """Give numbered neighbours one chart. A few others, such as an embedding, keep their own."""
    runs = [list(run) for _, run in groupby(modules, lambda module: module.rstrip(digits))]
    if len(runs) > _MIN_CHARTS:
        runs = [modules]
    width = math.ceil(len(modules) / _MIN_CHARTS)
    chunks = [run[start : start + width] for run in runs for start in range(0, len(run), width)]
    return {module: _range_name(chunk[0], chunk[-1]) for chunk in chunks for module in chunk}


def _range_name(first: str, last: str) -> str:
    """Name a range of modules, as in "h.0..7"."""
    if first == last:
        return first
    stem = first.rstrip(digits)
    return f"{first}..{last.removeprefix(stem) if stem == last.rstrip(digits) else last}"


def _natural(name: str) -> list[str]:
    """A key that sorts "h.2" before "h.10"."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]
