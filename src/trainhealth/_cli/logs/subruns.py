"""Joining the directories that `add_scalars` makes to the run that they belong to.

`add_scalars(main_tag, {key: value})` writes the tag `main_tag` into a directory for each key. The
watchdog and the counters know the value as `main_tag/key`, and so does the report.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import PurePath

from ..files import natural_order
from .events import EventLog
from .run import Run
from .series import Point, Series, is_bad


def joined(logs: dict[str, EventLog]) -> list[Run]:
    """The runs in some directories, parents first. The logs stay as they are."""
    runs: dict[PurePath, Run] = {}
    for directory in sorted(logs, key=lambda it: list(map(natural_order, PurePath(it).parts))):
        path, log = PurePath(directory), logs[directory]
        for parent in filter(runs.__contains__, path.parents):
            if names := _full_names(log.run, path.relative_to(parent).as_posix()):
                _adopt(runs[parent], log, names)
                break
        else:
            runs[path] = replace(log.run, series=dict(log.run.series), notes=log.notes())
    return list(runs.values())


def _full_names(run: Run, directory: str) -> dict[str, str]:
    """`main_tag/key` for each tag, if the name of the directory follows from all of them."""
    names = {}
    for tag in run.series:
        # The first is torch's layout and ours, the second tensorboardX's.
        if not directory.startswith((tag.replace("/", "_") + "_", tag + "/")):
            return {}
        names[tag] = f"{tag}/{directory[len(tag) + 1 :]}"
    return names


def _adopt(parent: Run, log: EventLog, names: dict[str, str]) -> None:
    parent.notes += log.notes()
    for tag, name in names.items():
        values = log.run.series[tag]
        if counted := parent.series.get(name):
            resumed = log.file_count > 1 or values.resumed_at is not None
            values = Series.of(_merged(values, counted, resumed), parent.spool)
        parent.series[name] = values


def _merged(values: Series, counted: Series, resumed: bool) -> Iterator[Point]:
    """The values of a sub-run, and those of which only its parent's counters tell."""
    labelled = heapq.merge(
        ((step, False, value) for step, value in values),
        ((step, True, value) for step, value in counted),
        key=itemgetter(0),
    )
    for step, points in groupby(labelled, itemgetter(0)):
        marks, has_good = [], False
        for _, is_counted, value in points:
            if not is_counted and is_bad(value):
                marks.append(value)
            elif not is_counted:
                has_good = True
                yield step, value
            elif not (resumed and has_good):  # or else the step was done again, and went well
                del marks[-1:]
                yield step, value
        yield from ((step, mark) for mark in marks)
