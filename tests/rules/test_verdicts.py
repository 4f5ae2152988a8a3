"""Whole runs with several tags, through a writer with a default watchdog and then `report`."""

import json
import math

import pytest

from support.cli import NAN, cli, only_run
from support.processes import ROOT
from support.verdicts import cosine, exploding, falling, noisy, then
from trainhealth import (
    DivergenceError,
    NonFiniteLossError,
    SummaryWriter,
    Watchdog,
    load_json,
)
from trainhealth._rules.detection import Detection
from trainhealth._rules.roles import guess
from trainhealth._watchdog.watchdog import core_of


@pytest.mark.parametrize(
    ("role", "tags"),
    {
        "loss": "loss|train/loss|Loss/train|train_loss_step|Training Loss|loss_total|guard/loss_2",
        "term": "train/box_loss|loss_ce|kl_loss|lm loss|losses/mse|loss/cross_entropy|loss_3d",
        "evaluation": "val_loss|Loss/valid|eval/loss|test loss|valLoss|val/box_loss",
        "moving_target": "losses/policy_loss|Loss_D|lossD|critic_loss|losses/qf1_loss|disc/loss",
        "gradient_norm": "grad_norm|train/grad norm|gnorm|grad_2.0_norm_total|grad/norm",
        "loss_scale": "loss_scale|loss scale|Train/loss-scale|grad_scale",
        "learning_rate": "lr|LR|lr-AdamW|charts/learning_rate|Loss/learning_rate",
        "reward": "train/reward|charts/episodic_return|rollout/ep_rew_mean",
        "other": "losses/explained_variance|losses/entropy|loss_weight|layers/grad_norm/loss",
    }.items(),
)
def test_roles_are_guessed_from_names(role, tags):
    assert {tag: guess(tag) for tag in tags.split("|")} == dict.fromkeys(tags.split("|"), role)


@pytest.mark.parametrize(
    ("role", "tags"),
    {
        "loss": "loss_value|loss_metrics/global_avg_loss|test_run/train_loss|d_model_512/loss",
        "term": "d0.loss_cls|decode.d1.loss_mask|Loss/lr=0.001|loss_lr1e-3|loss/scale",
        "evaluation": "evaluation_loss_vs_iterations|train/valid_loss|lm loss validation",
        "moving_target": "training/gen_loss_total|loss/g/total|LossPi|train/loss/value_avg",
        "gradient_norm": "grad-norm vs samples",
        "loss_scale": "loss-scale vs samples|loss-scale/loss-scale vs tokens",
        "learning_rate": "optim0_lr0|lr/pg1",
        "other": "train/chosen_reward|rewards_train/margins|eval/avg_sum_reward|valid/best_loss",
    }.items(),
)
def test_roles_are_guessed_from_the_names_of_well_known_frameworks(role, tags):
    assert {tag: guess(tag) for tag in tags.split("|")} == dict.fromkeys(tags.split("|"), role)


@pytest.mark.parametrize("tag", ["9" * 60 + " x", "step" * 99, "grad " + "1 " * 60, "loss " * 99])
def test_no_name_takes_long_to_guess(tag):
    assert guess(f"{tag}x") == "term"


