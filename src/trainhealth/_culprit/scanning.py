"""`scan`: every bad sample of a dataset, before training."""

import contextlib
from collections.abc import Iterable, Sized
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from .._log import log
from .._values.tensors import require
from .batches import moved
from .conditions import OwnGenerators, RandomState
from .examiner import Examiner
from .finding import Describe, Finding
from .passes import DatasetPass, stream_pass
from .replay import LossFn, Replayer, Unsafe
from .tally import Tally
from .tracking import why_untrackable
from .workers import Refetcher, layers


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

    The model and the random state are left as they were. Ctrl-C returns what was found so far.

    Args:
        loader: Its dataset, `collate_fn`, batch size and workers are used.
        loss_fn: Takes a batch and returns its loss. Without it, the scan finds the samples that
            fail to load or collate, are empty, or hold NaN or Inf.
        model: The model that `loss_fn` calls, for the names of its modules.
        describe: Turns a dataset index into a path, say.
        backward: Whether to check the gradients as well as the loss.
        progress: Whether to show a progress bar.
    """
    _check(loader, loss_fn, model, describe)
    tally = Tally()
    base, device = _unwrapped(loader)
    with contextlib.ExitStack() as stack:
        stack.callback(RandomState.capture().restore)
        owners = [base, getattr(base, "sampler", None), *layers(getattr(base, "dataset", None))]
        stack.callback(OwnGenerators(owners).restore)
        refetcher = None
        if isinstance(base, DataLoader) and not why_untrackable(base):
            refetcher = stack.enter_context(contextlib.closing(Refetcher(base)))
        examiner = None
        try:
            if loss_fn is not None:
                replayer = Replayer(model, _on_device(loss_fn, device))
                stack.enter_context(replayer.session())
                examiner = Examiner(replayer, refetcher, tally, backward)
            if refetcher:
                counts = DatasetPass(refetcher, examiner, tally).run()
                total, unit = _length(refetcher.loader.dataset), "sample"
            else:
                counts = stream_pass(loader, examiner, tally)
                total, unit = _length(loader), "batch"
            stack.callback(counts.close)
            bar = stack.enter_context(
                tqdm(desc="scan", total=total, unit=unit, disable=not progress)
            )
            for count in counts:
                if tally.count:
                    bar.set_postfix_str(f"{tally.count} bad", refresh=False)
                bar.update(count if total is None else min(count, total - bar.n))
        except KeyboardInterrupt:
            log.warning("The scan was interrupted: its findings cover only a part of the data.")
        except Unsafe as why:
            raise ValueError(
                f"scan cannot use this loss_fn, because {why}. Scan in one process, or without it."
            ) from None
    return tally.findings(describe)


def _unwrapped(loader: Any) -> tuple[Any, Any]:
    """accelerate wraps a DataLoader, and adds moving its batches to a device."""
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
