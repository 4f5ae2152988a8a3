"""W&B's run files and exports, MLflow's stores and mmengine's rows.

The run file was written by wandb 0.32.0, offline: `DEAD` as the loss, with a learning rate in a
nested dict, a gradient norm, a histogram, and a text that makes a record span two blocks.
"""

import contextlib
import gzip
import json
import random
import sqlite3
from pathlib import Path

import pytest

from support.cli import DEAD, FALLING, INF, cli, gist, only_run, runs, saved, series_in, verdicts

RUN_FILE = Path(__file__).parents[1] / "fixtures" / "run-a1b2c3d4.wandb"


def test_a_run_file_gives_every_number_and_no_media():
    found = series_in(RUN_FILE)
    assert found.keys() == {"train/loss", "opt/lr", "grad_norm"}
    assert found["train/loss"][:20] == list(enumerate(DEAD[:20]))
    assert (found["opt/lr"][-1], found["grad_norm"][-1]) == ((25, 0.1), (25, INF))


def test_a_wandb_folder_is_one_run(tmp_path):
    saved(tmp_path, "files/output.log", "".join(f"step {9 * s} loss {s}.25\n" for s in range(9)))
    saved(tmp_path, "files/wandb-summary.json", '{"train/loss": NaN, "_step": 25}')
    (tmp_path / RUN_FILE.name).write_bytes(RUN_FILE.read_bytes())
    assert gist(only_run(tmp_path)) == ("dead", 18, [(19, 7), (20, 6)])


def test_a_run_file_is_followed_as_it_grows(tmp_path, between_looks):
    path, data = tmp_path / RUN_FILE.name, RUN_FILE.read_bytes()
    sizes = [20_000, 2**15 - 3, 2**15 + 3, 40_000, len(data)]
    between_looks(*(lambda size=size: path.write_bytes(data[:size]) for size in sizes))
    done = cli("report", "--follow", "--json", tmp_path)
    (run,) = json.loads(done.out.splitlines()[-1])["runs"]
    assert (gist(run), run["notes"]) == (("dead", 18, [(19, 7), (20, 6)]), [])


def test_damage_loses_only_the_rest_of_its_block(tmp_path):
    data = bytearray(RUN_FILE.read_bytes())
    data[5000] ^= 1
    (tmp_path / "a.wandb").write_bytes(data)
    run = only_run(tmp_path)
    assert (run["verdict"], run["notes"]) == ("dead", ["Skipped damage in 1 place."])


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b":W&B\xe1\xbe\1", "version 1"), (b":W&B\xe1\xbe\0", "is damaged"), (b"\1\2\3", "binary")],
)
def test_a_run_file_that_cannot_be_read_is_no_pass(tmp_path, start, cause):
    saved(tmp_path, "good.json", json.dumps({"loss": FALLING}))
    (tmp_path / "run.wandb").write_bytes(start + b"\2\1\0" * 99)
    done = cli("report", tmp_path)
    assert (done.status, cause in done.err) == (2, True)


def test_no_record_gives_a_traceback(tmp_path, monkeypatch):
    from trainhealth._logs import trackers

    class AnyChecksum(int):
        def __ne__(self, other):
            return False

    monkeypatch.setattr(trackers.zlib, "crc32", lambda *_: AnyChecksum())
    chance = random.Random(0)
    for _ in range(60):
        data = bytearray(RUN_FILE.read_bytes())
        for _ in range(40):
            data[chance.randrange(37_000, len(data))] = chance.randrange(256)
        (tmp_path / "a.wandb").write_bytes(data)
        assert "Traceback" not in cli("report", tmp_path).err


