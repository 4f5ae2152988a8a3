"""The runs of one process: their watchdogs and folders, and the lines that tell of them.

A run is the training of the models that begin together, such as a GAN or one trial of a sweep. It
shares its watchdog with the script's writer, if there is one, so that they tell one story.
"""

import itertools
import os
import shlex
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from .._alerts.alert import Alert
from .._alerts.webhook import Webhook
from .._diagnose.finding import Finding
from .._guard.step import StepMonitor
from .._model.last_weights import LastWeights
from .._text import counted
from .._watchdog.peers import Peers, has_peers
from .._watchdog.watchdog import Watchdog, core_of
from .._writer.writer import SummaryWriter, link_of
from ..integrations._run import RunMonitor, TrainingContext, run_hooks
from .options import Options, say

#: The ranks agree by themselves on who sends these.
_SENT_ONCE = "hang", "crash", "slowdown", "finding", "rollback"
_TROUBLE = {
    "dead": " The run is dead.",
    "diverged": " The run has diverged.",
    "undecided": " The run ends in doubt.",
}


@dataclass(eq=False)
class Tally:
    """What has happened to one model. It outlives the model, and holds none of it."""

    name: str
    watchdog: Watchdog
    folder: str | None
    steps: int = 0
    #: None for a model that is only watched.
    skipped: int | None = None
    rollbacks: int = 0
    #: Those of each guard that it has had.
    findings: list[list[Finding]] = field(default_factory=list)
    is_stopped: bool = False

    def note_stop(self, _: object = None) -> None:
        self.is_stopped = True

    def note_bad_weight(self, tag: str, writer: SummaryWriter | None, name: str) -> None:
        if self.is_stopped or not self.steps:
            return
        self.is_stopped = True
        closed = [] if writer is None else [link_of(writer)]
        core_of(self.watchdog).note_nonfinite_end(tag, name, closed=closed)

    def count_step(self, _: object = None) -> None:
        self.steps += 1

    def follow(self, guard: StepMonitor) -> None:
        self.skipped = before = self.skipped or 0
        self.findings.append(guard.log.findings)
        guard.step_hooks.register(partial(self._count_guarded, weakref.ref(guard), before))
        guard.rollback_hooks.register(self._count_rollback)

    def _count_guarded(self, guard: Callable[[], Any], skipped_before: int, _: object) -> None:
        self.steps, self.skipped = self.steps + 1, skipped_before + guard().skipped

    def _count_rollback(self, _: object) -> None:
        self.rollbacks += 1

    def __str__(self) -> str:
        facts = [counted(self.steps, "step")]
        if self.skipped is not None:
            facts += [f"{self.skipped:,} skipped", counted(self.rollbacks, "rollback")]
            facts.append(counted(sum(map(len, self.findings)), "finding"))
        where = f" For more: trainhealth report {shlex.quote(self.folder)}" if self.folder else ""
        health = "dead" if self.is_stopped else core_of(self.watchdog).summary().health
        trouble = _TROUBLE.get(health, "")
        return f"{self.name}: {', '.join(facts)}.{trouble}{where}"


@dataclass(eq=False)
class Run:
    """A watchdog and a writer for models that train together. It ends when they let go of it."""

    watchdog: Watchdog
    writer: SummaryWriter | None
    #: Whether the watchdog is ours, and no writer of the script's feeds it.
    is_unshared: bool
    #: Whether all later optimizers from one line of the script join it, with no word of each.
    is_shared_by_many: bool = False
    #: By what was said of it.
    tallies: dict[str, Tally] = field(default_factory=dict)


class _RanksWebhook(Webhook):
    """A webhook for ranks that each have a watchdog. The first to see a thing sends it."""

    def __call__(self, alert: Alert) -> None:
        if alert.kind in _SENT_ONCE or not has_peers() or _peers().claim(f"sent/{alert.kind}"):
            super().__call__(alert)


