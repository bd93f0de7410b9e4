"""Unchanged HTTP clients authenticate with a secret, from each kind of worker."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.api_server import API_HOST, API_KEY, run_api_server
from support.snippets import SNIPPET_TOOL_SOURCE, SnippetRunner
from toolrun import Executor, Policy, Secret, SetupError

PRELUDE = 'import os; key = os.environ["API_KEY"]; headers = {"Authorization": f"Bearer {key}"}\n'
# Each snippet stores the server's answer in `result`.
PYTHON_CLIENTS = {
    "urllib": """
        from urllib.request import Request, urlopen
        result = urlopen(Request(url, headers=headers)).read().decode()
    """,
    "requests": "import requests; result = requests.get(url, auth=('git', key)).text",
    "certifi": "import certifi, requests; result = requests.get(url, headers=headers, verify=certifi.where()).text",
    "httpx": "import httpx; result = httpx.get(url, headers=headers).text",
    "aiohttp": """
        import aiohttp, asyncio
        async def main():
            async with aiohttp.ClientSession(headers=headers) as session, session.get(url) as response:
                return await response.text()
        result = asyncio.run(main())
    """,
    "openai": """
        import openai
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        stream = client.chat.completions.create(model="test", messages=[], stream=True)
        result = "".join(chunk.choices[0].delta.content for chunk in stream)
    """,
    "anthropic": """
        import anthropic
        client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
        stream = client.messages.create(model="test", messages=[], max_tokens=9, stream=True)
        result = "".join(event.delta.text for event in stream)
    """,
}
NODE_SOURCE = """
fetch(process.argv[1], {headers: {"X-Api-Key": process.env.API_KEY}}).then(r => r.text()).then(console.log)
"""
CURL_COMMAND = 'curl -sS -H "Authorization: Bearer $API_KEY" "$0"'


def build_source(client):
    return PRELUDE + textwrap.dedent(PYTHON_CLIENTS[client])


def require_program(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")


@pytest.fixture
def server(tmp_path, monkeypatch):
    with run_api_server(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def policy(server, monkeypatch):
    monkeypatch.setenv("API_KEY", API_KEY)
    return Policy(network=[server.address], secrets={"API_KEY": Secret([API_HOST])}, timeout=120)


@pytest.fixture
def executor(write_file, policy):
    with Executor(write_file("tools.py", SNIPPET_TOOL_SOURCE), policy=policy, venv=sys.prefix) as executor:
        yield executor


def test_python_clients_in_a_tool(executor, server):
    results = {client: SnippetRunner(executor).call(build_source(client), url=server.url) for client in PYTHON_CLIENTS}
    assert {client: result.value for client, result in results.items()} == dict.fromkeys(PYTHON_CLIENTS, "authorized")


def test_run_code_and_workspace(executor, server):
    source = f"url = {server.url!r}\n{build_source('urllib')}\nresult"
    assert [executor.run_code(source).value for _ in range(2)] == ["authorized"] * 2
    with executor.create_workspace() as workspace:
        assert workspace.run_code(source).value == "authorized"
        if shutil.which("curl"):
            assert workspace.run_command(["sh", "-c", CURL_COMMAND, server.url]).stdout == b"authorized"


@pytest.mark.parametrize(
    ("program", "argv"), [("curl", ["sh", "-c", CURL_COMMAND]), ("node", ["node", "-e", NODE_SOURCE])]
)
def test_command(executor, server, program, argv):
    require_program(program)
    result = executor.run_command([*argv, server.url])
    assert (result.stdout.strip(), result.exit_code) == (b"authorized", 0), result.stderr


def test_mcp_server_with_the_value_in_its_entry(policy, server, monkeypatch):
    monkeypatch.delenv("API_KEY")
    server_source = Path(__file__).parents[1].joinpath("mcp_servers/sample_server.py").read_text()
    env = {"API_KEY": API_KEY, "HEADER": "Bearer ${API_KEY}", "COPY": API_KEY}
    entry = {"command": os.path.realpath(sys.executable), "args": ["-c", server_source, "legacy"], "env": env}
    code = (
        f"exec({build_source('urllib')!r}, scope := {{'url': {server.url!r}}}) or [scope['result'], dict(os.environ)]"
    )
    with Executor(mcp_servers={"api": entry}, policy=policy) as executor:
        body, server_env = json.loads(executor.run("api__run", {"code": code}))
    assert (body, server_env["HEADER"]) == ("authorized", f"Bearer {server_env['API_KEY']}")
    assert API_KEY not in str(server_env)


def test_mcp_variable_without_a_grant_is_offered_as_a_secret(project):
    entry = {"command": "true", "env": {"TOKEN": "${API_KEY}"}}
    with (
        Executor(mcp_servers={"api": entry}, policy=Policy(network=[API_HOST])) as executor,
        pytest.raises(SetupError, match=f"--allow-secret API_KEY@{API_HOST}.*DANGER.*--allow-env API_KEY"),
    ):
        executor.run("api__run")


def test_git_clones_and_pushes(executor, server):
    require_program("git")
    subprocess.run(["git", "init", "-q", "--bare", server.directory / "repository.git"], check=True)
    script = """
    cd "$TMPDIR" && git clone -q "https://git:$API_KEY@${0#https://}/repository.git" && cd repository &&
    git -c user.name=Test -c user.email=test@example.test commit -q --allow-empty -m pushed && git push -q origin HEAD
    """
    result = executor.run_command(["sh", "-c", script, server.url])
    assert result.exit_code == 0, result.stderr
    assert (
        subprocess.check_output(["git", "-C", server.directory / "repository.git", "log", "--format=%s"]) == b"pushed\n"
    )


def test_policy_with_only_rules_trusts_the_proxy_and_the_usual_roots(create_executor, server):
    source = """
    import ssl
    from urllib.request import Request, urlopen
    result = urlopen(Request(url, headers={"X-Api-Key": key})).read(), len(ssl.create_default_context().get_ca_certs())
    """
    runner = SnippetRunner(create_executor(SNIPPET_TOOL_SOURCE, network=[f"GET {API_HOST}/*", server.address]))
    body, root_count = runner(source, url=server.url, key=API_KEY)
    assert body == b"authorized" and root_count > 20
