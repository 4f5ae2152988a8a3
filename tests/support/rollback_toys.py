"""A small regression in a plain loop, which can be wrecked at any step."""

import copy

import torch
from torch import nn

from trainhealth import Watchdog, protect

NAN = float("nan")


def make_model(normalized=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(8) if normalized else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Linear(8, 1))


def batch_of(step):
    noise = torch.randn(32, 5, generator=torch.Generator().manual_seed(step))
    return noise[:, :4], noise[:, :4].sum(1, keepdim=True) + 0.3 * noise[:, 4:]


def fill(parameter, value):
    """As a memory fault would: torch does not hear of it."""
    with torch.no_grad():
        getattr(parameter, "to_local", parameter.detach)().data.fill_(value)


def nan_weight(loop):
    fill(loop.last_layer.weight, NAN)


def large_bias(loop):
    """The loss is finite, and stays far too high for long."""
    fill(loop.last_layer.bias, 30.0)


class Loop:
    """By default it takes snapshots after the steps 24, 49, 74 and so on."""

    def __init__(self, rollback=True, *, model=None, optimizer=None, **options):
        self.model = self.call = make_model() if model is None else model
        self.last_layer = [it for it in self.model.modules() if isinstance(it, nn.Linear)][-1]
        self.optimizer = optimizer or torch.optim.Adam(self.model.parameters(), 0.03)
        self.alerts, self.step = [], 0
        self.targets = lambda step, targets: targets
        self.after_step = lambda loss: None
        options.setdefault("watchdog", Watchdog(alerts=self.alerts.append))
        self.guard = None
        if rollback is not None:
            self.guard = protect(self.model, self.optimizer, rollback=rollback, **options)

    def run(self, until, faults=None):
        """`faults` has functions of this loop, by the step before which they are called."""
        while self.step < until:
            if fault := (faults or {}).get(self.step):
                fault(self)
            self.optimizer.zero_grad()
            loss = self.loss(self.step)
            self.update(loss)
            self.after_step(loss)
            if self.step == 49:
                self.state_at_49 = self.state()
            self.step += 1
        return self

    def run_to_rollback(self, faults):
        before = self.guard.rollbacks
        while self.guard.rollbacks == before:
            assert self.step < 600
            self.run(self.step + 1, faults)
        return self

    def batch_of(self, step):
        return [it.to(self.last_layer.weight.device) for it in batch_of(step)]

    def loss(self, step):
        inputs, targets = self.batch_of(step)
        return nn.functional.mse_loss(self.call(inputs), self.targets(step, targets))

    def update(self, loss):
        loss.backward()
        self.optimizer.step()

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])

    @property
    def held_out(self):
        inputs, targets = self.batch_of(10**6)
        with torch.no_grad():
            return float(nn.functional.mse_loss(self.call(inputs), targets))

    @property
    def rollbacks(self):
        """The first lines of their alerts."""
        return [it.message.splitlines()[0] for it in self.alerts if it.kind == "rollback"]
