"""Which tools are exposed to a model, and under which names."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrun import Executor, SetupError, Tool, ToolRegistry, ToolResolver
from toolrun.adapters.tool_selection import assign_exposed_names, describe_exposed_tools, select_exposed_tools


@given(st.lists(st.text("a1_- é", max_size=3) | st.text("a ", min_size=63, max_size=66), unique=True))
def test_exposed_names_are_valid_unique_and_independent_of_order(names):
    exposed_tools = assign_exposed_names(names)
    assert list(exposed_tools.values()) == names
    assert all(re.fullmatch("[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in exposed_tools)
    assert assign_exposed_names(names[::-1]) == exposed_tools


def test_valid_name_is_unchanged_on_collision():
    assert assign_exposed_names(["a b", "a_b", "3d"]) == {"a_b_2": "a b", "a_b": "a_b", "_3d": "3d"}


def test_builtin_tool_is_exposed_only_if_there_is_no_other_tool(write_file):
    assert list(select_exposed_tools(Executor())) == ["text-stats"]
    write_file("tools.py", "def user_tool(): ...")
    assert list(select_exposed_tools(Executor())) == ["user_tool"]


@pytest.mark.parametrize("schema", [{"type": "array"}, {"required": "a"}, {"properties": {"a": {"type": "text"}}}])
def test_tool_with_invalid_schema_or_import_error_is_omitted_unless_raise_on_error(write_file, caplog, schema):
    write_file("tools/valid_tool.py", "def valid_tool(): ...")
    write_file("tools/import_error.py", "raise OSError('no key')\ndef fail_import(): ...")
    registry = ToolRegistry()
    registry.add(Tool("invalid_tool", "Declares its schema.", schema, lambda **arguments: None))
    with Executor(resolver=ToolResolver(registry=registry)) as executor:
        assert [spec.name for spec in describe_exposed_tools(executor, select_exposed_tools(executor))] == [
            "valid_tool"
        ]
        assert "no key" in caplog.text and "schema of `invalid_tool` is not valid" in caplog.text
        with pytest.raises(SetupError):
            describe_exposed_tools(executor, {"invalid_tool": "invalid_tool"}, raise_on_error=True)
