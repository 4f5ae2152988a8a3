"""A logged run's diagnosis: its values are replayed through the analyzer that a watchdog uses."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple

from .._counts import Counts, Kind, kind_of
from .._globs import Globs
from .._logs.passes import is_loss
from .._logs.series import (
    UNNAMED,
    Ending,
    LoggedStop,
    Point,
    Progress,
    Run,
    Series,
    all_good,
    is_bad,
)
from .._rules import wording
from .._rules.analyzer import HEALTHS, Health, RunAnalyzer, Summary
from .._rules.detection import BadStretch, Cause, Detection
from .._rules.journal import EndingKind
from .._rules.roles import DECIDING, GAUGES, Settings, evident_losses
from .._text import counted, listed, quoted, span
from .hidden_nan import gradient_norms, hidden_steps, unmasked
from .replay import replay

_MAX_ROLE_NOTES = 10
_LIGHTNING_LOSS = "training_step/loss"
_NO_LOSS = (*GAUGES, "other")
#: What the line of a crash may say of its cause.
_CRASH_CAUSES: dict[Cause, str] = {
    "divergence": "DivergenceError",
    "loss_scale": "(?i)loss.scale",
    "nonfinite": r"(?i)\b(nan|inf|infinite)\b|non-?finite|invalid loss",
}
_STORED_KINDS: tuple[Kind, ...] = ("nan", "posinf", "neginf", "overflow")


@dataclass(frozen=True, slots=True)
class Overrides:
    """The flags of `report`. For one that is not given, the run's own setting is used."""

    tags: tuple[str, ...] | None = None
    patience: int | None = None
    sensitivity: float | None = None

    def settings_for(self, run: Run) -> Settings:
        logged, tags = run.settings or Settings(), run.tags()
        watched = Globs(logged.tags, "tags")
        if not (run.settings or self.tags or any(is_loss(tag, watched) for tag in tags)):
            logged = replace(logged, roles=evident_losses(tags))
        return replace(
            logged,
            tags=self.tags or logged.tags,
            patience=self.patience or logged.patience,
            sensitivity=self.sensitivity or logged.sensitivity,
            divergence="ignore"
            if logged.divergence == "ignore" and not self.sensitivity
            else "alert",
        )

    def analyzer_for(self, run: Run) -> RunAnalyzer:
        analyzer = RunAnalyzer(self.settings_for(run))
        globs = Globs(self.tags or "*", "--tags")
        analyzer.roles.metrics.update(run.metrics)
        analyzer.roles.guarded.update(run.guarded)
        went_back = (series.resumed_at for series in run.series.values())
        analyzer.resumes = [*run.resumes, *filter(None, went_back)]
        for tag in run.tags():
            is_given = tag in run.updates and tag not in run.metrics and globs.match(tag)
            if is_given or tag == UNNAMED:
                analyzer.roles.add_updated(tag)
            analyzer.follows(tag)
        return analyzer

    def count_judged_values(self, run: Run) -> int:
        series, follows = run.as_judged(), self.analyzer_for(run).follows
        return sum(len(series.get(tag, ())) for tag in run.tags() if follows(tag))

    def overrule(self, stop: LoggedStop) -> bool:
        """Whether a flag changes the rule by which the run's own watchdog stopped it."""
        diverged = stop.reason and stop.reason.cause == "divergence"
        return bool(self.sensitivity if diverged else self.patience)


@dataclass(frozen=True, slots=True)
class Curve:
    """The verdict on one watched tag."""

    summary: Summary
    reason: str
    #: The values as they were judged. None if only counts were kept.
    series: Series | None = None
    #: The first step at which the Hugging Face Trainer logged 0.0 for a NaN.
    hidden_at: int | None = None


class BadTag(NamedTuple):
    """A tag with `values` bad values, of which the first was of this `kind`."""

    tag: str
    kind: Kind
    first_step: int
    last_step: int
    values: int


@dataclass(frozen=True, slots=True)
class Diagnosis:
    name: str
    #: Its tag is "" if the verdict is about no logged one.
    summary: Summary
    reason: str
    #: The worst first.
    curves: list[Curve]
    #: The latest ones, in order.
    alerts: list[Detection]
    #: In the order in which they went bad.
    bad_tags: list[BadTag]
    last_healthy_step: int | None
    #: The one that the run's own error named.
    checkpoint: str | None
    notes: list[str]
    #: By tag: all of the run's, and its learning rate and gradient norm where it has them.
    series: dict[str, Series]
    context: dict[str, Series]
    ending: EndingKind | None
    skipped: int | None

    @property
    def health(self) -> Health:
        return self.summary.health

    @property
    def failed(self) -> bool:
        return self.health in ("dead", "diverged")

    def alerts_of(self, kind: str) -> list[Detection]:
        return [alert for alert in self.alerts if alert.kind == kind]


