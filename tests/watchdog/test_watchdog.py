import copy
import gc
import io
import os
import pickle
import socket
import threading
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from support.events import read_scalars, read_texts
from support.processes import ROOT
from trainhealth import (
    DivergenceError,
    NonFiniteLossError,
    SummaryWriter,
    TrainingHealthError,
    Watchdog,
    load_json,
    save_json,
)
from trainhealth._watchdog import state
from trainhealth._watchdog.watchdog import core_of

NAN, INF = float("nan"), float("inf")
DIVERGING = [1.0] * 50 + [5.0] * 20


def feed(watchdog, values, **options):
    for value in values:
        watchdog.update(value, **options)
    return watchdog


def stop(watchdog, values, **options):
    """The error that the last of the values brings."""
    feed(watchdog, values[:-1], **options)
    with pytest.raises(TrainingHealthError) as caught:
        watchdog.update(values[-1], **options)
    return caught.value


def alerts_for(values, **options):
    alerts = []
    feed(Watchdog(alerts=[alerts.append], **options), values)
    return alerts


def test_it_raises_on_the_nth_bad_value_in_a_row():
    error = stop(Watchdog(3), [-1.0, NAN, NAN, -2.0, NAN, INF, -INF], tag="train/loss")
    assert isinstance(error, NonFiniteLossError)
    assert (error.tag, error.first_step, error.step, error.count) == ("train/loss", 4, 6, 3)
    assert "was NaN or +Inf or -Inf for 3 steps in a row (4 to 6)" in str(error)


@pytest.mark.parametrize(
    "nan", [np.float32(NAN), np.array([NAN]), [NAN], torch.tensor(NAN).bfloat16(), Decimal("NaN")]
)
def test_any_kind_of_scalar_is_judged(nan):
    assert stop(Watchdog(1), [nan], step=torch.tensor(8)).step == 8


def test_numbers_too_large_to_store_are_finite():
    assert alerts_for([1e39, 10**400, -(10**400), Fraction(1, 3)], patience=1) == []


def test_tags_have_streaks_of_their_own():
    watchdog = feed(Watchdog(2), [NAN], tag="a")
    feed(watchdog, [NAN, 1.0], tag="b")
    assert stop(watchdog, [NAN], tag="a").count == 2


def test_a_verdict_raises_once_and_a_new_streak_again():
    watchdog = Watchdog(2)
    stop(watchdog, [NAN, NAN])
    feed(watchdog, [NAN] * 10).check()
    assert stop(watchdog, [1.0, NAN, NAN]).first_step == 13


def test_going_back_to_an_earlier_step_after_a_stop_is_a_new_streak():
    watchdog = Watchdog(2)
    stop(watchdog, [NAN, NAN], step=100)
    assert "2 times in a row at step 50" in str(stop(watchdog, [NAN, NAN], step=50))


def test_the_message_says_where_it_began_and_what_to_do(tmp_path):
    with SummaryWriter(tmp_path, watchdog=Watchdog()) as writer:
        writer.add_scalar("train/loss", 2.31, 1203)
        writer.add_histogram("grad/encoder.0", np.array([1.0, INF]), 1203)
        for step in range(1204, 1208):
            writer.add_scalar("train/loss", NAN, step)
        with pytest.raises(NonFiniteLossError) as caught:
            writer.add_scalar("train/loss", NAN, 1208)
        assert read_scalars(tmp_path)["nonfinite/train/loss/nan"][-1] == (1208, 5)
        assert "5 steps in a row" in read_texts(tmp_path)["alerts/stopped/text_summary"][0][1]
    assert str(caught.value).splitlines() == [
        "'train/loss' was NaN for 5 steps in a row (1204 to 1208).",
        "Last finite value: 2.31 at step 1203. "
        "First tag to go bad: 'grad/encoder.0' (+Inf) at step 1203.",
        "Resume from a checkpoint before step 1203; "
        "trainhealth.protect can name the sample or module.",
    ]


@pytest.mark.parametrize(
    ("step", "ending"), [(70, " First tag to go bad: 'norm' (NaN) at step 70."), (71, "")]
)
def test_another_tag_is_named_last_and_only_if_it_did_not_follow_the_loss(tmp_path, step, ending):
    watchdog = feed(Watchdog(2), DIVERGING)
    with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
        writer.add_scalar("norm", NAN, step)
        facts = str(stop(watchdog, [NAN, NAN])).splitlines()[1]
    assert facts == f"Last finite value: 5 at step 69. It had been high since step 50.{ending}"


