"""What was logged for one run, whatever the format."""

import io
from dataclasses import dataclass, field
from typing import IO

from ..._counts import Counts
from .series import Series

#: The tag of a file's only series when the file gives it no name. It is always watched.
UNNAMED = "(values)"


@dataclass(slots=True)
class Run:
    name: str
    spool: IO[bytes] = field(default_factory=io.BytesIO)
    #: In the order in which the tags were first logged.
    series: dict[str, Series] = field(default_factory=dict)
    #: Tags of which a checkpoint kept counts, but no values.
    counts: dict[str, Counts] = field(default_factory=dict)
    #: What the user should know about the files, and about how they were read.
    notes: list[str] = field(default_factory=list)

    def series_for(self, tag: str) -> Series:
        if tag not in self.series:
            self.series[tag] = Series(self.spool)
        return self.series[tag]

    def tags(self) -> list[str]:
        """Those that have, or had, numbers to judge."""
        return [*(tag for tag, it in self.series.items() if it.is_scalar and it), *self.counts]
