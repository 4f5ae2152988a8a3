"""The promises of the writer, the watchdog and JSON that only a real CUDA device can check."""

import math

import pytest
import torch
from torch.utils.tensorboard.summary import make_histogram

from support.events import read_histograms, read_scalars
from support.gpu import (
    BACKEND,
    DEVICE,
    IS_REHEARSAL,
    cuda_only,
    keep_the_gpu_busy,
    on_synchronization,
    recorded_waits,
)
from support.processes import run_code, wait_for
from trainhealth import Counts, NonFiniteLossError, SummaryWriter, Watchdog, sanitize
from trainhealth._values import transfer
from trainhealth._values.histogram import cpu, cuda


@pytest.fixture(autouse=True)
def transport(request):
    """In a rehearsal, CPU tensors take the GPU's path, and each copy lands immediately."""
    if IS_REHEARSAL:
        device = request.getfixturevalue("device")
        queue = device.send

        def send(source, slot):
            is_idle = queue(source, slot)
            device.run()
            return is_idle

        device.send = send


@pytest.fixture
def writer(tmp_path, monkeypatch):
    """Fails its test if the device was given up for the host, which would hide any fault."""
    monkeypatch.setattr(transfer, "_warned_of", set())
    with SummaryWriter(tmp_path, history="*", strict=True, watchdog=Watchdog(2)) as opened:
        yield opened
    assert not transfer._warned_of


def log_both(writer, tensor, step):
    writer.add_scalar("x", tensor[0], step)
    writer.add_histogram("h", tensor, step)


def assert_logged(writer, directory, values):
    writer.flush()
    assert read_scalars(directory)["x"] == list(enumerate(values))
    assert [(step, histo.max) for step, histo in read_histograms(directory)["h"]] == list(
        enumerate(values)
    )


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64]
)
def test_buckets_equal_torchs(writer, tmp_path, dtype):
    edges = torch.tensor(SummaryWriter.default_bins[1:-1], dtype=torch.float64)
    near = torch.cat([edges, edges.nextafter(edges * 2), torch.randn(9_000_000).double() * 9])
    good = near[near.abs() < 6e4].to(dtype)
    bad = torch.tensor([math.nan, math.inf, -math.inf] if dtype.is_floating_point else [])
    writer.add_histogram("h", torch.cat([good, bad.to(dtype)]).to(DEVICE), 0)
    writer.flush()
    actual = read_histograms(tmp_path)["h"][0][1]
    expected = make_histogram(good.double().numpy(), SummaryWriter.default_bins)
    for name in ("min", "max", "num", "bucket", "bucket_limit"):
        assert getattr(actual, name) == getattr(expected, name)
    assert actual.sum_squares == pytest.approx(expected.sum_squares)
    if len(bad):
        assert writer.counts()["h"] == Counts(len(good) + 3, 1, 1, 1, 0, 0, 0, 0)