class TestRoles:
    RISING = noisy([0.2 + i / 300 for i in range(600)])

    def test_the_total_decides(self, train):
        outcome = train({"loss_box": self.RISING, "total_loss": falling()})
        assert (outcome.kinds, outcome.verdict) == ([], ("healthy", None))
        assert "taken for a term of the loss" in outcome.report["notes"][0]

    def test_without_a_total_each_term_does(self, train):
        outcome = train({"loss_box": self.RISING, "loss_cls": falling()})
        assert outcome.verdict == ("diverged", "divergence")

    def test_the_total_of_an_earlier_phase_does_not(self, train):
        later = [None] * 300 + then(falling(), [9.0] * 50)
        assert train({"pretrain/loss": falling(300), "mse_loss": later}).kinds == ["divergence"]

    def test_overfitting_is_a_note(self, train):
        outcome = train({"train/loss": falling(), "val/loss": self.RISING}, divergence="raise")
        assert (outcome.kinds, outcome.verdict) == ([], ("healthy", None))
        assert "as in overfitting" in outcome.report["notes"][0]

    def test_an_evaluation_loss_stands_in_where_there_is_no_other(self, train):
        assert train({"val/loss": self.RISING}).kinds == ["divergence"]

    def test_nan_in_evaluation_alone_is_alerted_once_as_that(self, train):
        outcome = train({"train/loss": falling(), "val/loss": [NAN, None] * 300})
        assert (outcome.kinds, outcome.verdict) == (["nonfinite"], ("healthy", None))
        assert "in evaluation alone" in outcome.alerts[0].message
        assert outcome.report["last_healthy_step"] == 599

    @pytest.mark.parametrize("tag", ["losses/explained_variance", "losses/anything", "aux_loss"])
    def test_nan_beside_a_finite_total_never_stops_a_run(self, train, tag):
        outcome = train({tag: [NAN] * 600, "losses/loss": falling()})
        assert (outcome.error, outcome.verdict) == (None, ("healthy", None))

    def test_a_bad_term_stops_a_run_whose_total_is_seldom_logged(self, train):
        outcome = train({"aux_loss": then(falling(50), [NAN] * 9), "loss": [3.0]})
        assert outcome.error.tag == "aux_loss"

    @pytest.mark.parametrize("tag", ["loss_time", "train/loss_acc", "Loss/lr=0.01"])
    def test_the_only_loss_stops_the_run_whatever_its_name(self, train, tag):
        assert train({tag: falling(50) + [NAN] * 5}).error.tag == tag

    def test_a_term_may_be_switched_on_late_at_any_size(self, train):
        assert train({"loss": falling(), "style_loss": [0.0] * 300 + [900.0] * 300}).kinds == []

    def test_a_term_on_scales_is_no_loss_scale(self, train):
        scales = [0.1 * 0.98**i for i in range(600)]
        assert train({"loss": falling(), "loss_scale": scales}).verdict == ("healthy", None)

    @pytest.mark.parametrize("beside", ["train/reward", "Loss_D", "losses/value_loss"])
    def test_a_moving_target_may_rise(self, train, beside):
        outcome = train({"train/loss": self.RISING, beside: self.RISING}, divergence="raise")
        assert (outcome.kinds, outcome.verdict) == ([], ("healthy", None))
        assert "moving target" in outcome.report["notes"][0]

    def test_a_loss_that_grows_from_exactly_0_is_grpos(self, train):
        assert train({"loss": [i * 1e-5 for i in range(600)]}).kinds == []

    def test_the_weight_of_a_kl_term_may_be_raised(self, train):
        total = then(falling(start=9), [3.5] * 200)
        assert train({"loss": total, "kl_loss": [1.0] * 800}).kinds == []

    @pytest.mark.parametrize("options", [{"tags": "val/*"}, {"roles": {"VAL/*": "loss"}}])
    def test_the_user_has_the_last_word(self, train, options):
        series = {"train/loss": falling(), "val/loss": self.RISING, "reward": self.RISING}
        assert isinstance(train(series, divergence="raise", **options).error, DivergenceError)

    def test_a_role_brings_in_a_tag_that_tags_leaves_out(self, train):
        outcome = train({"nll": [1.0] + [NAN] * 5}, roles={"nll": "loss"})
        assert isinstance(outcome.error, NonFiniteLossError)

    def test_a_role_can_quieten_a_tag(self, train):
        series = {"loss": self.RISING, "x_loss": [NAN] * 9}
        assert train(series, roles={"loss": "moving_target", "x_*": "other"}).kinds == []

    @pytest.mark.parametrize(
        ("roles", "error"),
        [({"a": "main"}, ValueError), (["a"], TypeError), ({1: "loss"}, TypeError)],
    )
    def test_bad_roles_are_refused(self, roles, error):
        with pytest.raises(error, match="roles"):
            Watchdog(roles=roles)


