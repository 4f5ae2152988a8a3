"""The command line. Nothing here imports torch, and what is slow to import waits until needed.

`_logs` turns files into runs, and `_report` judges a run and says the result.
"""

from .commands import main

__all__ = ["main"]
