"""What `update` was given reaches the log without a `close`, however the process ends."""

import pytest

from support.cli import only_run
from support.processes import run_code

JOB = """
    import os, signal, sys, time, trainhealth
    watchdog = trainhealth.Watchdog()
    writer = trainhealth.SummaryWriter(sys.argv[1], watchdog=watchdog)
    for step in range(187):
        watchdog.update(float("nan") if step == 62 else 1 / (step + 1), step)
    if sys.argv[2] == "kill":
        (path,) = (entry.path for entry in os.scandir(sys.argv[1]))
        while b",186," not in open(path, "rb").read():  # the writer's thread gets to it by itself
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_last_values_are_written(tmp_path, ending):
    run_code(JOB, tmp_path, ending, check=False)
    run = only_run(tmp_path)
    assert (run["verdict"], run["last_healthy_step"]) == ("healthy", 186)
