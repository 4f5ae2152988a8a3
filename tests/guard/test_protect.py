"""`protect` in loops that know nothing of it."""

import contextlib
import copy
import gc
import io
import os
import pickle
import signal
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import mse_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from support.chat_server import ChatServer
from support.cli import only_run
from support.culprits import Net, assert_identical, mse, shuffled, snapshot, table, with_target
from support.plain_loops import BAD, GOOD, HUGE, LOOPS, Loop, adam, fused
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog, Webhook, protect
from trainhealth._guard.spikes import SpikeRule
from trainhealth._model.optimizers import squared_norms_of
from trainhealth._watchdog.watchdog import core_of


@pytest.fixture(params=LOOPS)
def options(request):
    return LOOPS[request.param]


@pytest.mark.parametrize("bad", [BAD, HUGE], ids=["nan", "spike"])
def test_a_bad_step_reaches_neither_weights_nor_optimizer_nor_buffers(options, bad):
    loop = Loop(**({**options, "scaler": 0.25} if "scaler" in options else options))
    guard = loop.protect()  # which finds the scaler by itself
    before = loop.train([GOOD] * 20).state()
    loop.train([bad, GOOD][: loop.accumulate])
    assert_identical(loop.state(), before)
    assert guard.skipped == len(guard.findings) == 1
    assert not torch.equal(loop.train([GOOD] * 8).model.hidden.weight, before[0]["hidden.weight"])


def test_bad_data_in_a_row_gives_one_alert_and_stops_the_run_only_much_later(options):
    loop, alerts = Loop(**options), []
    guard = loop.protect(watchdog=Watchdog(2, alerts=alerts.append), scaler=loop.scaler)
    steps = [GOOD, *[BAD] * 39] * 2 + [GOOD]
    loop.train([batch for batch in steps for _ in range(loop.accumulate)])
    assert [alert.kind for alert in alerts if alert.kind != "finding"] == ["nonfinite"]
    assert len(guard.findings) == 4
    with pytest.raises(NonFiniteLossError, match="data was bad for 40 steps") as raised:
        loop.train([BAD] * 90)
    assert (raised.value.first_step, raised.value.step) == (81, 120)
    assert raised.value.findings[0].step == 81


def test_bad_data_does_not_hide_a_model_that_dies_in_the_middle_of_it():
    loop = Loop()
    loop.protect()
    loop.train([GOOD] * 3 + [BAD] * 8).kill()
    with pytest.raises(NonFiniteLossError, match="11 to 15") as raised:
        loop.train([BAD] * 5)
    assert [finding.verdict for finding in raised.value.findings] == ["weights"]


def test_report_agrees_with_the_guard_about_bad_data(tmp_path):
    for name, count in (("outlasted", 30), ("endless", 200)):
        loop = Loop(nn.Linear(4, 1))
        with SummaryWriter(tmp_path / name, watchdog=Watchdog()) as writer:
            guard = loop.protect(writer=writer)
            with contextlib.suppress(NonFiniteLossError):
                for step, batch in enumerate([GOOD] * 9 + [BAD] * count + [GOOD] * 9):
                    loss = loop.loss(batch)
                    loss.backward()
                    loop.step()
                    writer.add_scalar("train/loss", loss, step)
        assert guard.skipped == min(count, 100)
    assert only_run(tmp_path / "outlasted")["verdict"] == "healthy"
    assert only_run(tmp_path / "endless")["verdict"] == "dead"


def test_copies_and_pickles_hold_nothing_of_ours_and_remove_leaves_no_trace():
    def traces():
        owners = [loop.model, *loop.optimizers, loop.scaler]
        tables = [it for it in vars(loop.model).values() if hasattr(it, "move_to_end")]
        return [set(vars(it)) for it in owners], [(list(it), vars(it).copy()) for it in tables]

    loop = Loop(scaler=2.0).train([GOOD])
    loop.model.register_forward_hook(ignore)
    before, step = traces(), loop.optimizers[0].step
    guard = loop.protect(scaler=loop.scaler)
    loop.train([GOOD])
    saved = io.BytesIO()
    torch.save(loop.model, saved)
    assert b"trainhealth" not in saved.getvalue() + pickle.dumps([loop.optimizers, loop.scaler])
    twin = copy.deepcopy(loop.model)
    assert (list(twin._forward_hooks.values()), twin._forward_pre_hooks) == ([ignore], {})

    guard.remove()
    assert traces() == before
    assert loop.optimizers[0].step is step
    assert loop.train([BAD]).model.rest[0].running_mean.isnan().all()


