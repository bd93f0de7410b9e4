"""Encoding and decoding of JSON."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.plain_values import integers
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import from_json, to_json

json_values = st.recursive(
    st.none() | st.booleans() | integers | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=20,
)


@given(json_values)
def test_json_codec_matches_standard_library(value):
    assert repr(json.loads(to_json(value))) == repr(value)
    assert repr(from_json(json.dumps(value))) == repr(value)


@pytest.mark.parametrize(
    ("value", "expected_json"),
    [
        ({"a": [1, None, "é"]}, '{"a":[1,null,"é"]}'),
        ([math.inf, -math.inf, math.nan, None], '["Infinity","-Infinity","NaN",null]'),
        ([b"\xff\x00", Path("a")], '["/wA=","a"]'),
        ({"\ud800": ["é\\\udc00\n", 2**70]}, '{"\\ud800":["é\\\\\\udc00\\n",1180591620717411303424]}'),
        (
            {None: 0, True: 1, 2.5: 2, b"a": 3, math.inf: 4},
            '{"null":0,"true":1,"2.5":2,"YQ==":3,"Infinity":4}',
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_without_json_equivalent_are_encoded_as_strings(value, expected_json):
    assert to_json(value).decode() == expected_json


def test_keys_with_same_json_form_are_rejected():
    with pytest.raises(SerializationError, match="both become '1'"):
        to_json([{1: "a", "1": "b"}])


def test_large_integers_stay_exact():
    assert to_json(-(10**20_000) - 7) == b"-1" + b"0" * 19_999 + b"7"
    factorial = math.factorial(10_000)
    assert from_json(to_json([factorial, -factorial])) == [factorial, -factorial]


def test_integers_over_digit_limit_are_rejected():
    with pytest.raises(SerializationError, match="1,000,000 digits"):
        to_json(1 << 4_000_000)
    with pytest.raises(SerializationError, match="1,000,000 digits"):
        from_json("1" * 1_000_001)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_from_json_detects_encoding(encoding):
    assert from_json('{"é":\r\n 1}\r\n'.encode(encoding)) == {"é": 1}


def test_from_json_accepts_string_with_bom_and_lone_surrogates():
    assert from_json('\ufeff["\\ud800", "\udc80"]') == ["\ud800", "\udc80"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": }', "line 2 column 6"),
        ("", "line 1 column 1"),
        (b'"\xff"', "position 1"),
        ("[" * 201 + "]" * 201, "nested more than 200"),
        ("[" * 100_000, "nested more than 200"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_invalid_json_is_rejected_with_position_or_cause(text, message):
    with pytest.raises(SerializationError, match=message):
        from_json(text)


@pytest.mark.parametrize("depth", [0, 10])
def test_integer_keys_and_non_finite_floats_are_found_at_any_depth(depth):
    def nest_value(value):
        for _ in range(depth):
            value = [value]
        return value

    assert json.loads(to_json(nest_value([{1: None}, {"1": b"a"}]))) == nest_value([{"1": None}, {"1": "YQ=="}])
    assert json.loads(to_json(nest_value(float("-inf")))) == nest_value("-Infinity")
    with pytest.raises(SerializationError, match="two keys"):
        to_json(nest_value([{2: 0}, {1: 0, "1": 0}]))