def diagnose(run: Run, overrides: Overrides, progress: Progress) -> Diagnosis:
    run = replace(run, series=run.as_judged(), events=run.events or _counted_rollbacks(run))
    analyzer = overrides.analyzer_for(run)
    tags = list(filter(analyzer.follows, run.tags()))
    stop = None if run.stop and overrides.overrule(run.stop) else run.stop
    if stop and _went_on(run, filter(analyzer.roles.is_watched, tags), stop):
        # What fed the watchdog until the stop, such as a guard, may have had no part in the rest.
        tags = [tag for tag in tags if tag not in run.updates or not _ends_at(run, tag, stop)]
        stop = None
    curves, alerts = _judge(_without_survived_losses(run, stop), tags, analyzer, progress)

    found = [_bad_values(tag, series) for tag, series in run.series.items()]
    found += [_bad_counts(tag, counts) for tag, counts in run.counts.items()]
    bad_tags = [bad for bad in found if bad]
    if curves:
        summary, reason = curves[0].summary, curves[0].reason
        if summary.health == "healthy":
            summary = replace(summary, trouble=None)
        elif (trouble := summary.trouble) and curves[0].series:
            stretches = _stretches(run, [bad.tag for bad in bad_tags], trouble.step)
            summary = replace(summary, trouble=analyzer.trace(trouble, stretches))
    else:
        summary, reason = Summary("", "unwatched"), _why_unwatched(run, analyzer.settings)
    if stop:
        summary, reason = _as_stopped(stop, summary, reason)
        curves.sort(key=lambda curve: curve.summary.tag != summary.tag)
    elif overrides.patience is None and run.settings is None and _was_never_finite(curves):
        summary = replace(summary, health="dead")
        reason = f"{quoted(summary.tag)} has no finite value at all."
        curves[0] = replace(curves[0], summary=summary, reason=reason)

    bad_tags.sort(key=lambda bad: bad.first_step)
    notes = _survival_notes(run, bad_tags, curves) if summary.health == "healthy" else []
    notes += [*_hidden_notes(curves), *_resume_notes(run), *_role_notes(curves)]
    notes += [*_analyzer_notes(run, analyzer, alerts), *_alert_notes(run), *run.notes]

    last_healthy = _last_healthy_step(curves[0].series, summary.trouble) if curves else None
    checkpoint = stop.checkpoint if stop else None
    ending = _final_ending(run, tags or run.tags())
    if summary.health == "healthy" and (unapplied := _skipped_at_end(run, analyzer.settings)):
        summary, reason = replace(summary, health="undecided"), f"{reason} {unapplied}"
    if run.settings and not ending and summary.health == "healthy":  # there is a journal
        notes.append("No ending is recorded: the job is running, was killed, or left its log open.")
    if ending and ending.kind != "finished" and not stop:
        summary, reason = _as_ended(ending, summary, reason if curves else "", last_healthy or 0)
    skips = [int(count) for _, count in _metric(run, "guard/skipped") if not is_bad(count)]
    gauges = (analyzer.roles.gauges.get(role, "") for role in ("learning_rate", "gradient_norm"))
    return Diagnosis(
        *(run.name, summary, reason, curves, alerts, bad_tags, last_healthy, checkpoint, notes),
        series=run.series,
        context={tag: run.series[tag] for tag in gauges if tag in run.series},
        ending="crashed" if stop and stop.was_raised else ending.kind if ending else None,
        skipped=skips[-1] if skips else run.skipped,
    )


def _final_ending(run: Run, judged: list[str]) -> Ending | None:
    """The run's ending, unless training went on after it."""
    then = run.ending.ends if run.ending else {}
    went_on = any(tag in then and then[tag] != run.series[tag].last_step for tag in judged)
    return None if went_on else run.ending


def _skipped_at_end(run: Run, settings: Settings) -> str:
    """A sentence if a guard has skipped all of the last steps, or else ""."""
    applied = [run.series[tag].last_step for tag in run.guarded if tag in run.series]
    count = run.last_skipped_step - max(applied, default=run.last_skipped_step)
    return f"The {count:,} steps after that were skipped." if count >= settings.patience else ""


