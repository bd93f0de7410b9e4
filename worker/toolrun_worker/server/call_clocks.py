"""Keeps the timeouts of coroutines and of overlapping calls, and reports to the host which call is running.

A synchronous call that is alone in the worker needs none of this: the host kills the worker at its deadline.

A call's clock starts when the worker starts the call. A coroutine is cancelled at its deadline. While another call
blocks the main thread, a coroutine can neither proceed nor be cancelled, so the only deadline that the host enforces is
that of the call which occupies the main thread. The host bounds these reports, because a tool can forge them.
"""

from __future__ import annotations

import math
from contextvars import Context
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from toolrun_worker.attribution import CallContext, current_call
from toolrun_worker.attribution.propagation import request_tasks
from toolrun_worker.attribution.streams import send_record
from toolrun_worker.errors import LimitExceededError
from toolrun_worker.nested_calls.client import nested_call_client
from toolrun_worker.protocol.messages import CANCELLATION_GRACE_SECONDS, Request
from toolrun_worker.protocol.output_records import DEADLINE, DEADLINE_PAYLOAD, DESCRIPTOR_OWNER, NO_REQUEST_ID

if TYPE_CHECKING:
    import asyncio

# If one call blocks the main thread for this long, the time does not count for the others. Shorter steps do count, so
# that a busy worker does not extend every timeout.
_MIN_BLOCKING_SECONDS = 0.05
_CHECK_DELAY_SECONDS = 0.005


class _Clock(Struct):
    request_id: int
    started_at: float
    # When the coroutine is cancelled. After that, when its grace period ends.
    deadline: float
    grace_seconds: float
    # The value of `CallClocks._blocked_seconds` that `deadline` accounts for.
    blocked_seconds: float
    # The time spent waiting for a stalled host, as the host has reported it.
    reported_stall_seconds: float = 0
    # The waiting time that `deadline` includes: for a stalled host, and for nested calls.
    discounted_stall_seconds: float = 0
    # Set once the request has a task.
    call: CallContext | None = None
    is_cancelled: bool = False


