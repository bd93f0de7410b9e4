"""Loads the tool behind `toolrun sandbox`, which runs one command on pipes that the host provides.

On the handshake socket, the host sends three bytes with the descriptors of the pipes. The bytes are the index of the
descriptor for stdin, stdout and stderr, or `CLOSED_STREAM_INDEX`. Each later byte is the number of a signal to forward.
"""

from __future__ import annotations

import os
import select
import signal
import socket
from contextlib import suppress
from typing import Any

from toolrun_worker.command_scratch import guard_private_tmp
from toolrun_worker.denial_tracking.dns import query_handlers
from toolrun_worker.errors import ToolLoadError
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.loaders.command import LoadedCommand, convert_outcome
from toolrun_worker.protocol.commands import (
    CLOSED_STREAM_INDEX,
    COMMAND_TOOL_NAME,
    FORWARDED_SIGNALS,
    CommandOutcome,
)
from toolrun_worker.protocol.load_specs import StreamingCommandSpec
from toolrun_worker.sandbox.syscalls import syscall
from toolrun_worker.subprocesses import SpawnError, spawn_process

# A terminal sends these to every process of a job.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT)


def load_tools(spec: StreamingCommandSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Return the single tool `run_command`, which can be called once."""
    return {COMMAND_TOOL_NAME: _StreamingCommand(spec, max_output_bytes)}


class _StreamingCommand(LoadedCommand):
    def __init__(self, spec: StreamingCommandSpec, max_output_bytes: int) -> None:
        super().__init__(spec.command, max_output_bytes)
        self._host_socket = socket.socket(fileno=spec.socket_fd)

    def call_tool(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # The worker shares the command's process group. Unlike SIG_IGN, a handler is not inherited across `exec`.
        for signal_number in (*FORWARDED_SIGNALS, signal.SIGALRM, signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(signal_number, lambda *_: None)
        argv = self.build_argv(arguments["argv"])
        with guard_private_tmp(argv):
            stdio_fds = self._receive_stdio_fds()
            try:
                # In a new session, the command would be an orphaned process group, for which SIGTSTP has no effect.
                process = spawn_process(argv, stdio_fds, start_new_session=False)
            except SpawnError as error:
                raise ToolLoadError(f"{error.filename} cannot be executed: {error.strerror}.") from None
            finally:
                for fd in set(stdio_fds):
                    os.close(fd)
            self._forward_signals_until_exit(process.pid)
        return convert_outcome(CommandOutcome(process.wait(), b"", b""))

    def _receive_stdio_fds(self) -> list[int]:
        """A closed stream becomes /dev/null in the opposite access mode, which also fails with EBADF."""
        indexes, pipe_fds, _, _ = socket.recv_fds(self._host_socket, 3, 3)
        return [
            os.open(os.devnull, os.O_RDONLY if fd else os.O_WRONLY) if index == CLOSED_STREAM_INDEX else pipe_fds[index]
            for fd, index in enumerate(indexes)
        ]

    def _forward_signals_until_exit(self, pid: int) -> None:
        pid_fd = syscall("pidfd_open", pid, 0)
        socket_fd = self._host_socket.fileno()
        while pid_fd not in (readable_fds := select.select([pid_fd, socket_fd, *query_handlers], [], [])[0]):
            for fd in query_handlers.keys() & readable_fds:
                query_handlers[fd]()
            if socket_fd not in readable_fds:
                continue
            if not (signal_numbers := self._host_socket.recv(64)):
                break
            for signal_number in signal_numbers:
                with suppress(ProcessLookupError):
                    os.kill(-os.getpgid(pid) if signal_number in _JOB_SIGNALS else pid, signal_number)
        os.close(pid_fd)