def _metric(run: Run, *names: str) -> Iterable[Point]:
    """The values of one of a guard's metrics. A tracker may have put a prefix before its name."""
    return next((series for tag, series in run.series.items() if tag.lower().endswith(names)), ())


def _counted_rollbacks(run: Run) -> list[Detection]:
    """The rollbacks in a log without a journal, where the loop has logged `Guard.metrics()`."""
    counts = pairwise(chain([(0, 0.0)], _metric(run, "guard/rollbacks", "rollback/count")))
    return [
        Detection("rollback", "", step - 1, step, f"Rolled back by step {step}.")
        for (_, before), (step, count) in counts
        if count > before
    ]


def _as_ended(ending: Ending, summary: Summary, reason: str, step: int) -> tuple[Summary, str]:
    """The verdict and reason for a job that did not finish. `reason` is "" if it logged no loss."""
    how = "was killed" if ending.kind == "killed" else ending.kind
    text = f"The job {how}{'' if reason else ' before any loss was logged'}: {ending.text}"
    advice = ending.checkpoint and f"Last good checkpoint: '{ending.checkpoint}'."
    reason = "\n".join(filter(None, [text, reason, advice]))
    if ending.kind == "killed" or summary.health == "dead":
        return replace(summary, health=min(summary.health, "undecided", key=HEALTHS.index)), reason
    causes = (cause for cause, sign in _CRASH_CAUSES.items() if re.search(sign, ending.text))
    cause: Cause = "hang" if ending.kind == "hung" else next(causes, "crash")
    trouble = summary.trouble or Detection("stopped", "", step, step, text, cause=cause)
    if trouble.cause != "nonfinite":
        trouble = replace(trouble, cause=cause)
    health: Health = "diverged" if cause == "divergence" else "dead"
    return replace(summary, health=health, trouble=trouble), reason


def _without_survived_losses(run: Run, stop: LoggedStop | None) -> Run:
    """The run without the isolated bad losses in a Lightning log that has no journal.

    Such a log has only the bad losses. They were not in a row, unless they stopped the run.
    """
    series = run.series.get(_LIGHTNING_LOSS)
    if run.settings or not series or not all(is_bad(x) for _, x in series):
        return run
    first = series.last_step + 1
    for step, _ in series.backwards(first) if stop else ():
        if step < first - 1:
            break
        first = step
    streak = Series.of((point for point in series if point[0] >= first), run.scratch)
    return replace(run, series=run.series | {_LIGHTNING_LOSS: streak})


def _judge(
    run: Run, tags: list[str], analyzer: RunAnalyzer, progress: Progress
) -> tuple[list[Curve], list[Detection]]:
    judged = {tag: run.series[tag] for tag in tags if tag not in run.counts}
    hidden_at = {}
    for tag, norms in gradient_norms(run).items():
        if tag in judged and (step := next(hidden_steps(judged[tag], norms), None)) is not None:
            judged[tag], hidden_at[tag] = Series.of(unmasked(judged[tag], norms), run.scratch), step
    alerts = replay(judged, run, analyzer, progress)
    curves = [
        Curve(summary, _reason(summary, analyzer), judged[summary.tag], hidden_at.get(summary.tag))
        for summary in analyzer.tag_summaries()
    ]
    patience = analyzer.settings.patience
    counted_only = [
        tag
        for tag in filter(analyzer.roles.is_watched, tags)
        if tag in run.counts and analyzer.roles.named(tag) not in _NO_LOSS
    ]
    curves += [_judge_counts(tag, run.counts[tag], patience) for tag in counted_only]
    curves.sort(key=lambda curve: HEALTHS.index(curve.summary.health))
    return curves, alerts


def _was_never_finite(curves: list[Curve]) -> bool:
    """Whether no loss was ever finite. Patience does not apply: a value may be a whole epoch."""
    losses = [curve for curve in curves if curve.summary.role in DECIDING]
    return (
        bool(losses)
        and curves[0].summary.health == "undecided"
        and all(curve.series and curve.summary.last_finite is None for curve in losses)
    )


def _reason(summary: Summary, analyzer: RunAnalyzer) -> str:
    trouble = summary.trouble
    if trouble is None or (summary.health == "healthy" and summary.last_finite):
        step, value = summary.last_finite or (0, math.nan)
        return f"{quoted(summary.tag)} ends at {value:.4g}, at step {step}."
    if trouble.cause != "nonfinite":
        return trouble.message
    after = ""
    if summary.health == "undecided":
        patience = analyzer.settings.patience
        after = f"It takes {patience} in a row to call a run dead: see --patience."
    elif summary.health == "dead":
        streak = analyzer.detector_of(summary.tag).streak
        if not streak or streak.first_step != trouble.first_step:
            after = "It was finite again later, but a watchdog would have stopped the run here."
        elif streak.count > trouble.count:
            after = f"It stayed so to the end, at step {streak.last_step}."
    return f"{trouble.message} {after}".rstrip()


