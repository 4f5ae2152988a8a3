"""What earlier releases stored: their pickles load whole, and their `report --json` keys stay."""

import json
import math
import pickle
import re

import fsspec
import pytest
import torch

import trainhealth
from support import lightning_toys, trainer_toys
from support.processes import ROOT, run_code, run_python
from trainhealth import (
    Alert,
    Counts,
    DivergenceError,
    NonFiniteLossError,
    TrainingHealthError,
    Webhook,
    load_json,
)

FIXTURES = ROOT / "tests/fixtures"


def load(name, generation=1):
    return pickle.loads((FIXTURES / f"pickles-{generation}" / f"{name}.pkl").read_bytes())


def assert_stops_at_the_third(watchdog, tag, step):
    """The watchdog has a patience of 3, and was pickled after two NaNs."""
    with pytest.raises(NonFiniteLossError) as caught:
        watchdog.update(math.nan, step, tag)
    assert (caught.value.first_step, caught.value.count) == (step - 2, 3)


def test_counts_and_alerts():
    assert load("counts") == Counts(total=9, nan=2, posinf=1, first_step=3, last_step=7)
    message = "'loss' spiked at step 40."
    assert load("alert") == Alert("spike", "loss", 40, message, run="runs/a", host="node-7")


def test_a_webhook():
    webhook = load("webhook")
    assert isinstance(webhook, Webhook)
    assert repr(webhook) == "Webhook(<secret>, format='slack')"


@pytest.mark.parametrize("generation", [1, 2])
def test_a_watchdog(logged, generation):
    assert_stops_at_the_third(load("watchdog", generation), "loss", 32)
    assert any("Run 'runs/a'" in line for line in logged())


def test_a_watchdog_whose_sink_is_a_writer():
    watchdog = load("watchdog-with-writer")
    watchdog.update(math.nan, 1)
    assert_stops_at_the_third(watchdog, "loss", 2)


@pytest.mark.parametrize("generation", [1, 2])
def test_a_finding(generation):
    finding = load("finding", generation)
    assert (finding.verdict, finding.samples, finding.batch) == ("sample", (17,), (4, 17))
    assert (finding.module, finding.op, finding.positions) == ("encoder.0", "aten.log", ((2, 1),))
    assert str(finding).splitlines() == [
        "Non-finite loss at step 12 (rank 1): log of 0",
        "It began in 'encoder.0'.",
        "Sample 17 (clips/17.wav) causes it. The others pass.",
        "Saved for replay: runs/a/findings/step-12.pt",
    ]


def test_errors():
    plain, nonfinite, diverged = errors = load("errors")
    assert list(map(type, errors)) == [TrainingHealthError, NonFiniteLossError, DivergenceError]
    assert str(plain) == "The ranks are out of step."
    assert (nonfinite.tag, nonfinite.first_step, nonfinite.count) == ("loss", 30, 3)
    assert (diverged.first_step, diverged.step) == (60, 66)


def test_a_writer():
    with load("writer") as writer:
        assert (writer.log_dir, writer.flush_secs) == ("memory://runs/a", 7)
        assert writer.counts()["loss"] == Counts(total=4, nan=2, first_step=2, last_step=3)
        assert writer.history("loss")[:2] == [(0, 2.0), (1, 1.5)]
        with pytest.raises(ValueError, match="Cannot log"):  # it is strict
            writer.add_scalar("other", None)
        writer.add_embedding(torch.eye(3), global_step=2)
        with pytest.raises(NonFiniteLossError, match="3 steps in a row"):
            writer.add_scalar("loss", math.nan, 4)
    files = fsspec.filesystem("memory")
    assert files.glob("/runs/a/*tfevents*.x")
    assert files.read_text("/runs/a/projector_config.pbtxt").count("tensor_name") == 2


@pytest.mark.parametrize("name", ["writer", "writer-subclass"])
def test_a_writer_of_the_second_release(name):
    with load(name, 2) as writer:
        assert writer.history("loss")[:2] == [(0, 2.0), (1, 1.5)]
        with pytest.raises(NonFiniteLossError, match="3 steps in a row"):
            writer.add_scalar("loss", math.nan, 4)
        assert writer.counts()["loss"] == Counts(total=5, nan=3, first_step=2, last_step=4)


def test_rollbacks_settings_and_the_logger_of_the_second_release():
    assert load("rollback", 2) == trainhealth.Rollback(every=7, attempts=2, lr_factor=0.25)
    assert load("lightning-logger", 2).experiment.counts()["train_loss"].nan == 1


