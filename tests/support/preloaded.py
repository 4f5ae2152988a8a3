"""Runs each script as `trainhealth run` would, in a fork of a process that has imported torch.

That saves the seconds of the imports. It reads a JSON line of the folder, the arguments and the
environment for each, and answers with the exit status. The output goes to files in the folder.
"""

import gc
import json
import os
import runpy
import sys
from contextlib import suppress
from unittest import mock

import torch._dynamo  # which an optimizer imports
import torch.utils.tensorboard  # noqa: F401

from trainhealth._attach.start import start
from trainhealth._cli import main


class Replaced(BaseException):
    """The command has come to where it would replace this process."""


def replace_process(program, arguments, environment):
    os.environ.update(environment)
    raise Replaced


gc.freeze()  # or each fork would copy and search all that torch has made, several times
for line in sys.stdin:
    folder, arguments, environment = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.chdir(folder)
    os.environ.update(environment)
    for number, name in ((1, "out.txt"), (2, "err.txt")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    if arguments:
        with mock.patch("os.execve", replace_process), suppress(Replaced):
            main(arguments)
        start()
    runpy.run_path("train.py", run_name="__main__")
    break
