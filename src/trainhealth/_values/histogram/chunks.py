"""Walking through an array of any size and strides in pieces of bounded size."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

_Array = TypeVar("_Array", torch.Tensor, NDArray[Any])


def chunks(array: _Array, limit: int) -> Iterator[_Array]:
    """Flat pieces of 1 to `limit` elements. Only a piece is ever copied, never the whole."""
    size = math.prod(array.shape)
    if size <= limit:
        if size:
            yield array.reshape(-1)
        return
    rows = limit // (size // len(array))
    for start in range(0, len(array), rows or 1):
        yield from chunks(array[start : start + rows] if rows else array[start], limit)
