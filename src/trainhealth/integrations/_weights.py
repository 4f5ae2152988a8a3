"""Whether a model is fit to resume from."""

import torch.distributed as dist
from torch import nn

from .._model.ranks import Ranks
from .._model.weights import WeightCheck

#: What FSDP 1 and DeepSpeed's ZeRO 3 leave on parameters. Their wrapper may be outside the model.
_SHARD_MARKS = ("_fsdp_flattened", "_is_flat_param", "ds_tensor")


class Weights:
    """A `WeightCheck` of a framework's model.

    For a sharded model the constructor and `spoiled` are collective, and all ranks get one answer.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        is_sharded = Ranks(model).is_sharded or any(
            hasattr(parameter, mark) for parameter in model.parameters() for mark in _SHARD_MARKS
        )
        is_shared = is_sharded and dist.is_initialized()
        self._ranks = Ranks(model, dist.group.WORLD) if is_shared else None
        self._check = WeightCheck(model)
        self.began_sound = self._first_of_all(self._check.initial_nan) is None

    def spoiled(self) -> str | None:
        """The name of the first tensor that has gone bad."""
        return self._first_of_all(self._check.first_bad(self._model.named_modules()))

    def _first_of_all(self, name: str | None) -> str | None:
        return next(filter(None, self._ranks.share(name)), None) if self._ranks else name
