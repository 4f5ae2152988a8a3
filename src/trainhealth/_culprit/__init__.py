"""Naming the sample or module behind a failure.

`guard` and `scan` notice a failure and hand it to `investigation`, which reaches a `finding` by
experiments: `replay` runs a batch without side effects, `tracing` says where a bad number began,
and `isolation` says which samples bring it about.
"""

from .finding import Finding
from .guard import Guard
from .scanning import scan

__all__ = ["Finding", "Guard", "scan"]
