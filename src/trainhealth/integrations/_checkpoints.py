"""Which checkpoints a run could go back to. No file is touched here."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._text import printable
from .._watchdog.core import Stop


class Checkpoint(NamedTuple):
    path: str
    #: The last step that it was trained on, as the watchdog numbers steps.
    step: int
    #: False once it is rolled back, or if its weights are not finite, which the loss shows late.
    sound: bool = True


class Checkpoints:
    """The checkpoints that were written, in that order."""

    def __init__(self) -> None:
        self._by_path: dict[str, Checkpoint] = {}
        #: Anyone may have deleted one. None where the files are another process's to see.
        self.exists: Callable[[str], bool] | None = None

    def add(self, checkpoint: Checkpoint) -> None:
        self.forget(checkpoint.path)
        self._by_path[checkpoint.path] = checkpoint

    def forget(self, path: str) -> None:
        self._by_path.pop(path, None)

    def reset(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._by_path = {checkpoint.path: checkpoint for checkpoint in checkpoints}

    def abandon_after(self, step: int) -> list[str]:
        """Mark the checkpoints after a rollback's `step` as unsound, and return their paths."""
        newer = [checkpoint for checkpoint in self._by_path.values() if checkpoint.step > step]
        self._by_path |= {checkpoint.path: checkpoint._replace(sound=False) for checkpoint in newer}
        return [checkpoint.path for checkpoint in newer]

    def sound(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self._by_path.values() if checkpoint.sound]

    def advise(self, stop: Stop, lower_rate: Callable[[str], str]) -> list[str]:
        """Name the checkpoint to resume from, and say what to do differently then."""
        if checkpoint := self.last_before(stop.detection.onset):
            stop.checkpoint, path = checkpoint.path, printable(checkpoint.path)
            # The analyzer must suspect the last update, but these weights were seen to be finite.
            stop.resume_before_step = max(stop.resume_before_step or 0, checkpoint.step + 1)
            lines = [f"Resume from '{path}', the last checkpoint from before the trouble."]
        else:
            lines = ["There is no checkpoint from before the trouble."]
        how = lower_rate(checkpoint.path) if checkpoint else ""
        if stop.detection.kind == "divergence" or stop.detection.rising_since is not None:
            return [*lines, f"Try a lower learning rate. {how}".strip()]
        return [*lines, "trainhealth.scan can tell whether a sample is to blame."]

    def last_before(self, onset: int | None, coming: Checkpoint | None = None) -> Checkpoint | None:
        """The last sound one before the step `onset`, or of all if that is None.

        `coming` is about to be written, and is considered too.
        """
        known = [checkpoint for checkpoint in self.sound() if checkpoint != coming]
        if coming and coming.sound:
            known.append(coming)
        # Of two at one step the first wins: Lightning writes last.ckpt second, and overwrites it.
        for checkpoint in sorted(known, key=lambda checkpoint: -checkpoint.step):
            if onset is not None and checkpoint.step >= onset:
                continue
            if checkpoint is coming or self.exists is None or self.exists(checkpoint.path):
                return checkpoint
        return None
