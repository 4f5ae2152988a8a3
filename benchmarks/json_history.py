"""Writing a history of a million losses, 1% of them NaN, in the shapes that checkpoints use.

Neither peer does the same job: `json.dumps` writes bare NaN, which is not JSON, and orjson writes
null. The latter is the floor.
"""

import json
import math
import random
from functools import partial

import orjson
from timing import best_of, duration, print_header, print_row

import trainhealth

POINTS = 1_000_000


def histories():
    rng = random.Random(0)
    losses = [math.nan if rng.random() < 0.01 else rng.lognormvariate(0, 1) for _ in range(POINTS)]
    yield "1M floats", losses
    yield "1M [step, value] pairs", [[step, loss] for step, loss in enumerate(losses)]
    yield (
        "250,000 dicts of 5 numbers",
        [
            {
                "epoch": step / 3001,
                "grad_norm": rng.expovariate(1),
                "learning_rate": 3e-4 * (1 - step / POINTS),
                "loss": loss,
                "step": step,
            }
            for step, loss in enumerate(losses[: POINTS // 4])
        ],
    )


def main():
    print_header("History, 1% NaN", "trainhealth", "json.dumps", "Speed-up", "orjson alone")
    for name, history in histories():
        state = {"history": history}
        writers = {"ours": trainhealth.dumps, "json": json.dumps, "floor": orjson.dumps}
        best = best_of({who: partial(write, state) for who, write in writers.items()}, rounds=5)
        speedup = f"{best['json'] / best['ours']:.1f}x"
        print_row(
            name, duration(best["ours"]), duration(best["json"]), speedup, duration(best["floor"])
        )


if __name__ == "__main__":
    main()
