"""The findings of a scan, merged by cause. Memory grows with the bad samples only."""

from dataclasses import dataclass, field, replace
from typing import Any

from .failure import Failure
from .finding import Describe, Finding, described
from .loading import distinct


@dataclass(slots=True)
class _Group:
    first: Finding
    samples: list[Any] = field(default_factory=list)
    positions: list[tuple[int, int]] = field(default_factory=list)
    batch: list[Any] = field(default_factory=list)


class Tally:
    def __init__(self) -> None:
        self._groups: dict[tuple[Any, ...], _Group] = {}
        self._named: set[str] = set()
        self.count = 0

    def has(self, sample: Any) -> bool:
        return repr(distinct([sample])[0]) in self._named

    def add_fault(self, key: Any, failure: Failure) -> None:
        samples = distinct([key])
        self.add(Finding("sample", samples, _symptom=failure.symptom, _message=failure.message))

    def add(self, finding: Finding) -> None:
        """A sample is listed once, under the first cause found for it."""
        samples = [sample for sample in finding.samples if not self.has(sample)]
        if finding.samples and not samples:
            return
        cause = finding.verdict, finding._symptom, finding._source
        group = self._groups.setdefault(cause, _Group(finding))
        group.samples += samples
        group.positions += finding.positions
        if finding.verdict in ("inconclusive", "rng") or finding.positions:
            group.batch += finding.batch
        self._named.update(map(repr, samples))
        self.count += len(samples) + len(finding.positions)

    def findings(self, describe: Describe | None) -> list[Finding]:
        return [_merged(group, describe) for group in self._groups.values()]


def _merged(group: _Group, describe: Describe | None) -> Finding:
    samples = distinct(group.samples)
    return replace(
        group.first,
        samples=samples,
        descriptions=described(samples, describe),
        positions=tuple(group.positions),
        batch=distinct(group.batch),
        _reason="" if samples else group.first._reason,
    )
