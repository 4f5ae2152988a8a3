"""A model as a list of layers, and an optimizer as what it holds."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._model.modules import Names, joined
from .._values.tensors import require


@dataclass(slots=True)
class Layer:
    """The trainable parameters that a module holds itself. One of the model's own stands alone."""

    name: str
    module: nn.Module | None
    branch: str | None
    #: By their full names.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)

    @property
    def first(self) -> nn.Parameter:
        """In torch's own layers, the weight."""
        return next(iter(self.parameters.values()))


class Layers:
    """A model's trainable layers, listed anew each time: freezing and sharding change them.

    The parameters whose `id` is in `also` count though they are frozen now: a GAN's loop may freeze
    each network while it trains the other.
    """

    def __init__(self, model: nn.Module, also: Collection[int] = ()) -> None:
        self._names = names = Names(model)
        # Of a wrapper and the module that it wraps, which share a name, this keeps the inner one.
        self._by_name = {name: module for module, name in names.modules.items()}
        layers: dict[str, Layer] = {}
        #: Of the layers' parameters.
        self.ids: set[int] = set()
        for owner, key, parameter in names.parameters():
            is_frozen = not parameter.requires_grad and id(parameter) not in also
            if is_frozen or id(parameter) in self.ids:  # or tied
                continue
            self.ids.add(id(parameter))
            name = f".{owner}".partition(".parametrizations.")[0][1:]
            layer = layers.get(name or key)
            if layer is None:
                module = self._by_name[name] if name else None
                layer = layers[name or key] = Layer(name or key, module, self._branch_of(name))
            layer.parameters[joined(owner, key)] = parameter
        self.trainable = list(layers.values())

    def _branch_of(self, name: str) -> str | None:
        while name:
            parent = name.rpartition(".")[0]
            if isinstance(self._by_name.get(parent), nn.ModuleList | nn.ModuleDict):
                return name
            name = parent
        return None

    def running_variances(self) -> dict[str, Any]:
        """Each norm layer's running variance. A running mean cannot go bad without it."""
        return {
            name: variance
            for name, module in self._by_name.items()
            if isinstance(module, nn.modules.batchnorm._NormBase)
            and (variance := module.running_var) is not None
            and not nn.parameter.is_lazy(variance)
        }

    def inside(self, is_chosen: Callable[[nn.Module], bool]) -> set[nn.Module]:
        """The chosen modules, with all that they contain."""
        found: set[nn.Module] = set()
        for module in self._names.modules:
            if module not in found and is_chosen(module):
                found.update(module.modules())
        return found


def optimizers_of(given: object) -> list[Optimizer]:
    """One optimizer or several, out of their wrappers. Empty if a wrapper hides one.

    Unlike a `Stepper`, which must skip the outermost step, this wants the one that runs hooks.
    """
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Optimizer)
    optimizers: list[Any] = list(given) if is_several else [given]  # type: ignore[call-overload]
    for index, optimizer in enumerate(optimizers):
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizers[index] = optimizer = inner
        expected = "a torch.optim.Optimizer, or a list of them"
        require(hasattr(optimizer, "param_groups"), "optimizer", expected, optimizer)
    return list(dict.fromkeys(optimizers)) if all(map(_runs_hooks, optimizers)) else []


def _runs_hooks(optimizer: Any) -> bool:
    """Whether its step runs hooks. Wrappers such as Lookahead skip `Optimizer.__init__`."""
    is_hooked = isinstance(optimizer, Optimizer) and hasattr(type(optimizer).step, "hooked")
    return is_hooked and hasattr(optimizer, "_optimizer_step_post_hooks")


def groups_of(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    """Each parameter's group, by the parameter's `id`."""
    return {
        id(parameter): group for group in optimizer.param_groups for parameter in group["params"]
    }
