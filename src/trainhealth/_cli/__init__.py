"""The command line. Nothing here imports torch, and what is slow to import waits until needed.

`logs` turns files into runs, `diagnosis` judges a run, and `prose` and `schema` say the result.
"""

from .arguments import main

__all__ = ["main"]
