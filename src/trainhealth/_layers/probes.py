"""The hooks of one step: on the layers' outputs, and on gradients that may not have been zeroed."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .._model.hooks import hidden_from_copies
from .._muting import is_muted
from .._values.tensors import is_traced
from .model import Layer, Layers
from .result import MeasurementResult

#: Of a layer that runs more often in a step, as a recurrent cell does, later outputs are not read.
_MAX_CALLS = 16


def hookable(layers: Layers, leave_out: Callable[[str, str], None]) -> list[Layer]:
    """The layers whose outputs a hook can read without changing the run."""
    avoided = layers.inside(_has_fast_path)
    for is_of_kind, kind, why in (
        (_is_compiled, "compiled", "a hook there would recompile them"),
        (_is_replicated_or_scripted, "replicated or scripted", "no hook runs there"),
    ):
        modules = layers.inside(is_of_kind)
        if any(layer.module in modules for layer in layers.trainable):
            leave_out(f"the activations of {kind} layers", why)
        avoided |= modules
    return [layer for layer in layers.trainable if layer.module not in avoided]


def _has_fast_path(module: nn.Module) -> bool:
    """Whether a hook in it would make torch leave a fused path, and round differently."""
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training


def _is_compiled(module: nn.Module) -> bool:
    """Whether it runs under `torch.compile`, as far as it has run yet."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and (
        isinstance(module, dynamo.OptimizedModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        # The compiler's mark is the only trace of a wrapper or function that we never see.
        or any(map(dynamo.utils.get_static_address_type, module.parameters(recurse=False)))
    )


def _is_replicated_or_scripted(module: nn.Module) -> bool:
    is_replicated = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
    return is_replicated or isinstance(module, torch.jit.ScriptModule)


class OutputProbe:
    """Notes the range of each layer's output, and the order in which the layers ran.

    It starts again when `step` changes, since the passes so far were of a step that was skipped.
    A layer's outputs in evaluation mode count only if it gives none in training mode.
    """

    def __init__(self, layers: Iterable[Layer], step: Callable[[], int] | None) -> None:
        self._ranges: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._ran_in_training: set[str] = set()
        self._checkpointed: set[str] = set()
        self._step, self._number = step or (lambda: 0), 0
        self._names = {layer.module: layer.name for layer in layers if layer.module is not None}
        handles = [module.register_forward_hook(self._hook) for module in self._names]
        self.remove = hidden_from_copies(handles, is_forward=True).remove

    def record(self, result: MeasurementResult) -> None:
        result.checkpointed = self._checkpointed
        if ran := dict.fromkeys(self._ranges, True):  # or else the hooks were bypassed
            result.calls = ran | {name: False for name in self._names.values() if name not in ran}
        lows, highs = {}, {}
        for name, ranges in self._ranges.items():
            if len(ranges) == 1:
                lows[name], highs[name] = ranges[0]
            elif ranges:
                ends = [end.to(ranges[0][0].device) for pair in ranges for end in pair]
                lows[name], highs[name] = torch.stack(ends).aminmax()
        result.readings.add("output_min", lows)
        result.readings.add("output_max", highs)

    def _hook(self, module: nn.Module, inputs: object, output: object) -> None:
        # Not in a graph, an evaluation, a replay, or a replica of DataParallel.
        is_elsewhere = torch.compiler.is_compiling() or is_traced() or is_muted()
        if is_elsewhere or (name := self._names.get(module)) is None:
            return
        if not torch.is_grad_enabled():
            # An autograd function turns forward-mode gradients off too, and `no_grad` does not.
            if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
                self._checkpointed.add(name)
            return
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if isinstance(output, Tensor) and not output.is_nested and not output.numel():
            return  # an expert that was given no token
        if self._number != (number := self._step()):
            self._number, self._ranges, self._ran_in_training = number, {}, set()
        if module.training and name not in self._ran_in_training:
            self._ran_in_training.add(name)
            self._ranges[name] = []
        elif name in self._ran_in_training and not module.training:
            return
        ranges = self._ranges.setdefault(name, [])
        if len(ranges) < _MAX_CALLS and isinstance(output, Tensor) and _is_readable(output):
            ranges.append(output.detach().aminmax())


def _is_readable(output: Tensor) -> bool:
    return (
        type(output) is Tensor
        and output.is_floating_point()
        and output.element_size() > 1
        and output.layout == torch.strided
        and not (output.is_nested or output.is_meta)
        and not (output.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class StaleGradientProbe:
    """Notes whether each backward pass adds to a gradient that is not 0.

    Neither the start nor the end of a step can tell: `zero_grad` may stand anywhere between them.
    """

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self._found: dict[str, list[Tensor]] = defaultdict(list)
        self._handles = [
            parameter.register_hook(unserializable_hook(partial(self._note, name, parameter)))
            for name, parameter in parameters.items()
        ]

    def _note(self, name: str, parameter: nn.Parameter, incoming: Tensor) -> None:
        held = parameter.grad
        if held is None or held.layout != torch.strided:
            self._found[name].append(torch.zeros((), device=parameter.device))
        else:
            self._found[name].append(held.detach().any().float())

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def record(self, result: MeasurementResult) -> None:
        least = {
            name: found[0] if len(found) == 1 else torch.stack(found).min()
            for name, found in self._found.items()
        }
        result.readings.add("kept_gradient", least)
