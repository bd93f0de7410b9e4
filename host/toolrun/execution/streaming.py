"""Streams from a local worker. Each item is one request, so the generator advances only when the consumer does."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from toolrun.errors import ToolrunError
from toolrun.execution.background import run_cleanup
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.lease import PooledWorker, WorkerLease
from toolrun.results import Denial
from toolrun.supervisor.failures import build_worker_lost_error
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerUnavailableError
from toolrun.supervisor.worker_state import WorkerState
from toolrun_worker.protocol.messages import CloseStreamRequest, NextItemRequest, OpenStreamRequest, Request


def iterate_stream(
    runner: CallRunner, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
) -> Generator[Any]:
    """Yield the items of a generator tool, with `timeout` for each. Denials are added to `denials`."""
    stream = _Stream(runner, timeout, denials)
    try:
        payload = runner.binding.encode_payload(arguments)
        stream.mark_open(runner.acquire_and_send(stream.lease, OpenStreamRequest, payload, stream.timeout_seconds))
        while stream.owner_worker:
            yield from stream.send_request(NextItemRequest)
    finally:
        run_cleanup(stream.close)


async def iterate_stream_async(
    runner: CallRunner, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
) -> AsyncGenerator[Any]:
    """Like `iterate_stream`, for a task in an event loop."""
    stream = _Stream(runner, timeout, denials)
    try:
        payload = runner.binding.encode_payload(arguments)
        call = await runner.acquire_and_send_async(stream.lease, OpenStreamRequest, payload, stream.timeout_seconds)
        stream.mark_open(call)
        while stream.owner_worker:
            for item in await stream.send_request_async(NextItemRequest):
                yield item
    finally:
        await stream.close_async()


class _Stream:
    """One open generator. It releases its worker between items, so that other calls can run.

    With `scope="call"`, the stream has its own process, and holds the worker until it is closed.
    """

    def __init__(self, runner: CallRunner, timeout: float | None, denials: list[Denial]) -> None:
        self.lease = WorkerLease(runner.binding.tool_name, is_exclusive=runner.binding.policy.scope == "call")
        self.timeout_seconds = runner.binding.resolve_timeout(timeout)
        # The worker that runs the generator, while the generator is open.
        self.owner_worker: PooledWorker | None = None
        self._encoded_stream_id = b""
        self._runner = runner
        self._pool = runner.pool
        self._denials = denials

    def mark_open(self, open_call: PendingCall) -> None:
        """Apply the response to the `OpenStreamRequest`."""
        assert self.lease.worker
        self._encoded_stream_id = self._runner.binding.encode_payload(open_call.unwrap_value())
        self.owner_worker = self.lease.worker
        self.owner_worker.open_streams.add(self)
        self._denials += open_call.denials
        self._renew_lease()

    def send_request(self, request_type: type[Request]) -> list[Any]:
        """Return a list with the next item, or an empty list at the end of the stream."""
        with self._report_stream_loss():
            worker = (self.lease.worker or self._pool.acquire_worker(self.lease)).handle
            call = self._runner.send_and_wait(worker, request_type, self._encoded_stream_id, self.timeout_seconds)
            return self._extract_items(call)

    async def send_request_async(self, request_type: type[Request]) -> list[Any]:
        """Like `send_request`, for a task in an event loop."""
        with self._report_stream_loss():
            worker = (self.lease.worker or await self._pool.acquire_worker_async(self.lease)).handle
            stream_id = self._encoded_stream_id
            call = await self._runner.send_and_wait_async(worker, request_type, stream_id, self.timeout_seconds)
            return self._extract_items(call)

    def close(self) -> None:
        """Close the generator if it is open, and release the worker."""
        with self._release_on_exit() as is_open:
            if is_open:
                self.send_request(CloseStreamRequest)

    async def close_async(self) -> None:
        """Like `close`, for a task in an event loop."""
        with self._release_on_exit() as is_open:
            if is_open:
                await self.send_request_async(CloseStreamRequest)

    @contextmanager
    def _release_on_exit(self) -> Iterator[bool]:
        """Yield whether the generator is open. No consumer remains to receive an error, so it is suppressed."""
        pool, worker = self._pool, self.owner_worker
        try:
            if self.lease.worker is None:
                # The lease may have an error, or may still be queued after an interrupt.
                self._renew_lease()
            yield worker is not None and worker.handle.state is WorkerState.RUNNING
        except ToolrunError as error:
            pool.release_worker(self.lease, wait=False)
            pool.requeue_state_loss(error)
        finally:
            self._mark_closed()
            pool.release_worker(self.lease, wait=False)

    @contextmanager
    def _report_stream_loss(self) -> Iterator[None]:
        """Wrap one request. If the worker has left the pool, the generator no longer exists."""
        assert self.owner_worker
        worker = self.owner_worker.handle
        try:
            yield
        except WorkerUnavailableError:
            self._mark_closed()
            worker.is_exit_reported = True
            name = self._runner.binding.name
            message = f"The stream of `{name}` is lost: its worker {worker.describe_exit()}"
            raise build_worker_lost_error(message, name, self._pool.state_names) from None
        except ToolrunError:
            self._mark_closed()
            raise
        self._renew_lease()

    def _renew_lease(self) -> None:
        if self.lease.is_exclusive:
            return
        self._pool.release_worker(self.lease, wait=False)
        self.lease = WorkerLease(self._runner.binding.tool_name, required_worker=self.owner_worker)

    def _mark_closed(self) -> None:
        if self.owner_worker:
            self.owner_worker.open_streams.discard(self)
            self.owner_worker = None

    def _extract_items(self, call: PendingCall) -> list[Any]:
        items = call.unwrap_value()
        self._denials += set(call.denials).difference(self._denials)
        if isinstance(items, list) and items:
            return items[:1]
        self._mark_closed()
        return []
