"""The errors that stop a run.

Their fields are keywords with defaults, because pickle and torch's workers rebuild an exception
from its message alone.
"""

from collections.abc import Sequence
from typing import Any


class TrainingHealthError(RuntimeError):
    """The run should not go on.

    Attributes:
        resume_before_step: A checkpoint from before this step is free of the trouble, if any is.
        checkpoint: The path of the last such checkpoint, where one is known.
        findings: What a guard found out about the steps that failed.
    """

    __module__ = "trainhealth"

    resume_before_step: int | None = None
    checkpoint: str | None = None
    findings: Sequence[Any] = ()


class NonFiniteLossError(TrainingHealthError):
    """The loss has stayed NaN or infinite.

    `tag` was NaN or infinite `count` times in a row, from `first_step` to `step`.

    `ranks` holds the global ranks on which that began, and is empty without a process group.
    """

    __module__ = "trainhealth"

    def __init__(
        self,
        message: str = "",
        *,
        tag: str = "",
        first_step: int = 0,
        step: int = 0,
        count: int = 0,
        ranks: tuple[int, ...] = (),
    ) -> None:
        super().__init__(message)
        self.tag = tag
        self.first_step = first_step
        self.step = step
        self.count = count
        self.ranks = ranks


class DivergenceError(TrainingHealthError):
    """The loss has diverged, and the watchdog was told to raise.

    `tag` left its level at `first_step`, and was still away from it at `step`.
    """

    __module__ = "trainhealth"

    def __init__(
        self, message: str = "", *, tag: str = "", first_step: int = 0, step: int = 0
    ) -> None:
        super().__init__(message)
        self.tag = tag
        self.first_step = first_step
        self.step = step