class TestRestarts:
    def losses(self, heals):
        return then(falling(400, end=1), [1 + 1.5 * (1 - heals * i / 300) ** 2 for i in range(300)])

    def test_a_rise_that_heals_is_no_divergence(self, train):
        losses = then(self.losses(heals=True), [1.0] * 90)
        assert train({"lr": cosine(400, 790), "loss": losses}).alerts == []

    def test_the_same_rise_without_a_restart_is_one(self, train):
        outcome = train({"lr": [1e-3] * 700, "loss": self.losses(heals=True)})
        assert outcome.kinds == ["divergence", "recovered"]

    @pytest.mark.parametrize("rates", [cosine(400, 790), cosine(400, 400) + [1e-3] * 390])
    def test_one_that_does_not_heal_is_one(self, train, rates):
        outcome = train({"lr": rates, "loss": then(self.losses(heals=False), [2.5] * 90)})
        assert [(alert.kind, alert.step) for alert in outcome.alerts] == [("divergence", 400)]

    def test_a_rate_that_the_run_has_never_stood_is_no_restart(self, train):
        outcome = train({"lr": cosine(400, 400) + [0.02] * 20, "loss": self.losses(True)[:420]})
        assert outcome.kinds == ["divergence"]

    @pytest.mark.parametrize(("later", "kinds"), [(1e-3, []), (1e-2, ["divergence"])])
    def test_a_surge_of_the_rate_makes_a_smaller_rise_count(self, train, later, kinds):
        losses = then(falling(300, end=1, noise=0.06), [1.3] * 100, noise=0.06)
        assert train({"lr": [1e-3] * 300 + [later] * 100, "loss": losses}).kinds == kinds

    def test_a_warm_up_by_epochs_is_no_lasting_surge(self, train):
        losses = then(falling(300, end=1, noise=0.06), [1.3] * 100, noise=0.06)
        assert train({"lr": [1e-6] * 100 + [1e-3] * 300, "loss": losses}).kinds == []


class TestMargins:
    @pytest.mark.parametrize(
        ("level", "later", "kinds"),
        [(1.0, 1.24, []), (-40.0, -39.0, []), (1.0, 1.6, ["divergence"])],
    )
    def test_a_resumed_run_is_not_taken_to_have_made_no_progress(self, train, level, later, kinds):
        losses = then(noisy([level] * 400, 0.03), [later] * 100, noise=0.03)
        assert train({"loss": [None] * 900 + losses}).kinds == kinds

    @pytest.mark.parametrize("start", [2.6, 10.8])
    def test_a_small_lasting_rise_of_a_steady_loss(self, train, start):
        outcome = train({"loss": then(falling(start=start, end=2.5), [3.2] * 50)})
        assert (outcome.kinds, outcome.report["resume_before_step"]) == (["divergence"], 600)

    def test_a_spike_that_ramps_up(self, train):
        outcome = train({"loss": then(falling(), [2.3, 2.7, 3.4, 4.5, 6, 3, *[2] * 20])})
        assert [alert.kind for alert in outcome.alerts] == ["spike"]

    def test_a_blow_up_in_a_noisy_start(self, train):
        values = [9, 4, 7, 60, 40, 99, 90, 25, 88, 70, 50, 250, 70, 35, 80, 45]
        assert train({"loss": values}).kinds == ["divergence"]

    def test_a_loss_that_settles_far_above_its_best_has_not_recovered(self, train):
        values = then(falling(noise=0.1), [9.0] * 50 + [2.7] * 200, noise=0.1)
        assert train({"loss": values}).kinds == ["divergence"]

    def test_a_solved_loss_may_be_thrown_for_a_moment(self, train):
        values = then(falling(end=0.02, noise=0.001), [0.3] * 30 + [0.02] * 50, noise=0.001)
        assert [alert.kind for alert in train({"loss": values}).alerts] == ["spike"]

    @pytest.mark.parametrize(("decay", "every"), [(0.9, 1), (0.99, 1), (0.99, 10)])
    def test_a_running_mean_that_begins_at_0_has_not_diverged(self, train, decay, every):
        mean, means = 0.0, []
        for step, loss in enumerate(then(falling(noise=0.1), [9.0] * 200)):
            mean = decay * mean + (1 - decay) * loss
            means.append(None if step % every else mean)
        [alert] = train({"loss": means}).alerts
        assert (alert.kind, alert.step >= 600) == ("divergence", True)


