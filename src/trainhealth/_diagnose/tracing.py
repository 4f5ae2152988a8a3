"""Following a NaN or an Inf back to where it began, during one replay.

The first non-finite tensor is often harmless: a -inf mask, or a NaN that `where` discards. So each
operation's bad output inherits the source of a bad input, and only the source that reaches the loss
or a gradient is reported. An infinity that the code asked for is a mask, and passes the blame to
the operation that turns it into something else.
"""

import contextlib
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .._batches.failure import calling_line
from .._batches.tree import spelled, tensors
from .._counts import KINDS, Kind
from .._model.modules import Names, joined, place
from .._text import quoted
from .._values.tensors import bad_kinds, elements
from .causes import KnownCause, arguments_of, cause_of_error, cause_of_result
from .edges import INFINITE_MASK, edge_reached

#: These are made to take -inf, however it was computed. A NaN from them is a row with nothing else.
_TAKE_MASKS = ("softmax", "attention", "logsumexp", "logaddexp")
_MEANS = ("aten.div", "aten.div_", "aten.mean")


@dataclass(frozen=True, slots=True)
class Source:
    """Where a NaN or an Inf began."""

    nature: Literal["forward", "backward", "batch", "weights", "mask"]
    kind: Kind
    module: str | None = None
    op: str | None = None
    #: Whether the operation computed in float16.
    in_float16: bool = False
    cause: KnownCause | None = None
    #: The edge of its domain that the operation has reached. Bad weights may have driven it there.
    edge: KnownCause | None = None
    #: Of the user's code. For the backward pass, the one that made the forward operation.
    line: str = ""
    #: The parameter, buffer or part of the batch that held the value from the start.
    holder: str = ""

    @property
    def has_overflowed(self) -> bool:
        return self.kind != "nan" and (self.edge is None or self.edge.name == "overflow")

    def __str__(self) -> str:
        where = f"{place(self.module)} ({self.op})"
        if self.holder:
            return f"{self.holder} held {KINDS[self.kind]}, which entered {where}."
        direction = "backward" if self.nature == "backward" else "forward"
        return f"It began in {where}, in the {direction} pass{self.line and f', at {self.line}'}."


