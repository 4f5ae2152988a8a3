"""What the guard concludes, above all where a simpler method would blame an innocent sample."""

import collections
import dataclasses
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from support.culprits import NAN, Apply, Net, Run, mse, shuffled, table


def place(finding):
    return finding.verdict, finding.module, finding.op


# Samples.


@pytest.mark.parametrize("bad", [{3}, {12}, {9, 14}, {0, 1, 2, 3, 4, 6}, set(range(8))])
def test_every_bad_sample_of_a_batch_is_named_despite_batchnorm_and_dropout(bad):
    run = Run()
    run.epoch(DataLoader(table(bad=bad), 8), describe=lambda i: f"row{i}.csv")
    assert place(run.finding) == ("sample", "hidden", "aten.addmm")
    assert run.finding.samples == tuple(sorted(bad))
    assert run.finding.descriptions == tuple(f"row{i}.csv" for i in sorted(bad))
    assert "batch[0] held NaN" in str(run.finding)


def test_one_bad_sample_among_256_takes_under_40_replays():
    run = Run()
    steps = run.epoch(DataLoader(table(512, bad=[400]), 256))
    assert run.finding.samples == (400,)
    assert run.calls - len(steps) < 40


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_small_batches_are_no_obstacle(batch_size):
    run = Run(nn.Linear(4, 1))
    run.epoch(DataLoader(table(16, bad=[0, 9]), batch_size))
    assert [finding.samples for finding in run.guard.findings] == [(0,), (9,)]


def zero_at_seven(x):
    """Finite, but with an infinite slope for a sample that has a 7."""
    return x * (x - 7 + 0 * x).abs().sqrt()


class Kinked(Net):
    def __init__(self):
        super().__init__(front=zero_at_seven)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x + (self.gain - self.gain.detach()))


def test_a_nan_that_is_only_in_the_gradient_is_traced_through_the_backward_pass():
    run = Run(Kinked())
    assert run.epoch(shuffled(table(bad=[11], value=7))).count(False) == 1
    assert place(run.finding) == ("sample", "front", "SqrtBackward0")
    assert run.finding.samples == (11,)
    assert "backward pass" in str(run.finding)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_hides_neither_sample_nor_module(reentrant):
    def loss(model, batch):
        x = batch[0].detach().requires_grad_()
        return checkpoint(model, x, use_reentrant=reentrant).square().mean()

    run = Run(Kinked(), loss)
    run.epoch(shuffled(table(bad=[11], value=7)))
    assert place(run.finding) == ("sample", "front", "SqrtBackward0")
    assert run.finding.samples == (11,)


def test_a_compiled_model_is_replayed_eagerly_and_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    run = Run(torch.compile(Net(front=torch.log), backend=backend))
    run.epoch(DataLoader(table(bad=[11], value=-1), 8))
    assert place(run.finding) == ("sample", "front", "aten.log")
    assert run.finding.samples == (11,)
    assert len(graphs) == 1


def test_a_failure_that_needs_autocast_is_replayed_under_it():
    run = Run(nn.Sequential(nn.Linear(4, 1)))
    for batch in run.guard.track(shuffled(table(bad=[5], value=1e6))):
        with torch.autocast("cpu", torch.float16):
            loss = run.guard.loss(batch)
        loss.backward()
        run.guard.step()
        run.optimizer.zero_grad()
    assert (run.finding.samples, run.finding.module) == ((5,), "0")


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


class Plain:
    def __init__(self, x, y):
        self.x, self.y = x, y


@pytest.mark.parametrize("container", [Pair, Frozen, Plain])
def test_batches_may_be_objects(container):
    run = Run(loss=lambda model, batch: mse(model, (batch.x, batch.y)))
    run.epoch(shuffled(table(bad=[20]), collate_fn=lambda it: container(*default_collate(it))))
    assert run.finding.samples == (20,)


@pytest.mark.parametrize("mapping", [dict, collections.UserDict])
def test_a_loss_that_takes_its_batch_apart_and_changes_it_in_place_is_replayed_right(mapping):
    def collate(samples):
        x, y = default_collate(samples)
        return mapping(x=x, y=y, names=["name"] * len(x))

    def loss(model, batch):
        return mse(model, (batch.pop("x").log_(), batch.pop("y")))

    run = Run(loss=loss)
    run.epoch(shuffled(table(bad=[20], value=-1), collate_fn=collate))
    assert place(run.finding) == ("sample", None, "aten.log_")
    assert run.finding.samples == (20,)


