import itertools
import multiprocessing
import os
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

from support.culprits import (
    NAN,
    Net,
    assert_identical,
    mse,
    random_state,
    shuffled,
    snapshot,
    table,
)
from trainhealth import scan

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def by_cause(findings):
    return {re.split(r"\n| \(|:", str(finding))[0]: finding.samples for finding in findings}


def named(findings):
    return sorted(sample for finding in findings for sample in finding.samples)


def loss_of(model):
    return lambda batch: mse(model, batch)


class Messy(data.Dataset):
    def __len__(self):
        return 43

    def __getitem__(self, index):
        if index in (3, 4, 42):
            raise FileNotFoundError(f"u{index}.wav")
        if index == 30:
            raise StopIteration
        audio = torch.ones({8: 0, 20: 5}.get(index, 4))
        audio[:1] = {9: NAN, 33: NAN, 21: torch.inf}.get(index, 1)
        return {"audio": audio, "score": np.array([NAN if index == 10 else 0.0]), "text": ""}


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_loss_all_bad_samples_are_listed_by_cause(workers):
    loader = shuffled(Messy(), drop_last=True, num_workers=workers)
    findings = scan(loader, describe="u{}.wav".format)
    assert by_cause(findings) == {
        "FileNotFoundError": (3, 4, 42),
        "StopIteration": (30,),
        "Empty sample['audio'].": (8,),
        "NaN in sample['audio'].": (9, 33),
        "+Inf in sample['audio'].": (21,),
        "NaN in sample['score'].": (10,),
        "RuntimeError while collating": (20,),
    }
    assert ("u3.wav", "u4.wav", "u42.wav") in [finding.descriptions for finding in findings]
    kept = data.Subset(loader.dataset, sorted(set(range(43)) - set(named(findings))))
    assert scan(shuffled(kept)) == []


def test_with_a_loss_causes_are_told_apart_even_within_one_batch():
    dataset = table(40, bad=[1, 2, 39])
    dataset.tensors[0][[3, 20], 0] = -1
    model = Net(front=torch.log)
    findings = scan(DataLoader(dataset, 8), loss_of(model), model=model)
    assert [finding.samples for finding in findings] == [(1, 2, 39), (3, 20)]
    assert "batch[0] held NaN" in str(findings[0])
    assert (findings[1].module, findings[1].op) == ("front", "aten.log")


@pytest.mark.parametrize("bad", [range(0, 64, 2), range(40), range(1, 64, 3)])
def test_a_dataset_that_is_largely_bad_is_still_sorted_out(bad):
    model = Net(front=torch.log)
    findings = scan(DataLoader(table(64, bad, -1), 8), loss_of(model), model=model)
    assert named(findings) == list(bad)
    assert {finding.verdict for finding in findings} == {"sample"}


def test_a_sample_that_spoils_only_the_gradient_is_found_unless_backward_is_off():
    model = nn.Linear(4, 1)

    def loss(batch):
        return (model(batch[0]) * batch[0][:, 1:2]).square().sqrt().mean()

    loader = shuffled(table(bad=[9], value=0))
    assert named(scan(loader, loss, model=model)) == [9]
    assert scan(loader, loss, model=model, backward=False) == []


def test_a_sample_whose_neighbour_fails_to_load_is_not_run_through_batchnorm_alone():
    samples, model = dict(enumerate(table(12, bad=[7]))), Net()
    samples[100], samples[101] = samples.pop(2), samples.pop(6)
    findings = scan(DataLoader(samples, 2), loss_of(model), model=model)
    assert by_cause(findings) == {"KeyError while loading": (2, 6), "Non-finite loss.": (7,)}


@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_wrong_length_is_found_though_its_sample_is_never_the_longest(batch_size):
    sizes = [9 if i % 2 else 5 for i in range(24)]
    samples = [(torch.ones(size), size - (i in (0, 14))) for i, size in enumerate(sizes)]

    def collate(samples):
        return max(len(x) for x, _ in samples), max(length for _, length in samples)

    def loss(batch):
        assert batch[0] == batch[1]
        return torch.zeros(())

    assert named(scan(DataLoader(samples, batch_size, collate_fn=collate), loss)) == [0, 14]


def test_a_nan_that_the_loss_copes_with_is_no_finding():
    model = Net(front=torch.nan_to_num)
    assert scan(shuffled(table(bad=[9])), loss_of(model), model=model) == []


@pytest.mark.parametrize("is_given", [True, False])
def test_model_gradients_and_random_state_are_left_untouched(is_given):
    model, loader = Net(), shuffled(table(bad=[9]))
    mse(model, table()[:]).backward()

    def state():
        gradients = [p.grad.clone() for p in model.parameters()]
        return [*snapshot(model), gradients, loader.generator.get_state()], random_state()

    before = state()
    assert named(scan(loader, loss_of(model), model=model if is_given else None)) == [9]
    assert_identical(state()[0], before[0])
    assert state()[1] == before[1]
    assert model.training


@pytest.mark.parametrize("is_given", [True, False])
def test_weights_that_the_forward_pass_changes_are_put_back(is_given):
    model = nn.Sequential(nn.Embedding(2**15, 16, max_norm=0.1), nn.Linear(16, 1))
    model[1].register_forward_pre_hook(lambda it, _: setattr(it.bias, "data", it.bias.data + 1))
    before, loader = snapshot(model), DataLoader(torch.arange(8), 4)
    assert not scan(loader, lambda it: model(it).sum(), model=model if is_given else None)
    assert_identical(snapshot(model), before)


