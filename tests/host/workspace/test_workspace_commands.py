"""`Workspace.run_command`, `arun_command` and `run_shell`."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.waiting import wait_until
from toolrun import (
    CallRefused,
    CommandResult,
    Executor,
    InvalidArguments,
    LimitExceeded,
    Policy,
    SetupError,
    WorkerCrashed,
)
from toolrun.supervisor import command_channel
from toolrun.supervisor.platform_support import platform_capabilities

# The job answers each line of `requests` in `responses`, and also writes it to the stdout of its command.
START_JOB = (
    "mkfifo requests responses; {} sh -c 'while read line < requests; do echo $line; echo $line > responses; done' &"
)
CALL_JOB = "echo ping > requests; cat responses"


def wait_for_file(workspace, path):
    wait_until(lambda: path in workspace.list_files())


def has_command_thread():
    return any(thread.name == "toolrun-command" for thread in threading.enumerate())


def is_running(workspace, pid_path):
    return workspace.run_command(f"kill -0 $(cat {pid_path})").exit_code == 0


def test_string_runs_in_shell_and_sequence_does_not(workspace):
    assert workspace.run_command("cat; echo error >&2; exit 3", stdin=b"\xff") == CommandResult(3, b"\xff", b"error\n")
    assert workspace.run_command(["echo", "$HOME;"], text=True) == CommandResult(0, "$HOME;\n", "")
    assert workspace.run_command("cat; kill -TERM $$").exit_code == -signal.SIGTERM
    assert workspace.run_command(["cat"], stdin=bytes(900_000)).stdout == bytes(900_000)
    assert workspace.run_command(["true"], stdin=bytes(900_000)).exit_code == 0
    assert workspace.run_command("no-such-program").exit_code == 127
    assert workspace.run_command("-x").exit_code == 127
    with pytest.raises(SetupError, match="'no-such-program' cannot be run"):
        workspace.run_command(["no-such-program"])
    for command in ("a\0b", [], None, "#" * 200_000):
        with pytest.raises(InvalidArguments):
            workspace.run_command(command)


def test_commands_and_code_share_directories_and_interpreter(workspace):
    workspace.run_command("echo 1 > file; echo 2 > ~/file; echo 3 > $TMPDIR/file")
    source = "import os; [open(os.path.expandvars(path + '/file')).read() for path in ('.', '$HOME', '$TMPDIR')]"
    assert workspace.run_code(source).value == ["1\n", "2\n", "3\n"]
    if not platform_capabilities.namespace_error:
        workspace.run_code("open('/tmp/file', 'w').write('4'); os.chdir('/tmp')")
        assert workspace.run_command("cat /tmp/file file").stdout == b"41\n"
    for name in ("python", "python3"):
        assert (
            workspace.run_command(f"{name} -c 'import sys; print(sys.prefix)'", text=True).stdout
            == f"{os.path.abspath(sys.prefix)}\n"
        )


@pytest.mark.parametrize("launcher", ["", "nohup", "setsid"])
def test_timeout_kills_only_its_command(workspace, launcher):
    workspace.run_code("total = 42")
    workspace.run_command(START_JOB.format(launcher))
    with pytest.raises(LimitExceeded) as error_info:
        workspace.run_command("timeout 60 sleep 60 & echo $! > pid; echo started; wait", timeout=0.5)
    assert (error_info.value.limit, error_info.value.state_lost) == ("timeout", False)
    if error_info.value.stdout:
        wait_until(lambda: not is_running(workspace, "pid"))
    with pytest.raises(LimitExceeded):
        workspace.run_code("while True: pass", timeout=0.05)
    assert [workspace.run_command(CALL_JOB).stdout for _ in range(2)] == [b"ping\n"] * 2
    assert workspace.run_code("total").value == 42


def test_output_limit_kills_only_its_command(workspace):
    workspace.run_code("total = 42")
    with pytest.raises(LimitExceeded) as error_info:
        workspace.run_command("head -c 3000000 /dev/zero; sleep 60")
    assert error_info.value.limit == "output"
    assert workspace.run_code("total").value == 42


def test_cancellation_kills_only_its_command(workspace):
    async def cancel_command():
        await workspace.arun_command(START_JOB.format(""))
        task = asyncio.create_task(workspace.arun_command("sleep 60 & echo $! > new; mv new pid; wait"))
        await asyncio.to_thread(wait_for_file, workspace, "pid")
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_command())
    wait_until(lambda: not is_running(workspace, "pid"))
    assert workspace.run_command(CALL_JOB).stdout == b"ping\n"


def test_commands_overlap_with_each_other_and_with_code(workspace):
    async def run_calls():
        return await asyncio.gather(
            workspace.arun_code("import os, time\nwhile not os.path.exists('second'): time.sleep(0.01)"),
            workspace.arun_code("open('second').read()"),
            workspace.arun_command("until [ -e first ]; do sleep 0.01; done; echo done > new; mv new second"),
            workspace.arun_command("touch first"),
        )

    assert asyncio.run(run_calls())[1].value == "done\n"


def test_blocked_event_loop_neither_stalls_command_nor_suspends_its_timeout(workspace):
    async def run_while_blocked(command, timeout, is_finished):
        task = asyncio.create_task(workspace.arun_command(command, timeout=timeout))
        await asyncio.sleep(0)
        wait_until(is_finished)
        return await task

    workspace.run_command("true")
    command = "head -c 500000 /dev/zero; touch done"
    assert asyncio.run(run_while_blocked(command, 60, lambda: "done" in workspace.list_files())).stdout == bytes(
        500_000
    )
    with pytest.raises(LimitExceeded, match="timeout"):
        asyncio.run(run_while_blocked("sleep 600", 0.1, lambda: not has_command_thread()))


def test_blocked_callback_does_not_stall_command(project):
    with (
        Executor(on_output=lambda *chunk: done_files.append(wait_for_file(workspace, "done"))) as executor,
        executor.create_workspace() as workspace,
    ):
        done_files = []
        assert workspace.run_command("seq 100000; touch done").stdout.endswith(b"\n100000\n")
        assert done_files


def test_queued_commands_do_not_count_as_memory(executor):
    async def run_commands():
        await workspace.arun_command("true")
        return await asyncio.gather(*(workspace.arun_command(["echo", str(index)]) for index in range(100)))

    with executor.create_workspace(policy=Policy(memory="96M")) as workspace:
        assert [int(result.stdout) for result in asyncio.run(run_commands())] == list(range(100))


def test_queued_command_is_not_charged_for_writes_of_other_programs(workspace, tmp_path):
    workspace.run_code("import os, signal, subprocess", {"server_pid": int(workspace.run_command("echo $PPID").stdout)})
    workspace.run_code("os.kill(server_pid, signal.SIGSTOP)")
    with ThreadPoolExecutor() as threads:
        future = threads.submit(workspace.run_command, "true")
        wait_until(has_command_thread)
        (tmp_path / "unrelated").write_bytes(bytes(20_000_000))
        workspace.run_code("subprocess.run(['sleep', '0.3']); os.kill(server_pid, signal.SIGCONT)")
        assert future.result().exit_code == 0


def test_cancellation_before_start_report_kills_child_processes(workspace, monkeypatch):
    def wait_for_cancellation(command):
        wait_until(lambda: command._is_cancelled)

    async def cancel_command():
        task = asyncio.create_task(workspace.arun_command("sleep 60 & echo $! > new; mv new pid; wait"))
        await asyncio.to_thread(wait_for_file, workspace, "pid")
        task.cancel()
        await asyncio.wait([task])

    with monkeypatch.context() as patch:
        patch.setattr(command_channel.RunningCommand, "_process_io", wait_for_cancellation)
        asyncio.run(cancel_command())
    wait_until(lambda: not is_running(workspace, "pid"))


def test_output_of_process_substitution_is_kept(workspace, monkeypatch):
    monkeypatch.setattr(command_channel, "_IDLE_OUTPUT_SECONDS", 60)
    monkeypatch.setattr(command_channel, "_MAX_LATE_OUTPUT_SECONDS", 60)
    result = workspace.run_command("exec > >(sleep 0.05; sort); echo b; echo a; exit 3")
    assert (result.exit_code, result.stdout) == (3, b"a\nb\n")


def test_job_that_keeps_writing_does_not_block_result(workspace, monkeypatch):
    monkeypatch.setattr(command_channel, "_MAX_LATE_OUTPUT_SECONDS", 0.1)
    assert workspace.run_command("while sleep 0.01; do echo line; done &").exit_code == 0


def test_host_function_can_run_command(executor):
    functions = {"read_text": lambda: workspace.run_command("cat file", text=True).stdout}
    with executor.create_workspace(files={"file": "text"}, functions=functions) as workspace:
        assert workspace.run_code("read_text()").value == "text"


def test_background_job_is_exempt_from_idle_cpu_rule_and_sigpipe(workspace):
    source = "import time\nwhile time.process_time() < 1.3: print('x' * 1000)\nopen('done', 'w')"
    workspace.run_command(["sh", "-c", '(sleep 0.1; python -c "$0") &', source])
    wait_for_file(workspace, "done")
    assert workspace.run_command("true").exit_code == 0


def test_command_keeps_its_job_in_prestarted_sandbox_with_imports(executor):
    for _ in range(2):
        with executor.create_workspace() as workspace:
            workspace.run_code("import decimal")
        wait_until(lambda: executor._sandbox_provider._prestarted)
    with executor.create_workspace() as workspace:
        workspace.run_command(START_JOB.format(""))
        workspace.run_code("1")
        assert workspace.run_command(CALL_JOB).stdout == b"ping\n"


@pytest.mark.parametrize(
    ("policy", "command", "expected_text"),
    [
        (Policy(disk="4M"), "head -c 3000000 /dev/zero | tee file > ~/file", "private directory, HOME, /tmp"),
        (Policy(memory="64M"), "python -c 'import time; data = b\"x\" * 10**8; time.sleep(60)'", "memory"),
        (Policy(cpu=0.3), "timeout 60 sh -c 'while :; do :; done'", "CPU time"),
        (Policy(processes=8), "for index in $(seq 9); do sleep 60 & done", "processes"),
    ],
)
def test_limit_ends_command_or_job_and_is_reported(executor, policy, command, expected_text):
    with executor.create_workspace(policy=policy) as workspace:
        with pytest.raises(LimitExceeded, match=f"{expected_text}.*background jobs were lost") as error_info:
            workspace.run_command(f"{command}; sleep 60")
        assert error_info.value.state_lost
    with executor.create_workspace(policy=policy) as workspace:
        workspace.run_command(f"mkfifo start; (read line < start; {command}) &")
        worker = workspace._sandbox.pool.workers[0].handle
        with open(f"{workspace._sandbox._directory.path}/start", "w"):
            pass
        wait_until(lambda: worker.has_exited)
        with pytest.raises(WorkerCrashed, match=f"{expected_text}.*background jobs were lost"):
            workspace.run_command("true")


def test_crash_of_command_server_is_reported(workspace):
    with pytest.raises(WorkerCrashed, match="background jobs were lost"):
        workspace.run_command("kill -KILL $PPID; sleep 60")
    assert workspace.run_command("true").exit_code == 0


def test_close_ends_commands_and_jobs(executor):
    with executor.create_workspace() as workspace, ThreadPoolExecutor() as threads:
        future = threads.submit(workspace.run_command, "setsid sleep 60 & touch started; sleep 60")
        wait_for_file(workspace, "started")
        reaper_pid = workspace._sandbox.pool.workers[0].handle.sandbox_report.reaper_pid
        workspace.close()
        with pytest.raises(WorkerCrashed, match="closed while a command"):
            future.result()
    wait_until(lambda: not os.path.exists(f"/proc/{reaper_pid}"))


@pytest.mark.parametrize("network", [False, ["granted.invalid"]])
def test_command_fetches_from_server_of_earlier_command(executor, network):
    server = (
        "import http.server as server; instance = server.HTTPServer(('', 0), server.SimpleHTTPRequestHandler); "
        "print(instance.server_port, file=open('port', 'w'), flush=True); instance.serve_forever()"
    )
    client = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
    with executor.create_workspace(files={"index.html": "page"}, policy=Policy(network=network)) as workspace:
        workspace.run_command(["true"])
        if platform_capabilities.namespace_error:
            assert "no private loopback" in workspace.run_command(["python", "-c", server], text=True).stderr
            return
        workspace.run_command(f'mkfifo port; python -c "{server}" &')
        result = workspace.run_command(f"read port < port; python -c '{client}' http://localhost:$port/")
        assert (result.stdout, result.denied) == (b"page\n", ())


def test_wait_for_own_server_is_not_a_denial(executor):
    source = (
        "import socket, subprocess; socket.socket().connect_ex(('127.0.0.1', 8000)); "
        "subprocess.Popen(['sleep', '60'], stdin=socket.create_server(('127.0.0.1', 8000)))"
    )
    with executor.create_workspace(policy=Policy(network=["granted.invalid"])) as workspace:
        workspace.run_command(["true"])
        if platform_capabilities.namespace_error:
            pytest.skip("user namespaces are unavailable")
        result = workspace.run_command(["python", "-c", source])
        assert (result.exit_code, result.denied) == (0, ())


def test_denials_name_their_grants(executor, write_file):
    path = write_file("data.json", "{}")
    source = "import urllib.request; urllib.request.urlopen('http://denied.invalid')"
    with executor.create_workspace(policy=Policy(network=["granted.invalid"])) as workspace:
        assert [denial.target for denial in workspace.run_command(["cat", path]).denied] == [str(path)]
        assert [denial.target for denial in workspace.run_command(f"cat {path}").denied] == [str(path)]
        [denial] = workspace.run_command(["python", "-c", source]).denied
        assert denial.target.startswith("denied.invalid")


def test_program_on_callers_path_needs_only_the_grant_that_its_denial_names(executor, tmp_path, monkeypatch):
    prefix = tmp_path / "nvm/versions/node/v26.0.0"
    for relative_path, text in [
        ("bin/tool", f"#!/bin/sh\ncat {prefix}/lib/data"),
        ("lib/data", "1"),
        ("etc/npmrc", "2"),
    ]:
        (prefix / relative_path).parent.mkdir(parents=True)
        (prefix / relative_path).write_text(text)
    (prefix / "bin/tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    with executor.create_workspace() as workspace:
        [denial] = workspace.run_command("tool | cat; cat tool.txt; no-such-program").denied
        assert (denial.kind, denial.grant) == ("read", f"{prefix}/bin/tool")
        with pytest.raises(SetupError, match=f"--allow-read {denial.grant}"):
            workspace.run_command(["tool"])
    with executor.create_workspace(policy=Policy(read=[denial.grant])) as workspace:
        assert workspace.run_command(f"tool; cat {prefix}/etc/npmrc").stdout == b"1"
    with executor.create_workspace(policy=Policy(read=[prefix])) as workspace:
        assert workspace.run_command(["tool"]).stdout == b"1"


def test_lookup_without_network_grant_names_its_host(workspace):
    result = workspace.run_command(["python", "-c", "import socket; socket.getaddrinfo('denied.invalid', 80)"])
    if platform_capabilities.namespace_error:
        pytest.skip("user namespaces are unavailable")
    assert [denial.grant for denial in result.denied] == ["denied.invalid"]


def test_find_enters_read_grant_below_tmp(executor, write_file):
    path = write_file("data/file", "text")
    with executor.create_workspace(policy=Policy(read=path.parent)) as workspace:
        assert workspace.run_command(["find", path.parent, "-type", "f"], text=True).stdout == f"{path}\n"


def test_hooks_receive_commands(project):
    records, chunks = [], []
    with (
        Executor(
            before_call=lambda name, arguments: arguments["argv"] != ["false"],
            after_call=records.append,
            on_output=lambda *chunk: chunks.append(chunk),
        ) as executor,
        executor.create_workspace() as workspace,
    ):
        workspace.run_command("echo text")
        with pytest.raises(CallRefused):
            asyncio.run(workspace.arun_command(["false"]))
    assert [(record.tool, record.arguments["argv"][-1]) for record in records] == [
        ("run_command", "echo text"),
        ("run_command", "false"),
    ]
    assert chunks == [("run_command", "stdout", "text\n")]


def test_run_shell_is_offered_when_named(executor):
    call = {"type": "tool_use", "id": "1", "name": "run_shell", "input": {"command": "echo $API_KEY; exit 3"}}
    with executor.create_workspace(policy=Policy(env={"API_KEY": "canary-0123456789"})) as workspace:
        assert [tool["name"] for tool in workspace.schemas("anthropic")] == ["run_python"]
        assert workspace.handle([call])[0]["content"][0]["is_error"]
        names = ["run_shell", "run_python"]
        assert [tool["name"] for tool in workspace.schemas("anthropic", names)] == names
        [run_shell] = workspace.functions(["run_shell"])
        text = run_shell(**call["input"])
        assert text.startswith("exit code: 3\n\nstdout:\n") and "canary" not in text
        assert workspace.handle([call], names=names)[0]["content"][0]["content"] == text
        assert asyncio.run(workspace.ahandle([call], names=names))[0]["content"][0]["content"] == text
        call["input"] = {"code": "1"}
        assert "takes one argument, `command`" in workspace.handle([call], names=names)[0]["content"][0]["content"]
