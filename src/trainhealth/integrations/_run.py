"""What a framework's callback tells the monitor when training begins."""

from collections.abc import Callable
from dataclasses import dataclass

from .._writer.writer import SummaryWriter
from ._weights import Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    weights: Weights
    #: The last step that the model has been trained on.
    last_step: int
    #: How many processes train it together.
    ranks: int
    writer: SummaryWriter | None
    resumed_from: str | None
    #: Whether a checkpoint is there, on the ranks that write them.
    exists: Callable[[str], bool] | None
    #: Is given each step's loss once the watchdog has judged it. That is the same on all ranks.
    on_judged: Callable[[float], None] = lambda loss: None
    #: Is called when the watchdog stops the run, before it names a checkpoint.
    on_stop: Callable[[], None] = lambda: None
