"""A configuration file that contains the value of a secret is unreadable, whichever grant covers it."""

import json
import os
import sys
from pathlib import Path

import pytest

from support.snippets import HAS_NAMESPACES
from toolrun import Executor, InvalidArguments, Policy, SandboxUnavailable, Secret, ToolError
from toolrun.permissions.secret_files import deny_secret_files

VALUE = "sk-value-that-must-stay-hidden"
SECRETS = {"API_KEY": Secret(["a.example"])}
TOOLS_SOURCE = "def read_text(path: str):\n    return open(path).read()"
SERVER_SOURCE = Path(__file__).parents[1].joinpath("mcp_servers/sample_server.py").read_text()
SERVER_ENTRY = {"command": os.path.realpath(sys.executable), "args": ["-c", SERVER_SOURCE, "legacy"]}
requires_namespaces = pytest.mark.skipif(not HAS_NAMESPACES, reason="`deny` inside a grant needs user namespaces")


@pytest.fixture(autouse=True)
def host_variable(monkeypatch):
    monkeypatch.setenv("API_KEY", VALUE)


def test_only_configuration_files_with_the_value_are_denied(project, write_file):
    expected_names = [".env", ".env.local", ".vscode/mcp.json", "app/backend/production.env", "app/link_target"]
    for name in [*expected_names, "notes.txt"]:
        write_file(name, f'OTHER_NAME="{VALUE}"')
    write_file("app/.env", "REGION=north")
    (project / "app/.envrc").symlink_to("link_target")
    os.mkfifo(project / "fifo.env")
    policy = deny_secret_files(Policy(write=["."], secrets=SECRETS), str(project))
    assert list(policy.deny) == [str(project / name) for name in expected_names]
    assert not deny_secret_files(Policy(read=["notes.txt"], secrets=SECRETS), str(project)).deny


@pytest.mark.parametrize(("content", "is_denied"), [("API_KEY=bin", True), ("MODE=binary", False)])
def test_short_value_matches_only_as_a_word(project, write_file, content, is_denied):
    write_file(".env", content)
    policy = Policy(read=[".env"], secrets={"API_KEY": Secret(["a.example"], "bin")})
    assert bool(deny_secret_files(policy, str(project)).deny) == is_denied


def test_env_file_that_the_program_has_loaded_is_unreadable(create_executor, write_file):
    write_file(".env", f"API_KEY={VALUE}")
    executor = create_executor(TOOLS_SOURCE, read=["."], secrets=SECRETS)
    with pytest.raises(ToolError if HAS_NAMESPACES else SandboxUnavailable, match="contains the value of a secret"):
        executor.run("read_text", {"path": ".env"})


@requires_namespaces
def test_workspace_gets_no_file_with_the_value(project, write_file):
    write_file("app/.env", f"API_KEY={VALUE}")
    write_file("app/main.py", "")
    with Executor(policy=Policy(secrets=SECRETS)) as executor:
        with executor.create_workspace(files=["app"]) as workspace:
            assert workspace.list_files() == ["app/main.py"]
        with pytest.raises(InvalidArguments, match="contains the value of a secret"):
            executor.create_workspace(files=["app/.env"])
        with executor.create_workspace(directory="app") as workspace:
            result = workspace.run_command(["cat", ".env"])
            assert (result.exit_code, result.stdout, workspace.list_files()) == (1, b"", ["main.py"])
            with pytest.raises(InvalidArguments, match="protected"):
                workspace.read_file(".env")


def test_mcp_server_gets_the_variables_of_its_env_file_but_not_the_files(write_file):
    write_file("variables", f"API_KEY={VALUE}\nREGION=north")
    entry = SERVER_ENTRY | {"envFile": "variables", "env": {"COPY": VALUE}}
    write_file("servers.json", json.dumps({"api": entry}))
    policy = Policy(read=["variables", "servers.json"], secrets=SECRETS)
    with Executor(mcp_servers="servers.json", policy=policy) as executor:
        assert executor.run("api__run", {"code": "os.environ['REGION'] + os.environ['API_KEY'][:8]"}) == "northtoolrun_"
        for name in policy.read:
            with pytest.raises(ToolError, match=r"No such file|Permission denied"):
                executor.run("api__run", {"code": f"open({os.path.abspath(name)!r}).read()"})


def test_stored_secret_takes_its_value_from_the_mcp_entry(write_file, run_toolrun, monkeypatch):
    monkeypatch.delenv("API_KEY")
    write_file("servers.json", json.dumps({"api": SERVER_ENTRY | {"env": {"API_KEY": VALUE}}}))
    process = run_toolrun("grant", "api", "--mcp-config=servers.json", "--allow-secret=API_KEY@a.example", "--yes")
    assert process.returncode == 0, process.stderr
    with Executor(mcp_servers="servers.json") as executor:
        assert executor.run("api__run", {"code": "os.environ['API_KEY'][:8]"}) == "toolrun_"
