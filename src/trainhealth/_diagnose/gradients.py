"""A backward pass that leaves every `.grad` as it was, and holds no second set of gradients."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._batches.failure import unless_device_is_lost


def visit_gradients(
    loss: torch.Tensor,
    scale: float,
    parameters: Iterable[nn.Parameter],
    visit: Callable[[torch.Tensor], None],
) -> None:
    """Show `visit` each trained tensor's gradient as it is made, and then let it go."""
    nodes = _graph(loss)
    ends = [node.variable for node in nodes if hasattr(node, "variable")]
    # An input that asks for a gradient may get a bad one and do no harm.
    trained = [end for end in ends if isinstance(end, nn.Parameter)] or ends
    seed = torch.full_like(loss, scale)

    def visit_and_replace(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        visit(gradient)
        is_dense = gradient.layout == torch.strided and type(gradient) is torch.Tensor
        return gradient.new_zeros(()).expand_as(gradient) if is_dense else None

    def visit_and_clear(tensor: torch.Tensor) -> None:
        if tensor.grad is not None:
            visit(tensor.grad)
        tensor.grad = None

    with contextlib.ExitStack() as stack:
        if not any("Checkpoint" in type(node).__name__ for node in nodes):
            # Preferred, because it runs none of the hooks that DDP has on accumulation.
            for tensor in trained:
                stack.enter_context(tensor.register_hook(visit_and_replace))
            torch.autograd.grad(loss, trained, seed, allow_unused=True)
            return

        # Reentrant checkpointing refuses `autograd.grad`, and hides its parameters from the graph.
        hidden = [parameter for parameter in parameters if parameter.requires_grad]
        for tensor in {*ends, *hidden}:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        for tensor in {*trained, *hidden}:
            stack.enter_context(tensor.register_post_accumulate_grad_hook(visit_and_clear))
        loss.backward(seed)


@contextlib.contextmanager
def gradients_on_host(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Move the gradients to the host for a while, to make room for a replay."""
    moved = []
    try:
        for parameter in parameters:
            gradient = parameter.grad
            if type(gradient) is torch.Tensor and gradient._base is None:  # a view frees nothing
                moved.append((parameter, gradient.to("cpu", copy=True)))
                parameter.grad = gradient = None
        yield
    finally:
        with unless_device_is_lost():
            for parameter, gradient in moved:
                parameter.grad = gradient.to(parameter.device)


def _graph(loss: torch.Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes
