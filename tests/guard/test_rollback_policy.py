"""The policy alone, on made-up steps, losses and rates."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainhealth._rollback.policy import Incident, RollbackPolicy


class Run:
    """Feeds a policy as its controller does. `rate` and `loss` are functions of the step."""

    def __init__(self, rate=lambda step: 1.0, loss=lambda step: 1.0, *, capacity=6, **settings):
        settings = {"every": 25, "attempts": 5, "lr_factor": 0.5, "adapts": True} | settings
        self.policy, self.step = RollbackPolicy(**settings), -1
        self.rate, self.loss, self.capacity = rate, loss, capacity
        self.policy.add_snapshot(-1, capacity)

    def to(self, last, *, well=True, bad=False):
        for self.step in range(self.step + 1, last + 1):  # noqa: B020
            self.policy.rate.schedule(self.step, self.rate(self.step))
            self.policy.note_step(self.step, self.loss(self.step), is_applied=not bad)
            if well:
                self.policy.note_well(self.step)
                if not bad and self.policy.wants_snapshot(self.step):
                    self.policy.add_snapshot(self.step, self.capacity)
        return self

    def fail(self, onset, *, rose=False):
        self.to(onset + 4)
        incident = Incident(self.policy.first_upset_step(onset), self.step, rose, rose)
        to_step = self.policy.target(incident, self.policy.snapshots, None)
        return None if to_step is None else self.policy.note_rollback(incident, self.step, to_step)

    def due_at(self, onset):
        incident = Incident(onset, self.to(onset + 10).step, is_finite=True, rose=True)
        while not self.policy.is_due(incident, self.step):
            self.to(self.step + 1, well=False)
        return self.step

    @property
    def applied(self):
        return self.rate(self.step) * self.policy.rate.factor


@given(st.integers(3, 6), st.integers(1, 4), st.integers(40, 150))
def test_snapshots_are_few_and_yet_both_recent_and_old(capacity, every, intervals):
    run = Run(capacity=capacity, every=every, adapts=False).to(every * intervals - 1)
    ages = [(run.step - it) / every for it in run.policy.snapshots]
    assert (len(ages), ages[-2:]) == (capacity, [1, 0])
    assert {3: 2, 4: 16, 5: 12, 6: 16}[capacity] <= ages[0] < 32


def test_by_default_snapshots_grow_further_apart():
    *_, before, last = Run().to(5000).policy.snapshots
    assert last - before == pytest.approx(150, abs=5)


def test_skipped_steps_ahead_of_the_onset_are_part_of_the_trouble():
    run = Run().to(99).to(107, bad=True)
    assert run.fail(108).to_step == 74


def test_a_divergence_waits_only_while_it_heals():
    assert Run(loss=lambda step: 1 + 0.8 * (step >= 100)).due_at(100) == 134
    assert Run(loss=lambda step: 1e9 * 0.9**step + 1 if step >= 100 else 1).due_at(100) == 134
    assert Run(loss=lambda step: 1 + (step >= 100) * 0.95 ** (step - 100)).due_at(100) > 300


def test_faults_that_lie_far_apart_never_use_up_the_attempts():
    run = Run(attempts=1)
    assert [run.fail(onset).factor for onset in range(100, 2000, 300)] == [1] * 7
    assert run.fail(1950) is None


def test_a_raise_that_brings_the_trouble_back_is_undone_and_tried_again_later():
    run = Run()
    assert [run.fail(100).factor, run.fail(120).factor, run.to(330).applied] == [1, 0.5, 1]
    assert run.fail(340).factor == 0.5
    assert [run.to(1100).applied, run.to(1200).applied] == [0.5, 1]


@pytest.mark.parametrize(
    "rate",
    [
        lambda step: step / 1000,
        lambda step: 1.04 - math.cos(math.pi * step / 1000),
        lambda step: 1 + math.cos(math.pi * (step % 100) / 100),
    ],
)
@pytest.mark.parametrize("onset", [5, 30, 101, 400])
def test_a_warm_up_or_a_restart_is_not_blamed_for_another_fault(rate, onset):
    assert Run(rate).fail(onset, rose=True).factor == 1


def test_a_ceiling_keeps_the_decay_and_is_eased_as_the_run_doubles():
    run = Run(lambda step: 0.9995**step * (100 if step >= 300 else 1))
    assert run.fail(301, rose=True).suspect == "rate"
    first = run.applied
    assert first == pytest.approx(0.9995**150, rel=0.01)
    assert run.to(1304).applied == pytest.approx(first * 0.9995**999)
    assert run.to(1305).applied == pytest.approx(2 * first * 0.9995**1000)


def test_a_ceiling_ends_with_the_glitch():
    run = Run(lambda step: 100 if 300 <= step < 400 else step / 300)
    assert run.fail(301, rose=True).factor < 0.01
    assert run.to(400).policy.rate.factor == 1


def test_a_creeping_rate_is_blamed_once_the_divergence_returns():
    run = Run(lambda step: step / 1000)
    assert [run.fail(onset, rose=True).suspect for onset in (1000, 1150)] == [None, "rate"]


def test_with_a_factor_of_1_the_rate_is_never_changed():
    run = Run(lambda step: 100 if step >= 300 else 1, lr_factor=1)
    assert [run.fail(onset, rose=True).factor for onset in (301, 320, 340)] == [1, 1, 1]


def test_the_snapshot_from_before_an_earlier_upset_is_kept_and_tried_second():
    run = Run(loss=lambda step: 1 if step < 115 else 0.1 if step < 270 else 3, capacity=3)
    run.to(115).policy.note_upset(115)
    run.to(272).policy.note_upset(270)
    assert run.to(330).policy.plan_trial(270, run.policy.snapshots).snapshots == [249, 99]


@pytest.mark.parametrize(("is_finite", "to_step"), [(True, 199), (False, 49)])
def test_only_nan_goes_back_past_a_task_that_was_learned_even_after_a_rollback(is_finite, to_step):
    policy = RollbackPolicy(25, 5, 0.5, adapts=False)
    for step in range(230):
        policy.note_step(step, 0.11 if step else 4.0, is_applied=True)
        if step in (49, 199):
            policy.add_snapshot(step, 6)
        if step == 100:  # a new task, which is learned at once
            policy.note_upset(step)
    policy.note_rollback(Incident(220, 229, is_finite=True, rose=True), 229, 199)
    returned = Incident(235, 260, is_finite, rose=True)
    assert policy.target(returned, {49, 199}, 199 if is_finite else None) == to_step
    policy.note_upset(150)
    policy.note_step(261, 9.0, is_applied=True)
    assert 49 not in policy.plan_trial(150, {49, 199}).snapshots
