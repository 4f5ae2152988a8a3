import math

import numpy as np
import pytest
import torch
from torch.utils.tensorboard.summary import make_histogram

from support.compiled import count_with
from support.events import read_histograms, read_scalars
from trainhealth import Counts, SummaryWriter

NAN, INF = math.nan, math.inf
FLOAT32_MAX = float(np.finfo(np.float32).max)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")


@pytest.fixture(params=["kernel", "numpy", "device"])
def anywhere(request, monkeypatch):
    if request.param == "device":
        request.getfixturevalue("device")
    else:
        count_with(request.param, monkeypatch)


@pytest.fixture
def histogram(writer, tmp_path):
    def log(values, **options):
        writer.add_histogram("h", values, 1, **options)
        writer.flush()
        return read_histograms(tmp_path)["h"][-1][1]

    return log


def assert_is_torchs(actual, values, bins=SummaryWriter.default_bins):
    expected = make_histogram(np.asarray(values, np.float64), bins)
    for name in ("min", "max", "num", "bucket", "bucket_limit"):
        assert getattr(actual, name) == getattr(expected, name)
    assert (actual.sum, actual.sum_squares) == pytest.approx((expected.sum, expected.sum_squares))


@pytest.mark.parametrize("repeats", [1, 20_000])
@pytest.mark.parametrize(
    "dtype", [torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64]
)
def test_bad_elements_are_counted_and_left_out(anywhere, histogram, writer, dtype, repeats):
    good = [-2.0, -0.0, 0.5, 3.0]
    values = torch.tensor([NAN, -NAN, INF, -INF, -INF, *good] * repeats).to(dtype)
    assert_is_torchs(histogram(values), good * repeats)
    assert writer.counts()["h"] == Counts(
        9 * repeats, 2 * repeats, repeats, 2 * repeats, 0, 0, 1, 1
    )


@pytest.mark.parametrize(
    "dtype",
    [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    + [torch.bool, torch.float8_e4m3fn, torch.float8_e4m3fnuz],
)
def test_every_other_torch_dtype(anywhere, histogram, dtype):
    assert_is_torchs(histogram(torch.tensor([0, 1, 1]).to(dtype)), [0, 1, 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("first", [-(2**15), 0])  # together, the sum would be rounding noise
def test_every_16_bit_pattern(anywhere, histogram, dtype, first):
    values = torch.arange(first, first + 2**15).short().view(dtype).repeat(6)
    values = values[~(values.float().abs() > 9e19)]
    assert len(values) >= 2**17  # enough to be counted by pattern
    assert_is_torchs(histogram(values), values[values.isfinite()].double())


def test_a_histogram_with_no_finite_element_is_only_counted(anywhere, writer, tmp_path):
    writer.add_histogram("h", torch.tensor([NAN, INF]), 4)
    writer.flush()
    assert read_histograms(tmp_path) == {}
    assert read_scalars(tmp_path) == {"nonfinite/h/nan": [(4, 1)], "nonfinite/h/posinf": [(4, 1)]}


@pytest.mark.parametrize("values", [[1e25, 2e25], [-1e25], [-1e30, 0, FLOAT32_MAX]])
def test_values_beyond_the_edges_are_kept_in_outer_buckets(anywhere, histogram, values):
    result = histogram(torch.tensor(values, dtype=torch.float64))
    assert (result.min, result.max) == (min(values), max(values))
    assert sum(result.bucket) == result.num == len(values)
    assert list(result.bucket_limit) == sorted(result.bucket_limit)
    assert result.bucket_limit[-1] >= result.max


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([1, 1e39, -1e300], dtype=torch.float64),
        np.array([1, np.finfo(np.longdouble).max, -1e39], np.longdouble),
        [1, 10**400, -(10**39)],
    ],
)
def test_elements_beyond_float32_are_overflow(anywhere, histogram, writer, values):
    assert_is_torchs(histogram(values), [1])
    assert writer.counts()["h"] == Counts(3, overflow=2, first_step=1, last_step=1)


DENSE = torch.tensor([[0, 2.0], [-1, 0], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    "bins", [SummaryWriter.default_bins, 4, "auto"], ids=["default", "4", "auto"]
)
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse(1),
        lambda x: (x / 2).to_sparse() + (x / 2).to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr((2, 2)),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
        lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
        lambda x: x.tolist(),
        lambda x: list(x),
        lambda x: np.asfortranarray(x.numpy().astype(">f4"))[::-1],
        lambda x: np.ma.masked_equal(np.append(x.numpy(), 7), 7),
    ],
)
def test_every_layout_reads_as_its_dense_equal(anywhere, histogram, convert, bins):
    assert_is_torchs(histogram(convert(DENSE), bins=bins), DENSE, bins)


