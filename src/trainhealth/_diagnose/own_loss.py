"""What can be known of a loss that the loop computes itself, with no `loss_fn` to replay.

Its graph holds its settings, and the shape of the model's output tells how many classes there are.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from ctypes import c_int64
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from .._batches.tree import with_rows
from .calls import ModelCall
from .causes import IGNORE_INDEX, KnownCause, ctc_too_long, label_out_of_range
from .edges import edge_of

#: The loss operation is among this many nodes of the graph, counted from its root.
_NODES = 24
#: The inputs of all terms of a loss are among this many.
_NODES_OF_TERMS = 256
#: After this many passes with no CTC loss, the settings are taken to stay as they are.
_FIRST_PASSES = 4


class LossSettings(NamedTuple):
    """What the graph of the loop's own loss tells about it."""

    ignore_index: int = IGNORE_INDEX
    #: For each row of a CTC loss that may be infinite: its frames, and its labels.
    ctc_lengths: tuple[tuple[int, int], ...] = ()
    #: The operations after the model's output whose domain has an edge, the last one first.
    edge_ops: tuple[str, ...] = ()

    def ctc_cause(self, failing_rows: Iterable[int] = ()) -> KnownCause | None:
        """Find a CTC target that is too long. Repeats count only in rows known to fail."""
        for frames, labels in self.ctc_lengths:
            if labels > frames:
                return ctc_too_long(labels, frames)
        lengths = (pair for row, pair in enumerate(self.ctc_lengths) if row in failing_rows)
        return next((ctc_too_long(n, frames) for frames, n in lengths if 2 * n - 1 > frames), None)


class LossReader:
    """Reads the numbers that a graph's nodes still hold once their tensors have been freed."""

    def __init__(self) -> None:
        self.settings = LossSettings()
        self._passes = 0

    def read(self, loss: torch.Tensor, *, has_failed: bool) -> LossSettings:
        """Give a loss's settings, which are read again only where they may have changed.

        After a failure every loss is read, since a term may come only now and then.
        """
        self._passes += 1
        if self._passes <= _FIRST_PASSES or has_failed or self.settings.ctc_lengths:
            self.settings = read_settings(loss)
        return self.settings


def read_settings(loss: torch.Tensor) -> LossSettings:
    """Read a loss's settings. Call it in the backward pass, from a hook on the model's output."""
    settings, output = LossSettings(), torch._C._current_autograd_node()
    for node in islice(_nodes_of(loss), _NODES):
        if output and node._sequence_nr() > output._sequence_nr() and _has_edge(node):
            settings = settings._replace(edge_ops=(*settings.edge_ops, node.name()))
        if node.name() in ("NllLossBackward0", "NllLoss2DBackward0"):  # it comes unsigned
            settings = settings._replace(ignore_index=c_int64(node._saved_ignore_index).value)
        elif node.name() == "CtcLossBackward0" and not node._saved_zero_infinity:
            lengths = zip(node._saved_input_lengths, node._saved_target_lengths, strict=True)
            settings = settings._replace(ctc_lengths=tuple(lengths))
    return settings


def has_empty_term(loss: torch.Tensor) -> bool:
    """Whether a loss holds a mean of no elements, or any other number that was made from none."""
    return any(
        0 in (_result_shape(earlier, index) or ())
        for node in islice(_nodes_of(loss), _NODES_OF_TERMS)
        if node.name().startswith("Mean") or _result_shape(node, 0) == ()
        for earlier, index in node.next_functions
        if earlier
    )


def _result_shape(node: Any, index: int) -> tuple[int, ...] | None:
    result = node._input_metadata[index]
    return None if result.is_nested_tensor else tuple(result.shape)


def _nodes_of(loss: torch.Tensor) -> Iterator[Any]:
    """The nodes of its graph, nearest first."""
    nodes: deque[Any] = deque(filter(None, [loss.grad_fn]))
    seen = set()
    while nodes:
        if (node := nodes.popleft()) not in seen:
            seen.add(node)
            yield node
            nodes.extend(earlier for earlier, _ in node.next_functions if earlier)


def _has_edge(node: Any) -> bool:
    """Whether a node can fail on finite values. Squares, norms and constant divisors cannot."""
    if node.name().startswith("Div"):
        return node.next_functions[-1][0] is not None and len(node.next_functions) > 1
    if node.name() == "PowBackward0":
        return bool(node._saved_exponent < 1 or node._saved_exponent % 1)
    return bool(edge_of(node.name())) and not node.name().startswith(("Linalg", "Std", "Var"))


def unscored_labels(
    batch: Any, size: int, good: Any, call: ModelCall, ignored: int
) -> tuple[frozenset[int], KnownCause] | None:
    """Find the rows with labels beyond the classes that an output of the model scores.

    None if there are none, or if two fields point at different rows.
    """
    usual, found = with_rows(good), {}
    for path, field in with_rows(batch, size).items():
        shapes = call.output_shapes if field.is_cpu and not field.is_floating_point() else ()
        classes = max((_classes(shape, field.shape) for shape in shapes), default=0)
        fault_in = partial(label_out_of_range, classes=classes, ignored=ignored)
        if classes and (cause := fault_in(field)) and not (path in usual and fault_in(usual[path])):
            found[frozenset(row for row, labels in enumerate(field) if fault_in(labels))] = cause
    return found.popitem() if len(found) == 1 else None


def _classes(scores: torch.Size, labels: torch.Size) -> int:
    """How many classes an output scores for these labels, or 0 if their shapes do not fit.

    Classes come last, or second as in segmentation. A language model's labels are one longer.
    """
    if len(scores) < 2 or scores[0] != labels[0]:
        return 0
    if labels.numel() in (scores[:-1].numel(), scores[:-1].numel() + scores[0] * (len(scores) > 2)):
        return scores[-1] if scores[-1] > 1 else 0
    return scores[1] if labels[1:] == scores[2:] else 0
