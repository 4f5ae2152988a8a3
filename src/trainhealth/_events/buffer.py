"""A bounded buffer of the records that wait to be written, for all of a writer's runs.

`put` belongs to the producers, one at a time, and touches no file. `write` belongs to the
background thread. They share no lock, so a hung file system cannot block a producer: records pass
through a deque, and each counter has one writer.
"""

import errno
import time
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from .._log import log
from .._text import printable, quoted
from .destination import Destination, Pace, RemotePace, Urgency
from .files import EventFile, FileNames, LocalFile, RemoteFile

#: Past this, producers wait for a working file system, and drop events on a broken one.
BUFFER_BYTES = 32 << 20
#: Beyond the buffer, for the alerts and counters that say what went wrong.
RESERVE_BYTES = 1 << 20
#: The runs whose current file is remembered. A forgotten run looks for its file again.
MAX_RUNS = 10_000
#: What the growing objects of all remote runs may add up to. Past it, the largest are complete.
HELD_BYTES = 32 << 20

_RECORD_OVERHEAD = 100  # the memory that a waiting record takes besides its own bytes
_BATCH_BYTES = 1 << 20
_REMOTE_BATCH_BYTES = 16 << 20
#: When the process may be about to end, no more than this is sent again.
_URGENT_HELD_BYTES = 1 << 20
# Retrying does not fix a name that the file system refuses.
_PERMANENT_ERRORS = {errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ}


@dataclass(slots=True)
class _Backlog:
    """One run's file, and the records that it has yet to take."""

    file: EventFile
    records: deque[bytes] = field(default_factory=deque)
    #: The first records, once they have been offered to the file.
    batch: list[bytes] = field(default_factory=list)


