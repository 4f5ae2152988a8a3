"""Rollback: its settings, and the part of a `StepMonitor` that carries it out.

The watchdog may find trouble inside any logging call, on one rank alone. That only opens a case.
Weights are put back at the end of a step, when all ranks have heard of it through a vote that
travels with the step's figures, so a healthy step has no collective and no wait of its own here.
"""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .._checks import positive_integer, positive_number
from .._events.encode import PLAIN
from .._fs import StrPath, local_path
from .._hooks import Handle
from .._log import log
from .._model.optimizers import Stepper
from .._model.ranks import Ranks
from .._rules.analyzer import Levels
from .._rules.detection import Detection
from .._text import counted
from .._values.tensors import describe, eager, explain, require
from .._watchdog.core import Stop, Trouble, WatchdogCore
from .._writer.watchdog_link import WatchdogLink
from .policy import Attempt, Incident, RollbackPolicy
from .snapshots import Snapshot, Snapshots
from .storage import Directory, HostMemory, Storage

_EVERY_IN_MEMORY, _EVERY_ON_DISK = 25, 100
_MOST_SNAPSHOTS, _FEWEST_SNAPSHOTS = 6, 3
#: A rank's vote. The sum over all ranks still tells the two apart.
_OPEN, _DUE = 1.0, 2.0**16
#: The age that is assumed of trouble whose tag's steps do not count forward.
_UNKNOWN_AGE = 50
#: More values than a loop logs in one step.
_MOST_IDLE_VALUES = 128
#: A loss may come back from weights that have grown so much, but the run learns slowly ever after.
_BLOW_UP = 5.0
_CHARTS = ("rollback/count", "rollback/rate_factor")


@dataclass(frozen=True)
class Rollback:
    """How a wrecked run repairs itself. For `rollback=` of `protect` and of the callbacks.

    Args:
        every: Steps between snapshots. By default 25, or 100 with a `directory`, growing to 3% of
            the run's length, up to ten times as many.
        attempts: The usual error is raised when trouble returns after so many rollbacks in a row.
        lr_factor: The learning rate is multiplied by this each time that trouble returns.
            With 1, the rate is never changed.
        directory: A local directory to keep the snapshots in, instead of host memory.
        also: Objects with `state_dict` and `load_state_dict` that go back too, such as an EMA.
    """

    __module__ = "trainhealth"

    every: int | None = None
    attempts: int = 5
    lr_factor: float = 0.5
    directory: StrPath | None = None
    also: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.every is not None:
            positive_integer(self.every, "every")
        positive_integer(self.attempts, "attempts")
        if positive_number(self.lr_factor, "lr_factor") > 1:
            raise ValueError(f"lr_factor must be at most 1, got {self.lr_factor!r}")
        if self.directory is not None:
            is_path = isinstance(self.directory, str | os.PathLike) and self.directory != ""
            require(is_path, "directory", "a path", self.directory)
            if local_path(self.directory) is None:
                raise ValueError("directory must be on a local or mounted disk, got a URL")
        also: Any = () if self.also is None else self.also
        is_many = isinstance(also, Iterable) and not isinstance(also, str | Mapping)
        is_one = _has_state(also) or not is_many
        object.__setattr__(self, "also", (also,) if is_one else tuple(also))
        for owner in self.also:
            wanted = "an object with state_dict and load_state_dict"
            require(_has_state(owner), "each of also", wanted, owner)


def _has_state(owner: object) -> bool:
    has_methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return has_methods and not isinstance(owner, type)


def settings_of(rollback: Rollback | bool | None) -> Rollback | None:
    """What `rollback=` asks for."""
    if isinstance(rollback, bool | None):
        return Rollback() if rollback else None
    if not isinstance(rollback, Rollback):
        raise TypeError(f"rollback must be True or a Rollback(...), got {describe(rollback)}")
    return rollback


class _Case(NamedTuple):
    """Trouble as the watchdog has put it, and as the policy takes it."""

    detection: Detection
    incident: Incident


