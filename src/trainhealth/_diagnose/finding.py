"""The result of a diagnosis: how it reads, and the file in which it is saved.

The file is a dict that holds only what `torch.load(weights_only=True)` accepts:

- "format": "trainhealth.finding".
- "version": 2 if the finding has suspects. Otherwise 1, which older releases open too.
- "finding": the fields of the `Finding`. Version 1 lacks "suspects".
- "batch": the batch as dicts, lists, tuples and CPU tensors; None if it could not be loaded.
- "forms": a `(path, form)` pair for each part of the batch that was something else: a tensor's
  device, "numpy", "numpy scalar", or a container's class as "module:name".
- "random": the states of "python", "numpy" and, by device, "torch"; None if there is no batch.
- "autocast": the name of the dtype, by type of device.
"""

import dataclasses
import functools
import os
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch

from .._batches.failure import Failure
from .._batches.tracking import distinct
from .._batches.tree import Path, children
from .._fs import OWNER_ONLY, StrPath, local_path, remote_filesystem, replacing
from .._model.context import ForwardContext, RandomState
from .._model.modules import place
from .._text import joined, listed_indices, printable, shortened

Verdict: TypeAlias = Literal[
    "sample", "weights", "optimizer", "model", "rng", "device", "inconclusive"
]
#: Why later failures may settle a finding: its replay "passed", or the failure lies in the "loop",
#: where no replay reaches, or in a loop that also draws "random" numbers.
Doubt: TypeAlias = Literal["", "passed", "loop", "random"]
Describe: TypeAlias = Callable[[Any], object]

_SAMPLES_SHOWN = 20
_FORMAT = "trainhealth.finding"
_VERSION = 2
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True, slots=True)
class Finding:
    """Why a batch failed. `str()` gives the diagnosis, with the remedy if one is known.

    Attributes:
        verdict: The cause: "sample", "model" (a formula or a mask), "rng" (a random draw),
            "weights", "optimizer", "device" (likely hardware) or "inconclusive".
        samples: The samples shown to be guilty, and no others. They index `loader.dataset`, so
            for a `Subset` they count within it.
        suspects: The samples in whose rows the failure showed, and which may well be sound.
        positions: For guilty samples without a known index, (number of the batch, row in it).
        descriptions: What `describe` said of each of `samples`, `positions` or `suspects`.
        batch: The dataset indices of the whole batch, where they are known.
        module: The module in which it began: "" for the model itself, None if unknown or in none.
        op: The operation, such as "aten.std" or, in the backward pass, "SqrtBackward0".
        step: The number of the step, or None from `scan`.
        rank: The rank at fault, or None if no single rank is known to be.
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
    # The sentences of the diagnosis: what happened, where it began and what to do about a known
    # cause, and why that is the verdict. Pickles hold the fields by position.
    _symptom: str = ""
    _message: str = ""
    _source: str = ""
    _reason: str = ""
    suspects: tuple[Any, ...] = ()
    # Only for the diagnosis in progress: these are neither compared nor saved.
    _doubt: Doubt = field(default="", compare=False)
    _cause: str = field(default="", compare=False)
    _suspect_rows: tuple[int, ...] = field(default=(), compare=False)

    def __setstate__(self, state: list[Any]) -> None:
        """Unpickle, with defaults for the fields that an older pickle lacks."""
        for number, declared in enumerate(dataclasses.fields(self)):
            value = state[number] if number < len(state) else declared.default
            object.__setattr__(self, declared.name, value)

    def __str__(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        who = "" if self.rank is None else f" (rank {self.rank})"
        ending = f": {self._message}" if self._message else "."
        lines = [f"{self._symptom}{when}{who}{ending}", self._source]
        lines.append(" ".join(filter(None, [self._culprits(), self._reason])))
        if self.batch and not self.samples:
            lines.append(f"Dataset indices of the batch: {listed_indices(self.batch)}.")
        if self.path:
            lines.append(f"Saved for replay: {printable(self.path)}")
        return "\n".join(filter(None, lines))

    def _culprits(self) -> str:
        if indices := self.samples or self.suspects:
            noun, names = "Sample", list(map(repr, indices))
        else:
            noun, names = "Position", [f"(batch {b}, row {row})" for b, row in self.positions]
        for i, text in enumerate(self.descriptions[: min(len(names), _SAMPLES_SHOWN)]):
            names[i] += f" ({printable(shortened(text, 400))})"
        if self.suspects:
            return f"It shows in sample{'s' * (len(names) > 1)} {joined(names, _SAMPLES_SHOWN)}."
        if len(names) > 1:
            return f"{noun}s {joined(names, _SAMPLES_SHOWN)} cause it."
        return f"{noun} {names[0]} causes it." if names else ""

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a saved finding. No code in the file is run.

        `torch.load(path, weights_only=True)` opens it too. Its "batch" then holds only dicts,
        lists, tuples, scalars and CPU tensors. Raises `ValueError` for any other file.
        """
        sentences = ("symptom", "message", "source", "reason")
        fields = _read(path)["finding"]
        renamed = {f"_{name}" if name in sentences else name: fields[name] for name in fields}
        return cls(**renamed, path=os.fsdecode(path))

    def replay(self, loss_fn: Callable[[Any], Any]) -> Any:
        """Call `loss_fn` on the saved batch, with the saved random state and autocast mode.

        Returns what it returns, or raises what it raises. This is a real call, for use under a
        debugger: it updates BatchNorm statistics like any other. The random state is put back.

        Devices, arrays, named tuples, dataclasses and `UserDict`s are restored. Any other object
        comes back as a dict of its attributes if it holds tensors, and as text if not.
        """
        if self.path is None:
            raise ValueError("This finding was not saved: give the Guard a writer to have it saved")
        content = _read(self.path)
        if content["random"] is None:
            raise ValueError(
                "There is no batch to replay: index the dataset with the finding's samples"
            )
        batch = _revived(content["batch"], dict(content["forms"]))
        random = content["random"]
        present = {name: state for name, state in random["torch"].items() if _is_present(name)}
        state = RandomState(random["python"], random["numpy"], present)
        autocast = {k: getattr(torch, v) for k, v in content["autocast"].items() if _is_present(k)}
        before = RandomState.capture(present)
        try:
            state.restore()
            with ForwardContext(state, autocast, torch.is_grad_enabled()).applied():
                return loss_fn(batch)
        finally:
            before.restore()


