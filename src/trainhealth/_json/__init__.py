"""Strict JSON for what checkpoints hold, NaN and Inf included.

Nothing here imports torch or numpy: whoever holds a tensor or an array has imported them already.
"""

from .dump import dumps, save_json
from .load import load_json, loads
from .walk import sanitize

__all__ = ["dumps", "load_json", "loads", "sanitize", "save_json"]
