"""Does `rollback=True` save runs that are ruined without it, and spare healthy ones, cheaply?

Usage: rollback.py [ruined] [healthy] [planned] [cost] [--seed N] [--only TEXT]

Two tasks, each with Adam and with SGD: an MLP that learns a random network's classes, and a small
transformer that learns Python's own documentation by the character. A run is saved if its held-out
loss is within 10% of the clean run's, after the same number of steps on the same data. One with a
planned change must keep no rollback, and end within 2% of the same run without `protect`.
"""

import argparse
import copy
import logging
import math
import sys
import time
from dataclasses import dataclass, replace
from functools import cache, partial
from pydoc_data.topics import topics

import torch
from timing import print_header, print_row
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune

import trainhealth
from trainhealth._rollback.controller import RollbackController

STEPS, FAULT_AT, CONTEXT = 600, 310, 16

# The tasks.


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, 32), nn.Embedding(CONTEXT, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, 128)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text):
        hidden = self.block(self.tokens(text) + self.places.weight, self.mask, is_causal=True)
        return self.head(hidden).flatten(0, 1)


def mlp():
    return nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    )


@cache
def data(task):
    """Inputs and targets. The first 2,000 are held out."""
    random = torch.Generator().manual_seed(0)
    if task == "transformer":
        text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
        windows = text.unfold(0, CONTEXT + 1, CONTEXT)
        windows = windows[torch.randperm(len(windows), generator=random)]
        return windows[:, :-1], windows[:, 1:]
    inputs = torch.randn(60_000, 16, generator=random)
    first, second = torch.randn(16, 32, generator=random), torch.randn(32, 8, generator=random)
    logits = (inputs @ first / 4).tanh() @ second
    return inputs, torch.multinomial(logits.softmax(1), 1, generator=random)


RATES = {
    ("MLP", "Adam"): 3e-3,
    ("MLP", "SGD"): 0.03,
    ("transformer", "Adam"): 5e-3,
    ("transformer", "SGD"): 0.1,
}
SCHEDULES = {
    "constant": lambda step: 1.0,
    "cosine": lambda step: min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / STEPS)),
    "warm restarts": lambda step: 1 + math.cos(math.pi * (step % 150) / 150),
}

# The faults. Each is given the step's place after the fault's start, the model, the optimizer and
# the batch, and may return a factor on the learning rate.


def rate_glitch(after, model, optimizer, batch):
    return 300 if 0 <= after < 10 else 1


def rate_ramp(after, model, optimizer, batch):
    return 1 + min(max(after, 0), 100)


def corrupt_batches(after, model, optimizer, batch):
    inputs, targets = batch
    if 0 <= after < 60:
        if inputs.is_floating_point():
            inputs *= 300
        targets.copy_(7 - targets if inputs.is_floating_point() else targets * 0 + 127)


def nan_weight(after, model, optimizer, batch):
    if after == 0:
        last_matrix(model).data[3, 5] = math.nan


def flipped_exponent(after, model, optimizer, batch):
    if after == 0:
        last_matrix(model).data.view(torch.int32)[3, 5] ^= 1 << 30


def spoiled_optimizer(after, model, optimizer, batch):
    for state in optimizer.state.values() if after == 0 else ():
        state["exp_avg" if "exp_avg" in state else "momentum_buffer"].add_(30.0)


def last_matrix(model):
    return [it for it in model.parameters() if it.ndim == 2][-1]


FAULTS = [rate_glitch, rate_ramp, corrupt_batches, nan_weight, flipped_exponent, spoiled_optimizer]


# The planned changes. Each is called at every step from `FAULT_AT` on, with a `Step` that it may
# change, and at last with the held-out data.


@dataclass
class Step:
    after: int
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    #: The model's state at the start.
    initial: dict
    criterion: object = cross_entropy

    @property
    def classes(self):
        return 8 if self.inputs.is_floating_point() else 128

    def chance(self, like):
        return torch.rand(like.shape, generator=torch.Generator().manual_seed(self.after))


def new_task(step):
    step.targets = (step.targets * 5 + 3) % step.classes


