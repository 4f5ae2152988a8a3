"""A job that may be killed at any moment, and goes on from its last good checkpoint when restarted.

    torchrun --standalone --nproc-per-node 2 examples/preemptible.py runs/preemptible

Kill it, and run the same command again. With `--kill-at STEP` it kills itself.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trainhealth

STEPS, SAVE_EVERY = 200, 20


def batch_of(step):
    """The same for a step after a restart. One batch is bad."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(16, 9, generator=generator)
    if step == 30 and dist.get_rank() == 0:
        inputs[3, 0] = float("nan")
    return inputs[:, 1:], inputs.sum(1, keepdim=True)


def train(folder, kill_at):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    path, is_first = folder / "checkpoint.pt", dist.get_rank() == 0
    saved = torch.load(path) if path.exists() else {"step": 0}

    # purge_step hides what the killed attempt logged after its last checkpoint.
    writer = trainhealth.SummaryWriter(folder, purge_step=saved["step"], write_to_disk=is_first)
    watchdog = trainhealth.Watchdog(hang="exit")
    guard = trainhealth.protect(model, optimizer, writer=writer, watchdog=watchdog, rollback=True)
    parts = {"model": model, "optimizer": optimizer, "writer": writer, "guard": guard}
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])

    for step in range(saved["step"], STEPS):
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs, targets = batch_of(step)
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("train/loss", loss, step)
        if (step + 1) % SAVE_EVERY == 0 and is_first and guard.healthy:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"step": step + 1}, path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)  # a kill never leaves half a checkpoint
    guard.remove()
    writer.close()
    if is_first:
        print(f"Began at step {saved['step']}. Skipped in all attempts: {guard.skipped}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(options.folder, options.kill_at)
    dist.destroy_process_group()
