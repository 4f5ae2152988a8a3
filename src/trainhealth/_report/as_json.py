"""The `--json` format, which docs/cli.md describes.

Scripts depend on it. Keys may be added; any other change needs a new `VERSION`.
"""

import json
from typing import Any

from .._logs.discover import Problem
from .diagnosis import Curve, Diagnosis

VERSION = 1


def to_json(diagnoses: list[Diagnosis], problems: list[Problem], *, indent: int | None) -> str:
    """The report as JSON in ASCII, which suits any encoding and holds no control codes."""
    report = {
        "version": VERSION,
        "runs": [_run(diagnosis) for diagnosis in diagnoses],
        "problems": [{"path": problem.path, "message": problem.message} for problem in problems],
    }
    return json.dumps(report, indent=indent, allow_nan=False)


def _run(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "name": diagnosis.name,
        "verdict": diagnosis.health,
        "reason": diagnosis.reason,
        "cause": diagnosis.summary.cause,
        "ending": diagnosis.ending,
        "last_healthy_step": diagnosis.last_healthy_step,
        "resume_before_step": diagnosis.summary.resume_before_step,
        "watched": [_curve(curve) for curve in diagnosis.curves],
        "nonfinite": [
            {
                "tag": bad.tag,
                "kind": bad.kind,
                "first_step": bad.first_step,
                "last_step": bad.last_step,
                "count": bad.values,
            }
            for bad in diagnosis.bad_tags
        ],
        "alerts": [
            {
                "kind": alert.kind,
                "tag": alert.tag,
                "first_step": alert.first_step,
                "step": alert.step,
                "message": alert.message,
            }
            for alert in diagnosis.alerts
        ],
        "notes": diagnosis.notes,
    }


def _curve(curve: Curve) -> dict[str, Any]:
    summary = curve.summary
    step, value = summary.last_finite or (None, None)
    return {
        "tag": summary.tag,
        "verdict": summary.health,
        "role": summary.role,
        "onset_step": None if summary.health == "healthy" else summary.onset,
        "last_finite_step": step,
        "last_finite_value": value,
        "hidden_nan_step": curve.hidden_at,
    }
