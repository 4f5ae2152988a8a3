"""A model's modules: going through them, and their names."""

from itertools import chain

from torch import nn

from .._text import quoted


def walk(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in a tenth of the time. A shared module comes up more than once."""
    modules = [model]
    for module in modules:
        if children := module._modules.items():
            modules += [child for _, child in children if child is not None]
    return modules


class ModelContents:
    """What a model's modules hold in these tables, such as "_buffers", to see when that changes."""

    def __init__(self, model: nn.Module, *tables: str) -> None:
        self.modules = list(dict.fromkeys(walk(model)))
        names = "_modules", *tables
        self._views = [getattr(module, name).values() for module in self.modules for name in names]
        self._held = list(chain.from_iterable(self._views))  # so that no id is used again
        # A lazy tensor stays the same object when it gets its shape.
        is_lazy = any(map(nn.parameter.is_lazy, self._held))
        self._ids = None if is_lazy else list(map(id, self._held))

    def have_changed(self) -> bool:
        return list(map(id, chain.from_iterable(self._views))) != self._ids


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


def class_names(value: object) -> set[str]:
    """The names of its class and all bases, to know another library's objects with no import."""
    return {base.__name__ for base in type(value).__mro__}


def is_sharded(model: nn.Module | None) -> bool:
    if model is None:
        return False
    # Between forward and backward FSDP2 holds plain parameters, so look at the classes too.
    classes = set().union(*map(class_names, model.modules()))
    return bool(classes & {"FSDPModule", "FullyShardedDataParallel"}) or any(
        hasattr(parameter, "to_local") for parameter in model.parameters()
    )
