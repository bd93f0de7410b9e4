"""Host applications that change process-wide settings, and a /proc that is mounted with `hidepid`."""

import os
import subprocess
import sys
import textwrap

import pytest

import run_with_kernel_profile

TOOLS = """
import os, signal, socket, threading

def exit_after_delay():
    threading.Timer(0.01, os._exit, [0]).start()

def list_ignored_signals():
    return [member.name for member in signal.Signals if signal.getsignal(member) == signal.SIG_IGN]

def connect_and_close(port: int):
    socket.create_connection(("127.0.0.1", port)).close()
"""


@pytest.fixture
def run_host_program(write_file):
    write_file("tools.py", TOOLS)

    def run_program(source):
        program = "import signal, socket, time, toolrun\n" + textwrap.dedent(source)
        return subprocess.check_output([sys.executable, "-c", program], text=True).strip()

    return run_program


def test_closed_pipe_or_socket_does_not_kill_host_with_default_sigpipe(run_host_program):
    source = """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    with toolrun.Executor(policy=toolrun.Policy(network=[f"127.0.0.1:{port}"])) as executor:
        for _ in range(5):
            executor.run("exit_after_delay")
            with executor._get_tool_handle("exit_after_delay").pool.workers[0].handle._transport.lock:
                time.sleep(0.1)
            executor.remove("exit_after_delay")
        executor.run("connect_and_close", {"port": port})
        peer = server.accept()[0]
        for _ in range(5):
            try:
                peer.send(b"x", socket.MSG_NOSIGNAL)
            except OSError:
                break
            time.sleep(0.02)
    print("alive")
    """
    assert run_host_program(source) == "alive"


def test_default_socket_timeout_does_not_affect_fork_server(run_host_program):
    source = """
    import psutil
    socket.setdefaulttimeout(30)
    servers = set()
    for _ in range(3):
        with toolrun.Executor() as executor:
            executor.run("list_ignored_signals")
            time.sleep(0.05)
            servers |= {(child.pid, child.status() == "zombie") for child in psutil.Process().children()}
    print([is_dead for _, is_dead in servers])
    """
    assert run_host_program(source) == "[False]"


def test_tools_do_not_inherit_ignored_signals(run_host_program):
    source = "signal.signal(signal.SIGALRM, signal.SIG_IGN); print(toolrun.Executor().run('list_ignored_signals'))"
    assert run_host_program(source) == "['SIGPIPE', 'SIGXFSZ']"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a private /proc")
@pytest.mark.parametrize("hidepid", [1, 2])
@pytest.mark.parametrize("kernel_profile", [(), ("no-namespaces",)])
def test_tools_do_not_run_when_proc_hides_workers(hidepid, kernel_profile):
    mount_prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t proc -o hidepid={hidepid} proc /proc && exec "$@"',
        "-",
    ]
    command = [sys.executable, "-m", "toolrun", "text-stats", "text=a"]
    process = subprocess.run(
        [*mount_prefix, *run_with_kernel_profile.build_command_prefix("--user", *kernel_profile), *command],
        cwd="/",
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (5, "")
    assert "hidepid" in process.stderr
