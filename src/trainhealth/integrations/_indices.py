"""The dataset indices of the batches that a framework draws from a DataLoader."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

from .._culprit.finding import listed_indices
from .._culprit.tracking import Batches, Origin

#: What went into one batch, by the name of its loader. A lone loader's name is "".
Sources: TypeAlias = Mapping[str, Sequence[Origin]]


class Overheard:
    """Stands in for a DataLoader, even to `isinstance`, and queues the origin of each batch.

    The queue holds the origins of the present pass that nobody has taken yet.
    """

    __slots__ = ("loader", "origins")
    loader: Any
    origins: deque[Origin]

    def __init__(self, loader: Any) -> None:
        object.__setattr__(self, "loader", loader)
        object.__setattr__(self, "origins", deque())

    def __iter__(self) -> Iterator[Any]:
        self.origins.clear()
        # Not a generator, which would start the workers and draw their seeds too late.
        return map(self._advance, itertools.repeat(Batches(self.loader)))

    def _advance(self, batches: Batches) -> Any:
        batch = next(batches)
        self.origins.append(batches.origin)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.loader, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _itself, (self.loader,)


def _itself(loader: Any) -> Any:
    return loader


def unknown(why: str) -> list[Origin]:
    """`why` completes "unknown dataset indices, because"."""
    return [Origin(0, why_unknown=why)]


def describe_sources(sources: Sources) -> str:
    """Completes "The batch had"."""
    return " and ".join(
        _describe(origins) + (f" (from {name})" if name else "")
        for name, origins in sources.items()
    )


def _describe(origins: Sequence[Origin]) -> str:
    if indices := [index for origin in origins for index in origin.indices]:
        return f"dataset indices [{listed_indices(indices)}]"
    return f"unknown dataset indices, because {origins[0].why_unknown}"
