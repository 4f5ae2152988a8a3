"""Bad elements in everything but scalars and histograms give a defined result, and are counted."""

import io
import math
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import summary as encoders

from support.events import read_histograms, read_scalars, read_texts, read_values
from trainhealth import Counts

NAN, INF = math.nan, math.inf

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def written(writer, tmp_path):
    def last_value(tag):
        writer.flush()
        return read_values(tmp_path)[tag][-1][1]

    return last_value


def picture(value):
    return Image.open(io.BytesIO(value.image.encoded_image_string))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_bad_pixel_is_black(writer, written, dtype):
    image = torch.tensor([[[NAN, 1, 1, 3e38]], [[1, INF, 1, 1]], [[1, 1, 1, 1]]], dtype=dtype)
    writer.add_image("one", image, 2)
    writer.add_images("many", image[None], 2)
    writer.add_video("clip", image[None, None], 2)
    for tag in ("one", "many", "clip"):
        assert np.array(picture(written(tag)).convert("L")).tolist() == [[0, 0, 255, 255]]
        assert writer.counts()[tag] == Counts(12, 1, 1, first_step=2, last_step=2)
    assert image[0, 0, 0].isnan()


def test_a_video_has_its_frames_and_rate(writer, written):
    frames = torch.tensor([0, 128, 255], dtype=torch.uint8).reshape(1, 3, 1, 1, 1)
    writer.add_video("clip", frames.expand(1, 3, 1, 4, 6), fps=10)
    gif = picture(written("clip"))
    assert (gif.n_frames, gif.size, gif.info["duration"]) == (3, (6, 4), 100)


@pytest.mark.parametrize(
    "expected",
    [[[1, 2]], [[1, 2, 3, 0]], [[1, 2], [3, 4]], [[1, 2, 3, 4], [5, 0, 0, 0]]],
    ids=str,
)
def test_clips_are_laid_out_on_torchs_grid(writer, written, expected):
    clips = torch.arange(1, np.max(expected) + 1, dtype=torch.uint8).reshape(-1, 1, 1, 1, 1)
    writer.add_video("clips", clips.expand(-1, 1, 1, 2, 3))
    pixels = np.asarray(picture(written("clips")).convert("L"))
    assert pixels.tolist() == np.kron(expected, np.ones((2, 3))).tolist()


def test_a_bad_box_is_dropped_with_its_label(writer, written):
    image, good = torch.zeros(3, 40, 40), [5.0, 5, 30, 30]
    writer.add_image_with_boxes("a", image, torch.tensor([[NAN, 0, 9, 9], good]), labels=["x", "y"])
    writer.add_image_with_boxes("b", image, torch.tensor([good]), labels=["y"])
    assert written("a").image == written("b").image
    assert writer.counts()["a"].nan == 1


def test_a_bad_sample_is_silent_and_the_others_are_still_clipped(writer, written, capsys):
    writer.add_audio("sound", torch.tensor([NAN, 2, -INF, 1], dtype=torch.float16))
    with wave.open(io.BytesIO(written("sound").audio.encoded_audio_string)) as file:
        assert np.frombuffer(file.readframes(4), "<i2").tolist() == [0, 32767, 0, 32767]
    assert capsys.readouterr().out == ""


def test_a_tensor_loses_its_bad_elements(writer, written, tmp_path):
    writer.add_tensor("some", torch.tensor([[1, NAN], [INF, 1e300]], dtype=torch.float64))
    writer.add_tensor("none", torch.tensor(NAN))
    writer.add_tensor("sparse", torch.eye(2).to_sparse())
    assert make_ndarray(written("some").tensor).tolist() == [1, 1e300]
    assert make_ndarray(written("sparse").tensor).tolist() == [[1, 0], [0, 1]]
    assert "none" not in read_values(tmp_path)
    assert writer.counts()["none"].nan == 1


def test_a_tensor_of_a_type_that_tensorboard_lacks_keeps_its_values(writer, written):
    writer.add_tensor("unsigned", np.array([1, 2**63], np.uint64))
    writer.add_tensor("long", np.array([1, 1e300, NAN], np.longdouble))
    assert make_ndarray(written("unsigned").tensor).tolist() == [1, 2**63]
    assert make_ndarray(written("long").tensor).tolist() == [1, 1e300]


def test_numpys_error_state_changes_nothing(writer):
    with np.errstate(all="raise"):
        writer.add_image("dark", np.full((3, 2, 2), 1e-200))
    assert writer.counts()["dark"] == Counts(12)


def test_a_bad_prediction_is_dropped_with_its_label(writer, written):
    writer.add_pr_curve(
        "a", [1, 0, 1, NAN, 0], [0.9, 0.2, NAN, 0.5, 0.4], weights=[1, 2, 1, 1, INF]
    )
    writer.add_pr_curve("b", [1, 0], [0.9, 0.2], weights=[1, 2])
    assert written("a").tensor == written("b").tensor
    assert writer.counts()["a"] == Counts(15, 2, 1, first_step=0, last_step=0)


def test_a_bad_threshold_adds_no_point_to_a_raw_curve(writer, written):
    counts = [[3, 2, 1]] * 4
    writer.add_pr_curve_raw("pr", *counts, [0.5, 0.7, NAN], [1, 0.6, 0], num_thresholds=3)
    assert make_ndarray(written("pr").tensor)[[0, 5]] == pytest.approx(
        np.array([[3, 2, 2], [1, 0.6, 0.6]])
    )


