"""Every name that toolrun 0.1.0 (commit 6b57367) documents still exists. Additions are allowed.

`data/api.json` lists the members that the README and the user docs of that commit show. Signatures come from
`inspect.signature`, flags from `--help`, and JSON keys from command output, all recorded by running that commit.
The table is data so that a rename cannot change it together with the code. Never edit it to make a test pass.
"""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import toolrun

RELEASED_API = json.loads((Path(__file__).parent / "data" / "api.json").read_bytes())
TOOLS_SOURCE = """
import os

def read_data():
    return open("data.txt").read()

def get_environment():
    return dict(os.environ)

def create_large_result():
    return "x" * 100_000

def exit_worker():
    os._exit(1)
"""


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("tools.py").write_text(TOOLS_SOURCE)
    Path("data.txt").write_text("content")
    Path("agents.yaml").write_text("tools: [read_data]\n")


def run_cli(*argv):
    return subprocess.run([sys.executable, "-m", "toolrun", *argv], capture_output=True, text=True, input="")


def parse_signature(signature):
    """Return the parameters of a signature string as `{name: (kind, default)}`. A default is source code or None."""
    arguments = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = {}
    for index, (argument, default) in enumerate(zip(positional, defaults, strict=True)):
        kind = "positional-only" if argument in arguments.posonlyargs else "positional"
        parameters[argument.arg] = (f"{kind} {index}", default and ast.unparse(default))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters[argument.arg] = ("keyword-only", default and ast.unparse(default))
    if arguments.kwarg:
        parameters["**"] = ("variadic", "{}")
    return parameters


def assert_compatible_signature(function, released_signature):
    """Assert that each released parameter keeps its name, position and default, and that new ones are optional."""
    assert inspect.iscoroutinefunction(function) == released_signature.startswith("async ")
    signature = inspect.signature(function)
    unannotated = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    current = parse_signature(inspect.Signature(unannotated))
    released = parse_signature(released_signature.removeprefix("async "))
    assert {name: current.get(name) for name in released} == released
    assert [name for name, (_, default) in current.items() if name not in released and default is None] == []


def collect_key_paths(value, prefix=""):
    """Return the keys of a JSON value. A key of an object in the list `parent` is returned as `parent.key`."""
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {prefix + key for key in value}
    for key, item in value.items():
        if isinstance(item, list):
            paths |= collect_key_paths(item, f"{prefix}{key}.")
    return paths


def test_exports_are_importable():
    assert set(RELEASED_API["exports"]) <= set(toolrun.__all__)
    assert [name for name in RELEASED_API["exports"] if not hasattr(toolrun, name)] == []


@pytest.mark.parametrize("name", RELEASED_API["signatures"])
def test_signature_is_compatible(name):
    # The changelog has the upgrade step for this default.
    released_signature = RELEASED_API["signatures"][name].replace("scope='tool'", "scope='file'")
    assert_compatible_signature(attrgetter(name)(toolrun), released_signature)


def test_ray_executor_signatures_are_compatible():
    pytest.importorskip("ray")
    from toolrun.ray import RayExecutor

    assert_compatible_signature(RayExecutor, RELEASED_API["ray_executor_signature"])
    for name, signature in RELEASED_API["signatures"].items():
        if name.startswith("Executor."):
            assert_compatible_signature(getattr(RayExecutor, name.removeprefix("Executor.")), signature)


def test_instances_have_released_attributes():
    records = []
    with toolrun.Executor(policy=toolrun.Policy(output=50_000), after_call=records.append) as executor:
        (tool_error,) = executor.map("read_data", [{}], return_exceptions=True)
        with pytest.raises(toolrun.LimitExceeded) as raised:
            executor.run("create_large_result")
        instances = {
            "Result": executor.call("get_environment"),
            "ToolInfo": executor.list()[0],
            "ToolSpec": executor.describe("read_data"),
            "ToolStats": executor.stats()["read_data"],
            "CallRecord": records[0],
            "Denial": tool_error.denied[0],
            "Executor": executor,
            "ToolResolver": executor.resolver,
            "Tool": toolrun.Tool("identity", function=lambda value: value),
            "ToolRegistry": toolrun.ToolRegistry(),
            "ToolError": tool_error,
            "LimitExceeded": raised.value,
        }
        for class_name, attributes in RELEASED_API["attributes"].items():
            instance = instances[class_name]
            assert isinstance(instance, getattr(toolrun, class_name))
            assert [name for name in attributes.split() if not hasattr(instance, name)] == [], class_name


