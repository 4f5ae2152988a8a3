"""Telling when several logs are of one run.

A run leaves its values in many places: event files, a CSV beside them, saved metadata, and again in
each checkpoint. Two logs are of one run if the folder of one holds the other, and they have the
same values at the same steps. What only the copy has is added to the run, so nothing goes unjudged.
Console output is a copy only if it has no value that the run lacks.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, dropwhile, islice, takewhile
from pathlib import PurePath

from .._counts import Counts
from .._globs import Globs
from .._text import listed
from .series import Run, Series, is_bad
from .table import plain_name

_CHECKPOINT_FOLDER = re.compile(r"checkpoint|ckpt|^(step|epoch|iter|best|last)", re.IGNORECASE)


class LogKind(IntEnum):
    """What a log is. A run is named after the first of these that it has."""

    EVENTS = 0
    WANDB = 1
    #: MLflow has a file for each metric.
    METRIC = 2
    #: Rows that were appended as the run went.
    ROWS = 3
    #: The history up to some step, as the Trainer or `save_metadata` saves it.
    SAVED_STATE = 4
    CONSOLE = 5


@dataclass(slots=True, eq=False)
class Log:
    """One run, as one file or one directory of event files tells it."""

    run: Run
    path: str
    source: LogKind

    @property
    def folder(self) -> PurePath:
        """The folder of the run, even for a log that lies in one of its checkpoints."""
        is_folder = self.source in (LogKind.EVENTS, LogKind.METRIC)
        folder = PurePath(self.path if is_folder else os.path.dirname(self.path))
        while self.source is LogKind.SAVED_STATE and _CHECKPOINT_FOLDER.search(folder.name):
            folder = folder.parent
        return folder

    @property
    def is_in_checkpoint(self) -> bool:
        return self.source is LogKind.SAVED_STATE and self.folder != PurePath(self.path).parent


def without_copies(logs: list[Log], watched: Globs) -> list[Log]:
    """One log for each run, in the order given. Each is completed from its copies."""
    copies: dict[Log, list[str]] = {}  # their paths, for each log that is kept
    folders = _Folders()
    for log in sorted(logs, key=_precedence):
        originals = [kept for kept in folders.near(log.folder) if _is_copy(log, kept, watched)]
        # A run that branched off from the one above it shares that one's first values.
        below = [kept for kept in originals if kept.folder.is_relative_to(log.folder)]
        originals = below or originals
        if not originals:
            copies[log] = []
            folders.add(log)
        # A resumed Trainer opens another directory of events, and its state spans them all.
        elif len(originals) == 1 and log.source is not LogKind.CONSOLE:
            _complete(originals[0], log)
        for original in originals:
            copies[original].append(log.path)
            if (ending := log.run.ending) and ending.kind != "finished":  # a console sees more
                original.run.ending = ending
    for log, paths in copies.items():
        if paths:
            log.run.notes.append(f"The same run is also in {listed(paths, 5)}.")
    return [log for log in logs if log in copies]


def _precedence(log: Log) -> tuple[int, ...]:
    """A sort key that puts originals before copies, and the latest saved state first."""
    if log.source is not LogKind.SAVED_STATE:
        return log.source, 0, 0, False
    values = sum(map(len, log.run.series.values()))
    counted = sum(counts.total for counts in log.run.counts.values())
    return log.source, -values, -counted, log.is_in_checkpoint


class _Folders:
    """Finds the logs that are in a folder, above it or below it."""

    def __init__(self) -> None:
        self._in: dict[PurePath, list[Log]] = defaultdict(list)
        self._below: dict[PurePath, list[Log]] = defaultdict(list)

    def add(self, log: Log) -> None:
        self._in[log.folder].append(log)
        for parent in log.folder.parents:
            self._below[parent].append(log)

    def near(self, folder: PurePath) -> list[Log]:
        above = (self._in[place] for place in (folder, *folder.parents))
        return [*chain.from_iterable(above), *self._below[folder]]


def _is_copy(copy: Log, original: Log, watched: Globs) -> bool:
    is_saved = copy.source is LogKind.SAVED_STATE
    has_events = original.source is LogKind.EVENTS
    if not _may_repeat(copy, original):
        return False
    tags = [tag for tag in copy.run.series if watched.match(tag)]
    if is_saved and not tags:
        return _has_counted_values(original, copy)
    names = _paired(copy.run, original.run)
    ours, theirs = copy.run.series, original.run.series
    pairs = [(ours[tag], theirs[names[tag]]) for tag in tags if tag in names]
    if not pairs:
        return False
    if copy.source is LogKind.CONSOLE:
        return _is_printed_from(*max(pairs, key=lambda pair: len(pair[0])))
    agreements = chain.from_iterable(_agreements(*pair, skip_bad=is_saved) for pair in pairs)
    if not (is_saved and has_events):
        return next(agreements, False) and all(agreements)
    # The state may be from a checkpoint that a resume has left behind.
    votes = list(agreements)
    return not votes or 2 * sum(votes) > len(votes)


def _may_repeat(copy: Log, original: Log) -> bool:
    """Whether one log can be a copy of the other. Two of one kind are two runs with one seed."""
    if copy.source is LogKind.SAVED_STATE:
        return original.source < LogKind.ROWS or original.folder == copy.folder
    # mmengine writes its rows twice.
    names = {os.path.basename(log.path) for log in (copy, original)}
    is_twin = len(names) == 2 and "scalars.json" in names and original.folder == copy.folder
    return copy.source != original.source or is_twin


def _has_counted_values(original: Log, copy: Log) -> bool:
    """Whether `original` has what a state that kept only counts has counted."""
    if original.source is LogKind.SAVED_STATE:
        return copy.is_in_checkpoint
    series = original.run.series
    shared = [tag for tag in copy.run.counts if tag in series]
    return bool(shared) and all(
        _goes_bad_at(series[tag], step)
        for tag in shared
        if (step := _first_bad_step(copy.run.counts[tag])) is not None
    )


def _first_bad_step(counts: Counts) -> int | None:
    has_bad = counts.nan or counts.posinf or counts.neginf or counts.overflow
    return counts.first_step if has_bad else None


def _goes_bad_at(series: Series, step: int) -> bool:
    there = takewhile(lambda point: point[0] == step, series.backwards(step))
    return bool(series.abandoned_bad) or any(is_bad(value) for _, value in there)


def _paired(copy: Run, original: Run) -> dict[str, str]:
    """The original's name for each tag of the copy. The Trainer's `loss` is its `train/loss`."""
    names = {plain_name(tag): tag for tag in original.series}
    pairs = {}
    for tag in copy.series:
        plain = plain_name(tag)
        spellings = [plain, f"{plain}train"]
        if "/" not in tag and names.get(plain) != tag:
            spellings.insert(0, f"train{plain}")
        if found := [names[spelling] for spelling in spellings if spelling in names]:
            pairs[tag] = found[0]
    return pairs


def _agreements(copy: Series, original: Series, *, skip_bad: bool) -> Iterator[bool]:
    """For each step that both have, whether the value is the same but for rounding.

    With `skip_bad`, a value that covers a bad one says nothing: the Trainer makes it up.
    """
    theirs = iter(original)
    other = next(theirs, None)
    for step, value in copy:
        there, covers_bad = [], False
        while other is not None and other[0] <= step:
            covers_bad = covers_bad or is_bad(other[1])
            if other[0] == step:
                there.append(other[1])
            other = next(theirs, None)
        if there and not (skip_bad and covers_bad):
            yield any(_is_same(value, other_value) for other_value in there)


def _is_printed_from(printed: Series, original: Series) -> bool:
    """Whether all values are the original's, in order. A console counts steps in its own way."""
    if _count_good(printed) < _count_good(original):
        return False  # one NaN is like another
    theirs = (value for _, value in original)
    return all(
        any(
            _is_same(value, their_value, relative=5e-3, absolute=_rounding(value))
            for their_value in theirs
        )
        for _, value in printed
    )


