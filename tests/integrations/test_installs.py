"""What happens when a package is missing. `None` in `sys.modules` makes its import fail."""

import importlib
import sys
from unittest import mock

import lightning.pytorch
import pytest
import pytorch_lightning

import trainhealth.integrations


@pytest.fixture
def import_without(monkeypatch):
    monkeypatch.delattr(trainhealth, "integrations")

    def import_without(name, *missing):
        with mock.patch.dict(sys.modules, dict.fromkeys(missing)):
            for ours in [it for it in sys.modules if it.startswith("trainhealth.integrations")]:
                del sys.modules[ours]
            return importlib.import_module(f"trainhealth.integrations.{name}")

    return import_without


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        (
            "lightning",
            ["lightning", "lightning.pytorch", "pytorch_lightning", "lightning_utilities"],
        ),
        ("huggingface", ["transformers"]),
        ("huggingface", ["accelerate"]),
    ],
)
def test_importing_one_without_its_framework_says_what_to_install(import_without, name, missing):
    with pytest.raises(ImportError, match=rf'pip install "trainhealth\[{name}\]"'):
        import_without(name, *missing)


@pytest.mark.parametrize(
    ("package", "missing"),
    [
        (lightning.pytorch, ["pytorch_lightning"]),
        (pytorch_lightning, ["lightning", "lightning.pytorch"]),
    ],
)
def test_either_lightning_package_is_enough(import_without, tmp_path, package, missing):
    module = import_without("lightning", *missing)
    assert issubclass(module.HealthCallback, package.Callback)
    assert module.TensorBoardLogger.__base__ is package.loggers.TensorBoardLogger
    assert module.TensorBoardLogger(tmp_path).experiment.counts() == {}
