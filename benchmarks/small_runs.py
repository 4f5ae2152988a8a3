"""Per-step loss curves for divergence.py: small models, healthy or at too high a rate."""

import math
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gaussian_nll_loss, mse_loss
from torch.optim import SGD, Adam

STEPS = 1000


def characters(batch):
    """Predict the next character of Python's help texts from the last eight."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    layers = nn.Embedding(128, 8), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 128)
    model = nn.Sequential(*layers)

    def loss():
        windows = text[torch.randint(len(text) - 9, (batch, 1)) + torch.arange(9)]
        return cross_entropy(model(windows[:, :8]), windows[:, 8])

    return model, loss


def regression(batch, criterion=mse_loss):
    inputs = torch.randn(512, 10)
    targets = inputs @ torch.randn(10, 3)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3))

    def loss():
        chosen = torch.randint(len(inputs), (batch,))
        return criterion(model(inputs[chosen]), targets[chosen])

    return model, loss


def classes(batch):
    return regression(batch, lambda outputs, targets: cross_entropy(outputs, targets.argmax(1)))


def likelihood(batch):
    def criterion(outputs, targets):
        return gaussian_nll_loss(outputs[:, 0], targets[:, 0], outputs[:, 1].exp())

    return regression(batch, criterion)


#: The task, its batch size, the optimizer, and the learning rate at the start and at the end.
RUNS = {
    "Characters, batch 64": (characters, 64, Adam, 3e-3, 3e-3),
    "Characters, batch 1": (characters, 1, Adam, 3e-3, 3e-3),
    "Classes, batch 2, loss near zero": (classes, 2, Adam, 1e-2, 1e-2),
    "Regression, loss near zero": (regression, 16, Adam, 1e-2, 1e-2),
    "Likelihood, negative loss": (likelihood, 32, Adam, 3e-3, 3e-3),
    "Characters, Adam, rate rising to 1": (characters, 64, Adam, 1e-3, 1),
    "Characters, SGD, rate rising to 15": (characters, 64, SGD, 0.015, 15),
    "Regression, SGD, rate rising to 6": (regression, 32, SGD, 0.006, 6),
    "Characters, Adam, rate 0.7 throughout": (characters, 64, Adam, 0.7, 0.7),
}


def small_runs():
    for name, (task, batch, optimizer_type, first_rate, last_rate) in RUNS.items():
        torch.manual_seed(7)
        model, loss_of_a_batch = task(batch)
        optimizer = optimizer_type(model.parameters(), first_rate)
        curve = []
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = first_rate * (last_rate / first_rate) ** (
                step / STEPS
            )
            loss = loss_of_a_batch()
            curve.append((step, loss.item()))
            if not math.isfinite(loss.item()):
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield name, curve
