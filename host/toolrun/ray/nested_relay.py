"""Relays nested calls from a node to the driver, which runs them. The node has already checked them.

While the request that runs the code is in flight, the driver keeps a second one pending, which returns the next calls.
"""

import asyncio
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, override

from toolrun.ray import event_loop
from toolrun.supervisor.nested_channel import NestedCall, NestedCallHandler, ReplyChannel, attach_handler
from toolrun_worker.protocol.nested_calls import NestedError

if TYPE_CHECKING:
    from toolrun.ray.cluster import Node

# By call ID. None stands for a cancellation.
NestedRequests = dict[int, NestedCall | None]

_RETRY_SECONDS = 0.002

_relay_ids = itertools.count()


class NestedRelay(NestedCallHandler):
    """The node's handler for one `run_code`. The driver creates it, and sends it with the request."""

    def __init__(self, names: Collection[str], max_call_count: int) -> None:
        self.id = next(_relay_ids)
        self.names, self.max_call_count = names, max_call_count
        self.channel: ReplyChannel | None = None
        # The requests that the driver has not read.
        self._requests: NestedRequests = {}
        self.request_event = asyncio.Event()

    @override
    def start_call(self, channel: ReplyChannel, call: NestedCall) -> None:
        self.channel, self._requests[call.id] = channel, call
        self.request_event.set()

    @override
    def cancel_call(self, call_id: int) -> None:
        self._requests[call_id] = None
        self.request_event.set()

    async def read_requests(self) -> NestedRequests:
        """Wait for requests, and remove them. The result is empty if the code has ended."""
        await self.request_event.wait()
        self.request_event.clear()
        requests, self._requests = self._requests, {}
        return requests


class NestedRelayRegistry:
    """The relays of the requests that are running on one node."""

    def __init__(self) -> None:
        self._relays: dict[int, NestedRelay] = {}

    @contextmanager
    def attach_relay(self, payload: bytes, relay: NestedRelay | None) -> Iterator[bytes]:
        """Yield the payload with which the body sends a request whose nested calls go to `relay`, if there is one."""
        if relay is None:
            yield payload
            return
        self._relays[relay.id] = relay
        try:
            yield attach_handler(payload, relay)
        finally:
            del self._relays[relay.id]
            relay.request_event.set()

    async def read_requests(self, relay_id: int) -> NestedRequests:
        """Ray does not order requests, so the result is empty if the one that runs the code has not arrived yet."""
        relay = self._relays.get(relay_id)
        return await relay.read_requests() if relay else await asyncio.sleep(_RETRY_SECONDS, {})

    def send_reply(self, relay_id: int, call_id: int, encoded_value: bytes, error: NestedError | None) -> None:
        """Answer a nested call, unless its code has ended."""
        if (relay := self._relays.get(relay_id)) and relay.channel:
            relay.channel.send_reply(call_id, encoded_value, error)


class DriverRelay(ReplyChannel):
    """Passes the nested calls of one `run_code` to `handler`, in the event loop in which it is created."""

    _node: Node

    def __init__(self, handler: NestedCallHandler) -> None:
        self.is_closed = False
        self._handler = handler
        self._node_relay = NestedRelay(handler.names, handler.max_call_count)
        self._caller_loop = asyncio.get_running_loop()

    async def send_request(self, node: Node, method_name: str, *arguments: Any) -> Any:
        """Call a method of `node` whose last parameter is a `NestedRelay`. Runs in the driver's event loop."""
        self._node = node
        poller = asyncio.create_task(self._poll_requests())
        try:
            return await node.send_request(method_name, *arguments, self._node_relay)
        finally:
            poller.cancel()
            # If the node is lost, the request above reports that.
            poller.add_done_callback(lambda task: task.cancelled() or task.exception())

    @override
    def send_reply(self, call_id: int, encoded_value: bytes, error: NestedError | None) -> None:
        if not self.is_closed:
            relay_id = self._node_relay.id
            event_loop.submit_coroutine(
                self._node.send_request("send_nested_reply", relay_id, call_id, encoded_value, error)
            )

    @override
    async def dispatch_requests(self) -> None:
        """Never needed, because the handler already runs in an event loop."""
        raise NotImplementedError

    async def _poll_requests(self) -> None:
        while True:
            if requests := await self._node.send_request("read_nested_requests", self._node_relay.id):
                dispatch = asyncio.run_coroutine_threadsafe(self._apply_requests(requests), self._caller_loop)
                await asyncio.wrap_future(dispatch)

    async def _apply_requests(self, requests: NestedRequests) -> None:
        for call_id, call in requests.items() if not self.is_closed else ():
            if call:
                self._handler.start_call(self, call)
            else:
                self._handler.cancel_call(call_id)
