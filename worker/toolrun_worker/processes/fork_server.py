"""The fork server: a small, single-threaded Python process that has imported the modules that every worker needs.

File descriptors 0 to 2 are the same socket, connected to the host. The first packet on it holds two lists: the paths
that the interpreter must be able to read, and the paths to hide. Each later packet is a fork request: a `SandboxMode`,
an `is_urgent` flag and the file descriptors of a `ChildPipes`. The server forks one reaper for each request.
A request whose mode is nil carries one socket instead, and the server forks a monitor for it.

The server exits when the host closes the socket. The processes that it has forked keep running.
"""

from __future__ import annotations

import errno
import gc
import importlib
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from types import ModuleType

import msgspec

from toolrun_worker.processes.reaper import run_reaper
from toolrun_worker.processes.worker import ChildPipes
from toolrun_worker.protocol.control import MAX_PACKET_BYTES, SandboxMode, SandboxSetupFailed, SetupStep
from toolrun_worker.sandbox.namespaces import fork_into_namespaces
from toolrun_worker.sandbox.setup import LinuxSandbox
from toolrun_worker.server.main import preload_modules

_PREFORK_DELAY_SECONDS = 0.005

_decode_fork_request = msgspec.msgpack.Decoder(tuple[SandboxMode | None, bool]).decode
_decode_runtime_paths = msgspec.msgpack.Decoder(tuple[list[bytes], list[bytes]]).decode


def run_fork_server(package_directory: str, runs_only_commands: bool) -> None:
    """Serve fork requests, and exit when the host disconnects. `package_directory` is that of `toolrun_worker`."""
    os.chdir("/")
    # The kernel then reaps exited children automatically.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Reapers inherit this. The kernel drops a signal from a tool to PID 1 only if PID 1 has no handler for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The monitor holds descriptors for every worker. A starting worker sends some, which fails with `ETOOMANYREFS`
    # if all of the user's processes together have more in flight than this limit.
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    host_socket = socket.socket(fileno=os.dup(0))
    sandboxes: dict[SandboxMode, LinuxSandbox] = {}
    preload_modules(runs_only_commands)
    if runs_only_commands:
        # The host is still importing its own modules. The worker would import this one during the call.
        importlib.import_module("subprocess")
    # A tool must import the msgspec version of its own venv, or get an `ImportError` if the venv has none.
    msgspec_modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "msgspec"}
    if not (packet := host_socket.recv(MAX_PACKET_BYTES)):
        os._exit(0)
    runtime_paths, hidden_paths = ([*map(os.fsdecode, paths)] for paths in _decode_runtime_paths(packet))

    while True:
        packet, fds, _, _ = socket.recv_fds(host_socket, 256, 6)
        if not packet:
            os._exit(0)
        mode, is_urgent = _decode_fork_request(packet)
        if mode is None:
            _fork_monitor(host_socket, fds[0], msgspec_modules)
            continue
        pipes = ChildPipes(*fds)
        if not is_urgent:
            # Delay a preforked worker, so that it does not compete for a CPU core with a worker that is starting.
            select.select([host_socket], [], [], _PREFORK_DELAY_SECONDS)
        if mode not in sandboxes:
            sandboxes[mode] = LinuxSandbox(mode, [package_directory, *runtime_paths], hidden_paths)
            # Otherwise a garbage collection in a child would trigger copy-on-write for every page that it visits.
            gc.freeze()
            gc.enable()
        try:
            reaper_pid = fork_into_namespaces(mode.network != "all") if mode.uses_namespaces else os.fork()
        except OSError as error:
            pipes.send_report(SandboxSetupFailed(_get_failed_step(mode, error), str(error)))
        else:
            if not reaper_pid:
                host_socket.close()
                run_reaper(sandboxes[mode], pipes)
        for fd in fds:
            os.close(fd)


def _fork_monitor(host_socket: socket.socket, registration_fd: int, msgspec_modules: dict[str, ModuleType]) -> None:
    """If the fork fails, the socket is closed, and the workers that were registered on it exit."""
    with suppress(OSError):
        if not os.fork():
            try:
                host_socket.close()
                sys.modules.update(msgspec_modules)
                # Imported here, so that it runs in parallel with the sandbox setup of the first worker.
                from toolrun_worker.monitor.main import run_monitor

                gc.freeze()
                gc.enable()
                run_monitor(registration_fd)
            finally:
                os._exit(1)
    os.close(registration_fd)


def _get_failed_step(mode: SandboxMode, error: OSError) -> SetupStep:
    """Classify a failed fork. `EAGAIN` and `ENOMEM` are temporary, and do not mean that namespaces are unavailable."""
    return "namespaces" if mode.uses_namespaces and error.errno not in (errno.EAGAIN, errno.ENOMEM) else "worker"
