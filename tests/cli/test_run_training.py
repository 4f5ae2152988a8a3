"""What `trainhealth run` does to the training of scripts that know nothing of it."""

import json
import os
import re
import sys
import textwrap
from subprocess import PIPE, Popen

import pytest

from support.chat_server import ChatServer
from support.cli import only_run
from support.processes import ROOT, run_python

PRELUDE = """
import gc, json, sys, time, weakref
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

NAN = float("nan")
torch.manual_seed(0)
X = torch.randn(96, 4)
Y = X.sum(1, keepdim=True) + 0.3 * torch.randn(96, 1)

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))

def batches(steps, **options):
    loader = DataLoader(TensorDataset(X, Y), 8, **options)
    assert len(iter(loader)) == 12
    return zip(range(steps), (batch for _ in range(steps) for batch in loader))

def train(model, steps=60, spoil_at=None, log=lambda step, loss: None, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step, (x, y) in batches(steps, **options):
        if step == spoil_at:
            next(model.parameters()).data.fill_(NAN)
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        log(step, loss.item())
    return model

def show(model):
    print(json.dumps([each.tolist() for each in model.state_dict().values()]))
"""


class Done:
    def __init__(self, status, out, err, alerts):
        self.status, self.out, self.err = status, out, err
        self.lines = re.findall("trainhealth: (.*)", err)
        self.summaries = [line.split(" For more")[0] for line in self.lines if "For more" in line]
        self.folders = re.findall("trainhealth report (.*)", err)
        self.alerts, self.kinds = alerts, [alert["kind"] for alert in alerts]


@pytest.fixture(scope="module")
def preloaded():
    command = [sys.executable, ROOT / "tests/support/preloaded.py"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment) as process:
        yield process


@pytest.fixture
def run(tmp_path, preloaded):
    def start(code, *flags, plain=False, for_real=False):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(code))
        arguments = [] if plain else ["run", *flags, "train.py"]
        with ChatServer() as server:
            environment = {"TRAINHEALTH_WEBHOOK": server.url}
            if for_real:
                options = {"cwd": tmp_path, "env": os.environ | environment, "check": False}
                done = run_python("-m", "trainhealth", *arguments, **options)
                return Done(done.returncode, done.stdout, done.stderr, server.bodies)
            request = json.dumps([str(tmp_path), arguments, environment])
            print(request, file=preloaded.stdin, flush=True)
            status = int(preloaded.stdout.readline())
        out, err = ((tmp_path / name).read_text() for name in ("out.txt", "err.txt"))
        return Done(status, out, err, server.bodies)

    return start


EVERY_LOOP = """
    show(train(Net(), shuffle=True, num_workers=1))

    # Accumulation under a GradScaler, whose first steps overflow, with two optimizers.
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    weights = list(model.parameters())
    optimizers = [torch.optim.SGD(part, 0.03) for part in (weights[:2], weights[2:])]
    for step, (x, y) in batches(60):
        scaler.scale(mse_loss(model(x), y) / 2).backward()
        if step % 2:
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    show(torch.jit.script(model))

    # Adversarial training: a new optimizer for each batch raises the loss.
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step, (x, y) in batches(25):
        noise = nn.Parameter(torch.zeros_like(x))
        attack = torch.optim.SGD([noise], 0.01)
        for _ in range(3):
            attack.zero_grad()
            (-1e3 * mse_loss(model(x + noise.clamp(-0.1, 0.1)), y)).backward()
            attack.step()
        optimizer.zero_grad()
        mse_loss(model(x + noise.detach().clamp(-0.1, 0.1)), y).backward()
        optimizer.step()
    show(model)

    # A GAN.
    generator, critic = nn.Linear(4, 4), Net()
    of_generator, of_critic = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for step, (x, y) in batches(30):
        fake = generator(torch.randn(8, 4))
        critic.zero_grad()
        mse_loss(critic(x), torch.ones(8, 1)).backward()
        mse_loss(critic(fake.detach()), torch.zeros(8, 1)).backward()
        of_critic.step()
        generator.zero_grad()
        mse_loss(critic(fake), torch.ones(8, 1)).backward()
        of_generator.step()
    show(generator)
"""


