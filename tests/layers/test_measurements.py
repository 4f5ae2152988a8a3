"""What a look measures and writes, and that it only observes."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support.events import read_scalars, read_texts
from support.layer_toys import Net, loss_of, train
from trainhealth import SummaryWriter, protect, watch
from trainhealth._layers.charts import MAX_CHARTS, charts
from trainhealth._rules.roles import guess


def test_the_charts_come_after_the_users_own_and_are_not_judged_as_losses(run):
    model = nn.ModuleDict({"loss": Net()})
    run.watch(model, optimizer := Adam(model.parameters()))
    train(model, optimizer, 5, loss=lambda model: loss_of(model.loss))
    assert min(run.scalars()) > max("loss", "train/loss", "val/loss", "validation/loss")
    assert {guess(tag) for tag in run.scalars()} == {"other"}


def norm(tensors):
    return torch.cat([it.detach().flatten() for it in tensors]).norm().item()


def hooks_on(model):
    on_modules = sum(len(it._forward_hooks) + len(it._forward_pre_hooks) for it in model.modules())
    return on_modules + sum(len(it._backward_hooks or ()) for it in model.parameters())


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(("width", "error"), [(16, 1e-5), (512, 0.03)])
def test_the_figures_are_right(run, is_given, width, error):
    model = Net(width)
    optimizer = Adam(model.parameters())
    run.watch(model, optimizer if is_given else None)
    train(model, optimizer, 4)
    before, outputs = copy.deepcopy(model), []
    model.second.register_forward_hook(lambda *call: outputs.append(call[2]))
    train(model, optimizer, 1)
    logged = {tag: points[-1] for tag, points in run.scalars().items()}
    for name, new, old in (("second", model.second, before.second), ("all", model, before)):
        update = norm(a - b for a, b in zip(new.parameters(), old.parameters(), strict=True))
        weight, gradient = norm(old.parameters()), norm(it.grad for it in new.parameters())
        assert logged[f"watch_layers/weight_norm/{name}"] == (5, pytest.approx(weight, 1e-4))
        assert logged[f"watch_layers/grad_norm/{name}"] == (5, pytest.approx(gradient, 1e-4))
        assert logged[f"watch_layers/update_ratio/{name}"] == (
            5,
            pytest.approx(update / weight, error),
        )
    assert logged["watch_layers/max_activation/second"] == (5, outputs[0].abs().max().item())


def test_neither_a_skipped_step_nor_an_evaluation_counts_towards_the_activations(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer, spoilt = Adam(model.parameters()), torch.full((2, 4), float("nan"))
    protect(model, optimizer, writer=run.writer, watch_every=1)
    for step in range(6):
        model.eval()(spoilt)
        model.train()(spoilt if step == 3 else torch.ones(2, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [step for step, _ in run.scalars()["watch_layers/max_activation/0"]] == [1, 2, 4, 5]


def test_the_run_is_bit_identical(run):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 8, 1).to(memory_format=torch.channels_last)
            self.norm = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
            self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            self.batch_norm, self.rnn = nn.BatchNorm1d(8), nn.GRU(8, 1)

        def forward(self, x):
            x = self.batch_norm(self.norm(self.conv(x[..., None, None]).flatten(1))).relu_()
            return self.rnn(checkpoint(self.block, x[None], use_reentrant=False)[0])[0]

    def trained(is_watched):
        torch.manual_seed(1)
        model = Mixed()
        optimizer = Adam(model.parameters())
        if is_watched:
            run.watch(model, optimizer, every=2)
        train(model, optimizer, 12)
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, trained(True), trained(False)))
    assert "watch_layers/max_activation/norm" in run.scalars()
    assert not run.alerts


def test_the_model_has_hooks_only_for_a_looks_step_and_its_copies_never(run):
    model = Net()
    optimizer = Adam(model.parameters())
    handle, hooked = run.watch(model, optimizer), []
    assert hooks_on(pickle.loads(pickle.dumps(model))) == 0
    train(model, optimizer, 14, before_step=lambda n: hooks_on(model) and hooked.append(n))
    assert hooked == [1, 5, 10]
    assert hooks_on(model)
    assert hooks_on(copy.deepcopy(model)) == hooks_on(pickle.loads(pickle.dumps(model))) == 0
    handle.remove()
    handle.remove()
    assert not hooks_on(model) + len(optimizer._optimizer_step_post_hooks)
    train(model, optimizer, 2)
    assert run.steps() == [1, 5, 10]


class Operations(TorchDispatchMode):
    """Notes the operations that do work, and the size of the largest tensor that they make."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and function.namespace == "aten":
            self.names.append(function.__name__)
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


