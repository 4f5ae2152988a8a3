"""`protect(..., rollback=...)` around real loops."""

import copy
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from support.cli import cli
from support.culprits import assert_identical
from support.device import HAS_CPU_FSDP
from support.events import read_scalars, read_texts
from support.processes import ROOT, run_python
from support.rollback_toys import NAN, Loop, fill, large_bias, make_model, nan_weight
from trainhealth import (
    DivergenceError,
    Guard,
    NonFiniteLossError,
    Rollback,
    SummaryWriter,
    Watchdog,
    protect,
)
from trainhealth._rollback import storage


def went_back_to(loop):
    return [int(re.search(r"to step (\d+)", it)[1]) for it in loop.rollbacks]


def applied_rates(loop):
    """Filled with the rate of each update, as the optimizer sees it."""
    rates = {}

    def note(optimizer, *_):
        rates[loop.step] = optimizer.param_groups[0]["lr"]

    loop.optimizer.register_step_pre_hook(note)
    return rates


# Going back.


def test_a_healthy_run_is_the_same_to_the_bit():
    plain, guarded = (Loop(it, model=make_model(normalized=True)).run(80) for it in (None, True))
    assert_identical(plain.state(), guarded.state())
    assert (guarded.guard.rollbacks, guarded.alerts) == (0, [])


@pytest.mark.parametrize("fault", [nan_weight, large_bias])
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_last_snapshot_before_the_onset_is_restored_in_place(tmp_path, fault, on_disk):
    settings = Rollback(every=25, directory=tmp_path if on_disk else None)
    loop = Loop(settings, model=make_model(normalized=True)).run(60)

    def addresses():
        moments = [it["exp_avg"] for it in loop.optimizer.state.values()]
        return [it.data_ptr() for it in (*loop.model.state_dict().values(), *moments)]

    before = addresses()
    loop.run_to_rollback({70: fault})
    assert loop.rollbacks == [f"Rolled back from step {loop.step - 1} to step 49 (attempt 1 of 5)."]
    assert_identical(loop.state(), loop.state_at_49)
    assert addresses() == before
    assert (loop.run(loop.step + 10).held_out < 2, loop.guard.rollbacks) == (True, 1)


def test_trouble_in_the_first_steps_goes_back_to_the_start():
    loop = Loop().run_to_rollback({3: nan_weight})
    assert "to the start" in loop.rollbacks[0]
    assert_identical(loop.state(), [make_model().state_dict(), {}])


def test_a_run_that_was_never_well_stops_as_usual():
    loop = Loop()
    with pytest.raises(NonFiniteLossError) as caught:
        loop.run(20, {0: nan_weight})
    assert (caught.value.step, loop.guard.rollbacks) == (4, 0)


@pytest.mark.parametrize("value", [float("inf"), 1e12])
def test_a_spoiled_moment_is_found_though_the_loss_never_shows_it(value):
    def spoil(loop):
        loop.optimizer.state[loop.last_layer.weight]["exp_avg_sq"].fill_(value)

    loop = Loop().run_to_rollback({60: spoil})
    assert "The optimizer's 'exp_avg_sq' for '3.weight' holds" in loop.alerts[-1].message
    assert_identical(loop.state(), loop.state_at_49)


@pytest.mark.parametrize("value", [float("inf"), 1e12])
def test_spoiled_running_statistics_are_found_though_only_an_evaluation_would_show_them(value):
    loop = Loop(model=make_model(normalized=True))
    loop.run_to_rollback({60: lambda _: fill(loop.model[1].running_var, value)})
    assert "'1.running_var' holds" in loop.alerts[-1].message
    assert_identical(loop.state(), loop.state_at_49)


@pytest.mark.parametrize(("since", "rollbacks"), [(0, 0), (30, 2)])
def test_running_statistics_may_be_as_large_as_the_data_makes_them(since, rollbacks):
    loop = Loop(model=make_model(normalized=True))
    loop.model[0].register_forward_hook(lambda _, __, it: it * (1e5 if loop.step >= since else 1))
    assert loop.run(160).guard.rollbacks == rollbacks


