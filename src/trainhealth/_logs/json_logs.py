"""JSON and JSON Lines logs: their text, and the histories in it."""

import contextlib
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import IO, Any

from .._counts import KINDS, STATE_VERSION, Counts
from .._globs import Globs
from .._json import loads
from .._json.load import decode
from .._json.numbers import nonfinite_name
from .._json.walk import MAX_DEPTH
from .._text import quoted, shortened
from .csv_logs import title_of
from .files import JSON_SUFFIXES, File, InputError, check_fits_memory
from .lines import Line
from .passes import is_watched
from .series import TOO_LARGE, Run, unused_tag
from .table import DIVIDER_NAMES, EPOCH_NAMES, RUN_NAMES, STEP_NAMES, Table, find_name, plain_name

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
# The last choice is a number that may lie beyond float64, which parsers refuse or read as infinite.
_TOKEN = re.compile(
    rf"{_STRING}|(?<![\w.+-])(?P<number>[+-]?(?:nan|inf(?:inity)?|[\d.]++e\+?\d{{3,}}))\b",
    re.IGNORECASE,
)
_SUSPECT = re.compile(r"nan|inf|e\+?\d{3}", re.IGNORECASE)
_NOT_A_BRACKET = re.compile(rf'(?:{_STRING}|[^"\[\]{{}}]++)++')
#: Keys that say that a history follows, and nothing about it.
_WRAPPERS = frozenset({"log_history", "history", "histories", "logs", "data"})
#: Beside a version, these mark the state of a callback or a watchdog, whose numbers are no metrics.
_OUR_STATE_KEYS = frozenset({"watchdog", "tracks"})


def looks_like_json(text: str) -> bool:
    return re.match(r'\s*(\{\s*["\'}]|\[\s*([\[\]{"\d.+-]|nan|inf|null))', text, re.I) is not None


def make_strict(text: str) -> tuple[str, Counter[str]]:
    """Put each bare non-finite number into quotes, and count them. All else stays as it is."""
    changes: Counter[str] = Counter()

    def replacement(token: re.Match[str]) -> str:
        spelled = token["number"]
        if not spelled or spelled.count(".") > 1 or spelled.lstrip("+-").lower().startswith(".e"):
            return token[0]
        if math.isfinite(number := float(spelled)):
            return spelled
        changes[name := nonfinite_name(number)] += 1
        return f'"{name}"'

    return _TOKEN.sub(replacement, text) if _SUSPECT.search(text) else text, changes


def is_document(start: str) -> bool:
    """Whether a text begins as one JSON value that does not end before it does."""
    if not looks_like_json(start):
        return False
    try:
        loads(make_strict(start)[0])
    except json.JSONDecodeError as error:
        return error.msg != "Extra data" and "\n" not in error.doc[error.pos :].strip()
    except ValueError:
        pass  # it is nested too deeply, and will be refused for that
    return True


def is_json_lines(head: Sequence[Line], name: str) -> bool:
    lines = head[:200]
    by_name = name.endswith((".jsonl", ".ndjson"))
    if len(lines) < 2 and not by_name:
        return False
    kinds = dict | float | int if name.endswith(JSON_SUFFIXES) else dict
    rows = 0
    for line in lines:
        with contextlib.suppress(InputError):
            rows += not line.text.startswith("  ") and isinstance(parse_line(line), kinds)
    starts_a_list = lines[0].text.strip() in ("[", "{") if lines else False
    return 2 * rows >= len(lines) and not starts_a_list


def parse_document(strict_text: str) -> Any:
    text = re.sub(r"\r\n?", "\n", strict_text)
    _check_depth(text[: 2**16])  # refuses most without a pass over a large file
    _check_depth(text)
    try:
        return loads(text)
    except json.JSONDecodeError as error:
        raise _refusal(error, error.lineno) from None
    except ValueError as error:
        raise InputError(str(error)) from None


def parse_line(line: Line) -> Any:
    if line.text.count("{") + line.text.count("[") > MAX_DEPTH:
        _check_depth(line.text)
    try:
        return loads(make_strict(line.text)[0])
    except json.JSONDecodeError as error:
        raise _refusal(error, line.number) from None
    except ValueError as error:
        raise InputError(f"line {line.number}: {error}") from None


def document_text(data: bytes) -> str:
    """The JSON without a Markdown fence, which comes with text that is copied from a chat."""
    text = decode(data).rstrip("\0")  # a power cut can leave zeros where the last lines were to go
    return re.sub(r"(?m)^```\w*", "", text) if text.lstrip().startswith("```") else text


