"""Lists the sockets of a network namespace with their buffer sizes, through the interface described in sock_diag(7)."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from toolrun_worker.sandbox.syscalls import syscall

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
# NLM_F_REQUEST and NLM_F_DUMP
_DUMP_FLAGS = 0x301
_NLMSG_DONE = 3
# struct nlmsghdr: length, type, flags, sequence number, port ID
_HEADER_STRUCT = struct.Struct("IHHII")
_MAX_DATAGRAM_BYTES = 2**16
_TCP_TIME_WAIT, _TCP_LISTEN = 6, 10
_ALL_STATES = 0xFFF

# UDIAG_SHOW_NAME, UDIAG_SHOW_PEER, UDIAG_SHOW_ICONS, UDIAG_SHOW_RQLEN and UDIAG_SHOW_MEMINFO
_UNIX_SHOW_FLAGS = 0x3D
# The types of the attributes in a response.
_UNIX_NAME, _UNIX_PEER, _UNIX_ICONS, _UNIX_RQLEN, _UNIX_MEMINFO = 0, 2, 3, 4, 5
_INET_MEMINFO = 7
# The sizes of `struct unix_diag_msg` and `struct inet_diag_msg`.
_UNIX_MESSAGE_BYTES, _INET_MESSAGE_BYTES = 16, 72


class UnixSocket(Struct):
    """A Unix socket that has not been closed. The kernel charges queued data to its sender."""

    inode: int
    socket_type: int
    is_listening: bool
    has_name: bool
    has_open_peer: bool
    # The kernel memory of the data that the socket has sent and that is still queued.
    buffer_bytes: int
    # The payload in the receive queue. For a listener, the number of connections that it has not accepted.
    queue_length: int
    # For a listener, how many of those connections the client has closed.
    closed_client_count: int


class IpSocket(Struct):
    """A TCP or UDP socket. Its `inode` is 0 if it has been closed, or has not been accepted."""

    inode: int
    local_port: int
    remote_port: int
    buffer_bytes: int


class SocketDiagnostics:
    """Queries the network namespace of the process in `proc_directory`. Raise `OSError` if that is not possible.

    Attributes:
        is_namespace_private: Whether that namespace differs from the calling process's.
    """

    def __init__(self, proc_directory: str) -> None:
        self.is_namespace_private = not os.path.samefile(f"{proc_directory}/ns/net", "/proc/self/ns/net")
        self._socket = _open_in_namespace(proc_directory) if self.is_namespace_private else _open_netlink_socket()

    def close(self) -> None:
        """Close the netlink socket, which keeps the namespace alive."""
        self._socket.close()

    def iterate_unix_sockets(self) -> Iterator[UnixSocket]:
        """Yield no sockets if the kernel lacks `unix_diag`."""
        request = struct.pack("BBxx3I8x", socket.AF_UNIX, 0, _ALL_STATES, 0, _UNIX_SHOW_FLAGS)
        for message, attributes in self._iterate_responses(request, _UNIX_MESSAGE_BYTES):
            socket_type, state, inode = struct.unpack_from("xBBxI", message)
            yield UnixSocket(
                inode,
                socket_type,
                is_listening=state == _TCP_LISTEN,
                has_name=_UNIX_NAME in attributes,
                has_open_peer=any(attributes.get(_UNIX_PEER, b"")),
                buffer_bytes=_sum_buffer_bytes(attributes.get(_UNIX_MEMINFO)),
                queue_length=struct.unpack_from("I", attributes[_UNIX_RQLEN])[0],
                closed_client_count=memoryview(attributes.get(_UNIX_ICONS, b"")).cast("I").tolist().count(0),
            )

    def iterate_ip_sockets(self, protocol: int) -> Iterator[IpSocket]:
        """Yield the IPv4 and IPv6 sockets of `protocol` that are connected, listening or, for UDP, bound."""
        for family in (socket.AF_INET, socket.AF_INET6):
            states = _ALL_STATES & ~(1 << _TCP_TIME_WAIT)
            request = struct.pack("BBBxI48x", family, protocol, 1 << _INET_MEMINFO - 1, states)
            for message, attributes in self._iterate_responses(request, _INET_MESSAGE_BYTES):
                local_port, remote_port = struct.unpack_from("!4xHH", message)
                (inode,) = struct.unpack_from("68xI", message)
                yield IpSocket(inode, local_port, remote_port, _sum_buffer_bytes(attributes.get(_INET_MEMINFO)))

    def _iterate_responses(self, request: bytes, message_bytes: int) -> Iterator[tuple[bytes, dict[int, bytes]]]:
        """Yield each response's fixed part, whose size is `message_bytes`, and its attributes by type."""
        header = _HEADER_STRUCT.pack(_HEADER_STRUCT.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_FLAGS, 0, 0)
        self._socket.send(header + request)
        while True:
            datagram, offset = self._socket.recv(_MAX_DATAGRAM_BYTES, socket.MSG_DONTWAIT), 0
            while offset < len(datagram):
                length, message_type, *_ = _HEADER_STRUCT.unpack_from(datagram, offset)
                # A lower type is NLMSG_ERROR.
                if message_type <= _NLMSG_DONE:
                    return
                message = datagram[offset + _HEADER_STRUCT.size : offset + length]
                yield message, _parse_attributes(message, message_bytes)
                offset += length + -length % 4


def _parse_attributes(message: bytes, offset: int) -> dict[int, bytes]:
    attributes = {}
    while offset < len(message):
        length, attribute_type = struct.unpack_from("HH", message, offset)
        attributes[attribute_type] = message[offset + 4 : offset + length]
        offset += length + -length % 4
    return attributes


def _sum_buffer_bytes(memory_info: bytes | None) -> int:
    """Add up an array of SK_MEMINFO_* values. A TCP connection that is still being established has none."""
    if not memory_info:
        return 0
    received, _, in_transit, _, _, queued, options, backlog = struct.unpack_from("8I", memory_info)
    return int(received + max(in_transit, queued) + options + backlog)


def _open_netlink_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)


def _open_in_namespace(proc_directory: str) -> socket.socket:
    """Create the netlink socket in a child process, because a process cannot leave a user namespace that it joins."""
    parent_socket, child_socket = socket.socketpair()
    with parent_socket:
        with child_socket:
            if not (child_pid := os.fork()):
                try:
                    for namespace_fd in [os.open(f"{proc_directory}/ns/{name}", 0) for name in ("user", "net")]:
                        syscall("setns", namespace_fd, 0)
                    socket.send_fds(child_socket, [b"N"], [_open_netlink_socket().detach()])
                finally:
                    os._exit(0)
        fds = socket.recv_fds(parent_socket, 1, 1)[1]
    with suppress(ChildProcessError):
        os.waitpid(child_pid, 0)
    if not fds:
        raise OSError(f"cannot join the network namespace of {proc_directory}")
    return socket.socket(fileno=fds[0])
