"""Diagnosing in the middle of training, where it must be short and leave no trace.

Nothing here raises. A run that is already in trouble must not be stopped by its own bookkeeping.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import nn

from .._batches.failure import Failure, OutOfBudget, is_device_lost, is_environmental
from .._batches.reload import Refetcher
from .._batches.tree import nonfinite_rows
from .._model.modules import Names
from .._values.tensors import explain
from .._watchdog.distributed import timeout_of
from .by_replay import OUT_OF_BUDGET, Diagnoser, FailedBatch, extremes, opening, without_replay
from .by_rows import BatchEvidence, CallDiagnoser, looks_empty
from .finding import Finding, with_remark
from .lost_device import diagnose_on_cpu, lost
from .own_loss import is_raising
from .replay import LossFn, Replayer, Unsafe
from .tracked_batch import TrackedBatch
from .trial_batches import investigate_loading
from .weights import DIVERGED, WeightHistory

_REPLAYS = 200
_SECONDS = 240
#: Of a process group's timeout. One step may take three such turns while the other ranks wait:
#: whether it is empty, which batch is at fault, and why.
_SHARE_OF_TIMEOUT = 1 / 4
_BURST = 16
_STEPS_PER_DIAGNOSIS = 200

_NOT_THE_BATCH = "It was not replayed, because this error may be the machine's, not the batch's."
_NO_BUDGET = "It was not investigated, because there have been many failures of late."


class DiagnosedFailure(NamedTuple):
    finding: Finding
    #: False if the budget was spent, so that the finding only says what failed.
    was_investigated: bool = True


class Budget:
    """A burst of diagnoses, and then one for every so many steps."""

    def __init__(self) -> None:
        self._credit = _BURST * _STEPS_PER_DIAGNOSIS
        self._debt = 0

    def earn(self) -> None:
        if self._debt:
            self._debt -= 1
        else:
            self._credit = min(self._credit + 1, _BURST * _STEPS_PER_DIAGNOSIS)

    def can_pay(self, *, is_minor: bool = False) -> bool:
        """Spikes and empty steps are minor: they leave half the burst to what can end a run."""
        reserve = _BURST // 2 if is_minor else 0
        return self._credit >= (1 + reserve) * _STEPS_PER_DIAGNOSIS

    def pay(self) -> None:
        self._credit -= _STEPS_PER_DIAGNOSIS

    def borrow(self) -> bool:
        """Make one diagnosis affordable, unless the last loan is still owed."""
        if self._debt:
            return False
        self._debt = _STEPS_PER_DIAGNOSIS
        self._credit += self._debt
        return True


class BudgetedDiagnoser:
    """Replays `loss_fn` where there is one, and goes by the model's call where there is not."""

    def __init__(self, model: nn.Module, loss_fn: LossFn | None) -> None:
        self._model = model
        self._loss_fn = loss_fn
        self._history = WeightHistory(model)
        self.budget = Budget()

    def note_healthy_step(self) -> None:
        self._history.note_step()

    def failure_of(self, error: Exception) -> Failure:
        return Failure.of(error, Names(self._model))

    def investigate(self, failed: FailedBatch, error: Exception | None = None) -> DiagnosedFailure:
        if error is not None and is_device_lost(error):
            return self.investigate_lost_device(error, [failed])
        if error is not None and is_environmental(error):
            return DiagnosedFailure(opening(failed.failure, _NOT_THE_BATCH))
        is_minor = failed.failure.kind == "spike" or self._looks_empty(failed)
        return self._if_affordable(failed.failure, partial(self._investigate, failed), is_minor)

    def investigate_loading(
        self, failure: Failure, batch: TrackedBatch, good: TrackedBatch | None
    ) -> DiagnosedFailure:
        def load_again() -> Finding:
            with _refetcher(batch, _deadline()) as refetcher:
                return investigate_loading(failure, batch, good, refetcher)

        return self._if_affordable(failure, load_again)

    def investigate_loss_error(
        self, failed: FailedBatch, *, may_replay: bool
    ) -> DiagnosedFailure | None:
        """For a pass whose loss may have raised. None unless that is shown."""
        batch, deadline, failure = failed.tracked_batch, _deadline(), None
        with contextlib.suppress(Exception):
            if may_replay and self._loss_fn and self._can_call_loss_fn(failed) and is_raising():
                replayer = self._replayer(failed, deadline, self._loss_fn)
                with contextlib.suppress(Unsafe), replayer.session():
                    failure = replayer.run(batch.batch, failed.context, backward=False).failure
                if failure and failure.kind == "error":
                    return self.investigate(replace(failed, failure=failure))
            with _refetcher(batch, deadline) as refetcher:
                finding = BatchEvidence(failed, refetcher).by_refused_labels()
            return DiagnosedFailure(finding) if finding else None
        return None

    def investigate_lost_device(
        self, error: Exception, pending: Sequence[FailedBatch]
    ) -> DiagnosedFailure:
        """`pending` are the batches since the device was last waited for. It costs no budget."""
        failure, deadline = self.failure_of(error), _deadline()
        why = "the batch passes there"
        for failed in pending:
            loss_fn = self._loss_fn if self._can_call_loss_fn(failed) else None
            try:
                with _refetcher(failed.tracked_batch, deadline) as refetcher:
                    finding = diagnose_on_cpu(self._model, loss_fn, failed, refetcher, deadline)
            except Exception as mishap:
                why = str(mishap) if isinstance(mishap, Unsafe) else _why(mishap)
                continue
            if finding:
                return DiagnosedFailure(failed.tracked_batch.annotate(finding))
        for failed in pending:
            batch = failed.tracked_batch
            with contextlib.suppress(Exception), _refetcher(batch, deadline) as refetcher:
                if finding := BatchEvidence(failed, refetcher).by_unscored_labels():
                    return DiagnosedFailure(batch.annotate(finding))
        return DiagnosedFailure(lost(failure, [it.tracked_batch for it in pending], why))

    def first_at_fault(self, failed_batches: Sequence[FailedBatch]) -> FailedBatch | None:
        """Gradients are summed over batches and ranks, so each batch is asked whether it did it."""
        deadline = _deadline()
        for failed in failed_batches:
            with contextlib.suppress(Exception):
                if self._is_at_fault(failed, deadline):
                    return failed
        return None

    def is_empty(self, failed: FailedBatch) -> bool:
        """Whether a batch's loss is NaN only because all its labels are ignored."""
        if self._looks_empty(failed):
            return True
        with contextlib.suppress(Exception):
            if self._loss_fn and self._can_call_loss_fn(failed):
                loss_fn, batch = self._loss_fn, failed.tracked_batch.batch
            elif failed.call and failed.call.returns_loss():
                loss_fn, batch = failed.call.replay, failed.call.inputs
            else:  # no label is seen, but a loss that ignores them all sends nothing back
                return failed.call is not None and failed.call.got_no_gradient()
            replayer = self._replayer(failed, _deadline(), loss_fn)
            with replayer.session():
                cause = replayer.run(batch, failed.context, backward=False, trace=True).cause
            return cause is not None and cause.name == "no labels"
        return False

    def _looks_empty(self, failed: FailedBatch) -> bool:
        with contextlib.suppress(Exception):
            return failed.failure.kind == "loss" and looks_empty(failed)
        return False

    def _if_affordable(
        self, failure: Failure, investigate: Callable[[], Finding], is_minor: bool = False
    ) -> DiagnosedFailure:
        if not self.budget.can_pay(is_minor=is_minor):
            return DiagnosedFailure(opening(failure, _NO_BUDGET), was_investigated=False)
        self.budget.pay()
        try:
            return DiagnosedFailure(investigate())
        except Exception as mishap:
            return DiagnosedFailure(_cut_short(opening(failure), mishap))

    def _divergence(self, failed: FailedBatch) -> str:
        batch, good = failed.tracked_batch.batch, failed.good
        if failed.failure.kind == "error" or not good:
            return ""
        if nonfinite_rows(batch).keys() - nonfinite_rows(good.batch) or extremes(batch, good.batch):
            return ""
        growth = self._history.growth(or_since_start=failed.failure.kind == "spike")
        return growth and f"{growth} The batch holds no unusual value. {DIVERGED}"

    def _investigate(self, failed: FailedBatch) -> Finding:
        deadline, failed = _deadline(), replace(failed, divergence=self._divergence(failed))
        with _refetcher(failed.tracked_batch, deadline) as refetcher:
            if self._loss_fn and self._can_call_loss_fn(failed):
                replayer = self._replayer(failed, deadline, self._loss_fn)
                diagnoser = Diagnoser(failed, replayer, refetcher, replays=_REPLAYS)
                try:
                    with replayer.session():
                        return diagnoser.run()
                except Unsafe as why:
                    reason = f"It was not replayed, because {why}."
                except Exception as mishap:
                    return _cut_short(diagnoser.finding, mishap)
                if not failed.call:
                    advice = "trainhealth.scan, in one process, can name the sample."
                    return without_replay(failed, replayer.names, f"{reason} {advice}")
            if not failed.call:
                return BatchEvidence(failed, refetcher).diagnose(Names(self._model))
            new_replayer = partial(self._replayer, failed, deadline)
            return CallDiagnoser(failed, new_replayer, refetcher, _REPLAYS).run()

    def _is_at_fault(self, failed: FailedBatch, deadline: float) -> bool:
        new_replayer = partial(self._replayer, failed, deadline)
        if self._loss_fn and self._can_call_loss_fn(failed):
            replayer = new_replayer(self._loss_fn)
            with contextlib.suppress(Unsafe), replayer.session():
                return Diagnoser(failed, replayer, None).recurs()
        return bool(failed.call) and CallDiagnoser(failed, new_replayer, None, 2).is_at_fault()

    def _can_call_loss_fn(self, failed: FailedBatch) -> bool:
        return self._loss_fn is not None and failed.can_call_loss_fn

    def _replayer(self, failed: FailedBatch, deadline: float, loss_fn: LossFn) -> Replayer:
        checks_buffers = failed.failure.kind == "buffer"
        return Replayer(
            self._model,
            loss_fn,
            failed.grad_scale,
            deadline=deadline,
            checks_buffers=checks_buffers,
        )


def _deadline() -> float:
    """When a diagnosis that begins now must end, so that no waiting rank times out."""
    groups = dist.distributed_c10d._world.pg_map if dist.is_available() else ()
    shares = [timeout_of(group).total_seconds() * _SHARE_OF_TIMEOUT for group in groups]
    return time.monotonic() + min([_SECONDS, *shares])


@contextlib.contextmanager
def _refetcher(tracked_batch: TrackedBatch, deadline: float) -> Iterator[Refetcher | None]:
    if tracked_batch.loader is not None and (
        tracked_batch.origin.keys or tracked_batch.origin.in_flight
    ):
        with contextlib.closing(Refetcher(tracked_batch.loader, deadline)) as refetcher:
            yield refetcher
    else:
        yield None


def _why(mishap: Exception) -> str:
    return "time ran out" if isinstance(mishap, OutOfBudget) else explain(mishap)


def _cut_short(finding: Finding, mishap: Exception) -> Finding:
    if isinstance(mishap, OutOfBudget):
        return replace(finding, _reason=OUT_OF_BUDGET)
    return with_remark(finding, f"The investigation itself failed, because {explain(mishap)}.")
