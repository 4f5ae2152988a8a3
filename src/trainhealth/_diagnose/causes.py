"""Common mistakes, recognised by the operation that they break and told in the user's terms.

Everything here is read from the operation's real arguments, and nothing from an error's wording.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .._text import counted
from .._values.tensors import elements

Arguments = Mapping[str, Any]

#: The label that torch's losses, and so Hugging Face's collators, leave out by default.
IGNORE_INDEX = -100
#: Means and spreads of factors on the weights: smaller, nearly the same, larger, and of any sign.
#: There are many, since a sound sample may fail under half of all weights, as in a root.
_WEIGHT_FACTORS = ((0.5, 0.4), (1, 0.1), (2, 1), (-1, 0.4), *[(0, 0.4), (0, 0.4), (0, 2)] * 2)


@dataclass(frozen=True, slots=True)
class KnownCause:
    """A known mistake, with its remedy."""

    name: Literal["no labels", "out of range", "ctc", "float16", "edge", "overflow", "mask"]
    #: A clause for the finding's first line. It may differ from sample to sample.
    fact: str
    #: Why that fails and what to do. It is the same for all samples, so a scan groups by it.
    advice: str
    #: For "no labels": the one that stands in their place.
    ignored: int | None = None


def arguments_of(func: Any, args: Any, kwargs: Arguments) -> Arguments:
    """An operation's arguments by name."""
    defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def no_labels(ignore_index: int = IGNORE_INDEX) -> KnownCause:
    return KnownCause(
        "no labels",
        f"every label is {ignore_index}",
        "The loss ignores that label, so it is a mean over nothing, and the step is empty. This "
        "does the model no harm. If it is frequent, check that truncation does not cut off the "
        "labelled part and that the masking leaves some, or filter such samples out.",
        ignore_index,
    )


def cause_of_result(op: str, arguments: Arguments) -> KnownCause | None:
    """Why a loss operation gives NaN or Inf, if its labels alone make it do so."""
    if op in ("aten.nll_loss_forward", "aten.nll_loss2d_forward"):
        ignored = int(arguments["ignore_index"])
        return no_labels(ignored) if (arguments["target"] == ignored).all() else None
    return _target_too_long(arguments) if op == "aten._ctc_loss" else None


def _target_too_long(arguments: Arguments) -> KnownCause | None:
    targets = arguments["targets"]
    frames, lengths = (
        torch.as_tensor(arguments[name]).tolist() for name in ("input_lengths", "target_lengths")
    )
    rows = targets if targets.ndim == 2 else targets[: sum(lengths)].split(lengths)
    for row, available, length in zip(rows, frames, lengths, strict=True):
        labels = row[:length]
        needed = length + int((labels[1:] == labels[:-1]).sum())
        if needed > available and not arguments["zero_infinity"]:
            return ctc_too_long(length, available, needed)
    return None


def ctc_too_long(labels: int, frames: int, needed: int | None = None) -> KnownCause:
    if needed is None:
        need = f"more frames than the {frames:,} of its input"
    else:
        need = f"{counted(needed, 'frame')}, and its input has {frames:,}"
    return KnownCause(
        "ctc",
        f"a CTC target of {counted(labels, 'label')} needs {need}",
        "CTC needs a frame for each label and one more for each repeated label, counted after "
        "subsampling. Filter out such samples, subsample less, or pass zero_infinity=True.",
    )


def cause_of_error(op: str, arguments: Arguments) -> KnownCause | None:
    """Why an operation raised, if it was given a value outside its range."""
    if op in ("aten.embedding", "aten._embedding_bag", "aten._embedding_bag_forward_only"):
        return _outside_table(arguments["indices"], len(arguments["weight"]))
    if op in ("aten.nll_loss_forward", "aten.nll_loss2d_forward"):
        scores, labels, ignored = (arguments[name] for name in ("self", "target", "ignore_index"))
        return label_out_of_range(labels, scores.shape[min(1, scores.ndim - 1)], ignored)
    if op in ("aten.gather", "aten.index_select", "aten.scatter", "aten.scatter_"):
        source = arguments["self"]
        size = source.shape[arguments["dim"]] if source.ndim else 1
        if _are_positions(arguments["index"], size):
            return _position_out_of_range(int(arguments["index"].max()), size)
        if (index := _first_outside(arguments["index"], size)) is not None:
            return KnownCause(
                "out of range",
                f"index {index} is out of range",
                f"Indices run from 0 to {size - 1} there. If they are labels, mask those that "
                f"are to be ignored ({IGNORE_INDEX}) and replace them with 0 beforehand.",
            )
    if op == "aten.expand":
        return _beyond_positions(arguments["size"], arguments["self"])
    if op in ("aten.add", "aten.add_") and torch.is_tensor(arguments["other"]):
        left, right = arguments["self"], arguments["other"]
        return _beyond_positions(left.shape, right) or _beyond_positions(right.shape, left)
    return None


