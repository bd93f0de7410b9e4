"""The request loop, which dispatches each request to a tool and sends the response.

Synchronous tools run one at a time, outside any event loop, so they can start their own.

A request that may take several steps (a batch, a stream, or a call that returns a coroutine or a generator) is handled
by a coroutine. That coroutine also starts outside any event loop, and becomes a task of the worker's event loop only if
it has to await tool code. The event loop is created for the first such task. From then on it runs whenever the worker
waits for a request, so that `async def` calls run concurrently.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType, coroutine
from typing import TYPE_CHECKING, Any

from msgspec import Struct, msgpack

from toolrun_worker import denial_tracking
from toolrun_worker.attribution import CallContext, current_call, get_current_call, running_request_ids
from toolrun_worker.attribution.propagation import request_tasks
from toolrun_worker.attribution.streams import flush_output, send_record
from toolrun_worker.errors import LimitExceededError
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.nested_calls.client import nested_call_client
from toolrun_worker.protocol import messages
from toolrun_worker.protocol.framing import pack_array
from toolrun_worker.protocol.messages import (
    MAX_BATCH_SECONDS,
    NIL,
    CallRequest,
    Request,
    SuccessResponse,
    WorkerResponse,
)
from toolrun_worker.protocol.output_records import NEXT_BATCH_ITEM
from toolrun_worker.serialization import decode_value, encode_value
from toolrun_worker.server.call_clocks import call_clocks
from toolrun_worker.server.connection import HostConnection
from toolrun_worker.server.exceptions import build_error_response

if TYPE_CHECKING:
    import asyncio

_LAZY_RESULT_TYPES = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType})
# These requests refer to a running call, and get no response.
_NOTIFICATION_HANDLERS: dict[type, Callable[[Request], None]] = {
    messages.CancelRequest: lambda request: call_clocks.cancel_task(request.id),
    messages.HostStallRequest: lambda request: call_clocks.record_host_stall(request.id, decode_value(request.value)),
}
# A batch ends with the call that takes its encoded results over this size.
_MAX_BATCH_BYTES = 2**18
# An item of a batch that takes this long may have run a child process, whose output the worker does not see.
_MIN_SPAWN_SECONDS = 300e-6


class RequestLoop:
    """Serves requests for `tools`. `fork_per_call` replaces the `send_response` attribute to stop after a call."""

    def __init__(self, connection: HostConnection, tools: dict[str, LoadedTool], max_output_bytes: int) -> None:
        self.send_response: Callable[[WorkerResponse, bytes], None] = connection.send_response
        self.streams = streams = StreamRegistry()
        self._connection = nested_call_client.connection = connection
        self._tools = tools
        self._is_serving = False
        self._max_output_bytes = max_output_bytes
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._has_unstarted_task = False
        # Each handler takes the tool and the request's decoded value. These return the tool's result as it is.
        self._sync_handlers: dict[type, Callable[[LoadedTool, Any], object]] = {
            messages.StringCallRequest: lambda tool, arguments: tool.call_tool(tool.parse_string_arguments(arguments)),
            messages.ModelCallRequest: lambda tool, arguments: tool.call_tool_for_model(arguments),
            messages.DeclarationRequest: lambda tool, _: tool.get_declaration(),
            messages.CommandRequest: lambda tool, command: tool.run_command(command["command"], command["data"]),
            messages.DescribeRequest: lambda tool, _: tool.describe_tool(),
        }
        self._coroutine_handlers: dict[type, Callable[[LoadedTool, Any], Coroutine[Any, Any, object]]] = {
            messages.BatchRequest: lambda tool, batch_arguments: _run_batch(tool, batch_arguments, self._encode_result),
            messages.OpenStreamRequest: streams.open_stream,
            messages.NextItemRequest: lambda _, stream_id: streams.read_next_item(stream_id, self._encode_result),
            messages.CloseStreamRequest: lambda _, stream_id: streams.close_stream(stream_id),
        }
        for tool in tools.values():
            if tool.event_loop:
                self._attach_event_loop(tool.event_loop)

    def run(self) -> None:
        """Serve requests until the host disconnects or `stop_serving` is called. Then cancel the remaining tasks."""
        self._is_serving = True
        with suppress(EOFError):
            while self._is_serving:
                if self._event_loop and (self._has_unstarted_task or not self._connection.has_request):
                    self._run_event_loop(self._event_loop)
                else:
                    self._handle_next_request()
        # The event loop of a child that the tool has forked shares its epoll instance with the parent.
        for event_loop in (self._event_loop, *(tool.get_private_event_loop() for tool in self._tools.values())):
            if event_loop and self._connection.is_connected:
                self._shut_down_event_loop(event_loop)
        self._event_loop = None

    def stop_serving(self) -> None:
        """Make `run` return after the current request."""
        self._is_serving = False
        if self._event_loop and self._event_loop.is_running():
            self._event_loop.stop()

    def _handle_next_request(self) -> None:
        request = self._connection.receive_request()
        request_type = type(request)
        if request_type in _NOTIFICATION_HANDLERS:
            return _NOTIFICATION_HANDLERS[request_type](request)
        started_at = monotonic()
        current_call.set(CallContext(request.id))
        running_request_ids.add(request.id)
        try:
            tool = self._tools[request.tool_name]
            if request.is_overlapping:
                call_clocks.start_clock(request, started_at, tool.is_async)
            request_value = decode_value(request.value)
            if request_type is CallRequest:
                result = tool.call_tool(request_value)
            elif request_type in self._coroutine_handlers:
                handler = self._coroutine_handlers[request_type](tool, request_value)
                return self._start_coroutine(request, handler, started_at)
            else:
                result = self._sync_handlers[request_type](tool, request_value)
            if type(result) in _LAZY_RESULT_TYPES:
                return self._start_coroutine(request, _materialize_result(result), started_at)
            encoded_value = self._encode_result(result)
        except BaseException as error:
            self._finish_request(build_error_response(request.id, error), b"")
        else:
            self._finish_request(SuccessResponse(request.id, denial_tracking.drain_denials(), NIL), encoded_value)
        finally:
            if request.is_overlapping:
                call_clocks.end_step(request.id, started_at)

    def _finish_request(self, response: WorkerResponse, encoded_value: bytes) -> None:
        """The output and the records of a request must precede its response."""
        flush_output()
        running_request_ids.discard(response.id)
        if call_clocks.clocks:
            request_tasks.pop(response.id, None)
            call_clocks.stop_clock(response.id)
        self.send_response(response, encoded_value)

    def _encode_result(self, result: object) -> bytes:
        encoded_value = encode_value(result)
        if len(encoded_value) > self._max_output_bytes:
            raise LimitExceededError("output", f"a result of {len(encoded_value):,} bytes")
        return encoded_value

    def _start_coroutine(self, request: Request, handler: Coroutine[Any, Any, object], started_at: float) -> None:
        """Run `handler` synchronously. If it suspends in `_enter_event_loop`, continue it as a task."""
        responder = self._await_and_respond(request.id, handler)
        with suppress(StopIteration):
            responder.send(None)
            import asyncio

            if self._event_loop is None:
                self._attach_event_loop(asyncio.new_event_loop())
            asyncio.set_event_loop(self._event_loop)
            assert self._event_loop
            request_tasks[request.id], self._has_unstarted_task = self._event_loop.create_task(responder), True
            if not request.is_overlapping:
                call_clocks.start_clock(request, started_at, self._tools[request.tool_name].is_async)
            call_clocks.enable_cancellation(request.id)

    def _attach_event_loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self._event_loop = event_loop
        # In an empty context, the callback does not count as a step of the current call.
        Context().run(event_loop.add_reader, self._connection.request_fd, event_loop.stop)
        call_clocks.attach_event_loop(event_loop)

    async def _await_and_respond(self, request_id: int, handler: Coroutine[Any, Any, object]) -> None:
        try:
            result = await handler
            encoded_value = result.value if isinstance(result, _EncodedResult) else self._encode_result(result)
        except BaseException as error:
            self._finish_request(build_error_response(request_id, error), b"")
        else:
            self._finish_request(SuccessResponse(request_id, denial_tracking.drain_denials(), NIL), encoded_value)

    def _run_event_loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        """Run until a request arrives. If one is buffered, run one iteration, so that calls start in order."""
        self._has_unstarted_task = False
        if has_request := self._connection.has_request:
            event_loop.stop()
        event_loop.run_forever()
        # The event loop stops when the request pipe is readable, but the tool can also stop it.
        if not has_request and self._is_serving:
            self._connection.read_available_frames()

    def _shut_down_event_loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        """Like the end of `asyncio.run`, let tasks and asynchronous generators run their `finally` blocks."""
        import asyncio

        # The tool may have closed the event loop, or may stop it again.
        with suppress(RuntimeError, SystemExit, KeyboardInterrupt):
            event_loop.remove_reader(self._connection.request_fd)
            if tasks := asyncio.all_tasks(event_loop):
                for task in tasks:
                    task.cancel()
                event_loop.run_until_complete(asyncio.wait(tasks))
            event_loop.run_until_complete(event_loop.shutdown_asyncgens())


class StreamRegistry:
    """The generators of open streams. The host requests one item at a time, so a slow consumer slows the generator."""

    def __init__(self) -> None:
        self.open_streams: dict[int, tuple[Any, CallContext]] = {}
        self._stream_ids = itertools.count()

    async def open_stream(self, tool: LoadedTool, arguments: dict[str, Any]) -> int:
        """Call `tool` and return a stream ID. A result that is not a generator becomes a stream of one item."""
        result = await _await_if_coroutine(tool.call_tool(arguments))
        stream_id = next(self._stream_ids)
        is_generator = isinstance(result, GeneratorType | AsyncGeneratorType)
        self.open_streams[stream_id] = result if is_generator else (item for item in [result]), _get_request_context()
        return stream_id

    async def read_next_item(self, stream_id: int, encode_result: Callable[[object], bytes]) -> _EncodedResult:
        """Return a list with the next item, or an empty list at the end. The end or an error removes the stream."""
        stream, call = self._resume_stream(stream_id)
        try:
            if isinstance(stream, GeneratorType):
                item = next(stream)
            else:
                item = await _await_tool_code(anext(stream))
        except (StopIteration, StopAsyncIteration):
            return _EncodedResult(pack_array([]))
        encoded_result = _EncodedResult(pack_array([encode_result(item)]))
        self.open_streams[stream_id] = stream, call
        return encoded_result

    async def close_stream(self, stream_id: int) -> None:
        """Close the generator of `stream_id`, if the stream is open."""
        stream = self._resume_stream(stream_id)[0] if stream_id in self.open_streams else None
        if isinstance(stream, GeneratorType):
            stream.close()
        elif stream:
            await _await_tool_code(stream.aclose())

    def _resume_stream(self, stream_id: int) -> tuple[Any, CallContext]:
        """Remove and return a stream. The threads and tasks that it has started now work for the current request."""
        stream, call = self.open_streams.pop(stream_id)
        call.request_id, call.stalled_seconds = _get_request_context().request_id, 0
        current_call.set(call)
        return stream, call


class _EncodedResult(Struct):
    """A handler's result that is already encoded."""

    value: bytes


