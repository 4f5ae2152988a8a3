"""What `Guard` and `scan` cost, beside the same work without them. One thread, on the CPU."""

import logging
import statistics
import time
import tracemalloc

import torch
from timing import best_of, duration, print_header, print_row
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainhealth import Guard, Watchdog, scan


class Noise(Dataset):
    """Holds nothing, so that its length costs no memory."""

    def __init__(self, length, shape, bad=None):
        self.length, self.sample, self.bad = length, torch.randn(shape), bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample * (float("nan") if index == self.bad else 1 + index % 7)


def convolutional():
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(12)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), (16, 24, 24), 16


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 4), (48, 128), 8


def wide():
    """Many weights and little work on each: the worst case for reading the gradients."""
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))), (1024,), 32


MODELS = {"12 conv + BatchNorm": convolutional, "4 transformer layers": transformer, "MLP": wide}


def loss_of(model):
    return lambda batch: model(batch).square().mean()


def step_times(build, steps=30):
    """Plain and guarded steps take turns, and are compared pair by pair."""
    model, shape, size = build()
    optimizer, loss_fn = torch.optim.AdamW(model.parameters()), loss_of(model)
    guard = Guard(model, optimizer, loss_fn, watchdog=Watchdog(divergence="ignore"))
    loader = DataLoader(Noise(steps * size, shape), size, shuffle=True)
    ways = [(iter(loader), loss_fn, optimizer.step), (guard.track(loader), guard.loss, guard.step)]
    times = [], []
    for _ in range(steps):
        for spent, (batches, loss, step) in zip(times, ways, strict=True):
            start = time.process_time()
            loss(next(batches)).backward()
            step()
            optimizer.zero_grad()
            spent.append(time.process_time() - start)
    ratios = [guarded / plain for plain, guarded in zip(*times, strict=True)]
    return statistics.median(times[0]), statistics.median(ratios)


def scan_times(build):
    model, shape, size = build()
    loader, loss_fn = DataLoader(Noise(10 * size, shape), size, shuffle=True), loss_of(model)

    def by_hand():
        for batch in loader:
            loss_fn(batch).backward()
            model.zero_grad()

    def scanning():
        assert not scan(loader, loss_fn, model=model, progress=False)

    return best_of({"by hand": by_hand, "scan": scanning}).values()


def load_times():
    loader = DataLoader(Noise(4096, (3, 64, 64)), 32, shuffle=True)

    def by_hand():
        assert all(batch.isfinite().all() for batch in loader)

    return best_of({"by hand": by_hand, "scan": lambda: scan(loader, progress=False)}).values()


def replays(size):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
    optimizer, calls = torch.optim.AdamW(model.parameters()), []
    guard = Guard(model, optimizer, lambda batch: calls.append(1) or model(batch).square().mean())
    for batch in guard.track(DataLoader(Noise(2 * size, (8,), bad=size + 5), size)):
        guard.loss(batch).backward()
        guard.step()
        optimizer.zero_grad()
    assert guard.findings[0].samples == (size + 5,)
    return len(calls) - 2


def peak_memory(length):
    """Of Python's objects, where any record of samples or batches would be."""
    model = nn.Linear(8, 1)
    loader, optimizer = DataLoader(Noise(length, (8,)), 64), torch.optim.SGD(model.parameters(), 0)
    guard = Guard(model, optimizer, loss_of(model))
    tracemalloc.start()
    scan(loader, loss_of(model), model=model, progress=False)
    for batch in guard.track(loader):
        guard.loss(batch).backward()
        guard.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1024:.0f} KiB"


def main():
    torch.set_num_threads(1)
    logging.getLogger("trainhealth").setLevel(logging.ERROR)
    print_header("Training step", "Plain", "Cost of Guard (target: under 5%)")
    for name, build in MODELS.items():
        plain, ratio = step_times(build)
        print_row(name, duration(plain), f"{ratio - 1:+.1%}")

    print_header("Clean pass", "By hand", "scan", "Ratio (target: under 1.2)")
    passes = {name: scan_times(build) for name, build in MODELS.items()}
    for name, (by_hand, scanning) in {**passes, "No loss_fn, 3x64x64": load_times()}.items():
        print_row(name, duration(by_hand), duration(scanning), f"{scanning / by_hand:.2f}")

    print_header("One bad sample in a batch of", "Replays (target: under 40 at 256)")
    for size in (8, 256):
        print_row(size, replays(size))

    print_header("Samples scanned and trained on", "Peak memory")
    for length in (2_000, 40_000):
        print_row(f"{length:,}", peak_memory(length))


if __name__ == "__main__":
    main()
