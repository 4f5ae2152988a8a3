"""Choosing a file's format by its content, and reading it as far as it goes.

A format of lines has `take(line)`. Any other has `feed(data)`, and `finish()` for the file's end.
All have `runs(name, scratch, growing=...)`, which gives new `Run`s that the caller may change.
"""

import io
import re
import time
from collections.abc import Sequence
from typing import IO

from .._globs import Globs
from .cells import is_number
from .console import ConsoleLog
from .copies import Log, LogKind
from .csv_logs import CsvLog, Header, find_header, title_of
from .files import JSON_SUFFIXES, File, InputError, Unpacked
from .glance import is_log
from .json_logs import JsonDocument, JsonLines, is_document, is_json_lines, looks_like_json
from .lines import MAX_LINE_CHARS, Line, LineReader, lines_in, why_not_text
from .passes import is_watched
from .series import UNNAMED, Progress, Run
from .table import TAG_NAMES, VALUE_NAMES, find_name
from .trackers import (
    SQLITE_SIGNATURE,
    WANDB_SIGNATURE,
    MlflowDatabase,
    MlflowLog,
    WandbLog,
    is_mlflow,
    mlflow_place,
)

#: In a directory, a larger JSON document is far more likely a data set than a log.
_MAX_UNNAMED_DOCUMENT_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**18
#: A smaller file may not show its format yet, so it is read afresh when it grows.
_SETTLED_BYTES = 2**14
#: A file has only grown if it still has these bytes at its start, and where the last read ended.
_MARK_BYTES = 256
_SAVE_SECONDS = 0.25
_NO_SERIES = (
    "it holds no series of numbers: it is not an event file or JSON, and has "
    "no row of column names above rows of numbers, and no lines that print a name with numbers"
)
_TIME = re.compile(r"\d:\d\d:\d\d")

_LineFormat = ConsoleLog | CsvLog | JsonLines | MlflowLog
#: These are read afresh whenever they change.
_WholeFormat = JsonDocument | MlflowDatabase
_Format = _LineFormat | _WholeFormat | WandbLog


