"""Verdicts, exit status and output, on plain event files."""

import json
import os
import subprocess
import sys

import pytest

from support.cli import (
    DEAD,
    FALLING,
    INF,
    NAN,
    Terminal,
    cli,
    gist,
    only_run,
    runs,
    scalars,
    write_events,
)
from support.processes import run_code, run_python
from trainhealth._report import terminal


def test_a_healthy_run_exits_with_0(tmp_path):
    write_events(tmp_path, scalars(FALLING))
    done = cli("report", tmp_path)
    assert (done.status, done.err) == (0, "")
    assert done.out.startswith(f"{tmp_path}: healthy\n")


def test_a_dead_run_is_told_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    norms = scalars([1.0] * 19 + [INF] + [NAN] * 6, "grad_norm")
    write_events("run", scalars(DEAD) + norms)
    done = cli("report", "run")
    assert done.status == 1
    assert done.out.splitlines() == [
        "run: dead",
        "  'loss' was NaN for 5 steps in a row (20 to 24). It stayed so to the end, at step 25.",
        "  Last finite value: 1.812 at step 19.",
        "  Last healthy step: 18. Resume from a checkpoint before step 19.",
        "",
        "  'loss'",
        "           3 |* *",
        "             |    *  * * *",
        "             |              * * *  *",
        "             |                       * *  * *",
        "             |                                 * * *  *",
        "       1.812 |                                          * *",
        "             +-----------------------------------------------x-x-x--x-x--x",
        "        step  0                       x non-finite                      25",
        "",
        "  Went non-finite, in this order:",
        "    'grad_norm': +Inf at step 19, 7 bad values up to step 25",
        "    'loss': NaN at step 20, 6 bad values up to step 25",
    ]


def test_version_1_of_the_json_report_stays_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_events("run", scalars(DEAD))
    streak = "'loss' was NaN for 5 steps in a row (20 to 24)."
    assert json.loads(cli("report", "--json", "run", "missing").out) == {
        "version": 1,
        "runs": [
            {
                "name": "run",
                "verdict": "dead",
                "reason": f"{streak} It stayed so to the end, at step 25.",
                "cause": "nonfinite",
                "ending": None,
                "last_healthy_step": 19,
                "resume_before_step": 19,
                "watched": [
                    {
                        "tag": "loss",
                        "verdict": "dead",
                        "role": "loss",
                        "onset_step": 20,
                        "last_finite_step": 19,
                        "last_finite_value": 1.8125,
                        "hidden_nan_step": None,
                    }
                ],
                "nonfinite": [
                    {"tag": "loss", "kind": "nan", "first_step": 20, "last_step": 25, "count": 6}
                ],
                "alerts": [
                    {
                        "kind": "stopped",
                        "tag": "loss",
                        "first_step": 20,
                        "step": 24,
                        "message": streak,
                    }
                ],
                "notes": [],
            }
        ],
        "problems": [{"path": "missing", "message": "No such file or directory"}],
    }


def test_a_diverged_run_resumes_from_before_it_left(tmp_path):
    write_events(tmp_path, scalars(FALLING + [9.0] * 50))
    done = cli("report", tmp_path)
    assert done.status == 1
    assert "^ spike or divergence" in done.out
    assert gist(only_run(tmp_path)) == ("diverged", 99, [])
    assert cli("report", tmp_path, "--sensitivity", "0.01").status == 0


def test_a_run_that_blew_up_before_its_nan_resumes_from_before_the_blow_up(tmp_path):
    write_events(tmp_path, scalars(FALLING + [10.0**n for n in range(1, 9)] + [NAN] * 5))
    assert gist(only_run(tmp_path)) == ("dead", 99, [(108, 5)])


def test_a_spike_is_listed_and_leaves_the_run_healthy(tmp_path):
    write_events(tmp_path, scalars([*FALLING[:80], 50.0, *FALLING[80:]]))
    run = only_run(tmp_path)
    assert run["verdict"] == "healthy"
    assert [(it["kind"], it["first_step"]) for it in run["alerts"]] == [("spike", 80)]


@pytest.mark.parametrize(
    ("after", "options", "verdict", "status"),
    [
        ([], [], "undecided", 0),
        ([], ["--patience", 3], "dead", 1),
        ([1.0], [], "healthy", 0),
        ([1.0], ["--patience", 3], "dead", 1),
    ],
)
def test_patience_works_as_in_the_watchdog(tmp_path, after, options, verdict, status):
    write_events(tmp_path, scalars(FALLING + [NAN] * 3 + after))
    assert only_run(tmp_path, *options)["verdict"] == verdict
    assert cli("report", tmp_path, *options).status == status


def test_only_watched_tags_decide_the_verdict(tmp_path):
    write_events(tmp_path, scalars(FALLING, "Train/LOSS") + scalars(DEAD, "reward"))
    done = cli("report", tmp_path)
    assert done.status == 0
    assert "not judged: 'reward'" in done.out
    assert cli("report", tmp_path, "--tags", "x", "--tags", "REW*").status == 1
    assert cli("report", tmp_path, "--tags", "x,reward").status == 1


def test_tags_that_match_nothing_are_no_pass(tmp_path):
    write_events(tmp_path, scalars(DEAD, "objective"))
    done = cli("report", tmp_path)
    assert done.status == 2
    assert "Give --tags one of: 'objective'" in done.out


def test_a_tag_that_was_never_finite_does_not_move_the_step_to_resume_from(tmp_path):
    write_events(tmp_path, scalars(DEAD) + scalars([NAN] * 26, "precision"))
    assert only_run(tmp_path)["last_healthy_step"] == 19


def test_a_run_that_was_never_finite_has_no_healthy_step(tmp_path):
    write_events(tmp_path, scalars([NAN] * 9))
    assert "no healthy step" in cli("report", tmp_path).out