@pytest.mark.parametrize(("skip_spikes", "latest"), [(True, 83), (False, 93)])
def test_weights_that_have_blown_up_are_tried_at_once(skip_spikes, latest):
    loop = Loop(skip_spikes=skip_spikes)
    loop.run(latest + 1, {70: lambda _: fill(loop.last_layer.bias, 1e3)})
    assert went_back_to(loop) == [49]


def test_an_infinite_mask_is_no_flaw():
    model = make_model()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.floor = nn.Parameter(torch.tensor([0, -torch.inf]))
    assert went_back_to(Loop(model=model).run(70, {60: nan_weight})) == [49]


def test_the_scaler_and_what_is_in_also_go_back_too():
    model, scaler = make_model(), torch.amp.GradScaler("cpu", init_scale=4, growth_interval=10)
    average = torch.optim.swa_utils.AveragedModel(model)
    loop, kept = Loop(Rollback(also=[average]), model=model, scaler=scaler), {}

    def update(loss):
        scaler.scale(loss).backward()
        scaler.step(loop.optimizer)
        scaler.update()
        average.update_parameters(model)
        kept[loop.step] = scaler.state_dict(), pickle.dumps(average.state_dict())

    loop.update = update
    loop.run_to_rollback({72: nan_weight})
    assert scaler.get_scale() == kept[49][0]["scale"] != kept[71][0]["scale"]
    assert_identical(average.state_dict(), pickle.loads(kept[49][1]))


def test_several_optimizers_and_a_parameter_outside_the_model_go_back():
    model, offset = make_model(), nn.Parameter(torch.zeros(()))
    other = torch.optim.SGD([offset], 0.01, momentum=0.9)
    loop = Loop(None, model=model)
    loop.guard = protect(model, [loop.optimizer, other], rollback=True)
    loop.targets, offsets = lambda step, targets: targets + offset + 1, []

    def after_step(loss):
        other.step()
        other.zero_grad()
        offsets.append([float(offset.data), float(other.state[offset]["momentum_buffer"])])

    loop.after_step = after_step
    loop.run_to_rollback({60: nan_weight})
    assert offsets[-1] == offsets[49] != offsets[50]
    assert_identical(loop.state(), loop.state_at_49)


def test_state_that_an_optimizer_keeps_in_its_groups_goes_back_and_settings_do_not():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["k"] += 1
            super().step()

    model = make_model()
    loop = Loop(model=model, optimizer=Counting([{"params": model.parameters(), "k": 0}], 0.03))
    group = loop.optimizer.param_groups[0]
    loop.run_to_rollback({55: lambda _: group.update(lr=0.02, weight_decay=0.1), 60: nan_weight})
    assert (group["k"], group["lr"], group["weight_decay"]) == (50, 0.02, 0.1)


def test_a_frozen_base_model_is_kept_once_and_still_repaired(tmp_path):
    model = nn.Sequential(nn.Linear(4, 20_000).requires_grad_(False), nn.AdaptiveAvgPool1d(4))
    loop = Loop(Rollback(10, directory=tmp_path), model=model.append(make_model())).run(50)
    sizes = sorted(it.stat().st_size for it in tmp_path.glob("*/*.pt"))
    assert (len(sizes), sizes[-2] < 20_000, sizes[-1] > 400_000) == (7, True, True)
    loop.run_to_rollback({55: lambda _: fill(model[0].weight, NAN)})
    assert_identical(loop.state(), loop.state_at_49)


class Lookahead(torch.optim.Optimizer):
    """As the common ones, it runs no hooks. It keeps its slow weights as apex keeps its masters."""

    def __init__(self, base):
        self._base, self.param_groups, self.state = base, base.param_groups, {}
        self.slow = [{"params": [it.detach().clone() for it in base.param_groups[0]["params"]]}]
        self.zero_grad = base.zero_grad

    def step(self):
        self._base.step()
        for slow, fast in zip(self.slow[0]["params"], self.param_groups[0]["params"], strict=True):
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


