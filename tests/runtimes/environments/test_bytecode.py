"""The bytecode of a cached venv, which is compiled for the modules that its tools import."""

import importlib.util
import marshal
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from toolrun import Executor, Policy
from toolrun.execution.bytecode import compile_venv
from toolrun_runtimes.environments import prepare_environment

TOOLS_SOURCE = """
import importlib.util, subprocess, sys, threading
import sample

def import_in_thread(name: str) -> None:
    thread = threading.Thread(target=importlib.import_module, args=[name])
    thread.start()
    thread.join()

def run_module(name: str) -> int:
    return subprocess.run([sys.executable, "-m", name]).returncode

def send_requests(paths: list[str]) -> None:
    request_type = sys.modules["toolrun_worker.protocol.messages"].BytecodeRequest
    connection = next(
        cell.cell_contents._connection
        for cell in importlib.machinery.SourceFileLoader.source_to_code.__closure__
        if hasattr(cell.cell_contents, "_connection")
    )
    for path in paths:
        connection.send_response(request_type(path))

def write_bytecode() -> str:
    try:
        open(importlib.util.cache_from_source(sample.__file__), "wb")
    except OSError:
        return "denied"
    return "written"
"""


@pytest.fixture
def list_compiled_modules(package_index, write_file):
    """Write a project that requires `sample`. Return a function that lists the modules that have bytecode."""
    files = {"lazy.py": "VALUE = 1", "unused.py": "VALUE = 2", "broken.py": "print 'old'", "unused.txt": "VALUE = 3"}
    package_index.add_wheel("sample", files=files)
    write_file("requirements.txt", "sample")
    write_file("tools.py", TOOLS_SOURCE)
    return lambda: sorted(path.name.partition(".")[0] for path in find_bytecode_files())


def find_bytecode_files():
    return Path(os.environ["TOOLRUN_CACHE_DIR"]).glob("venvs/**/*.pyc")


def test_short_command_ends_with_bytecode_of_imported_modules(list_compiled_modules):
    subprocess.run([sys.executable, "-m", "toolrun", "import_in_thread", "name=lazy"], check=True)
    assert list_compiled_modules() == ["lazy", "sample"]
    python_path = next(find_bytecode_files()).parents[4] / "bin/python"
    import_log = subprocess.run([python_path, "-IBvc", "import sample"], capture_output=True, text=True).stderr
    assert any("code object from" in line and "__pycache__/sample." in line for line in import_log.splitlines())


@pytest.mark.parametrize("scope", ["file", "call"])
def test_close_waits_for_bytecode_and_leaves_no_compiler(list_compiled_modules, scope):
    with Executor("tools.py", policy=Policy(scope=scope)) as executor:
        executor.run("import_in_thread", {"name": "lazy"})
    assert list_compiled_modules() == ["lazy", "sample"]
    for child in psutil.Process().children(recursive=True):
        assert "site-packages" not in read_working_directory(child)
    for thread in threading.enumerate():
        if thread.name == "toolrun-background":
            thread.join()


def read_working_directory(process):
    try:
        return process.cwd()
    except psutil.Error:
        return ""


def test_subprocess_of_venv_causes_whole_venv_to_be_compiled(list_compiled_modules):
    with Executor("tools.py") as executor:
        assert executor.run("run_module", {"name": "lazy"}) == 0
    assert list_compiled_modules() == ["lazy", "sample", "unused"]


def test_tool_can_only_select_which_sources_of_its_venv_are_compiled(list_compiled_modules, write_file):
    outside_path = write_file("outside.py", "VALUE = 4")
    paths = ["unused.txt", str(outside_path), "../" * 20 + str(outside_path), "absent.py", "a\0.py", "broken.py", "."]
    with Executor("tools.py") as executor:
        assert executor.run("write_bytecode") == "denied"
        executor.run("send_requests", {"paths": [*paths, "lazy.py"]})
    assert list_compiled_modules() == ["lazy", "sample"]
    assert not os.path.exists(importlib.util.cache_from_source(outside_path))
    [bytecode_path] = [path for path in find_bytecode_files() if path.name.startswith("lazy.")]
    assert marshal.loads(bytecode_path.read_bytes()[16:]) == compile("VALUE = 1", "", "exec")


def test_compile_venv_compiles_every_valid_module(list_compiled_modules, read_requirements, create_setup_options):
    interpreter, venv = prepare_environment(read_requirements("sample"), create_setup_options())
    assert list_compiled_modules() == []
    compile_venv(interpreter, venv, Policy())
    assert list_compiled_modules() == ["lazy", "sample", "unused"]
