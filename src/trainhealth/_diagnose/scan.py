"""`scan`: every bad sample of a dataset, before training.

Workers load sample by sample and hand errors back as data, so one pass survives them all. If a
worker dies or hangs, the batches in flight are loaded again one sample at a time.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from .._batches.failure import Failure, is_device_lost, is_out_of_memory, is_worker_lost
from .._batches.reload import Keys, Refetcher, job_loader, layers, stop_workers
from .._batches.tracking import Batches, Origin, as_index, distinct, why_untrackable
from .._batches.tree import moved, row_count, take_rows
from .._log import log
from .._model.context import ForwardContext, OwnGenerators, RandomState
from .._values.tensors import require
from .by_replay import Diagnoser, FailedBatch, device_lost, traced
from .finding import Describe, Finding, accusing, cause_of, described, opening
from .replay import LossFn, Replayer, Unsafe
from .sample_checks import Loaded, expendable, flaw_in, load, whole_dataset
from .tracked_batch import TrackedBatch
from .trial_batches import outsiders, unloadable, voters_for
from .weights import FROM_THE_START

#: After this many batches in a row that fail through no fault of the data, the model is set aside.
_PATIENCE = 3
#: A stream that raises this often in a row is not going to recover.
_ERRORS_IN_A_ROW = 100


@dataclass(slots=True)
class _Group:
    """The findings of one cause."""

    first: Finding
    samples: list[Any] = field(default_factory=list)
    suspects: list[Any] = field(default_factory=list)
    positions: list[tuple[int, int]] = field(default_factory=list)
    row_descriptions: list[str] = field(default_factory=list)
    batch: list[Any] = field(default_factory=list)


class FindingGroups:
    """The findings of a scan, merged by cause. Memory grows with the bad samples only."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Any, ...], _Group] = {}
        self._named: set[str] = set()
        self.count = 0

    def has(self, sample: Any) -> bool:
        return repr(as_index(sample)) in self._named

    def add_faults(self, faults: Iterable[tuple[Any, Failure]]) -> None:
        for key, failure in faults:
            self.add(accusing(opening(failure), [key]))

    def add(self, finding: Finding) -> None:
        """Merge a finding into its group. A sample is listed once, under its first cause."""
        samples = [sample for sample in finding.samples if not self.has(sample)]
        if finding.samples and not samples:
            return
        group = self._groups.setdefault(cause_of(finding), _Group(finding))
        group.samples += samples
        group.suspects += finding.suspects
        group.positions += finding.positions
        if finding.positions:
            blanks = ("",) * len(finding.positions)
            group.row_descriptions += finding.descriptions or blanks
        if finding.verdict in ("inconclusive", "rng") or finding.positions:
            group.batch += finding.batch
        self._named.update(map(repr, samples))
        self.count += len(samples) + len(finding.positions)

    def findings(self, describe: Describe | None) -> list[Finding]:
        return [_merged(group, describe) for group in self._groups.values()]


def _merged(group: _Group, describe: Describe | None) -> Finding:
    samples, suspects = distinct(group.samples), distinct(group.suspects)
    rows = tuple(group.row_descriptions) if all(group.row_descriptions) else ()
    return replace(
        group.first,
        samples=samples,
        suspects=suspects,
        descriptions=described(samples or suspects, describe) or rows,
        positions=tuple(group.positions),
        batch=distinct(group.batch),
        _reason="" if samples else group.first._reason,
    )


