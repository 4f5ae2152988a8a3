"""Copies of all that training changes, and putting one back in place.

Each rank copies what it holds, so a sharded model needs no collective. Taking a snapshot into host
memory never makes the host wait for a GPU: the copies go to pinned memory, and whether the state
was finite arrives later, as a pending value.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from .._batches.tree import Path, mapped, spelled
from .._model.modules import Names, joined
from .._model.optimizers import Stepper, squared_norms_of
from .._text import quoted
from .._values.tensors import bad_kinds, elements
from .._values.transfer import TRANSPORTS, PendingValue
from .storage import Copies, Storage, Tensors

#: A state whose norm has grown so much over the largest so far, and is large, has been corrupted.
_GROWTH, _LARGE = 1e6, 1e3
#: Infinities are at home in these, as a mask or as a minimum over nothing yet.
_LOOSE = "other"
#: No training loss depends on these buffers of the norm layers, and every evaluation does.
_STATISTICS, _STATISTIC_NAMES = "statistics", ("running_mean", "running_var")
#: By kind, the snapshots in a row that it may spoil. What returns even then is the run's own way.
_MOST_FLAWS = {_LOOSE: 1, _STATISTICS: 2}


#: For each device, kinds of tensors, and beside each a part of that kind's squared norm.
_Squares: TypeAlias = list[tuple[list[str], PendingValue | list[float]]]


class _TensorPlaceholder:
    """Stands for a tensor in a saved tree."""

    __slots__ = ("device",)

    def __init__(self, device: torch.device) -> None:
        self.device = device


@dataclass(slots=True)
class Snapshot:
    """`tree` has the state's structure and its plain values, and the others have its tensors."""

    tree: dict[str, Any]
    copies: Copies
    #: Of a frozen base model, shared with other snapshots.
    constants: Copies | None
    #: Until `Snapshots.flaw_of` has read them.
    norms: _Squares
    flaw: str = ""
    #: Known from then on.
    weight_norm: float = 0.0

    def exists(self) -> bool:
        return self.copies.exists() and (self.constants is None or self.constants.exists())


