"""A workspace on a git repository, with the programs that a coding agent runs."""

import shutil
import subprocess
from contextlib import closing

import pytest
import uv

from support.package_index import PackageIndex
from toolrun import Policy


def run_checked(workspace, command):
    result = workspace.run_command(command, text=True)
    assert (result.exit_code, result.denied) == (0, ()), result.stderr
    return result.stdout


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_agent_tests_and_commits_change(executor, project, write_file):
    directory = write_file("repository/test_sample.py", "def test_sample(tmp_path): pass").parent
    subprocess.run(["git", "init", "-q", directory], check=True)
    policy = Policy(write=directory / ".git", timeout=120)
    with executor.create_workspace(directory=directory, policy=policy) as workspace:
        assert run_checked(workspace, "git status --short") == "?? test_sample.py\n"
        assert "1 passed" in run_checked(workspace, "python -m pytest -q --disable-plugin-autoload")
        run_checked(workspace, "git add *.py && git -c user.name=A -c user.email=a@example.com commit -m Subject")
    assert subprocess.check_output(["git", "-C", directory, "log", "--format=%s"]) == b"Subject\n"


def test_uv_installs_into_venv_of_directory(executor, project, tmp_path):
    with closing(PackageIndex(tmp_path / "index")) as index:
        index.add_wheel("sample", entry_points="[console_scripts]\nsample = sample:main")
        policy = Policy(network=[index.url.removeprefix("http://")], env={"UV_DEFAULT_INDEX": index.url})
        with executor.create_workspace(policy=policy) as workspace:
            command = f"python -m venv --without-pip .venv && {uv.find_uv_bin()} pip install sample"
            run_checked(workspace, command)
            assert run_checked(workspace, "source .venv/bin/activate && sample") == "1.0\n"