class TestRunaways:
    @pytest.mark.parametrize("sign", [1, -1])
    @pytest.mark.parametrize("tag", ["loss", "policy_loss"])
    def test_of_a_deciding_loss(self, train, tag, sign):
        outcome = train({tag: exploding(falling(), sign=sign)}, divergence="raise")
        assert isinstance(outcome.error, DivergenceError)
        assert 595 <= outcome.error.resume_before_step <= 605

    @pytest.mark.parametrize("tag", ["val_loss", "aux_loss", "grad_norm", "losses/approx_kl"])
    def test_of_another_role_alerts_and_says_what_it_was_taken_for(self, train, tag):
        outcome = train({"loss": falling(680), tag: exploding(falling())}, divergence="raise")
        assert (outcome.kinds, outcome.verdict) == (["divergence"], ("healthy", None))
        assert "It was taken for" in outcome.alerts[0].message

    def test_an_open_alert_does_not_hide_one(self, train):
        outcome = train({"loss": exploding(then(falling(), [4.0] * 200))})
        assert outcome.kinds == ["divergence", "divergence"]
        assert outcome.report["resume_before_step"] == 600

    def test_one_that_comes_back_has_recovered(self, train):
        outcome = train({"policy_loss": then(falling(), [1e5] * 9 + [2.0] * 9)})
        assert (outcome.kinds, outcome.verdict) == (["divergence", "recovered"], ("healthy", None))


