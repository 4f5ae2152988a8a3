"""Batches that went through the model and got no backward pass.

The loop may have tested its loss and gone on, or have been left by the loss's error. It may as well
have a reason of its own, so nothing is replayed or put back unless a bad loss or an error is seen.
"""

import math

from .._diagnose.own_loss import LossFinder, backward_to_outputs, read_settings
from .._values.tensors import one_number
from .monitor import StepMonitor
from .protection import Protection
from .step import MicroBatch


class LeftOutBatches:
    """Explains those that are bad, undoes their passes, and counts them towards a stop."""

    def __init__(self, monitor: StepMonitor, protection: Protection) -> None:
        self._monitor = monitor
        self._investigator = protection.investigator
        self._losses = LossFinder()
        self._examined: MicroBatch | None = None
        self._is_trained_on = False
        #: Whether the loop fetches a batch ahead of the last one's backward pass.
        self._prefetches = False
        self._in_a_row = 0

    def note_backward(self) -> None:
        self._is_trained_on, self._in_a_row = True, 0
        self._prefetches |= self._examined is not None and self._examined.is_used
        self._examined = None

    def note_next(self) -> None:
        """The loop asks for another batch. Raises the verdict on bad ones in a row."""
        if not (self._is_trained_on or self._prefetches) and (batch := self._unexamined()):
            self._in_a_row = self._in_a_row + 1 if self._explain_loss(batch) else 0
            self._monitor.note_left_out(self._in_a_row)
        self._is_trained_on = False

    def note_leave(self, *, is_over: bool) -> None:
        """Unless the loop `is_over`, a handler is asking, and the step may yet go on."""
        if not (batch := self._unexamined()):
            return
        if self._investigator.explain_loss_error(batch, self._monitor.step.number):
            self._examined = batch
            self._restore_buffers()
        elif is_over:
            self._explain_loss(batch)

    def _unexamined(self) -> MicroBatch | None:
        batches = self._monitor.step.batches
        if not batches or (batch := batches[-1]).is_used or batch is self._examined:
            return None
        return None if batch.tracked_batch.loader is None else batch

    def _explain_loss(self, batch: MicroBatch) -> bool:
        """Returns whether it counts towards a stop."""
        if not (batch.call and self._investigator.is_of_training(batch)):
            return False
        loss = self._losses.last_after(batch.call)
        value = batch.loss if loss is None else one_number(loss)
        is_fatal = False
        if value is not None and not math.isfinite(value):
            if loss is not None:
                batch.loss, batch.loss_settings = value, read_settings(loss)
                backward_to_outputs(loss, batch.call)
                batch.is_used = False  # which the hooks on the outputs have just set
            self._restore_buffers()
            is_fatal = self._investigator.explain_left_out(batch, self._monitor.step.number)
        self._examined = batch
        return is_fatal

    def _restore_buffers(self) -> None:
        if buffers := self._monitor.step.buffers:
            buffers.restore()
