"""Loops outside the contract's table: each ends as well as without `protect`, or is stopped."""

import contextlib
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss, mse_loss
from torch.utils.data import DataLoader, TensorDataset

from support.culprits import assert_identical
from trainhealth import NonFiniteLossError, protect

NAN = float("nan")


class Run:
    """A small regression. Its 45 batches are in order."""

    def __init__(self, model=None):
        torch.manual_seed(0)
        self.inputs = torch.randn(360, 4)
        self.targets = self.inputs.sum(1, keepdim=True) / 2
        self.loader = DataLoader(TensorDataset(self.inputs, self.targets), 8)
        self.model = model() if model else nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def protect(self, loss_fn=None):
        self.guard = protect(self.model, self.optimizer, loss_fn)
        return self.guard.track(self.loader)

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def verdicts(self):
        return {finding.verdict for finding in self.guard.findings}

    def is_sound(self):
        return all(weight.isfinite().all() for weight in self.model.parameters())


# Dead models.


def test_a_nan_weight_that_only_some_batches_use_stops_the_run():
    run = Run(lambda: nn.Embedding(2, 1))
    run.protect()

    def train():
        for step in range(40):
            run.model.weight.data[1] = NAN if step >= 10 else 0
            run.step(mse_loss(run.model(torch.full((8,), step % 2)), run.targets[:8]))

    with pytest.raises(NonFiniteLossError, match=r"\(11 to 15\)"):
        train()


def test_a_loop_that_calls_only_parts_and_skips_by_itself_is_stopped():
    run = Run()
    batches = run.protect()
    run.model(run.inputs[:2])  # a check of the shapes

    def train():
        for step, (inputs, targets) in enumerate(batches):
            if step == 10:
                run.model[0].weight.data[0, 0] = NAN
            if not (loss := mse_loss(run.model[1](run.model[0](inputs)), targets)).isnan():
                run.step(loss)

    with pytest.raises(NonFiniteLossError):
        train()


def with_a_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return (slope - 1).square().mean()


HARD_TO_FOLLOW = {
    "a derivative": with_a_derivative,
    "after an encoder": lambda model, x: model(nn.Linear(4, 4)(x)).square().mean(),
    "80 calls": lambda model, x: sum(model(x).square().mean() for _ in range(80)),
}


@pytest.mark.parametrize("loss_of", HARD_TO_FOLLOW.values(), ids=HARD_TO_FOLLOW)
def test_so_is_one_whose_passes_do_not_show_that_they_were_left_out(loss_of):
    run = Run()

    def train():
        for step, (x, _) in enumerate(run.protect()):
            if step == 3:
                run.model[0].weight.data.fill_(NAN)
            if (loss := loss_of(run.model, x)).isfinite():
                run.step(loss)

    with pytest.raises(NonFiniteLossError):
        train()
    assert run.verdicts() == {"weights"}


def test_a_loop_that_catches_the_errors_of_a_dead_model_is_stopped():
    class Policy(nn.Linear):
        def forward(self, inputs):
            return torch.distributions.Normal(super().forward(inputs), 1.0)

    run = Run(lambda: Policy(4, 1))

    def train():
        for step, (inputs, targets) in enumerate(run.protect()):
            if step == 10:
                run.model.weight.data[0, 0] = NAN
            with contextlib.suppress(ValueError):
                run.step(-run.model(inputs).log_prob(targets).mean())

    with pytest.raises(NonFiniteLossError):
        train()


# Runs that end well without `protect`.


@pytest.mark.parametrize(("samples", "skipped"), [(2, 40), (5, 8)])
def test_a_few_extreme_samples_are_a_task_and_two_are_wrong_labels(samples, skipped):
    run = Run(lambda: nn.Linear(4, 1))
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
    rare = slice(200, 200 + 9 * samples, 9)
    run.inputs[:, 3] = 0
    run.targets[:] = run.inputs.sum(1, keepdim=True)
    run.inputs[rare, 3], run.targets[rare] = 1, run.targets[rare] + 100
    batches = run.protect()
    for _ in range(20):
        for inputs, targets in batches:
            run.step(mse_loss(run.model(inputs), targets))
    assert run.guard.skipped == skipped


