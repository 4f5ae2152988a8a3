"""Where a writer's events go, and the names of the directories below it."""

import hashlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from .._paths import local_path
from .files import EventFile, LocalFile, NoFile, RemoteFile
from .pace import Pace, RemotePace

_NAME_BYTES = 200
_RUN_BYTES = 700
# Control codes; the word that marks a directory entry as an event file; what Windows forbids.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f]|(?<=tf)e(?=vents)" + (r'|[<>:"\\|?*]|[. ]$' if os.name == "nt" else "")
)


@dataclass(frozen=True, slots=True)
class Destination:
    #: An absolute path or a URL.
    root: str
    suffix: str
    flush_secs: float
    #: Seconds after which a wait for the file system is given up.
    timeout: float
    enabled: bool

    @property
    def remote(self) -> bool:
        return self.enabled and local_path(self.root) is None

    def directory(self, run: str) -> str:
        """`run` is "" for the root, or comes from `run_name`."""
        return f"{self.root.rstrip('/')}/{run}" if run else self.root

    def file(self, run: str, purge_step: int | None, on_loss: Callable[[str], None]) -> EventFile:
        if not self.enabled:
            return NoFile()
        if self.remote:
            return RemoteFile(self.directory(run), self.suffix, purge_step)
        return LocalFile(self.directory(run), self.suffix, purge_step, on_loss)

    def pace(self) -> Pace:
        return RemotePace(self.flush_secs, time.monotonic()) if self.remote else Pace()


def run_name(text: str) -> str:
    """A relative path that reads like `text`, stays within the root and can be created."""
    name = "/".join(_component(part) for part in text.split("/") if part not in ("", "."))
    return name if len(name.encode()) <= _RUN_BYTES else _digest(name.replace("/", "_"))


def _component(part: str) -> str:
    if part == "..":
        return "%2e%2e"
    part = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02x}", part)
    part = part.replace("::", "%3a%3a")  # fsspec's separator for chained URLs
    return part if len(part.encode()) <= _NAME_BYTES else _digest(part)


def _digest(name: str) -> str:
    start = name.encode()[: _NAME_BYTES - 17].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"
