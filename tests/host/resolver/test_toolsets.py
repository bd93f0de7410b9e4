"""Toolsets, and the tool references in `agents.yaml`."""

import pytest

import toolrun
from support.resolver_samples import FUNCTIONS_SOURCE, TOOL_CLASS_SOURCE


@pytest.mark.parametrize(
    "config",
    [
        {"tools": ["add", " missing_tool ", 3, ""], "toolsets": ["custom", "undefined"]},
        {
            "roles": {
                "r": {
                    "tools": ["add"],
                    "tasks": {"t": {"tools": ["missing_tool"]}},
                    "toolsets": ["custom", "undefined"],
                }
            }
        },
        {
            "agents": [{"tools": "add", "toolsets": ["custom", "undefined"]}, None],
            "tasks": [{"tools": ["missing_tool"]}],
        },
    ],
)
def test_yaml_references_are_found_in_every_layout(write_file, resolver, config):
    write_file("tools.py", FUNCTIONS_SOURCE)
    write_file("tools/classes.py", TOOL_CLASS_SOURCE)
    toolrun.register_toolset("custom", ["sleep_and_get_pid"])
    assert list(resolver.resolve_all_from_yaml(config)) == ["add", "sleep_and_get_pid", "CalculatorTool"]
    assert resolver.validate_yaml_tools(config) == ["missing_tool", "toolset:undefined"]


def test_toolset_includes_are_expanded_and_cycles_rejected(write_file, resolver):
    write_file("tools.py", FUNCTIONS_SOURCE)
    toolrun.register_toolset("inner", ["add", "sleep_and_get_pid"])
    toolrun.register_toolset("outer", ["sleep_and_get_pid"], includes=["inner"])
    toolrun.register_toolset("outer", ["add"])
    assert [tool.__name__ for tool in resolver.resolve_toolsets(["outer"])] == ["sleep_and_get_pid", "add"]
    toolrun.register_toolset("inner", includes=["outer"], overwrite=True)
    with pytest.raises(ValueError, match="outer -> inner -> outer"):
        resolver.resolve_toolsets(["outer"])
