"""`trainhealth report`: read the logs once or follow them, and choose the exit status."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

from .._alerts.alert import AlertKind, Sink, signed_alert
from .._globs import Globs
from .._logs.discover import FoundLogs, LogFinder, Problem
from .._logs.files import ScratchError, explain
from .._report.as_html import save_html
from .._report.as_json import to_json
from .._report.as_text import describe, describe_alert, describe_all, resume_advice
from .._report.diagnosis import Diagnosis, Overrides, diagnose
from .._report.terminal import complain, progress_bar, show
from .._rules.analyzer import Health
from .._rules.detection import Detection
from .._rules.roles import DEFAULT_TAGS
from .._rules.wording import alert_text

_POLL_SECONDS = 1.0
#: Each look judges the runs from their start. Rest this many times as long as that took.
_REST = 4
_KIND_OF_CAUSE: dict[object, AlertKind] = {"reward": "collapse", "crash": "crash", "hang": "hang"}


@dataclass(frozen=True, slots=True)
class Report:
    logs: FoundLogs
    #: One for each of their runs.
    diagnoses: list[Diagnosis]

    @property
    def status(self) -> int:
        """The exit status. 0 needs a run that was read and judged, so a wrong path cannot pass."""
        if any(diagnosis.failed for diagnosis in self.diagnoses):
            return 1
        may_hide_values = any(problem.may_hide_values for problem in self.logs.problems)
        is_read = self.logs.is_complete and not may_hide_values
        return 0 if is_read and any(run.curves for run in self.diagnoses) else 2

    @property
    def is_final(self) -> bool:
        """Whether the input has ended, or all watched runs are dead for good."""
        healths = {diagnosis.health for diagnosis in self.diagnoses} - {"unwatched"}
        # Training may outlive a traceback or a hang, or be restarted.
        may_go_on = any(run.summary.cause in ("crash", "hang") for run in self.diagnoses)
        all_dead = self.logs.is_complete and healths == {"dead"} and not may_go_on
        return all_dead or self.logs.has_ended


def reports_on(
    paths: Sequence[str], overrides: Overrides, *, growing: bool, html: str | None
) -> Generator[Report, None, None]:
    """The current report, whenever one is asked for. It keeps the page at `html` up to date.

    A report is the same object as the last one if no file has changed.
    """
    watched = Globs(overrides.tags or DEFAULT_TAGS, "--tags")
    with contextlib.closing(LogFinder(paths, watched, growing=growing)) as finder:
        while True:
            if logs := finder.look(progress_bar):
                total = sum(map(overrides.count_judged_values, logs.runs))
                with progress_bar(total, "Judging", " values") as progress:
                    report = Report(logs, [diagnose(run, overrides, progress) for run in logs.runs])
                if html:
                    save_html(report.diagnoses, logs.problems, html)
            yield report


def present(report: Report, *, as_json: bool) -> None:
    if as_json:
        show(to_json(report.diagnoses, report.logs.problems, indent=2))
    elif report.diagnoses:
        show(describe_all(report.diagnoses))
    for problem in report.logs.problems:
        complain(f"cannot read {problem.path}: {problem.message}")
    if report.diagnoses and not any(run.curves or run.ending for run in report.diagnoses):
        complain("no tag was watched, so there is no verdict: see --tags")


def follow(
    reports: Iterator[Report], sink: Sink | None, *, as_json: bool, max_silence: float | None
) -> int:
    """Go on until the report is final or the user interrupts, and return the exit status."""
    notifier = _Notifier(sink, as_json)
    report = next(reports)
    try:
        notifier.tell_first(report)
        rest = _POLL_SECONDS
        while not report.is_final:
            if max_silence:
                notifier.tell_silence(report, max_silence)
            time.sleep(rest)
            start = time.monotonic()
            if (latest := next(reports)) is not report:
                notifier.tell_news(report := latest)
            rest = max(_POLL_SECONDS, _REST * (time.monotonic() - start))
    except KeyboardInterrupt:
        pass
    except (ScratchError, MemoryError) as error:
        notifier.tell_lost({diagnosis.name: explain(error) for diagnosis in report.diagnoses})
        raise
    return report.status


@dataclass(slots=True)
class _FollowedRun:
    """What the last report said of a run."""

    health: Health | None = None
    alerts: set[tuple[str, str, int]] = field(default_factory=set)
    #: The number of its values and its last step, which change while it logs.
    size: int = -1
    last_step: int = 0
    #: When they last changed. Infinity once the silence has been reported.
    changed_at: float = 0.0

    @property
    def is_watched(self) -> bool:
        return self.health not in ("dead", "unwatched")

    def update(self, diagnosis: Diagnosis) -> list[Detection]:
        """Take a newer diagnosis, and return its alerts that are new."""
        size = sum(map(len, diagnosis.series.values()))
        last_step = max((series.last_step for series in diagnosis.series.values()), default=0)
        if (size, last_step) != (self.size, self.last_step):
            self.size, self.last_step, self.changed_at = size, last_step, time.monotonic()
        alerts = {(alert.kind, alert.tag, alert.step): alert for alert in diagnosis.alerts}
        known, self.alerts, self.health = self.alerts, set(alerts), diagnosis.health
        return [alert for key, alert in alerts.items() if key not in known]


class _Notifier:
    """Prints and posts what is new since the last report."""

    def __init__(self, sink: Sink | None, as_json: bool) -> None:
        self._sink = sink
        self._as_json = as_json
        self._runs: defaultdict[str, _FollowedRun] = defaultdict(_FollowedRun)
        self._problems: set[Problem] = set()

    def tell_first(self, report: Report) -> None:
        """Print the first report. Of earlier trouble, only a standing failure is posted."""
        if self._as_json:
            show(to_json(report.diagnoses, report.logs.problems, indent=None))
        else:
            present(report, as_json=False)
        self._problems = set(report.logs.problems)
        for diagnosis in report.diagnoses:
            self._runs[diagnosis.name].update(diagnosis)
            if diagnosis.failed:
                self._post(diagnosis.name, _failure(diagnosis))
        if not report.is_final:
            complain("following; press Ctrl-C to stop")

    def tell_news(self, report: Report) -> None:
        logs = report.logs
        is_news = bool(logs.lost) or logs.has_ended
        self.tell_lost(logs.lost)
        for diagnosis in report.diagnoses:
            run = self._runs[diagnosis.name]
            has_turned = run.health != diagnosis.health
            alerts = run.update(diagnosis)
            is_news |= has_turned or bool(alerts)
            for alert in alerts:
                self._show(describe_alert(diagnosis.name, alert))
            if has_turned and diagnosis.health == "dead":
                # The whole story takes the place of the bare alert on the streak.
                failure = _failure(diagnosis)
                alerts = [
                    alert for alert in alerts if (alert.kind, alert.tag) != ("stopped", failure.tag)
                ]
                alerts.append(failure)
            for alert in alerts:
                self._post(diagnosis.name, alert)
            if (has_turned and diagnosis.failed) or logs.has_ended:
                self._show(f"\n{describe(diagnosis)}\n")
        for problem in set(logs.problems) - self._problems:
            complain(f"cannot read {problem.path}: {problem.message}")
        self._problems = set(logs.problems)
        if self._as_json and is_news:
            show(to_json(report.diagnoses, logs.problems, indent=None))

    def tell_lost(self, causes: dict[str, str]) -> None:
        for name, cause in causes.items():
            if self._runs[name].is_watched:
                text = f"The run can no longer be read, so nothing watches it: {cause}"
                self._tell_about_log("unreadable", name, text.removesuffix(".") + ".")

    def tell_silence(self, report: Report, max_silence: float) -> None:
        now = time.monotonic()
        for diagnosis in report.diagnoses:
            run = self._runs[diagnosis.name]
            if run.is_watched and (seconds := now - run.changed_at) >= max_silence:
                run.changed_at = math.inf
                text = (
                    f"Nothing has been logged for {seconds:,.0f} s, since step {run.last_step}. "
                    "The job has finished, hangs or was killed."
                )
                self._tell_about_log("silent", diagnosis.name, text)

    def _tell_about_log(self, kind: AlertKind, name: str, text: str) -> None:
        complain(f"{name}: {text}")
        if self._sink:
            self._sink(signed_alert(kind, "", self._runs[name].last_step, text, name))

    def _show(self, text: str) -> None:
        if not self._as_json:
            show(text)

    def _post(self, name: str, alert: Detection) -> None:
        if self._sink:
            step = alert.step_for(alert.kind)
            self._sink(signed_alert(alert.kind, alert.tag, step, alert_text(alert), name))


def _failure(diagnosis: Diagnosis) -> Detection:
    tag, onset = diagnosis.summary.tag, diagnosis.summary.onset
    assert onset is not None
    message = f"{diagnosis.reason}\n{resume_advice(diagnosis)}".rstrip()
    kind: AlertKind = "stopped" if diagnosis.health == "dead" else "divergence"
    kind = _KIND_OF_CAUSE.get(diagnosis.summary.cause, kind)
    steps = (alert.step for alert in diagnosis.alerts if (alert.kind, alert.tag) == (kind, tag))
    return Detection(kind, tag, onset, max(steps, default=onset), message)
