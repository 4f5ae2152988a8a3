"""Batches that get no backward pass: bad ones are explained, and sound ones are left alone."""

import gc
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.culprits import NAN, assert_identical, table
from support.plain_loops import BAD, GOOD, Loop
from trainhealth import NonFiniteLossError, Rollback
from trainhealth._diagnose.own_loss import LossFinder

with_and_without_loss_fn = pytest.mark.parametrize("has_loss_fn", [False, True])


def leaving_out_bad_losses(loop, batches, on_bad=lambda: None):
    for batch in batches:
        if not (loss := loop.loss(batch)).isfinite():
            on_bad()
            continue
        loss.backward()
        loop.step()
    return loop


def is_finite(model):
    return all(it.isfinite().all() for it in model.state_dict().values())


@with_and_without_loss_fn
@pytest.mark.parametrize("bad", [3, 21, 61])
@pytest.mark.parametrize("field", [0, 1])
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


def test_a_loss_that_has_grown_old_is_found():
    loop = Loop()
    guard = loop.protect()
    leaving_out_bad_losses(loop, guard.track(DataLoader(table(bad=[21]), 8)), gc.collect)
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


def test_bad_batches_in_a_row_stop_the_run():
    loop = Loop()
    guard = loop.protect()
    leaving_out_bad_losses(loop, guard.track([GOOD, BAD, BAD, BAD, BAD] * 2 + [GOOD]))
    loop.model.hidden.weight.data[0, 0] = NAN
    with pytest.raises(NonFiniteLossError) as raised:
        leaving_out_bad_losses(loop, guard.track([GOOD] * 5))
    assert [it.verdict for it in raised.value.findings] == ["weights"]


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


def test_a_loop_that_fetches_ahead_of_its_backward_pass_has_its_loss_read_once(monkeypatch):
    searches, search = [], LossFinder.last_after
    monkeypatch.setattr(LossFinder, "last_after", lambda *it: searches.append(1) or search(*it))
    loop = Loop()
    guard = loop.protect()
    batches = guard.track(DataLoader(table(64, bad=[21]), 8))
    batch = next(batches)
    for _ in range(6):
        loss, batch = loop.loss(batch), next(batches)
        loss.backward()
        loop.step()
    assert (len(searches), guard.skipped) == (1, 1)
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
