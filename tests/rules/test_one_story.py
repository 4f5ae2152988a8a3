"""A live run and the report on its log tell the same story."""

import contextlib
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.cli import FALLING, NAN, cli, event, only_run, runs, scalars, write_events
from support.events import read_texts
from support.processes import ROOT
from trainhealth import NonFiniteLossError, SummaryWriter, TrainingHealthError, Watchdog
from trainhealth._rules import journal
from trainhealth._watchdog.watchdog import core_of

RISING = [2.0] * 400 + [2.6] * 100


def train(directory, rows, *, direct=(), **options):
    """Log a row of tags at each step. Returns the watchdog's summary, alerts and error."""
    alerts, error = [], None
    watchdog = Watchdog(alerts=[alerts.append], **options)
    with SummaryWriter(directory, watchdog=watchdog) as writer:
        try:
            for step, row in enumerate(rows):
                for tag, value in row.items():
                    if tag in direct:
                        watchdog.update(value, step, tag)
                    else:
                        writer.add_scalar(tag, value, step)
        except TrainingHealthError as stop:
            error = stop
        return core_of(watchdog).summary(), alerts, error


def losses(values):
    return [{"loss": value} for value in values]


def story(run):
    return run["verdict"], run["cause"], run["watched"][0]["onset_step"], run["resume_before_step"]


