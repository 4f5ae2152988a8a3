"""What `protect`, `Guard` and `scan` cost, beside the same work without them. One CPU thread.

Usage: guard.py [--against COMMIT]

With a commit, only `protect` is measured, in turns with that commit's.
"""

import argparse
import ctypes
import importlib.util
import logging
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import torch
from timing import duration, print_header, print_row
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainhealth import Guard, Watchdog, protect, scan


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


def paired(plain, ours, rounds):
    """The median CPU time of `plain`, and the median ratio of `ours` to it.

    Each round runs plain, ours, ours, plain, so that neither drift nor going second favours one,
    and a burst of noise spoils one ratio only.
    """

    plain(), ours()  # the optimizer's state and other first-time costs
    times = [[] for _ in range(rounds)]
    for row in times:
        for work in (plain, ours, ours, plain):
            clocked(work, row)()
    ratios = [(b + c) / (a + d) for a, b, c, d in times]
    return statistics.median(row[0] for row in times), statistics.median(ratios)


def clocked(function, times):
    def call(*args):
        start = time.process_time()
        result = function(*args)
        times.append(time.process_time() - start)
        return result

    return call


def step_times(build, optimizer_class, rounds=12):
    """A plain step's time, a guarded step's ratio to it, and the guard's own time in a step.

    Whole steps vary by more than the guard costs. The last figure is steadier: it is the time
    in `guard.loss` and `guard.step`, less that in `loss_fn` and `optimizer.step`.
    """
    model, shape, size = build()
    optimizer, loss_fn = optimizer_class(model.parameters(), lr=1e-3), loss_of(model)
    plain_step, inner, outer = optimizer.step, [], []
    optimizer.step = clocked(plain_step, inner)
    guard = Guard(model, optimizer, clocked(loss_fn, inner), watchdog=Watchdog(divergence="ignore"))
    loader = DataLoader(Noise((2 * rounds + 1) * size, shape), size, shuffle=True)

    def train(batches, loss, step):
        loss(next(batches)).backward()
        step()
        optimizer.zero_grad()

    guarded = guard.track(loader), clocked(guard.loss, outer), clocked(guard.step, outer)
    plain, ratio = paired(
        partial(train, iter(loader), loss_fn, plain_step), partial(train, *guarded), rounds
    )
    own = [whole - part for whole, part in zip(outer, inner, strict=True)]
    return plain, ratio, statistics.median(own[::2]) + statistics.median(own[1::2])


class Stopwatch(nn.Module):
    """Wraps a model, and has a clock that stands still in its passes and in its optimizer's step.

    Those vary by more than `protect` costs. They still run, and leave the caches cold.
    """

    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.paused = model, [0.0]
        optimizer.register_step_pre_hook(self.pause)
        optimizer.register_step_post_hook(self.resume)

    def now(self):
        return time.perf_counter() - self.paused[0]

    def pause(self, *_):
        self.paused[0] -= time.perf_counter()

    def resume(self, *_):
        self.paused[0] += time.perf_counter()

    def forward(self, batch):
        self.pause()
        start = torch.zeros((), requires_grad=True)
        start.register_hook(self.resume)
        output = self.model(batch + start)
        output.register_hook(self.pause)
        output = output.view_as(output)  # so that a guard's hook is timed
        self.resume()
        return output


def added_times(build, optimizer_class, protects, steps=160, warm_up=40):
    """A plain step's time, and what is added to it by the floor and by each of `protects`.

    The floor is one read of the gradients, by the fastest pass that torch has. Each form has a
    model of its own, and they take one step each in turns, so that all meet the same noise.
    """

    def times_of(form):
        torch.manual_seed(0)
        model, shape, size = build()
        optimizer = optimizer_class(model.parameters(), lr=1e-5)
        model = Stopwatch(model, optimizer)
        loader = DataLoader(Noise(steps * size, shape), size, shuffle=True)
        batches = iter(form(model, optimizer).track(loader) if callable(form) else loader)
        read, loss_fn = list(model.parameters()) if form == "floor" else [], loss_of(model)
        for _ in range(steps):
            whole, start = time.perf_counter(), model.now()
            loss_fn(next(batches)).backward()
            for parameter in read:
                (flat := parameter.grad.flatten()).dot(flat)
            optimizer.step()
            optimizer.zero_grad()
            yield time.perf_counter() - whole, model.now() - start

    turns = list(zip(*map(times_of, ["plain", "floor", *protects]), strict=True))[warm_up:]
    rows = [[whole, *(own - usual for _, own in others)] for (whole, usual), *others in turns]
    return map(statistics.median, zip(*rows, strict=True))


