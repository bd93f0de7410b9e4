"""`connect` under a grant by hostname, compared with the kernel's behavior outside the sandbox."""

import asyncio
import errno
import json
import socket
import subprocess
import sys
import threading

import pytest

from run_with_kernel_profile import build_command_prefix
from support.snippets import SNIPPET_TOOL_SOURCE, SnippetRunner
from support.waiting import wait_until
from toolrun import Executor, Policy
from toolrun.network.connector import Connector

ERROR_TOOL_SOURCE = """
import ctypes, errno, os, socket, struct

libc = ctypes.CDLL(None, use_errno=True)

def connect_raw(fd, sockaddr, size):
    return errno.errorcode[ctypes.get_errno()] if libc.connect(fd, sockaddr, size) else "ok"

def get_errors(port: int):
    sockaddr = struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
    client = socket.socket()
    fd = client.fileno()
    return [
        connect_raw(1000, sockaddr, 16),
        connect_raw(os.pipe()[0], sockaddr, 16),
        connect_raw(fd, sockaddr, 8),
        connect_raw(fd, sockaddr, -1),
        connect_raw(fd, None, 16),
        connect_raw(fd, struct.pack("H26x", socket.AF_INET6), 28),
        connect_raw(fd, sockaddr, 16),
        connect_raw(fd, sockaddr, 16),
        connect_raw(os.dup(fd), sockaddr, 16),
    ]
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def runner(write_file, listener):
    policy = Policy(network=[f"127.0.0.1:{listener.getsockname()[1]}"])
    with Executor(write_file("tools.py", SNIPPET_TOOL_SOURCE), policy=policy) as executor:
        yield SnippetRunner(executor)


@pytest.mark.parametrize("profile", ["", "no-namespaces", "no-landlock"])
def test_connect_errors_match_the_kernel(write_file, listener, profile):
    write_file("tools.py", ERROR_TOOL_SOURCE)
    port = listener.getsockname()[1]
    expected = ["EBADF", "ENOTSOCK", "EINVAL", "EINVAL", "EFAULT", "EAFNOSUPPORT", "ok", "EISCONN", "EISCONN"]
    native_argv = [sys.executable, "-c", f"import json, tools; print(json.dumps(tools.get_errors({port})))"]
    assert json.loads(subprocess.check_output(native_argv)) == expected
    argv = [sys.executable, "-m", "toolrun", "get_errors", f"port={port}", "--allow-net", f"127.0.0.1:{port}"]
    assert json.loads(subprocess.check_output([*build_command_prefix(*profile.split()), *argv])) == expected


def test_socket_connected_within_the_sandbox_is_not_replaced(runner, listener):
    source = """
    with socket.create_server(("127.0.0.1", 0)) as local_listener:
        sockets = [socket.create_connection(local_listener.getsockname()), local_listener.accept()[0]]
    sockets.append(socket.socket())
    result = [errno.errorcode.get(client.connect_ex(("127.0.0.1", port)), "ok") for client in sockets]
    """
    assert runner(source, port=listener.getsockname()[1]) == ["EISCONN", "EISCONN", "ok"]


class PausedConnector:
    """Counts the proxy's upstream connections, and suspends each one until `resume_event` is set."""

    def __init__(self, monkeypatch):
        self.call_count, self.resume_event = 0, threading.Event()
        open_connection = Connector.open_connection

        async def open_after_resume(*args):
            self.call_count += 1
            await asyncio.to_thread(self.resume_event.wait, 30)
            return await open_connection(*args)

        monkeypatch.setattr(Connector, "open_connection", open_after_resume)


@pytest.fixture
def connector(monkeypatch):
    connector = PausedConnector(monkeypatch)
    yield connector
    connector.resume_event.set()


START_CONNECT_SOURCE = """
from concurrent.futures import ThreadPoolExecutor
sys.client = socket.socket()
sys.future = ThreadPoolExecutor().submit(sys.client.connect_ex, ("127.0.0.1", port))
"""


def test_concurrent_connect_fails_with_ealready(runner, listener, connector):
    port = listener.getsockname()[1]
    runner(START_CONNECT_SOURCE, port=port)
    wait_until(lambda: connector.call_count)
    source = "sys.client.setblocking(False); result = errno.errorcode[sys.client.connect_ex(('127.0.0.1', port))]"
    assert runner(source, port=port) == "EALREADY"
    connector.resume_event.set()
    assert (runner("result = sys.future.result()"), connector.call_count) == (0, 1)


def test_reused_file_descriptor_is_not_replaced(runner, listener, connector):
    runner(START_CONNECT_SOURCE, port=listener.getsockname()[1])
    wait_until(lambda: connector.call_count)
    runner("os.dup2(socket.socket(socket.AF_INET6).detach(), sys.client.fileno())")
    connector.resume_event.set()
    source = "result = sys.future.result(), sys.client.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)"
    assert runner(source) == [errno.EBADF, socket.AF_INET6]


def test_connect_resumes_after_the_first_caller_is_gone(runner, listener, connector):
    # Killing the caller invalidates its notification, as any signal does before Linux 5.19.
    source = """
    sys.client = socket.socket()
    if not (pid := os.fork()):
        sys.client.connect(("127.0.0.1", port))
        os._exit(0)
    result = pid
    """
    port = listener.getsockname()[1]
    child_pid = runner(source, port=port)
    wait_until(lambda: connector.call_count)
    source = """
    from concurrent.futures import ThreadPoolExecutor, as_completed
    os.kill(child_pid, signal.SIGKILL)
    os.waitpid(child_pid, 0)
    pool = ThreadPoolExecutor()
    sys.futures = [pool.submit(sys.client.connect_ex, ("127.0.0.1", port)) for _ in range(2)]
    # One call gets EALREADY, which proves that the broker has received the other one.
    result = next(as_completed(sys.futures)).result()
    """
    assert runner(source, child_pid=child_pid, port=port) == errno.EALREADY
    connector.resume_event.set()
    assert runner("result = sorted(future.result() for future in sys.futures)") == [0, errno.EALREADY]
    assert connector.call_count == 1
