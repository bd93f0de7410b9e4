"""`NestedCallClient`: sends nested calls from any thread or event loop of the code, and waits for their replies.

There is no reader thread. Whoever waits for a reply reads the request pipe, and delivers the replies of the others.
`HostConnection.read_lock` guards all state, and no thread waits for a reply while holding it.
"""

from __future__ import annotations

import builtins
import os
import select
from _thread import _count as get_thread_count
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct, msgpack

from toolrun_worker.errors import SerializationError
from toolrun_worker.protocol.busy_poll import BusyPoller
from toolrun_worker.protocol.messages import NIL
from toolrun_worker.protocol.nested_calls import (
    CALL_LIMIT_ERROR_TYPE,
    NestedAction,
    NestedError,
    NestedReply,
    NestedRequest,
)
from toolrun_worker.serialization import encode_value
from toolrun_worker.serialization.msgpack_codec import decode_extension
from toolrun_worker.serialization.normalization import SCALAR_TYPES

if TYPE_CHECKING:
    import asyncio

    from toolrun_worker.server.connection import HostConnection

_RUN_ENDED = NestedError("RuntimeError", "RuntimeError", "The call was cancelled, because its `run_code` has ended.")
# A signal handler or a thread of a C library can make a call, and read the reply that the only thread is waiting for.
_POLL_TIMEOUT_MILLISECONDS = 50

_decode_reply = msgpack.Decoder(NestedReply, ext_hook=decode_extension).decode
_encode_message = msgpack.Encoder().encode


class _Call(Struct, eq=False):
    id: int
    is_done: bool = False
    value: Any = None
    error: NestedError | None = None
    # Called under the lock when the call is done, from any thread.
    wake_caller: Callable[[], object] | None = None

    def set_outcome(self, value: object, error: NestedError | None) -> None:
        self.value, self.error, self.is_done = value, error, True
        if self.wake_caller:
            self.wake_caller()