@pytest.mark.parametrize("size", [999, 999_999])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_bits_are_counted_as_on_the_cpu(dtype, size):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, (size * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    mixed = bits.view(dtype)
    tensors = [mixed, *(torch.where(mixed.isfinite(), mixed.abs() * s, mixed) for s in (1, -1))]
    rows = cuda.reduce(transfer.TRANSPORTS[DEVICE], [tensor.to(DEVICE) for tensor in tensors])
    rows[0].pending.wait()
    for tensor, its_rows in zip(tensors, rows, strict=True):
        reduction = its_rows.assemble()
        assert reduction[:-2].tolist() == cpu.reduce(tensor)[:-2].tolist()
        assert all(map(math.isfinite, reduction[-2:]))


@cuda_only
def test_a_full_device_loses_no_value(tmp_path):
    program = """
        import sys, torch, trainhealth
        values = torch.ones(2**26, device="cuda")
        allowed = torch.cuda.memory_reserved() + 2**22
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        with trainhealth.SummaryWriter(sys.argv[1], strict=True) as writer:
            writer.add_histogram("h", values, 0)
            writer.add_histogram("h", values[::2], 1)
    """
    assert run_code(program, tmp_path).stderr.count("OutOfMemoryError") == 1
    assert [histo.sum for _, histo in read_histograms(tmp_path)["h"]] == [2**26, 2**25]


def test_a_tensor_freed_while_another_stream_has_yet_to_read_it(writer, tmp_path):
    tensor = torch.ones(999, device=DEVICE)
    log_both(writer, tensor, 0)  # loading kernels and pinning memory may wait
    BACKEND.synchronize()
    with BACKEND.stream(BACKEND.Stream()):
        keep_the_gpu_busy()
        log_both(writer, tensor, 1)
    del tensor
    torch.full((999,), 2.0, device=DEVICE)  # would take its memory, and overwrite it first
    assert_logged(writer, tmp_path, [1, 1])


def test_a_gpu_as_the_default_device(writer, tmp_path):
    with torch.device(DEVICE):
        log_both(writer, torch.ones(999_999, dtype=torch.bfloat16), 0)
        log_both(writer, torch.ones(9, device="cpu"), 1)
    assert_logged(writer, tmp_path, [1, 1])


def test_nothing_synchronizes(writer, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(DEVICE)
    ones = torch.ones(10_000_000, device=DEVICE)
    model(ones[:4]).sum().backward()
    with on_synchronization("error"):
        for step in range(3):
            log_both(writer, ones, step)
            writer.add_histogram("narrow", ones.bfloat16(), step)
            writer.add_scalar("loss", ones[0], step)
            writer.add_model_histograms(model, step)
    assert_logged(writer, tmp_path, [1, 1, 1])
    assert writer.counts()["gradients/1.weight"] == Counts(48)


def test_a_change_right_after_logging_is_not_seen(writer, tmp_path):
    tensor = torch.ones(9, device=DEVICE)
    log_both(writer, tensor, 0)  # loading kernels and pinning memory may wait
    keep_the_gpu_busy()
    log_both(writer, tensor, 1)
    tensor.fill_(math.nan)
    assert IS_REHEARSAL or not torch.cuda.current_stream().query()
    assert_logged(writer, tmp_path, [1, 1])


def test_values_reach_the_file_with_no_further_call(writer, tmp_path):
    tensor = torch.ones((), device=DEVICE)
    keep_the_gpu_busy()
    writer.add_scalar("x", tensor, 0)
    assert wait_for(lambda: read_scalars(tmp_path)) == {"x": [(0, 1)]}


def test_side_streams_keep_call_order(writer, tmp_path):
    with BACKEND.stream(BACKEND.Stream()):
        keep_the_gpu_busy()
        log_both(writer, torch.ones(9, device=DEVICE), 0)
    log_both(writer, torch.full((9,), 2.0, device=DEVICE), 1)
    assert_logged(writer, tmp_path, [1, 2])


@cuda_only
def test_logging_around_a_graph_capture_and_replay(writer, tmp_path):
    tensor, graph = torch.zeros(9, device=DEVICE), torch.cuda.CUDAGraph()
    keep_the_gpu_busy()
    log_both(writer, tensor, 0)
    with torch.cuda.graph(graph):
        wait_for(lambda: read_histograms(tmp_path))  # the thread works during the capture
        tensor += 1
        with pytest.raises(ValueError, match="graph capture"):
            writer.add_scalar("captured", tensor[0])
    for step in (1, 2):
        graph.replay()
        log_both(writer, tensor, step)
    assert_logged(writer, tmp_path, [0, 1, 2])


def test_deterministic_mode(writer, tmp_path):
    torch.use_deterministic_algorithms(True)
    try:
        with on_synchronization("error"):
            log_both(writer, torch.ones(9, device=DEVICE), 0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_logged(writer, tmp_path, [1])


def test_a_lazily_negated_tensor(writer, tmp_path):
    tensor = torch.full((9,), -1j, dtype=torch.complex128, device=DEVICE).conj().imag
    keep_the_gpu_busy()
    log_both(writer, tensor, 0)
    assert_logged(writer, tmp_path, [1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_tensor_on_another_gpu_than_the_current_one(writer, tmp_path):
    with torch.cuda.device(1):
        keep_the_gpu_busy()
    log_both(writer, torch.ones(9, device="cuda:1"), 0)
    log_both(writer, torch.full((9,), 2.0, device="cuda:0"), 1)
    assert_logged(writer, tmp_path, [1, 2])


def test_inference_mode(writer, tmp_path):
    with torch.inference_mode():
        tensor = torch.ones(9, device=DEVICE)
        log_both(writer, tensor, 0)
    log_both(writer, tensor, 1)
    assert_logged(writer, tmp_path, [1, 1])


def test_a_call_inside_a_compiled_function(writer, tmp_path):
    @torch.compile
    def work(tensor, step):
        log_both(writer, tensor + 1, step)
        return tensor + 1

    tensor = torch.zeros(9, device=DEVICE)
    for step in range(3):
        tensor = work(tensor, step)
    assert_logged(writer, tmp_path, [1, 2, 3])


def test_the_watchdog_lags_by_one_update(writer):
    nan = torch.full((), math.nan, device=DEVICE)
    for step in range(2):
        writer.add_scalar("loss", nan, step)
    with pytest.raises(NonFiniteLossError) as caught:
        writer.add_scalar("loss", nan, 2)
    assert caught.value.step == 1


@cuda_only
def test_values_from_before_a_cuda_error_reach_the_file(tmp_path):
    program = """
        import sys, torch, trainhealth
        writer = trainhealth.SummaryWriter(sys.argv[1])
        ones = torch.ones(3, device="cuda")
        writer.add_scalar("x", ones[0], 0)
        out_of_range = ones[(ones * 99).long()]
        writer.add_scalar("x", out_of_range[0], 1)
        writer.add_scalar("x", 2.0, 2)
        torch.cuda.synchronize()
    """
    assert "device-side assert" in run_code(program, tmp_path, check=False).stderr
    assert read_scalars(tmp_path) == {"x": [(0, 1), (2, 2)], "nonfinite/x/invalid": [(1, 1)]}


def test_a_watchdog_never_synchronizes():
    watchdog = Watchdog(2)
    *first, last = torch.tensor([1.0, math.nan, math.nan, 1.0], device=DEVICE)
    with on_synchronization("error"):
        for loss in first:
            watchdog.update(loss)
        with pytest.raises(NonFiniteLossError) as caught:
            watchdog.update(last)
    assert caught.value.step == 2


def test_json_reads_a_hundred_thousand_scalars_with_one_wait():
    scalars = list(torch.arange(100_000.0, device=DEVICE))
    with recorded_waits() as waits:
        saved = sanitize(scalars)
    assert saved == list(range(100_000))
    assert IS_REHEARSAL or len(waits) == 1
