"""Both callbacks on a real CUDA device, in the precisions that people train in."""

import pytest

from support import lightning_toys, trainer_toys
from support.culprits import assert_identical
from trainhealth import NonFiniteLossError
from trainhealth.integrations import huggingface, lightning

pytestmark = pytest.mark.gpu

in_lightning = pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
in_trainer = pytest.mark.parametrize("options", [{}, {"fp16": True}, {"bf16": True}], ids=str)


def fit(folder, callbacks, precision, bad=(), factors=None):
    module = lightning_toys.Module(factors)
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    trainer = lightning_toys.make_trainer(folder, callbacks=callbacks, **options)
    trainer.fit(module, lightning_toys.make_loader(bad))
    return module.state_dict()


def train(folder, callbacks, **options):
    trainer = trainer_toys.make_trainer(folder, callbacks=callbacks, use_cpu=False, **options)
    trainer.train()
    assert trainer.model.device.type == "cuda"
    return trainer.model.state_dict()


@in_lightning
def test_lightning_skips_the_bad_row_and_names_it(tmp_path, precision):
    callback = lightning.HealthCallback(protect=True)
    state = fit(tmp_path, [callback], precision, bad=[41])
    assert all(it.isfinite().all() for it in state.values())
    assert [it.samples for it in callback.findings] == [(41,)]


@in_trainer
def test_the_trainer_skips_the_bad_row_and_names_it(tmp_path, options):
    callback = huggingface.HealthCallback(protect=True)
    state = train(tmp_path, [callback], bad=[9], max_steps=16, **options)
    assert all(it.isfinite().all() for it in state.values())
    assert [it.samples for it in callback.findings] == [(9,)]


@in_lightning
def test_a_healthy_lightning_run_is_bit_identical(tmp_path, precision):
    callback = lightning.HealthCallback(rollback=True, watch_every=5)
    assert_identical(fit(tmp_path, [callback], precision), fit(tmp_path, [], precision))


@in_trainer
def test_a_healthy_trainer_run_is_bit_identical(tmp_path, options):
    callback = huggingface.HealthCallback(rollback=True, watch_every=5)
    assert_identical(train(tmp_path, [callback], **options), train(tmp_path, [], **options))


@in_lightning
def test_a_dead_lightning_run_stops(tmp_path, precision):
    with pytest.raises(NonFiniteLossError) as raised:
        fit(tmp_path, [lightning.HealthCallback()], precision, factors=lightning_toys.from_step(4))
    assert raised.value.first_step == 4


@in_trainer
def test_a_dead_trainer_run_stops(tmp_path, options):
    with pytest.raises(NonFiniteLossError) as raised:
        train(tmp_path, None, factors=trainer_toys.from_step(4), **options)
    assert raised.value.first_step == 4
