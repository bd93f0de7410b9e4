"""Measures the kernel memory that a process tree holds in pipes and sockets.

A buffer counts with its actual size where the kernel reports one, and otherwise with its worst case. A descriptor is
*in flight* from when it is sent over a Unix socket until it is received. /proc shows only the number of those.
"""

from __future__ import annotations

import fcntl
import functools
import os
import re
import socket
import stat
import termios
from collections.abc import Container
from contextlib import suppress
from time import monotonic

from toolrun_worker.monitor.procfs import count_descriptors_in_flight, read_proc_file
from toolrun_worker.monitor.socket_diagnostics import SocketDiagnostics, UnixSocket

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_CPU_COUNT = os.cpu_count() or 1
# The pause until the next scan is a multiple of the time that the last scan took.
_MIN_SCAN_INTERVAL = 0.05
_SCAN_INTERVAL_MULTIPLIER = 20
# The multiplier while the worker has enough descriptors to exceed its limit with buffers of the default size. There is
# no pause if the descriptors that it has opened since the last scan are enough.
_SHORT_INTERVAL_MULTIPLIER = 4
# While Unix socket buffers grow by this much between scans, a scan omits known descriptors, which are slow to list.
_MIN_RAPID_GROWTH_BYTES = 2**22
# The kernel's structures for one socket or pipe.
_OBJECT_BYTES = 4096
# Measuring a pipe adds a reader for a moment, which can delay a writer's `EPIPE`. Up to this many are ignored.
_MAX_UNMEASURED_PIPES = 16
# The kernel memory of a message with a payload of one byte.
_MIN_MESSAGE_BYTES = 1024
# One more than the default of `net.unix.max_dgram_qlen`.
_MAX_QUEUED_DATAGRAMS = 11
# SCM_MAX_FD
_MAX_DESCRIPTORS_PER_MESSAGE = 253
# With this many messages, one socket reaches the kernel's limit on descriptors in flight, which is RLIMIT_NOFILE.
_MAX_COUNTED_MESSAGES = 16
# Each CPU allocates inode numbers from its own range of this size.
_INODE_BATCH_SIZE = 1024