class Augmented(data.Dataset):
    """Every fetch differs, and one sample is spoilt the first time only, as by an unlucky crop."""

    def __init__(self, unlucky):
        self.table, self.unlucky = table(), {unlucky}

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        x, y = self.table[index]
        noise = NAN if index in self.unlucky else torch.rand(4)
        self.unlucky.discard(index)
        return x + noise, y


def by_target(samples):
    return default_collate(sorted(samples, key=lambda sample: float(sample[1])))


@pytest.mark.parametrize("collate", [None, lambda samples: tuple(default_collate(samples))])
def test_a_bad_crop_that_does_not_recur_is_found_in_the_real_batch(collate):
    run = Run()
    run.epoch(shuffled(Augmented(13), collate_fn=collate))
    assert run.finding.samples == (13,)


def test_a_row_of_a_sorted_batch_is_known_again_by_a_field_that_loads_the_same():
    run = Run()
    run.epoch(DataLoader(Augmented(13), 8, collate_fn=by_target))
    assert run.finding.samples == (13,)


def test_a_row_of_a_sorted_batch_is_not_passed_off_as_an_index():
    def with_noisy_targets(samples):
        x, y = by_target(samples)
        return x, y + torch.rand_like(y)

    run = Run()
    run.epoch(DataLoader(Augmented(13), 8, collate_fn=with_noisy_targets))
    row = table()[8:16][1].flatten().argsort().tolist().index(13 - 8)
    assert (run.finding.samples, run.finding.positions) == ((), ((1, row),))
    assert run.finding.batch == tuple(range(8, 16))
    assert "no dataset index" in str(run.finding)


def test_a_sample_that_fails_only_when_padded_is_named_and_its_neighbours_are_not():
    sequences = [torch.ones(0 if i == 10 else 3 + i % 4, 4) for i in range(24)]

    def loss(model, x):
        return (model(x).sum((1, 2)) / x.any(2).sum(1)).mean() if x.numel() else x.sum()

    run = Run(nn.Linear(4, 1), loss)
    run.epoch(shuffled(sequences, collate_fn=lambda it: pad_sequence(it, batch_first=True)))
    assert run.finding.samples == (10,)


def test_a_model_that_cannot_bear_padding_is_not_blamed_on_the_samples_that_need_it():
    lengths = [5] * 4 + [2 + i % 7 for i in range(28)]
    loader = DataLoader([torch.ones(n, 4) for n in lengths], 4, collate_fn=pad_sequence)
    run = Run(nn.Linear(4, 2, bias=False), lambda model, x: model(x).square().sum(2).sqrt().mean())
    assert [run.step(it) for it in itertools.islice(run.guard.track(loader), 2)] == [True, False]
    assert (run.finding.verdict, run.finding.samples) == ("model", ())
    assert "padding" in str(run.finding)


def test_a_nan_that_stays_in_a_plain_attribute_is_not_blamed_on_the_models_code():
    def normalised(model, batch):
        loss = mse(model, batch)
        model.level = 0.9 * getattr(model, "level", 1.0) + 0.1 * loss.item()
        return loss / model.level

    run = Run(nn.Linear(4, 1), normalised)
    run.epoch(DataLoader(table(16, bad=[9]), 8))
    assert run.finding.verdict == "inconclusive"
    assert "may have stayed in the model" in str(run.finding)


def test_a_bad_value_is_said_to_enter_where_it_is_used_and_not_where_it_is_viewed():
    run = Run(nn.Linear(4, 1))
    run.model.weight.data[0, 0] = NAN
    run.epoch(DataLoader(table(8), 8))
    assert run.finding.op == "aten.addmm"


def test_a_sample_whose_labels_are_all_ignored_is_not_named_beside_the_real_culprit():
    labels = torch.zeros(8, dtype=torch.long)
    labels[[0, 4]] = -100
    dataset = data.TensorDataset(table(8, bad=[6]).tensors[0], labels)
    run = Run(nn.Linear(4, 2), lambda model, it: nn.functional.cross_entropy(model(it[0]), it[1]))
    run.epoch(DataLoader(dataset, 8))
    assert run.finding.samples == (6,)


# Positions, and batches that change on their way.


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(table(bad=[19]))


