"""An optimizer step: its batches, their losses, and what it takes to undo and replay them."""

import math
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from .._batches.tracking import Origin, Sources, describe_sources
from .._batches.tree import cloned, mapped, tensors, version
from .._diagnose.calls import ModelCall
from .._diagnose.finding import Describe, described
from .._diagnose.own_loss import LossSettings
from .._diagnose.tracked_batch import TrackedBatch
from .._model.context import ForwardContext, devices_of
from .._text import printable, shortened
from .._values.tensors import one_number
from .buffers import SavedBuffers

#: Bounds the memory of a long accumulation, or of a loop that never steps.
_MAX_BATCHES = 64
_DESCRIBED = 16


#: Only an "applied" step has changed the weights. An "overflow" is a GradScaler finding its scale.
Outcome: TypeAlias = Literal["applied", "pending", "overflow", "spike", "empty", "failed"]


@dataclass(slots=True)
class MicroBatch:
    """One forward pass of a protected step, and what it takes to diagnose it."""

    tracked_batch: TrackedBatch
    context: ForwardContext
    #: Whether `loss_fn` takes the batch.
    can_replay: bool = False
    #: The model's first call for it, where hooks see that.
    call: ModelCall | None = None
    loss: torch.Tensor | None = None
    #: False until a backward pass reaches it, where hooks see that.
    is_used: bool = True
    #: Whether `loss` is what `backward` was called on: scaled, and one term of the step's loss.
    is_term: bool = False
    loss_settings: LossSettings = LossSettings()  # noqa: RUF009 (it is a tuple)

    def has_bad_loss(self) -> bool:
        return self.is_used and self.loss is not None and not math.isfinite(self.loss)

    def output_gradient_norm(self) -> float:
        return math.hypot(
            *(float(it.norm()) for it in (self.call.output_gradients if self.call else ()))
        )


def unseen_batch() -> MicroBatch:
    why = "the batch did not come from Guard.track"
    return MicroBatch(TrackedBatch(None, Origin(0, why_unknown=why)), ForwardContext.capture(()))


@dataclass(slots=True)
class Step:
    """Its methods whose names begin with `bad` wait for the device."""

    number: int = 0
    losses: list[tuple[torch.Tensor, Sources]] = field(default_factory=list)

    # Only where steps are protected.
    #: The passes that have not been checked yet, and how many more there were.
    batches: list[MicroBatch] = field(default_factory=list)
    batches_dropped: int = 0
    buffers: SavedBuffers | None = None
    #: None until the step has been checked.
    outcome: Outcome | None = None
    #: While the outcome is pending: 1 on the device if the optimizers are to skip, or else 0.
    skip_flag: torch.Tensor | None = None
    lowers_scale: bool = False
    #: Those whose gradients were checked.
    optimizers: set[Optimizer] = field(default_factory=set)
    #: For the watchdog: the mean over the ranks, where known, or NaN for a step that failed.
    judged_loss: float | None = None
    gradient_norm: float | None = None
    #: The sum of the ranks' `Protection.vote`.
    votes: float = 0.0

    @property
    def is_skipped(self) -> bool:
        return self.outcome not in (None, "applied", "pending")

    def add_loss(self, loss: torch.Tensor, sources: Sources) -> None:
        self.losses.append((one_number(loss), sources))

    def add_batch(self, batch: MicroBatch) -> None:
        self.batches.append(batch)
        if len(self.batches) > _MAX_BATCHES:
            first = self.batches[0]  # which stays if it is the first bad one
            is_bad = first.has_bad_loss()
            self.batches_dropped += self.batches.pop(1 if is_bad else 0).is_used

    def loss(self, *, mean: bool) -> torch.Tensor:
        losses = [loss for loss, _ in self.losses]
        if len(losses) == 1:
            return losses[0]
        return torch.stack(losses).mean() if mean else torch.stack(losses).sum()

    def bad_value(self) -> float | None:
        """The first loss that is not finite, if this rank had one."""
        values = (float(loss) for loss, _ in self.losses)
        return next((value for value in values if not math.isfinite(value)), None)

    def bad_sources(self, describe: Describe | None) -> str:
        """What the first batch with such a loss held, or "" if there is none."""
        sources = next((sources for loss, sources in self.losses if not loss.isfinite()), {})
        indices = [
            it for origins in sources.values() for origin in origins for it in origin.indices
        ]
        texts = [printable(shortened(it, 80)) for it in described(indices[:_DESCRIBED], describe)]
        more = ", ..." if len(indices) > _DESCRIBED else ""
        return describe_sources(sources) + (f" ({', '.join(texts)}{more})" if texts else "")


class BatchRecorder:
    """Takes note of what a forward pass is about to change. It never waits for a GPU."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._devices: tuple[str, ...] | None = None
        self._versions: list[tuple[torch.Tensor, int]] = []
        #: Whether a pass changes its batch in place. Assumed until one has shown otherwise.
        self._changes_batches: bool | None = None

    def open(self, tracked_batch: TrackedBatch, *, can_replay: bool) -> MicroBatch:
        if not can_replay:
            return MicroBatch(tracked_batch, self.context())
        batch = tracked_batch.batch
        self._versions = [(tensor, version(tensor)) for tensor in tensors(batch).values()]
        # New containers in any case: `batch.pop("labels")` is common.
        kept = mapped(batch, lambda _, it: it) if self._changes_batches is False else cloned(batch)
        return MicroBatch(tracked_batch.holding(kept), self.context(), can_replay=True)

    def context(self) -> ForwardContext:
        if self._devices is None:  # only now, since the model may be moved after `Guard(...)`
            self._devices = devices_of(self._model)
        return ForwardContext.capture(self._devices)

    def close(self) -> None:
        changed = any(version(tensor) != before for tensor, before in self._versions)
        self._changes_batches = bool(self._changes_batches or changed)
        self._versions = []
