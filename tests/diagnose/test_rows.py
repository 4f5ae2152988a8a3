"""Naming the sample under `protect` with no `loss_fn`, and above all naming nobody else."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset, default_collate

from support.culprits import NAN, Net, mse, protected, shuffled, table, with_target
from trainhealth import protect


@pytest.mark.parametrize("bad", [{13}, {9, 14}, {2}])
def test_a_nan_input_behind_batchnorm_is_named_by_replaying_the_model(bad):
    (finding,) = protected(Net(), DataLoader(table(bad=bad), 8), describe="u{}.wav".format)
    assert (finding.samples, finding.module) == (tuple(sorted(bad)), "hidden")
    assert finding.descriptions == tuple(f"u{i}.wav" for i in sorted(bad))
    assert "replays of the model alone" in str(finding)


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_a_nan_target_is_named(batch_size):
    (finding,) = protected(nn.Linear(4, 1), DataLoader(with_target(NAN, [13]), batch_size))
    assert finding.samples == (13,)
    assert "The loss was not replayed" in str(finding)


def test_a_finite_target_that_the_loss_cannot_take_is_a_suspect_until_it_fails_again():
    def loss(model, batch):
        return (model(batch[0]) - (batch[1] + 10).log()).square().mean()

    loader = DataLoader(with_target(-11, [13]), 8, sampler=[*range(32), *range(31, -1, -1)])
    first, second = protected(Net(), loader, loss)
    assert (first.verdict, first.samples, first.suspects) == ("inconclusive", (), (13,))
    assert "gradient of the model's output" in str(first)
    assert "A loss_fn would settle it" in str(first)
    assert (second.verdict, second.samples, second.suspects) == ("sample", (13,), ())


@pytest.mark.parametrize("loss_fn", [False, True])
@pytest.mark.parametrize("part", [0, 1])
def test_a_finite_but_extreme_sample_is_named(part, loss_fn):
    dataset = table(640)
    dataset.tensors[part][603] = 1e4
    (finding,) = protected(nn.Linear(4, 1), DataLoader(dataset, 8), loss_fn=loss_fn)
    assert finding.samples == (603,)
    assert f"batch[{part}] reaches 1e+04" in str(finding)


@pytest.mark.parametrize("loss_fn", [False, True])
def test_a_spike_that_the_weights_make_names_nobody(loss_fn):
    model = nn.Linear(4, 1)

    def batches():
        for number, batch in enumerate(DataLoader(table(576), 8)):
            model.weight.data *= 3000 if number == 70 else 1
            yield batch

    findings = protected(model, batches(), loss_fn=loss_fn)
    assert findings
    assert not any(finding.samples or finding.positions for finding in findings)


def test_the_batch_at_fault_is_found_under_accumulation():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    guard = protect(model, optimizer)
    for number, batch in enumerate(guard.track(DataLoader(with_target(NAN, [21]), 4)), 1):
        (mse(model, batch) / 4).backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert [finding.samples for finding in guard.findings] == [(21,)]


def test_a_loss_that_mixes_its_rows_does_not_hide_a_nan_target():
    loader = DataLoader(with_target(NAN, [13]), 8)
    (finding,) = protected(Net(), loader, lambda model, batch: mse(model, batch).sqrt())
    assert finding.samples == (13,)
    assert "NaN or Inf in batch[1]" in str(finding)


def test_a_loss_that_spoils_all_rows_names_nobody():
    def loss(model, batch):
        return (mse(model, batch) - 1e3 * (batch[1] == 7).any()).sqrt()

    (finding,) = protected(Net(), DataLoader(with_target(7, [13]), 8), loss)
    assert (finding.verdict, finding.samples) == ("inconclusive", ())
    assert finding.batch == tuple(range(8, 16))
    assert "With a loss_fn" in str(finding)


def test_a_nan_that_the_model_copes_with_is_not_named_beside_the_culprit():
    dataset = with_target(NAN, [13])
    dataset.tensors[0][10, 0] = NAN
    (finding,) = protected(Net(front=torch.nan_to_num), DataLoader(dataset, 8))
    assert finding.samples == (13,)


@pytest.mark.parametrize("value", [NAN, 1e30])
def test_a_bad_embedding_row_is_not_blamed_on_the_sample_that_uses_it(value):
    model = nn.Sequential(nn.Embedding(32, 4), nn.Linear(4, 1))
    model[0].weight.data[20] = value
    (finding,) = protected(model, DataLoader(range(32), 8), lambda m, i: m(i).square().mean())
    assert (finding.verdict, finding.samples, finding.positions) == ("weights", (), ())


KEEPING_THE_ORDER = {
    "cast": lambda x: x.double().float(),
    "normalised": lambda x: (x - torch.arange(4)) / 3,
    "reshaped": lambda x: x.reshape(-1, 2, 2).clone().flatten(1),
    "in place": lambda x: x.div_(255),
}


@pytest.mark.parametrize("change", KEEPING_THE_ORDER)
@pytest.mark.parametrize("dataset", [lambda: table(bad=[13]), lambda: with_target(NAN, [13])])
def test_a_loop_may_change_its_inputs_and_keep_the_indices(change, dataset):
    def loss(model, batch):
        return mse(model, (KEEPING_THE_ORDER[change](batch[0]), batch[1]))

    assert [it.samples for it in protected(Net(), DataLoader(dataset(), 8), loss)] == [(13,)]


MOVING_THE_ROWS = {
    "flipped": lambda x, y: (x.flip(0), y.flip(0)),
    "rolled in place": lambda x, y: (x.copy_(x.roll(1, 0)), y.copy_(y.roll(1, 0))),
    "mixed": lambda x, y: (0.9 * x + 0.1 * x.flip(0), 0.9 * y + 0.1 * y.flip(0)),
    "doubled": lambda x, y: (torch.cat([x.flip(0), x]), torch.cat([y.flip(0), y])),
    "filtered": lambda x, y: (x[1:], y[1:]),
}


@pytest.mark.parametrize("change", MOVING_THE_ROWS)
@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("value", [NAN, -11])
def test_a_loop_that_moves_its_rows_gets_nobody_innocent_named(change, part, value):
    def loss(model, batch):
        x, y = MOVING_THE_ROWS[change](*batch)
        return mse(model, (x, (y + 5).log()))

    dataset = table()
    dataset.tensors[part][13] = value * 10
    (finding,) = protected(Net(front=torch.log), DataLoader(dataset, 8), loss)
    assert set(finding.samples) <= {13}
    assert 13 in finding.batch


@pytest.mark.parametrize("change", ["flipped", "doubled", "filtered"])
@pytest.mark.parametrize("part", [0, 1])
def test_rows_that_a_loop_has_moved_are_known_again_by_their_values(change, part):
    dataset = table()
    dataset.tensors[part][13, 0] = NAN
    loader = DataLoader(dataset, 8)
    findings = protected(Net(), loader, lambda model, it: mse(model, MOVING_THE_ROWS[change](*it)))
    assert [it.samples for it in findings] == [(13,)]


@pytest.mark.parametrize("value", [NAN, 1e5])
def test_a_loop_that_moves_only_its_targets_gets_nobody_innocent_named(value):
    loader = DataLoader(with_target(value, [85], 96), 8)
    (finding,) = protected(Net(), loader, lambda model, it: mse(model, (it[0], it[1].roll(1, 0))))
    assert (finding.samples, finding.positions) == ((), ())


@pytest.mark.parametrize(("batch_size", "is_called"), [(1, True), (8, False)])
def test_an_extreme_value_names_its_sample_where_no_gradient_does(batch_size, is_called):
    def loss(model, batch):
        return mse(model if is_called else model[0], batch)

    loader = DataLoader(with_target(1e5, [85], 96), batch_size)
    (finding,) = protected(nn.Sequential(nn.Linear(4, 1)), loader, loss)
    assert finding.samples == (85,)
    assert "extreme values in batch[1]" in str(finding)


def test_a_batch_that_is_split_is_not_taken_for_one_with_time_first():
    def loss(model, batch):
        halves = zip(batch[0].chunk(2), batch[1].chunk(2), strict=True)
        return sum(mse(model, half) for half in halves)

    findings = protected(nn.Linear(4, 1), DataLoader(table(bad=[13]), 4), loss)
    assert [it.samples for it in findings] == [(13,)]


def test_a_collate_that_sorts_gives_the_sample_and_not_the_index_at_its_row():
    def collate(samples):
        return default_collate(sorted(samples, key=lambda sample: float(sample[0][0])))

    for bad in (9, 13):
        (finding,) = protected(Net(), DataLoader(with_target(NAN, [bad]), 8, collate_fn=collate))
        assert finding.samples == (bad,)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0]).log_softmax(-1)


@pytest.mark.parametrize("fault", ["input", "length"])
def test_a_model_that_has_time_first_is_no_obstacle(fault):
    torch.manual_seed(0)
    samples = [(torch.rand(6 + i % 4, 2), 2) for i in range(20)]
    samples[13] = (samples[13][0] * NAN, 2) if fault == "input" else (samples[13][0], 30)

    def collate(samples):
        inputs, counts = zip(*samples, strict=True)
        return pad_sequence(inputs), torch.tensor(list(map(len, inputs))), torch.tensor(counts)

    def loss(model, batch):
        x, lengths, counts = batch
        return functional.ctc_loss(model(x), torch.arange(counts.sum()) % 2 + 1, lengths, counts)

    (finding,) = protected(Recurrent(), DataLoader(samples, 5, collate_fn=collate), loss)
    assert finding.samples == (13,)


def test_the_tokens_of_a_language_model_are_known_again_after_a_shift():
    tokens = torch.randint(20, (32, 7), generator=torch.Generator().manual_seed(0))
    tokens[13, 2] = 50
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20))

    def loss(model, batch):
        return functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])

    with pytest.raises(IndexError) as raised:
        protected(model, shuffled(tokens), loss)
    assert "token id 50 is out of range" in raised.value.__notes__[0]
    assert "Sample 13 causes it" in raised.value.__notes__[0]


class Stream(data.IterableDataset):
    def __iter__(self):
        for index, (x, y) in enumerate(with_target(NAN, [19])):
            yield {"x": x, "y": y, "file": f"u{index}.wav"}


def test_without_indices_describe_is_given_the_row():
    def loss(model, batch):
        return mse(model, (batch["x"], batch["y"]))

    (finding,) = protected(Net(), DataLoader(Stream(), 8), loss, lambda row: row["file"])
    assert (finding.samples, finding.positions) == ((), ((2, 3),))
    assert "Position (batch 2, row 3) (u19.wav) causes it" in str(finding)


def test_a_loop_with_no_loader_gets_the_position():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    guard = protect(model, optimizer)
    for start in range(0, 32, 8):
        mse(model, table(bad=[19])[start : start + 8]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [finding.positions for finding in guard.findings] == [((2, 3),)]


def test_a_prefetcher_that_copies_gets_each_sample_named_at_its_own_step():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    guard, ahead = protect(model, optimizer), None
    for x, y in guard.track(DataLoader(with_target(NAN, [13, 18]), 8)):
        batch, ahead = ahead, (x.clone(), y.clone())
        if batch:
            mse(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [finding.samples for finding in guard.findings] == [(13,), (18,)]


@pytest.mark.parametrize("loss_fn", [False, True])
def test_the_sample_that_makes_a_buffer_infinite_is_named(loss_fn):
    x = torch.rand(32, 4)
    x[13] = 1e20
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    loader = DataLoader(TensorDataset(x, torch.rand(32, 1)), 8)
    (finding,) = protected(model, loader, loss_fn=loss_fn)
    assert (finding.samples, finding.module) == ((13,), "0")


def test_a_loop_that_never_calls_the_model_itself_still_gets_a_nan_row_named():
    def loss(model, batch):
        return mse(model[0], batch)

    (finding,) = protected(nn.Sequential(nn.Linear(4, 1)), DataLoader(table(bad=[13]), 8), loss)
    assert finding.samples == (13,)
    assert "NaN or Inf in batch[0]" in str(finding)


@pytest.mark.parametrize("loss_fn", [False, True])
def test_weights_that_were_just_wrecked_do_not_get_the_hardest_samples_named(loss_fn):
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(-1))

    def batches():
        for number, batch in enumerate(DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8)):
            model[0].weight.data *= 100 if number == 29 else 1
            yield batch

    def loss(model, batch):
        return functional.nll_loss(model(batch[0]).log(), batch[1])

    findings = protected(model, batches(), loss, loss_fn=loss_fn)
    assert {finding.verdict for finding in findings} == {"weights"}
    assert "norm has grown" in str(findings[0])


def test_an_extreme_target_is_named_though_its_scaled_gradient_overflows():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=256)
    optimizer = torch.optim.Adam(model.parameters())
    guard = protect(model, optimizer, scaler=scaler)
    for batch in guard.track(DataLoader(with_target(1e4, [171], 192), 8)):
        with torch.autocast("cpu", torch.float16):
            loss = mse(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert [finding.samples for finding in guard.findings] == [(171,)]


class Detector(nn.Module):
    """Like torchvision's, it takes a list of images and one of targets, and gives its losses."""

    def __init__(self):
        super().__init__()
        self.boxes = nn.Conv2d(3, 4, 1)

    def forward(self, images, targets):
        guesses = [self.boxes(it).mean((1, 2)) for it in images]
        errors = [guess - it["boxes"].log() for guess, it in zip(guesses, targets, strict=True)]
        return {"loss_box": torch.cat(errors).square().mean()}


