"""`HealthCallback(protect=True)` in both frameworks."""

import re

import lightning.pytorch as pl
import pytest
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from transformers import Trainer

from support import lightning_toys, trainer_toys
from support.culprits import Net, assert_identical, mse, shuffled, table
from support.events import read_texts
from support.lightning_toys import Module, make_loader
from trainhealth import NonFiniteLossError, Watchdog, protect
from trainhealth.integrations import huggingface, lightning

DESCRIBE = "row{}.json".format


def fit(folder, callback, module=None, loader=None, **options):
    module = module or Module()
    trainer = lightning_toys.make_trainer(folder, callbacks=callback or [], **options)
    trainer.fit(module, loader or make_loader(shuffle=True))
    return trainer, module


def train(folder, callback, **options):
    trainer = trainer_toys.make_trainer(folder, callbacks=[callback] if callback else [], **options)
    trainer.train()
    return trainer


def is_finite(model):
    return all(it.isfinite().all() for it in model.state_dict().values())


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}


LIGHTNING = [dict, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}, scaled]
TRAINER = [{"optim": "adamw_torch"}, {"gradient_accumulation_steps": 2}]


@pytest.mark.parametrize("options", LIGHTNING)
def test_lightning_skips_the_bad_row_and_names_it(tmp_path, options):
    alerts = []
    watchdog = Watchdog(alerts=alerts.append)
    callback = lightning.HealthCallback(watchdog, protect=True, describe=DESCRIBE)
    loader = make_loader(bad=[9], shuffle=True)
    trainer, module = fit(tmp_path, callback, None, loader, max_epochs=2, max_steps=-1, **options())
    assert is_finite(module)
    assert [(it.samples, it.descriptions) for it in callback.findings] == [
        ((9,), ("row9.json",))
    ] * 2
    assert [alert.kind for alert in alerts] == ["finding"]
    assert "Sample 9 (row9.json)" in alerts[0].message
    assert len(read_texts(trainer.logger.log_dir)["alerts/finding/text_summary"]) == 1
    assert sum(map(len, module.seen)) == 128, "replays leave nothing in the module's lists"


@pytest.mark.parametrize("options", TRAINER)
def test_the_trainer_skips_the_bad_row_and_names_it(tmp_path, options):
    callback = huggingface.HealthCallback(protect=True, describe=DESCRIBE)
    trainer = train(tmp_path, callback, bad=[9], num_train_epochs=1, max_steps=-1, **options)
    assert is_finite(trainer.model)
    assert [(it.samples, it.descriptions) for it in callback.findings] == [((9,), ("row9.json",))]
    assert callback.writer.counts()["train/loss"].nan == 1


def test_a_spike_is_skipped_though_clipping_would_hide_it(tmp_path):
    callback = huggingface.HealthCallback(protect=True)
    before = train(tmp_path, None, max_steps=11, lr_scheduler_type="constant")
    after = train(tmp_path, callback, factors={12: 1e4}, lr_scheduler_type="constant")
    assert_identical(after.model.state_dict(), before.model.state_dict())
    assert [(it.step, str(it).split(" at ")[0]) for it in callback.findings] == [
        (12, "Extreme loss")
    ]


def test_bad_steps_in_a_row_stop_a_protected_run_with_its_weights_whole(tmp_path):
    callback, module = lightning.HealthCallback(protect=True), Module(lightning_toys.from_step(4))
    with pytest.raises(NonFiniteLossError) as raised:
        fit(tmp_path, callback, module)
    assert (raised.value.first_step, raised.value.findings) == (4, callback.findings[:1])
    assert is_finite(module)


class Manual(Module):
    """It steps by itself, in one of the ways that Lightning's manual shows."""

    def __init__(self, way):
        super().__init__()
        self.automatic_optimization, self.way = False, way

    def training_step(self, batch, batch_idx):
        getattr(self, self.way)(batch, batch_idx)

    def accumulating(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def with_a_closure(self, batch, batch_idx):
        def closure():
            self.zero_grad()
            self.manual_backward(self.loss(batch))

        self.lr_schedulers().step()
        self.optimizers().step(closure=closure)

    def in_turns(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        groups = (
            [[it] for it in self.parameters()] if self.way == "in_turns" else [self.parameters()]
        )
        optimizers = [torch.optim.SGD(it, lr=0.01) for it in groups]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1)]