def test_a_wrapper_goes_back_with_its_own_weights_and_has_its_rate_lowered():
    model = make_model()
    base = torch.optim.Adam(model.parameters(), 0.03)
    loop, rates, states = Loop(model=model, optimizer=Lookahead(base)), [], {}
    base.register_step_pre_hook(lambda *_: rates.append(base.param_groups[0]["lr"]))
    loop.state = lambda: copy.deepcopy([loop.optimizer.slow[0]["params"], base.state_dict()])
    loop.after_step = lambda loss: states.update({loop.step: loop.state()})
    loop.run(90, {60: nan_weight, 80: nan_weight})
    assert_identical(states[64], states[49])
    assert rates[-1] == 0.015


class Packed(torch.Tensor):
    """Like torchao's quantized state: a wrapper, which has hardly any operation."""

    def __new__(cls, codes):
        packed = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        packed.codes = codes
        return packed

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def test_quantized_state_goes_back():
    def count(loss):
        state = loop.optimizer.state[loop.last_layer.weight]
        state["packed"] = state.get("packed", packed)
        packed.codes += loop.guard.rollbacks == 0

    loop, packed = Loop(), Packed(torch.zeros(2, dtype=torch.uint8))
    loop.after_step, loop.state = count, dict
    loop.run_to_rollback({60: nan_weight})
    assert loop.optimizer.state[loop.last_layer.weight]["packed"].codes.tolist() == [49, 49]


def test_what_has_no_place_any_more_is_named():
    loop = Loop()
    loop.optimizer.scratch = torch.zeros(2)
    loop.run_to_rollback({55: lambda _: loop.optimizer.scratch.resize_(3).zero_(), 60: nan_weight})
    assert "Could not be restored: attributes[0]" in loop.alerts[-1].message


def test_the_explicit_form_of_guard_rolls_back_too():
    loop = Loop(None)
    loop.guard = guard = Guard(loop.model, loop.optimizer, loop.loss, rollback=True)
    loop.loss, loop.update = guard.loss, lambda loss: (loss.backward(), guard.step())
    assert_identical(loop.run_to_rollback({60: nan_weight}).state(), loop.state_at_49)


def test_a_loop_that_passes_over_bad_losses_by_itself_is_rolled_back(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop = Loop(writer=writer, watchdog=None)

        def update(loss):
            writer.add_scalar("loss", loss, loop.step)
            if loss.isfinite():
                Loop.update(loop, loss)

        loop.update = update
        assert loop.run(100, {60: nan_weight}).held_out < 0.4
    assert loop.guard.rollbacks == 1


def test_a_guard_whose_loop_is_over_does_not_keep_another_run_alive(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop = Loop(writer=writer, watchdog=None).run(3)
        with pytest.raises(NonFiniteLossError):  # noqa: PT012
            for step in range(200):
                writer.add_scalar("next/loss", NAN, step)
    assert loop.guard.rollbacks == 0


def test_sparse_momentum_goes_back():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 4, sparse=True), nn.Linear(4, 1))
    loop = Loop(Rollback(2), model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01, 0.5))
    loop.loss, momenta = lambda step: model(torch.tensor([step % 4])).square().sum(), []
    loop.after_step = lambda loss: momenta.append(
        loop.optimizer.state[model[0].weight]["momentum_buffer"].to_dense().tolist()
    )
    (to_step,) = went_back_to(loop.run_to_rollback({9: nan_weight}))
    assert momenta[-1] == momenta[to_step] != momenta[8]


def test_an_onset_in_a_tag_that_counts_tokens_is_placed_among_the_steps():
    watchdog, alerts = Watchdog(patience=3, alerts=lambda it: alerts.append(it)), []
    loop = Loop(watchdog=watchdog)
    loop.alerts = alerts

    def log_now_and_then(loss):
        if loop.step % 10 == 0:
            watchdog.update(NAN if 110 <= loop.step <= 130 else loss, 4096 * loop.step, "loss")

    loop.after_step = log_now_and_then
    assert went_back_to(loop.run(140)) == [99]  # whose weights gave the last finite value


