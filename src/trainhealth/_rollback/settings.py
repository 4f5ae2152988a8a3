"""`Rollback`: what a user may set."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._checks import positive_integer, positive_number
from .._fs import StrPath, local_path
from .._values.tensors import describe, require


@dataclass(frozen=True)
class Rollback:
    """How a run goes back after a failure. For `rollback=` of `protect` and of the callbacks.

    Args:
        every: Steps between snapshots. By default 25, or 100 with a `directory`, growing to 3% of
            the run's length, up to ten times as many.
        attempts: The usual error is raised when trouble returns after so many rollbacks in a row.
        lr_factor: The learning rate is multiplied by this each time that trouble returns.
            With 1, the rate is never changed.
        directory: A local directory to keep the snapshots in, instead of host memory.
        also: Objects with `state_dict` and `load_state_dict` that go back too, such as an EMA.
    """

    __module__ = "trainhealth"

    every: int | None = None
    attempts: int = 5
    lr_factor: float = 0.5
    directory: StrPath | None = None
    also: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.every is not None:
            positive_integer(self.every, "every")
        positive_integer(self.attempts, "attempts")
        if positive_number(self.lr_factor, "lr_factor") > 1:
            raise ValueError(f"lr_factor must be at most 1, got {self.lr_factor!r}")
        if self.directory is not None:
            is_path = isinstance(self.directory, str | os.PathLike) and self.directory != ""
            require(is_path, "directory", "a path", self.directory)
            if local_path(self.directory) is None:
                raise ValueError("directory must be on a local or mounted disk, got a URL")
        also: Any = () if self.also is None else self.also
        is_many = isinstance(also, Iterable) and not isinstance(also, str | Mapping)
        is_one = _has_state(also) or not is_many
        object.__setattr__(self, "also", (also,) if is_one else tuple(also))
        for owner in self.also:
            wanted = "an object with state_dict and load_state_dict"
            require(_has_state(owner), "each of also", wanted, owner)


def _has_state(owner: object) -> bool:
    has_methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return has_methods and not isinstance(owner, type)


def settings_of(rollback: Rollback | bool | None) -> Rollback | None:
    """What `rollback=` asks for."""
    if isinstance(rollback, bool | None):
        return Rollback() if rollback else None
    if not isinstance(rollback, Rollback):
        raise TypeError(f"rollback must be True or a Rollback(...), got {describe(rollback)}")
    return rollback
