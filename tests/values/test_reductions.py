"""The kernel, numpy and the device's operations, held equal to a plain search for each element."""

import math
import sys
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.compiled import count_with
from trainhealth._counts import FLOAT32_OVERFLOW
from trainhealth._values.histogram import cpu, cuda
from trainhealth._values.histogram.buckets import CUTS, NAN_SLOT, SLOTS

NAN, INF = math.nan, math.inf
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=["kernel", "numpy", "device, small", "device, large"])
def reduce(request, monkeypatch):
    """Each way from a tensor to its reduction, with that for large tensors taken at any size."""
    if request.param in ("kernel", "numpy"):
        count_with(request.param, monkeypatch)
        return cpu.reduce
    device = request.getfixturevalue("device")
    monkeypatch.setattr(cuda, "_SMALL", 0 if request.param.endswith("large") else 1 << 20)
    return lambda tensor: on_device(device, [tensor])[0]


def on_device(device, tensors):
    rows = cuda.reduce(device, tensors)
    device.run()
    return [row.assemble() for row in rows]


def assert_reduces(reduction, tensor, precision=1e-12):
    values = tensor.double().reshape(-1).numpy()
    slots = np.where(np.isnan(values), NAN_SLOT, np.searchsorted(CUTS, values, side="right"))
    assert np.array_equal(reduction[:SLOTS], np.bincount(slots, minlength=SLOTS))
    good = values[np.abs(values) < FLOAT32_OVERFLOW]
    low, high, total, squares = reduction[SLOTS:]
    assert (low, high) == (good.min(initial=INF), good.max(initial=-INF))
    tiny = 1e-45 * values.size if precision > 1e-12 else 1e-300
    assert abs(total - math.fsum(good)) <= precision * np.abs(good).sum() + tiny
    assert squares == pytest.approx(math.fsum(good * good), rel=precision, abs=tiny**2 + 1e-80)


def check(reduce, tensor):
    before = tensor.clone()
    in_float32 = tensor.dtype == torch.float32 and cuda._SMALL == 0
    with np.errstate(all="ignore"):
        assert_reduces(reduce(tensor), tensor, 1e-6 if in_float32 else 1e-12)
    assert torch.equal(tensor.nan_to_num(), before.nan_to_num())


numbers = st.floats() | st.floats(width=32) | st.floats(-9, 9) | st.sampled_from(list(CUTS))


@given(st.lists(numbers, min_size=1), st.sampled_from(FLOATS), st.sampled_from([0, 1, -1]))
def test_any_numbers(reduce, values, dtype, sign):
    tensor = torch.tensor(values, dtype=torch.float64)
    if sign:  # then a 0 in place of a bad element would show in the min or the max
        tensor = torch.where(tensor.abs() < 6e4, tensor.abs() * sign, tensor)
    check(reduce, tensor.to(dtype))