@pytest.mark.parametrize("way", ["accumulating", "with_a_closure", "in_turns"])
def test_a_module_that_steps_by_itself_is_protected_and_replayed(tmp_path, way):
    def run(bad):
        module, callback = Manual(way), lightning.HealthCallback(protect=True)
        trainer, _ = fit(tmp_path, callback, module, make_loader(bad), max_steps=-1, max_epochs=1)
        assert is_finite(module)
        assert all(it.requires_grad for it in module.parameters())
        return callback.findings, (trainer.global_step, module.lr_schedulers().last_epoch)

    (finding,), progress = run(bad=[9])
    assert (finding.samples, finding.module) == ((9,), "layer")
    assert run(bad=[]) == ([], progress)


def test_replays_leave_the_trainers_own_metrics_alone(tmp_path):
    class Counting(Trainer):
        def compute_loss(self, *arguments, **options):
            self.calls = vars(self).get("calls", 0) + 1
            vars(self).setdefault("_metrics", {"train": []})["train"].append(1)
            return super().compute_loss(*arguments, **options)

    callback = huggingface.HealthCallback(protect=True)
    trainer = train(tmp_path, callback, bad=[9], kind=Counting, max_steps=16)
    assert callback.findings[0].samples == (9,)
    assert trainer.calls == len(trainer._metrics["train"]) == 16


def test_rows_that_the_trainer_has_made_itself_are_not_taken_for_samples(tmp_path):
    class Sampling(Trainer):
        def _prepare_inputs(self, inputs):
            inputs = {key: it.flip(0) for key, it in inputs.items()}
            return {**inputs, "attention_mask": torch.ones_like(inputs["labels"])}

    callback = huggingface.HealthCallback(protect=True, describe=DESCRIBE)
    train(tmp_path, callback, bad=[9], kind=Sampling, max_steps=16)
    [finding] = callback.findings
    assert (finding.samples, finding.descriptions, len(finding.positions)) == ((), (), 1)
    assert re.search(r"new rows from samples .*\b9\b", str(finding))


def test_without_protect_the_error_describes_the_first_bad_batch(tmp_path):
    callback = lightning.HealthCallback(describe=DESCRIBE)
    with pytest.raises(NonFiniteLossError, match=r"11\] \(row8.json, row9.json, row10"):
        fit(tmp_path, callback, None, make_loader(bad=[9]))


def test_an_optimizer_that_needs_a_closure_is_refused_at_the_start(tmp_path):
    class Searching(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(ValueError, match="Steps of LBFGS cannot be skipped"):
        fit(tmp_path, lightning.HealthCallback(protect=True), Searching())


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loop_under_accelerate_is_protected(scaled):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, shuffled(table(64, bad=[9])))
    guard = protect(model, optimizer)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    assert is_finite(model)
    assert (guard.skipped, guard.state_dict()["step"]) == (1, 4)


def test_accelerate_prepares_a_tracked_loader_as_any_other():
    loader = protect(model := Net(), torch.optim.AdamW(model.parameters())).track(make_loader())
    assert not isinstance(loader, torch.utils.data.DataLoader)
    loader = Accelerator(cpu=True).prepare(loader)
    assert (type(loader).__name__, len(list(loader))) == ("DataLoaderShard", 16)


def test_a_loop_under_fabric_finds_its_scale_and_outlasts_a_bad_sample():
    def train(is_protected, bad=()):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))
        model, optimizer = fabric.setup(model := Net(), torch.optim.AdamW(model.parameters()))
        guard = is_protected and protect(model, optimizer)
        for batch in torch.utils.data.DataLoader(table(256, bad=bad), 8):
            fabric.backward(mse(model, batch))
            fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
        return model, guard

    assert_identical(train(True)[0].state_dict(), train(False)[0].state_dict())
    model, guard = train(True, bad=[200])
    assert (guard.skipped, is_finite(model)) == (1, True)


# What Lightning's users do around training.


class Normalized(Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.BatchNorm1d(4), self.layer)


class SecondStepMeetsTheData(Normalized):
    """As a GAN's critic does, after the generator's step."""

    automatic_optimization = False

    def training_step(self, batch):
        for inputs in (torch.randn(4, 4), batch[1]):
            self.zero_grad()
            self.manual_backward(self.loss((None, inputs)))
            self.optimizers().step()


