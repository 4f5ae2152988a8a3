import dataclasses
import json
import math
from argparse import Namespace

import pytest
import torch

from support.events import read_scalars
from support.processes import ROOT
from trainhealth import Counts, NonFiniteLossError, SummaryWriter, Watchdog, load_json, save_json

FIXTURES = ROOT / "tests/fixtures"
COUNTS = {"loss": Counts(3, 0, 1, 1, 0, 0, 1, 2), "acc": Counts(1)}
HISTORY = [(0, 2.5), (1, math.inf), (2, -math.inf)]


def dying_run(directory):
    writer = SummaryWriter(directory, history="LOSS", watchdog=Watchdog(patience=3))
    for step, value in HISTORY:
        writer.add_scalar("loss", value, step)
    writer.add_scalar("acc", 0.5, 2)
    return writer


def assert_resumes(state, directory):
    with SummaryWriter(directory, history="loss", watchdog=Watchdog(patience=3)) as writer:
        writer.add_scalar("loss", 9.0, 0)
        writer.load_state_dict(state)
        assert (writer.counts(), writer.history("loss")) == (COUNTS, HISTORY)
        with pytest.raises(NonFiniteLossError, match=r"2\.5 at step 0"):
            writer.add_scalar("loss", math.inf, 3)
        assert writer.history("loss") == [*HISTORY, (3, math.inf)]
    assert read_scalars(directory)["nonfinite/loss/posinf"] == [(3, 2)]


def test_only_the_tags_asked_for_have_a_history(tmp_path):
    with dying_run(tmp_path) as writer:
        assert (writer.history("loss"), writer.history("acc")) == (HISTORY, [])


@pytest.mark.parametrize(
    ("save", "load"),
    [(save_json, load_json), (torch.save, lambda path: torch.load(path, weights_only=True))],
)
def test_the_state_survives_a_checkpoint(tmp_path, save, load):
    with dying_run(tmp_path / "a") as writer:
        save(writer.state_dict(), tmp_path / "state")
    assert_resumes(load(tmp_path / "state"), tmp_path / "b")


def test_a_version_1_state_opens(tmp_path):
    assert_resumes(load_json(FIXTURES / "writer-state-1.json"), tmp_path)


def test_version_1_metadata_opens(writer):
    writer.load_state_dict(load_json(FIXTURES / "writer-metadata-1.json")["trainhealth"])
    assert (writer.counts(), writer.history("loss")) == (COUNTS, HISTORY)


def test_version_1_events_open():
    assert read_scalars(FIXTURES / "events-1") == {
        "loss": [(0, 2.5)],
        "nonfinite/loss/posinf": [(1, 1)],
        "nonfinite/loss/neginf": [(2, 1)],
        "acc": [(2, 0.5)],
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {**state, "version": 2}, "newer trainhealth"),
        (lambda state: {"model": state}, "no key 'version'"),
        (lambda state: {**state, "histories": {"x": {"steps": [1], "values": []}}}, "more steps"),
        (lambda state: {**state, "counts": {}, "watchdog": {"version": 99}}, "99"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(tmp_path, change, cause):
    with dying_run(tmp_path) as writer:
        with pytest.raises(ValueError, match=cause):
            writer.load_state_dict(change(writer.state_dict()))
        assert writer.counts() == COUNTS


@dataclasses.dataclass
class Progress:
    best: float


@pytest.mark.parametrize(
    "metadata", [{"best": math.inf}, Progress(math.inf), Namespace(best=math.inf)]
)
def test_metadata_is_strict_json_with_the_users_keys_on_top(tmp_path, metadata):
    with dying_run(tmp_path) as writer:
        writer.save_metadata(tmp_path / "m.json", metadata)
    assert json.loads((tmp_path / "m.json").read_text(), parse_constant=pytest.fail) == {
        "best": "Infinity",
        "trainhealth": {
            "version": 1,
            "counts": {tag: dataclasses.asdict(counts) for tag, counts in COUNTS.items()},
            "histories": {"loss": {"steps": [0, 1, 2], "values": [2.5, "Infinity", "-Infinity"]}},
        },
    }


def test_loaded_metadata_can_be_saved_again_but_a_users_key_is_not_overwritten(writer, tmp_path):
    path = tmp_path / "m.json"
    writer.save_metadata(path)
    writer.add_scalar("x", 1.0)
    writer.save_metadata(path, load_json(path))
    with pytest.raises(ValueError, match="rename"):
        writer.save_metadata(path, {"trainhealth": "mine"})
    assert list(load_json(path)["trainhealth"]["counts"]) == ["x"]
