"""What logging asks of a device, and what happens when the device cannot give it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.device import Traffic, gpt2_weights, traffic_of
from support.events import read_histograms, read_scalars
from trainhealth import Counts, SummaryWriter
from trainhealth._values.tensors import to_host


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as opened:
        yield opened


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 41), (torch.bfloat16, 14), (torch.float16, 14)]
)
def test_the_bytes_moved_for_an_element(dtype, limit):
    for tensors in [torch.empty(2**26, dtype=dtype, device="meta")], gpt2_weights(dtype):
        traffic = traffic_of(tensors)
        elements = sum(tensor.numel() for tensor in tensors)
        assert dtype.itemsize < traffic.bytes / elements < limit
        assert traffic.transfers == 1
        assert traffic.peak < 200e6


def test_a_model_takes_few_launches():
    assert traffic_of(gpt2_weights(torch.float32)).launches < 320


def test_traffic_counts_what_is_read_and_written_but_no_views():
    with Traffic() as traffic:
        torch.empty(10, 10).T.double().sum()
    assert (traffic.launches, traffic.bytes) == (2, 400 + 800 + 800 + 8)


class Full(TorchDispatchMode):
    """A device on which every operation that needs new memory raises `error`."""

    def __init__(self, error=torch.OutOfMemoryError):
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and any(map(torch.is_tensor, tree_leaves(result))):
            raise self.error("no room")
        return result


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, NotImplementedError])
def test_what_fails_on_the_device_is_done_on_the_host(device, tmp_path, logged, error):
    model, values = torch.nn.Linear(3, 3), torch.tensor([1.0, 2, torch.nan])
    with SummaryWriter(tmp_path, strict=True) as writer:
        writer.add_histogram("h", values, 0)
        with Full(error):
            for step in (1, 2):
                writer.add_histogram("h", values, step)
                writer.add_model_histograms(model, step)
        writer.add_histogram("h", values, 3)
        assert len(device.queue) == 2, "the device is used again when it can be"
    written = read_histograms(tmp_path)
    assert [(step, histo.num, histo.max) for step, histo in written["h"]] == [
        (n, 2, 2) for n in range(4)
    ]
    assert [histo.max for _, histo in written["weights/weight"]] == [model.weight.max()] * 2
    assert writer.counts()["h"] == Counts(12, nan=4, first_step=0, last_step=3)
    (warning,) = (line for line in logged() if "NaN" not in line)
    assert f"{error.__name__}: no room" in warning


def test_a_scalar_that_cannot_be_queued_is_read_at_once(device, writer, tmp_path, logged):
    loss = torch.tensor(0.5)
    writer.add_scalar("x", loss, 0)
    with Full():
        writer.add_scalar("x", loss, 1)
        writer.add_scalar("x", loss, 2)
    writer.flush()
    assert read_scalars(tmp_path) == {"x": [(0, 0.5), (1, 0.5), (2, 0.5)]}
    assert len(logged()) == 1


def test_a_device_that_cannot_be_read_either_gets_no_false_promise(
    device, writer, logged, monkeypatch
):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: device-side assert triggered")

    device.send = fail
    monkeypatch.setattr(torch.Tensor, "cpu", fail)
    writer.add_histogram("h", torch.ones(3))
    assert writer.counts()["h"].invalid == 1
    (warning,) = logged()
    assert "device-side assert" in warning
    assert "none is lost" not in warning


def test_a_view_with_gaps_leaves_a_full_device(monkeypatch):
    def cpu(tensor):
        if not tensor.is_contiguous():
            raise torch.OutOfMemoryError
        return tensor.clone()

    view = torch.arange(60.0).view(3, 4, 5)[1:, ::2, 1:4].transpose(0, 2)
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    assert torch.equal(to_host(view), view)


def test_the_memory_of_a_logged_tensor_is_retained(device, writer):
    scalar, values, model = torch.ones(()), torch.ones(9), torch.nn.Linear(2, 2)
    writer.add_scalar("x", scalar)
    writer.add_histogram("h", values)
    writer.add_model_histograms(model, 0)
    assert {tensor.data_ptr() for tensor in (scalar, values, *model.parameters())} <= set(
        device.retained
    )


@pytest.mark.parametrize("on_device", [False, True])
def test_the_default_device_is_never_used(request, tmp_path, on_device):
    if on_device:
        request.getfixturevalue("device")
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 300))
    values = torch.ones(70_000, dtype=torch.bfloat16)
    with torch.device("meta"), SummaryWriter(tmp_path, strict=True) as writer:
        writer.add_scalar("x", values[0], 0)
        writer.add_histogram("h", values, 0)
        writer.add_histogram("own bins", values, 0, bins=[0, 2])
        writer.add_model_histograms(model, 0)
        writer.add_image("image", values[:12].view(3, 2, 2), 0)
        writer.add_images("images", values[:24].view(2, 3, 2, 2), 0)
        writer.add_audio("audio", values[:99], 0)
        writer.add_pr_curve("curve", values[:9], values[:9], 0)
        writer.add_embedding(values[:8].view(2, 4), label_img=values[:24].view(2, 3, 2, 2))
    assert read_scalars(tmp_path) == {"x": [(0, 1)]}
    sizes = sorted(points[0][1].num for points in read_histograms(tmp_path).values())
    assert sizes == [300, 300, 70_000, 70_000, 90_000, 90_000]
