"""Warnings about bad values: enough to act on, and few however many values are bad.

A *round* is the bad values of one step. Lines are queued here and logged by `flush`, outside the
recorder's lock, since a logging handler may itself write to TensorBoard.
"""

from collections import deque
from collections.abc import Mapping

from .._counts import KINDS, Kind
from .._events.sanitize import ValueCounts
from .._log import log
from .._text import counted, quoted, span
from .counters import TagCounter

_TAGS_PER_ROUND = 3
#: New tags are named in this many rounds, and after that in rounds 32, 64, 128 and so on.
_UNLIMITED_ROUNDS = 16
_TAGS_IN_SUMMARY = 10


class BadValueLog:
    """Queues warnings about bad values, less and less often. `flush` logs them."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque()
        self._named: set[tuple[str, bool]] = set()
        self._warned_topics: set[str] = set()
        self._since_summary: dict[str, TagCounter] = {}
        self._step: int | None = None
        self._round: set[str] = set()
        self._new_in_round = 0
        self._rounds_with_new_tags = 0
        self._bad_rounds = 0
        self._round_is_bad = False
        self._reminder_at = 10

    def flush(self) -> None:
        while self.lines:
            try:
                line = self.lines.popleft()
            except IndexError:  # another thread got there first
                return
            log.warning("%s", line)

    def once(self, topic: str, line: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self.lines.append(line)

    def bad(
        self, counter: TagCounter, value_counts: ValueCounts, step: int | None, refusal: str | None
    ) -> None:
        """Note a value that `counter` has just counted. `refusal` explains an unusable one."""
        if step != self._step or counter.tag in self._round:
            self._step, self._round, self._new_in_round = step, set(), 0
            self._round_is_bad = False
        self._round.add(counter.tag)
        self._since_summary[counter.tag] = counter
        unusable = "invalid" in value_counts.bad
        if (counter.tag, unusable) not in self._named:
            self._named.add((counter.tag, unusable))
            if line := refusal if unusable else _first_line(counter.tag, value_counts, step):
                self._announce(line)
        if not unusable and not self._round_is_bad:
            self._round_is_bad = True
            self._remind(counter)

    def _announce(self, line: str) -> None:
        self._new_in_round += 1
        self._rounds_with_new_tags += self._new_in_round == 1
        rounds = self._rounds_with_new_tags
        if rounds > _UNLIMITED_ROUNDS and rounds.bit_count() > 1:
            return
        if self._new_in_round <= _TAGS_PER_ROUND:
            self.lines.append(line)
        elif self._new_in_round == _TAGS_PER_ROUND + 1:
            self.lines.append(f"More tags went bad at step {self._step}: see writer.counts().")

    def _remind(self, counter: TagCounter) -> None:
        self._bad_rounds += 1
        if self._bad_rounds == self._reminder_at:
            self._reminder_at *= 10
            self.lines.append(
                f"{self._bad_rounds:,} steps have had bad values, now {quoted(counter.tag)} at "
                f"step {self._step} ({_listed(counter.bad)} so far)."
            )

    def summarize(self) -> None:
        """Queue a summary of the tags that have had bad values since the last summary."""
        by_tag, self._since_summary = list(self._since_summary.values()), {}
        if not by_tag:
            return
        lines = [f"Bad values were logged under {counted(len(by_tag), 'tag')}:"]
        lines += map(_summary_line, by_tag[:_TAGS_IN_SUMMARY])
        if len(by_tag) > _TAGS_IN_SUMMARY:
            lines.append(f"  and {len(by_tag) - _TAGS_IN_SUMMARY:,} more: see writer.counts()")
        self.lines.append("\n".join(lines))


def _listed(bad: Mapping[Kind, int]) -> str:
    return ", ".join(f"{count:,} {KINDS[kind]}" for kind, count in bad.items())


def _first_line(tag: str, value_counts: ValueCounts, step: int | None) -> str:
    if value_counts.total == 1:
        what = f"was {KINDS[next(iter(value_counts.bad))]}"
    else:
        what = f"had {_listed(value_counts.bad)} among {value_counts.total:,} elements"
    return f"{quoted(tag)} {what} at step {step}. Bad values are counted under nonfinite/."


def _summary_line(counter: TagCounter) -> str:
    first, last = counter.first_step, counter.last_step
    line = f"  {quoted(counter.tag)}: {_listed(counter.bad)} of {counter.total:,}"
    return line if first is None or last is None else f"{line}, {span(first, last)}"