class TestFiniteDeaths:
    ZEROED = falling(100) + [0.0] * 50

    def test_exactly_0_for_good_is_dead(self, train):
        outcome = train({"loss": self.ZEROED, "grad_norm": [1.0] * 150}, divergence="raise")
        assert (outcome.kinds, outcome.verdict) == (["collapse"], ("dead", "zero"))
        assert outcome.report["resume_before_step"] == 99

    def test_a_loss_that_returns_from_0_has_not_diverged(self, train):
        outcome = train({"loss": then(self.ZEROED, [2.2] * 50)})
        assert (outcome.kinds, outcome.verdict) == (["collapse", "recovered"], ("healthy", None))

    @pytest.mark.parametrize(
        "series",
        [
            {"mosaic_loss": ZEROED, "box_loss": falling(150)},
            {"loss": [0.0] * 150, "grad_norm": [0.3] * 150},
            {"loss": ZEROED, "reward": [1.0] * 150},
            {"loss": [round(0.9**i, 4) for i in range(200)]},
        ],
        ids=["a term switched off", "GRPO", "GRPO with rewards", "rounded"],
    )
    def test_zeros_that_are_healthy(self, train, series):
        outcome = train(series)
        assert (outcome.kinds, outcome.verdict) == ([], ("healthy", None))

    def test_an_implausible_fall_alerts_and_never_stops(self, train):
        values = falling() + [2 * 0.9**i + 0.01 for i in range(100)]
        outcome = train({"loss": values}, divergence="raise")
        assert (outcome.kinds, outcome.verdict) == (["collapse"], ("undecided", "collapse"))
        assert abs(outcome.report["resume_before_step"] - 600) < 10

    @pytest.mark.parametrize(("cut_at", "kinds"), [(600, []), (100, ["collapse"])])
    def test_a_fall_that_follows_a_cut_of_the_rate_is_plausible(self, train, cut_at, kinds):
        values = falling() + [2 * 0.9**i + 0.01 for i in range(100)]
        rates = [0.1] * cut_at + [0.01] * (700 - cut_at)
        assert train({"loss": values, "lr": rates}).kinds == kinds

    def test_a_late_start_is_no_collapse(self, train):
        values = noisy([2.3] * 150) + [2.3 * 0.95**i + 0.01 for i in range(200)]
        assert train({"loss": values}).kinds == []

    def test_a_run_that_never_learns_is_stalled(self, train):
        outcome = train({"loss": noisy([2.3] * 600, 0.05)})
        assert (outcome.kinds, outcome.verdict) == (["stalled"], ("undecided", "stalled"))

    def test_a_stall_is_over_once_the_run_learns(self, train):
        outcome = train({"loss": then(noisy([2.3] * 400), [2.3 - i / 200 for i in range(200)])})
        assert (outcome.kinds, outcome.verdict) == (["stalled", "recovered"], ("healthy", None))

    @pytest.mark.parametrize(
        "series",
        [
            {"loss": noisy([1.0] * 600, 0.3)},
            {"loss": [None] * 100 + noisy([2.3] * 600, 0.05)},
            {"loss": noisy([2.3] * 600, 0.05), "val_loss": falling()},
            {"loss": noisy([2.3 - i / 20000 for i in range(600)], 0.001)},
        ],
        ids=["too noisy to tell", "resumed", "evaluation improves", "slow but sure"],
    )
    def test_flat_losses_that_are_not_stalled(self, train, series):
        assert train(series).kinds == []

    def test_gradients_that_stay_nan_are_dead(self, train):
        outcome = train({"loss": falling(200), "grad_norm": [1.0] * 100 + [NAN] * 100})
        assert (outcome.kinds, outcome.verdict) == (["nonfinite"], ("dead", "gradients"))
        assert (outcome.error, outcome.report["resume_before_step"]) == (None, 100)

    def test_a_scaler_may_look_for_its_scale_and_then_grow_it(self, train):
        scales = [2.0 ** (24 - min(i, 16) + i // 20) for i in range(600)]
        norms = [math.inf if i < 16 or i % 20 == 0 else 1.0 for i in range(600)]
        outcome = train({"loss": falling(), "grad_norm": norms, "loss_scale": scales})
        assert (outcome.alerts, outcome.verdict) == ([], ("healthy", None))

    def test_a_collapsed_loss_scale_is_dead(self, train):
        scales = [max(1.0, 2.0 ** (16 - max(0, i - 100))) for i in range(200)]
        outcome = train({"loss": falling(200), "loss_scale": scales})
        assert (outcome.kinds, outcome.verdict) == (["collapse"], ("dead", "loss_scale"))

    def test_a_log_of_epochs_without_a_finite_loss_is_dead(self, tmp_path):
        (tmp_path / "results.csv").write_text("epoch,train/box_loss\n1,nan\n2,nan\n3,nan\n")
        assert only_run(tmp_path)["verdict"] == "dead"
        assert only_run(tmp_path, "--patience", 5)["verdict"] == "undecided"


class TestWhatAnAlertCarries:
    SERIES = {  # noqa: RUF012
        "lr": [0.003] * 599 + [0.07] * 50,
        "grad_norm": [0.9] * 600 + [6.1] * 50,
        "loss": then(falling(), [4.0] * 50),
    }
    GAUGES = (
        "The learning rate rose from 0.003 to 0.07, and the gradient norm rose from 0.9 to 6.1."
    )

    def test_the_rate_the_norm_and_the_step(self, train, tmp_path):
        [alert] = train(self.SERIES).alerts
        assert alert.message.splitlines()[1:3] == [
            self.GAUGES,
            "Resume from a checkpoint before step 600, with a lower learning rate.",
        ]
        assert self.GAUGES in cli("report", tmp_path).out

    def test_the_error_has_them_too(self, train):
        assert self.GAUGES in str(train(self.SERIES, divergence="raise").error)

    def test_a_hook_may_name_the_checkpoint(self):
        alerts = []
        watchdog = Watchdog(alerts=[alerts.append])
        core_of(watchdog).register_trouble_hook(lambda it: setattr(it, "checkpoint", "a.ckpt"))
        for value in self.SERIES["loss"]:
            watchdog.update(value)
        assert "Resume from 'a.ckpt'" in alerts[0].message

    def test_the_layer_that_moved_first_and_has_not_settled(self, tmp_path):
        alerts = []
        core = core_of(watchdog := Watchdog(alerts=[alerts.append]))
        with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
            for step, value in enumerate(self.SERIES["loss"]):
                writer.add_scalar("loss", value, step)
                if step == 550:
                    core.record_layer("h.0", 100, step, movement="weight norm 9x")
                    core.record_layer("h.1", 500, step, movement="update ratio 30x", alert="'h.1'")
                    core.record_layer("h.2", 550, step, movement="update ratio 99x")
                    core.record_layer("h.0", 100, step)
            core.record_layer("h.1", 500, step)  # in the wreck, it stands out no more
        line = "First layer to move: 'h.1' (update ratio 30x since step 500)."
        assert [alert.kind for alert in alerts] == ["layer", "divergence"]
        assert line in alerts[1].message
        assert line in cli("report", tmp_path).out.partition("Along the way")[0]


@pytest.mark.parametrize("skipped", [NAN, 1e9])
def test_a_logged_mean_that_holds_a_skipped_step_does_not_decide(tmp_path, skipped):
    core = core_of(watchdog := Watchdog(divergence="raise"))
    with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
        for step, loss in enumerate(falling(200)):
            if step == 100:
                core.record(Detection("finding", "guard/loss", step, step, "It was skipped."))
            else:
                watchdog.update(loss, step, "guard/loss")
            writer.add_scalar("train/loss", loss if step < 100 else skipped, step)
    run = only_run(tmp_path)
    assert (run["verdict"], "'train/loss'" in run["notes"][0]) == ("healthy", True)


@pytest.mark.parametrize(("streak", "verdict", "onset"), [(0, "healthy", None), (5, "dead", 195)])
def test_lone_bad_losses_of_a_callback_that_kept_no_journal(tmp_path, streak, verdict, onset):
    with SummaryWriter(tmp_path) as writer:
        for step, loss in enumerate(falling(200)):
            if step % 30 == 10 or step >= 200 - streak:
                writer.add_scalar("training_step/loss", NAN, step)
            elif not step % 7:
                writer.add_scalar("train_loss", loss, step)
        if streak:
            writer.add_text("alerts/stopped", "It was NaN.", 199)
    run = only_run(tmp_path)
    assert (run["verdict"], run["alerts"][0]["first_step"] if streak else None) == (verdict, onset)
    assert run["nonfinite"][0]["count"] == 7 + streak


def test_a_healthy_run_is_shown_by_the_users_tag_and_not_the_guards(tmp_path):
    watchdog = Watchdog()
    with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
        for step, loss in enumerate(falling(200)):
            watchdog.update(loss, step, "guard/loss")
            if not step % 10:
                writer.add_scalar("train/loss", loss, step)
    assert only_run(tmp_path)["watched"][0]["tag"] == "train/loss"


class TestMetrics:
    """What a callback gives beside the loss."""

    def test_lasting_bad_gradients_stop_the_run(self, tmp_path):
        core = core_of(watchdog := Watchdog())

        def train():
            for step, value in enumerate(falling(100)):
                core.add_metric("grad_norm", 1.0 if step < 50 else math.inf, step, stops=True)
                watchdog.update(value, step)

        with (
            SummaryWriter(tmp_path, watchdog=watchdog),
            pytest.raises(NonFiniteLossError) as caught,
        ):
            train()
        assert (caught.value.step, caught.value.resume_before_step) == (74, 50)
        assert only_run(tmp_path)["cause"] == "gradients"

    def test_no_other_metric_does(self, tmp_path):
        alerts = []
        core = core_of(watchdog := Watchdog(divergence="raise", alerts=[alerts.append]))
        with SummaryWriter(tmp_path, watchdog=watchdog):
            for step, value in enumerate(falling(200)):
                watchdog.update(value, step)
                core.add_metric("val_loss", NAN, step)
                core.add_metric("train_loss", 1.5**step, step)
        assert [alert.kind for alert in alerts] == ["nonfinite", "divergence"]
        assert only_run(tmp_path)["verdict"] == "healthy"


@pytest.mark.parametrize("trouble", [[NAN] * 5, [9.0] * 11])
@pytest.mark.parametrize(("after", "verdict"), [(2.0, "healthy"), (9.0, "diverged")])
def test_a_run_that_was_rolled_back_is_judged_by_how_it_ended(tmp_path, trouble, after, verdict):
    core = core_of(watchdog := Watchdog(divergence="raise"))
    core.register_trouble_hook(lambda it: setattr(it, "handled", it.can_roll_back))
    end = 599 + len(trouble)
    with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
        for step, value in enumerate([*falling(), *trouble, trouble[0], *noisy([after] * 50)]):
            writer.add_scalar("loss", value, step)
            if step == 550:
                levels = core.levels()
            if step == end:
                core.roll_back(levels, "loss", 550, step, "Rolled back to step 550.")
        assert core.summary().health == verdict
    run = only_run(tmp_path)
    kinds = [alert["kind"] for alert in run["alerts"]]
    assert (run["verdict"], "rollback" in kinds, "stopped" in kinds) == (verdict, True, False)
    assert "It was rolled back 1 time." in cli("report", tmp_path).out


def test_the_next_trial_of_a_sweep_begins_with_fresh_levels(tmp_path):
    alerts = []
    watchdog = Watchdog(alerts=[alerts.append])
    for trial in "ab":
        with SummaryWriter(tmp_path / trial, watchdog=watchdog) as writer:
            for step, value in enumerate(falling()):
                writer.add_scalar("loss", value, step)
    assert alerts == []


def test_a_state_of_format_2_goes_on_where_it_was():
    alerts = []
    watchdog = Watchdog(alerts=[alerts.append])
    watchdog.load_state_dict(load_json(ROOT / "tests/fixtures/watchdog-v2.json"))
    assert core_of(watchdog).summary().onset == 100
    for _ in range(30):
        watchdog.update(2.0)
    assert [alert.kind for alert in alerts] == ["recovered"]
    json.dumps(watchdog.state_dict(), allow_nan=False)
