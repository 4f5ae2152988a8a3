"""The contract of tests/guard/test_contract.py, under both callbacks."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from support import lightning_toys
from support.contract import (
    BAD_SAMPLES,
    BATCH,
    assert_outcome,
    dataset_with,
    strike,
    two_optimizers,
)
from support.culprits import Net, mse
from trainhealth import NonFiniteLossError
from trainhealth.integrations import huggingface, lightning


def outcome_of(train, model, callback):
    try:
        train()
    except NonFiniteLossError as error:
        return model, callback.findings, error
    return model, callback.findings, None


class Module(pl.LightningModule):
    def __init__(self, shape, fault):
        super().__init__()
        self.net, self.shape, self.fault = Net(), shape, fault
        self.automatic_optimization = not shape.startswith("manual")

    def on_train_batch_start(self, batch, batch_idx):
        strike(self.fault, self.net, batch_idx)

    def training_step(self, batch):
        if self.shape == "manual closure":
            return self.optimizers().step(closure=lambda: self.backward_on(batch))
        if not self.automatic_optimization:
            return self.step_by_hand(batch)
        loss = mse(self.net, batch)
        return None if self.shape == "checks the loss" and not loss.isfinite() else loss

    def backward_on(self, batch):
        self.zero_grad()
        self.manual_backward(mse(self.net, batch))

    def step_by_hand(self, batch):
        self.backward_on(batch)
        is_bad = not nn.utils.clip_grad_norm_(self.parameters(), 1.0).isfinite()
        if self.shape == "manual, two optimizers":
            for optimizer in self.optimizers():
                optimizer.step()
        elif not is_bad:
            self.optimizers().step()

    def configure_optimizers(self):
        if self.shape == "manual, two optimizers":
            return two_optimizers(self.net)
        return torch.optim.AdamW(self.parameters())


def scaled():
    scaler = torch.amp.GradScaler("cpu", 2.0**17, growth_interval=9)
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}


LIGHTNING = {
    "plain": dict,
    "checks the loss": dict,
    "accumulates": lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0},
    "scales": scaled,
    "manual, checks the norm": dict,
    "manual closure": dict,
    "manual, two optimizers": dict,
}


@pytest.mark.parametrize("fault", BAD_SAMPLES)
@pytest.mark.parametrize("shape", LIGHTNING)
def test_lightning(tmp_path, shape, fault):
    def train(is_guarded):
        module, callback = Module(shape, fault), lightning.HealthCallback(protect=True)
        options = {"max_steps": -1, "max_epochs": 1, "logger": False, **LIGHTNING[shape]()}
        trainer = lightning_toys.make_trainer(
            tmp_path, callbacks=[callback] * is_guarded, **options
        )
        loader = DataLoader(dataset_with(fault), BATCH)
        return outcome_of(lambda: trainer.fit(module, loader), module, callback)

    assert_outcome(fault, train)


class WithLoss(Net):
    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(super().forward(x), labels)}


class InOrder(transformers.Trainer):
    fault, batches = "", 0

    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)

    def training_step(self, model, *arguments, **options):
        strike(self.fault, model, self.batches)
        self.batches += 1
        return super().training_step(model, *arguments, **options)


TRAINER = {"plain": {}, "accumulates": {"gradient_accumulation_steps": 2, "optim": "adamw_torch"}}


@pytest.mark.parametrize("fault", BAD_SAMPLES)
@pytest.mark.parametrize("shape", TRAINER)
def test_the_trainer(tmp_path, shape, fault):
    def train(is_guarded):
        model, callback = WithLoss(), huggingface.HealthCallback(protect=True)
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            **TRAINER[shape],
        )
        rows = [{"x": x, "labels": y} for x, y in dataset_with(fault)]
        trainer = InOrder(model, arguments, train_dataset=rows, callbacks=[callback] * is_guarded)
        trainer.fault = fault
        return outcome_of(trainer.train, model, callback)

    assert_outcome(fault, train)
