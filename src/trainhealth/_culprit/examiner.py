"""The model's part in a scan: run each batch, and investigate those that fail."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._log import log
from .._values.tensors import explain
from .conditions import Conditions
from .exhibit import Exhibit
from .failure import Failure, is_device_lost, is_out_of_memory
from .investigation import Case, Investigation, opening, traced
from .loading import distinct
from .replay import Replayer
from .tally import Tally
from .tracking import as_index
from .workers import Refetcher

#: After this many batches in a row that fail through no fault of the data, the model is set aside.
_PATIENCE = 3


class Examiner:
    """Runs inside a session of the replayer."""

    def __init__(
        self, replayer: Replayer, refetcher: Refetcher | None, tally: Tally, backward: bool
    ) -> None:
        self._replayer = replayer
        self._refetcher = refetcher
        self._tally = tally
        self._backward = backward
        self._strikes = 0
        #: The key of a sample that is not odd, to be tried in the same way as those that are.
        self._usual: Sequence[Any] = ()
        self._good: Exhibit | None = None

    def examine(self, exhibit: Exhibit, odd: Sequence[Any] = ()) -> None:
        """`odd` are samples of the batch that are to be tried by themselves too."""
        if self._strikes >= _PATIENCE:
            return
        conditions = Conditions.capture(self._replayer.devices)
        try:
            self._run(exhibit, conditions, odd)
        except Exception as error:
            if not (is_out_of_memory(error) or is_device_lost(error)):
                raise
            failure = Failure.of(error, self._replayer.names)
            self._tally.add(exhibit.annotate(opening(failure, "It was not investigated.")))
            if is_device_lost(error):
                self._set_aside(explain(error))

    def _run(self, exhibit: Exhibit, conditions: Conditions, odd: Sequence[Any]) -> None:
        failure = self._replayer.run(exhibit.batch, conditions, backward=self._backward).failure
        if failure:
            self._investigate(Case(failure, exhibit, conditions, self._good))
        else:
            self._good, self._strikes = exhibit, 0
        keys, suspects = exhibit.origin.keys or (), distinct(odd)
        usual = (it for it in keys if as_index(it) not in suspects and not self._tally.has(it))
        self._usual = list(itertools.islice(usual, 1)) or self._usual
        for key in odd:
            self._try_alone(key, len(keys), conditions)
        if self._refetcher and (failure or odd):
            self._refetcher.forget()

    def _investigate(self, case: Case) -> None:
        investigation = Investigation(
            case, self._replayer, self._refetcher, backward=self._backward
        )
        finding = investigation.run()
        for part in investigation.each_sample(finding):
            self._tally.add(case.exhibit.annotate(replace(part, _reason=finding._reason)))
        is_general = finding.verdict in ("model", "weights") and self._good is None
        self._strikes = self._strikes + 1 if is_general else 0
        if self._strikes >= _PATIENCE:
            self._set_aside("loss_fn fails on every batch")

    def _try_alone(self, key: Any, size: int, conditions: Conditions) -> None:
        if self._refetcher is None or not self._usual or self._tally.has(key):
            return
        batches = [self._refetcher.build([it] * size) for it in (key, *self._usual)]
        if any(isinstance(batch, Failure) for batch in batches):
            return
        run, backward = self._replayer.run, self._backward
        outcome = run(batches[0], conditions, backward=backward, trace=True)
        if outcome.failure and not run(batches[1], conditions, backward=backward).failure:
            self._tally.add(replace(traced(outcome), verdict="sample", samples=distinct([key])))

    def _set_aside(self, why: str) -> None:
        self._strikes = _PATIENCE
        log.warning("The rest of the scan only loads the samples, because %s.", why)
