"""The monitor's state for one worker.

A worker that exceeds a usage limit is killed. A worker that reaches its deadline is only stopped with SIGSTOP, because
its response may be in a pipe that the host has not read. The host then either kills it or moves the deadline.

A worker is *waiting for the host* while it is stopped, and while the host is stalled and either a pipe is full or the
tool has a socket that the host's egress proxy may serve. The monitor publishes when that began, and the host does not
count that time against a timeout.
"""

from __future__ import annotations

import mmap
import os
import select
import socket
from contextlib import suppress
from math import inf

import msgspec

from toolrun_worker.monitor.limit_checker import LimitChecker
from toolrun_worker.monitor.process_tree import ProcessTreeSampler
from toolrun_worker.monitor.procfs import is_process_hidden
from toolrun_worker.protocol.control import (
    MAX_PACKET_BYTES,
    MonitorConfig,
    RecountMappings,
    SandboxReady,
    SuspendTree,
    UsageReport,
    UsageRequest,
    UsageViolation,
)
from toolrun_worker.protocol.shared_page import DEADLINE, HAS_UNSENT_REQUEST, HEARTBEAT, PAGE_BYTES, WAITING_SINCE

_IDLE_AFTER_SECONDS = 0.3
# The host is stalled if its heartbeat is older than this.
_HOST_STALL_SECONDS = 0.03
# A tool can resume itself, for example with a timer that sends SIGCONT.
# It is killed if this many checks find that it has run.
_MAX_RUNS_WHILE_SUSPENDED = 25

_encode_message = msgspec.msgpack.encode
_decode_sandbox_report = msgspec.msgpack.Decoder(SandboxReady).decode
_decode_usage_request = msgspec.msgpack.Decoder(UsageRequest | None).decode