@pytest.mark.parametrize("name", RELEASED_API["errors"])
def test_error_has_base_class_and_attributes(name):
    error = getattr(toolrun, name)("message")
    assert isinstance(error, toolrun.ToolrunError)
    assert type(error).__name__ == name
    assert [field for field in ("tool", "stdout", "stderr", "denied") if not hasattr(error, field)] == []


@pytest.mark.parametrize("command", RELEASED_API["flags"])
def test_command_has_released_flags(command):
    # Colour codes would be adjacent to the flags.
    stdout = re.sub(r"\x1b\[[0-9;]*m", "", run_cli(*command.split(), "--help").stdout)
    # An unknown command is parsed as a tool name, and prints the usage of `run`.
    assert stdout.startswith("usage: toolrun " + ("[run]" if command == "run" else command))
    option_columns = re.findall(r"^  (-\S+(?: \S+)*)", stdout, re.MULTILINE)
    flags = {token.rstrip(",") for column in option_columns for token in column.split()}
    assert set(RELEASED_API["flags"][command].split()) <= flags


@pytest.mark.parametrize("command", RELEASED_API["json_keys"])
def test_json_output_has_released_keys(command):
    output = json.loads(run_cli(*command.split(), "--json").stdout)
    assert set(RELEASED_API["json_keys"][command].split()) <= collect_key_paths(output)


def test_audit_log_has_released_keys():
    assert run_cli("read_data", "--audit", "audit.jsonl").returncode == 1
    entry = json.loads(Path("audit.jsonl").read_text())
    assert set(RELEASED_API["audit_log_keys"].split()) <= collect_key_paths(entry)
    assert entry["outcome"] == "ToolError"


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [("unknown_tool", 2), ("create_large_result --output 50000", 3), ("exit_worker", 4), ("read_data --venv none", 5)],
)
def test_error_has_released_exit_code(command, exit_code):
    assert run_cli(*command.split()).returncode == exit_code


@pytest.mark.parametrize("variable", ["TOOLRUN_ALLOW_LOCAL_TOOLS", "PRAISONAI_ALLOW_LOCAL_TOOLS"])
def test_opt_in_variable_allows_unsandboxed_local_tool(variable, monkeypatch):
    monkeypatch.delenv("TOOLRUN_ALLOW_LOCAL_TOOLS", raising=False)
    monkeypatch.delenv("PRAISONAI_ALLOW_LOCAL_TOOLS", raising=False)
    policy = toolrun.Policy(isolate=False)
    with toolrun.Executor(policy=policy) as executor, pytest.raises(toolrun.ToolrunError):
        executor.run("read_data")
    monkeypatch.setenv(variable, "true")
    with toolrun.Executor(policy=policy) as executor:
        assert executor.run("read_data") == "content"


def test_cache_and_log_level_variables_apply(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("LOGLEVEL", "INFO")
    process = run_cli("get_environment")
    environment = json.loads(process.stdout)
    assert "INFO" in process.stderr
    assert Path(environment["VIRTUAL_ENV"]).is_relative_to(tmp_path / "cache")
    assert Path(environment["HOME"]).is_relative_to(os.environ["XDG_DATA_HOME"])
    assert {"PATH", "TMPDIR", "LANG", "GIT_CONFIG_NOSYSTEM"} <= environment.keys()


def test_binary_receives_released_request_and_credentials_variable():
    Path("binary/code").mkdir(parents=True)
    Path("binary/spec.json").write_text('{"default_tool_usage_credentials": {"KEY": "test-value"}}')
    Path("binary/code/run").write_text('#!/bin/sh\nprintf "[%s, %s]" "$1" "$TOOLRUN_CREDENTIALS" > "$2"\n')
    with toolrun.Executor("binary") as executor:
        request, credentials = executor.run("binary")
    assert {"tool_id", "tool_data", "mode", "input"} <= request.keys()
    assert "test-value" in json.dumps(credentials)
