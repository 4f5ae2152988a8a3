import enum
import gc
import math
import weakref
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from support.events import read_events, read_scalars
from trainhealth import Counts, SummaryWriter

NAN, INF = math.nan, math.inf


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: 2,
        lambda: Decimal(2),
        lambda: Fraction(4, 2),
        lambda: "2.0000",
        lambda: b" 2e0",
        lambda: np.array(["2"]),
        lambda: [2.0],
        lambda: (torch.tensor(2),),
        lambda: np.longdouble(2),
        lambda: np.array([[2]], ">u2"),
        lambda: np.array([2], object),
        lambda: np.ma.array([2.0]),
        lambda: torch.tensor(2.0, requires_grad=True) * 1,
        lambda: torch.nn.Parameter(torch.full((1, 1), 2.0)),
        lambda: torch.tensor(2).to(torch.uint32),
        lambda: torch.tensor(2.0).to(torch.float8_e4m3fn),
        lambda: torch.tensor([2.0]).to_sparse(),
        lambda: torch.tensor([[2.0]]).to_sparse_csr(),
        lambda: torch.tensor(-2j).conj().imag,
    ],
)
def test_any_real_number_is_a_scalar(writer, tmp_path, make):
    writer.add_scalar("x", make(), 1)
    writer.flush()
    assert read_scalars(tmp_path) == {"x": [(1, 2.0)]}


def test_bfloat16_does_not_pass_through_float16(writer, tmp_path):
    values = torch.tensor([1e5, 1e-9], dtype=torch.bfloat16)
    for step, value in enumerate(values):
        writer.add_scalar("x", value, step)
    writer.flush()
    assert read_scalars(tmp_path) == {"x": list(enumerate(values.tolist()))}


BAD = [
    (NAN, "nan"),
    ("nan", "nan"),
    ("-inf", "neginf"),
    (torch.tensor(NAN, dtype=torch.bfloat16), "nan"),
    (np.float16("inf"), "posinf"),
    (Decimal("-inf"), "neginf"),
    (1e39, "overflow"),
    pytest.param(-(10**400), "overflow", id="huge"),
    (Decimal("1e400"), "overflow"),
    (torch.tensor(1e300, dtype=torch.float64), "overflow"),
]


@pytest.mark.parametrize(("value", "kind"), BAD)
def test_a_bad_scalar_is_counted_and_tagged_instead_of_written(writer, tmp_path, value, kind):
    for step, given in enumerate([1.0, value, 2.0, value]):
        writer.add_scalar("x", given, step)
    writer.flush()
    assert writer.counts() == {"x": Counts(4, first_step=1, last_step=3, **{kind: 2})}
    assert read_scalars(tmp_path) == {
        "x": [(0, 1), (2, 2)],
        f"nonfinite/x/{kind}": [(1, 1), (3, 2)],
    }


@pytest.mark.parametrize(("value", "kind"), [(NAN, "nan"), (-INF, "neginf"), (1e39, "overflow")])
def test_mark_writes_nan_and_never_inf(tmp_path, value, kind):
    with SummaryWriter(tmp_path, nonfinite="mark") as writer:
        writer.add_scalar("x", value, 5)
    written = read_scalars(tmp_path)
    assert math.isnan(written["x"][0][1])
    assert written[f"nonfinite/x/{kind}"] == [(5, 1)]


def test_overflow_depends_on_the_stored_precision(writer, tmp_path):
    writer.add_scalar("single", 3.4028235e38, 0)  # above float32's largest, but rounds to it
    for step, value in enumerate([1e39, 10**400]):
        writer.add_scalar("double", value, step, new_style=True, double_precision=True)
    writer.flush()
    assert read_scalars(tmp_path) == {
        "single": [(0, float(np.finfo(np.float32).max))],
        "double": [(0, 1e39)],
        "nonfinite/double/overflow": [(1, 1)],
    }


UNUSABLE = [
    (None, "None"),
    ("1,5", "str '1,5'"),
    (b"one", "bytes"),
    ([], "list of length 0"),
    ({"a": 1}, "dict"),
    (1j, "complex"),
    (np.ones(2), "ndarray of shape (2,)"),
    (torch.ones(2, 3), "Tensor of shape (2, 3)"),
    (torch.ones(0), "shape (0,)"),
    (torch.ones((), dtype=torch.complex64), "complex"),
    (torch.ones((), device="meta"), "meta"),
]


