"""`NestedChannel`: checks the nested requests of one `run_code`, pauses its timeout, and sends the replies.

The worker checks the same limits before it sends a request, so a request that exceeds one is a protocol violation.
The timeout is paused while any nested call has no reply. The monitor enforces the other limits throughout.
"""

import math
from collections.abc import Collection, Coroutine
from time import monotonic
from typing import Any, Protocol, override

import msgspec

from toolrun.limits.violation import LimitViolation
from toolrun.supervisor.protocol import CallEvent, NestedPayload, PendingCall, ProtocolError
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun_worker.protocol.framing import build_frame
from toolrun_worker.protocol.messages import NIL
from toolrun_worker.protocol.nested_calls import NestedError, NestedReply, NestedRequest
from toolrun_worker.protocol.shared_page import DEADLINE

RUN_INTERRUPTED = NestedError("RuntimeError", "RuntimeError", "The call was cancelled: `run_code` was interrupted.")

_encode_message = msgspec.msgpack.Encoder().encode


class NestedCall(msgspec.Struct, gc=False):
    """A call of a permitted `name`. `payload` holds its arguments, which are untrusted and not decoded yet."""

    id: int
    name: str
    payload: bytes
    # Whether the code may make other calls before this one returns.
    is_concurrent: bool


class ReplyChannel(Protocol):
    """Where a `NestedCallHandler` sends its replies."""

    def send_reply(self, call_id: int, encoded_value: bytes, error: NestedError | None) -> None:
        """Answer a call without blocking. Do nothing if it was cancelled, or if its code has ended."""

    async def dispatch_requests(self) -> None:
        """Pass further requests to the handler until the code ends, in place of a caller that the handler blocks."""


class NestedCallHandler(Protocol):
    """Runs the nested calls of one `run_code`. Its methods are called in the thread or task of the caller."""

    names: Collection[str]
    max_call_count: int

    def start_call(self, channel: ReplyChannel, call: NestedCall) -> None:
        """Run `call`, and send its outcome to `channel` before or after returning."""

    def cancel_call(self, call_id: int) -> None:
        """Cancel a call, because the code no longer waits for it. Do nothing if it is not in progress."""


