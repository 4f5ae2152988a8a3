"""A device that is lost or full, and ranks that wait. Dispatch modes stand in for the device."""

import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

from support.culprits import NAN, Net, Run, assert_identical, mse, snapshot, table
from trainhealth import Guard, protect, scan


def tensors_in(*trees):
    return [it for it in tree_leaves(trees) if isinstance(it, torch.Tensor)]


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


class Losable(TorchDispatchMode):
    """The model's weights and all that is computed from them are on a device, which runs late.

    A bad index raises nothing there. `delay` operations later, and ever after, all of them raise.
    """

    def __init__(self, model, delay=0):
        super().__init__()
        self._held = {storage_of(it): it for it in model.parameters()}
        self._delay, self._is_lost = delay, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or not any(storage_of(it) in self._held for it in tensors_in(args, kwargs)):
            return func(*args, **kwargs)
        self._delay -= self._is_lost
        if self._delay < 0:
            raise RuntimeError("CUDA error: device-side assert triggered")
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError):
            self._is_lost = True
            args = [it * 0 if getattr(it, "dtype", None) == torch.int64 else it for it in args]
            result = func(*args, **kwargs)
        if "device" not in kwargs:
            self._held.update({storage_of(it): it for it in tensors_in(result)})
        return result


def mislabelled():
    labels = torch.zeros(64, dtype=torch.long)
    labels[[21, 42]] = 7
    return DataLoader(TensorDataset(table(64, bad=[3, 60]).tensors[0], labels), 8)


def classified(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def test_a_scan_keeps_its_findings_and_names_the_batch_that_lost_the_device(logged):
    model = nn.Linear(4, 3)
    with Losable(model):
        nan, lost = scan(
            mislabelled(), lambda batch: classified(model, batch), model=model, progress=False
        )
    assert (nan.samples, lost.samples, lost.batch) == ((3,), (), tuple(range(16, 24)))
    assert "only loads the samples" in logged()[0]


@pytest.mark.parametrize("delay", [0, 1, 3, 8])
@pytest.mark.parametrize("form", ["Guard", "protect", "protect with loss_fn"])
def test_the_guard_names_the_batch_wherever_the_error_surfaces(form, delay):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def loss_fn(batch):
        return classified(model, batch)

    if form == "Guard":
        guard = Guard(model, optimizer, loss_fn)
        loss, step = guard.loss, guard.step
    else:
        guard = protect(model, optimizer, None if form == "protect" else loss_fn)
        loss, step = loss_fn, optimizer.step

    def train():
        for batch in guard.track(mislabelled()):
            loss(batch).backward()
            step()
            optimizer.zero_grad()

    with Losable(model, delay), pytest.raises(RuntimeError, match="device-side assert"):
        train()
    _, finding = guard.findings
    assert finding.batch == tuple(range(16, 24))
    # Only `protect` sees the model's output, whose shape tells which label is out of range.
    assert finding.samples == (() if form == "Guard" else (21,))


class Capped(TorchDispatchMode):
    """Counts the bytes of live tensors, except copies to the host, and refuses more than `cap`."""

    def __init__(self, cap):
        super().__init__()
        self._cap, self._live, self.peak = cap, {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is torch.ops.aten._to_copy and (kwargs or {}).get("device"):
            return result
        given = set(map(storage_of, tensors_in(args, kwargs)))
        for tensor in tensors_in(result):
            if (key := storage_of(tensor)) not in given:
                self._live[key] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._live.pop, key, None)
        if sum(self._live.values()) > self._cap:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.parametrize("weight", [NAN, 0.0])
def test_replays_fit_in_the_memory_of_a_healthy_step(weight):
    def loss(model, batch):
        return (model(batch[0]).square().mean((1, 2)) * batch[1]).sqrt().mean()

    def train(weight, cap):
        torch.manual_seed(0)
        dataset = TensorDataset(torch.rand(12, 32, 4), torch.ones(12))
        dataset.tensors[1][9] = weight
        with Capped(cap) as memory:
            layers = (it for _ in range(8) for it in (nn.Linear(128, 128), nn.Tanh()))
            model = nn.Sequential(nn.Linear(4, 128), *layers)
            run = Run(model, loss, torch.optim.AdamW(model.parameters(), fused=True))
            for batch in run.guard.track(DataLoader(dataset, 4)):
                run.guard.loss(batch).backward()
                before = [it.grad.to("cpu", copy=True) for it in model.parameters()]
                run.guard.step()
                after = [it.grad.to("cpu", copy=True) for it in model.parameters()]
                run.optimizer.zero_grad()
        assert_identical(before, after)
        return memory.peak, run.named

    healthy, _ = train(1.0, float("inf"))
    assert train(weight, 1.05 * healthy)[1] == {9}


@pytest.mark.parametrize(("seconds", "samples"), [(60, ()), (1800, (13,))])
def test_a_diagnosis_ends_before_the_other_ranks_time_out(seconds, samples, monkeypatch):
    def slow(model, batch):
        clock[0] += 5
        return mse(model, batch)

    clock, run = [0], Run(Net(), slow)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])
        run.epoch(DataLoader(table(16, bad=[13]), 8))
    finally:
        monkeypatch.undo()
        dist.destroy_process_group()
    assert clock[0] - 2 * 5 < seconds / 2, "besides the two steps"
    assert (run.finding.samples, run.finding.module) == (samples, "hidden")


def test_replays_leave_a_models_metrics_and_lists_as_they_were():
    def loss(model, batch):
        model.total += len(batch[0])
        model.outputs.append(1)
        return mse(model, batch)

    model = Net()
    model.total, model.outputs, before = torch.zeros(()), [], snapshot(model)
    assert scan(DataLoader(table(bad=[13]), 8), lambda it: loss(model, it), model=model)
    assert (model.total, model.outputs) == (0, [])
    assert_identical(snapshot(model), before)
