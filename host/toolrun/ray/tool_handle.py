"""`RemoteToolHandle`: sends each call, `map` batch and stream item as one request to a node."""

import itertools
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from typing import Any, override

from toolrun.errors import ToolrunError, WorkerCrashed
from toolrun.execution.background import run_cleanup
from toolrun.execution.batch_sender import FAST_ITEM_SECONDS, MAP_CLOSED, compute_batch_size
from toolrun.execution.binding import ToolBinding
from toolrun.execution.interfaces import BatchProgress, BatchSender, ToolHandle
from toolrun.ray import event_loop
from toolrun.ray.cluster import Node, broadcast_request
from toolrun.ray.nested_relay import DriverRelay
from toolrun.ray.scheduler import NodeScheduler
from toolrun.results import Denial
from toolrun.supervisor.protocol import PendingCall
from toolrun_worker.protocol.messages import Request

_MAX_BATCH_ITEMS = 16384

_stream_ids = itertools.count()


class RemoteToolHandle(ToolHandle):
    """Runs a tool on the nodes that a `NodeScheduler` selects."""

    def __init__(self, binding: ToolBinding, scheduler: NodeScheduler) -> None:
        self.binding = binding
        self._scheduler = scheduler

    @property
    @override
    def pool(self) -> NodeScheduler:
        return self._scheduler

    @override
    def send_request(self, request_type: type[Request], value: object, timeout: float | None = None) -> PendingCall:
        if self.nested_handler:
            return self.nested_handler.run_blocking(self.send_request_async(request_type, value, timeout))
        return event_loop.run_coroutine(self._prepare_request(request_type, value, timeout))

    @override
    async def send_request_async(
        self, request_type: type[Request], value: object, timeout: float | None = None
    ) -> PendingCall:
        relay = DriverRelay(self.nested_handler) if self.nested_handler else None
        try:
            return await event_loop.await_coroutine(self._prepare_request(request_type, value, timeout, relay))
        finally:
            if relay:
                relay.is_closed = True

    @override
    def create_batch_sender(self, timeout: float | None) -> BatchSender:
        return _RemoteBatchSender(self.binding, self._scheduler, self.binding.resolve_timeout(timeout))

    @override
    def open_stream(self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]) -> Generator[Any]:
        stream = _RemoteStream(self, arguments, timeout, denials)
        try:
            while items := event_loop.run_coroutine(stream.read_next_item()):
                yield items[0]
        finally:
            run_cleanup(lambda: event_loop.run_coroutine(stream.close()))

    @override
    async def open_stream_async(
        self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
    ) -> AsyncGenerator[Any]:
        stream = _RemoteStream(self, arguments, timeout, denials)
        try:
            while items := await event_loop.await_coroutine(stream.read_next_item()):
                yield items[0]
        finally:
            await event_loop.await_coroutine(stream.close())

    def _prepare_request(
        self, request_type: type[Request], value: object, timeout: float | None, relay: DriverRelay | None = None
    ) -> Coroutine[Any, Any, PendingCall]:
        """Encode `value` in the caller's thread, and return the coroutine that sends it."""
        payload, timeout_seconds = self.binding.encode_payload(value), self.binding.resolve_timeout(timeout)
        return self._scheduler.send_request(
            self.binding, "run_request", request_type, payload, timeout_seconds, relay=relay
        )


class _RemoteBatchSender(BatchSender):
    """Sends each batch as one request to a node, which divides it into smaller batches for a worker."""

    def __init__(self, binding: ToolBinding, scheduler: NodeScheduler, timeout_seconds: float) -> None:
        self.batch_size = 1
        self.concurrency = scheduler.get_concurrency(has_fast_items=False)
        self.is_cancelled = False
        self._binding = binding
        self._scheduler = scheduler
        self._timeout_seconds = timeout_seconds
        self._active_futures: set[Future[Any]] = set()

    @override
    def send_batch(self, payloads: list[bytes]) -> BatchProgress:
        binding, scheduler = self._binding, self._scheduler
        budget_seconds = 2 * scheduler.target_batch_seconds
        future = event_loop.submit_coroutine(
            scheduler.send_request(binding, "run_batch", payloads, self._timeout_seconds, budget_seconds)
        )
        self._active_futures.add(future)
        try:
            if self.is_cancelled:
                future.cancel()
            (values, errors, denials), elapsed_seconds = future.result()
        except CancelledError:
            cancelled_error = WorkerCrashed(f"`{binding.name}` {MAP_CLOSED.description}", tool=binding.name)
            return [], [cancelled_error] * len(payloads), ()
        except ToolrunError as error:
            return [], [error] * len(payloads), ()
        finally:
            self._active_futures.discard(future)
        if values:
            item_seconds, target_seconds = elapsed_seconds / len(values), scheduler.target_batch_seconds
            self.batch_size = compute_batch_size(self.batch_size, item_seconds, target_seconds, _MAX_BATCH_ITEMS)
            self.concurrency = scheduler.get_concurrency(has_fast_items=item_seconds < FAST_ITEM_SECONDS)
        return values, errors, denials

    @override
    def cancel_batches(self) -> None:
        self.is_cancelled = True
        for future in self._active_futures.copy():
            future.cancel()


class _RemoteStream:
    """A stream whose requests all go to the node that opened it. The coroutines run in the driver's event loop."""

    def __init__(
        self, handle: RemoteToolHandle, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
    ) -> None:
        self._binding = handle.binding
        self._scheduler = handle.pool
        self._payload = handle.binding.encode_payload(arguments)
        self._timeout_seconds = handle.binding.resolve_timeout(timeout)
        self._denials = denials
        self._stream_id = next(_stream_ids)
        self._node: Node | None = None

    async def read_next_item(self) -> list[Any]:
        """Return a list with the next item, or an empty list at the end. The first call opens the stream."""
        name = self._binding.name
        if self._node is None:
            async with self._scheduler.acquire_node(name, self._binding.tool_name) as (self._node, address):
                items, self._denials[:] = await self._node.send_request(
                    "open_stream", address, self._stream_id, self._payload, self._timeout_seconds
                )
        else:
            with self._scheduler.report_node_loss(self._node, name):
                items, self._denials[:] = await self._node.send_request("read_stream_item", self._stream_id)
        return list(items)

    async def close(self) -> None:
        """Close the stream on its node, if it was opened and the node is alive."""
        await broadcast_request([self._node] if self._node else [], "close_stream", self._stream_id)