def test_the_guard_of_an_earlier_stage_lets_the_next_one_decide():
    run, guards = Run(), []
    run.targets[160:240] = NAN
    for _ in range(2):
        run.optimizer = torch.optim.Adam(run.model.parameters(), 0.01)
        for inputs, targets in run.protect():
            run.step(mse_loss(run.model(inputs), targets))
        guards.append((run.guard, run.guard.state_dict()))
    assert [guard.state_dict() == state for guard, state in guards] == [True, True]
    assert run.is_sound()


def test_a_shard_that_the_loop_turns_into_nan_is_bad_data():
    run = Run()
    run.inputs[160:240] = 0
    for inputs, targets in run.protect():
        loss = mse_loss(run.model(inputs / inputs.abs().amax(1, keepdim=True)), targets)
        if loss.isfinite():
            run.step(loss)
    assert run.guard.healthy


def test_nan_targets_in_batches_that_the_loop_draws_itself_are_bad_data():
    run = Run()
    run.targets[::12] = NAN
    guard = protect(run.model, run.optimizer, rollback=True)
    for rows in (torch.randint(360, (12,)) for _ in range(300)):
        run.step(mse_loss(run.model(run.inputs[rows]), run.targets[rows]))
    assert (guard.rollbacks, guard.skipped > 150) == (0, True)


def test_inputs_that_overflow_the_loss_are_named():
    run = Run(lambda: nn.Linear(4, 1))
    run.inputs[160:240:8, 0] = 1e30
    for inputs, targets in run.protect():
        run.step(mse_loss(run.model(inputs), targets))
    assert (run.guard.findings[0].samples, run.guard.skipped) == ((160,), 10)


def test_weights_that_sam_has_moved_by_a_bad_gradient_are_not_blamed():
    run = Run()
    run.inputs[160:240:8, 1] = NAN
    weights = list(run.model.parameters())
    for inputs, targets in run.protect():
        run.optimizer.zero_grad()
        mse_loss(run.model(inputs), targets).backward()
        before = [weight.data for weight in weights]
        for weight in weights:
            weight.data = weight.data + 0.01 * weight.grad
        run.optimizer.zero_grad()
        mse_loss(run.model(inputs), targets).backward()
        for weight, data in zip(weights, before, strict=True):
            weight.data = data
        if nn.utils.clip_grad_norm_(weights, 1e9).isfinite():
            run.optimizer.step()
    assert (run.is_sound(), run.verdicts()) == (True, {"sample"})


def test_a_replay_leaves_alone_a_generator_that_a_helper_holds():
    def train(is_protected):
        run, generator = Run(), torch.Generator().manual_seed(0)

        def noise():
            return torch.rand(8, 4, generator=generator) / 10

        def loss_fn(batch):
            return mse_loss(run.model(batch[0] + noise()), batch[1])

        for batch in run.protect(loss_fn) if is_protected else run.loader:
            if (loss := loss_fn(batch)) > 0.3:
                run.step(loss)
        return run.model[0].weight

    assert torch.equal(train(False), train(True))


@pytest.mark.parametrize("scalers", [[None] * 20 + [1] * 25, [0, 1] * 22], ids=["late", "two"])
def test_scalers_that_were_not_passed_are_found_when_they_come(scalers, logged):
    run = Run()
    known = [torch.amp.GradScaler("cpu", init_scale=scale) for scale in (4.0, 2.0**14)]
    for number, (inputs, targets) in zip(scalers, run.protect(), strict=False):
        scaler = torch.amp.GradScaler(enabled=False) if number is None else known[number]
        run.optimizer.zero_grad()
        scaler.scale(mse_loss(run.model(inputs), targets)).backward()
        scaler.step(run.optimizer)
        scaler.update()
    assert (run.guard.skipped, run.guard.healthy, logged()) == (0, True, [])


