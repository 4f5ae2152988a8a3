"""Putting our `SummaryWriter` in place of torch's and tensorboardX's, for code that we cannot edit.

Nothing here imports torch before the program does, because a script may set `OMP_NUM_THREADS` or
`CUDA_VISIBLE_DEVICES` first, and `trainhealth run` reaches helper processes that never need it.
"""

import functools
import gc
import sys
from types import ModuleType
from typing import Any

from .._errors import TrainingHealthError
from .._imports import after_imports, imported
from .._log import log
from .defaults import installed_options

_PACKAGES = ("torch.utils.tensorboard", "tensorboardX")
_LIGHTNING_LOGGERS = (
    "lightning.fabric.loggers.tensorboard",
    "lightning_fabric.loggers.tensorboard",
)
_SCRIPTS = ("__main__", "__mp_main__")


def install(**writer_options: Any) -> None:
    """Make torch's and tensorboardX's `SummaryWriter` trainhealth's, in this process.

    That includes the modules that have imported or subclassed one already, but not the writers that
    exist. The options replace those of an earlier call.

    Args:
        writer_options: Defaults for every writer from now on. A `watchdog` is shared by them all,
            unless it is given as a function that makes one, such as the class `Watchdog` itself.
    """
    from .writer import SummaryWriter

    # So that a wrong option fails here, and not deep inside a library.
    SummaryWriter(**{**writer_options, "write_to_disk": False}).close()
    installed_options.clear()
    installed_options.update(writer_options)
    replace_writers()


install.__module__ = "trainhealth"


def replace_writers() -> None:
    """Replace the writers that have been imported, and the others as soon as they are."""
    after_imports(_PACKAGES + _LIGHTNING_LOGGERS, _replace_imported)


def _replace_imported() -> None:
    for name in _LIGHTNING_LOGGERS:
        if logger := imported(name, "TensorBoardLogger"):
            _pass_on_verdicts(logger)
    found = [imported(name, "SummaryWriter") for name in _PACKAGES]
    if any(found):
        from .writer import SummaryWriter

        for stock in found:
            if isinstance(stock, type) and not issubclass(stock, SummaryWriter):
                _rebind(stock, SummaryWriter)
                _rebase_subclasses(stock, SummaryWriter)


@functools.cache
def _pass_on_verdicts(logger: Any) -> None:
    """Make Lightning's logger raise the watchdog's errors, instead of "you tried to log nan"."""
    log_metrics = logger.log_metrics

    @functools.wraps(log_metrics)
    def unwrapping(*args: Any, **kwargs: Any) -> Any:
        try:
            return log_metrics(*args, **kwargs)
        except ValueError as error:
            if not isinstance(verdict := error.__cause__, TrainingHealthError):
                raise
        raise verdict

    logger.log_metrics = unwrapping


def _rebind(stock: type, ours: type) -> None:
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name.startswith("trainhealth."):
            continue
        names = object.__getattribute__(module, "__dict__")  # which loads no lazy module
        for key, value in list(names.items()):
            # The caller's script may have kept the original under another name, on purpose.
            if value is stock and (key == "SummaryWriter" or name not in _SCRIPTS):
                names[key] = ours


def _rebase_subclasses(stock: type, ours: type) -> None:
    subclass: type
    for subclass in stock.__subclasses__():
        if subclass is ours:
            continue
        if any(subclass in type(user).__mro__ for user in gc.get_referrers(*_family(subclass))):
            log.warning(
                "%s remains the original writer, because one exists already. "
                "Call trainhealth.install() earlier.",
                subclass.__qualname__,
            )
        else:
            bases = subclass.__bases__
            subclass.__bases__ = tuple(ours if base is stock else base for base in bases)


def _family(parent: type) -> list[type]:
    children: list[type] = parent.__subclasses__()
    return [parent, *(member for child in children for member in _family(child))]
