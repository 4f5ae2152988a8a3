"""What was counted for a tag, and the names under which counts appear in TensorBoard."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["nan", "posinf", "neginf", "overflow", "invalid"]

#: Each way in which a value can be bad, with its name in messages.
KINDS: dict[Kind, str] = {
    "nan": "NaN",
    "posinf": "+Inf",
    "neginf": "-Inf",
    "overflow": "too large to store",
    "invalid": "not usable",
}

COUNTER_PREFIX = "nonfinite/"
#: The version of a writer's `state_dict()`, and of the "trainhealth" key in its metadata.
STATE_VERSION = 1

#: A step is a signed integer of 64 bits.
STEP_LIMIT = 2**63

FLOAT32_MAX = (2 - 2**-23) * 2.0**127
#: The smallest magnitude that rounds to infinity in float32.
FLOAT32_OVERFLOW = (2 - 2**-24) * 2.0**127


@dataclass(frozen=True, slots=True)
class Counts:
    """How many elements a tag was given in `total`, and how many of them were bad, by kind.

    A value that was not usable at all counts as one element. `first_step` and `last_step` are the
    steps of the first and the last bad value, and None while there has been none.
    """

    __module__ = "trainhealth"

    total: int = 0
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    overflow: int = 0
    invalid: int = 0
    first_step: int | None = None
    last_step: int | None = None


def kind_of(value: float) -> Kind:
    """Say why a number cannot be stored. A finite one can only have been too large."""
    if math.isnan(value):
        return "nan"
    if math.isinf(value):
        return "posinf" if value > 0 else "neginf"
    return "overflow"


def counter_tag(tag: str, kind: Kind) -> str:
    """The tag of the cumulative counter for one kind of bad value."""
    return f"{COUNTER_PREFIX}{tag}/{kind}"


def parse_counter_tag(name: str) -> tuple[str, Kind] | None:
    """Undo `counter_tag`; None for a tag that is not a counter."""
    tag, _, kind = name.removeprefix(COUNTER_PREFIX).rpartition("/")
    return (tag, kind) if name.startswith(COUNTER_PREFIX) and kind in KINDS else None