def test_the_advice_goes_back_to_before_a_divergence():
    assert "checkpoint before step 50;" in str(stop(Watchdog(1), [*DIVERGING, NAN]))


def test_a_loss_that_was_never_finite_has_no_checkpoint_to_go_back_to():
    assert "never been finite.\nCheck the data" in str(stop(Watchdog(1), [NAN]))


@pytest.mark.parametrize("values", [[NAN], DIVERGING[:57]])
def test_errors_pickle_whole(values):
    error = stop(Watchdog(1, divergence="raise"), values)
    error.add_note("a note")
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


def test_divergence_alerts_raises_or_is_ignored():
    assert [(alert.kind, alert.step) for alert in alerts_for(DIVERGING)] == [("divergence", 50)]
    assert alerts_for(DIVERGING, divergence="ignore") == []
    alerts = []
    watchdog = Watchdog(divergence="raise", alerts=alerts.append)
    error = stop(watchdog, DIVERGING[:57])
    feed(watchdog, DIVERGING[57:])
    assert (type(error), error.first_step, error.step) == (DivergenceError, 50, 56)
    assert [alert.kind for alert in alerts] == ["divergence", "stopped"]


def test_a_spike_never_raises():
    [alert] = alerts_for([1.0] * 50 + [1e6] + [1.0] * 10, divergence="raise")
    assert alert.kind == "spike"


def test_nans_that_keep_returning_give_one_alert_an_episode():
    flicker = [1.0, 1.0, NAN] * 50
    assert alerts_for(flicker[:6]) == []
    alerts = alerts_for(flicker + [1.0] * 200 + flicker)
    assert [(alert.kind, alert.step) for alert in alerts] == [("nonfinite", 8), ("nonfinite", 358)]


def test_a_nan_once_an_epoch_gives_one_alert():
    assert [alert.kind for alert in alerts_for(([1.0] * 500 + [NAN]) * 8)] == ["nonfinite"]


def test_an_alert_is_logged_and_names_its_run_and_host(logged):
    [alert] = alerts_for(DIVERGING, run="sweep-3")
    assert (alert.run, alert.host) == ("sweep-3", socket.gethostname())
    assert alert.message.endswith(f"\nRun 'sweep-3' on {alert.host}.")
    assert logged() == [alert.message]


def test_the_run_is_the_directory_of_a_writer_that_is_still_alive(tmp_path):
    alerts = []
    watchdog = Watchdog(alerts=[alerts.append])
    SummaryWriter(tmp_path / "gone", watchdog=watchdog).close()
    gc.collect()
    with SummaryWriter(tmp_path / "a", watchdog=watchdog):
        feed(watchdog, DIVERGING)
    assert alerts[0].run == str(tmp_path / "a")
    assert list(read_texts(tmp_path / "a")) == ["alerts/divergence/text_summary"]


def test_a_failing_sink_stops_neither_training_nor_the_other_sinks(logged):
    alerts = []
    watchdog = Watchdog(1, alerts=[lambda alert: 1 / 0, alerts.append])
    assert isinstance(stop(watchdog, [*DIVERGING, NAN]), NonFiniteLossError)
    assert len(alerts) == 2
    assert sum("ZeroDivisionError" in line for line in logged()) == 1


def test_a_sink_may_call_back():
    states = []
    watchdog = Watchdog(alerts=[lambda _: states.append(feed(watchdog, [1], tag="b").state_dict())])
    feed(watchdog, DIVERGING)
    assert [track["tag"] for track in states[0]["tracks"]] == ["loss", "b"]


def test_only_matching_tags_are_fed_and_an_idle_watchdog_says_so_once(tmp_path, logged):
    writer = SummaryWriter(tmp_path, watchdog=Watchdog(1))
    writer.add_scalar("train/nll", NAN, 0)
    writer.add_scalar("lr", 0.1, 0)
    writer.close()
    writer.close()
    [warning] = [line for line in logged() if "watching nothing" in line]
    assert "'train/nll', 'lr'" in warning


