"""`LocalToolHandle`: the `ToolHandle` for workers on this machine.

The modules for batches and streams are imported on first use, so that a single call does not load them.
"""

from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, override

from toolrun.execution.binding import ToolBinding
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.interfaces import BatchSender, ToolHandle
from toolrun.execution.lease import WorkerLease
from toolrun.execution.pool import WorkerPool
from toolrun.results import Denial
from toolrun.supervisor.protocol import PendingCall
from toolrun_worker.protocol.messages import Request


class LocalToolHandle(ToolHandle):
    """Runs a tool in a `WorkerPool`."""

    pool: WorkerPool

    def __init__(self, binding: ToolBinding, pool: WorkerPool, runner: CallRunner | None = None) -> None:
        self.binding = binding
        self.pool = pool
        self._default_timeout = binding.policy.timeout
        self._runner = runner or CallRunner(binding, pool)

    @override
    def send_request(self, request_type: type[Request], value: object, timeout: float | None = None) -> PendingCall:
        binding = self.binding
        timeout_seconds = self._default_timeout if timeout is None else binding.resolve_timeout(timeout)
        payload = self._encode_nested_payload(value) if self.nested_handler else binding.encode_payload(value)
        lease = WorkerLease(binding.tool_name)
        try:
            call = self._runner.acquire_and_send(lease, request_type, payload, timeout_seconds)
            # Not in a `finally` block, so that the handler repeats a release that is interrupted.
            self.pool.release_worker(lease)
        except BaseException:
            self.pool.release_worker(lease)
            raise
        return call

    @override
    def send_request_async(
        self, request_type: type[Request], value: object, timeout: float | None = None
    ) -> Coroutine[Any, Any, PendingCall]:
        binding = self.binding
        timeout_seconds = self._default_timeout if timeout is None else binding.resolve_timeout(timeout)
        payload = self._encode_nested_payload(value) if self.nested_handler else binding.encode_payload(value)
        return self._runner.run_request_async(request_type, payload, timeout_seconds)

    @override
    def create_batch_sender(self, timeout: float | None) -> BatchSender:
        from toolrun.execution.batch_sender import LocalBatchSender

        return LocalBatchSender(self._runner, self.binding.resolve_timeout(timeout))

    @override
    def open_stream(self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]) -> Generator[Any]:
        from toolrun.execution.streaming import iterate_stream

        return iterate_stream(self._runner, arguments, timeout, denials)

    @override
    def open_stream_async(
        self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
    ) -> AsyncGenerator[Any]:
        from toolrun.execution.streaming import iterate_stream_async

        return iterate_stream_async(self._runner, arguments, timeout, denials)

    def _encode_nested_payload(self, value: object) -> bytes:
        from toolrun.supervisor.nested_channel import attach_handler

        assert self.nested_handler
        return attach_handler(self.binding.encode_payload(value), self.nested_handler)
