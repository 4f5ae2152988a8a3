"""From the paths that the user gave to the runs there. Looking again reads only what is new."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from .._globs import Globs
from .copies import Log, LogKind, without_copies
from .events import EventLog, joined
from .files import File, InputError, Pipe, Scratch, explain, files_at, natural_order
from .passes import numbered, passes_of
from .series import Progress, Run

if TYPE_CHECKING:
    from .formats import FileLog

#: Source code, documents, settings, weights and media. Any other file is sampled.
_NO_LOG = re.compile(
    r"\.(?:py[ci]?|ipynb|sh|c|cc|cpp|cu|h|js|md|rst|tex|html?|xml|svg|ya?ml|toml|ini|cfg|patch|diff"
    r"|pt|pth|ckpt|distcp|bin|safetensors|onnx|h5|pb|pkl|np[yz]|arrow|parquet|tar|zip|so|pdf"
    r"|png|jpe?g|gif|webp|bmp|tiff?|wav|flac|mp[34])$",
    re.IGNORECASE,
)
_SURELY_LOG = re.compile(r"tfevents|\.(?:wandb|log|out|jsonl?|ndjson|[ct]sv)(?:\.gz)?$", re.I)
_CHECKPOINT_STATE = re.compile(
    r"(.*?)(?:kept-)?checkpoint-[0-9]+[/\\]((?:trainer_state|trainhealth)\.json)"
)


class Problem(NamedTuple):
    path: str
    message: str
    #: False for an empty event file, which a killed job leaves.
    may_hide_values: bool = True


@dataclass(slots=True)
class FoundLogs:
    """The result of one look. Its runs can be read until the next look."""

    runs: list[Run]
    problems: list[Problem]
    #: Whether each path that was given led to a run.
    is_complete: bool
    #: The runs that the last look could read and this one cannot, with the cause.
    lost: dict[str, str]
    #: Whether all paths are pipes that have closed.
    has_ended: bool


class LogFinder:
    """Finds and reads the logs at some paths. `growing` files are still being written."""

    def __init__(self, paths: Sequence[str], watched: Globs, *, growing: bool) -> None:
        self._paths = paths
        self._watched = watched
        self._growing = growing
        #: For the values that were read, and for the copies that one look makes of them.
        self._scratch, self._copies = Scratch(), Scratch()
        self._pipes: dict[str, Pipe] = {}
        self._event_logs: dict[str, EventLog] = {}
        self._file_logs: dict[str, FileLog] = {}
        self._versions: object = None
        #: The file or directory of each run of the last look.
        self._origins: dict[str, str] = {}

    def close(self) -> None:
        self._scratch.close()
        self._copies.close()
        for pipe in self._pipes.values():
            pipe.close()

    def look(
        self, progress_bar: Callable[[int], AbstractContextManager[Progress]]
    ) -> FoundLogs | None:
        """Read what is new. Returns None if no file has changed."""
        problems: list[Problem] = []
        found = {path: self._list(path, problems) for path in self._paths}
        files = {file.path: file for listed in found.values() for file in listed}
        versions = (
            {path: (file.version, file.has_ended) for path, file in files.items()},
            problems[:],
        )
        if versions == self._versions:
            return None
        self._versions = versions
        self._copies.close()
        self._copies = Scratch()

        directories: dict[str, list[File]] = {}
        others = []
        for file in files.values():
            if _holds_events(file):
                directories.setdefault(os.path.dirname(file.path) or ".", []).append(file)
            else:
                others.append(file)
        with progress_bar(sum(file.size for file in files.values())) as progress:
            logs = self._read_events(directories, problems, progress)
            by_file = self._read_others(others, problems, progress)
        logs += _without_wandbs_own(_joined_metrics(by_file.values()))

        with_runs = {file.path for name in self._event_logs for file in directories[name]}
        with_runs |= {path for path, file_logs in by_file.items() if file_logs}
        without_runs = [
            path for path in found if with_runs.isdisjoint(log.path for log in found[path])
        ]
        explained = {problem.path for problem in problems}
        problems += [
            Problem(path, "it holds no event files, and no other log with a watched tag")
            for path in without_runs
            if explained.isdisjoint([path, *(file.path for file in found[path])])
        ]
        runs, lost = self._one_each(logs, files), self._lost(logs, problems)
        self._origins = {name: _origin(log.path) for name, log in runs.items()}
        has_ended = all(listed and listed[0].has_ended for listed in found.values())
        named_runs = [replace(log.run, name=name) for name, log in runs.items()]
        return FoundLogs(named_runs, problems, not without_runs, lost, has_ended)

    def _one_each(self, logs: list[Log], files: dict[str, File]) -> dict[str, Log]:
        """One log for each run, sorted by name. A file that the user named is always kept."""
        named = {path for path, file in files.items() if file.named}
        found = without_copies([log for log in logs if log.path not in named], self._watched)
        runs: dict[str, Log] = {}
        for log in found + [log for log in logs if log.path in named]:
            name = log.run.name
            # A run that is followed must keep its name from one checkpoint to the next.
            if self._growing and log.source is LogKind.SAVED_STATE and log.path not in named:
                name = name if str(log.folder) in runs else str(log.folder)
            runs[log.run.name + " (again)" if name in runs else name] = log
        return runs

    def _lost(self, logs: list[Log], problems: list[Problem]) -> dict[str, str]:
        origins = {_origin(log.path) for log in logs}
        causes = {os.path.dirname(problem.path): problem.message for problem in problems}
        causes |= {_origin(problem.path): problem.message for problem in problems}
        return {
            name: causes.get(origin, "its log is gone")
            for name, origin in self._origins.items()
            if origin not in origins
        }

    def _list(self, path: str, problems: list[Problem]) -> list[File]:
        def note(error: OSError) -> None:
            problems.append(Problem(str(error.filename), explain(error)))

        try:
            if path not in self._pipes and Pipe.is_at(path):
                self._pipes[path] = Pipe(path)
            if path in self._pipes:
                return [self._pipes[path].file(wait=not self._growing)]
            files = files_at(path, note)
        except (InputError, OSError) as error:
            problems.append(Problem(path, explain(error)))
            return []
        return _latest_checkpoints([file for file in files if _may_be_log(file)])

    def _read_events(
        self, directories: dict[str, list[File]], problems: list[Problem], progress: Progress
    ) -> list[Log]:
        """Read the event files. A run with a file that cannot be read gets no verdict."""
        logs = {}
        for directory, files in directories.items():
            log = self._event_logs.get(directory)
            if log is None or not log.continues_in(files):
                log = EventLog(directory, self._scratch)
            try:
                for file in files:
                    log.read(file, progress)
            except OSError as error:
                problems.append(Problem(file.path, explain(error)))
                self._versions = None  # it may be readable again without having changed
                continue
            if log.has_records:
                logs[directory] = log
            else:
                problems += [
                    Problem(file.path, flaw, file.size > 0)
                    for file in files
                    for flaw in log.flaws(file)
                ]
        self._event_logs = logs
        return [
            Log(part, run.name, LogKind.EVENTS)
            for run in joined(logs, self._copies)
            for part in numbered(passes_of(run, self._watched))
        ]

    def _read_others(
        self, files: list[File], problems: list[Problem], progress: Progress
    ) -> dict[str, list[Log]]:
        known, self._file_logs = self._file_logs, {}
        found = {}
        for file in files:
            from .formats import FileLog  # a run of event files starts faster without it

            log = known.get(file.path) or FileLog(
                self._watched, self._scratch, growing=self._growing
            )
            try:
                log.read(file, progress)
                found[file.path] = log.logs(file, self._copies)
            except InputError as error:
                problems.append(Problem(file.path, explain(error)))
            except OSError as error:
                if file.named or _SURELY_LOG.search(file.name):
                    problems.append(Problem(file.path, explain(error)))
                    self._versions = None
            if self._growing:
                self._file_logs[file.path] = log
        return found


def _holds_events(file: File) -> bool:
    try:
        return file.holds_events()
    except OSError:
        return False  # reading it as text will meet the same error, and report it


def _may_be_log(file: File) -> bool:
    return file.named or "tfevents" in file.name or not _NO_LOG.search(file.name)


def _origin(path: str) -> str:
    """A key that is the same for the states of all checkpoints of one Trainer."""
    state = _CHECKPOINT_STATE.fullmatch(path)
    return f"{state[1]}checkpoint-*/{state[2]}" if state else path


def _latest_checkpoints(files: list[File]) -> list[File]:
    """Drop all but the latest Trainer checkpoint, since each repeats the earlier history."""
    in_order = sorted(files, key=lambda file: natural_order(file.path.replace("kept-", "")))
    return list({_origin(file.path): file for file in in_order}.values())


def _joined_metrics(by_file: Iterable[list[Log]]) -> list[Log]:
    """MLflow's files of one run as one log."""
    logs: list[Log] = []
    runs: dict[str, Run] = {}
    for log in (log for found in by_file for log in found):
        if log.source is not LogKind.METRIC:
            logs.append(log)
        elif run := runs.get(log.run.name):
            run.series |= log.run.series
            run.notes += [note for note in log.run.notes if note not in run.notes]
        else:
            runs[log.run.name] = log.run
            logs.append(log)
    return logs


def _without_wandbs_own(logs: list[Log]) -> list[Log]:
    """Drop the console output and other copies that W&B keeps below a run file."""
    folders = {log.folder for log in logs if log.source is LogKind.WANDB}
    return [
        log
        for log in logs
        if not (log.folder.name in ("files", "logs") and log.folder.parent in folders)
    ]
