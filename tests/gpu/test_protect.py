"""`protect`, rollback and `watch` on a real CUDA device, whose backward pass has its own thread."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from support import rollback_toys
from support.culprits import NAN, Net, assert_identical, table
from support.device import keep_the_gpu_busy
from support.events import read_scalars
from support.plain_loops import BAD, GOOD, HUGE, LOOPS, Loop, adam, fused
from support.processes import run_code
from trainhealth import NonFiniteLossError, Rollback, SummaryWriter, Watchdog, scan

pytestmark = pytest.mark.gpu


@pytest.fixture(params=LOOPS)
def options(request):
    return {**LOOPS[request.param], "device": "cuda"}


def on_gpu(batch):
    return [it.cuda() for it in batch]


def test_a_healthy_run_is_bit_identical(options, tmp_path):
    def ending(loop):
        return [loop.state(), loop.scaler.get_scale(), torch.cuda.get_rng_state()]

    options = {**options, "scaler": 2.0**18} if "scaler" in options else options
    expected = ending(Loop(**options).train(DataLoader(table(192), 4, shuffle=True)))
    loop = Loop(**options)
    with SummaryWriter(tmp_path) as writer:
        guard = loop.protect(loop.loss, writer=writer, watch_every=5, rollback=Rollback(every=10))
        loop.train(guard.track(DataLoader(table(192), 4, shuffle=True)))
    assert_identical(ending(loop), expected)
    assert (guard.skipped, guard.findings, guard.rollbacks) == (0, [], 0)


@pytest.mark.parametrize("bad", [BAD, HUGE], ids=["nan", "spike"])
def test_a_bad_step_reaches_neither_weights_nor_optimizer_nor_buffers(options, bad):
    loop = Loop(**({**options, "scaler": 0.25} if "scaler" in options else options))
    guard = loop.protect()
    before = loop.train([GOOD] * 20).state()
    assert_identical(loop.train([bad, GOOD][: loop.accumulate]).state(), before)
    assert guard.skipped == len(guard.findings) == 1
    assert not torch.equal(loop.train([GOOD] * 8).model.hidden.weight, before[0]["hidden.weight"])


def test_a_dead_model_is_stopped(options):
    loop = Loop(**options)
    loop.protect(watchdog=Watchdog(3), scaler=loop.scaler)
    loop.train([GOOD] * 10 * loop.accumulate)
    with pytest.raises(NonFiniteLossError) as raised:
        loop.kill().train([GOOD] * 10)
    assert (raised.value.first_step, raised.value.step) == (10, 12)


@pytest.mark.parametrize("has_loss_fn", [False, True])
@pytest.mark.parametrize(("field", "value"), [(0, NAN), (1, NAN), (1, 1e4)])
def test_the_sample_is_named(options, field, value, has_loss_fn):
    dataset, loop = table(192), Loop(**options)
    dataset.tensors[field][171] = value
    guard = loop.protect(loop.loss if has_loss_fn else None, scaler=loop.scaler)
    loop.train(guard.track(DataLoader(dataset, 8, pin_memory=True)))
    assert [it.samples for it in guard.findings] == [(171,)]


def test_the_loss_is_seen_from_the_thread_of_the_backward_pass():
    loop = Loop(device="cuda")
    guard = loop.protect()
    before = loop.train([GOOD] * 3).state()
    loss = loop.loss
    loop.loss = lambda batch: loss(batch) + float("inf")  # whose gradient is finite
    assert_identical(loop.train([GOOD]).state(), before)
    assert guard.skipped == 1


@pytest.mark.parametrize("optimizers", [adam, fused])
def test_a_step_waits_once(optimizers):
    loop, batch = Loop(optimizers=optimizers, device="cuda"), on_gpu(GOOD)
    loop.protect()
    loop.train([batch] * 12)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loop.train([batch] * 40)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [it for it in caught if "called a synchronizing" in str(it.message)]
    assert len(waits) == 40, {(it.filename, it.lineno) for it in waits}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_is_compiled_once_and_its_sample_is_named(mode):
    torch.compiler.reset()
    loop, dataset = Loop(optimizers=fused, device="cuda"), table(192, bad=[171])
    loop.called = torch.compile(loop.model, mode=mode, fullgraph=True)
    guard = loop.protect()
    with torch._dynamo.config.patch(error_on_recompile=True):
        loop.train(guard.track(DataLoader(dataset, 8)))
    assert [it.samples for it in guard.findings] == [(171,)]
    assert all(it.isfinite().all() for it in loop.model.state_dict().values())


def test_a_cudnn_lstm_is_replayed():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(1, 8, 2, batch_first=True, dropout=0.1)
            self.head = nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.lstm(x[..., None])[0][:, -1])

    loop = Loop(Recurrent(), device="cuda")
    guard = loop.protect()
    loop.train(guard.track(DataLoader(table(64, bad=[41]), 8)))
    assert [(it.samples, it.module) for it in guard.findings] == [((41,), "lstm")]


def test_float16_overflow_is_named_with_its_remedy():
    loop = Loop(scaler=2.0**8, device="cuda")
    guard = loop.protect(scaler=loop.scaler)
    loop.train(guard.track(DataLoader(table(64, bad=[41], value=1e6), 8)))
    assert [it.samples for it in guard.findings] == [(41,)]
    assert "bfloat16" in str(guard.findings[0])


def test_a_scan_names_the_sample_and_keeps_the_random_state():
    loop = Loop(device="cuda")
    before = [loop.state(), torch.cuda.get_rng_state()]
    findings = scan(DataLoader(table(64, bad=[41]), 8), loop.loss, model=loop.model, progress=False)
    assert [it.samples for it in findings] == [(41,)]
    assert_identical([loop.state(), torch.cuda.get_rng_state()], before)


@pytest.mark.parametrize("form", ["plain", "fused", "loss_fn"])
@pytest.mark.parametrize("fault", ["token id", "label"])
def test_a_device_side_assert_leaves_the_sample_and_the_cause_named(fault, form):
    program = """
        import sys, torch, trainhealth
        from torch import nn
        from torch.utils.data import DataLoader, TensorDataset

        fault, form = sys.argv[1:]
        tokens, labels = torch.randint(50, (64, 6)), torch.randint(3, (64,))
        (tokens if fault == "token id" else labels)[21] = 77
        model = nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(24, 3)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=form == "fused")

        def loss_fn(batch):
            return nn.functional.cross_entropy(model(batch[0].cuda()), batch[1].cuda())

        guard = trainhealth.protect(model, optimizer, loss_fn if form == "loss_fn" else None)
        for batch in guard.track(DataLoader(TensorDataset(tokens, labels), 8)):
            loss_fn(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    printed = run_code(program, fault, form, check=False).stderr
    assert "device-side assert" in printed
    assert f"{fault} 77 is out of range" in printed, printed
    assert "Sample 21 causes it" in printed, printed


@pytest.mark.parametrize("optimizers", [adam, fused])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_wrapped_model_under_nccl(tmp_path, wrapper, optimizers):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrap = nn.parallel.DistributedDataParallel if wrapper == "ddp" else fully_shard
        loop = Loop(wrap(Net().cuda()), optimizers=optimizers, device="cuda")
        guard = loop.protect(rollback=True)
        loop.train(guard.track(DataLoader(table(192, bad=[171]), 8)))
        assert [it.samples for it in guard.findings] == [(171,)]
        tensors = loop.model.state_dict().values()
        assert all(getattr(it, "to_local", it.detach)().isfinite().all() for it in tensors)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("fault", [rollback_toys.nan_weight, rollback_toys.large_bias])
def test_a_rollback_restores_the_snapshot_though_the_device_ran_late(
    tmp_path, fault, on_disk, is_fused
):
    model = rollback_toys.make_model(normalized=True).cuda()
    loop = rollback_toys.Loop(
        Rollback(every=25, directory=tmp_path if on_disk else None),
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.03, fused=is_fused),
    )
    loop.run_to_rollback({49: lambda _: keep_the_gpu_busy(), 70: fault})
    assert "to step 49" in loop.rollbacks[0]
    assert_identical(loop.state(), loop.state_at_49)
    assert (loop.run(loop.step + 10).held_out < 2, loop.guard.rollbacks) == (True, 1)


def test_the_layers_figures_are_those_of_the_cpu(tmp_path):
    for device in ("cpu", "cuda"):
        loop = Loop(Net(dropout=0), device=device)
        with SummaryWriter(tmp_path / device) as writer:
            loop.protect(writer=writer, watch_every=2)
            loop.train([GOOD] * 7)
    expected, actual = (read_scalars(tmp_path / it) for it in ("cpu", "cuda"))
    assert actual.keys() == expected.keys()
    for tag in filter(lambda it: it.endswith("weight"), expected):
        assert dict(actual[tag]) == pytest.approx(dict(expected[tag]), rel=0.01), tag
