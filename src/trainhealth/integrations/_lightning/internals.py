"""Tracking indices and naming checkpoints, which depend on Lightning's private members."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..._batches.tracking import IndexTrackingLoader, Origin, Sources, unknown, why_untrackable
from ..._diagnose.finding import Describe
from ..._diagnose.tracked_batch import TrackedBatch
from ..._model.modules import class_names
from .._callback import private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


def track_indices(trainer: "Trainer", process: Callable[[Any], Any], loader: Any) -> Any:
    """Wraps `Strategy.process_dataloader`: no hook comes between it and the first `iter`."""
    loader = process(loader)
    return (
        IndexTrackingLoader(loader) if trainer.training and not why_untrackable(loader) else loader
    )


def take_sources(trainer: "Trainer") -> Sources:
    """What the training loaders have delivered since the last call."""
    combined = private(trainer.fit_loop, "_combined_loader", "it cannot name dataset indices")
    loaders = combined.flattened if combined is not None else []
    return {
        f"loader {number}" if len(loaders) > 1 else "": _take_origins(trainer, loader)
        for number, loader in enumerate(loaders)
    }


def tracked_batch(
    trainer: "Trainer", batch: Any, sources: Sources, describe: Describe | None
) -> TrackedBatch:
    origins = [origin for origins in sources.values() for origin in origins]
    if len(origins) != 1:
        origins = unknown("the batch was put together from several loaders")
    if origins[0].keys is None:
        origin = replace(origins[0], position=trainer.fit_loop.epoch_loop.batch_idx)
        return TrackedBatch(batch, origin, describe=describe)
    loader = trainer.fit_loop._combined_loader.flattened[0].loader  # type: ignore[union-attr]
    owners = filter(None, [trainer.lightning_module, getattr(trainer, "datamodule", None)])
    methods = (getattr(type(owner), name) for owner in owners for name in _TRANSFER_HOOKS)
    # The user's own hooks may have mixed or reordered the rows.
    is_as_loaded = all(method.__qualname__.startswith("DataHooks.") for method in methods)
    return TrackedBatch(batch, origins[0], loader, describe, None if is_as_loaded else ())


def _take_origins(trainer: "Trainer", loader: Any) -> list[Origin]:
    if not isinstance(loader, IndexTrackingLoader):
        return unknown(why_untrackable(loader) or "the loader was set up before the callback")
    origins = list(loader.origins)
    loader.origins.clear()
    if trainer.num_training_batches == math.inf:
        return unknown("Lightning reads ahead when a loader has no length")
    return origins or unknown("no batch was drawn")


def next_checkpoint_path(trainer: "Trainer", saver: Any) -> str:
    """Where a `ModelCheckpoint` would save now, or "" if that is unknown."""
    loss = "save_on_exception may overwrite the checkpoint that a stop names"
    metrics = private(saver, "_monitor_candidates", loss)
    return saver.format_checkpoint_name(metrics(trainer)) if metrics else ""


def averaged_models(trainer: "Trainer") -> list[Any]:
    """Those of `WeightAveraging`, which its EMA derives from, and `StochasticWeightAveraging`."""
    callbacks = getattr(trainer, "callbacks", ())
    models = (getattr(callback, "_average_model", None) for callback in callbacks)
    return [model for model in models if model is not None]


def is_finding_rate(trainer: Any) -> bool:
    """Whether this fit searches for a learning rate, as that of `Tuner.lr_find` does."""
    return any("LearningRateFinder" in class_names(callback) for callback in trainer.callbacks)
