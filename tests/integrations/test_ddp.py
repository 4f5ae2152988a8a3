import math
import os

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DistributedSampler

from support.events import read_scalars
from support.lightning_toys import Module, make_loader, make_trainer
from support.processes import ROOT, run_code, run_python
from support.stops import named_checkpoint, named_indices
from trainhealth import NonFiniteLossError, Watchdog, load_json

RUNS = ["lightning-gradient", "lightning-loss", "trainer-gradient", "trainer-loss"]


def test_both_frameworks_stop_on_all_ranks_together_and_resume(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths}
    run_python(*launch, "--nproc-per-node=2", "-m", "support.framework_ranks", env=environment)

    first, second = (load_json(f"rank-{rank}.json")["protected"] for rank in range(2))
    assert first == second
    assert all(math.isfinite(run["weights"]) for run in first)
    assert [run["samples"] for run in first] == [[[9]], [[9]]]
    for run in RUNS:
        first, second = (load_json(f"rank-{rank}.json")[run] for rank in range(2))
        assert first["message"] == second["message"], run
        assert (first["steps"], first["ranks"]) == ([5, 9], [1]), run
        assert "(step 5, rank 1)" in first["message"], run
        assert named_indices(first["message"]) == [second["batch"]], run
        assert named_checkpoint(first["message"]).name in ("step=4.ckpt", "checkpoint-4"), run
        assert (first["alerts"], second["alerts"]) == (["stopped"], []), run
        assert first["resumed_to"] == second["resumed_to"] == 16, run
        folders = {path.parent for path in (tmp_path / run).rglob("*tfevents*")}
        scalars = [item for folder in folders for item in read_scalars(folder).items()]
        [counter] = [points for tag, points in scalars if tag.endswith("/loss/nan")]
        assert counter == [(5, 1), (6, 2), (7, 3), (8, 4), (9, 5)], run


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_findings_of_spawned_ranks_reach_the_parent(tmp_path, strategy):
    program = """
        import sys
        from support.lightning_toys import Module, from_step, make_loader, make_trainer
        from trainhealth import NonFiniteLossError
        from trainhealth.integrations.lightning import HealthCallback

        callback, idle = HealthCallback(protect=True), HealthCallback(protect=True)
        options = {"strategy": sys.argv[2], "devices": 2, "callbacks": [callback], "max_steps": 8}
        make_trainer(sys.argv[1], **options).fit(Module(), make_loader(bad=[9]))
        assert [it.samples for it in callback.findings] == [(9,)]
        assert not idle.findings
        if sys.argv[2] == "ddp_fork":
            try:
                make_trainer(sys.argv[1], **options).fit(Module(from_step(2)), make_loader())
            except NonFiniteLossError as error:
                assert error.findings == callback.findings
                assert error.__notes__ == list(map(str, error.findings))
                assert {it.step for it in error.findings} == {2}
                sys.exit()
            raise AssertionError("it did not stop")
    """
    run_code(program, tmp_path, strategy, cwd=ROOT / "tests")


def test_the_error_of_spawned_ranks_reaches_the_parent_as_itself(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2)
    trainer = make_trainer(tmp_path, Watchdog(4), saver, strategy="ddp_spawn", devices=2)
    batch = list(DistributedSampler(range(64), 2, rank=1))[12:16]  # the sampler that Lightning adds
    loader = make_loader(bad=batch[:1])
    with pytest.raises(NonFiniteLossError) as caught:
        trainer.fit(Module(), loader)
    error = caught.value
    assert (error.first_step, error.step, error.count, error.ranks) == (3, 6, 4, (1,))
    assert named_indices(error) == [batch]
    assert named_checkpoint(error) == tmp_path / "step=2.ckpt"
    assert named_checkpoint(error).exists()
    assert read_scalars(trainer.logger.log_dir)["nonfinite/training_step/loss/nan"][-1] == (6, 4)