def test_an_export_has_a_run_for_each_of_its_runs(tmp_path):
    names = [f"{run} - loss{end}" for run in ("a - 1", "loss-2") for end in ("", "__MIN", "__MAX")]
    rows = [[s, *[DEAD[s] if s < 26 else ""] * 3, *[x] * 3] for s, x in enumerate(FALLING)]
    text = "".join(",".join(f'"{it}"' for it in row) + "\n" for row in [["Step", *names], *rows])
    path = saved(tmp_path, "export.csv", text)
    assert verdicts(path) == {"a - 1": "dead", "loss-2": "healthy"}
    assert "__M" not in cli("report", "--tags", "*", path).out


def test_mlflows_metrics_are_one_run(tmp_path):
    run = tmp_path / "0" / ("d1" * 16)
    for tag, values in {"train/loss": DEAD, "metrics/grad_norm": [1.0] * 19 + [INF] * 7}.items():
        lines = (f"{1798213031000 + step} {x} {step}\n" for step, x in enumerate(values))
        saved(run, f"metrics/{tag}", "".join(lines) + "17982")
    saved(run, "params/loss", "0.5")
    found = only_run(tmp_path)
    assert (found["name"], gist(found)) == (str(run), ("dead", 18, [(19, 7), (20, 6)]))
    assert found["nonfinite"][0]["tag"] == "metrics/grad_norm"


def test_mmengines_folder_is_one_run_that_was_never_resumed(tmp_path):
    rows = []
    for step, loss in enumerate(FALLING, 1):
        rows.append(
            {"loss": loss, "time": 0.1, "epoch": 1 + step // 21, "iter": step, "step": step}
        )
        rows += [{"accuracy": 0.5, "time": 0.1, "step": step // 20}] * (step % 20 == 0)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    run = only_run(saved(tmp_path, "vis_data/scalars.json", text))
    assert (gist(run), run["notes"]) == (("healthy", 100, []), [])
    saved(tmp_path, "vis_data/20240101_120000.json", text)
    lines = (f"Iter(train) [{s:3}/100]  loss: {x:.4f}\n" for s, x in enumerate(FALLING, 1))
    saved(tmp_path, "20240101_120000.log", "".join(lines))
    assert only_run(tmp_path)["verdict"] == "healthy"


@pytest.fixture
def database(tmp_path):
    """Written by mlflow 3.19.0: a dead run, two healthy ones of one name, and a deleted one."""
    path = tmp_path / "mlflow.db"
    path.write_bytes(gzip.decompress(RUN_FILE.with_name("mlflow.db.gz").read_bytes()))
    return path


def test_mlflows_database_gives_each_run_and_stays_as_it_was(database):
    content = database.read_bytes()
    found = {run["name"].partition(" [")[2][:-1]: gist(run) for run in runs(database.parent)}
    assert found == {
        "dead": ("dead", 18, [(19, 7), (20, 6)]),
        "twin 77a8b89f": ("healthy", 19, []),
        "twin 6d9605d4": ("healthy", 9, []),
    }
    assert (list(database.parent.iterdir()), database.read_bytes()) == ([database], content)


def test_mlflows_database_is_followed_while_it_is_locked(database, between_looks):
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as store:

        def log_nan_and_lock():
            store.execute("UPDATE metrics SET is_nan = 1 WHERE step > 4")
            store.execute("BEGIN EXCLUSIVE")

        between_looks(log_nan_and_lock)
        done = cli("report", "--follow", "--json", database)
    last = json.loads(done.out.splitlines()[-1])["runs"]
    assert [run["verdict"] for run in last] == ["dead"] * 3


def test_another_database_is_refused_only_if_it_is_named(tmp_path):
    saved(tmp_path, "good.json", json.dumps({"loss": FALLING}))
    with contextlib.closing(sqlite3.connect(tmp_path / "optuna.db")) as other:
        other.execute("CREATE TABLE metrics (loss)")
    assert cli("report", tmp_path).status == 0
    assert "not one of MLflow's" in cli("report", tmp_path / "optuna.db").err


def test_a_damaged_database_is_no_pass(database):
    database.write_bytes(database.read_bytes()[:50_000])
    done = cli("report", database)
    assert (done.status, "cannot be read" in done.err) == (2, True)
