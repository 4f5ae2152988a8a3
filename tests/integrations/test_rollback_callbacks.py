"""Rollback under both callbacks, and resuming at a lower rate where a run does stop."""

import os

import lightning.pytorch as pl
import pytest
import torch
from lightning import __version__ as lightning_version
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import TrainerCallback

from support import lightning_toys, trainer_toys
from support.cli import only_run
from support.events import read_scalars
from support.rollback_toys import NAN, fill
from trainhealth import DivergenceError, NonFiniteLossError, Rollback, Watchdog
from trainhealth.integrations import huggingface, lightning

# The Trainer.


class Wrecks(TrainerCallback):
    """Spoils a weight after each of `steps`, and keeps the weights and the rate of every step."""

    def __init__(self, *steps):
        self.steps, self.weights, self.rates = steps, {}, {}

    def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
        self.weights[state.global_step] = model.lm_head.weight.detach().clone()
        self.rates[state.global_step + 1] = optimizer.param_groups[0]["lr"]
        if state.global_step in self.steps:
            fill(model.lm_head.weight, NAN)


def trainer_with(folder, *callbacks, watchdog=None, rollback=None, protect=False, **arguments):
    health = huggingface.HealthCallback(watchdog, protect=protect, rollback=rollback)
    return trainer_toys.make_trainer(folder, callbacks=[health, *callbacks], **arguments)