class KernelBufferSampler:
    """Measures one worker, periodically and whenever the system has lost enough memory for a limit to be exceeded.

    Attributes:
        is_stale: Whether the worker has run since the last scan.
        used_bytes: The result of the last scan.
    """

    def __init__(self) -> None:
        self.is_stale = False
        self.used_bytes = 0
        self._diagnostics: SocketDiagnostics | None = None
        self._scanned_at, self._scan_seconds = monotonic(), 0.0
        self._scanned_descriptor_count = 0
        # The highest value since the last scan.
        self._peak_available_bytes = 0
        # The Unix sockets that were in flight at the last scan, and that could hold further descriptors.
        self._carrier_inodes: set[int] = set()
        # A path in /proc for each known socket, by inode.
        self._socket_links: dict[int, str] = {}
        # The part of `used_bytes` that is in Unix sockets.
        self._unix_buffer_bytes = 0
        # In a shared network namespace, a socket with a lower inode is older than the worker.
        with socket.socket(socket.AF_UNIX) as new_socket:
            self._min_socket_inode = os.fstat(new_socket.fileno()).st_ino - _INODE_BATCH_SIZE * _CPU_COUNT

    def close(self) -> None:
        """Release the worker's network namespace."""
        if self._diagnostics:
            self._diagnostics.close()
            self._diagnostics = None

    def is_scan_due(self, proc_directories: list[str], unused_bytes: int) -> bool:
        """Return whether to call `scan_buffers`, if the worker may use `unused_bytes` more memory."""
        elapsed_seconds = monotonic() - self._scanned_at
        if elapsed_seconds > max(_MIN_SCAN_INTERVAL, _SCAN_INTERVAL_MULTIPLIER * self._scan_seconds):
            return True
        descriptor_count = sum(map(_count_descriptors, proc_directories))
        if elapsed_seconds < _SHORT_INTERVAL_MULTIPLIER * self._scan_seconds:
            descriptor_count -= self._scanned_descriptor_count
        if descriptor_count * _get_max_socket_bytes() > unused_bytes:
            return True
        available_bytes = 1024 * _read_number("/proc/meminfo", rb"MemAvailable: +(\d+)")
        self._peak_available_bytes = max(self._peak_available_bytes, available_bytes)
        return self._peak_available_bytes - available_bytes > unused_bytes and elapsed_seconds > self._scan_seconds

    def scan_buffers(self, proc_directories: list[str], exact: bool) -> None:
        """Set `used_bytes` to the buffers of the processes in `proc_directories`. `exact` forces a complete scan."""
        started_at = monotonic()
        self._scanned_descriptor_count = sum(map(_count_descriptors, proc_directories))
        self._peak_available_bytes = 1024 * _read_number("/proc/meminfo", rb"MemAvailable: +(\d+)")
        if not exact and self._add_rapid_growth(proc_directories):
            return
        self._unix_buffer_bytes = 0
        pipe_links, socket_links, fifo_count = _find_buffer_links(proc_directories, count_fifos=True)
        self._socket_links = socket_links
        pipe_bytes = sum(map(_measure_pipe, pipe_links.values())) if len(pipe_links) > _MAX_UNMEASURED_PIPES else 0
        socket_bytes = self._measure_sockets(socket_links) if socket_links else 0
        self.used_bytes = pipe_bytes + fifo_count * _get_max_pipe_bytes() + socket_bytes
        self.is_stale, self._scanned_at = False, monotonic()
        self._scan_seconds = self._scanned_at - started_at

    def _add_rapid_growth(self, proc_directories: list[str]) -> bool:
        """Return whether the buffers of the Unix sockets have grown rapidly. If so, update `used_bytes`."""
        if not (self._unix_buffer_bytes and (diagnostics := self._diagnostics)):
            return False
        if not diagnostics.is_namespace_private:
            known_links = set(self._socket_links.values())
            self._socket_links |= _find_buffer_links(proc_directories, count_fifos=False, skipped_links=known_links)[1]
        growth_bytes = -self._unix_buffer_bytes + sum(
            _measure_unix_socket(unix_socket)
            for unix_socket in diagnostics.iterate_unix_sockets()
            if diagnostics.is_namespace_private or unix_socket.inode in self._socket_links
        )
        if growth_bytes < _MIN_RAPID_GROWTH_BYTES:
            return False
        self._unix_buffer_bytes += growth_bytes
        self.used_bytes += growth_bytes
        # The next scan is due on the next tick.
        self._scanned_at = self._scan_seconds = 0.0
        return True

    def _measure_sockets(self, links_by_inode: dict[int, str]) -> int:
        if self._diagnostics is None:
            with suppress(OSError):
                self._diagnostics = SocketDiagnostics(next(iter(links_by_inode.values())).rpartition("/fd/")[0])
        sizes_by_inode: dict[int, int] = {}
        in_flight_count = 0
        if diagnostics := self._diagnostics:
            in_flight_count = self._measure_unix_sockets(diagnostics, links_by_inode, sizes_by_inode)
            self._unix_buffer_bytes = sum(sizes_by_inode.values())
        # The keys are "TCP", "UDP" and the start of other protocol names.
        links_by_protocol: dict[bytes, dict[int, str]] = {}
        for inode in links_by_inode.keys() - sizes_by_inode:
            with suppress(OSError):
                link = links_by_inode[inode]
                links_by_protocol.setdefault(os.getxattr(link, "system.sockprotoname")[:3], {})[inode] = link
        # These exist only if the kernel cannot list Unix sockets.
        in_flight_count += sum(map(count_descriptors_in_flight, links_by_protocol.get(b"UNI", {}).values()))
        if diagnostics:
            for name, protocol in ((b"TCP", socket.IPPROTO_TCP), (b"UDP", socket.IPPROTO_UDP)):
                if name in links_by_protocol or in_flight_count:
                    _measure_ip_sockets(diagnostics, protocol, links_by_protocol.get(name, {}), sizes_by_inode)

        used_bytes = sum(sizes_by_inode.values()) + _OBJECT_BYTES * len(sizes_by_inode.keys() | links_by_inode)
        for name, links in links_by_protocol.items():
            # The kernel does not list a TCP socket before it connects or after its connection has ended.
            unlisted_bytes = _get_max_socket_bytes() * sum(
                inode not in sizes_by_inode and _read_link(link) == f"socket:[{inode}]" for inode, link in links.items()
            )
            if unlisted_bytes and name == b"TCP":
                system_bytes = _PAGE_BYTES * _read_number("/proc/net/sockstat", rb"TCP:.* mem (\d+)")
                unlisted_bytes = min(unlisted_bytes, system_bytes)
            used_bytes += unlisted_bytes
        return used_bytes + in_flight_count * max(_get_max_pipe_bytes(), _get_max_socket_bytes())

    def _measure_unix_sockets(
        self, diagnostics: SocketDiagnostics, links_by_inode: dict[int, str], sizes_by_inode: dict[int, int]
    ) -> int:
        """Add to `sizes_by_inode`. Return the descriptors in flight, with the worst case for those that are nested."""
        in_flight_count, message_counts_by_inode = 0, {}
        for unix_socket in diagnostics.iterate_unix_sockets():
            inode, message_count = unix_socket.inode, unix_socket.queue_length
            if inode in links_by_inode or diagnostics.is_namespace_private:
                sizes_by_inode[inode] = _measure_unix_socket(unix_socket)
                # A datagram can be empty, so its socket's queue length proves nothing.
                message_count = message_count or unix_socket.socket_type != socket.SOCK_STREAM
            elif inode < self._min_socket_inode:
                continue
            if message_count and inode in links_by_inode:
                in_flight_count += count_descriptors_in_flight(links_by_inode[inode])
            elif message_count:
                message_counts_by_inode[inode] = min(message_count, _MAX_COUNTED_MESSAGES)
        if not in_flight_count:
            message_counts_by_inode.clear()
        # A socket that was created during this scan also appears not to be open, so two scans must agree.
        carrier_inodes = self._carrier_inodes & message_counts_by_inode.keys()
        self._carrier_inodes = set(message_counts_by_inode)
        if carrier_inodes and not diagnostics.is_namespace_private:
            all_proc_directories = [f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit()]
            carrier_inodes -= _find_buffer_links(all_proc_directories, count_fifos=False)[1].keys()
        nested_message_count = sum(message_counts_by_inode[inode] for inode in carrier_inodes)
        return in_flight_count + _MAX_DESCRIPTORS_PER_MESSAGE * nested_message_count


