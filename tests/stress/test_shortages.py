"""File descriptors or disk space are exhausted, or a directory is deleted.

Each call returns the correct value or an error that names the cause, and the executor recovers afterwards.
"""

import json
import os
import shutil
import subprocess

import pytest

from support.package_samples import build_python_package, build_script_package, build_zip
from toolrun import Executor, Policy, ToolrunError

TOOLS_SOURCE = """
import asyncio, os, time
notes = []

async def append_note(text: str):
    await asyncio.sleep(0.03)
    notes.append(text)
    return notes

def write_home_file():
    with open(os.path.expanduser("~/saved"), "w") as file:
        return file.write("x")

def exhaust_memory():
    allocation = b"x" * 100 * 2**20
    time.sleep(3)
"""
FD_EXHAUSTION_PRELUDE = """
    import asyncio, contextlib, json, os, resource, sys, time, toolrun
    from toolrun.supervisor.fork_server_client import stop_fork_servers

    # This also limits the descriptors in flight, of which other tests can have hundreds.
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    @contextlib.contextmanager
    def limit_free_fds(free_fd_count):
        with contextlib.ExitStack() as stack:
            open_fds = []
            with contextlib.suppress(OSError):
                while True:
                    open_fds.append(os.dup(0))
            for index, fd in enumerate(open_fds):
                os.close(fd) if index < free_fd_count else stack.callback(os.close, fd)
            yield

    def run_or_format_error(executor, *call_arguments):
        try:
            return executor.run(*call_arguments)
        except toolrun.ToolrunError as error:
            return f"{type(error).__name__}: {error}"
"""
# Runs in a new mount namespace. Mounts a restricted tmpfs on the directory, calls both tools, removes the restriction
# and calls them again.
RESTRICTED_DISK_PROGRAM = """
    import contextlib, os, subprocess, sys, toolrun

    directory, mount_option = sys.argv[1:]
    os.makedirs(directory, 0o700, exist_ok=True)
    mount_tmpfs = lambda options: subprocess.check_call(["mount", "-t", "tmpfs", "-o", options, "none", directory])
    mount_tmpfs(f"mode=700,{mount_option}")
    with toolrun.Executor("tools.py") as file_executor, toolrun.Executor("echo.zip") as package_executor:
        for _ in range(2):
            for executor, name in ((file_executor, "write_home_file"), (package_executor, "echo")):
                try:
                    print(executor.run(name))
                except toolrun.ToolrunError as error:
                    print(repr(error))
            mount_tmpfs("remount,rw,size=64m,nr_inodes=10000")
"""
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(autouse=True)
def tool_file(write_file):
    return write_file("tools.py", TOOLS_SOURCE)


@pytest.mark.parametrize("network", [False, ["127.0.0.1:9"]], ids=["offline", "host-name-grant"])
def test_executor_recovers_from_fd_exhaustion_at_each_point_of_worker_startup(start_host, network):
    program = f"""{FD_EXHAUSTION_PRELUDE}
    for free_fd_count in range(-1, 26):
        with toolrun.Executor(policy=toolrun.Policy(network={network})) as executor:
            with limit_free_fds(128 if free_fd_count < 0 else free_fd_count):
                first_result = run_or_format_error(executor, "append_note", {{"text": "a"}})
            second_result = run_or_format_error(executor, "append_note", {{"text": "b"}})
        stop_fork_servers()
        time.sleep(0.02)
        print(json.dumps([first_result, second_result, len(os.listdir("/proc/self/fd"))]))
    """
    rounds = [json.loads(line) for line in start_host(program).wait_for_stdout().splitlines()]
    for first_result, second_result, _ in rounds:
        assert second_result == (["a", "b"] if first_result == ["a"] else ["b"]), first_result
        assert first_result == ["a"] or "too many open files" in first_result.lower()
    assert rounds[1][0] != ["a"] and rounds[-1] == rounds[0]


def test_running_worker_keeps_state_and_limits_during_fd_exhaustion(start_host):
    program = f"""{FD_EXHAUSTION_PRELUDE}
    with toolrun.Executor(policy=toolrun.Policy(memory="64MiB")) as executor:
        executor.add("append_note"), executor.add("exhaust_memory")
        with limit_free_fds(0):
            print(run_or_format_error(executor, "append_note", {{"text": "a"}}))
            print(run_or_format_error(executor, "exhaust_memory"))
    """
    note_output, memory_output = start_host(program).wait_for_stdout().splitlines()
    assert note_output == "['a']" and "memory limit" in memory_output


@pytest.mark.parametrize("variable", ["TOOLRUN_CACHE_DIR", "XDG_DATA_HOME"])
@pytest.mark.parametrize(
    ("mount_option", "expected_cause"),
    [("ro", "Read-only file system"), ("nr_inodes=2", "No space left"), ("size=8k", "No space left")],
)
def test_error_names_full_or_read_only_directory_and_executor_recovers(
    start_host, project, variable, mount_option, expected_cause
):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (project / "echo.zip").write_bytes(build_zip(build_python_package()))
    directory = os.environ[variable]
    host = start_host(RESTRICTED_DISK_PROGRAM, directory, mount_option, command_prefix=UNSHARE_COMMAND)
    lines = host.wait_for_stdout().splitlines()
    for line, expected in zip(lines[:2], ["1", "{}"], strict=True):
        mentions_directory = directory in line or "the cache" in line
        assert line == expected or (line.startswith("SetupError") and expected_cause in line and mentions_directory)
    assert lines[2:] == ["1", "{}"]


@pytest.mark.parametrize("variable", ["TOOLRUN_CACHE_DIR", "XDG_DATA_HOME"])
def test_directory_deleted_under_running_workers_is_recreated_without_state_loss(project, variable):
    (project / "echo.zip").write_bytes(build_zip(build_python_package()))
    (project / "script.zip").write_bytes(build_zip(build_script_package()))
    names = ["write_home_file", "echo", "script"]
    with Executor(["tools.py", "echo.zip", "script.zip"], policy=Policy(scope="tool")) as executor:
        expected_values = [executor.run(name) for name in names]
        executor.run("append_note", {"text": "a"})
        shutil.rmtree(os.environ[variable])
        for name, expected in zip(names, expected_values, strict=True):
            try:
                assert executor.run(name) == expected
            except ToolrunError as error:
                assert os.environ[variable] in str(error)
            executor.remove(name)
            assert executor.run(name) == expected
        assert executor.run("append_note", {"text": "b"}) == ["a", "b"]


def test_sixteen_hosts_concurrently_unpack_package_and_create_and_remove_its_home(start_host, project):
    (project / "echo.zip").write_bytes(build_zip(build_python_package()))
    program = """
        import sys, toolrun
        with toolrun.Executor("echo.zip") as executor:
            for _ in range(3):
                assert executor.run("echo", {"n": sys.argv[1]}) == {"n": sys.argv[1]}
                executor.remove("echo")
    """
    hosts = [start_host(program, index) for index in range(16)]
    assert [host.wait_for_stdout() for host in hosts] == [""] * 16
