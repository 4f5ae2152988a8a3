"""The owner of a training step: its passes, its verdict, and what follows from that.

`protect`, `Guard` and the frameworks' callbacks only tell a `StepMonitor` what the loop does:

    begin_pass, then end_pass or fail_pass     for each forward pass
    begin_backward, end_backward               for each backward pass
    check                                      before the updates: go on, or skip
    begin_turn, end_turn                       around each optimizer's update
    end_step                                   after them: count, and go on, roll back or stop

The host decides, on every device, with one read a step. A healthy step keeps references and makes
nothing of them. With several ranks, `check`, `end_step` and `finish` are collective. What a loop
leaves out or discards is concluded by each rank alone, since the others may know nothing of it.
"""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._batches.failure import Failure, device_error, is_device_lost, is_environmental
from .._diagnose.calls import ModelCall
from .._diagnose.investigator import Investigator
from .._diagnose.own_loss import has_empty_term
from .._diagnose.passes import Pass, PassInput
from .._diagnose.replay import LossFn
from .._errors import TrainingHealthError
from .._hooks import Hooks
from .._log import log
from .._model.buffers import running_statistics
from .._model.context import ContextSaver
from .._model.optimizers import Stepper, steps_taken
from .._model.ranks import Ranks
from .._rollback.controller import RollbackController, Votes
from .._rollback.policy import Attempt
from .._rollback.settings import Rollback
from .._rules.detection import Detection
from .._values.tensors import all_finite, eager, one_number
from .._watchdog.core import Stop, Trouble, WatchdogCore
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of
from .check import Figures, measure
from .counting import Outcome, Step, StepCounter
from .failures import Check, Failures
from .findings import FindingLog
from .pending import PendingPasses
from .spikes import MEASURES, SpikeRule
from .unfinished import UnfinishedPasses
from .watchdogs import Watchdogs

#: A buffer that turns non-finite in this many steps in a row is left so: its model means it.
_MAX_REPAIRS = 5
#: Stands for the norm of finite gradients, where that has overflowed.
_HUGE = torch.finfo(torch.float32).max
_has_backward = attrgetter("has_backward")
_SKIPPED = (
    "These steps were skipped, since their loss or gradient was not finite. The finding, if there "
    "is one, says why and what to do."
)
_CHECK_THE_DATA = "These steps were skipped. trainhealth.scan lists all bad samples."


@dataclass(frozen=True, slots=True, kw_only=True)
class GuardSettings:
    """How a monitor acts, and where it reports. `watchdog` gets the loss under `tag`."""

    tag: str
    watchdog: Watchdog | None
    writer: SummaryWriter | None
    skip_spikes: bool = True
    #: Needs a watchdog.
    rollback: Rollback | None = None
    findings_directory: str | None = None
    #: Turns a name such as "learning_rate" into its tag.
    gauge_tag: Callable[[str], str] = str


class _Votes(NamedTuple):
    """What a rank has to tell the others at a check, or the sum over all of them."""

    is_stopping: float = 0
    is_unhealthy: float = 0
    rollback: Votes = Votes()


