import json
import math

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from support.cli import DEAD, INF, NAN, cli, event, only_run, records, scalars, write_events
from support.events import event_files, read_events, read_histograms, read_scalars


def strict(path):
    return json.loads(path.read_bytes().decode(), parse_constant=pytest.fail)


def test_bare_numbers_get_quotes_and_nothing_else_changes(tmp_path):
    text = '{"a NaN \\" NaN":  [1.10, NaN, nan, -Infinity, 1e999, 1e100],\r\n'
    text += f'"b": {10**30}}}'
    (tmp_path / "in.json").write_bytes(text.encode())
    done = cli("repair", tmp_path / "in.json", "-o", tmp_path / "out.json")
    assert done.status == 0
    assert '2 bare NaNs became "NaN"' in done.out
    expected = text.replace("NaN, nan, -Infinity, 1e999", '"NaN", "NaN", "-Infinity", "Infinity"')
    assert (tmp_path / "out.json").read_bytes() == expected.encode()
    assert (tmp_path / "in.json").read_bytes() == text.encode()


def test_json_becomes_plain_utf_8(tmp_path):
    (tmp_path / "in.json").write_bytes('{"é": NaN}'.encode("utf-16"))
    assert "UTF-8" in cli("repair", tmp_path / "in.json", "-o", tmp_path / "out.json").out
    assert strict(tmp_path / "out.json") == {"é": "NaN"}


