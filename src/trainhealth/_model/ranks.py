"""What the ranks of a DDP or sharded model tell each other. With one process it is no work."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterable
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .modules import class_names, is_sharded

_Item = TypeVar("_Item")


class Ranks:
    """The processes that train one model together.

    `sum`, `poll` and `share` are collective: all ranks must call them in the same order.
    """

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        self._model = model
        #: One process group, or one for each dimension of a device mesh. None of a single rank.
        self.groups: list[Any] = []
        self.size = 1
        self.rank = 0
        #: Kept, since the groups may be gone when the process ends.
        self.is_first = True
        self.is_sharded = False
        if dist.is_available() and dist.is_initialized():
            self.rank, self.is_sharded = dist.get_rank(), is_sharded(model)
            self.join(_groups_of(model) if group is None else [group])

    @classmethod
    def of_job(cls, model: nn.Module, world_size: int) -> Self:
        """The ranks of a framework's job, whose processes all train the one model."""
        is_shared = world_size > 1 and dist.is_initialized()
        return cls(model, dist.group.WORLD if is_shared else None)

    def join(self, groups: Iterable[Any]) -> None:
        self.groups = [group for group in groups if group.size() > 1]
        self.size = math.prod(group.size() for group in self.groups)
        self.rank = dist.get_rank()
        self.is_first = not any(group.rank() for group in self.groups)

    def alone(self) -> Self:
        """This rank by itself, for what the others may know nothing of."""
        alone = copy.copy(self)
        alone.groups, alone.size, alone.is_first = [], 1, True
        return alone

    @property
    def device(self) -> torch.device:
        """The device for collectives: the model's, since a script may never set the current GPU."""
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        device = next(
            (tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu")
        )
        if not self.groups or device.type in {kind.type for kind in self.groups[0]._device_types}:
            return device
        return torch.device(dist.distributed_c10d._get_object_coll_device(self.groups[0]))

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add the values up over the ranks, without waiting for a GPU."""
        total = values.to(self.device, copy=True)
        for group in self.groups:
            dist.all_reduce(total, group=group)
        return total.to(values.device)

    def poll(self, vote: bool) -> int:
        """How many ranks say yes."""
        if not self.groups:
            return int(vote)
        return int(self.sum(torch.tensor([int(vote)], device="cpu")))

    def share(self, item: _Item) -> list[_Item]:
        """Everyone's item, in the same order on all ranks."""
        items = [item]
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            device = self.device  # torch sends objects from the current device
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                dist.all_gather_object(parts, items, group=group)
            items = list(itertools.chain.from_iterable(parts))
        return items


def _groups_of(model: nn.Module) -> list[Any]:
    """The process groups that share the model's gradients. Other ranks may have other jobs."""
    meshes = {weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")}
    if mesh := max(meshes, key=lambda mesh: mesh.size(), default=None):
        is_everyone = mesh.size() == dist.get_world_size()
        groups = [dist.group.WORLD] if is_everyone else mesh.get_all_groups()
    else:
        groups = []
    for module in model.modules():
        if class_names(module) & {"DistributedDataParallel", "FullyShardedDataParallel"}:
            theirs = [module.process_group, vars(module).get("_inter_node_pg")]
            has_everyone = groups == [dist.group.WORLD]
            return groups if has_everyone else [*groups, *filter(None, theirs)]
    return groups or ([dist.group.WORLD] if is_sharded(model) else [])
