"""What a watchdog writes into a run's log, so that `report` knows what was known live.

An entry is a JSON object with a "version" and one of these keys:

- "settings": the fields of `Settings`.
- "values": by tag, steps and values in turn. These are the values that were given to
  `Watchdog.update`, which a writer never sees. A non-finite one is a string. "metrics" lists
  the tags among them that a callback gave beside the loss.
- "detection": the fields of a `Detection` that was announced. If it stopped the run, the entry also
  has "stop", with the "checkpoint" that the error named.

Keys may be added, and a reader ignores those that it does not know. Any other change needs a new
version. In an event file, an entry is a string tensor for a plugin that TensorBoard does not have.
"""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict

from .detection import Detection
from .roles import Settings

VERSION = 1
PLUGIN = "trainhealth"
TAG = "trainhealth/journal"

Values = Mapping[str, list[tuple[int, float]]]


def settings_entry(settings: Settings) -> str:
    return _entry(settings=asdict(settings))


def values_entry(values: Values, metrics: Collection[str]) -> str:
    def flat(points: list[tuple[int, float]]) -> list[object]:
        return [it for step, x in points for it in (step, x if math.isfinite(x) else repr(x))]

    flattened = {tag: flat(points) for tag, points in values.items()}
    return _entry(values=flattened, metrics=[tag for tag in values if tag in metrics])


def detection_entry(detection: Detection) -> str:
    return _entry(detection=asdict(detection))


def stop_entry(detection: Detection, checkpoint: str | None) -> str:
    return _entry(detection=asdict(detection), stop={"checkpoint": checkpoint})


def _entry(**content: object) -> str:
    return json.dumps({"version": VERSION, **content}, separators=(",", ":"))
