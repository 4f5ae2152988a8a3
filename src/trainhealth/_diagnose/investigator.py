"""Diagnosing in the middle of training, where it must be short and leave no trace.

Nothing here raises, and nothing is collective. A run that is already in trouble must not be stopped
by its own bookkeeping.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from .._batches.failure import (
    BAD_AFTER_BACKWARD,
    BAD_LOSS,
    LOSS_ERROR,
    Failure,
    OutOfBudget,
    is_environmental,
)
from .._batches.reload import Refetcher
from .._batches.tree import tensors
from .._model.modules import Names
from .._model.optimizers import PROBE_SCALE, Stepper
from .._model.weights import WeightHistory
from .._values.tensors import bad_kinds, explain
from .._watchdog.distributed import timeout_of
from .by_replay import OUT_OF_BUDGET, Diagnoser, FailedBatch, device_lost
from .by_rows import BatchEvidence, CallDiagnoser, looks_empty
from .calls import ModelCall
from .edges import EMPTY_MEAN
from .finding import Finding, opening, rows_of, with_remark
from .loads import Loads
from .passes import Pass
from .replay import LossFn, Replayer, Unsafe
from .tracked_batch import TrackedBatch
from .trial_batches import investigate_loading
from .weights import FROM_THE_START, advice_on_rate

_SECONDS = 240
#: Of a process group's timeout. One step may take four such turns while the other ranks wait:
#: whether it is empty, which batch is at fault, why, and whether its data is bad.
_SHARE_OF_TIMEOUT = 1 / 5
_BURST = 16
_STEPS_PER_DIAGNOSIS = 200
#: A loop that leaves out this many batches whose replays pass has reasons of its own.
_NEEDLESS_REPLAYS = 4

_NOT_THE_BATCH = "It was not replayed, because this error may be the machine's, not the batch's."
_NOT_REPLAYED = "It was not replayed, because {}. trainhealth.scan, in one process, can do that."
_AFTER_BACKWARD = "Look at the code between backward() and step(), such as a division by the norm."
_NO_BUDGET = "It was not investigated, because there have been many recent failures."


class Diagnosis(NamedTuple):
    """A finding, and whether there was budget to investigate it."""

    finding: Finding
    #: False if the budget was spent, so that the finding only says what failed.
    was_investigated: bool = True


class Budget:
    """Rations diagnoses: a burst at first, and then one for every so many steps."""

    def __init__(self) -> None:
        self._credit = _BURST * _STEPS_PER_DIAGNOSIS
        self._debt = 0

    def earn(self) -> None:
        if self._debt:
            self._debt -= 1
        else:
            self._credit = min(self._credit + 1, _BURST * _STEPS_PER_DIAGNOSIS)

    def can_pay(self, *, is_minor: bool = False) -> bool:
        """Whether a diagnosis is affordable. Minor ones leave half the burst to what ends a run."""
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


class Investigator:
    """Finds out why a pass failed, with the last good one as a control.

    It replays `loss_fn` where there is one, and goes by the model's call where there is not.
    """

    def __init__(
        self, model: nn.Module, stepper: Stepper, loss_fn: LossFn | None, step: Callable[[], int]
    ) -> None:
        self._model = model
        self._stepper = stepper
        self._loss_fn = loss_fn
        self.history = WeightHistory(model)
        self.budget = Budget()
        self.loads = Loads(step)
        #: The last good pass of each optimizer's turn, the newest last.
        self._good: tuple[Pass, ...] = ()
        self._first_loss: float | None = None
        self._needless_replays = 0

    def note_good(self, good: Pass, loss: float | None) -> None:
        turns = len(self._stepper.optimizers)
        self._good = (*self._good, good)[-turns:]
        self.history.note_step()
        if self._first_loss is None:
            self._first_loss = loss

    def evidence(self, failure: Failure, suspect: Pass) -> FailedBatch:
        """Collect all that is known of a pass before any experiment."""
        tracked, can_replay, random = suspect.input
        # One batch may pass the turn of one optimizer, and fail the next one's.
        others = [good for good in self._good if not good.has_batch_of(suspect)] or self._good
        good = others[-1] if others else None
        losses = None
        if failure.is_of_loss and good and good.loss is not None and suspect.loss is not None:
            losses = float(suspect.loss), float(good.loss)
        return FailedBatch(
            failure,
            tracked.source_of(suspect.call),
            replace(suspect.context, random=random) if random else suspect.context,
            good=good.input.tracked_batch if good and good.input.can_replay == can_replay else None,
            first_loss=self._first_loss,
            losses=losses,
            optimizer=self._stepper.optimizers[0],
            grad_scale=PROBE_SCALE if self._stepper.scaler else 1.0,
            call=suspect.call,
            good_call=good.call if good else None,
            good_context=good.context if good else None,
            can_call_loss_fn=can_replay and self._loss_fn is not None,
            loss_settings=suspect.loss_settings,
        )

    # Diagnoses.

    def diagnose(self, failed: FailedBatch) -> Diagnosis:
        is_minor = failed.failure.kind == "spike" or looks_empty(failed)
        return self._if_affordable(failed.failure, partial(self._diagnose, failed), is_minor)

    def diagnose_error(self, error: Exception, suspect: Pass) -> tuple[FailedBatch, Diagnosis]:
        """Diagnose an exception in a forward pass."""
        failed = self.evidence(Failure.of(error, Names(self._model)), suspect)
        if is_environmental(error):
            return failed, Diagnosis(opening(failed.failure, _NOT_THE_BATCH))
        return failed, self.diagnose(failed)

    def diagnose_loading(self, error: Exception, batch: TrackedBatch) -> Diagnosis:
        failure = Failure.of(error, during="while loading")
        good = self._good[-1].input if self._good else None
        control = good.tracked_batch if good and good.can_replay else None

        def load_again() -> Finding:
            with _refetcher(batch, _deadline()) as refetcher:
                return investigate_loading(failure, batch, control, refetcher)

        return self._if_affordable(failure, load_again)

    def diagnose_lost_device(self, error: Exception, suspects: Sequence[Pass]) -> Finding:
        """Name the passes since the last wait for the device, or a label that is out of range."""
        failure, deadline = Failure.of(error, Names(self._model)), _deadline()
        pending = [self.evidence(failure, suspect) for suspect in suspects]
        for failed in pending:
            if finding := _by_labels(failed, deadline):
                return failed.tracked_batch.annotate(finding)
        return device_lost(failure, [failed.tracked_batch for failed in pending])

    def diagnose_loss_error(self, suspect: Pass) -> tuple[FailedBatch, Diagnosis] | None:
        """Diagnose a pass after which the loop's own loss raised, if that can be shown."""
        failure = self.replay_left_out(suspect)
        if failure and failure.kind == "error":
            failed = self.evidence(failure, suspect)
            return failed, self.diagnose(failed)
        failed = self.evidence(LOSS_ERROR, suspect)
        finding = _by_labels(failed, _deadline()) if failed.good else None
        return (failed, Diagnosis(finding)) if finding else None

    def _if_affordable(
        self, failure: Failure, diagnose: Callable[[], Finding], is_minor: bool = False
    ) -> Diagnosis:
        if not self.budget.can_pay(is_minor=is_minor):
            return Diagnosis(opening(failure, _NO_BUDGET), was_investigated=False)
        self.budget.pay()
        try:
            return Diagnosis(diagnose())
        except Exception as mishap:
            return Diagnosis(_cut_short(opening(failure), mishap))

    def _diagnose(self, failed: FailedBatch) -> Finding:
        advice = FROM_THE_START if self.history.began_badly() else self.loads.advice()
        advice = next(filter(None, map(advice_on_rate, self._stepper.optimizers)), advice)
        failed = replace(failed, divergence=self._divergence(failed), advice=advice)
        deadline, obstacle = _deadline(), ""
        with _refetcher(failed.tracked_batch, deadline) as refetcher:
            for method in self._methods(failed, refetcher, deadline):
                try:
                    if finding := method():
                        break
                except Unsafe as why:
                    obstacle = obstacle or _NOT_REPLAYED.format(why)
        assert finding
        is_of_batch = finding.verdict in ("inconclusive", "sample")
        return with_remark(finding, obstacle) if is_of_batch else finding

    def _methods(
        self, failed: FailedBatch, refetcher: Refetcher | None, deadline: float
    ) -> Iterator[Callable[[], Finding | None]]:
        """List the methods of diagnosis, strongest first. The first finding stands."""
        new_replayer = partial(self._replayer, failed, deadline)
        if failed.failure == BAD_AFTER_BACKWARD:
            yield lambda: replace(opening(failed.failure, _AFTER_BACKWARD), verdict="model")
        if failed.are_weights_in_flux:
            evidence = BatchEvidence(failed, refetcher)
            yield from (evidence.by_rows, lambda: evidence.finding)
        if failed.can_call_loss_fn:
            yield partial(_by_loss_fn, failed, new_replayer(), refetcher)
        if failed.call:
            evidence = CallDiagnoser(failed, new_replayer, refetcher)
            yield evidence.by_replay
        else:
            evidence = BatchEvidence(failed, refetcher)
        yield partial(evidence.by_state, Names(self._model))
        yield from (evidence.by_rows, evidence.undecided)

    def _divergence(self, failed: FailedBatch) -> str:
        """Why the weights are to blame even if only some samples fail, or ""."""
        if failed.failure.kind == "error" or not failed.good:
            return ""
        if has_new_bad_values(failed) or failed.extremes():
            return ""
        is_spike = failed.failure.kind == "spike"
        growth = self.history.growth(or_since_start=is_spike)
        is_shown = growth or (is_spike and self.loads.advice())
        return f"{growth} The batch holds no unusual value.".strip() if is_shown else ""

    # Questions that take a replay or two, and no budget.

    def first_at_fault(self, failure: Failure, suspects: Sequence[Pass]) -> FailedBatch | None:
        """Find the batch behind a failure of the gradient, which is a sum over batches."""
        deadline = _deadline()
        candidates = (self.evidence(failure, suspect) for suspect in suspects)
        shown = (one for one in candidates if _got_bad_gradient(one) or self.recurs(one, deadline))
        return next(shown, None)

    def is_data_bad(self, failed: FailedBatch, finding: Finding | None) -> bool:
        """Whether the batch is shown to be what fails, where the weights hold no NaN.

        A batch that was seen whole, holds ordinary values and fails in all rows is not.
        """
        if has_new_bad_values(failed) or looks_empty(failed) or failed.loss_settings.ctc_cause():
            return True
        # That different samples fail alike does not clear them: all may have a NaN target.
        is_guess = finding and finding._doubt and finding.verdict in ("model", "rng")
        if finding and finding.verdict != "inconclusive" and not is_guess:
            return finding.verdict == "sample"
        if not failed.good or self._divergence(failed):
            return False
        if failed.extremes():
            return True
        is_whole = failed.tracked_batch.loader is not None or failed.can_call_loss_fn
        if finding and is_whole and not (finding.suspects or rows_of(finding)):
            return False
        deadline = _deadline()
        control = replace(failed, tracked_batch=failed.good, call=failed.good_call)
        fails = self.recurs(failed, deadline) or (not is_whole and _got_bad_gradient(failed))
        return fails and self.recurs(control, deadline) is False

    def holds_nan(self, suspect: Pass) -> bool:
        """Whether a pass's batch holds NaN or Inf that is not meant."""
        return has_new_bad_values(self.evidence(BAD_LOSS, suspect))

    def is_empty(self, suspect: Pass) -> bool:
        """Whether a pass's loss is NaN only as a mean of nothing, as with no labels."""
        if suspect.loss is None or not math.isnan(suspect.loss):
            return False
        failed, call = self.evidence(BAD_LOSS, suspect), suspect.call
        if looks_empty(failed) or (suspect.has_empty_term and not has_new_bad_values(failed)):
            return True
        with contextlib.suppress(Exception):
            if failed.can_call_loss_fn:
                loss_fn, batch = self._loss_fn, failed.tracked_batch.batch
            elif call and call.returns_loss():
                loss_fn, batch = call.replay, call.inputs
            else:  # no label is seen, but a loss that ignores them all sends nothing back
                return call is not None and call.got_no_gradient()
            replayer = self._replayer(failed, _deadline(), loss_fn)
            with replayer.session():
                result = replayer.run(batch, failed.context, backward=False, trace=True)
            if result.cause:
                return result.cause.name == "no labels"
            return result.source is not None and result.source.edge == EMPTY_MEAN
        return False

    def is_of_training(self, suspect: Pass) -> bool:
        """Whether a pass is in the mode of the last good one, which may be evaluation mode."""
        usual = self._good[-1].call if self._good else None
        call = suspect.call
        return call is None or call.is_training == (usual is None or usual.is_training)

    def replay_left_out(self, suspect: Pass) -> Failure | None:
        """How `loss_fn` fails on the batch of a pass whose loss nobody has seen, if it does."""
        if self._loss_fn is None or self._needless_replays >= _NEEDLESS_REPLAYS:
            return None
        failed, failure = self.evidence(BAD_LOSS, suspect), None
        if failed.can_call_loss_fn:
            replayer, batch = self._replayer(failed, _deadline()), failed.tracked_batch.batch
            with contextlib.suppress(Exception), replayer.session():
                failure = replayer.run(batch, failed.context, backward=False).failure
            self._needless_replays += failure is None
        return failure

    def recurs(self, failed: FailedBatch, deadline: float | None = None) -> bool | None:
        """Whether the batch shows the failure by itself. None if that cannot be tried."""
        new_replayer = partial(self._replayer, failed, deadline or _deadline())
        with contextlib.suppress(Exception):
            if failed.can_call_loss_fn:
                with contextlib.suppress(Unsafe), (replayer := new_replayer()).session():
                    return Diagnoser(failed, replayer, None).recurs()
            if failed.call:
                return CallDiagnoser(failed, new_replayer, None).is_at_fault()
        return None

    def _replayer(
        self, failed: FailedBatch, deadline: float, loss_fn: LossFn | None = None
    ) -> Replayer:
        loss_fn = loss_fn or self._loss_fn
        assert loss_fn
        checks_buffers = failed.failure.kind == "buffer"
        return Replayer(
            self._model,
            loss_fn,
            failed.grad_scale,
            deadline=deadline,
            checks_buffers=checks_buffers,
        )


