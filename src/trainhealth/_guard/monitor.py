"""A training step: its batches, their losses, the moment before the update, and its end.

`Guard` and the frameworks' callbacks only feed a `StepMonitor`, in this order:

    begin                                      once
      begin_batch, end_batch or fail_batch     for each batch of a protected step; or else add_loss
      before_update                            for a protected step: go on or skip
      end_step                                 the watchdog judges, and may roll back or stop
    end

The watchdog gets one value for each optimizer step, so patience means the same with and without
accumulation. With several ranks, `before_update`, `end_step` and `settle` are collective, and
nothing else is. An unprotected step waits for no GPU, beyond the watchdog's lag of one update.
"""

import contextlib
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .._batches.failure import is_device_lost
from .._batches.tracking import Sources
from .._diagnose.tracked_batch import TrackedBatch
from .._errors import TrainingHealthError
from .._events.encode import PLAIN
from .._hooks import Handle
from .._log import log
from .._rollback.policy import Attempt
from .._rules.detector import Detector
from .._rules.roles import GAUGES, guess
from .._text import quoted
from .._values.scalars import read_scalar
from .._values.tensors import eager, one_number
from .._watchdog.core import Stop, Trouble, WatchdogCore
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.watchdog_link import WatchdogLink
from .._writer.writer import SummaryWriter, link_of
from .buffers import SavedBuffers
from .checkpoints import Checkpoint, Checkpoints
from .context import TrainingContext
from .gauges import Gauges
from .hidden_loss import HiddenLossWarnings
from .protection import Protection
from .rollback import RollbackController
from .step import MicroBatch, Step

_VERSION = 1
_RANKS_SHOWN = 4
#: An optimizer that has not stepped for this many steps is no longer waited for.
_MAX_BETWEEN_TURNS = 100
_VALUES = {"nan": math.nan, "posinf": math.inf, "neginf": -math.inf}
_SKIPPED = "These steps were skipped. Go back to a checkpoint if weights or optimizer are blamed."


