"""One training task, its faults, and the shapes that a plain loop over it may have."""

from dataclasses import dataclass

import torch
from torch import nn

from support.culprits import NAN, Net, assert_identical, mse, table

BATCH, BATCHES, DEATH = 8, 48, 20
LAST_BAD = 377
BAD_SAMPLES = {
    "none": [],
    "one bad sample": [171],
    "a bad shard": list(range(160, 264)),
    "2% bad samples": list(range(27, LAST_BAD + 1, 50)),
    "a NaN weight": [],
}


def dataset_with(fault):
    return table(BATCH * BATCHES, bad=BAD_SAMPLES[fault])


def strike(fault, model, batch_number):
    if fault == "a NaN weight" and batch_number == DEATH:
        model.hidden.weight.data[0, 0] = NAN


def two_optimizers(model):
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight.ndim != 2]
    return [torch.optim.SGD(matrices, 0.01, momentum=0.9), torch.optim.AdamW(others)]


def assert_outcome(fault, train):
    """`train(is_guarded)` returns the model, its findings and the error that stopped it, if any."""
    model, findings, error = train(True)
    if fault == "a NaN weight":
        assert error is not None
        assert error.count == 5
        assert [finding.verdict for finding in error.findings] == ["weights"]
        return
    assert error is None
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    named = {sample for finding in findings for sample in finding.samples}
    if fault == "none":
        assert not findings
        random_state = torch.get_rng_state()
        expected = [train(False)[0].state_dict(), torch.get_rng_state()]
        assert_identical([model.state_dict(), random_state], expected)
    elif fault == "a bad shard":  # of which a batch has no sound sample to compare with
        assert findings
        assert named <= set(BAD_SAMPLES[fault])
    else:  # until it zeroes its gradients, a loop may yet step on the very last batch
        assert named | {LAST_BAD} == {*BAD_SAMPLES[fault], LAST_BAD}


@dataclass(frozen=True)
class Shape:
    #: What the loop tests by itself: "loss" or "norm".
    checks: str = ""
    #: Whether a batch's loss and graph end with its turn, as they do in a function.
    in_function: bool = False
    #: Who zeroes the gradients, when, and how.
    zeroes: str = "optimizer"
    when: str = "after"
    to_none: bool = True
    accumulates: int = 1
    scales: bool = False
    has_closure: bool = False
    has_two_optimizers: bool = False


class PlainLoop:
    """It logs each loss to `log`. `loss` and `step` may be replaced by those of a `Guard`."""

    def __init__(self, shape, log):
        self.shape, self.log, self.model = shape, log, Net()
        adam = [torch.optim.AdamW(self.model.parameters())]
        self.optimizers = two_optimizers(self.model) if shape.has_two_optimizers else adam
        self.scaler = torch.amp.GradScaler("cpu", 2.0**17, growth_interval=9, enabled=shape.scales)
        self.loss, self.step = self.loss_fn, self.step_optimizers

    def loss_fn(self, batch):
        return mse(self.model, batch)

    def step_optimizers(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def train(self, batches, fault):
        for number, batch in enumerate(batches):
            strike(fault, self.model, number)
            loss = self.train_on(number, batch)
            self.last_loss = None if self.shape.in_function else loss

    def train_on(self, number, batch):
        shape = self.shape
        if shape.has_closure:
            return self.optimizers[0].step(lambda: self.forward_and_backward(number, batch))
        loss = self.forward_and_backward(number, batch)
        is_left_out = shape.checks == "loss" and not loss.isfinite()
        if not is_left_out and (number + 1) % shape.accumulates == 0:
            if shape.checks != "norm" or self.clipped_norm().isfinite():
                self.step()
            else:
                self.scaler.update()
            self.zero_grad("after")
        return loss

    def forward_and_backward(self, number, batch):
        self.zero_grad("before the forward pass")
        with torch.autocast("cpu", torch.float16, enabled=self.shape.scales):
            loss = self.loss(batch)
        self.log(loss, number)
        if self.shape.checks != "loss" or loss.isfinite():
            self.zero_grad("before the backward pass")
            self.scaler.scale(loss / self.shape.accumulates).backward()
        return loss

    def clipped_norm(self):
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        return nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def zero_grad(self, when):
        if when == self.shape.when:
            for owner in [self.model] if self.shape.zeroes == "model" else self.optimizers:
                owner.zero_grad(set_to_none=self.shape.to_none)


SHAPES = {
    "plain": Shape(),
    "zeroes first": Shape(when="before the forward pass", zeroes="model", to_none=False),
    "checks the loss": Shape("loss", when="before the backward pass"),
    "checks the loss in a function": Shape("loss", in_function=True),
    "checks the loss and accumulates": Shape("loss", accumulates=2),
    "checks the norm": Shape("norm"),
    "checks the norm in a function": Shape("norm", in_function=True, to_none=False),
    "checks the norm, zeroes the model": Shape("norm", zeroes="model", to_none=False),
    "checks the norm, zeroes first": Shape("norm", when="before the forward pass"),
    "checks the norm, zeroes late": Shape("norm", when="before the backward pass"),
    "checks the norm, zeroes late in place": Shape(
        "norm", when="before the backward pass", to_none=False
    ),
    "checks the norm and accumulates": Shape("norm", accumulates=2),
    "checks the norm and scales": Shape("norm", scales=True),
    "checks the norm of two optimizers": Shape("norm", has_two_optimizers=True),
    "accumulates": Shape(accumulates=2),
    "scales": Shape(scales=True),
    "closure": Shape(has_closure=True, when="before the forward pass"),
    "two optimizers": Shape(has_two_optimizers=True),
}
