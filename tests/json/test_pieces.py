"""Large data is written in pieces, which must not show in the text."""

import json
import sys
from collections import OrderedDict
from math import inf, isfinite, nan
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.compiled import copy_with
from support.processes import run_code
from trainhealth import dumps, loads, sanitize
from trainhealth._json import dump, plain

strings = st.sampled_from(["", "NaN", "-Infinity", "null", "\n  ]", "é\udc80", "long " * 40])
keys = strings | st.integers(-3, 3)
leaves = strings | st.sampled_from(
    [None, True, 0, -(2**63), 2**63, 0.5, nan, inf, -inf, np.float32(inf), PurePosixPath("p")]
)
documents = st.recursive(
    leaves,
    lambda inner: (
        st.builds(lambda items, n: items * n, st.lists(inner, max_size=3), st.integers(1, 9))
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner, max_size=12)
        | st.dictionaries(keys, inner, max_size=2).map(OrderedDict)
    ),
    max_leaves=20,
)


def expected(value):
    if isinstance(value, dict):
        return {str(key): expected(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(expected, value))
    if isinstance(value, float | np.floating) and not isfinite(value):
        return json.dumps(float(value))
    return str(value) if isinstance(value, PurePosixPath) else value


@given(documents, st.sampled_from([None, 0, 2, 3]), st.booleans(), st.sampled_from([1, 12, 40]))
def test_the_text_is_the_standard_librarys_wherever_the_cuts_fall(
    copier, monkeypatch, document, indent, sort_keys, weight
):
    options = {"indent": indent, "sort_keys": sort_keys}
    monkeypatch.setattr(plain, "MAX_WEIGHT", 8192)
    whole = dumps(document, **options)
    monkeypatch.setattr(plain, "MAX_WEIGHT", weight)
    monkeypatch.setattr(dump, "_STRING_PIECE", 3)
    assert dumps(document, **options) == whole
    assert repr(sanitize(document)) == repr(expected(document))

    separators = (",", ":" if indent is None else ": ")
    theirs = json.dumps(expected(document), separators=separators, **options)
    assert whole.replace("\\u004e", "N").replace("\\u002d", "-").replace("é", "\\u00e9") == theirs


@given(documents, st.integers(0, 3), st.sampled_from([5, 8192]), st.booleans())
def test_c_and_python_make_the_same_copy(monkeypatch, document, levels, weight, may_share):
    monkeypatch.setattr(plain, "MAX_WEIGHT", weight)
    spelling, copies = plain.Spelling(("a", "b", None), {"NaN": "escaped"}, may_share), []
    for path in ("C", "Python"):
        copy_with(path, monkeypatch)
        found = plain.plain_copy(document, levels, spelling)
        copies.append(json.dumps(found) if may_share else repr(found))  # a tuple may be shared
    assert copies[0] == copies[1]


def test_the_copier_keeps_no_reference_and_drops_none(copier):
    row, text, number = [1, nan], "text" * 9, np.float32(1)
    watched = [row, text, number, nan]
    documents = [
        [row, {text: row, 3: number}, (text,), last] for last in (0, 2**70, {1: 0, "1": 0})
    ]
    before = list(map(sys.getrefcount, watched))
    for document in documents:
        for may_share in (False, True):
            plain.plain_copy(document, 9, plain.Spelling((text,) * 3, {}, may_share))
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.parametrize("odd", [nan, -nan, -inf, 1e300, -(2**63), 2**64, 10**400, "NaN", [nan]])
def test_one_odd_cell_in_a_table_of_numbers(copier, odd):
    rows = [(step, 0.5, -1.0) for step in range(40)]
    rows[17] = [17, odd, -1.0]
    assert json.loads(dumps(rows)) == expected(rows)
    assert repr(loads(dumps(rows))[17]) == repr(rows[17])


def test_a_history_that_grows_before_it_is_written_is_saved_as_it_was(copier, monkeypatch):
    history, write = [0.5], dump._dump
    monkeypatch.setattr(dump, "_dump", lambda *args: history.append(nan) or write(*args))
    assert dumps({"loss": history}) == '{"loss":[0.5]}'


def test_no_row_of_a_copy_is_the_original_or_keeps_a_subclass_as_its_key(copier):
    class Name(str): ...

    rows = [{"loss": 1.0}, {"loss": 2.0}, {Name("loss"): 3.0}, [4.0]]
    copy = sanitize(rows)
    assert copy == loads(dumps(rows)) == rows
    assert not set(map(id, copy)) & set(map(id, rows))
    assert type(next(iter(copy[2]))) is str


def test_a_long_history_with_a_few_odd_items(copier, logged):
    rows = [[step, nan if step % 7 else step / 4] for step in range(20_000)]
    rows[12_345] = [2**70, object]
    saved = loads(dumps({"rows": rows, "by_step": dict(rows[:9000])}))
    assert saved["rows"].pop(12_345) == [2**70, str(rows.pop(12_345)[1])]
    assert repr(saved["rows"]) == repr(rows)
    assert list(saved["by_step"]) == list(map(str, range(9000)))
    assert "rows[12345][1] (type)" in logged()[0]


def test_the_deepest_data_fits_in_pythons_stack(copier):
    document = 1
    for _ in range(200):
        document = OrderedDict(a=document)
    assert dumps(document) == '{"a":' * 200 + "1" + "}" * 200


def test_keys_collide_across_pieces_too(copier):
    with pytest.raises(ValueError, match="collide"):
        dumps({**dict.fromkeys(range(20_000)), "7": None})


def test_a_list_that_is_full_of_itself_is_refused_quickly(copier):
    loop = []
    loop += [loop] * 5
    with pytest.raises(ValueError, match="cycle"):
        dumps(loop)


@pytest.mark.skipif(sys.platform != "linux", reason="reads its size from /proc")
def test_a_limit_on_address_space_never_kills_the_process(tmp_path):
    program = """
        import os, resource, sys
        from trainhealth import save_json

        def leave(megabytes):
            size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
            resource.setrlimit(resource.RLIMIT_AS, (size + megabytes * 2**20, -1))

        many = 400_000  # given whole, each of these makes orjson reserve over 120 MB
        shapes = [[0.1] * many, [[1, [0.1] * 400]] * 1000, dict.fromkeys(range(many)), "a" * 10**7]
        for shape in [*shapes, {"k" * 10**7: 0}, ["a" * 10**4] * 1500]:
            leave(60)
            save_json({"data": shape}, sys.argv[1])
        for megabytes in (2, 20):
            leave(megabytes)
            try:
                save_json([[1 / 3] * 1000] * 10**4, sys.argv[1])
            except MemoryError:
                print("refused", os.path.getsize(sys.argv[1]) > 10**7)
    """
    assert run_code(program, tmp_path / "a.json").stdout == "refused True\n" * 2
