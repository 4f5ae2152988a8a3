"""Passes that no step follows: bad ones are explained and counted, and sound ones left alone."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.culprits import NAN, Net, assert_identical, table
from support.plain_loops import BAD, GOOD, Loop
from trainhealth import NonFiniteLossError, Rollback, SummaryWriter, Watchdog, protect

with_and_without_loss_fn = pytest.mark.parametrize("has_loss_fn", [False, True])


def leaving_out_bad_losses(loop, batches):
    for batch in batches:
        if not (loss := loop.loss(batch)).isfinite():
            continue
        loss.backward()
        loop.step()
    return loop


def is_finite(model):
    return all(it.isfinite().all() for it in model.state_dict().values())


@pytest.mark.parametrize("bad", [3, 21, 61])
@pytest.mark.parametrize(("field", "has_loss_fn"), [(0, False), (0, True), (1, True)])
def test_the_sample_is_named_and_the_buffers_are_put_back(field, bad, has_loss_fn):
    loop, dataset = Loop(), table(64)
    dataset.tensors[field][bad] = NAN
    guard = loop.protect(loop.loss if has_loss_fn else None)
    leaving_out_bad_losses(loop, guard.track(DataLoader(dataset, 8)))
    assert ([it.samples for it in guard.findings], guard.skipped) == ([(bad,)], 0)
    assert is_finite(loop.model)


def test_so_it_is_in_a_loop_that_exits():
    loop = Loop()
    guard = loop.protect()

    def train():
        for batch in guard.track(DataLoader(table(bad=[21]), 8)):
            if not (loss := loop.loss(batch)).isfinite():
                sys.exit(1)
            loss.backward()
            loop.step()

    with pytest.raises(SystemExit):
        train()
    assert [it.samples for it in guard.findings] == [(21,)]


def test_the_buffers_are_put_back_when_the_budget_is_spent():
    loop = Loop()
    guard = loop.protect()
    leaving_out_bad_losses(loop, guard.track([GOOD, BAD] * 25))
    assert len(guard.findings) == 16
    assert is_finite(loop.model)


def test_a_buffer_that_an_untracked_batch_has_spoiled_is_not_put_down_to_the_next():
    loop = Loop()
    guard = loop.protect()
    leaving_out_bad_losses(loop, [GOOD, BAD, GOOD])
    assert [it.positions for it in guard.findings] == [((1, 2),)]


def calling_only_a_part():
    loop = Loop(nn.ModuleList([Net()]))
    loop.called = loop.model[0]
    return loop


@pytest.mark.parametrize("make_loop", [Loop, calling_only_a_part])
def test_a_dead_model_is_stopped(make_loop):
    loop = make_loop()
    guard = loop.protect()
    leaving_out_bad_losses(loop, guard.track([GOOD, *[BAD] * 9] * 2 + [GOOD]))
    assert is_finite(loop.model)
    loop.called.hidden.weight.data[0, 0] = NAN
    with pytest.raises(NonFiniteLossError) as raised:
        leaving_out_bad_losses(loop, guard.track([GOOD] * 6))
    assert [it.verdict for it in raised.value.findings] == ["weights"]


def stepping_on_finite_norms(loop, batches, *, always_zeroes=True):
    for batch in batches:
        loop.loss(batch).backward()
        if nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0).isfinite():
            loop.step()
        elif always_zeroes:
            loop.model.zero_grad()


@pytest.mark.parametrize("make_loop", [Loop, calling_only_a_part])
@pytest.mark.parametrize("fault", ["weight", "gradient"])
def test_so_is_one_whose_gradients_the_loop_discards(make_loop, fault):
    loop = make_loop()
    guard = loop.protect()
    stepping_on_finite_norms(loop, [GOOD] * 3)
    if fault == "weight":
        loop.called.hidden.weight.data[0, 0] = NAN
    else:
        loop.called.middle.function = lambda x: x + (x - x).sqrt()
    with pytest.raises(NonFiniteLossError, match="3 to 7"):
        stepping_on_finite_norms(loop, [GOOD] * 7)
    assert guard.skipped == 0


def test_and_a_loop_that_keeps_a_nan_in_its_gradients_and_so_never_steps_again():
    loop = Loop()
    loop.protect()
    with pytest.raises(NonFiniteLossError):
        stepping_on_finite_norms(loop, [GOOD, BAD] + [GOOD] * 90, always_zeroes=False)


def test_an_evaluation_does_not_meet_the_buffers_of_a_batch_that_was_left_out():
    loop = Loop()
    loop.protect()
    leaving_out_bad_losses(loop, [GOOD, BAD]).model.eval()
    with torch.no_grad():
        assert loop.loss(GOOD).isfinite()


def test_a_bad_target_that_only_the_log_shows_is_excused_but_not_for_ever():
    def train(batches):
        for batch in guard.track(batches):
            writer.add_scalar("loss", loss := loop.loss(batch))
            if loss.isfinite():
                loss.backward()
                loop.step()

    loop, bad_target = Loop(), (GOOD[0], BAD[0][:, 1:2])
    with SummaryWriter(watchdog=Watchdog(), write_to_disk=False) as writer:
        guard = loop.protect(writer=writer)
        train([GOOD] + [bad_target] * 30 + [GOOD])
        with pytest.raises(NonFiniteLossError, match="data was bad"):
            train([bad_target] * 120)


def test_the_calls_of_a_recurrent_cell_are_one_batch():
    cell = nn.RNNCell(4, 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    guard = protect(cell, optimizer)
    for x in (BAD[0], GOOD[0]):
        hidden = None
        for _ in range(120):
            hidden = cell(x, hidden)
        hidden.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (guard.skipped, len(guard.findings), is_finite(cell)) == (1, 1, True)


def test_so_they_are_if_the_cell_keeps_its_state_and_a_bad_batch_is_longer():
    loop = Loop()
    guard = loop.protect()
    for (x, _), length in [(GOOD, 40), (BAD, 150), (GOOD, 40)]:
        sum(loop.model(x).sum() for _ in range(length)).backward()
        loop.step()
    assert (guard.skipped, is_finite(loop.model)) == (1, True)


def test_or_roll_it_back():
    loop = Loop()
    guard = loop.protect(rollback=Rollback(every=5))
    leaving_out_bad_losses(loop, guard.track([GOOD] * 40))
    loop.model.hidden.weight.data[0, 0] = NAN
    leaving_out_bad_losses(loop, guard.track([GOOD] * 30))
    assert guard.rollbacks == 1
    assert is_finite(loop.model)


@with_and_without_loss_fn
def test_a_loop_with_its_own_reasons_stays_bit_identical(has_loss_fn):
    """Its targets are NaN on purpose, and it draws from a generator that no replay restores."""

    def train(is_protected):
        torch.manual_seed(0)
        loop, dataset, generator = Loop(), table(96), torch.Generator().manual_seed(0)
        dataset.tensors[1][[13, 43, 93]] = NAN

        def loss_fn(batch):
            x, y = batch
            known, noise = ~y.isnan(), torch.rand(x.shape, generator=generator)
            return nn.functional.mse_loss(loop.model(x + noise)[known], y[known])

        loader, guard = DataLoader(dataset, 8), None
        if is_protected:
            guard = loop.protect(loss_fn if has_loss_fn else None)
        for _ in range(2):
            for number, batch in enumerate(guard.track(loader) if guard else loader):
                loss = loss_fn(batch)
                if number % 2 == 0:
                    loss.backward()
                    loop.step()
        return loop.state(), guard.findings if guard else []

    assert_identical(train(True), train(False))


def test_a_loop_may_fetch_ahead_of_its_backward_pass():
    loop = Loop()
    guard = loop.protect()
    batches = guard.track(DataLoader(table(64, bad=[21]), 8))
    batch = next(batches)
    for _ in range(6):
        loss, batch = loop.loss(batch), next(batches)
        loss.backward()
        loop.step()
    assert guard.skipped == 1
    assert [it.samples for it in guard.findings] == [(21,)]


@with_and_without_loss_fn
def test_a_handler_that_reads_the_findings_in_mid_step_changes_nothing(has_loss_fn):
    loop = Loop()
    guard = loop.protect(loop.loss if has_loss_fn else None)
    for batch in guard.track(DataLoader(table(bad=[21]), 8)):
        loss = loop.loss(batch)
        try:
            round(loss.item())
        except ValueError:
            assert not guard.findings
        loss.backward()
        loop.step()
    assert ([it.samples for it in guard.findings], guard.skipped) == ([(21,)], 1)


def test_an_attack_that_adds_to_a_bad_gradient_is_not_blamed_for_it():
    """As in adversarial training, with one bad sample, and attacks in evaluation too."""
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(4, 1), torch.randn(128, 4)
    rows[37, 0] = float("nan")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = protect(model, optimizer)
    batches = guard.track(torch.utils.data.DataLoader(rows, 8))
    for is_training in [True, False] * 3:
        model.train(is_training)
        for batch in batches:
            for _ in range(5):
                model(batch + torch.zeros(4, requires_grad=True)).square().mean().backward()
            if is_training:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    assert (guard.skipped, {finding.verdict for finding in guard.findings}) == (3, {"sample"})
