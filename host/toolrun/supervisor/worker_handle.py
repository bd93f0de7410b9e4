"""`WorkerHandle`: the interface to one worker, from its start until its file descriptors are closed.

All methods are thread-safe. `kill`, `request_shutdown` and `close` are idempotent, so a caller can repeat them after
a `KeyboardInterrupt`. In a forked child of the host, `reset_after_fork` closes the handle and leaves the worker to
the parent.
"""

import signal
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import cache
from math import inf
from socket import socket
from time import monotonic
from types import ModuleType
from typing import TYPE_CHECKING

from toolrun.limits.violation import LimitViolation
from toolrun.permissions.denials import AccessiblePaths, build_denials
from toolrun.policy import Policy
from toolrun.supervisor.deadlines import DeadlineTracker
from toolrun.supervisor.locks import InterruptSafeLock
from toolrun.supervisor.monitor_client import MonitorClient, build_kill_reason, convert_usage_violation
from toolrun.supervisor.protocol import NestedPayload, PendingCall
from toolrun.supervisor.transport import WorkerTransport, WorkerUnavailableError
from toolrun.supervisor.watchdog import watchdog
from toolrun.supervisor.worker_state import KillCause, KillReason, WorkerState
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME
from toolrun_worker.protocol.control import FLUSH_FAILED_EXIT_CODE, SandboxReady, SandboxSetupFailed, UsageReport
from toolrun_worker.protocol.messages import CancelRequest, DeniedAccess, LoadResult, Request
from toolrun_worker.protocol.shared_page import HEARTBEAT

if TYPE_CHECKING:
    from toolrun.supervisor.command_channel import CommandChannel
    from toolrun.supervisor.fork_handshake import ForkHandshake
    from toolrun.supervisor.grant_monitor import GrantMonitor
    from toolrun.supervisor.interruption import CallInterrupter
    from toolrun.supervisor.live_channel import LiveChannel
    from toolrun.supervisor.live_output import CallListener

# How long a killed worker may stay in `STOPPING` before the kill is repeated, and before its reaper is killed.
_KILL_TIMEOUT_SECONDS = 1.0
_REAPER_TIMEOUT_SECONDS = 10.0
_IDLE_AFTER_SECONDS = 0.3

# Every call tests the state, and a global is faster to load than an enum member.
_RUNNING = WorkerState.RUNNING


