"""What happens to findings: they are kept, saved, logged and alerted.

Nothing here raises. A run that is already in trouble must not be stopped by its own bookkeeping.
"""

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._log import log
from .._values.tensors import explain
from .._watch.herald import Herald
from .._watch.watchdog import Watchdog
from .._wrappers import Wrappers
from .._writer.writer import SummaryWriter
from . import saved
from .conditions import Conditions
from .detective import was_passed_over
from .finding import Finding

#: Not "loss": the user may give the watchdog that tag too, and a step would count twice in it.
TAG = "guard/loss"

_MAX_KEPT = 1000
_MAX_SAVED = 10


class Casebook:
    def __init__(self, writer: SummaryWriter | None, watchdog: Watchdog | None) -> None:
        self.findings: list[Finding] = []
        self._writer = writer
        self._watchdog = watchdog
        # So that the writer also gets the watchdog's alerts, and its reason for stopping.
        self._herald = Herald(None, None) if watchdog is None else watchdog._herald
        if writer is not None and writer._feed not in self._herald.feeders():
            self._herald.attach(writer._feed)
        self._saved = 0
        self._passed_over = 0

    @property
    def directory(self) -> str | None:
        writer = self._writer
        return writer._feed.run if writer is not None and writer.write_to_disk else None

    def _is_news(self, finding: Finding) -> bool:
        return all(_cause(finding) != _cause(earlier) for earlier in self.findings)

    def save(
        self, finding: Finding, batch: Any, conditions: Conditions | None, directory: str | None
    ) -> Finding:
        is_wanted = self._is_news(finding) and not was_passed_over(finding)
        if directory is None or self._saved >= _MAX_SAVED or not is_wanted:
            return finding
        self._saved += 1
        name = f"step-{finding.step}-rank-{finding.rank or 0}-{self._saved}.pt"
        path = posixpath.join(directory, "findings", name)
        try:
            saved.write(path, finding, batch, conditions)
        except Exception as error:
            log.warning(
                "The finding of step %s was not saved, because %s.", finding.step, explain(error)
            )
            return finding
        return replace(finding, path=path)

    def record(self, finding: Finding, *, to_sinks: bool = True) -> None:
        """Keep a finding, and announce it unless the same cause has been announced before."""
        if was_passed_over(finding):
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
        self._herald.announce("finding", TAG, step, text, to_sinks=to_sinks)
        self._herald.last_words()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """A `loss_fn` may log its parts, and replays must reach neither charts nor watchdog."""
        methods: list[tuple[object, str]] = [
            (self._writer, name) for name in dir(self._writer) if name.startswith("add_")
        ]
        if self._watchdog is not None:
            methods.append((self._watchdog, "update"))
        wrappers = Wrappers()
        try:
            for owner, name in methods:
                if name not in vars(owner):
                    wrappers.replace(owner, name, lambda *args, **kwargs: None)
            yield
        finally:
            wrappers.remove()


def _cause(finding: Finding) -> tuple[Any, ...]:
    """Equal for two findings of which the second tells nothing new."""
    suspects = finding.batch if finding.verdict == "inconclusive" else finding.samples
    return (
        finding.verdict,
        finding._symptom,
        finding.module,
        finding.op,
        suspects,
        finding.positions,
    )
