"""The watchdog: values in, alerts and errors out, all on the caller's thread.

The desk judges under its lock. Verdicts are delivered here, outside it, so a sink may call back.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from .._alerts.alert import AlertKind, Sink
from .._alerts.arguments import positive_integer, positive_number
from .._errors import TrainingHealthError
from .._globs import Globs
from .._log import log
from .._text import quoted
from .._values.eager import eager
from .._values.late import Late
from .._values.scalars import read_scalar, read_step
from .._values.tensors import describe, explain
from .desk import Desk, Entry
from .herald import Feeder, Herald
from .judge import Judge
from .obituary import error_for
from .ranks import Vote, VoteFailed
from .tracks import Tracks
from .verdict import Verdict

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_TAGS_SHOWN = 20
_NO_WRITER_WITH_GROUP = (
    "A writer cannot feed a Watchdog that has a group: a writer often lives on rank 0 alone, and "
    "the other ranks would never vote. Instead call watchdog.update(loss, step) on every rank, and "
    "pass alerts=[writer.add_alert] where there is a writer."
)


class Watchdog:
    """Stops a run whose loss stays NaN or infinite, and alerts when a loss spikes or diverges.

    Give it to a `SummaryWriter`, or call `update` yourself.

    Args:
        patience: `NonFiniteLossError` is raised on this many non-finite values of a tag in a row.
        tags: A glob or globs, in any letter case, for the scalars that a writer feeds it.
        divergence: "alert" on spikes and divergence; also "raise" `DivergenceError` on
            divergence; or "ignore" both.
        alerts: Callables that are given each `Alert`, such as a `Webhook`.
        group: A process group whose ranks all call `update`, and all stop together.
        sensitivity: 2 reacts to half the rise that the default needs, 0.5 to twice that rise.
        run: The run's name in alerts. By default the writer's directory, or the script's name.
        timeout: Seconds to wait for the other ranks. By default the group's own time-out.
    """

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
    ) -> None:
        if divergence not in ("alert", "raise", "ignore"):
            raise ValueError(f'divergence must be "alert", "raise" or "ignore", got {divergence!r}')
        self._patience = positive_integer(patience, "patience")
        self._sensitivity = positive_number(sensitivity, "sensitivity")
        self._timeout = None if timeout is None else positive_number(timeout, "timeout")
        self._divergence = divergence
        self._tags = Globs(tags, "tags")
        self._herald = Herald(alerts, run)
        tracks = Tracks(self._patience, None if divergence == "ignore" else self._sensitivity)
        fatal_kinds = ("stopped", "divergence") if divergence == "raise" else ("stopped",)
        self._desk = Desk(tracks, fatal_kinds)
        #: The process to warn if no value comes. A copy, as in a worker, is idle by nature.
        self._idle_in: int | None = os.getpid()
        #: For a callback or a guard that knows better: gives the last line of an error's message.
        self._advise: Callable[[Verdict], str | None] | None = None
        if group is not None:
            self._join(group)

    @eager
    def update(self, loss: object, step: Any = None, tag: str = "loss") -> None:
        """Judge a loss: a number, or a one-element array or tensor on any device.

        `tag` need not match `tags`. Without a `step`, it is the tag's last step plus one, from 0.
        """
        try:
            value = read_scalar(loss)
            step = None if step is None else read_step(step)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot judge {quoted(str(tag))} ({describe(loss)}) because {explain(error)}."
            ) from None
        self._feed(str(tag), value, step)

    @eager
    def check(self) -> None:
        """Judge the GPU values that are still held, waiting for them if need be."""
        self._judge(None)

    def state_dict(self) -> dict[str, Any]:
        """Plain data for a checkpoint. It holds no setting and no sink, and raises no verdict."""
        with self._desk.lock:
            return self._desk.tracks.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, under this watchdog's own settings."""
        with self._desk.lock:
            self._desk.tracks.load_state_dict(state)

    # What the writer, the guard and the integrations use.

    @property
    def _vote(self) -> Vote | None:
        return self._desk.vote

    def _attach(self, feeder: Feeder) -> None:
        if self._vote:
            raise ValueError(_NO_WRITER_WITH_GROUP)
        self._herald.attach(feeder)

    def _join(self, group: "ProcessGroup") -> None:
        """Become what `group=` would have made of this watchdog."""
        if self._herald.feeders():
            raise ValueError(_NO_WRITER_WITH_GROUP)
        self._desk.vote = Vote(group, self._timeout)

    def _watches(self, tag: str) -> bool:
        return self._tags.match(tag)

    def _feed(self, tag: str, value: float | Late, step: int | None) -> None:
        self._idle_in = None
        self._judge((tag, value, step))

    def _warn_if_idle(self, tags_seen: Iterable[str]) -> None:
        if self._idle_in == os.getpid() and (tags := list(islice(tags_seen, _TAGS_SHOWN + 1))):
            self._idle_in = None
            log.warning(
                "The watchdog is watching nothing: tags=%r matched no scalar. Tags seen: %s%s.",
                list(self._tags.patterns),
                ", ".join(map(quoted, tags[:_TAGS_SHOWN])),
                " and more" if len(tags) > _TAGS_SHOWN else "",
            )

    def _judge_of(self, tag: str) -> Judge:
        """The tag's judge, until `load_state_dict` replaces it."""
        with self._desk.lock:
            return self._desk.tracks[tag].judge

    # Delivering verdicts.

    def _judge(self, entry: Entry | None) -> None:
        try:
            verdicts = self._desk.work(entry)
        except VoteFailed as failure:
            tag, step = failure.tag, failure.step
            self._herald.announce("stopped", tag, step, str(failure), to_sinks=failure.speaks)
            self._herald.last_words()
            raise TrainingHealthError(str(failure)) from failure.__cause__
        if not verdicts:
            return
        for verdict in verdicts:
            if verdict.kind != "stopped":
                self._announce(verdict.kind, verdict, verdict.message)
        if fatal := [v for kind in self._desk.fatal_kinds for v in verdicts if v.kind == kind]:
            self._stop(*fatal)

    def _stop(self, verdict: Verdict, *others: Verdict) -> NoReturn:
        advice = self._advise(verdict) if self._advise else None
        # What one rank's writer knows stays out of an error that must be the same on all.
        error = error_for(verdict, () if self._vote else self._herald.feeders(), advice)
        for other in others:
            error.add_note(f"Also: {other.message}")
        self._announce("stopped", verdict, str(error))
        self._herald.last_words()
        if self._vote:
            self._vote.farewell()
        raise error

    def _announce(self, kind: AlertKind, verdict: Verdict, text: str) -> None:
        speaks = not self._vote or self._vote.speaks
        self._herald.announce(kind, verdict.tag, verdict.step_for(kind), text, to_sinks=speaks)

    # Copies.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the settings, the sinks and the state, but neither writers nor a group."""
        settings: dict[str, Any] = {
            "patience": self._patience,
            "tags": self._tags.patterns,
            "divergence": self._divergence,
            "sensitivity": self._sensitivity,
            "run": self._herald.run,
            "timeout": self._timeout,
        }
        # Sinks come last, since one may lead back here: `writer.add_alert`.
        return partial(type(self), **settings), (), (self.state_dict(), self._herald.sinks)

    def __setstate__(self, state: tuple[dict[str, Any], list[Sink]]) -> None:
        self.load_state_dict(state[0])
        self._herald.sinks = state[1]
        self._idle_in = None
