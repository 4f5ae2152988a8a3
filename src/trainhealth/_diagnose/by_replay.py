"""From a batch that failed in `loss_fn` or in the backward pass to a finding.

Samples are accused last, because every other cause can make an innocent one look guilty:

1. Replay the real batch under its random state, traced. It must fail alike, and each time.
2. The trace leads to a parameter or a buffer, or weights are enormous: weights, or optimizer.
3. Replay it under other seeds. If it passes under one, chance plays a part.
4. Replay a batch that passed before. If it fails now: chance, weights or model.
5. Isolate samples. Where chance plays a part, they must also raise the rate of failure.
6. A sample with ordinary values is sound if it passes under other weights or among other samples,
   or if healthy samples can fail in the same operation. Then the formula is at fault.
7. Where loading draws random numbers, load the batch again and again, and see who fails then.

A spike is diagnosed in the same way, with a bar between the batch and one that passed.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from torch.optim import Optimizer

from .._batches.failure import Failure, OutOfBudget
from .._batches.reload import Refetcher
from .._batches.tree import spelled, tensors
from .._model.context import ForwardContext
from .._model.modules import Names, place
from .._values.tensors import largest_finite
from .bisection import Trial, Unbuildable
from .calls import ModelCall
from .causes import KnownCause, bfloat16_for_float16, float16_range, under_other_weights
from .finding import Finding, Verdict, accusing, only_suspected, opening
from .own_loss import LossSettings
from .replay import Replayer, ReplayResult
from .retries import cleared_if_random
from .tracing import Source
from .tracked_batch import TrackedBatch
from .trial_batches import Search, TrialBatches
from .weights import DIVERGED, blame, enormous, largest, nonfinite_weights

_REPLAYS = 200
_OTHER_SEEDS = 4
#: A device that fails at random fails in some replays too, and would get any sample accused.
_REPEATS = 2
#: A sample that fails by chance is named if the batch fails under 4 of 16 seeds and the rest never.
_PAIRED_SEEDS, _PAIRED_FAILURES = 16, 4
#: Weights that suffice to explain a good batch's failure.
_LARGE = 1e4
#: A good batch whose loss is this many times the run's first one is about to fail too.
_BLOWN_UP = 1e3
#: If this many different samples fail and none passes, the data is not the cause.
_MANY_SAMPLES = 4
#: A spike recurs if the batch exceeds a good one by this many times the good one's level.
_LOSS_EXCESS, _GRADIENT_EXCESS = 0.5, 2.0
#: A part of a batch is mentioned if it is this many times larger than in a good one.
_EXTREME = 30
#: A sample in which a failure shows is itself bad if its values are so many times the usual.
UNUSUAL = 10
#: A replay has not repeated a pass whose result was so many times larger.
NOT_REPEATED = 100

OUT_OF_BUDGET = "The search for samples ran out of budget."
UNLUCKY_MASK = "It depends on chance: loaded again, the same samples have labels."
_NO_SINGLE_SAMPLE = "No single sample could be shown to cause it."
_IN_COMPANY = (
    "Samples pass by themselves and most pairs of them fail, so look at how padding is treated."
)
_SOUND = "The data is ordinary: whether it fails depends on the weights or on the other samples."
_OWN_GENERATOR = "It likely depends on chance: loss_fn draws from a generator of its own."
_DEVICE_LOST = (
    "The device is lost, most often to a token id or a label that is out of range. To name the "
    "sample, run trainhealth.scan with the model on the CPU."
)
_LINGERS = (
    "A batch that passed before now fails too. The bad value may have stayed in the model, in a "
    "large buffer or a plain attribute, which a skipped step does not put back."
)


@dataclass(frozen=True, slots=True)
class FailedBatch:
    """A batch that failed, and all else that is known when its diagnosis begins."""

    failure: Failure
    tracked_batch: TrackedBatch
    context: ForwardContext
    #: A batch that passed, and the first finite loss of the run.
    good: TrackedBatch | None = None
    first_loss: float | None = None
    #: The real losses of this batch and of the good one, where they are known.
    losses: tuple[float, float] | None = None
    optimizer: Optimizer | None = None
    #: What a replay multiplies the loss by for its backward pass.
    grad_scale: float = 1.0
    #: What the model was called with, for this batch and for the good one.
    call: ModelCall | None = None
    good_call: ModelCall | None = None
    good_context: ForwardContext | None = None
    #: False if `tracked_batch` is not what a `loss_fn` takes, so that only `call` is evidence.
    can_call_loss_fn: bool = True
    #: Whether the batch's own NaN has spoiled weights that the loop is about to put back.
    are_weights_in_flux: bool = False
    #: Why the weights are to blame even if only some samples fail, or "".
    divergence: str = ""
    #: What to do about bad weights if training has not made them so, or "".
    advice: str = ""
    loss_settings: LossSettings = LossSettings()  # noqa: RUF009 (it is a tuple)

    @property
    def good_batch(self) -> Any:
        return self.good.batch if self.good else None

    def extremes(self) -> str:
        return extremes(self.tracked_batch.batch, self.good_batch)

    def blame_weights(self, finding: Finding, fact: str) -> Finding:
        """Give the verdict against weights that are finite."""
        return replace(finding, verdict="weights", _reason=f"{fact} {self.advice or DIVERGED}")

    def blame_nonfinite_weights(self, finding: Finding, names: Names) -> Finding | None:
        if not (spoiled := nonfinite_weights(names)):
            return None
        verdict, reason = blame(spoiled, self.optimizer, self.advice)
        return replace(finding, verdict=verdict, module=spoiled[0].module, _reason=reason)


def device_lost(failure: Failure, pending: Sequence[TrackedBatch]) -> Finding:
    """List the batches that may have caused a device-side assert, which surfaces late."""
    finding = opening(replace(failure, module=None), _DEVICE_LOST)
    if indices := tuple(index for batch in pending for index in batch.origin.indices):
        return replace(finding, batch=indices)
    return pending[-1].annotate(finding)


def traced(outcome: ReplayResult) -> Finding:
    """Make a finding from the place and the cause that a traced replay has shown."""
    assert outcome.failure is not None
    finding, source, cause = opening(outcome.failure), outcome.source, outcome.cause
    if outcome.failure.kind == "error":
        op = outcome.raising_op
        sentence = f"It was raised in {place(finding.module)}{f' ({op})' if op else ''}."
        finding = replace(finding, op=op, _source=sentence)
    elif source is not None:
        finding = replace(finding, module=source.module, op=source.op, _source=str(source))
        finding, cause = replace(finding, _cause=source.holder), cause or source.edge
    return explained(finding, cause) if cause else finding


def explained(finding: Finding, cause: KnownCause) -> Finding:
    """Add a known cause and its remedy to a finding, once."""
    if finding._cause == cause.name:
        return finding
    message = "; ".join(filter(None, [finding._message.rstrip("."), cause.fact]))
    source = "\n".join(filter(None, [finding._source, cause.advice]))
    return replace(finding, _message=f"{message}.", _source=source, _cause=cause.name)


def extremes(batch: Any, good: Any, ratio: float = _EXTREME) -> str:
    """Describe the part of a batch that is far larger than in a good one, or return ""."""
    usual = {path: largest_finite(tensor) for path, tensor in tensors(good).items()}
    for path, tensor in tensors(batch).items():
        if (size := largest_finite(tensor)) > ratio * usual.get(path, 0) > 0:
            name = spelled("batch", path)
            return f"{name} reaches {size:,.3g}, and {usual[path]:,.3g} in a batch that passed."
    return ""


class Diagnoser:
    """Diagnoses a batch in a replayer's session. `finding` holds what is known so far.

    `is_model_alone` says that the replayer runs only the model. A bad output then stands for a bad
    loss or gradient, whichever was seen.
    """

    def __init__(
        self,
        failed: FailedBatch,
        replayer: Replayer,
        refetcher: Refetcher | None,
        *,
        backward: bool = False,
        replays: float = _REPLAYS,
        is_model_alone: bool = False,
    ) -> None:
        self.finding = opening(failed.failure)
        self._failed, self._batch = failed, failed.tracked_batch.batch
        self._replayer = replayer
        self._trials = TrialBatches(failed.tracked_batch, failed.good, refetcher)
        self._backward = backward or failed.failure.needs_backward
        self._replays_left = replays
        self._is_model_alone = is_model_alone
        self._search: Search | None = None
        self.cause: KnownCause | None = None
        self._source: Source | None = None
        self._is_fragile: bool | None = None
        self._copies_fail: bool | None = None
        #: Of a spike: what a good batch gives, and the level above which a replay has failed.
        self._usual, self._bar = math.nan, math.inf

    def run(self) -> Finding:
        try:
            return self._decide_spike() if self._failed.failure.kind == "spike" else self._decide()
        except OutOfBudget:
            return self._conclude("inconclusive", OUT_OF_BUDGET)

    def recurs(self) -> bool:
        """Whether the batch fails again as it did. It takes two replays at most."""
        if self._failed.failure.kind == "spike":
            return self._set_bar() > self._bar
        return self._is_alike(self._replay(self._batch))

    def each_sample(self, finding: Finding) -> Iterator[Finding]:
        """Split the finding of `run`, since samples of one batch may fail for different reasons."""
        search = self._search
        if finding.verdict != "sample" or not search or len(search.proofs) < 2:
            yield finding
            return
        for member, trial in search.proofs.items():
            outcome = self._trace(search.build(trial))
            yield self._naming(traced(outcome) if outcome.failure else finding, search, [member])

    def _decide(self) -> Finding:
        """Repeat the failure with a trace, and rule out the weights."""
        failed = self._failed
        outcome = self._trace(self._batch)
        if not self._is_alike(outcome):  # some kernels refuse to be traced
            outcome = replace(self._replay(self._batch), was_random=True)
        if not (outcome.failure and self._is_alike(outcome)):
            return self._not_repeated(outcome.failure)
        module = outcome.failure.module if failed.failure.kind == "error" else failed.failure.module
        self.finding = traced(replace(outcome, failure=replace(failed.failure, module=module)))
        self.cause, self._source = outcome.cause, outcome.source
        if finding := self._blame_weights():
            return finding
        if not self._fails_each_time():
            return self._not_repeated()
        return self._compare_with_good(was_random=outcome.was_random)

    def _compare_with_good(self, *, was_random: bool) -> Finding:
        """Rule out chance and the model, with other seeds and a batch that passed before."""
        seeds = range(_OTHER_SEEDS if was_random else 0)
        by_chance = not all(self.fails(self._batch, seed) for seed in seeds)
        if good := self._failed.good:
            control = self._replay(good.batch)
            if control.failure:
                return self._blame_chance() if by_chance else self._blame_model()
            if finding := self._blame_growth(control.loss):
                return finding
        return self._isolate(by_chance=by_chance)

    def _isolate(self, *, by_chance: bool) -> Finding:
        """Search the batch for guilty samples."""
        failed, trials, source = self._failed, self._trials, self._source
        is_empty = self.cause is not None and self.cause.name == "no labels"
        if is_empty and trials.passes_when_loaded_anew(self.fails):
            return self._conclude("rng", UNLUCKY_MASK)
        search = self._search = self._find_culprits()
        if by_chance and not (search and self._raises_the_rate(search)):
            return self._blame_chance()
        if search and search.proofs:
            if failed.divergence and not self.cause:
                return failed.blame_weights(self.finding, failed.divergence)
            if self._is_commonplace(search):
                return self._conclude("model", _IN_COMPANY)
            return self._blame_samples(search)
        if search and is_empty:
            return self._blame_all(search)
        if trials.fails_at_this_size_only(self.fails):
            size = len(trials.keys)
            reason = f"Healthy samples fail too in a batch of {size}: consider drop_last=True."
            return self._conclude("model", reason)
        in_batch = source is not None and source.nature == "batch"
        if search and search.all_failed >= _MANY_SAMPLES and not (failed.good or in_batch):
            return self._blame_model()
        if search and source and source.edge and not search.all_failed:
            return self._conclude("model", "No single sample causes it, so fix the formula.")
        return self._conclude("inconclusive", _NO_SINGLE_SAMPLE)

    def _find_culprits(self) -> Search | None:
        """Search the batch. A batch of one is guilty if another batch of one has passed."""
        search = self._trials.search(self.fails)
        tracked_batch, good = self._failed.tracked_batch, self._failed.good
        if (search and search.proofs) or not (good and tracked_batch.size == good.size == 1):
            return search
        batches = tracked_batch.batch, good.batch
        keys = tracked_batch.origin.keys if tracked_batch.is_faithful() else None
        return Search({0: (0,)}, (1,), build=lambda trial: batches[trial[0]], size=1, keys=keys)

    def _decide_spike(self) -> Finding:
        """Rule out the weights and chance, and search for the samples that clear the bar."""
        failed = self._failed
        if reason := failed.divergence or enormous(self._replayer.names):
            return failed.blame_weights(self.finding, reason)
        if failed.good is None:
            return self._conclude("inconclusive", "There is no good batch to compare it with.")
        size = self._set_bar()
        if self._was_far_larger(size):
            return self._not_repeated()
        others = (self._replay(self._batch, seed=n) for n in range(_OTHER_SEEDS))
        if all(0 <= self._size(outcome) < size / UNUSUAL for outcome in others):
            return self._blame_chance()
        if self._usual > UNUSUAL * self._size(self._replay(failed.good.batch, seed=0)) >= 0:
            return self._blame_chance()  # the same draw makes any batch extreme
        if not size > self._bar:
            return self._conclude(
                "inconclusive",
                f"Replayed, it gives {size:,.3g} and a batch that passed {self._usual:,.3g}, so no "
                "sample stands out. Look at the last updates and the learning rate.",
            )
        if not self._fails_each_time():
            return self._not_repeated()
        if not self._is_model_alone:
            self.finding = replace(self.finding, _source=failed.extremes())
        if finding := self._blame_growth(self._replay(failed.good.batch).loss):
            return finding
        search = self._find_culprits()
        if search and (search := self._with_margin(search)):
            return self._blame_samples(search)
        return self._conclude("inconclusive", "No single sample makes the batch extreme.")

    def _was_far_larger(self, size: float) -> bool:
        """Whether the real loss dwarfs its replay, also if the loop has scaled all its losses."""
        if not (self._failed.losses and self._failed.failure.is_of_loss) or self._is_model_alone:
            return False
        real, good = map(abs, self._failed.losses)
        return real > NOT_REPEATED * abs(size) * max(1.0, good / (abs(self._usual) or math.inf))

    def _set_bar(self) -> float:
        """Set the level above which a replay counts as a spike, and return the batch's own."""
        good, size = self._failed.good, self._size(self._replay(self._batch))
        usual = self._usual = self._size(self._replay(good.batch)) if good else math.nan
        excess = _LOSS_EXCESS if self._failed.failure.is_of_loss else _GRADIENT_EXCESS
        # Far from both, on whichever scale: halfway, or for a large ratio a hundredth of the way.
        halfway = math.sqrt(size * usual) if size > usual > 0 else (size + usual) / 2
        self._bar = max(usual + excess * abs(usual), halfway, usual + (size - usual) / 100)
        return size

    def _with_margin(self, search: Search) -> Search | None:
        """Keep the culprits that clear the bar by far, since any hard sample may just reach it."""
        if search.rest is None:
            return None
        level = self._size(self._replay(search.build(search.rest))) + (self._bar - self._usual) / 2
        clear = {
            member: trial
            for member, trial in search.proofs.items()
            if self._size(self._replay(search.build(trial))) > level
        }
        return search.narrowed_to(clear) if clear else None

    def _size(self, outcome: ReplayResult) -> float:
        return outcome.loss if self._failed.failure.is_of_loss else outcome.gradient_norm

    def _not_repeated(self, other: Failure | None = None) -> Finding:
        """Conclude from a replay that passed, or that failed in some `other` way."""
        failed, self.finding = self._failed, opening(self._failed.failure)
        if finding := failed.blame_nonfinite_weights(self.finding, self._replayer.names):
            return finding
        losses = [self._replay(self._batch).loss for _ in range(3)]
        if all(abs(one - two) > abs(one) / 100 for one, two in combinations(losses, 2)):
            return self._conclude("rng", "It depends on chance: no two replays are alike.")
        if self._replayer.own_generators.have_advanced():
            return self._conclude("rng", _OWN_GENERATOR)
        instead = f"ended otherwise ({other})" if other else "passed"
        reason = (
            f"Replayed with the same random state, the batch {instead}. The cause is outside "
            "loss_fn, or depends on something besides batch, weights and random state."
        )
        is_open = not other and failed.failure.kind in ("loss", "gradient", "spike")
        return replace(self.finding, _reason=reason, _doubt="passed" if is_open else "")

    def _blame_weights(self) -> Finding | None:
        """Blame weights that the trace leads to, or that are non-finite or enormous."""
        failed, source, names = self._failed, self._source, self._replayer.names
        if source and source.nature == "weights":
            self.finding = replace(self.finding, module=source.module, op=source.op)
            spoiled = nonfinite_weights(names, did_harm=True)
            return self._conclude(*blame(spoiled, failed.optimizer, failed.advice))
        if failed.failure.kind == "error" or (source and source.nature == "batch"):
            return None
        if source is None and (finding := failed.blame_nonfinite_weights(self.finding, names)):
            return finding
        return failed.blame_weights(self.finding, fact) if (fact := enormous(names)) else None

    def _blame_growth(self, loss: float) -> Finding | None:
        first = self._failed.first_loss
        if first is None or abs(loss) <= _BLOWN_UP * max(1.0, abs(first)):
            return None
        fact = f"A batch that passed has a loss of {loss:.3g}; the run began at {first:.3g}."
        return self._failed.blame_weights(self.finding, fact)

    def _blame_model(self) -> Finding:
        """Choose between weights and code, when the good batch fails too, or else all samples."""
        failed, (size, weight) = self._failed, largest(self._replayer.names)
        passed = failed.good is not None
        fact = "A batch that passed before now fails too." if passed else "All samples tried fail."
        source = self._source if failed.failure.kind != "error" else None
        overflowed = source and source.has_overflowed
        if size > _LARGE or (passed and overflowed and weight and not self.cause):
            return failed.blame_weights(self.finding, f"{fact} {weight} reaches {size:.3g}.")
        if self.cause:
            return self._conclude("model", fact)
        if failed.divergence:
            return failed.blame_weights(self.finding, f"{fact} {failed.divergence}")
        if finding := failed.blame_nonfinite_weights(self.finding, self._replayer.names):
            return finding
        if source and source.nature == "batch":
            return self._conclude("inconclusive", _LINGERS)
        reason = f"{fact} The weights are finite, so look at the code of the model or the loss."
        return self._conclude("model", reason)

    def _blame_all(self, search: Search) -> Finding:
        """Accuse all samples of a batch with no labels, if each fails by itself.

        One label is enough for a batch to pass, so none of them makes healthy samples fail.
        """
        if search.all_failed and not self._failed.good:
            return self._conclude("model", "All samples tried fail.")
        members = list(range(search.size))
        is_by_chance = search.keys is None and bool(self._trials.keys)
        if is_by_chance or not all(self.fails(search.filled_with([member])) for member in members):
            return self._conclude("inconclusive", _NO_SINGLE_SAMPLE)
        reason = "Each fails by itself, and other samples pass."
        return self._naming(self._conclude("sample", reason), search, members)

    def _blame_chance(self) -> Finding:
        return self._conclude("rng", "It depends on chance: the batch passes under other seeds.")

    def _blame_samples(self, search: Search) -> Finding:
        """Accuse the culprits of a search, unless they are cleared by further trials."""
        members = list(search.proofs)
        if self._source and self._source.edge and self._source.edge.name == "mask":
            finding = self._naming(self.finding, search, members)
            return only_suspected(finding, "model", "The mask is at fault, not the data.")
        proofs = self._confirmed_proofs(search)
        if not proofs:
            verdict: Verdict = "inconclusive" if self._failed.failure.kind == "spike" else "model"
            return only_suspected(self._naming(self.finding, search, members), verdict, _SOUND)
        search = self._search = search.narrowed_to(proofs)
        them = "it" if len(proofs) == 1 else "them"
        if search.rest is not None:
            reason = f"The batch passes without {them}."
        else:
            reason = f"Healthy samples fail along with {them}. There may be more culprits."
        if search.is_indirect:
            reason += " (Shown on the samples loaded again, which differ from the real batch.)"
        if search.keys is None and self._trials.keys:
            reason += (
                " This is no dataset index: collate_fn, or the code between track() and loss(),"
                " may have changed the order of the rows."
            )
        finding = self._naming(self._conclude("sample", reason), search, list(proofs))
        is_data_bad = all(self._is_data_bad(search, member) for member in proofs)
        return cleared_if_random(finding, self._trials, self.fails, is_data_bad=is_data_bad)

    def _confirmed_proofs(self, search: Search) -> dict[int, Trial]:
        """The proofs against the culprits that are not sound, as far as the budget reaches."""
        proofs: dict[int, Trial] = {}
        try:
            for member, trial in search.proofs.items():
                if not self._is_sound(search, member):
                    proofs[member] = trial
        except OutOfBudget:
            if not proofs:
                raise
        return proofs

    def _is_data_bad(self, search: Search, member: int) -> bool:
        """Whether a sample that fails holds NaN, unusual values or a known mistake."""
        holds_nan = self._source and self._source.nature == "batch"
        if holds_nan or (self.cause and self.cause.name != "float16"):
            return True
        good, rest = self._failed.good, search.rest
        batch = search.build(search.proofs[member])
        return bool(extremes(batch, good.batch if good else rest and search.build(rest), UNUSUAL))

    def _is_sound(self, search: Search, member: int) -> bool:
        """Whether a sample that fails has merely met the wrong weights or the wrong samples."""
        if self._is_data_bad(search, member):
            return False
        trial, rest = search.proofs[member], search.rest
        others = [other for other in trial if other != member]
        alone = self._failing_copies(search, member)
        fails_by_itself = alone is not None and not self._do_copies_fail(search, others)
        may_need_others = search.keys and not fails_by_itself
        if may_need_others and self._trials.passes_among_others(member, self.fails):
            return True
        batch = search.build(trial) if alone is None else alone  # other weights may not suit others
        if under_other_weights(self._replayer.trained(), lambda: not self.fails(batch)):
            return True
        if self._is_fragile is None:
            self._is_fragile = self._fails_on_healthy(search, others or rest or ())
        return self._is_fragile

    def _do_copies_fail(self, search: Search, healthy: Sequence[int]) -> bool:
        """Whether a batch of copies fails even of a healthy sample, and so proves nothing."""
        if self._copies_fail is None and healthy:
            self._copies_fail = self._failing_copies(search, healthy[0]) is not None
        return bool(self._copies_fail)

    def _failing_copies(self, search: Search, member: int) -> Any:
        """A batch of copies of one sample, if that fails, and else None."""
        with contextlib.suppress(Unbuildable):
            if self.fails(batch := search.filled_with([member])):
                return batch
        return None

    def _fails_on_healthy(self, search: Search, healthy: Sequence[int]) -> bool:
        """Whether healthy samples reach the same edge, as twins or under other weights."""
        source = self._source
        if not (healthy and source and source.edge):
            return False

        def fails_alike(members: Sequence[int]) -> bool:
            again = self._replay(search.filled_with(members), trace=True).source
            return again is not None and (again.op, again.module) == (source.op, source.module)

        with contextlib.suppress(Unbuildable):
            is_reached = under_other_weights(self._replayer.trained(), lambda: fails_alike(healthy))
            return is_reached or fails_alike(healthy[:1])
        return False

    def _is_commonplace(self, search: Search) -> bool:
        """Whether most samples fail in company as the accused do."""
        if search.keys is not None:
            with contextlib.suppress(OutOfBudget):  # the proofs stand
                accused = [search.keys[member] for member in search.proofs]
                return self._trials.fails_for_most_pairs(accused, self.fails)
        return False

    def _naming(self, finding: Finding, search: Search, members: list[int]) -> Finding:
        """Accuse these members, by their dataset indices if those are known."""
        if search.keys is None:
            return self._failed.tracked_batch.accusing_rows(finding, members)
        return accusing(finding, (search.keys[member] for member in members))

    def _raises_the_rate(self, search: Search) -> bool:
        """Whether the batch fails under several seeds, and without its culprits under none."""
        if search.rest is None:
            return False
        seeds = range(_PAIRED_SEEDS)
        rest = search.build(search.rest)
        if any(self.fails(rest, seed) for seed in seeds):
            return False
        failures = sum(self.fails(self._batch, seed) for seed in seeds)
        return failures >= _PAIRED_FAILURES

    def _fails_each_time(self) -> bool:
        return all(self.fails(self._batch) for _ in range(_REPEATS))

    def fails(self, batch: Any, seed: int | None = None) -> bool:
        outcome = self._replay(batch, seed=seed)
        return outcome.failure is not None or self._size(outcome) > self._bar

    def _is_alike(self, outcome: ReplayResult) -> bool:
        """Whether a replay failed as the real pass did. A compiled model raises at another line."""
        original, again = self._failed.failure, outcome.failure
        if again is None:
            return False
        if (original.kind, again.kind) == ("buffer", "loss"):  # the loop has left that batch out
            return True
        if self._is_model_alone and {original.kind, again.kind} == {"loss", "gradient"}:
            return True
        return (again.kind, again.error_type) == (original.kind, original.error_type)

    def _trace(self, batch: Any) -> ReplayResult:
        """Replay with a trace. If the bad value was made in float16, try bfloat16 too."""
        outcome = self._replay(batch, trace=True)
        source = outcome.source if outcome.failure and outcome.failure.kind != "error" else None
        if outcome.cause or not (source and source.in_float16):
            return outcome
        context, backward = self._failed.context, source.nature == "backward"
        with bfloat16_for_float16():
            if self._replayer.run(batch, context, backward=backward).failure:
                return outcome
        return replace(outcome, cause=float16_range(overflowed=source.has_overflowed))

    def _replay(self, batch: Any, *, seed: int | None = None, trace: bool = False) -> ReplayResult:
        if self._replays_left <= 0:
            raise OutOfBudget
        self._replays_left -= 1
        context = self._failed.context
        return self._replayer.run(batch, context, backward=self._backward, seed=seed, trace=trace)

    def _conclude(self, verdict: Verdict, reason: str) -> Finding:
        return replace(self.finding, verdict=verdict, _reason=reason)
