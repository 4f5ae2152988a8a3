"""The rules for hangs and slowdowns, on made-up time."""

import itertools
import random

import pytest

from trainhealth._rules.pace import Pace, Standstill


def seconds_to_hang(looks, standstill=None):
    """None if a day of these looks, repeated, makes no hang."""
    standstill = standstill or Standstill(None)
    for place, effort in itertools.islice(itertools.cycle(looks), 8640):
        standstill.note_silence(10, place, effort)
        if standstill.share >= 1:
            return standstill.silence
    return None


@pytest.mark.parametrize(
    ("looks", "seconds"),
    [
        pytest.param([(1, "idle")], 600, id="blocked"),
        pytest.param([(1, "running")], 600, id="spinning for a GPU"),
        pytest.param([(1, "idle"), (2, "idle")], 620, id="retrying"),
        pytest.param([(1, "computing")], 3600, id="an endless loop"),
        pytest.param([(1, "running"), (2, "running")], None, id="evaluating"),
        pytest.param([(n, "idle") for n in range(8640)], None, id="one wait after another"),
        pytest.param([(1, "excused")], None, id="in a debugger"),
    ],
)
def test_only_standing_still_is_a_hang(looks, seconds):
    assert seconds_to_hang(looks) == seconds


@pytest.mark.parametrize(("max_silence", "seconds"), [(None, 2000), (500, 500)])
def test_the_limit_is_learned_from_the_runs_own_pauses(max_silence, seconds):
    standstill = Standstill(max_silence)
    standstill.note_silence(400, 1, "idle")
    standstill.note_step()
    assert seconds_to_hang([(1, "idle")], standstill) == seconds


@pytest.mark.parametrize("effort", ["idle", "computing"])
def test_the_alert_comes_before_a_deadline(effort):
    standstill = Standstill(None)
    standstill.deadline = 480
    assert seconds_to_hang([(1, effort)], standstill) == 480


def slowdowns(seconds, every=1):
    pace, noise = Pace(), random.Random(0)
    times = itertools.accumulate(each * noise.uniform(0.8, 1.2) for each in seconds)
    readings = itertools.islice(enumerate(times), 0, None, every)
    return list(filter(None, itertools.starmap(pace.observe, readings)))


@pytest.mark.parametrize("every", [1, 50])
def test_half_the_speed_is_told_once(every):
    (text,) = slowdowns([1] * 2000 + [2] * 9000, every)
    assert text.endswith("a step takes 2 s, where it took 1 s.")
    assert 1950 <= int(text.split("step ")[1].split(":")[0]) <= 2300


def test_a_second_slowdown_is_told_after_the_first_is_over():
    assert len(slowdowns(([1] * 2000 + [3] * 300) * 2)) == 2


@pytest.mark.parametrize(
    "seconds",
    [
        pytest.param([1] * 2000 + [1.5] * 2000, id="a little slower"),
        pytest.param([1] * 2000 + [5] * 30 + [1] * 500, id="briefly"),
        pytest.param(([1] * 500 + [3600]) * 8, id="long evaluations"),
        pytest.param([0.1] * 100 + [1] * 3000, id="a quick start"),
        pytest.param([30] * 20 + [1] * 3000, id="compiling"),
    ],
)
def test_no_slowdown(seconds):
    assert slowdowns(seconds) == []
