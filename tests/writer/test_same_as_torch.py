"""On healthy input, the events are those of torch's own writer."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils import tensorboard

from support.events import read_events, read_histograms
from trainhealth import SummaryWriter

PUBLIC = [name for name in vars(tensorboard.SummaryWriter) if not name.startswith("_")]
EDGES = np.array(SummaryWriter.default_bins)
REAL_DTYPES = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes()

tags = st.text(min_size=1, max_size=200)
steps = st.none() | st.integers(-(2**63), 2**63 - 1) | st.integers(0, 3_000_000)
walltimes = st.floats(0, 4e9)


@pytest.fixture
def both(tmp_path):
    """Runs a function with torch's writer and with ours, and returns the two directories."""
    serial = itertools.count()

    def run(log):
        directories = [tmp_path / str(next(serial)) for _ in range(2)]
        for kind, path in zip((tensorboard.SummaryWriter, SummaryWriter), directories, strict=True):
            with kind(str(path)) as writer:
                log(writer)
        return directories

    return run


def runs(root, *, timed=True):
    """The events after the header, by run."""
    found = {
        path.parent.relative_to(root): read_events(path.parent)[1:]
        for path in root.rglob("*tfevents*")
    }
    for event in itertools.chain(*found.values()):
        event.wall_time = event.wall_time if timed else 0
    return found


def assert_same_histogram(theirs, ours):
    ((step, expected),), ((our_step, actual),) = (read_histograms(d)["h"] for d in (theirs, ours))
    assert (our_step, actual.min, actual.max, actual.num) == (
        step,
        expected.min,
        expected.max,
        expected.num,
    )
    assert list(actual.bucket_limit) == list(expected.bucket_limit)
    assert list(actual.bucket) == list(expected.bucket)
    rounding = 1e-12 * math.sqrt(expected.sum_squares * expected.num) + 1e-150
    assert actual.sum == pytest.approx(expected.sum, abs=rounding)
    assert actual.sum_squares == pytest.approx(expected.sum_squares, rel=1e-12)


@pytest.mark.parametrize("name", ["__init__", *PUBLIC])
def test_each_method_has_torchs_signature_and_adds_only_keywords(name):
    theirs, ours = (
        list(inspect.signature(getattr(kind, name)).parameters.values())
        for kind in (tensorboard.SummaryWriter, SummaryWriter)
    )
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in ours[len(theirs) :])


def test_every_public_method_and_property_of_ours_has_a_docstring():
    members = inspect.getmembers(SummaryWriter, lambda x: callable(x) or isinstance(x, property))
    inherited = list(vars(tensorboard.SummaryWriter).values())
    ours = {name: member for name, member in members if name[0] != "_" and member not in inherited}
    assert {"add_scalar", "events_lost"} <= ours.keys()
    assert [name for name, member in ours.items() if not member.__doc__] == []


def test_it_is_a_torch_writer_with_the_same_attributes(tmp_path):
    with tensorboard.SummaryWriter(str(tmp_path)) as theirs, SummaryWriter(str(tmp_path)) as ours:
        assert isinstance(ours, tensorboard.SummaryWriter)
        assert ours.get_logdir() == ours.file_writer.get_logdir() == theirs.get_logdir()
        for name in vars(theirs).keys() - {"file_writer", "all_writers"}:
            assert getattr(ours, name) == getattr(theirs, name)


def test_the_default_directory_is_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(comment="_lr", filename_suffix=".x") as writer:
        assert len(list(tmp_path.glob("runs/*_lr/events.out.tfevents.*.x"))) == 1
        assert writer.log_dir.startswith("runs")


@given(
    st.lists(
        st.tuples(
            tags,
            st.floats(-3.4e38, 3.4e38) | st.integers(-(2**63), 2**63 - 1) | st.booleans(),
            st.sampled_from([lambda x: x, np.array, torch.tensor, lambda x: np.full((1, 1), x)]),
            st.tuples(steps, walltimes, st.booleans(), st.booleans()),
        ),
        max_size=20,
    )
)
def test_scalars(both, calls):
    def log(writer):
        for tag, value, wrap, rest in calls:
            writer.add_scalar(tag, wrap(value), *rest)

    theirs, ours = both(log)
    assert runs(ours) == runs(theirs)


@given(
    st.from_regex(r"[a-z]{1,5}(/[a-z]{1,5})?", fullmatch=True),
    st.dictionaries(
        st.from_regex(r"\w{1,5}(/[a-z]{1,5})?", fullmatch=True), st.floats(-9, 9), max_size=3
    ),
    steps,
)
def test_groups_of_scalars(both, main_tag, values, step):
    theirs, ours = both(lambda writer: writer.add_scalars(main_tag, values, step, 1.5))
    assert runs(ours) == runs(theirs)


@st.composite
def healthy_arrays(draw):
    dtype = draw(REAL_DTYPES)
    limit = min(2.0**60, float(np.finfo(dtype).max)) if dtype.kind == "f" else None
    elements = {"min_value": -limit, "max_value": limit} if limit else None
    return draw(
        arrays.arrays(dtype, arrays.array_shapes(min_dims=0, max_side=6), elements=elements)
    )


@given(healthy_arrays(), steps, st.none() | st.integers(1, 2000))
def test_histograms(both, values, step, max_bins):
    directories = both(lambda writer: writer.add_histogram("h", values, step, max_bins=max_bins))
    assert_same_histogram(*directories)


