from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from support.events import read_scalars
from support.lightning_toys import NAN, Module, from_step, make_loader, make_trainer
from support.stops import named_checkpoint, named_indices, names_in
from trainhealth import (
    DivergenceError,
    NonFiniteLossError,
    TrainingHealthError,
    Watchdog,
    load_json,
)
from trainhealth.integrations.lightning import HealthCallback

FIXTURES = Path(__file__).parents[1] / "fixtures"


def saver(folder="saved", **options):
    return ModelCheckpoint(folder, **{"filename": "{step}", "every_n_train_steps": 2, **options})


def stop(trainer, module, **options):
    with pytest.raises(TrainingHealthError) as caught:
        trainer.fit(module, make_loader(), **options)
    return caught.value


def step_of(path):
    """The step of a checkpoint, whose weights must be finite."""
    checkpoint = torch.load(path, weights_only=True)
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())
    return checkpoint["global_step"]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "step=4.ckpt"),
        ({"save_last": True}, "step=4.ckpt"),
        ({"save_last": "link"}, "step=4.ckpt"),
        ({"save_top_k": 2, "monitor": "step", "mode": "max"}, "step=4.ckpt"),
        ({"save_top_k": 0, "save_last": True}, "kept-step=4-last.ckpt"),
        ({"filename": "one[1]"}, "kept-step=4-one[1].ckpt"),
    ],
)
def test_the_checkpoint_from_before_the_trouble_survives_rotation(tmp_path, options, name):
    trainer = make_trainer(tmp_path, Watchdog(8), saver(**options))
    path = named_checkpoint(stop(trainer, Module(from_step(5))))
    assert path == tmp_path / "saved" / name
    assert step_of(path) == 4


@pytest.mark.skipif(not hasattr(saver(), "save_on_exception"), reason="new in Lightning 2.5.3")
def test_it_survives_a_save_on_exception(tmp_path):
    last = saver(save_top_k=0, save_last=True, save_on_exception=True, every_n_train_steps=4)
    trainer = make_trainer(tmp_path, Watchdog(2), last)
    assert step_of(named_checkpoint(stop(trainer, Module(from_step(5))))) == 4


def test_it_survives_on_a_remote_file_system(tmp_path):
    last = saver(f"memory://{tmp_path.name}", save_top_k=0, save_last=True)
    error = stop(make_trainer(tmp_path, None, last), Module(from_step(5)))
    url = f"memory://{tmp_path.name}/kept-step=4-last.ckpt"
    assert url in str(error)
    with fsspec.open(url) as file:
        assert step_of(file) == 4


def test_one_written_just_before_a_bad_loss_is_named(tmp_path):
    error = stop(make_trainer(tmp_path, None, saver()), Module(from_step(6)))
    assert step_of(named_checkpoint(error)) == 6


def test_one_that_a_bad_gradient_has_spoiled_is_not(tmp_path, logged):
    class BadGradient(Module):
        def on_after_backward(self):
            if self.global_step == 5:
                self.layer.bias.grad.fill_(NAN)

    error = stop(make_trainer(tmp_path, None, saver()), BadGradient())
    assert error.first_step == 6
    assert step_of(named_checkpoint(error)) == 4
    assert "'layer.bias' is not finite" in logged()[0]


def test_a_mask_of_infinities_spoils_nothing(tmp_path):
    module = Module(from_step(5))
    module.register_buffer("mask", torch.tensor([-torch.inf]))
    module.forbidden = torch.nn.Parameter(torch.tensor([-torch.inf]))
    assert named_checkpoint(stop(make_trainer(tmp_path, None, saver()), module)).stem == "step=4"


def test_a_loss_that_a_gpu_has_yet_to_deliver_protects_it_too(tmp_path, device):
    error = stop(make_trainer(tmp_path, None, saver()), Module(shown=from_step(5)))
    assert step_of(named_checkpoint(error)) == 4


def test_a_divergence_goes_back_to_where_it_began(tmp_path):
    trainer = make_trainer(
        tmp_path, Watchdog(divergence="raise"), saver(every_n_train_steps=1), max_steps=100
    )
    error = stop(trainer, Module(shown={step: 0.1 * (step - 40) for step in range(40, 100)}))
    assert isinstance(error, DivergenceError)
    assert error.step > error.first_step + 1
    assert step_of(named_checkpoint(error)) == error.first_step


def test_it_says_when_there_is_none(tmp_path):
    error = stop(make_trainer(tmp_path, None, saver()), Module(from_step(1)))
    assert "There is no checkpoint from before the trouble" in str(error)


@pytest.mark.parametrize("shown", [{}, {5: NAN, 6: NAN, 7: NAN}])
def test_rotation_ends_as_usual_if_the_run_is_healthy_or_recovers(tmp_path, shown):
    other = saver("other", save_top_k=0, save_last=True, every_n_train_steps=1)
    make_trainer(tmp_path, None, saver(), other).fit(Module(shown=shown), make_loader())
    assert (names_in("saved"), names_in("other")) == (["step=16.ckpt"], ["last.ckpt"])