def label_out_of_range(labels: torch.Tensor, classes: int, ignored: int) -> KnownCause | None:
    if labels.is_floating_point():
        return None
    labels = labels.long()
    if (label := _first_outside(labels[labels != ignored], classes)) is None:
        return None
    return KnownCause(
        "out of range",
        f"label {label} is out of range",
        f"The model scores {classes:,} classes, so labels run from 0 to {classes - 1}, or are "
        f"{ignored} to be ignored. Correct the label (do they count from 1?), give the last layer "
        "more outputs, or set ignore_index.",
    )


def _outside_table(indices: torch.Tensor, size: int) -> KnownCause | None:
    if (index := _first_outside(indices, size)) is None:
        return None
    if _are_positions(indices, size):
        return _position_out_of_range(int(indices.max()), size)
    remedy = (
        "A value that marks padding or an ignored label has got into the inputs."
        if index < 0
        else "Use the tokenizer that belongs to the model, or enlarge the table after adding "
        "tokens (in transformers: model.resize_token_embeddings(len(tokenizer)))."
    )
    advice = f"The embedding has {size:,} rows, so ids run from 0 to {size - 1}. {remedy}"
    return KnownCause("out of range", f"token id {index} is out of range", advice)


def _beyond_positions(shape: Sequence[int], table: torch.Tensor) -> KnownCause | None:
    """Recognise a `table[:, :length]` that has stopped at the table's end, and does not fit."""
    # Ids have a dimension of samples and one of positions. Embeddings have their features too.
    ndim = 2 + table.is_floating_point()
    sizes = (1,) * (ndim - table.ndim) + tuple(table.shape)
    if len(shape) == len(sizes) == ndim and tuple(shape[2:]) == sizes[2:]:
        for samples, positions in ((0, 1), (1, 0)):
            if shape[samples] > sizes[samples] == 1 < sizes[positions] < shape[positions]:
                return _position_out_of_range(shape[positions] - 1, sizes[positions])
    return None


def _position_out_of_range(position: int, size: int) -> KnownCause:
    return KnownCause(
        "out of range",
        f"position {position:,} is out of range",
        f"The table of positions has {size:,} rows, so the sequence is too long for the model. "
        "Truncate it.",
    )


def _are_positions(indices: torch.Tensor, size: int) -> bool:
    """Whether the indices leave the table by counting up through its last rows."""
    run = torch.arange(max(0, size - 4), size + 1, device=indices.device)
    flat = indices.flatten()
    return len(flat) >= len(run) > 2 and bool((flat.unfold(0, len(run), 1) == run).all(1).any())


def _first_outside(indices: torch.Tensor, size: int) -> int | None:
    outside = indices[(indices < 0) | (indices >= size)]
    return int(outside[0]) if len(outside) and not indices.is_floating_point() else None


def float16_range(*, overflowed: bool) -> KnownCause:
    """The cause for a batch that fails in float16 and passes under `bfloat16_for_float16`."""
    return KnownCause(
        "float16",
        "float16 overflows" if overflowed else "a value leaves float16's range",
        "float16 holds magnitudes from 6e-08 to 65,504, and the same batch passes in bfloat16. "
        "Train in bfloat16, or run that part of the model in float32.",
    )


@contextlib.contextmanager
def bfloat16_for_float16() -> Iterator[None]:
    """Compute in bfloat16 wherever autocast, a cast or a weight asks for float16."""
    set_dtype = torch.set_autocast_dtype
    # `torch.autocast` sets its dtype through this name, and may be entered inside `loss_fn`.
    torch.set_autocast_dtype = lambda device, dtype: set_dtype(device, _widened(dtype))  # type: ignore[assignment]
    try:
        with _Converting(lambda tensor: tensor.to(_widened(tensor.dtype)), _widened):
            yield
    finally:
        torch.set_autocast_dtype = set_dtype


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float16 else dtype


def under_other_weights(parameters: Iterable[torch.Tensor], holds: Callable[[], bool]) -> bool:
    """Whether something ever holds if each trained weight is scaled by a factor of its own."""

    def address(tensor: torch.Tensor) -> int:
        return elements(tensor).untyped_storage().data_ptr()

    def scaled(draw: int, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or address(tensor) not in trained:
            return tensor
        mean, spread = _WEIGHT_FACTORS[draw]
        # A function of the value, so that all views of a weight agree, and none is stored.
        noise = torch.sin(1e4 * tensor.float() + 2.4 * draw)
        return (tensor * (mean + spread * noise)).to(tensor.dtype)

    trained = {address(parameter) for parameter in parameters if parameter.requires_grad}
    for draw in range(len(_WEIGHT_FACTORS)):
        with _Converting(partial(scaled, draw), lambda dtype: dtype):
            if holds():
                return True
    return False


class _Converting(TorchDispatchMode):
    """Converts the tensors and the dtypes that each operation is given."""

    def __init__(self, tensor: Callable[[Any], Any], dtype: Callable[[Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensor, self._dtype = tensor, dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if not (func.is_view or func._schema.is_mutable):  # these must keep their own tensor
            given = tree_map_only(torch.Tensor, self._tensor, given)
            given = tree_map_only(torch.dtype, self._dtype, given)
        return func(*given[0], **given[1])
