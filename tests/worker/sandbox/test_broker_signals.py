"""Signals that arrive while a tool waits for the broker, and the state of a socket after a brokered `connect`."""

import json
import socket
import subprocess
import sys

import pytest

from run_with_kernel_profile import build_command_prefix
from support.snippets import SNIPPET_TOOL_SOURCE, SnippetRunner
from toolrun import Executor, Policy

TIMER_TOOL_SOURCE = """
import asyncio, mmap, os, pickle, shutil, signal, socket, struct, tempfile
from os import utime

OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, struct.pack("i", 1)),
    (socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 70, 0)),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, struct.pack("i", 45)),
]

def read_options(client):
    return [client.getsockopt(level, option, 16) for level, option, _ in OPTIONS]

async def send_with_asyncio(port):
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    assert writer.get_extra_info("peername") == ("127.0.0.1", port)
    writer.write(b"x")
    writer.close()
    await writer.wait_closed()

def run_under_timer(port: int):
    fd, path = tempfile.mkstemp()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    for index in range(20):
        shutil.copy2(path, path + ".copy")
        os.fchmod(fd, 0o600)
        os.chown(path, -1, -1)
        utime(path)
        os.kill(os.getpid(), 0)
        for _ in range(20):
            mmap.mmap(-1, 4096).close()
            list(map(os.close, os.pipe()))
        socket.getaddrinfo("api.example.test", port)
        asyncio.run(send_with_asyncio(port))
        with socket.socket() as client:
            client.settimeout([None, 30][index % 2])
            for option in OPTIONS:
                client.setsockopt(*option)
            expected_options = read_options(client)
            client.connect(("127.0.0.1", port))
            client.sendall(b"x")
            assert (read_options(client), client.getpeername()) == (expected_options, ("127.0.0.1", port))
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert pickle.loads(pickle.dumps(os.chmod)) is os.chmod and os.utime in os.supports_follow_symlinks
    return list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
"""


# With Landlock ABI 4 and no namespaces, `kill` also goes through the broker.
@pytest.mark.parametrize("profile", ["", "no-namespaces abi=4", "no-landlock"])
def test_brokered_calls_succeed_exactly_once_under_a_timer(write_file, profile):
    write_file("tools.py", TIMER_TOOL_SOURCE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        argv = [sys.executable, "-m", "toolrun", "run_under_timer", f"port={port}"]
        argv += ["--allow-net", f"127.0.0.1:{port}", "--allow-net", "api.example.test"]
        assert json.loads(subprocess.check_output([*build_command_prefix(*profile.split()), *argv])) == []
        listener.setblocking(False)
        for _ in range(40):
            listener.accept()[0].close()
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture
def run_snippet(write_file):
    """`run_snippet(source)` runs `source` in a tool. Its variable `port` is a granted server with a full backlog."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        port = listener.getsockname()[1]
        policy = Policy(network=[f"127.0.0.1:{port}"])
        with Executor(write_file("tools.py", SNIPPET_TOOL_SOURCE), policy=policy) as executor:
            yield lambda source: SnippetRunner(executor)(source, port=port, timeout=20)


def test_signal_handler_runs_while_connect_waits_for_the_server(run_snippet):
    source = """
    def raise_on_third_signal(*_, signal_counter=iter(range(1, 1000))):
        if next(signal_counter) == 3:
            raise InterruptedError("from the handler")

    signal.signal(signal.SIGALRM, raise_on_third_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        socket.socket().connect(("127.0.0.1", port))
    except InterruptedError as error:
        result = str(error)
    signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert run_snippet(source) == "from the handler"
