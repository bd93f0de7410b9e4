"""After SIGKILL of a host or a fork server, no process survives, no partial file is used, and the next run succeeds."""

import hashlib
import itertools
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from support.loopback_registry import LoopbackServer
from support.package_index import PackageIndex
from support.package_samples import build_python_package, build_zip
from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun import Executor, Policy, SetupError
from toolrun.permissions.grant_store import read_grants

RUN_TOOL_PROGRAM = "import sys, toolrun; print(toolrun.Executor(*sys.argv[2:]).run(sys.argv[1]))"
ARCHIVE = build_zip(build_python_package())
# Runs the CLI, and kills it before the line event with index `argv[1]` in the function that replaces the grants file.
INTERRUPTED_GRANT_PROGRAM = """
    import itertools, os, runpy, sys

    kill_index, line_counter = int(sys.argv.pop(1)), itertools.count()

    def trace_and_kill(frame, event, argument):
        if frame.f_code.co_name == "_write_store" and "permissions" in frame.f_code.co_filename:
            if event == "line" and next(line_counter) == kill_index:
                os.kill(os.getpid(), 9)
            return trace_and_kill

    sys.settrace(trace_and_kill)
    runpy.run_module("toolrun", run_name="__main__")
"""


@pytest.fixture
def package_index(tmp_path, monkeypatch):
    package_index = PackageIndex(tmp_path / "index")
    monkeypatch.setenv("UV_DEFAULT_INDEX", package_index.url)
    yield package_index
    package_index.close()


@pytest.mark.parametrize(
    "url_fragment", ["", f"#sha256={hashlib.sha256(ARCHIVE).hexdigest()}"], ids=["latest", "pinned"]
)
def test_host_killed_during_download_leaves_no_partial_file(start_host, cache_directory, url_fragment):
    partial_body_sent = threading.Event()

    def send_partial_body(request):
        request.send_reply(200, ARCHIVE[:100], {"Content-Length": len(ARCHIVE)})
        partial_body_sent.set()
        request.server.stopped.wait(30)

    with LoopbackServer() as server:
        server.pages["/echo.zip"], url = send_partial_body, f"{server.url}/echo.zip{url_fragment}"
        first_host = start_host(RUN_TOOL_PROGRAM, "echo", url)
        assert partial_body_sent.wait(30)
        first_host.kill_and_wait_for_descendants()
        assert not [path for path in cache_directory.rglob("*") if path.is_file() and path.stat().st_size]
        server.pages["/echo.zip"] = (200, ARCHIVE)
        assert start_host(RUN_TOOL_PROGRAM, "echo", url).wait_for_stdout() == "{}\n"


def test_waiting_host_rebuilds_after_host_is_killed_during_source_build(start_host, write_file, package_index):
    argv = build_unique_sleep_argv()
    package_index.add_sdist("sample", pre_build_code=f"__import__('subprocess').run({argv})")
    write_file("requirements.txt", "sample")
    write_file("tools.py", "import sample\ndef get_version(): return sample.VERSION")
    first_host = start_host(RUN_TOOL_PROGRAM, "get_version")
    wait_until(lambda: find_processes(argv), timeout=60)
    second_host, [first_build] = start_host(RUN_TOOL_PROGRAM, "get_version"), find_processes(argv)
    first_host.kill_and_wait_for_descendants()
    # The second host starts a new build, which blocks until this test kills its `sleep` process.
    while second_host.poll() is None:
        for sleep_process in set(find_processes(argv)) - {first_build}:
            sleep_process.kill()
        with suppress(subprocess.TimeoutExpired):
            second_host.wait(0.1)
    assert second_host.wait_for_stdout() == "1.0\n"


def test_host_killed_at_any_line_of_grant_write_keeps_existing_grants(start_host, write_file):
    write_file("tools.py", "def get_one(): return 1")

    def run_grant(kill_index, variable):
        return start_host(INTERRUPTED_GRANT_PROGRAM, kill_index, "grant", "get_one", "--allow-env", variable).wait()

    assert run_grant(-1, "OLD") == 0
    for kill_index in itertools.count():
        exit_code = run_grant(kill_index, "NEW")
        stored_targets = [permission.target for grant in read_grants() for permission in grant.permissions]
        if exit_code != -signal.SIGKILL:
            break
        assert stored_targets == ["OLD"]
    assert kill_index > 3 and (exit_code, stored_targets) == (0, ["OLD", "NEW"])


def test_host_killed_during_tool_import_leaves_no_processes(start_host, write_file):
    argv = build_unique_sleep_argv()
    write_file("tools.py", f"import subprocess\nsubprocess.run({argv})\ndef get_one(): return 1")
    first_host = start_host(RUN_TOOL_PROGRAM, "get_one")
    wait_until(lambda: find_processes(argv))
    assert len(first_host.kill_and_wait_for_descendants()) >= 4
    write_file("tools.py", "def get_one(): return 1")
    assert start_host(RUN_TOOL_PROGRAM, "get_one").wait_for_stdout() == "1\n"


def test_calls_survive_repeated_fork_server_kills_during_worker_startup(write_file):
    write_file("tools.py", "import os\nos.urandom(1)\ndef echo(value): return value")

    def call_echo(value):
        try:
            return executor.run("echo", {"value": value})
        except SetupError as error:
            assert "keeps being killed" in str(error)
            return value

    with Executor(policy=Policy(scope="call")) as executor, ThreadPoolExecutor(3) as thread_pool:
        for batch_start in range(0, 48, 6):
            results = thread_pool.map(call_echo, range(batch_start, batch_start + 6))
            assert next(results) == batch_start
            for child in psutil.Process().children():
                # The fork server of another interpreter stays a zombie until it is needed again.
                with suppress(psutil.ZombieProcess):
                    if any(argument.endswith("boot.py") for argument in child.cmdline()):
                        child.kill()
            assert list(results) == list(range(batch_start + 1, batch_start + 6))
        assert executor.run("echo", {"value": 1}) == 1
