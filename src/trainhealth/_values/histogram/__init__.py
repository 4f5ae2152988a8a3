"""Histograms with exactly torch's buckets, computed where the elements are.

Default bins go through a fixed-size *reduction* (`buckets`), made on the `cpu` or on a GPU
(`cuda`). Other bins depend on the data, so they wait for the device (`custom`).
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..._events.encode import Histogram
from ..._events.sanitize import ValueCounts
from ..tensors import Unusable, local_tensor, real_array, to_host
from ..transfer import TRANSPORTS, PendingValue, Transport, without_waiting
from . import buckets, cpu, cuda, custom
from .buckets import DEFAULT_BINS

__all__ = ["DEFAULT_BINS", "Reading", "queue_histograms", "read_histogram"]


class Reading(NamedTuple):
    """A snapshot of a histogram."""

    #: What must arrive before `finish` is called, on any thread.
    pending: PendingValue | None
    #: Returns the histogram of the good elements, if there are any, and the counts of all.
    finish: Callable[[], tuple[Histogram | None, ValueCounts]]


def read_histogram(values: object, bins: object = None, max_bins: int | None = None) -> Reading:
    """Snapshot `values`. With the default bins, which None stands for, no GPU is waited for."""
    if max_bins is not None and not (isinstance(max_bins, int | np.integer) and max_bins > 0):
        raise Unusable(f"max_bins must be a positive integer, not {max_bins!r}")
    if not isinstance(values, torch.Tensor):
        array = real_array(values.compressed() if np.ma.isMaskedArray(values) else values)
        _require_elements(array.size)
        return _read_on_host(array, 0, bins, max_bins)

    tensor = local_tensor(values)
    _require_elements(tensor.numel())

    def on_host() -> Reading:
        return _read_on_host(*_stored(to_host(tensor)), bins, max_bins)

    if bins is not None:
        return on_host()
    return without_waiting(tensor, lambda via: _queue(via, [tensor], max_bins)[0], on_host)


def queue_histograms(tensors: Mapping[str, torch.Tensor]) -> dict[str, Reading]:
    """Start default histograms of the tensors that are on GPUs, with one transfer a device.

    Those that fail are left out. `read_histogram` then tries each alone, and raises the reason.
    """
    by_device: defaultdict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for tag, tensor in tensors.items():
        if tensor.device.type in TRANSPORTS:
            with contextlib.suppress(Exception):
                local = local_tensor(tensor)
                _require_elements(local.numel())
                by_device[local.device][tag] = local

    readings: dict[str, Reading] = {}
    for device, group in by_device.items():
        with contextlib.suppress(Exception):
            transport = TRANSPORTS[device.type]
            transport.check_usable()
            readings.update(zip(group, _queue(transport, list(group.values()), None), strict=True))
    return readings


def _read_on_host(
    elements: cpu.Elements, zeros: int, bins: object, max_bins: int | None
) -> Reading:
    with np.errstate(all="ignore"):  # whatever the user has set: bad elements are counted
        if bins is not None:
            result = custom.histogram(real_array(elements), zeros, bins, max_bins)
            if result is not None:
                return Reading(None, lambda: result)
        return Reading(None, partial(buckets.finish, cpu.reduce(elements), zeros, max_bins))


def _queue(
    transport: Transport, tensors: Sequence[torch.Tensor], max_bins: int | None
) -> list[Reading]:
    stored = [_stored(tensor) for tensor in tensors]
    nonempty = [elements for elements, _ in stored if elements.numel()]
    rows = iter(cuda.reduce(transport, nonempty) if nonempty else ())
    return [
        _reading_of(next(rows), zeros, max_bins)
        if elements.numel()
        else _read_on_host(np.empty(0), zeros, None, max_bins)
        for elements, zeros in stored
    ]


def _reading_of(rows: cuda.Rows, zeros: int, max_bins: int | None) -> Reading:
    return Reading(rows.pending, lambda: buckets.finish(rows.assemble(), zeros, max_bins))


def _stored(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The elements that are stored, and how many zeros there are besides."""
    if tensor.layout == torch.strided:
        return tensor, 0
    elements = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return elements, tensor.numel() - elements.numel()


def _require_elements(size: int) -> None:
    if size == 0:
        raise Unusable("it is empty")