class FileLog:
    """Reads any file but an event file. One that the user did not name must look like a log."""

    def __init__(self, watched: Globs, scratch: IO[bytes], *, growing: bool) -> None:
        self._watched, self._scratch, self._growing = watched, scratch, growing
        self._format: _Format | None = None
        #: What is fed the bytes: the format itself, or what splits them into lines for it.
        self._input: LineReader | _WholeFormat | WandbLog
        self._version: object = None
        self._error: InputError | None = None
        self._offset = 0
        self._start = self._end = b""
        self._is_cut = False

    def read(self, file: File, progress: Progress) -> None:
        """Read what is new. A file that was refused is refused again until it changes."""
        if self._version != (file.version, file.has_ended):
            self._version, self._error = None, None
            try:
                self._read_with_retry(file, progress)
            except InputError as error:
                self._error = error
            self._version = file.version, file.has_ended
        if self._error:
            raise self._error

    def logs(self, file: File, scratch: IO[bytes]) -> list[Log]:
        """The runs read so far. What has to be copied goes into `scratch`."""
        if (format := self._format) is None:
            return []
        name, source = file.path, LogKind.ROWS
        if isinstance(format, MlflowLog):
            name, source = (mlflow_place(name) or (name,))[0], LogKind.METRIC
        elif isinstance(format, WandbLog):
            source = LogKind.WANDB
        elif isinstance(format, ConsoleLog):
            source = LogKind.CONSOLE
        elif isinstance(format, JsonDocument) and format.is_saved_state:
            source = LogKind.SAVED_STATE
        runs = format.runs(name, scratch, growing=self._growing)
        if file.named and not runs:
            raise InputError(
                _NO_SERIES if source is LogKind.CONSOLE else "it holds no series of numbers"
            )
        for run in runs if self._is_cut else ():
            run.notes.append("The compressed file is cut off.")
        if not file.named and source is not LogKind.METRIC:
            runs = [run for run in runs if self._is_wanted(run, file, source)]
        return [Log(run, name, source) for run in runs]

    def _is_wanted(self, run: Run, file: File, source: LogKind) -> bool:
        """Whether to report a run from a file that the user did not name."""
        tags = [
            tag for tag in run.tags() if self._watched.match(file.name if tag == UNNAMED else tag)
        ]
        if run.ending and file.name.endswith(".out") and run.ending.kind != "finished":
            return True  # a job's whole output. An `.err` file does not show that training went on
        if source is LogKind.CONSOLE or tags == [UNNAMED]:  # one value is a result or a setting
            return any(len(run.series[tag]) > 1 for tag in tags)
        return bool(tags)

    def _read_with_retry(self, file: File, progress: Progress) -> None:
        try:
            self._read(file, progress)
        except InputError:
            if not self._growing or file.has_ended:
                raise
            time.sleep(_SAVE_SECONDS)  # a program may be in the middle of saving it
            self._read(file, progress)

    def _read(self, file: File, progress: Progress) -> None:
        with file.open_unpacked() as stream:
            format, self._format = self._format, None  # unless it is read without an error
            if not format or isinstance(format, _WholeFormat) or not self._has_grown(file, stream):
                start = _start_of(file, stream)
                if not (format := self._choose(file, start, stream)):
                    return
                self._input = (
                    LineReader(start, format.take) if isinstance(format, _LineFormat) else format
                )
                self._offset, self._start, self._end = stream.seek(0), start[:_MARK_BYTES], b""
            while data := stream.read(_CHUNK_BYTES):
                self._input.feed(data)
                self._offset += len(data)
                self._end = (self._end + data[-_MARK_BYTES:])[-_MARK_BYTES:]
                progress(len(data))
            self._is_cut = stream.is_cut
        if isinstance(format, _WholeFormat) or file.has_ended or not self._growing:
            self._input.finish()
        self._format = format

    def _has_grown(self, file: File, stream: Unpacked) -> bool:
        """Whether the file has only been appended to. If so, `stream` stands at what is new."""
        if not _SETTLED_BYTES <= self._offset <= file.size:
            return False
        if stream.read(len(self._start)) != self._start:
            return False
        stream.seek(self._offset - len(self._end))
        return stream.read(len(self._end)) == self._end

    def _choose(self, file: File, start: bytes, stream: Unpacked) -> _Format | None:
        """The format of the file. None if it is no log, and the user did not name it."""
        # What is read afresh each time must not fill the scratch file.
        scratch = io.BytesIO() if file.size < _SETTLED_BYTES and self._growing else self._scratch
        if start.startswith(WANDB_SIGNATURE):
            return WandbLog(start, self._watched, scratch)
        if start.startswith(SQLITE_SIGNATURE):
            return MlflowDatabase(file, self._watched, io.BytesIO() if self._growing else scratch)
        if reason := why_not_text(start):
            if file.named or file.name.endswith(".wandb"):
                raise InputError(reason)
            return None
        place = mlflow_place(file.path)
        is_metric = place and is_mlflow(lines_in(start[:4096]))
        if not (
            file.named
            or is_metric
            or is_log(file, start, stream, self._watched, growing=self._growing)
        ):
            return None
        head = lines_in(start)
        if not head and len(start) < _CHUNK_BYTES:
            raise InputError("it is empty")
        if is_mlflow(head):
            return MlflowLog(self._watched, scratch, title=place[1] if place else UNNAMED)
        if format := self._line_format(file, head, len(start) < _CHUNK_BYTES, scratch):
            return format
        if not file.named and file.size > _MAX_UNNAMED_DOCUMENT_BYTES:
            limit = _MAX_UNNAMED_DOCUMENT_BYTES >> 20
            raise InputError(f"a JSON document over {limit} MiB is read only if it is named")
        return JsonDocument(file, self._watched)

    def _line_format(
        self, file: File, head: list[Line], is_whole: bool, scratch: IO[bytes]
    ) -> _LineFormat | None:
        """Choose the reader for a text file. None for a JSON document."""
        name = file.name.lower().removesuffix(".gz")
        text = "\n".join(line.text for line in head)
        if is_json_lines(head, name):
            return JsonLines(self._watched, scratch, title=title_of(file.path))
        if name.endswith(JSON_SUFFIXES) or is_document(text):
            return None
        header = find_header(head)
        if header and (_is_settings(header, head) or _is_console_line(header)):
            header = None
        share = header.share_of_rows(head) if header else 0
        is_table = header and share >= (0.5 if header.has_column(self._watched) else 0.9)
        # What is nearly a table or nearly JSON gets that reader's reason for refusing it.
        is_seen = is_whole or name.endswith((".csv", ".tsv"))
        is_broken = is_seen and (header or looks_like_json(text))
        if not is_table and (not is_broken or self._is_console_output(head)):
            return ConsoleLog(self._watched, scratch, guesses=file.named)
        return CsvLog(header, head, file.path, self._watched, scratch) if header else None

    def _is_console_output(self, lines: Sequence[Line]) -> bool:
        trial = ConsoleLog(self._watched, io.BytesIO(), guesses=True)
        for line in lines:
            trial.take(line)
        runs = trial.runs("", io.BytesIO(), growing=False)
        has_loss = any(is_watched(tag, self._watched) for run in runs for tag in run.series)
        return has_loss or any(run.ending for run in runs)


def _start_of(file: File, stream: Unpacked) -> bytes:
    """Enough of the file to show its format."""
    stream.seek(0)
    start = stream.read(4096)
    if why_not_text(start):
        return start
    start += stream.read(_CHUNK_BYTES)
    if file.named or re.search(r"\.(jsonl|ndjson)", file.name):
        # It takes two whole rows, however wide they are.
        while max(map(start.count, b"\r\n")) < 2 and len(start) <= 2 * MAX_LINE_CHARS:
            if not (more := stream.read(len(start))):
                break
            start += more
    return start


def _is_console_line(header: Header) -> bool:
    pairs = sum(bool(re.search(r"=|: ", name)) for name in header.names)
    return 2 * pairs > len(header.names) > 1 or _TIME.search(header.names[0]) is not None


def _is_settings(header: Header, head: Sequence[Line]) -> bool:
    """Whether a table lists settings: values beside names that do not repeat as tags do."""
    names = [name for name in header.names if name]
    if len(names) != 2 or not find_name(names[1:], VALUE_NAMES):
        return False
    rows = (line.text.strip("| ") for line in head if line.number > header.line)
    cells = [row.split(header.separator)[0].strip() for row in rows if header.separator in row]
    if not cells or is_number(cells[0]):
        return False
    return len(set(cells)) == len(cells) or not find_name(names, TAG_NAMES)
