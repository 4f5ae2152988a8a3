"""The dataset indices of a Lightning trainer's batches."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._culprit.tracking import Origin, why_untrackable
from .._indices import Overheard, Sources, unknown

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def overhear(trainer: "Trainer", process: Callable[[Any], Any], loader: Any) -> Any:
    """Wraps `Strategy.process_dataloader`: no hook comes between it and the first `iter`."""
    loader = process(loader)
    return Overheard(loader) if trainer.training and not why_untrackable(loader) else loader


def take_sources(trainer: "Trainer") -> Sources:
    """What the training loaders have delivered since the last call."""
    combined = trainer.fit_loop._combined_loader
    loaders = combined.flattened if combined is not None else []
    return {
        f"loader {number}" if len(loaders) > 1 else "": _take_origins(trainer, loader)
        for number, loader in enumerate(loaders)
    }


def _take_origins(trainer: "Trainer", loader: Any) -> list[Origin]:
    if not isinstance(loader, Overheard):
        return unknown(why_untrackable(loader) or "the loader was set up before the callback")
    origins = list(loader.origins)
    loader.origins.clear()
    if trainer.num_training_batches == math.inf:
        return unknown("Lightning reads ahead when a loader has no length")
    return origins or unknown("no batch was drawn")