class Job:
    """Makes this process's runs. `on_watch` is called whenever there is something to watch."""

    def __init__(self, options: Options, on_watch: Callable[[], None]) -> None:
        self.options = options
        #: Whether a framework is training, whose callback sees all that there is to see.
        self.is_under_framework = False
        self._on_watch = on_watch
        self._tallies: list[Tally] = []
        self._latest: Callable[[], Run | None] = lambda: None
        self._made: weakref.WeakSet[Watchdog] = weakref.WeakSet()
        #: The script's writers, oldest first, and whether a run has shared each one's watchdog.
        self._writers: weakref.WeakKeyDictionary[SummaryWriter, bool] = weakref.WeakKeyDictionary()
        self._logged_to: dict[str, Watchdog] = {}
        self._tags: weakref.WeakKeyDictionary[Watchdog, int] = weakref.WeakKeyDictionary()
        #: Stays open after its run, for a crash in what the script does next.
        self._last_writer: SummaryWriter | None = None
        self._last_weights = LastWeights()
        self._rank = 0
        run_hooks.register(self._note_framework_run)

    # Watchdogs and writers.

    def has_made(self, watchdog: Watchdog) -> bool:
        return watchdog in self._made

    def _new_watchdog(self, **settings: Any) -> Watchdog:
        sinks = [_RanksWebhook(self.options.webhook)] if self.options.webhook else []
        self._made.add(watchdog := Watchdog(**self.options.watchdog, **settings, alerts=sinks))
        return watchdog

    def watchdog_for_writer(self) -> Watchdog | None:
        """The watchdog for a new writer of the script's.

        One for each writer, since two may use one tag for different curves.
        """
        if self.is_under_framework:
            return None
        if (run := self._latest()) and run.is_unshared:  # the script makes its writer late
            run.is_unshared = False
            return run.watchdog
        return self._new_watchdog()

    def note_writer(self, writer: SummaryWriter) -> None:
        link = link_of(writer)
        if link.watchdog is not None and not link.run.startswith(self.options.directory):
            self._writers[writer] = link.watchdog in self._tags
            self._logged_to[link.run] = link.watchdog

    def _own_writer(self, watchdog: Watchdog | None) -> SummaryWriter | None:
        if self._rank:
            return None
        try:
            folder = _new_folder(Path(self.options.directory))
        except OSError:
            folder = tempfile.mkdtemp(prefix="trainhealth-")
        writer = self._last_writer = SummaryWriter(folder, watchdog=watchdog)
        self._writers.pop(writer, None)
        return writer

    # Plain loops.

    def begin_run(self, moving_targets: Sequence[str]) -> Run:
        """Begin a run. `moving_targets` are the tags of losses that need not fall, as in RL."""
        self._note_ranks()
        if earlier := self._latest():
            core_of(earlier.watchdog).note_end()  # which its next step would undo
        writers = [writer for writer in self._writers if link_of(writer).is_open]
        unshared = [writer for writer in writers if not self._writers[writer]]
        writer = next(iter(unshared[:1] or writers[-1:]), None)
        if writer is not None and (watchdog := link_of(writer).watchdog):
            self._writers[writer] = True
            run = Run(watchdog, writer, is_unshared=False)
        else:
            watchdog = self._new_watchdog(roles=dict.fromkeys(moving_targets, "moving_target"))
            run = Run(watchdog, self._own_writer(watchdog), is_unshared=True)
        if run.watchdog not in self._tags:
            self._tags[run.watchdog] = 0
            weakref.finalize(run, _note_end, run.watchdog, run.writer).atexit = False
        self._latest = weakref.ref(run)
        return run

    def free_tag(self, run: Run, tag: str) -> str:
        """A tag that the watchdog has never had, so that a new trial does not seem to diverge."""
        self._tags[run.watchdog] += 1
        return numbered(tag, self._tags[run.watchdog])

    def announce(self, name: str, run: Run, how: str) -> Tally:
        """Say what we have attached to, in `how`, and start its count."""
        folder = None if run.writer is None else link_of(run.writer).run
        if run.is_shared_by_many and how in run.tallies:
            return run.tallies[how]
        tally = run.tallies[how] = Tally(name, run.watchdog, folder)
        self._tallies.append(tally)
        core_of(run.watchdog).register_stop_hook(tally.note_stop)
        self._on_watch()
        if not self._rank:
            say(how)
        return tally

    def check_at_end(self, roots: Sequence[nn.Module], run: Run, tag: str, tally: Tally) -> None:
        for root in roots:
            self._last_weights.follow(root, partial(tally.note_bad_weight, tag, run.writer))

    def note_own_guard(self) -> None:
        self._note_ranks()
        self._on_watch()
        if not self._rank:
            say("the script has a guard of its own, and is left to that.")

    def _note_ranks(self) -> None:
        """Remember this process's rank, since at exit the process group may be gone."""
        self._rank = dist.get_rank() if has_peers() else 0

    # Frameworks.

    @contextmanager
    def under_framework(
        self, kind: type[Any], callbacks: Sequence[object], add: Callable[[Any], object]
    ) -> Iterator[None]:
        """Have a callback of that `kind` follow our options. If there is none, `add` one."""
        was_under_framework = self.is_under_framework
        self._leave_to_callback()
        callback = next((each for each in callbacks if isinstance(each, kind)), None)
        if callback is None:
            add(callback := kind(self._new_watchdog()))
        callback.inject(protect=self.options.protect, rollback=self.options.rollback)
        try:
            yield
        finally:
            self.is_under_framework = was_under_framework

    def _leave_to_callback(self) -> None:
        self.is_under_framework = True
        for link in map(link_of, self._writers):
            if link.watchdog in self._made:
                link.drop_watchdog()

    def _note_framework_run(self, begun: tuple[RunMonitor, TrainingContext]) -> None:
        monitor, context = begun
        self._leave_to_callback()  # a spawned rank has not come through `under_framework`
        self._note_ranks()
        writer = context.writer
        if writer is None and (writer := self._own_writer(None)) is not None:
            core_of(monitor.watchdog).dispatcher.attach(link_of(writer))
        name, guard = context.model_name, context.guard
        how = f"{describe_guard(guard, name)}, through HealthCallback."
        tally = self.announce(name, Run(monitor.watchdog, writer, is_unshared=False), how)
        if guard:
            tally.follow(guard)
        else:
            monitor.on_step, monitor.on_nonfinite_end = tally.count_step, tally.note_stop

    # The end.

    def summarize(self) -> None:
        self._last_weights.check_all()
        tallies, self._tallies = self._tallies, []
        lines = [str(tally) for tally in tallies if tally.steps or any(tally.findings)]
        logged, self._logged_to = self._logged_to, {}
        for folder, watchdog in () if tallies else logged.items():
            if core_of(watchdog).summary().health != "unwatched":
                self._on_watch()
                lines.append(
                    "saw no training, and watched only the losses that were logged. For more: "
                    f"trainhealth report {shlex.quote(folder)}"
                )
        for line in () if self._rank else lines:
            say(line)


def _note_end(watchdog: Watchdog, writer: SummaryWriter | None) -> None:
    """Record a run's end. The writer is an argument so that it stays open until then.

    What the script does next, such as a test or the loading of the next fold, may still hang.
    """
    core_of(watchdog).liveness.note_end(may_linger=True)


_peers = cache(Peers)


def numbered(tag: str, number: int) -> str:
    return tag if number == 1 else f"{tag}_{number}"


def describe_guard(guard: StepMonitor | None, name: str) -> str:
    if guard is None:
        return f"watching {name}"
    return f"protecting {name}{', with rollback' if guard.rollback else ''}"


def _new_folder(directory: Path) -> str:
    """Make a run's folder, which git ignores, since findings hold training data."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / ".gitignore").write_text("*\n")
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := directory / f"run-{number}").mkdir()
            break
    return os.fspath(folder)