def test_the_start_of_the_present_trouble_is_known():
    watchdog = Watchdog()
    stages = [[1.0] * 50, [NAN, NAN], [1.0], [9.0] * 20 + [NAN]]
    starts = [
        core_of(feed(watchdog, values)).detector_of("loss").trouble_since for values in stages
    ]
    assert starts == [None, 50, None, 53]


def test_a_rise_is_suspect_before_it_is_trouble():
    watchdog = feed(Watchdog(), [1.0] * 200)
    judge = core_of(watchdog).detector_of("loss")
    assert judge.suspect_since is None
    feed(watchdog, [1.15] * 10)
    assert (judge.trouble_since, judge.suspect_since) == (None, 200)
    feed(watchdog, [NAN])
    assert (judge.trouble_since, judge.suspect_since) == (210, 200)


@pytest.mark.parametrize("values", [[1.0, NAN], DIVERGING[:57]])
def test_a_callbacks_advice_replaces_the_usual_in_error_and_alert(values):
    alerts = []
    watchdog = Watchdog(1, divergence="raise", alerts=[alerts.append])
    core_of(watchdog).register_stop_hook(lambda stop: stop.advice.append("Load last.ckpt."))
    message = str(stop(watchdog, values))
    assert message.endswith("\nLoad last.ckpt.")
    assert "Resume" not in message
    assert alerts[-1].message.startswith(message)


def test_a_new_tag_at_every_step_is_bounded_and_the_real_loss_stays_watched(monkeypatch, logged):
    monkeypatch.setattr(state, "MAX_TAGS", 10)
    watchdog = Watchdog(50)
    for step in range(149):
        watchdog.update(1.0, step, f"loss/{step}")
        if step >= 100:
            watchdog.update(NAN, step)
    assert len(watchdog.state_dict()["tracks"]) <= 10
    assert len(logged()) == 1
    assert stop(watchdog, [NAN]).first_step == 100


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"patience": 0}, ValueError),
        ({"patience": 2.5}, TypeError),
        ({"divergence": "stop"}, ValueError),
        ({"sensitivity": NAN}, ValueError),
        ({"timeout": "10"}, TypeError),
        ({"tags": 5}, TypeError),
        ({"alerts": [None]}, TypeError),
    ],
)
def test_a_bad_setting_is_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Watchdog(**options)


@pytest.mark.parametrize(
    ("loss", "step", "cause"),
    [(None, 0, "not a number"), (torch.ones(3), 0, "one element, not 3"), (1.0, NAN, "its step")],
)
def test_an_unusable_loss_is_refused_with_the_cause(loss, step, cause):
    with pytest.raises(ValueError, match=f"Cannot judge 'loss' .*{cause}"):
        Watchdog().update(loss, step)


def test_threads_lose_no_value_and_only_one_raises():
    watchdog, errors = Watchdog(8 * 500), []

    def work():
        try:
            feed(watchdog, [NAN] * 500)
        except NonFiniteLossError as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [error.count for error in errors] == [4000]


def test_it_does_not_recompile_a_compiled_function():
    watchdog, graphs = Watchdog(20), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def train_step(x, step):
        watchdog.update((x * 2).sum(), step)
        return x + 1

    for step in range(2):  # torch itself compiles once more when it sees an integer change
        train_step(torch.tensor([NAN]), step)
    compiled = len(graphs)
    for step in range(2, 19):
        train_step(torch.tensor([NAN]), step)
    with pytest.raises(NonFiniteLossError):
        train_step(torch.tensor([NAN]), 19)
    assert len(graphs) == compiled > 0


