"""The host's connection to the monitor process for one worker: the limits to enforce, and the messages for reports."""

import mmap
import os
import select
import socket
from contextlib import suppress
from itertools import count

import msgspec

from toolrun.errors import LimitExceeded
from toolrun.limits.violation import LimitViolation
from toolrun.policy import Policy
from toolrun.supervisor.homes import HomeRequest, WorkspaceHomeRequest
from toolrun.supervisor.worker_state import HIDDEN_FROM_PROC, KillCause, KillReason
from toolrun_runtimes.formatting import format_size
from toolrun_worker.monitor.disk_usage import MeasurementError, measure_directory_size
from toolrun_worker.protocol.control import MonitorConfig, UsageReport, UsageRequest, UsageViolation
from toolrun_worker.protocol.shared_page import PAGE_BYTES, SharedPage
from toolrun_worker.sandbox.syscalls import syscall

_MFD_CLOEXEC = 1
# The monitor may first have to finish a disk scan for another worker.
_RESPONSE_TIMEOUT_MILLISECONDS = 30_000
# A killed call can leave HOME above the disk limit. Within the tolerance, the worker still starts and gets some
# headroom, so that the tool can delete files.
_MIN_HOME_TOLERANCE_BYTES = 128 * 2**20
_FULL_HOME_HEADROOM_BYTES = 2**20
_WAKEUP_PACKET = msgspec.msgpack.encode(None)
_NO_RESPONSE = UsageViolation("monitor_failure", detail="the monitor process does not respond")

_decode_usage_report = msgspec.msgpack.Decoder(UsageReport).decode


