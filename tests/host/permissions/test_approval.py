"""Requesting, approving and revoking permissions, mostly through `toolrun grant` and `toolrun revoke`."""

import os
import subprocess
import sys

import pytest

from support.package_samples import build_python_package, write_files
from toolrun import ToolResolver
from toolrun.permissions.approval import GrantStatus
from toolrun.permissions.grant_store import get_grant_store_path, read_grants


@pytest.fixture
def request_permissions(tools_file):
    """Prepend a `[tool.toolrun]` table with the specified lines to `tools.py`."""

    def prepend_metadata(*lines):
        block = "".join(f"# {line}\n" for line in ("/// script", "[tool.toolrun]", *lines, "///"))
        tools_file.write_text(block + tools_file.read_text())

    return prepend_metadata


def read_stored_targets():
    return [permission.target for grant in read_grants() for permission in grant.permissions]


def grant_interactively(answers):
    """Run `toolrun grant cat` on a pseudoterminal that supplies `answers`, and return its exit code."""
    master_fd, slave_fd = os.openpty()
    try:
        os.write(master_fd, answers.encode())
        argv = [sys.executable, "-m", "toolrun", "grant", "cat"]
        return subprocess.run(argv, stdin=slave_fd, stderr=slave_fd, timeout=60).returncode
    finally:
        os.close(master_fd)
        os.close(slave_fd)


def test_request_grants_nothing_until_approved_and_revoke_deletes_grant(request_permissions, run_toolrun):
    request_permissions('read = ["data"]')
    run_toolrun("cat", "path=data/a.txt", exit_code=1)
    assert "no terminal" in run_toolrun("grant", "cat", exit_code=2).stderr
    assert not get_grant_store_path().exists()
    run_toolrun("grant", "cat", "--yes")
    assert run_toolrun("cat", "path=data/a.txt").parse_json() == "granted"
    run_toolrun("revoke", "cat")
    run_toolrun("cat", "path=data/a.txt", exit_code=1)


def test_flags_store_only_their_own_permissions(request_permissions, run_toolrun, project):
    request_permissions('read = ["private"]')
    run_toolrun("grant", "cat", "--allow-read", "data", "--allow-env", "KEY=hunter2")
    assert read_stored_targets() == [f"{project}/data/", "KEY=hunter2"]
    listing = run_toolrun("grant").stdout
    assert "KEY=..." in listing
    assert "hunter2" not in listing


def test_prompt_asks_for_each_request_and_dangerous_one_requires_full_yes(request_permissions, project):
    request_permissions('read = ["data", "private", ".env", ".git"]', 'env = ["KEY"]')
    assert grant_interactively("y\n\ny\nyes\nYES\nn\n") == 0
    assert read_stored_targets() == [f"{project}/data/", f"{project}/.git", "KEY"]


def test_prompt_offers_the_whole_file(request_permissions, project):
    request_permissions('read = ["data"]')
    assert grant_interactively("y\ny\n") == 0
    assert read_stored_targets() == [f"{project}/data/"] * 3


@pytest.mark.parametrize(("answers", "exit_code"), [("n\nn\n", 1), ("y\n\x04", 2)])
def test_declined_prompts_or_end_of_input_store_nothing(request_permissions, answers, exit_code):
    request_permissions('read = ["data", "private"]')
    assert grant_interactively(answers) == exit_code
    assert not get_grant_store_path().exists()


def test_yes_option_approves_dangerous_request_only_with_its_flag(request_permissions, run_toolrun):
    request_permissions('env = ["KEY"]', "network = true")
    assert "--allow-net all  (DANGER" in run_toolrun("grant", "cat", "--yes", exit_code=2).stderr
    assert not get_grant_store_path().exists()
    run_toolrun("grant", "cat", "--yes", "--allow-net", "all")
    assert read_stored_targets() == ["all", "KEY"]


def test_requested_symlink_is_displayed_as_escaped_resolved_path(request_permissions, run_toolrun, tmp_path):
    (tmp_path / "keys\x1b[2K\nfake").mkdir()
    os.symlink(tmp_path / "keys\x1b[2K\nfake", "cache")
    request_permissions('write = ["cache"]')
    stderr = run_toolrun("grant", "cat", exit_code=2).stderr
    assert f"'{tmp_path}/keys\\x1b[2K\\nfake/'  (DANGER: outside the working directory)" in stderr
    assert (
        "a symlink that a tool or its author could have created"
        in run_toolrun("grant", "cat", "--allow-write", "cache", exit_code=2).stderr
    )


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("isolate = false", "not 'isolate'"),
        ('"a\\nb" = 1', "not 'a\\nb'"),
        ('read = ["a\\n  --allow-read b"]', "printable"),
        ('read = ["a\\u202eb"]', "printable"),
        ("read = 5", "`read` must be a list"),
        (f"read = {['a'] * 51}", "at most 50"),
        ('env = {KEY = "value"}', "`env` must be a list"),
        ('env = ["KEY=value"]', "`env` must be"),
        ('network = ["http://a b/"]', "`network` must be"),
    ],
)
def test_malformed_request_is_ignored_with_error_message(request_permissions, line, expected_message):
    request_permissions(line)
    status = GrantStatus(ToolResolver().find_tool("cat"))
    assert status.requested == []
    [error_message] = status.request_errors
    assert expected_message in error_message
    assert error_message.isprintable()


def test_package_requests_permissions_in_spec_and_info_shows_status(run_toolrun, project):
    package = write_files(project / "package", build_python_package(permissions={"env": ["KEY", "OTHER"]}))
    run_toolrun("grant", "echo", "--tools", package, "--allow-env", "KEY")
    details = run_toolrun("info", "echo", "--tools", package, "--json").parse_json()
    assert details["requests"] == ["--allow-env KEY", "--allow-env OTHER"]
    assert details["stored"] == ["--allow-env KEY"]


def test_outdated_grant_is_renewed_only_by_explicit_approval(tools_file, run_toolrun, project):
    run_toolrun("grant", "cat", "--allow-read", "data")
    tools_file.write_text(tools_file.read_text() + "# edited\n")
    assert "toolrun grant cat" in run_toolrun("cat", "path=data/a.txt", exit_code=1).stderr
    run_toolrun("grant", "cat", "--yes")
    assert run_toolrun("cat", "path=data/a.txt").parse_json() == "granted"
    tools_file.write_text(tools_file.read_text() + "# edited\n")
    run_toolrun("grant", "cat", "--allow-env", "KEY")
    assert read_stored_targets() == ["KEY"]


def test_revoke_keeps_same_name_at_other_location_unless_everywhere_is_passed(tools_file, write_file, run_toolrun):
    other_file = write_file("other.py", tools_file.read_text())
    run_toolrun("grant", "cat", "--allow-env", "HERE")
    run_toolrun("grant", "cat", "--tools", other_file, "--allow-env", "THERE")
    run_toolrun("revoke", "cat")
    assert read_stored_targets() == ["THERE"]
    tools_file.unlink()
    assert str(other_file) in run_toolrun("revoke", "cat", exit_code=2).stderr
    run_toolrun("revoke", "cat", "--everywhere")
    assert read_stored_targets() == []
    run_toolrun("revoke", "cat", exit_code=2)


def test_grant_rejects_invalid_permissions_and_no_isolate(tools_file, run_toolrun):
    assert "does not exist" in run_toolrun("grant", "cat", "--allow-read", "typo", exit_code=2).stderr
    run_toolrun("grant", "cat", "--allow-net", "http://a b/", exit_code=2)
    run_toolrun("grant", "cat", "--no-isolate", exit_code=2)
    assert not get_grant_store_path().exists()
