"""`protect` beside `torch.compile` and CUDA graphs, which reuse the memory of their tensors."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.culprits import Net, mse, table, with_target
from support.gpu import DEVICE, IS_REHEARSAL, is_finite, local_weights, named_samples, on_device
from support.plain_loops import Loop, fused
from trainhealth import protect


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_is_compiled_once_and_its_sample_is_named(mode):
    loop = Loop(optimizers=fused, device=DEVICE)
    loop.called = torch.compile(loop.model, mode=mode, fullgraph=True)
    guard = loop.protect()
    with torch._dynamo.config.patch(error_on_recompile=True):
        loop.train(guard.track(DataLoader(table(192, bad=[171]), 8)))
    assert named_samples(guard) == [(171,)]
    assert is_finite(loop.model)


def test_inputs_that_come_from_a_graphed_encoder_name_their_sample():
    frozen = nn.Linear(4, 4).to(DEVICE).requires_grad_(False)
    encoder = torch.compile(frozen, backend="eager" if IS_REHEARSAL else "cudagraphs")
    loop = Loop(Net(), optimizers=fused, device=DEVICE)
    guard = loop.protect()
    for batch in guard.track(DataLoader(table(192, bad=[171]), 8)):
        torch.compiler.cudagraph_mark_step_begin()
        inputs, targets = on_device(batch)
        loop.train([(encoder(inputs), targets)])
    assert (guard.skipped, named_samples(guard)) == (1, [(171,)])
    assert is_finite(loop.model)


def test_replaying_a_graphed_module_leaves_no_trace_in_its_gradient_buffers():
    batches = list(DataLoader(with_target(-1.0, bad=[43], size=80), 8))

    def train(is_protected):
        model = mlp()
        if not IS_REHEARSAL:
            model = torch.cuda.make_graphed_callables(model, tuple(on_device(batches[0][:1])))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)

        def loss_fn(batch):
            """For a target of -1 the loss is finite, and its gradient is NaN."""
            inputs, targets = on_device(batch)
            return (model(inputs) * (targets + 1)).square().sqrt().mean()

        guard = protect(model, optimizer, loss_fn) if is_protected else None
        for batch in guard.track(batches) if guard else [*batches[:5], *batches[6:]]:
            loss_fn(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert guard is None or guard.skipped == 1
        return local_weights(model)

    torch.testing.assert_close(train(True), train(False))


def test_a_bad_step_is_skipped_when_only_the_optimizer_is_outside_the_graph():
    model, static = mlp(), on_device(table(8)[:])
    optimizer = torch.optim.AdamW(model.parameters())
    guard = protect(model, optimizer)

    def forward_and_backward():
        optimizer.zero_grad()
        mse(model, static).backward()

    replay = forward_and_backward
    if not IS_REHEARSAL:
        warm_up, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(3):
                forward_and_backward()
                optimizer.step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            forward_and_backward()
        replay = graph.replay
    for batch in guard.track(DataLoader(table(96, bad=[43]), 8)):
        torch._foreach_copy_(static, on_device(batch))
        replay()
        optimizer.step()
    assert guard.skipped == 1
    assert is_finite(model)
