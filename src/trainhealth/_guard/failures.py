"""What follows when a step's figures are bad: which batch it was, why, and what the step counts as.

A method that takes a `Check` is collective over its ranks. The others are one rank's alone, since
the other ranks know nothing of an exception.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from .._batches.failure import BAD_AFTER_BACKWARD, BAD_BUFFER, BAD_GRADIENT, BAD_LOSS, Failure
from .._batches.rows import row_hashes
from .._diagnose.by_replay import FailedBatch
from .._diagnose.finding import Finding, rows_of, with_remark
from .._diagnose.investigator import Diagnosis, Investigator, has_new_bad_values
from .._diagnose.passes import Pass, unseen_pass
from .._diagnose.recurrence import did_not_recur, weighed
from .._diagnose.tracked_batch import TrackedBatch
from .._model.buffers import SavedBuffers
from .._model.modules import Names, joined
from .._model.optimizers import Stepper, any_nan
from .._model.ranks import Ranks
from .._text import quoted
from .check import Figures
from .counting import Outcome
from .findings import FindingLog

#: Rows that are equal need not be one sample: a rare reward may come in the same state each time.
_MAX_RETURNS_OF_A_ROW = 32
_MAX_OUTLIERS = 10_000
_OF_WEIGHTS = "weights", "optimizer"
_LEFT_OUT = "The loop made no backward pass for this batch."


@dataclass(slots=True)
class Check:
    """Passes that are judged together, and the ranks that know of them."""

    number: int
    passes: Sequence[Pass]
    figures: Figures
    ranks: Ranks
    #: From before the passes.
    buffers: SavedBuffers | None
    #: Set by a failure of this rank's own batch.
    is_own_fault: bool = False
    lowers_scale: bool = False
    #: Whether the loop may have moved the weights for a while, as SAM does by the gradient.
    is_mid_step: bool = False

    def restore_buffers(self) -> None:
        if self.buffers:
            self.buffers.restore()


class Failures:
    """Undoes and explains failed passes, and remembers what began the present run of them."""

    def __init__(
        self,
        model: nn.Module,
        stepper: Stepper,
        investigator: Investigator,
        ranks: Ranks,
        log: FindingLog,
    ) -> None:
        self._model = model
        self._stepper = stepper
        self._investigator = investigator
        self._ranks = ranks
        self._log = log
        #: Off in a long run of bad data, which would use up the budget and tell nothing new.
        self.diagnoses_bad_data = True
        #: Whether all ranks have seen the weights blamed for the present run of failures.
        self.blames_weights = False
        #: Set by a bad loss with a finite gradient. Until then, no graph is searched for them.
        self.expects_empty_terms = False
        #: Of the present run of failures: its outcome, what was found first, and the last batch.
        self._onset: tuple[Outcome, list[Diagnosis]] | None = None
        self._last: tuple[FailedBatch, int] | None = None
        #: The samples that have made a step extreme: by dataset index, and by a hash of their row.
        self._outliers: set[Hashable] = set()
        self._outlier_rows: Counter[int] = Counter()
        self._has_lost_device = False
        #: Gives the weights of all models that train together, where those are known.
        self.weights_of_run: Callable[[], Sequence[torch.Tensor]] = tuple
        #: Whether the last failure came from another of those models, whose guard will act.
        self.is_other_model_at_fault = False
        self.remove = investigator.loads.watch(model, stepper.optimizers, self._add_on_load).remove

    @property
    def is_data_at_fault(self) -> bool:
        """Whether bad data explains all of the present run of failures."""
        return self._onset is not None and self._onset[0] == "bad_data"

    @property
    def has_passed_replay(self) -> bool:
        """Whether the last failure that was diagnosed did not recur."""
        return any(map(did_not_recur, self._log.findings[-1:]))

    def note_good_step(self) -> None:
        self._onset = self._last = None
        self.diagnoses_bad_data, self.blames_weights = True, False

    # Steps that are not finite.

    def on_bad_loss(self, check: Check, gradient_limit: float) -> Outcome:
        investigator, (_, own_loss, norm, *_) = self._investigator, check.figures
        bad = [each for each in check.passes if each.has_bad_loss()]
        if not (bad or math.isfinite(own_loss)):  # their sum has overflowed
            bad = [_most_extreme(check.passes)]
        failed = None
        if bad:  # a loss over several calls of the model is known only to one of them
            first = _with_nan_gradient([*bad, *check.passes]) or bad[0]
            failed = investigator.evidence(BAD_LOSS, first)
        # A mean of nothing is NaN but harmless: its gradient is 0, and other terms have one.
        self.expects_empty_terms |= math.isfinite(norm)
        is_empty = math.isfinite(norm) and all(map(investigator.is_empty, bad))
        is_empty = not check.ranks.poll(not is_empty or self._stepper.has_nan_weights())
        if is_empty and 0 < norm <= gradient_limit:
            is_explained = all(each.has_empty_term for each in bad)  # by the first such step
            self._explain(check, None if is_explained else failed)
            return "applied"
        return self._fail(check, failed, is_data_bad=is_empty)

    def on_bad_gradient(self, check: Check) -> Outcome:
        stepper, investigator, failure = self._stepper, self._investigator, BAD_GRADIENT
        check.lowers_scale = True
        if stepper.may_have_overflowed():
            return "overflow"
        if stepper.scaler and stepper.has_collapsed():
            message = f"the GradScaler's scale is down to {stepper.last_scale:g}"
            failure = replace(failure, message=message)
        # At the output, a scale that is too high gives Inf, and only further back NaN.
        if culprit := _with_nan_gradient(check.passes):
            failed: FailedBatch | None = investigator.evidence(failure, culprit)
        else:
            failed = investigator.first_at_fault(failure, check.passes)
        if check.ranks.poll(failed is not None):
            check.lowers_scale = False
            return self._fail(check, failed)
        if not stepper.has_collapsed():
            return "overflow"
        failed = investigator.evidence(failure, _last(check.passes))
        # A collapsed scaler's overflow recurs only at its own scale.
        return self._fail(check, replace(failed, grad_scale=stepper.last_scale), check.passes)

    def on_bad_gradient_after_backward(self, check: Check) -> Outcome:
        """Undo and explain a gradient that was finite until the loop changed it."""
        failed = self._investigator.evidence(BAD_AFTER_BACKWARD, _last(check.passes))
        return self._fail(check, failed)

    def on_nan_weights(self, check: Check) -> Outcome:
        if self.blames_weights:  # which leaves nothing to explain
            check.restore_buffers()
            check.is_own_fault = True
            return "failed"
        return self._fail(check, self._investigator.evidence(BAD_LOSS, _last(check.passes)))

    def on_left_out(self, check: Check) -> Outcome:
        failed = self._investigator.evidence(BAD_LOSS, check.passes[0])
        if failed.can_call_loss_fn and not self._investigator.recurs(failed):
            failed = replace(failed, can_call_loss_fn=False)  # it leaves the batch out as well
        return self._fail(check, failed, remark=_LEFT_OUT)

    def _fail(
        self,
        check: Check,
        failed: FailedBatch | None,
        suspects: Sequence[Pass] = (),
        *,
        is_data_bad: bool = False,
        remark: str = "",
    ) -> Outcome:
        """Undo and explain a step that is not finite, and say whether its data alone is bad."""
        check.restore_buffers()
        is_nan_elsewhere = any_nan(self.weights_of_run()) and not self._stepper.has_nan_weights()
        self.is_other_model_at_fault = check.ranks.poll(is_nan_elsewhere) == check.ranks.size
        if self.is_other_model_at_fault:
            return "bad_data"  # to this model, that is what the other's output is
        check.is_own_fault = failed is not None
        if check.is_mid_step and failed and has_new_bad_values(failed):
            failed = replace(failed, are_weights_in_flux=self._stepper.has_nan_weights())
        ignores_weights = failed is not None and failed.are_weights_in_flux

        def is_the_datas_fault(findings: Sequence[Finding]) -> bool:
            own = next((each for each in findings if each.rank in (None, check.ranks.rank)), None)
            is_shown = is_data_bad or not failed or self._investigator.is_data_bad(failed, own)
            is_sound = ignores_weights or not self._stepper.has_nan_weights()
            return not check.ranks.poll(not (is_shown and is_sound))

        if not self.diagnoses_bad_data and is_the_datas_fault([]):
            return "bad_data"
        diagnoses = self._explain(check, failed, suspects, remark)
        findings = [diagnosis.finding for diagnosis in diagnoses if diagnosis.was_investigated]
        if check.ranks.size == self._ranks.size:
            self.blames_weights |= any(each.verdict in _OF_WEIGHTS for each in findings)
        # With no budget left, samples stay cleared if the last diagnosis has cleared them.
        cleared = [last for last in self._log.findings[-1:] if last.verdict != "sample"]
        is_bad_data = is_the_datas_fault(findings or cleared)
        outcome: Outcome = "bad_data" if is_bad_data else "failed"
        if not self._onset or (self.is_data_at_fault and not is_bad_data):
            self._onset = outcome, diagnoses
        self._last = (failed, check.number) if failed else None
        return outcome

    # Steps that are finite.

    def on_spike(self, check: Check, failure: Failure, limit: float) -> None:
        check.restore_buffers()
        investigator, passes = self._investigator, check.passes
        likeliest = investigator.evidence(failure, _most_extreme(passes))
        failed: FailedBatch | None = likeliest
        suspects: Sequence[Pass] = ()
        if failure.is_of_loss:
            failed = likeliest if abs(check.figures.own_loss) > limit else None
        elif len(passes) > 1 or check.ranks.groups:
            can_pay = investigator.budget.can_pay()
            failed = investigator.first_at_fault(failure, passes) if can_pay else None
            if not check.ranks.poll(failed is not None):
                failed, suspects = likeliest, passes
        for finding, _ in self._explain(check, failed, suspects):
            self._remember_outliers(finding, failed if finding.rank == check.ranks.rank else None)

    def _remember_outliers(self, finding: Finding, own: FailedBatch | None) -> None:
        if len(self._outliers) + len(self._outlier_rows) < _MAX_OUTLIERS:
            self._outliers.update(map(repr, finding.samples or finding.suspects))
            if own and rows_of(finding):
                hashes = row_hashes(own.tracked_batch.batch, own.tracked_batch.size)
                rows = {hashes[row] for row in rows_of(finding) if row < len(hashes)}
                self._outlier_rows.update(rows - self._outlier_rows.keys())

    def has_known_outlier(self, check: Check) -> bool:
        """Whether the step holds a sample that has made an earlier one extreme."""
        is_known = False
        for tracked in (each.input.tracked_batch for each in check.passes):
            is_known |= not self._outliers.isdisjoint(map(repr, tracked.origin.indices))
            hashes = row_hashes(tracked.batch, tracked.size) if self._outlier_rows else ()
            for row in self._outlier_rows.keys() & hashes:
                self._outlier_rows[row] += 1
                is_known |= self._outlier_rows[row] <= _MAX_RETURNS_OF_A_ROW
        return bool(check.ranks.poll(is_known))

    def on_bad_buffer(self, check: Check, all_passes: Sequence[Pass]) -> None:
        """Undo and explain a bad buffer. `all_passes` has those with no backward pass too."""
        slots = check.buffers.turned_bad() if check.buffers else []
        check.restore_buffers()
        failed = None
        if slots:
            module = Names(self._model).modules.get(slots[0].module, "")
            others = f" and {len(slots) - 1} more" if len(slots) > 1 else ""
            name = f"{quoted(joined(module, slots[0].key))}{others}"
            message = f"{name}, though loss and gradient were finite. The buffers were put back."
            failure = replace(BAD_BUFFER, message=message, module=module)
            if len(all_passes) > 1 and self._investigator.budget.can_pay():
                failed = self._investigator.first_at_fault(failure, all_passes)
            failed = failed or self._investigator.evidence(failure, _last(check.passes))
        self._explain(check, failed, all_passes)

    def _explain(
        self,
        check: Check,
        failed: FailedBatch | None,
        suspects: Sequence[Pass] = (),
        remark: str = "",
    ) -> list[Diagnosis]:
        """Diagnose and record. `failed` is None on a rank that is not at fault.

        With `suspects`, any of those passes may be the cause.
        """
        if failed is None:
            return self._log.add(None, check.ranks)
        diagnosis = self._placed(
            self._investigator.diagnose(failed), failed.tracked_batch, check.number
        )
        finding = with_remark(diagnosis.finding, remark)
        if suspects and finding.verdict == "inconclusive":
            finding = _spread(finding, suspects, check.ranks.size)
        diagnosis = diagnosis._replace(finding=finding)
        return self._log.add(diagnosis, check.ranks, failed.tracked_batch.batch, failed.context)

    # Loads.

    def on_jump(self, onset: int) -> None:
        """Point at a load, if there was one just before the loss began to rise."""
        if finding := self._investigator.loads.blame_jump(onset):
            self._add_on_load(finding)

    def _add_on_load(self, finding: Finding) -> None:
        if self._ranks.is_first:  # all ranks load alike
            self._log.add(Diagnosis(finding), self._ranks.alone())

    # Exceptions and stops.

    def on_error(self, error: Exception, suspect: Pass, number: int) -> None:
        """Give the exception of a forward pass its diagnosis as a note."""
        error.add_note(str(self._add(*self._investigator.diagnose_error(error, suspect), number)))

    def on_loss_error(self, suspect: Pass, number: int) -> bool:
        """Diagnose an error of the loop's own loss, and return whether one was shown."""
        if found := self._investigator.diagnose_loss_error(suspect):
            self._add(*found, number)
        return found is not None

    def on_loading_error(self, error: Exception, batch: TrackedBatch, number: int) -> None:
        diagnosis = self._placed(self._investigator.diagnose_loading(error, batch), batch, number)
        error.add_note(str(self._log.add(diagnosis, self._ranks.alone())[0].finding))

    def on_lost_device(self, error: Exception, suspects: Sequence[Pass], number: int) -> None:
        """Explain a lost device, once: every later call on it raises the same."""
        if suspects and not self._has_lost_device:
            self._has_lost_device = True
            finding = self._investigator.diagnose_lost_device(error, suspects)
            diagnosis = Diagnosis(replace(finding, step=number, rank=self._ranks.rank))
            error.add_note(str(self._log.add(diagnosis, self._ranks.alone())[0].finding))

    def findings_for_stop(self, suspect: Pass | None, number: int) -> list[Finding]:
        """Why the latest steps failed, if they did. `suspect` is of the step in progress."""
        investigator = self._investigator
        diagnoses = self._onset[1] if self._onset else []
        last = self._last or (suspect and (investigator.evidence(BAD_LOSS, suspect), number))
        # What ends the run is worth a diagnosis, whatever lesser failures have cost.
        is_explained = any(diagnosis.was_investigated for diagnosis in diagnoses)
        if last and not is_explained and investigator.budget.borrow():
            failed, number = last
            diagnoses = [Diagnosis(self._add(failed, investigator.diagnose(failed), number))]
            self._onset = "failed", diagnoses
        return [diagnosis.finding for diagnosis in diagnoses]

    def _add(self, failed: FailedBatch, diagnosis: Diagnosis, number: int) -> Finding:
        tracked = failed.tracked_batch
        diagnosis = self._placed(diagnosis, tracked, number)
        (added,) = self._log.add(diagnosis, self._ranks.alone(), tracked.batch, failed.context)
        return added.finding

    def _placed(self, diagnosis: Diagnosis, batch: TrackedBatch, number: int) -> Diagnosis:
        finding = replace(batch.annotate(diagnosis.finding), step=number, rank=self._ranks.rank)
        return diagnosis._replace(finding=weighed(finding, self._log.findings, self._ranks.size))


def _last(passes: Sequence[Pass]) -> Pass:
    return passes[-1] if passes else unseen_pass()


def _with_nan_gradient(passes: Sequence[Pass]) -> Pass | None:
    return next((each for each in passes if math.isnan(each.output_gradient_norm())), None)


def _most_extreme(passes: Sequence[Pass]) -> Pass:
    def size(suspect: Pass) -> float:
        value = suspect.output_gradient_norm() if suspect.loss is None else abs(float(suspect.loss))
        return math.inf if math.isnan(value) else value

    return max(passes, key=size) if passes else unseen_pass()


def _spread(finding: Finding, suspects: Sequence[Pass], rank_count: int) -> Finding:
    """Widen a finding to all batches of the step, and to all ranks."""
    origins = (suspect.input.tracked_batch.origin for suspect in suspects)
    indices = tuple(index for origin in origins for index in origin.indices)
    if rank_count == 1:
        return replace(finding, batch=indices)
    remark = f"Any rank may be at fault; this is rank {finding.rank}'s batch."
    return replace(with_remark(finding, remark), batch=indices, rank=None)
