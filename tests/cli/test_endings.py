"""How `report` reads the end of a log."""

import csv
import logging

import pytest

from support import rollback_toys
from support.cli import FALLING, cli, event, only_run, runs, saved, scalars, write_events
from support.processes import ROOT, run_code
from trainhealth import SummaryWriter, Watchdog


def steps(first=0, last=60, extra=""):
    return "".join(f"step {n} | loss {FALLING[n]:.4f}{extra}\n" for n in range(first, last))


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 3, in f', "    f()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def bar(step):
    return f"Epoch 0:  {step}%|#  | {step}/100 [00:09<00:01, 9.1it/s, loss={FALLING[step]:.3f}]\r"


OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
TIMEOUT = "[rank1]:[E ProcessGroupNCCL.cpp:5] Watchdog caught collective operation timeout: Work\n"
FRAMES = "".join(f"frame #{n}: clone + 0x44 (0x7f in libc.so.6)\n" for n in range(9))
CANCELLED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2030-01-01T04:00:00 DUE TO {} ***\n"
LAUNCHER = traceback(
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"
) + "".join(
    f"[{n}]:\n  rank      : {n} (local_rank: {n})\n  exitcode  : 1 (pid: 9{n})\n" for n in range(8)
)
IGNORED = "Exception ignored in: <function Loader.__del__ at 0x7f>\n"
CHAINED = "During handling of the above exception, another exception occurred:\n"
TRACKER = "wandb: Run summary:\nwandb: epoch 3\nwandb: step 59\nwandb: loss 1.3316\n"

CRASHES = {
    "out of memory": (traceback(OOM), OOM),
    "a rank's": (traceback("KeyError: 'label'", "[rank2]: ") + LAUNCHER, "KeyError: 'label'"),
    "a chain": (traceback("KeyError: 1") + CHAINED + traceback("OSError: full"), "OSError: full"),
    "before a tracker's summary": (traceback("ValueError: x") + TRACKER, "ValueError: x"),
    "before a script's echo": (traceback("ValueError: x") + "Training done\n", "ValueError: x"),
    "before the time limit": (traceback(OOM) + CANCELLED.format("TIME LIMIT"), OOM),
    "after an ignored one": (IGNORED + traceback("OSError: a") + traceback(OOM), OOM),
    "cut off": ("Traceback (most recent call last):\n", "Traceback"),
    "the kernel's": ("run.sh: line 4:  811\xa0Killed    python a.py\n", "811 Killed"),
    "a cgroup's": ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n", "oom_kill"),
    "a segfault": ("Segmentation fault (core dumped)\n", "Segmentation fault"),
    "a segfault with no core": ("a.sh: line 2: 81 Segmentation fault  python a.py\n", "81 Segm"),
    "a container's": ("    Reason: OOMKilled\n", "OOMKilled"),
    "only the launcher's": (LAUNCHER, "ChildFailedError"),
}


@pytest.mark.parametrize(("end", "quote"), CRASHES.values(), ids=CRASHES)
def test_a_crash_is_dead_and_quoted(tmp_path, end, quote):
    path = saved(tmp_path, "job.out", steps() + end)
    run = only_run(path)
    assert (run["ending"], run["verdict"], run["cause"]) == ("crashed", "dead", "crash")
    assert quote in run["reason"]
    assert (run["last_healthy_step"], cli("report", path).status) == (59, 1)


