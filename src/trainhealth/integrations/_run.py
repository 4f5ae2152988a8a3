"""One training run under a framework: what its callback does beyond the framework's own hooks.

It shows the watchdog each step's loss, and knows which checkpoint a stop should name. With
`protect`, a `StepMonitor` owns the steps and feeds the watchdog instead. A step that is only
watched waits for no GPU, beyond the watchdog's lag of one update. With several ranks, `end_step`,
`settle` and `finish` are collective.
"""

import contextlib
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .._batches.tracking import Sources, describe_sources
from .._checks import loading
from .._diagnose.finding import Describe, described
from .._events.encode import PLAIN
from .._guard.counting import Step
from .._guard.step import StepMonitor
from .._hooks import Handle, Hooks
from .._layers import LayerWatcher
from .._model.optimizers import Stepper
from .._rollback.policy import Attempt
from .._rules.detection import Detection
from .._rules.detector import Detector
from .._rules.roles import GAUGES, guess
from .._text import printable, shortened
from .._values.scalars import read_scalar
from .._values.tensors import one_number
from .._watchdog.core import Stop, Trouble, WatchdogCore
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.watchdog_link import WatchdogLink
from .._writer.writer import SummaryWriter, link_of
from ._checkpoints import Checkpoint, Checkpoints
from ._hidden_loss import HiddenLossWarnings
from ._weights import Weights

#: Version 2 has added keys.
_VERSION = 2
_RANKS_SHOWN = 4
_DESCRIBED = 16
_VALUES = {"nan": math.nan, "posinf": math.inf, "neginf": -math.inf}


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingContext:
    """What a framework tells of a run when it begins."""

    model_name: str
    #: The last step that the model has been trained on.
    last_step: int
    weights: Weights
    #: None for a run with no optimizer.
    stepper: Stepper | None
    #: Without it, steps are only watched.
    guard: StepMonitor | None
    layers: LayerWatcher | None
    #: Whether a step's loss is the sum of its batches' losses, rather than their mean.
    sums_losses: bool = False
    #: How many processes are to share the watchdog's verdicts.
    ranks: int
    #: Counts the bad losses, and is saved with the run's state.
    writer: SummaryWriter | None
    #: Turns a dataset index into text.
    describe: Describe | None
    resumed_from: str | None
    #: Whether a checkpoint is there, on the ranks that write them.
    exists: Callable[[str], bool] | None
    #: Is given each step's loss once it is known. That is the same on all ranks.
    on_judged: Callable[[float], None]
    #: Is called when the watchdog stops the run, before it names a checkpoint.
    on_stop: Callable[[], None] = lambda: None
    #: Is given the checkpoint that a stop names, and says how to resume it at a lower rate.
    lower_rate: Callable[[str], str]
    #: Is given the step that a rollback went back to, and the checkpoints that it has abandoned.
    on_rollback: Callable[[int, list[str]], None]


#: Are given each run as it begins.
run_hooks: Hooks[tuple["RunMonitor", TrainingContext]] = Hooks()


@dataclass(slots=True)
class _WatchedStep:
    """The losses of a step's batches. Its methods that begin with `bad` wait for the device."""

    number: int = 0
    losses: list[tuple[torch.Tensor, Sources]] = field(default_factory=list)
    #: Of the gradient, if it was measured.
    squared_norms: list[torch.Tensor] | None = None

    def loss(self, *, is_sum: bool) -> torch.Tensor:
        losses = [loss for loss, _ in self.losses]
        if len(losses) == 1:
            return losses[0]
        return torch.stack(losses).sum() if is_sum else torch.stack(losses).mean()

    def bad_value(self) -> float | None:
        """The first loss that is not finite, if this rank had one."""
        values = (float(loss) for loss, _ in self.losses)
        return next((value for value in values if not math.isfinite(value)), None)

    def bad_sources(self, describe: Describe | None) -> str:
        """What the first batch with such a loss held, or "" if there is none."""
        sources = next((sources for loss, sources in self.losses if not loss.isfinite()), {})
        origins = (origin for origins in sources.values() for origin in origins)
        indices = [index for origin in origins for index in origin.indices]
        texts = described(indices[:_DESCRIBED], describe)
        listing = ", ".join(printable(shortened(text, 80)) for text in texts)
        more = ", ..." if len(indices) > _DESCRIBED else ""
        return describe_sources(sources) + (f" ({listing}{more})" if texts else "")