def test_the_named_checkpoint_resumes_with_its_counts(tmp_path):
    error = stop(make_trainer(tmp_path, None, saver()), Module(from_step(5), shown={1: NAN}))
    trainer = make_trainer(tmp_path, None, saver())
    trainer.fit(Module(), make_loader(), ckpt_path=named_checkpoint(error))
    assert trainer.global_step == 16
    assert trainer.logger.experiment.counts()["training_step/loss"].nan == 1


def test_a_streak_goes_on_after_a_resume(tmp_path):
    make_trainer(tmp_path, None, saver(), max_steps=8).fit(Module(from_step(5)), make_loader())
    trainer = make_trainer(tmp_path, None, saver())
    error = stop(trainer, Module(), ckpt_path="saved/step=8.ckpt")
    assert (error.first_step, error.step) == (5, 9)
    assert step_of(named_checkpoint(error)) == 4
    assert named_indices(error) == [[20, 21, 22, 23]]
    assert trainer.logger.experiment.counts()["training_step/loss"].nan == 5


def test_the_checkpoint_that_was_resumed_from_is_kept_even_if_it_is_not_ours(tmp_path):
    options = {"save_top_k": 0, "save_last": True}
    plain = make_trainer(
        tmp_path, callbacks=[saver(**options)], enable_checkpointing=True, max_steps=4
    )
    plain.fit(Module(), make_loader())
    trainer = make_trainer(tmp_path, None, saver(**options))
    error = stop(trainer, Module(from_step(4)), ckpt_path="saved/last.ckpt")
    assert step_of(named_checkpoint(error)) == 4


def test_validating_an_old_checkpoint_does_not_turn_the_counts_back(tmp_path):
    trainer = make_trainer(tmp_path, None, saver(save_top_k=-1), max_steps=8)
    trainer.fit(Module(shown={5: NAN}), make_loader())
    trainer.validate(Module(), make_loader(size=4), ckpt_path="saved/step=2.ckpt", verbose=False)
    assert trainer.logger.experiment.counts()["training_step/loss"].nan == 1


def test_a_state_loaded_in_the_middle_of_a_run_does_not_go_stale(tmp_path):
    class RollingBack(Module):
        def on_train_batch_start(self, *_):
            if self.global_step == 2:  # as a learning rate finder does
                callback.load_state_dict(callback.state_dict())

    trainer = make_trainer(tmp_path, max_steps=8)
    [callback] = trainer.callbacks
    trainer.fit(RollingBack(shown={5: NAN}), make_loader())
    assert callback.state_dict()["writer"]["counts"]["training_step/loss"]["nan"] == 1


class Restored(HealthCallback):
    def __init__(self, state, **options):
        super().__init__(**options)
        self.state = state

    def on_fit_start(self, *_):
        self.load_state_dict(self.state)


def test_the_first_stored_format_still_loads(tmp_path):
    callback = Restored(load_json(FIXTURES / "callback-state-1.json"))
    with pytest.raises(NonFiniteLossError, match=r"5 times in a row(.|\n)*\[20, 21, 22, 23\]"):
        make_trainer(tmp_path, callbacks=[callback], max_steps=2).fit(
            Module(from_step(0)), make_loader()
        )


def test_the_second_stored_format_brings_back_the_guards_counts(tmp_path):
    callback = Restored(load_json(FIXTURES / "callback-state-2.json"), rollback=True)
    make_trainer(tmp_path, callbacks=[callback], max_steps=2).fit(Module(), make_loader(bad=[0]))
    assert read_scalars(tmp_path / "lightning_logs/version_0")["guard/skipped"][-1][1] == 3 + 1


def test_the_checkpoint_from_before_a_rewards_collapse_outlives_rotation(tmp_path):
    class Agent(Module):
        def on_train_batch_start(self, *_):
            step = self.global_step
            self.log("reward", min(step / 200, 1.0) if step < 300 else 0.1 + step % 7 / 100)

    alerts = []
    trainer = make_trainer(
        tmp_path,
        Watchdog(alerts=alerts.append),
        saver(tmp_path / "saved", every_n_train_steps=50),
        max_steps=500,
    )
    trainer.fit(Agent(), make_loader())
    (alert,) = (alert for alert in alerts if alert.kind == "collapse")
    kept = sorted(int(path.stem.split("=")[1]) for path in (tmp_path / "saved").iterdir())
    assert 200 <= kept[0] <= 300
    assert (len(kept), f"step={kept[0]}.ckpt" in alert.message) == (2, True)


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="version, 3, needs a newer trainhealth"):
        make_trainer(tmp_path, callbacks=[Restored({"version": 3})]).fit(Module(), make_loader())
