"""Scalars and histograms on the CPU, beside torch's writer, tensorboardX and the floor.

Each time covers opening the writer, the calls and `close()`, so work moved to a thread counts.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import tensorboardX
import torch
from tensorboard.compat.proto.event_pb2 import Event
from timing import best_of, duration, print_header, print_row
from torch.utils import tensorboard

import trainhealth
from trainhealth._events.records import frame


def log(kind, method, values, **options):
    with tempfile.TemporaryDirectory() as directory, kind(directory, **options) as writer:
        add = getattr(writer, method)
        for step, value in enumerate(values):
            add("train/loss", value, step)


def compare(work, target, method, values, floor, watched=False):
    def ours():
        watchdog = trainhealth.Watchdog() if watched else None
        log(trainhealth.SummaryWriter, method, values, watchdog=watchdog)

    contenders = {
        "ours": ours,
        "torch": partial(log, tensorboard.SummaryWriter, method, values),
        "tensorboardX": partial(log, tensorboardX.SummaryWriter, method, values),
        "floor": partial(floor, values),
    }
    if getattr(values[0], "dtype", None) == torch.bfloat16:
        del contenders["tensorboardX"]  # it raises TypeError
    best = best_of(contenders)
    each = {name: duration(seconds / len(values)) for name, seconds in best.items()}
    times = (each.get(name, "fails") for name in ("ours", "torch", "tensorboardX", "floor"))
    print_row(work, *times, f"{best['torch'] / best['ours']:.1f}x", f"{target}x")


def encode_only(values):
    """Protobuf and the checksums, with no file."""
    for step, value in enumerate(values):
        event = Event(wall_time=1.0, step=step)
        event.summary.value.add(tag="train/loss", simple_value=value)
        frame(event.SerializeToString())


def read_once(tensors):
    for tensor in tensors:
        tensor.view(torch.int32).numpy().max()


def import_time(module):
    program = (
        f"import sys, time; start = time.perf_counter(); import {module}; "
        "print(time.perf_counter() - start, 'torch' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program]).split() for _ in range(3)]
    seconds = min(float(seconds) for seconds, _ in runs)
    return duration(seconds), "yes" if runs[0][1] == b"True" else "no"


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, one torch thread")
    print_header(
        "Work, each", "trainhealth", "torch", "tensorboardX", "Floor", "Speed-up", "Target"
    )
    losses = (2 + torch.rand(30_000) / 10).tolist()
    compare("Float scalar", 10, "add_scalar", losses, encode_only)
    compare("Float scalar, watched", 5, "add_scalar", losses, encode_only, watched=True)
    compare("Histogram, 1,000 fp32", 15, "add_histogram", list(torch.randn(500, 1000)), read_once)
    for name, dtype, target in [
        ("fp32", torch.float32, 3),
        ("bf16", torch.bfloat16, 8),
        ("fp16", torch.float16, 8),
    ]:
        tensors = [torch.randn(10_000_000).to(dtype)] * 3
        compare(f"Histogram, 10M {name}", target, "add_histogram", tensors, read_once)

    print_header("Import", "Time", "Imports torch")
    for module in ("trainhealth", "torch.utils.tensorboard", "tensorboardX"):
        print_row(f"`{module}`", *import_time(module))


if __name__ == "__main__":
    main()