def test_json_lines_lose_a_torn_last_line(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a": NaN}\n{"a": 1}\n{"a')
    assert "line 3 was cut off" in cli("repair", tmp_path / "in.jsonl", "-o", tmp_path / "out").out
    assert (tmp_path / "out").read_text() == '{"a": "NaN"}\n{"a": 1}\n'


def test_json_lines_lose_a_torn_line_in_their_middle(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a": NaN}\n{"a{"a": 0}\n{"a": 1}\n')
    assert "line 2 is torn" in cli("repair", tmp_path / "in.jsonl", "-o", tmp_path / "out").out
    assert (tmp_path / "out").read_text() == '{"a": "NaN"}\n{"a": 1}\n'


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("field", ["torch's half_val", "half_val", "tensor_content"])
def test_half_precision_tensors_are_read_and_repaired(tmp_path, dtype, field):
    import torch
    from torch.utils.tensorboard.summary import tensor_proto

    def tensor(tag, numbers):
        values = torch.tensor(numbers, dtype=getattr(torch, dtype))
        proto = tensor_proto(tag, values).value[0].tensor
        bits = values.view(torch.uint16).flatten().numpy()
        if field != "torch's half_val":
            proto.half_val[:] = bits.tolist() if field == "half_val" else []
            proto.tensor_content = bits.tobytes() if field == "tensor_content" else b""
        return proto

    events = [event(step, "loss", tensor=tensor("loss", x)) for step, x in enumerate(DEAD)]
    events += [event(step, "w", tensor=tensor("w", [0, x])) for step, x in enumerate([-2, -INF])]
    write_events(tmp_path / "in", events)
    done = cli("repair", tmp_path / "in", "-o", tmp_path / "out")
    assert "'loss': left out 6 values (NaN), steps 20 to 25" in done.out
    assert "'w': left out 1 value (-Inf), step 1" in done.out
    for folder in ("in", "out"):
        run = only_run(tmp_path / folder)
        assert (run["verdict"], run["watched"][0]["last_finite_value"]) == ("dead", 1.8125)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.json", b'{"a": [1'), ("a.csv", b"step,loss\n1,nan\n"), ("a.tfevents", b"junk" * 9)],
)
def test_what_cannot_be_repaired_leaves_no_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    done = cli("repair", tmp_path / name, "-o", tmp_path / f"out-{name}")
    assert done.status == 2
    assert name in done.err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_bad_scalars_become_counters_that_go_on_across_files(tmp_path):
    write_events(tmp_path / "in" / "a", scalars(DEAD[:22]))
    write_events(tmp_path / "in" / "a", scalars([NAN, INF], start=22), number=2)
    done = cli("repair", tmp_path / "in", "-o", tmp_path / "out")
    assert "'loss': left out 2 values (NaN), steps 20 to 21" in done.out
    assert read_scalars(tmp_path / "out" / "a") == {
        "loss": list(enumerate(DEAD[:20])),
        "nonfinite/loss/nan": [(20, 1), (21, 2), (22, 3)],
        "nonfinite/loss/posinf": [(23, 1)],
    }


def test_a_histogram_with_an_inf_is_mended(tmp_path):
    histo = {"min": 0, "max": INF, "num": 4, "sum": INF, "bucket_limit": [1, 2], "bucket": [1, 2]}
    write_events(tmp_path / "in", [event(7, "grad", histo=histo)])
    done = cli("repair", tmp_path / "in", "-o", tmp_path / "out")
    assert "'grad': repaired 1 histogram (+Inf), step 7" in done.out
    ((_, mended),) = read_histograms(tmp_path / "out")["grad"]
    assert (mended.max, mended.num, list(mended.bucket)) == (2, 3, [1, 2])
    assert math.isfinite(mended.sum)


def test_tensorboard_reads_the_records_after_a_damaged_one_again(tmp_path):
    events = scalars([1.0] * 10)
    path = write_events(tmp_path / "in", events[:3])
    path.write_bytes(path.read_bytes() + records(events[3:4])[:20] + records(events[4:]))
    assert len(read_scalars(tmp_path / "in")["loss"]) == 3
    assert "20 damaged bytes" in cli("repair", path, "-o", tmp_path / "out").out
    assert [step for step, _ in read_scalars(tmp_path / "out")["loss"]] == [0, 1, 2, *range(4, 10)]


def test_a_nan_wall_time_is_replaced(tmp_path):
    write_events(tmp_path / "in", [Event(wall_time=NAN, step=3)])
    cli("repair", tmp_path / "in", "-o", tmp_path / "out")
    assert [it.wall_time for it in read_events(tmp_path / "out")] == [1.7e9, 1.7e9]


def test_a_second_repair_changes_no_byte(tmp_path):
    write_events(tmp_path / "in", scalars(DEAD))
    cli("repair", tmp_path / "in", "-o", tmp_path / "once")
    assert "nothing to change" in cli("repair", tmp_path / "once", "-o", tmp_path / "twice").out
    (once,), (twice,) = event_files(tmp_path / "once"), event_files(tmp_path / "twice")
    assert once.read_bytes() == twice.read_bytes()


def test_a_tree_is_copied_as_far_as_it_can_be(tmp_path):
    write_events(tmp_path / "in", scalars(DEAD))
    for name, text in {"broken.json": "{", "state.json": "[NaN]", "model.pt": "weights"}.items():
        (tmp_path / "in" / name).write_text(text)
    done = cli("repair", tmp_path / "in", "-o", tmp_path / "out")
    assert done.status == 2
    assert "broken.json" in done.err
    assert "Not copied: 1 file" in done.out
    assert strict(tmp_path / "out" / "state.json") == ["NaN"]


def test_nothing_is_overwritten_without_force(tmp_path):
    (tmp_path / "in.json").write_text("[NaN]")
    (tmp_path / "out.json").write_text("precious")
    done = cli("repair", tmp_path / "in.json", "-o", tmp_path / "out.json")
    assert (done.status, (tmp_path / "out.json").read_text()) == (2, "precious")
    assert "--force" in done.err
    assert cli("repair", tmp_path / "in.json", "-o", tmp_path / "out.json", "--force").status == 0
    assert strict(tmp_path / "out.json") == ["NaN"]


@pytest.mark.parametrize(
    ("path", "output"),
    [
        ("in/a.json", "in/a.json"),
        ("in/a.json", "in"),
        ("in/a.json", "symbolic/a.json"),
        ("in/a.json", "hard.json"),
        ("in", "in"),
        ("in", "in/copy"),
        ("in", "symbolic"),
    ],
)
def test_not_even_force_changes_the_input(tmp_path, path, output):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.json").write_text("[NaN]")
    (tmp_path / "symbolic").symlink_to(tmp_path / "in")
    (tmp_path / "hard.json").hardlink_to(tmp_path / "in/a.json")
    done = cli("repair", tmp_path / path, "-o", tmp_path / output, "--force")
    assert done.status == 2
    assert "never changed" in done.err
    assert [it.read_text() for it in (tmp_path / "in").iterdir()] == ["[NaN]"]
