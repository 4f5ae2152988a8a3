"""What can be known of a loss that the loop computes itself, with no `loss_fn` to replay.

Its graph holds its settings, and the traceback of its error holds its arguments. A lost device
leaves neither, but the shape of the model's output still tells how many classes there are. A loss
that gets no backward pass is seen by no hook, and is looked up among the loop's live objects.
"""

import contextlib
import gc
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_int64
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from .._batches.rows import kept_their_place
from .._batches.tree import same, with_rows
from .calls import ModelCall
from .causes import IGNORE_INDEX, Arguments, Cause, class_count, ctc_too_long, label_out_of_range

#: The loss operation is among this many nodes of the graph, counted from its root.
_NODES = 24
#: After this many passes with no CTC loss, the settings are taken to stay as they are.
_FIRST_PASSES = 4
_CLASS_LOSSES = functional.cross_entropy.__code__, functional.nll_loss.__code__


class LossSettings(NamedTuple):
    ignore_index: int = IGNORE_INDEX
    #: For each row of a CTC loss that may be infinite: its frames, and its labels.
    ctc_lengths: tuple[tuple[int, int], ...] = ()

    def ctc_cause(self, failing_rows: Iterable[int] = ()) -> Cause | None:
        """The labels themselves are gone, so repeats count only in a row that is known to fail."""
        for frames, labels in self.ctc_lengths:
            if labels > frames:
                return ctc_too_long(labels, frames)
        lengths = (it for row, it in enumerate(self.ctc_lengths) if row in failing_rows)
        return next((ctc_too_long(n, frames) for frames, n in lengths if 2 * n - 1 > frames), None)


class LossReader:
    """Reads the numbers that a graph's nodes still hold once their tensors have been freed."""

    def __init__(self) -> None:
        self.settings = LossSettings()
        self._passes = 0

    def read(self, loss: torch.Tensor) -> LossSettings:
        self._passes += 1
        if self._passes <= _FIRST_PASSES or self.settings.ctc_lengths:
            self.settings = read_settings(loss)
        return self.settings


def read_settings(loss: torch.Tensor) -> LossSettings:
    settings = LossSettings()
    nodes: deque[Any] = deque(filter(None, [loss.grad_fn]))
    for _ in range(_NODES):
        if not nodes:
            break
        node = nodes.popleft()
        nodes.extend(it for it, _ in node.next_functions if it)
        if node.name() in ("NllLossBackward0", "NllLoss2DBackward0"):  # it comes unsigned
            settings = settings._replace(ignore_index=c_int64(node._saved_ignore_index).value)
        elif node.name() == "CtcLossBackward0" and not node._saved_zero_infinity:
            lengths = zip(node._saved_input_lengths, node._saved_target_lengths, strict=True)
            settings = settings._replace(ctc_lengths=tuple(lengths))
    return settings


class LossFinder:
    """Finds a loss on which `backward` was never called, among the objects that are alive."""

    def __init__(self) -> None:
        #: A search of all objects is slow, and futile in a loop that does not hold on to its loss.
        self._searches_all = True

    def last_after(self, call: ModelCall) -> torch.Tensor | None:
        """The last scalar with a gradient that was made since `call` began."""
        loss = _last_scalar(gc.get_objects(0) + gc.get_objects(1), call)
        if loss is None and self._searches_all:
            loss = _last_scalar(gc.get_objects(), call)
            self._searches_all = loss is not None
        return loss


def _last_scalar(objects: list[Any], call: ModelCall) -> torch.Tensor | None:
    scalars = (it for it in objects if type(it) is torch.Tensor and not it.ndim)
    recent = (it for it in scalars if _sequence_nr_of(it) >= call.first_node)
    return max(recent, key=_sequence_nr_of, default=None)


def _sequence_nr_of(tensor: torch.Tensor) -> int:
    with contextlib.suppress(RuntimeError):  # as for a view whose base has been changed
        if (node := tensor.grad_fn) is not None:
            return int(node._sequence_nr())
    return -1


