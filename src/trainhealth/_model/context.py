"""What a forward pass depends on besides its batch and weights: random state and autocast."""

import contextlib
import ctypes
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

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