class NestedCaller(NestedCallHandler, Protocol):
    """A handler in the process of the caller."""

    def run_blocking[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine`, and the calls that start meanwhile, on the thread of a blocking caller."""


def attach_handler(payload: bytes, handler: NestedCallHandler) -> NestedPayload:
    """Return a copy of the `payload` of a `run_code` request, whose nested calls will go to `handler`."""
    nested_payload = NestedPayload(payload)
    nested_payload.open_channel = lambda worker, call: NestedChannel(worker, call, handler)
    return nested_payload


class _CallReceived(CallEvent):
    channel: NestedChannel
    nested_call: NestedCall

    @override
    def dispatch(self) -> None:
        channel = self.channel
        # The code may have ended since the call was accepted.
        if self.nested_call.id in channel._argument_sizes and self.call.id in channel._pending_calls:
            channel._handler.start_call(channel, self.nested_call)


class _CallsCancelled(CallEvent):
    channel: NestedChannel
    call_ids: list[int]

    @override
    def dispatch(self) -> None:
        self.channel.cancel_calls(self.call_ids)


class NestedChannel(ReplyChannel):
    """The nested calls of the code that `call` runs in `worker`. The transport lock guards its state."""

    def __init__(self, worker: WorkerHandle, call: PendingCall, handler: NestedCallHandler) -> None:
        self._worker, self._call, self._handler = worker, call, handler
        self._transport = worker._transport
        self._pending_calls = self._transport.protocol.pending_calls
        self._max_buffered_bytes = int(worker.policy.memory)
        self._remaining_call_count = self._remaining_cancel_count = handler.max_call_count
        self._last_call_id = 0
        self._has_ended = False
        # The size of the arguments of each call that has no reply yet, and their total.
        self._argument_sizes: dict[int, int] = {}
        self._argument_bytes = 0
        self._paused_at = 0.0
        # The time from the start of `call` to its deadline, as of `_paused_at`.
        self._allowed_seconds = 0.0
        call.receive_nested_request = self._receive_request

    @override
    def send_reply(self, call_id: int, encoded_value: bytes, error: NestedError | None) -> None:
        frame = build_frame(_encode_message(NestedReply(call_id, error, NIL)), encoded_value)
        with self._transport.lock:
            if call_id in self._argument_sizes:
                unsent_bytes = self._transport.send_frame(self._call, frame)
                self._remove_call(call_id)
                if unsent_bytes > self._max_buffered_bytes:
                    violation = LimitViolation("memory", "did not read the results of its nested calls")
                    self._worker.kill_for_violation(violation)

    @override
    async def dispatch_requests(self) -> None:
        wake_caller = self._call.wake_caller
        try:
            await self._worker.wait_for_response_async(self._call)
        finally:
            with self._transport.lock:
                self._call.wake_caller = wake_caller

    def cancel_calls(self, call_ids: list[int]) -> None:
        """Cancel calls, which then get no reply."""
        for call_id in call_ids:
            with self._transport.lock:
                self._remove_call(call_id)
            self._handler.cancel_call(call_id)

    def _receive_request(self, request: NestedRequest) -> CallEvent:
        """Called under the transport lock. Raise `ProtocolError` if `request` is not allowed.

        Nobody dispatches the events of an interrupted call, so the replies that it needs in order to end are sent here.
        """
        call, action, call_id = self._call, request.action, request.call_id
        if self._has_ended:
            raise ProtocolError("a nested request after the end of its code")
        if action == "cancel":
            self._remaining_cancel_count -= 1
            if self._remaining_cancel_count < 0:
                raise ProtocolError("more cancellations than nested calls")
            return _CallsCancelled(call, self, [call_id])
        if call_id <= self._last_call_id:
            raise ProtocolError("a nested request whose ID is not new")
        self._last_call_id = call_id
        if action == "end":
            self._has_ended, call_ids = True, list(self._argument_sizes)
            for pending_id in call_ids:
                self._remove_call(pending_id)
            self._transport.send_frame(call, build_frame(_encode_message(NestedReply(call_id, None, NIL))))
            return _CallsCancelled(call, self, call_ids)
        self._remaining_call_count -= 1
        if request.name not in self._handler.names:
            raise ProtocolError("a nested call of a name that it was not offered")
        if self._remaining_call_count < 0:
            raise ProtocolError("more nested calls than `max_nested_calls` allows")
        if (interrupter := self._worker.interrupter) and interrupter.interrupted_request_id == call.id:
            self._transport.send_frame(call, build_frame(_encode_message(NestedReply(call_id, RUN_INTERRUPTED, NIL))))
            return _CallsCancelled(call, self, [])
        payload = bytes(request.value)
        self._argument_bytes += (payload_bytes := len(payload))
        if self._argument_bytes > self._max_buffered_bytes:
            raise ProtocolError("nested calls whose arguments together exceed its memory limit")
        if not self._argument_sizes:
            self._paused_at, self._allowed_seconds = monotonic(), call.deadline - call.started_at
            self._set_deadline(math.inf)
        self._argument_sizes[call_id] = payload_bytes
        return _CallReceived(call, self, NestedCall(call_id, request.name, payload, action != "call"))

    def _remove_call(self, call_id: int) -> None:
        """Forget a call that has no reply yet. After the last such call, the timeout resumes."""
        if (argument_bytes := self._argument_sizes.pop(call_id, None)) is None:
            return
        self._argument_bytes -= argument_bytes
        if not self._argument_sizes:
            call, paused_seconds = self._call, monotonic() - self._paused_at
            call.started_at += paused_seconds
            call.paused_seconds += paused_seconds
            # A finite deadline was set during the pause, to interrupt the code.
            if call.deadline == math.inf:
                self._set_deadline(call.started_at + self._allowed_seconds)

    def _set_deadline(self, deadline: float) -> None:
        # The usual case needs no search for the earliest deadline.
        if len(self._pending_calls) == 1 and self._call.id in self._pending_calls:
            self._call.deadline = self._transport.page[DEADLINE] = deadline
        else:
            self._worker.set_deadline(self._call, deadline)
