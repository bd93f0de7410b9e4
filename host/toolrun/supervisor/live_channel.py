"""`LiveChannel`: sends the requests of one worker, and waits for them, when the executor has a `CallListener`."""

from typing import override

from toolrun.supervisor.live_output import CallListener, LiveOutput
from toolrun.supervisor.protocol import CallEvent, PendingCall
from toolrun.supervisor.transport import WorkerTransport
from toolrun_worker.protocol.messages import CloseStreamRequest, NextItemRequest, Request


class _UpdatesBuffered(CallEvent):
    live_output: LiveOutput

    @override
    def dispatch(self) -> None:
        self.live_output.deliver_updates()


class LiveChannel:
    """Gives each call a `LiveOutput`. The callbacks receive `alias` as the tool's name, unless that is None."""

    def __init__(self, transport: WorkerTransport, listener: CallListener, alias: str | None) -> None:
        self._transport = transport
        self._listener = listener
        self._alias = alias
        # By encoded stream ID. The items of a stream share one, because a credential may be split between them.
        self._stream_outputs: dict[bytes, LiveOutput] = {}

    def send_request(
        self, request_type: type[Request], tool_name: str, payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        """Like `WorkerTransport.send_request`. The lock keeps other threads from reading output in the meantime."""

        def notify_caller() -> None:
            call.events.append(_UpdatesBuffered(call, live_output))
            if call.wake_caller:
                call.wake_caller()

        with self._transport.lock:
            call = self._transport.send_request(request_type, tool_name, payload, timeout_seconds)
            live_output = LiveOutput(self._listener, self._alias or tool_name, call.redactor)
            if request_type in (NextItemRequest, CloseStreamRequest):
                live_output = self._stream_outputs.setdefault(payload, live_output)
                live_output.stream_id = payload
            call.live_output = live_output
            live_output.set_notifier(notify_caller)
            # The first call receives the output of the import.
            for fd in (1, 2) if call.captured_output else ():
                live_output.append_output(fd, call.ensure_captured_output().get_text(fd).encode())
        return call

    def wait_for_response(self, call: PendingCall) -> None:
        """Block until `call` is done. As a concurrent caller, it lets the watchdog read while a callback blocks."""
        self._transport.wait_as_concurrent_caller(call)
        self._finish_call(call)

    async def wait_for_response_async(self, call: PendingCall) -> None:
        """Like `wait_for_response`, for a task in an event loop."""
        from toolrun.supervisor import async_wait

        await async_wait.wait_for_response(self._transport, call)
        self._finish_call(call)

    def _finish_call(self, call: PendingCall) -> None:
        live_output, call.live_output = call.live_output, None
        if live_output:
            live_output.set_notifier(None)
            if not (call.request_type is NextItemRequest and call.value):
                self._stream_outputs.pop(live_output.stream_id, None)
                live_output.deliver_updates(is_final=True)
