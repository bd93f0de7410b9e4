"""`CallInterrupter`: interrupts a call with SIGINT, so that its worker and the worker's state can survive a timeout.

Signals are sent only under the transport lock while the call is pending, so none arrives after the next request. The
worker ignores them outside a call and after the first, so they are repeated until it responds.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from toolrun.limits.violation import LimitViolation
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerTransport
from toolrun.supervisor.worker_state import CALL_CANCELLED, WorkerState
from toolrun_worker.protocol.messages import CANCELLATION_GRACE_SECONDS
from toolrun_worker.sandbox.syscalls import syscall

_POLL_SECONDS = 0.05
# In the fields of /proc/PID/stat that follow the command name.
_PARENT_PID_INDEX, _START_TIME_INDEX = 1, 19


class CallInterrupter:
    """Interrupts the calls of a worker that runs one at a time. A call that outlasts its grace period is killed.

    Attributes:
        call_started_at: The `CLOCK_BOOTTIME` at which the current call was sent. The caller sets it.
        interrupted_request_id: The last call that was interrupted.
        timeout_violation: Set if that call was interrupted because of its timeout.
    """

    def __init__(self, transport: WorkerTransport) -> None:
        self.call_started_at = 0.0
        self.interrupted_request_id: int | None = None
        self.timeout_violation: LimitViolation | None = None
        self._transport = transport

    def interrupt_call(self, call: PendingCall, violation: LimitViolation | None = None) -> None:
        """Start the grace period of `call`, and signal the worker and the processes that the call has started."""
        with self._transport.lock:
            if call.id in self._transport.protocol.pending_calls and call.id != self.interrupted_request_id:
                self.interrupted_request_id, self.timeout_violation = call.id, violation
                call.deadline = time.monotonic() + CANCELLATION_GRACE_SECONDS
                self._send_signals(includes_descendants=True)

    def filter_violation(self, violation: LimitViolation | None) -> LimitViolation | None:
        """Take the watchdog's result for one tick, and return the violation for which it must kill the worker."""
        call = next(iter(self._transport.protocol.pending_calls.values()), None)
        if call is None:
            return None
        if call.id != self.interrupted_request_id:
            if violation:
                self.interrupt_call(call, violation)
            return None
        if not violation:
            self._send_signals(includes_descendants=False)
            return None
        if not self.timeout_violation:
            self._transport.kill(CALL_CANCELLED)
        return self.timeout_violation

    def wait_for_interrupted_call(self, call: PendingCall) -> None:
        """Block until the worker has responded or exited. A `KeyboardInterrupt` may have discarded its events."""
        while call.id in self._transport.protocol.pending_calls and not self._transport.has_exited:
            self._transport.wait_and_process_io(_POLL_SECONDS)

    def _send_signals(self, includes_descendants: bool) -> None:
        report = self._transport.reports.sandbox_report
        if report is None or self._transport.state is not WorkerState.RUNNING:
            return
        # The worker is the reaper's first child. Any others are orphans.
        for worker_pid in _list_child_pids(report.reaper_pid)[:1]:
            _interrupt_process(worker_pid, report.reaper_pid, min_start_ticks=0)
            # The worker ignores SIGINT while it waits in `os.system`. Processes of earlier calls keep running.
            start_ticks = int(self.call_started_at * os.sysconf("SC_CLK_TCK"))
            parent_pids = [worker_pid] if includes_descendants else []
            descendants = []
            for parent_pid in parent_pids:
                for pid in _list_child_pids(parent_pid):
                    if _is_recent_child(pid, parent_pid, start_ticks):
                        parent_pids.append(pid)
                        descendants.append((pid, parent_pid))
            for pid, parent_pid in reversed(descendants):
                _interrupt_process(pid, parent_pid, start_ticks)


def _list_child_pids(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(field) for field in Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split()]
    return []


def _is_recent_child(pid: int, parent_pid: int, min_start_ticks: int) -> bool:
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[_PARENT_PID_INDEX]) == parent_pid and int(fields[_START_TIME_INDEX]) >= min_start_ticks
    return False


def _interrupt_process(pid: int, parent_pid: int, min_start_ticks: int) -> None:
    """The check follows `pidfd_open`, so a process that has reused `pid` is never signalled."""
    with suppress(OSError):
        pidfd = syscall("pidfd_open", pid, 0)
        try:
            if _is_recent_child(pid, parent_pid, min_start_ticks):
                syscall("pidfd_send_signal", pidfd, int(signal.SIGINT), 0, 0)
        finally:
            os.close(pidfd)
