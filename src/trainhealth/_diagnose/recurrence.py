"""Weighing a finding that one step left in doubt against the earlier ones of the run."""

import socket
from collections.abc import Sequence
from dataclasses import replace

from .._text import printable
from .finding import Finding

#: Two failures may have something in common by accident.
_RECURRENT = 3
#: A fault of the code hits any rank. Without a replay, one rank is named at such odds against that.
_ODDS = 16


def weighed(finding: Finding, earlier: Sequence[Finding], rank_count: int) -> Finding:
    """The finding, with a verdict if the same rank, sample or operation keeps coming back."""
    if not finding._doubt:
        return finding
    alike = [each for each in (*earlier, finding) if each._doubt]
    suspects = [repr(index) for each in alike for index in each.suspects or each.samples]
    # Among many random suspects some come twice, so they must all do so on average.
    returns = len(suspects) >= 2 * len(set(suspects)) > 0
    known = [suspects.count(repr(index)) > 1 for index in finding.suspects]
    if returns and known and all(known) and not finding.op:
        reason, samples = (
            "It failed again when it came back. The loss was not replayed.",
            finding.suspects,
        )
        return replace(finding, verdict="sample", samples=samples, suspects=(), _reason=reason)
    if returns or len(alike) < _RECURRENT:
        return finding
    is_shown = finding._doubt == "passed" or rank_count ** (len(alike) - 1) >= _ODDS
    if is_shown and all(each.rank == finding.rank for each in alike):
        reason = (
            f"Rank {finding.rank} on {printable(socket.gethostname())} has had {len(alike)} "
            "failures that did not recur on replay, which is likely a hardware fault. Try another "
            "device. If it goes on there, look at compiled code and at code outside the replay."
        )
        return replace(finding, verdict="device", suspects=(), _reason=reason)
    if finding.op and sum(each.op == finding.op for each in alike) >= _RECURRENT:
        reason = "The samples differ each time and the operation does not, so fix the formula."
        return replace(finding, verdict="model", suspects=(), _reason=reason)
    return finding