def test_a_bad_vertex_is_dropped_with_its_colour_and_faces(writer, written):
    vertices = torch.arange(24.0).reshape(2, 4, 3)
    vertices[0, 0, 1] = NAN
    colors = torch.arange(4.0).reshape(1, 4, 1).repeat(2, 1, 3)
    colors[1, 3, 0] = INF
    writer.add_mesh("m", vertices, colors, torch.tensor([[[0, 1, 2], [1, 2, 3]]] * 2))
    points, paint, faces = (
        make_ndarray(written(f"m_{part}").tensor) for part in ("VERTEX", "COLOR", "FACE")
    )
    assert points[:, :, 0].tolist() == [[3, 6, 9, 9], [12, 15, 18, 21]]
    assert paint[:, :, 1].tolist() == [[1, 2, 3, 3], [0, 1, 2, 0]]
    assert faces.tolist() == [[[0, 1, 2], [0, 0, 0]], [[0, 1, 2], [1, 2, 3]]]


def test_a_bad_point_is_dropped_with_its_label_and_image(writer, tmp_path):
    images = torch.tensor([1.0, 0.5, NAN]).reshape(3, 1, 1, 1)
    writer.add_embedding(torch.tensor([[1.0], [NAN], [3]]), ["a", "b", "c\nd"], images, 1, "e")
    folder = tmp_path / "00001/e"
    assert (folder / "tensors.tsv").read_text() == "1.0\n3.0\n"
    assert (folder / "metadata.tsv").read_text() == "a\nc\\nd\n"
    assert np.array(Image.open(folder / "sprite.png"))[0, :, 0].tolist() == [255, 0]
    assert writer.counts()["e"].nan == 2


def test_a_hyperparameter_is_a_finite_number_or_text(writer, tmp_path):
    hparams = {
        "nan": NAN,
        "inf": torch.tensor(-INF),
        "huge": 10**400,
        "list": [1, 2],
        "path": Path("a"),
        "numpy": np.int64(3),
        "tensor": torch.tensor(0.5, dtype=torch.bfloat16),
        "clip": 1.0,
    }
    writer.add_scalar("loss", NAN, 9)
    writer.add_hparams(hparams, {"acc": 0.5, "loss": NAN}, {"clip": [1.0, INF]}, "trial")
    writer.flush()
    ((_, start),) = read_values(tmp_path / "trial")["_hparams_/session_start_info"]
    saved = HParamsPluginData.FromString(start.metadata.plugin_data.content).session_start_info
    assert {
        key: value.string_value or value.number_value for key, value in saved.hparams.items()
    } == {
        "nan": "nan",
        "inf": "-inf",
        "huge": str(10**400),
        "list": "[1, 2]",
        "path": "a",
        "numpy": 3,
        "tensor": 0.5,
        "clip": "1.0",
    }
    assert read_scalars(tmp_path / "trial") == {"acc": [(0, 0.5)]}
    assert read_scalars(tmp_path) == {"nonfinite/loss/nan": [(9, 1), (9, 2)]}
    assert len(writer.history("loss")) == 1


def test_hyperparameters_can_go_to_the_run_itself(writer, tmp_path):
    writer.add_hparams({"lr": 1}, {"dot": 1}, run_name=".")
    writer.add_hparams({"lr": 1}, {"absolute": 1}, run_name=str(tmp_path))
    writer.flush()
    assert list(read_scalars(tmp_path)) == ["dot", "absolute"]


@pytest.mark.parametrize("value", [None, torch.ones(0), torch.ones(2, 3, 4, 5, 6, 7), 1j])
@pytest.mark.parametrize(
    "log",
    [
        lambda w, x: w.add_scalars("t", x),
        lambda w, x: w.add_image("t", x),
        lambda w, x: w.add_images("t", x),
        lambda w, x: w.add_image_with_boxes("t", x, x),
        lambda w, x: w.add_figure("t", x),
        lambda w, x: w.add_video("t", x),
        lambda w, x: w.add_audio("t", x),
        lambda w, x: w.add_text("t", x),
        lambda w, x: w.add_mesh("t", x),
        lambda w, x: w.add_embedding(x, tag="t"),
        lambda w, x: w.add_pr_curve("t", [1], x),
        lambda w, x: w.add_pr_curve_raw("t", *[[1]] * 5, x),
        lambda w, x: w.add_histogram_raw("t", 0, 1, 1, 1, 1, [1], x),
    ],
)
def test_every_method_refuses_what_it_cannot_use(writer, logged, log, value):
    log(writer, value)
    assert writer.counts() == {"t": Counts(1, invalid=1, first_step=0, last_step=0)}
    assert "Cannot log 't'" in logged()[0]


def test_the_file_writer_is_no_way_around_sanitizing(writer, tmp_path):
    raw = writer.file_writer
    raw.add_summary(encoders.scalar("x", NAN), 1)
    raw.add_summary(encoders.scalar("x", 2.0, new_style=True), 2)
    raw.add_event(Event(step=3, summary=encoders.histogram("h", np.array([1, INF]), [0, 1, 2])))
    raw.add_summary(encoders.text("t", "hello"), 4)
    raw.flush()
    assert read_scalars(tmp_path) == {
        "nonfinite/x/nan": [(1, 1)],
        "x": [(2, 2)],
        "nonfinite/h/posinf": [(3, 1)],
    }
    assert read_histograms(tmp_path)["h"][0][1].max == 2
    assert read_texts(tmp_path) == {"t/text_summary": [(4, "hello")]}


def test_audio_that_is_clipped_gives_one_warning(writer, logged):
    writer.add_audio("quiet", torch.tensor([1.0, -1.0]))
    for step in range(3):
        writer.add_audio("speech", torch.tensor([2000.0, -3000.0, 0.0]), step)
    assert logged() == ["The audio 'speech' reaches 3000, and is clipped to [-1, 1]."]