def _last_good(checkpoints: Checkpoints, core: WatchdogCore, tag: str) -> str | None:
    """The path of the last checkpoint from before any trouble, for the alert on a crash."""
    checkpoint = checkpoints.last_before(core.detector_of(tag).trouble_since)
    return checkpoint.path if checkpoint else None


class RunMonitor:
    """Watches a callback's runs, one after another.

    `if_blind` tells the user how to show the watchdog a loss that the framework hides.
    """

    def __init__(self, watchdog: Watchdog, tag: str, if_blind: str = "") -> None:
        self.watchdog, self._core = watchdog, core_of(watchdog)
        self._tag = tag
        self._if_blind = if_blind
        self.checkpoints = Checkpoints()
        #: Is called at the end of each step that is only watched.
        self.on_step: Callable[[], None] = lambda: None
        #: Is called if such a run ends with weights that are not finite.
        self.on_nonfinite_end: Callable[[], None] = lambda: None
        self._run: TrainingContext | None = None
        #: Outlasts the run, since a checkpoint may be saved after it.
        self._writer: SummaryWriter | None = None
        self._link: WatchdogLink | None = None
        self._handles: list[Handle] = []
        self._ranks = 1
        self._first_bad = ""
        self._last_step: int | None = None
        self._clear_steps()

    def _clear_steps(self) -> None:
        self._step = _WatchedStep()
        # The watchdog is at most one step behind.
        self._recent: deque[_WatchedStep] = deque(maxlen=2)
        self._judged = 0
        self._hidden_loss = HiddenLossWarnings(self._if_blind)
        self._last_bad_step = -math.inf
        #: By tag, the onset of a divergence whose alert has named a checkpoint.
        self._alerted: dict[str, int] = {}

    @property
    def _detector(self) -> Detector:
        return self._core.detector_of(self._tag)

    @property
    def guard(self) -> StepMonitor | None:
        return self._run.guard if self._run else None

    def step_counter(self) -> Callable[[], int]:
        """Gives the number of the step in progress, and does not keep the monitor alive."""
        reference = weakref.ref(self)
        return lambda: (run._last_step or 0) + 1 if (run := reference()) else 0

    # A run's life.

    def begin(self, run: TrainingContext, saved: Mapping[str, Any] | None = None) -> None:
        """Start watching a run. `saved` is the state in the checkpoint that it resumes from."""
        self._run, self._writer, core = run, run.writer, self._core
        self._clear_steps()
        if saved is not None:
            self._load(saved, run)
        elif self._last_step not in (None, run.last_step):  # another run, with another loss curve
            self._load(RunMonitor(Watchdog(), self._tag).state_dict(), run)
        self.checkpoints.exists = run.exists
        core.liveness.last_checkpoint = partial(_last_good, self.checkpoints, core, self._tag)
        if run.resumed_from:
            sound = run.weights.began_sound
            self.checkpoints.add(Checkpoint(run.resumed_from, run.last_step, sound))
        self._last_step, self._judged = run.last_step, self._detector.seen
        if run.ranks > 1 and dist.is_initialized() and not core.sync:
            core.join(cast(dist.ProcessGroup, dist.group.WORLD))
        # The ranks can tell each other of bad batches only if all of them hear the verdicts.
        synced = len(core.sync.ranks) if core.sync else 1
        self._ranks = synced if synced > 1 and synced == dist.get_world_size() else 1
        if run.writer is not None and link_of(run.writer).watchdog is not self.watchdog:
            # The writer gets the alerts, but does not feed: it has the validation losses too.
            self._link = WatchdogLink(link_of(run.writer).recorder, None)
            core.dispatcher.attach(self._link)
        self._handles += [
            core.register_stop_hook(self._advise),
            core.register_trouble_hook(self._name_checkpoint),
        ]
        if run.guard:
            self._handles.append(run.guard.step_hooks.register(self._note_guarded))
            self._handles.append(run.guard.rollback_hooks.register(self._after_rollback))
        run_hooks((self, run))

    def end(self) -> None:
        """Let go of the model, and leave the watchdog free for other uses."""
        if self._run:
            self._core.note_end()
        run, self._run, self._link = self._run, None, None
        self._hidden_loss.note_end()
        while self._handles:
            self._handles.pop().remove()
        if run and run.layers:
            run.layers.remove()
        if run and run.guard:
            run.guard.remove()
        self._clear_steps()

    # Steps.

    def add_loss(self, loss: torch.Tensor, sources: Sources) -> None:
        """Record the loss of a batch that is only watched."""
        self._step.losses.append((one_number(loss), sources))

    def measure_gradient(self, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Measure a watched step's gradient. All ranks must measure the same steps.

        A GradScaler, or the user's own check, may skip every step while the loss stays finite.
        """
        stepper, step = self._run and self._run.stepper, self._step
        if stepper and not stepper.why_unskippable:
            squares = stepper.squared_norms(optimizers or stepper.optimizers)
            step.squared_norms = [*(step.squared_norms or ()), *squares]

    def add_metrics(self, metrics: Mapping[str, object], number: int) -> None:
        """Show the watchdog a framework's logged evaluation losses, terms and rewards."""
        for tag, value in metrics.items() if self._run else ():
            # The training loss itself is seen at every step, ahead of any filter or mean.
            if self._core.watches(tag) and guess(tag) not in ("loss", *GAUGES):
                with contextlib.suppress(TypeError, ValueError):  # it is no number
                    self._core.add_metric(tag, read_scalar(value), number)

    def add_gradient_norm(self, norm: float, number: int) -> None:
        """Judge a norm that a framework logs on all ranks. Raises if it stays bad."""
        if self._run and not self._run.guard:
            self._core.add_metric("grad_norm", norm, number, stops=True)

    def note_error(self, error: BaseException) -> None:
        if self.guard:
            self.guard.note_error(error)
        elif self._run and self._core.sync:
            self._core.sync.look_into(error)

    def end_step(self, number: int) -> None:
        """Have the step judged. Raises the verdict."""
        step, self._step = self._step, _WatchedStep()
        step.number = self._last_step = number
        if guard := self.guard:
            if guard.step.outcome in (None, "idle"):
                self._hidden_loss.note_step(has_loss=False)
            guard.end_step(number)
        elif run := self._run:
            self.on_step()
            if run.stepper:
                self._add_gauges(step, run.stepper)
            self._hidden_loss.note_step(has_loss=bool(step.losses))
            if self._hidden_loss.has_vanished and run.weights.spoiled():
                step.losses.append((torch.tensor(math.nan), {}))  # which the module has hidden
            if step.losses:
                self._recent.append(step)
                self.watchdog.update(step.loss(is_sum=run.sums_losses), number, self._tag)
                self._catch_up()

    def settle(self) -> None:
        """Have the last step judged too, though that waits for it. Raises the verdict."""
        if self.guard:
            self.guard.settle()
        self._core.settle()
        self._catch_up()

    def finish(self) -> None:
        """After the last step. Non-finite weights roll a protected run back, or else stop it."""
        self.settle()
        if self.guard:
            self.guard.finish(self._final_failure())
            if failure := self._final_failure():
                self._core.stop(failure)
        elif self._run and (weight := self._run.weights.spoiled()):
            self.weights_are_sound()
            self._core.note_nonfinite_end(self._tag, weight, self._last_step)
            self.on_nonfinite_end()

    def _final_failure(self) -> Detection | None:
        if not (self._run and (name := self._run.weights.spoiled())):
            return None
        return self._detector.nonfinite_end(name, self._last_step or 0)

    def _add_gauges(self, step: _WatchedStep, stepper: Stepper) -> None:
        gauges = {"learning_rate": stepper.learning_rate, "loss_scale": stepper.scale_tensor}
        if step.squared_norms is not None:
            zero = torch.zeros((), device=stepper.device)
            gauges["grad_norm"] = sum((part.to(zero) for part in step.squared_norms), zero).sqrt()
        for tag, value in gauges.items():
            if value is not None:
                self._core.add_metric(
                    tag, read_scalar(value), step.number, stops=tag == "grad_norm"
                )

    def _catch_up(self) -> None:
        """Act on the loss of a watched step, if the watchdog has just judged one."""
        detector = self._detector
        if self.guard or detector.seen == self._judged:
            return
        self._judged = detector.seen
        if not (streak := detector.streak):
            step, loss = detector.last_finite or (0, math.nan)
            self._note_loss(loss, step)
            return
        steps = (step for step in self._recent if step.number == streak.last_step)
        bad = next(steps, _WatchedStep())
        # Where a module accumulates by hand, finite batches come between the bad one and the
        # streak that its gradient starts in the next step.
        if streak.count == 1 and streak.last_step > self._last_bad_step + 1:
            self._first_bad = self._name_bad_batch(bad)
        self._last_bad_step = streak.last_step
        self._note_loss(bad.bad_value() or _VALUES[streak.kinds[-1]], streak.last_step)

    def _note_guarded(self, step: Step) -> None:
        self._hidden_loss.note_step(has_loss=step.loss is not None)
        if step.outcome in ("bad_data", "failed"):
            is_finite = step.loss is None or math.isfinite(step.loss)  # on a rank not at fault
            self._note_loss(math.nan if is_finite else cast(float, step.loss), step.number)
        elif step.loss is not None and step.outcome in ("applied", "overflow"):
            self._note_loss(step.loss, step.number)

    def _note_loss(self, loss: float, number: int) -> None:
        if self._writer is not None and not math.isfinite(loss):
            # Past `add_scalar`, which would feed a writer's watchdog.
            link_of(self._writer).recorder.scalar(self._tag, PLAIN, None, loss, number, time.time())
        self._hidden_loss.note_value(loss)
        if self._run:
            self._run.on_judged(loss)

    def _name_bad_batch(self, step: _WatchedStep) -> str:
        """Describe each rank's bad batch. Collective: all ranks come here at the same step."""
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
        """Whether the weights are finite. Warns if they went bad unseen. Waits for the device."""
        spoiled = self._run and self._run.weights.spoiled()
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
            onset for tag, onset in self._alerted.items() if self._core.detector_of(tag).divergence
        }
        if reward := self._core.reward_detector():
            onsets.add(reward.trouble_since if final else reward.suspect_since)
        found = (self.checkpoints.last_before(onset, coming) for onset in onsets)
        return {each.path: each for each in found if each and each is not coming}

    def _name_checkpoint(self, trouble: Trouble) -> None:
        detection = trouble.detection
        if checkpoint := self.checkpoints.last_before(detection.onset):
            trouble.checkpoint, self._alerted[detection.tag] = checkpoint.path, detection.onset

    def _after_rollback(self, attempt: Attempt) -> None:
        if run := self._run:
            if run.layers:
                run.layers.reset()
            run.on_rollback(attempt.to_step, self.checkpoints.abandon_after(attempt.to_step))

    def _advise(self, stop: Stop) -> None:
        if run := self._run:
            self._catch_up()
            run.on_stop()
            is_ours = stop.detection.tag == self._tag and self._detector.streak
            lines = [
                self._first_bad if is_ours else "",
                *self.checkpoints.advise(stop, run.lower_rate),
            ]
            stop.advice += [line for line in lines if line and line not in stop.advice]

    # State.

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint. It lists the older ones that are still needed."""
        guard = self.guard
        return {
            "version": _VERSION,
            "watchdog": self._core.state_dict(),
            "writer": self._writer and self._writer.state_dict(),
            "checkpoints": [[each.path, each.step] for each in self.needed().values()],
            "first_bad": self._first_bad if self._detector.streak else "",
            "rollback": guard and guard.rollback and guard.rollback.state_dict(),
            "protection": guard and guard.state_dict(),
        }

    def _load(self, state: Mapping[str, Any], run: TrainingContext) -> None:
        with loading("HealthCallback's state", state, _VERSION):
            self._core.load_state_dict(state["watchdog"])
            if self._writer is not None and state["writer"]:
                self._writer.load_state_dict(state["writer"])
            self.checkpoints.reset(Checkpoint(*each) for each in state["checkpoints"])
            self._first_bad = state["first_bad"]
            if run.guard:
                guards = state.get("protection") or run.guard.state_dict()
                run.guard.load_state_dict(guards, state.get("rollback"), run.last_step + 1)
