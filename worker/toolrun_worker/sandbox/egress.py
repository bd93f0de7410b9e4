"""The part of the broker that implements network grants by hostname: it redirects TCP `connect` to the host's proxy.

The tool's system call never reaches an external network. The reaper creates a connected pair of loopback sockets, and
sends one to the proxy with the tool's destination address. If the proxy allows the connection, the reaper replaces the
tool's socket with the other one.

The reaper inspects the tool's socket through /proc and never duplicates it: with `SO_LINGER`, closing the duplicate
could block the reaper indefinitely.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import stat
import struct
import time
from contextlib import suppress
from ctypes import c_int

import msgspec

from toolrun_worker.protocol.control import DNS_ADDRESS, PROXY_ADDRESS, ConnectRequest, ConnectResponse
from toolrun_worker.sandbox.seccomp_notify import SeccompNotification

# The size of `struct sockaddr_storage`.
_MAX_SOCKADDR_BYTES = 128
_MIN_SOCKADDR_BYTES: dict[int, int] = {socket.AF_INET: 16, socket.AF_INET6: 24}
# Marks a socket that is connected to the proxy, because /proc/<pid>/fd shows a socket's mode but not its TCP state. The
# kernel creates sockets with mode 0o777, and does not use the mode of a TCP socket.
REDIRECTED_SOCKET_MODE = 0o700
# The keys are values of a socket's extended attribute `system.sockprotoname`.
_FAMILIES_BY_PROTOCOL_NAME = {b"TCP\0": socket.AF_INET, b"TCPv6\0": socket.AF_INET6}
# The interval at which the reaper calls `interrupt_signaled_connects`.
SIGNAL_CHECK_INTERVAL_MS = 10
# How long the result of an interrupted `connect` is kept for the repeated call.
_RESULT_RETENTION_SECONDS = 2
# When the kernel delivers a signal, it restarts a call that returned this, or else converts the error to `EINTR`.
_ERESTARTSYS = 512

_decode_connect_response = msgspec.msgpack.Decoder(ConnectResponse).decode


class _PendingConnect(msgspec.Struct):
    """A `connect` call that is waiting for the proxy's response."""

    notification: SeccompNotification
    original_inode: int
    original_file_flags: int
    replacement_socket: socket.socket
    signal_check_at: float
    # Whether the last check found a signal for the calling thread.
    is_signaled: bool = False
    # The proxy's response and the time at which it is discarded, if it arrived while the call was interrupted.
    retained_result: tuple[int, float] | None = None


