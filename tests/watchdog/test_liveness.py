"""Hangs, slowdowns and crashes, with real threads, processes and ranks."""

import bdb
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import trainhealth
from support.cli import only_run
from support.events import read_texts
from support.processes import ROOT, run_python, wait_for
from support.rollback_toys import Loop
from trainhealth import SummaryWriter, Watchdog
from trainhealth._watchdog.peers import Status, whereabouts
from trainhealth._watchdog.watchdog import core_of

LIMIT = 0.3


class Job:
    def __init__(self, **options):
        self.alerts, self.has_alerted = [], threading.Event()
        sinks = [self.alerts.append, lambda _: self.has_alerted.set()]
        self.watchdog = Watchdog(alerts=sinks, **{"max_silence": LIMIT, **options})
        self.core = core_of(self.watchdog)

    def hang(self):
        assert self.has_alerted.wait(60)

    def is_overdue(self):
        return self.alerts or self.core.liveness._standstill.silence > 3 * LIMIT

    def is_watched(self):
        return self.core.liveness._training is not None


@pytest.fixture
def job():
    job = Job()
    yield job
    job.core.note_end()


def test_a_hang_is_told_once_with_its_place_and_so_is_its_end(job, tmp_path, logged):
    with SummaryWriter(tmp_path, watchdog=job.watchdog) as writer:
        writer.add_scalar("train/loss", 1.0, 410)
        writer.add_scalar("val/loss", 1.0, 2)
        job.hang()
        wait_for(lambda: job.core.liveness._standstill.silence > 3 * LIMIT)
        writer.add_scalar("train/loss", 1.0, 411)
    assert [(alert.kind, alert.step) for alert in job.alerts] == [("hang", 410), ("recovered", 411)]
    line = Job.hang.__code__.co_firstlineno + 1
    assert f"thread is in Event.wait, at test_liveness.py:{line}." in job.alerts[0].message
    assert any("MainThread" in text and "job.hang()" in text for text in logged())
    assert "alerts/hang/text_summary" in read_texts(tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hang_in_a_tracked_loader_names_the_batch(job, tmp_path, workers):
    job.core.dispatcher.sinks.append(lambda _: (tmp_path / "told").touch())

    class Samples(list):
        def __getitem__(self, index):
            if index == 9:
                wait_for((tmp_path / "told").exists)
            return torch.ones(2)

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = trainhealth.protect(model, optimizer, watchdog=job.watchdog)
    for batch in guard.track(DataLoader(Samples(range(12)), 4, num_workers=workers)):
        model(batch).sum().backward()
        optimizer.step()
    assert "waiting for the DataLoader" in job.alerts[0].message
    assert "dataset indices [8, 9, 10, 11]" in job.alerts[0].message


def test_an_endless_loop_is_a_hang_too(job):
    job.watchdog.update(1.0)
    while not job.alerts:
        pass
    assert job.alerts[0].kind == "hang"


def evaluate(job, tmp_path):
    model = torch.nn.TransformerEncoderLayer(8, 2)
    while not job.is_overdue():
        model(torch.ones(4, 8))


def evaluate_on_slow_data(job, tmp_path):
    def load(samples):
        time.sleep(LIMIT / 3)

    for _ in torch.utils.data.DataLoader(range(10**6), collate_fn=load):
        if job.is_overdue():
            break


def save_slowly(job, tmp_path):
    with open(tmp_path / "checkpoint", "wb", buffering=0) as file:
        while not job.is_overdue():
            file.write(bytes(20_000))
            time.sleep(0.02)


def compile_in_a_child(job, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as compiler:
        wait_for(job.is_overdue)
        compiler.kill()


def debug(job, tmp_path):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            wait_for(job.is_overdue)

    Debugger().run("pass")


def skip_steps(job, tmp_path):
    for step in range(50):
        job.core.note_progress(step)
        time.sleep(LIMIT / 15)


@pytest.mark.parametrize(
    "work", [evaluate, evaluate_on_slow_data, save_slowly, compile_in_a_child, debug, skip_steps]
)
def test_visible_work_is_no_hang(job, tmp_path, work):
    job.watchdog.update(1.0)
    work(job, tmp_path)
    assert job.is_watched()
    assert [alert for alert in job.alerts if alert.kind == "hang"] == []


def test_hangs_can_be_ignored():
    job = Job(hang="ignore")
    job.watchdog.update(1.0)
    wait_for(job.is_overdue)
    assert job.alerts == []


def test_the_watch_ends_with_a_writer_a_cell_a_task_or_the_next_run(job, tmp_path):
    def closed_writer():
        with SummaryWriter(tmp_path, watchdog=job.watchdog) as writer:
            writer.add_scalar("loss", 1.0)

    def next_run():
        job.watchdog.update(1.0)
        Watchdog().update(1.0)

    with ThreadPoolExecutor() as pool:
        for train in (
            closed_writer,
            lambda: exec("watchdog.update(1.0)", {"watchdog": job.watchdog}),
            lambda: pool.submit(job.watchdog.update, 1.0).result(),
            next_run,
        ):
            train()
            wait_for(lambda: not job.is_watched())
    assert job.alerts == []


def test_a_collected_watchdog_leaves_no_thread():
    watchdog, before = Watchdog(max_silence=LIMIT), set(threading.enumerate())
    watchdog.update(1.0)
    (thread,) = set(threading.enumerate()) - before
    del watchdog
    thread.join(60)
    assert thread.daemon
    assert not thread.is_alive()


@pytest.mark.parametrize("is_of_data", [True, False])
def test_a_slowdown_says_whether_the_data_is_at_fault(is_of_data):
    """The looks are made by hand, a second apart, from wherever the time goes."""
    job = Job(max_silence=None)
    job.core.note_progress(0)
    liveness = job.core.liveness
    training = liveness._training

    def wait(seconds):
        for _ in range(seconds):
            liveness.look(training, 1.0)

    def collate(indices):
        wait(3 * (is_of_data and indices[0] > 400))
        return indices[0]

    for step in DataLoader(range(600), collate_fn=collate):
        wait(1 + 3 * (not is_of_data and step > 400))
        job.core.note_progress(step)
    (alert,) = job.alerts
    assert alert.kind == "slowdown"
    assert "a step takes 4 s, where it took 1 s" in alert.message
    assert ("75% of the time goes" if is_of_data else "does not go into waiting") in alert.message


def test_the_settings_are_checked_and_pickled():
    with pytest.raises(ValueError, match="hang must be"):
        Watchdog(hang="raise")
    with pytest.raises(ValueError, match="max_silence"):
        Watchdog(max_silence=0)
    copy = core_of(pickle.loads(pickle.dumps(Watchdog(max_silence=7, hang="ignore")))).liveness
    assert (copy._standstill.limit, copy._hang) == (7, "ignore")


@pytest.mark.parametrize(
    ("odd", "first_line"),
    [(Status("at a.py:5.", 1), "Rank 2 is at a.py:5."), (Status(), "Rank 2 is not responding")],
)
def test_where_no_collective_shows_the_odd_rank_is_named(odd, first_line):
    lines = whereabouts(dict.fromkeys(range(4), Status("at a.py:9.", 1)) | {2: odd})
    assert lines[0].startswith(first_line)
    assert lines[1:] == ["Ranks 0, 1, 3 are waiting for rank 2 at a.py:9."]


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """A function from a scenario's name to what its process has left."""
    folder = tmp_path_factory.mktemp("endings")
    paths = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    script = Path(__file__).with_name("endings_scenarios.py")
    statuses = json.loads(run_python(script, folder, env=os.environ | {"PYTHONPATH": paths}).stdout)

    def result(name):
        path = folder / f"{name}.alerts"
        alerts = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        return SimpleNamespace(
            status=statuses[name],
            alerts=[(kind, step) for kind, step, _ in alerts],
            message=alerts and alerts[0][2],
            log=folder / name,
            stderr=folder / f"{name}.err",
        )

    return result


@pytest.mark.parametrize(
    ("name", "status", "alerts"),
    [
        ("finished", 0, []),
        ("exit 0", 0, []),
        ("exit 1", 1, [("crash", 29)]),
        ("exit 143", 143, []),
        ("caught exit", 0, []),
        ("ctrl-c", -2, []),
        ("caught", 0, []),
        ("untrained", 1, []),
        ("suspended", 0, []),
        ("crash", 1, [("crash", 29)]),
        ("stopped", 1, [("stopped", 30)]),
        ("hang", 124, [("hang", 29)]),
        ("forked", 124, [("hang", 7)]),
        ("rank evaluates", 0, []),
        ("rank crashes", 1, [("crash", 2)]),
    ],
)
def test_each_ending_gives_its_status_and_at_most_one_alert(ended, name, status, alerts):
    assert (ended(name).status, ended(name).alerts) == (status, alerts)


def test_a_crash_names_the_error_and_the_line(ended):
    start = r"The job crashed after step 29, at endings_scenarios.py:\d+.\n"
    assert re.match(start + re.escape(r"MemoryError: no \x1b[2Jroom"), ended("crash").message)
    assert re.match(r"Rank 1 crashed .*\nKeyError: 'label'", ended("rank crashes").message)


def test_the_rank_that_hangs_is_named_before_the_groups_time_out(ended):
    job = ended("rank hangs")
    assert (job.status, [kind for kind, _ in job.alerts]) == (0, ["hang", "recovered"])
    assert re.search(r"\nRank 1 is at processes.py:\d+.\n", job.message)
    assert "Ranks 0, 2 are waiting for rank 1 in all_reduce, at endings_" in job.message


@pytest.mark.parametrize(
    ("name", "ending", "verdict"),
    [
        ("finished", "finished", "healthy"),
        ("exit 0", None, "healthy"),
        ("caught", None, "healthy"),
        ("exit 1", "crashed", "dead"),
        ("exit 143", "killed", "undecided"),
        ("crash after close", "crashed", "dead"),
        ("ctrl-c", "killed", "undecided"),
        ("crash", "crashed", "dead"),
        ("in a thread", "crashed", "dead"),
        ("stopped", "crashed", "dead"),
        ("hang", "hung", "dead"),
    ],
)
def test_the_report_reads_the_ending_from_the_journal(ended, name, ending, verdict):
    run = only_run(ended(name).log)
    assert (run["ending"], run["verdict"]) == (ending, verdict)
    assert any("No ending is recorded" in note for note in run["notes"]) == (ending is None)


@pytest.mark.parametrize(
    ("name", "ending"), [("crash", "crashed"), ("hang", "hung"), ("ctrl-c", "killed")]
)
def test_the_report_reads_the_ending_from_the_console(ended, name, ending):
    assert only_run(ended(name).stderr)["ending"] == ending


def test_skipped_steps_are_progress_and_a_removed_guard_has_finished(job, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        loop = Loop(False, watchdog=job.watchdog, writer=writer).run(10)
        loop.targets = lambda step, targets: targets * float("nan")
        loop.run(13)
        wait_for(lambda: job.core.liveness._step == 12)
        loop.guard.remove()
        assert not job.is_watched()
        writer.flush()
        assert only_run(tmp_path)["ending"] == "finished"


def test_torchrun_restarts_the_example_after_its_hang(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
        "--max-restarts",
        "1",
    ]
    with open(tmp_path / "job.out", "w") as output:
        command = [sys.executable, *launch, ROOT / "examples/restart_on_hang.py", tmp_path]
        subprocess.run(command, stdout=output, stderr=output, timeout=200, check=True)
    text = (tmp_path / "job.out").read_text()
    assert re.search(r"Rank 1 is waiting for the DataLoader.*\[97, 99, 101, 103\]", text)
    assert "Rank 1 finished, having begun at epoch 2." in text
    assert only_run(tmp_path / "job.out")["ending"] is None
