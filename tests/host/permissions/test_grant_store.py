import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrun import InvalidPolicy
from toolrun.permissions.grant_store import StoredGrant, edit_grants, get_grant_store_path, read_grants
from toolrun.permissions.permission import Permission
from toolrun.results import PERMISSION_FLAGS

VERSION_1_STORE = """{
  "version": 1,
  "grants": [
    {
      "tool": "forecast",
      "location": "/srv/caf\\u00e9/tools.py",
      "content": "97aa831af3e3ba4336504755700eda92b1a72378c9db2e1b26e92fd7f6b9b4de",
      "permissions": [
        {"kind": "read", "target": "/mnt/data/"},
        {"kind": "write", "target": "/srv/report.txt"},
        {"kind": "network", "target": "api.example.com:443"},
        {"kind": "env", "target": "WEATHER_KEY"},
        {"kind": "env", "target": "UNITS=metric"}
      ],
      "routes": {"/srv/data": "/mnt/data/"}
    }
  ]
}"""


def write_store(text):
    get_grant_store_path().parent.mkdir(parents=True)
    get_grant_store_path().touch(0o600)
    get_grant_store_path().write_text(text)


def test_version_1_file_is_readable():
    write_store(VERSION_1_STORE)
    permissions = (
        Permission("read", "/mnt/data/"),
        Permission("write", "/srv/report.txt"),
        Permission("network", "api.example.com:443"),
        Permission("env", "WEATHER_KEY"),
        Permission("env", "UNITS=metric"),
    )
    content_hash = "97aa831af3e3ba4336504755700eda92b1a72378c9db2e1b26e92fd7f6b9b4de"
    routes = {"/srv/data": "/mnt/data/"}
    assert read_grants() == [StoredGrant("forecast", "/srv/café/tools.py", content_hash, permissions, routes)]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is corrupt"),
        (VERSION_1_STORE[:200], "is corrupt"),
        ("[]", "is corrupt"),
        ("[" * 100_000, "is corrupt"),
        ('{"version": 0, "grants": []}', "is corrupt"),
        ('{"version": 1, "grants": [], "more": 1}', "is corrupt"),
        ('{"version": 3, "entries": {}}', "newer toolrun"),
    ],
    ids=lambda text: text[:30],
)
def test_unparsable_store_is_never_overwritten(tools_file, run_toolrun, text, expected_message):
    write_store(text)
    assert expected_message in run_toolrun("grant", "cat", "--allow-read", "data", exit_code=2).stderr
    with pytest.raises(InvalidPolicy, match=expected_message), edit_grants():
        pass
    assert get_grant_store_path().read_text() == text


def test_store_is_private_regardless_of_umask():
    previous_umask = os.umask(0)
    try:
        with edit_grants():
            pass
    finally:
        os.umask(previous_umask)
    assert get_grant_store_path().stat().st_mode & 0o777 == 0o600
    assert get_grant_store_path().parent.stat().st_mode & 0o777 == 0o700


def test_world_writable_or_symlinked_store_is_rejected(project):
    write_store(VERSION_1_STORE)
    get_grant_store_path().chmod(0o666)
    with pytest.raises(InvalidPolicy, match="chmod 600"):
        read_grants()
    get_grant_store_path().chmod(0o600)
    get_grant_store_path().symlink_to(get_grant_store_path().rename(project / "grants.json"))
    with pytest.raises(InvalidPolicy, match="is a symlink"):
        read_grants()


def test_failed_write_preserves_previous_store(monkeypatch):
    def raise_disk_full(fd):
        raise OSError(28, "No space left on device")

    write_store(VERSION_1_STORE)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InvalidPolicy, match="No space left"), edit_grants() as grants:
        grants.clear()
    assert get_grant_store_path().read_text() == VERSION_1_STORE


def test_concurrent_writers_lose_no_grants(tools_file):
    source = """if True:
        import sys, toolrun
        from toolrun.permissions.permission import Permission
        from toolrun.permissions.approval import GrantStatus
        status = GrantStatus(toolrun.ToolResolver().find_tool(sys.argv[1]))
        for index in range(15):
            status.approve_permissions([Permission("env", f"{sys.argv[2]}{index}")])
    """
    pairs = [("cat", "A"), ("cat", "B"), ("env", "C"), ("env", "D")]
    writers = [subprocess.Popen([sys.executable, "-c", source, *pair]) for pair in pairs]
    assert [writer.wait() for writer in writers] == [0] * 4
    stored_pairs = {(grant.tool, permission.target) for grant in read_grants() for permission in grant.permissions}
    assert stored_pairs == {(tool, f"{prefix}{index}") for tool, prefix in pairs for index in range(15)}


def test_arbitrary_file_names_round_trip():
    file_names = st.binary().map(os.fsdecode)

    @given(file_names, st.lists(st.builds(Permission, st.sampled_from(list(PERMISSION_FLAGS)), file_names)))
    def check_round_trip(name, permissions):
        grant = StoredGrant("tool", name, "hash", tuple(permissions), {name: name})
        with edit_grants() as grants:
            grants[:] = [grant]
        assert read_grants() == [grant]

    check_round_trip()
