"""How right the verdicts are, and divergence beside two published rules.

    python benchmarks/divergence.py [FOLDER ...]

A FOLDER holds real runs or loss curves, in this layout. Without one, only the curves made here are
measured: small training runs, and pure noise.

    Runs    index.csv            run, label, onset_step, kind, labelled_tag
            <run>.csv.gz         tag, step, value, in the order logged
    Curves  algoperf.csv         run, step, loss
            algoperf-index.csv   run, label (healthy or diverged), onset_step
            single/index.csv     file
            single/<file>        step, loss (empty for NaN)

A run's label is healthy, nonfinite, diverged, collapsed, never-learned or spike.
"""

import csv
import gzip
import logging
import math
import random
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from small_runs import small_runs
from timing import print_header, print_row

from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog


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


TROUBLE = {"divergence", "collapse", "stopped"}
MOVING = {"rl", "grpo", "gan", "vae", "restarts"}
FEW_ALERTS = "At most a dozen alerts"
#: By label: the row of the table, and the kinds of alert that are right.
EXPECTED = {
    "nonfinite": ("Failed, and caught", TROUBLE),
    "diverged": ("Failed, and caught", TROUBLE),
    "collapsed": ("Failed, and caught", TROUBLE),
    "spike": ("Spiked, and told", {"spike", "divergence"}),
    "never-learned": ("Never learned, and told", {"stalled"}),
}


def alerts_of_run(points):
    """The kind of each alert, and the step at which it was sent."""
    found = []
    watchdog = Watchdog(alerts=[lambda alert: found.append((alert.kind, step))])
    with (
        tempfile.TemporaryDirectory() as folder,
        SummaryWriter(folder, watchdog=watchdog) as writer,
    ):
        try:
            for tag, step, value in points:
                writer.add_scalar(tag, value, step)
        except NonFiniteLossError:
            pass
    return found


def explosion(points, end):
    """A hundred more steps, in each of which every training loss grows by a fifth."""
    last = {tag: abs(value) + 1e-3 for tag, _, value in points if "loss" in tag.lower()}
    last = {tag: size for tag, size in last.items() if "val" not in tag.replace("value", "")}
    return [(tag, end + i, size * 1.2**i) for i in range(1, 101) for tag, size in last.items()]


def report_whole_runs(folder):
    results, delays = defaultdict(list), []
    for run in rows(folder / "index.csv"):
        with gzip.open(folder / f"{run['run']}.csv.gz", "rt") as file:
            points = [
                (it["tag"], int(it["step"]), float(it["value"])) for it in csv.DictReader(file)
            ]
        if run["label"] == "healthy":
            end = max(step for _, step, _ in points)
            found = alerts_of_run(points + explosion(points, end))
            alarms = [step for kind, step in found if kind in TROUBLE | {"stalled"}]
            row = "Healthy with a moving target" if run["kind"] in MOVING else "Healthy"
            results[f"{row}, and quiet"].append(all(step > end for step in alarms))
            results["Blown up later, and caught"].append(any(step > end for step in alarms))
            results[FEW_ALERTS].append(sum(step <= end for _, step in found) <= 12)
            continue
        (row, kinds), onset = EXPECTED[run["label"]], int(run["onset_step"] or 0)
        # An onset is read off a plot, so an alert may rightly come somewhat before it.
        found, is_rl = alerts_of_run(points), run["kind"] in ("rl", "grpo")
        hits = [step for kind, step in found if kind in kinds and step >= 0.6 * onset]
        results["Failed in RL, and caught" if is_rl and kinds is TROUBLE else row].append(
            bool(hits)
        )
        results[FEW_ALERTS].append(len(found) <= 12)
        if hits and run["label"] == "diverged" and not is_rl:
            steps = (step for tag, step, _ in points if tag == run["labelled_tag"])
            delays.append(sum(onset <= step < hits[0] for step in steps))
    print_header("Runs", "Right")
    for row, right in results.items():
        print_row(row, f"{sum(right)} of {len(right)}")
    print_row("Median delay of a divergence, in values", statistics.median(delays))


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
        "Two modes, ten times apart": lambda: rng.choice([0.1, 1]) * rng.gauss(1, 0.1),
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


def main(*folders):
    logging.getLogger("trainhealth").disabled = True
    for folder in map(Path, folders):
        if (folder / "index.csv").exists():
            report_whole_runs(folder)
            continue
        report_labelled_runs(folder)
        single = folder / "single"
        names = sorted(row["file"] for row in rows(single / "index.csv"))
        report_curves((Path(name).stem, list(map(point, rows(single / name)))) for name in names)
    report_curves(small_runs())
    report_noise()


if __name__ == "__main__":
    main(*sys.argv[1:])
