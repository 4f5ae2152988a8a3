"""What a rule concludes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypeAlias

from .._alerts.alert import AlertKind
from .._counts import Kind

#: What ails a run. The worst first.
Cause: TypeAlias = Literal[
    "nonfinite",
    "gradients",
    "loss_scale",
    "zero",
    "reward",
    "divergence",
    "collapse",
    "stalled",
    "crash",
    "hang",
]


class BadStretch(NamedTuple):
    """Bad values of a tag in a row, of which the first was of this `kind`."""

    tag: str
    kind: Kind
    first_step: int
    #: None if no good value has come since.
    last_step: int | None
    #: False if the tag began with these values.
    was_good: bool


@dataclass(frozen=True, slots=True)
class Detection:
    """Trouble with `tag` that began at `first_step`, as it stood at `step`.

    The kind is "stopped" for non-finite values that end the run, and "nonfinite" for any others.
    A "rollback" at `step` went back to the end of `first_step`, and to the levels of `count` tags.
    The fields are a stored format.
    """

    kind: AlertKind
    tag: str
    first_step: int
    step: int
    message: str
    #: The number of non-finite values, and the ranks on which they began.
    count: int = 0
    ranks: tuple[int, ...] = ()
    #: What came before a streak: a step and its value, and the start of a rise.
    last_finite: tuple[int, float] | None = None
    rising_since: int | None = None
    #: For "recovered", that of the trouble which is over.
    cause: Cause = "nonfinite"
    #: Whether it is a matter of orders of magnitude, which is trouble whatever the tag's role.
    is_runaway: bool = False
    #: For a "layer", whose name is the `tag`: what has run away, such as "update ratio 30x".
    movement: str = ""
    #: Whether the non-finite values are those of steps that a guard has kept from the model.
    is_excused: bool = False
    #: Whether it is acted on without an alert, since the run has had too many.
    is_muted: bool = False

    # The rest is what the analyzer knows from the other tags.

    #: What the tag was taken for, where that is not the loss.
    role: str = "loss"
    #: Before the trouble, and at `step`.
    learning_rate: tuple[float, float] | None = None
    gradient_norm: tuple[float, float] | None = None
    kl: tuple[float, float] | None = None
    entropy: tuple[float, float] | None = None
    #: Whether it began just as the run was resumed from a checkpoint.
    is_at_resume: bool = False
    #: Its name, its movement, and the step since which it has moved.
    first_layer: tuple[str, str, int] | None = None
    first_bad: BadStretch | None = None
    #: None if the run was never well, or need not go back.
    resume_before_step: int | None = None

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Detection":
        """Undo `asdict` and JSON."""
        known = known_fields(cls, saved)
        known["first_bad"] = saved.get("first_bad") and BadStretch(*saved["first_bad"])
        return cls(**known)

    @property
    def onset(self) -> int:
        """The first step of the trouble, or of the rise that led to it."""
        return self.first_step if self.rising_since is None else self.rising_since

    def step_for(self, kind: AlertKind) -> int:
        """The step of an alert about this: where the loss left its level, or else the last."""
        return self.first_step if kind in ("spike", "divergence", "collapse") else self.step


class Change(NamedTuple):
    """What a rule has found in a tag's finite values. `Detector.record` makes it a `Detection`."""

    kind: AlertKind
    cause: Cause
    first_step: int
    #: The rest of a message that begins with the tag.
    text: str
    is_runaway: bool = False
    last_finite: tuple[int, float] | None = None


def known_fields(kind: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a dataclass that `saved` has, with JSON's lists as tuples again."""
    known = {field.name: saved[field.name] for field in fields(kind) if field.name in saved}
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in known.items()
    }
