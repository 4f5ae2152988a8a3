"""The common causes are told in the user's terms, with the remedy, and only where they hold."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from support.culprits import NAN, Run, protected, table
from trainhealth import protect, scan


def labelled(changes, size=16):
    labels = torch.zeros(size, dtype=torch.long)
    for index, label in changes.items():
        labels[index] = label
    return TensorDataset(table(size).tensors[0], labels)


def classified(model, batch, **options):
    return functional.cross_entropy(model(batch[0]), batch[1], **options)


def scanned(model, loss, dataset, batch_size=4):
    loader = DataLoader(dataset, batch_size)
    return scan(loader, lambda batch: loss(model, batch), model=model, progress=False)


MEANS = {
    "mean": classified,
    "smoothed": lambda model, it: classified(model, it, label_smoothing=0.1),
    "sum by count": lambda model, it: classified(model, it, reduction="sum") / (it[1] >= 0).sum(),
}


@pytest.mark.parametrize("loss", MEANS)
def test_a_batch_whose_labels_are_all_ignored(loss):
    dataset = labelled(dict.fromkeys([1, 8, 9, 10, 11], -100))
    (finding,) = scanned(nn.Linear(4, 3), MEANS[loss], dataset)
    assert finding.samples == (8, 9, 10, 11)
    assert "every label is -100" in str(finding)
    assert "truncation" in str(finding)


def test_labels_that_are_ignored_everywhere_are_no_samples_fault():
    dataset = labelled(dict.fromkeys(range(16), 255))
    (finding,) = scanned(nn.Linear(4, 3), lambda *it: classified(*it, ignore_index=255), dataset)
    assert (finding.verdict, finding.samples) == ("model", ())
    assert "every label is 255" in str(finding)
    assert "look at the code" not in str(finding)


def test_with_a_mean_for_each_sample_only_the_one_without_labels_is_named():
    def loss(model, batch):
        return sum(classified(model, (x[None], y[None])) for x, y in zip(*batch, strict=True))

    assert [it.samples for it in scanned(nn.Linear(4, 3), loss, labelled({9: -100}))] == [(9,)]


@pytest.mark.parametrize("loss_fn", [False, True])
def test_empty_steps_are_explained_and_do_not_stop_the_run(loss_fn):
    loader = DataLoader(labelled(dict.fromkeys(range(8, 48), -100), 64), 2)
    findings = protected(nn.Linear(4, 3), loader, classified, loss_fn=loss_fn)
    assert findings[0].samples == (8, 9)
    assert "every label is -100" in str(findings[0])


def test_empty_steps_leave_budget_for_a_real_failure():
    dataset = labelled(dict.fromkeys(range(2, 60), -100), 64)
    dataset.tensors[0][62] = NAN
    run = Run(nn.Linear(4, 3), classified)
    run.epoch(DataLoader(dataset, 2))
    assert run.guard.findings[-1].samples == (62,)


def test_labels_out_of_range_make_one_finding():
    (finding,) = scanned(nn.Linear(4, 3), classified, labelled({5: 3, 14: -1}))
    assert finding.samples == (5, 14)
    assert "label 3 is out of range" in str(finding)
    assert "labels run from 0 to 2" in str(finding)


@pytest.mark.parametrize(
    ("token", "remedy"), [(20, "resize_token_embeddings"), (-100, "ignored label")]
)
def test_a_token_out_of_range(token, remedy):
    tokens = torch.ones(16, 3, dtype=torch.long)
    tokens[5, 1] = token
    (finding,) = scanned(nn.Embedding(20, 2), lambda model, it: model(it).mean(), tokens)
    assert finding.samples == (5,)
    assert f"token id {token} is out of range" in str(finding)
    assert remedy in str(finding)


def test_a_sequence_longer_than_the_table_of_positions():
    sequences = [torch.ones(12 if i == 5 else 6) for i in range(8)]

    def loss(model, batch):
        return model(torch.arange(batch.shape[1])).mean()

    (finding,) = scanned(nn.Embedding(8, 2), loss, sequences, batch_size=1)
    assert finding.samples == (5,)
    assert "position 11 is out of range" in str(finding)
    assert "Truncate" in str(finding)


POSITIONS = torch.zeros(1, 8, 2)
TYPES = torch.zeros(1, 8, dtype=torch.long)
LOOKUPS = {
    "added": lambda x: x + POSITIONS[:, : x.shape[1]],
    "added in place": lambda x: x.add_(POSITIONS[0, : x.shape[1]]),
    "time first": lambda x: POSITIONS.transpose(0, 1)[: x.shape[1]] + x.transpose(0, 1),
    "expanded": lambda x: x * TYPES[:, : x.shape[1]].expand(x.shape[:2])[..., None],
    "gathered": lambda x: x * TYPES.gather(1, torch.arange(x.shape[1])[None])[..., None],
}


def with_a_long_sequence(combine):
    sequences = [torch.ones(12 if i == 5 else 6, 2) for i in range(12)]
    loader = DataLoader(sequences, 4, collate_fn=lambda it: pad_sequence(it, batch_first=True))
    model = nn.Linear(2, 2)
    (finding,) = scan(loader, lambda it: combine(model(it)).mean(), model=model, progress=False)
    assert finding.samples == (5,)
    return str(finding)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_sequence_longer_than_a_table_of_positions_that_is_no_embedding(lookup):
    text = with_a_long_sequence(LOOKUPS[lookup])
    assert "position 11 is out of range" in text
    assert "has 8 rows" in text


def test_two_lengths_that_differ_within_the_batch_are_not_put_down_to_positions():
    assert "position" not in with_a_long_sequence(lambda x: x + x[:, :8])


def test_a_ctc_target_that_needs_more_frames_for_its_repeats():
    targets = torch.tensor([[1, 2, 1]] * 8)
    targets[6] = 1

    def loss(model, batch):
        scores = model(batch[0]).log_softmax(-1).expand(4, -1, -1)
        return functional.ctc_loss(scores, batch[1], [4] * len(batch[1]), [3] * len(batch[1]))

    (finding,) = scanned(nn.Linear(4, 3), loss, TensorDataset(torch.rand(8, 4), targets))
    assert finding.samples == (6,)
    assert "3 labels needs 5 frames, and its input has 4" in str(finding)
    assert "zero_infinity" in str(finding)


def amplifier(gain):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    for layer in model:
        layer.weight.data.fill_(gain)
    return model


@torch.autocast("cpu", torch.float16)
def in_float16(model, batch):
    return torch.cat([model(batch[0])] * 2).float().mean()


@pytest.mark.parametrize("has_half_weights", [False, True])
def test_an_overflow_that_bfloat16_survives(has_half_weights):
    model, loss = amplifier(5), in_float16
    if has_half_weights:
        model, loss = model.half(), lambda model, it: model(it[0].half()).float().mean()
    (finding,) = scanned(model, loss, table(16))
    assert (finding.verdict, finding.module) == ("model", "3")
    assert "float16 overflows" in str(finding)
    assert "Train in bfloat16" in str(finding)
    assert in_float16(amplifier(5), table()[:]).isinf(), "autocast is as it was"


def test_bfloat16_is_not_advised_where_it_fails_too():
    def loss(model, batch):
        return (model(batch[0].half()) * 0).log().float().mean()

    (finding,) = scanned(nn.Linear(4, 4).half(), loss, table(16))
    assert "float16" not in str(finding)


# In a loss that the loop computes itself.


def left_by_an_error(dataset, loss, *, loss_fn=False, model=None):
    model = model or nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = protect(model, optimizer, (lambda it: loss(model, it)) if loss_fn else None)

    def train():
        for batch in guard.track(DataLoader(dataset, 4)):
            loss(model, batch).backward()
            optimizer.step()

    with pytest.raises((IndexError, RuntimeError, ZeroDivisionError)):
        train()
    return guard.findings


@pytest.mark.parametrize(("bad", "loss_fn"), [(1, True), (9, True), (9, False)])
def test_a_label_that_the_loops_own_loss_refuses(bad, loss_fn):
    dataset = TensorDataset(*labelled({bad: 3, 8: 255}).tensors, torch.arange(16))

    @torch.autocast("cpu")
    def loss(model, batch):
        return nn.CrossEntropyLoss(ignore_index=255)(model(batch[0]), batch[1].clone())

    (finding,) = left_by_an_error(dataset, loss, loss_fn=loss_fn)
    assert finding.samples == (bad,)
    assert "label 3 is out of range" in str(finding)


@pytest.mark.parametrize("moves_rows", [False, True])
def test_labels_that_the_loop_has_changed_need_a_loss_fn(moves_rows):
    def loss(model, batch):
        x, y = (it.flip(0) if moves_rows else it for it in batch)
        return classified(model, (x, y + 1))

    assert not left_by_an_error(labelled({9: 2}), loss)
    (finding,) = left_by_an_error(labelled({9: 2}), loss, loss_fn=True)
    assert (finding.samples, finding.batch) == ((9,), (8, 9, 10, 11))
    assert "label 3 is out of range" in str(finding)


@pytest.mark.parametrize("loss_fn", [False, True])
def test_labels_that_the_loop_has_popped_are_not_sought_among_the_tokens(loss_fn):
    def loss(model, batch):
        labels = batch.pop("labels")
        return functional.cross_entropy(model(batch["tokens"]).mean(1), labels)

    rows = [{"tokens": torch.arange(9), "labels": 7 if i == 6 else 0} for i in range(8)]
    findings = left_by_an_error(rows, loss, loss_fn=loss_fn, model=nn.Embedding(9, 3))
    assert [finding.samples for finding in findings] == [(6,)] * loss_fn
    assert all("label 7 is out of range" in str(finding) for finding in findings)


@pytest.mark.parametrize("is_time_first", [False, True])
def test_a_token_that_is_a_label_of_the_next_position(is_time_first):
    def loss(model, tokens):
        x, y = (it.T if is_time_first else it for it in (tokens[:, :-1], tokens[:, 1:]))
        return functional.cross_entropy(model(x).flatten(0, 1), y.flatten())

    tokens = torch.randint(3, (16, 7), generator=torch.Generator().manual_seed(0))
    tokens[9, 2] = 3
    (finding,) = left_by_an_error(tokens, loss, loss_fn=is_time_first, model=nn.Embedding(4, 3))
    assert finding.samples == (9,)


def test_a_label_is_refused_in_a_model_that_is_trained_in_evaluation_mode():
    (finding,) = left_by_an_error(labelled({5: 7}), classified, model=nn.Linear(4, 3).eval())
    assert finding.samples == (5,)


def test_a_handler_gets_the_finding_though_the_loop_still_holds_its_batches():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = protect(model, optimizer)
    batches = iter(guard.track(DataLoader(labelled({5: 7}), 4)))
    classified(model, next(batches)).backward()
    optimizer.step()
    try:
        classified(model, next(batches))
    except IndexError:
        findings = guard.findings
    del batches
    assert [it.samples for it in findings] == [(5,)]
    assert guard.findings == findings


class Masked(nn.Linear):
    def forward(self, x, labels):
        return functional.cross_entropy(super().forward(x), labels)


@pytest.mark.parametrize("loss_fn", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_random_mask_that_picks_nothing_is_no_samples_fault(batch_size, loss_fn):
    def mask(samples):
        x, labels = default_collate(samples)
        return x, labels.where(torch.rand(len(x)) < 0.6, -100)

    torch.manual_seed(0)
    loader = DataLoader(labelled({}, 40), batch_size, collate_fn=mask)
    findings = protected(Masked(4, 3), loader, lambda model, it: model(*it), loss_fn=loss_fn)
    assert {it.verdict for it in findings} == {"rng"}
    assert str(findings[0]).count("every label is -100") == 1


@pytest.mark.parametrize("is_in_loop", [False, True])
def test_nor_is_one_that_the_dataset_or_the_loop_draws(is_in_loop):
    def masked(x, labels):
        return x, labels.where(torch.rand(labels.shape) < 0.6, -100)

    class Masking(TensorDataset):
        def __getitem__(self, index):
            return masked(*super().__getitem__(index))

    torch.manual_seed(0)
    dataset = labelled({}, 40) if is_in_loop else Masking(*labelled({}, 40).tensors)
    loss = (lambda model, it: model(*masked(*it))) if is_in_loop else lambda model, it: model(*it)
    findings = protected(Masked(4, 3), DataLoader(dataset, 2), loss)
    verdict = "inconclusive" if is_in_loop else "rng"
    assert {(it.verdict, it.samples, it.positions) for it in findings} == {(verdict, (), ())}


def test_samples_whose_labels_are_missing_in_the_dataset_are_named_by_the_models_loss():
    loader = DataLoader(labelled({8: -100, 9: -100}), 2)
    (finding,) = protected(Masked(4, 3), loader, lambda model, it: model(*it))
    assert finding.samples == (8, 9)


def test_another_error_is_not_put_down_to_integers_that_are_no_labels():
    assert not left_by_an_error(labelled({1: 77}), lambda model, it: model(it[0]).sum() + 1 / 0)


def test_with_a_loss_fn_any_error_of_the_loss_gives_its_sample():
    def loss(model, batch):
        return functional.binary_cross_entropy(model(batch[0]).sigmoid()[:, 0], batch[1].float())

    (finding,) = left_by_an_error(labelled({9: 2}), loss, loss_fn=True)
    assert finding.samples == (9,)


@pytest.mark.parametrize("ignored", [255, -1])
def test_the_loops_own_ignored_label(ignored):
    x, labels = labelled(dict.fromkeys(range(8, 12), ignored)).tensors
    loader = DataLoader(TensorDataset(x, labels.byte() if ignored > 0 else labels), 4)
    (finding,) = protected(
        nn.Linear(4, 3), loader, lambda *it: classified(*it, ignore_index=ignored)
    )
    assert finding.samples == (8, 9, 10, 11)
    assert f"every label is {ignored}" in str(finding)


def test_a_field_of_zeros_is_not_taken_for_labels_where_zero_is_ignored():
    dataset = TensorDataset(
        table(16, bad=[9]).tensors[0], torch.ones(16).long(), torch.zeros(16).long()
    )
    loader = DataLoader(dataset, 4)
    (finding,) = protected(nn.Linear(4, 3), loader, lambda *it: classified(*it, ignore_index=0))
    assert finding.samples == (9,)
    assert "every label" not in str(finding)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("target", [[1, 2, 1, 2, 1], [1, 1, 1]], ids=["long", "repeated"])
def test_a_ctc_target_that_is_too_long_in_the_loops_own_loss(target, batch_size):
    targets = [target if i == 29 else [1, 2] for i in range(32)]
    padded = torch.tensor([it + [0] * (5 - len(it)) for it in targets])
    dataset = TensorDataset(torch.rand(32, 4, 2), padded, torch.tensor(list(map(len, targets))))

    def loss(model, batch):
        scores = model(batch[0]).log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(scores, batch[1], [4] * len(batch[1]), batch[2].tolist()) / 2

    (finding,) = protected(nn.Linear(2, 3), DataLoader(dataset, batch_size), loss)
    assert finding.samples == (29,)
    assert f"a CTC target of {len(target)} labels needs more frames than the 4" in str(finding)
    assert "zero_infinity" in str(finding)
