"""Finding the histories in a JSON value, at any depth and in the shapes that programs give them."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..._counts import KINDS, STATE_VERSION, Counts
from ..._text import quoted
from ..refusal import Refusal
from .json_text import Documents
from .series import TOO_LARGE
from .table import EPOCH_NAMES, STEP_NAMES, Column, Runs, Table, columns_of, find_name

#: Keys that say that a history follows, and nothing about it.
_WRAPPERS = frozenset({"log_history", "history", "histories", "logs", "data"})


class Histories:
    """`title` is the tag for values that have no name of their own."""

    def __init__(self, runs: Runs, title: str) -> None:
        self._runs = runs
        self._title = title

    def read(self, documents: Documents) -> None:
        if not documents.lines:
            self._search(documents.values[0], "")
            return
        rows = (it if isinstance(it, dict) else {"value": it} for it in documents.values)
        columns = columns_of(dict(_flattened(row)) for row in rows)
        lines = documents.lines
        self._runs.add(
            Table(columns, len(lines), lambda row: f"line {lines[row]}", title=self._title)
        )

    def _search(self, value: Any, path: str) -> None:
        if isinstance(value, dict):
            self._search_object(value, path)
        elif not isinstance(value, list) or not value:
            return
        elif all(isinstance(item, dict) for item in value):
            self._add_rows(value, path)
        elif all(map(_is_point, value)):
            self._add_rows([{"step": point[-2], "value": point[-1]} for point in value], path)
        elif _is_flat(value):
            self._add_lists({"value": value}, path)
        elif self._runs.watches(path or self._title):
            raise Refusal(
                f"{quoted(path) if path else 'the list'} holds lists or objects that are neither "
                "[step, value] pairs nor rows"
            )

    def _search_object(self, members: dict[str, Any], path: str) -> None:
        if "version" in members and "counts" in members and "histories" in members:
            self._read_metadata(members)
            return
        if members and all(re.fullmatch("[0-9]+", key) for key in members):
            by_step = sorted(members.items(), key=lambda item: (len(item[0]), item[0]))
            rows = [(it if isinstance(it, dict) else {"value": it}, key) for key, it in by_step]
            if not any(isinstance(it, list) for it in members.values()):
                self._add_rows([{"step": step} | row for row, step in rows], path)
                return
        lists = {key: it for key, it in members.items() if isinstance(it, list) and _is_flat(it)}
        axis = find_name(lists, STEP_NAMES + EPOCH_NAMES)
        aligned = {key: it for key, it in lists.items() if axis and len(it) == len(lists[axis])}
        if aligned:
            self._add_lists(aligned, path)
        for key, member in members.items():
            if key == "trainhealth" and isinstance(member, dict) and "version" in member:
                self._read_metadata(member)
            elif key not in aligned:
                self._search(member, _below(path, key))

    def _add_lists(self, lists: dict[str, list[Any]], path: str) -> None:
        columns = {name: dict(enumerate(cells)) for name, cells in lists.items()}
        self._add(columns, max(map(len, lists.values())), path)

    def _add_rows(self, rows: Sequence[dict[str, Any]], path: str) -> None:
        self._add(columns_of(dict(_flattened(row)) for row in rows), len(rows), path)

    def _add(self, columns: dict[str, Column], size: int, path: str) -> None:
        prefix = _below(path, "")
        title = path if prefix else self._title
        self._runs.add(Table(columns, size, "index {}".format, title=title, prefix=prefix))

    def _read_metadata(self, state: dict[str, Any]) -> None:
        version = state["version"]
        if isinstance(version, int) and version > STATE_VERSION:
            raise Refusal(
                f"its trainhealth data has version {version}, and this release reads "
                f"up to version {STATE_VERSION}: upgrade trainhealth"
            )
        try:
            counts = {tag: _counts(it) for tag, it in state["counts"].items()}
            histories = {
                tag: _history(it, counts.get(tag, Counts()))
                for tag, it in state["histories"].items()
            }
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise Refusal("its trainhealth data is not as trainhealth wrote it") from None
        run = self._runs.run()
        for tag, columns in histories.items():
            self._runs.add(
                Table(columns, len(columns.get("step", ())), "index {}".format, title=tag)
            )
        run.counts |= {tag: it for tag, it in counts.items() if tag not in run.series}


def _history(saved: dict[str, Any], counts: Counts) -> dict[str, Column]:
    def restored(value: Any) -> float:
        number = math.nan if value is None else float(value)
        # A number beyond even float64 was saved as an infinity, but counted as an overflow.
        was_finite = math.isfinite(number) or not (counts.posinf or counts.neginf)
        return TOO_LARGE if counts.overflow and was_finite and abs(number) >= TOO_LARGE else number

    points = zip(saved["steps"], saved["values"], strict=True)
    return columns_of({"step": step, "value": restored(value)} for step, value in points)


def _counts(saved: dict[str, Any]) -> Counts:
    numbers = {name: int(saved[name]) for name in ("total", *KINDS)}
    steps = {
        name: int(saved[name]) for name in ("first_step", "last_step") if saved[name] is not None
    }
    return Counts(**numbers, **steps)


def _below(path: str, key: str) -> str:
    return key if not path or path.lower() in _WRAPPERS else f"{path}/{key}"


def _flattened(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, cell in row.items():
        if isinstance(cell, dict):
            yield from _flattened(cell, f"{prefix}{key}/")
        else:
            yield prefix + key, cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _is_flat(items: list[Any]) -> bool:
    return not any(isinstance(item, list | dict) for item in items)


def _is_point(item: Any) -> bool:
    """`[step, value]`, or `[wall time, step, value]` as TensorBoard and tensorboardX export it."""
    if not (isinstance(item, list) and len(item) in (2, 3) and _is_flat(item)):
        return False
    return type(item[-2]) is int or (type(item[-2]) is float and item[-2].is_integer())
