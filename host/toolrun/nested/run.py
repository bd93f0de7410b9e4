"""`NestedRun`: runs the nested calls of one `run_code`, and converts their outcomes to replies.

For a blocking caller, everything runs on the caller's thread. A call that cannot overlap runs directly. Any other call
becomes a task of an event loop, which runs until it has no tasks left. For an asynchronous caller, every call is a task
of the caller's loop, and a synchronous function runs in a thread.

`asyncio` is imported only when a call needs it.
"""

from __future__ import annotations

import builtins
import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Coroutine
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, override

import msgspec

from toolrun.errors import InvalidArguments, ToolError, ToolrunError
from toolrun.execution.call_runner import FINISH_STATEFUL_CALL
from toolrun.nested.host_function import bind_arguments
from toolrun.supervisor.nested_channel import RUN_INTERRUPTED, NestedCall, NestedCaller, ReplyChannel
from toolrun_runtimes.formatting import format_size
from toolrun_worker.errors import InvalidArgumentsError, LimitExceededError, SerializationError
from toolrun_worker.protocol.nested_calls import NestedError
from toolrun_worker.serialization import decode_untrusted, encode_value

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from toolrun.nested.functions import NestedFunctions

MAX_CONCURRENT_CALLS = 64
# Decoded arguments can need this many times their encoded size.
_MAX_EXPANSION_FACTOR = 128
_MAX_MESSAGE_LENGTH = 32_000
_MAX_RESULT_BYTES = 2**31
_MAX_SMALL_PAYLOAD_BYTES = 4096
_ASYNC_RESULT_TYPES = frozenset({CoroutineType, AsyncGeneratorType})

_Scalar = bool | int | float | str | None
_decode_scalar_arguments = msgspec.msgpack.Decoder(tuple[list[_Scalar], dict[str, _Scalar]]).decode


