"""The text that is written, and the text that is accepted."""

import json
from math import inf, nan

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.processes import ROOT
from trainhealth import dumps, load_json, loads, sanitize
from trainhealth._json.load import decode

pytestmark = pytest.mark.usefixtures("copier")

tricky = st.sampled_from(
    ["NaN", "Infinity", "-Infinity", '"NaN', '"NaN"', "\\", "\n  \t", "\udc80"]
)
strings = st.lists(tricky | st.text(max_size=3), max_size=2).map("".join) | tricky
numbers = st.floats() | st.sampled_from([nan, inf, -inf]) | st.integers(-(2**70), 2**70)
documents = st.recursive(
    st.none() | st.booleans() | numbers | strings | st.lists(st.floats()),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(strings, inner, max_size=4),
    max_leaves=15,
)


def strictly(text):
    return json.loads(text.encode(), parse_constant=pytest.fail)


@given(documents, st.sampled_from([None, 0, 2, 3]))
def test_any_document_comes_back_as_it_was(document, indent):
    assert repr(loads(dumps(document, indent=indent))) == repr(document)


@given(documents, st.sampled_from(["string", "null"]))
def test_a_strict_reader_sees_what_sanitize_gives(document, nonfinite):
    text = dumps(document, nonfinite=nonfinite)
    assert repr(strictly(text)) == repr(sanitize(document, nonfinite=nonfinite))


def test_nonfinite_numbers_keep_their_places():
    assert dumps([1.0, nan, inf, -inf]) == '[1.0,"NaN","Infinity","-Infinity"]'
    assert dumps([nan, {"a": inf}, "NaN"], nonfinite="null") == '[null,{"a":null},"\\u004eaN"]'


def test_a_stored_string_stays_a_string_beside_the_number_and_keys_are_not_revived():
    state = {"NaN": ["NaN", nan, "-Infinity", -inf], "Infinity": "Infinity"}
    assert repr(loads(dumps(state))) == repr(state)
    assert loads('{"NaN" \n : "Infinity"}') == {"NaN": inf}


def test_lone_surrogates_survive_in_keys_and_values():
    state = {"a\udc80": ["\ud800 é", 1]}
    assert dumps(state) == '{"a\\udc80":["\\ud800 é",1]}'
    assert loads(dumps(state)) == state


@pytest.mark.parametrize("indent", [0, 1, 2, 4])
def test_indent_and_sorted_keys_look_as_in_the_standard_library(indent):
    state = {"b": [1, {"z": [], "y": "  \n  \t"}], "a": {}}
    options = {"indent": indent, "sort_keys": True}
    assert dumps(state, **options) == json.dumps(state, **options)


@pytest.mark.parametrize("option", [{"nonfinite": "zero"}, {"indent": -1}, {"indent": "\t"}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        dumps(1, **option)


def test_what_the_standard_library_wrote_is_read():
    assert repr(loads("[NaN, Infinity, -Infinity, 1e999]")) == "[nan, inf, -inf, inf]"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_is_read(encoding, mark):
    text = mark + '{"é🙂":\r\n["Infinity", "\\u004eaN"]}\r\n'
    assert loads(text.encode(encoding)) == loads(text) == {"é🙂": [inf, "NaN"]}
    assert loads((mark + "7").encode(encoding)) == 7


def test_a_file_in_the_windows_code_page_is_read():
    assert loads('["café €"]'.encode("cp1252")) == ["café €"]


def test_a_byte_that_is_no_utf_8_does_not_spoil_the_text_around_it():
    mixed = '"é'.encode() + b'\xe9\x81"'
    assert (decode(mixed), loads(mixed)) == ('"éé\ufffd"', "éé\ufffd")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_decode_leaves_out_a_character_that_is_still_being_written(encoding):
    assert decode("loss é".encode(encoding)[:-1]) == "loss "


@pytest.mark.parametrize("text", ["", '{"a": 1', "[1,]", '["NaN", ?]'])
def test_broken_json_is_refused_at_its_own_position(text):
    with pytest.raises(json.JSONDecodeError) as ours:
        loads(text)
    with pytest.raises(json.JSONDecodeError) as theirs:
        json.loads(text)
    assert ours.value.pos == theirs.value.pos


def test_input_past_a_limit_is_refused():
    with pytest.raises(ValueError, match="nested"):
        loads("[" * 1_000_000)
    with pytest.raises(ValueError, match="limit is 100,000"):
        loads("9" * 5_000_000)


def test_a_path_given_to_loads_points_to_load_json(tmp_path):
    with pytest.raises(TypeError, match="load_json"):
        loads(tmp_path)


def test_a_file_from_the_first_release_still_opens():
    expected = {"loss": [0.5, nan, inf, -inf], "NaN": ["NaN", "-Infinity", "\udc80"], "seed": 2**70}
    assert repr(load_json(ROOT / "tests/fixtures/save_json-0.1.json")) == repr(expected)


def test_unescaped_quotes_around_nan_do_not_pass_for_json():
    with pytest.raises(json.JSONDecodeError):
        loads('["a "NaN" loss"]')
