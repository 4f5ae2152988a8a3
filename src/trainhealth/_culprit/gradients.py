"""A backward pass that leaves every `.grad` as it was."""

from typing import Any

import torch

from .modules import Names


def gradients_of(loss: torch.Tensor, scale: float, names: Names) -> list[torch.Tensor]:
    nodes = _graph(loss)
    ends = [node.variable for node in nodes if hasattr(node, "variable")]
    # An input that asks for a gradient may get a bad one and do no harm.
    trained = [end for end in ends if isinstance(end, torch.nn.Parameter)] or ends
    seed = torch.full_like(loss, scale)
    if not any("Checkpoint" in type(node).__name__ for node in nodes):
        # Preferred, because it runs none of the hooks that DDP has on accumulation.
        found = torch.autograd.grad(loss, trained, seed, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    # Reentrant checkpointing refuses `autograd.grad`, and hides its parameters from the graph.
    parameters = [parameter for _, _, parameter in names.parameters()]
    kept = {tensor: tensor.grad for tensor in (*ends, *parameters)}
    try:
        for tensor in kept:
            tensor.grad = None
        loss.backward(seed)
        return [tensor.grad for tensor in {*trained, *parameters} if tensor.grad is not None]
    finally:
        for tensor, gradient in kept.items():
            tensor.grad = gradient


def _graph(loss: torch.Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes
