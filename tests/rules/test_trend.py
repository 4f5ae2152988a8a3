"""The rule for spikes and divergence, on curves made here."""

import json
import math
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.processes import run_code
from trainhealth._rules.analyzer import RunAnalyzer
from trainhealth._rules.detector import LossDetector
from trainhealth._rules.roles import Settings

NAN = float("nan")


def verdicts(values, every=1, **options):
    judge, tag = RunAnalyzer(Settings(**options)), "loss"
    return [v for i, value in enumerate(values) if (v := judge.observe(tag, i * every, value))]


def kinds(values, **options):
    return [verdict.kind for verdict in verdicts(values, **options)]


def curve(count, noise=0.03):
    """From 5 down to 1."""
    rng = random.Random(0)
    return [1 + 4 * math.exp(-12 * i / count) + rng.gauss(0, noise) for i in range(count)]


def raised(values, start, stop, by):
    return [value + by * (start <= i < stop) for i, value in enumerate(values)]


SHAPES = {
    "plain": lambda x: x,
    "tiny": lambda x: x * 1e-9,
    "huge": lambda x: x * 1e30,
    "negative": lambda x: x - 6,
    "far below zero": lambda x: x - 100,
    "around zero": lambda x: x - 1,
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@every_shape
@pytest.mark.parametrize(("count", "every"), [(40, 1), (40, 2000), (3000, 1)])
def test_a_healthy_curve_is_silent(shape, count, every):
    assert kinds(map(shape, curve(count)), every=every) == []


@every_shape
@pytest.mark.parametrize(("count", "every", "delay"), [(40, 1, 5), (40, 2000, 2), (3000, 1, 20)])
def test_a_loss_that_stays_up_gives_one_divergence(shape, count, every, delay):
    onset = count * 3 // 4
    [verdict] = verdicts(map(shape, raised(curve(count), onset, count, 6)), every)
    assert (verdict.kind, verdict.first_step) == ("divergence", onset * every)
    assert verdict.step <= (onset + delay) * every


@every_shape
@pytest.mark.parametrize("length", [1, 3, 10])
def test_a_loss_that_comes_back_gives_one_spike(shape, length):
    [verdict] = verdicts(map(shape, raised(curve(1000), 700, 700 + length, 6)))
    assert (verdict.kind, verdict.first_step) == ("spike", 700)


def test_messages_give_the_onset_and_both_levels():
    found = verdicts([2.0] * 400 + [9.0] + [2.0] * 99 + [6.0] * 100 + [2.1] * 50)
    assert [verdict.message for verdict in found] == [
        "'loss' spiked at step 400: it was about 2 before, reached 9, and at step 403 it is back "
        "at 2.",
        "'loss' has been diverging since step 500: it was about 2 before, and at step 510 it is 6 "
        "and staying there.",
        "'loss' has recovered from the divergence that began at step 500: it was about 2 before, "
        "and at step 620 it is back at 2.1.",
    ]


def test_each_episode_is_reported():
    values = raised(raised(curve(2000), 900, 1000, 3), 1500, 2000, 3)
    assert kinds(values) == ["divergence", "recovered", "divergence"]


@pytest.mark.parametrize("slope", [0.0005, 0.01])
def test_a_slow_climb_is_a_divergence(slope):
    values = [value + slope * max(0, i - 2000) for i, value in enumerate(curve(4000))]
    [verdict] = verdicts(values)
    assert verdict.kind == "divergence"
    assert 2000 < verdict.first_step < verdict.step


def test_a_climb_cannot_hide_in_noise_that_grows_with_it():
    rng = random.Random(0)
    values = [5 ** (i / 6000) * rng.lognormvariate(0, 0.4) for i in range(6000)]
    assert kinds(values)[:1] == ["divergence"]


def test_the_noise_of_the_first_high_losses_does_not_hide_a_later_rise():
    rng = random.Random(0)
    levels = raised([0.5 + 3 * math.exp(-i / 30) for i in range(300)], 180, 300, 0.5)
    assert kinds((x * rng.lognormvariate(0, 0.2) for x in levels), every=100) == ["divergence"]


@pytest.mark.parametrize("healthy", [2, 1000])
@pytest.mark.parametrize("blow_up", [[40.0, 300.0, 9000.0], [1e3, 1e20]])
def test_a_blow_up_is_reported_before_its_nan(healthy, blow_up):
    assert kinds([1.0] * healthy + blow_up + [NAN] * 5) == ["divergence", "stopped"]


def test_a_loss_that_grows_from_the_first_step_is_a_divergence():
    assert kinds(1.1**i for i in range(30)) == ["divergence"]


def test_nans_do_not_blind_the_rule():
    values = raised(curve(1000), 700, 1000, 2)
    values[::7] = [NAN] * len(values[::7])
    assert kinds(values) == ["nonfinite", "divergence"]


def test_an_early_spike_does_not_blind_the_rule():
    values = raised(raised(curve(400), 3, 4, 1e9), 300, 400, 2)
    assert kinds(values) == ["divergence"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.gauss(1, 0.4),
        lambda rng: rng.gauss(0, 1),
        lambda rng: rng.lognormvariate(0, 0.5),
        lambda rng: rng.expovariate(1),
    ],
    ids=["40%", "zero mean", "lognormal", "exponential"],
)
def test_a_long_run_of_very_noisy_batches_is_silent(draw):
    rng = random.Random(1)
    assert kinds(draw(rng) for _ in range(20_000)) == []


def test_a_solved_problem_may_wobble_near_zero():
    assert kinds([0.9**i for i in range(300)] + [1e-5] * 100) == []


def test_a_solved_problem_may_scatter_widely_between_sparse_values():
    rng = random.Random(0)
    assert kinds((0.8**i + abs(rng.gauss(0, 0.01)) for i in range(100)), every=1000) == []


def test_a_loss_that_is_switched_on_late_does_not_diverge():
    assert kinds([0.0] * 15 + curve(200)) == []


@pytest.mark.parametrize(
    ("sensitivity", "rise", "found"),
    [(1, 0.3, []), (2, 0.3, ["divergence"]), (1, 0.6, ["divergence"]), (0.5, 0.6, [])],
)
def test_sensitivity_scales_the_rise_that_counts(sensitivity, rise, found):
    assert kinds(raised(curve(1000), 800, 1000, rise), sensitivity=sensitivity) == found


def test_memory_does_not_grow():
    judge, sizes = LossDetector("loss"), []
    for _ in range(2):
        for step, value in enumerate(curve(5000)):
            judge.observe(value, step)
        sizes.append(json.dumps(judge.state_dict()).count(","))
    assert sizes[0] == sizes[1] < 170


RUNS = st.tuples(
    st.floats() | st.sampled_from([1.0, 1.1, 9.0, sys.float_info.max]), st.integers(1, 12)
)


@given(st.lists(RUNS, max_size=25), st.sampled_from([1, 1000]))
def test_a_checkpoint_at_any_value_is_strict_json_and_changes_no_verdict(runs, every):
    values = [value for value, count in runs for _ in range(count)]
    settings, state, found = Settings(patience=1000), None, []
    for i, value in enumerate(values):
        analyzer = RunAnalyzer(settings)
        if state:
            analyzer.restore("loss", json.loads(state))
        found.append(analyzer.observe("loss", i * every, value))
        state = json.dumps(analyzer.levels()["loss"], allow_nan=False)
    assert list(filter(None, found)) == verdicts(values, every, patience=1000)


def test_the_rules_import_no_torch():
    run_code("import sys, trainhealth._rules.detector; assert 'torch' not in sys.modules")
