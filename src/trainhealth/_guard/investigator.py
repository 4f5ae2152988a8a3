"""From a step that failed to its findings: which batch, on which rank, and telling everyone.

The methods that say so are collective. The others are one rank's alone, since the other ranks know
nothing of an exception, and may have no watchdog.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from .._batches.failure import BAD_LOSS, LOSS_ERROR, Failure
from .._diagnose.budget import BudgetedDiagnoser, DiagnosedFailure
from .._diagnose.by_replay import FailedBatch
from .._diagnose.finding import Finding, with_remark
from .._diagnose.replay import LossFn
from .._diagnose.tracked_batch import TrackedBatch
from .._model.context import ForwardContext
from .._model.optimizers import PROBE_SCALE, Stepper
from .._model.ranks import Ranks
from .findings import FindingLog
from .step import MicroBatch

_LEFT_OUT = "The loop made no backward pass for this batch."


class Investigator:
    """Remembers the last good batch as a control, and what began the present run of failures."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        stepper: Stepper,
        ranks: Ranks,
        log: FindingLog,
    ) -> None:
        self._stepper = stepper
        self._ranks = ranks
        self._log = log
        self._diagnoser = BudgetedDiagnoser(model, loss_fn)
        self.budget = self._diagnoser.budget
        self._good: MicroBatch | None = None
        #: With several optimizers, one batch may pass the turn of the first and fail the second's.
        self._good_before: MicroBatch | None = None
        self._first_loss: float | None = None
        #: Of the present run of failed steps: what was found at the first, and the last failure.
        self._onset: list[DiagnosedFailure] = []
        self._failed: tuple[FailedBatch, int] | None = None

    def note_healthy(self, batch: MicroBatch | None, loss: float | None) -> None:
        """Ends a run of failed steps. `batch` serves as the control in later diagnoses."""
        if batch and len(self._stepper.optimizers) > 1 and not self._is_last_good(batch):
            self._good_before = self._good
        self._good, self._onset, self._failed = batch or self._good, [], None
        if batch:
            self._diagnoser.note_healthy_step()
        self._first_loss = loss if self._first_loss is None else self._first_loss

    def _is_last_good(self, batch: MicroBatch) -> bool:
        good = self._good
        return good is not None and good.tracked_batch.origin is batch.tracked_batch.origin

    def failed_batch(self, failure: Failure, batch: MicroBatch) -> FailedBatch:
        good = self._good_before if self._good_before and self._is_last_good(batch) else self._good
        return FailedBatch(
            failure,
            batch.tracked_batch.source_of(batch.call),
            batch.context,
            good=good.tracked_batch if good and good.can_replay == batch.can_replay else None,
            first_loss=self._first_loss,
            optimizer=self._stepper.optimizers[0],
            grad_scale=PROBE_SCALE if self._stepper.scaler else 1.0,
            call=batch.call,
            good_call=good.call if good else None,
            can_call_loss_fn=batch.can_replay,
            loss_settings=batch.loss_settings,
        )

    def first_at_fault(self, failure: Failure, batches: Sequence[MicroBatch]) -> FailedBatch | None:
        """The batch that made the gradient so, if there is evidence that this rank had one."""
        stepper = self._stepper
        suspects = [self.failed_batch(failure, batch) for batch in batches]
        for batch, suspect in zip(batches, suspects, strict=True):
            # At the output, a scale that is too high gives Inf, and only further back NaN.
            if failure.kind == "gradient" and math.isnan(batch.output_gradient_norm()):
                return suspect
        if stepper.has_collapsed() or failure.kind != "gradient":
            is_wanted = self.budget.can_pay()
        else:  # nothing else tells a bad sample from an overflow
            is_wanted = stepper.has_stepped
        return self._diagnoser.first_at_fault(suspects) if is_wanted else None

    def is_empty(self, batch: MicroBatch) -> bool:
        """Whether its loss is NaN only because it has no label that counts."""
        is_nan = batch.loss is not None and math.isnan(batch.loss)
        return is_nan and self._diagnoser.is_empty(self.failed_batch(BAD_LOSS, batch))

    def investigate_together(
        self,
        number: int,
        failed: FailedBatch | None,
        suspects: Sequence[MicroBatch] = (),
        *,
        is_fatal: bool = False,
    ) -> None:
        """Collective. `failed` is None on a rank that is not at fault.

        `suspects` are given where any of them may be, on any rank. A failure `is_fatal` if it
        counts towards a stop, whose error is then to carry the finding.
        """
        ranks, log = self._ranks, self._log
        directory = next(filter(None, [log.directory, *ranks.share(log.directory)]), None)
        mine = None
        if failed:
            mine = self._placed(self._diagnoser.investigate(failed), failed.tracked_batch, number)
            if suspects and mine.finding.verdict == "inconclusive":
                mine = mine._replace(finding=_spread(mine.finding, suspects, len(ranks.members)))
            mine = log.save(mine, failed.tracked_batch.batch, failed.context, directory)
        diagnoses = _pooled([it for it in ranks.share(mine) if it])
        for diagnosis in diagnoses:
            log.record(diagnosis, to_sinks=ranks.rank == ranks.members[0])
        if is_fatal:
            self._onset = self._onset or diagnoses
            self._failed = (failed, number) if failed else None

    def explain_error(self, error: Exception, batch: MicroBatch, number: int) -> None:
        """Give the error of a forward pass its diagnosis as a note."""
        failed = self.failed_batch(self._diagnoser.failure_of(error), batch)
        diagnosis = self._diagnoser.investigate(failed, error)
        error.add_note(str(self._file(diagnosis, failed.tracked_batch, batch.context, number)))

    def explain_loss_error(self, batch: MicroBatch, number: int) -> bool:
        """Returns whether the loop's own loss is shown to have raised for this batch."""
        failed, may_replay = self.failed_batch(LOSS_ERROR, batch), self.is_of_training(batch)
        if diagnosis := self._diagnoser.investigate_loss_error(failed, may_replay=may_replay):
            self._file(diagnosis, failed.tracked_batch, batch.context, number)
        return diagnosis is not None

    def explain_left_out(self, batch: MicroBatch, number: int) -> bool:
        """For a loss that is not finite. Returns whether it counts towards a stop."""
        failed = self.failed_batch(BAD_LOSS, batch)
        diagnosis = self._diagnoser.investigate(failed)
        diagnosis = diagnosis._replace(finding=with_remark(diagnosis.finding, _LEFT_OUT))
        finding = self._file(diagnosis, failed.tracked_batch, batch.context, number)
        if is_fatal := not self.is_empty(batch):
            self._onset = self._onset or [diagnosis._replace(finding=finding)]
        return is_fatal

    def is_of_training(self, batch: MicroBatch) -> bool:
        """Not of an evaluation. Some models are trained in evaluation mode."""
        call, usual = batch.call, self._good.call if self._good else None
        return call is not None and call.is_training == (usual is None or usual.is_training)

    def explain_lost_device(
        self, error: Exception, batches: Sequence[MicroBatch], number: int
    ) -> None:
        """`batches` are all since the device was last waited for: it reports an error late."""
        failure = self._diagnoser.failure_of(error)
        pending = [self.failed_batch(failure, it) for it in batches]
        finding = self._diagnoser.investigate_lost_device(error, pending).finding
        diagnosis = DiagnosedFailure(replace(finding, step=number, rank=self._ranks.rank))
        diagnosis = self._log.save(diagnosis, None, None, self._log.directory)
        self._log.record(diagnosis)
        error.add_note(str(diagnosis.finding))

    def explain_loading(self, error: Exception, batch: TrackedBatch, number: int) -> None:
        failure = Failure.of(error, during="while loading")
        good = self._good.tracked_batch if self._good and self._good.can_replay else None
        diagnosis = self._diagnoser.investigate_loading(failure, batch, good)
        error.add_note(str(self._file(diagnosis, batch, None, number)))

    def explain_stop(self, number: int, suspect: MicroBatch | None) -> list[Finding]:
        """Why the latest steps failed, if they did. `suspect` is of the step in progress."""
        last = self._failed or (suspect and (self.failed_batch(BAD_LOSS, suspect), number))
        # What ends the run is worth a diagnosis, whatever lesser failures have cost.
        is_explained = any(it.was_investigated for it in self._onset)
        if last and not is_explained and self.budget.borrow():
            failed, number = last
            diagnosis = self._diagnoser.investigate(failed)
            finding = self._file(diagnosis, failed.tracked_batch, failed.context, number)
            self._onset = [DiagnosedFailure(finding)]
        return [it.finding for it in self._onset]

    def _file(
        self,
        diagnosis: DiagnosedFailure,
        batch: TrackedBatch,
        context: ForwardContext | None,
        number: int,
    ) -> Finding:
        diagnosis = self._placed(diagnosis, batch, number)
        diagnosis = self._log.save(diagnosis, batch.batch, context, self._log.directory)
        self._log.record(diagnosis)
        return diagnosis.finding

    def _placed(
        self, diagnosis: DiagnosedFailure, batch: TrackedBatch, number: int
    ) -> DiagnosedFailure:
        finding = replace(batch.annotate(diagnosis.finding), step=number, rank=self._ranks.rank)
        return diagnosis._replace(finding=finding)


def _spread(finding: Finding, batches: Sequence[MicroBatch], rank_count: int) -> Finding:
    """For a bad gradient that could have come from any batch of the step, on any rank."""
    indices = tuple(index for it in batches for index in it.tracked_batch.origin.indices)
    if rank_count == 1:
        return replace(finding, batch=indices)
    remark = f"Any rank may be at fault; this is rank {finding.rank}'s batch."
    return replace(with_remark(finding, remark), batch=indices, rank=None)


def _pooled(diagnoses: list[DiagnosedFailure]) -> list[DiagnosedFailure]:
    """Bad weights make all ranks fail, and are nobody's fault in particular."""
    shared = [it.finding for it in diagnoses if it.finding.verdict in ("weights", "optimizer")]
    if shared and len(diagnoses) > 1:
        return [DiagnosedFailure(replace(shared[0], rank=None))]
    return diagnoses