# Leaving a run alone.


@pytest.mark.parametrize("length", [3, 30])
def test_a_spike_that_heals_is_left_alone(length):
    loop = Loop(watchdog=Watchdog(divergence="raise"))
    shown = loop.loss
    loop.loss = lambda step: shown(step) + 5 * (100 <= step < 100 + length)
    assert loop.run(220).guard.rollbacks == 0


def test_skipped_bad_data_causes_no_rollback_and_no_lower_rate():
    loop = Loop()
    loop.targets = lambda step, targets: targets * (NAN if step > 30 and step % 90 > 9 else 1)
    rates = applied_rates(loop)
    assert (loop.run(300).guard.rollbacks, set(rates.values())) == (0, {0.03})


# When the trouble returns.


def test_a_return_goes_further_back_and_lowers_the_rate_on_top_of_a_scheduler():
    loop = Loop()
    schedule = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.999)
    rates, loop.after_step = applied_rates(loop), lambda loss: schedule.step()
    loop.run(300, {60: nan_weight, 80: nan_weight})
    assert went_back_to(loop) == [49, 24]
    assert "at half the scheduled learning rate (attempt 2 of 5)" in loop.rollbacks[1]
    factors = [rates[step] / (0.03 * 0.999**step) for step in (70, 90, 280, 290)]
    assert factors == pytest.approx([1, 0.5, 0.5, 1])
    assert schedule.get_last_lr() == pytest.approx([0.03 * 0.999**300])


def test_a_rate_that_is_set_inside_a_closure_is_lowered_too():
    loop = Loop()

    def update(loss):
        def closure():
            loop.optimizer.param_groups[0]["lr"] = 0.02
            loss.backward()

        loop.optimizer.step(closure)

    def note(optimizer, args, kwargs):
        seen.append(optimizer.param_groups[0]["lr"])

    loop.update, seen = update, []
    handle = loop.optimizer.register_step_post_hook(note)
    loop.optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    loop.run(90, {60: nan_weight, 80: nan_weight})
    assert (seen[0], seen[-1], loop.optimizer.param_groups[0]["lr"]) == (0.02, 0.01, 0.02)


def test_a_schedule_that_has_run_away_is_held_at_its_usual_rate():
    loop = Loop()
    rates = applied_rates(loop)
    loop.run(260, {100: lambda _: loop.optimizer.param_groups[0].update(lr=30.0)})
    assert (loop.guard.rollbacks, rates[259]) == (1, pytest.approx(0.03))
    assert "The scheduled rate has risen to 30, from a usual 0.03." in loop.alerts[-1].message
    assert loop.held_out < 0.3


@pytest.mark.parametrize(
    ("fault", "kind"), [(nan_weight, NonFiniteLossError), (large_bias, DivergenceError)]
)
def test_after_the_last_attempt_the_usual_error_tells_what_was_tried(fault, kind):
    loop = Loop(Rollback(attempts=2))
    with pytest.raises(kind) as caught:
        loop.run(400, dict.fromkeys(range(60, 400, 70), fault))
    assert re.search(
        r"returned after 2 rollbacks: from step \d+ to step 49; from step \d+ to step 24, at half",
        str(caught.value),
    )
    assert caught.value.resume_before_step == 25
    assert (loop.guard.rollbacks, loop.alerts[-1].kind) == (2, "stopped")


# What is left of it.


def test_the_log_shows_a_rollback_and_its_report_goes_by_how_the_run_ended(tmp_path, logged):
    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop = Loop(writer=writer, watchdog=None)
        loop.after_step = lambda loss: writer.add_scalar("train/loss", loss, loop.step)
        loop.run(130, {60: nan_weight})
    line = "Rolled back from step 64 to step 49"
    assert sum(line in it for it in logged()) == 1
    assert line in read_texts(tmp_path)["alerts/rollback/text_summary"][0][1]
    assert read_scalars(tmp_path)["rollback/count"] == [(63, 0), (64, 1)]
    assert writer.counts()["train/loss"].nan == 5
    status, text, _ = cli("report", tmp_path)
    assert (status, line in text) == (0, True)


