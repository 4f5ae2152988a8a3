"""A dead model is not overlooked: by a loop that catches all errors, or at the end of a run."""

import contextlib
import copy
import gc
import sys

import pytest
import torch

from support.cli import only_run
from support.plain_loops import BAD, GOOD, Loop
from support.processes import ROOT, run_code
from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog


def catching_all(loop, batches, log, *, checks_loss=False):
    for step, batch in enumerate(batches):
        with contextlib.suppress(RuntimeError):  # as loops do to survive a lack of memory
            if (loss := loop.loss(batch)).isfinite() or not checks_loss:
                loss.backward()
                loop.step()
        log(loss, step)


@pytest.mark.parametrize("checks_loss", [False, True])
@pytest.mark.parametrize("way", ["writer", "another watchdog", "update", "track"])
def test_a_stop_that_the_loop_catches_is_raised_again_outside_the_step(way, checks_loss):
    loop, alerts = Loop(), []
    watchdog = Watchdog(alerts=alerts.append)
    with SummaryWriter(watchdog=watchdog, write_to_disk=False) as writer:
        own = Watchdog(alerts=alerts.append) if way == "another watchdog" else None
        guard = loop.protect(writer=writer, watchdog=own)
        logs = {"update": watchdog.update, "track": lambda *_: None}
        log = logs.get(way, lambda loss, step: writer.add_scalar("train/loss", loss, step))
        loop.train([GOOD] * 10).kill()
        batches = guard.track([GOOD] * 15) if way == "track" else [GOOD] * 15
        with pytest.raises(NonFiniteLossError, match="caught this error before") as raised:
            catching_all(loop, batches, log, checks_loss=checks_loss)
        log(float("nan"), 99)  # as a handler may
    assert (raised.value.first_step, raised.value.findings[0].verdict) == (10, "weights")
    assert [alert.kind for alert in alerts].count("stopped") == 1


def test_a_loop_that_catches_that_too_is_stopped_at_its_next_batch():
    def log(loss, step):
        try:
            watchdog.update(loss, step)
        except RuntimeError as error:
            caught.append(error)

    loop, watchdog, caught = Loop(), Watchdog(), []
    guard = loop.protect(watchdog=watchdog)
    with pytest.raises(NonFiniteLossError, match="caught this error before"):
        catching_all(loop.train([GOOD]).kill(), guard.track([GOOD] * 15), log)
    assert len(caught) == 1


@pytest.mark.parametrize("recovery", ["load", "next trial"])
def test_a_program_that_has_recovered_does_not_hear_of_it_again(recovery):
    loop, watchdog = Loop(), Watchdog()
    guard, saved = loop.protect(watchdog=watchdog), copy.deepcopy(loop.model.state_dict())
    catching_all(loop.train([GOOD]).kill(), [GOOD] * 15, lambda *_: None)
    if recovery == "load":
        loop.model.load_state_dict(saved)
        watchdog.update(float("nan"), tag="the last epoch's mean loss")
        assert len(list(guard.track([GOOD]))) == 1
    else:
        trial = Loop()
        guard = trial.protect(watchdog=watchdog)
        trial.train([GOOD, BAD])
        watchdog.update(float("nan"))
        assert guard.skipped == 1


@pytest.mark.parametrize(("bad_steps", "is_stopped"), [(79, False), (82, True)])
def test_with_sound_weights_that_takes_much_longer(bad_steps, is_stopped):
    loop = Loop()
    guard = loop.protect(watchdog=Watchdog(2))
    with pytest.raises(NonFiniteLossError) if is_stopped else contextlib.nullcontext():
        catching_all(loop, guard.track([GOOD, *[BAD] * bad_steps, GOOD] * 2), lambda *_: None)


def test_a_loop_that_catches_the_stop_and_loads_a_checkpoint_goes_on():
    loop = Loop()
    guard = loop.protect()
    saved = {name: each.clone() for name, each in loop.train([GOOD]).model.state_dict().items()}
    with pytest.raises(NonFiniteLossError):
        loop.kill().train([GOOD] * 5)
    loop.model.zero_grad()
    loop.model.load_state_dict(saved)
    loop.train(guard.track([GOOD, BAD] * 10))
    assert guard.skipped == 15


@pytest.mark.parametrize(
    ("steps_after", "kinds"), [(None, []), (0, ["nonfinite"]), (5, ["stopped"])]
)
def test_remove_tells_of_dead_weights_unless_a_stop_has(steps_after, kinds):
    loop, alerts = Loop(), []
    guard = loop.protect(watchdog=Watchdog(alerts=alerts.append))
    loop.train([GOOD] * 3)
    with contextlib.suppress(SystemExit):
        sys.exit(2)  # as argparse does. A program that goes on has not crashed.
    with contextlib.suppress(NonFiniteLossError):
        steps_after is None or loop.kill().train([GOOD] * steps_after)
    guard.remove()
    guard.remove()
    assert [alert.kind for alert in alerts if alert.kind != "finding"] == kinds


@pytest.mark.parametrize("end", ["dropped", "frozen", "removed in a handler"])
def test_so_does_a_guard_that_is_freed(end):
    loop, alerts = Loop(), []
    guard = loop.protect(watchdog=Watchdog(alerts=alerts.append))
    loop.train([GOOD] * 3).kill().model.requires_grad_(end != "frozen")
    try:
        raise StopIteration
    except StopIteration:
        if end == "removed in a handler":
            guard.remove()
        del loop, guard
        gc.collect()
    assert ["'hidden.weight' is not finite" in alert.message for alert in alerts] == [True]


def test_an_infinity_that_was_there_from_the_start_is_meant():
    loop, alerts = Loop(), []
    loop.model.cap = torch.nn.Parameter(torch.tensor(float("inf")))
    guard = loop.protect(watchdog=Watchdog(alerts=alerts.append))
    loop.train([GOOD] * 3)
    guard.remove()
    assert alerts == []


def test_the_end_of_the_process_tells_of_dead_weights_even_if_no_hook_has_seen_the_loop(tmp_path):
    code = """
        import sys, trainhealth
        from support.plain_loops import GOOD, Loop

        def main():
            loop = Loop()
            loop.called = loop.model.forward
            with trainhealth.SummaryWriter(sys.argv[1]) as writer:
                loop.protect(writer=writer)
                loop.train([GOOD] * 20).kill()

        main()
    """
    done = run_code(code, tmp_path, cwd=ROOT / "tests")
    assert done.stderr.count("ended after step 19, and 'hidden.weight' is not finite") == 1
    assert only_run(tmp_path)["verdict"] == "dead"
