"""`prepare_tools`, `toolrun prepare`, and shared caches."""

import base64
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from support.package_index import PackageIndex
from toolrun import Executor, Policy, SetupError, ToolNotFound
from toolrun.doctor.installation_checks import check_cache
from toolrun_runtimes import shared_cache

PROFILE_SCRIPT = Path(__file__).parents[3] / "scripts/run_with_kernel_profile.py"
PASSWORD = "correct-horse-battery"
TOOL_SOURCE = "import sample\ndef get_version(): return sample.VERSION\n"


def test_prepare_compiles_environment_without_loading_tool(package_index, write_file, empty_cache):
    package_index.add_wheel("sample", files={"unused.py": ""})
    write_file("requirements.txt", "sample")
    write_file("tools.py", f"{TOOL_SOURCE}raise SystemExit")
    with Executor() as executor:
        executor.prepare_tools()
        with pytest.raises(ToolNotFound):
            executor.prepare_tools("missing")
    assert list(empty_cache.glob("venvs/*/ready/venv/lib/*/site-packages/__pycache__/unused.*.pyc"))


@pytest.mark.parametrize(
    ("file_name", "text", "install", "message"),
    [
        ("requirements.txt", "sample\nmissing", True, "missing"),
        ("requirements.txt", "sample\nnot valid!", True, "line 2"),
        ("requirements.txt", "sample\ndenied", ["sample"], "denied"),
        (
            "pyproject.toml",
            "[project]\ndependencies = ['sample', 'remote']\n[tool.uv.sources]\nremote = {git = 'https://x.invalid/r'}",
            True,
            "remote",
        ),
    ],
)
def test_prepare_fails_where_call_skips_requirement(package_index, write_file, file_name, text, install, message):
    package_index.add_wheel("sample")
    write_file(file_name, text)
    write_file("tools.py", TOOL_SOURCE)
    with Executor(policy=Policy(install=install)) as executor:
        assert executor.run("get_version") == "1.0"
        with pytest.raises(SetupError, match=message):
            executor.prepare_tools(["get_version"])


def test_prepare_reports_every_failure(package_index, write_file):
    write_file("tools/broken.py", "def get_one(:\n")
    write_file("tools/framework.py", "from langchain_core.tools import tool\n@tool\ndef get_two(): 'Two.'\n")
    with Executor() as executor, pytest.raises(SetupError, match=r"(?s)broken\.py.*langchain-core"):
        executor.prepare_tools()


def test_prepared_environment_replaces_cached_omission(package_index, write_file):
    package_index.add_wheel("sample")
    write_file("requirements.txt", "sample\nlate")
    write_file(
        "tools.py", "import sample, importlib.util\ndef has_late(): return bool(importlib.util.find_spec('late'))"
    )
    with Executor() as executor:
        assert not executor.run("has_late")
        package_index.add_wheel("late")
        executor.prepare_tools(["has_late"])
    with Executor() as executor:
        assert executor.run("has_late")


class Deployment:
    """A project and a shared cache that all users can access."""

    def __init__(self, directory):
        self.project = directory / "project"
        self.cache = directory / "opt/cache"
        self.project.mkdir()
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "XDG_"))}
        self.env |= {"HOME": str(directory / "builder"), "NO_PROXY": "127.0.0.1"}

    def run_as_builder(self, *arguments, **env):
        return self._run_command([], arguments, env, umask=0o077)

    def run_as_user(self, *arguments):
        """Run as `nobody` if the tests run as root, and in any case with another `HOME` and `PATH`."""
        prefix = [sys.executable, PROFILE_SCRIPT, "--user", "--"]
        return self._run_command(prefix, arguments, {"HOME": str(self.project.parent / "user"), "PATH": "/usr/bin"})

    def _run_command(self, prefix, arguments, env, umask=-1):
        command = [*prefix, "env", f"TOOLRUN_CACHE_DIR={self.cache}", sys.executable, "-m", "toolrun", *arguments]
        return subprocess.run(
            command, cwd=self.project, env=self.env | env, umask=umask, capture_output=True, text=True
        )


@pytest.fixture
def deployment():
    # Other users cannot enter pytest's directories.
    with tempfile.TemporaryDirectory(prefix="toolrun-test-") as directory:
        os.chmod(directory, 0o755)
        yield Deployment(Path(directory).resolve())


