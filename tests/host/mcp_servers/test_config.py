"""Tests of the configuration forms, and of the consent that a configuration needs. No server starts."""

import json

import pytest

from toolrun import Executor, InvalidPolicy, Policy, SetupError
from toolrun.mcp_servers.config import ServerEntry, load_server_config, normalize_server_name
from toolrun.mcp_servers.variables import expand_entry
from toolrun_runtimes.launch import SetupFailure

ENTRY = {"command": "server", "args": ["--port", 80], "env": {"DEBUG": True, "UNSET": None}, "type": "stdio"}
PARSED_ENTRY = ServerEntry("server", ("--port", "80"), {"DEBUG": "true"})


@pytest.mark.parametrize(
    "document",
    [
        {"mcpServers": {"one": ENTRY}},
        {"servers": {"one": ENTRY}, "inputs": []},
        {"editor.fontSize": 12, "mcp": {"servers": {"one": ENTRY}}},
        {"mcp.servers": {"one": ENTRY}},
        {"one": ENTRY, "two": {**ENTRY, "disabled": True}},
    ],
)
def test_each_client_form_is_read(document, project):
    (project / "mcp.json").write_text(json.dumps(document))
    for source in (document, "mcp.json"):
        config = load_server_config(source)
        assert (config.entries, config.skip_reasons) == ({"one": PARSED_ENTRY}, {})


@pytest.mark.parametrize(
    ("command", "expected_argv"),
    [
        ("npx -y @scope/server 'a b'", ["npx", "-y", "@scope/server", "a b", "last"]),
        ("/bin/sh server.sh", ["/bin/sh", "server.sh", "last"]),
        ("/opt/My Server/run", ["/opt/My Server/run", "last"]),
    ],
)
def test_command_line_in_command_is_split(command, expected_argv):
    entry = load_server_config({"one": {"command": command, "args": ["last"]}}).entries["one"]
    assert [entry.command, *entry.args] == expected_argv


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_comments_trailing_commas_and_windows_encodings_are_accepted(project, encoding):
    text = '// servers\r\n{"servers": {/* one */ "one": {"command": "http://a//b", "args": ["/*",],},},}\r\n'
    (project / "mcp.json").write_bytes(text.encode(encoding))
    assert load_server_config("mcp.json").entries == {"one": ServerEntry("http://a//b", ("/*",))}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{\n"mcpServers": {', "not valid JSON: line 2"),
        ("", "not valid JSON"),
        ("[" * 100_000, "nested too deeply|not valid JSON"),
        ("[]", "no table of MCP servers"),
        ('{"mcpServers": []}', "no table of MCP servers"),
        ('{"mcpServers": {"one": {"args": []}}}', "'one'.*missing required field `command`"),
        ('{"mcpServers": {"one": {"command": "a", "args": "b"}}}', "args"),
        ('{"mcpServers": {"one": {"command": "a\\u0000"}}}', "NUL"),
        ('{"mcpServers": {"one": {"command": "a", "env": {"A=B": ""}}}}', "contains `=`"),
    ],
    ids=range(9),
)
def test_malformed_configuration_gets_one_error(project, text, expected_message):
    (project / "mcp.json").write_text(text)
    with pytest.raises(InvalidPolicy, match=expected_message):
        Executor(mcp_servers="mcp.json")


def test_unusable_entries_are_skipped_with_their_reasons(project):
    servers = {
        "a.b": ENTRY,
        "a_b": ENTRY,
        "remote": {"url": "https://example.invalid/mcp"},
        "invalid": 3,
        "wrapped": {"command": "uvx", "args": ["toolrun", "sandbox", "--allow-read", "/", "--", "server"]},
    }
    with Executor(mcp_servers=servers) as executor:
        assert list(executor.resolver.mcp_source.servers) == ["a_b"]
        assert len(executor.resolver.problems()) == 4
        for name, reason in {"remote": "is remote", "invalid": "is invalid", "wrapped": "toolrun sandbox"}.items():
            with pytest.raises(SetupError, match=reason):
                executor.run(f"{name}__tool")


@pytest.mark.parametrize(
    ("name", "expected_prefix"),
    [("a__b", "a_b"), ("a_", "a"), ("My Server", "My_Server"), ("1st", "_1st"), ("é", "server"), ("x" * 99, "x" * 32)],
)
def test_prefix_cannot_extend_another_prefix(name, expected_prefix):
    assert normalize_server_name(name) == expected_prefix


@pytest.mark.parametrize("reference", ["${API_KEY}", "${env:API_KEY}", "${input:api-key}", "${API_KEY:-default}"])
def test_variable_needs_an_env_grant(reference, monkeypatch):
    monkeypatch.setenv("API_KEY", "value")
    entry = ServerEntry("server", (reference, "${workspaceFolder}/${1}", "${UNSET_NAME:-default}"))
    with pytest.raises(SetupFailure, match="--allow-env API_KEY"):
        expand_entry(entry, "/project", Policy(), "/")
    expanded_entry = expand_entry(entry, "/project", Policy(env=["API_KEY"]), "/")
    assert expanded_entry.args == ("value", "/project/${1}", "default")


def test_env_file_needs_a_read_grant_for_its_real_path(project, write_file):
    write_file("private/keys", "A=1\nB=2")
    (project / "public").mkdir()
    (project / "public/.env").symlink_to("../private/keys")
    entry = ServerEntry("server", env={"B": "3"}, env_file="${workspaceFolder}/public/.env")
    with pytest.raises(SetupFailure, match=r"--allow-read \S*/private/keys"):
        expand_entry(entry, str(project), Policy(read=["public"]), str(project))
    assert expand_entry(entry, str(project), Policy(read=["private"]), str(project)).env == {"A": "1", "B": "3"}
    for denied_path in ("private", "private/keys"):
        with pytest.raises(SetupFailure, match="protected by `deny`"):
            expand_entry(entry, str(project), Policy(read=["."], deny=[denied_path]), str(project))


def test_install_location_needs_a_trusted_server(project):
    servers = {"one": {"command": "uvx", "args": ["--from", "./missing", "server"]}}
    with Executor(mcp_servers=servers) as executor, pytest.raises(SetupError, match="--trust-mcp-server one"):
        executor.prepare_tools(["one"])
    with Executor(mcp_servers=servers, trusted_mcp_servers=["one"]) as executor, pytest.raises(SetupError) as raised:
        executor.prepare_tools(["one"])
    assert "consent" not in str(raised.value)


def test_server_gets_neither_the_name_nor_the_policy_of_a_local_tool(create_executor):
    source = "def one(): return 1\ndef two__tool(): return 2"
    options = {"mcp_servers": {"one": ENTRY, "two": ENTRY}, "policies": {"one": Policy(), "two__other": Policy(cpu=1)}}
    executor = create_executor(source, options)
    assert (executor.run("one"), executor.run("two__tool")) == (1, 2)
    with pytest.raises(InvalidPolicy, match="both a tool and an MCP server"):
        executor.run("one__tool")
    with pytest.raises(InvalidPolicy, match="Only their timeouts may differ"):
        executor.run("two__other")
