"""What can still be found out after a device-side assert, which is nearly always a bad index.

The device runs behind the host, so the error surfaces at some later call, and any batch since the
last wait for the device may have caused it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from .._batches.failure import Failure
from .._batches.reload import Refetcher
from .._batches.tree import tensors
from .._model.context import ForwardContext
from .by_replay import Diagnoser, FailedBatch
from .finding import Finding, with_remark
from .on_cpu import on_cpu
from .replay import LossFn, Replayer, Unsafe
from .tracked_batch import TrackedBatch

ON_CPU = "The device is lost, so this was shown on the CPU, with made-up weights."


def lost(failure: Failure, pending: Sequence[TrackedBatch], why: str) -> Finding:
    """For an error that did not recur on the CPU. `why` says why not."""
    reason = (
        "The device is lost, most often to a token id or a label that is out of range. "
        f"No sample could be named on the CPU, because {why}."
    )
    # Where it surfaced says nothing about where it began.
    finding = Finding("inconclusive", _symptom=failure.symptom, _message=failure.message)
    finding = replace(finding, _reason=reason)
    if indices := tuple(index for it in pending for index in it.origin.indices):
        return replace(finding, batch=indices)
    return pending[-1].annotate(finding) if pending else finding


def diagnose_on_cpu(
    model: nn.Module,
    loss_fn: LossFn | None,
    failed: FailedBatch,
    refetcher: Refetcher | None,
    deadline: float,
) -> Finding | None:
    """None if the batch passes. Raises `Unsafe` if it cannot be tried."""
    batch = _on_host(failed.tracked_batch, refetcher)
    if loss_fn is None:
        loss_fn = _call_with_batch(failed, batch.batch)
    replayer = Replayer(model, loss_fn, deadline=deadline)
    with on_cpu(model), replayer.session(cpu_only=True):
        context = ForwardContext.capture(())
        failure = replayer.run(batch.batch, context, backward=False).failure
        if failure is None or failure.kind != "error":  # made-up weights may overflow
            return None
        good = failed.good if failed.good and _is_on_host(failed.good.batch) else None
        finding = Diagnoser(FailedBatch(failure, batch, context, good), replayer, refetcher).run()
    if finding.verdict != "sample" and finding.op is None:
        raise Unsafe(f"the code does not run there ({failure})")
    return with_remark(finding, ON_CPU)


def _on_host(tracked_batch: TrackedBatch, refetcher: Refetcher | None) -> TrackedBatch:
    """The batch itself, or its samples loaded again if it is on the device."""
    if _is_on_host(tracked_batch.batch):
        return tracked_batch
    for batch in (tracked_batch.loaded, tracked_batch.delivered):
        if batch and _is_on_host(batch):
            return replace(tracked_batch, batch=batch, delivered=None)
    keys = tracked_batch.origin.keys
    batch = refetcher.build(keys) if refetcher and keys else None
    if batch is None or isinstance(batch, Failure) or not _is_on_host(batch):
        raise Unsafe("the batch is on the device, and cannot be loaded again")
    return replace(tracked_batch, batch=batch, delivered=None)


def _is_on_host(batch: Any) -> bool:
    return all(tensor.device.type == "cpu" for tensor in tensors(batch).values())


def _call_with_batch(failed: FailedBatch, batch: Any) -> LossFn:
    """The inputs' values are lost, but their names, shapes and dtypes are not."""
    if (call := failed.call) is None:
        raise Unsafe("there is no loss_fn")
    loss_fn = call.fed_from(batch, lambda given, it: given.dtype == it.dtype, failed.good_call)
    if loss_fn is None:
        raise Unsafe("there is no loss_fn, and the model's input is not plainly the batch's")
    return loss_fn
