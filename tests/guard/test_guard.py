"""Stepping and skipping, the watchdog, and what an investigation costs and leaves behind."""

import copy
import threading
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.modules import module as hooks
from torch.utils.data import DataLoader, Dataset

from support.culprits import (
    NAN,
    Net,
    Run,
    assert_identical,
    mse,
    random_state,
    shuffled,
    snapshot,
    table,
)
from support.events import read_scalars, read_texts
from trainhealth import Guard, NonFiniteLossError, SummaryWriter, Watchdog

GOOD, BAD = table(8)[:], table(8, bad=[2])[:]


def test_a_healthy_step_has_no_hooks_and_calls_loss_fn_once():
    def loss(model, batch):
        assert not hooks._global_forward_hooks
        assert not hooks._global_forward_pre_hooks
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        assert not torch._C._len_torch_dispatch_stack()
        assert not run.optimizer._optimizer_step_pre_hooks
        assert "step" not in vars(run.optimizer)
        return mse(model, batch)

    run = Run(loss=lambda model, batch: (loss if is_healthy else mse)(model, batch))
    is_healthy = False
    run.step(BAD)
    is_healthy, run.calls = True, 0
    assert run.epoch(shuffled(table())) == [True] * 4
    assert run.calls == 4


class Counting(Net):
    """Has state that is no buffer: a counter and a generator."""

    def __init__(self):
        super().__init__()
        self.passes, self.generator = 0, torch.Generator()

    def forward(self, x):
        self.passes += 1
        return super().forward(x + torch.rand((), generator=self.generator))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_skipped_step_and_its_investigation_leave_everything_as_it_was(workers):
    run = Run(Counting())
    model = run.model
    for batch in run.guard.track(DataLoader(table(16, bad=[12]), 8, num_workers=workers)):
        run.optimizer.zero_grad()
        before = snapshot(model, run.optimizer)
        run.guard.loss(batch).backward()
        gradients = copy.deepcopy([p.grad for p in model.parameters()])
        others = random_state(), model.passes, model.generator.get_state().tolist()
        stepped = run.guard.step()
    assert not stepped
    assert run.finding.samples == (12,)
    assert_identical(snapshot(model, run.optimizer), before)
    assert_identical([p.grad for p in model.parameters()], gradients)
    assert (random_state(), model.passes, model.generator.get_state().tolist()) == others


@pytest.mark.parametrize("size", [32, 800])
def test_one_bad_batch_undoes_the_whole_accumulation_and_is_the_one_investigated(size):
    run = Run()
    before = snapshot(run.model)
    for batch in run.guard.track(DataLoader(table(size, bad=[17]), 8)):
        run.guard.loss(batch).backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    assert not run.guard.step()
    assert_identical(snapshot(run.model), before)
    assert run.finding.samples == (17,)


def distance(model, batch):
    """Its gradient is NaN for a sample that has a 0, and its value is finite."""
    return (model(batch[0]) * batch[0][:, 1:2]).square().sqrt().mean()


def test_a_bad_gradient_is_traced_to_its_batch_within_an_accumulation():
    run = Run(nn.Linear(4, 1), distance)
    for batch in run.guard.track(DataLoader(table(bad=[9], value=0), 8)):
        run.guard.loss(batch).backward()
    assert not run.guard.step()
    assert run.finding.samples == (9,)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model_gets_its_buffers_back_and_its_sample_named():
    run = Run(torch.jit.script(nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1))))
    before = snapshot(run.model)
    assert run.epoch(DataLoader(table(8, bad=[2]), 8)) == [False]
    assert run.finding.samples == (2,)
    assert_identical(snapshot(run.model), before)


def test_huge_finite_gradients_and_sparse_ones_are_stepped():
    model = nn.Embedding(8, 4, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-38)
    model.weight.data.zero_()
    run = Run(model, lambda model, factor: model(torch.arange(8)).sum() * factor, optimizer)
    assert run.step(1e38)
    assert not run.step(NAN)


def test_an_evaluation_between_steps_does_not_poison_the_next_step():
    run = Run()
    run.model.eval()
    with torch.no_grad():
        assert run.guard.loss(BAD).isnan()
    assert run.step(GOOD)


# GradScaler.


def scaled_steps(run, scaler, batches):
    for batch in batches:
        scaler.scale(run.guard.loss(batch)).backward()
        yield run.guard.step()
        run.optimizer.zero_grad()