def compute_disk_quota(
    tool_name: str, policy: Policy, home_path: str | None, home_request: HomeRequest | WorkspaceHomeRequest | None
) -> tuple[int, int]:
    """Return the current size of HOME, and the disk usage at which the worker is killed, both in bytes."""
    limit_bytes = int(policy.disk)
    try:
        home_bytes = measure_directory_size(home_path) if home_path else 0
    except MeasurementError as error:
        message = f"The HOME of `{tool_name}` cannot be measured ({error}). Make that directory readable, or delete it."
        raise LimitExceeded(message, limit="disk", tool=tool_name) from None
    if home_bytes > limit_bytes + max(_MIN_HOME_TOLERANCE_BYTES, limit_bytes // 4):
        violation = LimitViolation("disk", f"has {format_size(home_bytes)} in its HOME")
        message = f"`{tool_name}` {violation.format_message(policy)} Or delete files from {home_path}."
        if isinstance(home_request, WorkspaceHomeRequest):
            message = (
                f"The interpreter cannot restart: the workspace holds {format_size(home_bytes)}, and its disk limit is "
                f"{format_size(limit_bytes)}. `list_files` and `read_file` still work. Empty the large files with "
                f'`write_file(path, b"")`, delete them from {home_path}, or create a workspace with a higher `--disk` '
                "or `Policy(disk=...)`."
            )
        raise LimitExceeded(message, limit="disk", tool=tool_name)
    return home_bytes, limit_bytes if home_bytes < limit_bytes else home_bytes + _FULL_HOME_HEADROOM_BYTES


def build_monitor_config(
    policy: Policy, measured_directories: list[bytes], home_bytes: int, disk_quota_bytes: int
) -> MonitorConfig:
    """Return the limits that the monitor enforces on a worker with `policy`."""
    return MonitorConfig(
        max_memory_bytes=int(policy.memory),
        max_disk_bytes=disk_quota_bytes,
        max_processes=policy.processes,
        max_cpu_seconds=policy.cpu,
        # The reaper. With `scope="call"`, also the process that forks for each call, and the child for the next call.
        overhead_process_count=3 if policy.scope == "call" else 1,
        measured_directories=measured_directories,
        initial_disk_bytes=home_bytes,
        is_sandboxed=policy.isolate,
        has_egress_proxy=policy.uses_egress_proxy,
    )


def create_shared_page() -> tuple[SharedPage, int]:
    """Return a new shared page, and a file descriptor for it that the caller must close."""
    # The interpreters that uv installs have no `os.memfd_create`.
    fd = syscall("memfd_create", "toolrun", _MFD_CLOEXEC)
    try:
        os.write(fd, bytes(PAGE_BYTES))
        return memoryview(mmap.mmap(fd, PAGE_BYTES, trackfd=False)).cast("d"), fd
    except BaseException:
        os.close(fd)
        raise


class MonitorClient:
    """Sends requests on a non-blocking socket, which it does not own. Only `wake_monitor` is thread-safe."""

    def __init__(self, monitor_socket: socket.socket) -> None:
        self._socket = monitor_socket
        self._request_ids = count()

    def wake_monitor(self) -> None:
        """Make the monitor check the worker on every tick, without waiting for its next full scan."""
        with suppress(OSError):
            self._socket.send(_WAKEUP_PACKET)

    def request_usage(self, call_id: int | None, is_exact: bool) -> UsageReport:
        """Send a `UsageRequest`, and wait for the report. It has no violation if the monitor has exited."""
        request = UsageRequest(next(self._request_ids), call_id, is_exact)
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        with suppress(ConnectionError):
            with suppress(BlockingIOError):
                self._socket.send(msgspec.msgpack.encode(request))
            while poller.poll(_RESPONSE_TIMEOUT_MILLISECONDS):
                if not (packet := self._socket.recv(8192)):
                    raise ConnectionResetError
                # A `KeyboardInterrupt` may have left the report for an earlier request in the socket.
                if (report := _decode_usage_report(packet)).id == request.id:
                    return report
            return UsageReport(request.id, _NO_RESPONSE, 0)
        return UsageReport(request.id, None, 0)


def build_kill_reason(violation: UsageViolation | LimitViolation, policy: Policy, is_finalizing: bool) -> KillReason:
    """Return the reason for killing a worker because of `violation`, during its shutdown if `is_finalizing`."""
    if isinstance(violation, UsageViolation):
        if violation.kind == "hidden_from_proc":
            return HIDDEN_FROM_PROC
        if (limit_violation := convert_usage_violation(violation)) is None:
            description = f"was stopped because its resource usage could not be measured ({violation.detail})."
            return KillReason(KillCause.HOST_FAILURE, description)
        violation = limit_violation
    description = f"was stopped because it {violation.format_message(policy)}"
    if is_finalizing:
        return KillReason(KillCause.SHUTDOWN_LIMIT, description)
    return KillReason(KillCause.LIMIT_VIOLATION, description, violation)


def convert_usage_violation(violation: UsageViolation) -> LimitViolation | None:
    """Return the violated limit of the policy, or None if `violation` is not about the worker's resource usage."""
    match violation.kind:
        case "processes":
            return LimitViolation("processes", f"had {violation.amount:.0f} processes and threads")
        case "memory":
            return LimitViolation("memory", f"used {format_size(violation.amount)} of memory")
        case "disk":
            return LimitViolation("disk", f"stored {format_size(violation.amount)} in its {violation.detail}")
        case "cpu":
            return LimitViolation("cpu", f"used {violation.amount:.2f} s of CPU time", request_id=violation.call_id)
        case "idle_cpu":
            suggestion = "A tool must finish its work before the call returns."
            return LimitViolation("cpu", "kept using the CPU between calls", suggestion=suggestion)
        case "unmeasurable_disk":
            suggestion = "The tool must keep its directories and executables readable, and its paths under 4,096 bytes."
            description = f"prevented measurement of its disk usage ({violation.detail})"
            return LimitViolation("disk", description, suggestion=suggestion)
        case "deadline":
            suggestion = "Raise the timeout with `--timeout` or `Policy(timeout=...)`."
            return LimitViolation("timeout", "kept running after its timeout", suggestion=suggestion)
    return None
