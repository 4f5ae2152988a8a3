"""Keeping the checkpoint from before the trouble, whatever `save_total_limit` rotates.

Every checkpoint is written as usual. One that is still needed goes by another name during the save,
so rotation neither counts nor deletes it. The first save that does not need it rotates it away.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .._checkpoints import Checkpoint
from .._monitor import Monitor
from . import saved


def save_checkpoint(
    trainer: Trainer,
    monitor: Monitor,
    save: Callable[..., None],
    model: Any,
    trial: Any,
    **kwargs: Any,
) -> None:
    """Wraps `Trainer._save_checkpoint`."""
    args, state = trainer.args, trainer.state
    run_folder = trainer._get_output_dir(trial)
    folder = os.path.join(run_folder, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
    coming = Checkpoint(folder, state.global_step, monitor.weights_are_sound())
    with ExitStack() as stack:
        if args.should_save:
            saved.save(folder, state, monitor.state_dict())
        if args.should_save and args.save_total_limit:
            _backdate_abandoned(run_folder, state.global_step)
            # The Trainer keeps the best one itself, and checks that it is there.
            in_use = {os.path.realpath(it) for it in (folder, state.best_model_checkpoint) if it}
            needed = monitor.needed(coming, final=trainer.control.should_training_stop)
            for path in set(map(os.path.realpath, needed)) - in_use:
                if os.path.dirname(path) == os.path.realpath(run_folder):
                    stack.enter_context(_hidden(path))
        save(model, trial, **kwargs)
    monitor.checkpoints.add(coming)


def _backdate_abandoned(run_folder: str, step: int) -> None:
    """Have rotation begin with the checkpoints of later steps, which a resume has left behind.

    It goes by age, but by number if all ages are within a second, and would then keep just those.
    """
    paths = list(Path(run_folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*"))
    for path in paths:
        with suppress(OSError, ValueError):
            if int(path.name.rpartition("-")[2]) > step:
                earlier = min(it.stat().st_mtime for it in paths) - 2
                os.utime(path, (earlier, earlier))


@contextmanager
def _hidden(path: str) -> Iterator[None]:
    folder, name = os.path.split(path)
    alias = os.path.join(folder, f"kept-{name}")
    while os.path.lexists(alias):  # from a run that was killed during a save
        alias += "_"
    os.rename(path, alias)
    try:
        yield
    finally:
        os.rename(alias, path)
