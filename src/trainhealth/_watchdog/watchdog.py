"""`Watchdog`: the public class. Its work is done in `core`."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from .._alerts.alert import Sink
from .._alerts.dispatch import AlertDispatcher
from .._checks import positive_integer, positive_number
from .._globs import Globs
from .._muting import is_muted, muted_threads
from .._rules.roles import ROLES, Role, Settings
from .._text import listed, quoted
from .._values.scalars import read_scalar, read_step
from .._values.tensors import describe, eager, explain
from .core import WatchdogCore
from .liveness import Liveness

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Watchdog:
    """Stops a run whose loss stays NaN or infinite, and alerts when a loss spikes or diverges.

    It also alerts when the job hangs, slows down or crashes. Give it to a `SummaryWriter`, or call
    `update` yourself.

    Writers that share a watchdog share its state. A closed writer gets no more alerts, and a new
    one whose steps begin again, in another directory, starts afresh. At most 10,000 tags are
    followed; past that, those with the fewest values are forgotten, with a warning. A pickled or
    deep-copied watchdog keeps its settings, sinks and state, but not its group.

    Args:
        patience: `NonFiniteLossError` is raised on this many non-finite values of a tag in a row.
        tags: A glob or globs, in any letter case, for the scalars that a writer feeds it. By
            default each is judged by its role; those that other globs name are judged as the loss.
            The learning rate, gradient norm, loss scale, reward, KL and entropy are always
            followed. If nothing matches, one warning lists the tags that were seen.
        divergence: "alert" on spikes and divergence; also "raise" `DivergenceError` on
            divergence; or "ignore" both.
        alerts: Callables that are given each `Alert`, such as a `Webhook`.
        group: A process group whose ranks all call `update`, and all stop together. Each update
            is one all-gather of 48 bytes a rank, on gloo connections of its own. Where gloo cannot
            connect (see GLOO_SOCKET_IFNAME), the ranks vote through the job's store, more slowly.
        sensitivity: 2 reacts to half the rise that the default needs, 0.5 to twice that rise.
        run: The run's name in alerts. By default the writer's directory, or the script's name.
        timeout: Seconds to wait for the other ranks. By default the group's own time-out.
        roles: For tags whose role is guessed wrongly: a glob for each, and one of "loss", "term",
            "evaluation", "moving_target", "gradient_norm", "loss_scale", "learning_rate",
            "reward" and "other".
        max_silence: Seconds without progress that make a hang. By default they are learned from
            the run, and are at least ten minutes.
        hang: "alert" on a hang; also "exit" the process with status 124; or "ignore" it.
    """

    __module__ = "trainhealth"

    def __init__(
        self,
        patience: int = 5,
        *,
        tags: str | Iterable[str] = "*loss*",
        divergence: Literal["alert", "raise", "ignore"] = "alert",
        alerts: Sink | Iterable[Sink] = (),
        group: "ProcessGroup | None" = None,
        sensitivity: float = 1.0,
        run: str | None = None,
        timeout: float | None = None,
        roles: Mapping[str, Role] | None = None,
        max_silence: float | None = None,
        hang: Literal["alert", "exit", "ignore"] = "alert",
    ) -> None:
        if divergence not in ("alert", "raise", "ignore"):
            raise ValueError(f'divergence must be "alert", "raise" or "ignore", got {divergence!r}')
        if hang not in ("alert", "exit", "ignore"):
            raise ValueError(f'hang must be "alert", "exit" or "ignore", got {hang!r}')
        max_silence = None if max_silence is None else positive_number(max_silence, "max_silence")
        patience = positive_integer(patience, "patience")
        sensitivity = positive_number(sensitivity, "sensitivity")
        timeout = None if timeout is None else positive_number(timeout, "timeout")
        globs, dispatcher = Globs(tags, "tags"), AlertDispatcher(alerts, run)
        settings = Settings(patience, globs.patterns, divergence, sensitivity, _checked(roles))
        self._settings: dict[str, Any] = asdict(settings)
        self._settings.update(roles=dict(settings.roles), run=dispatcher.run, timeout=timeout)
        self._settings.update(max_silence=max_silence, hang=hang)
        liveness = Liveness(dispatcher, max_silence, hang)
        self._core = WatchdogCore(settings, timeout, dispatcher, liveness)
        if group is not None:
            self._core.join(group)

    @eager
    def update(self, loss: object, step: Any = None, tag: str = "loss") -> None:
        """Judge a loss: a number, or a one-element array or tensor on any device.

        Anything else is a `ValueError`. `tag` need not match `tags`, and a streak of non-finite
        values stops the run whatever its role. The default `step` is the tag's last plus one, from
        0. It is thread-safe. Under `torch.compile` it breaks the graph, but does not recompile.

        A streak raises once, so that a handler can log, save and close. A new streak starts after
        a finite value, or when the step goes back.
        """
        if muted_threads and is_muted():
            return
        try:
            value = read_scalar(loss)
            step = None if step is None else read_step(step)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot judge {quoted(str(tag))} ({describe(loss)}) because {explain(error)}."
            ) from None
        self._core.remind(value)
        self._core.update(str(tag), value, step)

    @eager
    def check(self) -> None:
        """Judge the GPU values that are still held, waiting for them if need be."""
        self._core.settle()

    @property
    def healthy(self) -> bool:
        """False while the training loss is not finite, or is high and may prove to be diverging.

        With a `group` it is alike on all ranks. Call `check` first, for the last value of a GPU.
        """
        return self._core.is_healthy()

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint or JSON, without settings or sinks. Never raises."""
        return self._core.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, under this watchdog's own settings."""
        self._core.load_state_dict(state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the settings, the sinks and the state, but neither writers nor a group."""
        # Sinks come last, since one may lead back here: `writer.add_alert`.
        state = self.state_dict(), self._core.dispatcher.sinks
        return partial(type(self), **self._settings), (), state

    def __setstate__(self, state: tuple[dict[str, Any], list[Sink]]) -> None:
        self.load_state_dict(state[0])
        self._core.dispatcher.sinks = state[1]
        self._core.idle_in = None


def _checked(roles: Mapping[str, Role] | None) -> tuple[tuple[str, Role], ...]:
    if roles is None:
        return ()
    if not isinstance(roles, Mapping) or not all(isinstance(glob, str) for glob in roles):
        raise TypeError(f'roles must be a dict such as {{"train/nll": "loss"}}, got {roles!r}')
    for glob, role in roles.items():
        if role not in ROLES:
            raise ValueError(f"roles[{glob!r}] must be one of {listed(ROLES)}, got {role!r}")
    return tuple(roles.items())


def core_of(watchdog: Watchdog) -> WatchdogCore:
    """The interface for the other packages, which is no part of the public API."""
    return watchdog._core
