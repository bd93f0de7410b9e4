"""Grants, homes, policy files and bundles from toolrun 0.1.0 (commit 6b57367) remain usable.

The files in `data/` were recorded by running that commit with empty XDG directories. Never regenerate or edit them to
make a test pass: users have the same data on disk. Tool sources are JSON strings, because their bytes are hashed.
`<project>` and `<server>` replace the project directory and the URL of a loopback HTTP server.

- `content_hash_cases.json`, `remote_grants.json`: `store` is the `grants.json` that
  `toolrun grant read_data --allow-read data.txt` wrote. `audit_content_hash` is from `toolrun read_data --audit FILE`.
- `grant_coverage.json`: `store` is from the same command, which reported that it also covers `read_with_state`.
- `permission_cases.json`: `store` is from `toolrun grant TOOL` with `grant_flags`.
- `homes.json`: `data_files` is the content of `XDG_DATA_HOME` after `toolrun append_line line=released`.
  `directory_name` is the name that the release computed for the fixed path `location`.
- `policy_file.json`: a policy file, and the fields of each `Policy` that `load_policies` returned for it.
- `*.zip` and `registry/`: the output of `toolrun pack --output` and `toolrun pack --into`.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from toolrun import Executor, Policy, ToolError, load_policies

DATA_DIRECTORY = Path(__file__).parent / "data"


def load_data(file_name):
    return json.loads((DATA_DIRECTORY / file_name).read_bytes())


CONTENT_HASH_CASES = load_data("content_hash_cases.json")
REMOTE_GRANTS = load_data("remote_grants.json")
PERMISSIONS = load_data("permission_cases.json")
HOMES = load_data("homes.json")
POLICY_FILE = load_data("policy_file.json")


@pytest.fixture(autouse=True)
def enter_project_directory(tmp_path, monkeypatch):
    """Change to an empty directory, and unset the proxy variables so that loopback connections are direct."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server_url():
    """The URL of a loopback HTTP server for the recorded bundles and static registry."""
    handler = partial(SimpleHTTPRequestHandler, directory=DATA_DIRECTORY)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_files(files, symlinks=None):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode())
    for name, target in (symlinks or {}).items():
        Path(name).symlink_to(target)


def expand_placeholders(value, server_url=""):
    return json.loads(json.dumps(value).replace("<project>", os.getcwd()).replace("<server>", server_url))


def write_grant_store(store, server_url=""):
    path = Path(os.environ["XDG_CONFIG_HOME"], "toolrun", "grants.json")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.write_text(json.dumps(expand_placeholders(store, server_url)))
    path.chmod(0o600)


def run_cli(*argv, exit_code=0):
    process = subprocess.run([sys.executable, "-m", "toolrun", *argv], capture_output=True, text=True, input="")
    assert process.returncode == exit_code, process.stderr
    return process.stdout


def run_tool(name, arguments=None, **executor_options):
    with Executor(**executor_options) as executor:
        return executor.run(name, arguments)


def compute_home_hash(location):
    """Return the suffix of a home directory's name. Each use is checked against a recorded vector."""
    return hashlib.blake2b(repr((os.fsencode(location),)).encode(), digest_size=16).hexdigest()[:24]


@pytest.mark.parametrize("case", CONTENT_HASH_CASES.values(), ids=CONTENT_HASH_CASES)
def test_released_grant_matches_content_hash(case, tmp_path):
    write_files(case["files"] | {"data.txt": "granted"}, case.get("symlinks"))
    for bundle in DATA_DIRECTORY.glob("*.zip"):
        shutil.copy(bundle, ".")
    # With an existing venv, the declared requirements are hashed but not installed.
    venv.create(tmp_path / "venv", symlinks=True)
    records = []
    options = {"tools": case.get("tools"), "venv": tmp_path / "venv", "after_call": records.append}

    with pytest.raises(ToolError) as raised:
        run_tool("read_data", **options)
    assert "read" in [denial.kind for denial in raised.value.denied]

    write_grant_store(case["store"])
    assert run_tool("read_data", **options) == "granted"
    assert records[-1].content_hash == case["audit_content_hash"]


@pytest.mark.parametrize("case", REMOTE_GRANTS.values(), ids=REMOTE_GRANTS)
def test_released_grant_matches_remote_package(case, server_url):
    write_files({"data.txt": "granted"})
    flag, url = expand_placeholders(case["source_flags"], server_url)
    options = {"registry_url" if flag == "--registry" else "tools": url}
    with pytest.raises(ToolError) as raised:
        run_tool("read_data", **options)
    assert [denial.kind for denial in raised.value.denied] == ["read"]

    write_grant_store(case["store"], server_url)
    assert run_tool("read_data", **options) == "granted"


