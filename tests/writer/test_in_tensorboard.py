"""What the real server shows, with each of its loaders."""

import math

import pytest
import torch

from support.tensorboard import LOADERS, tensorboard
from trainhealth import Alert, SummaryWriter

ODD_TAGS = ["../up", "nul\0", "surrogate\udc80", "<img src=x>`**", "é/猫"]


def log_plain(directory):
    with SummaryWriter(directory) as writer:
        for step, value in enumerate([1.0, math.nan, 3.0, math.inf]):
            writer.add_scalar("loss", value, step)
            writer.add_histogram("grad", torch.tensor([0.5, 1e25, value]), step)
            writer.add_scalar("both", step, step)
            writer.add_histogram("both", [step], step)
        for tag in ODD_TAGS:
            writer.add_scalar(tag, 1.0, 1)
        writer.add_text("text", "lone \udc80", 1)
        writer.add_alert(Alert("spike", "loss", 1, "loss `<img src=x>\n# **up**"))
        writer.add_scalar("end", 1.0)


def log_resumed(directory):
    """A first branch with a NaN at step 2, a checkpoint before step 5, and NaNs from step 6."""
    with SummaryWriter(directory) as writer:
        for step in range(10):
            if step == 5:
                checkpoint = writer.state_dict()
            writer.add_scalar("loss", math.nan if step == 2 or step > 5 else 1.0, step)
            writer.add_scalar("grad", math.inf if step > 6 else 1.0, step)
            writer.add_scalar("acc", math.nan if step == 1 else 1.0, step)
    with SummaryWriter(directory, purge_step=5) as writer:
        writer.load_state_dict(checkpoint)
        for step in range(5, 7):
            writer.add_scalar("loss", 2.0, step)
            writer.add_scalar("acc", math.nan if step == 6 else 2.0, step)
        writer.add_scalar("end", 1.0, 7)


@pytest.fixture(scope="module", params=LOADERS)
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    log_plain(root / "plain")
    log_resumed(root / "resumed")
    with tensorboard(root, request.param) as running:
        yield running


def test_scalars_and_counters(server):
    assert server.scalars("plain", "loss") == [(0, 1), (2, 3)]
    assert server.scalars("plain", "nonfinite/loss/nan") == [(1, 1)]
    assert server.scalars("plain", "nonfinite/grad/posinf") == [(3, 1)]


def test_histograms(server):
    points = server.plugin("histograms/histograms", run="plain", tag="grad")
    assert [sum(count for _, _, count in buckets) for _, _, buckets in points] == [3, 2, 3, 2]
    assert all(buckets[-1][1] == pytest.approx(1e25) for _, _, buckets in points)
    assert all(math.isfinite(x) for _, _, buckets in points for bucket in buckets for x in bucket)


def test_a_tag_used_for_two_kinds_breaks_neither_chart(server):
    assert server.scalars("plain", "both") == [(step, step) for step in range(4)]
    assert len(server.plugin("histograms/histograms", run="plain", tag="both/histograms")) == 4


def test_odd_tags_have_their_charts(server):
    for tag in ODD_TAGS:
        assert server.scalars("plain", tag.replace("\udc80", r"\udc80")) == [(1, 1)]


def test_text_stays_text(server):
    (text,) = server.plugin("text/text", run="plain", tag="text/text_summary")
    (alert,) = server.plugin("text/text", run="plain", tag="alerts/spike/text_summary")
    assert r"lone \udc80" in text["text"]
    assert "<code>loss `&lt;img src=x&gt;</code>" in alert["text"]
    assert "<code># **up**</code>" in alert["text"]


def test_a_resume_shows_the_new_branch_and_its_counters(server):
    assert server.scalars("resumed", "loss") == [(0, 1), (1, 1), (3, 1), (4, 1), (5, 2), (6, 2)]
    assert server.scalars("resumed", "nonfinite/loss/nan") == [(2, 1), (5, 1)]
    assert server.scalars("resumed", "nonfinite/grad/posinf") == [(5, 0)]
    assert server.scalars("resumed", "nonfinite/acc/nan") == [(1, 1), (6, 2)]
