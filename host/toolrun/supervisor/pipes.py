"""The pipes and sockets that connect the host to one worker, its reaper and the monitor.

This module uses `_signal`, because the enums that `signal` returns would add 10% to the time of a short call.
"""

import fcntl
import os
import socket
import termios
import weakref
from _signal import (  # type: ignore[import-not-found]
    SIG_BLOCK,
    SIG_IGN,
    SIG_SETMASK,
    SIGPIPE,
    getsignal,
    pthread_sigmask,
    sigtimedwait,
)
from collections.abc import Sequence
from contextlib import suppress

DEFAULT_PIPE_BYTES = 2**16
ENLARGED_PIPE_BYTES = 2**20


_all_pipes: weakref.WeakSet[WorkerPipes] = weakref.WeakSet()


class WorkerPipes:
    """The file descriptors of one worker. The host's are non-blocking.

    `child_fds` go to the fork server. `monitor_fds` go to the monitor, and are its sockets to the host and the reaper.
    """

    def __init__(self) -> None:
        self._host_fds: list[int] = []
        self.child_fds: list[int] = []
        self.monitor_fds: list[int] = []
        self._host_sockets: list[socket.socket] = []
        # Only a worker with `scope="call"` sends one.
        self.handshake_socket: socket.socket | None = None
        self._are_enlarged = False
        _all_pipes.add(self)
        try:
            self.request_fd = self._create_pipe(host_writes=True)
            self.response_fd = self._create_pipe()
            self.stdout_fd = self._create_pipe()
            self.stderr_fd = self._create_pipe()
            self.control_socket = self._create_socket(self.child_fds)
            self.monitor_socket = self._create_socket(self.monitor_fds)
            self.monitor_fds.append(self._create_socket(self.child_fds).detach())
        except OSError:
            self.close()
            raise

    def write_buffers(self, buffers: Sequence[bytes | memoryview]) -> int:
        """Write to the request pipe, and return the number of bytes written.

        A closed pipe raises `BrokenPipeError`, even if the application has restored the default action of SIGPIPE.
        """
        if getsignal(SIGPIPE) == SIG_IGN:
            return os.writev(self.request_fd, buffers)
        original_mask = pthread_sigmask(SIG_BLOCK, ())
        try:
            pthread_sigmask(SIG_BLOCK, [SIGPIPE])
            return os.writev(self.request_fd, buffers)
        finally:
            sigtimedwait([SIGPIPE], 0)
            pthread_sigmask(SIG_SETMASK, original_mask)

    def enlarge_message_pipes(self) -> None:
        """Call this only for large messages, because the kernel limits the total pipe capacity of each user."""
        if not self._are_enlarged and self.request_fd in self._host_fds:
            self._are_enlarged = True
            with suppress(OSError):
                fcntl.fcntl(self.request_fd, fcntl.F_SETPIPE_SZ, ENLARGED_PIPE_BYTES)
                fcntl.fcntl(self.response_fd, fcntl.F_SETPIPE_SZ, ENLARGED_PIPE_BYTES)

    def has_unread_request(self) -> bool:
        """Return whether the request pipe holds data."""
        return any(fcntl.ioctl(self.request_fd, termios.FIONREAD, bytes(4)))

    def set_handshake_socket(self, fd: int) -> None:
        """Take ownership of `fd` as `handshake_socket`."""
        self.handshake_socket = socket.socket(fileno=fd)
        self._host_sockets.append(self.handshake_socket)
        self.handshake_socket.setblocking(False)

    def close_child_fds(self) -> None:
        """Close the host's copies of the worker's file descriptors."""
        while self.child_fds:
            os.close(self.child_fds.pop())

    def close_monitor_fds(self) -> None:
        """Close the host's copies of the monitor's file descriptors."""
        while self.monitor_fds:
            os.close(self.monitor_fds.pop())

    def close_request_pipe(self) -> None:
        """Send EOF to the worker. Idempotent."""
        if self.request_fd in self._host_fds:
            self._host_fds.remove(self.request_fd)
            os.close(self.request_fd)

    def close(self) -> None:
        """Close all file descriptors. Idempotent."""
        self.close_child_fds()
        for host_socket in self._host_sockets:
            host_socket.close()
        self.close_monitor_fds()
        while self._host_fds:
            os.close(self._host_fds.pop())

    def _create_socket(self, peer_fds: list[int]) -> socket.socket:
        host_socket, peer_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._host_sockets.append(host_socket)
        # If the application has called `socket.setdefaulttimeout`, both sockets start as non-blocking.
        peer_socket.setblocking(True)
        peer_fds.append(peer_socket.detach())
        host_socket.setblocking(False)
        return host_socket

    def _create_pipe(self, host_writes: bool = False) -> int:
        read_fd, write_fd = os.pipe()
        host_fd, child_fd = (write_fd, read_fd) if host_writes else (read_fd, write_fd)
        self._host_fds.append(host_fd)
        self.child_fds.append(child_fd)
        os.set_blocking(host_fd, False)
        return host_fd


def close_all_pipes() -> None:
    """Close the file descriptors of every worker, in the child process after a fork."""
    for pipes in list(_all_pipes):
        pipes.close()