def detection_samples(fault):
    torch.manual_seed(0)
    samples = [
        (torch.rand(3, 4 + i % 3, 5), {"boxes": torch.rand(1 + i % 4, 4) + 1, "image_id": i})
        for i in range(24)
    ]
    image, target = samples[13]
    (image[2, 0] if fault == "image" else target["boxes"][0]).fill_(NAN if fault == "image" else 0)
    return samples


def unzipped(samples):
    return tuple(zip(*samples, strict=True))


def detection_loss(model, batch):
    images = [it.clone() for it in batch[0]]  # as when they are moved to a device
    return sum(model(images, [dict(it) for it in batch[1]]).values())


@pytest.mark.parametrize("loss_fn", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
@pytest.mark.parametrize("fault", ["image", "box"])
def test_a_batch_of_lists_gives_its_sample(fault, batch_size, loss_fn):
    loader = DataLoader(detection_samples(fault), batch_size, collate_fn=unzipped)
    (finding,) = protected(Detector(), loader, detection_loss, loss_fn=loss_fn)
    assert finding.samples == (13,)


@pytest.mark.parametrize("loss_fn", [False, True])
@pytest.mark.parametrize("batch_size", [2, 3, 4])
@pytest.mark.parametrize("fault", ["image", "box"])
def test_a_batch_of_lists_with_no_indices_gives_its_row(fault, batch_size, loss_fn):
    batches = iter(DataLoader(detection_samples(fault), batch_size, collate_fn=unzipped))
    batches = (it for it in batches)
    (finding,) = protected(
        Detector(), batches, detection_loss, lambda row: row[1]["image_id"], loss_fn
    )
    assert (finding.positions, finding.descriptions) == ((divmod(13, batch_size),), ("13",))


def test_the_sequence_that_is_too_long_is_named_though_all_are_padded_to_it():
    class Positions(nn.Embedding):
        def forward(self, x):
            return x[..., None] + super().forward(torch.arange(x.shape[1]))

    sequences = [torch.rand(12 if i == 13 else 3 + i % 4) for i in range(24)]
    loader = DataLoader(sequences, 4, collate_fn=lambda it: pad_sequence(it, batch_first=True))
    with pytest.raises(IndexError) as raised:
        protected(Positions(8, 2), loader, lambda model, it: model(it).mean())
    assert "position 11 is out of range" in raised.value.__notes__[0]
    assert "Sample 13 causes it" in raised.value.__notes__[0]


def test_a_sequence_as_long_as_the_batch_is_not_taken_for_it():
    x = torch.rand(32, 8, 2)
    x[13, 2, 0] = NAN
    loader = DataLoader(x, 8)
    (finding,) = protected(Recurrent(), loader, lambda model, it: model(it.transpose(0, 1)).mean())
    assert finding.samples == (13,)


class Graphs:
    """As PyTorch Geometric's batch: a mapping by its methods alone, of nodes and of graphs."""

    def __init__(self, samples):
        nodes, targets = zip(*samples, strict=True)
        owners = torch.cat([torch.full((len(it),), n) for n, it in enumerate(nodes)])
        self._store = {"x": torch.cat(nodes), "batch": owners, "y": torch.stack(targets)}

    def __copy__(self):
        twin = object.__new__(Graphs)
        twin._store = dict(self._store)
        return twin

    def items(self):
        return self._store.items()

    def __getitem__(self, key):
        return self._store[key]

    def __setitem__(self, key, value):
        self._store[key] = value


@pytest.mark.parametrize("part", [0, 1])
def test_a_batch_of_graphs_gives_the_graph_and_not_a_node_or_a_feature(monkeypatch, part):
    class Pooled(nn.Linear):
        def forward(self, graphs):
            pooled = torch.zeros(len(graphs["y"]), 1)
            return pooled.index_add(0, graphs["batch"], super().forward(graphs["x"]))

    monkeypatch.setitem(sys.modules, "torch_geometric.data", SimpleNamespace(Data=Graphs))
    samples = [(torch.rand(3 + i % 3, 4), torch.rand(1)) for i in range(24)]
    samples[13][part].view(-1)[-1] = NAN
    loader = DataLoader(samples, 4, collate_fn=Graphs)
    findings = protected(Pooled(4, 1), loader, lambda m, it: functional.mse_loss(m(it), it["y"]))
    assert [it.samples for it in findings] == [(13,)]


def test_a_nan_row_is_known_again_after_a_collate_that_sorts_and_adds_noise():
    def collate(samples):
        assert len({float(it[1]) for it in samples}) == len(samples), "as lhotse has no twins"
        x, y = default_collate(sorted(samples, key=lambda it: float(it[0][0])))
        return x + torch.rand_like(x), y + torch.rand_like(y)

    (finding,) = protected(Net(), DataLoader(table(bad=[5]), 8, collate_fn=collate))
    assert finding.samples == (5,)


def test_a_nan_that_the_loop_has_moved_to_another_row_names_no_innocent():
    def loss(model, batch):
        x = batch[0].clone()
        x[:, 0] = x[:, 0].roll(1)
        return functional.mse_loss(model(x), batch[1])

    dataset = table()
    dataset.tensors[0][13, 0] = NAN
    (finding,) = protected(nn.Linear(4, 1), DataLoader(dataset, 8), loss)
    assert (finding.samples, finding.positions) == ((), ())
    assert "It shows in row 6" in str(finding)


def test_nor_is_a_time_step_named_where_the_shifted_sequence_is_as_long_as_the_batch():
    model, tokens = nn.Embedding(50, 1), torch.randperm(216).view(24, 9) % 49
    tokens[13, 2] = 49

    class Infinite(nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens).exp() / (tokens != 49).unsqueeze(-1)

    (finding,) = protected(Infinite(model), DataLoader(tokens, 8), lambda m, it: m(it.T[:-1]).sum())
    assert finding.samples == (13,)
