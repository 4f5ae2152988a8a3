"""What the callbacks of both frameworks share: settings, pickles, and looking into a framework."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from torch import nn
from torch.optim import Optimizer

from .._checks import positive_integer
from .._diagnose.finding import Describe, Finding
from .._diagnose.replay import LossFn
from .._guard.hooks import ForwardHooks
from .._guard.injected import as_far_as_possible
from .._guard.optimizers import StepWrappers
from .._guard.step import GuardSettings, StepMonitor
from .._layers import LayerWatcher
from .._log import log
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._rollback.settings import Rollback, settings_of
from .._values.tensors import require
from .._watchdog.watchdog import Watchdog
from .._wrappers import Wrappers
from .._writer.writer import SummaryWriter
from ._run import RunMonitor

_PICKLE_VERSION = 1


class _Settings(NamedTuple):
    watchdog: Watchdog
    protect: bool
    rollback: Rollback | None
    watch_every: int | None
    describe: Describe | None


class MonitoringCallback:
    """The base of both `HealthCallback`s.

    Pickles as its settings and its state. A copy is not part of the run in progress.
    """

    #: The loss's tag, and how to show the watchdog a loss that the framework hides.
    _TAG: ClassVar[str] = ""
    _IF_BLIND: ClassVar[str] = ""

    _is_injected = False

    def __init__(
        self,
        watchdog: Watchdog | None = None,
        *,
        protect: bool = False,
        rollback: Rollback | bool | None = None,
        watch_every: int | None = None,
        describe: Describe | None = None,
    ) -> None:
        if not (watchdog is None or isinstance(watchdog, Watchdog)):
            raise TypeError(f"watchdog must be a Watchdog, such as Watchdog(), got {watchdog!r}")
        require(describe is None or callable(describe), "describe", "a function", describe)
        if watch_every is not None:
            watch_every = positive_integer(watch_every, "watch_every")
        watchdog = Watchdog() if watchdog is None else watchdog
        self._settings = _Settings(
            watchdog, bool(protect or rollback), settings_of(rollback), watch_every, describe
        )
        self._monitor = RunMonitor(watchdog, self._TAG, self._IF_BLIND)
        self._wrappers = Wrappers()
        #: What to take off the model and the optimizers when the run ends.
        self._attached: list[Any] = []
        self._findings: list[Finding] = []

    @property
    def watchdog(self) -> Watchdog:
        return self._settings.watchdog

    @property
    def findings(self) -> list[Finding]:
        """With `protect`: one for each failure that was investigated in the latest run."""
        return list(self._findings)

    def inject(self, *, protect: bool, rollback: bool) -> None:
        """For `trainhealth run`: turn these on. What is not possible then only warns."""
        old = self._settings
        new = old._replace(
            protect=old.protect or protect, rollback=old.rollback or settings_of(rollback)
        )
        if new != old:
            self._settings, self._is_injected = new, True

    def _protect(
        self,
        model: nn.Module,
        stepper: Stepper,
        loss_fn: LossFn,
        *,
        ranks: Ranks,
        writer: SummaryWriter | None,
        first_step: int,
        findings_directory: str | None = None,
        also: Sequence[Any] = (),
    ) -> StepMonitor | None:
        """Make the guard, whose bad steps the optimizers skip from now on.

        `also` is what the framework keeps that follows the weights, and must go back with them.
        """
        rollback = self._settings.rollback
        if rollback:
            rollback = replace(rollback, also=[*rollback.also, *also])

        def make(rollback: Rollback | None) -> StepMonitor:
            settings = GuardSettings(
                tag=self._TAG,
                watchdog=self.watchdog,
                writer=writer,
                rollback=rollback,
                findings_directory=findings_directory,
            )
            return StepMonitor(model, stepper, loss_fn, ranks, settings, first_step)

        guard, why = (
            as_far_as_possible(make, rollback) if self._is_injected else (make(rollback), "")
        )
        if why:
            log.warning("The run has no %s. %s", "rollback" if guard else "protection", why)
        if guard is None:
            return None
        self._findings = guard.log.findings

        def check_if_unchecked(optimizer: Optimizer) -> None:
            if guard.step.outcome is None:
                guard.check([optimizer])

        wrappers = StepWrappers(guard, check_if_unchecked, is_closure_the_frameworks=True)
        self._attached.append(wrappers)
        if ranks.groups:  # where a replay may be impossible, the model's call is the evidence
            self._attached.append(ForwardHooks(guard))
        return guard

    def _watch_layers(
        self, model: nn.Module, stepper: Stepper | None, writer: SummaryWriter | None
    ) -> LayerWatcher | None:
        if (every := self._settings.watch_every) is None or stepper is None:
            return None
        step = self._monitor.step_counter()
        return LayerWatcher(
            model, stepper.optimizers, writer=writer, watchdog=self.watchdog, every=every, step=step
        )

    def _detach(self) -> None:
        self._wrappers.remove()
        while self._attached:
            self._attached.pop().remove()

    def _pickle(
        self, settings: dict[str, Any], state: Any, omit: Collection[str]
    ) -> dict[str, Any]:
        """The stored form: the arguments of `__init__`, `state`, and a subclass's attributes."""
        return {
            "version": _PICKLE_VERSION,
            "settings": self._settings._asdict() | settings,
            "state": state,
            "attributes": {name: value for name, value in vars(self).items() if name not in omit},
        }

    def _unpickle(self, pickled: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """Restore the attributes, and return the arguments of `__init__` and the state."""
        if "_monitor" in pickled:  # the first release pickled all attributes: see `_pickles`
            vars(self).update(pickled)
            return {"watchdog": pickled["_monitor"]}, None
        if pickled["version"] > _PICKLE_VERSION:
            raise ValueError("This HealthCallback was pickled by a newer trainhealth: upgrade it")
        vars(self).update(pickled["attributes"])
        return pickled["settings"], pickled["state"]


def private(owner: object, name: str, loss: str) -> Any:
    """An attribute that a framework does not promise. If it is gone: None, and a warning."""
    if not hasattr(owner, name):
        warn_of_missing(f"{type(owner).__name__}.{name}", loss)
    return getattr(owner, name, None)


@functools.cache
def warn_of_missing(what: str, loss: str) -> None:
    """Warn once that the framework lacks something. `loss` completes "so"."""
    log.warning("HealthCallback found no %s in this version of the framework, so %s.", what, loss)
