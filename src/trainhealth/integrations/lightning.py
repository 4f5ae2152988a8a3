"""For PyTorch Lightning, whether it is imported as `lightning` or as `pytorch_lightning`."""

from ._lightning.callback import HealthCallback
from ._lightning.logger import TensorBoardLogger

__all__ = ["HealthCallback", "TensorBoardLogger"]
