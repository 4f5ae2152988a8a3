"""Rollback on two ranks over gloo. Usage: rollback_ranks.py DIRECTORY, for rank<N>.json."""

import json
import logging
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from support.device import HAS_CPU_FSDP
from support.rollback_toys import NAN, Loop, fill, large_bias, make_model, nan_weight
from trainhealth import NonFiniteLossError, Rollback, SummaryWriter, Watchdog


def sharded():
    model, mesh = make_model(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def local_state(loop):
    state = getattr(loop.optimizer, "optim", loop.optimizer).state
    tensors = [*loop.model.parameters(), *(it["exp_avg_sq"] for it in state.values())]
    return [getattr(it, "to_local", it.detach)().tolist() for it in tensors]


def outcome(loop, faults, log=lambda loss: None, steps=45):
    """Each rank has data of its own."""
    rank, states, back, healthy, stop = dist.get_rank(), [], [], [], None
    own_loss, loop.state = loop.loss, dict
    loop.loss = lambda step: own_loss(2 * step + rank)

    def after_step(loss):
        states.append(local_state(loop))
        if loop.guard.rollbacks > len(back):
            back.append([loop.step, states.index(states[-1])])
        log(loss)
        healthy.append(loop.guard.healthy)

    loop.after_step = after_step
    try:
        loop.run(steps, faults)
    except NonFiniteLossError as error:
        stop = [loop.step, "returned after 1 rollback" in str(error)]
    loop.guard.remove()
    return {
        "back": back,
        "stop": stop,
        "finite": "NaN" not in json.dumps(states[-1]),
        "healthy": healthy,
        "tried": loop.guard.metrics()["guard/trial_steps"] > 0,
    }


def main(rank, directory):
    logging.disable()
    dist.init_process_group(
        "gloo", f"file://{directory}/store", timedelta(seconds=60), world_size=2, rank=rank
    )

    def ddp(settings=Rollback(10), **options):  # noqa: B008
        return Loop(settings, model=DistributedDataParallel(make_model()), **options)

    def on_rank_1(fault):
        return {25: fault} if rank == 1 else {}

    def spoil_shard(loop):
        fill(loop.optimizer.state[loop.model[0].weight]["exp_avg_sq"], torch.inf)

    results = {"ddp": outcome(ddp(), on_rank_1(nan_weight))}
    results["give up"] = outcome(ddp(Rollback(10, 1)), on_rank_1(nan_weight) | {35: nan_weight})

    writer = SummaryWriter(directory / "run", watchdog=Watchdog()) if rank == 0 else None
    loop = ddp(writer=writer, watchdog=None)

    def log(loss):
        if writer:
            writer.add_scalar("train/loss", NAN if 25 <= loop.step < 30 else loss, loop.step)

    results["log of rank 0"] = outcome(loop, {}, log)
    if writer:
        writer.close()

    model = DistributedDataParallel(make_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.03)
    results["zero"] = outcome(
        Loop(Rollback(10), model=model, optimizer=optimizer), {25: nan_weight}
    )

    on_disk = Rollback(10, directory=directory / "snapshots")
    in_shard = on_rank_1(lambda loop: fill(loop.model[0].weight, NAN))
    makers = {"ddp": ddp}
    if HAS_CPU_FSDP:
        makers["fsdp"] = lambda: Loop(Rollback(10), model=sharded())
        results["fsdp"] = outcome(Loop(on_disk, model=sharded()), in_shard)
        results["fsdp moment"] = outcome(makers["fsdp"](), on_rank_1(spoil_shard))

    def new_task(loop):
        loop.targets = lambda step, targets: targets + 3 * (-1) ** torch.arange(32)[:, None]

    for name, make in makers.items():
        results[f"{name} trial"] = outcome(make(), {26: large_bias}, steps=90)
        results[f"{name} new task"] = outcome(make(), {26: new_task}, steps=90)
    reloaded = on_rank_1(lambda loop: loop.last_layer.bias.detach().add_(4))
    results["load on rank 1"] = outcome(ddp(), reloaded, steps=120)
    (directory / f"rank{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
