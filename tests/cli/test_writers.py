"""What real writers leave behind: ours, torch's and tensorboardX's."""

import contextlib

import numpy as np
import pytest
import tensorboardX
from torch.utils import tensorboard

import trainhealth
from support.cli import DEAD, INF, NAN, cli, gist, only_run

WRITERS = {
    "ours": trainhealth.SummaryWriter,
    "ours with marks": lambda path: trainhealth.SummaryWriter(path, nonfinite="mark"),
    "torch": tensorboard.SummaryWriter,
    "tensorboardX": tensorboardX.SummaryWriter,
}
every_writer = pytest.mark.parametrize("make", WRITERS.values(), ids=WRITERS)


def log(writer, values, start=0):
    for step, value in enumerate(values, start):
        writer.add_scalar("loss", value, step)


@every_writer
def test_a_dead_run_reads_the_same_from_every_writer(tmp_path, make):
    with make(str(tmp_path)) as writer:
        log(writer, DEAD)
    assert gist(only_run(tmp_path)) == ("dead", 19, [(20, 6)])


@every_writer
def test_scattered_bad_values_of_add_scalars_are_no_streak(tmp_path, make):
    with make(str(tmp_path)) as writer:
        for step in range(20):
            writer.add_scalars("A/x", {"loss": 1.0 if step % 2 else NAN, "acc": 0.5}, step)
    run = only_run(tmp_path)
    assert [it["tag"] for it in run["watched"]] == ["A/x/loss"]
    assert gist(run) == ("healthy", 19, [(0, 10)])


@pytest.mark.parametrize("purge_step", [None, 15, 20, 22])
def test_a_resumed_run_of_ours_is_judged_by_its_new_branch(tmp_path, purge_step):
    values = [*DEAD[:3], NAN, *DEAD[4:]]
    start = purge_step or 15
    with trainhealth.SummaryWriter(tmp_path) as writer:
        log(writer, values[:start])
        state = writer.state_dict()
        log(writer, values[start:], start)
    with trainhealth.SummaryWriter(tmp_path, purge_step=purge_step) as writer:
        writer.load_state_dict(state)
        log(writer, [1.75] * 3, start)
    assert gist(only_run(tmp_path)) == ("healthy", start + 2, [(3, 1 + max(0, start - 20))])


def test_a_run_that_dies_again_at_the_step_of_its_resume_is_dead(tmp_path):
    with trainhealth.SummaryWriter(tmp_path) as writer:
        log(writer, DEAD)
    with trainhealth.SummaryWriter(tmp_path, purge_step=20) as writer:
        log(writer, [NAN] * 5, 20)
    assert gist(only_run(tmp_path)) == ("dead", 19, [(20, 5)])


def test_a_run_that_its_own_watchdog_stopped_is_dead_unless_patience_is_given(tmp_path):
    writer = trainhealth.SummaryWriter(tmp_path, watchdog=trainhealth.Watchdog(patience=2))
    with contextlib.closing(writer), pytest.raises(trainhealth.NonFiniteLossError):
        log(writer, DEAD)
    assert gist(only_run(tmp_path)) == ("dead", 19, [(20, 2)])
    assert only_run(tmp_path, "--patience", 5)["verdict"] == "undecided"


def test_values_that_were_too_large_or_unusable_are_no_streak(tmp_path):
    with trainhealth.SummaryWriter(tmp_path / "run", history="loss") as writer:
        log(writer, [1e39] * 6 + [None] * 6)
        writer.save_metadata(tmp_path / "meta.json")
    for path in ("run", "meta.json"):
        run = only_run(tmp_path / path)
        assert (run["verdict"], run["nonfinite"][0]["kind"]) == ("healthy", "overflow")
    assert "not usable, first at step 6" in only_run(tmp_path / "run")["notes"][-1]


def test_a_histogram_of_ours_counts_once_however_many_elements_were_bad(tmp_path):
    with trainhealth.SummaryWriter(tmp_path) as writer:
        log(writer, DEAD[:20])
        for step in range(20):
            elements = [1.0, NAN, NAN, INF] if step >= 12 else [1.0]
            writer.add_histogram("loss/hist", np.array(elements), step)
    assert gist(only_run(tmp_path)) == ("healthy", 19, [(12, 8)])


@pytest.mark.parametrize(("history", "last_healthy_step"), [("loss", 19), (None, None)])
def test_metadata_and_state_dicts_are_read(tmp_path, history, last_healthy_step):
    with trainhealth.SummaryWriter(tmp_path / "run", history=history) as writer:
        log(writer, DEAD)
        writer.save_metadata(tmp_path / "meta.json", {"step": 25, "best": INF})
        trainhealth.save_json(writer.state_dict(), tmp_path / "state.json")
    for name in ("meta.json", "state.json"):
        assert gist(only_run(tmp_path / name)) == ("dead", last_healthy_step, [(20, 6)])


def test_counts_that_cannot_prove_a_streak_say_so(tmp_path):
    with trainhealth.SummaryWriter(tmp_path / "run") as writer:
        log(writer, [NAN, 1.0] * 9)
        writer.save_metadata(tmp_path / "meta.json")
    assert only_run(tmp_path / "meta.json")["verdict"] == "undecided"


def test_exported_scalars_are_read(tmp_path):
    with tensorboardX.SummaryWriter(str(tmp_path / "run")) as writer:
        for step, value in enumerate(DEAD):
            writer.add_scalars("train", {"loss": value}, step)
        writer.export_scalars_to_json(str(tmp_path / "all.json"))
    assert gist(only_run(tmp_path / "all.json")) == ("dead", 19, [(20, 6)])


@every_writer
def test_a_repaired_run_gets_the_verdict_of_the_original(tmp_path, make):
    with make(str(tmp_path / "in")) as writer:
        log(writer, DEAD)
        for step, value in enumerate(DEAD):
            writer.add_scalars("losses", {"val": value}, step)
    assert cli("repair", tmp_path / "in", "-o", tmp_path / "out").status == 0
    assert gist(only_run(tmp_path / "out")) == ("dead", 19, [(20, 6), (20, 6)])


@pytest.mark.parametrize("tag", ["loss", "accuracy"])
def test_a_run_that_a_guard_stopped_is_dead_until_it_goes_on(tmp_path, tag):
    import torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trainhealth.SummaryWriter(tmp_path, watchdog=trainhealth.Watchdog(patience=1)) as writer:
        guard = trainhealth.Guard(model, optimizer, model, writer=writer, start_step=8)
        writer.add_scalar(tag, 1.0, 7)
        model.weight.data.fill_(NAN)
        guard.loss(torch.ones(1)).backward()
        with pytest.raises(trainhealth.NonFiniteLossError, match="These steps were skipped"):
            guard.step()
        run = only_run(tmp_path)
        assert (run["verdict"], "at step 8" in run["reason"]) == ("dead", True)
        writer.add_scalar("loss", 1.0, 9)
    assert only_run(tmp_path)["verdict"] == "healthy"
