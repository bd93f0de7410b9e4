"""`CallRunner`: sends one request to a worker of a local pool, and converts a failure to a `ToolrunError`.

If a caller is interrupted while its request is pending, the worker is killed, so that no abandoned call keeps running.
`asyncio` is imported in the coroutines, so that a synchronous call does not import it.
"""

import math
from time import monotonic

from toolrun.errors import WorkerCrashed
from toolrun.execution.binding import ToolBinding
from toolrun.execution.lease import WorkerLease
from toolrun.execution.pool import WorkerPool
from toolrun.supervisor import failures
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerUnavailableError
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import CALL_CANCELLED, WorkerState
from toolrun_worker.protocol.messages import Request

# A shorter call skips the final limit check. It cannot have used much, and the check would add several percent.
_MIN_CHECKED_CALL_SECONDS = 0.005
_CANCEL_TIMEOUT_SECONDS = 1.0
_SEND_ATTEMPTS = range(20)
# A message for `Task.cancel`. If cancelling the call would destroy the state of its tool, the call completes instead.
FINISH_STATEFUL_CALL = "finish a stateful call"


class CallRunner:
    """Runs the requests of one tool in one `WorkerPool`. Single calls, batches and streams all use it."""

    def __init__(self, binding: ToolBinding, pool: WorkerPool) -> None:
        self.binding = binding
        self.pool = pool
        self._tool_name = binding.tool_name

    def acquire_and_send(
        self, lease: WorkerLease, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Acquire a worker for `lease` and run a request on it. Retry if the request did not start.

        The caller must release `lease`, even if this raises.
        """
        for _ in _SEND_ATTEMPTS:
            worker = self.pool.acquire_worker(lease).handle
            if worker.grant_monitor and self.pool.retire_outdated_workers(lease):
                continue
            try:
                return self.send_and_wait(worker, request_type, payload, timeout_seconds)
            except WorkerUnavailableError:
                # A state loss report needs the exit status.
                worker.wait_for_exit()
        raise self._build_retry_limit_error()

    async def acquire_and_send_async(
        self, lease: WorkerLease, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Like `acquire_and_send`, for a task in an event loop."""
        for _ in _SEND_ATTEMPTS:
            worker = (await self.pool.acquire_worker_async(lease)).handle
            if worker.grant_monitor and self.pool.retire_outdated_workers(lease):
                continue
            try:
                return await self.send_and_wait_async(worker, request_type, payload, timeout_seconds)
            except WorkerUnavailableError:
                if worker.kill_reason is None and not worker.has_exited:
                    await _wait_for_exit_async(worker)
        raise self._build_retry_limit_error()

    async def run_request_async(
        self, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Like `acquire_and_send_async`, with a lease that lasts for this request only."""
        lease = WorkerLease(self._tool_name)
        try:
            call = await self.acquire_and_send_async(lease, request_type, payload, timeout_seconds)
            self.pool.release_worker(lease, wait=False)
        except BaseException:
            self.pool.release_worker(lease, wait=False)
            raise
        return call

    def send_and_wait(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Run a request on a `worker` that the caller has acquired, and return the successful call.

        Raises:
            WorkerUnavailableError: The request did not start.
            ToolrunError: The request failed.
        """
        try:
            if worker.fork_handshake:
                worker.fork_handshake.start_call(request_type)
            call = worker.send_request(request_type, self._tool_name, payload, timeout_seconds)
            worker.wait_for_response(call)
        except WorkerUnavailableError:
            raise
        except BaseException:
            worker.kill(CALL_CANCELLED)
            raise
        if call.is_aborted:
            worker.raise_if_unstarted(call)
        return self.finalize_call(worker, call)

    async def send_and_wait_async(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Like `send_and_wait`, for a task in an event loop."""
        try:
            if worker.fork_handshake:
                await worker.fork_handshake.start_call_async(request_type)
            call = worker.send_request(request_type, self._tool_name, payload, timeout_seconds)
        except KeyboardInterrupt:
            worker.kill(CALL_CANCELLED)
            raise
        is_cancellation_queued = False
        try:
            await worker.wait_for_response_async(call)
        except get_cancelled_error_class() as error:
            call.is_abandoned = True
            # An `async def` tool can be cancelled at an `await`. Any other tool stops only if its worker is killed.
            if self._tool_name in worker.async_tool_names:
                await worker.cancel_async_call(call, _CANCEL_TIMEOUT_SECONDS)
                # Another call occupies the worker, which cancels this one afterwards and enforces the grace period.
                is_cancellation_queued = call.deadline == math.inf
            elif FINISH_STATEFUL_CALL in error.args and self.pool.state_names:
                call.is_abandoned = False
                await worker.wait_for_response_async(call)
                return self.finalize_call(worker, call)
            raise
        finally:
            if not call.is_done and not is_cancellation_queued:
                worker.kill(CALL_CANCELLED, pending_request_id=call.id)
        if call.is_aborted:
            worker.raise_if_unstarted(call)
        return self.finalize_call(worker, call)

    def finalize_call(self, worker: WorkerHandle, call: PendingCall) -> PendingCall:
        """Set the duration and denials of the completed `call`. Raise if it failed or exceeded a limit."""
        call.elapsed_seconds = (call.last_event_at or monotonic()) - call.started_at + call.paused_seconds
        if call.error_response or call.is_aborted:
            violation = failures.find_limit_violation(worker, call)
        elif call.elapsed_seconds < _MIN_CHECKED_CALL_SECONDS or not (
            violation := worker.check_call_limits(call, exact=False)
        ):
            if call.captured_output:
                call.denials = failures.collect_denials(worker, call, self.binding.name)
            return call
        # After an oversized result or a cancelled coroutine, the worker is within its limits.
        is_fatal = call.error_response and call.error_response.is_fatal
        if violation and (is_fatal or violation.limit not in ("output", "timeout")):
            worker.kill_for_violation(violation)
        lost_state_names: tuple[str, ...] = ()
        if worker.state is not WorkerState.RUNNING:
            worker.is_exit_reported, lost_state_names = True, self.pool.state_names
        raise failures.build_call_error(worker, call, self.binding.name, violation, lost_state_names)

    def _build_retry_limit_error(self) -> WorkerCrashed:
        name = self.binding.name
        message = f"{len(_SEND_ATTEMPTS)} workers of `{name}` exited before they could receive the call."
        return WorkerCrashed(message, tool=name)


def get_cancelled_error_class() -> type[BaseException]:
    """For an `except` clause, which is evaluated only on an exception. An import would add time to every call."""
    import asyncio

    return asyncio.CancelledError


async def _wait_for_exit_async(worker: WorkerHandle) -> None:
    import asyncio

    await asyncio.to_thread(worker.wait_for_exit)