@dataclass(slots=True)
class _Saved:
    """A snapshot, and what the guard itself had learned by then."""

    snapshot: Snapshot
    levels: Levels
    #: By tag, its last step and how many values it had.
    positions: dict[str, tuple[int, int]]
    spikes: dict[str, Any]


class RollbackController:
    """Takes snapshots, hears of trouble, and does what the `RollbackPolicy` decides.

    `tags` are those that count the guard's own steps. Raises at once if snapshots cannot fit.
    """

    def __init__(
        self,
        settings: Rollback,
        model: torch.nn.Module,
        stepper: Stepper,
        ranks: Ranks,
        core: WatchdogCore,
        tags: Sequence[str],
        spikes: Any,
    ) -> None:
        self._settings, self._stepper, self._ranks, self._core = settings, stepper, ranks, core
        self._spikes = spikes
        #: What this rank has to tell the others. It travels with a step's figures.
        self.vote = 0.0
        self._tags = tags
        directory = settings.directory and local_path(settings.directory)
        self._storage: Storage = Directory(directory) if directory else HostMemory()
        every = settings.every or (_EVERY_ON_DISK if directory else _EVERY_IN_MEMORY)
        self.policy = RollbackPolicy(
            every, settings.attempts, float(settings.lr_factor), adapts=settings.every is None
        )
        self._snapshots = Snapshots(model, stepper, settings.also, self._storage)
        self._capacity = self._count_that_fits()
        self._updates = [
            _LoweredUpdate(it, self._before_update, self._snapshots.group_state[it])
            for it in stepper.optimizers
        ]
        self._scalar_hooks: list[Handle] = []
        self._charted = 0, 1.0
        self._failed_to_keep = False
        self.restart_after(-1)

    def restart_after(self, step: int) -> None:
        """The weights are no longer those that the snapshots have led to."""
        self._step = step
        self._saved: dict[int, _Saved] = {}
        self._unchecked: list[int] = []
        self._case: _Case | None = None
        #: The values that a handled stop's tag has had since the last step or pass.
        self._idle_values = 0

    def remove(self) -> None:
        for hook in self._scalar_hooks:
            hook.remove()
        for update in self._updates:
            update.remove()
        self._updates, self._saved = [], {}
        self._storage.close()

    def _count_that_fits(self) -> int:
        (each, shared), room = self._snapshots.sizes(), self._storage.room()
        # One more is on the disk, or on its way into memory, before the one that it replaces goes.
        count = int(min((room - shared) / max(each, 1), _MOST_SNAPSHOTS + 1)) - 1
        if count < _FEWEST_SNAPSHOTS:
            self._storage.close()
            needed = shared + each * (_FEWEST_SNAPSHOTS + 1)
            raise ValueError(
                f"Rollback's snapshots do not fit in {self._storage.place}: each takes "
                f"{_size(each)}, so it needs {_size(needed)}, and this process can spare "
                f"{_size(max(room, 0))}. {self._storage.remedy}"
            )
        return count

    # A step.

    def _before_update(self) -> float:
        """Returns the factor on the learning rate."""
        if not self.policy.snapshots:  # only now: weights may be loaded or moved after set-up
            self._capacity = min(self._ranks.share(self._capacity))
            self._take_snapshot()
        self._storage.before_change()
        self._note_rate()
        return self.policy.rate.factor

    def _note_rate(self) -> None:
        """A rate that is on a GPU is not read."""
        groups = (group for it in self._stepper.optimizers for group in it.param_groups)
        rates = (it.get("lr") for it in groups)
        known = [float(it) for it in rates if it is not None and getattr(it, "is_cpu", True)]
        self.policy.rate.schedule(self._step + 1, max(known, default=0.0))

    def note(self, number: int, outcome: str | None, loss: float | None) -> None:
        if outcome in ("applied", "failed", "spike"):
            self.policy.note_step(number, loss, is_bad=outcome != "applied")
        # The watchdog sees no skipped spike, and would take some 20 steps to find this.
        if outcome == "spike" and not self._case and (growth := self._blow_up(number)):
            text = f"Step {number} was extreme. {growth}"
            found = Detection("divergence", self._tags[0], number, number, text, cause="divergence")
            self._open(found, Incident(number, number, may_heal=True, rose=True, blew_up=True))

    def end_step(self, number: int, votes: float) -> Attempt | None:
        """Collective. Returns the rollback, if it has made one. Raises once it gives up."""
        for update in self._updates:
            update.finish()
        self._note_rate()
        self._step, self._idle_values = number, 0
        self._check_snapshots(wait=False)
        self.vote = vote = self._vote()
        votes = votes if self._ranks.groups else vote
        if votes >= _DUE:
            return self._act()
        if not votes:
            self.policy.note_well(number)
            self._chart()
            if self.policy.snapshots and self.policy.wants_snapshot(number):
                self._take_snapshot()
        return None

    def finish(self) -> Attempt | None:
        """Collective. No step is left in which trouble could heal."""
        if self._vote() and self._case and self.policy.is_healing(self._case.incident, self._step):
            self._case = None
        return self._act()

    def _vote(self) -> float:
        if (case := self._case) is None:
            return 0.0
        if case.incident.may_heal and not case.incident.blew_up:
            if self._blow_up(case.incident.onset):
                self._case = case = case._replace(incident=case.incident._replace(blew_up=True))
            elif not self._core.detector_of(case.detection.tag).divergence:
                self._case = None
                return 0.0
        is_due = self.vote == _DUE or self.policy.is_due(case.incident, self._step)
        return _DUE if is_due else _OPEN

    def _blow_up(self, onset: int) -> str:
        """How the weights have blown up since before `onset`, or "". Waits for the device."""
        earlier = [it for it in self._saved if it < onset]
        if len(earlier) < 2:  # the first snapshot is no measure: weights may start near zero
            return ""
        then, now = self._saved[earlier[-1]].snapshot.weight_norm, self._snapshots.weight_norm()
        if not 0 < _BLOW_UP * then < now:
            return ""
        return f"The weights' norm has grown from {then:.3g} to {now:.3g} since step {earlier[-1]}."

    # Snapshots.

    def _take_snapshot(self) -> None:
        """All ranks take and drop the same ones, though one may fail on some."""
        self.policy.add_snapshot(self._step, self._capacity)
        dropped = [self._saved.pop(it) for it in self._saved.keys() - self.policy.snapshots]
        try:
            with torch.no_grad():
                snapshot = self._snapshots.take(dropped[0].snapshot if dropped else None)
        except (OSError, MemoryError, RuntimeError) as error:
            if not self._failed_to_keep:
                log.warning(
                    "The snapshot of step %d could not be kept in %s because %s. Training goes on, "
                    "and a rollback uses those that there are.",
                    self._step,
                    self._storage.place,
                    explain(error),
                )
            self._failed_to_keep = True
            return
        core, spikes = self._core, self._spikes.state_dict()
        self._saved[self._step] = _Saved(snapshot, core.levels(), core.positions(), spikes)
        self._unchecked.append(self._step)

    def _check_snapshots(self, *, wait: bool) -> None:
        """A state may be spoiled where no loss shows it yet, as in a moment of Adam's."""
        while self._unchecked:
            step = self._unchecked[0]
            saved = self._saved.get(step)
            flaw = self._snapshots.flaw_of(saved.snapshot, wait=wait) if saved else ""
            if flaw is None:
                return
            self._unchecked.pop(0)
            if flaw:
                del self._saved[step]
                tag, text = self._tags[0], f"{flaw} after step {step}."
                last_finite = self._core.detector_of(tag).last_finite
                found = Detection("stopped", tag, step, step, text, last_finite=last_finite)
                self._open(found, Incident(step + 1, self._step, may_heal=False, rose=False))

    # Trouble.

    def on_trouble(self, trouble: Trouble) -> None:
        detection = trouble.detection
        if not (trouble.can_roll_back and self.policy.snapshots):
            return
        trouble.handled = True
        may_heal = detection.kind == "divergence"
        rose = may_heal or detection.rising_since is not None
        self._open(detection, Incident(self._onset_of(detection), self._step + 1, may_heal, rose))
        if not may_heal and not self._scalar_hooks:
            self._scalar_hooks = [it.scalar_hooks.register(self._on_scalar) for it in self._links()]

    def _on_scalar(self, scalar: tuple[str, object, int]) -> None:
        """The loop may have gone on to another model, whose run must still be stopped."""
        if (case := self._case) and not case.incident.may_heal and scalar[0] == case.detection.tag:
            self._idle_values += 1
            if self._idle_values > _MOST_IDLE_VALUES:
                self._case, self._idle_values = None, 0
                self._core.stop(case.detection)

    def _links(self) -> list[WatchdogLink]:
        return [it for it in self._core.dispatcher.writers() if isinstance(it, WatchdogLink)]

    def _open(self, detection: Detection, incident: Incident) -> None:
        if earlier := self._case:
            if incident.may_heal or not earlier.incident.may_heal:
                detection, incident, earlier = *earlier, _Case(detection, incident)
            onset = min(incident.onset, earlier.incident.onset)
            incident = incident._replace(onset=onset, rose=incident.rose or earlier.incident.rose)
        self._case = _Case(detection, incident)

    def _onset_of(self, detection: Detection) -> int:
        """In the guard's steps. A user's tag may count tokens, and be logged now and then."""
        tag, now = detection.tag, self._step + 1
        if tag in self._tags:
            return detection.onset
        last_step, seen = self._core.positions()[tag]
        for step, saved in reversed(self._saved.items()):
            then, seen_then = saved.positions.get(tag, (last_step, 0))
            if then < detection.onset <= last_step and seen_then < seen:
                share = (last_step - detection.onset) / (last_step - then) + 1 / (seen - seen_then)
                return now - round(share * (now - step))
        return now - _UNKNOWN_AGE

    def _act(self) -> Attempt | None:
        self._check_snapshots(wait=True)
        kept = {step for step, it in self._saved.items() if it.snapshot.exists()}
        if lost := len(self._saved) - len(kept):
            place = self._storage.place
            log.warning("Rollback has lost %s, deleted from %s.", counted(lost, "snapshot"), place)
        shared = self._ranks.share((self._case, kept))
        self._case = None
        self.vote = 0.0
        for case, _ in shared:
            if case:
                self._open(*case)
        case, self._case = self._case, None
        if case is None:  # it has healed while the vote was on its way
            return None
        detection, step = case.detection, self._step
        if self.policy.has_data_changed(case.incident, step):
            self.policy.accept()
            self._saved = {}
            self._core.roll_back({}, detection.tag, step, step, _accepting(detection))
            return Attempt(step, step, self.policy.rate.factor, "data")
        usable = set.intersection(*(steps for _, steps in shared))
        if (attempt := self.policy.decide(case.incident, step, usable)) is None:
            self._core.stop(detection)
        self._restore(attempt, detection)
        return attempt

    def _restore(self, attempt: Attempt, detection: Detection) -> None:
        self._saved = {it: self._saved[it] for it in self.policy.snapshots}
        saved = self._saved[attempt.to_step]
        self._storage.before_change()
        with torch.no_grad():
            self._snapshots.restore(saved.snapshot)
        self._spikes.load_state_dict(saved.spikes)
        lines = [
            f"Rolled back from step {attempt.step} to {_point(attempt.to_step)}"
            f"{_at_rate(attempt.factor)} "
            f"(attempt {len(self.policy.attempts)} of {self._settings.attempts}).",
            detection.message,
            *self._reasons(attempt),
        ]
        text = "\n".join(lines)
        self._core.roll_back(saved.levels, detection.tag, attempt.to_step, attempt.step, text)
        self._chart()

    def _reasons(self, attempt: Attempt) -> list[str]:
        rate = self.policy.rate
        if attempt.suspect == "data":
            return ["The last rollback was in trouble before its first update: suspect the data."]
        if attempt.suspect == "rate":
            return [
                f"The scheduled rate has risen to {rate.latest:.3g}, from a usual "
                f"{rate.usual:.3g}. If that is not meant, mend the schedule."
            ]
        return []

    def tell_story(self, stop: Stop) -> list[str]:
        """Lines for the error that ends the run: what was tried, and what next."""
        if not (attempts := self.policy.attempts):
            return []
        tried = [
            f"from step {it.step} to {_point(it.to_step)}{_at_rate(it.factor)}" for it in attempts
        ]
        lines = [
            f"The trouble returned after {counted(len(tried), 'rollback')}: {'; '.join(tried)}."
        ]
        if all(it.suspect == "data" for it in attempts[1:]) and len(attempts) > 1:
            lines.append("Each time the very next step was bad: suspect the data, or the code.")
        # Later checkpoints may be from a stretch that was rolled back.
        stop.resume_before_step = max(min(it.to_step for it in attempts) + 1, 0) or None
        if stop.resume_before_step and not stop.checkpoint:
            lines.append(f"Resume from a checkpoint before step {stop.resume_before_step}.")
        return lines

    def _chart(self) -> None:
        """Two points for each change, which TensorBoard joins into a stair."""
        now = self.policy.rollbacks, self.policy.rate.factor
        is_same = now[0] == self._charted[0] and 0.9 < now[1] / self._charted[1] < 1.1
        if is_same:
            return
        for recorder in {it.recorder for it in self._links()}:
            for step, values in ((self._step - 1, self._charted), (self._step, now)):
                for tag, value in zip(_CHARTS, values, strict=True):
                    recorder.scalar(tag, PLAIN, None, float(value), step, time.time())
        self._charted = now

    # State.

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """None stands for a run without rollback. `restart_after` must go with this."""
        self.policy.load_state_dict(state or RollbackPolicy(1, 1, 1, adapts=False).state_dict())
        self._charted = self.policy.rollbacks, self.policy.rate.factor


