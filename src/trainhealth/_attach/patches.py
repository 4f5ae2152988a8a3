"""The functions of torch and the frameworks that `trainhealth run` wraps, once they are imported.

Each wrapper reports the call, and otherwise does just what the original does.
"""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._imports import imported
from .options import Options

if TYPE_CHECKING:
    from .job import Job
    from .loops import Loops

_TRANSFORMERS = "transformers.trainer"
_LIGHTNINGS = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


class Patches:
    """Wraps each library once. `job` and `loops` give this process's, which may be a fork."""

    MODULES = "torch", _TRANSFORMERS, *_LIGHTNINGS

    def __init__(
        self, options: Options, job: Callable[[], "Job"], loops: Callable[[], "Loops"]
    ) -> None:
        self._options, self._job, self._loops = options, job, loops
        self._patched: set[str] = set()

    def apply(self) -> None:
        for module in self.MODULES:
            owner = imported(module, "optim" if module == "torch" else "Trainer")
            if owner is None or module in self._patched:
                continue
            self._patched.add(module)
            if module == "torch":
                self._patch_torch(sys.modules[module])
            elif module == _TRANSFORMERS:
                _wrap(owner, "train", self._train)
            else:
                _wrap(owner, "fit", self._fit)

    def _patch_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import (
            register_optimizer_step_post_hook,
            register_optimizer_step_pre_hook,
        )

        from .._lifecycle import record_exits
        from .._values.tensors import eager

        record_exits()  # before the first step, since `sys.exit(main())` looks the name up first

        @eager
        def before_step(optimizer: Any, *_: object) -> None:
            self._loops().skip_if_bad(optimizer)

        @eager
        def after_step(optimizer: Any, *_: object) -> None:
            self._loops().after_step(optimizer)

        register_optimizer_step_post_hook(after_step)
        _wrap(torch.optim.Optimizer, "__init__", self._init_optimizer)
        _wrap(torch.autograd, "backward", self._backward)
        # TorchScript knows its built-in functions by identity.
        torch.jit._builtins._register_builtin(torch.autograd.backward, "aten::backward")
        _wrap(torch.amp.GradScaler, "scale", self._scale_loss)
        _wrap(torch.amp.GradScaler, "step", self._step_scaler)
        if self._options.protect:
            register_optimizer_step_pre_hook(before_step)
            _wrap(torch.utils.data.DataLoader, "__iter__", self._iterate)

    def _init_optimizer(self, init: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self._loops().note_optimizer(optimizer)

    def _backward(
        self, backward: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        loops = self._loops()
        is_recorded = loops.before_backward(tensors, grad_tensors)
        backward(tensors, grad_tensors, *args, **kwargs)
        if is_recorded:
            loops.after_backward()

    def _scale_loss(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaled is not outputs and not sys.modules["torch"].compiler.is_compiling():
            self._loops().note_scaled(scaler, outputs, scaled)
        return scaled

    def _step_scaler(
        self, step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = step(scaler, optimizer, *args, **kwargs)
        self._loops().after_scaler_step(optimizer)
        return result

    def _iterate(self, iterate: Any, loader: Any) -> Any:
        tracked = self._loops().tracked(loader)
        return iterate(loader) if tracked is None else tracked

    def _train(self, train: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        from ..integrations.huggingface import HealthCallback

        callbacks = trainer.callback_handler.callbacks
        with self._job().under_framework(HealthCallback, callbacks, trainer.add_callback):
            return train(trainer, *args, **kwargs)

    def _fit(self, fit: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        from ..integrations.lightning import HealthCallback

        add = functools.partial(trainer.callbacks.insert, 0)  # checkpoints must stay the last
        with self._job().under_framework(HealthCallback, trainer.callbacks, add):
            return fit(trainer, *args, **kwargs)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the function go to `wrapper`, which is given the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
