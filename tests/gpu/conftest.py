"""Every test here needs a CUDA device, unless it is being rehearsed: see `support.gpu`."""

import os
from unittest import mock

import pytest
import torch

from support.gpu import DEVICE, IS_REHEARSAL


@pytest.fixture(autouse=True)
def working_device(tmp_path, monkeypatch):
    """End a worker whose test has broken the device, so that xdist starts a new one.

    After a CUDA error or a failed graph capture, every later test in the process would fail too.
    """
    if not (IS_REHEARSAL or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # The frameworks set variables of their own, which must not reach the next test.
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        yield
    try:
        torch.rand(1, device=DEVICE).item()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
