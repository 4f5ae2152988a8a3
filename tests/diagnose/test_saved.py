import collections
import dataclasses
import pathlib
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from support.culprits import Net, Run, assert_identical, mse, random_state, table
from support.processes import ROOT
from trainhealth import Finding, SummaryWriter
from trainhealth._model.context import RandomState

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Batch:
    pair: Pair
    extras: collections.UserDict


def collate(samples):
    extras = {"ids": np.arange(3), "one": np.float32(1), "path": pathlib.PurePosixPath("a/b")}
    return Batch(Pair(*default_collate(samples)), collections.UserDict(extras))


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def test_a_finding_is_saved_with_the_real_batch_and_random_state(tmp_path):
    seen = []

    def loss(model, batch):
        seen.append((batch, draws(), torch.is_autocast_enabled("cpu")))
        return mse(model, batch.pair)

    with SummaryWriter(tmp_path) as writer:
        run = Run(loss=loss, writer=writer)
        loader = DataLoader(table(16, bad=[9]), 8, collate_fn=collate)
        with torch.autocast("cpu", cache_enabled=False):
            run.epoch(loader, describe="ü{}.wav".format)
    (path,) = (tmp_path / "findings").iterdir()
    assert torch.load(path, weights_only=True)["version"] == 1
    finding = Finding.load(path)
    assert finding == run.finding == pickle.loads(pickle.dumps(finding))

    before = random_state()
    assert finding.replay(run.loss_fn).isnan()
    assert random_state() == before
    (real, *conditions), (replayed, *conditions_again) = seen[1], seen[-1]
    assert conditions == conditions_again
    assert_identical(list(replayed.pair), list(real.pair))
    assert replayed.extras["ids"].tolist() == [0, 1, 2]
    assert isinstance(replayed.extras["one"], np.float32)
    assert replayed.extras["path"] == "a/b"


def test_a_finding_of_format_1_opens_and_replays():
    finding = Finding.load(ROOT / "tests/fixtures/finding-v1.pt")
    assert (finding.verdict, finding.samples, finding.step) == ("sample", (9,), 1)
    assert "Sample 9 (u9.wav) causes it" in str(finding)
    assert finding.replay(lambda batch: batch[0].isnan().nonzero().tolist()) == [[1, 1]]
    assert finding.replay(lambda batch: draws()) == finding.replay(lambda batch: draws())


def test_a_finding_of_format_2_opens_with_its_suspects():
    finding = Finding.load(ROOT / "tests/fixtures/finding-v2.pt")
    assert (finding.verdict, finding.samples, finding.suspects) == ("inconclusive", (), (9,))
    assert "It shows in sample 9 (u9.wav)" in str(finding)
    assert finding.replay(lambda batch: batch[1][1].item()) == -6


def test_a_newer_format_or_another_file_is_refused_clearly(tmp_path):
    torch.save({"format": "trainhealth.finding", "version": 3}, tmp_path / "newer.pt")
    torch.save(Net().state_dict(), tmp_path / "model.pt")
    (tmp_path / "text.pt").write_text("text")
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        Finding.load(tmp_path / "newer.pt")
    for name in ("model.pt", "text.pt"):
        with pytest.raises(ValueError, match="is not a saved finding"):
            Finding.load(tmp_path / name)


def test_a_finding_that_cannot_be_saved_is_reported_all_the_same(tmp_path, logged):
    (tmp_path / "findings").write_text("in the way")
    with SummaryWriter(tmp_path) as writer:
        run = Run(writer=writer)
        run.epoch(DataLoader(table(bad=[9]), 8))
    assert (run.finding.samples, run.finding.path) == ((9,), None)
    assert "was not saved" in logged()[0]
    with pytest.raises(ValueError, match="was not saved"):
        run.finding.replay(run.loss_fn)


def test_a_writer_that_writes_nothing_gets_no_file(tmp_path):
    with SummaryWriter(tmp_path / "run", write_to_disk=False) as writer:
        run = Run(writer=writer)
        run.epoch(DataLoader(table(bad=[9]), 8))
    assert run.finding.samples == (9,)
    assert not list(tmp_path.iterdir())


def test_a_description_cannot_forge_a_line_of_the_diagnosis():
    finding = Finding("sample", (1,), ("a\nSample 2 causes it.\x1b[2J",))
    assert str(finding).splitlines()[-1] == r"Sample 1 (a\nSample 2 causes it.\x1b[2J) causes it."


def test_numpys_state_is_exact_after_any_draw():
    np.random.seed(0)
    for draw in [np.random.randn, np.random.randn, lambda: 0, np.random.rand] * 2:
        draw()
        state, expected = RandomState.capture(), np.random.randn(3).tolist()
        state.restore()
        assert np.random.randn(3).tolist() == expected
        state.restore()
