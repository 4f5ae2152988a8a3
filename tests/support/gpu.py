"""The device of the GPU tests. With TRAINHEALTH_REHEARSE=1 it is the CPU, to check the tests."""

import contextlib
import os
import warnings

import pytest
import torch

IS_REHEARSAL = os.environ.get("TRAINHEALTH_REHEARSE") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
#: `torch.cuda`, or `torch.cpu`, whose streams and `synchronize` do nothing.
BACKEND = torch.get_device_module(DEVICE)

cuda_only = pytest.mark.skipif(IS_REHEARSAL, reason="cannot be rehearsed on a CPU")


def on_device(batch):
    return [tensor.to(DEVICE) for tensor in batch]


def random_state():
    return torch.get_rng_state() if IS_REHEARSAL else torch.cuda.get_rng_state()


def keep_the_gpu_busy():
    if not IS_REHEARSAL:
        torch.cuda._sleep(2 * 10**9)  # clock cycles


@contextlib.contextmanager
def on_synchronization(action):
    """Make every wait for the GPU an "error", or "warn" of it."""
    if IS_REHEARSAL:
        yield
        return
    torch.cuda.set_sync_debug_mode(action)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def recorded_waits():
    """Yield a list that holds, after the block, the file and line of each wait for the GPU."""
    waits = []
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        on_synchronization("warn"),
    ):
        yield waits
    waits += [(w.filename, w.lineno) for w in caught if "called a synchronizing" in str(w.message)]


def local_weights(model):
    """A copy of the parameters that this rank holds."""
    tensors = (parameter.detach() for parameter in model.parameters())
    return [getattr(tensor, "to_local", tensor.detach)().clone() for tensor in tensors]


def is_finite(model):
    tensors = model.state_dict().values()
    return all(getattr(tensor, "to_local", tensor.detach)().isfinite().all() for tensor in tensors)


def named_samples(guard):
    return [finding.samples for finding in guard.findings]
