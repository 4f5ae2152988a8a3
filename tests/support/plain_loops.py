"""Training loops that know nothing of `protect`, and batches to train them on."""

import warnings

import torch
from torch import nn
from torch.amp import GradScaler

from support.culprits import Net, mse, snapshot, table
from trainhealth import protect

GOOD, BAD = table(8)[:], table(8, bad=[2])[:]
HUGE = GOOD[0], GOOD[1] + 1e4 * (torch.arange(8) == 5).unsqueeze(1)


class Loop:
    """A plain loop, with several ways to write it."""

    def __init__(
        self, model=None, *, optimizers=None, scaler=None, clip=False, accumulate=1, device="cpu"
    ):
        self.model = self.called = (Net() if model is None else model).to(device)
        self.device = device
        self.optimizers = (optimizers or adam)(self.model)
        self.schedulers = [torch.optim.lr_scheduler.ConstantLR(it, 1) for it in self.optimizers]
        self.scaler = GradScaler(device, scaler or 1, growth_interval=4, enabled=bool(scaler))
        self.clip, self.accumulate = clip, accumulate
        self.before_backward = self.after_step = lambda loss: None

    def protect(self, *arguments, **options):
        return protect(self.model, self.optimizers, *arguments, **options)

    def loss(self, batch):
        return mse(self.called, [it.to(self.device) for it in batch])

    def train(self, batches):
        for number, batch in enumerate(batches, 1):
            with torch.autocast(self.device, torch.float16, enabled=self.scaler.is_enabled()):
                loss = self.loss(batch)
            self.before_backward(loss)
            self.scaler.scale(loss / self.accumulate).backward()
            if number % self.accumulate == 0:
                self.step()
                self.after_step(loss)
        return self

    def step(self):
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            if self.clip:
                self.scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            self.scaler.step(optimizer)
            with warnings.catch_warnings(action="ignore" if self.scaler.is_enabled() else "error"):
                scheduler.step()
        self.scaler.update()
        self.model.zero_grad()

    def kill(self):
        self.model.hidden.weight.data[0, 0] = float("nan")
        return self

    def state(self):
        return snapshot(self.model, *self.optimizers)


def adam(model):
    return [torch.optim.AdamW(model.parameters())]


def fused(model):
    return [torch.optim.AdamW(model.parameters(), fused=True)]


def fused_sgd(model):
    return [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)]


class Coasting(torch.optim.SGD):
    """As some Muons do, it takes a missing gradient for zero."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        super().step()


def two(model):
    matrices = [it for it in model.parameters() if it.ndim == 2]
    others = [it for it in model.parameters() if it.ndim != 2]
    return [Coasting(matrices, 0.01, momentum=0.9), torch.optim.AdamW(others)]


LOOPS = {
    "plain": {},
    "clipped": {"clip": True},
    "accumulated": {"accumulate": 2},
    "two optimizers": {"optimizers": two, "clip": True},
    "scaled": {"scaler": 2.0**8, "clip": True},
    "fused": {"optimizers": fused},
    "fused sgd": {"optimizers": fused_sgd, "accumulate": 2},
    "fused and scaled": {"optimizers": fused, "scaler": 2.0**8},
}