def _get_request_context() -> CallContext:
    call = get_current_call()
    assert call
    return call


@coroutine
def _enter_event_loop() -> Generator[None, None, None]:
    """Suspend once, so that `_start_coroutine` continues the caller as a task."""
    yield


async def _await_tool_code(awaitable: Any) -> Any:
    """Await `awaitable` in the event loop. If it is cancelled at its deadline, it fails however it handles that."""
    request_id = _get_request_context().request_id
    try:
        try:
            await _enter_event_loop()
        except BaseException:
            # The call was cancelled before the coroutine started. Closing it avoids a "never awaited" warning.
            awaitable.close()
            raise
        return await awaitable
    finally:
        call_clocks.raise_if_timed_out(request_id)


async def _await_if_coroutine(result: object) -> object:
    return await _await_tool_code(result) if isinstance(result, CoroutineType) else result


async def _collect_items(generator: AsyncGeneratorType[Any, Any]) -> list[object]:
    return [item async for item in generator]


async def _materialize_result(result: object) -> object:
    """Await `result` if it is a coroutine, and collect the items of a generator in a list."""
    if isinstance(result, CoroutineType):
        result = await _await_tool_code(result)
    if isinstance(result, AsyncGeneratorType):
        return await _await_tool_code(_collect_items(result))
    return list(result) if isinstance(result, GeneratorType) else result


