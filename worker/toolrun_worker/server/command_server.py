"""The command server: the process in a workspace's sandbox that starts its commands and reports their exit codes.

It is a sibling of the interpreter, created before any code runs. Commands therefore neither wait for the interpreter
nor depend on its state, and an interruption of the interpreter's process tree does not reach them. The host transfers
each command's input and output itself. `protocol.command_status` describes the messages.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from msgspec import msgpack

from toolrun_worker.denial_tracking.dns import reject_query
from toolrun_worker.protocol.command_status import (
    COMMAND_FD_COUNT,
    CommandDenied,
    CommandExited,
    CommandStarted,
    CommandStatus,
)
from toolrun_worker.protocol.framing import build_frame
from toolrun_worker.protocol.messages import DeniedAccess, ErrorResponse
from toolrun_worker.sandbox.syscalls import syscall
from toolrun_worker.server.exceptions import build_error_response
from toolrun_worker.subprocesses import SpawnError, kill_process_tree, spawn_process

if TYPE_CHECKING:
    from subprocess import Popen

_CLONE_PARENT = 0x8000
_DRAIN_BYTES = 2**16
# Without namespaces, a command that signals its process group also signals the server.
_HANDLED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def start_command_server(socket_fd: int, dns_socket: socket.socket | None) -> None:
    """Start the server as a child of the reaper, and close both sockets here. The caller must have only one thread."""
    # Unlike `os.fork`, this creates no child that the code's `os.wait` would wait for.
    if syscall("clone", _CLONE_PARENT | signal.SIGCHLD):
        os.close(socket_fd)
        if dns_socket:
            dns_socket.close()
        return
    try:
        kept_fds = sorted({2, socket_fd, dns_socket.fileno() if dns_socket else 2})
        for fd, next_fd in pairwise([*kept_fds, os.sysconf("SC_OPEN_MAX")]):
            os.closerange(fd + 1, next_fd)
        for signal_number in _HANDLED_SIGNALS:
            # A command would inherit SIG_IGN.
            signal.signal(signal_number, lambda *_: None)
        # That venv is read-only, and uv would prefer it to a `.venv` in the working directory.
        os.environ.pop("VIRTUAL_ENV", None)
        _CommandServer(socket.socket(fileno=socket_fd), dns_socket).serve_commands()
    except BaseException as error:
        sys.__excepthook__(type(error), error, error.__traceback__)
    finally:
        os._exit(0)


class _CommandServer:
    def __init__(self, host_socket: socket.socket, dns_socket: socket.socket | None) -> None:
        self._socket = host_socket
        # Otherwise the host could block when it closes a socket with descriptors that it has not received.
        host_socket.shutdown(socket.SHUT_WR)
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        # By status descriptor: each running command, with its pidfd.
        self._processes: dict[int, tuple[Popen[bytes], int]] = {}
        self._register_fd(host_socket.fileno(), self._receive_command)
        if dns_socket:
            dns_socket.setblocking(False)
            self._register_fd(dns_socket.fileno(), partial(reject_query, dns_socket, self._report_denial))

    def serve_commands(self) -> None:
        """Handle events until the host disconnects."""
        while self._socket.fileno() in self._handlers:
            ready_handlers = [(fd, self._handlers[fd]) for fd, _ in self._poller.poll()]
            for fd, handler in ready_handlers:
                # An earlier handler may have closed `fd`, and reused its number.
                if self._handlers.get(fd) is handler:
                    handler()

    def _receive_command(self) -> None:
        data, fds, _, _ = socket.recv_fds(self._socket, 1, COMMAND_FD_COUNT)
        if not data:
            self._close_fd(self._socket.fileno())
            return
        request_fd, status_fd, *stdio_fds, stdout_fd, stderr_fd = fds
        # A write end reports POLLERR, whatever the mask, once it has no reader.
        self._register_fd(status_fd, partial(self._release_command, status_fd, (stdout_fd, stderr_fd)), event_mask=0)
        try:
            with open(request_fd, "rb", buffering=0) as request_file:
                process = spawn_process(msgpack.decode(request_file.readall()), stdio_fds)
        except SpawnError as error:
            _send_status(status_fd, ErrorResponse(0, "setup", str(error.strerror)))
        except Exception as error:
            _send_status(status_fd, build_error_response(0, error))
        else:
            pid_fd = syscall("pidfd_open", process.pid, 0)
            self._processes[status_fd] = process, pid_fd
            self._register_fd(pid_fd, partial(self._report_exit, status_fd))
            _send_status(status_fd, CommandStarted(process.pid))
        for fd in stdio_fds:
            os.close(fd)

    def _report_denial(self, access: DeniedAccess) -> None:
        if len(self._processes) == 1:
            _send_status(next(iter(self._processes)), CommandDenied(access))

    def _report_exit(self, status_fd: int) -> None:
        process, pid_fd = self._processes.pop(status_fd)
        self._close_fd(pid_fd)
        _send_status(status_fd, CommandExited(process.wait()))

    def _release_command(self, status_fd: int, output_fds: tuple[int, int]) -> None:
        """Kill a command that the host has abandoned. Drain its pipes, so that a background job gets no SIGPIPE."""
        if status_fd in self._processes:
            kill_process_tree(self._processes[status_fd][0])
            self._report_exit(status_fd)
        self._close_fd(status_fd)
        for fd in output_fds:
            os.set_blocking(fd, False)
            self._register_fd(fd, partial(self._drain_pipe, fd))

    def _drain_pipe(self, fd: int) -> None:
        with suppress(BlockingIOError):
            if not os.read(fd, _DRAIN_BYTES):
                self._close_fd(fd)

    def _register_fd(self, fd: int, handler: Callable[[], object], event_mask: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poller.register(fd, event_mask)

    def _close_fd(self, fd: int) -> None:
        del self._handlers[fd]
        self._poller.unregister(fd)
        os.close(fd)


def _send_status(status_fd: int, status: CommandStatus) -> None:
    with suppress(BrokenPipeError):
        os.writev(status_fd, build_frame(msgpack.encode(status)))