def _judge_counts(tag: str, counts: Counts, patience: int) -> Curve:
    """Judge a tag by its counts, which can prove a streak but not always rule one out."""
    bad = counts.nan + counts.posinf + counts.neginf
    first, last = counts.first_step, counts.last_step
    text = f"{quoted(tag)} was non-finite in {bad:,} of {counted(counts.total, 'value')}"
    if bad < patience or first is None or last is None:
        return Curve(Summary(tag, "healthy"), f"{text}. Only its counts were saved.")
    good_between = min(max(0, counts.total - bad), max(0, last - first + 1 - bad))
    is_dead = bad > (patience - 1) * (good_between + 1)
    text += f" ({span(first, last)})"
    if is_dead:
        text += f", at least {patience} of them in a row."
    else:
        text += ". Counts do not show whether they came in a row: read the run's event files."
    resume = first - 1 if bad < counts.total else None
    trouble = Detection("nonfinite", tag, first, last, text, bad, resume_before_step=resume)
    return Curve(Summary(tag, "dead" if is_dead else "undecided", trouble), text)


def _ends_at(run: Run, tag: str, stop: LoggedStop) -> bool:
    last_step = run.series[tag].last_step
    return last_step == stop.ends[tag] if tag in stop.ends else last_step <= stop.step


def _went_on(run: Run, tags: Iterable[str], stop: LoggedStop) -> bool:
    """Whether training was resumed after the stop, or the error was caught."""
    return any(tag in run.series and not _ends_at(run, tag, stop) for tag in tags)


def _as_stopped(stop: LoggedStop, summary: Summary, reason: str) -> tuple[Summary, str]:
    """The verdict on a run that its watchdog stopped, which may have known more than the log."""
    if trouble := stop.reason:
        health: Health = "diverged" if trouble.cause == "divergence" else "dead"
        reason = trouble.message + " The run's watchdog stopped it." * stop.was_raised
        return Summary(trouble.tag, health, trouble, trouble.last_finite), reason
    if summary.health in ("dead", "diverged"):
        return summary, reason
    if (trouble := summary.trouble) and trouble.first_step <= stop.step <= trouble.step:
        return replace(summary, health="dead"), f"{trouble.message} The run's watchdog stopped it."
    reason = f"The run's watchdog stopped it at step {stop.step}, for a reason that was not logged."
    return Summary("", "dead", Detection("stopped", "", stop.step, stop.step, reason)), reason


def _stretches(run: Run, tags: Iterable[str], step: int) -> Iterator[BadStretch]:
    """The latest stretch of bad values of each tag, as of `step`."""
    for tag in filter(run.series.__contains__, tags):
        stretch, has_ended = None, False
        for at, value in run.series[tag].backwards(step):
            if is_bad(value):
                last_step = stretch.last_step if stretch else at if has_ended else None
                stretch = BadStretch(tag, kind_of(value), at, last_step, was_good=False)
            elif stretch:
                stretch = stretch._replace(was_good=True)
                break
            else:
                has_ended = True
        if stretch:
            yield stretch


def _last_healthy_step(series: Series | None, trouble: Detection | None) -> int | None:
    """The last finite step before the trouble, and before any bad value that led up to it."""
    if series is None or trouble is None:
        return series.last_step if series else None
    onset = min(trouble.onset, trouble.first_bad.first_step) if trouble.first_bad else trouble.onset
    return next((step for step, x in series.backwards(onset - 1) if not is_bad(x)), None)


def _why_unwatched(run: Run, settings: Settings) -> str:
    if tags := run.tags():
        return f"No tag matches {listed(settings.tags)}. Give --tags one of: {listed(tags, 20)}."
    return "It has no scalars."


def _bad_values(tag: str, series: Series) -> BadTag | None:
    found = None
    for steps, values in series.blocks():
        if not all_good(values) and (bad := [i for i, x in enumerate(values) if is_bad(x)]):
            found = found or BadTag(tag, kind_of(values[bad[0]]), steps[bad[0]], 0, 0)
            found = found._replace(last_step=steps[bad[-1]], values=found.values + len(bad))
    return found


