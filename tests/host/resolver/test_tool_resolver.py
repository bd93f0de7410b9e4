"""Lookup, loading and invalidation in `ToolResolver`."""

import inspect
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.resolver_samples import FUNCTIONS_SOURCE, TOOL_CLASS_SOURCE
from toolrun import (
    InvalidArguments,
    ToolRegistry,
    ToolResolver,
)


def test_tool_class_is_instantiated_on_request(write_file, resolver):
    write_file("tools.py", FUNCTIONS_SOURCE)
    write_file("tools/classes.py", TOOL_CLASS_SOURCE)
    assert resolver.has_tool("CalculatorTool")
    tool_class, tool = resolver.resolve("CalculatorTool"), resolver.resolve("calculator", instantiate=True)
    assert inspect.isclass(tool_class) and not inspect.isclass(tool)
    assert (tool.name, tool.description) == ("calculator", "Perform basic math operations")
    assert tool_class().run(operation="x") == tool("x") == "x = 42"
    assert resolver.get_local_tool_classes() == {"CalculatorTool": tool}
    assert [proxy.__name__ for proxy in resolver.get_local_callables()] == ["add", "sleep_and_get_pid"]


def test_tools_are_loaded_from_other_paths(write_file, resolver):
    write_file("extra/classes.py", TOOL_CLASS_SOURCE)
    write_file("extra/nested/functions.py", FUNCTIONS_SOURCE)
    assert resolver.load_functions_from_module("extra/nested/functions.py")["add"](1) == 3
    assert list(resolver.load_functions_from_package("extra")) == ["add", "sleep_and_get_pid"]
    assert resolver.load_classes_from_module("extra/classes.py")["CalculatorTool"]("x") == "x = 42"
    assert list(resolver.get_local_tool_classes_from_dir("extra")) == ["CalculatorTool"]
    assert not resolver.has_tool("add")


@pytest.mark.parametrize("method_name", ["invalidate", "clear_cache", "invalidate_local_tools_dir"])
def test_call_after_edit_and_invalidation_runs_new_code(write_file, resolver, method_name):
    write_file("tools/a.py", "def get_version(x): return 1")
    write_file("tools/b.py", "calls = []\ndef count_calls():\n calls.append(1)\n return len(calls)")
    get_version, count_calls = resolver.resolve_many(["get_version", "unknown", "count_calls"])
    assert [get_version(0), count_calls(), resolver.resolve("new")] == [1, 1, None]
    write_file("tools/a.py", "def get_version(y): return 2\ndef new(): ...")
    assert [get_version(0), resolver.resolve("new")] == [1, None]
    getattr(resolver, method_name)()
    assert [get_version(0), count_calls(), resolver.has_tool("new")] == [2, 2, True]


def test_is_from_cwd_is_set_only_for_implicit_paths(write_file):
    write_file("tools.py", FUNCTIONS_SOURCE)
    assert ToolResolver().find_tool("add").is_from_cwd
    assert not ToolResolver().find_tool("text-stats").is_from_cwd
    assert not ToolResolver(tools_py_path="tools.py").find_tool("add").is_from_cwd
    assert "typo.py does not exist" in ToolResolver("typo.py").problems()[0]


def test_first_source_takes_precedence_and_is_logged(write_file, caplog):
    write_file("tools.py", "def shared_name(): return 'local'")
    registry = ToolRegistry()
    for name in ("shared_name", "text-stats"):
        registry.register_function(name, lambda: "registered")
    with ToolResolver(registry=registry) as resolver, caplog.at_level(logging.INFO, "toolrun"):
        assert resolver.list_available_sources() == {"shared_name": "local", "text-stats": "registered"}
        assert [
            tool() for tool in resolver.resolve_all_from_yaml({"tools": ["shared_name", "text-stats"]}).values()
        ] == [
            "local",
            "registered",
        ]
    assert "Resolved 'shared_name' from source 'local-tools.py'" in caplog.messages
    assert "Local tool 'shared_name' overrides a tool already resolved from 'wrapper-registry'" in caplog.messages


def test_concurrent_lookups_return_same_group_and_proxy(write_file, resolver):
    write_file("tools.py", FUNCTIONS_SOURCE)
    with ThreadPoolExecutor(8) as pool:
        results = set(
            pool.map(lambda _: (resolver.find_tool("add").get_group(False), resolver.resolve("add")), range(64))
        )
    assert len(results) == 1


def test_name_with_whitespace_and_surrogate_is_callable(write_file, resolver):
    write_file(
        "tools.py",
        r"""
        def tool(*args, **kwargs): return lambda function: function
        @tool(" a\udc80 ", description="\udc80")
        def get_value(): return 1
    """,
    )
    assert resolver.resolve(resolver.list_definitions()[0].name)() == 1


def test_string_is_accepted_as_single_name_but_not_as_yaml_config(resolver):
    assert resolver.resolve_many("text-stats") == [resolver.resolve("text-stats")]
    with pytest.raises(InvalidArguments, match="safe_load"):
        resolver.resolve_all_from_yaml("agents.yaml")
