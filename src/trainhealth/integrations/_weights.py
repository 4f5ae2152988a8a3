"""Whether a model is fit to resume from."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn

from .._counts import Kind
from .._model.ranks import Ranks
from .._values.tensors import bad_kinds

#: What FSDP 1 and DeepSpeed's ZeRO 3 leave on parameters. Their wrapper may be outside the model.
_SHARD_MARKS = ("_fsdp_flattened", "_is_flat_param", "ds_tensor")


class Weights:
    """Whether a model is fit to resume from. This waits for the device, as saving it does.

    Some flaws are meant: an infinity in a buffer, which is a mask, and what a tensor began with,
    unless training can put a NaN there. A frozen parameter may hold packed 4-bit numbers, whose
    bits read as NaN, and a buffer may stand for "no value yet".

    For a sharded model the constructor and `spoiled` are collective, and all ranks get one answer.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        is_sharded = Ranks(model).is_sharded or any(
            hasattr(parameter, mark) for parameter in model.parameters() for mark in _SHARD_MARKS
        )
        is_shared = is_sharded and dist.is_initialized()
        self._ranks = Ranks(model, dist.group.WORLD) if is_shared else None
        flaws = list(self._flaws())
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        plain_buffers = {name for name, _ in model.named_buffers() if ".running_" not in f".{name}"}
        nans = {name for name, kind in flaws if kind == "nan"} - frozen
        self._meant = set(flaws) - {(name, "nan") for name in nans - plain_buffers}
        #: In a checkpoint that is resumed, a buffer's NaN may just as well be what killed the run.
        self.began_sound = self._first_of_all(min(nans, default=None)) is None

    def spoiled(self) -> str | None:
        """The name of the first tensor that has gone bad."""
        names = (flaw[0] for flaw in self._flaws() if flaw not in self._meant)
        return self._first_of_all(next(names, None))

    def _first_of_all(self, name: str | None) -> str | None:
        return next(filter(None, self._ranks.share(name)), None) if self._ranks else name

    def _flaws(self) -> Iterator[tuple[str, Kind]]:
        # ZeRO 3 empties a parameter, and keeps this rank's part beside it.
        parameters = self._model.named_parameters()
        yield from _bad((name, getattr(weight, "ds_tensor", weight)) for name, weight in parameters)
        yield from (flaw for flaw in _bad(self._model.named_buffers()) if flaw[1] == "nan")


def _bad(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, Kind]]:
    for name, tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            yield from ((name, kind) for kind in bad_kinds(tensor))
