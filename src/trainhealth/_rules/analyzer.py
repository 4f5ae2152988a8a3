"""What happened to a run: the one account behind the watchdog, the callbacks and `report`.

Values go in, and detections and a summary come out. There are no threads, files or tensors here.
Each tag's detector says what its own values do. The analyzer says what that means for the run.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, Literal, TypeAlias, get_args

from .budget import rationed
from .detection import BadStretch, Cause, Detection
from .detector import (
    DETECTORS,
    Detector,
    GradientDetector,
    LossDetector,
    RateDetector,
    RewardDetector,
)
from .gauges import Schedule
from .roles import DECIDING, GAUGES, Role, Roles, Settings, guess, is_named_a_loss
from .streak import Stretch, traced
from .trend import Leeway

Health: TypeAlias = Literal["dead", "diverged", "undecided", "healthy", "unwatched"]
Levels: TypeAlias = dict[str, dict[str, Any]]

#: The worst first.
HEALTHS: tuple[Health, ...] = get_args(Health)
_CAUSES: tuple[Cause, ...] = get_args(Cause)
_HEALTH_OF: dict[Cause, Health] = {
    "nonfinite": "dead",
    "gradients": "dead",
    "loss_scale": "dead",
    "zero": "dead",
    "divergence": "diverged",
    "reward": "diverged",
    "collapse": "undecided",
    "stalled": "undecided",
}
#: A warm-up may show no gain for so long. Evaluations that show none either need no such wait.
_STALL_STEPS = 250
#: Within this many values of an alert, another divergence or bad evaluation is the same news.
_SAME_NEWS = 20
#: The share of its progress that a loss may give back to a restart of the rate, and to the
#: weight of a KL term, which is commonly raised as training goes on.
_RESTART_SHARE = 0.9
_KL_SHARE = 0.5
#: Under a rate far above any before, a smaller rise needs no other explanation.
_SURGE_SENSITIVITY = 2.0
#: A rise is tied to a resume if it begins within this many values after it.
_AT_RESUME_VALUES = 3
#: A GradScaler overflows now and then, but hardly at so many logged steps in a row.
_OVERFLOWS = 3
_SEED_VALUES = 12
_MAX_LAYERS = 1000
#: The roles that a skipped step may turn non-finite.
_OF_A_STEP: tuple[Role, ...] = (*DECIDING, "term", "gradient_norm")
#: A skipped step's value is at most this many values away: a GPU delivers the previous one late.
_LOGGING_LAG = 2
_NO_SCHEDULE = Schedule()


@dataclass(frozen=True, slots=True)
class Summary:
    """How a tag is doing, or the run whose health that tag decides."""

    tag: str
    health: Health
    #: What gives it that health, or what would if the tag's role let it.
    trouble: Detection | None = None
    last_finite: tuple[int, float] | None = None
    role: Role = "loss"

    @property
    def cause(self) -> Cause | None:
        return self.trouble.cause if self.trouble else None

    @property
    def onset(self) -> int | None:
        return self.trouble.onset if self.trouble else None

    @property
    def resume_before_step(self) -> int | None:
        return self.trouble.resume_before_step if self.trouble else None


class RunAnalyzer:
    """Judges each tag with a detector of its own, and makes one story of what they find."""

    def __init__(self, settings: Settings, roles: Roles | None = None) -> None:
        self.settings = settings
        self.roles = roles or Roles(settings)
        self.detectors: dict[str, Detector] = {}
        #: The steps from which the run was resumed.
        self.resumes: list[int] = []
        self._changed_at = 0
        #: The tags whose next value may still be from a stretch that was rolled back.
        self._stale: set[str] = set()
        #: The latest detection of each kind that was passed on.
        self._told: dict[str, Detection] = {}
        #: By name, the layers that are running away.
        self._layers: dict[str, Detection] = {}

    # Tags.

    def follows(self, tag: str) -> bool:
        """Whether the tag's values are wanted. Ask of every tag: a name may tell of the run."""
        had_moving_target = self.roles.has_moving_target
        is_wanted = self.roles.notice(tag)
        if self.roles.has_moving_target and not had_moving_target:
            for detector in self.detectors.values():
                self._fit_to_role(detector)
        return is_wanted

    def forget(self, tag: str) -> None:
        self.detectors.pop(tag, None)
        self.roles.updated.discard(tag)
        self.roles.metrics.discard(tag)

    def for_next_run(self) -> "RunAnalyzer":
        return RunAnalyzer(self.settings, self.roles.for_next_run())

    def detector_of(self, tag: str) -> Detector:
        if tag not in self.detectors:
            self.detectors[tag] = self._new_detector(tag)
            self.roles.add(tag)
            self.follows(tag)
        return self.detectors[tag]

    def _new_detector(self, tag: str) -> Detector:
        role, settings = self.roles.named(tag), self.settings
        if self.roles.is_reward(tag) and settings.divergence != "ignore":
            return RewardDetector(tag, settings.patience, settings.sensitivity)
        if self.roles.is_context(tag):
            return Detector(tag, settings.patience)
        if role in DETECTORS or settings.divergence == "ignore":
            return DETECTORS.get(role, Detector)(tag, settings.patience)
        detector = LossDetector(tag, settings.patience, settings.sensitivity, self._leeway)
        self._fit_to_role(detector)
        return detector

    def _fit_to_role(self, detector: Detector) -> None:
        stated = self.roles.stated(detector.tag)
        is_moving = stated == "moving_target" if stated else self.roles.has_moving_target
        if is_moving and isinstance(detector, LossDetector):
            detector.follow_moving_target()

    def role_of(self, tag: str) -> Role:
        """A tag's role by the run's names, corrected by what the values have shown."""
        role, detector = self.roles.of(tag), self.detectors.get(tag)
        if not isinstance(detector, LossDetector):
            return role
        if role in DECIDING and self._is_count_or_placeholder(detector):
            return "other"
        if detector.trends is None:
            return "moving_target" if role == "loss" else role
        if role == "term" and is_named_a_loss(tag) and tag not in self.roles.metrics:
            total = self.detectors.get(self.roles.total or "")
            if isinstance(total, LossDetector) and not self.roles.stated(tag):
                is_over = total.last_step < detector.stall.first_step  # it was an earlier phase's
                return "loss" if is_over or self._is_count_or_placeholder(total) else role
        return role

    def _is_count_or_placeholder(self, detector: LossDetector) -> bool:
        """Whether a tag of whole numbers, or of NaN alone, stands beside a real training loss."""
        tag, roles, streak = detector.tag, self.roles, detector.streak
        if detector.has_fractions or roles.stated(tag) or tag in roles.updated:
            return False
        real = (
            other
            for other in self.detectors.values()
            if isinstance(other, LossDetector) and other.has_fractions and other.runaway.count > 2
            if is_named_a_loss(other.tag) and roles.named(other.tag) != "evaluation"
        )
        if detector.last_finite or not streak:
            return bool(detector.runaway.first_sizes) and guess(tag) == "term" and any(real)
        # Another fold's loss proves nothing, and nor does a finite term while nothing is learned.
        norm, folder = self._gauge("gradient_norm"), tag.rpartition("/")[0]
        has_gradients = norm and norm.last_finite and not norm.streak
        spacing = (streak.last_step - streak.first_step) / max(streak.count - 1, 1)
        return (
            guess(tag) == "loss"
            and not tag[-1].isdigit()
            and any(
                has_gradients or other.stall.has_learned or roles.named(other.tag) == "loss"
                for other in real
                if other.tag.startswith(folder)
                and abs(other.last_step - streak.last_step) <= spacing
            )
        )

    @property
    def reward(self) -> RewardDetector | None:
        """The detector of the reward that is judged."""
        detector = self.detectors.get(self.roles.reward or "")
        return detector if isinstance(detector, RewardDetector) else None

    def _policy_statistics(self) -> dict[str, float]:
        """The latest KL and entropy, where they are logged."""
        logged = ((name, self.detectors.get(tag)) for name, tag in self.roles.policy.items())
        return {name: kept.last_finite[1] for name, kept in logged if kept and kept.last_finite}

    def _with_role(self, *roles: Role) -> Iterator[Detector]:
        return (
            detector
            for tag, detector in self.detectors.items()
            if detector.seen and self.role_of(tag) in roles
        )

    def _losses(self, role: Role) -> list[LossDetector]:
        return [loss for loss in self._with_role(role) if isinstance(loss, LossDetector)]

    def _is_loss_nonfinite(self) -> bool:
        return any(detector.streak for detector in self._with_role(*DECIDING))

    def _gauge(self, role: Role) -> Detector | None:
        return self.detectors.get(self.roles.gauges.get(role, ""))

    def _schedule(self) -> Schedule:
        rate = self._gauge("learning_rate")
        return rate.schedule if isinstance(rate, RateDetector) else _NO_SCHEDULE

    def _leeway(self) -> Leeway:
        excused = _KL_SHARE if self.roles.has_kl_term else 0.0
        schedule = self._schedule()
        is_past_best = bool(self.reward and self.reward.reward.is_past_best)
        if schedule.has_surged:
            return Leeway(0.0, _SURGE_SENSITIVITY, is_past_best)
        return Leeway(_RESTART_SHARE if schedule.is_raised else excused, 1.0, is_past_best)

    # Values.

    def observe(
        self, tag: str, step: int, value: float, ranks: Collection[int] = ()
    ) -> Detection | None:
        """Take a tag's next value, which was not finite on `ranks`. Returns what is news."""
        if self._stale and tag in self._stale:
            self._stale.remove(tag)
            return None
        detector = self.detectors.get(tag) or self.detector_of(tag)
        if detector.pass_over(value, step):
            return None
        detection = detector.observe(value, step, ranks)
        if isinstance(detector, RewardDetector) and detector.reward.best_step == step:
            detector.reward.policy_at_best = self._policy_statistics()
        if detection or not isfinite(value):
            return self._weigh(detector, detection)
        if (cause := detector.alerts.waiting) and cause in detector.troubles:
            detector.alerts.waiting = None
            news = self._weigh(detector, replace(detector.troubles[cause], step=step))
            return None if news and news.is_muted else news
        if isinstance(detector, LossDetector) and guess(tag) == "evaluation" == self.role_of(tag):
            return self._compare_with_training(detector, step)
        return None

    def _compare_with_training(self, evaluation: LossDetector, step: int) -> Detection | None:
        """Let an evaluation say what a move of the training loss has done to the model."""
        loss, own = self.detectors.get(self.roles.total or ""), evaluation.baseline
        if not (own and isinstance(loss, LossDetector) and loss.trends and loss.baseline):
            return None
        watch, training = evaluation.data_change, loss.baseline
        watch.note_change(max(training.dip_step, self._changed_at), own, evaluation.suspect_since)
        if change := watch.observe(own, training, step):
            return self._weigh(evaluation, evaluation.record(change, step))
        if own.is_improving and not loss.runaway.beyond:
            recovery = loss.trends.accept_level(step)
            return self._weigh(loss, loss.record(recovery, step)) if recovery else None
        return None

    def pass_over(self, tag: str, step: int, value: float) -> bool:
        """Do what `observe` would with a value that can be no news, as most are. Else nothing."""
        detector = self.detectors.get(tag)
        return detector is not None and tag not in self._stale and detector.pass_over(value, step)

    def observe_event(self, event: Detection) -> None:
        """Record a finding, or that a layer runs away or, without a `movement`, no longer does."""
        if event.kind == "finding":
            self.roles.has_skipped = True
            self.roles.guarded.add(event.tag)
        elif event.kind == "layer" and not event.movement:
            self._layers.pop(event.tag, None)
        elif event.kind == "layer" and len(self._layers) < _MAX_LAYERS:
            self._layers[event.tag] = event

    def observe_skip(self) -> None:
        """Record that a guard has just skipped a step."""
        self.roles.has_skipped = True
        self.roles.seen_at_skip = {tag: detector.seen for tag, detector in self.detectors.items()}

    def is_excused(self, tag: str) -> bool:
        """Whether a logged tag's latest non-finite values began with a step that was skipped.

        Such steps did no harm, but a running mean stays NaN after them. The guard counts them
        itself, and stops the run if it must.
        """
        roles, streak = self.roles, self.detectors[tag].last_streak
        is_logged = tag not in roles.guarded and tag not in roles.metrics
        if not (streak and roles.has_skipped and is_logged and roles.named(tag) in _OF_A_STEP):
            return False
        seen = roles.seen_at_skip
        return seen is None or streak.start <= seen.get(tag, 0) + _LOGGING_LAG

    def stops_on(self, detection: Detection) -> bool:
        if detection.kind == "divergence" and self.settings.divergence == "raise":
            return self.is_at_stake(detection)
        return detection.kind == "stopped"

    def is_at_stake(self, detection: Detection) -> bool:
        """Whether it is the run's own trouble, and all ranks have seen it."""
        tag = detection.tag
        if tag in self.roles.metrics:
            return tag in self.roles.decisive and detection.cause == "gradients"
        return detection.kind == "stopped" or detection.role in DECIDING

    def _weigh(self, detector: Detector, detection: Detection | None) -> Detection | None:
        """The alert for a detection or a non-finite value, if it is news for the run."""
        tag, role = detector.tag, self.role_of(detector.tag)
        if role == "evaluation" and detector.streak and tag not in self.roles.updated:
            detection = self._evaluation_alone(detector, detector.streak)
        elif detection and detection.kind == "recovered":
            was_told = detector.told.pop(detection.cause, None)
            return self._rationed(detection) if was_told else None
        elif detection:
            detection = self._as_news(detector, detection, role)
        if detection is None:
            return None
        detection = replace(detection, role=role)
        if not self.stops_on(detection) and self._is_echo(detection):
            return None
        detection = self._rationed(detection)
        if detection.kind == "spike":
            self._told["spike"] = detection
        elif not detection.is_muted:
            self._told[detection.kind], detector.told[detection.cause] = detection, detector.seen
        return self._with_context(detection)

    def _rationed(self, detection: Detection) -> Detection:
        if self.stops_on(detection):
            return detection
        run = [detector.alerts for detector in self.detectors.values()]
        is_dead = detection.cause in ("gradients", "loss_scale", "zero")
        return rationed(detection, self.detectors[detection.tag].alerts, run, is_dead=is_dead)

    def _evaluation_alone(self, detector: Detector, streak: Stretch) -> Detection | None:
        """An alert for a bad evaluation under a finite training loss, at its first value."""
        if streak.count > 1 or _was_just_told(detector, "nonfinite") or self._is_loss_nonfinite():
            return None
        text = (
            f"was {streak.describe()} at step {streak.last_step}, in evaluation alone: the "
            "training loss is finite."
        )
        return streak.detection("nonfinite", detector.tag, text)

    def _as_news(self, detector: Detector, detection: Detection, role: Role) -> Detection | None:
        """The detection as an alert, or None if the run's other tags explain it."""
        if detection.cause in ("nonfinite", "gradients"):
            if self.is_excused(detection.tag):
                return self._as_excused(detector, detection)
            return self._streak_as_news(detection, role)
        if detection.kind == "stalled":
            return self._stall_as_news(detector, detection, role)
        if detection.kind == "spike":
            is_expected = self._schedule().covers(detection.onset)
            return detection if role in DECIDING and not is_expected else None
        if detection.cause == "collapse" and self._schedule().explains(detection):
            del detector.troubles["collapse"]
            return None
        is_lucky_start = isinstance(detector, RewardDetector) and not detector.reward.has_held
        if is_lucky_start and not any(self._with_role(*DECIDING, "term")):
            # Nothing is trained yet, as while a replay buffer fills.
            del detector.troubles["reward"]
            return None
        if detection.kind == "divergence" and _was_just_told(detector, "divergence"):
            return None
        if detection.is_runaway:
            is_brief = isinstance(detector, LossDetector) and not detector.runaway.has_lasted
            if role == "term" and is_brief:
                return None  # if it moves the total, the total tells
            return None if self.settings.divergence == "ignore" else detection
        return detection if self._decides_health(detection, role) else None

    def _streak_as_news(self, streak: Detection, role: Role) -> Detection | None:
        tag = streak.tag
        if streak.kind == "nonfinite" and not self.roles.has_skipped:  # or a finding says why
            hint = "Bad samples do that; trainhealth.scan can list them."
            streak = replace(streak, message=f"{streak.message} {hint}")
        if tag in self.roles.updated:
            return streak
        if streak.cause != "gradients" and role in (*GAUGES, "reward", "other"):
            return None  # many are undefined at times, and a scaler's overflows are healthy
        if streak.kind != "stopped":
            return streak
        stops = self._decides_health(streak, role) and self.is_at_stake(streak)
        if stops and (streak.cause == "nonfinite" or tag in self.roles.decisive):
            return streak
        if role not in DECIDING and self._is_loss_nonfinite():
            return None  # the loss tells that story
        return replace(streak, kind="nonfinite")

    def _as_excused(self, detector: Detector, streak: Detection) -> Detection | None:
        """A single notice that the logged loss is NaN because of skipped steps."""
        is_loss = self.roles.named(streak.tag) == "loss"
        if streak.kind != "stopped" or not is_loss or streak.cause in detector.told:
            return None
        why = "The bad steps were skipped, so the run goes on. A running mean stays NaN after one."
        return replace(streak, kind="nonfinite", message=f"{streak.message} {why}", is_excused=True)

    def _stall_as_news(self, detector: Detector, stall: Detection, role: Role) -> Detection | None:
        assert isinstance(detector, LossDetector)
        # A number that never changes may be a placeholder, unless other tags show real training.
        if role != "loss" or (not detector.stall.variance and len(self.detectors) == 1):
            return None
        training, evaluations = self._losses("loss"), self._losses("evaluation")
        if detector.frozen.is_frozen:
            if "stalled" in detector.troubles or not all(loss.frozen.repeats for loss in training):
                return None
            detector.troubles["stalled"] = stall
            return stall
        losses = training + evaluations
        is_long = stall.step - stall.first_step >= _STALL_STEPS
        is_confirmed = is_long or any(loss.stall.is_flat(loss.last_step) for loss in evaluations)
        if not is_confirmed or any(loss.stall.has_learned for loss in losses):
            return None
        detector.stall.is_told, detector.troubles["stalled"] = True, stall
        return None if any("stalled" in loss.told for loss in losses) else stall

    def _decides_health(self, trouble: Detection, role: Role) -> bool:
        """Whether a tag's trouble gives the run its health."""
        tag, cause = trouble.tag, trouble.cause
        if cause in ("nonfinite", "gradients") and self.is_excused(tag):
            return False
        if cause in ("gradients", "loss_scale"):
            return True
        if cause == "reward":
            return tag == self.roles.reward
        if cause == "collapse" and isinstance(detector := self.detectors[tag], LossDetector):
            return role in DECIDING or detector.data_change.is_worse
        if cause == "nonfinite" and role not in DECIDING:
            if tag in self.roles.updated:
                return True
            if role != "term" or not is_named_a_loss(tag) or tag in self.roles.metrics:
                return False
            if self.roles.named(tag) == "loss":  # which only a guard's own tag has outranked
                return True
            # The total would show a bad term of its own, unless it is logged less often.
            finite = (detector.last_finite for detector in self._with_role(*DECIDING))
            return not any(last and last[0] >= trouble.first_step for last in finite)
        if cause == "zero" and role == "loss":
            return self._is_all_zero(trouble)
        return role in DECIDING

    def _is_all_zero(self, zero: Detection) -> bool:
        """Whether every training loss is 0.

        Not for a term that is switched off, nor for GRPO's loss, which has a gradient at 0.
        """
        detector, norm = self.detectors[zero.tag], self._gauge("gradient_norm")
        is_from_the_start = isinstance(detector, LossDetector) and detector.zeros.level is None
        if is_from_the_start and norm and not norm.streak and (norm.last_finite or (0, 0))[1]:
            return False
        values = (detector.last_finite for detector in self._with_role("loss"))
        return not any(last and last[1] and last[0] > zero.first_step for last in values)

    def _is_echo(self, detection: Detection) -> bool:
        """Whether this was just told of another tag, as of a loss that is logged twice."""
        told = self._told.get(detection.kind)
        if not told or told.tag == detection.tag or told.tag not in self.detectors:
            return False
        if told.cause != detection.cause or (detection.role in DECIDING) > (told.role in DECIDING):
            return False
        # A tag that is far ahead belongs to an earlier fold or trial, with the same steps.
        now = self.detectors[told.tag].last_step
        horizon = 2 * detection.step - detection.first_step
        return detection.first_step <= told.step and now <= horizon

    def _with_context(self, trouble: Detection) -> Detection:
        """Add what the gauges and the layers say, which they will soon have forgotten."""
        changes: dict[str, Any] = {}
        if trouble.kind == "divergence" and trouble.role in DECIDING:
            changes["first_layer"] = self._first_layer(trouble)
        if trouble.cause == "reward" and self.reward:
            at_best, now = self.reward.reward.policy_at_best, self._policy_statistics()
            changes = {name: (at_best[name], now[name]) for name in at_best.keys() & now.keys()}
        for role in ("learning_rate", "gradient_norm"):
            gauge = self._gauge(role)
            if not isinstance(gauge, RateDetector | GradientDetector):
                continue
            # A guard measures the norm after the loop's clipping. A loop logs it from before.
            is_measured = role == "gradient_norm" and gauge.tag in self.roles.metrics
            is_clipped = is_measured and gauge.history.is_at_a_ceiling()
            if gauge.tag != trouble.tag and not (gauge.streak or is_clipped):
                changes[role] = gauge.history.change(trouble.onset, trouble.step)
        trouble = replace(trouble, **changes)
        troubles = self.detectors[trouble.tag].troubles
        if (known := troubles.get(trouble.cause)) and known.step == trouble.step:
            troubles[trouble.cause] = replace(known, **changes)
        return trouble

    # The story.

    def summary(self, stretches: Iterable[BadStretch] = ()) -> Summary:
        """The state of the run. See `trace` for the `stretches`."""
        worst = next(iter(self.tag_summaries()), Summary("", "unwatched"))
        if worst.health == "healthy" or not worst.trouble:
            return replace(worst, trouble=None)
        return replace(worst, trouble=self.trace(worst.trouble, stretches))

    def tag_summaries(self) -> Sequence[Summary]:
        """The watched tags, and gauges in trouble. The first is the one that speaks for the run."""

        def precedence(summary: Summary) -> tuple[int, ...]:
            rank: tuple[int, ...]
            seen, is_ours = self.detectors[summary.tag].seen, summary.tag in self.roles.guarded
            if summary.cause and summary.health != "healthy":
                # Of tags that are equally ill, the one logged most often places the trouble best.
                rank = _CAUSES.index(summary.cause), summary.role not in DECIDING, -seen, is_ours
            else:
                is_whole = summary.role in DECIDING or self.roles.named(summary.tag) == "loss"
                rank = summary.trouble is not None, not is_whole, is_ours, -seen
            return HEALTHS.index(summary.health), *rank

        summaries = (
            self._summary_of(detector) for detector in self.detectors.values() if detector.seen
        )
        watched = (
            summary
            for summary in summaries
            if summary.health != "healthy" or self.roles.is_watched(summary.tag)
        )
        return sorted(watched, key=precedence)

    def _summary_of(self, detector: Detector) -> Summary:
        tag, role = detector.tag, self.role_of(detector.tag)
        known = (detector.troubles[cause] for cause in _CAUSES if cause in detector.troubles)
        candidates = [(_HEALTH_OF[trouble.cause], trouble) for trouble in known]
        if streak := detector.unfinished_streak():
            is_lasting = role == "gradient_norm" and streak.count >= min(_OVERFLOWS, detector.seen)
            if is_lasting and not self._is_loss_nonfinite():
                streak = replace(streak, cause="gradients")
            candidates.append(("undecided", streak))
        candidates.sort(key=lambda candidate: HEALTHS.index(candidate[0]))
        own = [candidate for candidate in candidates if self._decides_health(candidate[1], role)]
        health = own[0][0] if own else "healthy"
        trouble = replace((own or candidates)[0][1], role=role) if candidates else None
        return Summary(tag, health, trouble, detector.last_finite, role)

    def trace(self, trouble: Detection, stretches: Iterable[BadStretch] = ()) -> Detection:
        """Add what moved or went bad first, and the step before which a checkpoint is safe.

        `stretches` has the latest of each tag, judged or not, in the order of their first logging.
        """
        if trouble.kind in ("spike", "recovered", "stalled"):
            return trouble
        if not self._decides_health(trouble, self.role_of(trouble.tag)):
            return trouble
        trouble = replace(trouble, first_layer=trouble.first_layer or self._first_layer(trouble))
        if trouble.cause == "nonfinite":
            return traced(trouble, stretches)
        detector = self.detectors[trouble.tag]
        if trouble.cause in ("gradients", "loss_scale"):
            return replace(trouble, resume_before_step=trouble.last_finite and trouble.first_step)
        if trouble.cause == "zero":
            assert isinstance(detector, LossDetector)
            return replace(trouble, resume_before_step=detector.zeros.last_good_step)
        onset = detector.troubles.get(trouble.cause, trouble).first_step
        base = detector.baseline if isinstance(detector, LossDetector) else None
        soon = (
            _AT_RESUME_VALUES * (detector.last_step - base.first_step) / base.count if base else 0
        )
        is_at_resume = any(0 <= onset - step <= soon for step in self.resumes)
        return replace(trouble, resume_before_step=onset, is_at_resume=is_at_resume)

    def _first_layer(self, trouble: Detection) -> tuple[str, str, int] | None:
        moved = (layer for layer in self._layers.values() if layer.first_step <= trouble.step)
        layer = min(moved, key=lambda layer: layer.first_step, default=None)
        return (layer.tag, layer.movement, layer.first_step) if layer else None

    # Going back.

    def levels(self) -> Levels:
        """What each tag has been like so far, for `roll_back`."""
        return {tag: detector.state_dict() for tag, detector in self.detectors.items()}

    def roll_back(self, levels: Levels) -> None:
        """Forget all that has happened since `levels`."""
        self._told.clear()
        self._layers.clear()
        self._stale = self.detectors.keys() - self.roles.updated - self.roles.metrics
        for tag in self.detectors:
            self.detectors[tag] = self._new_detector(tag)
            if tag in levels:
                self.restore(tag, copy.deepcopy(levels[tag]))

    def accept_level(self, onset: int) -> None:
        """Take the training's present values as normal: its data changed at the step `onset`.

        Evaluation and the reward keep their past, to show what that has done to the model. If a
        streak of non-finite values began at that step, the run has outlasted it, and that is all.
        """
        for detector in self.detectors.values():
            if (streak := detector.troubles.get("nonfinite")) and streak.first_step == onset:
                del detector.troubles["nonfinite"]
                return
        self._told.clear()
        self._changed_at = onset
        for tag, detector in self.detectors.items():
            if self.role_of(tag) in _OF_A_STEP:
                self.detectors[tag] = self._new_detector(tag)
                self.detectors[tag].alerts = detector.alerts
                if tag in self.roles.updated and isinstance(detector, LossDetector):
                    # A guard's latest values are all of the new level, and show damage right away.
                    latest = detector.baseline.recent[-_SEED_VALUES:] if detector.baseline else []
                    for step, value in enumerate(latest, detector.last_step - len(latest) + 1):
                        self.detectors[tag].observe(value, step)

    def restore(self, tag: str, state: Mapping[str, Any]) -> None:
        self.detector_of(tag).load_state_dict(state)


def _was_just_told(detector: Detector, cause: Cause) -> bool:
    return detector.seen - detector.told.get(cause, -inf) < _SAME_NEWS
