"""The sentences that follow a detection's own, alike in alerts, errors and reports."""

from .._counts import KINDS
from .._text import printable, quoted
from .detection import Detection

ROLE_NAMES = {
    "loss": "the loss",
    "moving_target": "a loss whose target moves",
    "term": "a term of the loss",
    "evaluation": "an evaluation loss",
    "gradient_norm": "the gradient norm",
    "loss_scale": "the loss scale",
    "learning_rate": "the learning rate",
    "reward": "a reward",
    "other": "a statistic",
}


def facts(detection: Detection) -> list[str]:
    """What else the log knows, a line for each topic."""
    is_streak = detection.kind == "stopped" and detection.cause == "nonfinite"
    return [_history(detection), *context(detection)] if is_streak else context(detection)


def context(detection: Detection) -> list[str]:
    """The facts that are not about the tag's own values."""
    gauges = {"learning rate": detection.learning_rate, "gradient norm": detection.gradient_norm}
    lines = [_changes(gauges), _changes({"KL": detection.kl, "entropy": detection.entropy})]
    if detection.is_at_resume:
        lines.append(
            "It began right after a resume. Check that the weights, the optimizer's state, the "
            "learning rate and the position in the data were restored."
        )
    if detection.first_layer:
        name, movement, since = detection.first_layer
        lines.append(f"First layer to move: {quoted(name)} ({movement} since step {since}).")
    is_by_role = detection.cause in ("nonfinite", "divergence") and detection.kind != "stopped"
    if is_by_role and detection.role not in ("loss", "moving_target"):
        lines.append(
            f"It was taken for {ROLE_NAMES[detection.role]}, which does not decide the run's "
            "health. Watchdog(roles=...) can say otherwise."
        )
    return [line for line in lines if line]


def _history(streak: Detection) -> str:
    if streak.last_finite is None:
        sentences = ["It has never been finite."]
    else:
        step, value = streak.last_finite
        sentences = [f"Last finite value: {value:.4g} at step {step}."]
    if streak.rising_since is not None:
        sentences.append(f"It had been high since step {streak.rising_since}.")
    if bad := streak.first_bad:
        sentences.append(
            f"First tag to go bad: {quoted(bad.tag)} ({KINDS[bad.kind]}) at step {bad.first_step}."
        )
    return " ".join(sentences)


def _changes(changes: dict[str, tuple[float, float] | None]) -> str:
    clauses = [f"{name} {_change(*change)}" for name, change in changes.items() if change]
    return f"The {', and the '.join(clauses)}." if clauses else ""


def _change(before: float, now: float) -> str:
    if f"{before:.3g}" == f"{now:.3g}":
        return f"stayed at {now:.3g}"
    return f"{'rose' if now > before else 'fell'} from {before:.3g} to {now:.3g}"


def resume_advice(detection: Detection, checkpoint: str | None = None) -> str:
    """Where to go back to, as the start of a sentence."""
    if checkpoint:
        return f"Resume from '{printable(checkpoint)}'"
    if detection.resume_before_step is not None:
        return f"Resume from a checkpoint before step {detection.resume_before_step}"
    if detection.cause == "stalled":
        return "Check the learning rate, the labels, and that the optimizer has the parameters"
    return "Check the data and the weights that the run started from"


def alert_text(
    detection: Detection, checkpoint: str | None = None, *, handled: bool = False
) -> str:
    lines = [detection.message, *facts(detection)]
    is_passing = detection.kind == "nonfinite" and detection.cause == "nonfinite"
    if handled:
        lines.append("It will be rolled back unless it recovers.")
    elif detection.kind == "stalled" or not (is_passing or detection.resume_before_step is None):
        is_too_fast = detection.cause == "divergence" and not detection.is_at_resume
        rate = ", with a lower learning rate" if is_too_fast else ""
        lines.append(f"{resume_advice(detection, checkpoint)}{rate}.")
    return "\n".join(lines)