@pytest.mark.parametrize("flags", [[], ["--rollback"]], ids=["watched", "protected"])
def test_healthy_loops_end_as_they_would_and_each_is_one_run(run, flags):
    done = run(EVERY_LOOP, *flags)
    assert (done.status, done.alerts) == (0, []), done.err
    assert done.out == run(EVERY_LOOP, plain=True).out
    counts = sorted(re.match(r"\w+: \d+ steps", line)[0] for line in done.summaries)
    assert counts == ["Linear: 30 steps", *(f"Net: {steps} steps" for steps in (25, 30, 30, 60))]
    assert done.lines[0].startswith("protecting Net, with rollback" if flags else "watching Net")
    assert len(done.lines) == 10
    verdicts = [only_run(folder) for folder in dict.fromkeys(done.folders)]
    assert [(each["verdict"], each["ending"]) for each in verdicts] == [("healthy", "finished")] * 4


DEAD = {
    "an optimizer": "train(Net(), spoil_at=20)",
    "updates by hand": """
        model = Net()
        for step, (x, y) in batches(60):
            model.zero_grad()
            (mse_loss(model(x), y) * (NAN if step == 20 else 1)).backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.03)
    """,
    "a loop that checks the norm": """
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step, (x, y) in batches(60):
            model[0].bias.data += NAN if step == 20 else 0
            mse_loss(model(x), y).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
            optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("code", DEAD.values(), ids=DEAD)
def test_a_dead_run_is_stopped_whatever_it_logs_with(run, code):
    done = run(code)
    assert (done.status, done.kinds) == (1, ["stopped"])
    assert "NonFiniteLossError: 'backward/loss' was NaN for 5 steps in a row (20 to 24)" in done.err
    assert done.summaries[0].endswith("The run is dead.")
    assert only_run(done.folders[0])["verdict"] == "dead"


def test_a_dead_run_is_stopped_though_it_no_longer_calls_backward(run):
    done = run("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for step, (x, y) in batches(60):
            print(step)
            model.bias.data += NAN if step == 30 else 0
            if (loss := mse_loss(model(x), y * (NAN if 9 < step < 13 else 1))).isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """)
    assert (done.status, done.kinds, done.out.split()[-1]) == (1, ["stopped"], "38")
    assert done.summaries == ["Linear: 27 steps. The run is dead."]
    assert only_run(done.folders[0])["verdict"] == "dead"


def test_a_loop_that_skips_bad_data_itself_outlasts_a_shard_but_not_an_endless_one(run):
    done = run("""
        from torch.utils.tensorboard import SummaryWriter

        model, writer = nn.Linear(4, 1), SummaryWriter("logs")
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for step, (x, y) in batches(400):
            loss = mse_loss(model(x), y * (NAN if 20 <= step < 32 or step >= 60 else 1))
            writer.add_scalar("train/loss", loss, step)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update(4.0)
            optimizer.zero_grad()
    """)
    assert (done.status, done.kinds) == (1, ["nonfinite", "stopped"])
    assert "was not finite for 100 steps in a row (60 to 159)" in done.alerts[-1]["message"]


@pytest.mark.parametrize("is_late", [False, True])
def test_a_script_with_a_writer_gets_one_story_in_its_own_folder(run, tmp_path, is_late):
    done = run(f"""
        import functools
        from torch.utils.tensorboard import SummaryWriter

        writer = functools.cache(lambda: SummaryWriter("logs"))
        {is_late} or writer()

        def log(step, loss):
            writer().add_scalar("train/loss", loss, step)
            if step >= 100:
                Y.add_(step / 10 * torch.randn(96, 1))

        train(Net(), 200, spoil_at=150, log=log)
    """)
    assert (done.status, done.kinds.count("stopped"), done.kinds.count("divergence")) == (1, 1, 1)
    assert (tmp_path / "trainhealth-runs").exists() == is_late
    assert only_run(tmp_path / "logs")["verdict"] == "dead"


