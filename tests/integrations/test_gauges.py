"""What the callbacks tell the watchdog beside the training loss."""

import lightning.pytorch as pl
import pytest
import torch

from support import lightning_toys, trainer_toys
from support.events import read_scalars
from support.lightning_toys import NAN, Module, make_loader
from trainhealth import NonFiniteLossError, Watchdog
from trainhealth.integrations import huggingface, lightning


def spoil_gradient(model):
    next(model.parameters()).register_hook(lambda gradient: gradient * NAN)
    return model


def test_lightning_stops_when_the_scaler_skips_every_step(tmp_path):
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    trainer = lightning_toys.make_trainer(tmp_path, plugins=[plugin], max_steps=100)
    with pytest.raises(NonFiniteLossError, match="grad_norm") as raised:
        trainer.fit(spoil_gradient(Module()), make_loader())
    assert raised.value.step < 30


def test_lightning_stops_when_the_module_throws_every_gradient_away(tmp_path):
    class Careful(Module):
        def on_before_optimizer_step(self, optimizer):
            self.zero_grad()

    trainer = lightning_toys.make_trainer(tmp_path, max_steps=100)
    with pytest.raises(NonFiniteLossError, match="grad_norm"):
        trainer.fit(spoil_gradient(Careful()), make_loader())


@pytest.mark.parametrize("protect", [False, True])
def test_the_trainer_stops_when_the_scaler_skips_every_step(tmp_path, protect):
    callbacks = [huggingface.HealthCallback(protect=protect)]
    trainer = trainer_toys.make_trainer(tmp_path, callbacks=callbacks, max_steps=100)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # as fp16=True does on a GPU
    spoil_gradient(trainer.model)
    with pytest.raises(NonFiniteLossError) as raised:
        trainer.train()
    assert raised.value.step < 30


def test_a_nan_in_evaluation_alone_is_alerted_once_and_stops_nothing(tmp_path):
    alerts = []
    trainer = lightning_toys.make_trainer(
        tmp_path, Watchdog(1, alerts=alerts.append), val_check_interval=2
    )
    trainer.fit(Module(), make_loader(), make_loader(size=4))
    trainer = trainer_toys.make_trainer(
        tmp_path, Watchdog(1, alerts=alerts.append), eval_strategy="steps", eval_steps=2
    )
    trainer.eval_factor = NAN
    trainer.train()
    assert [(it.kind, it.tag) for it in alerts] == [
        ("nonfinite", "val_loss"),
        ("nonfinite", "eval/loss"),
    ]


def test_a_divergence_alert_has_the_learning_rate_and_the_gradient_norm(tmp_path):
    alerts = []
    trainer = lightning_toys.make_trainer(tmp_path, Watchdog(alerts=alerts.append), max_steps=100)
    trainer.fit(Module(shown=lightning_toys.from_step(60, 50.0)), make_loader())
    [message] = [it.message for it in alerts if it.kind == "divergence"]
    assert "learning rate" in message
    assert "gradient norm" in message


def test_watch_every_charts_the_layers(tmp_path):
    callback = lightning.HealthCallback(watch_every=5)
    trainer = lightning_toys.make_trainer(tmp_path, callbacks=[callback])
    trainer.fit(Module(), make_loader())
    assert any(
        it.startswith("watch_layers/grad_norm/") for it in read_scalars(trainer.logger.log_dir)
    )

    callback = huggingface.HealthCallback(watch_every=5, protect=True)
    trainer_toys.make_trainer(tmp_path, callbacks=[callback]).train()
    assert any(
        it.startswith("watch_layers/update_ratio/") for it in read_scalars(callback.writer.log_dir)
    )