def protect_of(commit, folder):
    """That commit's package, imported beside today's."""
    archive = subprocess.run(["git", "archive", commit, "src"], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    spec = importlib.util.spec_from_file_location(
        "earlier", f"{folder}/src/trainhealth/__init__.py"
    )
    package = sys.modules["earlier"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package.protect


def compare(runs, commit):
    titles = "Floor adds", "protect adds to that", f"At {commit}", "Ratio (target: under 1/3)"
    print_header("Training step", "Plain", *titles)
    with tempfile.TemporaryDirectory() as folder:
        protects = [protect, protect_of(commit, folder)]
        for name, optimizer_class in runs:
            plain, floor, now, then = added_times(MODELS[name], optimizer_class, protects)
            times = map(duration, (plain, floor, now - floor, then - floor))
            ratio = f"{(now - floor) / (then - floor):.2f}"
            print_row(f"{name}, {optimizer_class.__name__}", *times, ratio)


def scan_times(build):
    model, shape, size = build()
    loader, loss_fn = DataLoader(Noise(8 * size, shape), size, shuffle=True), loss_of(model)

    def by_hand():
        for batch in loader:
            loss_fn(batch).backward()
            model.zero_grad()

    def scanning():
        assert not scan(loader, loss_fn, model=model, progress=False)

    return paired(by_hand, scanning, rounds=3)


def load_times():
    loader = DataLoader(Noise(1024, (3, 64, 64)), 32, shuffle=True)

    def by_hand():
        assert all(batch.isfinite().all() for batch in loader)

    return paired(by_hand, lambda: scan(loader, progress=False), rounds=7)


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
    guard = protect(model, optimizer, loss_of(model))
    tracemalloc.start()
    scan(loader, loss_of(model), model=model, progress=False)
    for batch in guard.track(loader):
        loss_of(model)(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1024:.0f} KiB"


def keep_freed_memory():
    """glibc hands gradients back to the system after some steps and not others.

    The page faults that follow move a step by 20%, which would drown what is measured here.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", metavar="COMMIT")
    commit = parser.parse_args().against
    keep_freed_memory()
    torch.set_num_threads(1)
    logging.getLogger("trainhealth").setLevel(logging.ERROR)
    runs = [(name, torch.optim.AdamW) for name in MODELS] + [("MLP", torch.optim.SGD)]
    if commit:
        compare(runs, commit)
        return

    print_header("Training step", "Plain", "Cost of Guard (target: under 5%)", "Its own time")
    for name, optimizer_class in runs:
        plain, ratio, own = step_times(MODELS[name], optimizer_class)
        costs = f"{ratio - 1:+.1%}", f"{own / plain:.1%}"
        print_row(f"{name}, {optimizer_class.__name__}", duration(plain), *costs)

    print_header("Training step", "Plain", "Floor adds", "protect adds to that")
    for name, optimizer_class in runs:
        plain, floor, ours = added_times(MODELS[name], optimizer_class, [protect])
        print_row(
            f"{name}, {optimizer_class.__name__}", *map(duration, (plain, floor, ours - floor))
        )

    print_header("Clean pass", "By hand", "scan's ratio to it (target: under 1.2)")
    passes = {name: scan_times(build) for name, build in MODELS.items()}
    for name, (by_hand, ratio) in {**passes, "No loss_fn, 3x64x64": load_times()}.items():
        print_row(name, duration(by_hand), f"{ratio:.2f}")

    print_header("One bad sample in a batch of", "Replays (target: under 40 at 256)")
    for size in (8, 256):
        print_row(size, replays(size))

    print_header("Samples scanned and trained on", "Peak memory")
    for length in (2_000, 40_000):
        print_row(f"{length:,}", peak_memory(length))


if __name__ == "__main__":
    main()
