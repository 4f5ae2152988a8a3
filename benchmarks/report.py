"""`trainhealth report` beside TensorBoard's EventAccumulator: start-up, speed and memory.

Each figure is that of a whole process, imports included. The accumulator only loads the events,
and keeps a sample of them; the report also judges every value of the loss.
"""

import argparse
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import duration, print_header, print_row

from trainhealth._events import encode

REPORT = ["-m", "trainhealth", "report"]
ACCUMULATE = [
    "-c",
    "import sys; from tensorboard.backend.event_processing import event_accumulator as e; "
    "assert e.EventAccumulator(sys.argv[1]).Reload().Tags()['scalars']",
]


def write_run(directory, events, tags):
    """A healthy run, in which the first tag is the loss."""
    noise = random.Random(0)
    names = ["train/loss", *(f"train/metric{number}" for number in range(1, tags))]
    prefixes = [encode.scalar_body(name, 0)[:-4] for name in names]
    directory.mkdir()
    with open(directory / "events.out.tfevents.0", "wb") as file:
        file.write(encode.file_header())
        for step in range(events // tags):
            value = struct.pack("<f", 2 + 1 / (1 + step / 1000) + noise.gauss(0, 0.05))
            file.writelines(encode.record(it + value, step, 1.7e9 + step) for it in prefixes)
    return directory


def measure(arguments, directory):
    """Seconds on the clock, seconds of CPU and peak memory in MB."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments, directory], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode == 0
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    events = parser.parse_args().events
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        tiny = write_run(root / "tiny", 100, 1)
        start_up = min(measure(REPORT, tiny)[0] for _ in range(5))
        print_header("Start-up", "Time", "Target")
        print_row("Report on 100 events", duration(start_up), "under 500 ms")

        all_loss = write_run(root / "loss", events, 1)
        _, their_time, their_memory = measure(ACCUMULATE, all_loss)
        print_header("Reader", "Events", "CPU time", "Speed-up (target 5x)", "Peak memory")
        their_row = duration(their_time), "", f"{their_memory:.0f} MB"
        print_row("EventAccumulator", f"{events:,}", *their_row)
        for title, count, directory in [
            ("report, all events the loss", events, all_loss),
            ("report, a tenth of them the loss", events, write_run(root / "ten", events, 10)),
            ("report, all events the loss", events // 10, write_run(root / "few", events // 10, 1)),
        ]:
            _, seconds, memory = measure(REPORT, directory)
            ratio = f"{their_time / seconds:.1f}x" if directory == all_loss else ""
            print_row(title, f"{count:,}", duration(seconds), ratio, f"{memory:.0f} MB")


if __name__ == "__main__":
    main()