# Causes outside the model and the data.


def test_a_teachers_nan_weight_is_no_fault_of_the_samples():
    run, teacher = Run(), nn.Embedding(2, 1).requires_grad_(False)
    teacher.weight[1] = NAN

    def loss_fn(batch):
        return mse_loss(run.model(batch[0]), teacher((batch[0][:, 0] > 2).long()))

    for batch in run.protect(loss_fn):
        run.step(loss_fn(batch))
    assert run.verdicts() == {"weights"}


def test_a_random_weight_of_the_loss_is_chance():
    run = Run()

    def loss_fn(batch):
        errors = (run.model(batch[0]) - batch[1]).square()
        return (errors * torch.where(torch.rand(8, 1) < 0.01, 1e6, 1.0)).mean()

    torch.manual_seed(5)
    for batch in run.protect(loss_fn):
        run.step(loss_fn(batch))
    assert run.verdicts() == {"rng"}


def test_a_term_that_comes_now_and_then_is_no_faulty_device():
    run = Run()
    weight = run.model[0].weight
    for step, (inputs, targets) in enumerate(run.protect()):
        loss = mse_loss(run.model(inputs), targets)
        run.step(loss + (weight - weight.detach()).square().sum().sqrt() if step % 8 == 7 else loss)
    assert run.verdicts() == {"inconclusive", "model"}


# What else a step leaves behind.


def with_a_masked_term(run, batch):
    """About half of the batches have no positive, and then the second term is NaN."""
    output, targets = run.model(batch[0]), batch[1]
    return mse_loss(output, targets) + mse_loss(output[targets > 1.4], targets[targets > 1.4])


@pytest.mark.parametrize(("has_loss_fn", "skipped"), [(False, 1), (True, 0)])
def test_a_term_that_is_a_mean_of_nothing_does_not_cost_the_others_their_step(has_loss_fn, skipped):
    run, losses = Run(), []
    batches = run.protect(partial(with_a_masked_term, run) if has_loss_fn else None)
    for batch in batches:
        run.step(loss := with_a_masked_term(run, batch))
        losses.append(loss.isnan().item())
    assert sum(losses) > 15
    assert (run.guard.skipped, len(run.guard.findings), run.is_sound()) == (skipped, 1, True)


def test_a_term_that_is_always_empty_gets_one_alert(logged):
    run = Run()
    batches = run.protect()
    for _ in range(5):
        for x, y in batches:
            run.step(mse_loss(output := run.model(x), y) + output[y[:, 0] > 99].mean(0).sum())
    assert sum("NaN for 100 steps in a row (1 to 100)" in line for line in logged()) == 1
    assert (run.guard.skipped, run.is_sound()) == (1, True)


def with_an_idle_expert(output, targets):
    return l1_loss(output.index_add(0, torch.arange(0), output[:0]), targets)


def with_an_empty_sum(output, targets):
    return l1_loss(output, targets) + output[:0].sum()


@pytest.mark.parametrize(
    ("loss_of", "is_tracked"), [(with_an_idle_expert, False), (with_an_empty_sum, True)]
)
def test_an_empty_tensor_does_not_excuse_a_nan_target_that_has_no_gradient(loss_of, is_tracked):
    run = Run()
    run.targets[[43, 83, 123]] = NAN
    batches = run.protect()
    for x, y in batches if is_tracked else run.loader:
        run.step(loss_of(run.model(x), y))
    assert run.guard.skipped == 3


def test_a_nan_that_is_added_to_the_loss_is_no_such_term():
    run = Run()
    with pytest.raises(NonFiniteLossError):
        [run.step(mse_loss(run.model(x), y) + NAN) for x, y in run.protect()]


