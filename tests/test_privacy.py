"""Files that hold training data, weights or copies of logs reach nobody who is not meant to."""

import os
import stat
from unittest import mock

import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects

from support import trainer_toys
from support.cli import cli, scalars, write_events
from support.plain_loops import BAD, GOOD, Loop
from trainhealth import Finding, Rollback, SummaryWriter
from trainhealth.integrations.huggingface import HealthCallback


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("log_dir", [None, "out", "out/logs", "elsewhere"])
def test_push_to_hub_uploads_no_saved_batch(tmp_path, log_dir):
    output, hub = tmp_path / "out", mock.MagicMock()
    callback = HealthCallback(protect=True, log_dir=log_dir and tmp_path / log_dir)
    trainer = trainer_toys.make_trainer(output, bad=[9], callbacks=[callback], max_steps=16)
    trainer.train()
    trainer.hub_model_id, trainer.create_model_card = "me/model", mock.MagicMock()
    client = {"hf_api": lambda: hub, "upload_folder": hub.upload_folder}  # transformers 5, and 4
    with mock.patch.multiple(transformers.trainer, create=True, **client):
        trainer.push_to_hub()

    files = [it.relative_to(output).as_posix() for it in output.rglob("*")]
    ignored = hub.upload_folder.call_args.kwargs["ignore_patterns"]
    uploaded = list(filter_repo_objects(files, ignore_patterns=ignored))
    assert "model.safetensors" in uploaded
    assert not [name for name in uploaded if name.endswith(".pt")]
    (finding,) = callback.findings
    assert Finding.load(finding.path).samples == (9,)
    assert finding.path.startswith(f"{tmp_path}/elsewhere/findings/") == (log_dir == "elsewhere")


def test_findings_and_snapshots_are_their_owners_alone(tmp_path):
    loop = Loop()
    with SummaryWriter(tmp_path / "logs") as writer:
        loop.protect(writer=writer, rollback=Rollback(directory=tmp_path / "snapshots"))
        loop.train([GOOD, BAD])
    for folder in ("logs", "snapshots"):
        assert {mode_of(it) for it in (tmp_path / folder).rglob("*.pt")} == {0o600}


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o644, 0o750, 0o640), (0o444, 0o700, 0o600)],
)
def test_a_repaired_copy_is_no_more_readable_than_its_source(
    tmp_path, file_mode, folder_mode, expected
):
    run = tmp_path / "logs/run"
    write_events(run, scalars([1.0]))
    (run / "metrics.json").write_text('{"loss": NaN}')
    for path in run.iterdir():
        path.chmod(file_mode)
    run.chmod(folder_mode)
    (tmp_path / "out/run").mkdir(parents=True)
    (tmp_path / "out/run/metrics.json").write_text("an older copy that all can read")

    assert cli("repair", tmp_path / "logs", "-o", tmp_path / "out", "--force").status == 0
    assert [mode_of(it) for it in (tmp_path / "out/run").iterdir()] == [expected] * 2