class EgressRedirector:
    """Forwards the `connect` calls of one worker to the proxy, and completes them when the proxy responds."""

    def __init__(self, proxy_fd: int, has_network_namespace: bool) -> None:
        self._proxy_socket = socket.socket(fileno=proxy_fd)
        self._proxy_socket.setblocking(False)
        self._has_network_namespace = has_network_namespace
        self._has_local_connections = False
        self._pending_by_request_id: dict[int, _PendingConnect] = {}

    @property
    def has_pending_connects(self) -> bool:
        """Whether any `connect` has not completed."""
        return bool(self._pending_by_request_id)

    def handle_connect(self, notification: SeccompNotification) -> None:
        """Send a `ConnectRequest` to the proxy, or let a connection within the tool's network namespace continue."""
        socket_stat = _stat_socket(notification)
        if stat.S_IMODE(socket_stat.st_mode) == REDIRECTED_SOCKET_MODE:
            raise OSError(errno.EISCONN, "the socket is already connected to the proxy")
        if self._resume_pending_connect(notification, socket_stat.st_ino):
            return
        family = _FAMILIES_BY_PROTOCOL_NAME.get(os.getxattr(_get_fd_path(notification), "system.sockprotoname"))
        destination = _read_destination(notification, family) if family else None
        if self._has_network_namespace and (
            destination is None
            or has_loopback_listener(*destination)
            or (self._has_local_connections and _is_in_tcp_table(notification, socket_stat.st_ino, family))
        ):
            self._has_local_connections |= destination is not None
            # The tool can still change the socket or the address, but its network namespace has only a loopback device.
            notification.continue_syscall()
            return
        if family is None or destination is None:
            raise PermissionError(errno.EACCES, "only TCP sockets may connect")
        with open(_get_fd_path(notification, "fdinfo"), "rb") as fdinfo_file:
            file_flags = int(fdinfo_file.read().partition(b"flags:")[2].split()[0], 8)
        tool_socket, peer_socket = _create_loopback_pair(family)
        request = ConnectRequest(notification.id, *destination, is_blocking=not file_flags & os.O_NONBLOCK)
        with peer_socket:
            socket.send_fds(self._proxy_socket, [msgspec.msgpack.encode(request)], [peer_socket.fileno()])
        self._pending_by_request_id[request.id] = _PendingConnect(
            notification,
            socket_stat.st_ino,
            file_flags,
            tool_socket,
            time.monotonic() + SIGNAL_CHECK_INTERVAL_MS / 1000,
        )
        # The host serves these two addresses itself, so there is no upstream connection to wait for.
        if destination in (PROXY_ADDRESS, DNS_ADDRESS):
            self._complete_connect(request.id, 0)

    def handle_proxy_response(self) -> bool:
        """Receive a `ConnectResponse` and complete its `connect`. Return false if the host has disconnected."""
        try:
            packet = self._proxy_socket.recv(256)
        except ConnectionError:
            return False
        if packet:
            response = _decode_connect_response(packet)
            self._complete_connect(response.id, response.errno)
        return bool(packet)

    def interrupt_signaled_connects(self) -> None:
        """Interrupt each waiting `connect` whose thread has a signal to handle, and discard expired results.

        After the broker has received a call, the kernel defers signal handlers until the call returns.
        """
        now = time.monotonic()
        for request_id, pending in list(self._pending_by_request_id.items()):
            if pending.retained_result and now > pending.retained_result[1]:
                self._pending_by_request_id.pop(request_id).replacement_socket.close()
            elif now >= pending.signal_check_at:
                pending.signal_check_at = now + SIGNAL_CHECK_INTERVAL_MS / 1000
                with suppress(OSError):
                    # A signal that another thread is about to handle is not pending at two consecutive checks.
                    was_signaled = pending.is_signaled
                    pending.is_signaled = _has_pending_signal(pending.notification.thread_id)
                    if was_signaled and pending.is_signaled:
                        pending.is_signaled = False
                        pending.notification.send_response(_ERESTARTSYS)

    def _resume_pending_connect(self, notification: SeccompNotification, socket_inode: int) -> bool:
        """If this socket's `connect` was interrupted, make `notification` wait for its result and return true.

        Raise `EALREADY` if the earlier call is still waiting.
        """
        for request_id, pending in self._pending_by_request_id.items():
            if pending.original_inode == socket_inode:
                if _is_waiting(pending.notification):
                    raise OSError(errno.EALREADY, "another thread is connecting the socket")
                pending.notification = notification
                if pending.retained_result:
                    self._complete_connect(request_id, pending.retained_result[0])
                return True
        return False

    def _complete_connect(self, request_id: int, error_code: int) -> None:
        pending = self._pending_by_request_id.get(request_id)
        if pending and not _is_waiting(pending.notification):
            pending.retained_result = error_code, time.monotonic() + _RESULT_RETENTION_SECONDS
        elif pending:
            del self._pending_by_request_id[request_id]
            with pending.replacement_socket:
                try:
                    if not error_code:
                        _replace_socket(pending)
                except OSError as error:
                    error_code = error.errno or errno.EBADF
            with suppress(OSError):
                pending.notification.send_response(error_code)


def has_loopback_listener(host: str, port: int) -> bool:
    """Return whether the tool listens on this loopback address. It must be called in the tool's network namespace."""
    if not host.startswith("127.") and host not in ("::1", "0.0.0.0"):
        return False
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def _is_waiting(notification: SeccompNotification) -> bool:
    try:
        notification.validate_id()
    except FileNotFoundError:
        return False
    return True


