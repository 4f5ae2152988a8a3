"""All that depends on the Trainer's locals and private methods.

A callback is given neither the Trainer, nor the loss, nor the other callbacks, nor the checkpoint
that the run resumes from. The Trainer's methods further up the stack have them all.

The Trainer fetches all the batches of a step before it trains on the first, and accelerate's loader
is one more ahead. So a batch is known again by its identity.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from accelerate.data_loader import DataLoaderShard  # type: ignore[import-untyped]
from transformers import Trainer, TrainingArguments

from ..._batches.tracking import IndexTrackingLoader, Origin, Sources, unknown, why_untrackable
from ..._diagnose.finding import Describe
from ..._diagnose.tracked_batch import TrackedBatch
from ..._text import listed_indices
from ..._wrappers import Wrappers
from .._callback import private, warn_of_missing


def calling_trainer(args: TrainingArguments) -> Trainer:
    for variables in _trainer_frames(args):
        trainer: Trainer = variables["self"]
        return trainer
    raise RuntimeError(
        "HealthCallback cannot see the loss, because it was not called by a transformers.Trainer. "
        "In a loop of your own, call Watchdog.update(loss, step) instead."
    )


def resume_path(args: TrainingArguments) -> str | None:
    """The checkpoint that training resumes from, also for `resume_from_checkpoint=True`."""
    for variables in _trainer_frames(args):
        if "resume_from_checkpoint" in variables:
            path = variables["resume_from_checkpoint"]
            return str(path) if path else None
    warn_of_missing("resume_from_checkpoint", "its own state is not restored from a checkpoint")
    return None


def _trainer_frames(args: TrainingArguments) -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and getattr(owner, "args", None) is args:
                yield frame.f_locals


def wrap_saving(
    trainer: Trainer, wrappers: Wrappers, around: Callable[[str], AbstractContextManager[None]]
) -> None:
    """Have each checkpoint written inside `around`, which is given the run's folder."""

    def save(method: Callable[..., None], model: Any, trial: Any, **kwargs: Any) -> None:
        with around(trainer._get_output_dir(trial)):
            method(model, trial, **kwargs)

    loss = "it neither names nor keeps the checkpoint from before the trouble"
    if private(trainer, "_save_checkpoint", loss) and private(trainer, "_get_output_dir", loss):
        wrappers.wrap(trainer, "_save_checkpoint", save)

    def is_live(path: str) -> bool:
        number = path.rpartition("-")[2]
        return not number.isdecimal() or int(number) <= trainer.state.global_step

    def abandoned_first(method: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        return sorted(method(*args, **kwargs), key=is_live)

    # transformers 4 rotates by number alone, and would keep just what a resume has left behind.
    if hasattr(trainer, "_sorted_checkpoints"):
        wrappers.wrap(trainer, "_sorted_checkpoints", abandoned_first)


def set_writer_class(callback: Any, open_writer: Callable[..., Any]) -> None:
    """Have a `TensorBoardCallback` make its writers with this function."""
    if private(callback, "_SummaryWriter", "the Trainer logs through a writer of its own"):
        callback._SummaryWriter = open_writer


def on_device(trainer: Trainer, batch: Any) -> Any:
    prepare = private(trainer, "_prepare_input", "it replays batches on the CPU")
    return prepare(batch) if prepare else batch


@contextmanager
def unrecorded(trainer: Trainer) -> Iterator[None]:
    """Undo what `compute_loss` notes on the Trainer: TRL's count tokens and collect metrics."""
    attributes = vars(trainer)
    saved = dict(attributes)
    for name, value in saved.items():
        if isinstance(value, dict) and name.endswith(("metrics", "logs")):
            attributes[name] = _copy_containers(value)
    attributes["log"] = lambda *_, **__: None
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(saved)


def _copy_containers(value: Any) -> Any:
    if not isinstance(value, dict):
        return copy.copy(value) if isinstance(value, list | deque) else value
    twin = copy.copy(value)
    twin.update({key: _copy_containers(item) for key, item in value.items()})
    return twin


class Loaders:
    """The dataset indices of a Trainer's batches."""

    def __init__(self, trainer: Trainer, wrappers: Wrappers, describe: Describe | None) -> None:
        self._describe = describe
        self._position = 0
        if private(trainer, "get_batch_samples", "it cannot name dataset indices"):
            wrappers.wrap(trainer, "get_batch_samples", self._fetch)
        self._epoch: Iterator[Any] | None = None
        self._tracking_loader: IndexTrackingLoader | None = None
        self._why_unknown = "the Trainer did not fetch it with get_batch_samples"
        self._fetched: list[tuple[object, Origin]] = []

    def _fetch(
        self, fetch: Callable[..., Any], epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps `Trainer.get_batch_samples`."""
        self._fetched = []
        wrappers = Wrappers()
        try:
            if epoch_iterator is not self._epoch:
                self._epoch, self._position = epoch_iterator, 0
                self._track(epoch_iterator, wrappers)
            noted = map(self._note, epoch_iterator) if self._tracking_loader is not None else None
            return fetch(noted or epoch_iterator, *args, **kwargs)
        finally:
            wrappers.remove()  # the pass has begun, and goes on being tracked

    def sources_of(self, batch: object) -> Sources:
        origins = [origin for fetched, origin in self._fetched if fetched is batch]
        return {"": origins if len(origins) == 1 else unknown(self._why_unknown)}

    def tracked(self, fetched: Any, inputs: Any) -> TrackedBatch:
        """The tracked batch for `inputs`, which the Trainer has made of what it `fetched`."""
        origin, *_ = self.sources_of(fetched)[""]
        describe = self._describe
        is_alike = isinstance(fetched, Mapping) and isinstance(inputs, Mapping)
        if origin.keys is not None and not (is_alike and fetched.keys() == inputs.keys()):
            describe = None  # it expects an index, and would be given such a row
            indices = listed_indices(tuple(dict.fromkeys(origin.indices)))
            origin = Origin(0, why_unknown=f"the Trainer has made new rows from samples {indices}")
        position, self._position = self._position, self._position + 1
        if origin.keys is None or self._tracking_loader is None:
            return TrackedBatch(inputs, replace(origin, position=position), None, describe)
        return TrackedBatch(inputs, origin, self._tracking_loader.loader, describe)

    def _track(self, epoch: Iterator[Any], wrappers: Wrappers) -> None:
        # A resumed epoch has a loader of its own, to which only its iterator leads.
        fresh = inspect.isgenerator(epoch) and inspect.getgeneratorstate(epoch) == "GEN_CREATED"
        shard = inspect.getgeneratorlocals(epoch).get("self") if fresh else None  # type: ignore[arg-type]
        self._tracking_loader = None
        if not isinstance(shard, DataLoaderShard) or shard.skip_batches:
            self._why_unknown = "the loader has no sampler of its own that accelerate prepared"
        elif why := why_untrackable(shard.base_dataloader):
            self._why_unknown = why
        else:
            self._why_unknown = "it is not a batch as the loader made it"
            self._tracking_loader = IndexTrackingLoader(shard.base_dataloader)
            wrappers.replace(shard, "base_dataloader", self._tracking_loader)

    def _note(self, batch: object) -> object:
        if self._tracking_loader is not None and self._tracking_loader.origins:
            self._fetched.append((batch, self._tracking_loader.origins.popleft()))
        return batch
