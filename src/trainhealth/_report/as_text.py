"""Diagnoses for people to read. Users' text passes through `quoted` or `printable` on its way."""

import textwrap
from collections import Counter

from .._counts import KINDS
from .._rules import wording
from .._rules.analyzer import HEALTHS, Health
from .._rules.detection import Detection
from .._text import counted, printable, quoted
from .diagnosis import Diagnosis
from .plot import plot
from .terminal import Colour, paint

_SHOWN = 10
_COLOURS: dict[Health, Colour] = {
    "dead": "red",
    "diverged": "red",
    "undecided": "yellow",
    "healthy": "green",
    "unwatched": "yellow",
}


def describe_all(diagnoses: list[Diagnosis]) -> str:
    parts = [describe(diagnosis) for diagnosis in diagnoses]
    return "\n\n".join([*parts, overview(diagnoses)] if len(diagnoses) > 1 else parts)


def overview(diagnoses: list[Diagnosis]) -> str:
    tally = Counter(diagnosis.health for diagnosis in diagnoses)
    counts = ", ".join(f"{tally[health]} {health}" for health in HEALTHS if tally[health])
    return f"{counted(len(diagnoses), 'run')}: {counts}." if counts else "No runs."


def account(diagnosis: Diagnosis) -> list[str]:
    """What happened and what to do, in paragraphs."""
    failing = [curve.reason for curve in diagnosis.curves[1:] if curve.summary.health != "healthy"]
    rollbacks = len(diagnosis.alerts_of("rollback"))
    repairs = [f"It was rolled back {counted(rollbacks, 'time')}."] if rollbacks else []
    return [*diagnosis.reason.split("\n"), *failing[:_SHOWN], *repairs, *_advice(diagnosis)]


def describe(diagnosis: Diagnosis) -> str:
    verdict = paint(diagnosis.health, _COLOURS[diagnosis.health])
    sections = [
        _paragraphs(account(diagnosis)),
        _plot(diagnosis),
        _bad_tags(diagnosis),
        _alerts(diagnosis),
        _paragraphs([f"Note: {note}" for note in diagnosis.notes]),
    ]
    body = "\n\n".join("\n".join(lines) for lines in sections if lines)
    return f"{printable(diagnosis.name)}: {verdict}\n{textwrap.indent(body, '  ')}"


def describe_alert(run: str, alert: Detection) -> str:
    colour: Colour = "green" if alert.kind == "recovered" else "yellow"
    return f"{printable(run)}: {paint(alert.kind, colour)}: {_one_line(wording.alert_text(alert))}"


def resume_advice(diagnosis: Diagnosis) -> str:
    """Where to resume from. Empty unless it is known where the trouble began."""
    trouble, last_healthy = diagnosis.summary.trouble, diagnosis.last_healthy_step
    if not (trouble and trouble.tag):
        return ""
    advice = wording.resume_advice(trouble, diagnosis.checkpoint)
    if trouble.resume_before_step is None:
        return f"It has no healthy step. {advice}."
    if trouble.resume_before_step == last_healthy and not diagnosis.checkpoint:
        advice += ", whose update may have spoiled the weights"
    return f"{advice}." if last_healthy is None else f"Last healthy step: {last_healthy}. {advice}."


def _advice(diagnosis: Diagnosis) -> list[str]:
    trouble, advice = diagnosis.summary.trouble, resume_advice(diagnosis)
    if not (trouble and advice):
        return []
    lines = [*wording.context(trouble), advice]
    last = diagnosis.summary.last_finite
    if last and last[0] != diagnosis.last_healthy_step and trouble.cause == "nonfinite":
        lines.insert(0, f"Last finite value: {last[1]:.4g} at step {last[0]}.")
    return lines


def _plot(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.curves or not (curve := diagnosis.curves[0]).series:
        return []
    tag = curve.summary.tag
    alerts = [alert for alert in diagnosis.alerts if alert.tag == tag]
    return [quoted(tag), *plot(curve.series, alerts)]


def _bad_tags(diagnosis: Diagnosis) -> list[str]:
    lines = [
        f"  {quoted(bad.tag)}: {KINDS[bad.kind]} at step {bad.first_step}"
        + (f", {bad.values:,} bad values up to step {bad.last_step}" if bad.values > 1 else "")
        for bad in diagnosis.bad_tags
    ]
    return _list("Went non-finite, in this order:", lines)


def _alerts(diagnosis: Diagnosis) -> list[str]:
    told = {
        (trouble.tag, trouble.first_step, trouble.step)
        for curve in diagnosis.curves
        if (trouble := curve.summary.trouble) and curve.summary.health != "healthy"
    }
    lines = []
    for alert in diagnosis.alerts:
        if (alert.tag, alert.first_step, alert.step) not in told:
            text = _one_line(" ".join([alert.message, *wording.context(alert)]))
            lines.append(_wrapped(f"  {alert.kind}: {text}", "    "))
    return _list("Along the way:", lines)


def _list(heading: str, lines: list[str]) -> list[str]:
    if len(lines) > _SHOWN + 1:
        lines = [*lines[:_SHOWN], f"  and {len(lines) - _SHOWN:,} more, which --json lists"]
    return [heading, *lines] if lines else []


def _paragraphs(texts: list[str]) -> list[str]:
    return [_wrapped(_one_line(text), "  ") for text in texts]


def _one_line(text: str) -> str:
    return printable(text.replace("\n", " "))


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, 96, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