def ignore(*_):
    pass


def test_a_protected_model_can_be_scripted_and_stays_protected(tmp_path):
    loop = Loop(nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)))
    with SummaryWriter(tmp_path) as writer:
        guard = loop.protect(writer=writer, watch_every=1)
        scripted = torch.jit.script(loop.train([GOOD] * 3).model)
        assert torch.equal(scripted(GOOD[0]), loop.model(GOOD[0]))
        assert loop.train([BAD]).model[1].running_mean.isfinite().all()
    assert "row 2) causes it" in str(guard.findings[0])


def test_a_model_with_a_traced_part_is_protected():
    part = torch.jit.trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), GOOD[0])
    loop = Loop(nn.Sequential(part, nn.BatchNorm1d(4), nn.Linear(4, 1)))
    guard = loop.protect(rollback=True)
    before = loop.train([GOOD] * 3).state()
    assert_identical(loop.train([BAD]).state(), before)
    assert guard.skipped == 1


def with_fake_tensors(model):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return model(torch.empty(8, 4)).shape


TRACERS = {
    "jit": lambda model: len(list(torch.jit.trace(model, GOOD[0]).inlined_graph.nodes())),
    "make_fx": lambda model: len(make_fx(model)(GOOD[0]).graph.nodes),
    "fake tensors": with_fake_tensors,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_sees_nothing_of_ours_and_training_goes_on(tracer, tmp_path):
    def train(protects):
        torch.manual_seed(0)
        loop = Loop(nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)))
        guard = protects and loop.protect(writer=writer, watch_every=1)
        traced = TRACERS[tracer](loop.train([GOOD] * 3).model)
        return traced, guard and guard.skipped, loop.train([GOOD] * 3).state()

    with SummaryWriter(tmp_path) as writer:
        assert_identical(train(protects=True), train(protects=0))


def test_protecting_an_optimizer_again_replaces_the_earlier_guard():
    loop = Loop()
    first, second = loop.protect(), loop.protect()
    loop.train([GOOD, BAD])
    assert (first.skipped, second.skipped, len(loop.model._forward_hooks)) == (0, 1, 1)


def test_a_scheduler_may_come_after_the_guard_and_outlast_it():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = protect(model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for batch in (BAD, GOOD, BAD):
        mse(model, batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if batch is GOOD:
            guard.remove()
    assert (guard.skipped, scheduler.get_last_lr()) == (1, [0.0125])
    assert model.hidden.weight.isnan().all()


@pytest.mark.parametrize(
    ("order", "builtin"),
    [
        ("before", False),
        ("after", False),
        ("after", True),
        ("in place", False),
        ("around the loss", False),
    ],
)
def test_a_compiled_model_is_compiled_once_and_whole(order, builtin):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, options = [], {"backend": backend, "fullgraph": True}
    torch.compiler.reset()
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
    loop = Loop(nn.Sequential(*layers) if builtin else Net(), clip=True)
    if order == "before":
        loop.model = loop.called = torch.compile(loop.model, **options)
    guard = loop.protect()
    if order == "after":
        loop.called = torch.compile(loop.model, **options)
    elif order == "in place":
        loop.model.compile(**options)
    elif order == "around the loss":
        loop.loss = torch.compile(loop.loss, **options)
    before = loop.train([GOOD] * 10).state()
    assert_identical(loop.train([BAD, HUGE]).state(), before)
    loop.train([GOOD])
    assert (guard.skipped, len(graphs)) == (2, 1)


class Parts(nn.Module):
    """The loop calls its parts, and never the model itself."""

    def __init__(self):
        super().__init__()
        self.net = Net()


class WithLoss(Net):
    def forward(self, x, y):
        prediction = super().forward(x)
        return {"loss": mse_loss(prediction, y), "prediction": prediction}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["parts", "dict", "script"])
def test_the_loss_is_known_however_the_model_is_called(kind):
    scripted = nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1))
    model = {"parts": Parts, "dict": WithLoss, "script": lambda: torch.jit.script(scripted)}[kind]()
    loop, watchdog, losses = Loop(model, accumulate=2, clip=True), Watchdog(), []
    if kind == "dict":
        loop.loss = lambda batch: model(*batch)["loss"]
    loop.called, loop.before_backward = getattr(model, "net", model), losses.append
    guard = loop.protect(watchdog=watchdog)
    before = loop.train([GOOD] * 20).state()
    assert_identical(loop.train([GOOD, BAD, HUGE, GOOD]).state(), before)
    assert [str(it).split(" at ")[0] for it in guard.findings] == [
        "Non-finite loss",
        "Extreme loss",
    ]
    judged = core_of(watchdog).detector_of("guard/loss").last_finite
    assert judged == (9, pytest.approx((losses[18] + losses[19]).item() / 2))


