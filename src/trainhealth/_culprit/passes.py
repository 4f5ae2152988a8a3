"""The one pass of a scan, over a dataset or a stream. Both kinds yield their progress.

Workers load sample by sample and hand errors back as data, so one pass survives them all. If a
worker dies or hangs, the batches in flight are loaded again one sample at a time.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .._log import log
from .batches import row_count, take_rows
from .coverage import whole_dataset
from .examiner import Examiner
from .exhibit import Exhibit
from .failure import Failure, is_worker_lost
from .finding import Finding
from .flaws import Loaded, flaw_in, load
from .investigation import opening
from .lineups import outsiders
from .loading import unloadable
from .tally import Tally
from .tracking import Batches, Origin
from .workers import Keys, Refetcher, job_loader, stop_workers

#: A stream that raises this often in a row is not going to recover.
_ERRORS_IN_A_ROW = 100


class DatasetPass:
    def __init__(self, refetcher: Refetcher, examiner: Examiner | None, tally: Tally) -> None:
        self._loader = refetcher.loader
        self._refetcher = refetcher
        self._examiner = examiner
        self._tally = tally
        self._in_flight: deque[Keys] = deque()

    def run(self) -> Generator[int, None, None]:
        """Yields how many samples are done, batch by batch."""
        batches = whole_dataset(self._loader)
        while True:
            try:
                yield from self._with_workers(batches)
                return
            except RuntimeError as error:
                if not (is_worker_lost(error) and self._in_flight):
                    raise
            while self._in_flight:
                keys = self._in_flight.popleft()
                self._take(self._rebuilt(keys), len(keys))
                yield len(keys)

    def _with_workers(self, batches: Iterator[Keys]) -> Iterator[int]:
        def jobs() -> Iterator[Any]:
            for keys in batches:
                self._in_flight.append(keys)
                yield partial(load, keys=keys, for_model=self._examiner is not None)

        results = iter(job_loader(self._loader, jobs(), self._loader.num_workers))
        try:
            for loaded in results:
                self._take(loaded, len(self._in_flight[0]))
                yield len(self._in_flight.popleft())
        finally:
            stop_workers(results)

    def _take(self, loaded: Loaded, size: int) -> None:
        """`size` is how many samples were asked for."""
        for key, failure in loaded.faults:
            self._tally.add_fault(key, failure)
        if isinstance(loaded.batch, Failure):
            loaded = self._rebuilt(loaded.keys)
        if self._examiner and len(loaded.keys) == 1 < size:
            loaded = self._in_company(loaded)
        exhibit = self._exhibit(loaded.batch, loaded.keys)
        if isinstance(loaded.batch, Failure):
            self._tally.add(exhibit.annotate(opening(loaded.batch, "No sample stands out.")))
        elif loaded.keys and self._examiner:
            self._examiner.examine(exhibit, loaded.odd)

    def _in_company(self, survivor: Loaded) -> Loaded:
        """By itself, a sample may fail for that reason only."""
        for other in self._others(survivor.keys):
            keys = [*survivor.keys, other]
            if not isinstance(batch := self._refetcher.build(keys), Failure):
                self._refetcher.forget()
                return Loaded(keys, batch)
        return survivor

    def _others(self, keys: Keys) -> list[Any]:
        return [key for group in outsiders(self._exhibit(None, keys), None) for key in group]

    def _rebuilt(self, keys: Keys) -> Loaded:
        """Name the samples that keep a batch from being made, and make it of the others."""
        for key, failure in unloadable(keys, self._others(keys), self._refetcher):
            self._tally.add_fault(key, failure)
        self._refetcher.forget()
        rest = [key for key in keys if not self._tally.has(key)]
        job = partial(load, keys=rest, for_model=self._examiner is not None)
        loaded = self._refetcher.run(job) if rest else Loaded([])
        if isinstance(loaded, Failure):
            return Loaded(rest, loaded)
        for key, failure in loaded.faults:
            self._tally.add_fault(key, failure)
        return replace(loaded, faults=[])

    def _exhibit(self, batch: Any, keys: Keys) -> Exhibit:
        return Exhibit(batch, Origin(0, tuple(keys)), self._loader)


def stream_pass(
    loader: Iterable[Any], examiner: Examiner | None, tally: Tally
) -> Generator[int, None, None]:
    """Without indices, samples cannot be loaded one by one, and have only positions."""
    batches, errors = Batches(loader), 0
    while errors < _ERRORS_IN_A_ROW:
        try:
            batch = next(batches)
        except StopIteration:
            break
        except Exception as error:
            errors += 1
            finding = opening(Failure.of(error, during="while loading"))
            tally.add(Exhibit(None, batches.origin).annotate(finding))
            continue
        errors, exhibit = 0, Exhibit(batch, batches.origin)
        if examiner:
            examiner.examine(exhibit)
        elif flaw_in(batch):
            size = row_count(batch) or 1
            for row in range(size):
                if flaw := flaw_in(take_rows(batch, [row], size)):
                    position = ((batches.origin.position, row),)
                    finding = Finding("sample", positions=position, _symptom=flaw.symptom)
                    tally.add(exhibit.annotate(finding))
        yield 1
    if errors:
        log.warning("The loader ended with an error, so the scan may not have seen all the data.")
