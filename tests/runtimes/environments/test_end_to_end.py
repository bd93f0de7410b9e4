"""Tools with requirements, run through `Executor` and the CLI."""

import json
import os
import pty
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from support.waiting import wait_until
from toolrun import Executor, Policy, SetupError, ToolError
from toolrun_runtimes import build_cache

CLI_COMMAND = [sys.executable, "-m", "toolrun"]


@pytest.fixture
def write_tool(write_file):
    """`write_tool(name, body, *requirements)` writes `tools/NAME.py` with a PEP 723 block and one function."""

    def write_tool_file(name, body, *requirements, python=">=3.10"):
        block = f"# /// script\n# dependencies = {list(requirements)}\n# requires-python = '{python}'\n# ///\n"
        return write_file(f"tools/{name}.py", f"{block}import os, subprocess, sys\ndef {name}():\n    {body}\n")

    return write_tool_file


def run_cli(*arguments):
    return json.loads(subprocess.check_output([*CLI_COMMAND, *arguments]))


def test_tools_with_conflicting_pins_run_in_one_executor(package_index, write_tool):
    for name, version in (("old", "1.0"), ("new", "2.0")):
        package_index.add_wheel("sample", version)
        write_tool(name, "import sample; return sample.VERSION", f"sample=={version}")
    with Executor() as executor:
        assert [executor.run(name) for name in ("old", "new", "old")] == ["1.0", "2.0", "1.0"]


def test_tool_can_pin_different_msgspec_version(write_tool):
    write_tool(
        "get_msgspec_version",
        "import msgspec; return msgspec.__version__, msgspec.json.decode(b'[1]')",
        "msgspec==0.19.0",
    )
    with Executor() as executor:
        assert executor.run("get_msgspec_version") == ["0.19.0", [1]]


def test_tool_can_require_other_python_version(write_tool, other_python_version):
    body = "import six, ssl, sqlite3; return '%d.%d' % sys.version_info[:2]"
    write_tool("pinned_python", body, "six", python=f"=={other_python_version}.*")
    write_tool("any_python", body, "six")
    assert run_cli("pinned_python") == run_cli("--python", other_python_version, "any_python") == other_python_version


def test_subprocesses_and_console_scripts_use_venv(package_index, write_tool):
    package_index.add_wheel("sample", entry_points="[console_scripts]\nsample = sample:main")
    commands = [["sample"], ["python", "-c", "import sample; sample.main()"]]
    write_tool("run_commands", f"return [subprocess.check_output(command) for command in {commands}]", "sample")
    with Executor() as executor:
        assert executor.run("run_commands") == [b"1.0\n", b"1.0\n"]


def test_with_option_installs_sdist_only_package(package_index, write_tool):
    package_index.add_sdist("sample")
    write_tool("get_version", "import sample; return sample.VERSION")
    assert run_cli("--with", "sample", "get_version") == "1.0"


@pytest.mark.parametrize("symlinks", [True, False])
def test_existing_venv_is_read_only(package_index, write_tool, project, symlinks):
    venv.create("env", symlinks=symlinks)
    [site_packages] = project.glob("env/lib/*/site-packages")
    (site_packages / "local.py").write_text("VALUE = 7")
    write_tool(
        "read_venv",
        "return subprocess.check_output([sys.executable, '-c', 'import local']) or __import__('local').VALUE",
        "absent",
    )
    write_tool("write_venv", "import local; open(local.__file__, 'w')")
    assert run_cli("--venv", "env", "read_venv") == 7
    with Executor(venv="env") as executor, pytest.raises(ToolError, match=r"Read-only|Permission"):
        executor.run("write_venv")
    assert os.listdir(site_packages) == ["local.py"] and (site_packages / "local.py").read_text() == "VALUE = 7"


def test_host_packages_and_pythonpath_are_not_importable(write_tool, write_file, project, monkeypatch):
    write_file("extra_path/leaked.py", "")
    monkeypatch.setenv("PYTHONPATH", str(project / "extra_path"))
    module_names = ["leaked", "pytest", "pip", "toolrun", "json"]
    write_tool("find_modules", f"from importlib.util import find_spec; return list(filter(find_spec, {module_names}))")
    assert run_cli("find_modules") == run_cli("--no-isolate", "--tools", "tools", "find_modules") == ["json"]


