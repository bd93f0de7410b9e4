"""The state, the interruption and the lifetime of a workspace."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from run_with_kernel_profile import build_command_prefix
from support.waiting import wait_until
from toolrun import Executor, InvalidPolicy, LimitExceeded, Policy, ToolError, ToolrunError, WorkerCrashed
from toolrun.supervisor import monitor_client
from toolrun.supervisor.platform_support import platform_capabilities
from toolrun_worker.sandbox import landlock

GET_DIRECTORY = "import os; os.getcwd()"
SIGNAL_AND_SLEEP = "import time; open('started', 'w').close(); time.sleep(60)"


def get_prestarted_sandbox(executor):
    wait_until(lambda: executor._sandbox_provider._prestarted, timeout=60)
    return executor._sandbox_provider._prestarted[1]


def test_variables_imports_and_files_last_and_are_private(executor, workspace):
    workspace.run_code(
        "import os; count = start; open('a', 'w').close(); os.mkdir(os.environ['HOME'] + '/b')", {"start": 1}
    )
    with pytest.raises(ToolError, match="ZeroDivisionError"):
        workspace.run_code("count += 1; 1 / 0")
    assert workspace.run_code("count, os.listdir(), os.listdir(os.environ['HOME'])").value == [2, ["a"], ["b"]]
    directory = workspace.run_code(GET_DIRECTORY).value
    with executor.create_workspace() as other_workspace:
        source = "import os; 'count' in globals(), os.listdir(), os.listdir(os.environ['HOME'])"
        assert other_workspace.run_code(source).value == [False, [], []]
        with pytest.raises(ToolError, match="PermissionError"):
            other_workspace.run_code("open(path)", {"path": f"{directory}/a"})


def test_traceback_shows_lines_of_earlier_call(workspace):
    workspace.run_code("def fail():\n    raise ValueError('first call')")
    workspace.run_code("1")
    with pytest.raises(ToolError) as error:
        workspace.run_code("fail()  # last call")
    assert "raise ValueError('first call')" in error.value.traceback and "# last call" in error.value.traceback


def test_tmp_is_private_and_grant_below_it_stays_read_only(executor, write_file):
    granted_file = write_file("granted/file", "text")
    path = f"/tmp/toolrun-canary-{os.urandom(8).hex()}"
    with executor.create_workspace(policy=Policy(read="granted/file")) as workspace:
        workspace.run_code("import os", {"path": path, "granted": str(granted_file)})
        if platform_capabilities.namespace_error:
            pytest.skip("user namespaces are unavailable")
        with pytest.raises(ToolError, match="FileNotFoundError"):
            workspace.run_code("open(path)")
        workspace.run_code("open(path, 'w').close(); os.chmod(path, 0o600)")
        for source in ("open(granted, 'w')", "os.chmod(granted, 0o600)"):
            with pytest.raises(ToolError, match="PermissionError"):
                workspace.run_code(source)
        workspace.restart_interpreter()
        assert workspace.run_code(f"open({path!r}).read(), open({str(granted_file)!r}).read()").value == ["", "text"]
    assert not os.path.exists(path)


def test_tmp_is_private_with_directory_grants_below_it(executor):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        os.mkdir(directory := f"{parent}/repository")
        with executor.create_workspace(directory=directory, policy=Policy(read=parent)) as workspace:
            workspace.run_code("import os; open('script', 'w').close(); os.chmod('script', 0o700)")
            if platform_capabilities.namespace_error:
                pytest.skip("user namespaces are unavailable")
            for _ in range(2):
                source = "import os; open(parent + '.private', 'w').close(); os.listdir(parent + '/repository')"
                assert workspace.run_code(source, {"parent": parent}).value == ["script"]
                with pytest.raises(ToolError, match="PermissionError") as error_info:
                    workspace.run_code("open(os.path.realpath(parent) + '/new', 'w')")
                assert [denial.target for denial in error_info.value.denied] == [f"{parent}/new"]
                workspace.restart_interpreter()
        assert not os.path.exists(f"{parent}.private")


@pytest.mark.parametrize("granted_name", ["", "fifo"])
def test_fifo_in_read_grant_below_tmp_is_not_writable(executor, granted_name):
    if landlock.get_abi_version() < landlock.ABI_REFER:
        pytest.skip("Landlock is unavailable")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.mkfifo(fifo_path := f"{directory}/fifo")
        with executor.create_workspace(policy=Policy(read=f"{directory}/{granted_name}")) as workspace:
            workspace.run_code("import os; os.open(path, os.O_RDONLY | os.O_NONBLOCK)", {"path": fifo_path})
            with pytest.raises(ToolError, match="PermissionError"):
                workspace.run_code("os.open(path, os.O_WRONLY | os.O_NONBLOCK)")


def test_directory_through_untrusted_symlink_needs_grant_of_resolved_path(executor, project, write_file):
    canary_directory = write_file("private/canary", "text").parent
    (project / "output").symlink_to(canary_directory)
    with pytest.raises(InvalidPolicy, match="through a symlink"):
        executor.create_workspace(directory="output", files={"canary": b""})
    with executor.create_workspace(directory="output", policy=Policy(write=canary_directory)) as workspace:
        assert workspace.run_code("open('canary').read()").value == "text"


def test_timeout_interrupts_code_and_keeps_variables(workspace):
    workspace.run_code(
        "import asyncio, os, subprocess, time; job = subprocess.Popen(['sleep', '60']); time.sleep(0.02)"
    )
    workspace.run_code("async def spin():\n    while True: pass\nawait asyncio.sleep(0)")
    for source in (
        "time.sleep(60)",
        "while True: pass",
        "await asyncio.sleep(60)",
        "await asyncio.gather(asyncio.sleep(60), spin())",
        "asyncio.run(asyncio.sleep(60))",
        "os.system('sleep 60')",
        "try: time.sleep(60)\nexcept BaseException: pass",
    ):
        with pytest.raises(LimitExceeded, match="variables were kept") as error:
            workspace.run_code(source, timeout=0.1)
        assert (error.value.limit, error.value.state_lost) == ("timeout", False)
        assert workspace.run_code("await asyncio.sleep(0); job.poll()").value is None


@pytest.mark.parametrize(
    ("source", "timeout", "error_type"),
    [
        ("import time\nwhile True:\n    try: time.sleep(60)\n    except BaseException: pass", 0.5, LimitExceeded),
        ("data = b'x' * 2**29", None, LimitExceeded),
        ("import os; os._exit(3)", None, WorkerCrashed),
    ],
)
def test_restart_keeps_files_and_is_reported(workspace, source, timeout, error_type):
    workspace.run_code("count = 1; open('kept', 'w').close()")
    with pytest.raises(error_type, match=r"interpreter restarts.*files were kept") as error:
        workspace.run_code(source, timeout=timeout)
    assert error.value.state_lost
    assert workspace.run_code("import os; 'count' in globals(), os.listdir()").value == [False, ["kept"]]


def test_cancellation_interrupts_code_and_keeps_variables(workspace):
    async def cancel_call(waits_for_start):
        task = asyncio.create_task(workspace.arun_code(SIGNAL_AND_SLEEP))
        await asyncio.sleep(0)
        if waits_for_start:
            await asyncio.to_thread(wait_until, workspace.list_files)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await workspace.arun_code("count")).value == 1

    workspace.run_code("count = 1")
    asyncio.run(cancel_call(waits_for_start=True))
    asyncio.run(cancel_call(waits_for_start=False))


def test_keyboard_interrupt_keeps_variables(workspace):
    def interrupt_main_thread():
        wait_until(workspace.list_files)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    workspace.run_code("count = 1")
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt_main_thread).start()
        with pytest.raises(KeyboardInterrupt):
            workspace.run_code(SIGNAL_AND_SLEEP)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert workspace.run_code("count").value == 1


def test_directory_counts_toward_disk_limit_after_restart(workspace):
    source = "import time\nwith open(name, 'wb') as file: file.write(bytes(5 * 2**20))\ntime.sleep(delay)"
    workspace.run_code(source, {"name": "a", "delay": 0})
    workspace.restart_interpreter()
    with pytest.raises(LimitExceeded) as error:
        workspace.run_code(source, {"name": "b", "delay": 60})
    assert error.value.limit == "disk"
    workspace.run_code("import os; os.remove('b')")


def test_workspace_far_over_disk_limit_recovers_when_file_is_emptied(workspace, monkeypatch):
    monkeypatch.setattr(monitor_client, "_MIN_HOME_TOLERANCE_BYTES", 0)
    directory = Path(workspace.run_code(f"open('report', 'w').write('text'); {GET_DIRECTORY}").value)
    workspace.restart_interpreter()
    for name in "ab":
        (directory / name).write_bytes(bytes(11 * 2**20))
    for name in "ab":
        with pytest.raises(LimitExceeded, match=r"cannot restart: the workspace holds .* `write_file"):
            workspace.run_code("1")
        assert (workspace.list_files(), workspace.read_file("report")) == (["a", "b", "report"], b"text")
        workspace.write_file(name, b"")
    assert workspace.run_code("open('report').read()").value == "text"


def test_unreadable_directory_does_not_prevent_restart(workspace):
    with pytest.raises((WorkerCrashed, LimitExceeded)):
        workspace.run_code("import os; os.mkdir('locked', 0); os._exit(1)")
    assert workspace.run_code("import os; os.listdir('locked')").value == []


def test_workspace_is_not_evicted_but_prestarted_sandbox_is(create_executor):
    executor = create_executor("def one(): return 1", {"max_workers": 2})
    with executor.create_workspace() as workspace:
        workspace.run_code("count = 1")
        get_prestarted_sandbox(executor)
        with executor.create_workspace(policy=Policy(timeout=20)) as other_workspace:
            other_workspace.run_code("count = 2")
            with pytest.raises(LimitExceeded, match="max_workers"):
                executor.run("one")
        workspace._sandbox.pool.evict_idle_workers(float("inf"))
        assert workspace.run_code("count").value == 1


def test_prestarted_sandbox_is_used_once_and_not_with_outdated_variable(executor, monkeypatch):
    policy, source = Policy(env=["COLOR"]), "import os; os.environ['COLOR']"
    monkeypatch.setenv("COLOR", "red")
    with executor.create_workspace(policy=policy) as workspace:
        workspace.run_code(source)
    prestarted = get_prestarted_sandbox(executor)
    with executor.create_workspace(policy=policy) as workspace:
        assert workspace._sandbox is prestarted and workspace.run_code(source).value == "red"
    assert get_prestarted_sandbox(executor) is not prestarted
    monkeypatch.setenv("COLOR", "blue")
    with executor.create_workspace(policy=policy) as workspace:
        assert workspace.run_code(source).value == "blue"


@pytest.mark.parametrize("is_async", [False, True])
def test_call_that_close_ends_does_not_report_kept_files(executor, is_async):
    workspace = executor.create_workspace(functions={"close": lambda: workspace.close()})
    with pytest.raises(WorkerCrashed, match=r"^The workspace was closed while its code was running\.$"):
        asyncio.run(workspace.arun_code("close()")) if is_async else workspace.run_code("close()")


def test_close_deletes_directories(project):
    with Executor([]) as executor:
        workspace, unclosed = executor.create_workspace(), executor.create_workspace()
        directory = Path(workspace.run_code("import os; os.mkdir('locked', 0o500); os.getcwd()").value)
        workspace.close()
        assert not directory.parent.exists()
        with pytest.raises(ToolrunError, match="workspace is closed"):
            workspace.run_code("1")
        unclosed.run_code("1")
    assert not directory.parents[1].exists()
    with pytest.raises(ToolrunError, match="executor is closed"):
        unclosed.list_files()


@pytest.mark.parametrize("profile", [(), ("no-namespaces",), ("no-landlock",)], ids=str)
def test_killed_host_leaves_no_files(project, profile):
    script = """if True:
        import os, toolrun
        workspace = toolrun.Executor([]).create_workspace(files={"a": b"text"})
        workspace.run_code("import os, time")
        try:
            workspace.run_code("time.sleep(60)", timeout=0.1)
        except toolrun.LimitExceeded:
            print(workspace.run_code("open('a').read(), os.getcwd()").value[1], flush=True)
        os.kill(os.getpid(), 9)
    """
    argv = [*build_command_prefix(*profile), sys.executable, "-c", script]
    process = subprocess.run(argv, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(project)})
    assert process.stdout.startswith(str(project)), process.stderr
    wait_until(lambda: not os.listdir(project), timeout=60)


@pytest.mark.parametrize("options", [{"directory": "missing"}, {"directory": 1}, {"policy": {}}])
def test_invalid_argument_is_rejected(executor, options):
    with pytest.raises(InvalidPolicy, match=f"`{next(iter(options))}` must be"):
        executor.create_workspace(**options)


def test_close_cancels_pending_tasks_and_runs_their_finally_blocks(executor, tmp_path, caplog):
    source = """
import asyncio
async def save_at_exit():
    try:
        await asyncio.sleep(60)
    finally:
        open("saved", "w").close()
task = asyncio.create_task(save_at_exit())
await asyncio.sleep(0)
"""
    (directory := tmp_path / "directory").mkdir()
    with executor.create_workspace(directory=directory) as workspace:
        workspace.run_code(source)
    assert ((directory / "saved").exists(), caplog.text) == (True, "")
