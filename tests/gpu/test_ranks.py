"""DDP and FSDP2 on one GPU: one rank under NCCL, and two that share the device under gloo."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader

from support import rollback_toys
from support.culprits import Net, assert_identical, table
from support.gpu import DEVICE, IS_REHEARSAL, is_finite, local_weights, named_samples, on_device
from support.plain_loops import Loop, adam, fused
from support.processes import ROOT, run_python
from trainhealth import Rollback, protect


@pytest.fixture
def mesh(tmp_path):
    backend = "gloo" if IS_REHEARSAL else "nccl"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("optimizers", [adam, fused])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_wrapped_model_names_its_sample(mesh, wrapper, optimizers):
    model = Net().to(DEVICE)
    is_ddp = wrapper == "ddp"
    model = nn.parallel.DistributedDataParallel(model) if is_ddp else fully_shard(model, mesh=mesh)
    loop = Loop(model, optimizers=optimizers, device=DEVICE)
    guard = loop.protect(rollback=True)
    loop.train(guard.track(DataLoader(table(192, bad=[171]), 8)))
    assert named_samples(guard) == [(171,)]
    assert is_finite(model)


def test_fsdp2_with_weights_offloaded_to_the_host_skips_and_rolls_back(mesh):
    """NCCL takes no CPU tensors, though the weights and gradients are on the CPU."""
    model = rollback_toys.make_model()
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    if not IS_REHEARSAL:
        options["offload_policy"] = CPUOffloadPolicy()
    fully_shard(model[0], **options)
    fully_shard(model, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    guard = protect(model, optimizer, rollback=Rollback(every=10))
    for step, batch in enumerate(guard.track(DataLoader(table(320, bad=[43]), 8))):
        if step == 20:
            expected = local_weights(model)
        if step == 23:
            rollback_toys.fill(model[0].weight, rollback_toys.NAN)
        inputs, targets = on_device(batch)
        nn.functional.mse_loss(model(inputs).float(), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if guard.rollbacks:
            break
    assert (guard.rollbacks, named_samples(guard)[0]) == (1, (43,))
    assert_identical(local_weights(model), expected)


def test_two_ranks_skip_and_roll_back_together(tmp_path):
    """Only with a second rank do our own collectives run."""
    run_python("-m", "support.gpu_ranks", tmp_path, cwd=ROOT / "tests")
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    del first["weights"]
    assert first == {"rollbacks": 1, "samples": [43], "rank": 1, "is_finite": True}