class CallClocks:
    """The clocks of the running calls. Only the main thread may use it."""

    def __init__(self) -> None:
        self.clocks: dict[int, _Clock] = {}
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf
        # The total duration of the steps that blocked the main thread.
        self._blocked_seconds = 0.0
        # What the host knows.
        self._descriptor_owner_id = self._reported_request_id = NO_REQUEST_ID
        self._reported_deadline = 0.0
        # Whether a call has outlasted its grace period. Its deadline then stays reported until the worker is killed.
        self._overdue_request_id: int | None = None

    def attach_event_loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        """Observe each callback that `event_loop` runs, such as a step of a task."""
        import asyncio

        self._event_loop = event_loop
        handle_class: Any = asyncio.Handle
        run_handle, clocks = handle_class._run, self.clocks

        def run_handle_as_step(handle: Any) -> object:
            if not clocks or handle._loop is not event_loop:
                return run_handle(handle)
            call = handle._context.get(current_call)
            if clock := clocks.get(call.request_id) if call else None:
                if clock.blocked_seconds != self._blocked_seconds or clock.request_id != self._reported_request_id:
                    self._discount_blocking(clock)
                    self._report_deadline(clock)
                if len(clocks) == 1:
                    return run_handle(handle)
            started_at = monotonic()
            run_handle(handle)
            self.end_step(clock.request_id if clock else NO_REQUEST_ID, started_at)
            return None

        handle_class._run = run_handle_as_step

    def start_clock(self, request: Request, started_at: float, is_async: bool) -> None:
        """Start the clock of `request`. If `is_async`, the host has already allowed for the grace period."""
        grace_seconds = CANCELLATION_GRACE_SECONDS if is_async else 0.0
        deadline = started_at + request.timeout_seconds
        clock = self.clocks[request.id] = _Clock(request.id, started_at, deadline, grace_seconds, self._blocked_seconds)
        if request.is_overlapping:
            self._report_descriptor_owner()
            # If the worker exits, the host sends each call without a report to a new worker.
            overdue_request_id, self._overdue_request_id = self._overdue_request_id, None
            self._report_deadline(clock)
            if overdue_request_id is not None:
                self._report_deadline(self.clocks[overdue_request_id])
                self._overdue_request_id = overdue_request_id
        else:
            self._descriptor_owner_id = self._reported_request_id = request.id
            self._reported_deadline = deadline + grace_seconds

    def enable_cancellation(self, request_id: int) -> None:
        """Cancel the task of `request_id` at its deadline."""
        clock = self.clocks[request_id]
        clock.call = current_call.get()
        if not clock.grace_seconds:
            clock.grace_seconds = CANCELLATION_GRACE_SECONDS
            self._report_deadline(clock)
        self._schedule_check(clock.deadline)

    def cancel_task(self, request_id: int) -> None:
        """Cancel the task of `request_id`, if it has one, and start its grace period."""
        if (clock := self.clocks.get(request_id)) and not clock.is_cancelled:
            clock.is_cancelled, clock.grace_seconds = True, 0
            clock.deadline, clock.blocked_seconds = monotonic() + CANCELLATION_GRACE_SECONDS, self._blocked_seconds
            request_tasks[request_id].cancel()
            if request_id == self._reported_request_id:
                self._report_deadline(clock)
            self._schedule_check(clock.deadline)

    def end_step(self, request_id: int, started_at: float) -> None:
        """Record that `request_id`, or a background task, has occupied the main thread since `started_at`."""
        if (elapsed_seconds := monotonic() - started_at) >= _MIN_BLOCKING_SECONDS:
            self._blocked_seconds += elapsed_seconds
            if request_id in self.clocks:
                self.clocks[request_id].blocked_seconds += elapsed_seconds

    def record_host_stall(self, request_id: int, seconds: float) -> None:
        """Exclude `seconds`, for which the worker was suspended or blocked, from the clock of `request_id`."""
        if clock := self.clocks.get(request_id):
            clock.reported_stall_seconds += seconds
            self._discount_stalls(clock)

    def raise_if_timed_out(self, request_id: int) -> None:
        """Raise `LimitExceededError` if the task of `request_id` was cancelled. A caller that cancels ignores this."""
        if (clock := self.clocks.get(request_id)) and clock.is_cancelled:
            raise LimitExceededError("timeout", "a cancelled coroutine")

    def stop_clock(self, request_id: int) -> None:
        """Remove the clock of `request_id`, before its response is sent."""
        self.clocks.pop(request_id, None)
        if self._overdue_request_id == request_id:
            self._overdue_request_id = None
            self._schedule_check(0)
        if self.clocks:
            self._report_descriptor_owner()
            if self._reported_request_id == request_id:
                # Some deadline must apply, because a background task can also block the main thread.
                self._report_deadline(next(iter(self.clocks.values())), monotonic() + CANCELLATION_GRACE_SECONDS)

    def _discount_blocking(self, clock: _Clock) -> None:
        """Called when the call can proceed. A call that awaited one event throughout was not delayed by the others."""
        clock.deadline += self._blocked_seconds - clock.blocked_seconds
        clock.blocked_seconds = self._blocked_seconds

    def _discount_stalls(self, clock: _Clock) -> None:
        """A blocked write is measured by both sides, and the host's report of it may arrive after the deadline."""
        stall_seconds = max(clock.reported_stall_seconds, clock.call.stalled_seconds if clock.call else 0)
        stall_seconds += nested_call_client.get_wait_seconds(clock.request_id)
        clock.deadline += stall_seconds - clock.discounted_stall_seconds
        clock.discounted_stall_seconds = stall_seconds

    def _report_descriptor_owner(self) -> None:
        owner_id = next(iter(self.clocks)) if len(self.clocks) == 1 else NO_REQUEST_ID
        if owner_id != self._descriptor_owner_id:
            self._descriptor_owner_id = owner_id
            send_record(DESCRIPTOR_OWNER, owner_id, to_both_pipes=True)

    def _report_deadline(self, clock: _Clock, min_deadline: float = 0) -> None:
        deadline = max(clock.deadline + clock.grace_seconds, min_deadline)
        is_changed = clock.request_id != self._reported_request_id or deadline > self._reported_deadline
        if is_changed and self._overdue_request_id is None:
            self._reported_request_id, self._reported_deadline = clock.request_id, deadline
            send_record(DEADLINE, clock.request_id, DEADLINE_PAYLOAD.pack(clock.started_at, deadline))

    def _schedule_check(self, deadline: float) -> None:
        """All calls share one timer, so a call that returns in time does not create or cancel one."""
        if deadline < self._timer_deadline and (event_loop := self._event_loop):
            if self._timer:
                self._timer.cancel()
            self._timer_deadline = deadline
            self._timer = event_loop.call_later(deadline - monotonic(), self._defer_check, context=Context())

    def _defer_check(self) -> None:
        """After the main thread was blocked or suspended, ready tasks and a `HostStallRequest` must come first."""
        assert self._event_loop
        self._timer = self._event_loop.call_later(_CHECK_DELAY_SECONDS, self._check_deadlines)

    def _check_deadlines(self) -> None:
        now, self._timer_deadline = monotonic(), math.inf
        for request_id, clock in self.clocks.items():
            self._discount_stalls(clock)
            if now < clock.deadline:
                self._schedule_check(clock.deadline)
            elif clock.is_cancelled:
                self._report_deadline(clock)
                self._overdue_request_id = self._overdue_request_id or request_id
            else:
                self.cancel_task(request_id)


call_clocks = CallClocks()
