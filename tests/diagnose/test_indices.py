import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from support.culprits import Run, random_state
from trainhealth._batches.tracking import Batches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Noisy(data.Dataset):
    """Each sample is its index, with a number from each generator."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        if isinstance(index, list):
            return torch.stack([self[i] for i in index])
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


class Reusing:
    """A batch sampler that gives the same list each time."""

    def __iter__(self):
        batch = []
        for start in (4, 0, 8):
            batch[:] = range(start, start + 4)
            yield batch


LOADERS = {
    "shuffled": lambda d: DataLoader(d, 4, shuffle=True),
    "workers": lambda d: DataLoader(d, 4, shuffle=True, num_workers=2, drop_last=True),
    "persistent": lambda d: DataLoader(d, 4, shuffle=True, num_workers=2, persistent_workers=True),
    "unbatched": lambda d: DataLoader(d, None, shuffle=True),
    "reused list": lambda d: DataLoader(d, batch_sampler=Reusing()),
    "weighted": lambda d: DataLoader(d, 4, sampler=data.WeightedRandomSampler([1] * 14, 20)),
    "distributed": lambda d: DataLoader(d, 4, sampler=data.DistributedSampler(d, 2, 1)),
    "batching dataset": lambda d: DataLoader(
        d, None, sampler=data.BatchSampler(data.RandomSampler(d), 4, False)
    ),
}


def seed_everything():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@pytest.mark.parametrize("kind", LOADERS)
def test_tracking_gives_the_indices_and_changes_neither_data_nor_random_state(kind):
    seed_everything()
    loader = LOADERS[kind](Noisy())
    expected = [[batch.tolist() for batch in loader] for _ in range(3)], random_state()

    seed_everything()
    loader, epochs = LOADERS[kind](Noisy()), []
    samplers = loader.sampler, loader.batch_sampler
    for is_tracked in (True, False, True):
        batches = Batches(loader) if is_tracked else iter(loader)
        epochs.append([])
        for batch in batches:
            epochs[-1].append(batch.tolist())
            if is_tracked:
                assert list(batches.origin.indices) == batch.reshape(-1, 4)[:, 0].tolist()
    assert (epochs, random_state()) == expected
    assert (loader.sampler, loader.batch_sampler) == samplers


class Held(data.Dataset):
    def __init__(self):
        self.released = multiprocessing.Event()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 0:
            self.released.wait(60)
        if index == 7:
            raise KeyError(index)
        return index


def test_batches_that_arrive_out_of_order_or_as_errors_keep_their_indices():
    dataset = Held()
    batches, seen = Batches(DataLoader(dataset, 2, num_workers=2, in_order=False)), []
    for _ in range(6):
        try:
            assert tuple(next(batches).tolist()) == batches.origin.indices
        except KeyError:
            assert batches.origin.indices == (6, 7)
        seen.append(batches.origin.indices)
        dataset.released.set()
    assert seen[0] == (2, 3)
    assert sorted(seen) == [(i, i + 1) for i in range(0, 12, 2)]


def test_a_pass_whose_persistent_workers_were_restarted_gives_no_indices():
    loader = DataLoader(range(12), 2, shuffle=True, num_workers=1, persistent_workers=True)
    batches = Batches(loader)
    next(batches)
    iter(loader)
    next(batches)
    assert batches.origin.keys is None


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


class Backwards(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("loader", "why"),
    [
        (DataLoader(Stream(), 2), "IterableDataset"),
        ([[0, 1], [2, 3]], "list is not a DataLoader"),
        (Backwards(range(4), 2), "Backwards iterates in a way of its own"),
    ],
)
def test_where_indices_cannot_be_known_there_are_positions_and_a_reason(loader, why):
    batches = Batches(loader)
    origins = [batches.origin for _ in batches]
    assert [(origin.position, origin.keys) for origin in origins] == [(0, None), (1, None)]
    assert why in origins[0].why_unknown


def test_what_track_returns_can_be_used_like_the_loader_or_like_an_iterator():
    loader = DataLoader(range(6), 2)
    tracked = Run().guard.track(loader)
    assert len(tracked) == 3
    assert tracked.sampler is loader.sampler
    assert next(tracked).tolist() == [0, 1]
    assert [batch.tolist() for batch in tracked] == [[2, 3], [4, 5]]
    assert len(list(tracked)) == 3
