"""Snapshots of a model on a GPU: their content, and the memory that they take."""

import gc
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support import plain_loops, rollback_toys
from support.culprits import NAN, assert_identical, table
from support.gpu import (
    BACKEND,
    DEVICE,
    IS_REHEARSAL,
    keep_the_gpu_busy,
    local_weights,
    named_samples,
)
from trainhealth import Rollback, protect


def square_layers(count, width):
    """A model, its optimizer, and a function that trains it for a step."""
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    inputs = torch.rand(2, width, device=DEVICE)

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def resident_bytes():
    BACKEND.synchronize()
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("fault", [rollback_toys.nan_weight, rollback_toys.large_bias])
def test_a_rollback_restores_the_snapshot_though_the_device_ran_late(
    tmp_path, fault, on_disk, is_fused
):
    model = rollback_toys.make_model(normalized=True).to(DEVICE)
    loop = rollback_toys.Loop(
        Rollback(every=25, directory=tmp_path if on_disk else None),
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.03, fused=is_fused),
    )
    loop.run_to_rollback({49: lambda _: keep_the_gpu_busy(), 70: fault})
    assert "to step 49" in loop.rollbacks[0]
    assert_identical(loop.state(), loop.state_at_49)
    assert (loop.run(loop.step + 10).held_out < 2, loop.guard.rollbacks) == (True, 1)


def test_weights_swapped_in_right_after_a_step_do_not_reach_its_snapshot():
    """As for evaluating an EMA. The weights are large, so that their copy is still under way."""
    model, optimizer, step = square_layers(8, 32 if IS_REHEARSAL else 2048)
    guard = protect(model, optimizer, rollback=Rollback(every=10))
    for _ in range(20):
        step()
    trained = local_weights(model)
    live = [parameter.data for parameter in model.parameters()]
    torch._foreach_zero_(live)
    BACKEND.synchronize()
    torch._foreach_copy_(live, trained)

    step()
    live[0][0, 0] = NAN
    for _ in range(5):
        step()
    assert guard.rollbacks == 1
    assert_identical(local_weights(model), trained)


def test_snapshots_take_the_host_memory_that_was_budgeted_and_give_it_back():
    """torch rounds each pinned block up to a power of two, and caches those that are freed."""
    model, optimizer, step = square_layers(2, 3000)
    step()
    each = 2 * (model[0].weight.nbytes if IS_REHEARSAL else 2**26)
    before = resident_bytes()
    guard = protect(model, optimizer, rollback=Rollback(every=1))
    for _ in range(12):
        step()
    assert 3 < (resident_bytes() - before) / each < 8.5, "seven snapshots are budgeted"
    guard.remove()
    assert (resident_bytes() - before) / each < 2


def test_a_forked_worker_frees_no_pinned_memory_of_ours():
    """That would be a CUDA call, which kills a forked process."""
    loop = plain_loops.Loop(optimizers=plain_loops.fused, device=DEVICE)
    guard = loop.protect(rollback=Rollback(every=2))
    loader = DataLoader(
        table(96, bad=[43]),
        8,
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: gc.collect(),
        pin_memory=not IS_REHEARSAL,
        timeout=30,
    )
    gc.collect()
    gc.disable()  # so that the worker is the one to collect any cycle that training leaves
    try:
        for _ in range(3):
            loop.train(guard.track(loader))
    finally:
        gc.enable()
    assert (guard.skipped, named_samples(guard)) == (3, [(43,)] * 3)
