"""Threads, second writers, copies and child processes: complete, and nothing overwritten."""

import copy
import math
import pickle
import threading

import pytest
import torch

from support.events import event_files, read_histograms, read_scalars
from support.processes import run_python
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog
from trainhealth._muting import muted

WORKERS = """
import multiprocessing, sys, torch, trainhealth

class Logged(torch.utils.data.Dataset):
    def __init__(self, writer, tag):
        self.writer, self.tag = writer, tag

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.writer.add_scalar(self.tag, index, index)
        return index

def with_a_writer_of_its_own(directory):
    global writer
    writer = trainhealth.SummaryWriter(directory)
    for index in range(20):
        writer.add_scalar("own", index, index)

if __name__ == "__main__":
    writer = trainhealth.SummaryWriter(sys.argv[1], watchdog=trainhealth.Watchdog())
    for step, (method, workers) in enumerate([("fork", 2), ("spawn", 1)]):
        writer.add_scalar("parent", step, step)
        data = Logged(writer, method)
        list(torch.utils.data.DataLoader(data, num_workers=workers, multiprocessing_context=method))
    fork = multiprocessing.get_context("fork")
    with fork.Pool(2) as pool:  # leaving the block kills the workers
        pool.map(Logged(writer, "pool").__getitem__, range(20))
    child = fork.Process(target=with_a_writer_of_its_own, args=[sys.argv[1]])
    child.start()
    child.join()
"""


def test_workers_lose_nothing_and_repeat_nothing(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    run_python(tmp_path / "workers.py", tmp_path / "run")
    written = {tag: sorted(points) for tag, points in read_scalars(tmp_path / "run").items()}
    each = [(index, index) for index in range(20)]
    assert written == {"parent": each[:2], "fork": each, "spawn": each, "pool": each, "own": each}


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda writer: pickle.loads(pickle.dumps(writer))]
)
def test_a_copy_has_the_state_and_a_file_of_its_own(tmp_path, duplicate):
    with SummaryWriter(
        tmp_path, history="*", watchdog=Watchdog(patience=2), purge_step=0
    ) as writer:
        writer.add_scalar("loss", math.inf, 0)
        with duplicate(writer) as twin:
            assert len(event_files(tmp_path)) == 1
            with pytest.raises(NonFiniteLossError):
                twin.add_scalar("loss", math.inf, 1)
        assert (len(writer.history("loss")), len(twin.history("loss"))) == (1, 2)
    assert len(event_files(tmp_path)) == 2
    assert read_scalars(tmp_path) == {"nonfinite/loss/posinf": [(0, 1), (1, 2)]}


def test_eight_threads_and_a_ninth_that_keeps_closing(tmp_path):
    writer = SummaryWriter(tmp_path, watchdog=Watchdog(tags="*", divergence="ignore"))

    def work(name):
        for step in range(500):
            writer.add_scalar(name, step, step)
            writer.add_scalar("shared", 1.0)
            if step % 50 == 0:
                writer.add_histogram(f"{name}/h", torch.tensor([1, math.nan]), step)
                writer.flush()

    threads = [threading.Thread(target=work, args=[f"t{index}"]) for index in range(8)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        writer.close()
    writer.close()
    scalars, histograms = read_scalars(tmp_path), read_histograms(tmp_path)
    for name in (f"t{index}" for index in range(8)):
        assert scalars[name] == [(step, step) for step in range(500)]
        assert len(histograms[f"{name}/h"]) == writer.counts()[f"{name}/h"].nan == 10
    assert len(scalars["shared"]) == writer.counts()["shared"].total == 4000


def test_two_writers_and_logging_after_close_overwrite_nothing(tmp_path):
    writers = SummaryWriter(tmp_path), SummaryWriter(tmp_path)
    for step in range(12):
        writers[step % 2].add_scalar("x", step, step)
        writers[step % 2].close()
    assert read_scalars(tmp_path) == {"x": [(step, step) for step in range(12)]}


def test_a_pickle_names_nothing_private_and_keeps_a_subclasss_attributes(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog(), history="*") as writer:
        writer.add_embedding(torch.eye(2))
        writer.epoch = 3
        data = pickle.dumps([writer, writer.counts()])
    assert b"trainhealth._" not in data
    with pickle.loads(data)[0] as twin:
        assert twin.epoch == 3


def test_muting_holds_for_every_method_on_this_thread_and_for_no_other_thread(tmp_path):
    with SummaryWriter(tmp_path, strict=True) as writer:
        add_scalar = writer.add_scalar
        with muted():
            add_scalar("replayed", 1.0, 0)
            writer.add_scalars("replayed", None)
            writer.add_histogram("replayed", torch.ones(2))
            writer.add_model_histograms(torch.nn.Linear(1, 1), 0)
            writer.add_text("replayed", "text")
            other = threading.Thread(target=add_scalar, args=("other", 1.0, 0))
            other.start()
            other.join()
        add_scalar("later", 1.0, 0)
        assert list(writer.counts()) == ["other", "later"]
