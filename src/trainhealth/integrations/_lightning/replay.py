"""A module's `training_step` as a `loss_fn`: it logs nothing, and steps nothing."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ..._wrappers import Wrappers

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MANUAL_CALLS = ("toggle_optimizer", "untoggle_optimizer", "clip_gradients", "zero_grad")


class _ReachedBackward(BaseException):
    """Carries the loss out of `training_step`, past any `except Exception` of the user's."""


def loss_in(outputs: Any) -> torch.Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if isinstance(loss, torch.Tensor) else None


def replayed_loss(trainer: "Trainer", batch: Any, batch_idx: int) -> torch.Tensor:
    """Run `training_step` on a batch, and return its loss.

    With manual optimization it is the first loss: the later ones follow from an update.
    """
    module, wrappers = trainer.lightning_module, Wrappers()
    index = [batch_idx] if len(inspect.signature(module.training_step).parameters) > 1 else []
    try:
        for name in ("log", "log_dict"):
            wrappers.replace(module, name, _do_nothing)
        if not module.automatic_optimization:
            _prevent_updates(trainer, wrappers)
        with trainer.precision_plugin.train_step_context():
            outputs = module.training_step(trainer.strategy.batch_to_device(batch), *index)
    except _ReachedBackward as reached:
        (outputs,) = reached.args
    finally:
        wrappers.remove()
    loss = loss_in(outputs)
    return torch.zeros(()) if loss is None else loss  # the module has left this batch out


def _prevent_updates(trainer: "Trainer", wrappers: Wrappers) -> None:
    module = trainer.lightning_module
    wrappers.replace(module, "manual_backward", _leave_with)
    for name in _MANUAL_CALLS:
        wrappers.replace(module, name, _do_nothing)
    given = module.optimizers()
    for optimizer in [*trainer.optimizers, *(given if isinstance(given, list) else [given])]:
        wrappers.replace(optimizer, "zero_grad", _do_nothing)
        wrappers.replace(optimizer, "step", _call_closure)
    for config in trainer.lr_scheduler_configs:
        wrappers.replace(config.scheduler, "step", _do_nothing)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _call_closure(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
    return closure and closure()


def _leave_with(loss: torch.Tensor, *_: Any, **__: Any) -> NoReturn:
    raise _ReachedBackward(loss)