def test_a_scalers_early_overflows_do_not_count_against_the_patience():
    def half(model, batch):
        with torch.autocast("cpu", torch.float16):
            return mse(model, batch)

    scaler = GradScaler("cpu", init_scale=2.0**24)
    run = Run(loss=half, scaler=scaler, watchdog=Watchdog(patience=2))
    assert list(scaled_steps(run, scaler, [GOOD] * 16)).index(True) > 5
    assert not run.guard.findings


def test_a_scaler_that_collapses_stops_the_run():
    scaler = GradScaler("cpu")
    run = Run(Net(middle=lambda x: x + (x - x).sqrt()), scaler=scaler, watchdog=Watchdog(3))
    with pytest.raises(NonFiniteLossError) as raised:
        list(scaled_steps(run, scaler, run.guard.track(shuffled(table(400)))))
    assert raised.value.step == 16 + 2
    assert "'middle' (SqrtBackward0)" in raised.value.__notes__[0]


def test_an_overflow_that_no_scale_above_one_avoids_is_traced_and_the_scale_is_given():
    scaler = GradScaler("cpu", init_scale=2.0)
    run = Run(nn.Linear(4, 1), lambda model, it: model(it[0]).float().sum() * 1e5, scaler=scaler)
    for batch in run.guard.track(DataLoader(table(16), 8)):
        with torch.autocast("cpu", torch.float16):
            scaler.scale(run.guard.loss(batch)).backward()
        assert not run.guard.step()
        run.optimizer.zero_grad()
    assert (run.finding.verdict, run.finding.op) == ("model", "ToCopyBackward0")
    assert "scale is down to 1" in str(run.finding)


@pytest.mark.parametrize("value", [0, NAN])
def test_under_a_scaler_a_bad_sample_is_named_and_does_not_lower_the_scale(value):
    scaler = GradScaler("cpu", init_scale=256.0)
    run = Run(nn.Linear(4, 1), distance, scaler=scaler)
    loader = run.guard.track(DataLoader(table(bad=[9], value=value), 8))
    assert list(scaled_steps(run, scaler, loader)) == [True, False, True, True]
    assert run.finding.samples == (9,)
    assert scaler.get_scale() == 256


# The watchdog and the writer.


def kill(run):
    run.model.hidden.weight.data[0, 0] = NAN
    return run


def test_endless_bad_data_stops_the_run_with_the_diagnosis_attached():
    run = Run(watchdog=Watchdog(patience=1), start_step=100)
    with pytest.raises(NonFiniteLossError) as raised:
        run.epoch(DataLoader(table(200, bad=[0, 8, *range(24, 200, 8)]), 8))
    assert (raised.value.first_step, raised.value.step) == (103, 122)
    assert "Sample 24 causes it" in raised.value.__notes__[0]


@pytest.mark.parametrize("owners", ["guard", "writer", "guard and writer", "guard, with a sink"])
@pytest.mark.parametrize("tag", ["loss", "train/loss"])
def test_a_step_counts_once_and_a_finding_is_written_once(tmp_path, owners, tag):
    alerts = []
    watchdog = Watchdog(4, alerts=[alerts.append])
    writer = SummaryWriter(tmp_path, watchdog=watchdog if "writer" in owners else None)
    if "sink" in owners:
        watchdog = Watchdog(4, alerts=[alerts.append, writer.add_alert])
    run = Run(writer=writer, watchdog=watchdog if "guard" in owners else None)

    def step(number, batch):
        loss = run.guard.loss(batch)
        loss.backward()
        run.guard.step()
        run.optimizer.zero_grad()
        writer.add_scalar(tag, loss, number)

    for number in range(4):
        step(number, GOOD)
        kill(run)
    with pytest.raises(NonFiniteLossError):
        step(4, GOOD)
    texts = read_texts(tmp_path)
    assert len(texts["alerts/stopped/text_summary"]) == 1
    findings = [alert for alert in alerts if alert.kind == "finding"]
    assert [alert.step for alert in findings] == [
        step for step, _ in texts["alerts/finding/text_summary"]
    ]
    assert str(run.guard.findings[0]) in findings[0].message
    writer.close()