@pytest.mark.parametrize(
    "statement",
    [
        "open(sample.__file__, 'a').write('VERSION = 0')",
        "os.link(sample.__file__, link := os.environ['TMPDIR'] + '/link'); open(link, 'a').write('VERSION = 0')",
        "os.truncate(sample.__file__, 0)",
    ],
    ids=["append", "link", "truncate"],
)
def test_tool_cannot_modify_its_venv_or_files_shared_with_other_venvs(
    package_index, empty_cache, write_tool, statement
):
    package_index.add_wheel("sample")
    package_index.add_wheel("leaf")
    write_tool("modify_venv", f"import sample; {statement}", "sample")
    write_tool("get_version", "import sample; return sample.VERSION", "sample", "leaf")
    with Executor() as executor:
        with pytest.raises(ToolError, match=r"Read-only|Permission|cross-device"):
            executor.run("modify_venv")
        assert executor.run("get_version") == "1.0"
    assert len({path.read_text() for path in empty_cache.rglob("sample.py")}) == 1


def test_denied_or_unsatisfiable_requirement_fails_only_its_tool(package_index, write_tool):
    write_tool("denied", "pass", "sample")
    write_tool("missing", "pass", "sample")
    write_tool("no_requirements", "return 1")
    with Executor(policies={"denied": Policy(install=False)}) as executor:
        with pytest.raises(SetupError, match=r"denied.py, line 2 requires sample"):
            executor.run("denied")
        with pytest.raises(SetupError, match="sample was not found"):
            executor.run("missing")
        assert executor.run("no_requirements") == 1


def test_progress_is_shown_only_on_terminal(package_index, write_tool, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("sample", "leaf"):
        package_index.add_wheel(name)
        write_tool(f"uses_{name}", "return 1", name)
    assert subprocess.run([*CLI_COMMAND, "uses_leaf"], capture_output=True, check=True).stderr == b""
    master_fd, slave_fd = pty.openpty()
    with subprocess.Popen([*CLI_COMMAND, "uses_sample"], stdout=subprocess.PIPE, stderr=slave_fd) as process:
        os.close(slave_fd)
        terminal_output = b""
        with open(master_fd, "rb", buffering=0) as file, suppress(OSError):
            while chunk := file.read(4096):
                terminal_output += chunk
        assert process.stdout.read() == b"1\n"
    assert b"Installing sample" in terminal_output


def test_close_ends_only_its_own_installation(package_index, write_tool, monkeypatch):
    package_index.add_wheel("sample")
    package_index.responses_enabled.clear()
    write_tool("get_version", "import sample; return sample.VERSION", "sample")
    lock_results = []
    try_lock = build_cache._try_lock

    def record_lock_result(fd, lock_mode):
        lock_results.append(is_locked := try_lock(fd, lock_mode))
        return is_locked

    monkeypatch.setattr(build_cache, "_try_lock", record_lock_result)
    installing_executor, waiting_executor = (Executor(policy=Policy(setup_timeout=40)) for _ in range(2))
    with ThreadPoolExecutor() as threads, installing_executor, waiting_executor:
        installing_call = threads.submit(installing_executor.run, "get_version")
        wait_until(lambda: package_index.requests, timeout=30)
        (uv_process,) = (child for child in psutil.Process().children() if child.name() == "uv")
        waiting_call = threads.submit(waiting_executor.run, "get_version")
        wait_until(lambda: False in lock_results)

        waiting_executor.close()
        with pytest.raises(SetupError, match="closed during the installation"):
            waiting_call.result(timeout=10)
        assert uv_process.is_running()

        installing_executor.close()
        assert not uv_process.is_running()
        with pytest.raises(SetupError, match="closed during the installation"):
            installing_call.result(timeout=10)

    package_index.responses_enabled.set()
    with Executor() as executor:
        assert executor.run("get_version") == "1.0"
