"""The verdict on a run, how its trouble spread, and the step to resume from."""

from dataclasses import dataclass
from typing import NamedTuple

from .._counts import Counts, Kind, kind_of
from .._globs import Globs
from .._text import counted, listed, quoted
from .._watch.judge import Verdict
from .curves import HEALTHS, Curve, Health, Rules, judge_counts, judge_series, own_stop
from .files import Progress
from .logs.run import UNNAMED, Run
from .logs.series import Series, all_good, is_bad

_STORED_KINDS: tuple[Kind, ...] = ("nan", "posinf", "neginf", "overflow")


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
    health: Health
    reason: str
    #: What the verdict is about: a tag, or "" if no logged one, and where its trouble began.
    tag: str
    onset: int | None
    #: The watched tags, the worst first.
    curves: list[Curve]
    #: In the order in which they went bad.
    bad_tags: list[BadTag]
    last_healthy_step: int | None
    notes: list[str]

    @property
    def failed(self) -> bool:
        return self.health in ("dead", "diverged")

    @property
    def alerts(self) -> list[Verdict]:
        """Those of all watched tags, by step."""
        return sorted((it for curve in self.curves for it in curve.alerts), key=lambda it: it.step)


def watched_tags(run: Run, watched: Globs) -> list[str]:
    return [tag for tag in run.tags() if tag == UNNAMED or watched.match(tag)]


def diagnose(run: Run, watched: Globs, rules: Rules, progress: Progress) -> Diagnosis:
    curves = [
        judge_counts(tag, run.counts[tag], rules.patience)
        if tag in run.counts
        else judge_series(run, tag, rules, progress)
        for tag in watched_tags(run, watched)
    ]
    # Of tags that are equally ill, the one logged most often places the trouble best.
    curves.sort(key=lambda curve: (HEALTHS.index(curve.health), -len(curve.series or ())))
    found = [_bad_values(tag, series) for tag, series in run.series.items()]
    found += [_bad_counts(tag, counts) for tag, counts in run.counts.items()]
    bad_tags = sorted(filter(None, found), key=lambda bad: bad.first_step)
    notes = [*_hidden_notes(curves), *_resume_notes(run), *_alert_notes(run), *run.notes]
    if (stop := own_stop(run, rules)) is not None and _ended_unexplained(curves, stop):
        # A guard, or a callback that sees every step, knows of losses that were never logged.
        reason = f"The run's watchdog stopped it at step {stop}, on values that are not in the log."
        last_healthy = _last_healthy_step(curves[0], run, bad_tags) if curves else None
        return Diagnosis(run.name, "dead", reason, "", stop, curves, bad_tags, last_healthy, notes)
    if not curves:
        reason = _why_unwatched(run, watched)
        return Diagnosis(run.name, "unwatched", reason, "", None, [], bad_tags, None, notes)
    worst = curves[0]
    if worst.health == "healthy" and bad_tags:
        notes.insert(0, _survival_note(run, bad_tags))
    last_healthy = _last_healthy_step(worst, run, bad_tags)
    verdict = worst.health, worst.reason, worst.tag, worst.onset
    return Diagnosis(run.name, *verdict, curves, bad_tags, last_healthy, notes)


def _ended_unexplained(curves: list[Curve], step: int) -> bool:
    """Whether no curve goes on after `step`, and none shows why."""
    return all(
        curve.health not in ("dead", "diverged") and curve.series and curve.series.last_step <= step
        for curve in curves
    )


def _why_unwatched(run: Run, watched: Globs) -> str:
    if tags := run.tags():
        return f"No tag matches {listed(watched.patterns)}. Give --tags one of: {listed(tags, 20)}."
    return "It has no scalars."


def _bad_values(tag: str, series: Series) -> BadTag | None:
    found = None
    for steps, values in series.blocks():
        if not all_good(values) and (bad := [i for i, x in enumerate(values) if is_bad(x)]):
            found = found or BadTag(tag, kind_of(values[bad[0]]), steps[bad[0]], 0, 0)
            found = found._replace(last_step=steps[bad[-1]], values=found.values + len(bad))
    return found


def _bad_counts(tag: str, counts: Counts) -> BadTag | None:
    """Counts do not say which kind came first, so the commonest stands for all."""
    numbers = {kind: getattr(counts, kind) for kind in _STORED_KINDS}
    if not any(numbers.values()) or counts.first_step is None or counts.last_step is None:
        return None
    kind = max(numbers, key=numbers.__getitem__)
    return BadTag(tag, kind, counts.first_step, counts.last_step, sum(numbers.values()))


def _last_healthy_step(curve: Curve, run: Run, bad_tags: list[BadTag]) -> int | None:
    """The curve's last finite step before its own trouble, and before any that led up to it."""
    if curve.series is None:
        return None
    if curve.onset is None:
        return curve.series.last_step
    onset = curve.onset
    for bad in bad_tags:
        if bad.first_step < curve.onset <= bad.last_step + 1 and bad.tag in run.series:
            onset = min(onset, _bad_since(run.series[bad.tag], curve.onset))
    return next((step for step, x in curve.series.backwards(onset - 1) if not is_bad(x)), None)


def _bad_since(series: Series, step: int) -> int:
    """Where the bad values begin that lead up to `step`. A tag that was never good is no sign."""
    since = step
    for earlier, value in series.backwards(step - 1):
        if not is_bad(value):
            return since
        since = earlier
    return step


def _survival_note(run: Run, bad_tags: list[BadTag]) -> str:
    """Whether a healthy run's bad values are safe to ignore."""
    still_bad = [
        bad.tag
        for bad in bad_tags
        if bad.tag in run.series and run.series[bad.tag].last_step == bad.last_step
    ]
    if still_bad:
        return f"Non-finite at the end, but not judged: {listed(still_bad)}. See --tags."
    return "The run went on after its non-finite values."


def _hidden_notes(curves: list[Curve]) -> list[str]:
    return [
        f"Hidden NaN: {quoted(curve.tag)} is 0.0 beside a non-finite grad_norm, first at step "
        f"{curve.hidden_at}. The Hugging Face Trainer logs that when every loss since its last "
        "log was NaN or infinite, so they count as NaN here. Set logging_nan_inf_filter=False to "
        "see them."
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