def test_an_infinite_loss_is_skipped_though_its_gradient_is_finite():
    loop = Loop()
    loop.loss = lambda batch: mse(loop.model, batch) + float("inf")
    guard, before = loop.protect(), loop.state()
    assert_identical(loop.train([GOOD]).state(), before)
    assert guard.skipped == 1


def by_hand(loop, batch):
    """Gradients that no call of `backward` has made."""
    parameters = list(loop.model.parameters())
    for parameter, it in zip(
        parameters, torch.autograd.grad(loop.loss(batch), parameters), strict=True
    ):
        parameter.grad = it
    loop.step()


def test_gradients_alone_are_enough_and_a_logged_loss_shows_the_curve(tmp_path):
    loop, alerts = Loop(Parts()), []
    loop.called = loop.model.net
    with SummaryWriter(tmp_path) as writer:
        guard = loop.protect(writer=writer, watchdog=Watchdog(3, alerts=alerts.append))
        for step in range(200):
            by_hand(loop, GOOD)
            writer.add_scalar("train/loss", 1.0 if step < 150 else 50.0, step)
        before = loop.state()
        by_hand(loop, BAD), by_hand(loop, BAD)
        with pytest.raises(NonFiniteLossError, match="'guard/grad_norm' was NaN for 3 steps"):
            by_hand(loop, BAD)
    assert_identical(loop.state(), before)
    assert guard.skipped == 3
    assert ("divergence", "train/loss") in {(it.kind, it.tag) for it in alerts}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_generators_bad_pass_through_a_critic_does_not_cost_the_critic_a_step(set_to_none):
    critic = Loop()
    guard = critic.protect()
    for batch in (GOOD, BAD, GOOD):
        critic.optimizers[0].zero_grad(set_to_none)
        critic.loss(GOOD).backward()
        critic.optimizers[0].step()
        critic.loss(batch).backward()
    assert guard.skipped == 0


def test_a_skipped_step_keeps_the_buffers_of_a_checkpoint_that_was_just_loaded():
    loop, best = Loop(), Loop().train([GOOD] * 5).model.state_dict()
    loop.protect()
    loop.train([GOOD]).loss(GOOD)  # a validation that has forgotten no_grad
    loop.model.load_state_dict(best)
    assert_identical(loop.train([BAD]).model.state_dict(), best)


def test_a_models_loss_may_come_after_its_scores():
    class ScoresFirst(nn.Linear):
        def forward(self, x, labels):
            scores = super().forward(x)
            return scores, nn.functional.cross_entropy(scores, labels, ignore_index=-1)

    loop = Loop(ScoresFirst(4, 3), accumulate=2)
    loop.model = loop.called = torch.compile(loop.model, backend="aot_eager")
    loop.loss, guard = lambda batch: loop.called(*batch)[1], loop.protect()
    loop.train([LABELLED, LABELLED, LABELLED, (GOOD[0], torch.full((8,), -1))])
    assert guard.skipped == 0


def test_optimizers_that_take_turns_are_each_checked():
    critic, maker = Net(), nn.Linear(4, 4)
    optimizers = [torch.optim.Adam(it.parameters()) for it in (critic, maker)]
    protect(nn.ModuleList([critic, maker]), optimizers, watchdog=Watchdog(3))
    before = snapshot(maker)

    def train():
        for _ in range(5):
            for optimizer, inputs in zip(optimizers, (GOOD[0], maker(BAD[0])), strict=True):
                critic.zero_grad(), maker.zero_grad()
                critic(inputs).mean().backward()
                optimizer.step()

    with pytest.raises(NonFiniteLossError, match=r"\(0 to 2\)"):
        train()
    assert_identical(snapshot(maker), before)


