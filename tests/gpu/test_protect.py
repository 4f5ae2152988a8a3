"""`protect`, `Guard`, `scan` and `watch` on a real CUDA device."""

import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from support.culprits import NAN, Net, Run, assert_identical, mse, shuffled, table
from support.events import read_scalars
from support.gpu import (
    BACKEND,
    DEVICE,
    IS_REHEARSAL,
    is_finite,
    local_weights,
    named_samples,
    on_device,
    random_state,
    recorded_waits,
)
from support.plain_loops import BAD, GOOD, HUGE, LOOPS, Loop, adam, fused
from support.processes import run_code
from trainhealth import NonFiniteLossError, Rollback, SummaryWriter, Watchdog, protect, scan


@pytest.fixture(params=LOOPS)
def options(request):
    return {**LOOPS[request.param], "device": DEVICE}


def test_a_healthy_run_is_bit_identical(options, tmp_path):
    def ending(loop):
        return [loop.state(), loop.scaler.get_scale(), random_state()]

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
    loop.train(guard.track(DataLoader(dataset, 8, pin_memory=not IS_REHEARSAL)))
    assert named_samples(guard) == [(171,)]


def test_the_loss_is_seen_from_the_thread_of_the_backward_pass():
    loop = Loop(device=DEVICE)
    guard = loop.protect()
    before = loop.train([GOOD] * 3).state()
    loss = loop.loss
    loop.loss = lambda batch: loss(batch) + float("inf")  # whose gradient is finite
    assert_identical(loop.train([GOOD]).state(), before)
    assert guard.skipped == 1


@pytest.mark.parametrize("optimizers", [adam, fused])
def test_a_step_waits_once(optimizers):
    loop, batch = Loop(optimizers=optimizers, device=DEVICE), on_device(GOOD)
    loop.protect()
    loop.train([batch] * 12)
    with recorded_waits() as waits:
        loop.train([batch] * 40)
    assert len(waits) == (0 if IS_REHEARSAL else 40), set(waits)


def test_a_cudnn_lstm_is_replayed():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(1, 8, 2, batch_first=True, dropout=0.1)
            self.head = nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.lstm(x[..., None])[0][:, -1])

    loop = Loop(Recurrent(), device=DEVICE)
    guard = loop.protect()
    loop.train(guard.track(DataLoader(table(64, bad=[41]), 8)))
    assert [(finding.samples, finding.module) for finding in guard.findings] == [((41,), "lstm")]


def test_float16_overflow_is_named_with_its_remedy():
    loop = Loop(scaler=2.0**8, device=DEVICE)
    guard = loop.protect(scaler=loop.scaler)
    loop.train(guard.track(DataLoader(table(64, bad=[41], value=1e6), 8)))
    assert named_samples(guard) == [(41,)]
    assert "bfloat16" in str(guard.findings[0])


def test_a_scan_names_the_sample_and_keeps_the_random_state():
    loop = Loop(device=DEVICE)
    before = [loop.state(), random_state()]
    findings = scan(DataLoader(table(64, bad=[41]), 8), loop.loss, model=loop.model, progress=False)
    assert [finding.samples for finding in findings] == [(41,)]
    assert_identical([loop.state(), random_state()], before)


@pytest.mark.parametrize("form", ["plain", "fused", "loss_fn"])
@pytest.mark.parametrize("fault", ["token id", "label"])
def test_a_device_side_assert_leaves_the_batch_named(fault, form):
    program = """
        import sys, torch, trainhealth
        from torch import nn
        from torch.utils.data import DataLoader, TensorDataset

        fault, form, device = sys.argv[1:]
        tokens, labels = torch.randint(50, (64, 6)), torch.randint(3, (64,))
        (tokens if fault == "token id" else labels)[21] = 77
        model = nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(24, 3)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=form == "fused")

        def loss_fn(batch):
            return nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))

        guard = trainhealth.protect(model, optimizer, loss_fn if form == "loss_fn" else None)
        try:
            for batch in guard.track(DataLoader(TensorDataset(tokens, labels), 8)):
                loss_fn(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        except Exception:
            print([21 in finding.batch for finding in guard.findings], flush=True)
            raise
    """
    done = run_code(program, fault, form, DEVICE, check=False)
    assert ("IndexError" if IS_REHEARSAL else "device-side assert") in done.stderr
    assert done.stdout.splitlines()[-1:] == ["[True]"], done.stderr


def test_the_layers_figures_are_those_of_the_cpu(tmp_path):
    for name, device in [("expected", "cpu"), ("actual", DEVICE)]:
        loop = Loop(Net(dropout=0), device=device)
        with SummaryWriter(tmp_path / name) as writer:
            loop.protect(writer=writer, watch_every=2)
            loop.train([GOOD] * 7)
    expected, actual = (read_scalars(tmp_path / name) for name in ("expected", "actual"))
    assert actual.keys() == expected.keys()
    for tag in filter(lambda tag: tag.endswith("weight"), expected):
        assert dict(actual[tag]) == pytest.approx(dict(expected[tag]), rel=0.01), tag