@pytest.mark.parametrize(
    "values",
    [[0.0], [2.0] * 9, [-1e308, 1e308] * 9, [5e-324, 1e308], [1e300, 1.0000000000000002e300]],
)
def test_any_curve_can_be_plotted(tmp_path, values):
    (tmp_path / "a.json").write_text(json.dumps({"loss": values}))
    assert "|*" in cli("report", tmp_path / "a.json").out


def test_a_final_explosion_does_not_flatten_the_rest_of_the_plot(tmp_path):
    write_events(tmp_path, scalars([3 - step / 100 for step in range(200)] + [1e17]))
    top, *_, bottom = [line for line in cli("report", tmp_path).out.splitlines() if " |" in line]
    assert top.split()[0] == "3+"
    assert top.endswith(" *")
    assert 0 < bottom.count("*") < 20


def test_a_tree_gives_each_run_once_and_ignores_what_is_no_log(tmp_path):
    write_events(tmp_path / "run10", scalars(DEAD))
    write_events(tmp_path / "run9", scalars(FALLING))
    write_events(tmp_path / ".trash", scalars(DEAD))
    (tmp_path / "config.json").write_text('{"layers": [1, 2], "loss": "mse"}')
    (tmp_path / "labels.csv").write_text("cat\ndog\n")
    (tmp_path / "latest").symlink_to(tmp_path / "run10")
    (tmp_path / "run9" / "up").symlink_to(tmp_path)
    assert [os.path.basename(run["name"]) for run in runs(tmp_path)] == ["run9", "run10"]
    done = cli("report", tmp_path)
    assert (done.status, done.err) == (1, "")
    assert done.out.endswith("2 runs: 1 dead, 1 healthy.\n")


def test_a_broken_log_in_a_tree_is_named(tmp_path):
    write_events(tmp_path, scalars(FALLING))
    (tmp_path / "history.json").write_text('{"loss": [1, 2')
    assert "history.json: line 1" in cli("report", tmp_path).err


def test_a_path_that_leads_to_no_run_is_no_pass(tmp_path):
    write_events(tmp_path / "good", scalars(FALLING))
    (tmp_path / "empty").mkdir()
    for name, cause in [("typo", "No such file"), ("empty", "holds no event files")]:
        done = cli("report", tmp_path / "good", tmp_path / name)
        assert done.status == 2
        assert cause in done.err


def test_a_run_at_a_url_is_read(tmp_path):
    import fsspec

    data = write_events(tmp_path, scalars(DEAD)).read_bytes()
    fsspec.filesystem("memory").pipe_file("/report/a/events.out.tfevents.1", data)
    run = only_run("memory://report")
    assert (run["name"], run["verdict"]) == ("memory://report/a", "dead")
    assert cli("report", "nosuchstore://a").status == 2


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["report"],
        ["report", ".", "--patience", "0"],
        ["report", ".", "--sensitivity", "nan"],
        ["report", ".", "--webhook", "http://127.0.0.1:1/t0ken"],
        ["report", ".", "--wbhook", "http://127.0.0.1:1/t0ken"],
        ["report", ".", "--follow", "--webhook", "t0ken"],
        ["repair", "."],
    ],
)
def test_wrong_usage_exits_with_2_and_keeps_the_url_secret(arguments):
    done = cli(*arguments)
    assert (done.status, done.out) == (2, "")
    assert done.err
    assert "t0ken" not in done.err


def test_tags_and_names_send_no_control_codes(tmp_path):
    hostile = "loss\x1b]0;x\x07\x9b2J\r\n\u202e\x7f"
    write_events(tmp_path / "in" / "a\x1b[2J", scalars(DEAD, hostile))
    for command in (["report"], ["report", "--json"], ["repair", "-o", tmp_path / "out"]):
        done = cli(*command, tmp_path / "in", *["missing\x1b[2J"] * (command == ["report"]))
        assert "loss" in done.out
        assert (done.out + done.err).replace("\n", "").isprintable()


def test_colour_is_for_terminals_without_no_color(tmp_path, monkeypatch):
    write_events(tmp_path, scalars(DEAD))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in cli("report", tmp_path, stream=Terminal).out
    assert "\x1b[" not in cli("report", tmp_path).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in cli("report", tmp_path, stream=Terminal).out


def test_progress_is_shown_only_for_a_long_read_on_a_terminal(tmp_path, monkeypatch):
    write_events(tmp_path, scalars(DEAD))
    monkeypatch.setattr(terminal, "_PROGRESS_AFTER_SECONDS", 1000)
    assert "Reading" not in cli("report", tmp_path, stream=Terminal).err
    monkeypatch.setattr(terminal, "_PROGRESS_AFTER_SECONDS", 0)
    assert "Reading" in cli("report", tmp_path, stream=Terminal).err
    assert cli("report", tmp_path).err == ""


def test_a_closed_pipe_changes_nothing(tmp_path):
    write_events(tmp_path, scalars(DEAD))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "trainhealth", "report", tmp_path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_an_ascii_terminal_gets_escapes(tmp_path):
    write_events(tmp_path, scalars(FALLING, "损失/loss"))
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert r"\u635f" in run_python("-m", "trainhealth", "report", tmp_path, env=environment).stdout


def test_report_imports_no_numpy_and_neither_command_torch(tmp_path):
    write_events(tmp_path / "in", scalars(DEAD))
    code = """
        import sys
        from trainhealth._cli import main
        assert main(["report", "in"]) == 1
        assert "numpy" not in sys.modules
        assert main(["repair", "in", "-o", "out"]) == 0
        assert "torch" not in sys.modules
    """
    assert "dead" in run_code(code, cwd=tmp_path).stdout