class Idle(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    def step(self):
        pass


def test_a_look_is_as_many_operations_for_any_model_and_copies_no_large_one(run):
    def operations(depth, width):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        run.watch(model, optimizer := Idle(model.parameters()))
        model(torch.ones(width)).sum().backward()
        with Operations() as look:
            optimizer.step()
        with Operations() as between:
            optimizer.step()
        assert not between.names
        return look

    assert operations(2, 4).names == operations(100, 4).names
    assert operations(2, 1000).largest < 40_000


def test_a_look_is_one_transfer_that_no_step_waits_for(run, device):
    model = Net()
    model.detaches = True
    optimizer = Adam(model.parameters())
    run.watch(model, optimizer)
    train(model, optimizer, 15)
    assert (len(device.queue), device.waits, run.alerts) == (4, 0, [])
    device.run(3)
    train(model, optimizer, 1)
    assert run.only_alert()[0] == "second"
    assert run.steps() == [1, 5, 10, 15]  # `flush` waits for the last


@pytest.mark.parametrize("is_given", [True, False])
def test_neither_the_writer_nor_torch_keeps_the_model_alive(run, device, is_given):
    model = Net()
    optimizer = Adam(model.parameters())
    run.watch(model, optimizer if is_given else None)
    train(model, optimizer, 9)
    reference = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert reference() is None
    assert run.steps() == [1, 5]


def test_without_an_optimizer_it_follows_one_after_another(run):
    model = Net()
    run.watch(model)
    for _ in range(2):
        train(model, Adam(model.parameters()), 12)
        gc.collect()
    assert run.steps() == [1, 5, 10, 15, 20]


def test_updates_by_hand_are_seen(run):
    model = Net()
    run.watch(model)
    for _ in range(21):
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.01)
            parameter.grad.zero_()
    last = {tag.split("/")[1]: it[-1] for tag, it in run.scalars().items() if tag.endswith("all")}
    ratio = 0.01 * last["grad_norm"][1] / last["weight_norm"][1]
    assert last["update_ratio"] == (20, pytest.approx(ratio, 1e-3))
    assert "max_activation" in last
    assert not run.alerts


def test_an_optimizer_that_steps_less_often_is_waited_for(run):
    model = Net()
    often, seldom = Adam(model.first.parameters()), Adam([*model.parameters()][2:])
    run.watch(model, [often, seldom])
    for step in range(1, 20):
        model.zero_grad()
        loss_of(model).backward()
        often.step()
        if step % 3 == 0:
            seldom.step()
    assert run.steps("watch_layers/update_ratio/head") == run.steps() == [1, 5, 10, 15]
    assert not run.alerts


def test_steps_go_on_from_a_resumed_optimizers_count(run):
    model = Net()
    first, second = Adam(model.parameters()), Adam(model.parameters())
    train(model, first, 12)
    run.watch(model, second)
    second.load_state_dict(first.state_dict())
    train(model, second, 8)
    assert run.steps() == [13, 15, 20]


@pytest.mark.parametrize("kind", [SGD, LBFGS])
def test_the_gradients_of_a_closure_are_read_after_it(run, kind):
    model, x = Net(), torch.randn(8, 4)
    optimizer = kind(model.parameters(), 0.01)
    run.watch(model, optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    optimizer.step(closure)
    expected = norm(it.grad for it in model.parameters())
    assert run.scalars()["watch_layers/grad_norm/all"] == [(1, pytest.approx(expected))]


@pytest.mark.parametrize("fused", [True, False])
def test_a_scalers_gradients_are_unscaled_and_its_overflows_are_not_logged(run, fused):
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = Adam(model.parameters(), fused=fused)
    run.watch(model, optimizer, every=1)
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**20
    scalars = run.scalars()
    assert all(0.01 < value < 100 for _, value in scalars["watch_layers/grad_norm/all"])
    assert all(tag.startswith("watch_layers/") for tag in scalars)
    assert not run.alerts


@pytest.mark.parametrize("given", ["wrapper", "model"])
def test_nothing_is_compiled_again(run, logged, given):
    model, graphs = Net(), []
    model.second.bias.data.fill_(-9)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda it, _: graphs.append(it) or it, fullgraph=True)
    optimizer = Adam(model.parameters())
    run.watch(compiled if given == "wrapper" else model, optimizer)
    train(compiled, optimizer, 16)
    assert len(graphs) == 1
    assert run.steps("watch_layers/grad_norm/second") == [1, 5, 10, 15]
    assert run.only_alert()[0] == "second"
    assert sum("activations of compiled layers" in it for it in logged()) == 1


