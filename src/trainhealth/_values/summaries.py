"""Tensors, PR curves, meshes and raw histograms. A row with a bad element is dropped."""

import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.tensorboard import summary as encoders

from .._events.sanitize import count_values, sanitize_summary, storable, storable_along
from .._text import encodable
from .media import Encoded, nonempty_array
from .tensors import TooLarge, Unusable, dense, local_tensor, real_array, real_number, widened

# The dtypes for which torch's encoder has a field.
_ENCODABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool),
)


def tensor(tag: str, value: object) -> Encoded:
    """Encode a tensor. Bad elements are dropped, and the rest is then flattened."""
    whole, numbers = _encodable(value)
    limit = sys.float_info.max if numbers.itemsize > 8 else math.inf  # long doubles are narrowed
    value_counts = count_values(numbers, limit=limit)
    if not value_counts.bad:
        return encoders.tensor_proto(tag, whole), value_counts
    good = storable(numbers, limit).reshape(whole.numel(), -1).all(1)
    rest = whole.reshape(-1)[torch.from_numpy(good)]
    return encoders.tensor_proto(tag, rest) if len(rest) else None, value_counts


def _encodable(value: object) -> tuple[torch.Tensor, NDArray[Any]]:
    """A host tensor that torch's encoder takes, and the real numbers that it was made from."""
    if not isinstance(value, torch.Tensor):
        array = real_array(value)
        native = np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("=")
        return _encodable(torch.from_numpy(array.astype(native)))[0], array
    if value.is_complex():  # the one summary that can hold it
        whole = value.detach().resolve_conj().cpu()
        return whole, real_array(torch.view_as_real(whole))
    whole = dense(local_tensor(value).cpu())
    if whole.dtype not in _ENCODABLE and whole.is_floating_point():
        whole = widened(whole)
    elif whole.dtype not in _ENCODABLE:  # unsigned, and uint64's upper half would wrap around
        whole = whole.double() if (whole.long() < 0).any() else whole.long()
    return whole, real_array(whole)


def histogram_raw(tag: str, statistics: tuple[Any, ...], limits: object, counts: object) -> Encoded:
    edges, buckets = (real_array(part).astype(np.float64).ravel() for part in (limits, counts))
    if len(edges) != len(buckets):
        raise Unusable(f"it has {len(edges)} bucket limits for {len(buckets)} counts")
    low, high, num, total, squares = (real_number(real_array(x).item()) for x in statistics)
    summary = encoders.histogram_raw(
        tag, low, high, num, total, squares, edges.tolist(), buckets.tolist()
    )
    (outcome,) = sanitize_summary(summary)
    return summary if outcome.kept else None, outcome.value_counts


def pr_curve(
    tag: str, labels: object, predictions: object, thresholds: int, weights: object
) -> Encoded:
    columns = [nonempty_array(labels), nonempty_array(predictions)]
    if columns[0].shape != columns[1].shape:
        raise Unusable(f"its labels have the shape {columns[0].shape}")
    if weights is not None:
        columns.append(np.broadcast_to(real_array(weights), columns[0].shape))
    good = np.logical_and.reduce([storable(column) for column in columns])
    value_counts = count_values(*columns)
    if not good.any():
        return None, value_counts
    truth, scores, *rest = (column[good] for column in columns)
    # torch ignores scores outside [0, 1], but warns when it casts a huge one to an index.
    scores = scores.clip(-1, 2) if scores.dtype.kind == "f" else scores
    summary = encoders.pr_curve(tag, truth, scores, thresholds, rest[0] if rest else None)
    if not sanitize_summary(summary)[0].kept:
        raise Unusable("its weights add up to more than float32 holds")
    return summary, value_counts


