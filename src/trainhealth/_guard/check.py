"""The few numbers that a step is judged by: one read of the device, and one all-reduce."""

import math
from collections.abc import Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

import torch

from .._diagnose.passes import Pass
from .._model.optimizers import Stepper
from .._model.ranks import Ranks

_device = attrgetter("device")


class Figures(NamedTuple):
    """What a step is judged by. All ranks have the same, except for `own_loss`."""

    #: The mean over the ranks that know theirs.
    loss: float | None
    #: 0 if it is not known.
    own_loss: float
    gradient_norm: float
    may_have_bad_buffer: bool
    #: The sum over the ranks of each of their votes.
    votes: Sequence[float]


def measure(
    passes: Sequence[Pass],
    squared_norms: Sequence[torch.Tensor],
    buffer_probes: Sequence[torch.Tensor],
    stepper: Stepper,
    ranks: Ranks,
    *,
    forgotten: int = 0,
    votes: Sequence[float] = (),
) -> Figures:
    """Read a step's figures, with one wait for the device.

    Collective. `forgotten` more passes are taken to be like these. Updates `last_scale`.
    """
    terms = [each for each in passes if each.is_term]
    losses = [each.loss for each in terms or passes if each.loss is not None]
    weight = ((len(losses) + forgotten) if terms else 1) / max(len(losses), 1)
    scale = stepper.scale_tensor
    rows = losses, squared_norms, buffer_probes, () if scale is None else (scale,)
    if ranks.groups:
        mine = _sums_on_device(rows, [float(bool(losses)), *votes], stepper.device)
        mine[0] *= weight
        numbers = torch.cat([mine, ranks.sum(mine)]).tolist()
        own_loss, _, _, own_scale = numbers[:4]
        loss, squared_norm, probe, _, known, *votes = numbers[len(mine) :]
        squared_norm /= 1 if ranks.is_sharded else ranks.size
    else:
        loss, squared_norm, probe, own_scale = _sums_on_host(rows)
        own_loss = loss = loss * weight
        known = bool(losses)
    if scale is not None:
        stepper.last_scale = own_scale
    norm = math.sqrt(squared_norm)
    return Figures(loss / known if known else None, own_loss, norm, not math.isfinite(probe), votes)


def _sums_on_host(rows: Sequence[Sequence[torch.Tensor]]) -> list[float]:
    parts = list(chain(*rows))
    if len(set(map(_device, parts))) > 1:
        parts = [part.to(parts[0].device) for part in parts]
    numbers = iter(torch.stack(parts).tolist() if parts else ())
    return [sum(islice(numbers, len(row))) for row in rows]


def _sums_on_device(
    rows: Sequence[Sequence[torch.Tensor]], numbers: Sequence[float], device: torch.device
) -> torch.Tensor:
    def filled(number: float) -> torch.Tensor:
        return torch.full((), number, dtype=torch.float32, device=device)  # a copy would wait

    def summed(row: Sequence[torch.Tensor]) -> torch.Tensor:
        parts = [part.to(device, torch.float32) for part in row]
        return torch.stack(parts).sum() if parts else filled(0)

    return torch.stack([*map(summed, rows), *map(filled, numbers)])