def _check_depth(text: str) -> None:
    brackets = _NOT_A_BRACKET.sub("", text)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if any(depth > MAX_DEPTH for depth in depths):
        raise InputError(f"its JSON is nested more deeply than the limit of {MAX_DEPTH} levels")


def _refusal(error: json.JSONDecodeError, line: int) -> InputError:
    rest = error.doc[error.pos :].strip()
    if not rest or (error.msg.startswith("Unterminated") and "\n" not in rest):
        cause = "it is cut off"
    elif rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif rest.startswith("'"):
        cause = "JSON needs double quotes"
    elif re.match(r".?,\s*[]}]", error.doc[: error.pos].rstrip()[-1:] + rest):
        cause = "a comma follows the last item"  # Python 3.13 points at it, and others after it
    else:
        cause = error.msg.removesuffix(" at")
    return InputError(f"line {line}, column {error.colno} is not valid JSON: {cause}")


class JsonLines(Table):
    """Reads JSON with one row a line."""

    def take(self, line: Line) -> None:
        try:
            value = parse_line(line)
        except InputError as error:
            if line.may_be_cut or line.text.lstrip("\0 ").startswith("{"):
                self.skipped.misfit(line.number, str(error), may_be_cut=line.may_be_cut)
            else:
                self.skipped.foreign(line.number)
        else:
            self.add(dict(flattened(_as_row(value))), line.number)