def test_the_state_survives_a_checkpoint_and_a_resume():
    first = Loop(Rollback(attempts=2)).run(90, {60: nan_weight, 80: nan_weight})
    state = json.loads(json.dumps(first.guard.state_dict()))
    stored = json.loads((ROOT / "tests/fixtures/rollback-1.json").read_text())
    assert state["rollback"].keys() >= stored.keys()

    loop = Loop(Rollback(attempts=2))
    loop.model.load_state_dict(first.model.state_dict())
    loop.guard.load_state_dict(state | {"rollback": stored})
    loop.step, rates = 90, applied_rates(loop)
    assert (loop.run(91).guard.rollbacks, rates[90]) == (2, 0.015)
    with pytest.raises(NonFiniteLossError, match="returned after 2 rollbacks"):
        loop.run(130, {100: nan_weight})


def test_files_are_few_and_go_with_the_guard_or_else_with_the_next_run(tmp_path):
    loop = Loop(Rollback(2, directory=tmp_path)).run(40)
    (folder,) = tmp_path.iterdir()
    assert len(list(folder.glob("*.pt"))) == 6
    killed = folder.with_name(folder.name + "x")
    killed.mkdir()
    (killed / "lock").touch()
    other = Loop(Rollback(directory=tmp_path))
    assert (folder.exists(), killed.exists()) == (True, False)
    loop.guard.remove()
    other.guard.remove()
    assert list(tmp_path.iterdir()) == []
    assert not loop.optimizer._optimizer_step_pre_hooks


def test_a_full_disk_costs_snapshots_and_not_the_run(tmp_path, monkeypatch, logged):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    loop = Loop(Rollback(10, directory=tmp_path)).run(35)
    monkeypatch.setattr(torch, "save", refuse)
    assert went_back_to(loop.run(70, {60: nan_weight})) == [29]
    assert sum("could not be kept" in it for it in logged()) == 1
    assert not list(tmp_path.glob("*/*.tmp"))


def test_deleted_snapshots_are_passed_over_and_without_any_the_run_stops_as_usual(tmp_path, logged):
    loop = Loop(Rollback(10, directory=tmp_path)).run(45)
    max(tmp_path.glob("*/*.pt")).unlink()
    assert went_back_to(loop.run(52, {45: nan_weight})) == [29]
    assert sum("Rollback has lost 1 snapshot, deleted from" in it for it in logged()) == 1
    shutil.rmtree(tmp_path)
    with pytest.raises(NonFiniteLossError):
        loop.run(70, {52: nan_weight})


@pytest.mark.parametrize("fault", [nan_weight, large_bias])
@pytest.mark.parametrize("damage", ["cut short", "a flipped byte"])
def test_a_damaged_snapshot_gives_way_to_an_older_one(tmp_path, logged, damage, fault):
    loop = Loop(Rollback(25, directory=tmp_path)).run(85)
    newest = max(tmp_path.glob("*/*.pt"))
    if damage == "cut short":
        os.truncate(newest, 100)
    else:
        weights = torch.load(newest)[0].numpy().tobytes()
        newest.write_bytes(newest.read_bytes().replace(weights, weights[::-1]))
    assert went_back_to(loop.run_to_rollback({85: fault})) == [49]
    assert sum("snapshot of step 74 is damaged" in line for line in logged()) == 1


CGROUPS = {
    "Slurm, version 2": ("0::/slurm/job_7/task_0", "slurm/job_7", "memory.max", "anon"),
    "Slurm, version 1": ("4:memory:/job/task", "memory/job", "memory.limit_in_bytes", "total_rss"),
    "a container": ("0::/seen/from/outside", "", "memory.max", "anon"),
}


