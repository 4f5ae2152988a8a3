"""Real processes under torchrun, on gloo. One job plays all of rank_scenarios.py."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from support.chat_server import ChatServer
from support.events import read_texts
from support.processes import ROOT, run_code, run_python
from trainhealth import Watchdog

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def torchrun(processes, *arguments, **environment):
    launcher = ["-m", "torch.distributed.run", *LOOPBACK, f"--nproc-per-node={processes}"]
    return run_python(*launcher, *arguments, env={**os.environ, **environment})


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A function from a scenario's name to its result on each rank that took part."""
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("rank_scenarios.py")
    torchrun(3, script, folder, PYTHONPATH=os.pathsep.join([str(ROOT / "tests"), *sys.path]))
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return lambda name: [results[name] for results in ranks if name in results]


def common(results):
    """What all ranks saw alike, which must be everything but their sinks' alerts."""
    first, *others = ({**result, "alerts": None} for result in results)
    assert others
    assert all(other == first for other in others)
    return first


def test_short_streaks_stop_no_rank(played):
    assert common(played("healthy")) == {"call": "check", "alerts": None}


def test_all_ranks_raise_the_same_error_in_the_same_call(played):
    result = common(played("one rank"))
    assert (result["type"], result["call"], result["ranks"]) == ("NonFiniteLossError", 4, [1])
    assert result["message"].startswith("'loss' was NaN on rank 1 for 3 steps in a row (2 to 4).")


def test_sinks_fire_once_a_job(played):
    assert [result["alerts"] for result in played("one rank")] == [["stopped"], [], []]


def test_a_step_is_bad_if_it_is_bad_on_any_rank(played):
    result = common(played("taking turns"))
    assert (result["call"], result["ranks"]) == (3, [2])
    assert (
        "on ranks 0, 1, 2 for 3 steps in a row (1 to 3). It began on rank 2." in result["message"]
    )


def test_divergence_on_one_rank_stops_all(played):
    result = common(played("divergence"))
    assert (result["type"], result["first_step"]) == ("DivergenceError", 40)


@pytest.mark.parametrize(
    ("scenario", "call", "step", "ranks"),
    [("late", 4, 3, [1]), ("late at the end", "check", 2, [1]), ("late on some", 3, 2, [2])],
)
def test_gpu_values_are_judged_one_call_later_on_all_ranks(played, scenario, call, step, ranks):
    result = common(played(scenario))
    assert (result["call"], result["step"], result["ranks"]) == (call, step, ranks)


def test_the_vote_does_not_wait_for_the_gpu(played):
    assert played("waits") == [0, 0, 0]


def test_a_state_saved_on_one_rank_resumes_all(played):
    result = common(played("resumed"))
    assert (result["first_step"], result["step"], result["ranks"]) == (1, 3, [1])


def test_a_state_loaded_on_one_rank_only_is_noticed(played):
    assert "load_state_dict included" in common(played("resumed on one rank"))["message"]


def test_a_subgroup_votes_alone_and_names_global_ranks(played):
    assert common(played("subgroup"))["ranks"] == [2]
    assert [result["alerts"] for result in played("subgroup")] == [["stopped"], []]


def test_a_writer_refuses_a_watchdog_that_has_a_group(played):
    assert "call watchdog.update(loss, step) on every rank" in played("writer")[0]


def test_a_rank_that_skips_a_step_is_named_at_once(played):
    result = common(played("skipped a step"))
    assert (result["type"], result["call"]) == ("TrainingHealthError", 1)
    assert "ranks 0, 2 in update() at step 1" in result["message"]
    assert "rank 1 in update() at step 2" in result["message"]


@pytest.mark.parametrize(
    ("scenario", "left"), [("silent", [1, 2]), ("never came", [1, 2]), ("died", [0, 1])]
)
def test_a_missing_rank_gives_an_error_and_one_alert(played, scenario, left):
    results = [played(scenario)[rank] for rank in left]
    assert all("gave up on the other ranks" in result["message"] for result in results)
    assert sorted(result["alerts"] for result in results) == [[], ["stopped"]]


@pytest.mark.parametrize(
    ("scenario", "cause"), [("no interface", "on rank 1, because"), ("no route", "2, because")]
)
def test_without_gloo_the_ranks_vote_through_the_store(played, scenario, cause):
    assert common(played(scenario)) == common(played("one rank"))
    (warning,), *others = played(f"{scenario}: warnings")
    assert cause in warning
    assert others == [[], []]
    assert all(before == after for before, after in played(f"{scenario}: keys"))


def test_the_fallback_names_the_real_cause(played):
    assert "nosuch0" in played("no interface: warnings")[0][0]


def test_a_vote_may_take_longer_than_connecting_may(played):
    assert common(played("slower than connecting"))["call"] == "check"


def test_all_ranks_know_of_a_bad_shard(played):
    assert played("sharded") == [[True, None, "weight", False]] * 3


def test_a_death_that_the_jobs_own_collective_meets_gives_one_alert(played):
    (message,) = [message for messages in played("died elsewhere") for message in messages]
    assert re.match(r"The job has lost ranks? [\d, ]*2 after step 1: look for", message)


def test_a_rank_that_crashes_sends_the_alert_itself(tmp_path):
    program = """
        import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
        from trainhealth import Watchdog, Webhook

        def train(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            watchdog = Watchdog(alerts=[Webhook(sys.argv[2])], group=dist.group.WORLD)
            for step in range(9):
                if (rank, step) == (1, 3):
                    raise MemoryError("no room")
                dist.all_reduce(torch.ones(1))
                watchdog.update(1.0, step)

        mp.start_processes(train, nprocs=2, start_method="fork")
    """
    with ChatServer() as server:
        assert run_code(program, tmp_path / "store", server.url, check=False).returncode == 1
    (body,) = server.bodies
    assert (body["kind"], body["step"]) == ("crash", 2)
    assert re.match(
        r"Rank 1 crashed after step 2, at \S+:10.\nMemoryError: no room", body["message"]
    )


def test_the_time_out_is_the_groups_own_by_default(played):
    assert "time-out of 100 s" in played("died")[0]["message"]


def test_what_is_not_a_group_is_refused():
    with pytest.raises(TypeError, match=r"group\.WORLD"):
        Watchdog(group=True)


def test_the_ddp_example_stops_both_ranks_and_posts_once(tmp_path):
    with ChatServer() as server:
        done = torchrun(2, ROOT / "examples" / "ddp.py", tmp_path, WEBHOOK_URL=server.url)
    for rank in (0, 1):
        assert f"Rank {rank} stopped at step 48; at fault: (1,)" in done.stdout
    assert [body["kind"] for body in server.bodies] == ["stopped"]
    assert "It began on rank 1" in str(read_texts(tmp_path))
