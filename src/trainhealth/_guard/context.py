"""What a loop or a framework tells the monitor when training begins."""

from collections.abc import Callable
from dataclasses import dataclass

from .._diagnose.finding import Describe
from .._layers import LayerWatcher
from .._model.optimizers import Stepper
from .._writer.writer import SummaryWriter
from .protection import Protection
from .rollback import Rollback
from .weights import Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingContext:
    """One run. From `weights` on, it is a framework's."""

    #: The last step that the model has been trained on.
    last_step: int
    #: None for a run with no optimizer.
    stepper: Stepper | None
    #: Without it, steps are only watched.
    protection: Protection | None = None
    #: Needs `protection` and a watchdog.
    rollback: Rollback | None = None
    layers: LayerWatcher | None = None
    #: Given where the monitor hears of checkpoints.
    weights: Weights | None = None
    #: Whether a step's loss is the sum of its batches' losses, rather than their mean.
    sums_losses: bool = False
    #: How many processes are to share the watchdog's verdicts.
    ranks: int = 1
    #: Counts the bad losses, and is saved with the monitor's state.
    writer: SummaryWriter | None = None
    #: Turns a dataset index into text.
    describe: Describe | None = None
    resumed_from: str | None = None
    #: Whether a checkpoint is there, on the ranks that write them.
    exists: Callable[[str], bool] | None = None
    #: Is given each step's loss once the watchdog has judged it. That is the same on all ranks.
    on_judged: Callable[[float], None] = lambda loss: None
    #: Is called when the watchdog stops the run, before it names a checkpoint.
    on_stop: Callable[[], None] = lambda: None
    #: Is given the checkpoint that a stop names, and says how to resume it at a lower rate.
    lower_rate: Callable[[str], str] = lambda path: ""
    #: Is given the step that a rollback went back to, and the checkpoints that it has abandoned.
    on_rollback: Callable[[int, list[str]], None] = lambda step, paths: None