class EventBuffer:
    """Records that wait for the writer's thread, which sorts them by run and writes them."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._purge_step: int | None = None
        is_remote = destination.remote
        self._pace = RemotePace(destination.flush_secs, time.monotonic()) if is_remote else Pace()
        self._batch_bytes = _REMOTE_BATCH_BYTES if is_remote else _BATCH_BYTES
        self._incoming: deque[tuple[str, bytes]] = deque()
        self._sorting = False  # while records are in neither the deque nor a backlog
        self._files: dict[str, EventFile] = {}
        self._names = FileNames(destination.suffix)
        self._has_forgotten = False
        self._held = 0
        self._backlogs: dict[str, _Backlog] = {}
        self._warned: set[object] = set()
        #: The bytes that `put` has ever taken.
        self.accepted = 0
        self._released = 0  # of those, the bytes that were written or dropped since
        self._refused = 0  # events that `put` dropped
        self._abandoned = 0  # events that the background thread dropped
        self._overdue = 0  # until `_released` reaches this, the file system counts as broken
        #: When the file operation that is under way began.
        self.busy_since: float | None = None
        self.failing = False

    def open(self, purge_step: int | None) -> None:
        """Create the root's file on the caller's thread, so that a wrong directory is an error."""
        self._purge_step = purge_step
        try:
            self._file("").append(b"")
        except Exception as error:
            message = f"Cannot write events to {quoted(self._destination.root)}: {_reason(error)}"
            code = getattr(error, "errno", None)
            kind = ImportError if isinstance(error, ImportError) else OSError
            raise (OSError(code, message) if code else kind(message)) from error

    # For the producers.

    def put(self, run: str, record: bytes, reserve: int = 0) -> None:
        """Queue a record. It is dropped if the file system is broken and the buffer is full."""
        if self.accepted - self._released > BUFFER_BYTES + reserve and self.broken:
            self._refused += 1
            return
        self.accepted += len(record) + _RECORD_OVERHEAD
        self._incoming.append((run, record))

    # For any thread.

    @property
    def path(self) -> str | None:
        """The main run's latest file."""
        return file.path if (file := self._files.get("")) else None

    @property
    def full(self) -> bool:
        return self.accepted - self._released > BUFFER_BYTES

    @property
    def empty(self) -> bool:
        return not (self._incoming or self._sorting or self._backlogs)

    @property
    def ended(self) -> bool:
        """Whether nothing has happened since `end`."""
        return self.empty and not self._files

    @property
    def hung(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since >= self._destination.timeout

    @property
    def broken(self) -> bool:
        return self.failing or self.hung or self._released < self._overdue

    @property
    def lost(self) -> int:
        """How many events were dropped."""
        return self._refused + self._abandoned

    @property
    def unwritten(self) -> int:
        """How many events are still waiting."""
        return len(self._incoming) + sum(map(_unwritten, list(self._backlogs.values())))

    def note_timeout(self) -> None:
        """Warn that a wait timed out. A full buffer then drops events until it has room."""
        self._overdue = self.accepted - BUFFER_BYTES
        self._warn_of_delay("slow", f"it takes over {self._destination.timeout:g} s")

    def warn_once(self, cause: object, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            log.warning("%s", message)

    def _warn_of_delay(self, cause: object, reason: str) -> None:
        self.warn_once(
            cause,
            f"Cannot write events to {quoted(self._destination.root)}: {reason}. "
            f"Training continues, and up to {BUFFER_BYTES >> 20} MB of events wait in memory.",
        )

    # For the background thread.

    def write(self, urgency: Urgency) -> None:
        """Write what has been put so far, if it is due. What fails is kept for the next call."""
        backlog = self.accepted - self._released
        if self.empty or not self._pace.due(time.monotonic(), urgency, backlog, self._held):
            return
        if urgency is Urgency.NOW:
            self._hold_at_most(_URGENT_HELD_BYTES)
        self._sorting = True
        self._sort_incoming()
        self._sorting = False
        errors = [error for run in list(self._backlogs) if (error := self._write_run(run))]
        if self._destination.remote:
            self._held = sum(file.held for file in self._files.values())
            self._hold_at_most(HELD_BYTES)
        if errors:
            self._pace.failed(time.monotonic())
        elif self.failing:
            log.info("Writing to %s works again.", quoted(self._destination.root))
        self.failing = bool(errors)
        for error in errors:
            self._warn_of_delay(getattr(error, "errno", None) or type(error), _reason(error))

    def end(self) -> None:
        """Drop what `write` left over. Later records go to new files, and purge nothing."""
        for backlog in self._backlogs.values():
            self._abandoned += _unwritten(backlog)
            self._released += _memory_of(backlog.batch) + _memory_of(backlog.records)
        self._backlogs, self._files, self._purge_step, self.failing = {}, {}, None, False
        self._has_forgotten, self._held = False, 0
        self._names.renew()

    def _hold_at_most(self, limit: int) -> None:
        if self._held > limit:
            files = sorted(self._files.values(), key=lambda file: file.held)
            while files and self._held > limit:
                self._held -= files[-1].held
                files.pop().release()

    def _sort_incoming(self) -> None:
        by_run = defaultdict(list)
        take = self._incoming.popleft
        for _ in range(len(self._incoming)):
            run, record = take()
            by_run[run].append(record)
        for run, records in by_run.items():
            if run not in self._backlogs:
                self._backlogs[run] = _Backlog(self._file(run))
            self._backlogs[run].records.extend(records)

    def _write_run(self, run: str) -> Exception | None:
        backlog = self._backlogs[run]
        while backlog.batch or backlog.records:
            backlog.batch = backlog.batch or _take(backlog.records, self._batch_bytes)
            self.busy_since = started = time.monotonic()
            try:
                backlog.file.append(b"".join(backlog.batch))
            except Exception as error:  # remote file systems raise their own kinds
                if not (run and getattr(error, "errno", None) in _PERMANENT_ERRORS):
                    return error
                self._abandoned += len(backlog.batch)
                self.warn_once("name", f"Cannot create the run {quoted(run)}: {_reason(error)}.")
            finally:
                self.busy_since = None
            if time.monotonic() - started > self._destination.timeout / 4:
                backlog.file.release()  # a slow link: it must not grow until it times out
            self._released += _memory_of(backlog.batch)
            backlog.batch = []
        del self._backlogs[run]
        return None

    def _file(self, run: str) -> EventFile:
        """Return a run's file, and make it the most recently used."""
        file = self._files.pop(run, None)
        self._files[run] = file or self._new_file(run)
        if len(self._files) > MAX_RUNS:
            del self._files[next(name for name in self._files if name)]
            self._has_forgotten = True
            self._purge_step = None  # a run that came back would purge its own new events
        return self._files[run]

    def _new_file(self, run: str) -> EventFile:
        if not self._destination.enabled:
            return EventFile()
        directory = self._destination.directory(run)
        if self._destination.remote:
            return RemoteFile(directory, self._names, self._purge_step)
        return LocalFile(
            directory, self._names, self._purge_step, self._on_loss, resumes=self._has_forgotten
        )

    def _on_loss(self, path: str) -> None:
        self.warn_once(
            "loss", f"{quoted(path)} was deleted or changed. Logging continues in a new file."
        )


def _take(records: deque[bytes], limit: int) -> list[bytes]:
    """The first records, up to and including the one that reaches `limit` bytes."""
    ends = list(takewhile(limit.__gt__, accumulate(map(len, records))))
    return [records.popleft() for _ in range(min(len(ends) + 1, len(records)))]


def _memory_of(records: Collection[bytes]) -> int:
    return sum(map(len, records)) + _RECORD_OVERHEAD * len(records)


def _unwritten(backlog: _Backlog) -> int:
    ends = accumulate(map(len, backlog.batch))
    return len(backlog.records) + sum(end > backlog.file.stored for end in ends)


def _reason(error: Exception) -> str:
    return printable(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")