class MonitoredWorker:
    """One worker, from its registration until the host closes `host_socket`. `MonitorConfig` documents `fds`."""

    def __init__(self, config: MonitorConfig, fds: list[int]) -> None:
        host_fd, reaper_fd, page_fd, *self._pipe_fds = fds
        self.host_socket = socket.socket(fileno=host_fd)
        self.reaper_socket = socket.socket(fileno=reaper_fd)
        self.host_socket.setblocking(False)
        self.reaper_socket.setblocking(False)
        self._page = memoryview(mmap.mmap(page_fd, PAGE_BYTES)).cast("d")
        os.close(page_fd)
        self._config = config
        self._scratch_fds: list[int] = []
        # None until the sandbox is ready, and after the worker has exited or has been killed.
        self._limit_checker: LimitChecker | None = None
        self._violation: UsageViolation | None = None
        self._is_suspended = False
        self._suspended_run_count = 0
        self._last_unblocked_at = 0.0

    def receive_sandbox_report(self) -> bool:
        """Read from `reaper_socket`, and start measuring. Return False if the reaper has exited."""
        try:
            packet, fds, _, _ = socket.recv_fds(self.reaper_socket, 8192, 1)
        except ConnectionError:
            packet, fds = b"", []
        if not packet:
            self._stop_measuring()
            return False
        report, self._scratch_fds = _decode_sandbox_report(packet), fds
        if is_process_hidden(report.reaper_pid):
            self.kill_tree(UsageViolation("hidden_from_proc"))
        else:
            # A worker with namespaces has no process group, and its scratch directory is a tmpfs.
            tmpfs_fd = fds[0] if report.process_group_id is None else None
            self._limit_checker = LimitChecker(
                self._config, self._page, report.reaper_pid, tmpfs_fd, self._request_recount, report.handshake_inode
            )
        return True

    def handle_host_request(self) -> bool:
        """Read from `host_socket`, and answer a `UsageRequest`. Return False if the host has closed the socket."""
        try:
            packet = self.host_socket.recv(MAX_PACKET_BYTES)
        except ConnectionError:
            return False
        if packet and (request := _decode_usage_request(packet)):
            memory_bytes = 0
            try:
                memory_bytes = self._run_requested_check(request)
            except Exception as error:
                self.handle_failure(error)
            with suppress(OSError):
                self.host_socket.send(_encode_message(UsageReport(request.id, self._violation, memory_bytes)))
        return bool(packet)

    def enforce_limits(self, now: float, is_active: bool) -> bool:
        """Run the periodic checks. `is_active` is the previous result: whether to run them on every tick."""
        limit_checker, page = self._limit_checker, self._page
        if limit_checker is None:
            return False
        # For an idle worker, this test is the whole cost of a check.
        if not is_active and page[DEADLINE] in (0, inf) and limit_checker.is_usage_unchanged():
            return False
        self._enforce_deadline(limit_checker.process_tree, now)
        if violation := limit_checker.run_periodic_check(now):
            self.kill_tree(violation)
        return bool(page[HEARTBEAT]) or now < limit_checker.last_active_at + _IDLE_AFTER_SECONDS

    def handle_failure(self, error: Exception) -> None:
        """Kill a worker whose check has raised `error`."""
        self.kill_tree(UsageViolation("monitor_failure", detail=ascii(error)[:300]))

    def kill_tree(self, violation: UsageViolation) -> None:
        """Make the reaper kill the process tree and report `violation` to the host. Only the first call has effect."""
        if self._violation is None:
            self._violation = violation
            self._stop_measuring()
            with suppress(OSError):
                self.reaper_socket.send(_encode_message(violation))
            # If the packet could not be sent, EOF has the same effect.
            with suppress(OSError):
                self.reaper_socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Close all file descriptors, which kills the process tree if it still exists."""
        self._stop_measuring()
        self.host_socket.close()
        self.reaper_socket.close()
        # The mapping has its own descriptor.
        self._page.release()
        for fd in (*self._pipe_fds, *self._scratch_fds):
            os.close(fd)

    def _stop_measuring(self) -> None:
        if self._limit_checker:
            self._limit_checker.close()
            self._limit_checker = None

    def _request_recount(self) -> None:
        with suppress(ConnectionError):
            self.reaper_socket.send(_encode_message(RecountMappings()))

    def _run_requested_check(self, request: UsageRequest) -> int:
        """Return the memory in bytes if `request` asks for it, or else 0."""
        if (limit_checker := self._limit_checker) is None:
            return 0
        violation = limit_checker.check_usage(request.is_exact)
        if request.call_id is not None:
            violation = violation or limit_checker.check_call_cpu(request.call_id)
        memory_bytes = limit_checker.measure_memory() if request.call_id is None else 0
        if violation:
            self.kill_tree(violation)
        return memory_bytes

    def _enforce_deadline(self, process_tree: ProcessTreeSampler, now: float) -> None:
        page = self._page
        # The host moves `DEADLINE` before it resets `WAITING_SINCE`, so they are read in the opposite order.
        waiting_since, deadline, heartbeat = page[WAITING_SINCE], page[DEADLINE], page[HEARTBEAT]
        is_overdue = 0 < deadline <= now
        # The host sends no heartbeat for a call without a timeout.
        if deadline and not waiting_since and (heartbeat or deadline < inf):
            if now > heartbeat + _HOST_STALL_SECONDS and self._is_blocked_by_host(process_tree):
                page[WAITING_SINCE] = max(heartbeat, self._last_unblocked_at) or now
            elif is_overdue:
                page[WAITING_SINCE] = now
            self._last_unblocked_at = now
        if is_overdue != self._is_suspended:
            self._suspended_run_count = 0
        elif is_overdue and process_tree.has_tool_run_since_sample():
            self._suspended_run_count += 1
        # A SIGCONT discards a pending SIGSTOP, so a process can stay asleep without having run.
        elif not is_overdue or process_tree.is_tool_stopped:
            return
        if self._suspended_run_count > _MAX_RUNS_WHILE_SUSPENDED:
            self.kill_tree(UsageViolation("deadline"))
            return
        self._is_suspended = is_overdue
        with suppress(ConnectionError):
            self.reaper_socket.send(_encode_message(SuspendTree(is_overdue)))

    def _is_blocked_by_host(self, process_tree: ProcessTreeSampler) -> bool:
        if self._page[HAS_UNSENT_REQUEST] or any(map(_is_pipe_full, self._pipe_fds)):
            return True
        return self._config.has_egress_proxy and any(map(_has_tcp_socket, process_tree.proc_directories))


def _has_tcp_socket(proc_directory: str) -> bool:
    with suppress(OSError):
        for name in os.listdir(f"{proc_directory}/fd"):
            # Only a socket has this attribute.
            with suppress(OSError):
                if os.getxattr(f"{proc_directory}/fd/{name}", "system.sockprotoname").startswith(b"TCP"):
                    return True
    return False


def _is_pipe_full(read_fd: int) -> bool:
    """Poll a temporary write end. A permanent one would hide EOF from the host, and a byte count is not conclusive."""
    try:
        write_fd = os.open(f"/proc/self/fd/{read_fd}", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    poller = select.poll()
    poller.register(write_fd, select.POLLOUT)
    is_full = not poller.poll(0)
    os.close(write_fd)
    return is_full