def opening(failure: Failure, reason: str = "") -> Finding:
    """Make the finding that holds before any experiment."""
    is_placed = failure.kind == "error" and failure.module is not None
    return Finding(
        "inconclusive",
        module=failure.module,
        _symptom=failure.symptom,
        _message=failure.message,
        _source=f"It was raised in {place(failure.module)}." if is_placed else "",
        _reason=reason,
    )


def accusing(finding: Finding, keys: Iterable[Any]) -> Finding:
    """Give the verdict against the samples with these keys."""
    return replace(finding, verdict="sample", samples=distinct(keys), positions=())


def with_remark(finding: Finding, sentence: str) -> Finding:
    return replace(finding, _reason=f"{finding._reason} {sentence}".strip())


def only_suspected(finding: Finding, verdict: Verdict, reason: str) -> Finding:
    """Turn the samples or positions that a finding accuses into suspects."""
    if rows := tuple(row for _, row in finding.positions):
        reason = f"It shows in row{'s' * (len(rows) > 1)} {listed_indices(rows)}. {reason}"
    finding = replace(finding, suspects=finding.samples, _suspect_rows=rows)
    return replace(
        finding, verdict=verdict, samples=(), positions=(), descriptions=(), _reason=reason
    )


def rows_of(finding: Finding) -> tuple[int, ...]:
    """The guilty or suspected rows that have no dataset index."""
    return tuple(row for _, row in finding.positions) or finding._suspect_rows


def cause_of(finding: Finding) -> tuple[Any, ...]:
    """A key that is equal for findings of one cause, whatever their samples."""
    # Memory, for one, runs out in any module.
    module = finding.module if finding.verdict != "inconclusive" else None
    return finding.verdict, finding._symptom, module, finding.op, finding._cause


def described(samples: Sequence[Any], describe: Describe | None) -> tuple[str, ...]:
    if not describe:
        return ()

    def text(sample: Any) -> str:
        try:
            return str(describe(sample))
        except Exception as error:
            return f"describe raised {type(error).__name__}: {error}"

    return tuple(map(text, samples))