@pytest.mark.parametrize("case", PERMISSIONS["cases"].values(), ids=PERMISSIONS["cases"])
def test_released_grant_applies_permission(case, monkeypatch):
    write_files(PERMISSIONS["files"], PERMISSIONS["symlinks"])
    monkeypatch.setenv("HOST_VARIABLE", "host value")
    (grant,) = case["store"]["grants"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = {"port": listener.getsockname()[1]} if "port" in case["arguments"] else case["arguments"]
        with pytest.raises(ToolError) as raised:
            run_tool(case["tool"], arguments)
        assert grant["permissions"][0]["kind"] in [denial.kind for denial in raised.value.denied]

        write_grant_store(case["store"])
        assert run_tool(case["tool"], arguments) == case["expected"]


def test_cli_lists_applies_and_revokes_released_grant():
    case = CONTENT_HASH_CASES["source_file"]
    write_files(case["files"] | {"data.txt": "granted"})
    write_grant_store(case["store"])
    assert f"--allow-read {Path.cwd()}/data.txt" in run_cli("grant")
    assert json.loads(run_cli("read_data")) == "granted"
    run_cli("revoke", "read_data")
    run_cli("read_data", exit_code=1)


def test_released_grant_covers_exactly_the_tools_that_it_covered():
    case = load_data("grant_coverage.json")
    write_files(case["files"] | {"data.txt": "granted"})
    write_grant_store(case["store"])
    with Executor() as executor:
        assert [executor.run("read_data"), executor.run("read_with_state")] == ["granted", "granted"]
        with pytest.raises(ToolError, match="--allow-read"):
            executor.run("read_without_state")


def test_released_grant_is_outdated_after_project_module_changes():
    case = CONTENT_HASH_CASES["annotation_import"]
    write_files(case["files"] | {"data.txt": "granted", "models.py": "class Name(str): pass\n"})
    write_grant_store(case["store"])
    info = json.loads(run_cli("info", "read_data", "--json"))
    assert (info["stored"], info["lapsed"]) == ([], [f"--allow-read {Path.cwd()}/data.txt"])
    with pytest.raises(ToolError):
        run_tool("read_data")


def test_grant_command_writes_released_format():
    case = PERMISSIONS["cases"]["read_through_symlink"]
    write_files(PERMISSIONS["files"], PERMISSIONS["symlinks"])
    run_cli("grant", case["tool"], *case["grant_flags"])
    store_path = Path(os.environ["XDG_CONFIG_HOME"], "toolrun", "grants.json")
    assert json.loads(store_path.read_text()) == expand_placeholders(case["store"])


@pytest.mark.parametrize("tool_path", HOMES["cases"])
def test_tool_reads_released_home(tool_path):
    case = HOMES["cases"][tool_path]
    prefix, _, recorded_hash = case["directory_name"].rpartition("-")
    assert compute_home_hash(case["location"]) == recorded_hash

    write_files(HOMES["files"])
    shutil.copy(DATA_DIRECTORY / "home_bundle.zip", "bundle.zip")
    directory_name = f"{prefix}-{compute_home_hash(Path.cwd() / tool_path)}"
    for name, content in case["data_files"].items():
        write_files({Path(os.environ["XDG_DATA_HOME"], name.replace("<directory_name>", directory_name)): content})
    assert run_tool("append_line", {"line": "current"}, tools=tool_path) == "released\ncurrent\n"


def test_policy_file_loads_with_released_values():
    write_files(POLICY_FILE["files"])
    expected = expand_placeholders(POLICY_FILE)
    policy, policies = load_policies("policies/policy.toml")
    assert policy == Policy(**expected["defaults"])
    assert policies == {name: Policy(**fields) for name, fields in expected["tools"].items()}


def test_cli_applies_policy_file():
    write_files(PERMISSIONS["files"] | POLICY_FILE["files"])
    flags = ("--policy", "policies/policy.toml")
    assert json.loads(run_cli("read_file", "path=input/a.txt", *flags)) == "granted"
    assert json.loads(run_cli("read_variable", "name=STORED_VARIABLE", *flags)) == "policy value"
    run_cli("write_file", "path=output/new.txt", *flags, exit_code=1)


@pytest.mark.parametrize("bundle_name", ["python_bundle.zip", "binary_bundle.zip"])
def test_cli_runs_released_bundle(bundle_name):
    write_files({"data.txt": "granted"})
    stdout = run_cli("--tools", DATA_DIRECTORY / bundle_name, "read_data", "--allow-read", "data.txt")
    assert json.loads(stdout) == "granted"


def test_registry_variable_selects_released_static_registry(server_url, monkeypatch):
    write_files({"data.txt": "granted"})
    monkeypatch.setenv("TOOLRUN_REGISTRY", f"{server_url}/registry")
    assert json.loads(run_cli("read_data", "--allow-read", "data.txt")) == "granted"