def _has_pending_signal(thread_id: int) -> bool:
    """Return whether the thread does not block a signal that is pending for it, or for the process that it leads."""
    with open(f"/proc/{thread_id}/status", "rb", buffering=0) as status_file:
        fields = dict(re.findall(rb"\n(Tgid|SigPnd|ShdPnd|SigBlk):\t(\w+)", status_file.readall()))
    process_mask = int(fields[b"ShdPnd"], 16) if int(fields[b"Tgid"]) == thread_id else 0
    return bool((int(fields[b"SigPnd"], 16) | process_mask) & ~int(fields[b"SigBlk"], 16))


def _get_fd_path(notification: SeccompNotification, directory_name: str = "fd") -> str:
    """Return the path in /proc for the file descriptor argument of `connect`."""
    return f"/proc/{notification.thread_id}/{directory_name}/{c_int(notification.arguments[0]).value}"


def _stat_socket(notification: SeccompNotification) -> os.stat_result:
    """Return the status of the socket that `connect` refers to. Raise `EBADF` or `ENOTSOCK` if there is none."""
    try:
        stat_result = os.stat(_get_fd_path(notification))
    except FileNotFoundError:
        raise OSError(errno.EBADF, "the file descriptor is not open") from None
    if not stat.S_ISSOCK(stat_result.st_mode):
        raise OSError(errno.ENOTSOCK, "the file descriptor is not a socket")
    return stat_result


def _is_in_tcp_table(notification: SeccompNotification, socket_inode: int, family: int | None) -> bool:
    """Return whether the socket is connected, connecting or listening. The kernel scans a large hash table for this."""
    with open(f"/proc/{notification.thread_id}/net/{'tcp' if family == socket.AF_INET else 'tcp6'}", "rb") as table:
        return any(row.split()[9] == b"%d" % socket_inode for row in table)


def _replace_socket(pending: _PendingConnect) -> None:
    """Install `pending.replacement_socket` as the file descriptor that the tool passed to `connect`."""
    # Another thread may have closed the file descriptor, and opened a file that must not be replaced.
    if _stat_socket(pending.notification).st_ino != pending.original_inode:
        raise OSError(errno.EBADF, "the socket was closed during `connect`")
    replacement_fd, file_flags = pending.replacement_socket.fileno(), pending.original_file_flags
    # A security module may deny this. The connection then works, but a second `connect` does not fail.
    with suppress(OSError):
        os.fchmod(replacement_fd, REDIRECTED_SOCKET_MODE)
    os.set_blocking(replacement_fd, not file_flags & os.O_NONBLOCK)
    pending.notification.replace_fd(pending.notification.arguments[0], replacement_fd, file_flags & os.O_CLOEXEC)


def _create_loopback_pair(family: int) -> tuple[socket.socket, socket.socket]:
    """Return a socket of `family` for the tool, and its peer. They use TCP, because clients set TCP socket options."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tool_socket = socket.socket(family)
        tool_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tool_socket.connect(
            ("127.0.0.1" if family == socket.AF_INET else "::ffff:127.0.0.1", listener.getsockname()[1])
        )
        while True:
            peer_socket, client_address = listener.accept()
            # Without a network namespace, another process could have connected first.
            if client_address == ("127.0.0.1", tool_socket.getsockname()[1]):
                return tool_socket, peer_socket
            peer_socket.close()


def _read_destination(notification: SeccompNotification, family: int) -> tuple[str, int]:
    """Return the IP address and port from the `sockaddr` argument of `connect`."""
    sockaddr_size = c_int(notification.arguments[2]).value
    if not _MIN_SOCKADDR_BYTES[family] <= sockaddr_size <= _MAX_SOCKADDR_BYTES:
        raise OSError(errno.EINVAL, "the address length is invalid for the socket's address family")
    sockaddr = notification.read_memory(notification.arguments[1], sockaddr_size)
    if len(sockaddr) < sockaddr_size:
        raise OSError(errno.EFAULT, "the address extends into unmapped memory")
    if struct.unpack_from("H", sockaddr)[0] != family:
        raise OSError(errno.EAFNOSUPPORT, "the address does not match the socket's address family")
    packed_address = sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24]
    return socket.inet_ntop(family, packed_address), int.from_bytes(sockaddr[2:4], "big")
