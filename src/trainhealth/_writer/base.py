"""The part of the facade that is not an `add_` method: its life, its state, and the way in.

torch's constructor is not called: it would start torch's own file writer.
"""

import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
from torch.utils import tensorboard

from .._alerts.arguments import positive_number
from .._counts import STEP_LIMIT, Counts
from .._events.destination import Destination
from .._events.encode import ScalarStyle
from .._events.pace import Urgency
from .._globs import Globs
from .._json import save_json
from .._json.objects import members
from .._paths import StrPath, local_path
from .._text import quoted
from .._values.eager import eager
from .._values.histogram import DEFAULT_BINS
from .._values.media import Encoded
from .._values.scalars import read_scalar, read_step, read_walltime
from .._values.tensors import Unusable, describe, explain
from .._watch.watchdog import Watchdog
from .charts import tag_text
from .feed import Feed
from .ledger import read_state
from .recorder import Recorder
from .scribe import SubRun

_METADATA_KEY = "trainhealth"


class BaseWriter(tensorboard.SummaryWriter):
    default_bins = DEFAULT_BINS

    def __init__(
        self,
        log_dir: StrPath | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        nonfinite: Literal["drop", "mark"] = "drop",
        strict: bool = False,
        watchdog: Watchdog | None = None,
        history: str | Iterable[str] | None = None,
        timeout: float = 20.0,
        logdir: StrPath | None = None,
        write_to_disk: bool = True,
        comet_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Create the log directory and its event file.

        Args:
            log_dir: A directory or an fsspec URL. By default `runs/<time>_<host><comment>`.
            purge_step: When resuming: TensorBoard forgets what was logged from this step on.
            max_queue: Has no effect. Local events are written within milliseconds.
            flush_secs: How long events for a remote directory may gather before an upload.
            filename_suffix: Appended to the names of event files.
            nonfinite: "drop" a non-finite scalar, or "mark" it with NaN, drawn as a triangle.
            strict: Raise `ValueError` for a value that is not usable, instead of warning once.
            watchdog: Is given the scalars that its `tags` match.
            history: A glob or globs of the scalars whose values are kept for `history`.
            timeout: Seconds after which a wait for a slow or hung file system is given up.
            logdir: tensorboardX's name for `log_dir`.
            write_to_disk: If False, values are counted and watched, and nothing is written.
        """
        if nonfinite not in ("drop", "mark"):
            raise ValueError(f'nonfinite must be "drop" or "mark", got {nonfinite!r}')
        if not (watchdog is None or isinstance(watchdog, Watchdog)):
            raise TypeError(f"watchdog must be a Watchdog, such as Watchdog(), got {watchdog!r}")
        timeout = positive_number(timeout, "timeout")
        if any(separator in filename_suffix for separator in ("/", os.sep, "\0")):
            raise ValueError(
                f"filename_suffix must be part of a file name, got {filename_suffix!r}"
            )
        if comet_config and not comet_config.get("disabled"):
            raise NotImplementedError("Comet is not supported: leave out comet_config")
        self.log_dir: StrPath = logdir or log_dir or _default_directory(comment)
        #: tensorboardX's name for `log_dir`. No property, since subclasses of torch's assign it.
        self.logdir = self.log_dir
        self.purge_step = None if purge_step is None else _purge_step(purge_step)
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        self._strict = strict
        self._defaults: tuple[Any, Any] = (None, None)

        local = local_path(self.log_dir)
        root = os.fsdecode(self.log_dir) if local is None else os.path.abspath(local)
        destination = Destination(root, filename_suffix, flush_secs, timeout, write_to_disk)
        self._recorder = Recorder(destination, Globs(history, "history"), nonfinite == "mark")
        self._feed = Feed(self._recorder, watchdog)
        self._recorder.start(self.purge_step)
        self._close_when_collected()

    def _close_when_collected(self) -> None:
        weakref.finalize(self, self._recorder.close, ask_device=False).atexit = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._close_when_collected()

    def __enter__(self) -> Self:
        return self

    @property
    def write_to_disk(self) -> bool:
        return self._recorder.destination.enabled

    @property
    def events_lost(self) -> int:
        """How many events were given up because the file system could not take them."""
        return self._recorder.pump.spool.lost

    @property
    def _watchdog(self) -> Watchdog | None:
        return self._feed.watchdog

    @eager
    def flush(self) -> None:
        """Wait for the values on a GPU, write everything, and raise a verdict that is due."""
        self._recorder.settle()
        self._recorder.pump.flush(Urgency.FLUSH)
        self._feed.check()

    def close(self) -> None:
        """Flush, sum up the bad values and end the thread. Logging afterwards opens a new file."""
        # Not `eager`: in torch 2.6 that imports at each call, which fails in a `__del__` at exit.
        try:
            if self._recorder.settle(bounded=True):
                self._feed.check()
            self._feed.warn_if_idle()
        finally:
            self._recorder.close()

    @eager
    def counts(self) -> dict[str, Counts]:
        """What each tag has been given so far."""
        with self._recorder.books() as scribe:
            return scribe.ledger.counts()

    @eager
    def history(self, tag: str) -> list[tuple[int, float]]:
        """The steps and values of a scalar, bad ones too. Empty if `history=` omits the tag."""
        with self._recorder.books() as scribe:
            kept = scribe.ledger.histories.get(tag_text(tag))
            return list(zip(kept.steps, kept.values, strict=True)) if kept else []

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Counts, histories and the watchdog's state, as plain data for a checkpoint."""
        with self._recorder.books() as scribe:
            state = scribe.ledger.state_dict()
        return {**state, "watchdog": self._watchdog and self._watchdog.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, or from the "trainhealth" key of saved metadata."""
        saved = read_state(state)  # first, so that a wrong state changes nothing
        if self._watchdog and state.get("watchdog"):
            self._watchdog.load_state_dict(state["watchdog"])
        self._recorder.restore(saved)

    @eager
    def save_metadata(self, path: StrPath, metadata: object = None) -> None:
        """Save `metadata` as strict JSON, with the counts and histories under "trainhealth"."""
        keys = _top_level(metadata)
        with self._recorder.books() as scribe:
            keys[_METADATA_KEY] = scribe.ledger.state_dict()
        save_json(keys, path)

    @contextmanager
    def use_metadata(
        self, *, global_step: Any = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """Within the block, these are the step and wall time of calls that give none."""
        step, seconds = outer = self._defaults
        self._defaults = (
            step if global_step is None else global_step,
            seconds if walltime is None else walltime,
        )
        try:
            yield self
        finally:
            self._defaults = outer

    # The way in, for the `add_` methods. Whatever goes wrong with a value, it is refused.

    def _stamp(self, step: Any, walltime: Any) -> tuple[int, float]:
        if type(step) is not int or not -STEP_LIMIT <= step < STEP_LIMIT:
            step = read_step(self._defaults[0] if step is None else step)
        if walltime is None:
            walltime = self._defaults[1]
        return step, time.time() if walltime is None else read_walltime(walltime)

    def _add_scalar(
        self,
        tag: str,
        style: ScalarStyle,
        where: SubRun | None,
        given: object,
        step: Any,
        walltime: Any,
    ) -> None:
        try:
            step, walltime = self._stamp(step, walltime)
            value = read_scalar(given)
        except Exception as error:
            self._refuse(tag, given, step, error)
        else:
            self._recorder.scalar(tag, style, where, value, step, walltime)
            if where is None or not where.of_hparams:
                self._feed.offer(tag, value, step)

    def _add_summary(
        self, tag: object, given: object, step: Any, walltime: Any, build: Callable[[str], Encoded]
    ) -> None:
        tag = tag_text(tag)
        try:
            step, walltime = self._stamp(step, walltime)
            with np.errstate(all="ignore"):  # whatever the user has set: bad values are counted
                summary, census = build(tag)
        except Exception as error:
            self._refuse(tag, given, step, error)
        else:
            self._recorder.summary(tag, summary, census, step, walltime)

    def _refuse(self, tag: str, given: object, step: Any, error: Exception) -> None:
        try:
            step = self._stamp(step, 0)[0]
        except Unusable:
            step = None
        when = "" if step is None else f" at step {step}"
        refusal = f"Cannot log {quoted(tag)}{when} ({describe(given)}) because {explain(error)}."
        self._recorder.unusable(tag, None if self._strict else refusal, step)
        if self._strict:
            raise ValueError(refusal) from (None if isinstance(error, Unusable) else error)


def _default_directory(comment: str) -> str:
    return os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")


def _purge_step(step: object) -> int:
    try:
        return read_step(step)
    except Unusable:
        raise ValueError(f"purge_step must be a 64-bit integer, got {step!r}") from None


def _top_level(metadata: Any) -> dict[Any, Any]:
    """The user's keys. Metadata that was loaded may bring our key back, and that is replaced."""
    pairs = members({} if metadata is None else metadata)
    if pairs is None:
        raise TypeError(f"metadata must be a dict or the like, got {describe(metadata)}")
    keys = dict(pairs)
    ours = keys.get(_METADATA_KEY)
    if ours is not None and not (isinstance(ours, Mapping) and {"version", "counts"} <= set(ours)):
        raise ValueError(f"The key {_METADATA_KEY!r} is where the counts go: rename yours")
    return keys