@pytest.mark.parametrize(
    "make", [lambda: DataLoader(Stream(), 8), lambda: [*DataLoader(Stream(), 8)]]
)
def test_without_indices_the_position_is_reported_and_called_so(make):
    run = Run()
    run.epoch(make(), describe=lambda row: f"target {row[1].item():.3f}")
    assert (run.finding.verdict, run.finding.samples) == ("sample", ())
    assert run.finding.positions == ((2, 3),)
    assert f"Position (batch 2, row 3) (target {table()[19][1].item():.3f})" in str(run.finding)
    assert "Dataset indices are unknown" in str(run.finding)


def test_batches_fetched_ahead_of_their_use_keep_their_indices():
    run = Run()
    for batch in reversed(list(run.guard.track(shuffled(Augmented(13))))):
        run.step(batch)
    assert run.finding.samples == (13,)


def test_a_row_of_one_loader_is_not_given_the_index_of_another():
    run = Run(nn.Linear(4, 1), lambda model, pair: sum(mse(model, it) for it in pair))
    clean, dirty = shuffled(table(16)), DataLoader(table(16, bad=[10]), 8)
    for pair in zip(run.guard.track(clean), run.guard.track(dirty), strict=True):
        run.step(pair)
    assert (run.finding.samples, run.finding.positions) == ((), ((1, 2),))
    assert "several tracked batches" in str(run.finding)


def test_a_tensor_that_is_part_of_every_batch_does_not_cost_the_indices():
    constant = torch.ones(())
    loader = shuffled(table(bad=[13]), collate_fn=lambda it: [*data.default_collate(it), constant])
    run = Run(nn.Linear(4, 1), lambda model, it: mse(model, it[:2]) * it[2])
    for batch in list(run.guard.track(loader)):
        run.step(batch)
    assert run.finding.samples == (13,)


def test_a_batch_that_was_converted_on_its_way_keeps_its_indices():
    run = Run(Net().double())
    for x, y in run.guard.track(shuffled(Augmented(13))):
        run.step((x.double(), y.double()))
    assert run.finding.samples == (13,)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x.flip(0), y.flip(0)),
        lambda x, y: (x + x.flip(0), y),
        lambda x, y: (x.copy_(x.flip(0)), y),
    ],
)
@pytest.mark.parametrize("make", [lambda: table(bad=[13]), lambda: Augmented(13)])
def test_rows_that_were_moved_or_mixed_on_the_way_get_nobody_innocent_named(change, make):
    run = Run()
    for batch in run.guard.track(shuffled(make())):
        run.step(change(*batch))
    assert run.named <= {13}
    assert 13 in run.finding.batch


# Weights and optimizer.


@pytest.mark.parametrize("value", [NAN, -torch.inf, 1e30])
def test_one_bad_embedding_row_is_not_blamed_on_the_sample_that_uses_it(value):
    run = Run(
        nn.Sequential(nn.Embedding(32, 4), nn.Linear(4, 1)), lambda m, i: m(i).square().mean()
    )
    run.model[0].weight.data[20] = value
    run.epoch(DataLoader(range(32), 8))
    assert (run.finding.verdict, run.finding.samples) == ("weights", ())


def test_a_nan_weight_is_named_with_its_module():
    run = Run()
    run.epoch(shuffled(table()))
    run.model.rest[3].weight.data[0, 0] = NAN
    run.epoch(shuffled(table(8)))
    assert (run.finding.verdict, run.finding.module) == ("weights", "rest.3")
    assert "'rest.3.weight'" in str(run.finding)


def test_a_nan_weight_that_plays_no_part_does_not_shield_the_sample():
    model = Net()
    model.unused = nn.Parameter(torch.tensor(NAN))
    run = Run(model)
    run.epoch(shuffled(table(bad=[3])))
    assert run.finding.samples == (3,)


@pytest.mark.parametrize("lr", [0.3, 1, 30, 1e4])
def test_a_diverging_run_is_blamed_on_the_weights_and_not_on_its_largest_sample(lr):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    run = Run(model, optimizer=torch.optim.SGD(model.parameters(), lr=lr))
    while not run.guard.findings:
        run.epoch(shuffled(table()))
    assert {finding.verdict for finding in run.guard.findings} == {"weights"}


def test_adam_in_float16_is_blamed_for_the_nan_weights_that_it_makes():
    run = Run(nn.Linear(4, 1).half(), lambda model, it: model(it[0].half()).float().mean() * 1e-5)
    assert run.epoch(shuffled(table(16))) == [True, False]
    assert run.finding.verdict == "optimizer"
    assert "eps" in str(run.finding)


