"""Publishes the deadlines of one worker to the monitor, and decides whether a call has timed out.

The monitor suspends the worker at the published deadline, even if the host is stalled. A response that the host reads
later was therefore begun in time, and no decision depends on a time that the worker reports.
"""

import select
from time import monotonic

import msgspec

from toolrun.limits.violation import LimitViolation
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerTransport
from toolrun_worker.protocol.messages import START_REQUEST_ID, HostStallRequest
from toolrun_worker.protocol.shared_page import DEADLINE, REQUEST_ID, WAITING_SINCE

# How long a response that is incomplete at the deadline may take to arrive.
_TRANSFER_TIMEOUT_SECONDS = 1.0
_MIN_SHUTDOWN_TIMEOUT_SECONDS = 1.0
# A longer wait is reported to the worker, so that it does not cancel a coroutine for it.
_MIN_REPORTED_WAIT_SECONDS = 0.05


class DeadlineTracker:
    """The deadlines of the pending calls and of the shutdown. The caller must hold the transport lock."""

    def __init__(self, transport: WorkerTransport, timeout_seconds: float) -> None:
        self._transport = transport
        self._shutdown_timeout_seconds = max(timeout_seconds, _MIN_SHUTDOWN_TIMEOUT_SECONDS)
        # The last call that reached its deadline during the transfer of a response, and the deadline of that transfer.
        self._transfer_request_id: int | None = None
        self._transfer_deadline = 0.0

    def publish_deadline(self) -> None:
        """Write the earliest deadline to the shared page. The transport does that itself for a single call."""
        transport = self._transport
        if transport.is_finalizing:
            self.publish_shutdown_deadline(transport.stopping_since)
        elif calls := transport.protocol.pending_calls:
            transport.page[REQUEST_ID] = next(iter(calls))
            transport.page[DEADLINE] = max(min(call.deadline for call in calls.values()), self._transfer_deadline)

    def publish_shutdown_deadline(self, started_at: float) -> None:
        """Give a shutdown the limits of one more call."""
        self._transport.page[REQUEST_ID] = self._transport.protocol.last_request_id + 1
        self._transport.page[DEADLINE] = started_at + self._shutdown_timeout_seconds

    def discount_waiting_time(self) -> None:
        """Move each deadline by the time for which the worker has been waiting for the host, and publish the result."""
        transport = self._transport
        if waiting_since := transport.page[WAITING_SINCE]:
            now = monotonic()
            for call in transport.protocol.pending_calls.values():
                waiting_seconds = now - max(waiting_since, call.started_at)
                call.started_at += waiting_seconds
                call.deadline += waiting_seconds
                if waiting_seconds > _MIN_REPORTED_WAIT_SECONDS and not call.is_queued:
                    transport.send_notification(HostStallRequest, call, msgspec.msgpack.encode(waiting_seconds))
            if self._transfer_deadline > waiting_since:
                self._transfer_deadline += now - waiting_since
            if transport.is_finalizing:
                transport.stopping_since += now - max(waiting_since, transport.stopping_since)
        self.publish_deadline()
        if waiting_since:
            transport.page[WAITING_SINCE] = 0

    def find_call_timeout(self, now: float) -> LimitViolation | None:
        """Return the violation of a call whose deadline has passed, unless its response may be on its way."""
        transport = self._transport
        violation = find_timeout_violation(list(transport.protocol.pending_calls.values()), now)
        if violation is None or now < self._transfer_deadline:
            return None
        # The worker is suspended, so a caller will empty the pipe.
        if any(fd == transport.pipes.response_fd and mask & select.EPOLLIN for fd, mask in transport.poll_io(0)):
            return None
        if transport.protocol.frame_reader.has_incomplete_frame and violation.request_id != self._transfer_request_id:
            self._transfer_request_id, self._transfer_deadline = violation.request_id, now + _TRANSFER_TIMEOUT_SECONDS
            self.publish_deadline()
            return None
        return violation

    def find_shutdown_timeout(self, now: float) -> LimitViolation | None:
        """Return the violation of a worker that has been finalizing its tool for too long."""
        elapsed_seconds = now - self._transport.stopping_since
        if elapsed_seconds < self._shutdown_timeout_seconds or self._transport.reports.exit_code is not None:
            return None
        return LimitViolation("timeout", f"was still running threads or exit handlers after {elapsed_seconds:.2f} s")


def find_timeout_violation(calls: list[PendingCall], now: float) -> LimitViolation | None:
    """Return the violation of the first of `calls` whose deadline has passed."""
    for call in calls:
        if now >= call.deadline:
            is_loading = call.id == START_REQUEST_ID
            activity = "being imported" if is_loading else "running"
            return LimitViolation(
                "setup_timeout" if is_loading else "timeout",
                f"was still {activity} after {now - call.started_at:.2f} s",
                limit_value=round(call.timeout_seconds, 6),
                request_id=call.id,
            )
    return None