HUNG, KILLED = ("hung", "dead", "hang"), ("killed", "undecided", None)
UNKNOWN, FINISHED = (None, "healthy", None), ("finished", "healthy", None)
NONFINITE, CRASHED = ("crashed", "dead", "nonfinite"), ("crashed", "dead", "crash")
SKIPS = " | skipped iterations: 0"
LOGS = {
    "a collective times out": (steps() + TIMEOUT + FRAMES + LAUNCHER, HUNG),
    "our alert": (steps() + "No training step for 12 minutes. The last was step 59.\n", HUNG),
    "an abort on NaN": (steps() + "Loss is nan, stopping training\n", NONFINITE),
    "an error on NaN": (steps() + traceback("FloatingPointError: Loss became NaN"), NONFINITE),
    "the time limit": (steps() + CANCELLED.format("TIME LIMIT") + steps(60, 61), KILLED),
    "a kill and its effects": (steps() + CANCELLED.format("PREEMPTION") + LAUNCHER, KILLED),
    "SIGTERM under torchrun": (steps() + "failed (exitcode: -15) of a.py\n" + LAUNCHER, KILLED),
    "Ctrl-C": (steps() + traceback("KeyboardInterrupt"), KILLED),
    "a requeue": (steps() + CANCELLED.format("JOB REQUEUE") + steps(50, 99), UNKNOWN),
    "an outlived error": (steps() + traceback(OOM) + steps(60, 62), UNKNOWN),
    "outlived, with skips": (steps(0, 9, SKIPS) + traceback(OOM) + steps(9, 20, SKIPS), UNKNOWN),
    "outlived by a bar": (traceback(OOM) + "".join(map(bar, range(1, 60))), UNKNOWN),
    "routine errors": (
        "".join(steps(n, n + 9) + traceback("NameError: x") for n in range(0, 45, 9)),
        UNKNOWN,
    ),
    "an error unlike the routine ones": (
        "".join(steps(n, n + 9) + traceback("RuntimeError: bad image") for n in range(0, 45, 9))
        + steps(45)
        + traceback("RuntimeError: shapes differ"),
        CRASHED,
    ),
    "metrics flushed after a crash": (
        steps() + "Exception during training:\n" + traceback(OOM) + steps(60, 61),
        CRASHED,
    ),
    "LSF's report on top": ("TERM_MEMLIMIT: x\nThe output (if any) follows:\n" + steps(), CRASHED),
    "a framework's SIGTERM": (steps() + "[rank: 0] Received SIGTERM: 15\n", KILLED),
    "a helper is killed": (steps() + "a.sh: line 9: 47 Killed  tensorboard --logdir a\n", UNKNOWN),
    "no abort": (steps() + "Did not improve from inf, early stopping counter 1\n", UNKNOWN),
    "generated text": (steps() + "The bomb exploded and the train stopped\n", UNKNOWN),
    "ignored errors": (steps() + 2 * IGNORED + 2 * traceback("AssertionError: child"), UNKNOWN),
    "a warning": (steps() + "WARNING: CUDA out of memory, skipping the batch\n", UNKNOWN),
    "source code": ('print("Loss is nan, stopping training")\n' + steps(0, 1) + steps(1), UNKNOWN),
    "the Trainer's end": (steps() + traceback(OOM) + "{'train_runtime': 9.1}\n", FINISHED),
    "a plain end": (steps() + "Training complete.\n", FINISHED),
}


@pytest.mark.parametrize(("text", "expected"), LOGS.values(), ids=LOGS)
def test_other_endings(tmp_path, text, expected):
    run = only_run(saved(tmp_path, "job.out", text))
    assert (run["ending"], run["verdict"], run["cause"]) == expected


def test_a_bar_that_is_drawn_once_more_does_not_hide_a_crash(tmp_path):
    text = "".join(map(bar, range(1, 60))) + traceback(OOM) + bar(60)
    assert only_run(saved(tmp_path, "job.out", text))["ending"] == "crashed"


@pytest.mark.parametrize("start", ["", "[INFO 10:00:00] Loading\n"])
def test_a_crash_before_the_first_step_is_found_in_a_directory(tmp_path, start):
    saved(tmp_path, "slurm-7.out", start + traceback("ModuleNotFoundError: No module named 'x'"))
    saved(tmp_path, "other.err", traceback("ImportError: its job may have gone on"))
    run = only_run(tmp_path)
    assert (run["verdict"], run["last_healthy_step"]) == ("dead", None)
    assert "before any loss was logged: ModuleNotFoundError" in run["reason"]


def test_only_the_last_job_in_a_file_gets_the_ending(tmp_path):
    path = saved(tmp_path, "job.out", steps() + steps() + traceback(OOM))
    assert [run["ending"] for run in runs(path)] == [None, "crashed"]


