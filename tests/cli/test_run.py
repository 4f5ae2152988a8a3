"""`trainhealth run`, on scripts that know nothing of trainhealth."""

import json
import os
import re
import signal
import sys
import textwrap

import pytest

from support.chat_server import ChatServer
from support.events import read_scalars
from support.processes import run_python

SHOW = """
    import json, sys
    print(json.dumps([sys.argv, __name__, sys.path, "torch" in sys.modules]))
    sys.exit(7)
"""


@pytest.fixture
def script(tmp_path):
    def write(code, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(code))

    return write


@pytest.fixture
def run(tmp_path):
    def start(*arguments, **environment):
        options = {"cwd": tmp_path, "env": os.environ | environment, "check": False}
        return run_python("-m", "trainhealth", "run", *arguments, **options)

    return start


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"]])
def test_the_script_runs_as_under_python_and_before_any_import_of_torch(
    script, run, start, tmp_path
):
    script(SHOW)
    command = [*start, "--patience", "x", "-m", "--", "--help", "a b"]
    plain, ours = run_python(*command, cwd=tmp_path, check=False), run("--patience", "3", *command)
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert re.fullmatch("trainhealth: watched nothing: .*\n", ours.stderr)
    assert json.loads(ours.stdout)[3] is False


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_the_status_of_a_signal_is_passed_on(script, run):
    script("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert run("train.py").returncode == -signal.SIGTERM


def test_the_environments_own_sitecustomize_still_runs(script, run, tmp_path):
    script("print('theirs')", "sitecustomize.py")
    script("import sitecustomize; print(sitecustomize.__file__)")
    done = run("train.py", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert done.stdout.split() == ["theirs", "theirs", str(tmp_path / "sitecustomize.py")]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name the script"),
        (["nosuch.py"], "'nosuch.py' is neither a script nor a command"),
        (["--webhook", "ftp://secret", "train.py"], "--webhook: The webhook's URL must"),
    ],
)
def test_wrong_usage_is_status_2(run, arguments, complaint):
    done = run(*arguments)
    assert done.returncode == 2
    assert complaint in done.stderr


def test_a_spawned_worker_of_a_command_is_stopped_and_alerts(script, run, tmp_path):
    script("""
        import multiprocessing, sys

        def train():
            import trainhealth._writer.watchdog_link  # ours imports torch's, not the script
            from tensorboardX import SummaryWriter
            from torch.utils import tensorboard

            assert tensorboard.SummaryWriter is SummaryWriter
            writer = SummaryWriter("logs")
            for step in range(9):
                writer.add_scalar("loss", float("nan"), step)
                writer.add_scalar("error", float("nan") if step > 2 else 1.0, step)

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=train)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
    """)
    python = os.path.basename(sys.executable)
    with ChatServer() as server:
        options = ["--patience", "2", "--tags", "err*,other"]
        done = run(*options, python, "train.py", TRAINHEALTH_WEBHOOK=server.url, PATH="")
    assert done.returncode == 1
    assert "NonFiniteLossError: 'error' was NaN for 2 steps in a row (3 to 4)" in done.stderr
    assert [(body["kind"], body["step"]) for body in server.bodies] == [("stopped", 4)]
    assert read_scalars(tmp_path / "logs")["error"] == [(0, 1), (1, 1), (2, 1)]


def test_accelerates_own_tracker_is_stopped(script, run):
    script("""
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir="logs")
        accelerator.init_trackers("run", config={"lr": 0.1})
        for step in range(20):
            accelerator.log({"loss": float("nan") if step > 2 else 1.0}, step=step)
    """)
    done = run("train.py")
    assert done.returncode == 1
    assert "NonFiniteLossError: 'loss' was NaN for 5 steps in a row (3 to 7)" in done.stderr
