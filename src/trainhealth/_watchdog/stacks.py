"""What the training thread is doing, as another thread sees it: by its stack and its CPU time."""

import os
import site
import sys
import threading
import time
import traceback
from contextlib import suppress
from inspect import CO_NEWLOCALS
from pathlib import Path
from types import FrameType

import torch

from .._rules.pace import Effort
from .._text import printable

_PACKAGES = (os.__file__, torch.__file__, os.path.dirname(__file__))
_FOLDERS = (os.path.dirname(file) + os.sep for file in _PACKAGES)
_LIBRARIES = (*_FOLDERS, *site.getsitepackages(), "<frozen ")
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd", "debugpy")
_RUNNERS = ("multiprocessing.", "concurrent.", "threading")
#: Where a rank waits for the others. DDP's all-reduce is part of the backward pass.
_COLLECTIVES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd.", f"{__package__}.")
#: Fetches a tracked loader's batch. Finding its frame costs a healthy step nothing.
_TRACKED = "trainhealth._batches.tracking", "Batches.__next__"
_LOADER = "torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__"
#: Shares of a core. Polling takes less than the first, a tracker's process less than the second.
_RUNNING, _COMPUTING = 0.02, 0.25
#: More than a loop prints or reads while it polls.
_BYTES_A_SECOND = 100_000


class Place:
    """Where a stack stands, given its innermost frame first. No frame is kept, nor its tensors."""

    def __init__(self, stack: list[tuple[FrameType, int]]) -> None:
        names = [(_module(frame), frame.f_code.co_qualname) for frame, _ in stack]
        files = [frame.f_code.co_filename for frame, _ in stack]
        depth = next((n for n, file in enumerate(files) if not file.startswith(_LIBRARIES)), 0)
        #: The innermost line of the user's code, as in "train.py:88".
        self.line = printable(f"{os.path.basename(files[depth])}:{stack[depth][1]}")
        self.is_debugged = any(module.startswith(_DEBUGGERS) for module, _ in names)
        self.is_collective = names[0][0].startswith(_COLLECTIVES)
        self.is_loading = any(module == _LOADER[0] for module, _ in names)
        self.waits_for_thread = names[0][0] == "threading" and not self.is_loading
        batches, loader = (
            stack[names.index(method)][0].f_locals["self"] if method in names else None
            for method in (_TRACKED, _LOADER)
        )
        self.indices: str = batches.awaited_indices() if batches else ""
        #: Each batch is a new place, and whatever a dataset does for one, such as retrying, is one.
        batch = getattr(loader, "_num_yielded", 0)
        self.key = hash(self.indices or (batch, *names, *(line for _, line in stack)))
        calls = [name for _, name in names[:depth] if "<" not in name]  # without decorators
        self.text = f"in {printable(calls[-1])}, at {self.line}." if calls else f"at {self.line}."
        if batches or self.is_loading:
            self.is_loading, self.text = True, f"waiting for the DataLoader, at {self.line}."
            self.text += self.indices and f" The batch has dataset indices [{self.indices}]."


class TrainingThread:
    """Observes the thread that has made this object, from another thread."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else None
        self._usage = 0.0, 0.0, 0.0, 0
        for frame, _ in traceback.walk_stack(sys._getframe()):
            #: The code of the script, of the notebook's cell or of the pool's task.
            self._program = frame.f_code
            is_task = _module(frame.f_back or frame).startswith(_RUNNERS)
            if is_task or not frame.f_code.co_flags & CO_NEWLOCALS:
                break

    def place(self) -> Place | None:
        """Where the thread is now. None once its program has ended."""
        top = sys._current_frames().get(self.thread.ident or 0)
        stack = list(traceback.walk_stack(top)) if top else []
        return Place(stack) if any(frame.f_code is self._program for frame, _ in stack) else None

    def effort(self, place: Place, seconds: float) -> Effort:
        """How hard it has worked since the last call, `seconds` ago."""
        cpu, moved = time.process_time(), 0
        with suppress(OSError):  # the thread has just ended, or this is not Linux
            cpu = cpu if self._clock is None else time.clock_gettime(self._clock)
            counts = Path(f"/proc/self/task/{self.thread.native_id}/io").read_text().split()
            moved = int(counts[1]) + int(counts[3])
        now = cpu, time.process_time(), _cpu_of_children(self.thread.native_id), moved
        before, self._usage = self._usage, now
        own, everyone, children, rate = (
            (a - b) / seconds for a, b in zip(now, before, strict=True)
        )
        own = everyone if place.waits_for_thread else own
        if place.is_debugged or (rate > _BYTES_A_SECOND and not place.indices):
            return "excused"
        may_spin = torch.cuda.is_initialized()  # as a thread does that waits for a GPU
        if max(0 if may_spin else own, children) > _COMPUTING and not place.is_collective:
            return "computing"
        return "running" if own > _RUNNING else "idle"


def _cpu_of_children(task: object) -> float:
    seconds = 0.0
    with suppress(OSError):  # one has just ended
        for child in Path(f"/proc/{task}/task/{task}/children").read_text().split():
            fields = Path(f"/proc/{child}/stat").read_bytes().rpartition(b")")[2].split()
            seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            seconds += _cpu_of_children(child)
    return seconds


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
