"""A small model and a loop around it, for the tests of `watch`."""

import torch
from torch import nn

from support.events import read_scalars
from trainhealth import SummaryWriter, Watchdog, watch


class Net(nn.Module):
    def __init__(self, width=16, bias=True):
        super().__init__()
        self.first = nn.Linear(4, width, bias=bias)
        self.second = nn.Linear(width, width, bias=bias)
        self.third = nn.Linear(width, width, bias=bias)
        self.head = nn.Linear(width, 1, bias=bias)
        self.detaches = False

    def forward(self, x):
        x = self.second(self.first(x.to(self.head.weight.dtype)).relu()).relu()
        return self.head(self.third(x.detach() if self.detaches else x).relu())


def loss_of(model):
    x = torch.randn(16, 4)
    return (model(x).float() - x.sum(1, keepdim=True)).square().mean()


def train(model, optimizer, steps=30, *, loss=loss_of, before_step=lambda step: None):
    for step in range(1, steps + 1):
        before_step(step)
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()


class Run:
    """A writer, with its watchdog's alerts."""

    def __init__(self, directory, **watchdog):
        self.directory, self.alerts = directory, []
        self.watchdog = Watchdog(alerts=self.alerts.append, **watchdog)
        self.writer = SummaryWriter(directory, watchdog=self.watchdog)

    def watch(self, model, optimizer=None, every=5):
        return watch(model, optimizer, writer=self.writer, every=every)

    def scalars(self):
        self.writer.flush()
        return read_scalars(self.directory)

    def steps(self, tag="watch_layers/grad_norm/all"):
        return [step for step, _ in self.scalars()[tag]]

    def only_alert(self):
        """Its layer, and its message."""
        (alert,) = self.alerts
        assert alert.kind == "layer"
        assert f"'{alert.tag}" in alert.message.splitlines()[0]
        return alert.tag, alert.message