@given(
    st.integers(0, 2**32 - 1),
    st.integers(1, 40) | st.sampled_from(["auto", "fd", "sqrt", [-1, 0, 0.5, 1], np.arange(-9, 9)]),
    st.none() | st.integers(1, 20),
)
def test_histograms_with_other_bins(both, seed, bins, max_bins):
    values = np.random.default_rng(seed).normal(size=100).astype(np.float32)
    assert_same_histogram(*both(lambda w: w.add_histogram("h", values, 1, bins, max_bins=max_bins)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("where", ["host", "device"])
def test_the_floats_around_every_edge_fall_as_in_torch(both, request, where, dtype):
    if where == "device":
        request.getfixturevalue("device")
    near = EDGES[np.abs(EDGES) < 0.9 * float(np.finfo(dtype).max)].astype(dtype)
    values = np.concatenate(
        [near, -near, *(np.nextafter(near, dtype(end)) for end in (-np.inf, np.inf))]
    )
    values = torch.from_numpy(values[np.abs(values.astype(np.float64)) <= EDGES[-1]])
    assert_same_histogram(*both(lambda writer: writer.add_histogram("h", values, 1)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32])
def test_large_strided_histograms(both, dtype):
    generator = torch.Generator().manual_seed(0)
    values = (
        (torch.randn(2, 700, 300, generator=generator) * 50).to(dtype).permute(2, 0, 1)[:, :, ::2]
    )
    assert_same_histogram(*both(lambda writer: writer.add_histogram("h", values, 1)))


@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 3]), steps)
def test_media_and_tables(both, seed, channels, step):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(5, channels, 6, 8, generator=generator) * 1.4 - 0.2
    scores = torch.rand(30, generator=generator)
    labels, rows = scores.roll(1) > 0.5, [scores.numpy()[:5] + row for row in range(6)]
    vertices, faces = scores.reshape(2, 5, 3), torch.tensor([[[0, 1, 2]], [[2, 3, 4]]])

    def log(writer):
        writer.add_image("image", images[0], step)
        writer.add_image("bytes", (images[0] * 99).byte().permute(1, 2, 0), step, dataformats="HWC")
        writer.add_image("grey", images[0, 0].double().numpy(), step, dataformats="HW")
        writer.add_images("images", images, step)
        writer.add_image_with_boxes(
            "boxes", images[0], scores[:8].reshape(2, 4) * 6, step, labels=["a", "b"]
        )
        writer.add_audio("audio", scores[None] * 2 - 1, step, 8000)
        writer.add_text("text", f"**{seed}** é", step)
        for index, tensor in enumerate([images, images.half(), labels, faces, scores.cfloat()]):
            writer.add_tensor(f"tensor{index}", tensor, step)
        writer.add_pr_curve("pr", labels, scores, step, 11)
        writer.add_pr_curve("weighted", labels, scores, step, weights=scores.numpy())
        writer.add_pr_curve_raw("raw", *rows, step, 5)
        writer.add_mesh("mesh", vertices, (vertices * 255).int(), faces, {"camera": {}}, step)
        writer.add_histogram_raw("h", 0, 2, 3, 2.5, 4.25, [1, 2], [1, 2], step)

    theirs, ours = both(log)
    assert runs(ours, timed=False) == runs(theirs, timed=False)


def test_figures_graphs_and_layouts(both):
    from matplotlib.figure import Figure

    figure = Figure((1, 1))
    figure.subplots().plot([1, 3, 2])
    model = torch.nn.Linear(2, 2)

    def log(writer):
        writer.add_figure("figure", figure, 1, close=False)
        writer.add_figure("figures", [figure, figure], 1, close=False)
        writer.add_graph(model, torch.ones(2))
        writer.add_custom_scalars({"a": {"b": ["Multiline", ["x", "y"]]}})
        writer.add_custom_scalars_multilinechart(["x", "y"])
        writer.add_custom_scalars_marginchart(["x", "y", "z"])

    theirs, ours = (next(iter(runs(path, timed=False).values())) for path in both(log))
    assert [event.WhichOneof("what") for event in ours] == [e.WhichOneof("what") for e in theirs]
    assert [event.summary for event in ours] == [event.summary for event in theirs]
    assert any(b"Linear" in event.graph_def for event in ours)


def test_hyperparameters(both):
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    hparams = {"lr": 0.1, "layers": 3, "name": "a", "flag": True, "none": None, "t": torch.ones(1)}
    domains = {"name": ["a", "b"], "layers": [3, 4]}

    def contents(root):
        return [
            (
                event.step,
                value.tag,
                value.simple_value,
                HParamsPluginData.FromString(value.metadata.plugin_data.content),
            )
            for event in read_events(root / "trial")
            for value in event.summary.value
        ]

    theirs, ours = both(lambda w: w.add_hparams(hparams, {"acc": 0.5}, domains, "trial", 7))
    assert contents(ours) == contents(theirs) != []


def test_embeddings(both):
    points, images = torch.rand(4, 3), torch.rand(4, 3, 5, 5)

    def log(writer):
        writer.add_embedding(points, ["a", "b", "c", "d"], images, 3, "a/b")
        writer.add_embedding(points.numpy(), [[1, "x"]] * 4, metadata_header=["n", "s"])

    theirs, ours = (
        {p.relative_to(root): p.read_bytes() for p in root.rglob("*.*") if "tfevents" not in p.name}
        for root in both(log)
    )
    assert ours == theirs
    assert len(ours) == 6
