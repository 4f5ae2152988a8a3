"""A model's modules: going through them, and their names."""

from torch import nn

from .._text import quoted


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


def is_sharded(model: nn.Module | None) -> bool:
    if model is None:
        return False
    # Between forward and backward FSDP2 holds plain parameters, so look at the classes too.
    classes = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    return bool(classes & {"FSDPModule", "FullyShardedDataParallel"}) or any(
        hasattr(parameter, "to_local") for parameter in model.parameters()
    )
