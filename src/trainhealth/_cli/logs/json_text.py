"""The text of JSON and JSON Lines, as programs write it that do not keep to the standard."""

import json
import math
import re
from collections import Counter
from itertools import accumulate
from typing import Any

from ..._json import loads
from ..._json.numbers import nonfinite_name
from ..._json.walk import MAX_DEPTH
from ..refusal import Refusal

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
# The last choice is a number that may lie beyond float64, which parsers refuse or read as infinite.
_TOKEN = re.compile(
    rf"{_STRING}|(?<![\w.+-])(?P<number>[+-]?(?:nan|inf(?:inity)?|[\d.]++e\+?\d{{3,}}))\b",
    re.IGNORECASE,
)
_SUSPECT = re.compile(r"nan|inf|e\+?\d{3}", re.IGNORECASE)
_NOT_A_BRACKET = re.compile(rf'(?:{_STRING}|[^"\[\]{{}}]++)++')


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


class Documents:
    """The one value of a JSON file, or the values of JSON Lines with their line numbers.

    `torn_line` is a last line that was left out because it is cut off.
    """

    def __init__(self, strict_text: str) -> None:
        self.values: list[Any] = []
        self.lines: list[int] = []
        self.torn_line: int | None = None
        text = re.sub(r"\r\n?", "\n", strict_text)
        _check_depth(text[: 2**16])  # refuses most without a pass over a large file
        _check_depth(text)
        try:
            self.values.append(loads(text))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
                raise _refusal(error, error.lineno) from None
            self._read_lines(text.split("\n"))
        except ValueError as error:
            raise Refusal(str(error)) from None

    def _read_lines(self, lines: list[str]) -> None:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                self.values.append(loads(line))
                self.lines.append(number)
            except json.JSONDecodeError as error:
                if number < len(lines) or not self.values:
                    raise _refusal(error, number) from None
                self.torn_line = number
            except ValueError as error:
                raise Refusal(f"line {number}: {error}") from None


def _check_depth(text: str) -> None:
    brackets = _NOT_A_BRACKET.sub("", text)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if any(depth > MAX_DEPTH for depth in depths):
        raise Refusal(f"its JSON is nested more deeply than the limit of {MAX_DEPTH} levels")


def _refusal(error: json.JSONDecodeError, line: int) -> Refusal:
    rest = error.doc[error.pos :].strip()
    if not rest or (error.msg.startswith("Unterminated") and "\n" not in rest):
        cause = "it is cut off"
    elif rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif rest.startswith("'"):
        cause = "JSON needs double quotes"
    elif error.doc[: error.pos].rstrip().endswith(",") and rest.startswith(("]", "}")):
        cause = "a comma follows the last item"
    else:
        cause = error.msg.removesuffix(" at")
    return Refusal(f"line {line}, column {error.colno} is not valid JSON: {cause}")
