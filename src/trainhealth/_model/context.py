"""What a forward pass depends on besides its batch and weights: random state and autocast."""

import contextlib
import inspect
import itertools
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import nn

#: Passes between readings of generators that seem unused. At first they are read each time.
_READ_EVERY, _FIRST_READINGS = 32, 2
_GENERATORS = torch.Generator, np.random.RandomState, np.random.Generator, random.Random
#: The search for generators looks into so many objects, and not into these.
_MAX_SEARCHED, _NO_OWNERS = 100, (ModuleType, type, torch.Tensor)


@dataclass(slots=True)
class RandomState:
    """The global generators of Python, numpy and torch. Capturing never waits for a GPU."""

    python: Any
    numpy: Any
    #: By device name, "cpu" included.
    torch: dict[str, torch.Tensor]

    @classmethod
    def capture(cls, devices: Iterable[str] = ()) -> Self:
        return cls(random.getstate(), np.random.get_state(legacy=False), _torch_states(devices))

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
        states = ((state, now.torch[name]) for name, state in self.torch.items())
        return not (self.has_host_state_of(now) and all(itertools.starmap(torch.equal, states)))

    def has_host_state_of(self, other: "RandomState") -> bool:
        """Whether the generators of Python and numpy are where they are in `other`."""
        return self.python == other.python and pickle.dumps(self.numpy) == pickle.dumps(other.numpy)


def _torch_states(devices: Iterable[str]) -> dict[str, torch.Tensor]:
    states = {name: _backend(name).get_rng_state(name) for name in devices if name != "cpu"}
    states["cpu"] = torch.default_generator.get_state()
    return states


def _backend(device: str) -> Any:
    return torch.get_device_module(torch.device(device))


def reseed(seed: int, devices: Iterable[str] = ()) -> None:
    """Seed the host's generators and those of these devices. `torch.manual_seed` seeds all."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for name in devices:
        if name != "cpu":
            _backend(name).set_rng_state(torch.Generator(name).manual_seed(seed).get_state(), name)


class OwnGenerators:
    """The state of the generators that some objects or functions refer to, also through others."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._states = [(each, _state_of(each)) for each in _generators_of(owners)]

    def have_advanced(self) -> bool:
        return any(_as_bytes(_state_of(each)) != _as_bytes(state) for each, state in self._states)

    def restore(self) -> None:
        for generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _as_bytes(state: Any) -> bytes:
    return pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state)


def _generators_of(owners: Iterable[object]) -> Iterator[Any]:
    """Search attributes and the variables of functions, nearest first."""
    found = {id(owner): owner for owner in owners}
    queue = deque(found.values())
    for _ in range(_MAX_SEARCHED):
        for value in _variables_of(queue.popleft()) if queue else ():
            if id(value) in found or isinstance(value, _NO_OWNERS):
                continue
            found[id(value)] = value
            if type(value) in _GENERATORS:
                yield value
            elif hasattr(value, "__dict__"):
                queue.append(value)


def _variables_of(owner: object) -> list[object]:
    variables = list(getattr(owner, "__dict__", {}).values())
    if inspect.ismethod(owner):
        variables += [owner.__self__, owner.__func__]
    elif isinstance(owner, partial):
        variables += [owner.func, *owner.args, *owner.keywords.values()]
    elif inspect.isfunction(owner):
        with contextlib.suppress(ValueError):  # one of them has no value yet
            found = inspect.getclosurevars(owner)
            variables += [*found.nonlocals.values(), *found.globals.values()]
    return variables


@dataclass(slots=True)
class ForwardContext:
    """What it takes, beside the batch, to run a forward pass again as it was."""

    random: RandomState
    #: The dtype for each type of device on which autocast was on.
    autocast: dict[str, torch.dtype]
    grad_enabled: bool

    @classmethod
    def capture(cls, devices: Iterable[str]) -> Self:
        state = RandomState.capture(devices)
        return cls(state, _autocast_dtypes(_autocast_kinds(state.torch)), torch.is_grad_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Enter the same autocast and grad modes. The random state is the caller's to set."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            # The caller may be in an autocast of its own, whose cached weights must be spared.
            for kind in _autocast_kinds(self.random.torch):
                dtype = self.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            yield


class ContextSaver:
    """Captures the context of each of a model's passes.

    The generators of Python and numpy are slow to read, and most loops never draw from them. So
    they are read only now and then, until they are seen to have moved.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._count = 0
        self._idle: RandomState | None = None

    @cached_property
    def _devices(self) -> tuple[str, ...]:
        """The model's devices, found when first needed, since it may be moved after set-up."""
        return devices_of(self._model)

    @cached_property
    def _kinds(self) -> set[str]:
        return _autocast_kinds(["cpu", *self._devices])

    def capture(self) -> ForwardContext:
        self._count += 1
        idle = self._idle
        if idle and self._count > _FIRST_READINGS and self._count % _READ_EVERY:
            state = RandomState(idle.python, idle.numpy, _torch_states(self._devices))
        else:
            state = RandomState.capture(self._devices)
            self._idle = (
                state if self._count == 1 or (idle and idle.has_host_state_of(state)) else None
            )
        return ForwardContext(state, _autocast_dtypes(self._kinds), torch.is_grad_enabled())


def _autocast_dtypes(kinds: Iterable[str]) -> dict[str, torch.dtype]:
    return {
        kind: torch.get_autocast_dtype(kind) for kind in filter(torch.is_autocast_enabled, kinds)
    }


def _autocast_kinds(devices: Iterable[str]) -> set[str]:
    kinds = {name.partition(":")[0] for name in devices}
    return set(filter(torch.amp.is_autocast_available, kinds))


def devices_of(model: nn.Module | None) -> tuple[str, ...]:
    """The devices whose generators a forward pass may use."""
    found = set()
    if model is not None:
        found = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if torch.cuda.is_initialized():
        found.add(torch.device("cuda", torch.cuda.current_device()))
    return tuple(str(device) for device in found if device.type not in ("cpu", "meta"))
