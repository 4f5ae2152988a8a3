"""`trainhealth report --follow`: look again and again, and tell what is new."""

import time

from .._alerts.alert import AlertKind, Sink, signed_alert
from .._watch.judge import Verdict
from .diagnosis import Diagnosis
from .prose import describe, describe_alert, resume_advice
from .report import Examiner, Report, present
from .schema import to_json
from .survey import Problem
from .terminal import complain, show

_POLL_SECONDS = 1.0
#: Each look judges the runs from their start. Rest this many times as long as that took.
_REST = 4


def follow(examiner: Examiner, sink: Sink | None, *, as_json: bool) -> int:
    """Go on until every watched run is dead, or the user interrupts. Returns the exit status."""
    teller = _Teller(sink, as_json)
    report = examiner.examine()
    try:
        teller.tell_first(report)
        rest = _POLL_SECONDS
        while not _all_dead(report):
            time.sleep(rest)
            start = time.monotonic()
            if (latest := examiner.examine()) is not report:
                teller.tell_news(report := latest)
            rest = max(_POLL_SECONDS, _REST * (time.monotonic() - start))
    except KeyboardInterrupt:
        pass
    return report.status


def _all_dead(report: Report) -> bool:
    healths = {diagnosis.health for diagnosis in report.diagnoses} - {"unwatched"}
    return report.is_complete and healths == {"dead"}


class _Teller:
    """Remembers the last report, so that nothing is told twice."""

    def __init__(self, sink: Sink | None, as_json: bool) -> None:
        self._sink = sink
        self._as_json = as_json
        self._told: dict[str, set[tuple[str, str, int]]] = {}
        self._healths: dict[str, str] = {}
        self._problems: set[Problem] = set()

    def tell_first(self, report: Report) -> None:
        """Of what happened before the command started, the sink hears only of a failure."""
        if self._as_json:
            show(to_json(report.diagnoses, report.problems, indent=None))
        else:
            present(report, as_json=False)
        self._problems = set(report.problems)
        for diagnosis in report.diagnoses:
            self._new_alerts(diagnosis)
            self._healths[diagnosis.name] = diagnosis.health
            if diagnosis.failed:
                self._send(diagnosis, _failure(diagnosis))
        if not _all_dead(report):
            complain("following; press Ctrl-C to stop")

    def tell_news(self, report: Report) -> None:
        is_news = False
        for diagnosis in report.diagnoses:
            has_turned = self._healths.get(diagnosis.name) != diagnosis.health
            self._healths[diagnosis.name] = diagnosis.health
            alerts = self._new_alerts(diagnosis)
            is_news |= has_turned or bool(alerts)
            for alert in alerts:
                self._show(describe_alert(diagnosis.name, alert))
            if has_turned and diagnosis.health == "dead":
                # The whole story takes the place of the bare alert on the streak.
                failure = _failure(diagnosis)
                alerts = [it for it in alerts if (it.kind, it.tag) != ("stopped", failure.tag)]
                alerts.append(failure)
            for alert in alerts:
                self._send(diagnosis, alert)
            if has_turned and diagnosis.failed:
                self._show(f"\n{describe(diagnosis)}\n")
        for problem in set(report.problems) - self._problems:
            complain(f"cannot read {problem.path}: {problem.message}")
        self._problems = set(report.problems)
        if self._as_json and is_news:
            show(to_json(report.diagnoses, report.problems, indent=None))

    def _new_alerts(self, diagnosis: Diagnosis) -> list[Verdict]:
        alerts = {(it.kind, it.tag, it.step): it for it in diagnosis.alerts}
        told = self._told.get(diagnosis.name, set())
        self._told[diagnosis.name] = set(alerts)
        return [it for key, it in alerts.items() if key not in told]

    def _show(self, text: str) -> None:
        if not self._as_json:
            show(text)

    def _send(self, diagnosis: Diagnosis, alert: Verdict) -> None:
        if self._sink:
            step = alert.step_for(alert.kind)
            self._sink(signed_alert(alert.kind, alert.tag, step, alert.message, diagnosis.name))


def _failure(diagnosis: Diagnosis) -> Verdict:
    tag, onset = diagnosis.tag, diagnosis.onset
    assert onset is not None
    message = f"{diagnosis.reason}\n{resume_advice(diagnosis)}".rstrip()
    kind: AlertKind = "stopped" if diagnosis.health == "dead" else "divergence"
    steps = (it.step for it in diagnosis.alerts if (it.kind, it.tag) == (kind, tag))
    return Verdict(kind, tag, onset, max(steps, default=onset), message)
