"""What becomes of findings: they are kept, saved and announced. Nothing here raises."""

import posixpath
from dataclasses import replace
from typing import Any

from .._alerts.dispatch import AlertDispatcher
from .._diagnose.budget import DiagnosedFailure
from .._diagnose.finding import Finding, cause_of, save_finding
from .._log import log
from .._model.context import ForwardContext
from .._rules.detection import Detection
from .._values.tensors import explain
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of

_MAX_KEPT = 1000
_MAX_SAVED = 10


class FindingLog:
    """Keeps, saves and announces findings. By default they are saved beside the writer's files."""

    def __init__(
        self,
        writer: SummaryWriter | None,
        watchdog: Watchdog | None,
        tag: str,
        directory: str | None = None,
    ) -> None:
        self.findings: list[Finding] = []
        self.directory: str | None = None
        if writer is not None and writer.write_to_disk:
            self.directory = directory or posixpath.join(link_of(writer).run, "findings")
        self._watchdog = watchdog
        self._tag = tag
        self._dispatcher = core_of(watchdog).dispatcher if watchdog else AlertDispatcher(None, None)
        if writer is not None and watchdog is None:
            self._dispatcher.attach(link_of(writer))
        self._saved = 0
        self._passed_over = 0

    def _is_news(self, finding: Finding) -> bool:
        """Not a known cause, nor the same failure as a step ago with nothing more to tell."""
        if self.findings and finding.verdict == "inconclusive":
            last = self.findings[-1]
            is_next = last.step is not None and finding.step == last.step + 1
            if is_next and (last.module, last.op) == (finding.module, finding.op):
                return False
        return all(cause_of(finding) != cause_of(earlier) for earlier in self.findings)

    def save(
        self,
        diagnosis: DiagnosedFailure,
        batch: Any,
        context: ForwardContext | None,
        directory: str | None,
    ) -> DiagnosedFailure:
        finding = diagnosis.finding
        is_wanted = diagnosis.was_investigated and self._is_news(finding)
        if directory is None or self._saved >= _MAX_SAVED or not is_wanted:
            return diagnosis
        self._saved += 1
        name = f"step-{finding.step}-rank-{finding.rank or 0}-{self._saved}.pt"
        path = posixpath.join(directory, name)
        try:
            save_finding(path, finding, batch, context)
        except Exception as error:
            log.warning(
                "The finding of step %s was not saved, because %s.", finding.step, explain(error)
            )
            return diagnosis
        return DiagnosedFailure(replace(finding, path=path))

    def record(self, diagnosis: DiagnosedFailure, *, to_sinks: bool = True) -> None:
        """Keep a finding, and announce it unless the same cause has been announced before."""
        finding = diagnosis.finding
        if not diagnosis.was_investigated:
            self._pass_over(finding.step)
            return
        if self._is_news(finding):
            self._announce(finding, to_sinks)
        self.findings.append(finding)
        del self.findings[_MAX_KEPT // 2 : -_MAX_KEPT // 2]  # the first ones explain the most

    def _pass_over(self, step: int | None) -> None:
        self._passed_over += 1
        if self._passed_over.bit_count() == 1:
            log.warning(
                "Step %s failed, and was not investigated for lack of budget (%d so far). "
                "trainhealth.scan lists all bad samples.",
                step,
                self._passed_over,
            )

    def _announce(self, finding: Finding, to_sinks: bool) -> None:
        step, text = finding.step or 0, str(finding)
        if self._watchdog is not None:
            core_of(self._watchdog).record(Detection("finding", self._tag, step, step, text))
        self._dispatcher.announce("finding", self._tag, step, text, to_sinks=to_sinks)
        # Not `flush`, which would wait for the webhooks and hurry them past their rate limit.
        for writer in self._dispatcher.writers():
            writer.persist()
