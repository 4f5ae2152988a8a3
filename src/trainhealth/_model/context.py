"""What a forward pass depends on besides its batch and weights: random state and autocast."""

import contextlib
import inspect
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn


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
        states["cpu"] = torch.get_rng_state()
        return cls(random.getstate(), np.random.get_state(legacy=False), states)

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
    """The state of the generators that some objects keep as attributes, or functions refer to."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._setters: list[partial[Any]] = []
        for owner in owners:
            for it in _variables_of(owner):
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


def _variables_of(owner: object) -> list[object]:
    variables = list(getattr(owner, "__dict__", {}).values())
    if inspect.isfunction(owner):
        with contextlib.suppress(ValueError):  # one of them has no value yet
            found = inspect.getclosurevars(owner)
            variables += [*found.nonlocals.values(), *found.globals.values()]
    return variables


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """What it takes, beside the batch, to run a forward pass again as it was."""

    random: RandomState
    #: The dtype for each type of device on which autocast was on.
    autocast: dict[str, torch.dtype]
    grad_enabled: bool

    @classmethod
    def capture(cls, devices: Iterable[str]) -> Self:
        state = RandomState.capture(devices)
        enabled = filter(torch.is_autocast_enabled, _autocast_kinds(state.torch))
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in enabled}
        return cls(state, autocast, torch.is_grad_enabled())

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
