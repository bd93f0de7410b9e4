"""`Policy(deny=...)` and a workspace's `.git`: the properties that depend on the kernel's mechanisms."""

import os

import pytest

from support.snippets import HAS_NAMESPACES
from toolrun import Executor, Policy, SandboxUnavailable, ToolError

# Returns the actions that succeeded. `ctypes` bypasses the wrappers of `os`, so only the kernel can refuse.
ATTEMPT_SOURCE = """
import ctypes, os
libc = ctypes.CDLL(None)
def find_allowed_actions(path):
    path = path.encode()
    results = {
        "read": libc.open(path, os.O_RDONLY),
        "write": libc.open(path, os.O_WRONLY),
        "truncate": libc.truncate(path, 0),
        "chmod": libc.chmod(path, 0o777),
        "utime": libc.utimensat(-100, path, None, 0),
        "link": libc.link(path, b"new-link"),
        "rename": libc.rename(path, b"renamed"),
        "unlink": libc.unlink(path),
    }
    return [action for action, result in results.items() if result >= 0]
"""


@pytest.fixture
def repository(project, write_file):
    for name in ("config/keys/token", "config/settings", "secrets/key", "ordinary", ".git/config"):
        write_file(name, "secret")
    os.link("config/keys/token", "token-link")
    os.link("secrets/key", "config/key-link")
    os.link(".git/config", "config-link")
    os.symlink("config/keys", "keys")
    return project


def snapshot_files(directory):
    return {path: (path.read_text(), path.stat().st_ctime_ns) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.skipif(not HAS_NAMESPACES, reason="protected paths need user namespaces")
def test_protected_paths_resist_links_renames_and_narrower_grants(repository):
    policy = Policy(deny=["keys/token", "secrets"], write=["secrets/key", "secrets/new/"], read=["config/keys/token"])
    denied_paths = ["config/keys/token", "token-link", "secrets", "secrets/key", "config/key-link"]
    denied_paths += ["keys/token", "/proc/self/cwd/token-link", f"/proc/1/root{repository}/secrets/key"]
    read_only_paths = [".git/config", "config-link"]
    expected_files = snapshot_files(repository)
    with Executor(policy=policy) as executor, executor.create_workspace(directory=".") as workspace:
        workspace.run_code(ATTEMPT_SOURCE)
        inputs = {"paths": denied_paths + read_only_paths}
        allowed_actions = workspace.run_code("{path: find_allowed_actions(path) for path in paths}", inputs).value
        assert allowed_actions == {path: [] for path in denied_paths} | {path: ["read"] for path in read_only_paths}
        source = "[libc.rename(path, b'moved') for path in (b'config', b'config/keys', b'keys', b'.git')]"
        assert workspace.run_code(source).value == [-1] * 4
        assert snapshot_files(repository) == expected_files
        assert not (repository / "secrets/new").exists()
        # A pinned directory is not a mount boundary.
        assert workspace.run_code("libc.link(b'ordinary', b'config/keys/ordinary')").value == 0
        assert {"read", "write", "link"} <= {*workspace.run_code("find_allowed_actions('config/settings')").value}


@pytest.mark.skipif(HAS_NAMESPACES, reason="user namespaces enforce protected paths")
def test_call_that_needs_a_mount_is_refused_without_namespaces(repository):
    policy = Policy(read=["."], deny=["secrets"])
    with Executor(policy=policy) as executor, pytest.raises(SandboxUnavailable, match=r"`deny`.*user namespaces"):
        executor.run_code("1")
    with Executor() as executor:
        with pytest.raises(SandboxUnavailable, match=f"--allow-write {repository}/.git/"):
            executor.create_workspace(directory=".").run_code("1")
        assert executor.create_workspace(directory=".", policy=Policy(write=[".git"])).run_code("1").value == 1


def test_deny_overrides_a_grant_inside_it(create_sandbox, canary):
    sandbox = create_sandbox(write=[canary], deny=[canary.parent])
    result = sandbox.call(
        "try: result = open(path).read()\nexcept OSError as error: result = str(error)", path=str(canary)
    )
    assert "`deny`" in result.value
    assert [denial.kind for denial in result.denied] == ["deny"]
    # A grant for the parent directory is suggested only where `deny` can be enforced inside it.
    with pytest.raises(ToolError) as error_info:
        sandbox("os.listdir(path)", path=str(canary.parent.parent))
    assert ("--allow-read" in str(error_info.value)) == HAS_NAMESPACES
