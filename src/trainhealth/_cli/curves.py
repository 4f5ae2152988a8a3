"""What the watchdog's rules make of one watched tag, from its first value to its last."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from .._counts import Counts
from .._text import counted, quoted, span
from .._watch.judge import Judge, Verdict
from .files import Progress
from .hidden import gradient_norm_beside, hidden_steps, unmasked
from .logs.run import Run
from .logs.series import Point, Series

Health: TypeAlias = Literal["dead", "diverged", "undecided", "healthy", "unwatched"]
#: The worst first.
HEALTHS: tuple[Health, ...] = ("dead", "diverged", "undecided", "healthy", "unwatched")
MAX_ALERTS = 1000


@dataclass(frozen=True, slots=True)
class Rules:
    patience: int
    sensitivity: float
    #: Whether a run that its own watchdog stopped is dead, however short its streak.
    trust_stop: bool


@dataclass(slots=True)
class Curve:
    tag: str
    health: Health
    reason: str
    #: The step at which the trouble began that gives the curve its `health`.
    onset: int | None = None
    #: The values as they were judged. None if only counts were kept.
    series: Series | None = None
    last_finite: Point | None = None
    #: The latest `MAX_ALERTS`.
    alerts: list[Verdict] = field(default_factory=list)
    #: The first step at which the Hugging Face Trainer logged 0.0 for a NaN.
    hidden_at: int | None = None


def judge_series(run: Run, tag: str, rules: Rules, progress: Progress) -> Curve:
    logged = series = run.series[tag]
    norms = gradient_norm_beside(run, tag)
    hidden_at = next(hidden_steps(logged, norms), None) if norms else None
    if norms and hidden_at is not None:
        series = Series.of(unmasked(logged, norms), run.spool)

    judge = Judge(tag, rules.patience, rules.sensitivity)
    alerts: deque[Verdict] = deque(maxlen=MAX_ALERTS)
    latest: dict[str, Verdict] = {}
    for steps, values in series.blocks():
        for verdict in filter(None, map(judge.observe, values, steps)):
            alerts.append(verdict)
            latest[verdict.kind] = verdict
        progress(len(steps))

    curve = _conclude(tag, judge, latest, rules.patience, own_stop(run, rules))
    curve.series, curve.last_finite = series, judge.last_finite
    curve.alerts, curve.hidden_at = list(alerts), hidden_at
    return curve


def own_stop(run: Run, rules: Rules) -> int | None:
    """The last step at which the run's own watchdog stopped it."""
    stops = run.series.get("alerts/stopped/text_summary")
    return stops.last_step if stops and rules.trust_stop else None


def _conclude(
    tag: str, judge: Judge, latest: dict[str, Verdict], patience: int, stopped_at: int | None
) -> Curve:
    streak, rising_since = judge.streak, judge.diverged_since
    if stop := latest.get("stopped"):
        if streak and streak.first_step == stop.first_step:
            after = f"It stayed so to the end, at step {streak.last_step}."
            after = after if streak.count > stop.count else ""
        else:
            after = "It was finite again later, but a watchdog would have stopped the run here."
        return Curve(tag, "dead", f"{stop.message} {after}".rstrip(), stop.onset)

    if streak:
        steps = span(streak.first_step, streak.last_step)
        ending = f"{quoted(tag)} ends in {counted(streak.count, 'non-finite value')} ({steps})"
        if stopped_at is not None and streak.first_step <= stopped_at <= streak.last_step:
            onset = streak.first_step if rising_since is None else rising_since
            return Curve(tag, "dead", f"{ending}, and the run's watchdog stopped it.", onset)
        if rising_since is None:
            reason = f"{ending}. It takes {patience} in a row to call a run dead: see --patience."
            return Curve(tag, "undecided", reason, streak.first_step)
    if rising_since is not None:
        return Curve(tag, "diverged", latest["divergence"].message, rising_since)
    assert judge.last_finite
    step, value = judge.last_finite
    return Curve(tag, "healthy", f"{quoted(tag)} ends at {value:.4g}, at step {step}.")


def judge_counts(tag: str, counts: Counts, patience: int) -> Curve:
    """Counts have no order, so they can prove a streak but not always rule one out."""
    bad = counts.nan + counts.posinf + counts.neginf
    first, last = counts.first_step, counts.last_step
    summary = f"{quoted(tag)} was non-finite in {bad:,} of {counted(counts.total, 'value')}"
    if bad < patience or first is None or last is None:
        return Curve(tag, "healthy", f"{summary}. Only its counts were saved.")
    good_between = min(max(0, counts.total - bad), max(0, last - first + 1 - bad))
    summary += f" ({span(first, last)})"
    if bad > (patience - 1) * (good_between + 1):
        return Curve(tag, "dead", f"{summary}, at least {patience} of them in a row.", first)
    advice = "Counts do not show whether they came in a row: read the run's event files."
    return Curve(tag, "undecided", f"{summary}. {advice}", first)
