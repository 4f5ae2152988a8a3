"""The contract, for the plain ways in: each shape of loop with each fault.

A healthy run is bit-identical. Bad data is outlasted, with sound buffers, and its samples are
named. A dead model is stopped. tests/integrations/test_contract.py has the callbacks.
"""

import pytest
from torch.utils.data import DataLoader

from support.contract import BAD_SAMPLES, BATCH, SHAPES, PlainLoop, assert_outcome, dataset_with
from trainhealth import Guard, NonFiniteLossError, SummaryWriter, Watchdog, protect


def with_protect(loop, writer):
    return protect(loop.model, loop.optimizers, writer=writer, watch_every=None)


def with_protect_and_all_arguments(loop, writer):
    return protect(loop.model, loop.optimizers, loop.loss_fn, writer=writer, scaler=loop.scaler)


def with_guard(loop, writer):
    guard = Guard(loop.model, loop.optimizers, loop.loss_fn, writer=writer, scaler=loop.scaler)
    loop.loss, loop.step = guard.loss, guard.step
    return guard


SHAPES_BY_WAY = {
    with_protect: SHAPES,
    with_guard: [name for name in SHAPES if name != "closure"],  # `Guard.step` takes none
    with_protect_and_all_arguments: ["plain", "checks the loss", "checks the norm and scales"],
}
WAYS_AND_SHAPES = [
    pytest.param(way, SHAPES[name], id=f"{way.__name__}, {name}")
    for way, names in SHAPES_BY_WAY.items()
    for name in names
]


@pytest.mark.parametrize("fault", BAD_SAMPLES)
@pytest.mark.parametrize(("way", "shape"), WAYS_AND_SHAPES)
def test_a_plain_loop(way, shape, fault):
    def log(loss, number):
        """A dead model must be stopped with no help from the log, and bad data despite it."""
        if fault != "a NaN weight":
            writer.add_scalar("train/loss", loss, number)

    def train(is_guarded):
        loop, loader = PlainLoop(shape, log), DataLoader(dataset_with(fault), BATCH)
        guard = way(loop, writer) if is_guarded else None
        try:
            loop.train(guard.track(loader) if guard else loader, fault)
        except NonFiniteLossError as error:
            return loop.model, guard.findings, error
        return loop.model, guard and guard.findings, None

    with SummaryWriter(watchdog=Watchdog(), write_to_disk=False) as writer:
        assert_outcome(fault, train)
