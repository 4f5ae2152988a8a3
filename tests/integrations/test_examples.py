import runpy

import lightning
import pytest
import torch

from support.events import read_scalars
from support.processes import ROOT, run_python
from trainhealth import SummaryWriter, Watchdog


@pytest.fixture
def run(capsys):
    def run(name):
        runpy.run_path(str(ROOT / "examples" / f"with_{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_lightning_stops_scans_and_resumes(run):
    output = run("lightning")
    assert "epoch=0-step=16.ckpt', the last checkpoint" in output
    assert "Resuming without {300}" in output
    # Lightning 2.2 trains one batch more after a resume in mid-epoch.
    assert f"Finished at step {32 + lightning.__version__.startswith('2.2.')}" in output


def test_the_trainer_stops_resumes_and_skips_the_sample(run):
    output = run("trainer")
    assert "checkpoint-10', the last checkpoint" in output
    assert "Skipped the step of [('line 18',)]" in output
    assert "Finished at step 20" in output


def test_accelerate_stops_and_has_saved_the_counts(run):
    assert "NaN for 5 steps in a row (18 to 22)" in run("accelerate")
    assert read_scalars("runs/accelerate")["nonfinite/loss/nan"][-1] == (22, 5)
    writer = SummaryWriter(write_to_disk=False)
    writer.load_state_dict(torch.load("checkpoints/16/custom_checkpoint_0.pkl"))
    assert writer.counts()["loss"].total == 17


def test_ignite_stops_and_has_saved_the_counts(run):
    assert "NaN for 5 steps in a row (19 to 23)" in run("ignite")
    assert read_scalars("runs/ignite")["nonfinite/loss/nan"][-1] == (23, 5)
    writer = SummaryWriter(write_to_disk=False, watchdog=Watchdog())
    writer.load_state_dict(torch.load("checkpoints/checkpoint_16.pt")["writer"])
    assert writer.counts()["loss"].total == 16


def test_a_killed_job_resumes_with_its_counts(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launch, ROOT / "examples" / "preemptible.py", tmp_path]
    assert run_python(*command, "--kill-at=90", check=False).returncode == 1
    assert run_python(*command).stdout == "Began at step 80. Skipped in all attempts: 1.\n"
