"""`ReaperReports`: reads and stores what the reaper of one worker reports on the control socket."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import msgspec

from toolrun.supervisor.pipes import WorkerPipes
from toolrun.supervisor.worker_state import HIDDEN_FROM_PROC, KillCause, KillReason
from toolrun_worker.monitor.procfs import is_process_hidden
from toolrun_worker.protocol.control import SandboxReady, SandboxSetupFailed, StatusReport, UsageViolation, WorkerExited

_TOO_MANY_OPEN_FILES = KillReason(
    KillCause.HOST_FAILURE, "was stopped because the host has too many open files (see `ulimit -n`)."
)

_decode_status_report = msgspec.msgpack.Decoder(StatusReport).decode


class ReaperReports:
    """The transport lock guards it.

    Attributes:
        sandbox_report: The isolation mechanisms in use, as reported before any tool code ran.
        sandbox_failure: The first sandbox setup step that failed, if any.
        exit_code: None while the worker runs, and if another process has killed the reaper.
        on_listener: Called with the listening socket for the egress proxy.
        describe_violation: Converts the violation for which the monitor has killed the worker.
    """

    def __init__(self, pipes: WorkerPipes) -> None:
        self.sandbox_report: SandboxReady | None = None
        self.sandbox_failure: SandboxSetupFailed | None = None
        self.exit_code: int | None = None
        self.on_listener: Callable[[int], object] | None = None
        self.describe_violation: Callable[[UsageViolation], KillReason] | None = None
        self._pipes = pipes
        self._usage_violation: UsageViolation | None = None
        self._has_seen_connection_reset = False

    def read_report(self, kill_worker: Callable[[KillReason], object]) -> bool:
        """Read at most one report, without blocking. Return False if the reaper has exited."""
        try:
            packet, fds, flags, _ = socket.recv_fds(self._pipes.control_socket, 8192, 2)
        except BlockingIOError:
            return True
        except ConnectionResetError:
            # The reaper exited without reading its `ReaperConfig`. Linux raises this once, before it delivers the
            # queued reports. gVisor raises it on every read, after them.
            if not self._has_seen_connection_reset:
                self._has_seen_connection_reset = True
                return True
            packet, fds, flags = b"", [], 0
        report = _decode_status_report(packet) if packet else None
        if isinstance(report, SandboxReady):
            self.sandbox_report = report
            if flags & socket.MSG_CTRUNC:
                kill_worker(_TOO_MANY_OPEN_FILES)
            for fd in fds:
                os.set_inheritable(fd, False)
            if report.has_handshake_socket and not flags & socket.MSG_CTRUNC:
                self._pipes.set_handshake_socket(fds.pop())
            if self.on_listener and fds:
                self.on_listener(fds[0])
            # The monitor tests this too, but the tool could respond before the monitor has killed it.
            if is_process_hidden(report.reaper_pid):
                kill_worker(HIDDEN_FROM_PROC)
        elif isinstance(report, SandboxSetupFailed):
            self.sandbox_failure = self.sandbox_failure or report
        elif isinstance(report, WorkerExited):
            self.exit_code, self._usage_violation = report.exit_code, report.violation
        elif self.exit_code is None and self.sandbox_report and self.sandbox_report.process_group_id:
            # Another process killed the reaper. Without a PID namespace, its descendants survive that.
            with suppress(OSError):
                os.killpg(self.sandbox_report.process_group_id, signal.SIGKILL)
        return report is not None

    def get_monitor_kill_reason(self) -> KillReason | None:
        """Return why the monitor has killed the worker, or None if it has not."""
        # The monitor receives the sandbox report first, so it can kill the worker before the host has that report.
        # Only a failure of the monitor itself is then left without a reason, so that the start is retried.
        violation = self._usage_violation
        if violation and self.describe_violation and (self.sandbox_report or violation.kind != "monitor_failure"):
            return self.describe_violation(violation)
        return None
