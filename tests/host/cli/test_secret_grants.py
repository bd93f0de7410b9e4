"""`--allow-secret` with env files, stored grants and requests."""

import json

import pytest

from support.snippets import HAS_NAMESPACES
from toolrun import Executor, InvalidPolicy, Policy, Secret
from toolrun.permissions.grant_store import get_grant_store_path

VALUE = "sk-value-that-must-stay-hidden"
SECRET_FLAG = "--allow-secret=API_KEY@a.example"
TOOLS_SOURCE = """
# /// script
# [tool.toolrun]
# secrets = ["API_KEY@a.example"]
# env = ["API_KEY"]
# ///
import os

def get_variables():
    return [os.environ.get(name, "")[:8] for name in ("API_KEY", "REGION")]
"""


@pytest.fixture(autouse=True)
def tool_files(write_file, monkeypatch):
    monkeypatch.delenv("API_KEY", raising=False)
    write_file("tools.py", TOOLS_SOURCE)
    write_file("keys.env", f"API_KEY={VALUE}\nREGION=north")


def read_store():
    document = json.loads(get_grant_store_path().read_text())
    return document["version"], [permission["target"] for permission in document["grants"][0]["permissions"]]


def test_env_file_supplies_the_value(run_toolrun, write_file):
    def get_variables(*flags):
        return json.loads(run_toolrun("get_variables", "--env-file=keys.env", *flags).stdout)

    assert get_variables(SECRET_FLAG) == ["toolrun_", "north"]
    assert get_variables(SECRET_FLAG, "--allow-env=LANG") == ["toolrun_", ""]
    write_file("policy.toml", '[tools.text-stats]\nsecrets = ["API_KEY@a.example"]')
    assert get_variables("--policy=policy.toml") == ["", "north"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--allow-secret", f"API_KEY={VALUE}@a.example"], "name of a secret"),
        (["--allow-secret", "ghp_expanded_by_the_shell@a.example"], "without `$`"),
        (["--allow-secret", "API_KEY@a.example,*"], "its own server"),
        (["--allow-secret", "API_KEY@GET,POST a.example/*"], "Each host of a secret"),
        (["--allow-net=GET,POST a.example/*"], "one rule for each method"),
        ([SECRET_FLAG, "--allow-net=all"], "cannot be combined"),
        (["--allow-net=GET a.example/*", "--allow-net=all"], "cannot be combined"),
    ],
)
def test_invalid_flags_are_not_stored(run_toolrun, monkeypatch, flags, message):
    monkeypatch.setenv("TOKEN", "ghp_expanded_by_the_shell")
    process = run_toolrun("grant", "get_variables", *flags)
    assert (process.returncode, message in process.stderr, get_grant_store_path().exists()) == (2, True, False)
    assert VALUE not in process.stderr and "ghp_" not in process.stderr


@pytest.mark.skipif(not HAS_NAMESPACES, reason="`deny` inside a grant needs user namespaces")
def test_env_file_of_a_secret_is_not_readable_through_a_grant(run_toolrun):
    argv = ["sandbox", "--env-file=keys.env", "--allow-read=.", "--", "cat", "keys.env", "tools.py"]
    assert VALUE in run_toolrun(*argv).stdout
    stdout = run_toolrun(argv[0], SECRET_FLAG, *argv[1:]).stdout
    assert "get_variables" in stdout and VALUE not in stdout


def test_comma_in_the_path_of_a_rule_adds_no_host(run_toolrun):
    hosts = ["a.example", "GET b.example/1,2,other.example", "PUT b.example/3"]
    flags = [f"--allow-net={','.join(hosts)}, c.example", f"--allow-secret=API_KEY@{','.join(hosts)}"]
    grants = json.loads(run_toolrun("info", "get_variables", "--json", *flags).stdout)["grants"]
    assert grants == {"network": [*hosts, "c.example"], "secrets": [f"API_KEY@{host}" for host in hosts]}


def test_server_does_not_start_without_the_value(run_toolrun):
    process = run_toolrun("serve", SECRET_FLAG, input="")
    assert (process.returncode, "`API_KEY` has no value" in process.stderr) == (2, True)


def test_request_is_dangerous_and_grant_is_stored_by_name(run_toolrun, monkeypatch):
    monkeypatch.setenv("API_KEY", VALUE)
    process = run_toolrun("grant", "get_variables", "--yes")
    assert process.returncode == 2 and "API_KEY@a.example  (DANGER: the tool chose the host" in process.stderr
    run_toolrun("grant", "get_variables", f"--allow-env=API_KEY={VALUE}", check=True)
    assert read_store() == (1, [f"API_KEY={VALUE}"])
    run_toolrun("grant", "get_variables", SECRET_FLAG, "--yes", check=True)
    assert read_store() == (2, ["API_KEY@a.example"])
    details = json.loads(run_toolrun("info", "get_variables", "--json", "--allow-secret=API_KEY@b.example").stdout)
    assert details["stored"] == ["--allow-secret API_KEY@a.example"]
    assert details["grants"] == {"secrets": ["API_KEY@b.example"]}
    with Executor(policy=Policy(env=["API_KEY"])) as executor:
        assert executor.run("get_variables") == ["toolrun_", ""]
    assert run_toolrun("grant", "get_variables", "--allow-net=all").returncode == 2
    run_toolrun("revoke", "get_variables", check=True)
    assert json.loads(get_grant_store_path().read_text()) == {"version": 1, "grants": []}


@pytest.mark.parametrize(
    ("flag", "policy"),
    [
        (SECRET_FLAG, Policy(network=True)),
        ("--allow-net=GET a.example/*", Policy(network=True)),
        ("--allow-net=all", Policy(network=["GET a.example/*"])),
        ("--allow-net=all", Policy(secrets={"API_KEY": Secret(["a.example"], VALUE)})),
    ],
)
def test_conflict_between_stored_grant_and_policy_is_refused(run_toolrun, flag, policy):
    run_toolrun("grant", "get_variables", flag, check=True)
    with Executor(policy=policy) as executor, pytest.raises(InvalidPolicy, match="toolrun revoke get_variables"):
        executor.run("get_variables")