def test_replays_mute_their_own_thread_through_any_method_and_no_other_thread(tmp_path):
    def loss(model, batch):
        value = mse(model, batch)
        add_scalar("loss", value, 0)
        update(value, tag="part")
        other = threading.Thread(target=add_scalar, args=("memory", 1.0, run.calls))
        other.start()
        other.join()
        return value

    watchdog = Watchdog(2)
    with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
        add_scalar, update = writer.add_scalar, watchdog.update
        run = Run(loss=loss, writer=writer)
        run.epoch(shuffled(table(bad=[5])))
        assert writer.counts()["loss"].total == 4
        assert writer.counts()["memory"].total == run.calls > 4
    assert run.finding.samples == (5,)
    assert len(read_scalars(tmp_path)["loss"]) == 3


def test_of_two_guards_on_one_writer_the_one_that_keeps_failing_stops_the_run(tmp_path):
    def train():
        for _ in range(10):
            healthy.step(GOOD)
            failing.step(GOOD)

    with SummaryWriter(tmp_path, watchdog=Watchdog(3)) as writer:
        healthy, failing = Run(writer=writer), kill(Run(writer=writer))
        with pytest.raises(NonFiniteLossError) as raised:
            train()
    assert (raised.value.tag, raised.value.step) == ("guard/loss_2", 2)
    assert raised.value.findings == failing.guard.findings[:1]


@pytest.mark.parametrize("patience", [1, 3])
@pytest.mark.parametrize("in_loss_fn", [False, True])
def test_a_loop_that_logs_its_loss_before_the_step_is_stopped_with_the_findings(
    tmp_path, patience, in_loss_fn
):
    def log(loss, now=True):
        if now:
            writer.add_scalar("train/loss", loss)
        return loss

    def train():
        for step, batch in enumerate(run.guard.track(DataLoader(table(64, bad=[9]), 8))):
            if step == 4:
                kill(run)
            log(run.guard.loss(batch), not in_loss_fn).backward()
            run.guard.step()
            run.optimizer.zero_grad()

    with SummaryWriter(tmp_path, watchdog=Watchdog(patience)) as writer:
        run = Run(loss=lambda model, batch: log(mse(model, batch), in_loss_fn), writer=writer)
        with pytest.raises(NonFiniteLossError) as raised:
            train()
    error = raised.value
    assert [(finding.step, finding.verdict) for finding in error.findings] == [(4, "weights")]
    assert error.__notes__ == [str(error.findings[0])]
    assert "trainhealth.Guard" not in str(error)
    assert run.model.rest[0].running_mean.isfinite().all()


def test_a_cause_that_recurs_is_announced_once(logged):
    run = Run()
    for _ in range(3):
        run.epoch(shuffled(table(bad=[5])))
    assert len(run.guard.findings) == 3
    assert len(logged()) == 1


def test_endless_failures_cost_bounded_replays_files_and_log_lines(tmp_path, logged):
    with SummaryWriter(tmp_path) as writer:
        run = Run(nn.Linear(4, 1), writer=writer)
        steps = run.epoch(DataLoader(table(600, bad=range(0, 600, 2)), 2))
    assert not any(steps)
    assert len(run.guard.findings) == 17
    assert run.calls < 2 * len(steps)
    assert len(list((tmp_path / "findings").iterdir())) == 10
    assert len(logged()) < 30


def test_what_stops_the_run_is_investigated_even_when_the_budget_is_spent():
    run = Run(nn.Linear(4, 1), watchdog=Watchdog(patience=2))
    loader = DataLoader(table(4, bad=[1]), 2)
    for _ in range(17):
        run.epoch(loader)
    run.model.weight.data[0, 0] = NAN
    with pytest.raises(NonFiniteLossError) as raised:
        run.epoch(loader)
    assert [finding.verdict for finding in run.guard.findings] == ["sample"] * 16 + ["weights"]
    assert raised.value.__notes__ == [str(run.guard.findings[-1])]

    run.model.reset_parameters()
    run.optimizer.zero_grad()
    run.step(GOOD)
    run.model.weight.data[0, 0] = NAN
    with pytest.raises(NonFiniteLossError):
        run.epoch([GOOD, GOOD])
    assert len(run.guard.findings) == 17, "a loop that goes on after each stop is still bounded"


def test_batches_are_not_kept_beyond_the_last_good_one():
    run, inputs = Run(), []
    for batch in run.guard.track(shuffled(table(80))):
        inputs.append(weakref.ref(batch[0]))
        run.step(batch)
    assert sum(ref() is not None for ref in inputs) == 1


# Exceptions.


