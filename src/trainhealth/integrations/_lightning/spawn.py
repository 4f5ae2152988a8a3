"""Bringing the watchdog's error back from spawned or forked processes as itself.

torch raises only the text of a child's traceback in the parent. So the child adds a note to its
error, from which the parent makes it again.
"""

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from torch.multiprocessing.spawn import ProcessRaisedException

from ..._errors import DivergenceError, NonFiniteLossError, TrainingHealthError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PREFIX = "For the parent process: "
_ERRORS = {it.__name__: it for it in (TrainingHealthError, NonFiniteLossError, DivergenceError)}


def address_to_parent(trainer: "Trainer", error: TrainingHealthError) -> None:
    if hasattr(trainer.strategy.launcher, "_start_method"):
        fields = {name: value for name, value in vars(error).items() if name != "__notes__"}
        error.add_note(_PREFIX + json.dumps([type(error).__name__, str(error), fields]))


def raise_in_parent(trainer: "Trainer", exception: BaseException) -> None:
    """If `exception` carries a child's verdict, have that raised once Lightning has cleaned up."""
    if not isinstance(exception, ProcessRaisedException):
        return
    if not (notes := re.findall(f"^{_PREFIX}(.+)$", str(exception), re.MULTILINE)):
        return
    name, message, fields = json.loads(notes[-1])
    if "ranks" in fields:
        fields["ranks"] = tuple(fields["ranks"])
    teardown: Callable[[], None] = trainer._teardown

    # Raising at once would keep the later callbacks and the loggers from hearing of it.
    def teardown_and_raise() -> NoReturn:
        del trainer._teardown
        teardown()
        trainer.state.stage = None
        raise _ERRORS[name](message, **fields) from exception

    vars(trainer)["_teardown"] = teardown_and_raise
