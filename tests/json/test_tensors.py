"""Tensors of every dtype and layout, and how many transfers they take."""

from math import inf, nan

import pytest
import torch
from torch.overrides import TorchFunctionMode

from trainhealth import dumps, loads, sanitize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about its beta layouts

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"]
INTEGERS = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
MATRIX = [[0.0, 2.0], [4.0, 0.0]]
LAYOUTS = {
    "transposed": lambda dense: dense.T.contiguous().T,
    "parameter": torch.nn.Parameter,
    "in a graph": lambda dense: dense.requires_grad_() * 1,
    "negative view": lambda dense: torch.complex(dense, -dense).conj().imag,
    "coo": torch.Tensor.to_sparse,
    "coo float8": lambda dense: dense.to_sparse().to(torch.float8_e5m2),
    "csr": torch.Tensor.to_sparse_csr,
    "bsc": lambda dense: dense.to_sparse_bsc(1),
    "quantized": lambda dense: torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
    "nested": lambda dense: torch.nested.nested_tensor(list(dense)),
    "jagged": lambda dense: torch.nested.nested_tensor(list(dense), layout=torch.jagged),
}


class Transfers(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("tolist", "item", "cpu", "to", "numpy", "__float__")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_real_dtype_is_read_alone_and_in_a_batch(dtype, logged):
    values, expected = [1, 0], [True, False] if dtype == "bool" else [1, 0]
    if dtype in FLOATS:
        values, expected = [0.5, nan], [0.5, "NaN"]
    tensor = torch.tensor(values).to(getattr(torch, dtype))
    assert repr(sanitize([tensor, list(tensor)])) == repr([expected, expected])
    assert logged() == []


def test_no_value_is_rounded_by_its_neighbours_or_by_float16():
    state = [torch.tensor(2**62 + 1), torch.tensor(0.5), torch.tensor(2.0**100).bfloat16()]
    assert sanitize(state) == [2**62 + 1, 0.5, 2.0**100]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_as_its_dense_equal(layout, logged):
    tensor = LAYOUTS[layout](torch.tensor(MATRIX))
    assert sanitize(tensor) == MATRIX
    assert sanitize([tensor, tensor]) == [MATRIX, MATRIX]
    assert logged() == []


def test_shapes_and_the_order_of_keys_are_kept():
    state = {"a": torch.ones(1), "b": 2, "c": torch.empty(2, 0), "d": torch.ones(2, 3).shape}
    assert dumps(state) == '{"a":[1.0],"b":2,"c":[[],[]],"d":[2,3]}'


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(2, device="meta"),
        lambda: torch.nn.UninitializedParameter(),
        lambda: torch.tensor(1j),
        lambda: torch.empty(2, dtype=torch.bits8),
        lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)),
    ],
)
def test_a_tensor_without_real_numbers_to_write_is_saved_as_text(make, logged):
    saved = loads(dumps({"odd": make(), "loss": torch.tensor(inf)}))
    assert isinstance(saved["odd"], str)
    assert saved["loss"] == inf
    (warning,) = logged()
    assert "odd (" in warning


def test_scalars_scattered_over_a_structure_take_one_transfer_for_each_dtype():
    steps, losses = torch.arange(2000).unbind(), torch.arange(2000.0).unbind()
    rows = [{"step": step, "loss": [loss]} for step, loss in zip(steps, losses, strict=True)]
    with Transfers() as transfers:
        saved = sanitize(rows)
    assert saved == [{"step": step, "loss": [step]} for step in range(2000)]
    assert transfers.count == 2


def test_a_batch_takes_a_bounded_amount_of_device_memory():
    with Transfers() as transfers:
        saved = sanitize([torch.zeros(400_000)] * 3)
    assert (len(saved), transfers.count) == (3, 2)


def test_a_device_with_no_memory_for_a_batch_is_read_one_tensor_at_a_time(monkeypatch, logged):
    def stack(tensors):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "stack", stack)
    assert sanitize(list(torch.arange(3))) == [0, 1, 2]
    assert logged() == []


def test_a_dtensor_is_saved_if_it_is_whole_and_never_gathered(logged):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = DeviceMesh("cpu", [0, 1])
        placements = {"whole": Replicate(), "shard": Shard(0), "sum": Partial()}
        state = {
            name: DTensor.from_local(torch.ones(2), mesh, [placement])
            for name, placement in placements.items()
        }
        with CommDebugMode() as collectives:
            saved = sanitize(state)
    finally:
        distributed.destroy_process_group()
    assert collectives.get_total_counts() == 0
    assert saved["whole"] == [1.0, 1.0]
    assert [type(saved["shard"]), type(saved["sum"])] == [str, str]
    assert "full_tensor()" in logged()[0]
