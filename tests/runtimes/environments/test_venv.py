"""Caching of venvs across processes."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from support.waiting import wait_until
from toolrun_runtimes.environments import get_host_interpreter, prepare_environment

HOST_PROGRAM = """
import sys
from toolrun_runtimes.launch import SetupOptions
from toolrun_runtimes.environments import RequirementSet, prepare_environment
options = SetupOptions(lambda command: (0, ""), tuple(sys.argv[1:]))
prefix = prepare_environment(RequirementSet(), options)[1].prefix
if "toolrun_runtimes.environments.installer.install" in sys.modules:
    print("installed")
print(prefix)
print(*{"packaging", "filelock", "rich", "subprocess"} & set(sys.modules))
"""


def start_host(*requirements, **options):
    """Start a process that prepares a venv, then prints its prefix and the slow modules that were imported."""
    return subprocess.Popen(
        [sys.executable, "-c", HOST_PROGRAM, *requirements], stdout=subprocess.PIPE, text=True, **options
    )


def test_tool_without_requirements_gets_empty_venv_without_installer(
    package_index, read_requirements, create_setup_options, evaluate_in_venv
):
    # Only the first host starts a process, to probe the interpreter.
    assert [start_host().communicate()[0].splitlines()[1] for _ in range(2)] == ["subprocess", ""]
    interpreter, environment = prepare_environment(read_requirements(""), create_setup_options())
    assert evaluate_in_venv(environment, "sys", "sys.prefix") == environment.prefix
    assert evaluate_in_venv(environment, "importlib.util as util", "util.find_spec('msgspec')") == "None"
    assert interpreter == get_host_interpreter()
    assert not package_index.requests


def test_concurrent_hosts_install_once_and_later_host_imports_no_installer(package_index):
    package_index.add_wheel("sample")
    outputs = [host.communicate()[0].splitlines() for host in [start_host("sample") for _ in range(16)]]
    assert sum("installed" in lines for lines in outputs) == 1
    [prefix] = {lines[-2] for lines in outputs}
    package_index.requests.clear()
    assert start_host("sample").communicate()[0].splitlines() == [prefix, ""]
    assert not package_index.requests


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_installation_is_repeated(package_index, prepare_venv, evaluate_in_venv, signal_number):
    package_index.add_wheel("sample")
    package_index.responses_enabled.clear()
    host = start_host("sample", stderr=subprocess.DEVNULL)
    wait_until(lambda: package_index.requests, 60)
    [uv_process] = [child for child in psutil.Process(host.pid).children() if child.name() == "uv"]
    host.send_signal(signal_number)
    host.communicate()
    wait_until(lambda: not uv_process.is_running(), 60)
    package_index.responses_enabled.set()
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.VERSION") == "1.0"


def test_venv_is_rebuilt_after_cache_is_deleted(package_index, empty_cache, prepare_venv, evaluate_in_venv):
    package_index.add_wheel("sample")
    prepare_venv("sample")
    shutil.rmtree(empty_cache)
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.VERSION") == "1.0"
