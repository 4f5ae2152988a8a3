"""The files of experiment trackers, read without their packages."""

import contextlib
import math
import re
import sqlite3
import struct
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

from .._globs import Globs
from .._json import loads
from .._text import counted
from .files import File, InputError
from .json_logs import flattened
from .lines import Line
from .series import Run
from .table import Row, Table

WANDB_SIGNATURE = b":W&B\xe1\xbe"
SQLITE_SIGNATURE = b"SQLite format 3\0"

# After seven bytes of its own, a .wandb file is a LevelDB log: blocks of pieces of records.
_BLOCK_BYTES = 2**15
#: The CRC-32 of the type and the piece, the length, and the type.
_PIECE = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_MAX_RECORD_BYTES = 16 * 2**20
# Field numbers in wandb_internal.proto.
_HISTORY = 2  # of Record
_ITEM, _STEP = 1, 2  # of HistoryRecord
_KEY, _NESTED_KEY, _INTEGER, _NUMBER, _JSON, _VALUE_JSON = 1, 2, 5, 6, 8, 16  # of HistoryItem

_MLFLOW_LINE = re.compile(r"\d{12,13} (\S+)(?: (-?\d+)(?: .*)?)?\s*")
#: Runs may share a name, and then the start of their id tells them apart.
_MLFLOW_QUERY = """
    SELECT label, key, step, value, is_nan FROM metrics JOIN (
        SELECT run_uuid, start_time, CASE count(*) OVER (PARTITION BY name) WHEN 1 THEN name
            ELSE coalesce(name, '') || ' ' || substr(run_uuid, 1, 8) END AS label
        FROM runs WHERE lifecycle_stage = 'active'
    ) USING (run_uuid) ORDER BY start_time, run_uuid, timestamp, step
"""


class WandbLog(Table):
    """The history in a `run-ID.wandb`. Damage loses the rest of its block, and no more."""

    def __init__(self, start: bytes, watched: Globs, scratch: IO[bytes]) -> None:
        if version := start[len(WANDB_SIGNATURE) : _PIECE.size].strip(b"\0"):
            raise InputError(f"it is a W&B run file of version {version[0]}, and only 0 is known")
        super().__init__(watched, scratch, unit="row")
        #: What has been fed but not read, and where in the file it starts.
        self._data, self._offset = b"", 0
        self._next = _PIECE.size
        self._pieces: list[bytes] | None = None
        self._rows = self._damaged = 0

    def feed(self, data: bytes) -> None:
        self._data += data
        for record in self._records():
            try:
                row = _history_row(record)
            except (IndexError, ValueError, struct.error):
                self._damaged += 1
                continue
            if row:
                self._rows += 1
                self.add(row, self._rows)
        done = min(self._next - self._offset, len(self._data))
        self._data, self._offset = self._data[done:], self._offset + done

    def finish(self) -> None:
        """Ignore a last record that is cut off: its run was killed."""

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        runs = super().runs(name, scratch, growing=growing)
        if self._damaged and not runs:
            raise InputError("it is a W&B run file, but is damaged")
        for run in runs if self._damaged else ():
            run.notes.append(f"Skipped damage in {counted(self._damaged, 'place')}.")
        return runs

    def _records(self) -> Iterator[bytes]:
        while True:
            room = _BLOCK_BYTES - self._next % _BLOCK_BYTES
            if room < _PIECE.size:
                self._next += room
                continue
            start = self._next - self._offset + _PIECE.size
            if start > len(self._data):
                return
            checksum, length, kind = _PIECE.unpack_from(self._data, start - _PIECE.size)
            fits = _PIECE.size + length <= room
            if fits and start + length > len(self._data):
                return
            piece = self._data[start : start + length]
            if not fits or checksum != zlib.crc32(piece, zlib.crc32(bytes([kind]))):
                self._damaged += bool(checksum or length or kind)  # zeros are padding
                self._next, self._pieces = self._next + room, None
                continue
            self._next += _PIECE.size + length
            if kind in (_WHOLE, _FIRST):
                self._pieces = []
            if self._pieces is not None:
                self._pieces.append(piece)
                if kind in (_WHOLE, _LAST):
                    yield b"".join(self._pieces)
                    self._pieces = None
                elif len(self._pieces) * _BLOCK_BYTES > _MAX_RECORD_BYTES:
                    self._pieces, self._damaged = None, self._damaged + 1