def _count_descriptors(proc_directory: str) -> int:
    """Return 0 before Linux 6.2."""
    try:
        return os.stat(f"{proc_directory}/fd").st_size
    except OSError:
        return 0


def _find_buffer_links(
    proc_directories: list[str], count_fifos: bool, skipped_links: Container[str] = ()
) -> tuple[dict[int, str], dict[int, str], int]:
    """Return a path in /proc for each pipe and for each socket, by inode, and the number of open named pipes."""
    pipe_links, socket_links, fifo_ids = {}, {}, set()
    for proc_directory in proc_directories:
        # The disk check reports a process whose descriptors are not readable.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            for name in os.listdir(f"{proc_directory}/fd"):
                if (link := f"{proc_directory}/fd/{name}") in skipped_links:
                    continue
                target = _read_link(link)
                if target.startswith("pipe:["):
                    pipe_links[int(target[6:-1])] = link
                elif target.startswith("socket:["):
                    socket_links[int(target[8:-1])] = link
                elif count_fifos and not target.startswith("anon_inode:"):
                    with suppress(OSError):
                        if stat.S_ISFIFO((stats := os.stat(link)).st_mode):
                            fifo_ids.add((stats.st_dev, stats.st_ino))
    return pipe_links, socket_links, len(fifo_ids)


def _measure_pipe(link: str) -> int:
    """Return the capacity of a pipe that holds data. An empty pipe keeps only its slots and two spare pages."""
    try:
        # The tool can replace the descriptor with one for a file that must not be opened.
        path_fd = os.open(link, os.O_PATH)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return 0
    try:
        if not _read_link(path := f"/proc/self/fd/{path_fd}").startswith("pipe:["):
            return 0
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            capacity_bytes = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
            has_data = any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
        return _OBJECT_BYTES + (capacity_bytes if has_data else capacity_bytes // 64 + 2 * _PAGE_BYTES)
    except PermissionError:
        return _get_max_pipe_bytes()
    finally:
        os.close(path_fd)


def _measure_ip_sockets(
    diagnostics: SocketDiagnostics, protocol: int, links_by_inode: dict[int, str], sizes_by_inode: dict[int, int]
) -> None:
    """Add to `sizes_by_inode`. The key 0 stands for all connections that are closed or have not been accepted."""
    ip_sockets = list(diagnostics.iterate_ip_sockets(protocol))
    ports = {ip_socket.local_port for ip_socket in ip_sockets if ip_socket.inode in links_by_inode}
    for ip_socket in ip_sockets:
        if (
            diagnostics.is_namespace_private
            or ip_socket.inode in links_by_inode
            or (not ip_socket.inode and (ip_socket.local_port in ports or ip_socket.remote_port in ports))
        ):
            size = ip_socket.buffer_bytes + (0 if ip_socket.inode else _OBJECT_BYTES)
            sizes_by_inode[ip_socket.inode] = size + (0 if ip_socket.inode else sizes_by_inode.get(0, 0))


def _measure_unix_socket(unix_socket: UnixSocket) -> int:
    return unix_socket.buffer_bytes + _estimate_orphaned_bytes(unix_socket)


def _estimate_orphaned_bytes(unix_socket: UnixSocket) -> int:
    """Return the worst case for the queued data whose sender is closed, which the kernel does not report."""
    max_bytes = _get_max_socket_bytes()
    if unix_socket.is_listening:
        return unix_socket.closed_client_count * max_bytes
    if unix_socket.socket_type == socket.SOCK_DGRAM and unix_socket.has_name:
        return _MAX_QUEUED_DATAGRAMS * max_bytes
    if unix_socket.has_open_peer:
        return 0
    is_stream = unix_socket.socket_type == socket.SOCK_STREAM
    return min(max_bytes, unix_socket.queue_length * _MIN_MESSAGE_BYTES) if is_stream else max_bytes


@functools.cache
def _get_max_pipe_bytes() -> int:
    return _read_number("/proc/sys/fs/pipe-max-size", rb"(\d+)") or 2**20


@functools.cache
def _get_max_socket_bytes() -> int:
    """A tool cannot change a buffer's size, but the last message can exceed the buffer by up to that size."""
    with socket.socket(socket.AF_UNIX) as new_socket:
        return 2 * max(new_socket.getsockopt(socket.SOL_SOCKET, size) for size in (socket.SO_SNDBUF, socket.SO_RCVBUF))


def _read_number(path: str, pattern: bytes) -> int:
    match = re.search(pattern, read_proc_file(path))
    return int(match[1]) if match else 0


def _read_link(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""