class JsonDocument:
    """Finds the histories in one JSON value, at any depth and in the shapes that programs use."""

    def __init__(self, file: File, watched: Globs) -> None:
        check_fits_memory(file.size)
        self._watched = watched
        self._title = title_of(file.path)
        self._data = bytearray()
        self._scratch = io.BytesIO()
        self._runs: dict[str, Run] = {}
        #: Of the trial that is being searched, if the document lists several.
        self._name = file.path
        #: Whether it is the Trainer's state or trainhealth's.
        self.is_saved_state = False

    def feed(self, data: bytes) -> None:
        self._data += data
        check_fits_memory(len(self._data))

    def finish(self) -> None:
        text, self._data = document_text(bytes(self._data)), bytearray()
        self._search(parse_document(make_strict(text)[0]), "")

    def runs(self, name: str, scratch: IO[bytes], *, growing: bool) -> list[Run]:
        return [
            replace(run, scratch=scratch, series=dict(run.series), notes=list(run.notes))
            for run in self._runs.values()
        ]

    def _search(self, value: Any, path: str) -> None:
        if isinstance(value, dict):
            self._search_object(value, path)
        elif not isinstance(value, list) or not value:
            return
        elif all(isinstance(item, dict) for item in value):
            if any(map(self._is_trial, value[:10])):
                self._search_trials(value)
            else:
                self._add_rows(value, path)
        elif all(map(_is_point, value)):
            self._add_rows([{"step": point[-2], "value": point[-1]} for point in value], path)
        elif _is_flat(value):
            self._add_lists({"value": value}, path)
        elif is_watched(path or self._title, self._watched):
            raise InputError(
                f"{quoted(path) if path else 'the list'} holds lists or objects that are neither "
                "[step, value] pairs nor rows"
            )

    def _search_object(self, members: dict[str, Any], path: str) -> None:
        if "version" in members and "counts" in members and "histories" in members:
            self._read_metadata(members)
            return
        if "version" in members and not _OUR_STATE_KEYS.isdisjoint(members):
            self._search(members.get("writer"), "")
            return
        self.is_saved_state |= "log_history" in members
        is_by_step = members and all(re.fullmatch("[0-9]+", key) for key in members)
        if is_by_step and not any(isinstance(member, list) for member in members.values()):
            steps = sorted(members, key=lambda step: (len(step), step))
            self._add_rows([{"step": step} | _as_row(members[step]) for step in steps], path)
            return
        lists = {
            key: member
            for key, member in members.items()
            if isinstance(member, list) and _is_flat(member)
        }
        axis = find_name(lists, STEP_NAMES + EPOCH_NAMES)
        aligned = {
            key: values for key, values in lists.items() if axis and len(values) == len(lists[axis])
        }
        if aligned:
            self._add_lists(aligned, path)
        for key, member in members.items():
            if key == "trainhealth" and isinstance(member, dict) and "version" in member:
                self._read_metadata(member)
            elif key not in aligned:
                self._search(member, _below(path, key))

    def _is_trial(self, item: dict[str, Any]) -> bool:
        """Whether an item of a list holds a history of its own, and is no row."""
        if (step := find_name(item, STEP_NAMES)) and not isinstance(item[step], list):
            return any(map(self._is_rows, item.values()))
        return any(
            self._is_rows(cell)
            or (self._watched.match(key) and isinstance(cell, list) and len(cell) > 1)
            for key, cell in flattened(item)
        )

    def _is_rows(self, value: Any) -> bool:
        is_rows = isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)
        return is_rows and any(self._watched.match(key) for key, _ in flattened(value[0]))

    def _search_trials(self, trials: list[dict[str, Any]]) -> None:
        name, names = self._name, [self._name] * len(trials)
        if len(trials) > 1:
            names = [f"{name} [{label}]" for label in _labels(trials)]
        for self._name, trial in zip(names, trials, strict=True):
            self._search(trial, "")
        self._name = name

    def _add_lists(self, lists: dict[str, list[Any]], path: str) -> None:
        rows = (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
        self._add_rows(rows, path)

    def _add_rows(self, rows: Iterable[dict[str, Any]], path: str) -> None:
        prefix = _below(path, "")
        self._add_table(rows, path if prefix else self._title, prefix)

    def _add_table(self, rows: Iterable[dict[str, Any]], title: str, prefix: str) -> None:
        table = Table(self._watched, self._scratch, title=title, prefix=prefix, unit="index")
        for index, row in enumerate(rows):
            table.add(dict(flattened(row)), index)
        for part in table.runs(self._name, self._scratch, growing=False):
            run = self._run(part.name)
            run.notes += [note for note in part.notes if note not in run.notes]
            for tag, series in part.series.items():
                # Two parts of one file may use the same name.
                run.series[unused_tag(tag, run.series)] = series

    def _run(self, name: str) -> Run:
        return self._runs.setdefault(name, Run(name, self._scratch))

    def _read_metadata(self, state: dict[str, Any]) -> None:
        version = state["version"]
        if isinstance(version, int) and version > STATE_VERSION:
            raise InputError(
                f"its trainhealth data has version {version}, and this release reads "
                f"up to version {STATE_VERSION}: upgrade trainhealth"
            )
        try:
            counts = {tag: _counts(saved) for tag, saved in state["counts"].items()}
            histories = {
                tag: _history(history, counts.get(tag, Counts()))
                for tag, history in state["histories"].items()
            }
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise InputError("its trainhealth data is not as trainhealth wrote it") from None
        self.is_saved_state = True
        for tag, rows in histories.items():
            self._add_table(rows, tag, "")
        run = self._run(self._name)
        run.counts |= {tag: tally for tag, tally in counts.items() if tag not in run.series}


def _history(saved: dict[str, Any], counts: Counts) -> list[dict[str, Any]]:
    def restored(value: Any) -> float:
        number = math.nan if value is None else float(value)
        # A number beyond even float64 was saved as an infinity, but counted as an overflow.
        was_finite = math.isfinite(number) or not (counts.posinf or counts.neginf)
        return TOO_LARGE if counts.overflow and was_finite and abs(number) >= TOO_LARGE else number

    points = zip(saved["steps"], saved["values"], strict=True)
    return [{"step": step, "value": restored(value)} for step, value in points]


def _counts(saved: dict[str, Any]) -> Counts:
    numbers = {name: int(saved[name]) for name in ("total", *KINDS)}
    steps = {
        name: int(saved[name]) for name in ("first_step", "last_step") if saved[name] is not None
    }
    return Counts(**numbers, **steps)


def _labels(trials: list[dict[str, Any]]) -> list[str]:
    """The first name or setting that tells the trials apart, or else their index."""
    for key in (key for key, _ in flattened(trials[0])):
        if plain_name(key.rpartition("/")[2]) in (*RUN_NAMES, *DIVIDER_NAMES, "name", "lr"):
            values = [shortened(str(dict(flattened(trial)).get(key)), 80) for trial in trials]
            if len(set(values)) == len(trials):
                return [f"{key} {value}" for value in values]
    return [f"index {index}" for index in range(len(trials))]


def _below(path: str, key: str) -> str:
    return key if not path or path.lower() in _WRAPPERS else f"{path}/{key}"


def flattened(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, cell in row.items():
        if isinstance(cell, dict):
            yield from flattened(cell, f"{prefix}{key}/")
        else:
            yield prefix + key, cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _as_row(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"value": value}


def _is_flat(items: list[Any]) -> bool:
    return not any(isinstance(item, list | dict) for item in items)


def _is_point(item: Any) -> bool:
    """Whether it is `[step, value]`, or `[wall time, step, value]` as TensorBoard exports it."""
    if not (isinstance(item, list) and len(item) in (2, 3) and _is_flat(item)):
        return False
    return type(item[-2]) is int or (type(item[-2]) is float and item[-2].is_integer())