def test_a_nan_does_not_stay_in_gradients_that_the_loop_clips_and_never_zeroes():
    run = Run()
    run.inputs[43], run.optimizer = NAN, torch.optim.Adam(run.model[1].parameters())
    for x, y in run.protect():
        run.optimizer.zero_grad()
        mse_loss(run.model(x), y).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        run.optimizer.step()
    assert run.guard.skipped == 1


class Quantizer(nn.Linear):
    """Its codes follow the data, and are a frozen parameter where a buffer would do."""

    def __init__(self):
        super().__init__(4, 1)
        self.codes = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x):
        output = super().forward(x - self.codes)
        self.codes.data.lerp_(x.mean(0), 0.1)
        return output


def test_a_frozen_parameter_that_the_forward_pass_changes_is_put_back():
    run = Run(Quantizer)
    run.inputs[43] = NAN
    for x, y in run.protect():
        run.step(mse_loss(run.model(x), y))
    assert [finding.samples for finding in run.guard.findings] == [(43,)]
    assert (run.guard.skipped, run.is_sound()) == (1, True)


def test_a_frozen_embedding_with_a_maximum_norm_is_no_codebook_and_no_training(logged):
    table = nn.Embedding(400, 4, max_norm=0.1).requires_grad_(False)
    run = Run(lambda: nn.Sequential(table, nn.Embedding(400, 4, max_norm=0.1)))
    run.model.forward = lambda rows: sum(each(rows) for each in run.model).sum()
    run.protect()
    for row in range(400):
        loss = run.model(torch.tensor([row]))
        if row < 5:  # the rest is a validation in training mode
            run.step(loss)
    assert not run.guard._monitor.pending.saver.save().copies
    assert not logged()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_frozen_weights_of_four_bits_and_a_nested_output_are_left_alone():
    class Odd(nn.Linear):
        def forward(self, x):
            return torch.nested.as_nested_tensor(list(super().forward(x).split([3, 5])))

    run = Run(lambda: Odd(4, 1))
    run.model.packed = nn.Parameter(torch.empty(4, dtype=torch.uint4), requires_grad=False)
    for x, y in run.protect():
        run.step(mse_loss(torch.cat(run.model(x).unbind()), y))
    assert (run.guard.skipped, run.guard.healthy) == (0, True)


def test_a_metric_in_a_buffer_may_end_as_nan_and_a_part_may_be_compiled(logged):
    run = Run()
    run.model.register_buffer("accuracy", torch.zeros(3))
    run.model[0].limit = nn.Parameter(torch.tensor(float("inf")), requires_grad=False)
    for x, y in run.protect():
        run.step(mse_loss(run.model(x), y))
    run.model.accuracy /= 0
    run.model[0] = torch.compile(run.model[0], backend="eager")
    run.guard.remove()
    assert not logged()


def test_a_replay_leaves_the_attributes_of_parameters_alone():
    def count(module, args):
        module.weight.passes = getattr(module.weight, "passes", 0) + 1

    run = Run()
    run.inputs[43] = NAN
    run.model[0].register_forward_pre_hook(count)
    for x, y in run.protect():
        run.step(mse_loss(run.model(x), y))
    assert (run.verdicts(), run.model[0].weight.passes) == ({"sample"}, 45)


def test_an_overflow_in_one_optimizers_gradient_does_not_cost_the_other_its_step():
    def train(is_protected):
        run, scaler = Run(), torch.amp.GradScaler("cpu")
        optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in run.model]
        if is_protected:
            protect(run.model, optimizers, scaler=scaler, rollback=True)
        for step, (x, y) in enumerate(run.loader):
            scaler.scale(mse_loss(run.model(x), y)).backward()
            if step < 4:
                run.model[step % 2].weight.grad[0, 0] = float("inf")
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            run.model.zero_grad()
        return run.model.state_dict(), scaler.get_scale()

    assert_identical(train(True), train(False))