class Gan:
    """The maker steps after every sixth step of the critic. Each is zeroed just before its pass."""

    def __init__(self):
        self.critic, self.maker = Net(), nn.Linear(4, 4)
        self.optimizers = [torch.optim.Adam(it.parameters()) for it in (self.critic, self.maker)]
        self.guard = protect(nn.ModuleList([self.critic, self.maker]), self.optimizers)

    def train(self, bad_for_critic=(), bad_for_maker=()):
        for step in range(40):
            self.turn(0, (BAD if step in bad_for_critic else GOOD)[0])
            if step % 6 == 0:
                self.turn(1, self.maker((BAD if step in bad_for_maker else GOOD)[0]))
        return self

    def turn(self, player, inputs):
        self.optimizers[player].zero_grad()
        self.critic(inputs).square().mean().backward()
        self.optimizers[player].step()


@pytest.mark.parametrize("bad", [{"bad_for_maker": [12]}, {"bad_for_critic": [15]}])
def test_one_bad_turn_in_a_gan_costs_one_step_and_no_buffer(bad):
    gan = Gan().train(**bad)
    assert gan.guard.skipped == 1
    assert all(it.isfinite().all() for it in gan.critic.state_dict().values())


def test_a_batch_that_has_passed_one_players_turn_is_not_its_own_control():
    gan = Gan()
    for real, _ in gan.guard.track(DataLoader(table(bad=[19]), 8)):
        gan.turn(1, gan.maker(GOOD[0]))
        gan.turn(0, real)
    assert [it.samples for it in gan.guard.findings] == [(19,)]


def test_an_optimizer_that_fails_at_each_of_its_rare_turns_stops_the_run():
    with pytest.raises(NonFiniteLossError, match=r"steps 6 to 30"):
        Gan().train(bad_for_maker=range(6, 40))


def test_a_closure_is_protected_unless_the_optimizer_needs_one():
    def closure():
        optimizer.zero_grad()
        loss = mse(model, batch)
        loss.backward()
        return loss

    model = Net()
    with pytest.raises(ValueError, match="LBFGS cannot be skipped: it needs a closure"):
        protect(model, torch.optim.LBFGS(model.parameters()))
    optimizer = torch.optim.Adam(model.parameters())
    guard, batch = protect(model, optimizer), GOOD
    optimizer.step(closure)
    before, batch = snapshot(model, optimizer), BAD
    assert optimizer.step(closure=closure).isnan()
    assert_identical(snapshot(model, optimizer), before)
    assert guard.skipped == 1


def test_a_run_that_is_dead_from_the_start_is_stopped_though_its_scaler_never_steps():
    loop = Loop(scaler=2.0**8).kill()
    loop.protect()
    with pytest.raises(NonFiniteLossError, match="0 to 4"):
        loop.train([GOOD] * 6)


def test_so_is_one_whose_gradient_alone_is_never_finite():
    loop = Loop(Net(middle=lambda x: x + (x - x).sqrt()), scaler=2.0**8)
    loop.protect()
    with pytest.raises(NonFiniteLossError) as raised:
        loop.train([GOOD] * 40)
    assert raised.value.findings[0].op == "SqrtBackward0"


@pytest.mark.parametrize("optimizers", [adam, fused])
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_scale_that_grows_without_bound_under_bfloat16_changes_nothing(
    optimizers, clip, is_given
):
    def train(is_protected):
        loop, watchdog = Loop(optimizers=optimizers, clip=clip), Watchdog()
        scaler = loop.scaler = torch.amp.GradScaler("cpu", 2.0**60, 4.0, growth_interval=1)
        guard = is_protected and loop.protect(
            watchdog=watchdog, scaler=scaler if is_given else None
        )
        for _ in range(60):
            with torch.autocast("cpu", torch.bfloat16):
                loss = 3 * loop.loss(GOOD)
            scaler.scale(loss).backward()
            loop.step()
        if guard:
            assert (guard.skipped, guard.findings) == (0, [])
            judged = core_of(watchdog).detector_of("guard/loss").last_finite
            assert judged == (59, pytest.approx(loss.item()))
        assert scaler.get_scale() > 2.0**120
        return loop.state()

    assert_identical(train(True), train(False))


