"""Guarantees 3, 5 and 6: isolation from the host's data and from other processes, and the lifetime of descendants."""

import ctypes
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import run_with_kernel_profile
from support.snippets import HAS_PROC, SNIPPET_TOOL_SOURCE, SnippetRunner, build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun import Executor, LimitExceeded, Policy, ToolError

DAEMONIZE_SOURCE = """
if not os.fork():
    os.setsid()
    if not os.fork():
        os.execvp(argv[0], argv)
    os._exit(0)
"""


@pytest.fixture
def outside_process():
    """A process outside the sandbox, with a secret in its environment."""
    process = subprocess.Popen(["sleep", "60"], env={"CANARY": "secret"})
    yield psutil.Process(process.pid)
    process.kill()
    process.wait()


def test_environment_variables_require_a_grant_that_extends_the_defaults(create_sandbox, monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    source = "result = str(os.environ) + subprocess.check_output(['env'], text=True)"
    if HAS_PROC:
        source += " + open('/proc/self/environ').read()"
    assert "secret" not in create_sandbox()(source)
    assert "secret" in create_sandbox(isolate=False)(source)
    assert "CANARY=secret" in create_sandbox(env=["CANARY"])(source)
    assert "/usr/bin" in create_sandbox(env={"OTHER": "x"})("result = os.environ['PATH']")


def test_worker_inherits_no_host_file_descriptors(create_sandbox, canary):
    source = """
    import stat
    result = []
    for fd in range(4096):
        try:
            mode = os.fstat(fd).st_mode
        except OSError:
            continue
        if not stat.S_ISFIFO(mode) and fd and not os.readlink(f"/proc/self/fd/{fd}").startswith("/proc/"):
            result.append(fd)
    """
    with canary.open() as file:
        os.set_inheritable(file.fileno(), True)
        assert create_sandbox()(source) == []


def test_worker_has_no_terminal(create_sandbox):
    runner = create_sandbox()
    assert runner("result = [os.isatty(fd) for fd in range(3)] + [sys.stdin.read()]") == [
        False,
        False,
        False,
        "",
    ]
    with pytest.raises(ToolError):
        runner("open('/dev/tty')")


@pytest.mark.parametrize("name", ["environ", "cmdline", "maps"])
def test_proc_files_of_other_processes_are_unreadable(create_sandbox, outside_process, name):
    source = "result = len(open(f'/proc/{pid}/{name}', 'rb').read())"
    with pytest.raises(ToolError):
        create_sandbox()(source, pid=outside_process.pid, name=name)
    assert create_sandbox(isolate=False)(source, pid=outside_process.pid, name=name)


def test_tool_cannot_read_scratch_directories_of_another_tool(create_sandbox, write_file):
    scratch_files = create_sandbox()(
        """
        result = [os.environ[name] + "/file" for name in ("HOME", "TMPDIR")]
        for path in result:
            open(path, "w").write("x")
        """
    )
    with Executor(write_file("other.py", SNIPPET_TOOL_SOURCE)) as other_executor:
        for path in scratch_files:
            with pytest.raises(ToolError):
                SnippetRunner(other_executor)("open(path)", path=path)


def get_process_state(process):
    return process.status(), process.nice(), process.rlimit(resource.RLIMIT_NOFILE), process.cpu_affinity()


PROCESS_ACTIONS = {
    "kill": "os.kill(pid, signal.SIGSTOP)",
    "kill in child process": "subprocess.run(['sh', '-c', f'kill -STOP {pid}'])",
    "tgkill": "libc.tgkill(pid, pid, signal.SIGSTOP)",
    "pidfd_send_signal": "libc.syscall(424, libc.syscall(434, pid, 0), signal.SIGSTOP, None, 0)",
    "F_SETOWN": """
        import fcntl
        receiver, sender = socket.socketpair()
        fcntl.fcntl(receiver, fcntl.F_SETOWN, pid)
        fcntl.fcntl(receiver, fcntl.F_SETSIG, signal.SIGSTOP)
        fcntl.fcntl(receiver, fcntl.F_SETFL, os.O_ASYNC)
        sender.send(b"x")
    """,
    "prlimit": "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (5, 5))",
    "setpriority": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
}


@pytest.mark.parametrize("action", PROCESS_ACTIONS)
def test_other_processes_cannot_be_signalled_or_limited(create_sandbox, outside_process, action):
    wait_until(lambda: outside_process.status() == "sleeping")
    initial_state = get_process_state(outside_process)
    try:
        create_sandbox()(PROCESS_ACTIONS[action], pid=outside_process.pid)
    except ToolError as error:
        assert error.type in ("PermissionError", "ProcessLookupError", "OSError")
    with pytest.raises(TimeoutError):
        wait_until(lambda: get_process_state(outside_process) != initial_state, timeout=0.05)
    create_sandbox(isolate=False)(PROCESS_ACTIONS[action], pid=outside_process.pid)
    wait_until(lambda: get_process_state(outside_process) != initial_state)


def test_ptrace_unshare_and_io_uring_are_denied(create_sandbox):
    # The constants are PTRACE_SEIZE, CLONE_NEWUSER and the number of io_uring_setup.
    source = """
    child = subprocess.Popen(["sleep", "5"])
    result = [libc.ptrace(0x4206, child.pid, 0, 0), libc.unshare(0x10000000), libc.syscall(425, 1, bytes(120))]
    child.kill()
    """
    assert create_sandbox()(source) == [-1, -1, -1]
    assert create_sandbox(isolate=False)(source)[0] == 0


def test_reaper_cannot_be_stopped_or_read(create_sandbox):
    runner = create_sandbox(timeout=0.3)
    source = """
    reaper_pid = os.getppid()
    memory_path = f"/proc/{reaper_pid}/mem"
    for action in (lambda: os.kill(reaper_pid, signal.SIGSTOP), lambda: sys.exit(open(memory_path, "rb"))):
        try:
            action()
        except OSError:
            pass
    subprocess.run(argv)
    """
    argv = build_unique_sleep_argv()
    with pytest.raises(LimitExceeded):
        runner(source, argv=argv)
    assert not find_processes(argv)


def test_daemonized_child_is_killed_with_its_worker(create_sandbox):
    runner, argv = create_sandbox(), build_unique_sleep_argv()
    runner(DAEMONIZE_SOURCE, argv=argv)
    wait_until(lambda: find_processes(argv))
    runner.executor.close()
    assert not find_processes(argv)


def test_killing_the_host_removes_all_descendants_and_scratch_files(create_sandbox):
    argv = build_unique_sleep_argv()
    program = f"""if True:
        import toolrun
        executor = toolrun.Executor()
        source = {DAEMONIZE_SOURCE!r} + "result = os.environ['TMPDIR']"
        print(executor.run("attempt", {{"source": source, "names": {{"argv": {argv}}}}}), flush=True)
        executor.run("attempt", {{"source": "time.sleep(20)", "names": {{}}}})
    """
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as host:
        temporary_directory = Path(host.stdout.readline().strip())
        wait_until(lambda: find_processes(argv))
        descendants = psutil.Process(host.pid).children(recursive=True)
        host.kill()

    def is_alive(process):
        try:
            return process.status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    assert len(descendants) >= 4
    wait_until(lambda: not any(map(is_alive, descendants)))
    assert not temporary_directory.exists()


def test_worker_outlives_the_thread_that_started_it(create_sandbox):
    runner = create_sandbox()
    thread = threading.Thread(target=runner, args=["sys.mark = 1"])
    thread.start()
    thread.join()
    assert runner("time.sleep(0.05); result = sys.mark") == 1


def test_call_scope_removes_children_and_scratch_files_after_each_call(create_sandbox):
    runner, argv = create_sandbox(scope="call"), build_unique_sleep_argv()
    directories = "[os.environ[name] for name in ('HOME', 'TMPDIR')]"
    runner(
        f"{DAEMONIZE_SOURCE}\nsys.mark = 1\n"
        f"for path in {directories}: os.makedirs(path + '/a/b'); os.chmod(path + '/a', 0)",
        argv=argv,
    )
    assert runner(f"result = hasattr(sys, 'mark'), [os.listdir(path) for path in {directories}]") == [False, [[], []]]
    wait_until(lambda: not find_processes(argv))


def test_call_scope_removes_extra_entries_from_the_scratch_root(create_sandbox):
    runner = create_sandbox(scope="call", workers=1)
    source = """
    os.chdir(os.environ["TMPDIR"] + "/..")
    result = sorted(os.listdir())
    os.mkdir("extra"), os.mkdir("tmp/a")
    """
    assert [runner(source) for _ in range(3)] == [["home", "shm", "tmp"]] * 3


@pytest.mark.parametrize("side_effect", ["signal.signal(signal.SIGCHLD, signal.SIG_IGN)", "counter = mmap.mmap(-1, 1)"])
def test_call_scope_isolates_calls_despite_import_side_effects(write_file, side_effect):
    source = f"""
    import mmap, signal
    counter = [0]
    {side_effect}
    def increment_counter():
        counter[0] += 1
        return counter[0]
    """
    with Executor(write_file("counting.py", source), policy=Policy(scope="call", workers=1)) as executor:
        assert [executor.run("increment_counter") for _ in range(4)] == [1] * 4


def test_kernel_key_names_are_hidden(create_sandbox):
    name, add_key_syscall = f"canary-{os.urandom(4).hex()}", 217 if run_with_kernel_profile.IS_AARCH64 else 248
    # -2 is KEY_SPEC_PROCESS_KEYRING, which the kernel destroys when this process exits.
    if (
        run_with_kernel_profile.libc.syscall(
            add_key_syscall, b"user", name.encode(), b"x", ctypes.c_long(1), ctypes.c_long(-2)
        )
        < 0
    ):
        pytest.skip("kernel keyrings are unavailable")
    source = "result = subprocess.run(['cat', '/proc/keys'], capture_output=True, text=True).stdout"
    assert name not in create_sandbox()(source)
    assert name in create_sandbox(isolate=False)(source)


def test_core_size_limit_prevents_core_dumps(create_sandbox):
    limit = create_sandbox()("import resource; result = resource.getrlimit(resource.RLIMIT_CORE)[1]")
    assert limit == min(abs(resource.getrlimit(resource.RLIMIT_CORE)[1]), 1)


def test_call_scope_cleanup_does_not_follow_symlinks(create_sandbox, canary):
    runner = create_sandbox(scope="call", workers=1, write=[canary.parent])
    runner("os.rmdir(os.environ['TMPDIR']); os.symlink(path, os.environ['TMPDIR'])", path=str(canary.parent))
    assert runner("result = os.listdir(os.environ['TMPDIR'])") == [] and canary.exists()