def save_finding(path: str, finding: Any, batch: Any, context: ForwardContext | None) -> None:
    forms: dict[Path, str] = {}
    names = (declared.name for declared in dataclasses.fields(finding) if declared.compare)
    fields = {name: getattr(finding, name) for name in names if name != "path"}
    if not finding.suspects:
        del fields["suspects"]
    content = {
        "format": _FORMAT,
        "version": _VERSION if finding.suspects else 1,
        "finding": _plain({name.lstrip("_"): value for name, value in fields.items()}, {}),
        "batch": _plain(batch, forms),
        "forms": list(forms.items()),
        "random": None,
        "autocast": {},
    }
    if context:
        state = context.random
        numpy = _without_arrays(state.numpy)
        content["random"] = {"python": state.python, "numpy": numpy, "torch": state.torch}
        content["autocast"] = {
            kind: str(dtype).removeprefix("torch.") for kind, dtype in context.autocast.items()
        }
    with replacing(path, OWNER_ONLY) as file:
        torch.save(content, file)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _plain(node: Any, forms: dict[Path, str], path: Path = ()) -> Any:
    if type(node) in _PLAIN or (type(node) is bytes and node):
        return node
    if isinstance(node, torch.Tensor):
        if node.device.type != "cpu":
            forms[path] = str(node.device)
        # A copy, since a view would be saved with all that it is a view of.
        return node.detach().to("cpu", copy=True).as_subclass(torch.Tensor)
    if isinstance(node, np.ndarray | np.generic):
        if node.dtype.kind not in "biufc":
            return _plain(node.tolist(), forms, path)
        forms[path] = "numpy" if isinstance(node, np.ndarray) else "numpy scalar"
        return torch.from_numpy(np.array(node, dtype=node.dtype.newbyteorder("=")))

    parts = dict(enumerate(node)) if isinstance(node, list | tuple) else children(node)
    if parts is None:
        return str(node)
    if type(node) not in (dict, list, tuple):
        forms[path] = f"{type(node).__module__}:{type(node).__qualname__}"
    keys = [key if type(key) in _PLAIN else str(key) for key in parts]
    values = [_plain(v, forms, (*path, k)) for k, v in zip(keys, parts.values(), strict=True)]
    if isinstance(node, list | tuple):
        return values if isinstance(node, list) else tuple(values)
    return dict(zip(keys, values, strict=True))


def _read(path: StrPath) -> dict[str, Any]:
    name = local_path(path)
    filesystem, name = remote_filesystem(path) if name is None else (None, name)
    with filesystem.open(name, "rb") if filesystem else open(name, "rb") as file:
        try:
            content = torch.load(file, weights_only=True, map_location="cpu")
        except Exception as error:
            raise ValueError(
                f"{os.fsdecode(path)} is not a saved finding, or is damaged"
            ) from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{os.fsdecode(path)} is not a saved finding")
    if content["version"] > _VERSION:
        raise ValueError(
            f"{os.fsdecode(path)} has format version {content['version']}, and this trainhealth "
            f"reads up to version {_VERSION}: upgrade trainhealth"
        )
    return content


def _is_present(name: str) -> bool:
    device = torch.device(name)
    return bool((device.index or 0) < torch.get_device_module(device).device_count())


def _revived(node: Any, forms: dict[Path, str], path: Path = ()) -> Any:
    form = forms.get(path)
    if isinstance(node, torch.Tensor):
        if form in ("numpy", "numpy scalar"):
            return node.numpy() if form == "numpy" else node.numpy()[()]
        return node.to(form) if form and _is_present(form) else node
    if isinstance(node, dict):
        node = {key: _revived(part, forms, (*path, key)) for key, part in node.items()}
    elif isinstance(node, list | tuple):
        node = type(node)(_revived(part, forms, (*path, i)) for i, part in enumerate(node))
    return _as_class(node, form) if form else node


def _as_class(parts: Any, form: str) -> Any:
    """Rebuild a container, if its class only holds data and its module is already imported."""
    module, _, name = form.partition(":")
    cls: Any = functools.reduce(
        lambda owner, key: getattr(owner, key, None), name.split("."), sys.modules.get(module)
    )
    if not isinstance(cls, type):
        return parts
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return tuple.__new__(cls, parts)
    if not (issubclass(cls, UserDict) or dataclasses.is_dataclass(cls)):
        return parts
    instance = object.__new__(cls)
    for key, part in ({"data": parts} if issubclass(cls, UserDict) else parts).items():
        object.__setattr__(instance, key, part)
    return instance
