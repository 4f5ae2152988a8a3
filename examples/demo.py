"""Train a character model on Python's own documentation, with a bug that kills the run.

The bug is a common one: a learning-rate warm-up that never ends. The model learns for a while, then
diverges, overflows and turns NaN. trainhealth says so, stops the run, and saves strict JSON.
"""

import logging
import shlex
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog, load_json

CONTEXT, BATCH, WARM_UP = 8, 256, 100


def train(writer):
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    windows = text.unfold(0, CONTEXT + 1, 1)
    model = nn.Sequential(
        nn.Embedding(128, 16),
        nn.Flatten(),
        nn.Linear(16 * CONTEXT, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    # The bug. It should be min(1, step / WARM_UP).
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / WARM_UP)

    for step in range(5000):
        batch = windows[torch.randint(len(windows), [BATCH])]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()

        writer.add_scalar("train/lr", schedule.get_last_lr()[0], step)
        writer.add_scalar(
            "train/grad_norm", nn.utils.get_total_norm(p.grad for p in model.parameters()), step
        )
        if step % 20 == 0:
            writer.add_model_histograms(model, step)
        writer.add_scalar("train/loss", loss, step)
        if step % 200 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")

        optimizer.step()
        schedule.step()


def main():
    logging.basicConfig(stream=sys.stdout, format="[%(name)s] %(message)s")
    run = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))

    with SummaryWriter(run, watchdog=Watchdog(patience=5), history="train/loss") as writer:
        try:
            train(writer)
        except NonFiniteLossError as error:
            print(f"\nStopped by NonFiniteLossError at step {error.step}.")
            writer.save_metadata(run / "metadata.json", {"stopped_at": error.step})
        else:
            sys.exit("The run survived its bug, which leaves nothing to show.")

    print(f"\ncounts()['train/loss'] is {writer.counts()['train/loss']}")
    saved = load_json(run / "metadata.json")["trainhealth"]["histories"]["train/loss"]
    print(f"\n{run / 'metadata.json'} is strict JSON. It ends with:")
    print("  ..." + (run / "metadata.json").read_text().strip()[-90:])
    print(f"and loads back as {saved['values'][-7:]}")
    tensorboard = shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(run)])
    print(f"\nSee it in TensorBoard:\n  {tensorboard}")


if __name__ == "__main__":
    main()
