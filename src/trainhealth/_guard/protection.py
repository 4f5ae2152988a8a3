"""Deciding whether a step may reach the model, alike on all ranks.

A few figures of the step are put together on the device, and summed over the ranks. Usually the
host then reads them, once. With fused optimizers on a GPU it does not: the device compares them
with the limits, puts the buffers back and skips the update by itself, and the host learns of it a
step later. The weights are then still those that failed, so the diagnosis loses nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .._batches.failure import BAD_BUFFER, BAD_GRADIENT, BAD_LOSS, Failure, is_device_lost
from .._diagnose.finding import Finding
from .._diagnose.replay import LossFn
from .._model.modules import Names, joined
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._text import quoted
from .._values.transfer import TRANSPORTS, PendingValue
from .buffers import BufferSaver
from .findings import FindingLog
from .investigator import Investigator
from .spikes import MEASURES, SpikeRule
from .step import BatchRecorder, MicroBatch, Outcome, Step, unseen_batch

_Value = TypeVar("_Value")
_Terms: TypeAlias = Sequence[torch.Tensor | float]

#: A buffer that turns non-finite in this many steps in a row is left so: its model means it.
_MAX_REPAIRS = 5
#: Steps with no labels count towards a stop only after this many with no other between them.
_MAX_EMPTY_STEPS = 20
_HUGE = torch.finfo(torch.float32).max


class _Figures(NamedTuple, Generic[_Value]):
    """Of one rank, or summed over all. A loss that is not known is 0."""

    loss: _Value
    losses_known: _Value
    gradient_squared: _Value
    bad_buffers: _Value
    vote: _Value


@dataclass(slots=True)
class _Check:
    step: Step
    batches: list[MicroBatch]
    #: With those that no backward pass has reached, which change buffers all the same.
    all_batches: list[MicroBatch]
    optimizers: Sequence[Optimizer]
    limits: list[float]


class Protection:
    """The part of a `StepMonitor` that skips and diagnoses steps, if the user has asked for it."""

    def __init__(
        self,
        model: nn.Module,
        stepper: Stepper,
        loss_fn: LossFn | None,
        log: FindingLog,
        *,
        ranks: Ranks,
        skip_spikes: bool,
    ) -> None:
        if stepper.why_unskippable:
            advice = "A Watchdog, or HealthCallback without protect, still stops a dead run."
            raise ValueError(f"{stepper.why_unskippable} {advice}")
        self.model = model
        self.stepper = stepper
        self.log = log
        self.ranks = ranks
        self.recorder = BatchRecorder(model)
        self.buffers = BufferSaver(model)
        self.spikes = SpikeRule()
        self.investigator = Investigator(model, loss_fn, stepper, ranks, log)
        #: Steps that were kept from the model, not counting a GradScaler's ordinary overflows.
        self.skipped = 0
        #: Whether the watchdog names the ranks that give it a bad value.
        self.names_ranks = False
        #: What this rank has to tell the others about a rollback. It travels with the figures.
        self.vote = 0.0
        self.has_met_bad_loss = False
        self._skips_spikes = skip_spikes
        self._pending: tuple[_Check, PendingValue] | None = None
        self._repairs = 0
        self._empty_steps = 0
        self._has_met_empty_batch = False
        self._has_lost_device = False

    def check(
        self, step: Step, optimizers: Sequence[Optimizer], *, sums_losses: bool, may_defer: bool
    ) -> None:
        """Collective. Give `step` its outcome, and undo its forward passes if it is skipped."""
        batches = [it for it in step.batches if it.is_used]
        step.optimizers.update(optimizers)
        if not step.is_skipped:  # several optimizers skip together
            # The limits stay a step behind while the device decides: nothing waits for them.
            limits = self.spikes.limits() if self._skips_spikes else [math.inf] * len(MEASURES)
            self._check(
                _Check(step, batches, step.batches, optimizers, limits), sums_losses, may_defer
            )
        step.batches = []

    def _check(self, check: _Check, sums_losses: bool, may_defer: bool) -> None:
        step, device = check.step, self.stepper.device
        defers = may_defer and not self._has_met_empty_batch and self.stepper.is_fused()
        transport = TRANSPORTS.get(device.type) if defers else None
        loss = self._loss_of(check.batches, step.batches_dropped, device, sums_losses=sums_losses)
        terms: _Figures[_Terms] = _Figures(
            loss=[] if loss is None else [loss],
            losses_known=[float(loss is not None)],
            gradient_squared=self.stepper.squared_norms(check.optimizers),
            bad_buffers=step.buffers.compare() if step.buffers else [],
            vote=[self.vote],
        )
        if transport or self.ranks.group:
            mine = _sum_on_device(terms, device)
            everyone = self.ranks.sum(mine)
            figures = torch.cat([mine, everyone])
            if transport:
                flag = self._decide_on_device(check, everyone)
                pending = PendingValue(transport, figures)
                self.resolve()
                if not step.is_skipped:
                    step.outcome, step.skip_flag, self._pending = "pending", flag, (check, pending)
                return
            numbers = figures.tolist()
        else:
            numbers = 2 * _sum_on_host(terms, device)
        self.resolve()
        if not step.is_skipped:
            self._conclude(check, numbers)

    @property
    def is_pending(self) -> bool:
        """Whether the device has yet to tell what it has decided."""
        return self._pending is not None

    def resolve(self) -> None:
        """Collective. Learn what the device has decided, if that is still unknown."""
        if not self._pending:
            return
        check, figures = self._pending
        try:
            figures.wait()
        except RuntimeError as error:
            if is_device_lost(error):  # before these figures were ready, so by no later batch
                self.explain_lost_device(error, Step(check.step.number), None)
            raise
        finally:
            self._pending = None
        self._conclude(check, figures.numbers().tolist(), on_device=True)

    def _loss_of(
        self, batches: list[MicroBatch], dropped: int, device: torch.device, *, sums_losses: bool
    ) -> torch.Tensor | None:
        terms = [it for it in batches if it.is_term]
        losses = [it.loss.to(device) for it in terms or batches if it.loss is not None]
        if not losses:
            return None
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        if (terms or sums_losses) and len(losses) > 1:
            loss = loss * (len(losses) + dropped)
        return self.stepper.unscaled(loss) if terms else loss

    def _gradient_divisor(self) -> int:
        return 1 if self.ranks.is_sharded else len(self.ranks.members)

    def _decide_on_device(self, check: _Check, everyone: torch.Tensor) -> torch.Tensor:
        """What `_conclude` will say, as the flag that a fused optimizer takes."""
        loss, known, gradient, bad_buffers, _ = everyone.double().unbind()
        loss_limit, norm_limit = check.limits
        norm = (gradient / self._gradient_divisor()).sqrt()
        is_finite = norm < math.inf
        is_bad = ~(loss.abs() < math.inf) | (loss.abs() / known.clamp(min=1) > loss_limit)
        is_bad |= is_finite & (norm > norm_limit)
        skips = is_bad | ~is_finite
        if check.step.buffers:
            # An overflow leaves the buffers as it would without a guard.
            undoes = is_bad if self.stepper.scaler else skips
            check.step.buffers.restore(undoes | (bad_buffers > 0) & (self._repairs < _MAX_REPAIRS))
        return skips.float()

    def _conclude(self, check: _Check, numbers: list[float], *, on_device: bool = False) -> None:
        step, size = check.step, len(_Figures._fields)
        mine, everyone = _Figures(*numbers[:size]), _Figures(*numbers[size:])
        step.votes = everyone.vote
        loss = everyone.loss / everyone.losses_known if everyone.losses_known else None
        norm = math.sqrt(everyone.gradient_squared / self._gradient_divisor())
        if not (math.isfinite(norm) or on_device) and math.isfinite(everyone.loss):
            is_bad = not self.stepper.gradients_are_finite(check.optimizers)
            norm = norm if any(self.ranks.poll(is_bad).values()) else _HUGE
        measures = [loss, norm]
        over = [
            limit < abs(it or 0) < math.inf
            for it, limit in zip(measures, check.limits, strict=True)
        ]
        step.gradient_norm = norm
        if loss is not None:  # a step with several optimizers may have several checks
            step.judged_loss = loss + (step.judged_loss or 0.0)

        def undo() -> None:
            if step.buffers and not on_device:
                step.buffers.restore()

        outcome: Outcome
        if not math.isfinite(everyone.loss):
            outcome = self._on_bad_loss(check, mine, undo, can_go_on=not on_device)
            loss = measures[0] = None
        elif not math.isfinite(norm) and not (self.stepper.scaler and any(over)):
            outcome = self._on_bad_gradient(check, mine, undo)
        elif any(over):
            undo()
            outcome = self._on_spike(check, mine, over.index(True), measures)
        else:
            outcome = "applied"
        if outcome in ("applied", "overflow"):
            self._repairs = self._repairs + 1 if everyone.bad_buffers else 0
            if 0 < self._repairs <= _MAX_REPAIRS:
                undo()
                self._on_bad_buffer(check)
            is_good = outcome == "applied" and check.batches and not self._repairs
            self.investigator.note_healthy(check.batches[-1] if is_good else None, loss)
        if outcome == "applied":
            self._empty_steps = 0
            self.spikes.note_applied(measures)
            self.stepper.has_stepped = True
        step.outcome, step.skip_flag = outcome, None
        self.skipped += outcome not in ("applied", "overflow")
        self.investigator.budget.earn()

    def _on_bad_loss(
        self, check: _Check, mine: _Figures[float], undo: Callable[[], None], *, can_go_on: bool
    ) -> Outcome:
        investigator, step = self.investigator, check.step
        bad = [it for it in check.batches if it.has_bad_loss()]
        if not (bad or math.isfinite(mine.loss)):  # their sum has overflowed
            bad = [_most_extreme(check.batches)]
        # A loss over no labels is NaN, but harmless: its gradient is 0.
        norm = math.nan if step.gradient_norm is None else step.gradient_norm
        is_harmless = math.isfinite(norm) and all(map(investigator.is_empty, bad))
        is_empty = all(self.ranks.poll(is_harmless).values())
        # The device cannot tell it from a bad one, so from now on the host decides.
        self._has_met_empty_batch |= is_empty
        goes_on = is_empty and can_go_on and 0 < norm <= check.limits[1]
        self.has_met_bad_loss = True
        self._empty_steps += is_empty and not goes_on
        is_fatal = not is_empty or (self._empty_steps > _MAX_EMPTY_STEPS and not goes_on)
        if not goes_on:
            undo()
        failed = None
        if bad:  # a loss over several calls of the model is known only to one of them
            spoilt = (it for it in (*bad, *check.batches) if math.isnan(it.output_gradient_norm()))
            failed = investigator.failed_batch(BAD_LOSS, next(spoilt, bad[0]))
        investigator.investigate_together(step.number, failed, is_fatal=is_fatal)
        if is_fatal:
            return self._fail(step, mine, is_at_fault=failed is not None)
        step.judged_loss, step.losses = None, []
        return "applied" if goes_on else "empty"

    def _on_bad_gradient(
        self, check: _Check, mine: _Figures[float], undo: Callable[[], None]
    ) -> Outcome:
        stepper, investigator, step = self.stepper, self.investigator, check.step
        failure = BAD_GRADIENT
        if stepper.scaler and stepper.has_collapsed():
            failure = replace(
                failure, message=f"the GradScaler's scale is down to {stepper.scale():g}"
            )
        failed = investigator.first_at_fault(failure, check.batches)
        is_proven = any(self.ranks.poll(failed is not None).values())
        step.lowers_scale = not is_proven
        if not is_proven and not stepper.has_collapsed():
            return "overflow"
        undo()
        if not is_proven:  # a collapsed scaler's overflow recurs only at its own scale
            failed = investigator.failed_batch(failure, _last(check.batches))
            failed = replace(failed, grad_scale=stepper.scale())
        investigator.investigate_together(
            step.number, failed, [] if is_proven else check.batches, is_fatal=True
        )
        return self._fail(step, mine, is_at_fault=failed is not None)

    def _fail(self, step: Step, mine: _Figures[float], *, is_at_fault: bool) -> Outcome:
        if step.judged_loss is not None:
            if self.names_ranks and not is_at_fault:
                step.judged_loss = mine.loss
            elif math.isfinite(step.judged_loss):
                step.judged_loss = math.nan
        step.gradient_norm = math.nan
        return "failed"

    def _on_spike(
        self, check: _Check, mine: _Figures[float], measure: int, measures: list[float | None]
    ) -> Outcome:
        investigator = self.investigator
        value, peak = measures[measure] or 0.0, self.spikes.recent_peak(measure)
        message = f"{value:,.3g}, where the largest of late was {peak:,.3g}. The step was skipped."
        failure = Failure("spike", f"Extreme {MEASURES[measure]}", message, is_of_loss=measure == 0)
        likeliest, is_proven = (
            investigator.failed_batch(failure, _most_extreme(check.batches)),
            True,
        )
        if failure.is_of_loss:
            failed = likeliest if abs(mine.loss) > check.limits[measure] else None
        elif len(check.batches) == 1 and self.ranks.group is None:
            failed = likeliest
        else:  # the gradient is a sum over batches and ranks
            failed = investigator.first_at_fault(failure, check.batches)
            is_proven = any(self.ranks.poll(failed is not None).values())
            failed = failed if is_proven else likeliest
        investigator.investigate_together(
            check.step.number, failed, [] if is_proven else check.batches
        )
        self.spikes.note_skipped()
        return "spike"

    def _on_bad_buffer(self, check: _Check) -> None:
        failed = None
        if slots := check.step.buffers.turned_bad() if check.step.buffers else []:
            module = Names(self.model).modules.get(slots[0].module, "")
            others = f" and {len(slots) - 1} more" if len(slots) > 1 else ""
            name = f"{quoted(joined(module, slots[0].key))}{others}"
            message = f"{name}, though loss and gradient were finite. The buffers were put back."
            failure = replace(BAD_BUFFER, message=message, module=module)
            if len(check.all_batches) > 1:
                failed = self.investigator.first_at_fault(failure, check.all_batches)
            failed = failed or self.investigator.failed_batch(failure, _last(check.batches))
        self.investigator.investigate_together(check.step.number, failed, check.all_batches)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "spikes": self.spikes.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.spikes.load_state_dict(state["spikes"])
        self.skipped, self._pending = state["skipped"], None

    def explain_lost_device(self, error: Exception, step: Step, running: MicroBatch | None) -> None:
        """Once: every later call on the device raises the same."""
        earlier = self._pending[0].batches if self._pending else []
        batches = [*earlier, *step.batches, *filter(None, [running])]
        if batches and not self._has_lost_device:
            self._has_lost_device, self._pending = True, None
            self.investigator.explain_lost_device(error, batches, step.number)

    def explain_stop(
        self, step: Step, running: MicroBatch | None, *, stops_on_loss: bool
    ) -> list[Finding]:
        """The loop may log its loss, and so be stopped, before the step has been checked."""
        if self.ranks.group is None:
            self.resolve()
        suspect = next((it for it in step.batches if it.has_bad_loss()), running)
        if not suspect and stops_on_loss and step.batches and not step.batches[-1].is_used:
            suspect = step.batches[-1]  # whose loss only the writer has seen
        if suspect and step.buffers:
            step.buffers.restore()
        return self.investigator.explain_stop(step.number, suspect)


def _sum_on_device(terms: _Figures[_Terms], device: torch.device) -> torch.Tensor:
    def on_device(term: torch.Tensor | float) -> torch.Tensor:
        if isinstance(term, torch.Tensor):
            return term.to(device, torch.float32)
        return torch.full((), term, dtype=torch.float32, device=device)  # a copy would wait

    rows = ([on_device(term) for term in row or [0.0]] for row in terms)
    return torch.stack([row[0] if len(row) == 1 else torch.stack(row).sum() for row in rows])


def _sum_on_host(terms: _Figures[_Terms], device: torch.device) -> list[float]:
    """With one read, and fewer operations."""
    tensors = [it.to(device) for row in terms for it in row if isinstance(it, torch.Tensor)]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    return [sum(next(read) if torch.is_tensor(it) else it for it in row) for row in terms]


def _last(batches: Sequence[MicroBatch]) -> MicroBatch:
    return batches[-1] if batches else unseen_batch()


def _most_extreme(batches: Sequence[MicroBatch]) -> MicroBatch:
    def size(batch: MicroBatch) -> float:
        value = batch.output_gradient_norm() if batch.loss is None else abs(float(batch.loss))
        return math.inf if math.isnan(value) else value

    return max(batches, key=size) if batches else _last(batches)
