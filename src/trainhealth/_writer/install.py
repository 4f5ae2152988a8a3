"""Putting our `SummaryWriter` in place of torch's and tensorboardX's, for code that we cannot edit.

Nothing here imports torch before the program does, because a script may set `OMP_NUM_THREADS` or
`CUDA_VISIBLE_DEVICES` first, and `trainhealth run` reaches helper processes that never need it.
"""

import functools
import gc
import json
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from .._errors import TrainingHealthError
from .._log import log
from .defaults import installed_options, run_options

_VARIABLE = "TRAINHEALTH_RUN"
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
    _watch_imports()


install.__module__ = "trainhealth"


def environment_for(settings: Mapping[str, Any], webhook: str | None) -> dict[str, str]:
    """What tells the processes of `trainhealth run` how to make their watchdogs."""
    return {_VARIABLE: json.dumps({"settings": settings, "webhook": webhook})}


def install_from_environment() -> None:
    """As `install`, at the start of each such process."""
    if saved := os.environ.get(_VARIABLE):
        run_options["watchdog"] = functools.partial(_watchdog, **json.loads(saved))
        _watch_imports()


def _watchdog(settings: Mapping[str, Any], webhook: str | None) -> object:
    """One for each writer: two writers may use one tag for different curves."""
    from .._alerts.webhook import Webhook
    from .._watchdog.watchdog import Watchdog

    return Watchdog(**settings, alerts=[Webhook(webhook)] if webhook else [])


def _watch_imports() -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    with _watcher.importing():
        pass


def _replace_imported() -> None:
    for name in _LIGHTNING_LOGGERS:
        if logger := getattr(sys.modules.get(name), "TensorBoardLogger", None):
            _pass_on_verdicts(logger)
    found = [getattr(sys.modules.get(name), "SummaryWriter", None) for name in _PACKAGES]
    if any(found):
        from .writer import SummaryWriter

        for stock in found:
            if isinstance(stock, type) and not issubclass(stock, SummaryWriter):
                _rebind(stock, SummaryWriter)
                _rebase_subclasses(stock, SummaryWriter)


@functools.cache
def _pass_on_verdicts(logger: Any) -> None:
    """Lightning's logger turns any error of `add_scalar` into "you tried to log nan"."""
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
        if any(subclass in type(it).__mro__ for it in gc.get_referrers(*_family(subclass))):
            log.warning(
                "%s remains the original writer, because one exists already. "
                "Call trainhealth.install() earlier.",
                subclass.__qualname__,
            )
        else:
            subclass.__bases__ = tuple(ours if it is stock else it for it in subclass.__bases__)


def _family(parent: type) -> list[type]:
    children: list[type] = parent.__subclasses__()
    return [parent, *(it for child in children for it in _family(child))]


class _ImportWatcher(threading.local):
    """A finder on `sys.meta_path` that replaces a package's writer as soon as it is imported.

    Our own modules import torch's, and our class does not exist until they are through. So they
    are watched too, and the replacing waits for the end of this thread's outermost import.
    """

    _depth = 0
    _searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._searching or not (
            name in _PACKAGES + _LIGHTNING_LOGGERS or name.startswith("trainhealth.")
        ):
            return None
        self._searching = True  # another such finder may ask us in turn
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = cast(Any, _WatchedLoader(spec.loader))
        return spec

    @contextmanager
    def importing(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
            if self._depth == 1:
                _replace_imported()
        finally:
            self._depth -= 1


class _WatchedLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with _watcher.importing():
            self._loader.exec_module(module)


_watcher = _ImportWatcher()
