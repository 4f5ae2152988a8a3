"""`trainhealth report`: look once, say what was found, and choose the exit status."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._globs import Globs
from .curves import Rules
from .diagnosis import Diagnosis, diagnose, watched_tags
from .prose import describe_all
from .schema import to_json
from .survey import Problem, Survey
from .terminal import complain, progress_bar, show

_SPOOL_IN_MEMORY_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Report:
    diagnoses: list[Diagnosis]
    problems: list[Problem]
    #: Whether each path that the user gave led to a run.
    is_complete: bool

    @property
    def status(self) -> int:
        """0 is only for runs that were read and judged: a script must not pass on a wrong path."""
        if any(diagnosis.failed for diagnosis in self.diagnoses):
            return 1
        return 0 if self.is_complete and any(it.curves for it in self.diagnoses) else 2


class Examiner:
    def __init__(self, survey: Survey, watched: Globs, rules: Rules) -> None:
        self._survey = survey
        self._watched = watched
        self._rules = rules
        self._report = Report([], [], is_complete=False)

    def examine(self) -> Report:
        """The very same report as the last time, if no file has changed."""
        if sighting := self._survey.look():
            total = sum(
                len(run.series.get(tag, ()))
                for run in sighting.runs
                for tag in watched_tags(run, self._watched)
            )
            with progress_bar(total, "Judging", " values") as progress:
                found = [diagnose(it, self._watched, self._rules, progress) for it in sighting.runs]
            self._report = Report(found, sighting.problems, is_complete=not sighting.barren)
        return self._report


@contextlib.contextmanager
def examining(
    paths: Sequence[str], watched: Globs, rules: Rules, *, growing: bool
) -> Iterator[Examiner]:
    with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY_BYTES) as spool:
        yield Examiner(Survey(paths, watched, spool, growing=growing), watched, rules)


def present(report: Report, *, as_json: bool) -> None:
    if as_json:
        show(to_json(report.diagnoses, report.problems, indent=2))
    elif report.diagnoses:
        show(describe_all(report.diagnoses))
    for problem in report.problems:
        complain(f"cannot read {problem.path}: {problem.message}")
    if report.diagnoses and not any(diagnosis.curves for diagnosis in report.diagnoses):
        complain("no tag was watched, so there is no verdict: see --tags")