class LeavesOut(Normalized):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if loss.isfinite() and batch_idx != 1 else None


@pytest.mark.parametrize("kind", [SecondStepMeetsTheData, LeavesOut])
def test_the_buffers_outlast_a_bad_sample_wherever_it_comes(tmp_path, kind):
    _, module = fit(tmp_path, lightning.HealthCallback(protect=True), kind(), make_loader(bad=[9]))
    assert is_finite(module)


@pytest.mark.parametrize(("first", "rate"), [(1, 0.01), (0, 0.001)])
def test_a_resume_goes_by_the_rate_that_is_set_and_not_by_its_warm_up(tmp_path, first, rate):
    def train(rate, steps, path=None):
        module, callback = Module(), lightning.HealthCallback(protect=True)
        optimizer = torch.optim.SGD(module.parameters(), rate)
        warm_up = LambdaLR(optimizer, lambda step: min(1, 2 * (step + first) / steps))
        schedule = {"scheduler": warm_up, "interval": "step"}
        module.configure_optimizers = lambda: ([optimizer], [schedule])
        trainer = lightning_toys.make_trainer(tmp_path, callbacks=callback, max_steps=steps)
        trainer.fit(module, make_loader(), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return optimizer.param_groups[0]["lr"]

    train(0.01, 4)
    assert train(rate, 16, tmp_path / "last.ckpt") == pytest.approx(rate)


def test_a_schedule_that_is_made_after_the_optimizer_does_not_lower_a_resumed_rate(tmp_path):
    def train(steps, path=None):
        module, callback = Module(), lightning.HealthCallback(protect=True)
        optimizer = torch.optim.SGD(module.parameters(), 0.001)
        module.configure_optimizers = lambda: optimizer
        module.on_train_start = lambda: path or OneCycleLR(optimizer, 1.0, total_steps=99)
        trainer = lightning_toys.make_trainer(tmp_path, callbacks=callback, max_steps=steps)
        trainer.fit(module, make_loader(), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return optimizer.param_groups[0]["lr"]

    assert train(4) == train(8, tmp_path / "last.ckpt") == pytest.approx(0.04)


@pytest.mark.parametrize("protect", [False, True])
def test_a_module_without_an_optimizer_gets_all_of_its_batches(tmp_path, protect):
    module, callback = Module(), lightning.HealthCallback(protect=protect)
    module.configure_optimizers = lambda: None
    with pytest.warns(UserWarning, match="no optimizer"):
        fit(tmp_path, callback, module, max_steps=-1, max_epochs=1)
    assert len(module.seen) == 16


class WithRate(Module):
    lr = 1e-6

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class FindsRateInFirstEpoch(pl.callbacks.LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


def test_the_rate_may_be_searched_for_once_training_has_begun(tmp_path):
    def train(*callbacks):
        finder = FindsRateInFirstEpoch(num_training_steps=20)
        options = {"max_steps": -1, "max_epochs": 1}
        return fit(tmp_path, [*callbacks, finder], WithRate(), make_loader(size=128), **options)[1]

    assert_identical(
        train(lightning.HealthCallback(protect=True)).state_dict(), train().state_dict()
    )


def test_a_rate_that_the_tuner_has_found_is_not_lowered_by_a_resume(tmp_path):
    def make_trainer(steps):
        callback = lightning.HealthCallback(protect=True)
        return lightning_toys.make_trainer(tmp_path, callbacks=callback, max_steps=steps)

    trainer, module = make_trainer(4), WithRate()
    pl.tuner.Tuner(trainer).lr_find(module, make_loader(size=128), min_lr=1e-4, num_training=20)
    trainer.fit(module, make_loader())
    trainer.save_checkpoint(tmp_path / "tuned.ckpt")
    (trainer := make_trainer(8)).fit(WithRate(), make_loader(), ckpt_path=tmp_path / "tuned.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] == module.lr > WithRate.lr


def test_an_optimizer_that_is_replaced_during_the_fit_is_protected_too(tmp_path):
    class Replaces(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 6:
                trainer.strategy.setup_optimizers(trainer)

    callback = lightning.HealthCallback(protect=True)
    _, module = fit(tmp_path, [callback, Replaces()], loader=make_loader(bad=[9, 41]))
    assert [finding.samples for finding in callback.findings] == [(9,), (41,)]
    assert module.layer.weight.isfinite().all()
