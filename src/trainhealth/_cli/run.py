"""`trainhealth run`: a script, unchanged, that is watched or protected in each of its processes.

This process becomes the script's Python, so arguments, signals, tracebacks and the exit status are
what they would be without it. The settings travel in the environment, with a `sitecustomize` that
reads them, and so reach whatever the script starts: ranks, spawned workers, the trials of a sweep.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .._attach.options import Options
from .._logs.files import InputError
from .._text import quoted


def run(command: Sequence[str], options: Options, *, is_module: bool) -> int:
    program = _program(command[1:] if command and command[0] == "--" else command, is_module)
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | options.as_environment()
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.name != "nt":
        os.execve(program[0], program, environment)
    # On Windows `exec` returns to the shell at once. The script gets Ctrl-C from the console.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(program, env=environment)


def _program(command: Sequence[str], is_module: bool) -> list[str]:
    if not command:
        raise InputError("name the script to run, as in: trainhealth run train.py")
    name, *arguments = command
    if is_module:
        return [sys.executable, "-m", *command]
    # A folder of that name, such as `accelerate` or `deepspeed` with settings in it, is no script.
    if os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        is_python = name.endswith(".py") or os.path.isdir(name) or not os.access(name, os.X_OK)
        return [sys.executable, *command] if is_python else [*command]
    beside_python = os.path.dirname(sys.executable)
    if launcher := shutil.which(name) or shutil.which(name, path=beside_python):
        return [launcher, *arguments]
    raise InputError(f"{quoted(name)} is neither a script nor a command")
