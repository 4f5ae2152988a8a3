"""An optimizer step: the losses of its batches, and where those came from."""

import math
from dataclasses import dataclass, field

import torch

from ._indices import Sources, describe_sources


@dataclass(slots=True)
class Step:
    """Only `loss` is for healthy steps: the other methods wait for the device."""

    number: int = 0
    batches: list[tuple[torch.Tensor, Sources]] = field(default_factory=list)

    def add(self, loss: torch.Tensor, sources: Sources) -> None:
        # A copy, since the framework may reuse its tensor. Half precision would overflow in a sum.
        dtype = torch.promote_types(loss.dtype, torch.float32)
        self.batches.append((loss.detach().mean(dtype=dtype), sources))

    def loss(self, *, mean: bool) -> torch.Tensor:
        losses = [loss for loss, _ in self.batches]
        if len(losses) == 1:
            return losses[0]
        return torch.stack(losses).mean() if mean else torch.stack(losses).sum()

    def bad_value(self) -> float | None:
        """The first loss that is not finite, if this rank had one."""
        values = (float(loss) for loss, _ in self.batches)
        return next((value for value in values if not math.isfinite(value)), None)

    def bad_batch(self) -> str:
        """What the first batch with such a loss held, or "" if there is none."""
        bad = (sources for loss, sources in self.batches if not loss.isfinite())
        return describe_sources(next(bad, {}))