@pytest.mark.parametrize(("value", "described"), UNUSABLE)
def test_an_unusable_value_gives_one_warning(writer, tmp_path, logged, value, described):
    for step in range(30):
        writer.add_scalar("x", value, step)
    writer.flush()
    (warning,) = logged()
    assert "'x' at step 0" in warning
    assert described in warning
    assert writer.counts()["x"] == Counts(30, invalid=30, first_step=0, last_step=29)
    assert list(read_scalars(tmp_path)) == ["nonfinite/x/invalid"]


def test_strict_raises_instead(tmp_path, logged):
    with SummaryWriter(tmp_path, strict=True) as writer:
        with pytest.raises(ValueError, match=r"Cannot log 'x' at step 0 \(str '1,5'\)"):
            writer.add_scalar("x", "1,5", 0)
        assert logged() == []


@pytest.mark.parametrize(
    ("stamp", "cause"),
    [
        ((NAN,), "step"),
        (("x",), "step"),
        ((2**63,), "64 bits"),
        ((1, NAN), "walltime"),
        ((1, "x"), "walltime"),
    ],
)
def test_an_unusable_step_or_walltime_never_reaches_the_file(
    writer, tmp_path, logged, stamp, cause
):
    writer.add_scalar("x", 1.0, *stamp)
    writer.flush()
    assert cause in logged()[0]
    assert list(read_scalars(tmp_path)) == ["nonfinite/x/invalid"]
    assert all(math.isfinite(event.wall_time) for event in read_events(tmp_path))


def test_steps_are_read_as_torch_reads_them(writer):
    for step in [None, torch.tensor(1), 2.7, "7", np.int64(8)]:
        writer.add_scalar("x", 1.0, step)
    assert [step for step, _ in writer.history("x")] == [0, 1, 2, 7, 8]


@pytest.mark.parametrize("strict", [False, True])
def test_the_other_keys_of_add_scalars_go_through(tmp_path, strict):
    with SummaryWriter(tmp_path, strict=strict) as writer:
        values = {"none": None, "nan": NAN, "good": 1.0}
        if strict:
            with pytest.raises(ValueError, match="'a/b/none'"):
                writer.add_scalars("a/b", values, 3)
        else:
            writer.add_scalars("a/b", values, 3)
    assert read_scalars(tmp_path / "a_b_good") == {"a/b": [(3, 1)]}
    assert read_scalars(tmp_path) == {
        "nonfinite/a/b/none/invalid": [(3, 1)],
        "nonfinite/a/b/nan/nan": [(3, 1)],
    }


def test_a_tag_need_not_be_a_plain_string(writer):
    class Tag(str, enum.Enum):  # noqa: UP042
        LOSS = "loss"

    for tag in (Tag.LOSS, b"bytes", 7):
        writer.add_scalar(tag, 1.0)
    assert list(writer.counts()) == ["loss", "bytes", "7"]


def test_the_callers_tensor_is_neither_changed_nor_kept(writer):
    tensor = torch.tensor([NAN])
    writer.add_scalar("x", tensor)
    writer.add_histogram("h", tensor)
    assert tensor.isnan().all()
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None


def test_a_step_that_raises_anything_costs_only_its_value(writer):
    class Step:
        def __int__(self):
            raise UserWarning("warnings are errors here")

    writer.add_scalar("x", 1.0, Step())
    assert writer.counts()["x"].invalid == 1


def test_calls_inside_a_compiled_function_are_not_recompiled(writer):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def work(x, step):
        y = x * 2
        writer.add_scalar("x", y.sum(), step)
        writer.add_histogram("h", y, step)
        return y + 1

    for step in range(3):
        work(torch.ones(3), step)
    settled = len(graphs)
    for step in range(3, 12):
        work(torch.ones(3), step)
    assert len(graphs) == settled
    assert writer.history("x") == [(step, 6.0) for step in range(12)]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"nonfinite": "zero"}, ValueError),
        ({"watchdog": True}, TypeError),
        ({"history": 5}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"purge_step": "x"}, ValueError),
        ({"filename_suffix": "/../x"}, ValueError),
    ],
)
def test_a_wrong_argument_is_named_and_creates_nothing(tmp_path, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        SummaryWriter(tmp_path / "run", **arguments)
    assert not any(tmp_path.iterdir())
