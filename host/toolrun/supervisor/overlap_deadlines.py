"""`OverlapDeadlines`: sets the deadlines of calls that overlap in one worker.

Exactly one pending call has a finite `deadline`: the one that occupies the worker's main thread, and that is therefore
at fault if the worker has to be killed. The worker reports which call that is, and cancels coroutines by itself.

The reports are untrusted. Once no request is sent or answered, they can postpone the kill by at most the sum of the
pending calls' timeouts and grace periods.
"""

import math
from time import monotonic
from typing import TYPE_CHECKING

from toolrun_worker.protocol.messages import CANCELLATION_GRACE_SECONDS

if TYPE_CHECKING:
    from toolrun.supervisor.protocol import PendingCall


class OverlapDeadlines:
    """The deadlines of the `pending_calls` of one worker. A call that is alone needs only its initial deadline."""

    def __init__(self, pending_calls: dict[int, PendingCall]) -> None:
        self._pending_calls = pending_calls
        # The call with the finite deadline. If it is not pending, the oldest pending call has that deadline.
        self._running_request_id: int | None = None
        # When a request was last sent or answered while another was pending.
        self._last_activity_at = 0.0

    def enqueue_call(self, call: PendingCall) -> None:
        """Pause the clock of `call`, which was sent while others are pending, until the worker starts it."""
        call.deadline, call.is_queued, self._last_activity_at = math.inf, True, call.started_at

    def handle_response(self, call: PendingCall) -> None:
        """Update the deadlines after `call` was removed, while other calls are still pending."""
        self._last_activity_at = now = monotonic()
        if call.deadline < math.inf:
            oldest_call = next(iter(self._pending_calls.values()))
            oldest_call.deadline, self._running_request_id = now + _get_max_duration(oldest_call), oldest_call.id

    def apply_report(self, call: PendingCall, started_at: float, deadline: float) -> None:
        """Apply the worker's report that `call` is running. In each `min` and `max`, a NaN is ignored."""
        now = monotonic()
        if call.is_queued:
            call.started_at, call.is_queued = max(call.started_at, min(now, started_at)), False
        deadline = min(now + _get_max_duration(call), deadline)
        last_activity_at = max(self._last_activity_at, call.started_at)
        if deadline > last_activity_at + _get_max_duration(call):
            deadline = min(last_activity_at + sum(map(_get_max_duration, self._pending_calls.values())), deadline)
        if call.deadline < math.inf:
            # The report may predate an extension for the time that the worker waited for the host.
            deadline = max(call.deadline, deadline)
        previous_call = self._pending_calls.get(self._running_request_id or -1)
        (previous_call or next(iter(self._pending_calls.values()))).deadline = math.inf
        call.deadline, self._running_request_id = max(call.started_at, deadline), call.id


def _get_max_duration(call: PendingCall) -> float:
    return call.timeout_seconds + CANCELLATION_GRACE_SECONDS