class TestGpuValues:
    def test_they_are_judged_in_the_next_update(self, device):
        error = stop(Watchdog(2), [torch.tensor(NAN), torch.tensor(NAN), torch.tensor(1.0)])
        assert (error.first_step, error.step, error.count) == (0, 1, 2)

    def test_only_the_previous_value_is_waited_for(self, device):
        feed(Watchdog(), torch.ones(5))
        assert (device.waits, len(device.queue)) == (4, 1)

    def test_a_host_value_does_not_overtake_them(self, device):
        assert stop(Watchdog(2), [torch.tensor(NAN), NAN]).first_step == 0

    def test_a_later_change_in_place_is_not_seen(self, device):
        loss = torch.tensor(NAN)
        watchdog = feed(Watchdog(1), [loss])
        loss.zero_()
        with pytest.raises(NonFiniteLossError):
            watchdog.check()

    def test_two_tags_that_die_together_raise_once(self, device):
        watchdog = Watchdog(1)
        for tag in "ab":
            watchdog.update(torch.tensor(NAN), 0, tag)
        error = stop(watchdog, [torch.tensor(NAN)], tag="a")
        assert error.__notes__ == ["Also: 'b' was NaN at step 0."]
        watchdog.check()

    def test_a_failed_device_is_reported_once(self, device):
        watchdog = feed(Watchdog(), [torch.tensor(1.0)])
        device.error = RuntimeError("device-side assert")
        with pytest.raises(RuntimeError, match="device-side assert"):
            watchdog.check()
        watchdog.check()

    def test_a_signal_handler_may_interrupt_the_wait(self, device, monkeypatch):
        watchdog, run = feed(Watchdog(3), [torch.tensor(NAN)]), device.run

        def interrupted(copies=None):
            monkeypatch.setattr(device, "run", run)
            watchdog.update(NAN, 2)
            watchdog.check()
            run(copies)

        monkeypatch.setattr(device, "run", interrupted)
        error = stop(watchdog, [NAN], step=1)
        assert (error.first_step, error.step) == (0, 2)

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_a_forked_child_leaves_them_to_its_parent(self, device):
        watchdog = feed(Watchdog(1), [torch.tensor(NAN)])
        if not (child := os.fork()):
            status = 1
            try:
                watchdog.check()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(NonFiniteLossError):
            watchdog.check()


def through_json(watchdog, folder):
    save_json(watchdog.state_dict(), folder / "state.json")
    return loaded(load_json(folder / "state.json"))


def through_torch(watchdog, folder):
    torch.save(watchdog.state_dict(), buffer := io.BytesIO())
    return loaded(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))


def loaded(state, **options):
    watchdog = Watchdog(3, **options)
    watchdog.load_state_dict(state)
    return watchdog


@pytest.mark.parametrize(
    "duplicate",
    [
        through_json,
        through_torch,
        lambda watchdog, _: copy.deepcopy(watchdog),
        lambda watchdog, _: pickle.loads(pickle.dumps(watchdog)),
    ],
    ids=["json", "torch", "deepcopy", "pickle"],
)
class TestCheckpoints:
    def test_a_streak_continues(self, duplicate, tmp_path):
        watchdog = feed(Watchdog(3), [np.float64(2), 10**400, NAN, NAN])
        assert str(stop(duplicate(watchdog, tmp_path), [NAN])) == str(stop(watchdog, [NAN]))

    def test_a_pending_verdict_is_neither_raised_nor_lost(self, duplicate, tmp_path, device):
        watchdog = feed(Watchdog(3), torch.full([3], NAN))
        for each in (duplicate(watchdog, tmp_path), watchdog):
            with pytest.raises(NonFiniteLossError, match="0 to 2"):
                each.check()

    def test_a_run_saved_after_its_stop_stops_again_if_still_dead(self, duplicate, tmp_path):
        stop(watchdog := Watchdog(3), [NAN] * 3)
        resumed = duplicate(watchdog, tmp_path)
        resumed.check()
        assert stop(resumed, [NAN]).count == 4


def test_a_state_is_a_snapshot():
    watchdog = feed(Watchdog(), [1.0, NAN])
    state = watchdog.state_dict()
    before = copy.deepcopy(state)
    for each in (watchdog, loaded(state)):
        feed(each, [INF, 2.0])
    assert state == before


def test_a_state_of_format_1_opens():
    alerts = []
    state = load_json(ROOT / "tests" / "fixtures" / "watchdog-v1.json")
    watchdog = loaded(state, alerts=[alerts.append])
    feed(watchdog, [5.0] * 10)
    assert [(alert.kind, alert.step) for alert in alerts] == [("divergence", 50)]
    with pytest.raises(NonFiniteLossError, match=r"'val/loss' .*\(1 to 3\)"):
        watchdog.check()


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"version": 3}, "upgrade trainhealth"), ({}, "not from"), (None, "not from")],
)
def test_a_state_that_cannot_be_read_is_refused_and_changes_nothing(state, cause):
    watchdog = feed(Watchdog(2), [NAN])
    with pytest.raises(ValueError, match=cause):
        watchdog.load_state_dict(state)
    assert stop(watchdog, [NAN]).count == 2
