"""Embeddings for the projector. A row with a bad element is dropped with its label and image."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._events.census import Census, storable_along, take_census
from .._text import encodable
from .media import blackened, filled_array
from .tensors import Unusable

# The projector reads tab-separated lines and knows no quoting.
_SEPARATORS = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})


class Embedding(NamedTuple):
    matrix: NDArray[Any]
    labels: list[Any] | None
    images: torch.Tensor | None
    header: list[str] | None


def embedding(mat: object, labels: Any, images: object, header: Any) -> tuple[Embedding, Census]:
    matrix = filled_array(mat)
    if matrix.ndim != 2:
        raise Unusable("an embedding needs the shape (points, dimensions)")
    rows = np.flatnonzero(storable_along(matrix, 1))
    pixels = None if images is None else filled_array(images)
    for name, part in (("labels", labels), ("images", pixels)):
        if part is not None and len(part) != len(matrix):
            raise Unusable(f"it has {len(part)} {name} for {len(matrix)} points")
    if labels is not None:
        every = list(labels)
        labels = [_cells(every[row]) if header else _label(every[row]) for row in rows]
    sprites = None if pixels is None else torch.from_numpy(blackened(pixels[rows], 1))
    census = take_census(matrix) if pixels is None else take_census(matrix, pixels)
    return Embedding(matrix[rows], labels, sprites, _cells(header) if header else None), census


def _label(value: object) -> str:
    return encodable(str(value)).translate(_SEPARATORS)


def _cells(row: Any) -> list[str]:
    return [_label(cell) for cell in row]
