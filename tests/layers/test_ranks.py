import json
import os
from pathlib import Path

import pytest

from support.processes import ROOT, run_python


def test_one_rank_alone_can_watch_under_ddp_and_fsdp2(tmp_path):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    script = Path(__file__).with_name("ranks.py")
    done = run_python(script, tmp_path, env={**os.environ, "PYTHONPATH": path})
    assert "leaves out" not in done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    for kind, result in results.items():
        assert result["is_identical"]
        assert result["alerts"] == (["second"] if kind == "fsdp dead" else [])
        assert result["last"]["watch_layers/weight_norm/all"] == [
            15,
            pytest.approx(result["weight_norm"], 0.05),
        ]
        assert result["last"]["watch_layers/max_activation/second"][0] == 15
