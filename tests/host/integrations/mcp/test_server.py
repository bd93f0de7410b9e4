"""`toolrun serve` as a subprocess, over stdio and HTTP, with the official clients and with raw JSON-RPC."""

import asyncio
import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import psutil
import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from support.agent_fixtures import read_documented_example
from support.waiting import wait_until

SERVE_COMMAND = [sys.executable, "-m", "toolrun", "serve"]
TOKEN = "token-of-this-test"
AUTHORIZATION_HEADER = {"Authorization": f"Bearer {TOKEN}"}
INITIALIZE_REQUEST = {
    "id": 0,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    },
}


@contextmanager
def start_server(*argv, **env):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*SERVE_COMMAND, *argv], env=os.environ | env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_http_server(*argv):
    """Start a server that requires `TOKEN` on a free port, and yield its URL."""
    with start_server("--http", "0", *argv, TOOLRUN_TOKEN=TOKEN) as process:
        yield process.stderr.readline().split()[-1]


@asynccontextmanager
async def connect_client(*argv, transport="stdio", **options):
    if transport == "stdio":
        server = StdioServerParameters(command=SERVE_COMMAND[0], args=[*SERVE_COMMAND[1:], *argv], env=dict(os.environ))
        async with Client(server, **options) as client:
            yield client
    else:
        with start_http_server(*argv) as url:
            async with (
                httpx2.AsyncClient(headers=AUTHORIZATION_HEADER, timeout=30) as http_client,
                Client(streamable_http_client(url, http_client=http_client), **options) as client,
            ):
                yield client


async def list_tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def send_message(process, message):
    print(json.dumps({"jsonrpc": "2.0"} | message), file=process.stdin, flush=True)


def post_message(url, message, **headers):
    accept_header = {"Accept": "application/json, text/event-stream"}
    return httpx2.post(url, json={"jsonrpc": "2.0"} | message, headers=accept_header | headers)