def test_a_nan_in_the_optimizers_state_is_blamed_on_the_optimizer():
    run = Run()
    run.epoch(shuffled(table()))
    run.optimizer.state[run.model.hidden.weight]["exp_avg"][0] = NAN
    run.epoch(shuffled(table(16)))
    assert (run.finding.verdict, run.finding.module) == ("optimizer", "hidden")


# Model code and chance.


def test_code_that_fails_for_every_sample_is_blamed_from_the_first_step():
    run = Run(Net(middle=lambda x: (x - 100).log()))
    run.epoch(shuffled(table()))
    assert {place(finding) for finding in run.guard.findings} == {("model", "middle", "aten.log")}
    assert not run.named


def test_code_that_begins_to_fail_later_is_blamed_too():
    run = Run()
    run.epoch(shuffled(table()))
    run.model.middle.function = lambda x: x / 0
    run.epoch(shuffled(table(8)))
    assert place(run.finding) == ("model", "middle", "aten.div")


def test_a_last_batch_of_one_under_batchnorm_is_not_the_fault_of_its_sample():
    run = Run()
    with pytest.raises(ValueError, match="more than 1 value"):
        run.epoch(shuffled(table(17)))
    assert (run.finding.verdict, run.finding.module) == ("model", "rest.0")
    assert "drop_last" in str(run.finding)


def test_a_failure_by_chance_names_no_sample():
    run = Run(Net(middle=lambda x: x + (torch.rand(len(x), 1) - 0.01).log()))
    run.epoch(shuffled(table(400)))
    assert {place(finding) for finding in run.guard.findings} == {("rng", "middle", "aten.log")}
    assert not run.named


def test_a_sample_that_fails_under_some_seeds_only_is_still_named():
    run = Run(Net(front=lambda x: (x + 3 * torch.rand(len(x), 1)).log()))
    while not run.guard.findings:
        run.epoch(shuffled(table(bad=[6], value=-2)))
    assert run.finding.samples == (6,)


def test_a_gradient_spoilt_outside_loss_fn_is_inconclusive():
    run = Run()
    for batch in run.guard.track(DataLoader(table(8), 8)):
        (run.guard.loss(batch) * NAN).backward()
        assert not run.guard.step()
    assert (run.finding.verdict, run.finding.samples) == ("inconclusive", ())
    assert "0, 1, 2, 3, 4, 5, 6, 7" in str(run.finding)


# Masks.


def with_mask(mask_scores, after):
    """Attention under a causal mask of -inf, and then a module that may have the real fault."""
    hidden = torch.ones(4, 4, dtype=torch.bool).triu(1)

    def attend(x):
        scores = mask_scores(x[:, :, None] * x[:, None, :], hidden)
        return (scores.softmax(-1) @ x[:, :, None]).squeeze(2)

    layers = {"fc": nn.Linear(4, 4), "attention": Apply(attend), "after": Apply(after)}
    return nn.Sequential(collections.OrderedDict(layers))


MASKS = [
    lambda scores, hidden: scores.masked_fill(hidden, -torch.inf),
    lambda scores, hidden: scores + torch.full((4, 4), -torch.inf).triu(1),
    lambda scores, hidden: scores + (~hidden).float().log(),
    lambda scores, hidden: torch.where(
        hidden, (-scores.abs()).sqrt().detach(), scores
    ).nan_to_num(),
]


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_or_a_discarded_nan_is_not_blamed_for_a_later_fault(mask):
    run = Run(with_mask(mask, lambda x: (x - 100).log()), lambda model, it: model(it[0]).mean())
    run.epoch(shuffled(table(8)))
    assert (run.finding.module, run.finding.op) == ("after", "aten.log")


@pytest.mark.parametrize("mask", MASKS[::2])
def test_a_row_that_is_all_masked_is_reported_at_the_softmax(mask):
    model = with_mask(lambda scores, hidden: mask(scores, hidden | hidden[:, 1:2]), nn.Identity())
    run = Run(model, lambda model, it: model(it[0]).mean())
    run.epoch(shuffled(table(8)))
    assert (run.finding.module, run.finding.op) == ("attention", "aten._softmax")


def test_an_overflow_beside_a_mask_is_reported_where_it_overflowed():
    model = with_mask(lambda scores, hidden: MASKS[0]((scores + 200).exp(), hidden), nn.Identity())
    run = Run(model, lambda model, it: model(it[0]).mean())
    run.epoch(shuffled(table(8)))
    assert (run.finding.module, run.finding.op) == ("attention", "aten.exp")