async def _run_batch(
    tool: LoadedTool, batch_arguments: list[dict[str, Any]], encode_result: Callable[[object], bytes]
) -> _EncodedResult:
    """Handle a `BatchRequest`: call `tool` until a call fails or the batch reaches its time or size limit."""
    encoded_values, total_bytes, error_response = [], 0, None
    call, item_started_at = _get_request_context(), monotonic()
    deadline = item_started_at + MAX_BATCH_SECONDS
    try:
        for arguments in batch_arguments:
            result = tool.call_tool(arguments)
            # Encode each result immediately, because a later call may mutate it.
            encoded_value = encode_result(
                await _materialize_result(result) if type(result) in _LAZY_RESULT_TYPES else result
            )
            encoded_values.append(encoded_value)
            total_bytes += len(encoded_value)
            if (now := monotonic()) > deadline or total_bytes > _MAX_BATCH_BYTES:
                break
            # The error of a later item must not contain the output of this one.
            if call.has_output or now - item_started_at > _MIN_SPAWN_SECONDS:
                flush_output()
                send_record(NEXT_BATCH_ITEM, call.request_id, to_both_pipes=True)
                call.has_output, now = False, monotonic()
            item_started_at = now
    except BaseException as error:
        error_response = build_error_response(0, error)
    return _EncodedResult(
        pack_array([*encoded_values, msgpack.encode(error_response and msgpack.encode(error_response))])
    )