class NestedCallClient:
    """The nested calls of one worker. A *run* is one `run_code`, and calls are possible only during one."""

    connection: HostConnection

    def __init__(self) -> None:
        # The values of the current run. `_names` is empty between runs.
        self._request_id = 0
        self._names: Collection[str] = ()
        self._max_call_count = self._remaining_call_count = 0
        self._max_argument_bytes = 0
        self._last_call_id = 0
        self._calls: dict[int, _Call] = {}
        # Whether the reply to an abandoned call may be in the pipe.
        self._has_cancelled_calls = False
        # For how long `_calls` has not been empty, excluding the current interval, which began at `_waiting_since`.
        self._wait_seconds = self._waiting_since = 0.0
        # For each event loop that has calls, their number and the duplicate of the request pipe that it watches.
        self._loop_readers: dict[asyncio.AbstractEventLoop, tuple[int, int]] = {}
        self._busy_poller = BusyPoller()

    def start_run(self, request_id: int, names: Collection[str], max_call_count: int, max_argument_bytes: int) -> None:
        """Allow calls of `names` until `end_run`."""
        self._poller = select.poll()
        self._poller.register(self.connection.request_fd, select.POLLIN)
        self.connection.set_frame_filter(self._deliver_replies)
        self._request_id, self._max_argument_bytes, self._wait_seconds = request_id, max_argument_bytes, 0.0
        self._max_call_count = self._remaining_call_count = max_call_count
        self._names = names

    def end_run(self) -> None:
        """Fail the calls in progress, and discard their replies. Must precede the response of the run."""
        if not self._names or not self.connection.is_connected:
            return
        with self.connection.read_lock:
            self._names = ()
            if not (self._calls or self._has_cancelled_calls):
                return
            while self._calls:
                self._calls.popitem()[1].set_outcome(None, _RUN_ENDED)
            self._has_cancelled_calls = False
            call = self._send_request("end", "", b"")
        self._wait_as_concurrent_caller(call)

    def get_wait_seconds(self, request_id: int) -> float:
        """Return for how long the run of `request_id` has had a call in progress."""
        if request_id != self._request_id:
            return 0
        return self._wait_seconds + (monotonic() - self._waiting_since if self._calls else 0)

    def call_function(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call `name`, and block until it returns."""
        is_concurrent = get_thread_count() or len(self._calls)
        call = None if is_concurrent else self._send_small_call(name, arguments, keywords)
        call = call or self._send_call("concurrent_call" if is_concurrent else "call", name, arguments, keywords)
        try:
            if is_concurrent:
                self._wait_as_concurrent_caller(call)
            while not call.is_done:
                if not (self._busy_poller.poll_events(self._read_replies) or call.is_done):
                    self._poller.poll(_POLL_TIMEOUT_MILLISECONDS)
                    self._read_replies()
        except BaseException:
            self._cancel_call(call)
            raise
        if call.error:
            raise _build_exception(call.error)
        return call.value

    async def call_function_async(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Like `call_function`, for a task in any event loop."""
        import asyncio

        loop = asyncio.get_running_loop()
        done_event = asyncio.Event()

        def wake_caller() -> None:
            # The loop may have been closed with this task still pending.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(done_event.set)

        call = self._send_call("concurrent_call", name, arguments, keywords)
        call.wake_caller = wake_caller
        try:
            self._update_loop_reader(loop, 1)
            try:
                if not call.is_done:
                    await done_event.wait()
            finally:
                self._update_loop_reader(loop, -1)
        finally:
            self._cancel_call(call)
        if call.error:
            raise _build_exception(call.error)
        return call.value

    def _send_small_call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Call | None:
        """The fast path of `_send_call`, for a few scalars from the only thread. Return None if it does not apply."""
        if not (self._remaining_call_count and name in self._names and SCALAR_TYPES.issuperset(map(type, arguments))):
            return None
        if keywords and not SCALAR_TYPES.issuperset(map(type, keywords.values())):
            return None
        call_id, value = self._last_call_id + 1, (arguments, keywords)
        try:
            message = _encode_message(NestedRequest(self._request_id, call_id, "call", name, value))  # type: ignore[arg-type]
        except (OverflowError, UnicodeEncodeError):
            return None
        self._last_call_id = call_id
        if len(message) > self._max_argument_bytes or not self.connection.send_small_message(message):
            return None
        # The host is already at work, so these steps add nothing to the latency.
        self._remaining_call_count -= 1
        self._waiting_since = monotonic()
        call = self._calls[call_id] = _Call(call_id)
        return call

    def _send_call(
        self, action: NestedAction, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> _Call:
        if not self.connection.is_connected:
            raise RuntimeError(f"`{name}` cannot be called from a child process. Use threads or `call_async`.")
        try:
            payload = encode_value([list(arguments), keywords])
        except SerializationError as error:
            raise TypeError(f"Invalid arguments for `{name}`: {error}") from None
        with self.connection.read_lock:
            if name not in self._names:
                raise RuntimeError(f"`{name}` can be called only during a `run_code` that offers it.")
            if len(payload) > self._max_argument_bytes:
                raise ValueError(
                    f"The arguments of `{name}` have {len(payload):,} bytes, and the `output` limit of the policy is "
                    f"{self._max_argument_bytes:,} bytes."
                )
            if not self._remaining_call_count:
                message = f"One `run_code` can make at most {self._max_call_count:,} calls of tools and functions."
                raise _build_exception(NestedError(CALL_LIMIT_ERROR_TYPE, "RuntimeError", message))
            self._remaining_call_count -= 1
            return self._send_request(action, name, payload)

    def _send_request(self, action: NestedAction, name: str, payload: bytes) -> _Call:
        if not self._calls:
            self._waiting_since = monotonic()
        self._last_call_id = call_id = self._last_call_id + 1
        call = self._calls[call_id] = _Call(call_id)
        self.connection.send_response(NestedRequest(self._request_id, call_id, action, name, NIL), payload)
        return call

    def _cancel_call(self, call: _Call) -> None:
        """Do nothing if `call` is done."""
        if not call.is_done and self.connection.is_connected:
            with self.connection.read_lock:
                if self._remove_call(call.id):
                    self._has_cancelled_calls = True
                    self.connection.send_response(NestedRequest(self._request_id, call.id, "cancel", "", NIL))

    def _remove_call(self, call_id: int) -> _Call | None:
        call = self._calls.pop(call_id, None)
        if call and not self._calls:
            self._wait_seconds += monotonic() - self._waiting_since
        return call

    def _deliver_replies(self, frames: list[memoryview]) -> list[memoryview]:
        """Return the other frames, as copies, because the next read may precede their use."""
        requests = []
        for frame in frames:
            if frame[1]:
                requests.append(memoryview(bytes(frame)))
                continue
            reply = _decode_reply(frame)
            if call := self._remove_call(reply.call_id):
                call.set_outcome(reply.value, reply.error)
        return requests

    def _read_replies(self, timeout: int = 0) -> bool:
        """Return whether there was data. Between runs, only the request loop may read."""
        with self.connection.read_lock:
            return self.connection.read_frames(timeout) if self._calls else False

    def _wait_as_concurrent_caller(self, call: _Call) -> None:
        """Block until `call` is done. Another thread that reads its reply wakes this one through an eventfd."""
        wakeup_fd = os.eventfd(0)
        try:
            call.wake_caller = lambda: os.eventfd_write(wakeup_fd, 1)
            poller = select.poll()
            poller.register(wakeup_fd, select.POLLIN)
            poller.register(self.connection.request_fd, select.POLLIN)
            while not call.is_done:
                if not self._busy_poller.poll_events(poller.poll):
                    poller.poll()
                self._read_replies()
        finally:
            with self.connection.read_lock:
                call.wake_caller = None
            os.close(wakeup_fd)

    def _update_loop_reader(self, loop: asyncio.AbstractEventLoop, count_change: int) -> None:
        """The descriptor is a duplicate, because the event loop of the request loop already watches the original."""
        call_count, fd = self._loop_readers.pop(loop, (0, -1))
        if not call_count:
            fd = os.dup(self.connection.request_fd)
            loop.add_reader(fd, self._read_replies)
        if call_count + count_change:
            self._loop_readers[loop] = call_count + count_change, fd
        else:
            loop.remove_reader(fd)
            os.close(fd)


def _build_exception(error: NestedError) -> Exception:
    """Return an exception with the name and the message of `error`, which an `except` of its base class catches."""
    base = getattr(builtins, error.base_name, None)
    # An exception group has required arguments. The others would be mistaken for events in this process.
    is_reserved = error.base_name in ("ExceptionGroup", "MemoryError", "StopIteration", "StopAsyncIteration")
    if is_reserved or not (isinstance(base, type) and issubclass(base, Exception)):
        base = RuntimeError
    if error.type_name == base.__name__:
        with suppress(TypeError):
            if str(exception := base(error.message)) == error.message:
                return exception
    members = {"__module__": "builtins", "__init__": Exception.__init__, "__str__": Exception.__str__}
    exception_class: type[Exception] = type(error.type_name, (base,), members)
    return exception_class(error.message)


nested_call_client = NestedCallClient()
