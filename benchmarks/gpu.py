"""The GPU rows, on GPT-2 124M with random weights, beside torch's writer and tensorboardX.

Each time ends after `close()` and a device synchronization. `--rehearse` runs the same code on the
CPU at a toy size, to check the script: its figures mean nothing.
"""

import argparse
import tempfile
from functools import partial

import tensorboardX
import torch
from timing import best_of, duration, print_header, print_row
from torch.utils import tensorboard

import trainhealth

WRITERS = {
    "trainhealth": lambda path: trainhealth.SummaryWriter(path, watchdog=trainhealth.Watchdog()),
    "torch": tensorboard.SummaryWriter,
    "tensorboardX": tensorboardX.SummaryWriter,
}


def race(device, work, floor):
    """The best time of `work(writer)` with each writer, and of `floor()`."""

    def timed(name):
        if name == "floor":
            floor()
        else:
            with tempfile.TemporaryDirectory() as directory, WRITERS[name](directory) as writer:
                work(writer)
        if device == "cuda":
            torch.cuda.synchronize()

    return best_of({name: partial(timed, name) for name in [*WRITERS, "floor"]})


def train(model, optimizer, tokens, steps, writer=None):
    for step in range(steps):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if writer:
            for tag in ["loss", *(f"metric/{index}" for index in range(9))]:
                writer.add_scalar(tag, loss.detach(), step)


def log_histograms(writer, tensors, repeats):
    for step in range(repeats):
        for name, tensor in tensors.items():
            writer.add_histogram(name, tensor, step)


def log_model(writer, model, repeats):
    if not hasattr(writer, "add_model_histograms"):
        log_histograms(writer, dict(model.named_parameters()), repeats)
        return
    for step in range(repeats):
        writer.add_model_histograms(model, step)


def read(tensors, repeats):
    for _ in range(repeats):
        torch.nn.utils.get_total_norm(tensors)


def print_times(work, best, repeats, target):
    times = (duration(seconds / repeats) for seconds in best.values())
    print_row(work, *times, f"{best['torch'] / best['trainhealth']:.0f}x", target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    toy = parser.parse_args().rehearse
    if not toy and not torch.cuda.is_available():
        print("\nNo CUDA device: the GPU rows were not run.")
        return
    from transformers import GPT2Config, GPT2LMHeadModel

    device = "cpu" if toy else "cuda"
    config = GPT2Config(n_layer=1, n_embd=12) if toy else GPT2Config()
    model = GPT2LMHeadModel(config).to(device)
    print(f"torch {torch.__version__}, {'rehearsal' if toy else torch.cuda.get_device_name()}")

    print_header("Work", *WRITERS, "Floor", "Speed-up", "Target")
    big, repeats = torch.randn(2**10 if toy else 2**26, device=device), 5
    work = partial(log_histograms, tensors={"h": big}, repeats=repeats)
    print_times(
        "Histogram, 64Mi fp32", race(device, work, partial(read, [big], repeats)), repeats, "300x"
    )
    weights = [parameter.detach() for parameter in model.parameters()]
    work = partial(log_model, model=model, repeats=repeats)
    best = race(device, work, partial(read, weights, repeats))
    print_times(f"All {len(weights)} weights", best, repeats, "25 ms")
    if not toy:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with (
            tempfile.TemporaryDirectory() as directory,
            trainhealth.SummaryWriter(directory) as writer,
        ):
            work(writer)
        extra = (torch.cuda.max_memory_allocated() - before) / 1e6
        print(f"\nExtra device memory for all weights: {extra:.0f} MB (target: under 256)")

    steps = 2 if toy else 40
    tokens = torch.randint(config.vocab_size, (1, 8) if toy else (8, 1024), device=device)
    run = partial(train, model, torch.optim.AdamW(model.parameters(), 1e-5), tokens, steps)
    best = race(device, run, run)
    print_header("Added to a step by ten scalars", *WRITERS, "Target")
    added = (f"{best[name] / best['floor'] - 1:+.1%}" for name in WRITERS)
    print_row(f"A step of {duration(best['floor'] / steps)}", *added, "under 1%")


if __name__ == "__main__":
    main()
