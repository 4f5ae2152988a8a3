import math
import shutil
from pathlib import Path

import numpy as np
import orjson
import pytest
import torch
from safetensors.torch import load_file

from support.stops import named_checkpoint, named_indices, names_in
from support.trainer_toys import NAN, from_step, health_of, make_trainer
from trainhealth import NonFiniteLossError, Watchdog

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROTATING = {"save_steps": 2, "save_total_limit": 1}
KEEPING_THE_BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


def stop(trainer, **options):
    with pytest.raises(NonFiniteLossError) as caught:
        trainer.train(**options)
    return caught.value


def is_finite(checkpoint):
    return all(it.isfinite().all() for it in load_file(checkpoint / "model.safetensors").values())


def strict_state(folder):
    return orjson.loads((folder / "trainer_state.json").read_bytes())


@pytest.mark.parametrize("options", [{}, {"save_total_limit": 2}, KEEPING_THE_BEST])
def test_the_checkpoint_from_before_the_trouble_survives_rotation(tmp_path, options):
    trainer = make_trainer(tmp_path, Watchdog(7), factors=from_step(5), **{**ROTATING, **options})
    path = named_checkpoint(stop(trainer))
    assert path == tmp_path / "checkpoint-4"
    assert is_finite(path)
    assert not is_finite(tmp_path / "checkpoint-10")
    assert not names_in(tmp_path, "*-2") + names_in(tmp_path, "*-6") + names_in(tmp_path, "kept*")


def test_a_loss_that_a_gpu_has_yet_to_deliver_protects_it_too(tmp_path, device):
    error = stop(make_trainer(tmp_path, shown=from_step(4), **ROTATING))
    assert is_finite(tmp_path / "checkpoint-2")
    assert named_checkpoint(error) == tmp_path / "checkpoint-2"


@pytest.mark.parametrize("shown", [{}, {3: NAN, 4: NAN}])
def test_rotation_ends_as_usual_if_the_run_is_healthy_or_recovers(tmp_path, shown):
    make_trainer(tmp_path, shown=shown, max_steps=6, **ROTATING).train()
    assert names_in(tmp_path, "*checkpoint*") == ["checkpoint-6"]


def test_a_save_that_fails_leaves_it_under_its_name(tmp_path):
    trainer = make_trainer(tmp_path, factors=from_step(3), **ROTATING)
    (tmp_path / "checkpoint-4" / "trainer_state.json").mkdir(parents=True)
    trainer.args.save_total_limit = 2
    with pytest.raises(OSError, match="trainer_state"):
        trainer.train()
    assert is_finite(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("restore_callbacks", [False, True])
def test_the_same_trainer_resumes_from_the_named_checkpoint(tmp_path, restore_callbacks):
    watchdog = Watchdog(3)
    trainer = make_trainer(
        tmp_path,
        watchdog,
        factors=from_step(5),
        shown={2: NAN},
        max_steps=8,
        save_steps=2,
        restore_callback_states_from_checkpoint=restore_callbacks,
    )
    path = named_checkpoint(stop(trainer))
    trainer.factors.clear()
    assert trainer.train(resume_from_checkpoint=str(path)).global_step == 8
    assert is_finite(tmp_path / "checkpoint-8")
    assert health_of(trainer).watchdog is watchdog
    assert health_of(trainer).writer.counts()["train/loss"].nan == 1


def test_the_checkpoints_of_the_dead_branch_are_the_first_to_go(tmp_path):
    options = {"save_steps": 2, "save_total_limit": 2}
    path = named_checkpoint(stop(make_trainer(tmp_path, factors=from_step(3), **options)))
    make_trainer(tmp_path, max_steps=3, **options).train(str(path))
    assert names_in(tmp_path, "checkpoint-*") == ["checkpoint-2", "checkpoint-3"]


def test_a_streak_goes_on_after_a_resume(tmp_path):
    first = make_trainer(tmp_path, factors=from_step(3), max_steps=4, **ROTATING)
    first.train()
    trainer = make_trainer(tmp_path, **ROTATING)
    error = stop(trainer, resume_from_checkpoint=True)
    assert (error.first_step, error.step) == (3, 7)
    assert named_checkpoint(error) == tmp_path / "checkpoint-2"
    assert is_finite(tmp_path / "checkpoint-2")
    assert named_indices(error) == [first.seen[2]]
    assert health_of(trainer).writer.counts()["train/loss"].nan == 5


def test_the_checkpoint_that_was_resumed_from_is_kept_even_if_it_is_not_ours(tmp_path):
    make_trainer(tmp_path, callbacks=[], max_steps=2, **ROTATING).train()
    error = stop(
        make_trainer(tmp_path, factors=from_step(3), **ROTATING), resume_from_checkpoint=True
    )
    assert is_finite(named_checkpoint(error))


def test_the_state_is_strict_json_whatever_the_metrics(tmp_path):
    metrics = {"a": torch.tensor(0.5), "b": np.float32(NAN), "c": np.arange(2), "d": math.inf}
    trainer = make_trainer(
        tmp_path,
        max_steps=2,
        save_steps=2,
        trainer_options={"compute_metrics": lambda _: dict(metrics)},
        **{**KEEPING_THE_BEST, "metric_for_best_model": "a"},
    )
    trainer.train()
    trainer.log({"e": torch.ones(2, requires_grad=True) * 2})
    trainer.save_state()
    state = strict_state(tmp_path / "checkpoint-2")
    assert [state["log_history"][0][f"eval_{key}"] for key in "abcd"] == [
        0.5,
        "NaN",
        [0, 1],
        "Infinity",
    ]
    assert state["best_metric"] == 0.5
    assert strict_state(tmp_path)["log_history"][-1]["e"] == [2, 2]


@pytest.mark.parametrize("with_callback", [True, False])
def test_a_best_metric_that_is_not_finite_resumes(tmp_path, with_callback):
    first = make_trainer(tmp_path, max_steps=2, save_steps=2, **KEEPING_THE_BEST)
    first.eval_factor = NAN
    first.train()
    assert first.state.best_metric == math.inf
    assert strict_state(tmp_path / "checkpoint-2")["best_metric"] is None

    callbacks = None if with_callback else []
    trainer = make_trainer(
        tmp_path, callbacks=callbacks, max_steps=4, save_steps=2, **KEEPING_THE_BEST
    )
    trainer.train(resume_from_checkpoint=True)
    assert math.isfinite(trainer.state.best_metric)
    assert str(trainer.state.log_history[0]["eval_loss"]) == ("nan" if with_callback else "NaN")


def test_the_first_stored_format_still_loads(tmp_path):
    make_trainer(tmp_path, max_steps=4, save_steps=4).train()
    shutil.copy(
        FIXTURES / "trainer-checkpoint-1.json", tmp_path / "checkpoint-4" / "trainhealth.json"
    )
    trainer = make_trainer(tmp_path, factors=from_step(5))
    assert stop(trainer, resume_from_checkpoint=True).first_step == 3
    assert trainer.state.best_metric == math.inf