def test_but_the_other_is_still_skipped_if_its_own_loss_is_extreme():
    run, scaler = Run(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in run.model]
    guard = protect(run.model, optimizers, scaler=scaler)
    for step, (x, y) in enumerate(run.loader):
        for turn, optimizer in enumerate(optimizers):
            run.model.zero_grad()
            scaler.scale(mse_loss(run.model(x), y + 1e4 * ((step, turn) == (40, 1)))).backward()
            if (step, turn) == (40, 0):
                run.model[0].weight.grad[0, 0] = float("inf")
            scaler.step(optimizer)
        scaler.update()
    assert guard.skipped == 1
    assert run.model[1].weight.abs().max() < 2


def test_training_that_goes_past_the_guard_is_warned_of_once(logged):
    run = Run()
    batches = run.protect()
    for epoch in range(2):
        for x, y in batches:
            run.step(mse_loss(run.model(x), y))
        for x, y in batches:  # as for a Fisher matrix
            run.optimizer.zero_grad()
            mse_loss(run.model(x), y).backward()
        assert ["Call protect again" in line for line in logged()] == [True] * epoch
        run.optimizer = torch.optim.SGD(run.model.parameters(), 0.01)


@pytest.mark.parametrize("has_environment", [False, True])
def test_the_loss_of_reinforcement_learning_may_rise(has_environment, logged, monkeypatch):
    run = Run()
    if has_environment:
        monkeypatch.setitem(sys.modules, "gymnasium", None)
    batches = run.protect()
    for scale in [1] * 8 + [4] * 3:
        for x, y in batches:
            run.step(mse_loss(run.model(x), y + scale * torch.randn_like(y)))
    assert run.guard.healthy == (not logged()) == has_environment


def test_large_inputs_are_not_kept_for_a_whole_accumulation(monkeypatch):
    monkeypatch.setattr("trainhealth._guard.pending._MAX_BYTES", 4 * 128)
    run, inputs = Run(), []
    run.protect()
    for x, y in run.loader:
        inputs.append(weakref.ref(x))
        mse_loss(run.model(x), y).backward()
    assert sum(reference() is not None for reference in inputs) == 4


@pytest.mark.parametrize("target", [NAN, 1e6])
def test_an_early_one_of_them_is_still_judged_and_named(monkeypatch, target):
    monkeypatch.setattr("trainhealth._guard.pending._MAX_BYTES", 2 * 128)
    run = Run()
    batches = run.protect()
    for epoch in range(5):
        run.targets[323] = target if epoch == 4 else 0
        for number, (x, y) in enumerate(batches):
            mse_loss(run.model(x), y).backward()
            if number % 5 == 4:
                run.optimizer.step()
                run.optimizer.zero_grad()
    assert (run.guard.skipped, [each.samples for each in run.guard.findings]) == (1, [(323,)])


def test_nor_is_one_let_go_whose_gradient_alone_is_bad(monkeypatch):
    monkeypatch.setattr("trainhealth._guard.pending._MAX_BYTES", 2 * 128)
    run = Run()
    for number, (x, y) in enumerate(run.protect()):
        output = run.model(x)
        (output - output.detach() + y.abs() * (number != 41)).sqrt().mean().backward()
        if number % 5 == 4:
            run.optimizer.step()
            run.optimizer.zero_grad()
    assert [finding.batch for finding in run.guard.findings] == [tuple(range(328, 336))]


def test_a_call_of_another_method_through_forward_is_not_replayed_as_forward():
    """Lightning calls `training_step` in that way under DDP."""
    run = Run()
    for step, (x, y) in enumerate(run.protect()):
        forward = run.model.forward
        run.model.forward = lambda x, inner=forward, is_bad=step % 8 == 7: inner(x) / (1 - is_bad)
        loss = mse_loss(run.model(x), y)
        del run.model.forward
        run.step(loss)
    assert run.guard.skipped == 5
    assert "device" not in run.verdicts()
