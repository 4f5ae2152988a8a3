"""What a forward pass reads and changes besides its batch: random state, autocast and modules."""

import contextlib
import ctypes
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from .._text import quoted

#: Copying larger buffers at each step would show in its time. They are tables, not statistics.
STEP_BUFFER_LIMIT = 2**18
#: And a second copy of these might not fit in memory.
_REPLAY_BUFFER_LIMIT = 2**26
#: How many elements of all parameters together are copied to the host before replays.
_REPLAY_PARAMETER_LIMIT = 2**26
#: 624 words, and the position in them.
_MT19937_BYTES = 625 * 4

_last_numpy_state: tuple[bytes, Any] = b"", None


@dataclass(frozen=True, slots=True)
class RandomState:
    """The global generators of Python, numpy and torch. Capturing never waits for a GPU."""

    python: Any
    numpy: Any
    #: By device name, "cpu" included.
    torch: dict[str, torch.Tensor]

    @classmethod
    def capture(cls, devices: Iterable[str] = ()) -> Self:
        states = {name: _backend(name).get_rng_state(name) for name in devices if name != "cpu"}
        return cls(random.getstate(), _numpy_state(), {"cpu": torch.get_rng_state(), **states})

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for name, state in self.torch.items():
            if name == "cpu":
                torch.set_rng_state(state)
            else:
                _backend(name).set_rng_state(state, name)

    def has_advanced(self) -> bool:
        """Whether a random number was drawn since this state."""
        now = self.capture(self.torch)
        return (
            now.python != self.python
            or repr(now.numpy) != repr(self.numpy)
            or not all(torch.equal(now.torch[name], state) for name, state in self.torch.items())
        )


def _numpy_state() -> Any:
    """numpy is slow to copy its state out, so the last copy serves until the generator moves."""
    global _last_numpy_state
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory, (before, state) = ctypes.string_at(bits.ctypes.state, _MT19937_BYTES), _last_numpy_state
    # A spare normal variate is kept elsewhere, and drawing it does not move the generator.
    if memory != before or state["has_gauss"]:
        _last_numpy_state = memory, (state := np.random.get_state(legacy=False))
    return state


def _backend(device: str) -> Any:
    return torch.get_device_module(torch.device(device))


def reseed(seed: int, devices: Iterable[str] = ()) -> None:
    """Unlike `torch.manual_seed`, leaves the devices that are not listed alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for name in devices:
        if name != "cpu":
            _backend(name).set_rng_state(torch.Generator(name).manual_seed(seed).get_state(), name)


class OwnGenerators:
    """The state of the generators that some objects keep as attributes."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._setters: list[partial[Any]] = []
        for owner in owners:
            for it in getattr(owner, "__dict__", {}).values():
                if isinstance(it, torch.Generator | np.random.RandomState):
                    self._setters.append(partial(it.set_state, it.get_state()))  # type: ignore[arg-type]
                elif isinstance(it, np.random.Generator):
                    bits = it.bit_generator
                    self._setters.append(partial(setattr, bits, "state", bits.state))
                elif type(it) is random.Random:
                    self._setters.append(partial(it.setstate, it.getstate()))

    def restore(self) -> None:
        for setter in self._setters:
            setter()


