"""A rollback of a finite loss must prove itself, and what a program did on purpose stays done."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from support.cli import cli, only_run
from support.culprits import assert_identical
from support.rollback_toys import NAN, Loop, batch_of, fill, large_bias, make_model, nan_weight
from trainhealth import Rollback, SummaryWriter, Watchdog, protect
from trainhealth._rollback.edits import looks_edited

SIGNS = (-1) ** torch.arange(32)[:, None]


def harder(loop):
    """Noise in the targets, which no weights can learn."""
    loop.targets = lambda step, targets: targets + SIGNS


def trial_steps(loop):
    return loop.guard.metrics()["guard/trial_steps"]


def calling_only_parts(rollback=True):
    loop = Loop(None, model=nn.ModuleList([make_model(normalized=True)]))
    loop.guard = protect(
        loop.model, loop.optimizer, rollback=rollback, watchdog=Watchdog(alerts=loop.alerts.append)
    )
    loop.call = loop.model[0]
    return loop


def calling_the_model(rollback=True):
    return Loop(rollback, model=make_model(normalized=True))


both_ways = pytest.mark.parametrize("make_loop", [calling_the_model, calling_only_parts])


# Trials.


@both_ways
def test_a_harder_task_is_accepted_with_one_alert_and_each_trial_step_is_undone_exactly(make_loop):
    loop, tried = make_loop(Rollback(attempts=1)), []
    for step in range(300):
        loop.run(step + 1, {110: harder})
        tried.append(trial_steps(loop))
    assert (loop.guard.rollbacks, 0 < tried[-1] <= 8, loop.guard.healthy) == (0, True, True)
    assert [alert.kind for alert in loop.alerts] == ["divergence", "recovered"]
    assert "The data or the objective changed at step 110" in loop.alerts[-1].message

    twin = make_loop(False)
    for step in range(300):
        if tried[step] > tried[step - 1] * bool(step):
            twin.step += 1
        twin.run(step + 1, {110: harder})
    assert_identical(loop.state(), twin.state())


def test_a_trial_is_undone_in_a_model_that_gives_its_weights_new_memory_in_each_pass():
    def renew(layer, inputs):
        layer.weight.data = layer.weight.data.clone()

    loop = Loop()
    loop.last_layer.register_forward_pre_hook(renew)
    while not trial_steps(loop):
        before = loop.state()
        loop.run(loop.step + 1, {110: harder})
    assert_identical(loop.state(), before)


@both_ways
def test_damaged_weights_lose_the_trial(make_loop):
    loop = make_loop().run_to_rollback({70: large_bias})
    assert_identical(loop.state(), loop.state_at_49)
    assert "On new data those weights had a loss of" in loop.alerts[-1].message


@both_ways
def test_a_checkpoint_in_the_middle_of_a_trial_holds_the_present_weights(make_loop):
    loop = make_loop()
    while not trial_steps(loop):
        loop.run(loop.step + 1, {70: large_bias})
    assert not loop.guard.healthy
    saved, state = copy.deepcopy(loop.model.state_dict()), loop.guard.state_dict()
    assert list(saved.values())[-1] > 20
    assert loop.run_to_rollback({}).held_out < 2

    resumed = make_loop()
    resumed.model.load_state_dict(saved)
    resumed.guard.load_state_dict(state)
    assert (resumed.run(20).guard.rollbacks, resumed.guard.healthy) == (0, False)


def test_between_the_steps_of_a_trial_an_ema_sees_the_present_weights():
    loop, biases = Loop(), []
    loop.after_step = lambda loss: biases.append(loop.last_layer.bias.item())
    loop.run_to_rollback({70: large_bias})
    assert min(biases[70:-1]) > 20


def test_hard_data_that_ends_as_the_trial_begins_is_no_damage():
    loop = Loop()
    shown = loop.loss
    loop.loss = lambda step: shown(step) + 5 * (step >= 100 and not trial_steps(loop))
    assert (loop.run(250).guard.rollbacks, trial_steps(loop) > 0) == (0, True)


def test_weights_that_corrupt_data_has_wrecked_are_tried_again_once_it_is_over():
    loop = Loop()
    loop.targets = lambda step, targets: targets + 12 * (110 <= step < 190)
    assert (loop.run(190).guard.rollbacks, loop.run(330).held_out < 0.2) == (0, True)
    assert loop.rollbacks[0].endswith("to step 99 (attempt 1 of 5).")


@pytest.mark.parametrize("history", ["none", "a slight decay by hand", "an earlier rollback"])
def test_learning_only_the_mean_of_shuffled_targets_is_not_learning_a_task(history):
    """It shrinks the weights too, as a constraint would."""
    loop, faults = Loop(), {60: nan_weight} if history == "an earlier rollback" else {}
    if history == "a slight decay by hand":
        loop.after_step = lambda loss: decay_by_hand(loop, 0.9999)
    loop.optimizer.param_groups[0]["lr"] = 0.01
    loop.batch_of = lambda step: (batch_of(step)[0], batch_of(step)[1] + 5)
    loop.targets = lambda step, targets: targets.flip(0) if 400 <= step < 550 else targets
    loop.run(550, faults).optimizer.param_groups[0]["lr"] = 0.0002
    assert (loop.run(900).guard.rollbacks, loop.held_out < 0.2) == (1 + len(faults), True)


@pytest.mark.parametrize("noise", [0, 0.5, 1])
def test_a_task_that_was_learned_is_not_erased_when_the_first_one_comes_back(noise):
    def targets(step, usual):
        return noise * SIGNS - 0.5 * usual if 110 <= step < 330 else usual

    loop = Loop()
    loop.targets = targets
    loop.run(330).optimizer.param_groups[0]["lr"] = 0.001
    assert loop.run(450).guard.rollbacks == 0


def test_a_short_task_that_keeps_coming_is_erased_only_twice():
    loop = Loop()
    loop.optimizer.param_groups[0]["lr"] = 0.005
    loop.targets = lambda step, usual: -0.5 * usual if step % 300 >= 210 else usual
    assert loop.run(1900).guard.rollbacks == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_damage", [False, True])
def test_batches_of_two_are_enough(is_damage, seed):
    loop = Loop()
    loop.optimizer.param_groups[0]["lr"] = 0.01
    whole = loop.batch_of
    loop.batch_of = lambda step: [field[:2] for field in whole(step + 1000 * seed)]

    def change(loop):
        if is_damage:
            fill(loop.last_layer.bias, 12)
        else:
            loop.targets = lambda step, targets: targets + 4 * SIGNS[:2]

    loop.run(420, {300: change})
    assert (loop.guard.rollbacks, trial_steps(loop) > 0) == (is_damage, True)


def test_a_loss_that_rises_all_the_time_loses_few_steps_and_is_never_stopped():
    alerts = []
    loop = Loop(Rollback(attempts=1), watchdog=Watchdog(divergence="raise", alerts=alerts.append))
    loop.targets = lambda step, targets: targets + SIGNS * max(step - 100, 0) / 40
    assert (loop.run(2000).guard.rollbacks, 0 < trial_steps(loop) < 20) == (0, True)
    assert len(alerts) <= 12


@pytest.mark.parametrize(("evaluation", "verdict"), [(1.0, "healthy"), (3.0, "undecided")])
def test_report_knows_an_undone_trial_from_a_rollback(tmp_path, evaluation, verdict):
    def log(loss):
        writer.add_scalar("train/loss", loss, loop.step)
        if loop.step % 20 == 19:
            writer.add_scalar(
                "val/loss", (evaluation if loop.step > 150 else 1) + 1 / loop.step, loop.step
            )

    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop = Loop(writer=writer, watchdog=None)
        loop.after_step = log
        loop.run(330, {150: harder})
    assert only_run(tmp_path)["verdict"] == verdict
    assert "It was rolled back" not in cli("report", tmp_path)[1]


# Edits.


def load(loop):
    loop.model.load_state_dict(make_model().state_dict())


def load_in_place(loop):
    """As torch.distributed.checkpoint does."""
    pairs = zip(loop.model.state_dict().values(), make_model().state_dict().values(), strict=True)
    for ours, loaded in pairs:
        ours.copy_(loaded)


def reset(loop):
    loop.model[0].reset_parameters()


def reset_through_data(loop):
    loop.model[0].weight.data.normal_(0, 0.01)
    loop.optimizer.param_groups[0]["lr"] = 1e-4


def load_through_data(loop):
    """The initial weights, as for the next fold."""
    for ours, first in zip(loop.model.parameters(), Loop().model.parameters(), strict=True):
        ours.data.copy_(first)


def prune_by_torch(loop):
    prune.l1_unstructured(loop.model[0], "weight", 0.9)


def prune_through_data(loop):
    weight, shown = loop.model[0].weight, loop.loss
    mask = weight.abs() > weight.abs().quantile(0.9)
    loop.loss = lambda step: (weight.data.mul_(mask), shown(step))[1]


EDITS = [load, load_in_place, reset, prune_by_torch]


@pytest.mark.parametrize(
    "edit", [*EDITS, reset_through_data, load_through_data, prune_through_data]
)
def test_what_the_program_did_on_purpose_is_not_undone(edit):
    def slowly_after(loop):
        loop.optimizer.param_groups[0]["lr"] = 1e-3
        edit(loop)

    loop = Loop(Rollback(attempts=1)).run(260, {110: slowly_after})
    assert (loop.guard.rollbacks, trial_steps(loop) <= 1) == (0, True)
    assert "after a load, a reset, pruning or a constraint" in loop.alerts[1].message


@pytest.mark.parametrize("edit", EDITS)
def test_a_later_failure_goes_back_no_further_than_the_edit(edit):
    loop = Loop().run(100, {60: edit, 63: nan_weight, 75: nan_weight})
    assert [line.split(" to ")[1][:7] for line in loop.rollbacks] == ["step 60"] * 2


@pytest.mark.parametrize("width", [4, 5], ids=["like a trained one", "of its own shape"])
def test_a_change_to_a_frozen_weight_stays(width):
    frozen = nn.Sequential(nn.Linear(4, 2 * width), nn.Linear(2 * width, 4)).requires_grad_(False)
    loop = Loop(model=nn.Sequential(frozen, make_model()))
    wanted = 1.01 * frozen[0].weight
    loop.run_to_rollback({55: lambda _: frozen[0].weight.data.copy_(wanted), 60: nan_weight})
    assert torch.equal(frozen[0].weight, wanted)


def test_a_frozen_teacher_that_follows_the_weights_goes_back_with_them():
    model = make_model()
    teacher = model[1].teacher = copy.deepcopy(model[3]).requires_grad_(False)
    loop, seen = Loop(model=model), {}
    loop.last_layer = model[3]

    def follow(loss):
        seen[loop.step] = teacher.weight.clone()
        teacher.weight.lerp_(model[3].weight.detach(), 0.1)

    loop.after_step = follow
    (line,) = loop.run_to_rollback({70: nan_weight}).rollbacks
    assert torch.equal(seen[loop.step - 1], seen[int(line.split()[7])])


def clamp(loop):
    with torch.no_grad():
        loop.model[0].weight.clamp_(-0.3, 0.3)


def clamp_through_data(loop, limit=0.3):
    loop.model[0].weight.data.clamp_(-limit, limit)


def maximum_norm(loop):
    loop.last_layer.weight.data = loop.last_layer.weight.data.renorm(2, 0, 0.3)


def decay_by_hand(loop, factor=0.85):
    for weight in loop.model.parameters():
        weight.data.mul_(factor)


CONSTRAINTS = {
    "clamp": lambda loop: clamp_through_data(loop, 0.002),
    "clamp now and then": lambda loop: loop.step % 5 or clamp_through_data(loop, 0.002),
    "maximum norm": maximum_norm,
    "decay by hand": decay_by_hand,
}


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize("habit", [lambda loop: None, clamp_through_data])
def test_a_constraint_that_begins_late_is_left_to_do_its_work(name, habit):
    loop = Loop()
    loop.after_step = lambda loss: (CONSTRAINTS[name] if loop.step > 200 else habit)(loop)
    assert loop.run(500).guard.rollbacks == 0
    assert "or a constraint" in loop.alerts[-1].message


def decay_in_the_gradient(loop):
    for weight in loop.model.parameters():
        weight.grad.add_(weight.detach(), alpha=1.5)


@pytest.mark.parametrize(("decay", "most"), [(decay_by_hand, 0), (decay_in_the_gradient, 1)])
def test_so_is_a_decay_before_the_update_once_it_has_shown_itself(decay, most):
    def update(loss):
        loss.backward()
        if loop.step > 200:
            decay(loop)
        loop.optimizer.step()

    loop = Loop()
    loop.update = update
    assert loop.run(900).guard.rollbacks <= most
    assert loop.guard.metrics()["guard/rate_factor"] == 1
    assert "or a constraint" in loop.alerts[-1].message


def test_any_other_edit_that_undoes_a_rollback_costs_only_that_one():
    loop = Loop()
    loop.after_step = lambda loss: loop.step > 200 and fill(loop.last_layer.bias, 9.0)
    loop.optimizer.param_groups[0]["lr"] = 0.003
    loop.run(700)
    assert (loop.guard.rollbacks, loop.guard.metrics()["guard/rate_factor"]) == (1, 1)


def test_a_weight_decay_that_is_raised_is_left_to_do_its_work():
    model = make_model()
    *others, bias = model.parameters()
    groups = [{"params": others}, {"params": [bias], "weight_decay": 4.0}]
    loop = Loop(model=model, optimizer=torch.optim.AdamW(groups, 0.03))
    loop.run(200).optimizer.param_groups[0]["weight_decay"] = 4.0
    assert loop.run(700).guard.rollbacks == 0


def swap_and_back(loop):
    if loop.step % 12 == 0:
        present = copy.deepcopy(loop.model.state_dict())
        load(loop)
        loop.model.load_state_dict(present)


@pytest.mark.parametrize("fault", [nan_weight, large_bias])
@pytest.mark.parametrize("habit", [clamp, clamp_through_data, swap_and_back])
def test_a_loop_that_edits_its_weights_all_the_time_is_still_repaired(habit, fault):
    loop = Loop()
    loop.after_step = lambda loss: habit(loop)
    assert loop.run_to_rollback({95: fault}).run(loop.step + 30).held_out < 1


@pytest.mark.parametrize("value", [NAN, 1e4])
def test_an_edit_that_leaves_nonsense_is_repaired(value):
    loop = Loop().run_to_rollback({70: lambda loop: loop.last_layer.bias.detach().fill_(value)})
    assert_identical(loop.state(), loop.state_at_49)


# What a program can ask.


@pytest.mark.parametrize("rollback", [False, True])
@pytest.mark.parametrize("fault", [nan_weight, large_bias])
def test_a_loop_that_saves_while_it_is_healthy_keeps_a_good_checkpoint(fault, rollback):
    def save_if_healthy(loss):
        if loop.step == 69:  # by this update, which no loss has shown yet
            fault(loop)
        if loop.guard.healthy:
            saved[loop.step] = loop.held_out

    loop, saved = Loop(rollback, watchdog=(watchdog := Watchdog(100))), {}
    loop.after_step = save_if_healthy
    assert not loop.run(80).guard.healthy
    assert not watchdog.healthy
    assert max(saved) == 68
    assert set(range(40, 69)) <= saved.keys()


def test_metrics_are_flat_numbers_and_show_the_real_rate():
    loop = Loop().run(90, {60: nan_weight, 80: nan_weight})
    assert loop.guard.metrics() == {
        "guard/skipped": 10,
        "guard/rollbacks": 2,
        "guard/trial_steps": 0,
        "guard/rate_factor": 0.5,
        "guard/applied_rate": 0.015,
    }
    assert loop.guard.healthy


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda it: torch.optim.SGD(it, momentum=0.9)])
@pytest.mark.parametrize("is_told", [False, True])
def test_a_guard_on_an_optimizer_that_has_stepped_says_so(make, is_told, logged):
    model = make_model()
    loop = Loop(None, model=model, optimizer=make(model.parameters())).run(5)
    protect(model, loop.optimizer, start_step=5 * is_told)
    loop.run(8)
    assert sum("numbers its steps from 0" in line for line in logged()) == (not is_told)


def test_a_loop_that_also_acts_with_its_model_is_repaired():
    """As DQN does, several times between two steps, and with gradients enabled."""
    loop = Loop()
    inputs, turns = loop.batch_of(0)[0], lambda: range(7 + (loop.step >= 60))
    loop.after_step = lambda loss: [loop.model(inputs) for _ in turns()]
    assert loop.run_to_rollback({60: nan_weight}).run(loop.step + 9).held_out < 1


def test_a_load_stays_done_in_a_loop_that_clamps_its_weights():
    def slowly_after_a_load(loop):
        loop.optimizer.param_groups[0]["lr"] = 1e-3
        load(loop)

    def clamp_all(loss):
        for weight in loop.model.parameters():
            weight.detach().clamp_(-3, 3)

    loop = Loop()
    loop.after_step = clamp_all
    assert loop.run(260, {110: slowly_after_a_load}).guard.rollbacks == 0


def test_a_load_that_changes_nothing_keeps_the_snapshots_that_trouble_needs():
    def reload(loop):
        loop.model.load_state_dict(copy.deepcopy(loop.model.state_dict()))

    loop = Loop().run_to_rollback({70: large_bias, 80: reload})
    assert_identical(loop.state(), loop.state_at_49)


@pytest.mark.parametrize("gap", [15, 30, 45, 60])
def test_damage_soon_after_a_reset_goes_back_no_further_than_the_reset(gap):
    loop = Loop().run_to_rollback({110: reset, 110 + gap: large_bias})
    assert 110 <= int(loop.rollbacks[0].split()[7]) < 110 + gap


def test_a_slightly_higher_level_is_not_suspected_for_ever():
    loop, seen = Loop(False), []
    loop.loss = lambda step: (
        loop.last_layer.bias.sum() * 0 + 2 + step % 3 / 100 + 0.3 * (step > 300)
    )
    loop.after_step = lambda loss: seen.append(loop.guard.healthy)
    loop.run(500)
    assert (loop.alerts[1:], seen[299], seen[320], seen[-1]) == ([], True, False, True)


SPOILERS = {
    "+Inf in a weight": lambda loop: fill(loop.last_layer.bias, torch.inf),
    "-Inf in a weight": lambda loop: fill(loop.last_layer.bias, -torch.inf),
    "a moment": lambda loop: fill(loop.optimizer.state[loop.last_layer.bias]["exp_avg"], NAN),
    "running statistics": lambda loop: fill(loop.model[1].running_var, NAN),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_state_that_is_not_finite_is_not_healthy_before_any_loss_shows_it(spoil):
    loop = calling_the_model(False).run(40)
    assert loop.guard.healthy
    spoil(loop)
    assert not loop.guard.healthy


@pytest.mark.parametrize("patience", [4, 5])
def test_a_loop_that_puts_its_own_copy_of_the_weights_back_is_repaired(patience):
    def sharpness_aware(loss):
        loss.backward()
        kept = [weight.detach().clone() for weight in loop.model.parameters()]
        loop.optimizer.zero_grad()
        loop.loss(loop.step).backward()
        for weight, old in zip(loop.model.parameters(), kept, strict=True):
            weight.data = old
        loop.optimizer.step()

    loop = Loop(watchdog=Watchdog(patience))
    loop.update = sharpness_aware
    assert (loop.run(90, {60: nan_weight}).guard.rollbacks, loop.held_out < 1) == (1, True)


def test_a_second_guards_growing_loss_scale_is_no_loss():
    alerts = []
    first = Loop(watchdog=(watchdog := Watchdog(alerts=alerts.append)))
    scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_factor=4, growth_interval=5)
    second = Loop(watchdog=watchdog, scaler=scaler)

    def update(loss):
        scaler.scale(loss).backward()
        scaler.step(second.optimizer)
        scaler.update()

    second.update = update
    assert (first.guard.skipped, second.run(80).guard.skipped, alerts) == (0, 0, [])


@pytest.mark.parametrize(("drift", "is_edit"), [(0.1, True), (0.7, False)])
def test_a_weight_that_has_turned_is_a_reset_only_if_the_others_have_not_moved(drift, is_edit):
    """A learning rate that runs away turns all of them, and one may turn all the way."""
    torch.manual_seed(0)
    then = {layer: torch.randn(16, 16) for layer in range(4)}
    now = {layer: weight + drift * torch.randn(16, 16) for layer, weight in then.items()}
    assert looks_edited(now | {0: torch.randn(16, 16)}, then, is_recent=True) == is_edit


def test_the_moments_that_a_far_larger_loss_explains_are_no_damage():
    loop = Loop()
    shown = loop.loss
    loop.loss = lambda step: shown(step) * (1e5 if step >= 100 else 1)
    assert (loop.run(300).guard.rollbacks, loop.held_out < 1) == (0, True)


def test_a_load_ends_the_cap_that_a_range_test_has_brought():
    loop = Loop()
    group = loop.optimizer.param_groups[0]
    loop.after_step = lambda loss: group.update(lr=1e-4 * 1.08**loop.step)
    assert loop.run_to_rollback({}).guard.metrics()["guard/rate_factor"] < 1
    loop.after_step = lambda loss: None
    group["lr"] = 0.03
    load(loop)
    assert loop.run(loop.step + 2).guard.metrics()["guard/rate_factor"] == 1


def test_damage_from_before_a_resume_is_not_taken_for_the_new_level():
    loop = Loop().run(110)
    loop.optimizer.param_groups[0]["lr"] = 1e-4
    loop.run(115, {110: lambda loop: fill(loop.last_layer.bias, 2.0)})
    loop.guard.load_state_dict(loop.guard.state_dict())
    assert not loop.run(300).guard.healthy
    assert [alert.kind for alert in loop.alerts if alert.kind == "recovered"] == []
