"""Two ranks train under DDP and FSDP2, with and without `watch`. Only rank 0 ever watches."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support.device import HAS_CPU_FSDP
from support.layer_toys import Net, Run, train


def trained(kind, run):
    torch.manual_seed(0)
    model = Net(width=64)
    if kind.endswith("dead"):
        model.second.bias.data.fill_(-9)
    if kind.startswith("fsdp"):
        mesh = init_device_mesh("cpu", (2,))
        for module in (model.second, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters())
    if run:
        run.watch(model, optimizer)
    torch.manual_seed(dist.get_rank())
    train(model, optimizer, 15)
    return {
        name.removeprefix("module."): it.full_tensor() if kind.startswith("fsdp") else it
        for name, it in model.named_parameters()
    }


def main(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    results = {}
    for kind in ("ddp", "fsdp", "fsdp dead") if HAS_CPU_FSDP else ("ddp",):
        run = Run(directory / kind) if rank == 0 else None
        watched, plain = trained(kind, run), trained(kind, None)
        if run:
            results[kind] = {
                "is_identical": all(map(torch.equal, watched.values(), plain.values())),
                "alerts": [alert.tag for alert in run.alerts],
                "last": {tag: points[-1] for tag, points in run.scalars().items()},
                "weight_norm": torch.cat([it.flatten() for it in plain.values()]).norm().item(),
            }
    if results:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
