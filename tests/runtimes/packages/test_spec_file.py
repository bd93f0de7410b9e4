"""Validation of package records, and the input schemas derived from them."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.package_samples import ECHO_SOURCE, build_python_package, write_files
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import load_package_tool, spec_file
from toolrun_runtimes.packages.spec_file import apply_parameters, validate_record

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["object", "array", "string", "x"]),
    lambda children: (
        st.lists(children, max_size=2)
        | st.dictionaries(
            st.sampled_from(["entrypoints", "execute", "input", "type", "properties", "min", "required"]),
            children,
        )
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spec_file_encoding_is_detected(project, encoding):
    text = '{\r\n"tool_id": "café", "tool_search_description": "Prüft"}'
    package = load_package_tool(
        write_files(project, build_python_package() | {"spec.json": text.encode(encoding)}), "local"
    )
    assert (package.name, package.description) == ("café", "Prüft")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('{\n"tool_id": "a",}', "line 2"),
        ("", "not valid JSON"),
        ("[]", "one JSON object"),
        ('{"tool_id": "é"}'.encode("latin-1"), "utf-8"),
        ('{"tool_id": 5}', "`tool_id` .* must be a string"),
        ('{"tool_id": "../up"}', "needs a `tool_id`"),
        ('{"tool_id": "a\\u001b[2J"}', "needs a `tool_id`"),
        ('{"tool_parameters": []}', "`tool_parameters` .* must be an object"),
        pytest.param('{"a":' * 100 + "1" + "}" * 100, "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="very deep"),
        pytest.param(" " * (5 << 20), "size limit of 4 MiB", id="huge"),
    ],
)
def test_invalid_spec_error_names_file_and_cause(project, content, expected_message):
    with pytest.raises(SetupFailure, match=expected_message) as error:
        load_package_tool(write_files(project, build_python_package() | {"spec.json": content}), "local")
    assert "spec.json" in str(error.value)


@pytest.mark.parametrize("create_path", [os.mkfifo, os.mkdir])
def test_non_regular_spec_file_is_rejected_without_blocking(project, create_path):
    create_path(write_files(project, {"code/function.py": ECHO_SOURCE}) / "spec.json")
    with pytest.raises(SetupFailure, match="not a regular file"):
        load_package_tool(project, "local")


def test_parameters_are_copied_to_each_settings_location():
    fields = {
        "tool_id": "a",
        "tool_data": {"units": "metric", "model": "old"},
        "tool_parameters": {"model": "small", "top_n": 3},
        "default_tool_usage_credentials": {"api_key": ""},
    }
    record = validate_record(fields, "spec.json")
    original_json = json.dumps(record)
    applied_record = apply_parameters(record, {"model": "large", "api_key": "k", "tool_id": "b"})
    assert applied_record["tool_parameters"] == {"model": "large", "top_n": 3, "api_key": "k", "tool_id": "b"}
    assert [applied_record[name] for name in ("model", "units", "tool_id")] == ["large", "metric", "a"]
    assert applied_record["default_tool_usage_credentials"] == {"api_key": "k"}
    assert json.dumps(record) == original_json


@pytest.mark.parametrize("name", ["input", "output", "entrypoints"])
def test_input_field_may_be_named_like_api_section(name):
    record = validate_record({"tool_api_spec": {name: {"type": "string"}}}, "spec.json", "a")
    assert spec_file.build_input_schema(record)["required"] == [name]


@given(st.dictionaries(st.sampled_from(["entrypoints", "input", "field"]), JSON_VALUES))
def test_arbitrary_api_spec_produces_schema(api_spec):
    record = validate_record({"tool_api_spec": api_spec}, "spec.json", "a")
    assert "type" in spec_file.build_input_schema(record)
    assert isinstance(spec_file.get_tool_description(record), str) and spec_file.get_command_schemas(record) == {}
