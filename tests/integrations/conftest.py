import gc
import os
import warnings
from unittest import mock

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each `Trainer.train` collects garbage, which would go through all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _contained(tmp_path, monkeypatch):
    """Both frameworks set environment variables, write to the working directory and give advice."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning|pytorch_lightning|torch")
        yield