class Tracer(TorchDispatchMode):
    """Follows bad values through each operation. Call `enter` and `leave` around each module."""

    def __init__(self, names: Names, batch: Any, batch_name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = names
        self._stack: list[str] = []
        self._module_count = 0
        self._sources = WeakIdKeyDictionary()  # by storage, so that views share an entry
        #: By the number of an autograd node: the module and the line that made it.
        self._node_places: dict[int, tuple[str | None, str]] = {}
        #: The operation that raised, if the last one did, and why.
        self.raising_op: str | None = None
        self.error_cause: KnownCause | None = None
        #: What was wrong with the labels of the last loss operation, which a division may follow.
        self._label_cause: KnownCause | None = None
        #: The source of the newest bad result, masks aside.
        self.newest: Source | None = None
        for path, tensor in tensors(batch).items():
            self._note(tensor, "batch", spelled(batch_name, path))
        self._note_weights()

    def enter(self, module: nn.Module) -> None:
        self._stack.append(self._names.modules[module])
        self._note_weights()  # of a module outside the model, such as a teacher

    def leave(self) -> None:
        del self._stack[-1:]

    def _note_weights(self) -> None:
        known, self._module_count = self._module_count, len(self._names.modules)
        if known == self._module_count:
            return
        for name, key, parameter in self._names.parameters():
            self._note(parameter, "weights", quoted(joined(name, key)))
        for module, name in self._names.modules.items():
            for key, buffer in module.named_buffers(recurse=False):
                # Infinities in a buffer are how masks and running extremes are stored.
                if not nn.parameter.is_lazy(buffer) and "nan" in bad_kinds(buffer):
                    self._note(buffer, "weights", quoted(joined(name, key)))

    def _note(self, tensor: torch.Tensor, nature: Literal["batch", "weights"], name: str) -> None:
        for kind in bad_kinds(tensor):
            self._entry(tensor)[kind] = Source(nature, kind, holder=name)

    def source_of(self, results: Iterable[torch.Tensor]) -> Source | None:
        found = (self._entry(t).get(kind) for t in results for kind in bad_kinds(t))
        return next(filter(None, found), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = self.raising_op = str(func.overloadpacket)
        given = tree_leaves((args, kwargs))
        before = self._inputs(given) if func._schema.is_mutable else None
        try:
            result = func(*args, **kwargs)
        except Exception:
            with contextlib.suppress(Exception):  # the arguments may be wrong in any way
                self.error_cause = cause_of_error(op, arguments_of(func, args, kwargs))
            raise
        self.raising_op = self.error_cause = None
        if "loss" in op and "backward" not in op:
            self._label_cause = cause_of_result(op, arguments_of(func, args, kwargs))

        node = torch._C._current_autograd_node()
        in_backward = node is not None and not self._stack  # else a checkpoint is recomputing
        if in_backward:
            (module, line), op = self._node_places.get(node._sequence_nr(), (None, "")), node.name()
        else:
            module, line = self._stack[-1] if self._stack else None, calling_line(sys._getframe(1))
            # The node of this operation, if it has one, is the newest.
            self._node_places.setdefault(torch._C._autograd._get_sequence_nr() - 1, (module, line))

        # A view shares its base's entry, and is no place for a bad value to be said to enter.
        if "empty" in op or func.is_view or (node is not None and not in_backward):
            return result
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and (kinds := bad_kinds(output)):
                before = self._inputs(given) if before is None else before
                nature: Any = "backward" if in_backward else "forward"
                in_float16, cause = output.dtype == torch.float16, self._cause_at(op)
                edge = edge_reached(op, given, output, were_finite=not before)
                for kind in kinds:
                    here = Source(nature, kind, module, op, in_float16, cause, edge, line)
                    source = _blame(here, before)
                    self._entry(output)[kind] = source
                    self.newest = self.newest if source.nature == "mask" else source
        return result

    def _cause_at(self, op: str) -> KnownCause | None:
        """The labels' fault, at a loss or at the division that makes its empty sum a NaN."""
        cause = self._label_cause
        is_mean = op in _MEANS and cause is not None and cause.name == "no labels"
        return cause if "loss" in op or is_mean else None

    def _inputs(self, given: list[Any]) -> list[tuple[Kind, Source | None]]:
        found: list[tuple[Kind, Source | None]] = []
        for value in given:
            if isinstance(value, torch.Tensor):
                found += [(kind, self._entry(value).get(kind)) for kind in bad_kinds(value)]
            elif isinstance(value, float) and math.isinf(value):
                found.append(("posinf" if value > 0 else "neginf", None))
        return found

    def _entry(self, tensor: torch.Tensor) -> dict[Kind, Source]:
        entry: dict[Kind, Source] = self._sources.setdefault(elements(tensor).untyped_storage(), {})
        return entry


def _blame(here: Source, inputs: list[tuple[Kind, Source | None]]) -> Source:
    """The source of one kind of bad output. An input without a source came from a constant."""
    takes_masks = any(word in str(here.op).lower() for word in _TAKE_MASKS)
    suspects = [
        (kind, source)
        for kind, source in inputs
        if source
        and source.nature != "mask"
        and (here.kind == "nan" or kind != "nan")
        and not (takes_masks and kind == "neginf" != here.kind)
    ]
    if suspects:
        _, source = max(suspects, key=lambda suspect: suspect[0] == here.kind)
        if source.holder and source.module is None:
            return replace(source, module=here.module, op=here.op)
        # A harmless NaN of the forward pass comes back through the same operation's gradient.
        is_own = here.nature == "backward" and here.edge and here.edge == source.edge
        return here if is_own and source.nature == "forward" else source
    if here.nature == "forward" and here.kind != "nan" and any(k == here.kind for k, _ in inputs):
        return replace(here, nature="mask")
    is_masked = here.kind == "nan" and any(kind == "neginf" for kind, _ in inputs)
    return replace(here, edge=INFINITE_MASK) if is_masked and not here.edge else here
