"""One call of the model in a training step: all the evidence there is without a `loss_fn`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from .._batches.tree import (
    Path,
    are_unchanged,
    leaves,
    mapped,
    placed_like,
    same,
    tensors,
    versions,
)
from .._values.tensors import bad_kinds, elements, holds_nan_or_posinf, wide, wide_sum
from .replay import Unsafe

_KEPT_WHOLE = 2**18


class ModelCall:
    """Keeps the inputs, small outputs, and the size of the outputs' gradients, row by row.

    Make it before the forward pass, and call `watch` after it. Neither copies the batch nor waits
    for the device.
    """

    #: Whether -Inf in an output only rules a class out, and so is no failure of a replay.
    allows_neginf = True

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module = module
        self.is_training = module.training
        #: Under DDP, Lightning puts `training_step` in its place for the length of the call.
        self._forward = vars(module).get("forward")
        #: Positional arguments under their numbers. New containers: the model may empty its own.
        self.inputs: dict[Any, Any] = dict(enumerate(args), **kwargs)
        self.versions: list[tuple[torch.Tensor, int]] = []
        for key, value in self.inputs.items():
            if type(value) is not torch.Tensor or value.grad_fn is not None:
                self.inputs[key] = mapped(value, _without_graph)
            self.versions += versions(self.inputs[key])
        self.output_shapes: list[torch.Size] = []
        #: The outputs with their versions if they are small, or else their sums if asked for.
        self._outputs: dict[Path, tuple[torch.Tensor, int | None]] = {}
        self._norms: dict[Path, torch.Tensor] = {}
        #: Small gradients wait here, since a healthy step never needs their norms.
        self._whole: dict[Path, torch.Tensor] = {}

    def watch(
        self, output: Any, on_backward: Callable[[], None] | None = None, *, sums: bool = False
    ) -> None:
        """Hook the outputs. `on_backward` is called whenever a backward pass reaches one."""
        found = {(): output} if type(output) is torch.Tensor else tensors(output)
        outputs, size = {}, 0
        for path, tensor in found.items():
            if tensor.grad_fn is not None:  # a parameter would collect a hook at every step
                outputs[path], size = tensor, size + tensor.numel()
                if not tensor.is_nested:
                    self.output_shapes.append(tensor.shape)
        self._is_small, self._on_backward = size <= _KEPT_WHOLE, on_backward
        for path, tensor in outputs.items():
            tensor.register_hook(partial(self._note_gradient, path))
            if self._is_small:
                self._outputs[path] = tensor.detach(), tensor._version
            elif sums:
                self._outputs[path] = wide_sum(tensor), None

    def _note_gradient(self, path: Path, gradient: torch.Tensor | None) -> None:
        if self._on_backward:
            self._on_backward()
        if gradient is not None and self._is_small:
            self._whole[path] = gradient.detach() if gradient.requires_grad else gradient
        elif gradient is not None:
            self._norms[path] = _row_norms(gradient)

    def is_given_a_graph(self) -> bool:
        return any(tensor.requires_grad for tensor, _ in self.versions)

    def input_bytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor, _ in self.versions)

    def has_bad_output(self) -> bool:
        return any(holds_nan_or_posinf(output) for output, _ in self._outputs.values())

    def real_result(self) -> float:
        """What `replay` should give, from the outputs that are still as they were returned."""
        intact = {path: kept for path, (kept, at) in self._outputs.items() if kept._version == at}
        return float(self._result(intact))

    @property
    def gradients(self) -> dict[Path, torch.Tensor]:
        """By an output's path, its gradient's norm over all dimensions but the first one or two."""
        self._norms.update({path: _row_norms(gradient) for path, gradient in self._whole.items()})
        self._whole.clear()
        return self._norms

    @property
    def output_gradients(self) -> list[torch.Tensor]:
        """The rows' norms, on the device, and still scaled by a `GradScaler`."""
        return [norms for norms in self.gradients.values() if norms.ndim]

    def has_bad_gradient(self, *, counts_inf: bool) -> bool:
        """Whether the loss sent back a NaN, or with `counts_inf` any value that is not finite."""
        found = {kind for norms in self.output_gradients for kind in bad_kinds(norms)}
        return bool(found) if counts_inf else "nan" in found

    def got_no_gradient(self) -> bool:
        """Whether the loss sent back nothing but zeros."""
        gradients = self.output_gradients
        return bool(gradients) and not any(norms.any() for norms in gradients)

    def inputs_are_intact(self) -> bool:
        return are_unchanged(self.versions)

    def returns_loss(self) -> bool:
        """Whether the model works out its own loss, as Hugging Face's do when given labels."""
        return self._loss_path() is not None

    def _loss_path(self) -> Path | None:
        scalars = [path for path, norms in self.gradients.items() if not norms.ndim]
        if len(scalars) == len(self.gradients) == 1:  # as of `logits, loss = model(x, y)`
            return scalars[0]
        return next((path for path in scalars if path in ((), (0,), ("loss",))), None)

    def replay(self, inputs: Mapping[Any, Any]) -> torch.Tensor:
        """Call the model on such inputs, and return its own loss or else its outputs' size."""
        if vars(self.module).get("forward") != self._forward:
            raise Unsafe("the model's forward method was another at the time")
        args = [value for key, value in inputs.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in inputs.items() if isinstance(key, str)}
        return self._result(tensors(self.module(*args, **kwargs)))

    def _result(self, outputs: dict[Path, torch.Tensor]) -> torch.Tensor:
        if (path := self._loss_path()) in outputs:
            return outputs[path]
        used = [outputs[path] for path in outputs if path in self.gradients or not self.gradients]
        used = [output for output in used if output.is_floating_point() and output.numel()]
        if self.allows_neginf:
            used = [output.masked_fill(output.isneginf(), 0) for output in used]
        sizes = [output.abs().mean(dtype=wide(output.dtype)) for output in used]
        return sum(sizes[1:], sizes[0]) if sizes else torch.zeros(())

    def input_builder(self, batch: Any, good: "ModelCall | None") -> Callable[[Any], Any] | None:
        """How to make the inputs of a batch like the loader's, if all that varies came from it."""
        parts, usual = dict(leaves(batch)), dict(leaves(good.inputs)) if good else {}
        fields, sources = tensors(batch), {}
        for path, given in leaves(self.inputs):
            if isinstance(given, torch.Tensor):
                alike = (p for p, field in fields.items() if field.shape == given.shape)
                found = [p for p in alike if same(given, parts[p])]
            else:
                found = [p for p in parts if p[-1:] == path[-1:] and same(given, parts[p])]
            found = _ending_most_like(path, found)
            if len(found) == 1:
                sources[path] = found[0]
            elif not _is_setting(given, usual.get(path)):
                return None

        def inputs_of(trial: Any) -> Any:
            parts = dict(leaves(trial))
            if not parts.keys() >= set(sources.values()):
                raise Unsafe("its batches differ in form")
            inputs = mapped(
                self.inputs, lambda at, leaf: parts[sources[at]] if at in sources else leaf
            )
            return placed_like(inputs, self.inputs)

        return inputs_of


def _ending_most_like(path: Path, others: list[Path]) -> list[Path]:
    """The paths that end most like `path`. A loop that unpacks a batch keeps its last keys."""
    for length in range(1, len(path) + 1):
        others = [other for other in others if other[-length:] == path[-length:]] or others
    return others


def _is_setting(value: Any, usual: Any) -> bool:
    """Whether an argument is the same for every batch."""
    is_usual = not isinstance(value, torch.Tensor) and same(value, usual)
    return is_usual or isinstance(value, bool | str | None)


def _without_graph(_: Path, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
        return leaf.detach().requires_grad_()
    return leaf


def _row_norms(gradient: torch.Tensor) -> torch.Tensor:
    """Reduce a gradient to norms over all but its first two dimensions, where the rows may be."""
    gradient = elements(gradient)
    if gradient.ndim < 2:
        return gradient.abs().to(wide(gradient.dtype))
    dims = list(range(min(2, gradient.ndim - 1), gradient.ndim))
    dtype = torch.float32 if gradient.dtype == torch.float16 else None  # bfloat16 has the range
    norms: torch.Tensor = torch.linalg.vector_norm(gradient, dim=dims, dtype=dtype)
    return norms.to(wide(gradient.dtype))