@pytest.mark.parametrize("bins", ["tensorflow", 3])
@pytest.mark.parametrize("stored", [[], [5.0]])
def test_a_sparse_tensor_is_not_made_dense(anywhere, histogram, bins, stored):
    indices = torch.zeros(2, len(stored), dtype=torch.long)
    result = histogram(torch.sparse_coo_tensor(indices, stored, (10**6, 10**6)), bins=bins)
    assert sum(result.bucket) == result.num == 10**12
    assert (result.min, result.max) == (0, sum(stored))


@pytest.mark.parametrize("bins", [10, "auto", [-1, 0, 5]])
def test_other_bins_see_only_the_finite_elements(histogram, writer, bins):
    assert_is_torchs(histogram(np.array([NAN, 1, 2, INF, 4, 1e39]), bins=bins), [1, 2, 4], bins)
    assert writer.counts()["h"] == Counts(6, 1, 1, 0, 1, 0, 1, 1)


@pytest.mark.parametrize(
    ("values", "bins"),
    [([1e17] * 3, 10), ([*range(99), 1e11], "fd"), ([5, -5], [0, 1]), ([1, -1], [-INF, 0, INF])],
)
def test_bins_that_do_not_fit_the_values_still_give_a_whole_histogram(histogram, values, bins):
    result = histogram(np.array(values), bins=bins)
    assert sum(result.bucket) == result.num == len(values)
    assert np.isfinite(result.bucket_limit).all()


@pytest.mark.parametrize("bins", ["tensorflow", "auto", 10])
def test_numpys_error_state_changes_nothing(histogram, bins):
    with np.errstate(all="raise"):
        assert histogram(np.array([1e-200, 1, NAN], np.longdouble), bins=bins).num == 2


def test_a_lazy_parameter_is_counted_as_unusable(writer, logged):
    writer.add_histogram("h", torch.nn.LazyLinear(3).weight)
    assert writer.counts()["h"].invalid == 1
    assert "UninitializedParameter" in logged()[0]


def test_quantized_weights_are_read_by_their_values_or_not_at_all(anywhere, histogram, writer):
    class Scaled(torch.Tensor):
        def dequantize(self):
            return self.as_subclass(torch.Tensor) / 4

    assert_is_torchs(histogram(torch.tensor([1, 2]).as_subclass(Scaled)), [0.25, 0.5])
    packed = torch.nn.Parameter(torch.tensor([-1], dtype=torch.int16).view(torch.bfloat16), False)
    packed.quant_state = object()
    writer.add_histogram("packed", packed)
    assert writer.counts()["packed"] == Counts(1, invalid=1, first_step=0, last_step=0)


def test_changed_default_bins_are_used(histogram, writer):
    writer.default_bins = [0, 1, 2]
    assert_is_torchs(histogram([0.5, 1.5]), [0.5, 1.5], [0, 1, 2])


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (torch.ones(0, 3), {}, "empty"),
        (None, {}, "not a number"),
        (["a"], {}, "not a number"),
        ([[1], [1, 2]], {}, "inhomogeneous"),
        (np.ones(2, complex), {}, "complex"),
        (torch.ones(2, device="meta"), {}, "meta"),
        ([1], {"bins": "nonsense"}, "bins"),
        ([1], {"bins": 0}, "bins"),
        ([1], {"bins": 10**10}, "1,000,000 bins"),
        ([1], {"bins": [2, 1]}, "bins"),
        ([1], {"max_bins": 0}, "max_bins"),
    ],
)
def test_an_unusable_histogram_is_refused_with_its_cause(writer, logged, values, options, cause):
    writer.add_histogram("h", values, 1, **options)
    assert cause in logged()[0]
    assert writer.counts()["h"].invalid == 1