def test_frozen_and_foreign_tensors_are_left_alone(run, logged):
    class Packed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert "norm" not in function.__name__
            return super().__torch_function__(function, types, args, kwargs)

    model = Net()
    model.frozen = nn.Parameter(torch.full((4,), torch.nan), requires_grad=False)
    model.packed = nn.Parameter(torch.ones(4).as_subclass(Packed))
    run.watch(model, optimizer := Adam(model.parameters()))
    train(model, optimizer)
    assert logged() == [
        "watch leaves out tensors such as 'packed', because they are of type Packed."
    ]
    assert len(run.steps("watch_layers/weight_norm/all")) == 7


def test_a_look_that_fails_costs_only_itself(run, logged, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    model = Net()
    run.watch(model, optimizer := SGD(model.parameters(), 0.01))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_foreach_norm", fail)
        train(model, optimizer, 6)
    train(model, optimizer, 6)
    assert run.steps() == [10]
    (warning,) = logged()
    assert "out of memory" in warning


def test_a_writer_without_a_watchdog_gets_the_alerts_and_a_layer_named_loss_is_no_loss(tmp_path):
    model = nn.Sequential()
    model.loss_head = nn.Linear(4, 1)
    with SummaryWriter(tmp_path) as writer:
        watch(model, optimizer := SGD(model.parameters(), 0), writer=writer, every=5)
        train(model, optimizer, 10)
    assert "loss_head" in read_texts(tmp_path)["alerts/layer/text_summary"][0][1]


def test_torchs_own_writer_will_do(tmp_path):
    from torch.utils.tensorboard import SummaryWriter as TorchWriter

    model = Net()
    with TorchWriter(tmp_path) as writer:
        watch(model, optimizer := Adam(model.parameters()), writer=writer, every=5)
        train(model, optimizer, 5)
    assert len(read_scalars(tmp_path)["watch_layers/update_ratio/head"]) == 2


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model": "net"}, "model must be a torch.nn.Module"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"writer": None}, "writer must be"),
        ({"every": 0}, "every must be at least 1"),
        ({"every": 2.5}, "every must be an integer"),
    ],
)
def test_wrong_arguments_are_refused(run, wrong, message):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        watch(**{"model": model, "writer": run.writer, **wrong})
    assert not hooks_on(model)


def blocks(count, parts="abcdef"):
    return ("wte", *(f"h.{index}.{part}" for index in range(count) for part in parts), "norm")


@pytest.mark.parametrize(
    ("names", "layer", "chart"),
    [
        (blocks(2), "h.1.a", "h.1.a"),
        (blocks(32), "h.17.a", "h.17"),
        (blocks(80), "h.17.a", "h.14..20"),
        (blocks(80), "wte", "wte"),
        (tuple(map(str, range(500))), "12", "0..41"),
        (tuple(f"heads.task{index}x" for index in range(96)), "heads.task1x", None),
    ],
)
def test_a_large_model_is_charted_by_block(names, layer, chart):
    found = charts(names)
    assert 8 < len(set(found.values())) <= MAX_CHARTS
    assert found[layer] == chart or chart is None


def test_a_layer_that_an_alert_has_named_gets_charts_of_its_own(run):
    model = nn.Sequential(*(nn.LayerNorm(4) for _ in range(100)), nn.Linear(4, 1))
    optimizer = Adam(it for name, it in model.named_parameters() if not name.startswith("70."))
    run.watch(model, optimizer)
    train(model, optimizer, 15)
    assert run.steps("watch_layers/grad_norm/70") == [15]
    assert len(run.scalars()) <= 4 * (MAX_CHARTS + 2)