class Snapshots:
    """Takes and restores snapshots of a model, its optimizers and scaler, and what is in `also`."""

    def __init__(
        self, model: nn.Module, stepper: Stepper, also: Sequence[Any], storage: Storage
    ) -> None:
        self._model, self._stepper, self._also = model, stepper, also
        self._storage = storage
        #: For each optimizer, the keys of its groups that its step changes, as Prodigy's does.
        self.group_state: defaultdict[Optimizer, set[str]] = defaultdict(set)
        self._constants: tuple[list[tuple[int, int]], Copies] | None = None
        #: What was not finite in the first snapshot, where it did no harm.
        self._exempt: set[Path] | None = None
        self._largest: dict[str, float] = {}
        self._flaws_in_a_row: Counter[str] = Counter()

    def sizes(self) -> tuple[int, int]:
        """The bytes of each snapshot, once the optimizers have their state, and those shared."""
        tree, constants = self._state()
        size = _bytes(_split(tree)[1].values())
        for optimizer in self._stepper.optimizers:
            for group in optimizer.param_groups:
                moments = bool(group.get("momentum")) if "momentum" in group else 2
                new = (it for it in group["params"] if it not in optimizer.state)
                size += moments * _bytes(_local(it) for it in new if _is_trained(it))
        return size, _bytes(constants.values())

    def take(self, spare: Snapshot | None = None) -> Snapshot:
        """`spare` is one that is no longer needed, whose memory is used again."""
        tree, constants = self._state()
        saved, tensors = _split(tree)
        checked = tensors
        versions = [(it.data_ptr(), it._version) for it in constants.values()]
        kept = self._constants
        if constants and not (kept and kept[0] == versions and kept[1].exists()):
            self._constants = versions, self._storage.keep(constants, None)
            checked = tensors | constants
        copies = self._storage.keep(tensors, spare.copies if spare else None)
        shared = self._constants[1] if constants and self._constants else None
        return Snapshot(saved, copies, shared, self._measure(checked))

    def weight_norm(self) -> float:
        """Of this rank's live weights. Waits for the device."""
        parameters = self._state()[0]["parameters"]
        tensors: Tensors = {("parameters", name): _local(it) for name, it in parameters.items()}
        return _norms(self._measure(tensors)).get("parameters", 0.0)

    def restore(self, snapshot: Snapshot) -> None:
        """In place wherever there is a place: DDP, CUDA graphs and fused kernels hold addresses."""
        tree, constants = self._state()
        live = _split(tree)[1] | constants
        saved = snapshot.copies.read() | (snapshot.constants.read() if snapshot.constants else {})
        filled = {path for path, it in saved.items() if _fill(live.get(path), it)}
        holders: dict[Path, Any] = {}
        mapped(tree, holders.__setitem__)

        def rebuilt(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, _TensorPlaceholder):
                return copy.deepcopy(leaf)
            return holders[path] if path in filled else saved[path].to(leaf.device, copy=True)

        state = mapped(snapshot.tree, rebuilt)
        for optimizer, old in zip(self._optimizers(), state["optimizers"], strict=True):
            parameters = _parameters(optimizer)
            optimizer.state.clear()
            optimizer.state.update((parameters[at], it) for at, it in old.items())
        for optimizer, groups in zip(self._optimizers(), state["groups"], strict=True):
            for group, old in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: old[key] for key in self.group_state[optimizer] & old.keys()})
        for owner, old in zip(self._also, state["also"], strict=True):
            owner.load_state_dict(old)

    def _optimizers(self) -> list[Optimizer]:
        return list(_with_inner(self._stepper.optimizers))

    def _state(self) -> tuple[dict[str, Any], Tensors]:
        """The live state as a tree, and apart from it the parameters of a frozen base model."""
        names, optimizers = Names(self._model), self._optimizers()
        named: dict[torch.Tensor, str]
        named = {it: joined(module, key) for module, key, it in names.parameters()}
        for number, optimizer in enumerate(optimizers):
            for at, parameter in enumerate(_parameters(optimizer)):
                named.setdefault(parameter, f"parameter {at} of optimizer {number}")
        # A frozen parameter with the shape of a trained one may follow it, as a teacher's does.
        shapes = {it.shape for it in named if _is_trained(it)}
        parameters, constants = {}, {}
        for parameter, name in named.items():
            if _is_trained(parameter) or (_is_writable(parameter) and parameter.shape in shapes):
                parameters[name] = parameter
            elif _is_writable(parameter):
                constants["parameters", name] = _local(parameter)
        scaler = self._stepper.scaler
        tree = {
            "parameters": parameters,
            "buffers": {
                joined(name, key): buffer
                for module, name in names.modules.items()
                for key, buffer in module._buffers.items()
                if buffer is not None and _is_writable(buffer)
            },
            "optimizers": [
                {at: it.state[p] for at, p in enumerate(_parameters(it)) if p in it.state}
                for it in optimizers
            ],
            "groups": [
                [self._state_in(it, group) for group in it.param_groups] for it in optimizers
            ],
            # Its `state_dict` would wait for the GPU.
            "scaler": [scaler._scale, scaler._growth_tracker] if scaler else [],
            "also": [it.state_dict() for it in self._also],
        }
        return tree, constants

    def _state_in(self, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
        """Before the first step nobody knows which numbers are state, so all are noted."""
        changing = self.group_state[optimizer]
        return {k: it for k, it in group.items() if k in changing or isinstance(it, int | float)}

    # Whether a snapshot is sound.

    def _measure(self, tensors: Tensors) -> _Squares:
        # Other libraries' quantized states cannot be summed.
        tensors = {path: it for path, it in tensors.items() if type(it) is torch.Tensor}
        if self._exempt is None:
            self._exempt = {path for path, it in tensors.items() if bad_kinds(it)}
        by_device: defaultdict[torch.device, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for kind, group in self._by_kind(tensors).items():
            for square in squared_norms_of(group.values()):
                by_device[square.device].append((kind, square.float()))
        norms: _Squares = []
        for device, parts in by_device.items():
            values, transport = torch.stack([it for _, it in parts]), TRANSPORTS.get(device.type)
            squares = PendingValue(transport, values) if transport else values.tolist()
            norms.append(([kind for kind, _ in parts], squares))
        return norms

    def _by_kind(self, tensors: Tensors) -> dict[str, Tensors]:
        kinds: defaultdict[str, Tensors] = defaultdict(dict)
        for path, tensor in tensors.items():
            if tensor.is_floating_point() and path not in (self._exempt or ()):
                kinds[_kind_of(path, tensor)][path] = tensor
        return kinds

    def flaw_of(self, snapshot: Snapshot, *, wait: bool) -> str | None:
        """What makes it unfit to go back to, or "". None while the device has yet to say."""
        pending = [it for _, it in snapshot.norms if isinstance(it, PendingValue)]
        if not (wait or all(it.ready() for it in pending)):
            return None
        if norms := _norms(snapshot.norms):
            snapshot.norms, snapshot.flaw = [], self._judge(norms)
            snapshot.weight_norm = norms.get("parameters", 0.0)
        return snapshot.flaw

    def _judge(self, norms: dict[str, float]) -> str:
        flaws = self._flaws_in_a_row
        for kind, norm in norms.items():
            limit = max(_GROWTH * (self._largest.get(kind) or math.inf), _LARGE)
            is_flawed = math.isnan(norm) if kind == _LOOSE else not norm < limit
            flaws[kind] = flaws[kind] + 1 if is_flawed else 0
        if bad := [it for it in norms if 0 < flaws[it] <= _MOST_FLAWS.get(it, math.inf)]:
            return self._describe(max(bad, key=lambda it: it not in _MOST_FLAWS))
        is_first = not self._largest
        self._largest |= {kind: max(self._largest.get(kind, 0), it) for kind, it in norms.items()}
        if is_first:  # they have yet to learn the data's scale
            self._largest[_STATISTICS] = 0
        return ""

    def _describe(self, kind: str) -> str:
        """By the live tensors, which are at most a few steps further. Waits for the device."""
        tree, constants = self._state()
        group = self._by_kind(_split(tree)[1] | constants).get(kind, {})
        sizes = {path: _largest(it, ignores_inf=kind == _LOOSE) for path, it in group.items()}
        if not sizes:
            return "The state is not finite"
        path = max(sizes, key=lambda it: math.inf if math.isnan(sizes[it]) else sizes[it])
        if path[0] == "optimizers":
            parameter = _parameters(self._optimizers()[path[1]])[path[2]]
            owner = next(name for name, it in tree["parameters"].items() if it is parameter)
            name = f"The optimizer's {quoted(str(path[3]))} for {quoted(owner)}"
        else:
            is_named = path[0] in ("parameters", "buffers")
            name = quoted(path[1]) if is_named else spelled(path[0], path[1:])
        return f"{name} holds {sizes[path]:.3g}".replace("holds nan", "holds NaN")


def _kind_of(path: Path, tensor: torch.Tensor) -> str:
    if path[0] == "optimizers" and tensor.ndim:
        return f"optimizer {path[1]} {path[3]}"
    if path[0] == "buffers" and path[1].endswith(_STATISTIC_NAMES):
        return _STATISTICS
    return "parameters" if path[0] == "parameters" else _LOOSE


def _norms(squares: _Squares) -> dict[str, float]:
    """By kind. Waits for the device."""
    sums: defaultdict[str, float] = defaultdict(float)
    for kinds, values in squares:
        if isinstance(values, PendingValue):
            values.wait()
        numbers = values.numbers().tolist() if isinstance(values, PendingValue) else values
        for kind, number in zip(kinds, numbers, strict=True):
            sums[kind] += number
    return {kind: math.sqrt(it) for kind, it in sums.items()}


def _split(tree: dict[str, Any]) -> tuple[dict[str, Any], Tensors]:
    """A copy of the tree without its tensors, and this rank's part of each of those."""
    tensors: Tensors = {}

    def take_out(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf if isinstance(leaf, int | float | None) else copy.deepcopy(leaf)
        tensors[path] = _local(leaf)
        return _TensorPlaceholder(leaf.device)

    return mapped(tree, take_out), tensors


def _fill(target: torch.Tensor | None, source: torch.Tensor) -> bool:
    """A tensor that has changed shape is a cache, and its owner remembers the new size."""
    if target is None or (target.shape, target.dtype) != (source.shape, source.dtype):
        return False
    if target.is_inference() or target.layout != torch.strided or _is_expanded(target):
        return False
    # Through `.data`: a tensor whose version changes breaks a pending backward pass.
    (target.data if type(target) is torch.Tensor else target).copy_(source)
    return True


def _local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)


def _is_writable(tensor: torch.Tensor) -> bool:
    """Not a quantized weight of another library, which never changes and may read as NaN."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) and not hasattr(tensor, "to_local"):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or _is_expanded(tensor))


def _is_expanded(tensor: torch.Tensor) -> bool:
    return 0 in tensor.stride() and not tensor.is_contiguous()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _with_inner(optimizers: Iterable[Optimizer]) -> Iterator[Optimizer]:
    """ZeroRedundancyOptimizer and Lookahead keep their state in an optimizer of their own."""
    for optimizer in optimizers:
        yield optimizer
        inner = (it for it in vars(optimizer).values() if isinstance(it, Optimizer))
        yield from (it for it in inner if it.state is not optimizer.state)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(it.numel() * it.element_size() for it in tensors)


def _largest(tensor: torch.Tensor, *, ignores_inf: bool) -> float:
    values = elements(tensor).abs()
    if ignores_inf:
        values = values.nan_to_num(math.nan, 0.0)
    return float(values.max()) if values.numel() else 0.0