def test_model_histograms_cover_weights_and_gradients(anywhere, writer, tmp_path):
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(9, 4, sparse=True)
    model = torch.nn.Sequential(embedding, *(torch.nn.Linear(4, 4) for _ in range(3)))
    model[1].bias.requires_grad_(False)
    model(torch.tensor([1, 1, 2])).sum().backward()
    model[2].weight.grad[0, 0] = NAN
    model.append(torch.nn.LazyLinear(2))
    writer.add_model_histograms(model, 5)
    writer.flush()

    named = list(model[:4].named_parameters())
    expected = {f"weights/{name}": weight.detach() for name, weight in named}
    expected |= {
        f"gradients/{name}": weight.grad.to_dense()
        for name, weight in named
        if weight.requires_grad
    }
    written = read_histograms(tmp_path)
    assert written.keys() == expected.keys()
    for tag, tensor in expected.items():
        assert_is_torchs(written[tag][0][1], tensor[tensor.isfinite()])
    assert read_scalars(tmp_path) == {"nonfinite/gradients/2.weight/nan": [(5, 1)]}


@pytest.mark.parametrize(
    ("raw", "counts"),
    [
        ((NAN, NAN, 5, NAN, NAN, [0, 1, 2], [0, 1, 2]), {"nan": 2}),
        ((0.5, INF, 4, INF, INF, [0, 1, 2, INF], [0, 1, 2, 1]), {"posinf": 1}),
        ((-INF, 1e39, 5, -INF, INF, [0, 1, 2], [0, 1, 2]), {"neginf": 1, "overflow": 1}),
        ((0.5, 2, 3, 4, 6, [0, 1, 2, 3], [0, 1, 2, NAN]), {"nan": 1}),
        ((0.5, INF, 1e300, 4, 6, [0, 1, 2], [0, 1, 2]), {"posinf": 1}),
        ((0.5, 2, 3, 4, 6, [-INF, 1, INF], [0, 1, 2]), {}),
    ],
)
def test_a_raw_histogram_is_repaired(writer, tmp_path, raw, counts):
    writer.add_histogram_raw("h", *raw, 1)
    writer.flush()
    ((_, histogram),) = read_histograms(tmp_path)["h"]
    assert (histogram.num, list(histogram.bucket)) == (3, [0, 1, 2])
    assert 0 <= histogram.min <= histogram.sum / 3 <= histogram.max <= 2
    assert np.isfinite([histogram.sum_squares, *histogram.bucket_limit]).all()
    assert read_scalars(tmp_path) == {f"nonfinite/h/{k}": [(1, n)] for k, n in counts.items()}


def test_dtensors_are_read_without_a_collective(writer, tmp_path, logged, monkeypatch):
    from torch import distributed
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        with CommDebugMode() as collectives:
            writer.add_scalar("same", DTensor.from_local(torch.tensor(2.0), mesh, [Replicate()]))
            writer.add_scalar("part", DTensor.from_local(torch.tensor(2.0), mesh, [Partial()]))
            writer.add_scalar("two", DTensor.from_local(torch.ones(1), mesh, [Shard(0)]))
            writer.add_histogram("h", DTensor.from_local(torch.arange(3.0), mesh, [Shard(0)]))
    finally:
        distributed.destroy_process_group()
    writer.flush()
    assert collectives.get_total_counts() == 0
    assert read_scalars(tmp_path) == {
        "same": [(0, 2)],
        "nonfinite/part/invalid": [(0, 1)],
        "nonfinite/two/invalid": [(0, 1)],
    }
    assert_is_torchs(read_histograms(tmp_path)["h"][0][1], [0, 1, 2])
    assert "partial DTensor" in logged()[0]
