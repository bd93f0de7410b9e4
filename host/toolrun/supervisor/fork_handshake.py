"""The host's side of the handshake that separates two calls of a template (`scope="call"`).

A response does not prove that a call has ended, because the call's own process writes it. The proof is a byte on the
*handshake socket*, which no process holds while it runs a call, and which cannot be opened through /proc:

1. The template kills and reaps all processes of the call, and then wakes the preforked child of the next call.
2. That child sends one byte.
3. The host reads the remaining output, and checks that the request and response pipes hold no data.
4. The host sends one byte and then the request. The child closes the socket before it reads the request.

Steps 1 and 2 overlap with the caller's time between calls. If a step fails, the next call gets a new worker.
"""

import select
import socket
from contextlib import suppress

from toolrun.supervisor.transport import WorkerTransport, WorkerUnavailableError
from toolrun.supervisor.worker_state import WorkerState
from toolrun_worker.protocol.messages import CloseStreamRequest, NextItemRequest, Request
from toolrun_worker.protocol.shared_page import HAS_UNSENT_REQUEST

_READY_TIMEOUT_SECONDS = 2.0
_DRAIN_ATTEMPTS = range(256)


class ForkHandshake:
    """The handshake with one template. Only the holder of the worker's lease may use it."""

    def __init__(self, transport: WorkerTransport, handshake_socket: socket.socket) -> None:
        self._transport = transport
        self._socket = handshake_socket
        self._poller = select.poll()
        self._poller.register(handshake_socket, select.POLLIN)

    def start_call(self, request_type: type[Request]) -> None:
        """Block until a request of `request_type` may be sent.

        Raises:
            WorkerUnavailableError: The worker has exited, or was killed because the previous call did not end cleanly.
        """
        if self._is_required(request_type):
            self._poller.poll(_READY_TIMEOUT_SECONDS * 1000)
            self._start_child()

    async def start_call_async(self, request_type: type[Request]) -> None:
        """Like `start_call`, for a task in an event loop."""
        import asyncio

        if not self._is_required(request_type):
            return
        if not self._poller.poll(0) and (fd := self._socket.fileno()) >= 0:
            loop, ready_event = asyncio.get_running_loop(), asyncio.Event()
            timer = loop.call_later(_READY_TIMEOUT_SECONDS, ready_event.set)
            try:
                loop.add_reader(fd, ready_event.set)
                await ready_event.wait()
            finally:
                timer.cancel()
                loop.remove_reader(fd)
        self._start_child()

    def _is_required(self, request_type: type[Request]) -> bool:
        """The first call has no predecessor, and all requests of a stream belong to one call."""
        is_continuation = request_type in (NextItemRequest, CloseStreamRequest)
        return self._transport.protocol.last_request_id > 0 and not is_continuation

    def _start_child(self) -> None:
        with suppress(OSError):
            if self._socket.recv(1) and self._drain_pipes():
                self._socket.send(b"S", socket.MSG_NOSIGNAL)
                return
        self._transport.kill(None)
        raise WorkerUnavailableError

    def _drain_pipes(self) -> bool:
        """Read what the previous call has left, and return whether none of it can become part of the next call."""
        transport = self._transport
        for _ in _DRAIN_ATTEMPTS:
            with transport.lock:
                if transport.state is not WorkerState.RUNNING:
                    return False
                if not transport.poll_io(0, 1):
                    return not (
                        transport.protocol.frame_reader.has_incomplete_frame
                        or transport.page[HAS_UNSENT_REQUEST]
                        or transport.pipes.has_unread_request()
                    )
            # No call is pending, so a response is a protocol violation.
            transport.process_io()
        return False
