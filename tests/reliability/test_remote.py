"""Log directories on an S3-compatible server."""

import math
import os
from itertools import pairwise

import fsspec
import numpy as np
import pytest

from support.events import event_files, read_scalars
from support.processes import run_code, wait_for
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog, load_json
from trainhealth._events import buffer
from trainhealth._events.destination import RemotePace, Urgency


@pytest.fixture
def url(bucket, tmp_path):
    return f"{bucket}/{tmp_path.name}"


@pytest.fixture
def fetch(url, tmp_path):
    def download():
        fsspec.filesystem("s3", skip_instance_cache=True).get(
            f"{url}/", f"{tmp_path}/", recursive=True
        )
        return tmp_path

    return download


def test_events_go_up_in_batches_into_one_object(url, fetch, monkeypatch):
    filesystem, uploads = fsspec.filesystem("s3"), []
    upload = filesystem.pipe_file
    monkeypatch.setattr(
        filesystem, "pipe_file", lambda *args: uploads.append(args) or upload(*args)
    )
    with SummaryWriter(url) as writer:
        for step in range(1000):
            writer.add_scalar("x", step, step)
            writer.flush()
    assert read_scalars(fetch()) == {"x": [(step, step) for step in range(1000)]}
    assert len(event_files(fetch())) == 1
    assert 2 < len(uploads) < 20
    assert all(later.startswith(sent) for (_, sent), (_, later) in pairwise(uploads))


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """A URL for which each flush uploads, and a function that copies its objects to `tmp_path`."""
    monkeypatch.setattr(RemotePace, "due", lambda self, now, urgency, *_: urgency > 0)
    filesystem, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    yield url, lambda: filesystem.get(f"{url}/", f"{tmp_path}/", recursive=True)
    filesystem.rm(url, recursive=True)


def test_the_number_of_objects_goes_by_size_and_not_by_uploads(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "HELD_BYTES", 4000)
    url, download = memory
    with SummaryWriter(url) as writer:
        for step in range(300):
            writer.add_scalar("x", step, step)
            writer.add_scalars("a", {"b": step}, step)
            writer.flush()
    download()
    for run, tag in [(tmp_path, "x"), (tmp_path / "a_b", "a")]:
        assert read_scalars(run) == {tag: [(step, step) for step in range(300)]}
        assert 2 < len(event_files(run)) < 7
    assert max(path.stat().st_size for path in tmp_path.rglob("*tfevents*")) < 4100


@pytest.mark.parametrize(("arrives", "objects"), [(False, 4), (True, 1)])
def test_an_overwrite_that_fails_loses_and_doubles_nothing(
    url, fetch, monkeypatch, arrives, objects
):
    filesystem, known = fsspec.filesystem("s3"), set()
    upload = filesystem.pipe_file

    def create_only(path, data):
        if arrives or path not in known:
            upload(path, data)
        if path in known:
            raise TimeoutError if arrives else PermissionError
        known.add(path)

    monkeypatch.setattr(filesystem, "pipe_file", create_only)
    with SummaryWriter(url) as writer:
        for step in range(3):
            writer.add_scalar("x", step, step)
            writer.flush()
    assert read_scalars(fetch()) == {"x": [(0, 0), (1, 1), (2, 2)]}
    assert len(event_files(fetch())) == objects


def test_closing_sends_no_large_object_again(memory, tmp_path):
    url, download = memory
    with SummaryWriter(url) as writer:
        writer.add_text("large", "x" * 2_000_000)
        writer.flush()
        writer.add_scalar("x", 1.0)
    download()
    assert [path.stat().st_size > 1000 for path in event_files(tmp_path)] == [True, False]


def test_events_go_up_by_themselves_after_flush_secs(url, fetch):
    with SummaryWriter(url, flush_secs=1) as writer:
        writer.add_scalar("x", 1.0)
        assert wait_for(lambda: read_scalars(fetch())) == {"x": [(0, 1)]}


def test_a_stop_is_uploaded_before_it_raises_and_a_resume_finds_its_counter(url, fetch):
    with SummaryWriter(url, watchdog=Watchdog(patience=1)) as writer:
        with pytest.raises(NonFiniteLossError):
            writer.add_scalar("loss", math.nan, 9)
        assert read_scalars(fetch()) == {"nonfinite/loss/nan": [(9, 1)]}
    SummaryWriter(url, purge_step=5).close()
    assert read_scalars(fetch())["nonfinite/loss/nan"][-1] == (5, 0)


def test_sub_runs_embeddings_and_metadata(url, fetch):
    with SummaryWriter(url, strict=True) as writer:
        writer.add_scalars("a", {"b": 1.0})
        writer.add_embedding(np.ones((1, 1)), ["label"])
        writer.save_metadata(f"{url}/m.json", {"best": math.inf})
    assert read_scalars(fetch() / "a_b") == {"a": [(0, 1)]}
    assert (fetch() / "00000/default/tensors.tsv").read_text() == "1.0\n"
    assert load_json(f"{url}/m.json")["best"] == math.inf


def test_exit_without_close_uploads_even_when_a_name_must_be_resolved(url, fetch):
    program = """
        import sys, fsspec, trainhealth
        writer = trainhealth.SummaryWriter(sys.argv[1])
        writer.add_scalar("x", 1.0)
        type(fsspec.filesystem("s3")).clear_instance_cache()  # as if its connection had expired
    """
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    run_code(program, url, env={**os.environ, "AWS_ENDPOINT_URL": endpoint})
    assert read_scalars(fetch()) == {"x": [(0, 1)]}


def test_a_missing_bucket_or_protocol_is_an_error_at_once(bucket):
    with pytest.raises(OSError, match="Cannot write events to 's3://missing/run'"):
        SummaryWriter("s3://missing/run")
    with pytest.raises(OSError, match="nonsense"):
        SummaryWriter("nonsense://run")


def test_constant_flushing_settles_at_one_upload_every_ten_seconds():
    pace = RemotePace(flush_secs=120, now=0)
    uploads = [now for now in range(40) if pace.due(now, Urgency.FLUSH, 1)]
    assert uploads == [*range(8), 10, 20, 30]
    assert pace.due(40, Urgency.ROUTINE, 1), "the flush at 39 is still owed"
    assert not pace.due(41, Urgency.ROUTINE, 1)
    assert pace.due(42, Urgency.ROUTINE, 10**7)


@pytest.mark.parametrize("urgency", [Urgency.ROUTINE, Urgency.FLUSH])
def test_a_large_object_is_uploaded_less_often(urgency):
    pace = RemotePace(flush_secs=10, now=0)
    uploads = [now for now in range(1000) if pace.due(now, urgency, 1, held=16 << 20)]
    assert {later - earlier for earlier, later in pairwise(uploads[2:])} == {64}