def _bad_counts(tag: str, counts: Counts) -> BadTag | None:
    """The bad values that counts show. The commonest kind stands for the first."""
    numbers = {kind: getattr(counts, kind) for kind in _STORED_KINDS}
    if not any(numbers.values()) or counts.first_step is None or counts.last_step is None:
        return None
    kind = max(numbers, key=numbers.__getitem__)
    return BadTag(tag, kind, counts.first_step, counts.last_step, sum(numbers.values()))


def _survival_notes(run: Run, bad_tags: list[BadTag], curves: list[Curve]) -> list[str]:
    """A note on whether a healthy run's bad values are safe to ignore."""
    watched = {curve.summary.tag for curve in curves}
    still_bad = [
        bad.tag
        for bad in bad_tags
        if bad.tag in run.series and run.series[bad.tag].last_step == bad.last_step
    ]
    if unjudged := [tag for tag in still_bad if tag not in watched]:
        return [f"Non-finite at the end, but not judged: {listed(unjudged)}. See --tags."]
    return [] if still_bad or not bad_tags else ["The run went on after its non-finite values."]


def _role_notes(curves: list[Curve]) -> list[str]:
    """Notes on trouble that does not decide the verdict, because of its tag's role."""
    summaries = [curve.summary for curve in curves]
    notes = [
        _role_note(summary, summary.trouble)
        for summary in summaries
        if summary.health == "healthy"
        and summary.trouble
        and summary.cause in ("nonfinite", "divergence")
    ]
    if moving := [summary.tag for summary in summaries if summary.role == "moving_target"]:
        notes.append(
            "Taken to follow a moving target, as in RL or a GAN, so that only non-finite values "
            f"and runaways count: {listed(moving)}. See --tags."
        )
    return notes[-_MAX_ROLE_NOTES:]


def _role_note(summary: Summary, trouble: Detection) -> str:
    tag, role = quoted(summary.tag), wording.ROLE_NAMES[summary.role]
    if trouble.cause == "nonfinite":
        what = f"{tag} was non-finite from step {trouble.first_step}"
    else:
        what = f"{tag} has been above its best since step {trouble.first_step}"
        if summary.role == "evaluation" and not trouble.is_runaway:
            what += ", as in overfitting"
    return f"{what}. It was taken for {role}, which does not decide the verdict: see --tags."


def _analyzer_notes(run: Run, analyzer: RunAnalyzer, alerts: list[Detection]) -> Iterator[str]:
    """Notes on what the analyzer knows, and no verdict or alert shows."""
    if analyzer.settings.roles and not run.settings:
        taken = listed([tag for tag, _ in analyzer.settings.roles])
        yield f"Nothing is called a loss, so these were taken for it: {taken}. See --tags."
    if analyzer.reward and analyzer.reward.last_finite and not analyzer.reward.troubles:
        reward, (_, value) = quoted(analyzer.reward.tag), analyzer.reward.last_finite
        yield f"The reward, {reward}, has not collapsed. It ends at {value:.4g}."
    spikes = sum(detector.alerts.spikes for detector in analyzer.detectors.values())
    if spikes > sum(alert.kind == "spike" for alert in alerts):
        yield f"It had {counted(spikes, 'spike')} in all."


def _hidden_notes(curves: list[Curve]) -> list[str]:
    return [
        f"Hidden NaN: {quoted(curve.summary.tag)} is 0.0 beside a non-finite grad_norm, first at "
        f"step {curve.hidden_at}. The Hugging Face Trainer logs that when every loss since its "
        "last log was NaN or infinite, so they count as NaN here. Set "
        "logging_nan_inf_filter=False to see them."
        for curve in curves
        if curve.hidden_at is not None
    ]


def _resume_notes(run: Run) -> list[str]:
    resumed = [series for series in run.series.values() if series.resumed_at is not None]
    if not resumed:
        return []
    step = max(resumed, key=lambda series: series.abandoned).resumed_at
    values = counted(sum(series.abandoned for series in resumed), "value")
    bad = sum(series.abandoned_bad for series in resumed)
    return [
        f"The steps go back, last to step {step}, which was read as a resume. "
        f"That leaves out {values} logged before it, {bad:,} of them non-finite."
    ]


def _alert_notes(run: Run) -> list[str]:
    kinds = [
        f"{len(series):,} {quoted(tag.split('/')[1])}"
        for tag, series in run.series.items()
        if series and tag.startswith("alerts/") and tag.endswith("/text_summary")
    ]
    listing = ", ".join(kinds)
    return [f"The run's own alerts are in TensorBoard's text tab: {listing}."] if kinds else []
