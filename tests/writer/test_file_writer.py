"""What programs do with `file_writer` and `all_writers`, in subclasses and from outside."""

import math
import pickle
import threading
import weakref

import pytest
import tensorboardX
import torch
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import scalar

from support.events import event_files, read_events, read_scalars, read_values
from trainhealth import SummaryWriter

SANITIZED = {"x": [(0, 1.0)], "nonfinite/x/nan": [(1, 1.0)]}


def log(writer):
    writer.add_scalar("x", 1.0, 0)
    writer.add_scalar("x", math.nan, 1)


def test_tensorboardxs_protos_are_taken_and_sanitized(writer, tmp_path):
    for summary in tensorboardX.summary.hparams({"lr": 0.1}, {"x": 1.0}):  # as Ray Tune does
        writer.file_writer.add_summary(summary)
    writer.file_writer.add_summary(tensorboardX.summary.scalar("x", 1.0), 0)
    bad = tensorboardX.proto.event_pb2.Event(summary=tensorboardX.summary.scalar("x", math.nan))
    writer.file_writer.add_event(bad, 1)
    writer.flush()
    assert read_scalars(tmp_path) == SANITIZED
    assert "_hparams_/session_start_info" in read_values(tmp_path)
    with pytest.raises(TypeError, match="type Summary, got Event"):
        writer.file_writer.add_summary(bad)


def test_the_event_writer_keeps_an_events_stamp_and_names_its_file(writer, tmp_path):
    events = writer.file_writer.event_writer
    for step, value in enumerate([1.0, math.nan]):
        events.add_event(Event(wall_time=5.0, step=step, summary=scalar("x", value)))
    events.flush()
    assert read_scalars(events.get_logdir()) == SANITIZED
    assert read_events(tmp_path)[-1].wall_time == 5.0
    assert (
        [events._file_name] == [events._ev_writer._file_name] == [*map(str, event_files(tmp_path))]
    )


class Redirected(SummaryWriter):
    def __init__(self, directory):
        super().__init__(directory)
        self.file_writer = FileWriter(f"{directory}/elsewhere")


class Overriding(SummaryWriter):
    def _get_file_writer(self):
        if self.file_writer is None:
            self.file_writer = FileWriter(f"{self.log_dir}/elsewhere")
            self.all_writers = {"main": self.file_writer}
        return self.file_writer


class WithoutSuper(Overriding):
    def __init__(self, directory):
        self.log_dir = directory
        self.file_writer = self.all_writers = None
        self._get_file_writer()


@pytest.mark.parametrize("kind", [Redirected, Overriding, WithoutSuper])
def test_an_assigned_file_writer_gets_the_sanitized_events_instead(kind, tmp_path):
    with kind(tmp_path) as writer:
        assert type(writer.file_writer) is FileWriter
        log(writer)
        assert pickle.loads(pickle.dumps(writer)).counts()["x"].nan == 1
    assert read_scalars(tmp_path / "elsewhere") == SANITIZED
    assert read_scalars(tmp_path) == {}


def test_an_assigned_file_writer_may_wrap_the_writers_own(writer, tmp_path):
    own, steps = writer.file_writer, []

    class Wrapper:
        flush, close = own.flush, own.close

        def add_summary(self, summary, step, walltime):
            steps.append(step)
            own.add_summary(summary, step, walltime)

    writer.file_writer = Wrapper()
    log(writer)
    writer.close()
    assert steps == [0, 1]
    assert read_scalars(tmp_path) == SANITIZED
    assert writer.counts()["x"].total == 2


def test_a_subclass_may_keep_all_writers_as_torch_does(tmp_path):
    class Mine(SummaryWriter):
        def add_aside(self, value):
            self._get_file_writer()
            if "aside" not in self.all_writers:
                self.all_writers["aside"] = FileWriter(tmp_path / "aside")
            self.all_writers["aside"].add_summary(scalar("y", value))

        def close(self):
            for file_writer in self.all_writers.values():
                file_writer.close()
            self.file_writer = self.all_writers = None

    writer = Mine(tmp_path)
    log(writer)
    for value in (1.0, 2.0):
        writer.add_aside(value)
    writer.close()
    assert writer.file_writer is None
    assert read_scalars(tmp_path) == SANITIZED
    assert len(event_files(tmp_path / "aside")) == 1

    writer.add_aside(3.0)
    SummaryWriter.close(writer)
    assert read_scalars(tmp_path / "aside") == {"y": [(0, 1.0), (0, 2.0), (0, 3.0)]}


def test_all_writers_does_not_keep_a_writer_alive(tmp_path):
    writer = SummaryWriter(tmp_path)
    assert list(writer.all_writers) == [str(tmp_path)]
    gone = weakref.ref(writer)
    del writer
    assert gone() is None


def test_a_figure_goes_through_a_subclasss_add_image(tmp_path):
    class Prefixing(SummaryWriter):
        def add_image(self, tag, *args, **kwargs):
            super().add_image(f"train/{tag}", *args, **kwargs)

    with Prefixing(tmp_path) as writer:
        writer.add_figure("plot", Figure((1, 1)), 3)
    assert [step for step, _ in read_values(tmp_path)["train/plot"]] == [3]


@pytest.mark.parametrize(
    "flush", [lambda writer: writer.flush(), lambda writer: writer.file_writer.flush()]
)
@pytest.mark.parametrize("has_arrived", [False, True])
def test_an_assigned_file_writer_makes_nothing_wait_for_the_gpu(
    tmp_path, device, flush, has_arrived
):
    with Redirected(tmp_path) as writer:
        for step, value in enumerate([1.0, math.nan]):
            writer.add_scalar("x", torch.tensor(value), step)
        assert device.waits == 0
        if has_arrived:
            device.run()
            writer._recorder._poll()
        flush(writer)
        assert read_scalars(tmp_path / "elsewhere") == SANITIZED


class DroppingItsLock(SummaryWriter):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class DeletingItsLock(SummaryWriter):
    def __getstate__(self):
        state = super().__getstate__().copy()
        del state["lock"]
        return state

    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("kind", [DroppingItsLock, DeletingItsLock])
def test_a_subclass_may_pickle_its_own_way(kind, tmp_path):
    with kind(tmp_path) as writer:
        writer.lock, writer.note = threading.Lock(), "kept"
        assert writer.all_writers
        writer.add_scalar("x", 1.0, 0)
    with pickle.loads(pickle.dumps(writer)) as copy:
        copy.add_scalar("x", math.nan, 1)
        assert (copy.note, copy.counts()["x"].total) == ("kept", 2)
    assert read_scalars(tmp_path) == SANITIZED


def test_a_subclass_keeps_its_own_helpers_and_its_own_scalar_dict(tmp_path):
    class Batching(SummaryWriter):
        def _flush(self):
            self.add_scalars("a", self.scalar_dict, 0)

        def _close(self):
            self._flush()
            self.flush()
            self.close()

    writer = Batching(tmp_path)
    writer.scalar_dict = {"b": 1.0}
    writer._close()
    assert writer.scalar_dict == {"b": 1.0}
    assert read_scalars(tmp_path / "a_b") == {"a": [(0, 1.0)]}
