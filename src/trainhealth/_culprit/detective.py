"""Investigations in the middle of training, where they must be short and must never raise."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from torch import nn

from .._values.tensors import explain
from .exhibit import Exhibit
from .failure import Failure, is_device_lost, is_environmental
from .finding import Finding
from .investigation import Case, Investigation, opening
from .loading import investigate_loading
from .replay import LossFn, Replayer, Unsafe
from .workers import Refetcher

_REPLAYS = 200
#: The other ranks are waiting meanwhile, and NCCL gives up after ten minutes.
_SECONDS = 240
_BURST = 16
_STEPS_PER_INVESTIGATION = 200

_NOT_THE_BATCH = "this error depends on the machine's state as much as on the batch"
_NO_BUDGET = "It was not investigated, because there have been many failures of late."


def was_passed_over(finding: Finding) -> bool:
    return finding._reason.startswith(_NO_BUDGET)


class Budget:
    """A burst of investigations, and then one for every so many steps."""

    def __init__(self) -> None:
        self._credit = _BURST * _STEPS_PER_INVESTIGATION
        self._debt = 0

    def earn(self) -> None:
        if self._debt:
            self._debt -= 1
        else:
            self._credit = min(self._credit + 1, _BURST * _STEPS_PER_INVESTIGATION)

    def can_pay(self) -> bool:
        return self._credit >= _STEPS_PER_INVESTIGATION

    def pay(self) -> None:
        self._credit -= _STEPS_PER_INVESTIGATION

    def borrow(self) -> bool:
        """Make one investigation affordable, unless the last loan is still owed."""
        if self._debt:
            return False
        self._debt = _STEPS_PER_INVESTIGATION
        self._credit += self._debt
        return True


class Detective:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        muted: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._new_replayer = partial(Replayer, model, loss_fn)
        self._muted = muted
        self.budget = Budget()

    def failure_of(self, error: Exception) -> Failure:
        return Failure.of(error, self._new_replayer().names)

    def investigate(self, case: Case, error: Exception | None = None) -> Finding:
        if not self.budget.can_pay():
            return opening(case.failure, _NO_BUDGET)
        self.budget.pay()
        if error is not None and is_environmental(error):
            lost = "the CUDA context is lost" if is_device_lost(error) else _NOT_THE_BATCH
            return opening(case.failure, f"It was not replayed, because {lost}.")
        replayer = self._new_replayer(case.grad_scale)
        with _refetcher(case.exhibit) as refetcher:
            investigation = Investigation(
                case,
                replayer,
                refetcher,
                backward=case.failure.kind == "gradient",
                replays=_REPLAYS,
                seconds=_SECONDS,
            )
            try:
                try:
                    with self._muted(), replayer.session():
                        return investigation.run()
                except Unsafe as why:
                    return investigation.without_replay(
                        f"It was not replayed, because {why}. trainhealth.scan, in one process, "
                        "can name the sample."
                    )
            except Exception as mishap:
                return _cut_short(investigation.finding, mishap)

    def investigate_loading(
        self, failure: Failure, exhibit: Exhibit, good: Exhibit | None
    ) -> Finding:
        if not self.budget.can_pay():
            return opening(failure, _NO_BUDGET)
        self.budget.pay()
        try:
            with _refetcher(exhibit) as refetcher:
                return investigate_loading(failure, exhibit, good, refetcher)
        except Exception as mishap:
            return _cut_short(opening(failure), mishap)

    def first_bad_gradient(self, cases: Sequence[Case]) -> Case | None:
        """Gradients are summed over batches and ranks, so only a replay tells whose was bad."""
        replayer = self._new_replayer(cases[0].grad_scale)
        with contextlib.suppress(Exception), self._muted(), replayer.session():
            for case in cases:
                failure = replayer.run(case.exhibit.batch, case.conditions, backward=True).failure
                if failure and failure.kind == "gradient":
                    return case
        return None


@contextlib.contextmanager
def _refetcher(exhibit: Exhibit) -> Iterator[Refetcher | None]:
    if exhibit.origin.keys or exhibit.origin.in_flight:
        with contextlib.closing(Refetcher(exhibit.loader)) as refetcher:
            yield refetcher
    else:
        yield None


def _cut_short(finding: Finding, mishap: Exception) -> Finding:
    return replace(finding, _reason=f"The investigation itself failed, because {explain(mishap)}.")