def second_task_in_turns(step):
    if step.after % 2:
        new_task(step)


def augmentation(step):
    step.inputs = step.inputs * (step.chance(step.inputs) > 0.6)


def label_noise(step):
    chance = step.chance(step.targets)
    step.targets = step.targets.where(chance > 0.4, (chance * 1e4).long() % step.classes)


def harder_samples(step):
    def hardest_third(scores, targets):
        losses = cross_entropy(scores, targets, reduction="none")
        return losses.topk(len(losses) // 3).values.mean()

    step.criterion = hardest_third


def label_smoothing(step):
    step.criterion = partial(cross_entropy, label_smoothing=0.4)


def new_term(step):
    step.criterion = lambda scores, targets: cross_entropy(scores, targets) + scores.square().mean()


def rescaled_loss(step):
    step.criterion = lambda scores, targets: 4 * cross_entropy(scores, targets)


def pruning(step):
    for layer in linear_layers(step.model) if step.after == 0 else ():
        prune.l1_unstructured(layer, "weight", 0.9)


def pruning_by_hand(step):
    for layer in linear_layers(step.model):
        if step.after == 0:
            layer.mask = layer.weight.abs() > layer.weight.abs().quantile(0.9)
        layer.weight.data.mul_(layer.mask)


def reset(step):
    for layer in linear_layers(step.model) if step.after == 0 else ():
        layer.reset_parameters()


def reset_by_hand(step):
    for layer in linear_layers(step.model) if step.after == 0 else ():
        layer.weight.data.normal_(0, 0.02)


def next_fold(step):
    if step.after == 0:
        step.model.load_state_dict(step.initial)


def linear_layers(model):
    return [module for module in model.modules() if type(module) is nn.Linear]


CHANGES = [
    *(new_task, second_task_in_turns, augmentation, label_noise, harder_samples),
    *(label_smoothing, new_term, rescaled_loss, pruning, pruning_by_hand, reset, reset_by_hand),
    next_fold,
]


@dataclass(frozen=True)
class Run:
    task: str
    optimizer: str
    seed: int
    schedule: str = "cosine"
    batch: int = 0
    fault: object = None
    change: object = None

    def __str__(self):
        event = self.fault or self.change
        name = event.__name__.replace("_", " ") if event else self.schedule
        return f"{self.task}, {self.optimizer}, {name}" + f", batch {self.batch}" * bool(self.batch)


@cache
def train(run, *, rollback, steps=STEPS):
    """The held-out loss, the number of rollbacks, and the steps that trials have cost."""
    torch.manual_seed(run.seed)
    model, (inputs, targets) = mlp() if run.task == "MLP" else Transformer(), data(run.task)
    rate = RATES[run.task, run.optimizer] * (0.25 if run.batch == 4 else 1)
    if run.optimizer == "Adam":
        optimizer = torch.optim.AdamW(model.parameters(), rate)
    else:
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    guard = trainhealth.protect(model, optimizer, rollback=True) if rollback else None
    size = run.batch or (64 if run.task == "MLP" else 16)
    initial = copy.deepcopy(model.state_dict())

    def loss_on(number, *batch):
        step = Step(number - FAULT_AT, model, *batch, initial)
        if run.change and step.after >= 0:
            run.change(step)
        return step.criterion(model(step.inputs), step.targets.flatten())

    def outcome(loss):
        return loss, *((guard.rollbacks, guard.metrics()["guard/trial_steps"]) if guard else (0, 0))

    try:
        for step, rows in enumerate(torch.randint(2000, len(inputs), (steps, size))):
            batch = inputs[rows], targets[rows]
            factor = run.fault and run.fault(step - FAULT_AT, model, optimizer, batch)
            optimizer.param_groups[0]["lr"] = rate * SCHEDULES[run.schedule](step) * (factor or 1)
            optimizer.zero_grad()
            loss = loss_on(step, *batch)
            if not guard and loss.isnan():
                return outcome(math.nan)
            loss.backward()
            optimizer.step()
    except trainhealth.TrainingHealthError:
        return outcome(math.nan)
    with torch.no_grad():
        return outcome(float(loss_on(steps, inputs[:2000], targets[:2000])))


def ruined(runs):
    print_header("Run", "Clean loss", "Without help", "With rollback", "Rollbacks")
    saved = []
    for run in runs:
        clean, *_ = train(replace(run, fault=None), rollback=False)
        alone, *_ = train(run, rollback=False)
        helped, rollbacks, _ = train(run, rollback=True)
        print_row(run, f"{clean:.3f}", *(excess(it, clean) for it in (alone, helped)), rollbacks)
        if not alone <= 1.1 * clean:
            saved.append(helped <= 1.1 * clean)
    print(f"\nSaved {sum(saved)} of the {len(saved)} runs that are ruined without help.")
    return all(saved)


def excess(loss, clean):
    if not math.isfinite(loss):
        return "NaN" if math.isnan(loss) else "Inf"
    return f"{loss / clean - 1:+.1%}" if loss < 10 * clean else f"{loss / clean:.2g}x"


def healthy(runs):
    print_header("Healthy run", "Rollbacks", "Same loss, to the bit")
    alike = []
    for run in runs:
        (alone, *_), (helped, rollbacks, _) = (train(run, rollback=it) for it in (False, True))
        print_row(run, rollbacks, "yes" if alone == helped else "no")
        alike.append(not rollbacks and alone == helped)
    return all(alike)


def planned(runs):
    print_header(
        "Planned change, 3 seeds", "Rollbacks", "Steps in trials", "Loss, against no protect"
    )
    spared = []
    for run in runs:
        seeds = [replace(run, seed=run.seed + number) for number in range(3)]
        alone = [train(each, rollback=False)[0] for each in seeds]
        losses, rollbacks, costs = zip(*(train(each, rollback=True) for each in seeds), strict=True)
        print_row(run, sum(rollbacks), max(costs), ", ".join(map(excess, losses, alone)))
        outcomes = zip(rollbacks, losses, alone, strict=True)
        spared += [not kept and loss <= 1.02 * usual for kept, loss, usual in outcomes]
    print(f"\n{sum(spared)} of {len(spared)} keep no rollback, and end within 2%.")
    return all(spared)


def cost(runs):
    """In CPU time, and from the inside: the difference of two runs would drown in their noise."""
    print_header("Run", "Step", "Snapshots", "All of rollback's work")
    spent, shares = {}, []

    def timed(name):
        method = getattr(RollbackController, name)

        def wrapper(*args, **kwargs):
            start = time.thread_time()
            result = method(*args, **kwargs)
            spent[name] = spent.get(name, 0) + time.thread_time() - start
            return result

        setattr(RollbackController, name, wrapper)

    for name in ("_take_snapshot", "votes", "before_update", "after_update", "end_step"):
        timed(name)
    for run in runs:
        spent.clear()
        start = time.thread_time()
        train.__wrapped__(run, rollback=True)
        total = time.thread_time() - start
        shares.append(spent.pop("_take_snapshot") / total)
        step = f"{total / STEPS * 1e3:.2f} ms"
        print_row(run, step, f"{shares[-1]:.1%}", f"{sum(spent.values()) / total:.1%}")
    return max(shares) < 0.03


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["ruined", "healthy", "planned", "cost"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the runs whose name holds this")
    parser.add_argument("--alerts", action="store_true", help="print them")
    options = parser.parse_args()
    logging.getLogger("trainhealth").setLevel(
        logging.WARNING if options.alerts else logging.CRITICAL
    )
    torch.set_num_threads(1)

    clean = [Run(*pair, options.seed) for pair in RATES]
    variants = [{}, {"schedule": "warm restarts"}, {"schedule": "constant", "batch": 4}]
    parts = {
        "ruined": (ruined, [replace(run, fault=it) for run in clean for it in FAULTS]),
        "healthy": (healthy, [replace(run, **it) for run in clean for it in variants]),
        "planned": (planned, [replace(run, change=it) for run in clean[::2] for it in CHANGES]),
        "cost": (cost, clean),
    }
    chosen = (parts[name] for name in options.parts)
    met = [part([it for it in runs if options.only in str(it)]) for part, runs in chosen]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
