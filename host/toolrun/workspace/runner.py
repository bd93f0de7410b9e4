"""`InterpreterRunner`: the `CallRunner` of a workspace. It interrupts a call where another runner kills the worker."""

import time
from collections.abc import Callable
from typing import override

from toolrun.errors import ToolrunError
from toolrun.execution.binding import ToolBinding
from toolrun.execution.call_runner import CallRunner, get_cancelled_error_class
from toolrun.execution.pool import WorkerPool
from toolrun.limits.violation import LimitViolation
from toolrun.supervisor import failures
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import CALL_CANCELLED, WorkerState
from toolrun.workspace.changes import ChangeTracker
from toolrun_worker.protocol.messages import Request


class InterpreterRunner(CallRunner):
    """Runs code in the only worker of `pool`, which must have an `interrupter`.

    Attributes:
        after_first_call: Called once, when the first call has ended.
    """

    def __init__(self, binding: ToolBinding, pool: WorkerPool, change_tracker: ChangeTracker) -> None:
        super().__init__(binding, pool)
        self.after_first_call: Callable[[], object] | None = None
        self._change_tracker = change_tracker

    @override
    def send_and_wait(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        call = self._send_request(worker, request_type, payload, timeout_seconds)
        try:
            worker.wait_for_response(call)
        except BaseException:
            assert worker.interrupter
            try:
                worker.interrupter.interrupt_call(call)
                worker.interrupter.wait_for_interrupted_call(call)
            finally:
                worker.kill(CALL_CANCELLED, pending_request_id=call.id)
            raise
        return self.finalize_call(worker, call)

    @override
    async def send_and_wait_async(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        call = self._send_request(worker, request_type, payload, timeout_seconds)
        try:
            await worker.wait_for_response_async(call)
        except get_cancelled_error_class():
            import asyncio

            assert worker.interrupter
            worker.interrupter.interrupt_call(call)
            await asyncio.to_thread(worker.interrupter.wait_for_interrupted_call, call)
            raise
        finally:
            if not call.is_done:
                worker.kill(CALL_CANCELLED, pending_request_id=call.id)
        return self.finalize_call(worker, call)

    @override
    def finalize_call(self, worker: WorkerHandle, call: PendingCall) -> PendingCall:
        interrupter = worker.interrupter
        assert interrupter
        try:
            if interrupter.interrupted_request_id == call.id and interrupter.timeout_violation and not call.is_aborted:
                raise self._build_timeout_error(worker, call, interrupter.timeout_violation)
            super().finalize_call(worker, call)
            call.files = self._change_tracker.finish_call()
            if call.files and (protection := worker.accessible_paths.protection):
                cwd = worker.accessible_paths.cwd
                call.files = tuple(
                    path for path in call.files if not protection.is_protected(f"{cwd}/{path}", is_write=False)
                )
        finally:
            # Last, because a thread that the callback starts would take the GIL at the next system call.
            if callback := self.after_first_call:
                self.after_first_call = None
                callback()
        return call

    def _send_request(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        assert worker.interrupter
        self._change_tracker.start_call()
        worker.interrupter.call_started_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        try:
            return worker.send_request(request_type, self._tool_name, payload, timeout_seconds)
        except KeyboardInterrupt:
            worker.kill(CALL_CANCELLED)
            raise

    def _build_timeout_error(self, worker: WorkerHandle, call: PendingCall, violation: LimitViolation) -> ToolrunError:
        """The call has timed out even if the code has caught the interruption and returned a value."""
        error = failures.build_call_error(worker, call, self.binding.name, violation)
        if worker.state is WorkerState.RUNNING:
            first_line, separator, denials = str(error).partition("\n")
            error.args = (f"{first_line} The code was interrupted, and its variables were kept.{separator}{denials}",)
        return error
