"""All that concerns a GPU, in one table: costs, times on GPT-2 124M, and with `--tests` the tests.

The costs are counted on meta tensors, and need no GPU. Each time ends after `close()` and a device
synchronization. `--rehearse` runs the timed code on the CPU at a toy size, to check the script: its
figures mean nothing.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import tensorboardX
import torch
from timing import best_of, duration, print_header, print_row
from torch.utils import tensorboard

import trainhealth

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from support.device import gpt2_weights, traffic_of  # noqa: E402

WRITERS = {
    "trainhealth": lambda path: trainhealth.SummaryWriter(path, watchdog=trainhealth.Watchdog()),
    "torch": tensorboard.SummaryWriter,
    "tensorboardX": tensorboardX.SummaryWriter,
}
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
#: How often the quick contenders repeat a histogram, to outweigh opening a file.
REPEATS = 20


def run_tests():
    """Rows for the tests marked `gpu`, and whether all is well. pytest's own report is printed."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={report}"]
        status = subprocess.run(command, cwd=ROOT).returncode
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    words = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    outcomes = {
        f"{case.get('classname')}.{case.get('name')}": next(
            (words[child.tag] for child in case if child.tag in words), "passed"
        )
        for case in cases
    }
    totals = ", ".join(f"{count} {word}" for word, count in Counter(outcomes.values()).items())
    failures = [(f"`{name}`", word) for name, word in outcomes.items() if word == "failed"]
    return [("Tests", totals or "did not start"), *failures], status == 0


def count_costs():
    for name, dtype in TYPES.items():
        large = [torch.empty(2**26, dtype=dtype, device="meta")]
        for work, tensors in [("64Mi", large), ("GPT-2's 148 weights in", gpt2_weights(dtype))]:
            traffic = traffic_of(tensors)
            each = traffic.bytes / sum(tensor.numel() for tensor in tensors)
            costs = (
                f"{each:.1f} bytes an element, {traffic.launches} operations, "
                f"{traffic.transfers} transfer, {traffic.peak / 1e6:.0f} MB"
            )
            yield f"Counted: {work} {name}", costs, "", "", f"{dtype.itemsize} bytes"


def race(device, work, floor, writers=WRITERS):
    """The best time of `work(writer)` with each writer, and of `floor()`."""

    def timed(name):
        if name == "floor":
            floor()
        else:
            with tempfile.TemporaryDirectory() as directory, WRITERS[name](directory) as writer:
                work(writer)
        if device == "cuda":
            torch.cuda.synchronize()

    return best_of({name: partial(timed, name) for name in [*writers, "floor"]})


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


def time_histograms(work, model, device):
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def log(writer):
        if isinstance(writer, trainhealth.SummaryWriter):
            for step in range(REPEATS):
                writer.add_model_histograms(model, step)
        else:
            for name, tensor in tensors.items():
                writer.add_histogram(name, tensor, 0)

    def read():
        for _ in range(REPEATS):
            torch.nn.utils.get_total_norm(tensors.values())

    is_bfloat16 = next(model.parameters()).dtype == torch.bfloat16  # tensorboardX raises TypeError
    best = race(device, log, read, list(WRITERS)[: 2 if is_bfloat16 else 3])
    best["trainhealth"] /= REPEATS
    best["floor"] /= REPEATS
    times = (duration(best[name]) if name in best else "Fails" for name in [*WRITERS, "floor"])
    return work, *times, f"{best['torch'] / best['trainhealth']:.0f}x"


def measure_memory(model):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tempfile.TemporaryDirectory() as directory, trainhealth.SummaryWriter(directory) as writer:
        writer.add_model_histograms(model, 0)
    extra = torch.cuda.max_memory_allocated() - before
    return "Extra device memory for all weights", f"{extra / 1e6:.0f} MB"


def gpt2(toy):
    """The model, and a batch of tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=12) if toy else GPT2Config()
    with torch.device("cpu" if toy else "cuda"):
        tokens = torch.randint(config.vocab_size, (1, 8) if toy else (8, 1024))
        return GPT2LMHeadModel(config), tokens


def measure(toy):
    device = "cpu" if toy else "cuda"
    for name, dtype in TYPES.items():
        large = torch.nn.ParameterList([torch.randn(2**10 if toy else 2**26)]).to(device, dtype)
        yield time_histograms(f"Histogram of 64Mi {name}", large, device)
        model = gpt2(toy)[0].to(dtype)
        yield time_histograms(f"Histograms of all weights, {name}", model, device)

    model, tokens = gpt2(toy)
    if not toy:
        yield measure_memory(model)
    steps = 2 if toy else 40
    run = partial(train, model, torch.optim.AdamW(model.parameters(), 1e-5), tokens, steps)
    best = race(device, run, run)
    added = (f"{best[name] / best['floor'] - 1:+.1%}" for name in WRITERS)
    yield "Ten scalars a step", *added, f"A step of {duration(best['floor'] / steps)}"


def protected_costs(model, batch, make_optimizer, steps):
    """A plain step's time, and what each form of `protect` adds: medians of three rounds."""
    optimizer, device = make_optimizer(model.parameters()), model.device.type

    def train(steps):
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return (time.perf_counter() - start) / steps

    def protected(directory=None):
        with trainhealth.SummaryWriter(directory) if directory else nullcontext() as writer:
            guard = trainhealth.protect(model, optimizer, writer=writer)
            train(3)
            step = train(steps)
            guard.remove()
        return step

    train(3)
    with tempfile.TemporaryDirectory() as directory:
        rounds = [(train(steps), protected(), protected(directory)) for _ in range(3)]
    plain, *others = map(statistics.median, zip(*rounds, strict=True))
    return duration(plain), *(f"{it / plain - 1:+.1%}" for it in others)


def measure_protect(toy):
    from transformers import ResNetConfig, ResNetForImageClassification

    device = "cpu" if toy else "cuda"
    model, tokens = gpt2(toy)
    size, side = (2, 8) if toy else (256, 224)
    config = ResNetConfig(**({"depths": [1], "hidden_sizes": [8]} if toy else {}), num_labels=1000)
    resnet = ResNetForImageClassification(config).to(device, memory_format=torch.channels_last)
    images = {
        "pixel_values": torch.randn(size, 3, side, side, device=device),
        "labels": torch.randint(1000, (size,), device=device),
    }
    text = {"input_ids": tokens, "labels": tokens}
    runs = [
        ("GPT-2 124M, AdamW", model, text, partial(torch.optim.AdamW, lr=1e-5)),
        ("ResNet-50, SGD", resnet, images, partial(torch.optim.SGD, lr=1e-3, momentum=0.9)),
    ]
    for name, model, batch, optimizer in runs:
        for label, fused in [(name, None), (f"{name}, fused", True)]:
            steps = 2 if toy else 25
            yield label, *protected_costs(model, batch, partial(optimizer, fused=fused), steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", action="store_true", help="first run the tests marked `gpu`")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    rows, passed = run_tests() if options.tests else ([], True)

    print(f"\ntorch {torch.__version__}, {torch.cuda.get_device_name() if has_gpu else 'no GPU'}")
    titles = ["Work", *WRITERS, "Floor", "Speed-up"]
    print_header(*titles)
    can_time = has_gpu or options.rehearse
    times = measure(options.rehearse) if can_time else [("Times", "not measured: no CUDA device")]
    for row in chain(rows, count_costs(), times):
        print_row(*row, *[""] * (len(titles) - len(row)))
    if can_time:
        print_header("Training step", "Plain", "protect (target: 3% from 50 ms)", "With a writer")
        for row in measure_protect(options.rehearse):
            print_row(*row)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
