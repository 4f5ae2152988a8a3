"""Working under both of Lightning's packages.

`lightning.pytorch` and `pytorch_lightning` hold the same code as unrelated classes. Installing the
first brings the second, so which is there does not tell which the user's Trainer comes from.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING


def _installed() -> list[ModuleType]:
    packages, failures = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(import_module(name))
        except ImportError as error:
            failures.append(error)
    if not packages:
        raise ModuleNotFoundError(
            "trainhealth.integrations.lightning needs Lightning: "
            'pip install "trainhealth[lightning]"',
            name="lightning",
        ) from failures[0]
    return packages


PACKAGES = _installed()

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import TensorBoardLogger as StockLogger
else:

    class Callback(*(package.Callback for package in PACKAGES)):
        pass

    # Two loggers cannot be bases of one class: each constructor would call the other's.
    StockLogger = PACKAGES[0].loggers.TensorBoardLogger

__all__ = ["PACKAGES", "Callback", "StockLogger"]