@st.composite
def random_rows(draw):
    """Stretches of noise, NaN, rises and explosions, beside a tag that has bad spells too."""
    rng, values = np.random.default_rng(draw(st.integers(0, 99))), []
    shapes = st.sampled_from([0, 0, 0, NAN, math.inf, 0.05, 1.0, 4.0])
    for shape, length in draw(
        st.lists(st.tuples(shapes, st.integers(1, 40)), min_size=1, max_size=6)
    ):
        if math.isfinite(shape):
            values += list(rng.normal(2 + shape * np.arange(length) ** 2, 0.05))
        else:
            values += [shape] * (1 + length // 8)
    first = draw(st.integers(0, len(values)))
    spell = range(first, first + draw(st.integers(0, 300)))
    return [
        {"spread": NAN if step in spell else 1.0, "loss": float(np.float32(value))}
        for step, value in enumerate(values)
    ]


@settings(max_examples=150)
@given(
    rows=random_rows(),
    direct=st.sampled_from([(), ("loss",)]),
    patience=st.integers(1, 6),
    divergence=st.sampled_from(["alert", "raise", "ignore"]),
    sensitivity=st.sampled_from([0.5, 1, 2]),
)
def test_a_live_run_and_its_report_agree(
    tmp_path_factory, rows, direct, patience, divergence, sensitivity
):
    directory = tmp_path_factory.mktemp("run")
    options = {"patience": patience, "divergence": divergence, "sensitivity": sensitivity}
    live, alerts, error = train(directory, rows, direct=direct, **options)
    run = only_run(directory)
    assert story(run) == (live.health, live.cause, live.onset, live.resume_before_step)
    assert [it["kind"] for it in run["alerts"] if it["kind"] != "stopped"] == [
        it.kind for it in alerts if it.kind != "stopped"
    ]
    if error:
        assert error.resume_before_step == run["resume_before_step"]
    # A flag sets the logged stop aside, so here the values alone must lead to the same end.
    flags = ["--patience", patience] + ["--sensitivity", sensitivity] * (divergence != "ignore")
    assert story(only_run(directory, *flags)) == story(run)


@pytest.mark.parametrize("later", [[NAN] * 5, [0.0] * 9, [3.0] * 30, [-1e6] * 9])
def test_they_agree_late_in_a_long_run_where_most_values_are_passed_over(tmp_path, later):
    noise = np.random.default_rng(0).normal(0, 0.02, 3001)
    values = [*(1 + 4 * 0.99**step + x for step, x in enumerate(noise)), *later]
    live, *_ = train(tmp_path, losses(np.float32(values).tolist()))
    assert live.onset == 3001
    assert story(only_run(tmp_path)) == (live.health, live.cause, 3001, live.resume_before_step)


def test_the_advice_leaves_out_the_update_that_spoiled_the_weights(tmp_path):
    *_, error = train(tmp_path, losses([1.0] * 10 + [NAN] * 5))
    assert error.resume_before_step == only_run(tmp_path)["resume_before_step"] == 9
    for text in (str(error), cli("report", tmp_path).out):
        assert "Resume from a checkpoint before step 9" in text


def test_ignored_divergence_stays_ignored_unless_a_flag_asks(tmp_path):
    train(tmp_path, losses([1.0] * 400 + [2.0] * 100), divergence="ignore")
    assert cli("report", tmp_path).status == 0
    assert only_run(tmp_path, "--sensitivity", 1)["verdict"] == "diverged"


def test_a_run_stopped_for_divergence_has_diverged(tmp_path):
    train(tmp_path, losses(RISING), divergence="raise", sensitivity=2)
    assert story(only_run(tmp_path)) == ("diverged", "divergence", 400, 400)
    assert only_run(tmp_path, "--sensitivity", 0.1)["verdict"] == "healthy"


def test_the_watchdogs_tags_and_patience_hold_unless_flags_are_given(tmp_path):
    rows = [{"nll": x, "loss": 1.0} for x in [1.0, *[NAN] * 6, 1.0]]
    train(tmp_path, rows, tags="nll", patience=7)
    assert [(it["tag"], it["verdict"]) for it in only_run(tmp_path)["watched"]] == [
        ("nll", "healthy")
    ]
    assert only_run(tmp_path, "--patience", 6)["verdict"] == "dead"
    assert only_run(tmp_path, "--patience", 6, "--tags", "loss")["verdict"] == "healthy"


def test_a_stop_is_repeated_though_its_streak_began_in_another_log(tmp_path):
    watchdog = Watchdog(3)
    for value in (1.0, NAN, NAN):
        watchdog.update(value)
    with SummaryWriter(tmp_path, watchdog=watchdog) as writer, pytest.raises(NonFiniteLossError):
        writer.add_scalar("loss", NAN, 3)
    run = only_run(tmp_path)
    assert (run["verdict"], run["resume_before_step"]) == ("dead", 0)


@pytest.mark.parametrize("purge_step", [None, 50])
def test_a_stop_is_over_once_the_run_is_resumed(tmp_path, purge_step):
    train(tmp_path, losses([*FALLING, *[NAN] * 5]), direct=["loss"])
    watchdog = Watchdog()
    with SummaryWriter(tmp_path, watchdog=watchdog, purge_step=purge_step):
        for step in range(50, 60):
            watchdog.update(FALLING[step], step)
    run = only_run(tmp_path)
    assert (run["verdict"], run["last_healthy_step"]) == ("healthy", 59)


def test_a_tag_that_was_nan_from_the_start_is_not_blamed(tmp_path):
    rows = [{"bias/std": NAN, "loss": x} for x in [1.0] * 30 + [NAN] * 5]
    *_, error = train(tmp_path, rows)
    assert "bias" not in str(error)
    assert (
        error.resume_before_step == only_run(tmp_path, "--patience", 5)["resume_before_step"] == 29
    )


def test_one_divergence_under_two_tags_alerts_once(tmp_path):
    values = [1.0] * 100 + [5.0] * 50 + [1.0] * 50
    _, alerts, _ = train(tmp_path, [{"a/loss": x, "b/loss": x} for x in values])
    assert [alert.kind for alert in alerts] == ["divergence", "recovered"]
    assert [it["kind"] for it in only_run(tmp_path)["alerts"]] == ["divergence", "recovered"]


def test_folds_that_diverge_at_the_same_step_each_alert():
    alerts = []
    watchdog = Watchdog(alerts=[alerts.append])
    for tag in ("fold0/loss", "fold1/loss"):
        for value in [1.0] * 100 + [5.0] * 100:
            watchdog.update(value, tag=tag)
    assert [alert.tag for alert in alerts] == ["fold0/loss", "fold1/loss"]


def test_a_shared_watchdog_leaves_the_runs_of_closed_writers_alone(tmp_path):
    alerts, writers = [], []
    watchdog = Watchdog(alerts=[alerts.append])
    for trial, steps in enumerate((20, 40, 80)):
        writers.append(SummaryWriter(tmp_path / str(trial), watchdog=watchdog))
        with writers[-1] as writer, contextlib.suppress(NonFiniteLossError):
            for step in range(steps):
                writer.add_scalar("loss", NAN if step > 60 else 1.0, step)
    assert [run["verdict"] for run in runs(tmp_path)] == ["healthy", "healthy", "dead"]
    assert (alerts[-1].run, read_texts(tmp_path / "0")) == (str(tmp_path / "2"), {})


def test_a_writer_that_logs_again_after_closing_gets_alerts_again(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog(1)) as writer:
        writer.close()
        with pytest.raises(NonFiniteLossError):
            writer.add_scalar("loss", NAN, 0)
    assert list(read_texts(tmp_path)) == ["alerts/stopped/text_summary"]


def test_a_journal_of_version_1_is_read():
    run = only_run(ROOT / "tests/fixtures/journal-1")
    assert story(run) == ("dead", "nonfinite", 10, 8)
    assert run["watched"][0]["last_finite_value"] == 1.5
    assert "The run's watchdog stopped it" in run["reason"]


def test_repair_keeps_the_journal(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/journal-1", tmp_path / "in")
    assert cli("repair", tmp_path / "in", "-o", tmp_path / "out").status == 0
    assert story(only_run(tmp_path / "out")) == story(only_run(tmp_path / "in"))


@pytest.mark.parametrize("text", [b"{", b'{"version":99}', b'{"version":1,"values":{"a":[1]}}'])
def test_an_entry_that_cannot_be_read_is_skipped_with_a_note(tmp_path, text):

    tensor = {"dtype": "DT_STRING", "string_val": [text]}
    entry = event(
        0, journal.TAG, tensor=tensor, metadata={"plugin_data": {"plugin_name": "trainhealth"}}
    )
    write_events(tmp_path, [entry, *scalars(FALLING)])
    run = only_run(tmp_path)
    assert (run["verdict"], "Skipped 1 record" in run["notes"][0]) == ("healthy", True)
