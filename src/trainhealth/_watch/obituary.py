"""From a fatal verdict to the error that says what happened, where it began and what to do."""

from collections.abc import Iterable

from .._counts import KINDS
from .._errors import DivergenceError, NonFiniteLossError, TrainingHealthError
from .._text import quoted
from .herald import Feeder
from .verdict import Verdict


def error_for(
    verdict: Verdict, feeders: Iterable[Feeder], advice: str | None
) -> TrainingHealthError:
    """`advice` takes the place of the message's usual last line."""
    tag, first_step, step = verdict.tag, verdict.first_step, verdict.step
    if verdict.kind == "divergence":
        usual = f"Resume from a checkpoint before step {first_step}, with a lower learning rate."
        message = f"{verdict.message}\n{advice or usual}"
        return DivergenceError(message, tag=tag, first_step=first_step, step=step)
    return NonFiniteLossError(
        _explain_streak(verdict, feeders, advice),
        tag=tag,
        first_step=first_step,
        step=step,
        count=verdict.count,
        ranks=verdict.ranks,
    )


def _explain_streak(verdict: Verdict, feeders: Iterable[Feeder], advice: str | None) -> str:
    if verdict.last_finite is None:
        last_step = None
        facts = ["It has never been finite."]
    else:
        last_step, value = verdict.last_finite
        facts = [f"Last finite value: {value:.4g} at step {last_step}."]
    # The update made from the last finite loss is the likeliest to have spoilt the weights.
    suspects = [verdict.first_step if last_step is None else last_step]
    if verdict.rising_since is not None:
        facts.append(f"It had been high since step {verdict.rising_since}.")
        suspects.append(verdict.rising_since)

    culprits = [found for feeder in feeders if (found := feeder.first_bad(last_step))]
    if culprits:
        tag, kind, step = min(culprits, key=lambda found: found[2])
        # A loss that was given to `update` is not in the writer's books, and may have come first.
        if tag != verdict.tag and step <= verdict.first_step:
            facts.append(f"First tag to go bad: {quoted(tag)} ({KINDS[kind]}) at step {step}.")
            suspects.append(step)

    if last_step is None:
        usual = "Check the data and the weights that the run started from"
    else:
        usual = f"Resume from a checkpoint before step {min(suspects)}"
    return "\n".join(
        [
            verdict.message,
            " ".join(facts),
            advice or f"{usual}; trainhealth.Guard can name the sample or module.",
        ]
    )