def test_a_guard_names_the_sample_and_keeps_the_random_state():
    run = Run(Net().to(DEVICE))
    for batch in run.guard.track(shuffled(table(bad=[5]), pin_memory=not IS_REHEARSAL)):
        run.guard.loss(on_device(batch)).backward()
        before = random_state()
        run.guard.step()
        run.optimizer.zero_grad()
        assert torch.equal(random_state(), before)
    assert run.finding.samples == (5,)
    assert is_finite(run.model)


def train_with_a_scaler(dataset, dtype, scale, is_protected):
    """Return the weights and the scale after an epoch with fused AdamW."""
    model = Net(dropout=0).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE, scale)
    if is_protected:
        protect(model, optimizer, scaler=scaler)
    for batch in DataLoader(dataset, 8):
        with torch.autocast(DEVICE, dtype):
            loss = mse(model, on_device(batch))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [local_weights(model), scaler.get_scale()]


def test_no_step_is_skipped_at_the_huge_scale_of_a_long_bfloat16_run():
    """The square of a scaled gradient overflows float32 there."""
    run = partial(train_with_a_scaler, table(96), torch.bfloat16, 2.0**70)
    assert_identical(run(is_protected=True), run(is_protected=False))


def test_a_bad_sample_does_not_lower_the_scale():
    good = Subset(table(96), [*range(40), *range(48, 96)])
    expected = train_with_a_scaler(good, torch.float16, 64.0, is_protected=False)
    actual = train_with_a_scaler(table(96, bad=[43]), torch.float16, 64.0, is_protected=True)
    assert_identical(actual, expected)
    assert actual[1] == 64


@pytest.mark.parametrize("kind", ["nesterov", "amsgrad", "capturable", "compiled"])
def test_a_run_with_a_skipped_batch_ends_as_one_without_that_batch(kind):
    batches = list(DataLoader(table(96, bad=[43]), 8))

    def train(is_protected):
        torch.compiler.reset()
        model, rate = Net(dropout=0).to(DEVICE), torch.tensor(0.01, device=DEVICE)
        optimizer = {
            "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True, fused=True),
            "amsgrad": partial(torch.optim.AdamW, lr=rate, amsgrad=True, fused=True),
            "capturable": partial(torch.optim.AdamW, lr=rate, capturable=not IS_REHEARSAL),
            "compiled": partial(torch.optim.AdamW, fused=True),
        }[kind](model.parameters())
        if is_protected:
            protect(model, optimizer, rollback=Rollback(every=4))
        step = torch.compile(optimizer.step, backend="eager", disable=kind != "compiled")
        for batch in batches if is_protected else [*batches[:5], *batches[6:]]:
            mse(model, on_device(batch)).backward()
            step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False))


def test_a_reused_input_buffer_on_a_side_stream_names_the_right_sample():
    loop, buffer = Loop(optimizers=fused, device=DEVICE), torch.zeros(8, 4, device=DEVICE)
    guard = loop.protect(rollback=Rollback(every=4))
    BACKEND.synchronize()
    with BACKEND.stream(BACKEND.Stream()):
        for inputs, targets in guard.track(DataLoader(table(192, bad=[171]), 8)):
            loop.train([(buffer.copy_(inputs, non_blocking=True), targets)])
    BACKEND.synchronize()
    assert (guard.skipped, named_samples(guard)) == (1, [(171,)])
    assert is_finite(loop.model)


def test_a_transcript_that_is_too_long_for_ctc_is_named():
    """With its lengths on the GPU, this loss has other nodes in the graph than on a CPU."""
    frames, tokens = 6, 9
    lengths = torch.where(torch.arange(64) == 43, tokens, 3)
    transcripts = (torch.arange(tokens) % 4 + 1).expand(64, -1)
    dataset = TensorDataset(torch.rand(64, frames, 4), transcripts, lengths)
    model = nn.Linear(4, 5).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    guard = protect(model, optimizer)
    for batch in guard.track(DataLoader(dataset, 8)):
        audio, text, length = on_device(batch)
        scores = model(audio).log_softmax(2).transpose(0, 1)
        nn.functional.ctc_loss(scores, text, torch.full_like(length, frames), length).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert named_samples(guard) == [(43,)]
    assert "frames" in str(guard.findings[0])
    assert is_finite(model)


def test_a_healthy_step_with_large_logits_needs_little_more_device_memory(tmp_path):
    classes, tokens = (50, 4) if IS_REHEARSAL else (32_000, 512)
    dataset = TensorDataset(torch.rand(96, tokens, 4), torch.randint(classes, (96, tokens)))
    dataset.tensors[0][90, 0, 0] = NAN
    model = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, classes)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def peaks_of(batches):
        for inputs, labels in map(on_device, batches):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield 0 if IS_REHEARSAL else torch.cuda.max_memory_allocated()

    gc.collect()
    if not IS_REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    plain = max(peaks_of([dataset[:8]] * 3))
    with SummaryWriter(tmp_path) as writer:
        guard = protect(model, optimizer, writer=writer, watch_every=3, rollback=Rollback(every=4))
        *healthy, _ = peaks_of(guard.track(DataLoader(dataset, 8)))
    assert named_samples(guard) == [(90,)]
    assert max(healthy) <= 1.05 * plain