def list_modification_times(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*")}


def test_shared_cache_serves_another_user_offline_and_has_no_credential(deployment, tmp_path):
    index = PackageIndex(tmp_path / "index")
    index.password = PASSWORD
    index_url = index.url.replace("://", f"://user:{PASSWORD}@")
    index.add_wheel("sample", requires=["built"])
    index.add_sdist("built")
    index.add_wheel("direct")
    local_wheel = Path(shutil.copy(index.add_wheel("local"), deployment.project))
    with zipfile.ZipFile(index.directory / "archived.zip", "w") as archive:
        archive.writestr(
            "code/function.py",
            "class AgentSpaceV1Tool:\n    def __init__(self, *args): pass\n    def execute(self, data): return 7\n",
        )
    (deployment.project / "requirements.txt").write_text("sample")
    (deployment.project / "tools.py").write_text(f"import built, direct, local\n{TOOL_SOURCE}")
    options = ["--tools=tools.py", f"--tools={index_url}/archived.zip", f"--with={local_wheel}"]
    options.append(f"--with={index_url}/direct/direct-1.0-py3-none-any.whl?token={PASSWORD}")
    try:
        # A private cache at the same path is replaced.
        assert deployment.run_as_builder("prepare", "text-stats", UV_DEFAULT_INDEX=index_url).returncode == 0
        deployment.cache.parent.chmod(0o755)
        result = deployment.run_as_builder("prepare", "--shared", *options, UV_DEFAULT_INDEX=index_url)
        assert result.returncode == 0, result.stderr
    finally:
        index.close()
    secrets = (PASSWORD.encode(), base64.b64encode(f"user:{PASSWORD}".encode()))
    for path in deployment.cache.rglob("*"):
        assert PASSWORD not in str(path)
        if not path.is_symlink():
            assert stat.S_IMODE(path.stat().st_mode) in (0o644, 0o755), path
            assert path.is_dir() or not any(secret in path.read_bytes() for secret in secrets), path
    assert not Path(deployment.env["HOME"], ".cache").exists()

    os.utime(local_wheel, (0, 0))
    modification_times = list_modification_times(deployment.cache)
    for run_command in (deployment.run_as_user, deployment.run_as_builder):
        result = run_command(*options, "get_version")
        assert (result.stdout, result.stderr) == ('"1.0"\n', "")
    assert deployment.run_as_user(*options, "archived").stdout == "7\n"
    assert json.loads(deployment.run_as_user("cache", "--json").stdout)["shared"]["venvs"] > 0
    assert "is read-only" in deployment.run_as_builder("cache", "prune").stderr
    result = deployment.run_as_user("get_version")
    assert result.returncode == 5
    assert "toolrun prepare --shared" in result.stderr
    assert (
        "shared cache" in deployment.run_as_builder(f"--allow-write={deployment.cache}", "text-stats", "text=a").stderr
    )
    assert list_modification_times(deployment.cache) == modification_times


def test_shared_cache_that_another_user_can_write_is_refused(deployment, monkeypatch):
    assert deployment.run_as_builder("prepare", "--shared").returncode == 0
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(deployment.cache))
    assert check_cache().detail.endswith("shared and read-only")
    [config_path] = (path.resolve() for path in deployment.cache.glob("venvs/*/ready/venv/pyvenv.cfg"))
    for path in (deployment.cache / "shared.json", config_path, *config_path.parents[:6]):
        mode = path.stat().st_mode
        path.chmod(mode | stat.S_IWGRP)
        shared_cache._validate_tree.cache_clear()
        with Executor() as executor, pytest.raises(SetupError, match=f"{path} is writable by other users"):
            executor.run_code("1")
        assert check_cache().status == "failed"
        path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(deployment.cache.parent, 12345, -1)
        result = deployment.run_as_user("text-stats", "text=a")
        assert result.returncode == 5
        assert "is owned by another user" in result.stderr


def test_prepare_shared_leaves_unrelated_directory_unchanged(deployment):
    deployment.cache.mkdir(parents=True)
    (deployment.cache / "notes.txt").touch()
    result = deployment.run_as_builder("prepare", "--shared")
    assert result.returncode == 5
    assert "notes.txt" in result.stderr
    assert os.listdir(deployment.cache) == ["notes.txt"]
