"""Each fault names its layer, once, and what healthy models do is no fault."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

from support.layer_toys import Net, Run, loss_of, train
from trainhealth import DivergenceError
from trainhealth._cli import main


def watched(run, model, optimizer=None, steps=30, **options):
    optimizer = optimizer or AdamW(model.parameters(), 1e-3)
    run.watch(model, optimizer)
    train(model, optimizer, steps, **options)


def without(model, prefix):
    return [it for name, it in model.named_parameters() if not name.startswith(prefix)]


@pytest.mark.parametrize("left_out", ["second", "second.bias"])
def test_what_is_in_no_optimizer_is_named(run, left_out):
    model = Net()
    watched(run, model, Adam(without(model, left_out)))
    layer, message = run.only_alert()
    assert layer == "second"
    assert message.startswith(f"'{left_out}' is trainable, but in no optimizer.")


@pytest.mark.parametrize("is_given", [True, False])
def test_an_optimizer_of_another_model_is_one_alert(run, is_given):
    model, optimizer = Net(), Adam(Net().parameters())
    run.watch(model, optimizer if is_given else None)
    train(model, optimizer)
    assert "No weight" in run.only_alert()[1]


def test_a_detached_branch_is_named_by_its_last_layer(run):
    model = Net()
    model.detaches = True
    watched(run, model)
    layer, message = run.only_alert()
    assert layer == "second"
    assert "The others: 'first'." in message
    assert "detach()" in message
    assert run.alerts[0].step == 10


def test_an_unused_layer_is_named(run):
    model = Net()
    model.spare = nn.Linear(2, 2)
    watched(run, model)
    assert run.only_alert()[0] == "spare"


def test_zeroing_between_backward_and_step_is_explained(run):
    model = Net()
    optimizer = Adam(model.parameters())
    run.watch(model, optimizer)
    for _ in range(15):
        loss_of(model).backward()
        optimizer.zero_grad()
        optimizer.step()
    assert "zero_grad()" in run.only_alert()[1]


@pytest.mark.parametrize("bias", [True, False])
def test_a_dead_layer_is_named_and_not_those_that_it_silences(run, bias):
    model = Net(bias=bias)
    model.second.weight.data.fill_(-9)
    if bias:
        model.second.bias.data.fill_(-1)
    watched(run, model)
    layer, message = run.only_alert()
    assert layer == "second"
    assert "none of its outputs is above 0" in message


def test_a_layer_of_a_list_that_dies_in_the_run_is_named(run):
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)])

        def forward(self, x):
            return self.layers[2](self.layers[1](self.layers[0](x).relu()).relu())

    model = Chain()
    watched(
        run, model, steps=40, before_step=lambda n: n == 18 and model.layers[1].bias.data.sub_(2.2)
    )
    layer, message = run.only_alert()
    assert layer == "layers.1"
    assert "since step 20" in message


def test_dead_units_are_counted(run):
    model = Net(width=40)
    model.second.bias.data[:38], model.second.bias.data[38:] = -9, 3
    watched(run, model)
    assert run.only_alert()[1].startswith("38 of the 40 units of 'second' are dead")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_lost_to_rounding(run, dtype):
    model = Net().to(dtype)
    watched(run, model, SGD(model.parameters(), 1e-6))
    assert f"updates to {str(dtype).removeprefix('torch.')} rounding" in run.only_alert()[1]


def test_gradients_that_are_never_zeroed(run):
    model = Net()
    optimizers = Adam(without(model, "third")), Adam(model.third.parameters())
    run.watch(model, optimizers)
    for _ in range(20):
        optimizers[0].zero_grad(set_to_none=False)
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert run.only_alert()[1].startswith("The gradient of 'third' is never zeroed.")


@pytest.mark.parametrize(("rate", "cause"), [(0, "rate is 0"), (1e-20, "too small")])
def test_no_weight_moves(run, rate, cause):
    model = Net()
    watched(run, model, SGD(model.parameters(), rate))
    assert cause in run.only_alert()[1]


def test_a_scheduler_that_never_steps(run):
    model = Net()
    optimizer = Adam(model.parameters())
    LambdaLR(optimizer, lambda step: step / 10)
    watched(run, model, optimizer, steps=100)
    assert "scheduler.step()" in run.only_alert()[1]


def test_an_optimizer_that_never_steps(run):
    model = Net()
    run.watch(model, optimizer := Adam(model.parameters()))
    for _ in range(40):
        optimizer.zero_grad()
        loss_of(model).backward()
    assert "optimizer.step()" in run.only_alert()[1]


def test_running_statistics_that_overflow_under_a_finite_loss(run):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    data = torch.randn(8, 8, 4)
    data[1, 1, 0] = 1e21
    batches = iter(data)
    watched(run, model, steps=8, loss=lambda model: model(next(batches)).square().mean())
    layer, message = run.only_alert()
    assert layer == "1"
    assert "running statistics" in message


def test_a_runaway_is_confirmed_before_the_next_look_is_due_and_that_look_is_not_charted(run):
    model = Net()
    groups = [{"params": without(model, "second")}, {"params": model.second.parameters()}]
    optimizer = Adam(groups, 1e-3)
    run.watch(model, optimizer, every=20)
    train(model, optimizer, 59)
    optimizer.param_groups[1]["lr"] = 0.1
    train(model, optimizer, 5)
    layer, message = run.only_alert()
    assert layer == "second"
    assert "update ratio" in message
    assert run.alerts[0].step == 62
    assert run.steps() == [1, 20, 40, 60]


def test_the_error_and_the_report_name_the_layer_that_moved_first(tmp_path, capsys):
    torch.manual_seed(0)
    run, model = Run(tmp_path, divergence="raise"), Net()
    optimizer = SGD(model.parameters(), 1e-6)
    run.watch(model, optimizer)

    def step(number):
        if number > 150:
            model.third.weight.data.mul_(1.15)
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        run.writer.add_scalar("loss", loss, number)

    with pytest.raises(DivergenceError, match=r"First layer to move: 'third' \(weight size"):
        list(map(step, range(1, 300)))
    run.writer.close()
    main(["report", str(tmp_path)])
    assert "First layer to move: 'third'" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_adapters_that_reentrant_checkpointing_cuts_off(run, is_reentrant):
    blocks = nn.ModuleList(Lora(nn.Linear(16, 16).requires_grad_(False)) for _ in range(2))
    model = nn.ModuleDict({"blocks": blocks, "head": nn.Linear(16, 1)})

    def loss(model):
        x = torch.randn(8, 16)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        return model.head(x).square().mean()

    watched(run, model, loss=loss)
    assert len(run.alerts) == is_reentrant
    if is_reentrant:
        layer, message = run.only_alert()
        assert layer.startswith("blocks.")
        assert "use_reentrant=False" in message
        assert "freeze" not in message


@pytest.mark.parametrize("in_use", [2, 8])
def test_routing_that_has_collapsed_is_told_from_routing_of_few_tokens(run, in_use):
    model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(4, 1) for _ in range(8))})

    def loss(model):
        return sum(loss_of(model.experts[index]) for index in torch.randperm(in_use)[:2])

    optimizer = AdamW(model.parameters())
    run.watch(model, optimizer, every=50)
    train(model, optimizer, 400, loss=loss)
    assert len(run.alerts) == (in_use == 2)
    if in_use == 2:
        assert run.only_alert()[1].startswith("The routing has collapsed: 6 experts")
        assert "load-balancing" in run.only_alert()[1]


# Healthy.


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(16, 2, False), nn.Linear(2, 16, False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@pytest.mark.parametrize("every", [1, 5])
def test_lora_on_frozen_weights_with_a_rate_from_0_to_0(run, every):
    model = Net().requires_grad_(False)
    model.second = Lora(model.second)
    optimizer = AdamW(model.parameters(), 1e-2)
    scheduler = LambdaLR(optimizer, lambda n: max(0, min((n - 15) / 20, (60 - n) / 20)))
    run.watch(model, optimizer, every)
    train(model, optimizer, 90, before_step=lambda n: n > 1 and scheduler.step())
    assert not run.alerts
    assert {tag.split("/")[2] for tag in run.scalars()} == {"all", "second.a", "second.b"}


def test_sparse_and_tied_embeddings(run):
    model = nn.Sequential(nn.Embedding(5000, 8, sparse=True), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[1].weight
    ids = torch.tensor([3, 3, 7])
    optimizer = SGD(model.parameters(), 0.1)
    watched(run, model, optimizer, loss=lambda model: model(ids).square().mean())
    assert not run.alerts
    dense = model[0].weight.grad.to_dense().norm().item()
    assert run.scalars()["watch_layers/grad_norm/0"][-1] == (30, pytest.approx(dense))


@pytest.mark.parametrize("routing", ["skipped", "given no rows", "multiplied by 0"])
def test_a_rarely_used_branch(run, routing):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(4, 8)
            self.paths = nn.ModuleList(nn.Linear(8, 1) for _ in range(3))

        def forward(self, x):
            x = self.stem(x)
            y = self.paths[1](x) + self.paths[2](x)
            if routing == "given no rows":
                return y + self.paths[0](x[:0]).sum()
            return y if routing == "skipped" else y + 0 * self.paths[0](x)

    watched(run, Routed(), steps=60)
    assert not run.alerts


@pytest.mark.parametrize("is_masked", [True, False])
def test_a_head_whose_labels_come_only_between_the_looks(run, is_masked):
    model, steps = Net(), iter(range(1, 99))
    model.rare = nn.Linear(4, 1)

    def loss(model):
        extra, has_labels = model.rare(torch.ones(4)).square().sum(), next(steps) % 5 == 2
        return loss_of(model) + (extra * has_labels if is_masked or has_labels else 0)

    watched(run, model, steps=60, loss=loss)
    assert not run.alerts


def test_a_loss_that_comes_down_to_exactly_0(run):
    model, x = Net(), torch.randn(4, 4)
    watched(run, model, SGD(model.parameters(), 0.3), loss=lambda it: (1 - it(x)).relu().mean())
    assert run.scalars()["watch_layers/grad_norm/all"][-4][1] == 0
    assert not run.alerts


def test_a_gan_of_which_only_one_optimizer_is_given(run):
    both = nn.ModuleDict({"g": nn.Linear(4, 4), "d": Net()})
    of_g, of_d = Adam(both.g.parameters()), Adam(both.d.parameters())
    run.watch(both, of_d)
    for _ in range(30):
        of_d.zero_grad(set_to_none=False)
        both.d(both.g(torch.randn(8, 4)).detach()).sigmoid().mean().backward()
        of_d.step()
        of_g.zero_grad(set_to_none=False)
        (-both.d(both.g(torch.randn(8, 4))).sigmoid().mean()).backward()  # leaves some in d
        of_g.step()
    assert not run.alerts


def test_a_gan_that_freezes_each_network_in_turn_has_both_watched(run):
    both = nn.ModuleDict({"g": nn.Linear(4, 4), "d": Net()})
    optimizers = {name: Adam(it.parameters()) for name, it in both.items()}
    run.watch(both, optimizers.values())
    for _ in range(15):
        for name, optimizer in optimizers.items():
            both.requires_grad_(False)[name].requires_grad_()
            train(both, optimizer, 1, loss=lambda it: loss_of(nn.Sequential(it.g, it.d)))
    for layer in ("g", "d.head"):
        assert run.steps(f"watch_layers/update_ratio/{layer}") == [1, 5, 10, 15]
        assert run.steps(f"watch_layers/max_activation/{layer}") == [5, 10, 15]
    assert not run.alerts


def test_units_that_are_sparse_but_not_dead(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2000), nn.Linear(2000, 1))

    def loss(model):
        hidden = model[:2](torch.randn(4))
        return model[2](hidden * (torch.rand(2000) < 0.01)).square().sum()

    watched(run, model, steps=60, loss=loss)
    assert not run.alerts


def test_berts_pooler_may_go_unused(run):
    model = Net()
    model.pooler = nn.Linear(4, 4)
    watched(run, model)
    assert not run.alerts


@pytest.mark.parametrize("is_given", [True, False])
def test_long_accumulation(run, is_given):
    model = Net()
    optimizer = Adam(model.parameters())
    run.watch(model, optimizer if is_given else None, every=1)
    for _ in range(3):
        for _ in range(50):
            loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert not run.alerts
    assert run.steps() == [1, 2, 3]


def test_bfloat16_whose_updates_fade_only_with_the_rate(run):
    model = Net().bfloat16()
    optimizer = Adam(model.parameters(), 1e-2)
    scheduler = LambdaLR(optimizer, lambda n: n / 20 if n < 20 else 0.7 ** (n - 20))
    watched(run, model, optimizer, 70, before_step=lambda n: n > 1 and scheduler.step())
    assert run.scalars()["watch_layers/update_ratio/all"][-1][1] == 0
    assert not run.alerts


def test_activations_that_grow_to_meet_huge_targets(run):
    model = Net()
    watched(
        run,
        model,
        Adam(model.parameters(), 0.03),
        150,
        loss=lambda it: (it(torch.randn(16, 4)) - 1e5).square().mean(),
    )
    assert run.scalars()["watch_layers/max_activation/all"][-1][1] > 1e4
    assert not run.alerts