class BatchChecker:
    """The model's part in a scan: runs each batch, and diagnoses those that fail."""

    def __init__(
        self, replayer: Replayer, refetcher: Refetcher | None, groups: FindingGroups, backward: bool
    ) -> None:
        self._replayer = replayer
        self._refetcher = refetcher
        self._groups = groups
        self._backward = backward
        self._strikes = 0
        #: The key of a sample that is not odd, to be tried in the same way as those that are.
        self._usual: Sequence[Any] = ()
        self._good: TrackedBatch | None = None

    def examine(self, tracked_batch: TrackedBatch, odd: Sequence[Any] = ()) -> None:
        """Run a batch, and diagnose it if it fails. The samples in `odd` are tried alone too."""
        if self._strikes >= _PATIENCE:
            return
        try:
            self._run(tracked_batch, ForwardContext.capture(self._replayer.devices), odd)
        except Exception as error:
            failure = Failure.of(error, self._replayer.names)
            if is_out_of_memory(error):
                finding = opening(failure, "It was not investigated.")
                self._groups.add(tracked_batch.annotate(finding))
            elif is_device_lost(error):  # each loss is read, so it surfaces within its batch
                self._groups.add(device_lost(failure, [tracked_batch]))
                self._set_aside("the device is lost")
            else:
                raise

    def _run(
        self, tracked_batch: TrackedBatch, context: ForwardContext, odd: Sequence[Any]
    ) -> None:
        failure = self._replayer.run(tracked_batch.batch, context, backward=self._backward).failure
        if failure:
            self._investigate(
                FailedBatch(failure, tracked_batch, context, self._good, advice=FROM_THE_START)
            )
        else:
            self._good, self._strikes = tracked_batch, 0
        keys, suspects = tracked_batch.keys, distinct(odd)
        usual = (key for key in keys if as_index(key) not in suspects and not self._groups.has(key))
        self._usual = list(itertools.islice(usual, 1)) or self._usual
        for key in odd:
            self._try_alone(key, len(keys), context)
        if self._refetcher and (failure or odd):
            self._refetcher.forget()

    def _investigate(self, failed: FailedBatch) -> None:
        diagnoser = Diagnoser(
            failed, self._replayer, self._refetcher, backward=self._backward, replays=math.inf
        )
        finding = diagnoser.run()
        for part in diagnoser.each_sample(finding):
            self._groups.add(failed.tracked_batch.annotate(replace(part, _reason=finding._reason)))
        is_general = finding.verdict in ("model", "weights") and self._good is None
        self._strikes = self._strikes + 1 if is_general else 0
        if self._strikes >= _PATIENCE:
            self._set_aside("loss_fn fails on every batch")

    def _try_alone(self, key: Any, size: int, context: ForwardContext) -> None:
        if self._refetcher is None or not self._usual or self._groups.has(key):
            return
        batches = [self._refetcher.build([sample] * size) for sample in (key, *self._usual)]
        if any(isinstance(batch, Failure) for batch in batches):
            return
        run, backward = self._replayer.run, self._backward
        outcome = run(batches[0], context, backward=backward, trace=True)
        if outcome.failure and not run(batches[1], context, backward=backward).failure:
            self._groups.add(accusing(traced(outcome), [key]))

    def _set_aside(self, why: str) -> None:
        self._strikes = _PATIENCE
        log.warning("The rest of the scan only loads the samples, because %s.", why)


class DatasetPass:
    """The one pass of a scan over a dataset whose samples can be loaded by their keys."""

    def __init__(
        self, refetcher: Refetcher, checker: BatchChecker | None, groups: FindingGroups
    ) -> None:
        self._loader = refetcher.loader
        self._refetcher = refetcher
        self._checker = checker
        self._groups = groups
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
                yield partial(load, keys=keys, for_model=self._checker is not None)

        results = iter(job_loader(self._loader, jobs(), self._loader.num_workers))
        try:
            for loaded in results:
                self._take(loaded, len(self._in_flight[0]))
                yield len(self._in_flight.popleft())
        finally:
            stop_workers(results)

    def _take(self, loaded: Loaded, size: int) -> None:
        """Record a loaded batch's faults, and examine it. `size` samples were asked for."""
        self._groups.add_faults(loaded.faults)
        if isinstance(loaded.batch, Failure):
            loaded = self._rebuilt(loaded.keys)
        if self._checker and len(loaded.keys) == 1 < size:
            loaded = self._in_company(loaded)
        tracked_batch = self._tracked_batch(loaded.batch, loaded.keys)
        if isinstance(loaded.batch, Failure):
            self._groups.add(tracked_batch.annotate(opening(loaded.batch, "No sample stands out.")))
        elif loaded.keys and self._checker:
            self._checker.examine(tracked_batch, loaded.odd)

    def _in_company(self, survivor: Loaded) -> Loaded:
        """Add a healthy sample to a lone one, which might fail only for being alone."""
        for other in itertools.chain(*outsiders(self._tracked_batch(None, survivor.keys))):
            keys = [*survivor.keys, other]
            if not isinstance(batch := self._refetcher.build(keys), Failure):
                self._refetcher.forget()
                return Loaded(keys, batch)
        return survivor

    def _rebuilt(self, keys: Keys) -> Loaded:
        """Name the samples that keep a batch from being made, and make it of the others."""
        voters = voters_for(self._tracked_batch(None, keys)) or keys
        self._groups.add_faults(unloadable(keys, voters, self._refetcher.failure_of))
        self._refetcher.forget()
        rest = [key for key in keys if not self._groups.has(key)]
        job = partial(load, keys=rest, for_model=self._checker is not None)
        loaded = self._refetcher.run(job) if rest else Loaded([])
        if isinstance(loaded, Failure):
            return Loaded(rest, loaded)
        self._groups.add_faults(loaded.faults)
        return loaded

    def _tracked_batch(self, batch: Any, keys: Keys) -> TrackedBatch:
        return TrackedBatch(batch, Origin(0, tuple(keys)), self._loader)


