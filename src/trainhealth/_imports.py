"""Acting on a module as soon as the program has imported it, and never importing it first."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any, cast

_watched: set[str] = set()
_callbacks: dict[Callable[[], None], None] = {}


def after_imports(names: Iterable[str], callback: Callable[[], None]) -> None:
    """Call `callback` now, and after each import of these modules. It may be called needlessly."""
    _watched.update(names)
    _callbacks[callback] = None
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    with _watcher.importing():
        pass


def imported(module: str, name: str) -> Any:
    """An attribute of a module, or None if the program has not imported that."""
    return getattr(sys.modules.get(module), name, None)


class _ImportWatcher(threading.local):
    """A finder on `sys.meta_path` that runs the callbacks.

    Our own modules import torch's, and our classes do not exist until they are through. So they
    are watched too, and the callbacks wait for the end of this thread's outermost import.
    """

    _depth = 0
    _searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._searching or not (name in _watched or name.startswith("trainhealth.")):
            return None
        self._searching = True  # another such finder may ask us in turn
        try:
            # Old finders have only `find_module`.
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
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
            for callback in list(_callbacks) if self._depth == 1 else ():
                callback()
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
