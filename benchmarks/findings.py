"""Planted causes of a bad step: whether `protect` names the right one, and no innocent sample.

    python benchmarks/findings.py [--seeds N] [--show] [PART OF A CAUSE'S NAME ...]

Each cause is trained under `protect` with and without a `loss_fn`. It is named rightly if a finding
has its verdict and says its words; for bad data, the findings must name just the planted samples.
One thread, on the CPU. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import logging
import math
import random
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from trainhealth import TrainingHealthError, protect

#: The share of right causes, with a `loss_fn` and without.
TARGETS = {True: 0.9, False: 0.7}
SIZE, BAD = 96, 41
CAUSES = {}


def mlp(inputs=6, outputs=1, bias=True):
    return nn.Sequential(nn.Linear(inputs, 16, bias), nn.ReLU(), nn.Linear(16, outputs, bias))


def mse(model, x, y):
    return functional.mse_loss(model(x), y)


def cross_entropy(model, x, y):
    return functional.cross_entropy(model(x), y)


@dataclass
class Run:
    """A regression that is healthy until a cause changes it."""

    x: torch.Tensor = field(default_factory=lambda: torch.randn(SIZE, 6))
    y: torch.Tensor = field(default_factory=lambda: torch.randn(SIZE, 1))
    model: nn.Module = field(default_factory=mlp)
    loss: Callable = mse
    make_optimizer: Callable = lambda parameters: torch.optim.Adam(parameters, 1e-2)
    epochs: int = 3
    #: Is given the step's number and the optimizer.
    before_step: Callable = lambda step, optimizer: None

    def classify(self):
        self.model, self.loss, self.y = mlp(outputs=3), cross_entropy, self.x[:, :3].argmax(1)

    def at(self, step, action):
        self.before_step = lambda now, optimizer: now == step and action(optimizer)


def cause(kind, verdict, words=""):
    def register(plant):
        CAUSES[plant.__name__] = plant, kind, verdict, words
        return plant

    return register


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Attention(nn.Module):
    """Token 0 is padding."""

    def __init__(self, is_causal):
        super().__init__()
        self.embed, self.head, self.is_causal = nn.Embedding(20, 8), nn.Linear(8, 1), is_causal

    def forward(self, ids):
        x, hidden = self.embed(ids), (ids == 0)[:, None]
        if self.is_causal:
            hidden = hidden | torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool()
        return self.head(((x @ x.mT).masked_fill(hidden, -math.inf).softmax(-1) @ x).mean(1))


# Data: the sample `BAD` is guilty.


@cause("data", "sample")
def nan_input_behind_batchnorm(run):
    run.model.insert(1, nn.BatchNorm1d(16))
    run.x[BAD, 2] = math.nan


@cause("data", "sample")
def infinite_target(run):
    run.y[BAD] = math.inf


@cause("data", "sample")
def huge_target(run):
    run.y[BAD] = 1e6


@cause("data", "sample")
def huge_input(run):
    run.x[BAD] *= 1e6


@cause("data", "sample", "log")
def negative_input_of_a_logarithm(run):
    run.x = run.x.abs() + 0.1
    run.x[BAD, 0] = -1
    run.model.insert(0, Apply(torch.log))


@cause("data", "sample")
def target_below_the_range_of_the_loss(run):
    run.y = run.y.abs()
    run.y[BAD] = -2
    run.loss = lambda model, x, y: mse(model, x, y.log1p())


@cause("data", "sample", "label 3")
def label_out_of_range(run):
    run.classify()
    run.y[BAD] = 3


@cause("data", "sample", "token id 20")
def token_out_of_range(run):
    run.x, run.model = torch.randint(1, 20, (SIZE, 5)), Attention(is_causal=False)
    run.x[BAD, 3] = 20


@cause("data", "sample", "masked row")
def empty_sequence(run):
    run.x, run.model = torch.randint(1, 20, (SIZE, 5)), Attention(is_causal=False)
    run.x[BAD] = 0


@cause("data", "sample", "division by zero")
def constant_signal_that_is_standardised(run):
    run.x[BAD] = 1
    run.model.insert(0, Apply(lambda x: x / x.std(1, keepdim=True)))


# Formulas: all samples are valid.


@cause("formula", "model", "acos")
def acos_at_one(run):
    run.x = torch.randn(SIZE, 2)
    run.y, run.model, run.epochs = functional.normalize(run.x), nn.Linear(2, 2, bias=False), 30

    def angle(model, x, y):
        return (functional.normalize(model(x)) * y).sum(1).clamp(-1, 1).acos().mean()

    run.loss = angle


@cause("formula", "model", "asin")
def asin_of_an_unbounded_output(run):
    run.y = run.x[:, :1].clamp(-1.5, 1.5)
    run.loss = lambda model, x, y: functional.mse_loss(model(x).asin(), y)


@cause("formula", "model", "sqrt")
def root_of_an_error_that_reaches_zero(run):
    def distance(model, x, y):
        return (model(x).sigmoid() - y).square().sum(1).sqrt().mean()

    run.model.append(Apply(lambda x: 4 * x))
    run.y, run.loss, run.epochs = (run.x[:, :1] > 0).float(), distance, 20


@cause("formula", "model", "sqrt")
def distance_of_each_sample_to_itself(run):
    def spread(model, x, y):
        z = model(x)
        return (z[:, None] - z).square().sum(2).sqrt().mean()

    run.model, run.loss = mlp(outputs=4), spread


@cause("formula", "model", "pow")
def fractional_power_of_a_negative_output(run):
    run.model[2].bias.data.fill_(1.5)
    run.loss = lambda model, x, y: functional.mse_loss(model(x) ** 1.5, y.abs() / 4)


@cause("formula", "model", "logarithm")
def logarithm_of_a_saturated_sigmoid(run):
    def by_hand(model, x, y):
        p = (4 * model(x)).sigmoid()
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    run.y, run.loss, run.epochs = (run.x[:, :1] > 0).float(), by_hand, 10


@cause("formula", "model", "logarithm")
def logarithm_of_a_variance_that_may_be_negative(run):
    def gaussian(model, x, y):
        mean, variance = model(x).chunk(2, 1)
        return ((variance + 1).log() + (y - mean).square() / (variance + 1)).mean()

    run.model, run.y, run.loss = mlp(outputs=2), 0.1 * run.y, gaussian


@cause("formula", "model", "division by zero")
def features_that_a_relu_has_zeroed_are_normalised(run):
    unit = Apply(lambda x: x / x.norm(dim=1, keepdim=True))
    run.model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), unit, nn.Linear(5, 1))


@cause("formula", "model", "division by zero")
def batch_with_no_positive(run):
    run.y = (torch.arange(SIZE) % 4 == 0).float()[:, None]
    run.loss, run.epochs = lambda model, x, y: (model(x).square() * y).sum() / y.sum(), 6


@cause("formula", "model", "one element")
def deviation_of_a_last_batch_of_one(run):
    run.x, run.y = run.x[:89], run.y[:89]
    run.loss = lambda model, x, y: mse(model, x, y / (y.std() + 1e-8))


@cause("formula", "model", "masked row")
def left_padding_under_a_causal_mask(run):
    run.x, run.model = torch.randint(1, 20, (SIZE, 5)), Attention(is_causal=True)
    run.x[::16, :2] = 0


@cause("formula", "model", "sqrt")
def root_in_the_branch_that_where_drops(run):
    run.model.insert(1, Apply(lambda x: torch.where(x > 0, (x + 1.5).sqrt(), 0)))


@cause("formula", "model", "exp")
def softmax_by_hand_at_a_low_temperature(run):
    def by_hand(model, x, y):
        logits = model(x) / 0.002
        return (logits.exp().sum(1).log() - logits[range(len(y)), y]).mean()

    run.classify()
    run.loss, run.epochs = by_hand, 10


# Randomness.


def timesteps(x):
    return torch.randint(40, (len(x), 1)) / 40


@cause("randomness", "rng")
def loss_weighted_by_one_over_a_random_timestep(run):
    run.loss = lambda model, x, y: ((model(x) - y).square() / timesteps(x)).mean()


@cause("randomness", "rng")
def logarithm_of_a_random_timestep_as_an_input(run):
    class Denoiser(nn.Linear):
        def forward(self, x, time):
            return super().forward(x) * time.log()

    run.model = Denoiser(6, 1)
    run.loss = lambda model, x, y: functional.mse_loss(model(x, timesteps(x)), y)


@cause("randomness", "rng")
def noise_inside_the_model(run):
    run.model.insert(1, Apply(lambda x: x / timesteps(x)))


@cause("randomness", "rng")
def dropout_that_leaves_nothing_to_normalise(run):
    unit = Apply(lambda x: x / x.norm(dim=1, keepdim=True))
    run.model = nn.Sequential(nn.Linear(6, 5), nn.Dropout(), unit, nn.Linear(5, 1))


@cause("randomness", "rng")
def timestep_from_a_generator_of_its_own(run):
    generator = torch.Generator().manual_seed(torch.initial_seed())

    def weighted(model, x, y):
        return ((model(x) - y).square() / torch.randint(40, y.shape, generator=generator)).mean()

    run.loss = weighted


# Weights.


@cause("weights", "weights", "initialised")
def parameter_that_was_never_initialised(run):
    run.model[2].bias.data.fill_(math.nan)


@cause("weights", "weights", "initialised")
def embedding_row_that_was_never_initialised(run):
    run.x, run.model = torch.randint(1, 19, (SIZE, 5)), Attention(is_causal=False)
    run.x[BAD, 0], run.model.embed.weight.data[19] = 19, math.nan


@cause("weights", "weights", "earlier weights")
def weight_that_turns_nan(run):
    run.at(15, lambda _: run.model[0].weight.data[0].fill_(math.nan))


@cause("weights", "weights", "lower learning rate")
def learning_rate_that_is_too_high(run):
    run.make_optimizer = lambda parameters: torch.optim.SGD(parameters, 2.0)


@cause("weights", "weights", "load")
def wrong_weights_are_loaded(run):
    wrong = {name: 30 * weight for name, weight in mlp().state_dict().items()}
    run.at(15, lambda _: run.model.load_state_dict(wrong))


# The optimizer.


@cause("optimizer", "optimizer", "eps")
def adam_in_float16(run):
    run.model.half()
    run.loss = lambda model, x, y: functional.mse_loss(model(x.half()).float(), y) * 1e-3


@cause("optimizer", "optimizer", "exp_avg")
def nan_in_the_state(run):
    run.at(15, lambda optimizer: optimizer.state[run.model[0].bias]["exp_avg"].fill_(math.nan))


def reload(change):
    def action(optimizer):
        saved = optimizer.state_dict()
        for state in saved["state"].values():
            state["exp_avg_sq"] = change(state["exp_avg_sq"])
        optimizer.load_state_dict(saved)

    return action


@cause("optimizer", "optimizer", "exp_avg_sq")
def state_that_was_saved_in_float16(run):
    run.loss = lambda model, x, y: mse(model, x, y) / 100
    run.at(15, reload(torch.Tensor.half))


@cause("optimizer", "optimizer", "exp_avg_sq")
def state_that_comes_back_zeroed(run):
    run.at(15, reload(torch.zeros_like))


# The device.


def flaky(rate):
    """A function that now and then spoils one element, unseen by torch and by any seed."""
    chance = random.Random(torch.initial_seed())

    def spoil(tensor):
        if chance.random() < rate:
            tensor.detach().numpy().flat[chance.randrange(tensor.numel())] = math.nan

    return spoil


@cause("device", "device", "hardware")
def faulty_forward_pass(run):
    spoil, run.epochs = flaky(0.15), 6
    run.model[0].register_forward_hook(lambda module, inputs, output: spoil(output))


@cause("device", "device", "hardware")
def faulty_backward_pass(run):
    spoil, run.epochs = flaky(0.15), 6
    run.model[0].weight.register_hook(spoil)


def findings_of(name, has_loss_fn, seed):
    torch.manual_seed(seed)
    CAUSES[name][0](run := Run())
    optimizer = run.make_optimizer(run.model.parameters())
    loader = DataLoader(TensorDataset(run.x, run.y), 8, shuffle=True)

    def loss_fn(batch):
        return loss(model, *batch)

    model, loss = run.model, run.loss
    guard = protect(model, optimizer, loss_fn if has_loss_fn else None)
    with contextlib.suppress(TrainingHealthError):
        batches = (batch for _ in range(run.epochs) for batch in guard.track(loader))
        for step, batch in enumerate(batches):
            run.before_step(step, optimizer)
            try:
                loss_fn(batch).backward()
                optimizer.step()
            except IndexError:
                guard.findings  # noqa: B018 (reading them in the handler explains the error)
            optimizer.zero_grad()
    guard.remove()
    return guard.findings


def judge(name, findings):
    """Whether the right cause is named, and whether an innocent sample is."""
    _, kind, verdict, words = CAUSES[name]
    guilty = {BAD} if kind == "data" else set()
    named = {sample for finding in findings for sample in finding.samples}
    accuses = bool(named - guilty) or any(finding.positions for finding in findings)
    is_said = any(each.verdict == verdict and re.search(words, str(each)) for each in findings)
    return is_said and named == guilty, accuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--show", action="store_true", help="print the first and last finding")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("trainhealth").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    names = [name for name in CAUSES if any(part in name for part in options.names or [""])]
    right, innocent = dict.fromkeys(TARGETS, 0), 0
    print(f"{'':11}{'':50}{'loss_fn':>9}{'without':>9}")
    for name in names:
        cells = ""
        for has_loss_fn in TARGETS:
            runs = [findings_of(name, has_loss_fn, seed) for seed in range(options.seeds)]
            hits, accusations = map(sum, zip(*(judge(name, run) for run in runs), strict=True))
            right[has_loss_fn] += hits
            innocent += accusations
            cells += f"{'INNOCENT ' * bool(accusations)}{hits}/{options.seeds}".rjust(9)
            for run in runs if options.show else ():
                print(*(f"[{each.verdict}] {each}\n" for each in run[:1] + run[1:][-1:]), sep="\n")
        print(f"{CAUSES[name][1]:11}{name:50}{cells}", flush=True)
    shares = {key: count / (len(names) * options.seeds) for key, count in right.items()}
    print(f"Right, of {len(names)} causes: {shares[True]:.0%} with a loss_fn,", end=" ")
    print(f"{shares[False]:.0%} without.")
    print(f"Runs in which an innocent sample was named: {innocent}.")
    return int(innocent > 0 or any(shares[key] < target for key, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