def test_the_trainer_finishes_and_its_best_checkpoint_was_not_rolled_back(tmp_path):
    wrecks = Wrecks(13)
    trainer = trainer_with(
        tmp_path,
        wrecks,
        rollback=Rollback(8),
        max_steps=20,
        save_steps=3,
        eval_steps=3,
        eval_strategy="steps",
        load_best_model_at_end=True,
        learning_rate=0.01,
        logging_steps=1,
    )

    class WorseLater(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            trainer.eval_factor = 2 if state.global_step > 13 else 1

    trainer.add_callback(WorseLater())
    trainer.train()
    assert torch.equal(wrecks.weights[18], wrecks.weights[8])
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-6")
    assert torch.equal(trainer.model.lm_head.weight, wrecks.weights[6])
    assert only_run(tmp_path)["verdict"] == "healthy"


def test_the_trainers_latest_checkpoint_is_written_anew_and_a_stop_names_no_abandoned_one(tmp_path):
    options = {"rollback": Rollback(8, attempts=1), "max_steps": 40, "save_steps": 12}
    with pytest.raises(NonFiniteLossError, match="returned after 1 rollback") as caught:
        trainer_with(tmp_path, Wrecks(13, 20), **options).train()
    assert caught.value.checkpoint == str(tmp_path / "checkpoint-18")

    resumed = trainer_with(tmp_path, Wrecks(30), **options)
    with pytest.raises(NonFiniteLossError, match="from step 18 to step 8"):
        resumed.train(caught.value.checkpoint)


class StopsEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 20


@pytest.mark.parametrize("max_steps", [20, 30])
@pytest.mark.parametrize("rollback", [Rollback(8), None])
def test_a_protected_trainer_never_ends_with_nan_weights(tmp_path, rollback, max_steps):
    wrecks = Wrecks(18)
    trainer = trainer_with(tmp_path, wrecks, max_steps=max_steps, rollback=rollback, protect=True)
    trainer.add_callback(StopsEarly())
    if rollback:
        trainer.train()
        assert torch.equal(trainer.model.lm_head.weight, wrecks.weights[16])
    else:
        with pytest.raises(NonFiniteLossError, match="ended after step 20, and 'transformer"):
            trainer.train()


def test_one_that_is_only_watched_alerts(tmp_path):
    alerts = []
    trainer_with(tmp_path, Wrecks(11), watchdog=Watchdog(alerts=alerts.append)).train()
    assert "Training has ended after step 12" in alerts[-1].message


def test_the_trainers_log_has_the_guards_metrics(tmp_path):
    trainer = trainer_with(tmp_path, Wrecks(9), rollback=Rollback(4), max_steps=16, logging_steps=8)
    trainer.train()
    logs = [(it["guard/skipped"], it["guard/rollbacks"]) for it in trainer.state.log_history]
    assert logs == [(0, 0), (5, 1), (5, 1)]


def test_the_trainer_follows_the_advice_to_resume_at_a_lower_rate(tmp_path, logged):
    options = {"max_steps": 40, "save_steps": 10, "save_total_limit": 1, "learning_rate": 1e-3}
    alerts, shown, first = [], trainer_toys.from_step(25, 50.0), Wrecks()
    watchdog = Watchdog(divergence="raise", alerts=alerts.append)
    with pytest.raises(DivergenceError, match="Try a lower learning rate") as caught:
        trainer_with(tmp_path, first, watchdog=watchdog, shown=shown, **options).train()
    assert caught.value.checkpoint in alerts[0].message

    second = Wrecks()
    trainer_with(tmp_path, second, **options | {"learning_rate": 1e-4}).train(
        caught.value.checkpoint
    )
    for step in (21, 24):
        assert second.rates[step] == pytest.approx(first.rates[step] / 10)


@pytest.mark.parametrize(("protect", "rate"), [(False, 1e-3), (True, 1e-4)])
def test_any_other_resume_lowers_the_rate_only_under_protect(tmp_path, logged, protect, rate):
    options = {"save_steps": 4, "lr_scheduler_type": "constant"}
    trainer_with(tmp_path, max_steps=4, learning_rate=1e-3, **options).train()
    seen = Wrecks()
    trainer_with(tmp_path, seen, protect=protect, max_steps=6, learning_rate=1e-4, **options).train(
        True
    )
    assert seen.rates[6] == pytest.approx(rate)
    assert any("the Trainer has restored" in it for it in logged()) != protect


# Lightning.


class Module(lightning_toys.Module):
    """Its score is best at step 11, which the tests roll back, and next best at step 5."""

    def __init__(self, *wrecks, rate=0.01, **options):
        super().__init__(**options)
        self.wrecks, self.rate, self.weights, self.rates = wrecks, rate, {}, {}

    def on_train_batch_start(self, *_):
        self.weights[self.global_step] = self.layer.weight.detach().clone()
        self.rates[self.global_step] = self.optimizers().param_groups[0]["lr"]
        if self.global_step in self.wrecks:
            fill(self.layer.weight, NAN)

    def training_step(self, batch):
        self.log("score", {11: 0.0, 5: 1.0}.get(self.global_step, 2.0 + self.global_step))
        return super().training_step(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(folder, module, *savers, path=None, max_steps=20, **options):
    callbacks = [lightning.HealthCallback(**options), *savers]
    trainer = lightning_toys.make_trainer(
        folder, callbacks=callbacks, enable_checkpointing=True, max_steps=max_steps
    )
    trainer.fit(module, lightning_toys.make_loader(size=256), ckpt_path=path)
    return trainer


def weights_in(path):
    return torch.load(path)["state_dict"]["layer.weight"]


def test_lightning_finishes_and_its_best_checkpoint_was_not_rolled_back(tmp_path):
    module = Module(13)
    saver = ModelCheckpoint(tmp_path, "{step}", "score", save_top_k=2, every_n_train_steps=3)
    fit(tmp_path, module, saver, rollback=Rollback(8), max_steps=22)
    assert torch.equal(module.weights[18], module.weights[8])
    assert (saver.best_model_path, saver.best_model_score) == (str(tmp_path / "step=6.ckpt"), 1)
    assert {it.name for it in tmp_path.glob("*.ckpt")} == {"step=6.ckpt", "step=18.ckpt"}
    assert only_run(tmp_path)["verdict"] == "healthy"


@pytest.mark.parametrize("save_last", [True, "link"])
def test_lightnings_latest_checkpoints_are_written_anew(tmp_path, save_last):
    module = Module(13)
    saver = ModelCheckpoint(tmp_path, "{step}", save_last=save_last, every_n_train_steps=12)
    fit(tmp_path, module, saver, rollback=Rollback(8))
    assert sorted(it.name for it in tmp_path.glob("*.ckpt")) == ["last.ckpt", "step=18.ckpt"]
    assert os.path.basename(saver.best_model_path) == "step=18.ckpt"
    assert torch.equal(weights_in(saver.best_model_path), module.weights[8])
    # Lightning 2.2 writes last.ckpt once more as the epoch ends.
    is_final = save_last is True and lightning_version.startswith("2.2.")
    last = module.layer.weight if is_final else module.weights[8]
    assert torch.equal(weights_in(saver.last_model_path), last)


def test_lightning_follows_the_advice_to_resume_at_a_lower_rate(tmp_path):
    def saver():
        return ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=10)

    first, watchdog = Module(shown=lightning_toys.from_step(25, 50.0)), Watchdog(divergence="raise")
    with pytest.raises(DivergenceError, match=r"HealthCallback\(protect=True\)") as caught:
        fit(tmp_path, first, saver(), max_steps=40, watchdog=watchdog)
    second = Module(rate=0.001)
    fit(tmp_path, second, saver(), path=caught.value.checkpoint, max_steps=25, protect=True)
    for step in (20, 24):
        assert second.rates[step] == pytest.approx(first.rates[step] / 10)


def test_lightnings_average_goes_back_by_itself_and_its_logger_gets_the_metrics(tmp_path):
    averaging = getattr(pl.callbacks, "EMAWeightAveraging", None)
    if averaging is None:
        pytest.skip("this Lightning has no weight averaging")
    module = Module(13)
    trainer = fit(tmp_path, module, averaging(decay=0.9), rollback=Rollback(8), max_steps=24)
    assert module.layer.weight.isfinite().all()
    assert read_scalars(trainer.logger.log_dir)["guard/rollbacks"] == [(23, 1)]


def test_lightning_holds_a_trial(tmp_path):
    class Damaged(Module):
        def on_train_batch_start(self, *_):
            if self.global_step == 40:
                fill(self.layer.bias, 100.0)

    module = Damaged()
    fit(tmp_path, module, rollback=Rollback(8), max_steps=64)
    assert module.layer.bias.abs() < 1
