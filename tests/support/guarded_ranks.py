"""Guards on two ranks over gloo. Usage: guarded_ranks.py DIRECTORY, where rank<N>.json appear."""

import itertools
import json
import logging
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from support.culprits import NAN, Net, Run, mse, table
from support.device import HAS_CPU_FSDP
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog, protect


def share_of(dataset):
    """Rank 0 gets the even samples and rank 1 the odd ones, eight in each step."""
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.hidden, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def kinked(model, batch):
    return (model(batch[0]) * batch[0][:, 1:2]).square().sqrt().mean()


def gathering(model, batch):
    dist.all_reduce(torch.ones(1))
    return mse(model, batch)


def failing():
    """A loss that is NaN on rank 1 from its second call on, whatever the batch."""
    calls = itertools.count()
    return lambda model, batch: mse(model, batch) * (NAN if next(calls) and dist.get_rank() else 1)


def outcome(model, loss=None, bad=(11,), value=NAN, **options):
    run, steps, stop = Run(model, loss, **options), [], None
    try:
        for batch in run.guard.track(share_of(table(bad=bad, value=value))):
            steps.append(run.step(batch))
    except NonFiniteLossError as error:
        stop = {"step": error.step, "ranks": error.ranks, "notes": error.__notes__}
    fields = ("verdict", "samples", "batch", "rank", "module", "path")
    state = [getattr(t, "full_tensor", t.detach)() for t in model.state_dict().values()]
    return {
        "steps": steps,
        "stop": stop,
        "finite": all(bool(tensor.isfinite().all()) for tensor in state),
        "weights": state[0].tolist(),
        "findings": [
            {"text": str(finding), **{name: getattr(finding, name) for name in fields}}
            for finding in run.guard.findings
        ],
    }


def unguarded(model):
    optimizer = torch.optim.Adam(model.parameters())
    for batch in share_of(table()):
        mse(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def protected(model, *, value=NAN, fused=False, given=None, **options):
    """A plain loop in which rank 1 meets the bad target at step 11, and which clips."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    guard = protect(given or model, optimizer, **options)
    dataset, moved = table(128), []
    dataset.tensors[1][91] = value
    for batch in guard.track(share_of(dataset)):
        before = weights_of(model)
        mse(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        moved.append(weights_of(model) != before)
    findings = [(it.step, it.rank, it.batch) for it in guard.findings]
    return {"moved": moved, "weights": weights_of(model), "findings": findings}


def stop_of(model, *, bad=(), dies_at=None, checks_norm=False, scales=False, writer=None):
    """The step at which a plain loop is stopped. The writer is given NaN from step 3 on."""
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=scales)
    guard = protect(model, optimizer, writer=writer)
    try:
        for step, batch in enumerate(guard.track(share_of(table(160, bad=bad)))):
            if step == dies_at:
                model.module.hidden.weight.data[0, 0] = NAN
            scaler.scale(mse(model, batch)).backward()
            if not checks_norm or nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
            if writer:
                writer.add_scalar("train/loss", 1.0 if step < 3 else NAN, step)
    except NonFiniteLossError as error:
        return error.step
    return None


def sharded_on_one_rank(rank):
    """The other rank has another job."""
    group = dist.new_group([0])
    if rank == 0:
        model = fully_shard(Net(), mesh=DeviceMesh.from_group(group, "cpu"))
        optimizer = torch.optim.AdamW(model.parameters())
        guard = protect(model, optimizer)
        for batch in DataLoader(table(bad=[11]), 8):
            mse(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()
    return guard.skipped if rank == 0 else None


def weights_of(model):
    first = next(model.parameters())
    return getattr(first, "full_tensor", first.detach)().tolist()


def main(rank, directory):
    logging.disable()
    dist.init_process_group(
        "gloo", f"file://{directory}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    ddp, alerts, shard = DistributedDataParallel, [], range(17, 113, 2)  # all on rank 1
    watched = SummaryWriter(watchdog=Watchdog(), write_to_disk=False) if rank == 0 else None
    writer = SummaryWriter(directory / "run") if rank == 0 else None
    spoilt = Net()
    spoilt.hidden.bias.data[0] = NAN
    results = {
        "ddp": outcome(ddp(Net()), writer=writer, watchdog=Watchdog(alerts=alerts.append)),
        "ddp gradient": outcome(ddp(nn.Linear(4, 1), find_unused_parameters=True), kinked, value=0),
        "ddp weights": outcome(ddp(spoilt)),
        "ddp collective": outcome(ddp(Net()), gathering),
        "ddp stop": outcome(ddp(Net()), failing(), bad=(), watchdog=Watchdog(2 + rank)),
        "ddp group": outcome(
            ddp(Net()), failing(), bad=(), watchdog=Watchdog(2, group=dist.group.WORLD)
        ),
        "ddp healthy": [outcome(ddp(Net()), bad=())["weights"], unguarded(ddp(Net()))],
        "protect ddp": protected(ddp(Net())),
        "protect ddp spike": protected(ddp(Net()), value=1e4),
        "protect ddp fused": protected(ddp(Net()), value=1e4, fused=True),
        "protect inside ddp": protected(ddp(inner := Net()), value=1e4, given=inner),
        "dead under a scaler": stop_of(ddp(Net()), dies_at=0, scales=True),
        "dead with a check": stop_of(ddp(Net()), dies_at=3, checks_norm=True),
        "shard": stop_of(ddp(Net()), bad=shard),
        "shard with a check": stop_of(ddp(Net()), bad=shard, checks_norm=True),
        "logged": stop_of(ddp(Net()), writer=watched),
        "alerts": [alert.kind for alert in alerts],
    }
    if HAS_CPU_FSDP:
        results |= {
            "fsdp on one rank": sharded_on_one_rank(rank),
            "fsdp": outcome(sharded(Net())),
            "fsdp protect": protected(sharded(Net())),
            "fsdp protect fused": protected(sharded(Net()), value=1e4, fused=True),
            "fsdp gradient": outcome(sharded(Net()), kinked, value=0),
            "fsdp healthy": [outcome(sharded(Net()), bad=())["weights"], unguarded(sharded(Net()))],
        }
    (directory / f"rank{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    method = "fork" if sys.platform == "linux" else "spawn"  # a fork need not import torch again
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method=method)
