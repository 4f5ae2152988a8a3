import errno
import math
import shutil
import time
import tracemalloc

import pytest

from support.events import event_files, read_events, read_scalars, read_texts
from support.processes import wait_for
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog
from trainhealth._events import buffer


@pytest.fixture
def small_buffer(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 50_000)


def log(writer, steps):
    for step in steps:
        writer.add_scalar("x", step, step)


def steps_in(directory):
    return [step for step, _ in read_scalars(directory).get("x", [])]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
@pytest.mark.parametrize("room", [0, 5, 1003])
def test_events_wait_out_a_failing_disk(tmp_path, disk, logged, code, room):
    with SummaryWriter(tmp_path) as writer:
        disk.room, disk.code = room, code
        for step in range(100):
            log(writer, [step])
            writer.flush()
        assert len(steps_in(tmp_path)) < 100
        disk.room = math.inf
        wait_for(lambda: steps_in(tmp_path) == list(range(100)))  # with no further call
    (warning,) = logged()
    assert disk.strerror(code) in warning
    assert writer.events_lost == 0


def test_what_does_not_fit_the_buffer_is_counted_but_last_words_do_fit(
    tmp_path, disk, logged, small_buffer
):
    with SummaryWriter(tmp_path, watchdog=Watchdog(patience=1)) as writer:
        disk.room = 0
        log(writer, [0])
        writer.flush()
        log(writer, range(1, 2000))
        with pytest.raises(NonFiniteLossError):
            writer.add_scalar("loss", math.nan, 2000)
        disk.room = math.inf
    assert 0 < writer.events_lost == 2000 - len(steps_in(tmp_path))
    assert f"{writer.events_lost:,} events are unwritten" in logged()[-1]
    assert read_scalars(tmp_path)["nonfinite/loss/nan"] == [(2000, 1)]
    assert "alerts/stopped/text_summary" in read_texts(tmp_path)


def test_closing_on_a_full_disk_counts_exactly_what_is_missing(tmp_path, disk):
    with SummaryWriter(tmp_path) as writer:
        disk.room = 1003
        log(writer, range(100))
    assert 0 < writer.events_lost == 100 - len(steps_in(tmp_path)) < 100
    disk.room = math.inf
    log(writer, [100])  # goes to a new file, not behind the partial record
    writer.close()
    assert steps_in(tmp_path)[-1] == 100


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: shutil.rmtree(path.parent),
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes() + b"torn"),
    ],
)
def test_a_deleted_or_damaged_file_is_followed_by_a_new_one(tmp_path, logged, damage):
    run = tmp_path / "run"
    with SummaryWriter(run) as writer:
        for step in range(3):
            damage(event_files(run)[-1])
            log(writer, [step])
            writer.flush()
            assert steps_in(run)[-1] == step
    (warning,) = logged()
    assert "new file" in warning
    assert read_events(run)[0].file_version == "brain.Event:2"


def test_a_later_file_does_not_purge_again(tmp_path):
    with SummaryWriter(tmp_path, purge_step=0) as writer:
        event_files(tmp_path)[0].unlink()
        log(writer, [0])
    assert not any(event.HasField("session_log") for event in read_events(tmp_path))


def test_a_hung_file_system_costs_bounded_memory_and_time(tmp_path, disk, logged, small_buffer):
    writer = SummaryWriter(tmp_path, timeout=0.2, watchdog=Watchdog(patience=1))
    disk.responsive.clear()
    log(writer, [0])
    writer.flush()
    wait_for(lambda: log(writer, [0]) or writer.events_lost)
    tracemalloc.start()
    log(writer, range(10_000))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 50_000
    with pytest.raises(NonFiniteLossError):
        writer.add_scalar("loss", math.nan)
    writer.close()
    assert "takes over 0.2 s" in logged()[0]
    extra = 4  # the counter, the alert, and the journal's settings and stop
    assert f"{writer.counts()['x'].total + extra:,} events are unwritten" in logged()[-1]


def test_a_file_system_that_is_slow_but_never_hangs_costs_bounded_memory(
    tmp_path, disk, monkeypatch
):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 1_000_000)
    with SummaryWriter(tmp_path, timeout=0.2) as writer:
        with monkeypatch.context() as slow:
            write = disk.write
            slow.setattr(disk, "write", lambda *args: time.sleep(0.02) or write(*args))
            writer.add_scalars("many", dict.fromkeys(range(200), 1.0))
            writer.flush()  # gives up long before the last of them
            for step in range(6):
                writer.add_text("big", "x" * 600_000, step)
        assert writer.events_lost >= 3
        wait_for(lambda: read_texts(tmp_path))
        wait_for(lambda: log(writer, [0]) or steps_in(tmp_path))


def test_a_healthy_disk_loses_nothing_however_fast_events_come(tmp_path, small_buffer):
    with SummaryWriter(tmp_path) as writer:
        for step in range(40):
            writer.add_text("big", "x" * 30_000, step)
            log(writer, range(step * 50, step * 50 + 50))
    assert steps_in(tmp_path) == list(range(2000))
    assert writer.events_lost == 0


def test_an_unwritable_directory_is_an_error_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match=r"Cannot write events to .*file/run"):
        SummaryWriter(tmp_path / "file/run")


def test_a_run_that_cannot_be_created_does_not_hold_up_the_others(tmp_path, logged):
    (tmp_path / "a_blocked").touch()
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalars("a", {"blocked": 1, "free": 2})
    assert read_scalars(tmp_path / "a_free") == {"a": [(0, 2)]}
    assert writer.events_lost == 1
    assert "'a_blocked'" in logged()[0]


def test_changing_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter("run") as writer:
        monkeypatch.chdir("run")
        log(writer, [0])
    assert steps_in(tmp_path / "run") == [0]
