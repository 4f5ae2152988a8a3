"""A job whose data loader hangs on one rank ends itself, and torchrun restarts it.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restart_on_hang.py

Reading one sample blocks for ever in the first attempt, as on a lost file server. The alert names
the rank and the batch, and the second attempt finishes from the checkpoint. Set WEBHOOK_URL to be
told in Slack or Discord, once for the whole job.
"""

import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import trainhealth

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


class Samples(Dataset):
    epoch = 0

    def __len__(self):
        return 256

    def __getitem__(self, index):
        if (ATTEMPT, self.epoch, index) == (0, 2, 101):
            threading.Event().wait()
        inputs = torch.randn(8)
        return inputs, inputs.sum(0, keepdim=True)


def train(checkpoint):
    samples = Samples()
    loader = DataLoader(samples, batch_size=4, sampler=DistributedSampler(samples, shuffle=False))
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    first_epoch = 0
    if ATTEMPT:
        first_epoch, weights = torch.load(checkpoint)
        model.load_state_dict(weights)

    url = os.environ.get("WEBHOOK_URL")
    # A real job needs no `max_silence`: by default it is learned, and at least ten minutes.
    watchdog = trainhealth.Watchdog(
        max_silence=3, hang="exit", alerts=[trainhealth.Webhook(url)] if url else []
    )
    guard = trainhealth.protect(model, optimizer, watchdog=watchdog)
    for samples.epoch in range(first_epoch, 4):
        for inputs, targets in guard.track(loader):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {samples.epoch} loss {loss.item():.4f}")
            torch.save((samples.epoch + 1, model.state_dict()), checkpoint)
    guard.remove()
    print(f"Rank {dist.get_rank()} finished, having begun at epoch {first_epoch}.")


if __name__ == "__main__":
    # torchrun's store outlives a restart, so each attempt needs keys of its own.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt{ATTEMPT}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/restart")
    folder.mkdir(parents=True, exist_ok=True)
    train(folder / "checkpoint.pt")
    dist.destroy_process_group()