@given(st.integers(0, 2**32), st.integers(1, 5000), st.sampled_from(FLOATS))
def test_any_bits(reduce, seed, size, dtype):
    bits = bytearray(np.random.default_rng(seed).bytes(size * dtype.itemsize))
    check(reduce, torch.frombuffer(bits, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_cut_and_its_neighbours(reduce, dtype):
    cuts = torch.from_numpy(CUTS).to(dtype)
    check(reduce, torch.cat([cuts, *(cuts.nextafter(cuts.new_tensor(to)) for to in (INF, -INF))]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern(reduce, dtype):
    check(reduce, torch.arange(-(2**15), 2**16 + 3).short().view(dtype))


@pytest.mark.parametrize("values", [[-0.0, -1], [-0.0, NAN], [-2, -INF, INF], [2, -NAN, -INF]])
def test_the_ends_beside_zeros_and_bad_elements(reduce, values):
    check(reduce, torch.tensor(values))


@pytest.mark.parametrize("place", [0, 3, 1023, 1024, 2047, 2050])
@pytest.mark.parametrize("bad", [NAN, -INF, FLOAT32_OVERFLOW])
def test_one_bad_element_anywhere_in_a_block_or_its_tail(reduce, place, bad):
    tensor = torch.linspace(1, 2, 2051, dtype=torch.float64)
    tensor[place] = bad
    check(reduce, tensor)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.float8_e5m2])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[::2, 1:, ::3],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["contiguous", "permuted", "gaps", "expanded"],
)
def test_chunks_are_joined_whatever_the_strides(reduce, monkeypatch, dtype, view):
    for name, size in [("_TASK", 9000), ("_CHUNK", 700), ("_PATTERN_CHUNK", 900)]:
        monkeypatch.setattr(cpu, name, size)
    monkeypatch.setattr(cuda, "_BATCH_BYTES", 2**16 if cuda._SMALL == 0 else 2**26)
    monkeypatch.setattr(cuda, "_PATTERN_BATCH", 2)
    tensor = 9 * torch.randn(5, 7, 2001, generator=torch.Generator().manual_seed(0))
    tensor[2] = NAN if dtype.is_floating_point else 0
    tensor = view(tensor.to(dtype))
    assert_reduces(reduce(tensor), tensor, 1e-6)


@pytest.mark.parametrize("path", ["kernel", "numpy"])
@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8", ">f2", ">f8"])
def test_a_misaligned_read_only_array(monkeypatch, path, dtype):
    count_with(path, monkeypatch)
    values = np.linspace(-3, 3, 70_001).astype(dtype)
    shifted = np.frombuffer(b"\0" + values.tobytes(), dtype, offset=1)
    assert_reduces(cpu.reduce(shifted), torch.from_numpy(values.astype(float)))


@pytest.fixture
def threads(monkeypatch):
    """Small tasks and three torch threads. Holds the threads on which the kernel then runs."""
    count_with("kernel", monkeypatch)
    monkeypatch.setattr(cpu, "_TASK", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    seen, compiled = set(), cpu._kernel.reduce_floats

    def spy(*arguments):
        seen.add(threading.current_thread())
        return compiled(*arguments)

    monkeypatch.setattr(cpu._kernel, "reduce_floats", spy)
    return seen


def test_threads_change_no_bit_and_do_not_outlive_the_call(threads, monkeypatch):
    tensor = torch.randn(50_000)
    threaded = cpu.reduce(tensor)
    assert 1 <= len(threads) <= 3
    assert not any(thread.is_alive() for thread in threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert cpu.reduce(tensor).tobytes() == threaded.tobytes()
    assert threading.current_thread() in threads


def test_a_process_that_can_start_no_thread_still_counts(threads, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    tensor = torch.randn(5000)
    assert_reduces(cpu.reduce(tensor), tensor)


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_the_kernel_releases_the_gil(monkeypatch, dtype):
    count_with("kernel", monkeypatch)
    elements, seen = np.zeros(1 << 22, dtype), np.zeros((2, 1 << 16), np.uint32)
    offsets, reduction = cpu._table(4).offsets, np.zeros(SLOTS + 4)
    in_kernel, interrupted, go = False, [], threading.Event()
    other = threading.Thread(target=lambda: go.wait() and interrupted.append(in_kernel))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # now the other thread runs only if this one lets go
    try:
        go.set()
        in_kernel, deadline = True, time.monotonic() + 20
        while not interrupted and time.monotonic() < deadline:
            if dtype is np.float32:
                cpu._kernel.reduce_floats(elements, offsets, reduction)
            else:
                cpu._kernel.count_patterns(elements, seen)
        in_kernel = False
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert interrupted == [True]


def test_the_kernel_refuses_buffers_of_the_wrong_size(monkeypatch):
    count_with("kernel", monkeypatch)
    ones, offsets = np.ones(8, np.float32), cpu._table(4).offsets
    for arguments in [(offsets[1:], np.empty(SLOTS + 4)), (offsets, np.empty(3))]:
        with pytest.raises(ValueError, match="wrong size"):
            cpu._kernel.reduce_floats(ones, *arguments)
    with pytest.raises(ValueError, match="wrong size"):
        cpu._kernel.count_patterns(ones, np.zeros(9, np.uint32))


def test_tensors_that_share_launches_keep_their_own_rows(device, monkeypatch):
    monkeypatch.setattr(cuda, "_SMALL", 100)
    monkeypatch.setattr(cuda, "_BATCH_BYTES", 2**15)
    torch.manual_seed(0)
    tensors = [
        (torch.randn(size) * scale + scale).to(dtype)
        for scale in range(1, 8)
        for size in (3, 100, 3000, 9000)
        for dtype in (torch.bfloat16, torch.float32)
    ]
    for tensor in tensors[::5]:
        tensor[1] = NAN
    for reduction, tensor in zip(on_device(device, tensors), tensors, strict=True):
        assert_reduces(reduction, tensor, 1e-6)


def test_counting_by_sorting_equals_histc():
    integers = torch.randint(-50, 50, (999,), dtype=torch.int32)
    assert torch.equal(cuda._count_by_sorting(integers, -50, 100), cuda._count(integers, -50, 100))


def test_sums_that_overflow_float32_on_the_device_are_estimated(device, monkeypatch):
    def as_on_a_gpu(rows, **_):  # the CPU accumulates in float64
        mean = rows.mean(1)
        return (rows - mean[:, None]).square().mean(1).sqrt(), mean

    monkeypatch.setattr(torch, "std_mean", as_on_a_gpu)
    tensor = torch.linspace(0, 9e19, 70_000)
    assert_reduces(on_device(device, [tensor])[0], tensor, 0.01)