def build_call_request(name, **arguments):
    return {"id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


def is_child_running(marker):
    """Return whether the child process that a tool started with the argument `marker` is running."""
    return any(marker in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def wait_for_child_start(marker):
    wait_until(lambda: is_child_running(marker), timeout=15)


def wait_for_child_exit(marker):
    wait_until(lambda: not is_child_running(marker), timeout=15)


async def start_and_cancel_call(client, tool_name, parameter_name, marker):
    """Call a tool with `marker` as its argument, and cancel the call once the tool has started its child process."""
    call = asyncio.create_task(client.call_tool(tool_name, {parameter_name: marker}))
    await asyncio.to_thread(wait_for_child_start, marker)
    call.cancel()
    await asyncio.wait([call])


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_client_lists_calls_cancels_and_is_notified_of_edits(executor, tool_file, transport, mode):
    change_event = asyncio.Event()

    async def handle_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            change_event.set()

    # Cancelling the synchronous call kills its worker, which must not be that of the notes.
    async with connect_client("--scope=tool", transport=transport, mode=mode, message_handler=handle_message) as client:
        assert client.server_capabilities.tools.list_changed
        listed_tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert listed_tools["draw_line"].input_schema == executor.describe("draw_line").input_schema
        assert listed_tools["add"].description == "Add two numbers."

        result = await client.call_tool("draw_line", {"points": [{"x": 1, "y": 2}]})
        assert result.structured_content == {"length": 3, "color": "red", "day": None}
        assert json.loads(result.content[0].text) == result.structured_content
        with pytest.raises(MCPError, match=r"No tool is named 'ad'.*add") as error_info:
            await client.call_tool("ad")
        assert error_info.value.code == types.INVALID_PARAMS

        await start_and_cancel_call(client, "wait_for_child", "marker", marker := uuid.uuid4().hex)
        await asyncio.to_thread(wait_for_child_exit, marker)

        await start_and_cancel_call(client, "append_note_and_wait", "text", marker)
        async with asyncio.timeout(10):
            while "cancelled" not in (
                notes_json := (await client.call_tool("append_note", {"text": ""})).content[0].text
            ):
                assert marker in notes_json

        edited_source = tool_file.read_text().replace("a + b", "a - b") + "def new_tool(): ..."
        async with asyncio.timeout(20):
            if mode == "legacy":
                tool_file.write_text(edited_source)
                await change_event.wait()
            else:
                async with client.listen(tools_list_changed=True) as changes:
                    tool_file.write_text(edited_source)
                    await anext(aiter(changes))
        assert await list_tool_names(client) == [*listed_tools, "new_tool"]
        assert (await client.call_tool("add", {"a": 5})).structured_content == {"result": 4}


@pytest.mark.anyio
async def test_errors_and_edge_case_values_reach_client(tool_file):
    async with connect_client(read_timeout_seconds=30) as client:
        for name, arguments, expected_text in [
            ("raise_error", {}, "ValueError: no such city"),
            ("add", {"a": "many"}, "argument 'a': expected an integer"),
            ("exit_process", {}, "exited with code 9"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and expected_text in result.content[0].text

        async def get_result(case):
            result = await client.call_tool("get_edge_case_value", {"case": case})
            assert not result.is_error
            return result

        assert (await get_result("floats")).structured_content == {"result": ["Infinity", "aGk=", 2**70]}
        assert (await get_result("surrogate")).content[0].text == "a\\ud800"
        assert (await get_result("large_integer")).content[0].text == "1" + "0" * 5000
        assert (await get_result("nested_list")).content[0].text == "[" * 199 + "]" * 199
        assert base64.b64decode((await get_result("image")).content[1].data) == b"\x89PNG\r\n\x1a\n"
        text, *images = (await get_result("images")).content
        assert json.loads(text.text) == {"title": "two", "plots": ["[image 1]", "[image 2]"]}
        assert [image.mime_type for image in images] == ["image/png", "image/jpeg"]


@pytest.mark.anyio
async def test_only_option_hides_other_tools_and_code_option_runs_in_sandbox(tool_file, write_file):
    secret_path = write_file("secret.txt", "canary")
    async with connect_client("--only", "add,raise_error", "--code") as client:
        assert await list_tool_names(client) == ["add", "raise_error", "run_python"]
        for hidden_name in ("exit_process", "text-stats"):
            with pytest.raises(MCPError):
                await client.call_tool(hidden_name)
        result = await client.call_tool("run_python", {"code": "print('hello')\n6 * 7"})
        assert result.content[0].text == "42\n\nstdout:\nhello"
        result = await client.call_tool("run_python", {"code": f"text = open({str(secret_path)!r}).read()"})
        assert result.is_error and "text = open(" in result.content[0].text
        assert (await client.call_tool("run_python", {"code": 5})).is_error


@pytest.mark.anyio
async def test_documented_desktop_configuration_works_from_any_directory(tool_file, write_file):
    data_path = write_file("data/a.txt", "granted")
    config_json = (
        read_documented_example("MCP").replace("/path/to/venv", sys.prefix).replace("/path/to", str(tool_file.parent))
    )
    server = StdioServerParameters(**json.loads(config_json)["mcpServers"]["tools"], cwd="/", env=dict(os.environ))
    async with Client(server) as client:
        assert (await client.call_tool("read_file", {"path": str(data_path)})).content[0].text == "granted"


@pytest.mark.anyio
async def test_broken_or_slow_tool_does_not_block_listing_of_other_tools(write_file):
    write_file("tools/fast.py", "def fast_tool(): return 1")
    write_file("tools/syntax_error.py", "def unfinished(:")
    write_file("tools/slow.py", "import time\ntime.sleep(13)\ndef slow_tool(): return 2")
    write_file(
        "tools/uninstallable.py", "# /// script\n# dependencies = ['msgspec<0']\n# ///\ndef uninstallable_tool(): ..."
    )
    async with connect_client() as client, client.listen(tools_list_changed=True) as changes:
        assert await list_tool_names(client) == ["fast_tool"]
        result = await client.call_tool("uninstallable_tool")
        assert result.is_error and "msgspec" in result.content[0].text
        await anext(aiter(changes))
        assert await list_tool_names(client) == ["fast_tool", "slow_tool"]


@pytest.mark.parametrize("stop_method", ["close stdin", signal.SIGINT, signal.SIGTERM])
def test_stdio_server_stopped_during_call_leaves_no_processes(write_file, tool_file, stop_method):
    slow_import_file = write_file("slow_import.py", "import time\ntime.sleep(60)\ndef slow_tool(): ...")
    with start_server("--tools", tool_file, "--tools", slow_import_file) as process:
        send_message(process, INITIALIZE_REQUEST)
        send_message(process, {"method": "notifications/initialized"})
        send_message(process, build_call_request("wait_for_child", marker=(marker := uuid.uuid4().hex)))
        wait_for_child_start(marker)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.stdin.close() if stop_method == "close stdin" else process.send_signal(stop_method)
        assert process.wait(15) == (0 if stop_method == "close stdin" else -stop_method)
        wait_for_child_exit(marker)
        _, survivors = psutil.wait_procs(descendants, timeout=3)
        assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []
        assert "Traceback" not in process.stderr.read()


def test_malformed_messages_get_json_rpc_errors(tool_file):
    with start_server() as process:
        send_message(process, INITIALIZE_REQUEST)
        process.stdout.readline()
        print("{not json", file=process.stdin)
        send_message(process, {"id": 2, "method": "tools/call", "params": {"name": "add", "arguments": [1]}})
        while (response := json.loads(process.stdout.readline()))["id"] != 2:
            assert response["error"]["code"] == types.PARSE_ERROR
        assert response["error"]["code"] == types.INVALID_PARAMS
        send_message(process, build_call_request("add", a=1))
        assert json.loads(process.stdout.readline())["result"]["structuredContent"] == {"result": 2}


def test_oversized_message_is_discarded_and_next_one_is_handled(tool_file):
    with start_server() as process:
        send_message(process, INITIALIZE_REQUEST)
        process.stdout.readline()
        send_message(process, build_call_request("add", a=1, padding=" " * 2**26) | {"id": 2})
        send_message(process, build_call_request("add", a=1))
        assert json.loads(process.stdout.readline())["id"] == 1
        assert "Discarded a message above 64 MiB" in process.stderr.readline()


def test_http_requires_token_and_loopback_origin(tool_file):
    with start_server("--http", "0", TOOLRUN_TOKEN="") as process:
        token = process.stderr.readline().split()[5]
        url = process.stderr.readline().split()[-1]
        connections = psutil.Process(process.pid).net_connections()
        assert [connection.laddr.ip for connection in connections] == ["127.0.0.1"]
        valid_headers = {"Authorization": f"Bearer {token}"}
        assert post_message(url, INITIALIZE_REQUEST, **valid_headers).status_code == 200
        assert post_message(url, INITIALIZE_REQUEST).status_code == 401
        for invalid_authorization in ("Bearer", f"Bearer {token[:-1]}", f"Basic {token}", "Bearer é".encode()):
            assert post_message(url, INITIALIZE_REQUEST, Authorization=invalid_authorization).status_code == 401
        assert post_message(url, INITIALIZE_REQUEST, **valid_headers, Origin="https://site.example").status_code == 403
        assert post_message(url, INITIALIZE_REQUEST, **valid_headers, Host="site.example").status_code == 421
    with start_http_server("--no-token") as url:
        assert post_message(url, INITIALIZE_REQUEST).status_code == 200
        assert post_message(url, INITIALIZE_REQUEST, Origin="https://site.example").status_code == 403


def test_legacy_http_client_disconnect_cancels_call(tool_file):
    with start_http_server() as url:
        headers = AUTHORIZATION_HEADER | {"Accept": "application/json, text/event-stream"}
        initialize_response = post_message(url, INITIALIZE_REQUEST, **AUTHORIZATION_HEADER)
        headers["Mcp-Session-Id"] = initialize_response.headers["Mcp-Session-Id"]
        request = {"jsonrpc": "2.0"} | build_call_request("wait_for_child", marker=(marker := uuid.uuid4().hex))
        with httpx2.stream("POST", url, json=request, headers=headers, timeout=30):
            wait_for_child_start(marker)
        wait_for_child_exit(marker)
        assert '"result":3' in post_message(url, build_call_request("add", a=2), **headers).text


def test_sigint_during_http_call_stops_server_without_output(tool_file):
    with start_server("--http", "0", "--no-token") as process:
        url = process.stderr.readline().split()[-1]
        session_headers = {"Mcp-Session-Id": post_message(url, INITIALIZE_REQUEST).headers["Mcp-Session-Id"]}
        request = {"jsonrpc": "2.0"} | build_call_request("wait_for_child", marker=(marker := uuid.uuid4().hex))
        with httpx2.stream("POST", url, json=request, headers=session_headers, timeout=30):
            wait_for_child_start(marker)
            process.send_signal(signal.SIGINT)
            assert process.wait(15) == -signal.SIGINT
        wait_for_child_exit(marker)
        assert process.stderr.read() == ""


@pytest.mark.parametrize(
    ("argv", "expected_text"),
    [
        (["--only", "ad"], "Did you mean 'add'"),
        (["--tools", "missing.py"], "missing.py does not exist"),
        (["--http", "70000"], "Cannot listen on port 70000"),
    ],
)
def test_invalid_option_exits_at_startup(tool_file, argv, expected_text):
    with start_server(*argv) as process:
        assert process.wait(30) == 2
        assert expected_text in process.stderr.read()


@pytest.mark.skipif(not shutil.which("node"), reason="the TypeScript client needs Node.js")
def test_official_typescript_clients_work_over_both_transports(tool_file, tmp_path):
    packages = ["@modelcontextprotocol/sdk@1", "@modelcontextprotocol/client@2"]
    npm_options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(["npm", "install", "--prefix", tmp_path, *npm_options, *packages], check=True)
    script = shutil.copy(Path(__file__).with_name("typescript_clients.mjs"), tmp_path)
    with start_http_server() as url:
        stdout = subprocess.check_output(["node", script, url, TOKEN, *SERVE_COMMAND], text=True)
    expected = {
        "firstTool": "add",
        "sum": {"result": 3},
        "isError": True,
        "imageType": "image/png",
        "unknownToolCode": -32602,
    }
    assert json.loads(stdout) == dict.fromkeys(["1 stdio", "1 http", "2 stdio", "2 http"], expected)


@pytest.mark.anyio
async def test_client_receives_no_credential_from_flag_env_file_or_policy_file(write_file, monkeypatch):
    monkeypatch.setenv("FLAG_TOKEN", "Zq7-from-flag")
    write_file("keys.env", "FILE_TOKEN=Zq7-from-env-file")
    write_file("policy.toml", '[defaults]\nenv = { POLICY_TOKEN = "Zq7-from-policy-file" }')
    source = "import os\ntokens = [os.environ[f'{name}_TOKEN'] for name in ('FLAG', 'FILE', 'POLICY')]\n"
    write_file("tools.py", f"{source}def get_tokens(): return tokens")
    grant_flags = ("--allow-env=FLAG_TOKEN", "--allow-env=FILE_TOKEN", "--env-file=keys.env", "--policy=policy.toml")
    async with connect_client("--code", *grant_flags) as client:
        results = [
            await client.call_tool("get_tokens"),
            await client.call_tool("run_python", {"code": f"{source}print(tokens); tokens"}),
            await client.call_tool("run_python", {"code": f"{source}print(tokens); raise ValueError(tokens)"}),
        ]
    assert results[0].structured_content == {"result": ["[redacted]"] * 3}
    for result in results:
        assert "[redacted]" in result.content[0].text
        assert "Zq7" not in result.model_dump_json()


@pytest.mark.anyio
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_progress_is_forwarded_while_call_runs(write_file, project, transport):
    source = """
        import logging, os, time

        def copy_files():
            logger = logging.getLogger("toolrun.progress")
            logger.info("started", extra={"progress": 1, "total": 2})
            while not os.path.exists("signals/continue"):
                time.sleep(0.005)
            logger.info("repeated", extra={"progress": 1})
            logger.info("finished", extra={"progress": 2, "total": 2})
    """
    write_file("tools.py", source)
    (project / "signals").mkdir()
    reports, has_finished = [], asyncio.Event()

    async def record_progress(*report):
        reports.append(report)
        (project / "signals/continue").touch()
        if report[0] == 2:
            has_finished.set()

    async with connect_client("--allow-read", "signals", transport=transport) as client:
        assert not (await client.call_tool("copy_files", progress_callback=record_progress)).is_error
        await asyncio.wait_for(has_finished.wait(), 30)
        assert not (await client.call_tool("copy_files")).is_error
    assert reports == [(1, 2, "started"), (2, 2, "finished")]


@pytest.mark.anyio
async def test_workspace_keeps_state_and_calls_only_served_tools(write_file):
    source = "def add(a: int, b: int = 1): return a + b\ndef hidden(): pass\ndef get_text(): return 'x' * 200_000"
    write_file("tools.py", source)

    async def run_python(code):
        return (await client.call_tool("run_python", {"code": code})).content[0].text

    async with connect_client("--workspace", "--only", "add,get_text") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["add", "get_text", "run_python"]
        assert "def add(a: int, b: int = 1)" in tools["run_python"].description
        await run_python("x = add(40)")
        assert await run_python("await add(x)") == "42"
        assert "NameError" in await run_python("hidden()")
        assert "[toolrun truncated" in await run_python("get_text()")
        assert len((await client.call_tool("get_text")).content[0].text) == 200_000


@pytest.mark.anyio
async def test_workspace_works_in_directory_and_can_call_tool_that_is_added_later(write_file, project):
    write_file("tools/first.py", "def get_text(): return 'x' * 1000")
    (project / "work").mkdir()
    async with connect_client("--workspace", "work", "--max-result-characters", "200") as client:
        await client.call_tool("run_python", {"code": "x = 21; open('a.txt', 'w').close()"})
        assert (project / "work/a.txt").exists()
        assert len((await client.call_tool("get_text")).content[0].text) <= 200
        write_file("tools/second.py", "def double(n: int): return 2 * n")
        while "double" not in await list_tool_names(client):
            await asyncio.sleep(0.1)
        assert (await client.call_tool("run_python", {"code": "double(x)"})).content[0].text == "42"


@pytest.mark.anyio
@pytest.mark.parametrize("flags", [["--shell", "--only", "add"], ["--only", "add,run_shell"]])
async def test_workspace_offers_run_shell_when_named(write_file, flags):
    write_file("tools.py", "def add(a: int, b: int): return a + b")
    async with connect_client("--workspace", *flags) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["add", "run_python", "run_shell"]
        await client.call_tool("run_python", {"code": "print('text', file=open('file', 'w'), flush=True)"})
        result = await client.call_tool("run_shell", {"command": "cat file; exit 3"})
        assert result.content[0].text == "exit code: 3\n\nstdout:\ntext"


@pytest.mark.parametrize(("flag", "message"), [("--code", "Pass one of them"), ("--http", "needs stdio")])
def test_workspace_conflicts_with_other_flags(project, flag, message):
    with start_server("--workspace", flag) as process:
        assert message in process.stderr.read()