class _LoweredUpdate:
    """Lowers an optimizer's rates for the length of each update alone.

    So a scheduler, or a loop that sets the rate by hand, always finds what it has left there, and
    so does a checkpoint. `before` gives the factor. The keys of the groups that the update itself
    changes are added to `changed`.
    """

    def __init__(
        self, optimizer: Optimizer, before: Callable[[], float], changed: set[str]
    ) -> None:
        self._optimizer, self._changed = optimizer, changed
        # Weakly, or the optimizer would keep the snapshots of a guard that its user has dropped.
        self._before = weakref.WeakMethod(before)
        #: During an update: each group with its scheduled rate, and a copy of it as lowered.
        self._groups: list[tuple[dict[str, Any], Any, dict[str, Any]]] = []
        self._handles = [
            optimizer.register_step_pre_hook(self._on_step),
            optimizer.register_step_post_hook(self.finish),
        ]

    def remove(self) -> None:
        self.finish()
        for handle in self._handles:
            handle.remove()

    @eager
    def _on_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin()
            return None

        def then_begin() -> Any:  # Lightning's whole training step is in there, and may set a rate
            self.finish()
            result = closure()
            self._begin()
            return result

        if "closure" in kwargs:
            return args, {**kwargs, "closure": then_begin}
        return (args[0], then_begin, *args[2:]), kwargs

    def _begin(self) -> None:
        self.finish()
        factor = before() if (before := self._before()) else 1.0
        for group in self._optimizer.param_groups:
            rate = group.get("lr")
            if factor != 1 and rate is not None:
                group["lr"] = rate * factor
            self._groups.append((group, rate, dict(group)))

    @eager
    def finish(self, *_: object) -> None:
        for group, rate, before in self._groups:
            self._changed.update(key for key, it in group.items() if before.get(key) is not it)
            if rate is not None and group.get("lr") is before["lr"]:
                group["lr"] = rate
        self._groups = []


def _accepting(detection: Detection) -> str:
    return (
        "No further rollback: the data seems to have changed, and the model is learning from it. "
        f"The present loss is taken as normal.\n{detection.message}"
    )


def _point(step: int) -> str:
    return f"step {step}" if step >= 0 else "the start"


def _at_rate(factor: float) -> str:
    if factor == 1:
        return ""
    return f", at {'half' if factor == 0.5 else f'{factor:.2g} times'} the scheduled learning rate"


def _size(count: float) -> str:
    unit, scale = next(it for it in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= it[1])
    return f"{count / (scale or 1e3):,.1f} {unit}"