class StepMonitor:
    """Decides whether a step goes on, is skipped, rolls the run back or stops it."""

    def __init__(
        self,
        model: nn.Module,
        stepper: Stepper,
        loss_fn: LossFn | None,
        ranks: Ranks,
        settings: GuardSettings,
        first_step: int,
    ) -> None:
        if stepper.why_unskippable:
            advice = "A Watchdog, or HealthCallback without protect, still stops a dead run."
            raise ValueError(f"{stepper.why_unskippable} {advice}")
        self.model, self.stepper, self.ranks, self.settings = model, stepper, ranks, settings
        tag, watchdog, writer = settings.tag, settings.watchdog, settings.writer
        self.log = FindingLog(writer, watchdog, tag, settings.findings_directory)
        self.pending = PendingPasses(model, stepper)
        self.contexts = ContextSaver(model)
        self.step = Step(first_step)
        self._investigator = Investigator(model, stepper, loss_fn, self.step_counter())
        self.failures = Failures(model, stepper, self._investigator, ranks, self.log)
        self._unfinished = UnfinishedPasses(
            self.pending, stepper, self._investigator, self.failures, ranks
        )
        self._spikes = SpikeRule()
        self._history = self._investigator.history
        #: The forward pass in progress, and the thread that has run the latest one.
        self.running: Pass | None = None
        self.thread = threading.get_ident()
        #: Set when a later guard takes the model over, until this one's optimizer steps again.
        self.is_dormant = False
        #: Steps that we kept from the model, not counting a GradScaler's ordinary overflows.
        self.skipped = 0
        #: Are given each step before it is counted, and each rollback.
        self.step_hooks: Hooks[Step] = Hooks()
        self.rollback_hooks: Hooks[Attempt] = Hooks()
        self._has_admitted_spikes = self._has_just_stepped = self._is_updating = False
        self._may_have_resumed = True
        self._votes = _Votes()

        self._core = core_of(watchdog) if watchdog else None
        self._counter: StepCounter | None = None
        if self._core:
            self._counter = StepCounter(self._core, stepper, tag, settings.gauge_tag)
        self.rollback: RollbackController | None = None
        if settings.rollback and self._core and self._counter:
            self.rollback = RollbackController(
                settings.rollback,
                model,
                stepper,
                ranks,
                self._core,
                tags=(tag, self._counter.gradient_tag),
                learned=self._spikes,
                history=self._history,
            )
            self.rollback.restart_after(first_step - 1)
        self.watchdogs = Watchdogs(
            tag, watchdog, writer, self._on_trouble, self._advise, stepper.has_nan_weights
        )

    def step_counter(self) -> Callable[[], int]:
        """Gives the number of the step in progress, and does not keep the monitor alive."""
        reference = weakref.ref(self)
        return lambda: monitor.step.number if (monitor := reference()) else 0

    def remove(self) -> None:
        """Let go of the watchdogs and the snapshots. Raises a stop that was waiting for a step."""
        try:
            self.watchdogs.raise_postponed()
        finally:
            self.failures.remove()
            if self.rollback:
                self.rollback.remove()
            self.pending.clear()
            self.watchdogs.remove()

    # Passes.

    def begin_pass(
        self, find_input: Callable[[], PassInput], call: ModelCall | None = None
    ) -> Pass:
        """Record the start of a forward pass. May raise the verdict on earlier passes."""
        pending = self.pending
        if pending.passes or pending.discarded or pending.failed:
            # A call that is given the graph of an earlier one goes on with it, as an RNN does.
            self.review(may_be_left_out=not (call and call.is_given_a_graph()))
            pending.note_waiting()
        if self.rollback and not any(each.has_backward for each in pending.passes):
            self.rollback.lend()
        pending.save_buffers()
        pending.saver.before_pass()
        self.thread = threading.get_ident()
        self.running = Pass(find_input, self.contexts.capture(), call)
        return self.running

    @eager
    def end_pass(self, loss: torch.Tensor | None) -> None:
        ended, self.running = self.running, None
        if ended and torch.is_grad_enabled():  # an evaluation is no part of a step
            try:
                self.pending.saver.after_pass()
                self.pending.add(ended)
                if loss is not None:
                    ended.loss = one_number(loss)
                    self.look_for_empty_term(ended, loss)
            except RuntimeError as error:
                self.note_error(error)
                raise

    def look_for_empty_term(self, of: Pass, loss: torch.Tensor) -> None:
        """Note whether a pass's loss holds a mean of nothing, once the run has given cause."""
        if self.failures.expects_empty_terms:
            of.has_empty_term |= has_empty_term(loss)

    @eager
    def fail_pass(self, error: Exception) -> None:
        """Undo the pass in progress, and give its exception the diagnosis as a note."""
        self.note_error(error)
        failed, self.running = self.running, None
        if failed and not (isinstance(error, TrainingHealthError) or is_device_lost(error)):
            self.pending.restore_buffers()
            self.failures.on_error(error, failed, self.step.number)
            if not is_environmental(error):  # a loop may catch it, and go on with a dead model
                self.pending.failed += self.stepper.has_nan_weights()

    def note_error(self, error: BaseException) -> None:
        """Look into an error from anywhere in a step: a rank or the device may be lost."""
        if self._core and self._core.sync:
            self._core.sync.look_into(error)
        if isinstance(error, Exception) and is_device_lost(error):
            suspects = [*self.pending.passes, *filter(None, [self.running])]
            self.failures.on_lost_device(error, suspects, self.step.number)

    def begin_backward(self, reached: Pass) -> None:
        """Record that a backward pass has reached this pass, before any gradient is added."""
        self.pending.note_backward(reached)

    def end_backward(self) -> None:
        self.pending.note_end_of_backward()

    # Passes that no step follows.

    def review(self, *, may_be_left_out: bool = True) -> None:
        """Conclude what the loop has discarded or left out. May raise the verdict on it."""
        pending, unfinished = self.pending, self._unfinished
        pending.set_aside_discarded()
        while pending.failed:
            pending.failed -= 1
            self._count_unstepped("failed")
        while pending.discarded:
            self._count_unstepped(
                unfinished.conclude_discarded(pending.discarded.pop(0), self.step.number)
            )
        if may_be_left_out and pending.has_unusually_many_waiting():
            while outcome := unfinished.conclude_left_out(self.step.number):
                self._count_unstepped(outcome)
        if pending.take_missed_step():
            self._count_unstepped(unfinished.conclude_missed_step(self.step.number))

    def settle(self) -> None:
        """Before the model is evaluated or saved: `review`, and undo what bad passes have done."""
        self.review()
        self.pending.restore_buffers_if_bad()
        if self.rollback:
            self.rollback.give_back()

    def note_leave(self, *, is_over: bool) -> None:
        """Explain the last pass, since an exception may have ended the loop or the step."""
        pending, unfinished = self.pending, self._unfinished
        if not pending.passes:
            if is_over and self.rollback:
                self.rollback.give_back()
            return
        if error := device_error(self.model):
            self.note_error(error)
            return
        last = pending.passes[-1]
        is_suspect = not (last.has_backward or last.was_examined)
        if is_suspect and self.failures.on_loss_error(last, self.step.number):
            last.was_examined = True
            pending.restore_buffers()
        elif is_over:  # nothing is counted, since nobody would hear a verdict from here
            pending.set_aside_discarded()
            while pending.discarded:
                unfinished.conclude_discarded(pending.discarded.pop(0), self.step.number)
            if is_suspect:
                unfinished.conclude_left_out(self.step.number, last)
            pending.restore_buffers_if_bad()

    def _count_unstepped(self, outcome: Outcome | None) -> None:
        if outcome not in ("bad_data", "failed"):
            return
        step = Step(self.step.number, outcome, loss=math.nan)
        if self.step.outcome is None and not any(each.has_backward for each in self.pending.passes):
            self.step.number += 1
        self.pending.note_counted()
        self._investigator.budget.earn()
        self.watchdogs.note_skip()
        is_shared = not (self.ranks.groups or (self._core and self._core.sync))
        self._count(step, is_shared=is_shared)
        # A loop that still steps is rolled back there: SAM would put its own copy back before that.
        follows_a_step, self._has_just_stepped = self._has_just_stepped, False
        if self.rollback and is_shared and not follows_a_step:
            self._after_rollback(self.rollback.end_step(step.number, outcome, None, Votes()))

    # The check.

    def check(self, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Give the step its outcome, by the gradients of these optimizers or else of all.

        It may be called again in the same step, for the gradients of another backward pass.
        """
        step, pending, self.is_dormant = self.step, self.pending, False
        optimizers = optimizers or self.stepper.optimizers
        try:
            if pending.discarded or not all(map(_has_backward, pending.passes)):
                self._review_before_check()
                step = self.step
            step.optimizers.update(optimizers)
            if step.is_skipped and step.outcome != "overflow":  # the optimizers skip together
                pending.restore_buffers()
                if self.rollback:
                    self.rollback.give_back()
            else:
                self._check(step, optimizers)
        except RuntimeError as error:
            self.note_error(error)
            raise
        finally:
            if step.outcome != "idle":
                pending.learn_usual()
            pending.clear()
        if step.is_skipped:
            pending.note_leftover()

    def _review_before_check(self) -> None:
        pending = self.pending
        if not any(each.has_backward for each in pending.passes):
            for each in pending.passes:  # whose gradients were made where no hook could see
                each.has_backward = each.loss is not None
        pending.forget_gradients()  # they are about to be read, whatever the loop has done to them
        self.review()

    def _check(self, step: Step, optimizers: Sequence[Optimizer]) -> None:
        pending, stepper, buffers = self.pending, self.stepper, self.pending.buffers
        passes = list(filter(_has_backward, pending.passes))
        if self.rollback or self.ranks.groups:
            self._votes = self._own_votes()
        figures = measure(
            passes,
            stepper.squared_norms(optimizers),
            pending.saver.probes(buffers) if buffers else (),
            stepper,
            self.ranks,
            forgotten=pending.forgotten,
            votes=(*self._votes[:2], *self._votes.rollback) if self.ranks.groups else (),
        )
        if self.ranks.groups:
            is_stopping, is_unhealthy, *of_rollback = figures.votes
            self._votes = _Votes(is_stopping, is_unhealthy, Votes(*of_rollback))
        if self.rollback and self.rollback.is_trying:
            self.watchdogs.note_skip()  # whatever its loss
            step.outcome, step.loss = "trial", figures.loss
            return
        check = Check(step.number, passes, figures, self.ranks, buffers)
        loss, norm = figures.loss, self._true_norm(figures, optimizers)
        step.outcome = outcome = self._decide(check, loss, norm)
        step.lowers_scale = check.lowers_scale
        self._investigator.budget.earn()
        if loss is not None and not math.isfinite(loss):
            self.watchdogs.note_skip()
            if outcome == "applied":
                loss, step.has_empty_term = None, True
        if outcome in ("bad_data", "failed"):
            self.watchdogs.note_skip()
            loss, norm = self._loss_of_failure(check), math.nan
        elif outcome in ("applied", "overflow"):
            self._note_good(check, outcome, loss, norm)
        self.skipped += step.is_skipped and outcome != "overflow"
        step.gradient_norm = norm
        if loss is not None:
            step.loss = loss + (step.loss or 0.0)

    def _true_norm(self, figures: Figures, optimizers: Sequence[Optimizer]) -> float:
        norm = figures.gradient_norm
        if math.isfinite(norm) or not math.isfinite(figures.loss or 0):
            return norm
        return norm if self.ranks.poll(not self.stepper.gradients_are_finite(optimizers)) else _HUGE

    def _decide(self, check: Check, loss: float | None, norm: float) -> Outcome:
        failures, stepper = self.failures, self.stepper
        if not math.isfinite(loss or 0):
            limit = self._spikes.limit(1) if self.settings.skip_spikes else math.inf
            return failures.on_bad_loss(check, gradient_limit=limit)
        values = loss, norm
        extreme = self._spikes.first_over_limit(values) if self.settings.skip_spikes else None
        if not math.isfinite(norm) and not (stepper.scaler and extreme is not None):
            return self._on_bad_gradient(check)
        if extreme is not None:
            return self._on_extreme(check, extreme, values[extreme] or 0.0, norm)
        # A loop may have zeroed the NaN in its gradients, and not every batch uses every weight.
        if (norm == 0 or failures.blames_weights) and self.ranks.poll(stepper.has_nan_weights()):
            return failures.on_nan_weights(check)
        return "idle" if norm == 0 and not self.ranks.poll(bool(check.passes)) else "applied"

    def _on_bad_gradient(self, check: Check) -> Outcome:
        """Decide whether the backward pass or later code has made the gradient non-finite."""
        pending, failures = self.pending, self.failures
        # With ranks, the gradient would be measured before it is the sum over all of them.
        if self.ranks.groups or self.stepper.scaler:
            return failures.on_bad_gradient(check)
        if pending.was_gradient_finite():
            return failures.on_bad_gradient_after_backward(check)
        outcome = failures.on_bad_gradient(check)
        pending.measures_each_pass |= outcome == "failed" and failures.has_passed_replay
        return outcome

    def _on_extreme(self, check: Check, measure: int, value: float, norm: float) -> Outcome:
        spikes, name = self._spikes, MEASURES[measure]
        peak = spikes.recent_peak(measure)
        fact = f"{value:,.3g}, where the recent maximum was {peak:,.3g}."
        is_return = self.failures.has_known_outlier(check)
        if not spikes.admits(check.number, measure, value, is_return=is_return):
            message = f"{fact} The step was skipped."
            failure = Failure("spike", f"Extreme {name}", message, is_of_loss=measure == 0)
            self.failures.on_spike(check, failure, spikes.limit(measure))
            return "spike"
        if not math.isfinite(norm):
            return self.failures.on_bad_gradient(check)
        if not self._has_admitted_spikes:
            self._has_admitted_spikes = True
            self.watchdogs.expect_spikes()
            text = (
                f"Extreme steps keep coming, so they are no longer skipped. At step {check.number} "
                f"the {name} is {fact} If that is not intended, check the data and the rate."
            )
            alert = Detection("spike", self.settings.tag, check.number, check.number, text)
            self.log.alert(alert, self.ranks)
        return "applied"

    def _note_good(self, check: Check, outcome: Outcome, loss: float | None, norm: float) -> None:
        """Learn from a step that is not bad, and restore any buffer that it has spoiled."""
        self.failures.note_good_step()
        has_bad_buffer = check.figures.may_have_bad_buffer and self.ranks.poll(
            bool(check.buffers and check.buffers.turned_bad())
        )
        repairs = self.pending.buffer_repairs + 1 if has_bad_buffer else 0
        self.pending.buffer_repairs = repairs
        if 0 < repairs <= _MAX_REPAIRS:
            self.failures.on_bad_buffer(check, self.pending.passes)
        if outcome == "applied":
            self._spikes.note_applied((loss, norm))
            self.stepper.survived_scale = self.stepper.last_scale
            if check.passes and not repairs and math.isfinite(check.figures.own_loss):
                self._investigator.note_good(check.passes[-1], loss)

    def _loss_of_failure(self, check: Check) -> float | None:
        loss, own_loss = check.figures[:2]
        if loss is None:
            return None
        # A watchdog with a group names the ranks that give it a bad value.
        if self._core and self._core.sync and not check.is_own_fault:
            return own_loss
        return math.nan if math.isfinite(loss) else loss

    # An optimizer's turn, and the end of a step.

    def begin_turn(self, optimizer: Optimizer) -> bool:
        """Say whether the optimizer is to step, and prepare that or the skip."""
        step = self.step
        is_spared = step.outcome == "overflow" and self._has_overflowed_elsewhere(optimizer)
        self._is_updating = is_spared or step.outcome == "applied"
        if step.is_skipped and not is_spared:
            self.stepper.skip(optimizer, lower_scale=step.lowers_scale)
            return False
        if self._is_updating and self._may_have_resumed and step.number == 0:
            self._may_have_resumed = False
            _warn_if_resumed(optimizer)
        if self._is_updating and self.rollback:
            self.rollback.before_update(optimizer)
        return True

    def _has_overflowed_elsewhere(self, optimizer: Optimizer) -> bool:
        """Whether only another's gradient has overflowed: a GradScaler steps this one then."""
        if len(self.stepper.optimizers) == 1:
            return False
        return not self.ranks.poll(not self.stepper.gradients_are_finite([optimizer]))

    def end_turn(self) -> None:
        if self._is_updating and self.rollback:
            self.rollback.after_update()

    def end_step(self, number: int | None = None) -> None:
        """Count the step, if it was checked. Raises the verdict. `number` is a framework's."""
        step = self.step
        step.number = step.number if number is None else number
        is_counted = step.outcome not in (None, "idle")
        self.step = Step(step.number + (is_counted or number is not None))
        if not is_counted:
            return
        self._has_just_stepped = True
        if step.outcome in ("bad_data", "failed"):
            self.stepper.clean_stray_gradients(self.model)
        self._count(step)
        if self.ranks.groups and (self._votes.is_stopping or step.outcome == "failed"):
            self._stop_together()
        if self.rollback:
            votes = self._votes.rollback
            self._after_rollback(
                self.rollback.end_step(step.number, step.outcome, step.loss, votes)
            )

    def finish(self, failure: Detection | None) -> None:
        """After the last step: raise a verdict that is waiting, or roll back from a `failure`."""
        if self.ranks.groups:
            self._stop_together()
        if self.rollback:
            self._after_rollback(self.rollback.finish(failure))

    def _count(self, step: Step, *, is_shared: bool = True) -> None:
        self.step_hooks(step)
        if self.settings.writer is not None:
            link_of(self.settings.writer).reopen()
        if step.is_skipped:
            self.watchdogs.note_progress(step.number, self.skipped)
        if step.outcome != "bad_data" and is_shared:
            self.watchdogs.note_doubt(step.outcome in ("spike", "failed", "trial"))
        if step.outcome == "applied":
            self.watchdogs.forget_stop()
        elif self.watchdogs.stop and step.outcome in ("bad_data", "failed"):
            self.watchdogs.note_failure_after_stop()
        if not (self._core and self._counter):
            return
        detection = self._counter.count(step, is_shared=is_shared)
        self.failures.diagnoses_bad_data = not self._counter.is_in_long_bad_data
        if detection and detection.kind == "stopped":
            self._core.stop(detection)
        elif detection and not self.failures.is_other_model_at_fault:
            self.log.alert(detection, self.ranks if is_shared else self.ranks.alone())

    def _after_rollback(self, attempt: Attempt | None) -> None:
        if attempt:
            self._restart_at(self.step.number)
            self.rollback_hooks(attempt)

    def _restart_at(self, number: int) -> None:
        self.step = Step(number)
        self.pending.clear()
        self.watchdogs.note_doubt(False)
        self.watchdogs.forget_stop()
        if self._counter:
            self._counter.reset()

    # How the run is doing.

    def _knows_of_trouble(self) -> bool:
        """Whether this rank by itself knows of open trouble."""
        has_case = self.rollback is not None and self.rollback.has_case
        return has_case or not self.watchdogs.are_healthy()

    def is_healthy(self) -> bool:
        """Whether the present state is fit for a checkpoint. Waits for the device."""
        ranks, buffers = self.ranks, self.pending.buffers
        if ranks.groups:  # only by what all of them know
            is_troubled = self._votes.is_unhealthy or not (
                self._core is None or self._core.is_healthy([self.settings.tag])
            )
        else:
            is_troubled = self._knows_of_trouble() or bool(buffers and buffers.has_new_nan())
        if is_troubled or self.watchdogs.is_in_doubt or (self.rollback and self.rollback.is_trying):
            return False
        return ranks.is_sharded or not self._has_bad_state()

    def _has_bad_state(self) -> bool:
        """Whether the last update has done harm that no loss has shown yet."""
        if self.stepper.has_nan_weights() or self._history.has_turned_bad():
            return True
        # What else there is to read may differ between ranks, whose answers must be alike.
        others = chain(self.stepper.state_tensors(), running_statistics(self.model))
        return not self.ranks.groups and bool(self._history.growth() or not all_finite(others))

    def metrics(self) -> dict[str, float]:
        rollback, rate = self.rollback, self.stepper.learning_rate
        factor = rollback.policy.rate.factor if rollback else 1.0
        return {
            "guard/skipped": self.skipped,
            "guard/rollbacks": rollback.policy.rollbacks if rollback else 0,
            "guard/trial_steps": rollback.trial_steps if rollback else 0,
            "guard/rate_factor": factor,
            **({} if rate is None else {"guard/applied_rate": float(rate) * factor}),
        }

    # The watchdogs' verdicts, which may come in any logging call, and on one rank alone.

    def _on_trouble(self, trouble: Trouble) -> None:
        core, detection = trouble.core, trouble.detection
        if trouble.handled or self._is_anothers(detection.tag):
            return
        if detection.kind == "divergence" and self._is_ours(detection.tag) and not self.rollback:
            self.failures.on_jump(detection.onset)  # a rollback mentions the load itself
        is_logged_nan = detection.kind == "stopped" and not self._is_ours(detection.tag)
        if is_logged_nan and self._unfinished.can_explain_nan(self._running_here()):
            self._unfinished.has_logged_nan = True
            self.watchdogs.note_skip()
            trouble.handled = core.is_excused(detection.tag)
        if self.rollback and core is self._core and not trouble.handled:
            self.rollback.on_trouble(trouble)
        if trouble.stops and not trouble.handled and self.ranks.groups and not core.sync:
            trouble.stops = False
            core.postpone(detection)

    def _is_anothers(self, tag: str) -> bool:
        return self.watchdogs.is_guarded(tag) and not self._is_ours(tag)

    def _is_ours(self, tag: str) -> bool:
        return self._counter is not None and tag in (self._counter.tag, self._counter.gradient_tag)

    def _running_here(self) -> Pass | None:
        return self.running if self.thread == threading.get_ident() else None

    def _own_votes(self) -> _Votes:
        of_rollback = self.rollback.votes() if self.rollback else Votes()
        if not self.ranks.groups:
            return _Votes(rollback=of_rollback)
        return _Votes(self._postponed() is not None, self._knows_of_trouble(), of_rollback)

    def _postponed(self) -> tuple[WatchdogCore, Detection] | None:
        """A stop that waits for the other ranks, rather than for a rollback."""
        is_repaired = self.rollback is not None and self.rollback.has_case
        return self.watchdogs.postponed(ignored=self._core if is_repaired else None)

    def _stop_together(self) -> None:
        """Collective. Raises on all ranks if any has a verdict that it has put off."""
        own = self._postponed()
        if detection := next(filter(None, self.ranks.share(own and own[1])), None):
            core = own[0] if own else self._core or core_of(Watchdog())
            try:
                core.stop(detection)
            finally:  # a launcher kills the other ranks once the first has ended
                self.ranks.poll(True)

    def _advise(self, stop: Stop) -> None:
        detection, passes = stop.detection, self.pending.passes
        lines = []
        if detection.kind == "stopped" and not self._is_anothers(detection.tag):
            # The loop may log its loss, and so be stopped, before the step has been checked.
            suspect = next((each for each in passes if each.has_bad_loss()), self._running_here())
            is_of_loss = self.watchdogs.is_training_loss(detection.tag)
            if not suspect and is_of_loss and passes and not passes[-1].has_backward:
                suspect = passes[-1]
            if suspect:
                self.pending.restore_buffers()
            findings = self.failures.findings_for_stop(suspect, self.step.number)
            stop.findings += [finding for finding in findings if finding not in stop.findings]
            if (findings or self._is_ours(detection.tag)) and not self._unfinished.is_unguarded:
                lines.append(_CHECK_THE_DATA if self.failures.is_data_at_fault else _SKIPPED)
        if self.rollback:
            lines += self.rollback.tell_story(stop)
        stop.advice += [line for line in lines if line not in stop.advice]

    # State.

    def state_dict(self) -> dict[str, Any]:
        """The monitor's own state, without the step's number, the watchdog's or the rollback's."""
        counts = self._counter and self._counter.state_dict()
        return {"skipped": self.skipped, "spikes": self._spikes.state_dict(), "counts": counts}

    def load_state_dict(
        self, state: Mapping[str, Any], rollback: Mapping[str, Any] | None, number: int
    ) -> None:
        """Go on at the step `number`, after the watchdog has loaded its own state."""
        self._restart_at(number)
        self._spikes.load_state_dict(state["spikes"])
        self.skipped = state["skipped"]
        if self._counter and state.get("counts"):  # version 1 has none
            self._counter.load_state_dict(state["counts"])
        if self.skipped:  # the loop's running mean may have been saved too
            self.watchdogs.note_skip()
        if self.rollback:
            self.rollback.load_state_dict(rollback, number - 1)


def _warn_if_resumed(optimizer: Optimizer) -> None:
    """Warn if step 0 finds an optimizer that has trained before.

    A distributed checkpoint makes one empty step, and SGD keeps no count.
    """
    has_uncounted_state = any(state and "step" not in state for state in optimizer.state.values())
    if has_uncounted_state or steps_taken(optimizer) > 1:
        log.warning(
            "The optimizer has stepped before, but the guard numbers its steps from 0. If the run "
            "has resumed, give the guard its saved state with load_state_dict, or pass start_step."
        )