def stream_pass(
    loader: Iterable[Any],
    checker: BatchChecker | None,
    groups: FindingGroups,
    describe: Describe | None,
) -> Generator[int, None, None]:
    """Scan a loader that has no indices, whose bad samples get positions."""
    batches, errors = Batches(loader), 0
    while errors < _ERRORS_IN_A_ROW:
        try:
            batch = next(batches)
        except StopIteration:
            break
        except Exception as error:
            errors += 1
            finding = opening(Failure.of(error, during="while loading"))
            groups.add(TrackedBatch(None, batches.origin).annotate(finding))
            if is_device_lost(error):  # the loader moves its batches there
                break
            continue
        errors, tracked_batch = 0, TrackedBatch(batch, batches.origin, describe=describe)
        if checker:
            checker.examine(tracked_batch)
        elif flaw_in(batch):
            size = row_count(batch) or 1
            for row in range(size):
                if flaw := flaw_in(take_rows(batch, [row], size)):
                    finding = tracked_batch.accusing_rows(opening(flaw), [row])
                    groups.add(tracked_batch.annotate(finding))
        yield 1
    if errors:
        log.warning("The loader ended with an error, so the scan may not have seen all the data.")


def scan(
    loader: Iterable[Any],
    loss_fn: LossFn | None = None,
    *,
    model: nn.Module | None = None,
    describe: Describe | None = None,
    backward: bool = True,
    progress: bool = True,
) -> list[Finding]:
    """Go through a loader's whole dataset, and return one finding for each cause of failure.

    If the dataset has a length, every index is covered, whatever the sampler or `drop_last` leaves
    out. If not, one epoch of the sampler is, which under DDP is this rank's share. A sample whose
    stated length disagrees with its array is also tried as the longest of a batch. Ctrl-C returns
    what was found so far.

    The model, its gradients, the random state and the position of a sampler or `IterableDataset`
    stay as they were. A generator is used up, and a loader with its own `__iter__` is not copied.

    A batch that runs out of memory is listed, and the scan goes on. After a device-side assert, or
    if `loss_fn` fails on the first batches whatever their data, the rest is only loaded.

    Args:
        loader: Its dataset, `collate_fn`, batch size and workers are used.
        loss_fn: Takes a batch and returns its loss. Without it, the scan finds the samples that
            fail to load or collate, are empty, or hold NaN or Inf, with a finding for each field.
        model: The model that `loss_fn` calls, for the names of its modules.
        describe: Turns a dataset index into a path, say. Without indices it is given the row.
        backward: Whether to check the gradients as well as the loss.
        progress: Whether to show a progress bar.
    """
    _check(loader, loss_fn, model, describe)
    groups = FindingGroups()
    base, device = _unwrapped(loader)
    base = expendable(base)
    with contextlib.ExitStack() as stack:
        stack.callback(RandomState.capture().restore)
        owners = [base, getattr(base, "sampler", None), *layers(getattr(base, "dataset", None))]
        stack.callback(OwnGenerators(owners).restore)
        refetcher = None
        if isinstance(base, DataLoader) and not why_untrackable(base):
            refetcher = stack.enter_context(contextlib.closing(Refetcher(base)))
        checker = None
        try:
            if loss_fn is not None:
                replayer = Replayer(model, _on_device(loss_fn, device))
                stack.enter_context(replayer.session())
                checker = BatchChecker(replayer, refetcher, groups, backward)
            if refetcher:
                counts = DatasetPass(refetcher, checker, groups).run()
                total, unit = _length(refetcher.loader.dataset), "sample"
            else:
                stream = base if type(loader) is DataLoader else loader
                counts = stream_pass(stream, checker, groups, describe)
                total, unit = _length(loader), "batch"
            stack.callback(counts.close)
            bar = stack.enter_context(
                tqdm(desc="scan", total=total, unit=unit, disable=not progress)
            )
            for count in counts:
                if groups.count:
                    bar.set_postfix_str(f"{groups.count} bad", refresh=False)
                bar.update(count if total is None else min(count, total - bar.n))
        except KeyboardInterrupt:
            log.warning("The scan was interrupted: its findings cover only a part of the data.")
        except Unsafe as why:
            raise ValueError(
                f"scan cannot use this loss_fn, because {why}. Scan in one process, or without it."
            ) from None
    return groups.findings(describe)


def _unwrapped(loader: Any) -> tuple[Any, Any]:
    """The DataLoader inside accelerate's wrapper, and the device to which that moves batches."""
    base = vars(loader).get("base_dataloader") if isinstance(loader, DataLoader) else None
    if base is None or isinstance(base.dataset, IterableDataset):
        return loader, None
    return base, getattr(loader, "device", None)


def _on_device(loss_fn: LossFn, device: Any) -> LossFn:
    if device is None:
        return loss_fn
    return lambda batch: loss_fn(moved(batch, device))


def _length(collection: object) -> int | None:
    try:
        return len(collection) if isinstance(collection, Sized) else None
    except TypeError:  # a DataLoader whose dataset has no length
        return None


def _check(loader: object, loss_fn: object, model: object, describe: object) -> None:
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise TypeError("scan takes a loader: write scan(DataLoader(dataset, batch_size=...))")
    require(isinstance(loader, Iterable), "loader", "a DataLoader or an iterable", loader)
    require(isinstance(model, nn.Module | None), "model", "a torch.nn.Module", model)
    require(loss_fn is None or callable(loss_fn), "loss_fn", "a function", loss_fn)
    require(describe is None or callable(describe), "describe", "a function", describe)
