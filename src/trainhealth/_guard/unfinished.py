"""Judging the passes that a loop has discarded or left out, and that no check will see.

Most are harmless, as in an attack or a saliency map. One that was bad has the outcome that its step
would have had, so that a loop with its own check cannot hide a dead model. Nothing is collective.
"""

import math
from collections import deque

from .._batches.failure import BAD_LOSS
from .._diagnose.investigator import Investigator
from .._diagnose.passes import Pass
from .._log import log
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._values.tensors import is_capturing
from .check import Figures, measure
from .counting import Outcome
from .failures import Check, Failures
from .pending import Discarded, PendingPasses

#: A GradScaler that we have yet to meet may skip this many steps while it finds its scale.
_MAX_UNSEEN_OVERFLOWS = 25
#: Weights that differ at so many missed steps in a row are being trained, and not just loaded.
_MISSED_STEPS = 4
_UNGUARDED = (
    "The model is being trained, but not by `step` of the optimizer that the guard was given, so "
    "bad steps are not skipped. Call protect again for a new optimizer. With SAM's first_step and "
    "second_step, protect its base_optimizer."
)


class UnfinishedPasses:
    """Undoes and explains those that were bad. The others have no outcome."""

    def __init__(
        self,
        pending: PendingPasses,
        stepper: Stepper,
        investigator: Investigator,
        failures: Failures,
        ranks: Ranks,
    ) -> None:
        self._pending, self._stepper, self._ranks = pending, stepper, ranks
        self._investigator, self._failures = investigator, failures
        self._unseen_overflows = 0
        #: The step that the guard is waiting for, and the weights' norms as it was missed.
        self._awaited, self._norms = -1, deque[float](maxlen=_MISSED_STEPS)
        #: Whether the weights have been seen to change with no step.
        self.is_unguarded = False
        #: Whether the loop's log has shown that a batch which holds NaN gives it a NaN loss.
        self.has_logged_nan = False

    def conclude_discarded(self, discarded: Discarded, number: int) -> Outcome | None:
        """Judge passes whose gradients were zeroed without a step."""
        pending, stepper, alone = self._pending, self._stepper, self._ranks.alone()
        passes, squared_norms = discarded
        if passes and not any(map(self._investigator.is_of_training, passes)):
            pending.note_leftover()
            return None
        figures = measure(passes, squared_norms, (), stepper, alone)
        check = Check(number, passes, figures, alone, pending.buffers, is_mid_step=True)
        if not math.isfinite(figures.own_loss):
            return self._failures.on_bad_loss(check, gradient_limit=0)
        pending.measures_each_pass = True  # the loop may have seen a gradient that we have not
        if math.isfinite(figures.gradient_norm):
            return None
        if not (stepper.scaler or stepper.survived_scale):
            self._unseen_overflows += 1
            if self._unseen_overflows <= _MAX_UNSEEN_OVERFLOWS:
                return None
        outcome = self._failures.on_bad_gradient(check)
        # The gradient may be the sum over the ranks, and the bad data another's.
        is_unsure = outcome == "failed" and self._ranks.groups and not stepper.has_nan_weights()
        return "bad_data" if is_unsure else outcome

    def conclude_left_out(self, number: int, only: Pass | None = None) -> Outcome | None:
        """Judge the first bad one of passes that have had no backward pass. Each is asked once."""
        pending = self._pending
        suspects = [each for each in pending.without_backward() if only in (None, each)]
        if (suspect := next(filter(self._examine, suspects), None)) is None:
            return None
        for later in suspects[suspects.index(suspect) :]:  # as the calls of a recurrent cell
            if later.has_batch_of(suspect) or later.input.tracked_batch.loader is None:
                pending.passes.remove(later)
        return self._failures.on_left_out(self._check_of([suspect], number))

    def _check_of(self, passes: list[Pass], number: int) -> Check:
        figures = Figures(math.nan, math.nan, 0.0, False, ())
        return Check(number, passes, figures, self._ranks.alone(), self._pending.buffers)

    def conclude_missed_step(self, number: int) -> Outcome | None:
        """Judge a step's worth of passes of which nothing else is known, by the weights alone."""
        passes = self._pending.passes
        if is_capturing() or not all(map(self._investigator.is_of_training, passes[-1:])):
            return None
        if self._stepper.has_nan_weights():
            return self._failures.on_nan_weights(self._check_of(passes[-1:], number))
        if number != self._awaited:
            self._awaited = number
            self._norms.clear()
        if self._pending.has_seen_backward and not self.is_unguarded:
            self._norms.append(self._investigator.history.norm())
            self.is_unguarded = len(set(self._norms)) == _MISSED_STEPS
            if self.is_unguarded:
                log.warning(_UNGUARDED)
        return None

    def _examine(self, suspect: Pass) -> bool:
        """Whether a pass of training was bad, unless that has been asked before."""
        investigator, pending = self._investigator, self._pending
        was_examined, suspect.was_examined = suspect.was_examined, True
        if was_examined or not investigator.is_of_training(suspect):
            return False
        pending.has_seen_left_out = True
        if suspect.loss is not None:
            return suspect.has_bad_loss()
        return bool(
            (self.has_logged_nan and investigator.holds_nan(suspect))
            or (suspect.call and suspect.call.has_bad_output())
            or (pending.buffers and not pending.buffer_repairs and pending.buffers.has_new_nan())
            or self._stepper.has_nan_weights()
            or investigator.history.has_turned_bad()
            or investigator.replay_left_out(suspect) == BAD_LOSS
        )

    def can_explain_nan(self, running: Pass | None) -> bool:
        """Whether a NaN that the loop has logged is that of a pass which is yet to be counted."""
        if self._stepper.has_nan_weights():
            return False
        discarded = (each for passes, _ in self._pending.discarded for each in passes)
        suspects = [*discarded, *self._pending.passes, *filter(None, [running])]
        return any(each.has_bad_loss() or self._investigator.holds_nan(each) for each in suspects)
