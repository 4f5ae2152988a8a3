"""For the Hugging Face `Trainer`."""

from ._huggingface.callback import HealthCallback

__all__ = ["HealthCallback"]