@pytest.mark.parametrize("scaled", [False, True])
def test_the_empty_step_of_a_distributed_checkpoint_is_no_step(scaled):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    loop = Loop(scaler=4.0 if scaled else None)
    guard = loop.protect(scaler=loop.scaler)
    assert get_state_dict(loop.model, loop.optimizers[0])[1]["state"]
    loop.train([GOOD] * 2)
    assert guard.state_dict()["step"] == 2


class Sam(torch.optim.Optimizer):
    """It moves the weights along their gradient before it calls its closure, and back after."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        before = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter += 0.05 * parameter.grad
        self.zero_grad()
        torch.enable_grad()(closure)()
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old - 0.01 * parameter.grad)


@pytest.mark.parametrize("batches", [(BAD, BAD), (HUGE, HUGE), (GOOD, BAD)])
def test_a_bad_step_of_sam_leaves_the_weights_where_they_were(batches):
    def step(first, second):
        mse(model, first).backward()
        optimizer.step(lambda: mse(model, second).backward())
        optimizer.zero_grad()
        return snapshot(model.hidden)

    model = Net()
    optimizer = Sam(model.parameters())
    protect(model, optimizer)
    states = [step(GOOD, GOOD) for _ in range(12)]
    assert_identical(step(*batches), states[-1])
    assert not torch.equal(step(GOOD, GOOD)[0]["weight"], states[-1][0]["weight"])
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_the_loss_of_another_threads_backward_pass_is_not_ours():
    def wait_in_backward():
        other = torch.ones((), requires_grad=True) * float("nan")
        other.register_hook(lambda _: (has_begun.set(), may_end.wait(60))[:0] or None)
        other.backward()

    loop, has_begun, may_end = Loop(), threading.Event(), threading.Event()
    guard, thread = loop.protect(), threading.Thread(target=wait_in_backward)
    thread.start()
    assert has_begun.wait(60)
    by_hand(loop, GOOD)
    may_end.set()
    thread.join()
    assert (guard.skipped, guard.state_dict()["step"]) == (0, 1)


def test_a_signal_handler_runs_only_once_the_replays_are_undone(tmp_path):
    def loss_fn(batch):
        loss = loop.loss(batch)
        if not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))
        return loss

    def save(*_):
        saved.append(snapshot(loop.model))
        writer.add_scalar("preempted", 1.0, 0)

    loop, sent, saved = Loop(), [], []
    with SummaryWriter(tmp_path) as writer:
        guard, previous = loop.protect(loss_fn), signal.signal(signal.SIGTERM, save)
        try:
            loop.train(guard.track([GOOD, BAD]))
        finally:
            assert signal.signal(signal.SIGTERM, previous) is save
        assert "preempted" in writer.counts()
    assert_identical(saved, [snapshot(loop.model)])


@pytest.mark.parametrize("options", [{}, {"rollback": True}])
def test_a_model_that_the_program_drops_is_freed(options):
    loop = Loop(scaler=4.0)
    loop.protect(loop.loss, **options)
    loop.train([GOOD, BAD, GOOD]).loss(GOOD)
    weight = weakref.ref(loop.model.hidden.weight)
    del loop
    gc.collect()
    assert weight() is None


class Lookahead(torch.optim.Optimizer):
    """As the common ones, it never calls `Optimizer.__init__`, and so runs no hooks."""

    def __init__(self, base):
        self._base, self.param_groups, self.state = base, base.param_groups, base.state

    def step(self):
        self._base.step()


def test_a_wrapper_around_an_optimizer_is_protected_and_watched(tmp_path):
    model = Net()
    optimizer = Lookahead(torch.optim.Adam(model.parameters()))
    with SummaryWriter(tmp_path) as writer:
        guard = protect(model, optimizer, writer=writer)
        for batch in (GOOD, BAD, GOOD):
            model.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        assert (guard.skipped, "watch_layers/update_ratio/hidden" in writer.counts()) == (1, True)


def test_deepspeed_is_refused_at_set_up():
    with pytest.raises(ValueError, match="cannot be skipped under DeepSpeed"):
        protect(Net(), type("DeepSpeedZeroOptimizer", (), {"param_groups": []})())


@pytest.mark.parametrize("scaled", [False, True])
def test_the_explicit_calls_work_under_protect_too(scaled):
    loop = Loop(scaler=4.0 if scaled else None)
    guard, stepped = loop.protect(loop.loss, scaler=loop.scaler), []
    for batch in guard.track(DataLoader(table(24, bad=[9]), 8)):
        loop.scaler.scale(guard.loss(batch)).backward()
        stepped.append(guard.step())
        loop.model.zero_grad()
    assert (stepped, guard.findings[0].samples) == ([True, False, True], (9,))
    assert guard.state_dict()["step"] == 3


def test_an_error_in_the_model_gains_the_batch_as_a_note():
    loop = Loop(nn.Embedding(8, 1))
    guard = loop.protect()
    loop.loss = lambda batch: loop.model(batch).mean()
    with pytest.raises(IndexError) as raised:
        loop.train(guard.track(DataLoader(range(9), 3)))
    assert raised.value.__notes__ == [str(guard.findings[0])]
    assert guard.findings[0].batch == (6, 7, 8)


# Spikes and buffers.


def test_a_rare_task_with_a_larger_loss_is_learned_with_one_alert():
    torch.manual_seed(0)
    model, alerts = nn.Linear(4, 2), []
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    guard = protect(model, optimizer, watchdog=Watchdog(alerts=alerts.append))
    for step in range(1200):
        is_rare = step % 12 == 11
        targets = 25 * is_rare + 0.5 * torch.randn(8)
        loss = mse_loss(model(torch.randn(8, 4))[:, int(is_rare)], targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (guard.skipped, loss.item() < 10) == (8, True)
    (alert,) = [alert for alert in alerts if alert.kind != "finding"]
    assert alert.message.startswith("Extreme steps keep coming")


@pytest.mark.parametrize("is_tracked", [False, True])
def test_one_label_in_the_wrong_unit_is_skipped_in_each_epoch(is_tracked):
    loop, loader = Loop(), shuffled(with_target(1e4, [21], size=64))
    guard = loop.protect()
    loop.train([GOOD] * 8)
    for _ in range(20):
        loop.train(guard.track(loader) if is_tracked else loader)
    assert guard.skipped == 20


def test_a_rare_large_reward_in_one_state_is_learned_in_the_end():
    loop = Loop(nn.Linear(4, 1))
    guard = loop.protect()
    loop.train(([GOOD] * 9 + [HUGE]) * 60)
    assert 8 < guard.skipped < 50


@pytest.mark.parametrize(("first", "skipped"), [(0, 2), (3, 3)])
def test_an_extreme_sample_in_the_first_steps_does_not_raise_the_bar(first, skipped):
    loop = Loop()
    guard = loop.protect()
    loop.train([HUGE if step % 12 == first else GOOD for step in range(36)])
    assert guard.skipped == skipped


def test_spikes_can_be_let_through():
    loop = Loop()
    guard = loop.protect(skip_spikes=False)
    loop.train([GOOD] * 20 + [HUGE])
    assert guard.skipped == 0


def test_a_hard_sample_after_convergence_is_no_spike():
    rule = SpikeRule()
    for step in range(2000):
        rule.note_applied([2.3 * 0.99**step, 5 * 0.99**step])
    loss_limit, norm_limit = map(rule.limit, (0, 1))
    assert 9 < loss_limit < 100
    assert 20 < norm_limit < 200


def test_a_buffer_that_turns_infinite_under_a_finite_loss_is_named_and_put_back():
    loop = Loop()
    guard = loop.protect()
    before = snapshot(loop.train([GOOD] * 2).model.rest[0])
    loop.train([table(8, bad=[2], value=1e21)[:]])
    assert_identical(
        *(
            {k: it[k] for k in it if "running" in k}
            for it in (snapshot(loop.model.rest[0])[0], before[0])
        )
    )
    assert "'rest.0.running_var'" in str(guard.findings[0])


@pytest.mark.parametrize("bad_step", [0, 1, 9])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_large_buffer_that_the_forward_pass_changes_is_put_back(through_data, bad_step):
    def update(x):
        (model.codebook.data if through_data else model.codebook)[0].lerp_(x.detach().mean(), 0.1)
        return x

    model = Net(middle=update)
    model.register_buffer("codebook", torch.ones(1024, 512))
    loop = Loop(model)
    loop.protect()
    before = loop.train([GOOD] * bad_step).model.codebook.clone()
    assert torch.equal(loop.train([BAD]).model.codebook, before)


def test_a_buffer_that_is_meant_to_be_infinite_does_not_freeze_the_others():
    model = Net(middle=lambda x: (model.lowest.fill_(-float("inf")), x)[1])
    model.register_buffer("lowest", torch.zeros(()))
    loop = Loop(model)
    guard = loop.protect()
    loop.train([GOOD] * 20)
    assert (guard.skipped, model.rest[0].num_batches_tracked) == (0, 15)


# Waiting.


class Reads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_reads_the_device_once(is_fused, accumulate, monkeypatch):
    loop = Loop(optimizers=lambda it: [torch.optim.SGD(it.parameters(), 0.1, 0.9, fused=is_fused)])
    loop.accumulate = accumulate
    loop.protect()
    loop.train([GOOD] * 2 * accumulate)
    lists, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda it: lists.append(1) or tolist(it))
    with Reads() as reads:
        loop.train([GOOD] * 5 * accumulate)
    assert reads.count + len(lists) == 5


def test_findings_neither_wait_for_a_webhook_nor_pass_its_throttle(monkeypatch):
    monkeypatch.setattr("trainhealth._guard.findings._MAX_ALERTS", 100)
    loop = Loop(nn.Linear(4, 1))
    with ChatServer() as server:
        server.open.clear()  # it hangs
        webhook = Webhook(server.url)
        guard = loop.protect(watchdog=Watchdog(alerts=webhook))
        loop.train(guard.track(DataLoader(table(112, bad=range(4, 112, 8)), 4)))
        assert len(guard.findings) == 14
        assert len(server.bodies) <= 1, "training has ended while the first is still under way"
        server.open.set()
        deadline = time.monotonic() + 20
        while len(server.bodies) < 10 and time.monotonic() < deadline:
            time.sleep(0.01)
        loop.train(guard.track(DataLoader(table(124, bad=[121]), 4)))
        assert len(server.bodies) == 10, "a burst, and the others at their time"
        webhook.flush()


def test_memory_does_not_grow_with_passes_that_no_step_follows():
    loop, inputs = Loop(), []
    loop.protect()
    for _ in range(200):
        x = GOOD[0].clone()
        inputs.append(weakref.ref(x))
        loop.model(x)
    gc.collect()
    assert sum(it() is not None for it in inputs) <= 65


# State.


@pytest.mark.parametrize(("is_dead", "last"), [(True, 22), (False, 79)])
def test_the_state_goes_through_a_checkpoint_and_a_streak_with_it(tmp_path, is_dead, last):
    loop = Loop()
    guard = loop.protect(watchdog=Watchdog(3))
    loop.train([GOOD] * 20)
    (loop.kill() if is_dead else loop).train([BAD] * 2)
    torch.save(guard.state_dict(), tmp_path / "guard.pt")
    guard = loop.protect(watchdog=Watchdog(3))
    guard.load_state_dict(torch.load(tmp_path / "guard.pt", weights_only=True))
    with pytest.raises(NonFiniteLossError, match=f"20 to {last}"):
        loop.train([BAD] * 60)
    assert guard.skipped == last - 19
    with pytest.raises(ValueError, match="Cannot load the guard's state: it has no key 'version'"):
        guard.load_state_dict({})


# Naming the sample with no loss_fn, and steps without labels.


@pytest.mark.parametrize("fault", ["input", "target", "huge target"])
def test_with_no_loss_fn_the_sample_is_named_all_the_same(options, fault):
    dataset = table(192, bad=[171] if fault == "input" else [])
    if fault != "input":
        dataset.tensors[1][171] = 1e4 if fault == "huge target" else float("nan")
    loop = Loop(**options)
    guard = loop.protect(scaler=loop.scaler)
    loop.train(guard.track(DataLoader(dataset, 8)))
    assert [it.samples for it in guard.findings] == [(171,)]


def classifier(**options):
    torch.manual_seed(0)
    loop = Loop(nn.Linear(4, 3), **options)
    loop.loss = lambda batch: nn.functional.cross_entropy(loop.model(batch[0]), batch[1])
    return loop


LABELLED, UNLABELLED = (GOOD[0], torch.arange(8) % 3), (GOOD[0], torch.full((8,), -100))


def test_steps_without_labels_stop_a_run_only_if_it_has_no_others():
    loop = classifier()
    guard = loop.protect()
    before = loop.train(guard.track([LABELLED])).state()
    assert_identical(loop.train(guard.track([UNLABELLED] * 10)).state(), before)
    assert "-100" in str(guard.findings[0])
    with pytest.raises(NonFiniteLossError, match="12 to 111"):
        loop.train(guard.track([LABELLED] + [UNLABELLED] * 100))


def test_a_batch_without_labels_does_not_cost_the_others_of_its_step():
    batches = [LABELLED, UNLABELLED] * 30
    loop = classifier(accumulate=2)
    guard = loop.protect()
    loop.train(guard.track(batches))
    assert_identical(loop.state(), classifier(accumulate=2).train(batches).state())


def test_a_device_that_is_lost_on_a_line_of_the_loop_leaves_the_batch_named(monkeypatch):
    def train():
        for batch in guard.track(DataLoader(table(), 4)):
            loop.loss(batch)
            raise lost

    lost = RuntimeError("CUDA error: device-side assert triggered")
    monkeypatch.setattr("trainhealth._guard.step.device_error", lambda model: lost)
    loop = Loop()
    guard = loop.protect()
    with pytest.raises(RuntimeError, match="device-side"):
        train()
    assert [it.batch for it in guard.findings] == [(0, 1, 2, 3)]


def test_the_guard_goes_on_after_a_pass_that_ctrl_c_has_ended():
    def interrupt(x):
        raise KeyboardInterrupt

    loop = Loop(Net(front=interrupt))
    guard = loop.protect()
    with pytest.raises(KeyboardInterrupt):
        loop.train([GOOD])
    loop.model.front.function = None
    loop.train(guard.track(DataLoader(table(bad=[20]), 8)))
    assert [it.samples for it in guard.findings] == [(20,)]


def test_a_running_mean_that_one_skipped_step_has_spoiled_does_not_stop_the_run(tmp_path, logged):
    loop, losses = Loop(), []

    def log_mean(loss):
        losses.append(loss.item())
        writer.add_scalar("train/loss", sum(losses) / len(losses), len(losses))

    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop.after_step = log_mean
        guard = loop.protect(writer=writer, rollback=True)
        loop.train([GOOD, BAD] + [GOOD] * 30)
        assert (guard.skipped, guard.rollbacks) == (1, 0)
    assert sum("running mean" in line for line in logged()) == 1


@pytest.mark.parametrize("accumulate", [2, 3, 8])
def test_nor_does_one_that_is_logged_for_each_batch_of_a_step(tmp_path, accumulate):
    loop, losses = Loop(accumulate=accumulate), []

    def log_mean(loss):
        losses.append(loss.item())
        writer.add_scalar("train/loss", sum(losses) / len(losses), len(losses))

    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop.before_backward = log_mean
        guard = loop.protect(writer=writer)
        loop.train([GOOD] * 9 + [BAD] + [GOOD] * 22)
    assert guard.skipped == 1
    assert only_run(tmp_path)["verdict"] == "healthy"


def test_failures_in_a_row_that_name_nobody_are_announced_once():
    alerts, loop = [], Loop()
    guard = loop.protect(watchdog=Watchdog(alerts=alerts.append))
    loop.train(guard.track(DataLoader(table(48, bad=range(8, 40)), 8)))
    assert (guard.skipped, [it.kind for it in alerts]) == (4, ["finding"])


def test_steps_without_labels_do_not_stop_the_run_through_its_log(tmp_path):
    loop = classifier()
    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        loop.after_step = lambda loss: writer.add_scalar("loss", loss)
        guard = loop.protect(writer=writer)
        loop.train(guard.track([LABELLED] + [UNLABELLED] * 10 + [LABELLED]))
    assert guard.skipped == 10


def test_a_layer_watcher_comes_with_a_writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        loop = Loop()
        loop.protect(writer=writer, watch_every=5)
        loop.train([GOOD] * 12)
        assert "watch_layers/grad_norm/hidden" in writer.counts()


def test_the_norm_is_right_for_gradients_of_any_form():
    large = torch.randn(4, 8, 32, 32)
    tensors = [large, large.to(memory_format=torch.channels_last), large[0, 0].bfloat16()]
    tensors += [torch.randn(3, dtype=torch.complex64), torch.eye(3).to_sparse(), torch.ones(0)]
    tensors += [torch.full((9,), 300.0).half(), torch.ones(2).double()]
    expected = sum(it.to_dense().abs().double().square().sum() for it in tensors)
    assert float(sum(squared_norms_of(tensors))) == pytest.approx(float(expected), rel=1e-5)
