"""Telling local paths from fsspec URLs."""

import os
import re
from typing import Any, TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")


def local_path(path: StrPath) -> str | None:
    """The path on this machine, or None for a remote URL."""
    text = os.fsdecode(path)
    if text.startswith("file://"):
        return text.removeprefix("file://")
    return None if _URL.match(text) else text


def remote_filesystem(url: StrPath) -> tuple[Any, str]:
    """The fsspec file system for a URL, and the path within it."""
    from fsspec.core import url_to_fs  # slow to import, and most runs are local

    filesystem, path = url_to_fs(os.fsdecode(url))
    return filesystem, path
