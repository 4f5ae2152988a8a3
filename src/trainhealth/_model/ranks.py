"""What the ranks of a DDP or sharded model tell each other. With one process it is no work."""

import contextlib
import itertools
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .modules import is_sharded

_Item = TypeVar("_Item")


class Ranks:
    """`sum`, `poll` and `share` are collective: all ranks must call them in the same order."""

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        self._model = model
        self.group: Any = None
        self.rank = 0
        self.is_sharded = False
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.is_sharded = is_sharded(model)
            ddp = nn.parallel.DistributedDataParallel
            wrapper = next((it for it in model.modules() if isinstance(it, ddp)), None)
            found = dist.group.WORLD if self.is_sharded else wrapper and wrapper.process_group
            group = found if group is None else group
        #: The global ranks that train this model together.
        self.members = [self.rank]
        if group is not None:
            self.join(group)

    @classmethod
    def of_job(cls, model: nn.Module, world_size: int) -> Self:
        """Under a framework, whose processes all train the one model."""
        is_shared = world_size > 1 and dist.is_initialized()
        return cls(model, dist.group.WORLD if is_shared else None)

    def join(self, group: Any) -> None:
        self.members = dist.get_process_group_ranks(group)
        self.rank = dist.get_rank()
        self.group = group if len(self.members) > 1 else None

    @property
    def device(self) -> torch.device:
        """The model's own. Plain "cuda" is the first GPU in a script that never sets a device."""
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        device = next((it.device for it in tensors if not it.is_meta), torch.device("cpu"))
        if self.group is None or device.type in {it.type for it in self.group._device_types}:
            return device
        return torch.device(dist.distributed_c10d._get_object_coll_device(self.group))

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Does not wait for a GPU."""
        if self.group is None:
            return values
        total = values.to(self.device, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(values.device)

    def poll(self, vote: int) -> dict[int, int]:
        """Everyone's vote, by rank."""
        if self.group is None:
            return {self.rank: vote}
        votes = torch.tensor([vote * (rank == self.rank) for rank in self.members], device="cpu")
        return dict(zip(self.members, self.sum(votes).tolist(), strict=True))

    def share(self, item: _Item) -> list[_Item]:
        """Everyone's item, in the order of the ranks."""
        if self.group is None:
            return [item]
        items: list[Any] = [None] * len(self.members)
        device = self.device  # torch sends objects from the current device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(items, item, group=self.group)
        return items
