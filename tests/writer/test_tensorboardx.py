"""A program written for tensorboardX changes only its import."""

import io
import json
import math
import sys
import threading

import numpy as np
import pytest
import tensorboardX
from PIL import Image
from tensorboard.compat.proto.graph_pb2 import GraphDef

from support.events import read_events, read_scalars, read_values
from trainhealth import SummaryWriter, load_json
from trainhealth._writer import encoder


def test_a_subclass_may_assign_logdir(tmp_path):
    class Mine(SummaryWriter):
        def __init__(self, logdir):
            self.logdir = logdir
            super().__init__(logdir)

    with Mine(tmp_path) as writer:
        assert writer.logdir == writer.log_dir == tmp_path


def program(kind, directory):
    image = np.linspace(0, 1, 48).reshape(4, 4, 3)
    with kind(logdir=directory, comet_config={"disabled": True}) as writer:
        writer.add_scalar("a", 1.0, 1, 5.0, display_name="A", summary_description="about a")
        writer.add_scalar("b", [2.0], 2, 5.0, "B", "about b")
        with writer.use_metadata(global_step=7, walltime=6.0):
            writer.add_scalar("c", 3.0)
            writer.add_scalar("c", 4.0, 8)
            writer.add_images("images", [image, image], dataformats="HWC")
            writer.add_image_with_boxes("boxes", image, np.ones((1, 4)), None, None, "HWC", ["x"])
        writer.add_scalar("d", 5.0, walltime=7.0)
        events = writer.logdir
        writer.add_scalars("e/f", {"g": 1.0, "h": 2.0}, 3, 8.0)
        writer.add_hparams({"lr": 0.1}, {"acc": 0.5}, "first", 4)
        writer.add_hparams({"lr": 0.1}, {"acc": 0.6}, name="second")
        writer.export_scalars_to_json(f"{directory}/all.json")
    return (
        [
            (e.step, e.wall_time, v.tag, v.simple_value, v.metadata, v.image.width)
            for e in read_events(events)
            for v in e.summary.value
        ],
        {
            key.removeprefix(directory): rows
            for key, rows in load_json(f"{directory}/all.json").items()
        },
        [read_scalars(f"{directory}/{name}") for name in ("first", "second")],
    )


def test_the_same_program_gives_the_same_results(tmp_path):
    theirs = program(tensorboardX.SummaryWriter, str(tmp_path / "theirs"))
    assert program(SummaryWriter, str(tmp_path / "ours")) == theirs


def test_a_batch_of_rgba_images_has_the_same_pixels(tmp_path):
    batch = np.random.default_rng(0).integers(0, 256, (9, 4, 2, 3), np.uint8)

    def pixels(kind, directory):
        with kind(directory) as writer:
            writer.add_images("a", batch)
            writer.add_images("a", list(batch.transpose(0, 2, 3, 1)), dataformats="HWC")
        files = (
            io.BytesIO(value.image.encoded_image_string) for _, value in read_values(directory)["a"]
        )
        return [np.asarray(Image.open(file)).tolist() for file in files]

    theirs = pixels(tensorboardX.SummaryWriter, str(tmp_path / "theirs"))
    assert np.shape(theirs) == (2, 4, 24, 4)
    assert pixels(SummaryWriter, str(tmp_path / "ours")) == theirs


def test_every_argument_of_the_constructor_may_be_positional(tmp_path):
    arguments = (None, "", None, 10, 120, "", False, tmp_path, {"disabled": True})
    with SummaryWriter(*arguments) as writer:
        assert (writer.logdir, writer.write_to_disk) == (tmp_path, False)


def test_scalar_dict_holds_what_the_export_will(writer, tmp_path):
    for step in range(2):
        writer.add_scalars("a", {"b": 3.0}, step, 5.0)
        assert writer.scalar_dict == {f"{tmp_path}/a/b": [[5.0, at, 3.0] for at in range(step + 1)]}
    writer.add_scalars("a", {"b": 3.0})
    writer.scalar_dict = {}
    writer.add_scalars("a", {"c": 4.0}, 2, 5.0)
    writer.export_scalars_to_json(tmp_path / "all.json")
    assert load_json(tmp_path / "all.json") == {f"{tmp_path}/a/c": [[5.0, 2, 4.0]]}


def test_use_metadata_belongs_to_its_thread_and_its_writer(writer, tmp_path):
    inside = threading.Barrier(2, timeout=30)

    def log(tag, step):
        with writer.use_metadata(global_step=step):
            inside.wait()
            writer.add_scalar(tag, 1.0)
            inside.wait()

    other = threading.Thread(target=log, args=("b", 20))
    other.start()
    log("a", 10)
    other.join()
    with SummaryWriter(write_to_disk=False).use_metadata(global_step=30):
        writer.add_scalar("c", 1.0)
    writer.flush()
    assert read_scalars(tmp_path) == {"a": [(10, 1.0)], "b": [(20, 1.0)], "c": [(0, 1.0)]}


def test_a_bad_default_wall_time_makes_each_of_several_scalars_invalid(writer):
    with writer.use_metadata(walltime=math.nan):
        writer.add_scalars("a", {"b": 1.0, "c": 2.0}, 1)
    assert [writer.counts()[tag].invalid for tag in ("a/b", "a/c")] == [1, 1]


def test_the_export_is_strict_json_and_starts_afresh(writer, tmp_path):
    path = tmp_path / "all.json"
    writer.add_scalars("a", {"b": math.inf}, 1, 2.0)
    with pytest.raises(IsADirectoryError):
        writer.export_scalars_to_json(tmp_path)
    writer.export_scalars_to_json(path)
    assert json.loads(path.read_text()) == {f"{tmp_path}/a/b": [[2.0, 1, "Infinity"]]}
    writer.export_scalars_to_json(path)
    assert json.loads(path.read_text()) == {}


def test_an_export_that_is_past_its_limit_says_so(tmp_path, monkeypatch, logged):
    monkeypatch.setattr(encoder, "MAX_POINTS", 2)
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalars("a", {"b": 1, "c": 2, "d": 3})
        writer.export_scalars_to_json(tmp_path / "all.json")
    assert len(load_json(tmp_path / "all.json")) == 2
    assert "lacks the last 1 points" in logged()[0]


def test_without_write_to_disk_values_are_only_counted(tmp_path):
    with SummaryWriter(tmp_path / "run", write_to_disk=False, purge_step=1) as writer:
        writer.add_scalars("a", {"b": math.nan})
        writer.add_embedding(np.ones((2, 2)))
        writer.add_hparams({"lr": 1}, {"acc": 1})
    assert writer.counts()["a/b"].nan == 1
    assert not any(tmp_path.iterdir())


def test_an_openvino_graph_is_written(writer, tmp_path):
    layers = '<layer id="0" name="in" type="Input"/><layer id="1" name="out" type="ReLU"/>'
    edges = '<edge from-layer="0" to-layer="1"/>'
    (tmp_path / "m.xml").write_text(f"<net><layers>{layers}</layers><edges>{edges}</edges></net>")
    writer.add_openvino_graph(tmp_path / "m.xml")
    writer.flush()
    (node,) = GraphDef.FromString(read_events(tmp_path)[-1].graph_def).node
    assert (node.name, node.input) == ("out", ["in"])


def test_what_is_not_supported_is_refused_by_name(writer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.openvino_graph", None)
    with pytest.raises(NotImplementedError, match="Comet"):
        SummaryWriter(tmp_path, comet_config={"disabled": False})
    with pytest.raises(NotImplementedError, match="OpenVINO"):
        writer.add_openvino_graph("model.xml")
