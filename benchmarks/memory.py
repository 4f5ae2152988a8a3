"""Memory: a histogram's temporaries, and the growth over a long run. Linux only.

Each figure is the growth of the peak resident set, in a fresh fork.
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import tensorboardX
import torch
from timing import duration, print_header, print_row
from torch.utils import tensorboard

import trainhealth

MILLION = 1_000_000


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def forked(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def histogram(kind, size, dtype):
    values = torch.empty(size // 1000, 1000, dtype=dtype).normal_().T  # not contiguous
    with tempfile.TemporaryDirectory() as directory:
        before = peak_bytes()
        with kind(directory) as writer:
            writer.add_histogram("h", values, 0)
        return f"{(peak_bytes() - before) / 1e6:.0f} MB"


def long_run(history):
    """The time a call and the peak so far, after each of ten million scalars."""
    marks = []
    with tempfile.TemporaryDirectory() as directory:
        writer = trainhealth.SummaryWriter(directory, history=history)
        for million in range(10):
            start = time.perf_counter()
            for step in range(million * MILLION, (million + 1) * MILLION):
                writer.add_scalar("loss", 1.0, step)
            writer.flush()
            marks.append(((time.perf_counter() - start) / MILLION, peak_bytes()))
        writer.close()
    (first, low), (last, high) = marks[0], marks[-1]
    return duration(first), duration(last), f"{(high - low) / (9 * MILLION):.1f}"


def main():
    torch.set_num_threads(1)
    writers = [module.SummaryWriter for module in (trainhealth, tensorboard, tensorboardX)]
    print_header("Extra memory for a histogram", "trainhealth", "torch", "tensorboardX")
    for size in (10, 100):
        for name, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
            peaks = (forked(histogram, kind, size * MILLION, dtype) for kind in writers)
            print_row(f"{size}M {name}", *peaks)

    print_header("10M scalars", "A call, first million", "A call, last million", "Bytes a point")
    print_row("No history", *forked(long_run, None))
    print_row("History kept", *forked(long_run, "loss"))


if __name__ == "__main__":
    main()