def test_console_output_tells_how_the_run_in_the_event_files_ended(tmp_path):
    write_events(tmp_path / "events", scalars(FALLING[:60]))
    saved(tmp_path, "job.out", steps() + traceback(OOM))
    run = only_run(tmp_path)
    assert (run["name"], run["ending"]) == (str(tmp_path / "events"), "crashed")


def test_the_console_output_of_a_run_that_protect_stopped(tmp_path):
    job = f"""
        import sys; sys.path.insert(0, {str(ROOT / "tests")!r}); sys.stdout = sys.stderr
        from support.rollback_toys import Loop, nan_weight
        loop = Loop(False)
        loop.after_step = lambda x: loop.step % 10 or print("step", loop.step, "loss", x.item())
        loop.run(200, {{103: nan_weight}})
    """
    run = only_run(saved(tmp_path, "job.out", run_code(job, check=False).stderr))
    assert (run["ending"], run["verdict"], run["cause"]) == NONFINITE
    assert (run["last_healthy_step"], [tag["tag"] for tag in run["watched"]]) == (100, ["loss"])


@pytest.mark.parametrize("fault", [rollback_toys.nan_weight, rollback_toys.large_bias])
@pytest.mark.parametrize("every", [1, 5])
def test_a_run_that_rollback_repaired_is_healthy_in_each_log(tmp_path, fault, every):
    console = logging.FileHandler(tmp_path / "job.out")
    logging.getLogger("trainhealth").addHandler(console)
    with SummaryWriter(tmp_path / "events", watchdog=Watchdog()) as writer:
        loop, rows = rollback_toys.Loop(writer=writer, watchdog=None), []

        def log(loss):
            if loop.step % every == 0:
                print(f"step {loop.step} loss {loss:.4f}", file=console.stream, flush=True)
                writer.add_scalar("train/loss", loss, loop.step)
                rows.append({"step": loop.step, "loss": loss.item(), **loop.guard.metrics()})

        loop.after_step = log
        loop.run(400, {160: fault})
    logging.getLogger("trainhealth").removeHandler(console)
    console.close()
    with open(tmp_path / "metrics.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert loop.guard.rollbacks == 1
    for name in ("events", "job.out", "metrics.csv"):
        run = only_run(tmp_path / name)
        kinds = [alert["kind"] for alert in run["alerts"]]
        assert (name, run["verdict"], kinds.count("rollback")) == (name, "healthy", 1)


def test_a_later_value_undoes_the_ending_in_a_journal(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        writer.add_scalar("loss", 2.0, 0)
    assert only_run(tmp_path)["ending"] == "finished"
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 1.9, 1)
    assert only_run(tmp_path)["ending"] is None


def test_a_stored_journal_with_an_ending_is_read():
    run = only_run(ROOT / "tests/fixtures/journal-1-ending")
    assert (run["ending"], run["verdict"], run["last_healthy_step"]) == ("crashed", "dead", 29)
    assert "MemoryError: no room" in run["reason"]


@pytest.mark.parametrize(("factor", "notes"), [(1.2, 0), (3, 1)])
def test_a_slowdown_is_noted_from_wall_times(tmp_path, factor, notes):
    events = [event(step, "loss", simple_value=1 + 0.999**step) for step in range(1500)]
    for step, each in enumerate(events):
        each.wall_time += (factor - 1) * max(0, step - 1000)
    write_events(tmp_path, events)
    run = only_run(tmp_path)
    assert run["verdict"] == "healthy"
    assert sum("takes 3 s, where it took 1 s" in note for note in run["notes"]) == notes


def test_following_posts_a_crash_and_waits_for_a_restart(tmp_path, between_looks, alerts):
    path = saved(tmp_path, "job.out", steps())
    between_looks(
        lambda: path.write_text(steps() + traceback(OOM)),
        lambda: path.write_text(steps() + traceback(OOM) + steps(55, 99)),
    )
    assert cli("report", "--follow", path).status == 0
    assert [(alert.kind, OOM in alert.message) for alert in alerts] == [("crash", True)]