def picky(x):
    if x.isnan().any():
        raise KeyError("no such frame")
    return x


def test_an_error_in_loss_fn_keeps_its_type_and_traceback_and_gains_the_diagnosis():
    run = Run(Net(front=picky))
    with pytest.raises(KeyError, match="no such frame") as raised:
        run.epoch(shuffled(table(bad=[5])), describe="file{}.wav".format)
    assert traceback.extract_tb(raised.tb)[-1].name == "picky"
    assert raised.value.__context__ is None
    assert raised.value.__notes__ == [str(run.finding)]
    assert "Sample 5 (file5.wav)" in str(run.finding)
    assert run.finding.module == "front"


def test_an_operation_that_raises_is_named():
    run = Run(nn.Sequential(nn.Embedding(31, 2)), lambda model, indices: model(indices).sum())
    with pytest.raises(IndexError):
        run.epoch(shuffled(range(32)))
    assert (run.finding.samples, run.finding.module, run.finding.op) == (
        (31,),
        "0",
        "aten.embedding",
    )


@pytest.mark.parametrize("mishap", [torch.OutOfMemoryError, MemoryError, ZeroDivisionError])
def test_an_investigation_that_fails_gives_the_indices_and_hides_nothing(mishap):
    def loss(model, batch):
        if run.calls > 2:
            raise mishap("during the replay")
        return mse(model, batch)

    run = Run(Net(front=picky), loss)
    with pytest.raises(KeyError) as raised:
        run.epoch(DataLoader(table(bad=[9]), 8))
    assert (run.finding.verdict, run.finding.samples) == ("inconclusive", ())
    assert run.finding.batch == tuple(range(8, 16))
    assert "8, 9, 10, 11, 12, 13, 14, 15" in raised.value.__notes__[0]
    assert "during the replay" in raised.value.__notes__[0]


def test_after_a_dead_cuda_context_the_batch_is_named_and_not_replayed():
    def loss(model, batch):
        raise RuntimeError("CUDA error: device-side assert triggered")

    run = Run(loss=loss)
    with pytest.raises(RuntimeError, match="device-side") as raised:
        run.epoch(DataLoader(table(), 4))
    assert run.calls == 1
    assert "0, 1, 2, 3" in raised.value.__notes__[0]


def test_a_describe_that_raises_does_not_cost_the_finding():
    run = Run()
    run.epoch(shuffled(table(bad=[5])), describe={}.__getitem__)
    assert run.finding.descriptions == ("describe raised KeyError: 5",)


@pytest.mark.parametrize("odd", [0, 13])
def test_a_sample_that_cannot_be_collated_with_the_others_is_named(odd):
    samples = [(torch.ones(3 if i == odd else 4), torch.ones(1)) for i in range(16)]
    run = Run()
    with pytest.raises(RuntimeError, match="stack expects"):
        run.epoch(DataLoader(samples, 2))
    assert run.finding.samples == (odd,)


class Unmounted(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        raise FileNotFoundError(index)


def test_when_no_sample_loads_none_is_named():
    run = Run()
    with pytest.raises(FileNotFoundError):
        run.epoch(shuffled(Unmounted()))
    assert (run.finding.verdict, run.finding.samples) == ("inconclusive", ())


def test_a_pass_can_go_on_after_an_error_of_the_loader():
    run = Run()
    samples = [(torch.ones(3 if i == 1 else 4), torch.ones(1)) for i in range(8)]
    batches = iter(run.guard.track(DataLoader([*samples, *table(8, bad=[3])], 8)))
    with pytest.raises(RuntimeError):
        next(batches)
    run.step(next(batches))
    assert run.named == {1, 11}


def test_misuse_gets_a_message_that_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"needs a call of guard\.loss"):
        Run().guard.step()
    with pytest.raises(TypeError, match="must return the loss as a tensor, got tuple"):
        Run(loss=lambda model, batch: (mse(model, batch), 0)).step(GOOD)
    with pytest.raises(RuntimeError, match=r"scaler\.scale\(guard\.loss\(batch\)\)"):
        Run(scaler=GradScaler("cpu")).step(GOOD)
    with pytest.raises(TypeError, match="optimizer must be an optimizer, got function"):
        Guard(Net(), mse, mse)
    removed = Run().guard
    removed.remove()
    with pytest.raises(RuntimeError, match="has been removed"):
        removed.loss(GOOD)