def _by_loss_fn(failed: FailedBatch, replayer: Replayer, refetcher: Refetcher | None) -> Finding:
    """Diagnose by replay. A mishap keeps what was found before it."""
    diagnoser = Diagnoser(failed, replayer, refetcher)
    try:
        with replayer.session():
            return diagnoser.run()
    except Unsafe:
        raise
    except Exception as mishap:
        return _cut_short(diagnoser.finding, mishap)


def has_new_bad_values(failed: FailedBatch) -> bool:
    """Whether the batch, or the model's input, holds NaN or Inf where the good one held none."""

    def bad_values(batch: TrackedBatch, call: ModelCall | None) -> set[Any]:
        # An input with a graph, such as an RNN's state, is a model's own work.
        inputs = tensors(call.inputs) if call else {}
        data = {path: field for path, field in inputs.items() if not field.requires_grad}
        fields = tensors([batch.batch, data]).items()
        return {(path, kind) for path, field in fields for kind in bad_kinds(field)}

    found = bad_values(failed.tracked_batch, failed.call)
    if failed.good:
        return bool(found - bad_values(failed.good, failed.good_call))
    return any(kind != "neginf" for _, kind in found)  # which a mask holds


def _got_bad_gradient(failed: FailedBatch) -> bool:
    """Whether the loop's own loss sent a bad gradient back to this call of the model."""
    if failed.can_call_loss_fn or failed.failure.kind == "spike" or not failed.call:
        return False
    return failed.call.has_bad_gradient(counts_inf=failed.grad_scale == 1)


def _by_labels(failed: FailedBatch, deadline: float) -> Finding | None:
    with contextlib.suppress(Exception), _refetcher(failed.tracked_batch, deadline) as refetcher:
        return BatchEvidence(failed, refetcher).by_labels()
    return None


def _deadline() -> float:
    """When a diagnosis that begins now must end, so that no waiting rank times out."""
    groups = dist.distributed_c10d._world.pg_map if dist.is_available() else ()
    shares = [timeout_of(group).total_seconds() * _SHARE_OF_TIMEOUT for group in groups]
    return time.monotonic() + min([_SECONDS, *shares])


@contextlib.contextmanager
def _refetcher(tracked_batch: TrackedBatch, deadline: float) -> Iterator[Refetcher | None]:
    origin = tracked_batch.origin
    if tracked_batch.loader is not None and (origin.keys or origin.in_flight):
        with contextlib.closing(Refetcher(tracked_batch.loader, deadline)) as refetcher:
            yield refetcher
    else:
        yield None


def _cut_short(finding: Finding, mishap: Exception) -> Finding:
    if isinstance(mishap, OutOfBudget):
        return replace(finding, _reason=OUT_OF_BUDGET)
    return with_remark(finding, f"The investigation itself failed, because {explain(mishap)}.")