def test_the_lightning_callback_and_logger(tmp_path):
    callback, logger = load("lightning-callback"), load("lightning-logger")
    assert logger.experiment.counts()["train_loss"].nan == 2
    assert_stops_at_the_third(callback.watchdog, "training_step/loss", 6)
    trainer = lightning_toys.make_trainer(tmp_path, callbacks=[callback], logger=logger)
    module = lightning_toys.Module(shown=lightning_toys.from_step(8))
    with pytest.raises(NonFiniteLossError, match="8 to 10"):
        trainer.fit(module, lightning_toys.make_loader())


@pytest.mark.parametrize(
    ("name", "log_dir"),
    [("trainer-callback", "memory://runs/d"), ("trainer-callback-unused", "memory://runs/c")],
)
def test_the_trainer_callback_trains_again(tmp_path, name, log_dir):
    callback = load(name)
    shown = trainer_toys.from_step(8)
    trainer = trainer_toys.make_trainer(tmp_path, shown=shown, callbacks=[callback])
    with pytest.raises(NonFiniteLossError, match="8 to 10"):
        trainer.train()
    assert callback.writer.log_dir == log_dir
    assert callback.writer.history("train/loss")


def test_the_trainer_callback_keeps_its_counts():
    callback = load("trainer-callback")
    assert callback.writer.counts()["train/loss"].nan == 2
    assert_stops_at_the_third(callback.watchdog, "train/loss", 7)


@pytest.mark.parametrize("name", ["lightning-callback", "trainer-callback"])
def test_a_callback_pickles_again_under_public_names_only(name):
    callback = load(name)
    callback.added_by_a_subclass = 7
    pickled = pickle.dumps(callback)
    assert not re.findall(rb"trainhealth[.\w]*\._\w+", pickled)
    copy = pickle.loads(pickled)
    assert copy.added_by_a_subclass == 7
    assert copy.watchdog.state_dict() == callback.watchdog.state_dict()


def test_callbacks_that_were_pickled_as_settings_and_state(tmp_path):
    callback = load("lightning-callback", 2)
    assert_stops_at_the_third(callback.watchdog, "training_step/loss", 6)
    callback = load("trainer-callback", 2)
    assert_stops_at_the_third(callback.watchdog, "train/loss", 6)
    trainer_toys.make_trainer(tmp_path, factors={2: math.nan}, callbacks=[callback]).train()
    assert (callback.writer.log_dir, len(callback.findings)) == ("memory://runs/e", 1)


def test_a_guards_state():
    model, watchdog = torch.nn.Linear(1, 1), trainhealth.Watchdog(3)
    guard = trainhealth.protect(model, torch.optim.SGD(model.parameters()), watchdog=watchdog)
    guard.load_state_dict(load_json(FIXTURES / "guard-state-1.json"))
    assert (guard.skipped, guard.state_dict()["step"]) == (2, 22)
    assert_stops_at_the_third(watchdog, "guard/loss", 22)


def test_a_guards_state_of_version_2_with_rollbacks_and_bad_data():
    model = torch.nn.Linear(1, 1)
    guard = trainhealth.protect(model, torch.optim.SGD(model.parameters()), rollback=True)
    stored = load_json(FIXTURES / "guard-state-2.json")
    guard.load_state_dict(stored)
    assert (guard.skipped, guard.rollbacks, guard.metrics()["guard/rate_factor"]) == (13, 2, 0.5)
    assert guard.state_dict()["counts"]["bad_data"] == [90, 91, 92]


def test_the_trainers_state(tmp_path):
    state = load("trainer-state")
    state.log_history.append({"loss": math.nan})
    state.save_to_json(tmp_path / "state.json")
    assert load_json(tmp_path / "state.json")["global_step"] == 6


def test_a_pickle_loads_in_a_process_that_has_imported_nothing():
    path = FIXTURES / "pickles-1/writer.pkl"
    program = f"import pickle; print(type(pickle.load(open({str(path)!r}, 'rb'))))"
    assert run_code(program).stdout == f"{trainhealth.SummaryWriter}\n"


def key_types(value, path=""):
    if isinstance(value, dict):
        return {pair for key, it in value.items() for pair in key_types(it, f"{path}.{key}")}
    if isinstance(value, list):
        return {pair for it in value for pair in key_types(it, f"{path}[]")}
    return set() if value is None else {(path, type(value))}


def test_report_keeps_every_key_of_its_json():
    released = json.loads((FIXTURES / "report-1.json").read_text())
    command = ("-m", "trainhealth", "report", "--json", "events-1", "writer-metadata-1.json")
    now = json.loads(run_python(*command, cwd=FIXTURES, check=False).stdout)
    assert now["version"] == released["version"]
    assert key_types(now) >= key_types(released)
