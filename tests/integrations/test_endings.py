"""Under both callbacks, the log says how training ended, and a crash names the checkpoint."""

import json
import os
import sys

import pytest

from support import lightning_toys, trainer_toys
from support.cli import only_run
from support.processes import ROOT, run_code
from trainhealth import Watchdog
from trainhealth._watchdog.watchdog import core_of
from trainhealth.integrations import huggingface, lightning


@pytest.mark.parametrize("protect", [False, True])
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_the_watch_ends_with_training(tmp_path, framework, protect):
    watchdog = Watchdog()
    if framework == "lightning":
        callbacks = [lightning.HealthCallback(watchdog, protect=protect)]
        trainer = lightning_toys.make_trainer(tmp_path, callbacks=callbacks)
        trainer.fit(lightning_toys.Module(), lightning_toys.make_loader())
    else:
        callback = huggingface.HealthCallback(watchdog, protect=protect, log_dir=tmp_path / "logs")
        trainer_toys.make_trainer(tmp_path, callbacks=[callback]).train()
        callback.writer.flush()
    liveness = core_of(watchdog).liveness
    assert (liveness._training, liveness._step > 10) == (None, True)
    assert only_run(tmp_path)["ending"] == "finished"


CRASHES = {
    "lightning": """
        from lightning.pytorch.callbacks import ModelCheckpoint
        from support.lightning_toys import Module, make_loader, make_trainer
        saver = ModelCheckpoint(folder, "checkpoint-{step}", every_n_train_steps=4,
                                auto_insert_metric_name=False)
        make_trainer(folder, watchdog, saver).fit(Module({10: None}), make_loader())
    """,
    "trainer": """
        from support.trainer_toys import make_trainer
        make_trainer(folder, watchdog, factors={10: None}, save_steps=4).train()
    """,
}
START = """
        import json, sys, trainhealth
        folder, tell = sys.argv[1], lambda alert: print(json.dumps([alert.kind, alert.message]))
        watchdog = trainhealth.Watchdog(alerts=[tell])
"""


@pytest.mark.parametrize("framework", CRASHES)
def test_a_crash_names_the_last_good_checkpoint(tmp_path, framework):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    done = run_code(START + CRASHES[framework], tmp_path, check=False, env=env)
    ((kind, message),) = (json.loads(line) for line in done.stdout.splitlines() if line[:1] == "[")
    run = only_run(tmp_path)
    assert (kind, run["ending"], run["verdict"]) == ("crash", "crashed", "dead")
    for text in (message, run["reason"]):
        assert "TypeError" in text
        assert f"Last good checkpoint: '{tmp_path}/checkpoint-8" in text
