import math

import pytest
import torch

from support.events import read_scalars, read_texts
from trainhealth import Alert, NonFiniteLossError, SummaryWriter, Watchdog

NAN = math.nan


@pytest.fixture
def watched(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog(patience=2)) as writer:
        yield writer


def test_the_value_and_the_reason_are_on_disk_when_it_raises(watched, tmp_path):
    watched.add_scalar("train/Loss", -2.31, 1)
    watched.add_scalar("train/Loss", NAN, 2)
    with pytest.raises(NonFiniteLossError) as caught:
        watched.add_scalar("train/Loss", NAN, 3)
    assert (caught.value.tag, caught.value.first_step, caught.value.step) == ("train/Loss", 2, 3)
    assert read_scalars(tmp_path)["nonfinite/train/Loss/nan"] == [(2, 1), (3, 2)]
    ((step, text),) = read_texts(tmp_path)["alerts/stopped/text_summary"]
    assert step == 3
    assert "'train/Loss' was NaN for 2 steps in a row" in text


def test_the_error_names_the_tag_where_this_trouble_began(watched):
    for step in range(201):
        watched.add_histogram("mask", [0, -math.inf], step)
        watched.add_scalar("scaled", math.inf if step == 190 else 1.0, step)
        watched.add_histogram("grad/fc", [1, math.inf if step == 200 else 1], step)
        watched.add_scalar("loss", 1.0, step)
    watched.add_scalar("loss", NAN, 201)
    with pytest.raises(NonFiniteLossError, match=r"'grad/fc' \(\+Inf\) at step 200"):
        watched.add_scalar("loss", NAN, 202)


def test_only_non_finite_values_of_watched_tags_stop_a_run(watched):
    for step in range(5):
        watched.add_scalar("accuracy", NAN, step)
        watched.add_scalar("huge_loss", 10**400, step)
        watched.add_scalar("missing_loss", None, step)
        watched.add_histogram("loss_per_sample", [NAN], step)
        watched.add_hparams({}, {"loss": NAN})
    assert [counts.total for counts in watched.counts().values()] == [5] * 5


def test_add_scalars_writes_its_other_keys_before_it_raises(watched, tmp_path):
    watched.add_scalars("loss", {"train": NAN, "val": 1.0}, 0)
    with pytest.raises(NonFiniteLossError, match="'loss/train'"):
        watched.add_scalars("loss", {"train": NAN, "val": 2.0}, 1)
    assert read_scalars(tmp_path / "loss_val") == {"loss": [(0, 1), (1, 2)]}


@pytest.mark.parametrize(
    "then",
    [
        lambda w: w.add_scalar("loss", torch.tensor(1.0), 2),
        SummaryWriter.flush,
        SummaryWriter.close,
    ],
)
def test_a_device_value_raises_one_call_later_and_once(device, watched, tmp_path, then):
    for step in range(2):
        watched.add_scalar("loss", torch.tensor(NAN), step)
    with pytest.raises(NonFiniteLossError):
        then(watched)
    assert read_scalars(tmp_path)["nonfinite/loss/nan"] == [(0, 1), (1, 2)]
    watched.close()


def test_closing_does_not_mask_another_exception(device, tmp_path):
    def train():
        with SummaryWriter(tmp_path, watchdog=Watchdog(patience=1)) as writer:
            writer.add_scalar("loss", torch.tensor(NAN))
            raise KeyError("mine")

    with pytest.raises(KeyError, match="NonFiniteLossError"):  # as a note
        train()


@pytest.mark.parametrize("values", [3, 1500])
def test_a_watchdog_that_matches_nothing_says_so_once(watched, logged, values):
    for step in range(values):
        watched.add_scalar("train/nll", 1.0, step)
    assert len(logged()) == (values > 1000)
    watched.close()
    (warning,) = logged()
    assert "'train/nll'" in warning


def test_an_alert_is_literal_text_and_written_once(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        alert = Alert("spike", "a`b", 4, "a`b rose\n<img src=x>")
        writer.add_alert(alert)
        writer.add_alert(alert)
    assert read_texts(tmp_path) == {
        "alerts/spike/text_summary": [(4, "`` a`b rose ``\n\n` <img src=x> `")]
    }


def test_of_tags_logged_in_one_call_the_first_is_named(watched):
    watched.add_scalars("grad", {"z": NAN, "a": NAN}, 0)
    watched.add_scalar("loss", NAN, 0)
    with pytest.raises(NonFiniteLossError, match="First tag to go bad: 'grad/z'"):
        watched.add_scalar("loss", NAN, 1)
