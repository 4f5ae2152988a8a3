"""Copies of all that training changes, and putting one back in place.

Each rank copies what it holds, so a sharded model needs no collective. Every write goes through
`.data`: it must neither break a pending backward pass nor look like an edit of the program's.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._batches.tree import Path, leaves, mapped, spelled
from .._model.buffers import STATISTIC_NAMES
from .._model.modules import Names, joined
from .._model.optimizers import Stepper, parameters_of, squared_norms_of
from .._model.weights import ENORMOUS
from .._text import quoted
from .._values.tensors import bad_kinds, elements, wide_sum
from .storage import Copies, Storage, Tensors

#: A state whose norm has grown so much over the largest so far, and is large, has been corrupted.
_GROWTH, _LARGE = 1e6, 1e3
#: An optimizer's state may be so many times a squared gradient, since some add them up.
_OPTIMIZER, _MOMENT_RATIO = "optimizer", 1e3
#: Infinities are at home in these, as a mask or as a minimum over nothing yet.
_LOOSE = "other"
#: No training loss depends on these buffers of the norm layers, and every evaluation does.
_STATISTICS = "statistics"
#: By kind, the snapshots in a row that it may spoil. What returns even then is the run's own way.
_MOST_FLAWS = {_LOOSE: 1, _STATISTICS: 2}
#: The parts of the state that a forward pass uses.
_OF_THE_MODEL = "parameters", "frozen", "buffers"
_FROZEN = "frozen", "constants"
_OF_ANY_OPTIMIZER = "state", "param_groups", "defaults"


class _Placeholder:
    """Stands for a tensor in a saved tree."""

    __slots__ = ("device",)

    def __init__(self, device: torch.device) -> None:
        self.device = device


class State(NamedTuple):
    """The live state: a tree, this rank's plain tensors in it, and a frozen base model's."""

    tree: dict[str, Any]
    tensors: Tensors
    constants: Tensors


@dataclass(slots=True)
class Snapshot:
    """A saved state. `tree` has its structure and plain values, and the others its tensors."""

    tree: dict[str, Any]
    copies: Copies
    #: Shared with other snapshots.
    constants: Copies | None

    def exists(self) -> bool:
        return all(each.exists() for each in (self.copies, self.constants) if each)

    def is_intact(self) -> bool:
        """Whether its data is undamaged. This reads all of it."""
        return all(each.is_intact() for each in (self.copies, self.constants) if each)

    def read(self) -> Tensors:
        return self.copies.read() | (self.constants.read() if self.constants else {})


class Snapshots:
    """Takes and restores snapshots of a model, its optimizers and scaler, and what is in `also`.

    `group_state` has the keys of each optimizer's groups that are state, and no settings.
    """

    def __init__(
        self,
        model: nn.Module,
        stepper: Stepper,
        also: Sequence[Any],
        storage: Storage,
        group_state: Mapping[Optimizer, set[str]],
    ) -> None:
        self._model, self._stepper, self._also = model, stepper, also
        self._storage = storage
        self._group_state = group_state
        #: The names of the parameters that have ever been trained. A GAN's are frozen in turns.
        self._trained: set[str] = set()
        self._constants: tuple[list[tuple[int, int]], Copies] | None = None
        #: Of the untrained tensors: each one's sum, and for how many snapshots it must yet change
        #: in a row before it is taken to follow training, as a teacher or a running mean does.
        self._untrained: dict[Path, tuple[float, int]] = {}
        #: What was not finite in the first snapshot, where it did no harm.
        self._exempt: set[Path] | None = None
        self._largest: dict[str, float] = {}
        self._flaws_in_a_row: Counter[str] = Counter()

    def sizes(self) -> tuple[int, int]:
        """The bytes of each snapshot, once the optimizers have their state, and those shared."""
        state, size_of = self.state(), self._storage.size_of
        size = sum(map(size_of, state.tensors.values()))
        for optimizer in self._stepper.optimizers:
            for group in optimizer.param_groups:
                moments = bool(group.get("momentum")) if "momentum" in group else 2
                new = (each for each in group["params"] if each not in optimizer.state)
                parts = (part for each in filter(_is_trained, new) for _, part in _parts(each))
                size += moments * sum(map(size_of, parts))
        return size, sum(map(size_of, state.constants.values()))

    def take(self, state: State, spare: Snapshot | None) -> Snapshot:
        """Copy a state. It reuses the memory of `spare`, a snapshot that is no longer needed."""
        self._note_untrained(state.tensors)
        versions = [(tensor.data_ptr(), tensor._version) for tensor in state.constants.values()]
        kept = self._constants
        if state.constants and not (kept and kept[0] == versions and kept[1].exists()):
            self._constants = versions, self._storage.keep(state.constants, None)
        copies = self._storage.keep(state.tensors, spare.copies if spare else None)
        shared = self._constants[1] if state.constants and self._constants else None
        return Snapshot(mapped(state.tree, _without_tensor), copies, shared)

    def restore(self, snapshot: Snapshot) -> list[str]:
        """Put a snapshot back, and return the names of what could not be restored.

        In place: DDP, CUDA graphs and fused kernels hold addresses. Names what had no place.
        """
        state = self.state()
        saved = self.read(snapshot)
        live, holders = state.tensors | state.constants, dict(leaves(state.tree))
        self._repair_untrained(state, saved)
        unfilled = [path for path in saved if self._follows_training(path)]
        unfilled = [path for path in unfilled if not _fill(live.get(path), saved[path])]

        def rebuilt(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, _Placeholder):
                return copy.deepcopy(leaf)
            if path in unfilled and path[0] in ("optimizers", "also"):
                unfilled.remove(path)
                return saved[path].to(leaf.device, copy=True)
            return holders.get(path)

        tree = mapped(snapshot.tree, rebuilt)
        optimizers = self._optimizers()
        for optimizer, old, groups in zip(
            optimizers, tree["optimizers"], tree["groups"], strict=True
        ):
            parameters = parameters_of(optimizer)
            optimizer.state.clear()
            optimizer.state.update((parameters[at], entries) for at, entries in old.items())
            keys = self._group_state.get(optimizer, set())
            for group, old_group in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: old_group[key] for key in keys & old_group.keys()})
        for owner, old in zip(self._also, tree["also"], strict=True):
            owner.load_state_dict(old)
        # A buffer that has changed its shape is a cache, whose owner remembers the new one.
        return [_name_of(path) for path in unfilled if path[0] != "buffers"]

    def read(self, snapshot: Snapshot) -> Tensors:
        """A snapshot's tensors under today's paths: a parameter may have been frozen then."""
        return {
            ("parameters", *path[1:])
            if path[0] in _FROZEN and path[1] in self._trained
            else path: each
            for path, each in snapshot.read().items()
        }

    # A trial.

    def weights(self) -> Tensors:
        """The live tensors that a forward pass uses, and that training changes."""
        tensors = self.state().tensors.items()
        return {
            path: tensor
            for path, tensor in tensors
            if path[0] in _OF_THE_MODEL and self._follows_training(path)
        }

    def lend(self, snapshot: Snapshot, spare: Copies | None) -> "Loan":
        """Give the model the snapshot's weights, until the result gives the present ones back."""
        weights, saved = self.weights(), self.read(snapshot)
        self._repair_untrained(self.state(), saved)
        loan = Loan(weights, self._storage.keep(weights, spare), saved)
        for path in weights.keys() & saved.keys():
            _fill(weights[path], saved[path])
        return loan

    # What training does not change is the program's, and stays unless it is broken.

    def _note_untrained(self, tensors: Tensors) -> None:
        untrained = {path: each for path, each in tensors.items() if path[0] in _OF_THE_MODEL[1:]}
        for path, tensor in untrained.items():
            checksum = float(wide_sum(tensor))
            last, wanted = self._untrained.get(path, (None, int(path[0] == "frozen")))
            if last is not None:
                wanted = 2 if repr(checksum) == repr(last) else max(wanted - 1, 0)
            self._untrained[path] = checksum, wanted

    def _follows_training(self, path: Path) -> bool:
        return path[0] != "constants" and not self._untrained.get(path, (0, 0))[1]

    def _repair_untrained(self, state: State, saved: Tensors) -> None:
        for path, tensor in (state.tensors | state.constants).items():
            is_wanted = (
                path in saved and tensor.is_floating_point() and path not in (self._exempt or ())
            )
            if is_wanted and not self._follows_training(path) and _is_broken(tensor).any():
                old = saved[path].to(tensor.device)
                _fill(
                    tensor,
                    old.where(_is_broken(tensor), tensor) if old.shape == tensor.shape else old,
                )

    # The live state.

    def _optimizers(self) -> list[Optimizer]:
        return list(_with_inner(self._stepper.optimizers))

    def state(self) -> State:
        names, optimizers = Names(self._model), self._optimizers()
        named: dict[torch.Tensor, str]
        named = {parameter: joined(module, key) for module, key, parameter in names.parameters()}
        for number, optimizer in enumerate(optimizers):
            for at, parameter in enumerate(parameters_of(optimizer)):
                named.setdefault(parameter, f"parameter {at} of optimizer {number}")
        self._trained.update(name for parameter, name in named.items() if _is_trained(parameter))
        trained = {name: parameter for parameter, name in named.items() if name in self._trained}
        # A frozen parameter with the shape of a trained one may follow it, as a teacher's does.
        shapes = {parameter.shape for parameter in trained.values()}
        frozen: dict[str, torch.Tensor] = {}
        constants: dict[str, torch.Tensor] = {}
        for parameter, name in named.items():
            if name not in trained and _is_writable(parameter):
                (frozen if parameter.shape in shapes else constants)[name] = parameter
        scaler = self._stepper.scaler
        tree = {
            "parameters": trained,
            "frozen": frozen,
            "buffers": {
                joined(name, key): buffer
                for module, name in names.modules.items()
                for key, buffer in module._buffers.items()
                if buffer is not None and _is_writable(buffer)
            },
            "optimizers": list(map(_state_by_position, optimizers)),
            "attributes": [_own_tensors(optimizer, named) for optimizer in optimizers],
            "groups": list(map(self._groups_of, optimizers)),
            # Its `state_dict` would wait for the GPU.
            "scaler": [scaler._scale, scaler._growth_tracker] if scaler else [],
            "also": [owner.state_dict() for owner in self._also],
        }
        return State(tree, _tensors_in(tree), _tensors_in({"constants": constants}))

    def _groups_of(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """The numbers in an optimizer's groups that are state.

        Before the first step nobody knows which numbers are state, so all are noted.
        """
        keys = self._group_state.get(optimizer, ())
        return [
            {
                key: each
                for key, each in group.items()
                if key in keys or isinstance(each, int | float)
            }
            for group in optimizer.param_groups
        ]

    # Whether a state is sound.

    def flaw_of(self, state: State, gradient_norm: float) -> str:
        """Say why a state is unfit to go back to, or return "". Waits for the device.

        A state may be spoiled where no loss shows it yet, as in a moment of Adam's. That may be as
        large as the largest `gradient_norm` so far explains: a new term may dwarf the old loss.
        """
        if self._exempt is None:
            everything = state.tensors | state.constants
            self._exempt = {path for path, tensor in everything.items() if bad_kinds(tensor)}
        kinds: defaultdict[str, Tensors] = defaultdict(dict)
        for path, tensor in state.tensors.items():
            if tensor.is_floating_point() and path not in self._exempt:
                kinds[_kind_of(path, tensor)][path] = tensor
        squares = {kind: squared_norms_of(group.values()) for kind, group in kinds.items()}
        norms = {kind: math.sqrt(sum(map(float, parts))) for kind, parts in squares.items()}
        kind = self._flawed_kind(norms, _MOMENT_RATIO * gradient_norm * gradient_norm)
        return self._describe(state, kinds[kind], ignores_inf=kind == _LOOSE) if kind else ""

    def _flawed_kind(self, norms: dict[str, float], explained: float) -> str | None:
        flaws = self._flaws_in_a_row
        for kind, norm in norms.items():
            limit = max(_GROWTH * (self._largest.get(kind) or math.inf), _LARGE)
            limit = max(limit, explained) if kind.startswith(_OPTIMIZER) else limit
            is_flawed = math.isnan(norm) if kind == _LOOSE else not norm < limit
            flaws[kind] = flaws[kind] + 1 if is_flawed else 0
        if bad := [kind for kind in norms if 0 < flaws[kind] <= _MOST_FLAWS.get(kind, math.inf)]:
            return max(bad, key=lambda kind: kind not in _MOST_FLAWS)
        is_first, largest = not self._largest, self._largest
        largest |= {kind: max(largest.get(kind, 0), norm) for kind, norm in norms.items()}
        if is_first:  # they have yet to learn the data's scale
            largest[_STATISTICS] = 0
        return None

    def _describe(self, state: State, group: Tensors, *, ignores_inf: bool) -> str:
        sizes = {path: _largest(each, ignores_inf=ignores_inf) for path, each in group.items()}
        path = max(sizes, key=lambda path: math.inf if math.isnan(sizes[path]) else sizes[path])
        name = _name_of(path)
        if path[0] == "optimizers":
            parameter = parameters_of(self._optimizers()[path[1]])[path[2]]
            owners = (key for key, each in state.tree["parameters"].items() if each is parameter)
            name = f"The optimizer's {quoted(str(path[3]))} for {quoted(next(owners, name))}"
        return f"{name} holds {'NaN' if math.isnan(sizes[path]) else f'{sizes[path]:.3g}'}"


class Loan:
    """The present weights, while the model holds those in `lent`."""

    def __init__(self, weights: Tensors, present: Copies, lent: Tensors) -> None:
        self._weights, self.present, self._lent = weights, present, lent
        self._versions = {path: tensor._version for path, tensor in weights.items()}

    def give_back(self, live: Tensors, *, keeps_edits: bool) -> None:
        """Restore the present weights. With `keeps_edits`, the program's writes meanwhile stay.

        A `live` tensor may have new memory by now, as after `weight.data = weight.renorm(...)`.
        """
        present = self.present.read()
        for path, tensor in self._weights.items():
            is_written = path[0] != "buffers" and tensor._version != self._versions[path]
            if not (keeps_edits and is_written and not tensor.cpu().equal(self._lent[path])):
                _fill(tensor, present[path])
                if path in live and live[path].data_ptr() != tensor.data_ptr():
                    _fill(live[path], present[path])


def _parts(tensor: torch.Tensor, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """The plain tensors that hold it on this rank: a DTensor's shard, or torchao's codes."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield path, tensor.detach()
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), torch.Tensor):
            yield from _parts(part, (*path, name))


def _tensors_in(tree: Any) -> Tensors:
    found = ((path, leaf) for path, leaf in leaves(tree) if isinstance(leaf, torch.Tensor))
    return {inner: part for path, leaf in found for inner, part in _parts(leaf, path)}


def _without_tensor(_: Path, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _Placeholder(leaf.device)
    return leaf if isinstance(leaf, int | float | None) else copy.deepcopy(leaf)


def _fill(target: torch.Tensor | None, source: torch.Tensor) -> bool:
    if target is None or (target.shape, target.dtype) != (source.shape, source.dtype):
        return False
    if target.is_inference() or target.layout != torch.strided or _is_expanded(target):
        return False
    target.data.copy_(source)
    return True


def _name_of(path: Path) -> str:
    return (
        quoted(path[1]) if path[0] in (*_OF_THE_MODEL, "constants") else spelled(path[0], path[1:])
    )


def _kind_of(path: Path, tensor: torch.Tensor) -> str:
    if path[0] == "optimizers" and tensor.ndim:
        return f"{_OPTIMIZER} {path[1]} {path[3]}"
    if path[0] == "buffers" and path[1].endswith(STATISTIC_NAMES):
        return _STATISTICS
    return "parameters" if path[0] == "parameters" else _LOOSE


def _is_trained(parameter: torch.Tensor) -> bool:
    is_wanted = parameter.requires_grad or parameter.grad is not None
    return is_wanted and not nn.parameter.is_lazy(parameter)


def _is_writable(tensor: torch.Tensor) -> bool:
    """Whether we may write to it. Another library's quantized weight may even read as NaN."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) and not hasattr(tensor, "to_local"):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or _is_expanded(tensor))


def _is_expanded(tensor: torch.Tensor) -> bool:
    return 0 in tensor.stride() and not tensor.is_contiguous()


def _is_broken(tensor: torch.Tensor) -> torch.Tensor:
    values = elements(tensor)
    return ~(values.abs() < min(ENORMOUS, torch.finfo(values.dtype).max)) & ~values.isneginf()


def _state_by_position(optimizer: Optimizer) -> dict[int, Any]:
    state = optimizer.state
    return {at: state[each] for at, each in enumerate(parameters_of(optimizer)) if each in state}


def _own_tensors(optimizer: Optimizer, known: Mapping[torch.Tensor, str]) -> dict[str, Any]:
    """The tensors that an optimizer keeps outside its state, such as master or slow weights."""
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _OF_ANY_OPTIMIZER and isinstance(value, list | dict | torch.Tensor)
    }
    found = (leaf for _, leaf in leaves(attributes) if isinstance(leaf, torch.Tensor))
    return {str(at): each for at, each in enumerate(found) if each not in known}


def _with_inner(optimizers: Iterable[Optimizer]) -> Iterator[Optimizer]:
    """The optimizers, with those that wrappers such as ZeRO and Lookahead keep inside."""
    for optimizer in optimizers:
        yield optimizer
        inner = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
        yield from (each for each in inner if each.state is not optimizer.state)


def _largest(tensor: torch.Tensor, *, ignores_inf: bool) -> float:
    values = elements(tensor).abs()
    if ignores_inf:
        values = values.nan_to_num(math.nan, 0.0)
    return float(values.max()) if values.numel() else 0.0
