"""Parsing of `key=value` arguments by annotation and by declared schema."""

from datetime import date
from decimal import Decimal
from typing import Any, Literal

import pytest

from toolrun_worker.arguments import LoadedFunctionTool, parse_arguments_by_schema


@pytest.mark.parametrize(
    ("annotation", "string", "expected"),
    [
        (str, "007", "007"),
        (str, "[1]", "[1]"),
        (str | None, "null", "null"),
        (str | int, "5", "5"),
        (int, "007", 7),
        (int | None, "null", None),
        (date | None, "null", None),
        (float, "1e3", 1000.0),
        (bool, "True", True),
        (Decimal, "1.10", Decimal("1.10")),
        (Literal["all", 5], "5", 5),
        (Literal["1", "2"], "1", "1"),
        (list[str] | str, '["a"]', ["a"]),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Any, "5", 5),
        (Any, "null", None),
        (Any, '{"a": [true]}', {"a": [True]}),
        (Any, "007", "007"),
        (Any, "NaN", "NaN"),
        (Any, "1e999", "1e999"),
        (Any, "", ""),
    ],
    ids=str,
)
def test_string_is_parsed_by_parameter_annotation(annotation, string, expected):
    def echo_value(x: annotation):
        return x

    tool = LoadedFunctionTool(echo_value)
    assert repr(tool.call_tool(tool.parse_string_arguments({"x": string}))) == repr(expected)


def test_strings_are_parsed_by_declared_schema():
    schema = {
        "properties": {
            "code": {"$ref": "#/$defs/code"},
            "count": {"type": ["integer", "null"]},
            "ratio": {"type": "number"},
            "invalid": {"type": "integer"},
        },
        "$defs": {"code": {"type": "string"}},
    }
    string_arguments = {"code": "12", "count": "12", "ratio": "2", "invalid": "1.5", "undeclared": "[1]"}
    expected = {"code": "12", "count": 12, "ratio": 2, "invalid": "1.5", "undeclared": [1]}
    assert repr(parse_arguments_by_schema(string_arguments, schema)) == repr(expected)


@pytest.mark.parametrize(
    "schema", [None, {"properties": 1}, {"$ref": "#"}, {"properties": {"x": {"$ref": "#/properties/x"}}}]
)
def test_malformed_schema_leaves_string_unchanged(schema):
    assert parse_arguments_by_schema({"x": "text"}, schema) == {"x": "text"}
