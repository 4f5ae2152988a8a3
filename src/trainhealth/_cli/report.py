"""`trainhealth report`: read the logs once or follow them, and choose the exit status."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .._alerts.alert import AlertKind, Sink, signed_alert
from .._globs import Globs
from .._logs.discover import LogFinder, Problem
from .._logs.files import ScratchError, explain
from .._logs.series import Run
from .._report.as_html import save_html
from .._report.as_json import to_json
from .._report.as_text import describe, describe_alert, describe_all, resume_advice
from .._report.diagnosis import Diagnosis, Overrides, diagnose
from .._report.terminal import complain, progress_bar, show
from .._rules.detection import Detection
from .._rules.roles import DEFAULT_TAGS
from .._rules.wording import alert_text

_POLL_SECONDS = 1.0
#: Each look judges the runs from their start. Rest this many times as long as that took.
_REST = 4
_KIND_OF_CAUSE: dict[object, AlertKind] = {"reward": "collapse", "crash": "crash", "hang": "hang"}


@dataclass(frozen=True, slots=True)
class Report:
    diagnoses: list[Diagnosis]
    problems: list[Problem]
    #: Whether each path that the user gave led to a run.
    is_complete: bool
    #: The runs that can no longer be read, with the cause.
    lost: dict[str, str] = field(default_factory=dict)
    #: How many values each run has, and its last step. They change while it logs.
    extents: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: Whether no more can come.
    has_ended: bool = False

    @property
    def status(self) -> int:
        """The exit status. 0 needs a run that was read and judged, so a wrong path cannot pass."""
        if any(diagnosis.failed for diagnosis in self.diagnoses):
            return 1
        is_read = self.is_complete and not any(problem.may_hide_values for problem in self.problems)
        return 0 if is_read and any(run.curves for run in self.diagnoses) else 2


class Reporter:
    """Makes a report whenever the logs have changed, and keeps the page at `html` up to date."""

    def __init__(self, finder: LogFinder, overrides: Overrides, html: str | None) -> None:
        self._html = html
        self._finder = finder
        self._overrides = overrides
        self._report = Report([], [], is_complete=False)

    def report(self) -> Report:
        """The current report. It is the same object as last time if no file has changed."""
        if logs := self._finder.look(progress_bar):
            total = sum(map(self._count_watched_values, logs.runs))
            with progress_bar(total, "Judging", " values") as progress:
                found = [diagnose(run, self._overrides, progress) for run in logs.runs]
            extents = {run.name: _extent(run) for run in logs.runs}
            self._report = Report(
                found, logs.problems, logs.is_complete, logs.lost, extents, logs.has_ended
            )
            if self._html:
                save_html(found, logs.problems, self._html)
        return self._report

    def _count_watched_values(self, run: Run) -> int:
        series = run.as_judged()
        return sum(len(series.get(tag, ())) for tag in self._overrides.watched_tags(run))


def _extent(run: Run) -> tuple[int, int]:
    return sum(map(len, run.as_judged().values())), max(run.ends().values(), default=0)


@contextlib.contextmanager
def reporting(
    paths: Sequence[str], overrides: Overrides, *, growing: bool, html: str | None = None
) -> Iterator[Reporter]:
    watched = Globs(overrides.tags or DEFAULT_TAGS, "--tags")
    with contextlib.closing(LogFinder(paths, watched, growing=growing)) as finder:
        yield Reporter(finder, overrides, html)


def present(report: Report, *, as_json: bool) -> None:
    if as_json:
        show(to_json(report.diagnoses, report.problems, indent=2))
    elif report.diagnoses:
        show(describe_all(report.diagnoses))
    for problem in report.problems:
        complain(f"cannot read {problem.path}: {problem.message}")
    if report.diagnoses and not any(each.curves or each.ending for each in report.diagnoses):
        complain("no tag was watched, so there is no verdict: see --tags")


def follow(
    reporter: Reporter, sink: Sink | None, *, as_json: bool, max_silence: float | None
) -> int:
    """Go on until all watched runs are dead, the input ends or the user interrupts.

    Returns the exit status.
    """
    notifier = _Notifier(sink, as_json)
    report = reporter.report()
    try:
        notifier.tell_first(report)
        rest = _POLL_SECONDS
        while not (_all_dead(report) or report.has_ended):
            if max_silence:
                notifier.tell_silence(report, max_silence)
            time.sleep(rest)
            start = time.monotonic()
            if (latest := reporter.report()) is not report:
                notifier.tell_news(report := latest)
            rest = max(_POLL_SECONDS, _REST * (time.monotonic() - start))
    except KeyboardInterrupt:
        pass
    except (ScratchError, MemoryError) as error:
        notifier.tell_lost({diagnosis.name: explain(error) for diagnosis in report.diagnoses})
        raise
    return report.status


def _all_dead(report: Report) -> bool:
    healths = {diagnosis.health for diagnosis in report.diagnoses} - {"unwatched"}
    # Training may outlive a traceback or a hang, or be restarted.
    may_go_on = any(each.summary.cause in ("crash", "hang") for each in report.diagnoses)
    return report.is_complete and healths == {"dead"} and not may_go_on


class _Notifier:
    """Prints and posts what is new since the last report."""

    def __init__(self, sink: Sink | None, as_json: bool) -> None:
        self._sink = sink
        self._as_json = as_json
        self._told: dict[str, set[tuple[str, str, int]]] = {}
        self._healths: dict[str, str] = {}
        self._problems: set[Problem] = set()
        self._extents: dict[str, tuple[int, int]] = {}
        #: Each run's extent, and when it was first seen. Infinity once its silence has been told.
        self._heard: dict[str, tuple[tuple[int, int], float]] = {}

    def tell_first(self, report: Report) -> None:
        """Print the first report. Of earlier trouble, only a standing failure is posted."""
        if self._as_json:
            show(to_json(report.diagnoses, report.problems, indent=None))
        else:
            present(report, as_json=False)
        self._problems, self._extents = set(report.problems), dict(report.extents)
        for diagnosis in report.diagnoses:
            self._new_alerts(diagnosis)
            self._healths[diagnosis.name] = diagnosis.health
            if diagnosis.failed:
                self._send(diagnosis, _failure(diagnosis))
        if not (_all_dead(report) or report.has_ended):
            complain("following; press Ctrl-C to stop")

    def tell_news(self, report: Report) -> None:
        is_news = bool(report.lost) or report.has_ended
        self.tell_lost(report.lost)
        self._extents |= report.extents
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
                alerts = [
                    alert for alert in alerts if (alert.kind, alert.tag) != ("stopped", failure.tag)
                ]
                alerts.append(failure)
            for alert in alerts:
                self._send(diagnosis, alert)
            if (has_turned and diagnosis.failed) or report.has_ended:
                self._show(f"\n{describe(diagnosis)}\n")
        for problem in set(report.problems) - self._problems:
            complain(f"cannot read {problem.path}: {problem.message}")
        self._problems = set(report.problems)
        if self._as_json and is_news:
            show(to_json(report.diagnoses, report.problems, indent=None))

    def tell_lost(self, causes: dict[str, str]) -> None:
        for name, cause in causes.items():
            if self._healths.get(name) not in ("dead", "unwatched"):
                text = f"The run can no longer be read, so nothing watches it: {cause}"
                self._tell_about_log("unreadable", name, text.removesuffix(".") + ".")

    def tell_silence(self, report: Report, max_silence: float) -> None:
        now = time.monotonic()
        for name, extent in report.extents.items():
            last_extent, since = self._heard.get(name, (None, now))
            if extent != last_extent:
                self._heard[name] = extent, now
            elif now - since >= max_silence and self._healths[name] not in ("dead", "unwatched"):
                self._heard[name] = extent, math.inf
                text = (
                    f"Nothing has been logged for {now - since:,.0f} s, since step {extent[1]}. "
                    "The job has finished, hangs or was killed."
                )
                self._tell_about_log("silent", name, text)

    def _tell_about_log(self, kind: AlertKind, name: str, text: str) -> None:
        complain(f"{name}: {text}")
        if self._sink:
            self._sink(signed_alert(kind, "", self._extents[name][1], text, name))

    def _new_alerts(self, diagnosis: Diagnosis) -> list[Detection]:
        alerts = {(alert.kind, alert.tag, alert.step): alert for alert in diagnosis.alerts}
        told = self._told.get(diagnosis.name, set())
        self._told[diagnosis.name] = set(alerts)
        return [alert for key, alert in alerts.items() if key not in told]

    def _show(self, text: str) -> None:
        if not self._as_json:
            show(text)

    def _send(self, diagnosis: Diagnosis, alert: Detection) -> None:
        if self._sink:
            step = alert.step_for(alert.kind)
            self._sink(signed_alert(alert.kind, alert.tag, step, alert_text(alert), diagnosis.name))


def _failure(diagnosis: Diagnosis) -> Detection:
    tag, onset = diagnosis.summary.tag, diagnosis.summary.onset
    assert onset is not None
    message = f"{diagnosis.reason}\n{resume_advice(diagnosis)}".rstrip()
    kind: AlertKind = "stopped" if diagnosis.health == "dead" else "divergence"
    kind = _KIND_OF_CAUSE.get(diagnosis.summary.cause, kind)
    steps = (alert.step for alert in diagnosis.alerts if (alert.kind, alert.tag) == (kind, tag))
    return Detection(kind, tag, onset, max(steps, default=onset), message)