@dataclass(frozen=True, slots=True)
class ForwardContext:
    random: RandomState
    #: The dtype for each type of device on which autocast was on.
    autocast: dict[str, torch.dtype]
    grad_enabled: bool

    @classmethod
    def capture(cls, devices: Iterable[str]) -> Self:
        state = RandomState.capture(devices)
        types = {name.partition(":")[0] for name in state.torch}
        autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in types
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }
        return cls(state, autocast, torch.is_grad_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Enter the same autocast and grad modes. The random state is the caller's to set."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


def devices_of(model: nn.Module | None) -> tuple[str, ...]:
    """The devices whose generators a forward pass may use."""
    found = set()
    if model is not None:
        found = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if torch.cuda.is_initialized():
        found.add(torch.device("cuda", torch.cuda.current_device()))
    return tuple(str(device) for device in found if device.type not in ("cpu", "meta"))


def walk(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in a tenth of the time. A shared module comes up more than once."""
    modules = [model]
    for module in modules:
        if children := module._modules.items():
            modules += [child for _, child in children if child is not None]
    return modules


class Names:
    """Modules' names as the author of the model knows them, without DDP's or compile's prefix.

    The model itself is "". A module outside it, such as a criterion, goes by its class.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.modules: dict[nn.Module, str] = {}
        if model is not None:
            self.add(model, "")

    def add(self, module: nn.Module, name: str) -> None:
        if module not in self.modules:
            self.modules[module] = name
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
            for key, child in module.named_children():
                is_wrapped = is_ddp or key in ("_orig_mod", "_checkpoint_wrapped_module")
                self.add(child, name if is_wrapped else joined(name, key))

    def parameters(self) -> list[tuple[str, str, nn.Parameter]]:
        """Each parameter after its module's name and its own."""
        return [
            (name, key, parameter)
            for module, name in self.modules.items()
            for key, parameter in module._parameters.items()
            if parameter is not None and not nn.parameter.is_lazy(parameter)
        ]


def joined(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key


def place(module: str | None) -> str:
    """Where something happened, for a message."""
    if module is None:
        return "loss_fn, outside any module"
    return quoted(module) if module else "the model's own forward()"


class Buffers:
    """A copy of the modules' buffers. Making it never waits for a GPU."""

    def __init__(self, modules: Iterable[nn.Module], limit: int) -> None:
        self._slots = [
            (module._buffers, key, buffer)
            for module in modules
            for key, buffer in module._buffers.items()
            if buffer is not None and _is_plain(buffer) and buffer.numel() <= limit
        ]
        # Through `.data`, since a buffer whose version changes breaks a pending backward pass.
        groups = defaultdict(list)
        for _, _, buffer in self._slots:
            groups[buffer.device, buffer.dtype].append(buffer.data)
        self._pairs = [(live, list(map(torch.empty_like, live))) for live in groups.values()]
        for live, saved in self._pairs:
            torch._foreach_copy_(saved, live)

    def restore(self) -> None:
        for live, saved in self._pairs:
            torch._foreach_copy_(live, saved)
        for slots, key, buffer in self._slots:
            # One that has changed shape is a cache, and its module remembers the new size.
            if key in slots and getattr(slots[key], "shape", None) == buffer.shape:
                slots[key] = buffer


class Parameters:
    """A copy, on the host, of the parameters that a forward pass may well change.

    Those are the small (a clamped temperature), the frozen (a momentum encoder) and the tables of
    `Embedding(max_norm=...)`. Copying all would show in the time of a short scan.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = {
            it
            for module in modules
            for it in module._parameters.values()
            if it is not None and _is_plain(it) and not it.is_meta
            if it.numel() <= STEP_BUFFER_LIMIT
            or not it.requires_grad
            or getattr(module, "max_norm", None)
        }
        plain = sorted(found, key=torch.numel)
        totals = itertools.accumulate(map(torch.numel, plain))
        self._pairs = [
            (parameter, parameter.data.to("cpu", copy=True))
            for parameter, total in zip(plain, totals, strict=True)
            if total <= _REPLAY_PARAMETER_LIMIT
        ]

    def restore(self) -> None:
        for parameter, saved in self._pairs:
            if parameter.shape == saved.shape and not parameter.is_inference():
                parameter.data.copy_(saved)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and 0 not in tensor.stride()  # an expanded constant cannot be written to
    )


class ModuleState:
    """All that a forward pass commonly changes: buffers, attributes and private generators."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # A lazy module's first forward pass cannot be undone.
        ready = [module for module in modules if not hasattr(module, "_initialize_hook")]
        tables = (table for module in ready for table in (vars(module), module._buffers))
        # TorchScript keeps its buffers in a table that is no dict, and has fixed keys.
        self._dicts = [(live, dict(live)) for live in tables if isinstance(live, dict)]
        self._buffers = Buffers(ready, _REPLAY_BUFFER_LIMIT)
        self._generators = OwnGenerators(ready)
        # Metrics add to their tensors in place, and modules collect outputs in lists.
        attributes = [it for module in ready for it in vars(module).values()]
        self._lists = [(it, list(it)) for it in attributes if type(it) is list]
        self._tensors = [
            (it.data, it.data.clone())
            for it in attributes
            if isinstance(it, torch.Tensor) and _is_plain(it) and not it.is_inference()
            if it.numel() <= STEP_BUFFER_LIMIT
        ]

    def restore(self) -> None:
        for live, saved in self._dicts:
            live.clear()
            live.update(saved)
        for items, before in self._lists:
            items[:] = before
        self._generators.restore()
        self._buffers.restore()
        for tensor, values in self._tensors:
            tensor.copy_(values)
