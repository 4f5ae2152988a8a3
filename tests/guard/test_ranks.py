"""DDP and FSDP2 on two real processes. Sample 11 is bad, and rank 1 meets it at step 1."""

import json

import pytest

from support.events import read_texts
from support.processes import ROOT, run_python
from trainhealth import Finding


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_python("-m", "support.guarded_ranks", directory, cwd=ROOT / "tests")
    return directory


@pytest.fixture
def ranks(directory):
    results = [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]

    def of(scenario):
        if scenario.startswith("fsdp") and scenario not in results[0]:
            pytest.skip("this torch cannot run FSDP2 on a CPU")
        return [result[scenario] for result in results]

    return of


@pytest.mark.parametrize(
    "scenario", ["ddp", "ddp gradient", "ddp collective", "fsdp", "fsdp gradient"]
)
def test_all_ranks_skip_together_and_stay_alike(ranks, scenario):
    first, second = ranks(scenario)
    assert first == second
    assert first["steps"] == [True, False, True, True]
    assert first["finite"]


@pytest.mark.parametrize("scenario", ["ddp", "ddp gradient"])
def test_under_ddp_the_rank_and_the_sample_are_named(ranks, scenario):
    (finding,) = ranks(scenario)[0]["findings"]
    assert (finding["verdict"], finding["samples"], finding["rank"]) == ("sample", [11], 1)


def test_a_finding_reaches_the_writer_of_rank_0_and_the_sinks_once_a_job(ranks, directory):
    (finding,) = ranks("ddp")[0]["findings"]
    assert finding["module"] == "hidden"
    assert Finding.load(finding["path"]).samples == (11,)
    assert len(read_texts(directory / "run")["alerts/finding/text_summary"]) == 1
    assert ranks("alerts") == [["finding"], []]


@pytest.mark.parametrize(
    ("scenario", "step"),
    [
        ("dead under a scaler", 4),
        ("dead with a check", 7),
        ("logged", 7),
        ("shard", None),
        ("shard with a check", None),
    ],
)
def test_all_ranks_of_a_plain_loop_stop_or_go_on_together(ranks, scenario, step):
    assert ranks(scenario) == [step, step]


def test_a_model_that_is_sharded_over_some_ranks_waits_for_no_others(ranks):
    assert ranks("fsdp on one rank") == [1, None]


def test_bad_weights_are_the_fault_of_no_rank(ranks):
    findings = ranks("ddp weights")[0]["findings"]
    assert {(finding["verdict"], finding["rank"]) for finding in findings} == {("weights", None)}


@pytest.mark.parametrize(
    ("scenario", "why"), [("fsdp", "sharded"), ("ddp collective", "collective")]
)
def test_where_replay_is_unsafe_it_says_so_and_names_the_row_that_holds_nan(ranks, scenario, why):
    (finding,) = ranks(scenario)[0]["findings"]
    assert (finding["verdict"], finding["rank"]) == ("sample", 1)
    assert (finding["samples"], finding["batch"]) == ([11], [9, 11, 13, 15])
    assert why in finding["text"]


def test_a_sharded_gradient_is_not_pinned_on_a_rank_by_guessing(ranks):
    findings = ranks("fsdp gradient")[0]["findings"]
    assert [finding["rank"] for finding in findings] == [None, None]
    assert [finding["batch"] for finding in findings] == [[8, 10, 12, 14], [9, 11, 13, 15]]


@pytest.mark.parametrize(("scenario", "at_fault"), [("ddp stop", []), ("ddp group", [1])])
def test_all_ranks_stop_at_the_same_step(ranks, scenario, at_fault):
    first, second = (result["stop"] for result in ranks(scenario))
    assert first == second
    assert (first["step"], first["ranks"]) == (2, at_fault)
    assert "(rank 1)" in first["notes"][0]


@pytest.mark.parametrize("scenario", ["ddp healthy", "fsdp healthy"])
def test_a_healthy_run_is_bit_identical(ranks, scenario):
    guarded, unguarded = ranks(scenario)[0]
    assert guarded == unguarded


@pytest.mark.parametrize(
    "scenario",
    [
        *("protect ddp", "protect ddp spike", "protect ddp fused", "protect inside ddp"),
        *("fsdp protect", "fsdp protect fused"),
    ],
)
def test_under_protect_all_ranks_skip_the_step_that_one_has_spoiled(ranks, scenario):
    first, second = ranks(scenario)
    assert first == second
    assert first["moved"] == [step != 11 for step in range(16)]
    assert first["findings"] == [[11, 1, [89, 91, 93, 95]]]
