"""Where in the user's object a value is, for messages."""

from collections.abc import Iterator
from typing import NamedTuple

from .._text import printable, quoted, shortened


class Place(NamedTuple):
    """The value under `key` in `owner`, which is itself at `parent`."""

    parent: "Place | None"
    owner: object
    key: str | int
    depth: int

    def ancestry(self) -> Iterator["Place"]:
        """This place and those around it, innermost first, without the top level."""
        place = self
        while place.parent is not None:
            yield place
            place = place.parent

    def names(self) -> tuple[str, ...]:
        """The keys without the indices: what all the items of a list have in common."""
        return tuple(place.key for place in self.ancestry() if isinstance(place.key, str))

    def __str__(self) -> str:
        """As in `config.sampler`, `history[3]` or `metrics['val/loss']`."""
        path = "".join(reversed([_step(place.key) for place in self.ancestry()]))
        return printable(shortened(path.removeprefix("."), 300)) or "the top level"


TOP = Place(None, None, 0, 0)


def _step(key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    return f".{key}" if key.isidentifier() else f"[{quoted(key)}]"
