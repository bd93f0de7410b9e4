"""The functions that `Executor.functions` returns, called directly and by real agent frameworks."""

import inspect
import json
import os
import subprocess
import sys
from typing import Literal, get_type_hints

import pydantic
import pytest
import uv

from support.agent_fixtures import PROJECT_ROOT, read_documented_example
from toolrun import Executor, Policy, Tool, ToolRegistry, ToolResolver
from toolrun.adapters.framework_functions import build_framework_functions

UNUSUAL_SIGNATURES_SOURCE = """
from dataclasses import dataclass

def format_arguments(args: list[int], config: str, callbacks: int, _hidden: int = 1, pair=(1, 2), **rest):
    return f"got {args} {config} {callbacks} {_hidden} {pair} {rest}"

@dataclass
class Tree:
    branches: "list[Tree]"

def count_nodes(tree: Tree, labels: dict[str, int] | None = None, label_type: type = int):
    return 1 + sum(map(count_nodes, tree.branches))
"""
# The requirements of each framework, keyed by its heading in docs/agents.md.
FRAMEWORK_REQUIREMENTS = {
    "LangChain": ["langchain>=1.7", "langchain-openai"],
    "OpenAI Agents": ["openai-agents>=0.30"],
    "pydantic-ai": ["pydantic-ai-slim[openai]>=2.85"],
    "PraisonAI": ["praisonaiagents>=1.7"],
}
NO_TELEMETRY_ENV = {
    "DO_NOT_TRACK": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
    "PRAISONAI_TELEMETRY_DISABLED": "true",
}
# An audit hook that reports and blocks name resolution for any host other than 127.0.0.1.
LOOPBACK_ONLY_SOURCE = """
import sys
def block_remote_lookup(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print("blocked lookup of", arguments[0], file=sys.stderr)
        raise OSError("this test allows only 127.0.0.1")
sys.addaudithook(block_remote_lookup)
"""


@pytest.fixture
def run_in_venv(tool_file, tmp_path):
    """A function that runs `source` in a temporary venv with toolrun and `requirements`, and returns its stdout."""
    tool_file.write_text(tool_file.read_text() + UNUSUAL_SIGNATURES_SOURCE)

    def run_script(requirements, source):
        venv = tmp_path / "venv"
        subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", sys.executable, venv], check=True)
        subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", "-p", venv, PROJECT_ROOT, *requirements], check=True)
        env = os.environ | NO_TELEMETRY_ENV | {"HOME": str(tmp_path)}
        process = subprocess.run(
            [venv / "bin/python", "-c", LOOPBACK_ONLY_SOURCE + source], env=env, capture_output=True, text=True
        )
        assert process.returncode == 0 and "blocked lookup" not in process.stderr, process.stderr
        return process.stdout

    return run_script


def test_function_has_name_docstring_and_signature_of_tool(executor):
    add, draw_line = build_framework_functions(executor, ["add", "draw_line"])
    assert (add.__name__, add.__doc__) == ("add", "Add two numbers.\n\nArgs:\n    a: The first number.")
    assert inspect.signature(add).parameters["b"].default == 1
    assert get_type_hints(draw_line) == {"points": list[dict], "color": Literal["red", "blue"], "day": str | None}
    assert (add(2, 40), add(a=2)) == (42, 3)
    points_schema = pydantic.TypeAdapter(draw_line).json_schema()["properties"]["points"]
    assert points_schema["items"] == executor.describe("draw_line").input_schema["properties"]["points"]["items"]


def test_function_applies_executor_policy_and_returns_errors_as_strings(tool_file):
    with Executor(policy=Policy(timeout=0.2)) as executor:
        measure_sleep, get_edge_case_value = build_framework_functions(
            executor, ["measure_sleep", "get_edge_case_value"]
        )
        assert measure_sleep(20).startswith("Error: `measure_sleep`")
        assert get_edge_case_value("floats") == ["Infinity", "aGk=", 2**70]


def test_reserved_parameter_names_are_renamed_and_tool_defaults_apply(write_file):
    write_file("tools.py", UNUSUAL_SIGNATURES_SOURCE)
    with Executor() as executor:
        format_arguments, count_nodes = build_framework_functions(executor)
        assert (
            " ".join(inspect.signature(format_arguments).parameters) == "args_ config_ callbacks_ hidden pair arguments"
        )
        assert format_arguments([1], "c", 2, 3, [1, 2], {"x": 4}) == "got [1] c 2 3 (1, 2) {'x': 4}"
        assert count_nodes({"branches": [{"branches": []}]}, None, None) == 2


def test_declared_schema_may_have_any_property_names_and_enum_strings_are_not_evaluated():
    fields = ["from", "file-name", "file_name", "2", "", "größe", "a²"]
    properties = {field: {"enum": ["1/0", None]} for field in fields}
    schema = {"type": "object", "properties": properties, "required": [*fields, "unlisted"]}
    registry = ToolRegistry()
    registry.add(Tool("Echo all", "", schema, lambda **arguments: list(arguments)))
    with Executor(resolver=ToolResolver(registry=registry)) as executor:
        [echo] = build_framework_functions(executor)
        assert echo.__name__ == "Echo_all"
        assert get_type_hints(echo)["from_"] == Literal["1/0", None]
        assert pydantic.validate_call(echo)(*["1/0"] * 8) == [*fields, "unlisted"]


@pytest.mark.frameworks
@pytest.mark.parametrize("framework", FRAMEWORK_REQUIREMENTS)
def test_documented_agent_calls_tools(run_in_venv, model, framework):
    calls_by_expected_text = {
        "42": ("add", {"a": 2, "b": 40}),
        "7007": ("draw_line", {"points": [{"x": 7000, "y": 7}], "day": "2020-01-02"}),
        "ValueError: no such city": ("raise_error", {}),
        "got [1] c 2 1 (1, 2) {}": ("format_arguments", {"args_": [1], "config_": "c", "callbacks_": 2}),
    }
    model.calls = list(calls_by_expected_text.values())
    assert "All done" in run_in_venv(FRAMEWORK_REQUIREMENTS[framework], read_documented_example(framework))
    first_request, last_request = model.requests[0], model.requests[-1]
    declarations = {(tool := entry.get("function", entry))["name"]: tool for entry in first_request["tools"]}
    assert declarations.keys() == {tool.name for tool in Executor().list()} - {"text-stats"}
    assert declarations["add"]["parameters"]["required"] == ["a"]
    assert declarations["add"]["parameters"]["properties"]["a"]["description"] == "The first number."
    points_schema = declarations["draw_line"]["parameters"]["properties"]["points"]
    assert points_schema["type"] == "array" and (
        framework == "PraisonAI" or points_schema["items"]["required"] == ["x", "y"]
    )
    results = (last_request.get("messages") or last_request["input"])[-len(calls_by_expected_text) :]
    for expected_text, result in zip(calls_by_expected_text, results, strict=True):
        assert expected_text in json.dumps(result)


@pytest.mark.frameworks
def test_lyzr_local_executor_calls_tools(run_in_venv):
    extra_source = """
    print(asyncio.run(LocalToolExecutor(registry).execute("get_edge_case_value", {"case": "floats"})))
    schema = registry.get("add").parameters
    print(schema["properties"]["a"]["type"], schema["required"])
"""
    stdout = run_in_venv(["lyzr-adk>=0.1.12"], read_documented_example("Lyzr") + extra_source)
    assert stdout.splitlines() == ["42", f'["Infinity", "aGk=", {2**70}]', "integer ['a']"]
