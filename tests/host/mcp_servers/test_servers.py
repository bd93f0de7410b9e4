"""Tests with running servers. Each start imports the MCP SDK in a worker, so each test checks several behaviours."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mcp
import pytest

from support.servers import run_web_server
from toolrun import (
    Executor,
    InvalidArguments,
    LimitExceeded,
    Policy,
    Secret,
    SetupError,
    ToolError,
    ToolNotFound,
    WorkerCrashed,
)
from toolrun.supervisor.platform_support import platform_capabilities

SERVER_SOURCE = Path(__file__).with_name("sample_server.py").read_text()
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)
CREDENTIAL = "credential-of-the-server"


def build_entry(mode="legacy", **settings):
    return {"command": os.path.realpath(sys.executable), "args": ["-c", SERVER_SOURCE, mode], **settings}


def build_model_call(name, **arguments):
    return [{"type": "tool_use", "id": "1", "name": name, "input": arguments}]


def run_cli(*arguments):
    return subprocess.run([sys.executable, "-m", "toolrun", *arguments], capture_output=True, text=True)


def test_tools_work_through_each_interface(project):
    records, progress_reports = [], []
    callbacks = {"after_call": records.append, "on_progress": lambda *report: progress_reports.append(report)}
    with Executor(mcp_servers={"one": build_entry()}, **callbacks) as executor:
        assert [tool.name for tool in executor.list()] == ["text-stats"]
        result = executor.call("one__add", {"a": 1})
        assert (result.value, result.stdout) == (2, "A banner that is not JSON\n")
        assert asyncio.run(executor.arun("one__count")) == "2"
        assert list(executor.map("one__add", [{"a": 1}, {"a": 2}])) == [2, 3]
        assert executor.call_with_words("one__add", {"a": "3"}).value == 4
        assert executor.describe("one__add").input_schema["required"] == ["a"]
        assert executor.run_code("one__add(5)", tools=["one__add"]).value == 6
        assert executor.functions(["one__add"])[0](a=6) == "7"

        result = executor.call("one__mixed")
        assert (result.value[:2], result.value[2]["data"], result.images) == (["first", PNG], b"\0\1\2", (PNG,))
        executor.run("one__progress")
        assert progress_reports == [("one__progress", 1, None, None)]
        assert executor.run("one__ask") == "List roots not supported"
        with pytest.raises(ToolError, match="`one__fail` failed: out of stock"):
            executor.run("one__fail")
        assert (records[-1].tool, type(records[-1].error)) == ("one__fail", ToolError)
        with pytest.raises(InvalidArguments, match='"a" is a required property'):
            executor.run("one__add")
        if platform_capabilities.namespace_error is None:
            with pytest.raises(ToolError, match=r"--allow-net example\.invalid"):
                executor.run("one__run", {"code": "__import__('socket').getaddrinfo('example.invalid', 80)"})
        with pytest.raises(ToolNotFound, match="Did you mean 'one__count'"):
            executor.run("one__counts")

        names = [schema["name"] for schema in executor.schemas("anthropic")]
        assert len(names) == 11 and all(name.startswith("one__") and len(name) <= 64 for name in names)
        assert [executor.run(name) for name in names[7:10]] == ["dotted.name", "dotted_name", "x" * 70]
        executor.run("one__add_tool")
        assert "added" in str(executor.handle(build_model_call("one__added")))
        assert executor.schemas("anthropic")[-1]["name"] == "one__added"

    with Executor(mcp_servers={"one": build_entry()}) as executor:
        descriptions = {tool.name: tool.description for tool in executor.list()}
        assert descriptions["one__count"] == r"Does count.\x1b[2J" and "one__added" in descriptions
        assert executor.stats() == {}


def test_minor_protocol_faults_hide_no_tool(project):
    with Executor(mcp_servers={"one": build_entry("nonconforming")}) as executor:
        assert executor.describe("one__count").description == "Cut at ?"
        assert executor.run("one__run", {"code": "1 + 1"}) == "2"


def test_server_has_only_its_own_grants_and_variables(project, write_file, monkeypatch):
    for name in ("granted/file", "private/file"):
        write_file(name, "text")
    monkeypatch.setenv("HOST_VALUE", CREDENTIAL[::-1])
    monkeypatch.setenv("OTHER_VALUE", "other")
    env = {
        "API_TOKEN": CREDENTIAL,
        "API_KEY": "${HOST_VALUE}",
        "HEADER": "Bearer ${SECRET_NAME}",
        "PYTHONOPTIMIZE": "1",
    }
    entry = build_entry(env=env, cwd="granted")
    entry["args"].append(str(project / "private"))
    secrets = {"SECRET_NAME": Secret(["localhost:1"], value="value-of-the-secret")}
    policies = {"one": Policy(read=["granted"], env=["HOST_VALUE"], secrets=secrets)}
    with Executor(mcp_servers={"one": entry}, policies=policies) as executor:

        def evaluate_code(code, **arguments):
            return executor.run("one__run", {"code": code, **arguments})

        server_env = json.loads(evaluate_code("dict(os.environ)"))
        assert (server_env["API_TOKEN"], server_env["API_KEY"]) == (CREDENTIAL, CREDENTIAL[::-1])
        assert server_env["HEADER"] == f"Bearer {server_env['SECRET_NAME']}" and "value-of" not in server_env["HEADER"]
        assert "OTHER_VALUE" not in server_env and "PYTHONPATH" not in server_env
        assert evaluate_code("open('file').read()") == "text"
        with pytest.raises(ToolError, match="--allow-read private/file"):
            evaluate_code("open('../private/file').read()", path="../private/file")
        with pytest.raises(ToolError):
            evaluate_code(f"open({pytest.__file__!r}).read()")
        reply = str(executor.handle(build_model_call("one__run", code="dict(os.environ)")))
        assert "[redacted]" in reply and CREDENTIAL not in reply and CREDENTIAL[::-1] not in reply


@pytest.mark.frameworks
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_reference_servers_run_from_uvx_and_npx(project, write_file):
    note_path = write_file("notes/note.txt", "text")
    servers = {
        "time": {"command": "uvx", "args": ["mcp-server-time"]},
        "fetch": {"command": "uvx", "args": ["mcp-server-fetch", "--ignore-robots-txt", "--allow-private-ips"]},
        "files": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", str(note_path.parent)]},
        "everything": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-everything"]},
    }
    with run_web_server() as granted_server, run_web_server() as other_server:
        policies = {"fetch": Policy(network=[f"127.0.0.1:{granted_server.port}"]), "files": Policy(read=["notes"])}
        with Executor(mcp_servers=servers, policies=policies) as executor:
            assert {schema["name"].partition("__")[0] for schema in executor.schemas("anthropic")} == servers.keys()
            assert "UTC" in str(executor.run("time__get_current_time", {"timezone": "UTC"}))
            assert '"list"' in executor.run("fetch__fetch", {"url": f"http://127.0.0.1:{granted_server.port}/"})
            with pytest.raises(ToolError, match=f"--allow-net 127.0.0.1:{other_server.port}"):
                executor.run("fetch__fetch", {"url": f"http://127.0.0.1:{other_server.port}/"})
            assert executor.run("files__read_text_file", {"path": str(note_path)}) == {"content": "text"}
            with pytest.raises(ToolError) as raised:
                executor.run("files__write_file", {"path": str(note_path.with_name("new.txt")), "content": ""})
            assert [(denial.kind, denial.grant) for denial in raised.value.denied] == [("write", "notes/new.txt")]
            assert len(executor.call("everything__get-tiny-image").images) == 1
        assert not other_server.received_requests


def test_failures_get_the_usual_errors(project):
    with Executor(mcp_servers={"one": build_entry()}, policy=Policy(output="100KB")) as executor:

        def evaluate_code(code, timeout=None):
            return executor.run("one__run", {"code": code}, timeout=timeout)

        with pytest.raises(LimitExceeded) as raised:
            evaluate_code("'x' * 200_000")
        assert (raised.value.limit, raised.value.state_lost, executor.run("one__count")) == ("output", False, "2")
        with pytest.raises(WorkerCrashed, match="exited with code 3") as raised:
            evaluate_code("(print('last words', file=sys.stderr), os._exit(3))")
        assert (raised.value.state_lost, raised.value.stderr) == (True, "last words\n")
        assert executor.run("one__count") == "1"
        with pytest.raises(LimitExceeded) as raised:
            evaluate_code("signal.pause()", timeout=0.1)
        assert (raised.value.limit, raised.value.state_lost) == ("timeout", True)
        with pytest.raises(LimitExceeded, match="not JSON-RPC") as raised:
            evaluate_code("print('junk\\n' * 4_000_000)")
        assert (raised.value.state_lost, executor.run("one__count")) == (True, "1")


def test_failed_server_hides_no_other_server(project, caplog):
    servers = {"crash": build_entry("crash"), "missing": {"command": "no-such-program"}, "new": build_entry("modern")}
    with Executor(mcp_servers=servers) as executor:
        assert {schema["name"].partition("__")[0] for schema in executor.schemas("anthropic")} == {"new"}
        assert "exited with code 1" in caplog.text and "the database is missing" in caplog.text
        assert executor.run("new__add", {"a": 1}) == 2
        assert len(executor.schemas("anthropic", ["new"])) == 11
        assert "dotted_name" in str(executor.handle(build_model_call("new__dotted_name"), names=["new"]))
        assert "No tool is named" in str(executor.handle(build_model_call("missing__tool"), names=["new"]))
        with pytest.raises(ToolError, match="needs roots/list"):
            executor.run("new__ask")
        with pytest.raises(SetupError, match="no-such-program"):
            executor.schemas("anthropic", ["new__add", "missing__tool"])
        assert "no-such-program" in str(executor.handle(build_model_call("missing__tool")))


def test_stored_grant_applies_to_one_server_until_its_entry_changes(project, write_file, monkeypatch):
    monkeypatch.setenv("HOST_VALUE", "value")
    entry = build_entry(env={"NAME": "${HOST_VALUE}"})
    write_file("mcp.json", json.dumps({"mcpServers": {"one": entry, "two": entry}}))
    assert run_cli("grant", "one", "--yes", "--mcp-config", "mcp.json").returncode == 0
    process = run_cli("one__run", "code=os.environ['NAME']", "--mcp-config", "mcp.json")
    assert process.stdout == '"value"\n'
    process = run_cli("list", "--mcp-config", "mcp.json")
    assert "one__count" in process.stdout and "`two` has not run yet" in process.stderr
    with Executor(mcp_servers="mcp.json") as executor, pytest.raises(SetupError, match="--allow-env HOST_VALUE"):
        executor.run("two__count")
    write_file("mcp.json", json.dumps({"mcpServers": {"one": entry | {"cwd": "."}}}))
    with Executor(mcp_servers="mcp.json") as executor, pytest.raises(SetupError, match="--allow-env HOST_VALUE"):
        executor.run("one__count")


def test_gateway_passes_results_and_list_changes_through(project, write_file):
    write_file(
        "mcp.json", json.dumps({"mcpServers": {"one": build_entry(), "missing": {"command": "no-such-program"}}})
    )
    arguments = ["-m", "toolrun", "serve", "--mcp-config", "mcp.json"]
    parameters = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def use_gateway():
        change_event = asyncio.Event()

        async def handle_message(message):
            if isinstance(message, mcp.types.ToolListChangedNotification):
                change_event.set()

        async with mcp.Client(parameters, mode="legacy", message_handler=handle_message, cache=None) as client:
            result = await client.call_tool("one__add", {"a": 1})
            assert (result.content[0].text, result.structured_content) == ("2", {"result": 2})
            tool = (await client.list_tools()).tools[-1]
            assert (tool.name, tool.title, tool.annotations.read_only_hint) == ("one__add", "Addition", True)
            result = await client.call_tool("one__mixed")
            assert [block.type for block in result.content] == ["text", "image", "audio", "resource"]
            assert (result.content[0].annotations.priority, result.content[3].resource.blob) == (0.5, "AAEC")
            assert result.structured_content is None
            assert (await client.call_tool("one__fail")).is_error
            change_event.clear()
            await client.call_tool("one__add_tool")
            await change_event.wait()
            assert (await client.list_tools()).tools[-1].name == "one__added"

    asyncio.run(use_gateway())
