"""The options that `install` and `trainhealth run` have set for every writer. Imports no torch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._hooks import Hooks

#: The constructor's positional arguments. Only tensorboardX has the last three in this place.
_POSITIONS = ("log_dir", "comment", "purge_step", "max_queue", "flush_secs", "filename_suffix")
_POSITIONS_OF_X = ("write_to_disk", "log_dir", "comet_config")

#: The options of `trainhealth run`, and those of `install`, which take precedence.
run_options: dict[str, Any] = {}
installed_options: dict[str, Any] = {}
#: Are given each new writer.
writer_hooks: Hooks[Any] = Hooks()

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def with_installed_options(constructor: _Constructor) -> _Constructor:
    """Fill in the arguments that a caller leaves out."""

    @functools.wraps(constructor)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        names = _POSITIONS
        if len(names) < len(args) <= len(names) + len(_POSITIONS_OF_X):
            kwargs |= zip(("logdir", *names[1:], *_POSITIONS_OF_X), args, strict=False)
            args = ()
        defaults = (run_options | installed_options).items()
        given = names[: len(args)]
        kwargs = {name: value for name, value in defaults if name not in given} | kwargs
        from .._watchdog.watchdog import Watchdog

        if callable(make := kwargs.get("watchdog")) and not isinstance(make, Watchdog):
            kwargs["watchdog"] = make()
        constructor(self, *args, **kwargs)
        writer_hooks(self)

    return cast(_Constructor, construct)