def _count_good(series: Series) -> int:
    """The number of finite values, up to as many as it takes to recognize a run."""
    return len(list(islice((value for _, value in series if not is_bad(value)), 3)))


def _rounding(printed: float) -> float:
    return next((0.6 / 10**digits for digits in (2, 3) if round(printed, digits) == printed), 6e-5)


def _is_same(a: float, b: float, *, relative: float = 1e-3, absolute: float = 6e-5) -> bool:
    """Whether two values are equal but for rounding. The Trainer rounds to four decimals."""
    return (is_bad(a) and is_bad(b)) or math.isclose(a, b, rel_tol=relative, abs_tol=absolute)


def _complete(original: Log, copy: Log) -> None:
    """Give `original` the tags and the steps that only `copy` has."""
    run, pairs = original.run, _paired(copy.run, original.run)
    for tag, values in copy.run.series.items():
        if tag in pairs:
            run.series[pairs[tag]] = _extended(run.series[pairs[tag]], values, run)
        else:
            run.series[tag] = values
    counts = {
        tag: tally
        for tag, tally in copy.run.counts.items()
        if original.source is LogKind.SAVED_STATE and _first_bad_step(tally) is not None
    }
    run.counts = {
        tag: tally for tag, tally in (counts | run.counts).items() if tag not in run.series
    }


def _extended(series: Series, copy: Series, run: Run) -> Series:
    """The series with the copy's later steps. A killed job loses events that it had not flushed."""
    if copy.last_step <= series.last_step or series.resumed_at is not None:
        return series
    if not all(_agreements(copy, series, skip_bad=True)):
        return series
    later = dropwhile(lambda point: point[0] <= series.last_step, copy)
    return Series.of(chain(series, later), run.scratch)