@pytest.mark.parametrize(("line", "folder", "limit", "used"), CGROUPS.values(), ids=CGROUPS)
def test_the_budget_follows_the_cgroup_and_the_tasks(
    tmp_path, monkeypatch, line, folder, limit, used
):
    files = {
        "proc/self/cgroup": f"9:cpu,cpuacct:/other\n{line}\n",
        f"sys/fs/cgroup/{folder}/{limit}": "2100000000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"file 7\n{used} 100000000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        storage,
        "Path",
        lambda first="", *more: Path(re.sub("^/(?=proc|sys)", f"{tmp_path}/", str(first)), *more),
    )
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "4")
    model = nn.Linear(10**4, 10**4, device="meta")
    with pytest.raises(ValueError, match=r"can spare 250\.0 MB"):
        protect(model, torch.optim.Adam(model.parameters()), rollback=True)


def test_pinned_memory_counts_as_torch_rounds_it(device):
    assert storage.HostMemory().size_of(torch.empty(2**10 + 1)) == 2**13


def test_snapshots_that_cannot_fit_are_refused_at_set_up(tmp_path):
    model = nn.Linear(10**6, 10**7, bias=False, device="meta")
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match=r"host memory: each takes 120,000\.0 GB.*directory="):
        protect(model, optimizer, rollback=True)
    with pytest.raises(ValueError, match="Free some space"):
        protect(model, optimizer, rollback=Rollback(directory=tmp_path))
    assert (list(tmp_path.iterdir()), "step" in vars(optimizer)) == ([], False)


@pytest.mark.parametrize("fault", [nan_weight, large_bias])
def test_fewer_snapshots_are_kept_where_room_is_short(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(storage.Directory, "room", lambda _: 4.5 * 3 * 49 * 4)
    loop, counts = Loop(Rollback(10, directory=tmp_path)), []
    loop.after_step = lambda loss: counts.append(len(list(tmp_path.glob("*/*.pt"))))
    assert went_back_to(loop.run_to_rollback({66: fault})) == [59]
    assert max(counts) <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be at least 1"),
        ({"attempts": 1.5}, "attempts must be an integer"),
        ({"lr_factor": 2}, "lr_factor must be at most 1"),
        ({"lr_factor": NAN}, "lr_factor must be positive"),
        ({"directory": "s3://bucket"}, "local or mounted disk"),
        ({"directory": ""}, "directory must be a path"),
        ({"also": [3]}, "state_dict and load_state_dict"),
        ({"also": nn.Linear}, "load_state_dict, got type"),
        ({"also": {"ema": nn.Tanh()}}, "load_state_dict, got dict"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rollback(**options)


def test_settings_pickle_and_a_lone_module_is_taken_whole():
    assert pickle.loads(pickle.dumps(Rollback(10, 2))) == Rollback(every=10, attempts=2)
    assert Rollback(also=(model := make_model())).also == (model,)
    with pytest.raises(TypeError, match="rollback must be True or a Rollback"):
        Loop(5)


# Several ranks.


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_python("-m", "support.rollback_ranks", directory, cwd=ROOT / "tests")
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def results_of(ranks, scenario):
    if scenario.startswith("fsdp") and not HAS_CPU_FSDP:
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    return [results[scenario] for results in ranks]


@pytest.mark.parametrize(
    "scenario", ["ddp", "log of rank 0", "zero", "fsdp", "fsdp moment", "ddp trial", "fsdp trial"]
)
def test_all_ranks_go_back_together_whichever_has_the_trouble(ranks, scenario):
    first, second = results_of(ranks, scenario)
    ((_, to_step),) = first["back"]
    assert first == second
    assert (to_step, first["finite"], first["stop"]) == (19, True, None)


def test_all_ranks_give_up_together(ranks):
    first, second = (it["give up"] for it in ranks)
    assert first == second
    assert first["stop"][1]


@pytest.mark.parametrize("scenario", ["ddp new task", "fsdp new task", "load on rank 1"])
def test_all_ranks_undo_a_trial_together(ranks, scenario):
    first, second = results_of(ranks, scenario)
    assert first == second
    assert (first["back"], first["stop"], first["tried"]) == ([], None, "task" in scenario)
    assert False in first["healthy"]
    assert first["healthy"][-1]
