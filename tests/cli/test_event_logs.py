"""Event files of every make, resumed, damaged and large."""

import io
import random
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from support.cli import DEAD, INF, NAN, cli, event, gist, only_run, records, scalars, write_events
from trainhealth._events.records import frame, header
from trainhealth._logs import files, series
from trainhealth._logs.events import Shortcut

SCALARS = {"plugin_data": {"plugin_name": "scalars"}}
TENSORS = {
    "content": lambda x: {"dtype": "DT_FLOAT", "tensor_content": struct.pack("<f", x)},
    "float_val": lambda x: {"dtype": "DT_FLOAT", "float_val": [x]},
    "double": lambda x: {"dtype": "DT_DOUBLE", "double_val": [x]},
}


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
@pytest.mark.parametrize("with_metadata", [1, len(DEAD)])
def test_tensor_summaries_read_as_plain_scalars_do(tmp_path, tensor, with_metadata):
    events = [
        event(step, "loss", tensor=tensor(x), metadata=SCALARS if step < with_metadata else None)
        for step, x in enumerate(DEAD)
    ]
    write_events(tmp_path, events)
    run = only_run(tmp_path)
    assert gist(run) == ("dead", 19, [(20, 6)])
    assert run["watched"][0]["last_finite_value"] == DEAD[19]


def test_a_bad_histogram_is_listed_but_never_judged(tmp_path):
    histograms = [event(step, "loss/hist", histo={"max": INF}) for step in range(3, 12)]
    write_events(tmp_path, scalars(DEAD[:20]) + histograms)
    assert gist(only_run(tmp_path)) == ("healthy", 19, [(3, 9)])


def test_a_resume_leaves_the_abandoned_branch_out(tmp_path):
    write_events(tmp_path, scalars(DEAD), number=9)
    write_events(tmp_path, scalars([1.5] * 3, start=15), number=10)
    run = only_run(tmp_path)
    assert gist(run) == ("healthy", 17, [])
    assert "11 values logged before it, 6 of them non-finite" in run["notes"][0]


def test_a_purge_counts_before_anything_is_logged_again(tmp_path):
    write_events(tmp_path, scalars(DEAD))
    write_events(tmp_path, [Event(step=18, session_log={"status": SessionLog.START})], number=2)
    assert gist(only_run(tmp_path)) == ("healthy", 17, [])


def test_a_streak_goes_on_across_files_that_are_named_one_by_one(tmp_path):
    first = write_events(tmp_path, scalars(DEAD[:23]))
    second = write_events(tmp_path, scalars(DEAD[23:], start=23), number=2)
    assert only_run(first, second)["verdict"] == "dead"


def test_values_that_all_have_step_0_are_no_resume(tmp_path):
    write_events(tmp_path, [event(0, "loss", simple_value=x) for x in DEAD])
    assert gist(only_run(tmp_path)) == ("dead", None, [(0, 6)])


def test_the_hidden_nan_of_hugging_face_is_found_in_events(tmp_path):
    losses, norms = [*DEAD[:20], *[0.0] * 6], [1.0] * 20 + [NAN] * 6
    write_events(tmp_path, scalars(losses, "train/loss") + scalars(norms, "train/grad_norm"))
    assert only_run(tmp_path)["watched"][0]["hidden_nan_step"] == 20


@pytest.mark.parametrize(
    ("before", "after", "note"),
    [
        (b"", frame(b"x" * 30)[:20], "ends in a truncated record of 20 bytes"),
        (b"junk", b"", "has 4 damaged bytes in 1 place"),
        (header(2**40), b"", "the limit is 256 MiB"),
        (frame(b"\xff\xff"), b"", "1 record holding no valid event"),
    ],
)
def test_damage_is_noted_and_read_past(tmp_path, before, after, note):
    events = scalars(DEAD)
    data = records(events[:5]) + before + records(events[5:]) + after
    (tmp_path / "renamed.bin").write_bytes(data)
    run = only_run(tmp_path / "renamed.bin")
    assert gist(run) == ("dead", 19, [(20, 6)])
    assert note in run["notes"][0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "is empty"), (b"text" * 9, "no whole record"), (header(2**62), "limit is 256 MiB")],
)
def test_an_event_file_without_events_is_refused(tmp_path, data, cause):
    (tmp_path / "events.out.tfevents.1").write_bytes(data)
    done = cli("report", tmp_path)
    assert done.status == 2
    assert cause in done.err


def mutated(payload, rng):
    at = rng.randrange(len(payload))
    return payload[:at] + rng.randbytes(rng.randrange(3)) + payload[at + rng.randrange(3) :]


def test_fuzzed_events_never_crash_and_the_shortcut_agrees_with_protobuf(tmp_path, monkeypatch):
    rng = random.Random(0)
    tensor = TENSORS["content"]
    events = [
        *scalars(DEAD, start=120),
        *scalars(DEAD[:9], "negative_loss", start=-5),
        *scalars([1, 2, 3], "nonfinite/loss/nan", start=146),
        *(event(3**n, "t/loss", tensor=tensor(x), metadata=SCALARS) for n, x in enumerate(DEAD)),
        event(3, "h", histo={"max": INF, "bucket_limit": [1, INF], "bucket": [1, 1], "num": 2}),
    ]
    payloads = [it.SerializeToString() for it in events]
    path = tmp_path / "events.out.tfevents.1"
    for _ in range(40):
        path.write_bytes(
            b"".join(frame(mutated(p, rng) if rng.random() < 0.3 else p) for p in payloads)
        )
        fast = cli("report", "--json", path)
        with monkeypatch.context() as patch:
            patch.setattr(Shortcut, "notice", lambda *_: None)
            assert cli("report", "--json", path) == fast
        assert cli("report", path).status == fast.status
        assert cli("repair", path, "-o", tmp_path / "out", "--force").status == 0


@given(st.lists(st.integers(-3, 12)))
def test_a_series_keeps_what_a_list_would(monkeypatch, steps):
    monkeypatch.setattr(series, "_BLOCK_POINTS", 3)
    spooled, plain = series.Series(io.BytesIO()), []
    for value, step in enumerate(steps):
        if plain and step < plain[-1][0]:
            plain = [point for point in plain if point[0] < step]
        plain.append((step, value))
        spooled.add(step, value)
    assert list(spooled) == plain
    assert (len(spooled), spooled.abandoned) == (len(plain), len(steps) - len(plain))
    assert list(spooled.backwards(6)) == [point for point in reversed(plain) if point[0] <= 6]


def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SCRATCH_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr("trainhealth._events.records._CHUNK_BYTES", 4096)

    def peak(count):
        write_events(tmp_path, scalars([1.0] * count))
        tracemalloc.start()
        try:
            assert only_run(tmp_path)["last_healthy_step"] == count - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # imports
    assert peak(20_000) - peak(2_000) < 18_000 * 4  # a point would take 16 bytes
