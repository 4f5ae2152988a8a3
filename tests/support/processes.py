"""Child processes, and waiting on conditions."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, check=True, **options):
    """Run this interpreter to its end, with its output captured."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


def wait_for(condition, seconds=60):
    """Return the condition's first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
