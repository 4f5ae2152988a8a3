"""The private names that released pickles hold, and what answers to them today.

pickle imports a module by name and then looks in `sys.modules`, so an entry there is enough.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace  # noqa: F401 (named below)

#: By released module and name: the module and name of today.
_MOVED = {
    "_watch.watchdog": {"Watchdog": "_watchdog.watchdog:Watchdog"},
    "_writer.feed": {"Feed": "_writer.watchdog_link:WatchdogLink"},
    "integrations._monitor": {"Monitor": "_pickles:watchdog_of_monitor"},
    "integrations._huggingface.board": {
        "Board": "_pickles:SimpleNamespace",
        "_Mean": "_pickles:SimpleNamespace",
    },
    "integrations._huggingface.saved": {
        "_save_strictly": "integrations._huggingface.checkpoints:_save_strictly"
    },
}


def watchdog_of_monitor(watchdog: object, *_: str) -> object:
    return watchdog


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        home = _MOVED[self.__name__.removeprefix("trainhealth.")].get(name)
        if home is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = home.partition(":")
        return getattr(import_module(f"trainhealth.{module}"), attribute)


sys.modules.update({f"trainhealth.{name}": _MovedModule(f"trainhealth.{name}") for name in _MOVED})
