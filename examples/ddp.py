"""All ranks stop together when the loss goes bad on one of them.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py

One sample holds a NaN. The rank that draws it spoils everyone's weights through the gradient
all-reduce, and three steps later every rank raises the same error, which names that rank. Set
WEBHOOK_URL to be told in Slack or Discord, once for the whole job.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog, Webhook


def make_loader():
    torch.manual_seed(0)
    inputs = torch.randn(4096, 8)
    targets = inputs @ torch.randn(8, 1)
    inputs[1501, 0] = float("nan")
    dataset = TensorDataset(inputs, targets)
    return DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset, shuffle=False))


def train(log_dir):
    loader = make_loader()
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    # The writer lives on rank 0 alone, so it cannot feed the watchdog. It can take its alerts.
    writer = SummaryWriter(log_dir) if dist.get_rank() == 0 else None
    alerts = [writer.add_alert] if writer else []
    if url := os.environ.get("WEBHOOK_URL"):
        alerts.append(Webhook(url))
    watchdog = Watchdog(patience=3, alerts=alerts, group=dist.group.WORLD, run=log_dir)

    try:
        for step, (inputs, targets) in enumerate(loader):
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if writer:
                writer.add_scalar("loss", loss, step)
            watchdog.update(loss, step)  # on every rank
        watchdog.check()
    except NonFiniteLossError as error:
        print(f"Rank {dist.get_rank()} stopped at step {error.step}; at fault: {error.ranks}")
    finally:
        if writer:
            writer.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1] if len(sys.argv) > 1 else "runs/ddp")
    dist.destroy_process_group()