def test_protect_skips_a_bad_sample_even_in_the_first_batch_and_git_gets_no_data(run, tmp_path):
    done = run("X[3, 0] = NAN\nshow(train(Net(), 24))", "--protect")
    assert (done.status, "NaN" in done.out) == (0, False), done.err
    assert done.summaries == ["Net: 24 steps, 2 skipped, 0 rollbacks, 2 findings."]
    first, second = (alert["message"] for alert in done.alerts)
    assert "Dataset indices of the batch: 0, 1, 2, 3," in first  # it preceded the guard
    assert "Sample 3 causes it" in second
    (saved, *_) = tmp_path.glob("trainhealth-runs/*/run-1/findings/*.pt")
    assert (saved.parents[2] / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize("flags", [[], ["--rollback"]], ids=["watched", "protected"])
def test_the_trials_of_a_sweep_are_apart_and_their_models_are_freed(run, flags):
    done = run(
        f"""
        from torch.utils.tensorboard import SummaryWriter

        writer, earlier = SummaryWriter("logs"), lambda: None
        for trial in range(3):
            model = train(Net(), 120, spoil_at=40 if {bool(flags)} and trial == 1 else None)
            assert earlier() is None
            earlier = weakref.ref(model)
            del model
        """,
        *flags,
    )
    assert done.status == 0, done.err
    assert [kind for kind in done.kinds if kind != "finding"] == ["rollback"] * len(flags)
    assert ["1 rollback," in line for line in done.summaries] == [False, bool(flags), False]


def test_a_second_phase_takes_the_guard_over_from_the_first(run):
    done = run("model = train(Net(), 30)\nshow(train(model, 40, spoil_at=30))", "--rollback")
    assert (done.status, "NaN" in done.out) == (0, False)
    assert done.summaries[0] == "Net: 30 steps, 0 skipped, 0 rollbacks, 0 findings."
    assert done.summaries[1].startswith("Net: 40 steps, 5 skipped, 1 rollback,")


def test_an_inner_loop_is_one_run_however_many_optimizers_it_makes(run):
    done = run("""
        model = Net()
        for task in range(40):
            train(model, 3, spoil_at=0 if task == 30 else None)
    """)
    assert (done.status, done.kinds, len(done.summaries)) == (1, ["stopped"], 9)
    assert re.match(r"the inner loop at train.py:\d+: 71 steps. The run is dead", done.summaries[8])


def test_a_new_optimizer_for_each_epoch_stays_protected_with_few_lines(run):
    done = run(
        """
        model = Net()
        for epoch in range(14):
            X[29, 0] += NAN if epoch == 12 else 0
            train(model, 12)
        show(model)
        """,
        "--protect",
    )
    assert (done.status, "NaN" in done.out, len(done.summaries)) == (0, False, 9)
    assert done.summaries[-1] == "Net: 72 steps, 2 skipped, 0 rollbacks, 2 findings."


@pytest.mark.parametrize("flags", [[], ["--rollback"]], ids=["watched", "protected"])
def test_backward_passes_in_evaluation_are_no_steps(run, flags):
    code = """
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step, (x, y) in batches(60):
            model.train(step < 40).zero_grad()
            (mse_loss(model(x), y) * (1 if model.training else NAN)).backward()
            if model.training:
                optimizer.step()
        show(model)
    """
    done = run(code, *flags)
    assert (done.status, done.alerts, done.out) == (0, [], run(code, plain=True).out)


def test_what_follows_the_model_is_protected_with_it(run):
    done = run(
        """
        model, weight = Net(), nn.Parameter(torch.zeros(()))
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizers = torch.optim.Adam(model.parameters()), torch.optim.Adam([weight])
        by_name = {name: value.clone() for name, value in model.state_dict().items()}
        listed = [value.detach().clone() for value in model.parameters()]
        bounds = [torch.full_like(value, float("inf")) for value in model.parameters()]
        for step, (x, y) in batches(60):
            (mse_loss(model(x), y) * weight.exp() - weight).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            model[0].bias.data += NAN if step == 30 else 0
            average.update_parameters(model)
            by_name["0.bias"].lerp_(model[0].bias.data, 0.1)
            listed[1].lerp_(model[0].bias.data, 0.1)
        show(average)
        assert all(each.isinf().all() for each in bounds)
        print(weight.item(), by_name, listed)
        """,
        "--rollback",
    )
    assert (done.status, "nan" in done.out.lower(), done.kinds.count("rollback")) == (0, False, 1)
    assert "a copy of Net was not finite, and was rolled back too." in done.lines


BREAKS_AT_NAN = """
    def main():
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step, (x, y) in batches(60):
            model[0].bias.data += NAN if step == 20 else 0
            if (loss := mse_loss(model(x), y)).isnan():
                break
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    main()
"""


@pytest.mark.parametrize("flags", [[], ["--rollback"]], ids=["watched", "protected"])
@pytest.mark.parametrize(
    "code", [BREAKS_AT_NAN, "model = train(Net(), spoil_at=58)"], ids=["break", "last steps"]
)
def test_a_loop_that_ends_with_weights_that_are_not_finite_says_so(run, code, flags):
    done = run(code, *flags)
    assert (done.status, done.kinds[-1]) == (0, "nonfinite")
    assert done.summaries[0].endswith("The run is dead.")
    report = only_run(done.folders[0])
    assert (report["verdict"], report["cause"]) == ("dead", "nonfinite")
    assert re.fullmatch(r"Training has ended after step \d+, and .* not finite.", report["reason"])


def test_weights_that_hold_their_model_or_have_no_memory_end_as_they_would(run):
    done = run(
        """
        hooked = Net()
        hooked[0].weight.register_hook(lambda gradient, model=hooked: gradient)
        hooked = weakref.ref(train(hooked, 9))
        offloaded = train(Net(), 9)
        offloaded[0].weight.untyped_storage().resize_(0)
        gc.collect()
        print(hooked())
        """
    )
    assert (done.status, done.out, done.alerts) == (0, "None\n", [])


def test_a_run_whose_last_steps_were_all_skipped_is_not_healthy(run):
    done = run("X[48:] = NAN\ntrain(Net(), 12)", "--protect")
    report = only_run(done.folders[0])
    assert report["verdict"] == "undecided"
    assert "The 6 steps after that were skipped." in report["reason"]


def test_a_model_is_not_blamed_for_the_bad_weight_of_one_that_it_trains_with(run, tmp_path):
    done = run(
        """
        encoder, decoder = nn.Linear(4, 4), Net()
        optimizers = [torch.optim.Adam(each.parameters()) for each in (encoder, decoder)]
        for step, (x, y) in batches(60):
            decoder[0].bias.data += NAN if step == 30 else 0
            mse_loss(decoder(encoder(x)), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        """,
        "--rollback",
    )
    assert (done.status, done.kinds) == (0, ["finding", "rollback"])
    assert "The weights are not finite: '0.bias'" in done.err


def test_a_crash_is_the_ending_of_two_models_that_step_at_their_own_pace(run):
    code = """
        models = Net(), Net()
        optimizers = [torch.optim.Adam(each.parameters()) for each in models]
        for step, (x, y) in batches(300):
            for model, optimizer in list(zip(models, optimizers))[: 2 if step % 5 == 0 else 1]:
                mse_loss(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        1 / 0
    """
    report = only_run(run(code, "--protect").folders[0])
    assert (report["verdict"], report["ending"]) == ("dead", "crashed")
    assert not any("resume" in note for note in report["notes"])


def test_a_crash_is_the_ending_of_a_log_whose_steps_restart_with_each_epoch(run):
    code = """
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("logs")
        train(Net(), log=lambda step, loss: writer.add_scalar("loss", 2 - step / 999, step % 12))
        1 / 0
    """
    assert only_run(run(code).folders[0])["ending"] == "crashed"


@pytest.mark.parametrize("code", ["train(Net(), 9); exit(3)", "sys.exit(train(Net(), 9) and 3)"])
def test_an_exit_with_an_error_is_a_crash(run, code):
    done = run(code)
    assert (done.status, done.kinds) == (3, ["crash"])


def test_a_crash_after_the_model_has_gone_is_still_the_runs_ending(run):
    done = run("train(Net(), 9)\ngc.collect()\n1 / 0")
    assert (done.kinds, only_run(done.folders[0])["ending"]) == (["crash"], "crashed")


def test_so_is_a_loader_that_hangs_but_no_idle_script(run, tmp_path):
    code = """
        train(Net(), 9)
        gc.collect()
        time.sleep(2.5)
        print("rested")
        list(torch.utils.data.DataLoader([150], collate_fn=lambda rows: time.sleep(rows[0])))
    """
    done = run(code, "--max-silence=1s", "--exit-on-hang")
    assert (done.status, done.kinds, done.out) == (124, ["hang"], "rested\n")
    assert only_run(tmp_path / "trainhealth-runs")["ending"] == "hung"


@pytest.mark.parametrize("flags", [[], ["--protect"]])
def test_a_stop_reaches_a_log_that_the_script_closes_in_each_epoch(run, tmp_path, flags):
    code = """
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("logs")
        train(Net(), spoil_at=26, log=lambda step, loss: step % 12 == 11 and writer.close())
    """
    assert run(code, *flags).status == 1
    assert only_run(tmp_path / "logs")["verdict"] == "dead"


def test_what_cannot_be_protected_is_watched_with_the_reason(run):
    done = run(
        """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = mse_loss(model(X), Y)
            loss.backward()
            return loss

        for step in range(20):
            model.bias.data += NAN if step == 9 else 0
            optimizer.step(closure)
        """,
        "--protect",
    )
    assert done.lines[0].startswith("watching Linear, but cannot protect it: Steps of LBFGS")
    assert (done.status, done.kinds) == (1, ["stopped"])


def test_a_script_that_has_a_guard_is_left_to_it(run):
    done = run(
        """
        import trainhealth

        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        guard = trainhealth.protect(model, optimizer)
        for step, (x, y) in guard.track(batches(9)):
            optimizer.zero_grad()
            (mse_loss(model(x), y) * (NAN if step == 4 else 1)).backward()
            optimizer.step()
        print(guard.skipped)
        """,
        "--protect",
    )
    assert (done.out, done.lines) == (
        "1\n",
        ["the script has a guard of its own, and is left to that."],
    )


def test_a_scripted_model_is_watched(run):
    done = run("train(torch.jit.script(Net()), spoil_at=20)")
    assert (done.status, done.kinds) == (1, ["stopped"])


def test_a_function_that_calls_backward_can_be_scripted(run):
    done = run("""
        @torch.jit.script
        def differentiate(x: torch.Tensor):
            torch.autograd.backward([x.square().sum()])

        differentiate(x := torch.ones(1, requires_grad=True))
        print(x.grad.item())
    """)
    assert (done.status, done.out) == (0, "2.0\n")


def test_running_statistics_that_end_as_nan_are_reported_though_a_scaler_has_kept_the_weights(run):
    done = run("""
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for step, (x, y) in batches(20):
            optimizer.zero_grad()
            scaler.scale(mse_loss(model(x * NAN if step == 10 else x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert (done.status, done.kinds) == (0, ["nonfinite"])
    assert "'1.running_mean' is not finite" in done.err


def test_a_loop_that_we_cannot_follow_is_left_to_run(run):
    done = run("""
        class Private(dict):
            def get(self, key, default=None):
                raise PermissionError("not for others")

        model = Net()
        optimizer = torch.optim.Rprop(model.parameters())
        optimizer.param_groups[0] = Private(optimizer.param_groups[0])
        for step, (x, y) in batches(3):
            mse_loss(model(x), y).backward()
            optimizer.step()
    """)
    assert done.status == 0
    assert re.fullmatch(
        "no longer watching this process, because .*not for others.*", done.lines[1]
    )


def test_gradients_that_train_nothing_are_not_watched(run):
    done = run("""
        model = Net()
        for step, (x, y) in batches(9):
            model.zero_grad()
            model(x.requires_grad_()).sum().backward()
    """)
    assert [line.split(":")[0] for line in done.lines] == ["watched nothing"]


@pytest.mark.parametrize(
    ("fault", "flags", "status", "kind", "ending"),
    [
        ("1 / 0", [], 1, "crash", "crashed"),
        ("time.sleep(150)", ["--max-silence", "3s", "--exit-on-hang"], 124, "hang", "hung"),
    ],
)
def test_a_crash_and_a_hang_send_an_alert(run, tmp_path, fault, flags, status, kind, ending):
    done = run(f"train(Net(), log=lambda step, loss: step == 20 and {fault})", *flags)
    assert (done.status, done.kinds) == (status, [kind])
    assert only_run(tmp_path / "trainhealth-runs")["ending"] == ending


RANKS = """
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net())
    X[29, 0] += NAN if dist.get_rank() else 0
    train(model, 20)
    assert all(each.isfinite().all() for each in model.parameters())
    dist.destroy_process_group()
"""
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def test_under_torchrun_all_ranks_stop_at_one_step_with_one_alert(run):
    done = run(RANKS, *TORCHRUN, for_real=True)
    assert (done.status, done.kinds) == (1, ["stopped"])
    assert "watched nothing" not in done.err
    assert "5 steps in a row (3 to 7)" in done.alerts[0]["message"]


def test_under_torchrun_all_ranks_skip_the_bad_sample_of_one(run):
    done = run(RANKS, "--protect", *TORCHRUN, for_real=True)
    assert (done.status, done.kinds, len(done.lines)) == (0, ["finding"], 2)
    assert done.summaries == ["Net: 20 steps, 2 skipped, 0 rollbacks, 2 findings."]
    assert re.search(r"\(rank 1\).*Sample 29 ", done.alerts[0]["message"], re.DOTALL)


OWN_CHECK = """
    model = Net()
    {before}
    optimizer = torch.optim.Adam(model[3].parameters(), 0.03)
    for step, (x, y) in batches(60):
        if step == 20:
            {fault}
        if (loss := mse_loss(model(x), y)).isfinite():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""


@pytest.mark.parametrize("flags", [[], ["--protect"]])
@pytest.mark.parametrize(
    ("before", "fault"),
    [
        ("", "model[3].weight.data[0, 0] = 1e999"),
        ("model[0].requires_grad_(False)", "model[0].weight.data[0, 0] = NAN"),
        ("model.eval()", "model[3].weight.data[0, 0] = NAN"),
    ],
    ids=["infinite", "frozen", "in evaluation mode"],
)
def test_a_dead_weight_behind_the_scripts_own_check_stops_it(run, before, fault, flags):
    done = run(OWN_CHECK.format(before=before, fault=fault), *flags)
    assert (done.status, done.kinds[-1]) == (1, "stopped")


def test_a_bad_shard_that_the_script_has_outlasted_is_no_death(run):
    done = run("""
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        for step, (x, y) in batches(60):
            optimizer.zero_grad()
            mse_loss(model(x), y * (NAN if step % 30 in range(10, 17) else 1)).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
    """)
    assert (done.kinds, done.summaries) == (["nonfinite"], ["Net: 60 steps."])
    assert only_run(done.folders[0])["verdict"] == "healthy"


def test_a_dead_model_whose_optimizers_last_three_steps_is_stopped(run):
    code = "model = Net()\nfor n in range(30): train(model, 3, spoil_at=1 if n == 4 else None)"
    assert run(code, "--protect").status == 1


# No progress bars: Python 3.13 can crash at exit on one that an exception has left open.
FRAMEWORKS = {
    "lightning": """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net()

            def training_step(self, batch):
                return mse_loss(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        X[29, 0] = NAN
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False,
                                    enable_progress_bar=False)
        trainer.fit(Model(), DataLoader(TensorDataset(X, Y), 8))
    """,
    "transformers": """
        from transformers import Trainer, TrainingArguments

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = Net()

            def forward(self, x, labels):
                return {"loss": mse_loss(self.net(x), labels)}

        X[29, 0] = NAN
        arguments = TrainingArguments(
            "out", num_train_epochs=2, use_cpu=True, report_to="tensorboard", logging_steps=1,
            disable_tqdm=True,
        )
        rows = [{"x": x, "labels": y} for x, y in zip(X, Y)]
        Trainer(Model(), arguments, train_dataset=rows).train()
    """,
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_gets_our_callback(run, framework):
    watched = run(FRAMEWORKS[framework], for_real=True)
    protected = run(FRAMEWORKS[framework], "--protect")
    assert (watched.status, watched.kinds) == (1, ["stopped"])
    assert watched.lines[0] == "watching Model, through HealthCallback."
    assert only_run(watched.folders[0])["verdict"] == "dead"
    assert (protected.status, protected.kinds, len(protected.lines)) == (0, ["finding"], 2)
    assert "Sample 29 " in protected.alerts[0]["message"]
    assert only_run(protected.folders[0])["verdict"] == "healthy"


def test_the_scripts_own_callback_follows_our_options(run):
    own = "from trainhealth.integrations.lightning import HealthCallback; "
    own += "trainer.callbacks.append(HealthCallback()); trainer.fit"
    done = run(FRAMEWORKS["lightning"].replace("trainer.fit", own), "--protect")
    assert (done.status, done.summaries) == (
        0,
        ["Model: 12 steps, 1 skipped, 0 rollbacks, 1 finding."],
    )
