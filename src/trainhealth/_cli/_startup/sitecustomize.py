"""`trainhealth run` puts this folder on PYTHONPATH, so each Python of the job starts here.

That may be any Python that the script calls, however old and whatever it has installed.
"""

import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != folder]

    # The environment's own module of this name, which this one hides.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        if importlib.util.find_spec("trainhealth"):
            importlib.import_module("trainhealth._attach.start").start()
        elif importlib.util.find_spec("torch"):
            sys.stderr.write(f"trainhealth is not installed for {sys.executable}: not watching.\n")


_start()