class WorkerHandle:
    """One worker: its requests, state, limits and cleanup.

    Attributes:
        policy: The effective policy, including stored grants.
        accessible_paths: The paths that the sandbox allows, used to explain denials.
        epoll_fd: Readable if the worker has sent data or has exited.
        async_tool_names: The tools whose calls may run concurrently in this worker.
        tool_summaries: The redacted `LoadResult.tool_summaries`.
        fork_handshake: Set if the worker is a template. It must precede each request.
        grant_monitor: None if the worker has no path grants.
        interrupter: Set by `enable_interruption`.
        command_channel: Set by `enable_commands`.
        replaced_path: The granted or protected path whose replacement is the reason for stopping the worker.
        is_detached: Whether no caller uses the worker any more, so the watchdog closes it when it exits.
        is_exit_reported: Whether a caller has received an error that reports the worker's exit.
        logged_warnings: The warnings from the worker that have been logged.
        close_callbacks: Functions that `close` calls, in reverse order.
        wait_for_response: Dispatches the events of a call in the current thread until the call is done. It is a bound
            method of the transport, because a delegating method would add 1% to the time of a short call.
    """

    def __init__(
        self,
        transport: WorkerTransport,
        policy: Policy,
        accessible_paths: AccessiblePaths,
    ) -> None:
        self.policy = policy
        self.accessible_paths = accessible_paths
        self.epoll_fd = transport.epoll.fileno()
        self.async_tool_names: frozenset[str] = frozenset()
        self.tool_summaries: dict[str, str] | None = None
        self.fork_handshake: ForkHandshake | None = None
        self.grant_monitor: GrantMonitor | None = None
        self.interrupter: CallInterrupter | None = None
        self.command_channel: CommandChannel | None = None
        self.replaced_path: str | None = None
        self.is_detached = False
        self.is_exit_reported = False
        self.logged_warnings: set[DeniedAccess] = set()
        self.close_callbacks: list[Callable[[], object]] = []
        self.wait_for_response: Callable[[PendingCall], None] = transport.wait_as_only_caller
        self._transport = transport
        self._live_channel: LiveChannel | None = None
        self._send_to_worker = transport.send_request
        self._deadlines = DeadlineTracker(transport, policy.timeout)
        self._monitor = MonitorClient(transport.pipes.monitor_socket)
        # Guards `_monitor`, and keeps `close` from closing a file descriptor that a check is using.
        self._lock = InterruptSafeLock()
        self._is_reusable = True
        # Whether the watchdog checks this worker on every tick. Changes only under the transport lock.
        self._is_polled_every_tick = False
        # When the watchdog last saw a new request, and the ID of that request.
        self._last_active_at, self._last_seen_request_id = 0.0, -1
        transport.reports.describe_violation = lambda violation: build_kill_reason(
            violation, policy, transport.is_shutdown_requested
        )
        transport.protocol.output_router.log.build_denials = lambda tool_name, denied_accesses: build_denials(
            tool_name, denied_accesses, policy, accessible_paths, ""
        )

    @property
    def state(self) -> WorkerState:
        """The lifecycle state, as of the last read from the worker."""
        return self._transport.state

    def collect_proxy_diagnostics(self, call: PendingCall) -> list[DeniedAccess]:
        """Return what the egress proxy observed during `call` that may explain its failure."""
        collect_reports = self._transport.collect_proxy_diagnostics
        reports = collect_reports(call.started_at - call.paused_seconds) if collect_reports else []
        return [DeniedAccess("network", report.encode()) for report in reports]

    @property
    def has_exited(self) -> bool:
        """Whether `state` is `EXITED` or `CLOSED`."""
        return self._transport.has_exited

    @property
    def accepts_calls(self) -> bool:
        """Whether the worker is running, and is not a single-use worker that has received its one request."""
        return self._transport.state is _RUNNING and (self._is_reusable or not self.request_count)

    @property
    def kill_reason(self) -> KillReason | None:
        """Why the host killed the worker. None if it is running, exited by itself or was shut down."""
        return self._transport.kill_reason

    @property
    def is_killed_externally(self) -> bool:
        """Whether the worker has died from a SIGKILL that the host did not send."""
        return not self.kill_reason and self._transport.reports.exit_code == -signal.SIGKILL

    @property
    def is_shutdown_incomplete(self) -> bool:
        """Whether the worker has exited after `request_shutdown` without finalizing its tool."""
        return self._transport.is_shutdown_requested and self.has_exited and self._transport.reports.exit_code != 0

    @property
    def request_count(self) -> int:
        """The number of requests sent since the tool was loaded."""
        return self._transport.protocol.last_request_id

    @property
    def pending_call_count(self) -> int:
        """The number of requests that have no response yet."""
        return len(self._transport.protocol.pending_calls)

    @property
    def sandbox_report(self) -> SandboxReady | None:
        """The isolation mechanisms in use, as reported before any tool code ran."""
        return self._transport.reports.sandbox_report

    @property
    def sandbox_failure(self) -> SandboxSetupFailed | None:
        """The sandbox setup step that failed, if any."""
        return self._transport.reports.sandbox_failure

    @property
    def handshake_socket(self) -> socket | None:
        """The socket of a template, or of a worker that runs a `StreamingCommandSpec`."""
        return self._transport.pipes.handshake_socket

    def set_denial_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback`, which must not block, after the egress proxy or the worker has reported a denial."""
        self._transport.protocol.output_router.on_denial = callback

    def finish_loading(self, start_call: PendingCall, load_result: LoadResult) -> None:
        """Apply the response to the start request. The first call receives the output of the import."""
        self._is_reusable = load_result.is_reusable
        self.tool_summaries = start_call.redactor.redact_value(load_result.tool_summaries)
        if self.policy.scope != "call":
            self.async_tool_names = frozenset(load_result.async_tool_names)
        elif self._is_reusable and (handshake_socket := self._transport.pipes.handshake_socket):
            from toolrun.supervisor.fork_handshake import ForkHandshake

            self.fork_handshake = ForkHandshake(self._transport, handshake_socket)
        else:
            self._is_reusable = False
        if self.async_tool_names:
            self.wait_for_response = self._transport.wait_as_concurrent_caller
        with self._transport.lock:
            protocol = self._transport.protocol
            protocol.async_tool_names = frozenset(load_result.async_tool_names)
            protocol.unclaimed_output = start_call.captured_output or protocol.unclaimed_output

    def allow_concurrent_readers(self) -> None:
        """Make later blocking calls wake up even if another thread reads their response."""
        if self.wait_for_response == self._transport.wait_as_only_caller:
            self.wait_for_response = self._transport.wait_as_concurrent_caller

    def enable_live_output(self, listener: CallListener, alias: str | None) -> None:
        """Pass the output and progress of each later call to `listener`, under the name `alias` if there is one."""
        from toolrun.supervisor.live_channel import LiveChannel

        self._live_channel = LiveChannel(self._transport, listener, alias)
        self.wait_for_response = self._live_channel.wait_for_response
        self._send_to_worker = self._live_channel.send_request

    def enable_interruption(self) -> None:
        """Interrupt a call at its deadline, and kill the worker only if that fails. Calls must not overlap."""
        from toolrun.supervisor.interruption import CallInterrupter

        self.interrupter = CallInterrupter(self._transport)

    def enable_commands(self) -> None:
        """Connect to the command server of a workspace. Commands do not occupy the worker."""
        from toolrun.supervisor.command_channel import CommandChannel

        self.command_channel = CommandChannel(self._transport, int(self.policy.output))
        self.async_tool_names |= {COMMAND_TOOL_NAME}

    def send_request(
        self, request_type: type[Request], tool_name: str, payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Send a request without blocking. The watchdog kills the worker if `timeout_seconds` elapse first.

        Raises:
            WorkerUnavailableError: The worker is not running, and the request did not start.
        """
        # Before the request, in case the host stalls after it. Again afterwards, in case the watchdog has undone it.
        if not self._is_polled_every_tick:
            self.enable_fast_polling()
        call = self._send_to_worker(request_type, tool_name, payload, timeout_seconds)
        if not self._is_polled_every_tick:
            self.enable_fast_polling()
        if type(payload) is NestedPayload:
            payload.open_channel(self, call)
        return call

    def check_protected_paths(self, is_call_start: bool = True) -> None:
        """Kill the worker if one of its protected paths has changed. Only a `ProtectedWorkerHandle` has any."""

    def raise_if_unstarted(self, call: PendingCall) -> None:
        """Raise `WorkerUnavailableError` if the worker exited while the aborted `call` was queued in it."""
        # Without an exit code, the worker may have outlived the last read of its reports.
        if call.is_queued and self._transport.reports.exit_code is not None:
            is_cancelled = self.kill_reason and self.kill_reason.cause is KillCause.CALLER_REQUEST
            # The caller of the started call reports the loss of state, possibly after this call is queued again.
            if self._transport.protocol.has_aborted_started_call and not is_cancelled:
                self.is_exit_reported = True
            raise WorkerUnavailableError

    def set_deadline(self, call: PendingCall, deadline: float) -> None:
        """Move the deadline of `call` to a `time.monotonic()` value. `math.inf` disables it."""
        with self._transport.lock:
            call.deadline = deadline
            self._deadlines.publish_deadline()

    def wait_for_response_async(self, call: PendingCall) -> Awaitable[None]:
        """Like `wait_for_response`, for a task in an event loop."""
        if self._live_channel:
            return self._live_channel.wait_for_response_async(call)
        return _import_async_wait().wait_for_response(self._transport, call)  # type: ignore[no-any-return]

    async def cancel_async_call(self, call: PendingCall, timeout_seconds: float) -> None:
        """Cancel the call of an `async def` tool, and wait at most `timeout_seconds` for its response."""
        self._transport.send_notification(CancelRequest, call)
        await _import_async_wait().wait_with_timeout(self._transport, call, timeout_seconds)

    def kill(self, reason: KillReason, pending_request_id: int | None = None) -> None:
        """Kill the process tree of a running worker, without waiting for it to exit.

        If `pending_request_id` is set, do nothing unless that request still has no response.
        """
        self._transport.kill(reason, pending_request_id)

    def kill_for_violation(self, violation: LimitViolation, pending_request_id: int | None = None) -> None:
        """Like `kill`, with `violation` as the reason."""
        self.kill(build_kill_reason(violation, self.policy, is_finalizing=False), pending_request_id)

    def request_shutdown(self) -> None:
        """Make an idle worker finalize its tool and exit, or kill a busy one. Does not wait."""
        with self._transport.lock:
            self.enable_fast_polling()
            if self._transport.state is _RUNNING and not self.pending_call_count:
                self._deadlines.publish_shutdown_deadline(monotonic())
            self._transport.request_shutdown()

    def wait_for_exit(self) -> None:
        """Block until all processes of the worker have exited."""
        self._transport.wait_for_exit()

    def describe_exit(self) -> str:
        """Return the text that completes the sentence "The worker ...", including the full stop."""
        if self.kill_reason:
            return self.kill_reason.description
        exit_code = self._transport.reports.exit_code
        if self.replaced_path and not self.is_shutdown_incomplete:
            return f"was stopped because the granted path {self.replaced_path} was replaced or deleted."
        if exit_code is None:
            return "was killed by another process."
        if exit_code == FLUSH_FAILED_EXIT_CODE and self._transport.is_shutdown_requested:
            return "could not write the buffered data of a file."
        if exit_code >= 0:
            return f"exited with code {exit_code}."
        signal_number = -exit_code
        name = signal.Signals(signal_number).name if signal_number in signal.Signals else f"signal {signal_number}"
        return f"was terminated by {name} ({signal.strsignal(signal_number)})."

    def close(self) -> None:
        """Close the file descriptors and run `close_callbacks`."""
        with self._lock:
            self._transport.close()
            with ExitStack() as callbacks:
                for callback in self.close_callbacks:
                    callbacks.callback(callback)
                self.close_callbacks = []

    def reset_after_fork(self) -> None:
        """Close the handle without its callbacks, because the parent owns the processes and directories."""
        # Another thread of the parent may have held the locks.
        self._lock, self._transport.lock, self.close_callbacks = InterruptSafeLock(), InterruptSafeLock(), []
        self._transport.close()

    def check_call_limits(self, call: PendingCall, exact: bool) -> LimitViolation | None:
        """Check the limits as `call` ends, so that a violation is attributed to it and not to the idle worker."""
        with self._lock:
            if self.state is WorkerState.CLOSED or not (violation := self._request_usage(call.id, exact).violation):
                return None
        # The monitor may have killed the worker for another call, or after this one.
        if violation.kind == "idle_cpu" or violation.call_id not in (None, call.id):
            return None
        return convert_usage_violation(violation)

    def measure_memory_bytes(self) -> int:
        """Return the physical memory of the process tree, or 0 if it has exited."""
        with self._lock:
            return 0 if self.has_exited else self._request_usage(None, exact=False).memory_bytes

    def run_watchdog_check(self) -> bool:
        """Process I/O, and kill the worker if it has missed a deadline. Return whether to check it on every tick."""
        transport = self._transport
        with self._lock:
            if transport.state is WorkerState.CLOSED:
                return False
            transport.process_io_for_watchdog()
            with transport.lock:
                # A stall after this line must not count against a deadline before it has been discounted.
                now = monotonic()
                self._deadlines.discount_waiting_time()
                transport.page[HEARTBEAT] = now
                if transport.state is _RUNNING:
                    violation = self._deadlines.find_call_timeout(now)
                    if self.interrupter:
                        violation = self.interrupter.filter_violation(violation)
                    if violation:
                        self.kill_for_violation(violation)
                    if not self._is_polled_every_tick or self.request_count != self._last_seen_request_id:
                        self._last_active_at, self._last_seen_request_id = now, self.request_count
                    return now < self._last_active_at + _IDLE_AFTER_SECONDS
            self._enforce_exit_deadline(now)
            return not transport.has_exited

    def enable_fast_polling(self) -> None:
        """Make the watchdog and the monitor check this worker on every tick, until it is idle again."""
        with self._transport.lock:
            if self._transport.state is not WorkerState.CLOSED and not self._is_polled_every_tick:
                self._transport.page[HEARTBEAT] = self._last_active_at = monotonic()
                self._monitor.wake_monitor()
                watchdog.add_active_worker(self)
                self._is_polled_every_tick = True

    def update_polling_rate(self, is_active: bool) -> None:
        """Apply the result of `run_watchdog_check`. A worker with a pending timeout is checked on every tick."""
        if is_active == self._is_polled_every_tick:
            return
        with self._transport.lock:
            pending_calls = self._transport.protocol.pending_calls.values()
            if is_active or any(call.timeout_seconds < inf for call in pending_calls):
                self.enable_fast_polling()
            else:
                self._is_polled_every_tick, self._transport.page[HEARTBEAT] = False, 0
                watchdog.remove_active_worker(self)
                if not pending_calls:
                    self._transport.protocol.frame_reader.shrink_buffer()

    def _request_usage(self, call_id: int | None, exact: bool) -> UsageReport:
        report = self._monitor.request_usage(call_id, exact)
        if report.violation and report.violation.kind == "monitor_failure":
            self.kill(build_kill_reason(report.violation, self.policy, self._transport.is_shutdown_requested))
        return report

    def _enforce_exit_deadline(self, now: float) -> None:
        transport = self._transport
        if transport.has_exited:
            if self.is_detached:
                self.close()
        elif transport.is_finalizing:
            if violation := self._deadlines.find_shutdown_timeout(now):
                self.kill(build_kill_reason(violation, self.policy, is_finalizing=True))
        elif now > transport.stopping_since + _KILL_TIMEOUT_SECONDS:
            transport.escalate_shutdown(force=now > transport.stopping_since + _REAPER_TIMEOUT_SECONDS)


@cache
def _import_async_wait() -> ModuleType:
    """Import `asyncio` only for asynchronous callers. An import statement in each call would cost about 1 µs."""
    from toolrun.supervisor import async_wait

    return async_wait