class StepMonitor:
    """Decides whether a step goes on, is skipped, rolls the run back or stops it.

    `if_blind` tells the user how to show the watchdog a loss that a framework hides.
    """

    def __init__(self, watchdog: Watchdog | None, tag: str, if_blind: str = "") -> None:
        self.watchdog = watchdog
        self.tag = tag
        #: Stands in for the loss of a step that shows none.
        self.gradient_tag = tag.replace("loss", "grad_norm")
        self.checkpoints = Checkpoints()
        self._if_blind = if_blind
        self._run: TrainingContext | None = None
        #: Outlasts the run, since a checkpoint may be saved after it.
        self._writer: SummaryWriter | None = None
        self._link: WatchdogLink | None = None
        self._hooks: list[Handle] = []
        self.rollback: RollbackController | None = None
        self.gauges: Gauges | None = None
        self._ranks = 1
        self._first_bad = ""
        self._last_step: int | None = None
        self._clear_steps()

    def _clear_steps(self) -> None:
        #: The step in progress, and its batch in progress with the thread that runs it.
        self.step = Step()
        self.batch: MicroBatch | None = None
        self._thread: int | None = None
        self._unjudged: deque[Step] = deque()
        # The watchdog is at most one step behind.
        self._recent: deque[Step] = deque(maxlen=2)
        self._judged = 0
        self._hidden_loss = HiddenLossWarnings(self._if_blind)
        self._last_bad_step = -math.inf
        #: The optimizers whose last step failed, with its number.
        self._failing: dict[Optimizer, int] = {}
        #: By tag, the onset of a divergence whose alert has named a checkpoint.
        self._alerted: dict[str, int] = {}

    @property
    def _core(self) -> WatchdogCore:
        assert self.watchdog is not None
        return core_of(self.watchdog)

    @property
    def _detector(self) -> Detector:
        return self._core.detector_of(self.tag)

    @property
    def _protection(self) -> Protection:
        assert self._run
        assert self._run.protection
        return self._run.protection

    @property
    def _sums_losses(self) -> bool:
        return bool(self._run and self._run.sums_losses)

    def step_counter(self) -> Callable[[], int]:
        """Gives the number of the step in progress, and does not keep the monitor alive."""
        monitor = weakref.ref(self)
        return lambda: it.step.number if (it := monitor()) else 0

    # A run's life.

    def begin(self, run: TrainingContext, saved: Mapping[str, Any] | None = None) -> None:
        """`saved` is the `state_dict()` in the checkpoint that the run resumes from."""
        self._run, self._writer = run, run.writer
        self._clear_steps()
        if run.protection and self.watchdog is not None:  # ahead of the rollback's hook
            self._hooks.append(self._core.register_trouble_hook(self._excuse_logged_loss))
        if run.rollback:
            tags = self.tag, self.gradient_tag
            self.rollback = RollbackController(run.rollback, self._protection, self._core, tags)
            self.rollback.restart_after(run.last_step)
        if saved is not None:
            self._load(saved)
        elif self._last_step not in (None, run.last_step):  # another run, with another loss curve
            self._load(StepMonitor(Watchdog(), self.tag).state_dict())
        self.checkpoints.exists = run.exists
        if run.resumed_from and run.weights:
            sound = run.weights.began_sound
            self.checkpoints.add(Checkpoint(run.resumed_from, run.last_step, sound))
        self._last_step, self.step.number = run.last_step, run.last_step + 1
        if self.watchdog is not None:
            self._attach(run, self._core)

    def _attach(self, run: TrainingContext, core: WatchdogCore) -> None:
        self._judged = self._detector.seen
        if run.protection:
            core.guarded_tags.update((self.tag, self.gradient_tag))
        if run.ranks > 1 and dist.is_initialized() and not core.sync:
            core.join(cast(dist.ProcessGroup, dist.group.WORLD))
        # The ranks can tell each other of bad batches only if all of them hear the verdicts.
        synced = len(core.sync.ranks) if core.sync else 1
        self._ranks = synced if synced > 1 and synced == dist.get_world_size() else 1
        if run.writer is not None and link_of(run.writer).watchdog is not self.watchdog:
            # The writer gets the alerts, but does not feed: it has the validation losses too.
            self._link = WatchdogLink(link_of(run.writer).recorder, None)
            core.dispatcher.attach(self._link)
        # A framework logs tags of its own. A loop's may have the plain names, and then come first.
        tag_of = str if run.weights else partial(self.tag.replace, "loss")
        self.gauges = Gauges(core, run.stepper, tag_of) if run.stepper else None
        self._hooks += [
            core.register_stop_hook(self._advise),
            core.register_trouble_hook(self._name_checkpoint),
        ]

    def restart_at(self, number: int) -> None:
        """Forget the steps in progress, once a saved state has been loaded."""
        self._clear_steps()
        self._last_step, self.step.number = number - 1, number
        if self.rollback:
            self.rollback.restart_after(number - 1)
        if self.watchdog is not None:
            self._judged = self._detector.seen

    def end(self) -> None:
        """Let go of the model, and leave the watchdog free for other uses."""
        self._hidden_loss.note_end()
        if self._run and self._run.layers:
            self._run.layers.remove()
        while self._hooks:
            self._hooks.pop().remove()
        if self.rollback:
            self.rollback.remove()
        self._run = self._link = self.rollback = self.gauges = None
        self._clear_steps()

    # A step.

    def add_loss(self, loss: torch.Tensor, sources: Sources) -> None:
        self.step.add_loss(loss, sources)

    def add_metrics(self, metrics: Mapping[str, object], number: int) -> None:
        """What a framework logs: evaluation losses, and terms and rewards that tell of the run."""
        for tag, value in metrics.items() if self._run else ():
            # The training loss itself is seen at every step, ahead of any filter or mean.
            if self._core.watches(tag) and guess(tag) not in ("loss", *GAUGES):
                with contextlib.suppress(TypeError, ValueError):  # it is no number
                    self._core.add_metric(tag, read_scalar(value), number)

    def add_gradient_norm(self, norm: float, number: int) -> None:
        """As a framework logs it on all ranks. Raises the verdict on norms that stay bad."""
        if self._run and not self._run.protection:
            self._core.add_metric("grad_norm", norm, number, stops=True)

    def save_buffers(self) -> None:
        """As the step finds them. Later calls in the same step do nothing."""
        if self.step.buffers is None:
            self.step.buffers = self._protection.buffers.save()

    def begin_batch(self, batch: TrackedBatch, *, can_replay: bool = True) -> MicroBatch:
        if self.rollback:
            self._after_rollback(self.rollback.begin_batch())
        self.save_buffers()
        self.batch = self._protection.recorder.open(batch, can_replay=can_replay)
        self._thread = threading.get_ident()
        return self.batch

    @eager
    def end_batch(self, loss: torch.Tensor | None) -> None:
        batch, self.batch = self.batch, None
        self._protection.recorder.close()
        if batch and torch.is_grad_enabled():  # an evaluation is no part of a step
            try:
                self.step.add_batch(batch)
                batch.loss = None if loss is None else one_number(loss)
            except RuntimeError as error:
                self.note_error(error)
                raise

    @eager
    def fail_batch(self, error: Exception, buffers: SavedBuffers | None = None) -> None:
        """Undo the pass, back to `buffers` or else to the step's, and explain its error."""
        self.note_error(error)
        batch, self.batch = self.batch, None
        if batch and not (isinstance(error, TrainingHealthError) or is_device_lost(error)):
            if saved := buffers or self.step.buffers:
                saved.restore()
            self._protection.investigator.explain_error(error, batch, self.step.number)

    def note_error(self, error: BaseException | None) -> None:
        """From anywhere in a step, which may be the first to miss a rank, or to meet an assert."""
        if error and self._run and self.watchdog is not None and (sync := self._core.sync):
            sync.look_into(error)
        protection = self._run.protection if self._run else None
        if protection and isinstance(error, Exception) and is_device_lost(error):
            protection.explain_lost_device(error, self.step, self.batch)

    def note_left_out(self, in_a_row: int) -> None:
        """Bad batches that the loop passes over by itself make no steps, but must stop it too.

        Not under several ranks, of which the others know nothing of them.
        """
        if self._run and self.watchdog is not None and in_a_row:
            patience = self._core.settings.patience
            if not (in_a_row % patience or self._core.sync or self._protection.ranks.group):
                for _ in range(patience):
                    self.watchdog.update(math.nan, self.step.number, self.tag)

    def before_update(
        self, optimizers: Sequence[Optimizer] | None = None, *, may_defer: bool = True
    ) -> None:
        """Look at the gradients, by default of all optimizers, and give the step its `outcome`.

        It may be called again in the same step, for the gradients of another backward pass.
        """
        protection = self._protection
        protection.names_ranks = self.watchdog is not None and self._core.sync is not None
        optimizers = optimizers or protection.stepper.optimizers
        try:
            protection.check(
                self.step, optimizers, sums_losses=self._sums_losses, may_defer=may_defer
            )
        except RuntimeError as error:
            self.note_error(error)
            raise

    def end_step(self, number: int | None = None) -> None:
        """Have the step judged, or the last one if the device decides. Raises the verdict."""
        step = self.step
        step.number = self._last_step = step.number if number is None else number
        # Passes that no update has followed belong to the next one.
        buffers = step.buffers if step.outcome is None else None
        self.step = Step(step.number + 1, batches=step.batches, buffers=buffers)
        self._unjudged.append(step)
        self._judge_steps()
        if self.rollback:
            self._after_rollback(self.rollback.end_step(step.number))

    def finish(self) -> None:
        """After the last step: `settle`, and roll back if the run would end in trouble."""
        self.settle()
        if self.rollback:
            self._after_rollback(self.rollback.finish())

    def _after_rollback(self, attempt: Attempt | None) -> None:
        if attempt and self._run:
            self.step = Step(self.step.number)
            self._unjudged.clear()
            if self._run.layers:
                self._run.layers.reset()
            self._judged = self._detector.seen
            self._run.on_rollback(attempt.to_step, self.checkpoints.abandon_after(attempt.to_step))

    def settle(self) -> None:
        """Have the last step judged too, though that waits for it. Raises the verdict."""
        if self._run and self._run.protection:
            self._run.protection.resolve()
            self._judge_steps()
        if self.watchdog is not None:
            self._core.settle()
            self._catch_up()

    def _judge_steps(self) -> None:
        while self._unjudged and self._unjudged[0].outcome != "pending":
            step = self._unjudged.popleft()
            step.buffers, step.batches = None, []
            if self.rollback:
                self.rollback.note(step)
            is_judged = not self._is_amid_failures(step) and step.outcome not in ("spike", "empty")
            if self.watchdog is not None and is_judged:
                self._judge(step, self.watchdog)

    def _is_amid_failures(self, step: Step) -> bool:
        """A critic's good steps must not end the streak of a generator that fails at each turn."""
        if step.outcome == "failed":
            self._failing |= dict.fromkeys(step.optimizers, step.number)
            return False
        self._failing = {
            optimizer: number
            for optimizer, number in self._failing.items()
            if optimizer not in step.optimizers and step.number - number <= _MAX_BETWEEN_TURNS
        }
        return bool(self._failing)

    def _judge(self, step: Step, watchdog: Watchdog) -> None:
        if self.gauges:
            self.gauges.report(step)
        loss: torch.Tensor | float | None = step.judged_loss
        if loss is None and step.losses:
            loss = step.loss(mean=not self._sums_losses)
        self._hidden_loss.note_step(has_loss=loss is not None)
        if loss is not None:
            self._recent.append(step)
            watchdog.update(loss, step.number, self.tag)
            self._catch_up()
        elif step.outcome in ("applied", "failed") and not self._if_blind:
            watchdog.update(step.gradient_norm, step.number, self.gradient_tag)

    def _catch_up(self) -> None:
        """Act on the value that the watchdog has just judged, if it has judged one."""
        detector = self._detector
        if detector.seen == self._judged:
            return
        self._judged = detector.seen
        if streak := detector.streak:
            step = next((it for it in self._recent if it.number == streak.last_step), Step())
            value = step.bad_value() or _VALUES[streak.kinds[-1]]
            # Where a module accumulates by hand, finite batches come between the bad one and the
            # streak that its gradient starts in the next step.
            is_new = streak.count == 1 and streak.last_step > self._last_bad_step + 1
            if is_new and not (self._run and self._run.protection):  # whose findings say more
                self._first_bad = self._name_bad_batch(step)
            self._last_bad_step = streak.last_step
            if self._writer is not None:  # past `add_scalar`, which would feed a writer's watchdog
                recorder = link_of(self._writer).recorder
                recorder.scalar(self.tag, PLAIN, None, value, streak.last_step, time.time())
        else:
            value = detector.last_finite[1] if detector.last_finite else math.nan
        self._hidden_loss.note_value(value)
        if self._run:
            self._run.on_judged(value)

    def _name_bad_batch(self, step: Step) -> str:
        """Collective: all ranks judge the same values, so all come here at the same step."""
        describe = self._run.describe if self._run else None
        batches: list[Any] = [step.bad_sources(describe)] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(batches, batches[0])
        where = "step {step}, rank {rank}" if self._ranks > 1 else "step {step}"
        lines = [
            f"The first bad batch ({where.format(step=step.number, rank=rank)}) had {batch}."
            for rank, batch in enumerate(batches)
            if batch
        ]
        return "\n".join(lines[:_RANKS_SHOWN])

    # Checkpoints.

    def weights_are_sound(self) -> bool:
        """Waits for the device. Warns if they have gone bad behind the watchdog's back."""
        spoiled = self._run and self._run.weights and self._run.weights.spoiled()
        if spoiled and not self._detector.streak:
            self._hidden_loss.note_spoiled_weight(spoiled, self._last_step)
        return not spoiled

    def needed(
        self, coming: Checkpoint | None = None, *, final: bool = False
    ) -> dict[str, Checkpoint]:
        """By path, the checkpoints that a stop might name, and the last sound one.

        With `coming`, those that must survive its being written. Until the `final` step, a loss
        that is merely high may yet prove to have been diverging.
        """
        detector = self._detector
        onsets = {detector.trouble_since, None if final else detector.suspect_since, None}
        onsets |= {
            it for tag, it in self._alerted.items() if self._core.detector_of(tag).divergence
        }
        found = (self.checkpoints.last_before(onset, coming) for onset in onsets)
        return {it.path: it for it in found if it and it is not coming}

    def _name_checkpoint(self, trouble: Trouble) -> None:
        detection = trouble.detection
        if checkpoint := self.checkpoints.last_before(detection.onset):
            trouble.checkpoint, self._alerted[detection.tag] = checkpoint.path, detection.onset

    # Stopping.

    def _excuse_logged_loss(self, trouble: Trouble) -> None:
        """What a loop logs stays NaN after steps that did no harm: a running mean, above all."""
        tag, detector = trouble.detection.tag, self._detector
        is_logged = not tag.startswith("guard/") and tag != self.tag
        if not (trouble.detection.kind == "stopped" and is_logged and self._run):
            return
        # Under accumulation a loop may log many values before their step has been checked.
        is_failing = any(it.has_bad_loss() for it in self.step.batches)
        failures = detector.streak.count + 1 if detector.streak else 0
        is_well = detector.seen and failures < self._core.settings.patience
        is_explained = self._protection.has_met_bad_loss or is_failing
        if is_well and is_explained and self._core.is_training_loss(tag):
            trouble.handled = True
            log.warning(
                "%s stays non-finite, but the run goes on: its bad steps were kept from the model, "
                "and the others are finite. A running mean keeps one NaN for good.",
                quoted(tag),
            )

    def _advise(self, stop: Stop) -> None:
        if (run := self._run) is None:
            return
        if stop.detection.tag == self.tag or run.weights:
            self._catch_up()
        run.on_stop()
        lines = []
        tag = stop.detection.tag
        is_anothers = tag.startswith("guard/") and tag not in (self.tag, self.gradient_tag)
        if run.protection and stop.detection.kind == "stopped" and not is_anothers:
            # A batch in progress is a suspect if it is the one whose logging has stopped the run.
            running = self.batch if self._thread == threading.get_ident() else None
            findings = run.protection.explain_stop(
                self.step, running, stops_on_loss=self._core.is_training_loss(tag)
            )
            stop.findings += findings
            if findings or tag in (self.tag, self.gradient_tag):
                lines.append(_SKIPPED)
        if self.rollback:
            lines += self.rollback.tell_story(stop, advises=not run.weights)
        if run.weights:
            is_ours = tag == self.tag and self._detector.streak
            lines += [
                self._first_bad if is_ours else "",
                *self.checkpoints.advise(stop, run.lower_rate),
            ]
        stop.advice += [line for line in lines if line and line not in stop.advice]

    # State.

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint. It lists the older ones that are still needed."""
        return {
            "version": _VERSION,
            "watchdog": self._core.state_dict(),
            "writer": self._writer and self._writer.state_dict(),
            "checkpoints": [[it.path, it.step] for it in self.needed().values()],
            "first_bad": self._first_bad if self._detector.streak else "",
            "rollback": self.rollback and self.rollback.state_dict(),
            "protection": self._run and self._run.protection and self._run.protection.state_dict(),
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        with loading("HealthCallback's state", state, _VERSION):
            self._core.load_state_dict(state["watchdog"])
            if self._writer is not None and state["writer"]:
                self._writer.load_state_dict(state["writer"])
            self.checkpoints.reset(Checkpoint(*it) for it in state["checkpoints"])
            self._first_bad = state["first_bad"]
            if self._run and self._run.protection and state.get("protection"):
                self._run.protection.load_state_dict(state["protection"])
            if self.rollback:
                self.rollback.load_state_dict(state.get("rollback"))


@contextlib.contextmanager
def loading(what: str, state: Mapping[str, Any], version: int) -> Iterator[None]:
    """Turns whatever is wrong with a saved state into a ValueError that says so."""
    try:
        if state["version"] > version:
            raise ValueError(f"its version, {state['version']}, needs a newer trainhealth")
        yield
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it has no key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot load {what}: {cause}.") from None