def backward_to_outputs(loss: torch.Tensor, call: ModelCall) -> None:
    """Give `call` the gradients of its outputs, by a backward pass that goes no further."""
    if dist.is_available() and dist.is_initialized():  # the loss may hold a collective
        return
    root = get_gradient_edge(loss)
    edges: list[tuple[Any, int]] = [(root.node, root.output_nr)]
    seen, ends = set(), []
    for node, output in edges:
        if node is not None and (node, output) not in seen:
            seen.add((node, output))
            if node._sequence_nr() < call.next_node:
                ends.append(GradientEdge(node, output))
            else:
                edges += node.next_functions
    with contextlib.suppress(RuntimeError):  # some graphs allow no second pass
        torch.autograd.grad(loss, ends, retain_graph=True, allow_unused=True)


def is_raising() -> bool:
    """Whether an exception is passing through one of the callers, or is being handled there."""
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    return not callers.isdisjoint(_frames_of_tracebacks())


def _frames_of_tracebacks() -> Iterator[FrameType]:
    """Python shows a finalizer no exception, but the collector knows its traceback."""
    return (it.tb_frame for it in gc.get_objects() if type(it) is TracebackType)


class BadLabels(NamedTuple):
    cause: Cause
    #: The rows of the loader's batch that hold them, unless that is in doubt.
    rows: frozenset[int]


def refused_labels(batch: Any, size: int, good: Any, call: ModelCall) -> BadLabels | None:
    """While an error of torch's loss is on its way out of the loop: the labels it is about."""
    for given in (it.f_locals for it in _frames_of_tracebacks() if it.f_code in _CLASS_LOSSES):
        is_recent = _sequence_nr_of(given["input"]) >= call.first_node  # a notebook keeps old ones
        if is_recent and (found := _refused_by(given, batch, size, good, call)):
            return found
    return None


def _refused_by(
    given: Arguments, batch: Any, size: int, good: Any, call: ModelCall
) -> BadLabels | None:
    labels, ignored = given["target"], given["ignore_index"]
    classes = class_count(given["input"])
    if not (cause := label_out_of_range(labels, classes, ignored)):
        return None

    def classes_of(field: torch.Tensor) -> int:
        """For the labels as they are, or shifted by one token, or with time first."""
        views = [field, field[:, 1:], field.T, field.T[1:]] if field.ndim == 2 else [field]
        return classes * any(same(labels.flatten(), it.flatten()) for it in views)

    if found := _search(batch, size, good, classes_of, ignored):
        return found
    # The loop has changed them, but may have kept them beside the rows of the model's input.
    rows = _rows_outside(labels, classes, ignored) if labels.shape[:1] == (size,) else frozenset()
    is_placed = kept_their_place(rows, call.inputs, batch, size)
    return BadLabels(cause, rows if is_placed else frozenset())


def unscored_labels(
    batch: Any, size: int, good: Any, call: ModelCall, ignored: int
) -> BadLabels | None:
    """After a device-side assert: labels beyond the classes that an output of the model scores."""

    def classes_of(field: torch.Tensor) -> int:
        shapes = () if field.is_floating_point() else call.output_shapes
        return max((_classes(shape, field.shape) for shape in shapes), default=0)

    return _search(batch, size, good, classes_of, ignored)


def _classes(scores: torch.Size, labels: torch.Size) -> int:
    """They come last, or second as in segmentation. A language model's labels are one longer."""
    if len(scores) < 2 or scores[0] != labels[0]:
        return 0
    if labels.numel() in (scores[:-1].numel(), scores[:-1].numel() + scores[0] * (len(scores) > 2)):
        return scores[-1] if scores[-1] > 1 else 0
    return scores[1] if labels[1:] == scores[2:] else 0


def _search(
    batch: Any, size: int, good: Any, classes_of: Callable[[torch.Tensor], int], ignored: int
) -> BadLabels | None:
    """`classes_of` gives 0 for a field that holds no labels. A good batch may show that too."""
    usual, found = with_rows(good), {}
    for path, field in with_rows(batch, size).items():
        classes = classes_of(field) if field.is_cpu else 0
        cause = label_out_of_range(field, classes, ignored) if classes else None
        if cause and not (path in usual and label_out_of_range(usual[path], classes, ignored)):
            found[_rows_outside(field, classes, ignored)] = cause
    return next((BadLabels(cause, rows) for rows, cause in found.items() if len(found) == 1), None)


def _rows_outside(labels: torch.Tensor, classes: int, ignored: int) -> frozenset[int]:
    return frozenset(n for n, it in enumerate(labels) if label_out_of_range(it, classes, ignored))