def pr_curve_raw(tag: str, rows: tuple[object, ...], thresholds: int) -> Encoded:
    """The curve without the thresholds at which any of its six rows is bad."""
    table = np.stack([nonempty_array(row) for row in rows])
    value_counts = count_values(table)
    good = storable_along(table, 0)
    if not good.any():
        return None, value_counts
    if value_counts.bad:
        # TensorBoard infers thresholds from positions, so a dropped one repeats its neighbour.
        nearest = np.maximum.accumulate(np.where(good, np.arange(len(good)), good.argmax()))
        table = table[:, nearest]
    tp, fp, tn, fn, precision, recall = table
    return encoders.pr_curve_raw(tag, tp, fp, tn, fn, precision, recall, thresholds), value_counts


def mesh(tag: str, vertices: object, colors: object, faces: object, config: Any) -> Encoded:
    """Encode meshes. A bad vertex is dropped with its colour and faces; a bad colour is black."""
    points = nonempty_array(vertices)
    vertex_colors, triangles = (
        None if part is None else real_array(part) for part in (colors, faces)
    )
    parts = [part for part in (points, vertex_colors, triangles) if part is not None]
    if any(part.ndim != 3 for part in parts):
        raise Unusable("vertices, colors and faces each need the shape (meshes, N, 3)")
    value_counts = count_values(*parts)
    if value_counts.bad:
        good = storable_along(points, 2)
        if not good.any():
            return None, value_counts
        if vertex_colors is not None:
            vertex_colors = _keep(
                np.where(storable(vertex_colors).all(2, keepdims=True), vertex_colors, 0), good
            )
        if triangles is not None:
            triangles = _renumber(triangles, good)
        points = _keep(points, good)
    vertices, colors, faces = (
        None if part is None else part.astype(np.float64)
        for part in (points, vertex_colors, triangles)
    )
    return encoders.mesh(tag, vertices, colors, faces, config), value_counts


def _keep(rows: NDArray[Any], good: NDArray[np.bool_]) -> NDArray[Any]:
    """Each mesh's good rows. Meshes must be of one size, so a shorter one repeats its last row."""
    kept = [some[mask] for some, mask in zip(rows, good, strict=True) if mask.any()]
    size = max(map(len, kept))
    return np.stack([np.pad(some, ((0, size - len(some)), (0, 0)), "edge") for some in kept])


def _renumber(faces: NDArray[Any], good: NDArray[np.bool_]) -> NDArray[Any]:
    """The faces whose corners all remain, padded with faces that have no area."""
    kept = []
    for triangles, mask in zip(faces, good, strict=True):
        if mask.any():
            whole = triangles[np.isin(triangles, np.flatnonzero(mask)).all(1)]
            kept.append((mask.cumsum() - 1)[whole.astype(np.intp)])
    size = max(1, *map(len, kept))
    return np.stack([np.pad(some, ((0, size - len(some)), (0, 0))) for some in kept])


def hparams(
    hparams: Mapping[Any, object], metrics: Iterable[str], domains: Mapping[Any, Any] | None
) -> list[Any]:
    """The experiment, session start and session end summaries."""
    plain = {_text(key): plain_hparam(value) for key, value in hparams.items() if value is not None}
    choices = {}
    for key, domain in (domains or {}).items():
        if (name := _text(key)) in plain:
            options = [plain_hparam(option) for option in domain]
            # A column has one type, so one option that is text makes them all text.
            if any(isinstance(option, str) for option in (plain[name], *options)):
                plain[name], options = _text(hparams[key]), list(map(_text, domain))
            choices[name] = options
    return list(encoders.hparams(plain, dict.fromkeys(metrics), choices))


def plain_hparam(value: object) -> float | str:
    """Convert a hyperparameter to a number if it is a finite one, and otherwise to text."""
    try:
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        number = real_number(real_array(value).item() if is_array else value)
    except (ValueError, TypeError, RuntimeError):
        return _text(value)
    if isinstance(number, TooLarge):
        return _text(value)
    return number if math.isfinite(number) else str(number)


def _text(value: object) -> str:
    try:
        return encodable(os.fsdecode(value) if isinstance(value, os.PathLike) else str(value))
    except Exception:
        return f"<{type(value).__name__}>"