def test_a_model_that_fails_on_everything_gets_one_finding_and_is_soon_set_aside(logged):
    model, calls = Net(middle=lambda x: x * NAN), itertools.count()
    (finding,) = scan(shuffled(table(4000)), lambda it: mse(model, it) + next(calls), model=model)
    assert (finding.verdict, finding.module, finding.samples) == ("model", "middle", ())
    assert next(calls) < 150, "three investigations, not one for each of the 500 batches"
    assert "only loads the samples" in logged()[0]


def test_ctrl_c_keeps_what_was_found_and_ends_the_workers(logged):
    model, dataset = Net(), table(80, bad=[3, 70])
    before, children = snapshot(model), multiprocessing.active_children()

    def loss(batch):
        value = mse(model, batch)
        if torch.equal(batch[0], dataset[40:48][0]):
            raise KeyboardInterrupt
        return value

    assert named(scan(DataLoader(dataset, 8, num_workers=2), loss, model=model)) == [3]
    assert "interrupted" in logged()[0]
    assert_identical(snapshot(model), before)
    assert set(multiprocessing.active_children()) <= set(children)


class Lethal(data.Dataset):
    def __init__(self, fate):
        self.fate = fate

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 5:
            self.fate()
        return torch.tensor([NAN if index in (6, 20) else 0.0])


def test_a_sample_that_kills_its_worker_is_named_and_the_scan_goes_on():
    findings = scan(DataLoader(Lethal(lambda: os._exit(3)), 4, num_workers=1))
    assert by_cause(findings) == {"A worker died while loading.": (5,), "NaN in sample.": (6, 20)}


class NeedsWorker(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.opened[index]


def open_in_worker(_):
    data.get_worker_info().dataset.opened = table(16, bad=[6])


def test_a_dataset_that_is_opened_by_worker_init_fn_works():
    model = Net()
    loader = shuffled(NeedsWorker(), num_workers=1, worker_init_fn=open_in_worker)
    assert named(scan(loader, loss_of(model), model=model)) == [6]


class InBulk(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        return self.rows[indices]


LOADERS = {
    "a share of the ranks": lambda d: DataLoader(d, 4, sampler=data.DistributedSampler(d, 4, 0)),
    "batches of the user's": lambda d: DataLoader(d, batch_sampler=[[3, 2, 1], [9, 8]]),
    "an endless sampler": lambda d: DataLoader(d, 4, sampler=itertools.cycle(range(20))),
    "one at a time": lambda d: DataLoader(d, None),
    "a bulk dataset": lambda d: DataLoader(InBulk(d), 4, collate_fn=tuple),
    "a batching dataset": lambda d: DataLoader(
        d, None, sampler=data.BatchSampler(data.RandomSampler(d), 4, True)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_whole_dataset_is_covered_whatever_the_sampler(kind):
    model, make = nn.Linear(4, 1), lambda: LOADERS[kind](table(23, bad=[2, 13, 22]))
    assert named(scan(make())) == [2, 13, 22]
    assert named(scan(make(), loss_of(model), model=model)) == [2, 13, 22]


@pytest.mark.parametrize("sampler", [list, torch.utils.data.SubsetRandomSampler])
def test_keys_need_not_be_integers(sampler):
    dataset = {f"u{i}": sample for i, sample in enumerate(table(12, bad=[7]))}
    model, loader = Net(), DataLoader(dataset, 4, sampler=sampler(list(dataset)))
    assert named(scan(loader)) == named(scan(loader, loss_of(model), model=model)) == ["u7"]


def test_a_block_of_samples_that_fit_only_each_other_is_found_if_the_loader_shuffles():
    samples = [torch.ones(1 if 16 <= i < 32 else 3) for i in range(80)]
    assert named(scan(shuffled(samples))) == list(range(16, 32))


def test_a_bucket_of_short_samples_is_not_blamed_for_a_long_one_among_them():
    samples = [torch.ones(4 if i < 80 and i != 7 else 6) for i in range(400)]
    (finding,) = scan(DataLoader(samples, 8))
    assert (finding.samples, finding.batch) == ((), tuple(range(8)))


@pytest.mark.parametrize(("lengths", "count", "size"), [(5, 20, 5), (2, 32, 8), (2, 400, 8)])
def test_samples_that_simply_vary_in_length_are_not_blamed_for_a_collate_that_does_not_pad(
    lengths, count, size
):
    (finding,) = scan(DataLoader([torch.ones(1 + i % lengths) for i in range(count)], size))
    assert (finding.verdict, finding.samples) == ("inconclusive", ())
    assert "while collating" in str(finding)


@pytest.mark.parametrize("with_loss", [True, False])
def test_a_stream_gets_positions_and_says_so(with_loss, logged):
    def stream():
        yield from DataLoader(table(bad=[3, 17]), 8)
        raise OSError("shard 2 is truncated")

    model = Net()
    bad, broken = scan(
        stream(), loss_of(model) if with_loss else None, describe=lambda row: row[1].item()
    )
    assert (bad.samples, bad.positions) == ((), ((0, 3), (2, 1)))
    assert bad.descriptions == tuple(str(table()[i][1].item()) for i in (3, 17))
    assert "Dataset indices are unknown" in str(bad)
    assert "shard 2 is truncated" in str(broken)
    assert "may not have seen all" in logged()[0]


def test_a_progress_bar_counts_the_samples(capsys):
    scan(shuffled(table(21, bad=[3])))
    assert "21/21" in capsys.readouterr().err
    scan(shuffled(table(21)), progress=False)
    assert not capsys.readouterr().err


def test_misuse_gets_a_message_that_says_what_to_do():
    with pytest.raises(TypeError, match=r"scan\(DataLoader"):
        scan(table())
    with pytest.raises(TypeError, match="must return the loss as a tensor, got None"):
        scan(shuffled(table()), lambda batch: None)
