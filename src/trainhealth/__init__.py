"""A training-health logging sink for PyTorch.

The public names are imported on first use, so that `import trainhealth` costs no torch import.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _pickles  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "Alert",
    "Counts",
    "DivergenceError",
    "Finding",
    "Guard",
    "NonFiniteLossError",
    "Rollback",
    "SummaryWriter",
    "TrainingHealthError",
    "Watchdog",
    "Webhook",
    "dumps",
    "install",
    "load_json",
    "loads",
    "protect",
    "sanitize",
    "save_json",
    "scan",
    "watch",
]

_HOMES = {
    "._alerts.alert": ("Alert",),
    "._alerts.webhook": ("Webhook",),
    "._counts": ("Counts",),
    "._diagnose.finding": ("Finding",),
    "._diagnose.scan": ("scan",),
    "._errors": ("DivergenceError", "NonFiniteLossError", "TrainingHealthError"),
    "._guard.guard": ("Guard", "protect"),
    "._layers": ("watch",),
    "._rollback.settings": ("Rollback",),
    "._json": ("dumps", "load_json", "loads", "sanitize", "save_json"),
    "._watchdog.watchdog": ("Watchdog",),
    "._writer.install": ("install",),
    "._writer.writer": ("SummaryWriter",),
}

if _TYPE_CHECKING:
    from ._alerts.alert import Alert
    from ._alerts.webhook import Webhook
    from ._counts import Counts
    from ._diagnose.finding import Finding
    from ._diagnose.scan import scan
    from ._errors import DivergenceError, NonFiniteLossError, TrainingHealthError
    from ._guard.guard import Guard, protect
    from ._json import dumps, load_json, loads, sanitize, save_json
    from ._layers import watch
    from ._rollback.settings import Rollback
    from ._watchdog.watchdog import Watchdog
    from ._writer.install import install
    from ._writer.writer import SummaryWriter
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(_import_module(home, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
