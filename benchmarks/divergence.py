"""How well divergence is detected, beside two published rules.

    python benchmarks/divergence.py [FOLDER]

FOLDER holds real loss curves, in the layout that docs/divergence.md describes. Without it, only
the curves made here are measured: small training runs, and pure noise.
"""

import csv
import logging
import math
import random
import statistics
import sys
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from small_runs import small_runs
from timing import print_header, print_row

from trainhealth import NonFiniteLossError, Watchdog


def alerts(curve, **options):
    """The index of the point at which each alert came, and its kind, up to the stop."""
    found = []
    watchdog = Watchdog(alerts=[lambda alert: found.append((index, alert.kind))], **options)
    try:
        for index, (step, loss) in enumerate(curve):  # noqa: B007  (the sink reads it)
            watchdog.update(loss, step)
    except NonFiniteLossError:
        pass
    return found


def ours(curve, **options):
    return next((i for i, kind in alerts(curve, **options) if kind == "divergence"), None)


def ours_without_steps(curve):
    return ours([(None, loss) for _, loss in curve])


def lightning(curve):
    """Its SpikeDetection at the defaults: a rise, to twice the last ten's mean away from it."""
    losses = [loss for _, loss in curve]
    for index in range(1, len(losses)):
        mean = statistics.fmean(losses[max(0, index - 10) : index])
        if losses[index] > losses[index - 1] and abs(losses[index] - mean) >= 2 * abs(mean):
            return index
    return None


def olmo(curve):
    """OLMo-core's StabilityMonitorCallback: six deviations above the mean of the last 128."""
    losses = np.array([loss for _, loss in curve])
    if len(losses) <= 128:
        return None
    windows = np.lib.stride_tricks.sliding_window_view(losses[:-1], 128)
    with np.errstate(invalid="ignore"):
        mean, deviation = windows.mean(axis=1), windows.std(axis=1)
    hits = np.flatnonzero((deviation >= 1e-10) & (losses[128:] > mean + 6 * deviation))
    return 128 + int(hits[0]) if len(hits) else None


RULES = {
    "trainhealth": ours,
    "trainhealth, `sensitivity=0.5`": partial(ours, sensitivity=0.5),
    "trainhealth, `sensitivity=2`": partial(ours, sensitivity=2),
    "trainhealth, not given the steps": ours_without_steps,
    "Lightning's SpikeDetection": lightning,
    "OLMo-core's spike rule": olmo,
}


def rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def point(row):
    return int(float(row["step"])), float(row["loss"] or "nan")


def report_labelled_runs(folder):
    curves = defaultdict(list)
    for row in rows(folder / "algoperf.csv"):
        curves[row["run"]].append(point(row))
    healthy, diverged = [], []
    for row in rows(folder / "algoperf-index.csv"):
        curve = curves[row["run"]]
        if row["label"] == "healthy":
            healthy.append(curve)
        else:
            diverged.append((curve, sum(step < int(row["onset_step"]) for step, _ in curve)))

    print_header("Rule", "Diverged caught", "Healthy flagged", "Median delay, points")
    for name, rule in RULES.items():
        delays = [hit - onset for curve, onset in diverged if (hit := rule(curve)) is not None]
        flagged = sum(rule(curve) is not None for curve in healthy)
        delay = f"{statistics.median(delays):g}" if delays else ""
        print_row(name, f"{len(delays)} of {len(diverged)}", f"{flagged} of {len(healthy)}", delay)


def levels(curve):
    """The lowest and the last of the medians of a curve's twentieths."""
    finite = [loss for _, loss in curve if math.isfinite(loss)]
    medians = [np.median(part) for part in np.array_split(finite, min(20, len(finite)))]
    return f"{min(medians):.3g}, {medians[-1]:.3g}"


def report_curves(curves):
    print_header("Curve", "Best, last level", "First NaN", "trainhealth", "Lightning", "OLMo-core")
    for name, curve in curves:
        first_nan = next((step for step, loss in curve if not math.isfinite(loss)), "")
        found = [f"{kind} {curve[i][0]}" for i, kind in alerts(curve) if kind != "stopped"]
        if len(found) > 4:
            found[2:-1] = [f"{len(found) - 3} more"]
        others = [
            "" if (hit := rule(curve)) is None else curve[hit][0] for rule in (lightning, olmo)
        ]
        print_row(name, levels(curve), first_nan, ", ".join(found), *others)


def report_noise(runs=50):
    rng = random.Random(0)
    noises = {
        "Normal, 10% of the level": partial(rng.gauss, 1, 0.1),
        "Normal, 30% of the level": partial(rng.gauss, 1, 0.3),
        "Normal, around zero": partial(rng.gauss, 0, 1),
        "Exponential": partial(rng.expovariate, 1),
        "Log-normal, sigma 1": partial(rng.lognormvariate, 0, 1),
    }
    print_header(
        f"Noise, {runs} runs each", "2,000 values, each step", "50 values, 1,000 steps apart"
    )
    for name, draw in noises.items():
        cells = []
        for steps in (range(2000), range(0, 50_000, 1000)):
            seen = Counter()
            for _ in range(runs):
                seen.update({kind for _, kind in alerts([(step, draw()) for step in steps])})
            cells.append(f"{seen['divergence']} / {seen['spike']}")
        print_row(name, *cells)


def main(folder=None):
    logging.getLogger("trainhealth").disabled = True
    if folder:
        report_labelled_runs(Path(folder))
        single = Path(folder, "single")
        names = sorted(row["file"] for row in rows(single / "index.csv"))
        report_curves((Path(name).stem, list(map(point, rows(single / name)))) for name in names)
    report_curves(small_runs())
    report_noise()


if __name__ == "__main__":
    main(*sys.argv[1:])
