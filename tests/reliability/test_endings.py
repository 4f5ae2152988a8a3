"""However the process ends, its events are in the file. The scenarios are in endings.py."""

import gc
import json
import os
import signal
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from support.events import event_files, read_scalars
from support.processes import ROOT, run_python
from trainhealth import SummaryWriter

ALL = [(step, step) for step in range(1000)]


class Ending(NamedTuple):
    status: int
    stderr: str
    directory: Path


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    root = tmp_path_factory.mktemp("endings")
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    done = run_python(Path(__file__).with_name("endings.py"), root, env=environment)
    return {
        name: Ending(status, (root / f"{name}.err").read_text(), root / name)
        for name, status in json.loads(done.stdout).items()
    }


@pytest.mark.parametrize(
    "name", ["no_close", "late_at_exit", "exit_handler", "signal_handler", "ctrl_c_anywhere"]
)
def test_a_quiet_exit_loses_nothing(endings, name):
    status, stderr, directory = endings[name]
    assert (status, stderr) == (0, "")
    assert read_scalars(directory) == {"x": ALL}


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its compiler.disable imports at each call")
def test_a_destructor_can_log_while_the_interpreter_shuts_down(endings):
    status, stderr, directory = endings["destructor"]
    assert (status, stderr) == (0, "")
    assert read_scalars(directory) == {"x": ALL}


@pytest.mark.parametrize(
    ("name", "last_line"), [("exception", "KeyError: 'mine'"), ("ctrl_c", "KeyboardInterrupt")]
)
def test_an_uncaught_exception_loses_nothing_and_has_the_last_word(endings, name, last_line):
    _, stderr, directory = endings[name]
    assert stderr.splitlines()[-1] == last_line
    assert read_scalars(directory) == {"x": ALL}


def test_kill_finds_every_computed_value_in_the_file(endings):
    status, _, directory = endings["killed"]
    assert status == -signal.SIGKILL
    assert read_scalars(directory) == {"x": ALL, "after": [(0, 1)]}


def test_kill_during_logging_leaves_a_file_without_gaps(endings):
    status, _, directory = endings["killed_while_writing"]
    points = read_scalars(directory)["x"]
    assert status == -signal.SIGKILL
    assert points == [(step, step) for step in range(max(1000, len(points)))]


def test_the_kernels_own_short_write_is_completed_later(endings):
    status, stderr, directory = endings["size_limit"]
    assert (status, stderr.count("\n")) == (0, 1)
    assert "File too large" in stderr
    assert read_scalars(directory) == {"x": ALL}


def test_a_failing_disk_leaves_the_list_of_earlier_embeddings_whole(endings):
    status, _, directory = endings["projector"]
    config = (directory / "projector_config.pbtxt").read_text()
    assert (status, "first" in config, "second" in config) == (0, True, False)


def test_exit_gives_up_on_a_hung_file_system_and_says_what_is_unwritten(endings):
    status, stderr, _ = endings["hung"]
    assert status == 0
    assert "2 events are unwritten" in stderr


def test_a_bare_fork_writes_its_own_file_and_none_of_the_parents_events(endings):
    status, _, directory = endings["forked"]
    assert (status, len(event_files(directory))) == (0, 2)
    assert read_scalars(directory) == {"x": ALL, "child": [(0, 1)]}


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_collected_writer_loses_nothing_and_leaves_no_thread(tmp_path, in_a_cycle):
    threads = set(threading.enumerate())
    writer = SummaryWriter(tmp_path)
    writer.itself = writer if in_a_cycle else None
    for step, value in ALL:
        writer.add_scalar("x", value, step)
    (thread,) = set(threading.enumerate()) - threads
    del writer
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
    assert read_scalars(tmp_path) == {"x": ALL}
