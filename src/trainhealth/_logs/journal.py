"""Reading the entries of a watchdog's journal into a run. `_rules.journal` has the format."""

import json
from typing import Any, get_args

from .._counts import STEP_LIMIT
from .._rules.detection import Detection, known_fields
from .._rules.journal import VERSION, EndingKind
from .._rules.roles import Settings
from .series import Ending, LoggedStop, Run, Series

#: For entries from before "guarded" was added.
_GUARDED_BY_DEFAULT = ("guard/loss", "guard/loss_2")


def take_entry(run: Run, text: bytes, step: int) -> bool:
    """Add what an entry says to `run`. False if it is damaged, or of a later version."""
    try:
        entry = json.loads(text)
        if entry["version"] > VERSION:
            return False
        _take(run, entry, step)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return True


def _take(run: Run, entry: dict[str, Any], step: int) -> None:
    if "settings" in entry:
        run.settings = Settings(**known_fields(Settings, entry["settings"]))
        run.last_skipped_step = -1
    for tag, flat in entry.get("values", {}).items():
        points = _points(flat)
        series = run.updates.setdefault(tag, Series(run.scratch))
        abandoned = series.abandoned
        for point in points:
            series.add(*point)
        if series.abandoned > abandoned:  # the steps have gone back
            run.last_skipped_step = -1
    run.metrics.update(entry.get("metrics", ()))
    run.guarded.update(entry.get("guarded", _GUARDED_BY_DEFAULT))
    if "skipped" in entry:
        run.skipped, run.last_skipped_step = int(entry["skipped"]), step
    if entry.get("ending") in get_args(EndingKind):
        checkpoint = entry["checkpoint"] and str(entry["checkpoint"])
        run.ending = Ending(entry["ending"], str(entry["text"]), checkpoint, run.ends())
    if "detection" in entry:
        detection = Detection.from_dict(entry["detection"])
        if "stop" in entry:
            checkpoint, was_raised = entry["stop"]["checkpoint"], entry["stop"].get("raised", True)
            run.stop = LoggedStop(step, run.ends(), detection, checkpoint, bool(was_raised))
        elif detection.kind in ("rollback", "layer", "finding"):
            run.events.append(detection)


def _points(flat: list[Any]) -> list[tuple[int, float]]:
    points = [(int(step), float(x)) for step, x in zip(flat[::2], flat[1::2], strict=True)]
    return [point for point in points if abs(point[0]) < STEP_LIMIT]
