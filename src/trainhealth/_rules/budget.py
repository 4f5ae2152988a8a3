"""Which detections become alerts. Trouble that keeps returning must not flood the user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .detection import Cause, Detection

#: One more is kept for a run that is dead, and one for the stop: a dozen in all.
_MAX_ALERTS = 10
_MAX_SPIKES = 3
#: After three episodes, trouble in a tag that has healed before is news only once it has lasted
#: twice as long as any that healed, or for this share of the run.
_PROMPT_ALERTS = 6
_LASTING = 0.1


@dataclass(slots=True)
class AlertCounts:
    """One tag's share of the run's alerts. The fields are a stored format."""

    sent: int = 0
    spikes: int = 0
    #: The steps of the longest trouble that has healed.
    longest: int = 0
    #: The trouble that will be told if it lasts.
    waiting: Cause | None = None


def rationed(
    detection: Detection, own: AlertCounts, run: Sequence[AlertCounts], *, is_dead: bool
) -> Detection:
    """Count the detection as an alert of its tag, or mark it as muted."""
    sent, kind = sum(counts.sent for counts in run), detection.kind
    is_muted, remark = sent >= _MAX_ALERTS + is_dead, ""
    if kind == "spike":
        own.spikes += 1
        spikes = sum(counts.spikes for counts in run)
        is_muted = spikes > _MAX_SPIKES or sent >= _PROMPT_ALERTS
        remark = " Later spikes are only counted." if spikes == _MAX_SPIKES else ""
    elif kind in ("divergence", "collapse") and sent >= _PROMPT_ALERTS and not is_dead:
        longest = max(counts.longest for counts in run)
        wait = min(2 * longest, _LASTING * detection.step)
        if own.longest and detection.step - detection.first_step < wait:
            is_muted, own.waiting = True, detection.cause
    if is_muted:
        return replace(detection, is_muted=True)
    own.sent += 1
    if sent + 1 == _MAX_ALERTS:
        remark = " This run has had many alerts, so only its death will send another."
    return replace(detection, message=detection.message + remark)
