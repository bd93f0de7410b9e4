"""The worker process, from its fork until tool code may run.

If a setup step fails, the worker reports `SandboxSetupFailed` and exits without loading tool code. Otherwise it reports
`SandboxReady`, and closes the control socket and the monitor socket before it loads tool code.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from toolrun_worker.protocol.control import PROXY_ADDRESS, SandboxReady, SandboxSetupFailed, SetupStep, StatusReport
from toolrun_worker.protocol.load_specs import StreamingCommandSpec, WorkspaceSpec
from toolrun_worker.sandbox.setup import LinuxSandbox
from toolrun_worker.sandbox.syscalls import PR_SET_DUMPABLE, PR_SET_PDEATHSIG, prctl
from toolrun_worker.server.connection import HostConnection
from toolrun_worker.server.main import load_and_serve_tools

_encode_report = msgspec.msgpack.encode


class ChildPipes(msgspec.Struct):
    """The file descriptors that connect a reaper and its worker to the host and to the monitor."""

    request_fd: int
    response_fd: int
    stdout_fd: int
    stderr_fd: int
    control_fd: int
    monitor_fd: int

    def send_report(self, report: StatusReport, fds: Sequence[int] = ()) -> None:
        """Send `report` and `fds` on the control socket. Do nothing if the host has disconnected."""
        with suppress(OSError):
            _send_packet(self.control_fd, report, fds)


def _send_packet(socket_fd: int, report: StatusReport, fds: Sequence[int]) -> None:
    packet_socket = socket.socket(fileno=socket_fd)
    try:
        socket.send_fds(packet_socket, [_encode_report(report)], fds)
    finally:
        packet_socket.detach()


def run_worker(sandbox: LinuxSandbox, pipes: ChildPipes, reaper_socket: socket.socket, reaper_pid: int) -> NoReturn:
    """Enter the sandbox, then load the tools and serve requests. `reaper_pid` is in the host's PID namespace."""
    try:
        step: SetupStep = "worker"
        try:
            # A process group that excludes the reaper, so that one `killpg` kills the tool's processes.
            os.setpgid(0, 0)
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            # The reaper is not dumpable, but the monitor and the broker must be able to inspect the worker in /proc.
            prctl(PR_SET_DUMPABLE, 1)
            if sandbox.mode.uses_namespaces:
                step = "namespaces"
                sandbox.enter_namespaces()
            step = "sandbox"
            with reaper_socket:
                if (listener_fd := sandbox.prepare_restrictions()) is not None:
                    socket.send_fds(reaper_socket, [b"L"], [listener_fd])
                    os.close(listener_fd)
            connection = HostConnection(pipes.request_fd, pipes.response_fd)
            # A preforked worker blocks here until the host assigns tools to it.
            start_request = connection.receive_start_request()
            step = "worker"
            sandbox.apply_config(start_request.sandbox_config, isinstance(start_request.load_spec, WorkspaceSpec))
            scratch_fd = os.open(start_request.sandbox_config.scratch_directory, os.O_PATH)
            fds_for_host = []
            if sandbox.mode.network == "hosts" and not sandbox.has_broker:
                if not sandbox.mode.uses_namespaces:
                    raise OSError("hostname grants need user namespaces or the broker: see `toolrun doctor`")
                # Nothing redirects `connect`, so the host's proxy listens inside the worker's network namespace.
                fds_for_host.append(socket.create_server(PROXY_ADDRESS).detach())
            handshake_fd = None
            if start_request.fork_per_call or isinstance(start_request.load_spec, StreamingCommandSpec | WorkspaceSpec):
                handshake_fd, host_fd = (end.detach() for end in socket.socketpair())
                fds_for_host.append(host_fd)
                if isinstance(start_request.load_spec, StreamingCommandSpec):
                    start_request.load_spec = StreamingCommandSpec(start_request.load_spec.command, handshake_fd)
            process_group_id = None if sandbox.mode.uses_namespaces else os.getpid()
            report = SandboxReady(
                reaper_pid, process_group_id, sandbox.landlock_abi, sandbox.has_broker, handshake_fd is not None
            )
            if handshake_fd is not None:
                report.handshake_inode = os.fstat(handshake_fd).st_ino
            _send_packet(pipes.monitor_fd, report, [scratch_fd])
        except OSError as error:
            pipes.send_report(SandboxSetupFailed(step, str(error)))
            os._exit(1)

        pipes.send_report(report, fds_for_host)
        # Opened inside the sandbox: a descriptor from the host's mount would let a tool change the mode of /dev/null.
        null_fd = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null_fd, 0)
        for fd in (
            null_fd,
            scratch_fd,
            *fds_for_host,
            pipes.control_fd,
            pipes.monitor_fd,
            pipes.stdout_fd,
            pipes.stderr_fd,
        ):
            os.close(fd)
        load_and_serve_tools(connection, start_request, sandbox, handshake_fd)
    except EOFError:
        os._exit(0)
    except BaseException as error:
        sys.__excepthook__(type(error), error, error.__traceback__)
    finally:
        os._exit(1)
