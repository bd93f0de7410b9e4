"""Relays the output and progress of calls from a node to the callbacks in the driver.

With callbacks, each request to a node becomes a series of polls. A poll returns when there are updates, or when the
request is done. The driver runs the callbacks before it polls again, and the node buffers a bounded amount meanwhile.
"""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any

from toolrun.ray import event_loop
from toolrun.supervisor.live_output import (
    MAX_BUFFERED_BYTES,
    OVERFLOW_UPDATE,
    UPDATE_OVERHEAD_BYTES,
    CallListener,
    OutputUpdate,
    ProgressUpdate,
    Update,
    UpdateSender,
    create_listener,
)

# The updates with their tool names, and a list with the value of the request once it is done.
PollResult = tuple[list[tuple[str, Update]], list[Any]]

_MAX_CALLBACK_THREADS = 256

_relay_ids = itertools.count()
# A callback must not block the driver's event loop, nor occupy that loop's default threads.
_callback_threads = ThreadPoolExecutor(_MAX_CALLBACK_THREADS, thread_name_prefix="toolrun-callback")
_current_request: ContextVar[LiveRequest] = ContextVar("current_request")


class LiveRequest:
    """A request that runs on this node as `task`, and the updates that the driver has not read."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._loop = asyncio.get_running_loop()
        self._change_event = asyncio.Event()
        # The calls of a batch run in another thread.
        self._lock = threading.Lock()
        self._updates: deque[tuple[str, Update]] = deque()
        self._buffered_bytes = 0
        self._has_dropped_output = False
        context = copy_context()
        context.run(_current_request.set, self)
        self.task = asyncio.create_task(coroutine, context=context)
        self.task.add_done_callback(lambda task: self._change_event.set())

    def append_update(self, tool_name: str, update: Update) -> None:
        """Buffer `update` from any thread, and drop the oldest ones if the limit is exceeded."""
        with self._lock:
            self._updates.append((tool_name, update))
            # After the append, because `take_updates` tests for updates without the lock.
            if len(self._updates) == 1:
                self._loop.call_soon_threadsafe(self._change_event.set)
            self._buffered_bytes += _measure_update(update)
            while self._buffered_bytes > MAX_BUFFERED_BYTES and len(self._updates) > 1:
                _, dropped_update = self._updates.popleft()
                self._buffered_bytes -= _measure_update(dropped_update)
                self._has_dropped_output |= isinstance(dropped_update, OutputUpdate)

    async def take_updates(self) -> list[tuple[str, Update]]:
        """Wait for updates, and remove them. The result is empty only if `task` is done."""
        while not self._updates and not self.task.done():
            self._change_event.clear()
            await self._change_event.wait()
        with self._lock:
            updates = [(self._updates[0][0], OVERFLOW_UPDATE)] if self._has_dropped_output else []
            all_updates = [*updates, *self._updates]
            self._updates, self._buffered_bytes, self._has_dropped_output = deque(), 0, False
        return all_updates


class LiveRelay:
    """The live requests of one node. `listener` buffers each update for the request that its call belongs to."""

    def __init__(self, has_output_callback: bool, has_progress_callback: bool) -> None:
        self.listener = create_listener(
            _buffer_output if has_output_callback else None, _buffer_progress if has_progress_callback else None
        )
        self._requests: dict[int, LiveRequest] = {}

    async def poll_request(self, relay_id: int, coroutine: Coroutine[Any, Any, Any] | None) -> PollResult:
        """Start `coroutine` if there is one. Return the next updates or, once none remain, the request's outcome."""
        request = LiveRequest(coroutine) if coroutine else self._requests.pop(relay_id)
        try:
            updates = await request.take_updates()
        except asyncio.CancelledError:
            request.task.cancel()
            raise
        if not updates:
            return [], [request.task.result()]
        self._requests[relay_id] = request
        return updates, []

    def cancel_request(self, relay_id: int) -> None:
        """Cancel a request between two polls."""
        if request := self._requests.pop(relay_id, None):
            request.task.cancel()


async def relay_request(
    send_request: Callable[..., Awaitable[Any]], listener: CallListener, method_name: str, *arguments: Any
) -> Any:
    """Call a method of a node through `send_request`, and run the callbacks with the caller's context variables."""
    relay_id, senders = next(_relay_ids), dict[str, UpdateSender]()

    def send_updates(updates: list[tuple[str, Update]]) -> None:
        for tool_name, update in updates:
            senders.setdefault(tool_name, UpdateSender(listener, tool_name)).send_updates([update])

    async def cancel_request() -> None:
        with suppress(Exception):
            await send_request("cancel_live_request", relay_id)

    try:
        updates, values = await send_request("poll_live_request", relay_id, method_name, *arguments)
        while not values:
            await asyncio.wrap_future(_callback_threads.submit(copy_context().run, send_updates, updates))
            updates, values = await send_request("poll_live_request", relay_id)
    except asyncio.CancelledError:
        event_loop.submit_coroutine(cancel_request())
        raise
    return values[0]


def _buffer_output(tool_name: str, stream: str, text: str) -> None:
    _current_request.get().append_update(tool_name, OutputUpdate(stream, text))


def _buffer_progress(tool_name: str, progress: float, total: float | None, message: str | None) -> None:
    _current_request.get().append_update(tool_name, ProgressUpdate(progress, total, message))


def _measure_update(update: Update) -> int:
    return len(update.text if isinstance(update, OutputUpdate) else update.message or "") + UPDATE_OVERHEAD_BYTES
