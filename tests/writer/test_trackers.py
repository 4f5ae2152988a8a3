"""Trackers patch torch's classes. Each fixture patches them in the way that a real client does."""

import math
import threading

import pytest
import torch
from torch.utils.tensorboard import writer as torch_writer

from support.events import event_files, read_scalars
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog


def before(monkeypatch, owner, name, hook):
    original = getattr(owner, name)

    def patched(self, *args, **kwargs):
        hook(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, patched)


@pytest.fixture(params=["subclass", "in place"])
def directories(request, monkeypatch):
    """W&B learns each directory from the constructor of `EventFileWriter`."""
    found = []
    if request.param == "subclass":
        subclass = type("Synced", (torch_writer.EventFileWriter,), {})
        monkeypatch.setattr(torch_writer, "EventFileWriter", subclass)
    note = lambda self, logdir, *_: found.append(logdir)  # noqa: E731
    before(monkeypatch, torch_writer.EventFileWriter, "__init__", note)
    return found


def track_events(monkeypatch):
    """ClearML and MLflow take the event, the step beside it, and the file writer's directory."""
    seen = []

    def note(self, event, step=None, walltime=None):
        seen.extend(
            (self.get_logdir(), value.tag, step, value.simple_value)
            for value in event.summary.value
        )

    before(monkeypatch, torch_writer.FileWriter, "add_event", note)
    return seen


def program(kind, directory):
    with kind(str(directory)) as writer:
        writer.add_scalar("loss", 0.5, 1)
        writer.add_scalars("acc", {"a": 1.0, "b": 2.0}, 2)
        writer.add_histogram("h", torch.arange(4.0), 3)
        writer.add_text("note", "hello", 4)
        writer.add_image("image", torch.ones(3, 2, 2), 5)
        writer.add_hparams({"lr": 0.1}, {"best": 0.25}, run_name="hp")
        writer.file_writer.add_summary(torch_writer.scalar("raw", 3.0), 6)


def test_a_tracker_that_reads_files_learns_each_directory_and_finds_one_file(directories, tmp_path):
    program(torch_writer.SummaryWriter, tmp_path / "theirs")
    theirs = [path.replace("theirs", "ours") for path in directories]
    directories.clear()
    threads = threading.active_count()
    program(SummaryWriter, tmp_path / "ours")
    assert directories == theirs
    assert [len(event_files(path)) for path in directories] == [1] * 4
    assert threading.active_count() <= threads


def test_a_writer_announces_itself_when_it_opens_and_when_it_opens_again(directories, tmp_path):
    SummaryWriter(tmp_path / "unwritten", write_to_disk=False).add_scalar("x", 1.0)
    writer = SummaryWriter(tmp_path)
    assert directories == [str(tmp_path)]
    writer.close()
    writer.add_scalar("x", 1.0)
    writer.close()
    assert directories == [str(tmp_path)] * 2


def test_a_tracker_gets_the_events_that_torchs_writer_gives_it(monkeypatch, tmp_path):
    seen = track_events(monkeypatch)
    program(torch_writer.SummaryWriter, tmp_path / "theirs")
    theirs = [(run.replace("theirs", "ours"), tag, at or 0, x) for run, tag, at, x in seen]
    seen.clear()
    program(SummaryWriter, tmp_path / "ours")
    assert seen == theirs
    assert len(seen) == 11


def test_a_late_tracker_gets_counters_and_alerts_but_no_nan_and_no_journal(monkeypatch, tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog(patience=1)) as writer:
        writer.add_scalar("early", 1.0, 0)
        seen = track_events(monkeypatch)
        writer.add_scalar("loss", 2.0, 1)
        with pytest.raises(NonFiniteLossError):
            writer.file_writer.add_summary(torch_writer.scalar("loss", math.nan), 2)
        assert [call[1:] for call in seen] == [
            ("loss", 1, 2.0),
            ("nonfinite/loss/nan", 2, 1.0),
            ("alerts/stopped/text_summary", 2, 0.0),
        ]


def test_a_gpu_value_reaches_a_tracker_within_the_call(monkeypatch, tmp_path, device):
    threads = []
    note = lambda *_: threads.append(threading.current_thread())  # noqa: E731
    before(monkeypatch, torch_writer.FileWriter, "add_summary", note)
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", torch.tensor(1.0), 0)
        assert threads == [threading.current_thread()]


def test_a_tracker_that_reads_files_makes_nothing_wait_for_the_gpu(directories, tmp_path, device):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", torch.tensor(1.0), 0)
        assert device.waits == 0


def test_patches_on_the_methods_of_torchs_writer_are_called(monkeypatch, tmp_path):
    calls = []
    for name in ("add_scalar", "add_hparams"):
        before(
            monkeypatch, torch_writer.SummaryWriter, name, lambda _, *args: calls.append(args[:3])
        )
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", torch.tensor(0.5), 7)
        writer.add_hparams({"lr": 0.1}, {"best": torch.tensor(1.0), "bad": None}, run_name="hp")
    assert calls[:2] == [("loss", 0.5, 7), ({"lr": 0.1}, {"best": 1.0}, None)]
    assert read_scalars(tmp_path / "hp") == {"best": [(0, 1.0)]}


def test_a_tracker_that_fails_costs_one_warning_and_no_event(monkeypatch, tmp_path, logged):
    before(monkeypatch, torch_writer.FileWriter, "add_event", lambda *_: 1 / 0)
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("x", 1.0, step)
    assert len(read_scalars(tmp_path)["x"]) == 3
    (warning,) = logged()
    assert "ZeroDivisionError" in warning