class NestedRun(NestedCaller):
    """The nested calls of one `run_code`. `memory_limit` is that of the code's policy."""

    def __init__(self, functions: NestedFunctions, memory_limit: int, is_blocking: bool) -> None:
        self.names, self.max_call_count = functions.names, functions.max_call_count
        self._functions = functions
        self._memory_limit = memory_limit
        self._is_blocking = is_blocking
        self._is_in_loop = not is_blocking
        self._is_closed = False
        self._is_in_direct_call = False
        self._queued_calls: OrderedDict[int, tuple[ReplyChannel, NestedCall]] = OrderedDict()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        # The size of the encoded arguments of `_tasks`.
        self._running_bytes = 0
        self._thread_pool: ThreadPoolExecutor | None = None
        # Keeps the calls of tools in order while the parameters of one are looked up.
        self._order_lock: asyncio.Lock | None = None

    @property
    def has_running_calls(self) -> bool:
        """Whether a nested call is in progress."""
        return self._is_in_direct_call or bool(self._tasks)

    @override
    def start_call(self, channel: ReplyChannel, call: NestedCall) -> None:
        if self._is_closed:
            channel.send_reply(call.id, b"", RUN_INTERRUPTED)
        elif self._is_in_loop:
            self._queued_calls[call.id] = channel, call
            self._start_queued_calls()
        elif call.is_concurrent and call.name in self._functions.tool_names:
            self.run_blocking(self._serve_until_idle(channel, call, self._invoke_async(call)))
        else:
            self._run_direct_call(channel, call)

    @override
    def cancel_call(self, call_id: int) -> None:
        if task := self._tasks.get(call_id):
            task.cancel(FINISH_STATEFUL_CALL)
        self._queued_calls.pop(call_id, None)

    @override
    def run_blocking[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        from toolrun.nested.caller_loop import run_in_caller_loop

        async def run_and_end_tasks() -> T:
            try:
                return await coroutine
            finally:
                await self.end_tasks()

        self._functions.suspend_loop_leases()
        self._is_in_loop = True
        try:
            return run_in_caller_loop(run_and_end_tasks())
        except BaseException:
            self._is_closed = True
            raise
        finally:
            self._is_in_loop = False

    async def end_tasks(self) -> None:
        """Cancel the calls that are still in progress, and wait for their tasks. A thread is not waited for."""
        while self._queued_calls:
            channel, call = self._queued_calls.popitem()[1]
            channel.send_reply(call.id, b"", RUN_INTERRUPTED)
        if self._thread_pool:
            self._thread_pool.shutdown(wait=False, cancel_futures=True)
        if self._tasks:
            import asyncio

            for task in self._tasks.values():
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(self._tasks.values())

    def _run_direct_call(self, channel: ReplyChannel, call: NestedCall) -> None:
        self._is_in_direct_call = True
        try:
            arguments, keywords = self._decode_arguments(call)
            value = self._functions.call_function(call.name, arguments, keywords)
            if type(value) not in _ASYNC_RESULT_TYPES:
                channel.send_reply(call.id, self._encode_result(call, value), None)
                return
        except Exception as error:
            channel.send_reply(call.id, b"", self._convert_error(call, error))
            return
        except BaseException:
            self._is_closed = True
            channel.send_reply(call.id, b"", RUN_INTERRUPTED)
            raise
        finally:
            self._is_in_direct_call = False
        self.run_blocking(self._serve_until_idle(channel, call, _resolve_result(value)))

    async def _serve_until_idle(
        self, channel: ReplyChannel, call: NestedCall, outcome: Coroutine[Any, Any, object]
    ) -> None:
        import asyncio

        self._start_task(channel, call, outcome)
        dispatcher = asyncio.create_task(channel.dispatch_requests())
        try:
            while self._tasks and not dispatcher.done():
                await asyncio.wait([dispatcher, *self._tasks.values()], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if dispatcher.cancel():
                await asyncio.wait([dispatcher])
        if not dispatcher.cancelled():
            dispatcher.result()

    def _start_queued_calls(self) -> None:
        """Start calls in order, while their number and the memory of their decoded arguments are within the limits."""
        while self._queued_calls and len(self._tasks) < MAX_CONCURRENT_CALLS:
            channel, call = next(iter(self._queued_calls.values()))
            if self._tasks and (self._running_bytes + len(call.payload)) * _MAX_EXPANSION_FACTOR > self._memory_limit:
                return
            del self._queued_calls[call.id]
            self._start_task(channel, call, self._invoke_async(call))

    def _start_task(self, channel: ReplyChannel, call: NestedCall, outcome: Coroutine[Any, Any, object]) -> None:
        import asyncio

        async def reply_with_outcome() -> None:
            try:
                encoded_value = self._encode_result(call, await outcome)
            except Exception as error:
                channel.send_reply(call.id, b"", self._convert_error(call, error))
            else:
                channel.send_reply(call.id, encoded_value, None)

        def finish_task(task: asyncio.Task[None]) -> None:
            # The task may have been cancelled before it started.
            outcome.close()
            del self._tasks[call.id]
            self._running_bytes -= len(call.payload)
            if task.cancelled() or task.exception():
                channel.send_reply(call.id, b"", RUN_INTERRUPTED)
            self._start_queued_calls()

        self._running_bytes += len(call.payload)
        task = self._tasks[call.id] = asyncio.create_task(reply_with_outcome())
        task.add_done_callback(finish_task)

    async def _invoke_async(self, call: NestedCall) -> object:
        import asyncio

        functions, name = self._functions, call.name
        arguments, keywords = self._decode_arguments(call)
        if name in functions.tool_names:
            self._order_lock = self._order_lock or asyncio.Lock()
            async with self._order_lock:
                if (names := functions.get_parameter_names(name) if arguments else []) is None:
                    names = await asyncio.to_thread(functions.load_parameter_names, name)
            return await functions.call_tool_async(name, bind_arguments(names, arguments, keywords))
        call_function = partial(functions.call_function, name, arguments, keywords)
        if functions.get_host_function(name).is_async:
            return await _resolve_result(call_function())
        if self._is_blocking:
            from toolrun.nested.caller_loop import hide_running_loop

            functions.suspend_loop_leases()
            with hide_running_loop():
                value = call_function()
            return await _resolve_result(value)
        from concurrent.futures import ThreadPoolExecutor

        # The default pool is small, and a host function that waits for other work in it could deadlock.
        self._thread_pool = self._thread_pool or ThreadPoolExecutor(MAX_CONCURRENT_CALLS, "toolrun-host-function")
        future = self._thread_pool.submit(contextvars.copy_context().run, _call_in_thread, call_function)
        return await _resolve_result(await asyncio.wrap_future(future))

    def _decode_arguments(self, call: NestedCall) -> tuple[list[Any], dict[str, Any]]:
        if len(call.payload) < _MAX_SMALL_PAYLOAD_BYTES:
            try:
                return _decode_scalar_arguments(call.payload)
            except msgspec.DecodeError, UnicodeDecodeError:
                pass
        try:
            value = decode_untrusted(call.payload, self._memory_limit)
        except (SerializationError, LimitExceededError) as error:
            raise InvalidArgumentsError(f"they cannot be decoded ({error})") from None
        if type(value) is list and len(value) == 2:
            arguments, keywords = value
            is_typed = type(arguments) is list and type(keywords) is dict
            if is_typed and not (keywords and any(type(name) is not str for name in keywords)):
                return arguments, keywords
        raise InvalidArgumentsError("they are not a list and a dict of keyword arguments")

    def _encode_result(self, call: NestedCall, value: object) -> bytes:
        try:
            encoded_value = encode_value(list(value) if type(value) is GeneratorType else value)
        except SerializationError as error:
            raise TypeError(f"The result of `{call.name}` is not plain data: {error}") from None
        if len(encoded_value) > self._memory_limit or len(encoded_value) > _MAX_RESULT_BYTES:
            size = format_size(len(encoded_value))
            raise ValueError(f"The result of `{call.name}` has {size}, which exceeds the memory limit of the code.")
        return encoded_value

    def _convert_error(self, call: NestedCall, error: Exception) -> NestedError:
        """Only the class name and the redacted message reach the code, never a traceback or a cause."""
        type_name = type(error).__name__
        base_name = next(base.__name__ for base in type(error).__mro__ if getattr(builtins, base.__name__, 0) is base)
        try:
            message = str(error)
        except Exception:
            message = "(str() of the exception failed)"
        if isinstance(error, InvalidArgumentsError):
            type_name, base_name, message = "TypeError", "TypeError", f"Invalid arguments for `{call.name}`: {message}"
        elif isinstance(error, InvalidArguments):
            type_name = base_name = "TypeError"
        elif isinstance(error, ToolError) and error.type.isidentifier():
            type_name = base_name = error.type[:200]
        elif isinstance(error, ToolrunError):
            base_name = "RuntimeError"
        message = self._functions.redact_text(message)[:_MAX_MESSAGE_LENGTH]
        return NestedError(type_name, base_name, message.encode(errors="backslashreplace").decode())


def _call_in_thread(call_function: partial[object]) -> object:
    try:
        value = call_function()
    except StopIteration as error:
        # A future cannot hold this exception.
        raise RuntimeError("the function raised StopIteration") from error
    return list(value) if type(value) is GeneratorType else value


async def _resolve_result(value: object) -> object:
    if isinstance(value, Awaitable):
        value = await value
    return [item async for item in value] if isinstance(value, AsyncGeneratorType) else value
