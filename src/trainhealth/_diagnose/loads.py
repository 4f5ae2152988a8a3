"""When a state was last loaded into the model or an optimizer, and whether it came back whole."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from .._hooks import Handle
from .._model.hooks import hidden_from_copies
from .._values.tensors import elements
from .finding import Finding, Verdict

#: Trouble that begins within so many steps of a load is put down to it.
_SOON = 20
#: A sound Adam moves no weight by more than about ten times the learning rate.
_HUGE_UPDATE = 100


class Loads:
    """Notes the loads of a state. `step` gives the number of the step in progress."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._loaded_at: int | None = None
        self._damage = ""

    def watch(
        self, model: nn.Module, optimizers: list[Optimizer], on_damage: Callable[[Finding], None]
    ) -> Handle:
        """Hook the loads. The method `on_damage`, held weakly, is told of a damaged state."""
        report = weakref.WeakMethod(on_damage)

        def on_load(owner: object, *_: object) -> None:
            self._loaded_at = self._step()
            if isinstance(owner, Optimizer):
                with contextlib.suppress(Exception):  # a state of a form that we do not know
                    self._damage = _damage(owner)
                if self._damage and (method := report()):
                    finding = Finding("optimizer", _symptom="Damaged optimizer state")
                    method(replace(finding, step=self._loaded_at, _reason=self._damage))

        for optimizer in optimizers:  # most programs load before they call `protect`
            if self._step() > 1 or any(state.get("step", 1) for state in optimizer.state.values()):
                on_load(optimizer)
        handles = []
        owners: list[nn.Module | Optimizer] = [model, *optimizers]
        for owner in owners:
            with contextlib.suppress(AttributeError, RuntimeError):  # it takes no hooks
                handles.append(owner.register_load_state_dict_post_hook(on_load))
        return hidden_from_copies(handles)

    def blame_jump(self, onset: int) -> Finding | None:
        """A finding for a rise of the loss that began at this step, if that was after a load."""
        verdict: Verdict = "optimizer" if self._damage else "weights"
        advice = self.advice(onset)
        finding = Finding(verdict, step=onset, _symptom="A jump of the loss", _reason=advice)
        return finding if advice else None

    def advice(self, onset: int | None = None) -> str:
        """Advice on trouble that began at this step, or else now: "" unless it follows a load."""
        onset = self._step() if onset is None else onset
        if self._loaded_at is None or not 0 <= onset - self._loaded_at <= _SOON:
            return ""
        check = "Check that the weights, the optimizer's state and the scheduler came back whole."
        return f"It follows the load of a state at step {self._loaded_at}. {self._damage or check}"


def _damage(optimizer: Optimizer) -> str:
    """Describe Adam's moments if no gradients could have made them so, or return ""."""
    lost, are_all_zero = 0, set()
    for group in optimizer.param_groups:
        for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
            # A distributed checkpoint makes one empty step to set the state up.
            if "exp_avg_sq" in state and "exp_avg" in state and state.get("step", 0) > 1:
                first, second = elements(state["exp_avg"]), elements(state["exp_avg_sq"])
                lost += int(((second == 0) & (first.abs() > _HUGE_UPDATE * group["eps"])).sum())
                are_all_zero.add(not second.any())
    if not lost and are_all_zero != {True}:
        return ""
    which = f"{lost:,} weights whose first moment is not" if lost else "all weights"
    return (
        f"The optimizer's state came back zeroed or rounded: exp_avg_sq is 0 for {which}, so the "
        "next updates may be far too large. Save the state whole and in float32, or start a new "
        "optimizer with a warm-up."
    )