def _history_row(record: bytes) -> Row:
    """The values in a history record. Empty for records of other kinds."""
    history = next((content for number, content in _fields(record) if number == _HISTORY), b"")
    row: dict[str, Any] = {}
    step = None
    for number, message in _fields(history):
        if number == _STEP:
            step = next((content for _, content in _fields(message)), 0)
        elif number == _ITEM:
            keys, value = _item(message)
            row["/".join(keys)] = value
    row = dict(flattened(row))
    # A histogram, an image or a table is a group of keys with a `_type`.
    media = tuple(key.removesuffix("_type") for key in row if key.endswith("/_type"))
    own = {key: value for key, value in row.items() if not key.startswith(("_", *media))}
    return {"_step": row.get("_step", step), **own} if own else {}


def _item(message: object) -> tuple[list[str], object]:
    keys, value = [], None
    for number, field in _fields(message):
        if number in (_KEY, _NESTED_KEY):
            keys.append(_text(field))
        elif number in (_VALUE_JSON, _JSON):
            with contextlib.suppress(ValueError):
                value = float(text := _text(field))
                continue
            value = loads(text)
        elif number == _NUMBER and isinstance(field, bytes):
            (value,) = struct.unpack("<d", field)
        elif number == _INTEGER and isinstance(field, int):
            value = field - 2**64 if field >= 2**63 else field
    return keys, value


def _text(field: object) -> str:
    return field.decode(errors="replace") if isinstance(field, bytes) else str(field)


def _fields(message: object) -> Iterator[tuple[int, int | bytes]]:
    """The numbers and values of a protobuf message's fields."""
    if not isinstance(message, bytes):
        raise ValueError("not a message")
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if (wire_type := key & 7) == 0:
            number, at = _varint(message, at)
            yield key >> 3, number
            continue
        if wire_type not in (1, 2, 5):
            raise ValueError("unknown wire type")
        length, at = _varint(message, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
        yield key >> 3, message[at : at + length]
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return number, at
    raise ValueError("too long for a varint")


def mlflow_place(path: str) -> tuple[str, str] | None:
    """The run and the tag, if `path` lies as in MLflow's file store: `RUN/metrics/TAG`."""
    folders = PurePath(path).parts[:-1]
    places = [index for index, name in enumerate(folders) if name == "metrics"]
    if not places:
        return None
    # Tags such as `metrics/loss` are common. A run's folder is named by 32 hexadecimal digits.
    after_id = [place for place in places if re.fullmatch("[0-9a-f]{32}", folders[place - 1])]
    tag = "/".join(PurePath(path).parts[(after_id or places)[-1] + 1 :])
    return path[: -len(f"/metrics/{tag}")] or ".", tag


def is_mlflow(lines: Sequence[Line]) -> bool:
    fitting = sum(_MLFLOW_LINE.fullmatch(line.text) is not None for line in lines[:100])
    return 2 * fitting > len(lines[:100])


class MlflowLog(Table):
    """One metric of MLflow's file store, in lines of `milliseconds value step`."""

    def take(self, line: Line) -> None:
        found = _MLFLOW_LINE.fullmatch(line.text)
        if found and (found[2] or not line.may_be_cut):
            self.add({"value": found[1], "step": found[2]}, line.number, may_be_cut=line.may_be_cut)
        else:
            cause = f"line {line.number} is not as MLflow writes it"
            self.skipped.misfit(line.number, cause, may_be_cut=line.may_be_cut)


class MlflowDatabase(Table):
    """MLflow's SQLite store. A copy is read, since a lock on the file would hold up a live run."""

    def __init__(self, file: File, watched: Globs, scratch: IO[bytes]) -> None:
        self._is_named = file.named
        super().__init__(watched, scratch, unit="row")
        self._folder = tempfile.TemporaryDirectory()
        self._copy = Path(self._folder.name, "mlflow.db")

    def feed(self, data: bytes) -> None:
        with self._copy.open("ab") as copy:
            copy.write(data)

    def finish(self) -> None:
        with self._folder, contextlib.closing(sqlite3.connect(self._copy)) as database:
            try:
                columns = {row[1] for row in database.execute("PRAGMA table_info(metrics)")}
                if "run_uuid" in columns:
                    self._add_rows(database.execute(_MLFLOW_QUERY))
                elif self._is_named:
                    raise InputError("it is an SQLite database, but not one of MLflow's")
            except sqlite3.Error as error:
                raise InputError(f"it is an SQLite database that cannot be read: {error}") from None

    def _add_rows(self, rows: sqlite3.Cursor) -> None:
        for number, (run, tag, step, value, is_nan) in enumerate(rows, 1):
            if value in (sys.float_info.max, -sys.float_info.max):  # how it stores an infinity
                value *= math.inf
            row = {"run": run, "tag": tag, "step": step, "value": math.nan if is_nan else value}
            self.add(row, number)
