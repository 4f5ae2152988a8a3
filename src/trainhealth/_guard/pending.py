"""The passes that wait for their step, and the buffers from before them.

A loop need not finish what it begins. It may *leave out* a pass, by making no backward pass for it,
or *discard* it, by zeroing its gradients without a step. A healthy pass costs no read of a GPU.
"""

import math
from itertools import starmap
from typing import NamedTuple

import torch
from torch import nn

from .._diagnose.passes import Pass
from .._model.buffers import BufferSaver, SavedBuffers
from .._model.optimizers import Stepper
from .._values.tensors import elements

#: These bound the memory of a long accumulation, or of a loop that never steps: the passes that
#: are kept, and the bytes of their inputs.
_MAX_PASSES, _MAX_BYTES = 64, 2**28


class Discarded(NamedTuple):
    """Passes whose gradients were thrown away together."""

    passes: list[Pass]
    #: Of that gradient, if it was measured in time.
    squared_norms: list[torch.Tensor]


class PendingPasses:
    """Holds the passes since the last check of the gradients."""

    def __init__(self, model: nn.Module, stepper: Stepper) -> None:
        self._stepper = stepper
        self.saver = BufferSaver(model)
        self.passes: list[Pass] = []
        #: How many more there were that had a backward pass.
        self.forgotten = 0
        #: Until they have been concluded.
        self.discarded: list[Discarded] = []
        #: How many have raised under NaN weights, and are yet to be counted.
        self.failed = 0
        self.buffers: SavedBuffers | None = None
        self._are_buffers_provisional = False
        #: How many good steps in a row have left a buffer that was not finite.
        self.buffer_repairs = 0
        #: Whether each backward pass is followed by a reading of the gradient, before it is lost.
        self.measures_each_pass = False
        #: Whether a large output is summed, to show if it was finite should its pass be left out.
        self.has_seen_left_out = False
        self._sentinels: list[torch.Tensor] = []
        #: The sentinels that have a gradient, with its version after the last backward pass.
        self._marks: list[tuple[torch.Tensor, int]] = []
        self._squared_norms: list[torch.Tensor] = []
        #: As `_marks`, for a gradient that may be NaN and that the loop has yet to zero.
        self._leftover: list[tuple[torch.Tensor, int]] = []
        self._adds_to_leftover = False
        #: The most passes that a step has had.
        self._usual_passes = 0
        #: The most passes without a backward pass that a new one has found, and in the last step.
        self._waiting = self._usual_waiting = 0
        #: The passes since the last check, whatever has become of them, and the most of any step.
        self._made = self._most_made = 0
        #: How many of those belong to steps that the loop has missed.
        self._accounted_for = 0
        #: Whether any of them has had a backward pass.
        self.has_seen_backward = False

    def add(self, new: Pass) -> None:
        self.passes.append(new)
        self._made += 1
        if len(self.passes) > _MAX_PASSES:
            keeps_first = self.passes[0].has_bad_loss()
            self.forgotten += self.passes.pop(1 if keeps_first else 0).has_backward
        if len(self.passes) > 2 and new.call:
            whole = [each for each in self.passes if each.call and each.has_backward]
            if len(whole) > 1 and (len(whole) + 1) * new.call.input_bytes() > _MAX_BYTES:
                _release_one_of(whole)

    def learn_usual(self) -> None:
        """Learn from the step that was just checked how many passes are usual."""
        self._usual_passes = max(self._usual_passes, len(self.passes) + self.forgotten)
        self._usual_waiting = max(self._waiting, len(self.without_backward()))
        self._most_made = max(self._most_made, self._made)

    def clear(self) -> None:
        self.passes, self.discarded, self.buffers = [], [], None
        self.forgotten = self.failed = self._waiting = self._made = self._accounted_for = 0
        self.has_seen_backward = False
        self.forget_gradients()

    def take_missed_step(self) -> bool:
        """Whether more passes have gone by than any step has had. It says so once for as many."""
        size = self._most_made or _MAX_PASSES
        is_missed = self._made - self._accounted_for > size
        self._accounted_for += size * is_missed
        return is_missed

    def note_counted(self) -> None:
        """Say that the passes so far have been counted as a step, though none was made."""
        self._accounted_for = self._made

    # Buffers.

    def save_buffers(self, *, provisionally: bool = False) -> None:
        """Copy the buffers, once a step. A provisional copy is replaced when a pass begins."""
        if self.buffers is None or self._are_buffers_provisional:
            self.buffers, self._are_buffers_provisional = self.saver.save(), provisionally

    def renew_buffers(self) -> None:
        """Copy the buffers again after a load, so that a skip does not undo the load."""
        self.buffers = self.buffers and self.saver.save()

    def restore_buffers(self) -> None:
        if self.buffers:
            self.buffers.restore()

    def restore_buffers_if_bad(self) -> None:
        if any(each.has_bad_loss() for each in self.passes):
            self.restore_buffers()

    # Passes that the loop leaves out.

    def without_backward(self) -> list[Pass]:
        return [each for each in self.passes if not each.has_backward]

    def has_unusually_many_waiting(self) -> bool:
        """Whether more lack a backward pass than in the last step. One loss may need several."""
        return len(self.without_backward()) > self._usual_waiting

    def note_waiting(self) -> None:
        self._waiting = max(self._waiting, len(self.without_backward()))

    # Passes that the loop discards.

    def note_leftover(self) -> None:
        """Say that the present gradient may be NaN, so passes that add to it are not to blame."""
        self._mark_gradients()
        self._leftover, self._marks, self.forgotten = self._marks, [], 0

    def note_backward(self, reached: Pass) -> None:
        self.set_aside_discarded()
        if not self._marks:
            leftover, self._leftover = self._leftover, []
            self._adds_to_leftover = not all(starmap(_is_zeroed, leftover))
        reached.has_backward = self.has_seen_backward = True
        if reached not in self.passes:
            self.add(reached)

    def note_end_of_backward(self) -> None:
        if not self._mark_gradients():  # other parameters may be trained by now
            self._sentinels = self._stepper.sentinels()
            self._mark_gradients()
        if self.measures_each_pass or self._is_step_long_overdue():
            self._squared_norms = self._stepper.squared_norms(self._stepper.optimizers)

    def _mark_gradients(self) -> bool:
        self._marks = [
            (sentinel, gradient._version)
            for sentinel in self._sentinels
            if (gradient := sentinel.grad) is not None
        ]
        return bool(self._marks)

    def was_gradient_finite(self) -> bool:
        """Whether the gradient was measured after the last backward pass, and was finite."""
        return bool(self._squared_norms) and all(map(math.isfinite, self._squared_norms))

    def forget_gradients(self) -> None:
        self._marks, self._squared_norms = [], []

    def set_aside_discarded(self) -> None:
        """Move passes to `discarded` if their gradients are gone, or no step will come."""
        if not self._marks:
            return
        squares = [] if self._adds_to_leftover else self._squared_norms
        is_stuck = self._is_step_long_overdue() and not all(map(math.isfinite, squares))
        if is_stuck or any(_is_zeroed(sentinel, version) for sentinel, version in self._marks):
            finished = [each for each in self.passes if each.has_backward]
            self.discarded.append(Discarded(finished, squares))
            self.passes = self.without_backward()
            self.forgotten = self.forgotten if is_stuck else 0
            self.forget_gradients()

    def _is_step_long_overdue(self) -> bool:
        return 0 < self._usual_passes < self.forgotten


def _release_one_of(passes: list[Pass]) -> None:
    """Release the batch that a diagnosis is least likely to need. This waits for the device."""
    finite = [each for each in passes if not each.has_bad_loss()]
    finite.sort(key=lambda each: 0.0 if each.loss is None else abs(float(each.loss)))
    for mildest in finite:
        if math.isfinite(mildest.output_gradient_norm()):
            mildest.release_batch()
            return


def _is_zeroed(parameter: torch.Tensor, version: int) -> bool:
    gradient = parameter.grad
    return gradient is None or (gradient._version != version and not elements(gradient).any())
