"""The result of an investigation, and how it reads."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, TypeAlias

from .._paths import StrPath
from .._text import printable, shortened
from . import saved

Verdict: TypeAlias = Literal["sample", "weights", "optimizer", "model", "rng", "inconclusive"]
Describe: TypeAlias = Callable[[Any], object]

_SAMPLES_SHOWN = 20
_INDICES_SHOWN = 1024


@dataclass(frozen=True, slots=True)
class Finding:
    """Why a batch failed. `str()` gives the diagnosis.

    Attributes:
        verdict: The cause: "sample", "weights", "optimizer", "model", "rng" or "inconclusive".
        samples: The dataset indices of the samples shown to be guilty, and of no others.
        descriptions: What `describe` said of each of `samples`, if it was given.
        module: The module in which it began: "" for the model itself, None if unknown or in none.
        op: The operation, such as "aten.std" or, in the backward pass, "SqrtBackward0".
        step: The number of the step, or None from `scan`.
        rank: The rank at fault, or None if that is unknown.
        batch: The dataset indices of the whole batch, where they are known.
        positions: For guilty samples without a known index, (number of the batch, row in it).
        path: The file that holds the batch and the random state, if they were saved.
    """

    __module__ = "trainhealth"

    verdict: Verdict
    samples: tuple[Any, ...] = ()
    descriptions: tuple[str, ...] = ()
    module: str | None = None
    op: str | None = None
    step: int | None = None
    rank: int | None = None
    _: KW_ONLY
    batch: tuple[Any, ...] = ()
    positions: tuple[tuple[int, int], ...] = ()
    path: str | None = None
    # The sentences of the diagnosis: what happened, where it began, and why that is the verdict.
    _symptom: str = ""
    _message: str = ""
    _source: str = ""
    _reason: str = ""

    def __str__(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        who = "" if self.rank is None else f" (rank {self.rank})"
        ending = f": {self._message}" if self._message else "."
        lines = [f"{self._symptom}{when}{who}{ending}", self._source]
        lines.append(" ".join(filter(None, [self._accusation(), self._reason])))
        if self.batch and not self.samples:
            lines.append(f"Dataset indices of the batch: {listed_indices(self.batch)}.")
        if self.path:
            lines.append(f"Saved for replay: {printable(self.path)}")
        return "\n".join(filter(None, lines))

    def _accusation(self) -> str:
        if self.samples:
            noun, names = "Sample", [repr(sample) for sample in self.samples]
            for i, text in enumerate(self.descriptions[:_SAMPLES_SHOWN]):
                names[i] += f" ({printable(shortened(text, 400))})"
        else:
            noun, names = "Position", [f"(batch {b}, row {row})" for b, row in self.positions]
        if len(names) > 1:
            return f"{noun}s {_listed(names, _SAMPLES_SHOWN)} cause it."
        return f"{noun} {names[0]} causes it." if names else ""

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a finding that a `Guard` has saved. No code in the file is run."""
        return cls(**saved.read_fields(path))

    def replay(self, loss_fn: Callable[[Any], Any]) -> Any:
        """Call `loss_fn` on the saved batch, with the saved random state and autocast mode.

        Returns what it returns, or raises what it raises. This is a real call, for use under a
        debugger: it updates BatchNorm statistics like any other. The random state is put back.
        """
        if self.path is None:
            raise ValueError("This finding was not saved: give the Guard a writer to have it saved")
        return saved.replay(self.path, loss_fn)


def listed_indices(indices: Sequence[Any]) -> str:
    return _listed(list(map(repr, indices)), _INDICES_SHOWN)


def _listed(names: Sequence[str], limit: int) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return printable(", ".join(names[:limit])) + more


def described(samples: Sequence[Any], describe: Describe | None) -> tuple[str, ...]:
    if not describe:
        return ()

    def text(sample: Any) -> str:
        try:
            return str(describe(sample))
        except Exception as error:
            return f"describe raised {type(error).__name__}: {error}"

    return tuple(map(text, samples))
