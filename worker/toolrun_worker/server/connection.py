"""The worker's end of the request and response pipes. Processes that a tool starts do not inherit them."""

from __future__ import annotations

import io
import os
import select
from _thread import RLock
from collections import deque
from collections.abc import Callable

import msgspec

from toolrun_worker.protocol.busy_poll import BusyPoller
from toolrun_worker.protocol.framing import FrameReader, build_frame, get_unsent_buffers
from toolrun_worker.protocol.messages import AnyRequest, Request, StartRequest, WorkerMessage

# An enlarged receive buffer is freed after this long without a request.
_IDLE_TIMEOUT_MILLISECONDS = 1000
_MAX_SMALL_MESSAGE_BYTES = select.PIPE_BUF - 4

_decode_start_request = msgspec.msgpack.Decoder(StartRequest).decode
_decode_request = msgspec.msgpack.Decoder(AnyRequest).decode
_encode_response = msgspec.msgpack.Encoder().encode


class HostConnection:
    """Receives requests and sends responses. The methods that read raise `EOFError` once the host has disconnected."""

    def __init__(self, request_fd: int, response_fd: int) -> None:
        self.request_fd = request_fd
        self._response_fd = response_fd
        # Unlike `os.readv`, it returns None for an empty pipe. An exception would slow down the busy poll.
        self._read_into = io.FileIO(request_fd, closefd=False).readinto
        # The mode of the request pipe, which forks share. None if another process may have changed it.
        self._is_blocking: bool | None = None
        self._frame_reader = FrameReader()
        self._frames: deque[memoryview] = deque()
        self._busy_poller = BusyPoller()
        self._poller = select.poll()
        self._poller.register(request_fd, select.POLLIN)
        # Any thread may send a message, and a write of more than `PIPE_BUF` bytes is not atomic.
        self._send_lock = RLock()
        # Held for a read while threads of the code may be waiting for the replies to their nested calls.
        self.read_lock = RLock()
        self._filter_frames: Callable[[list[memoryview]], list[memoryview]] | None = None
        self.is_connected = True
        self._is_forking_connected_child = False
        os.set_inheritable(request_fd, False)
        os.set_inheritable(response_fd, False)
        os.register_at_fork(after_in_child=self._disconnect_after_fork)

    @property
    def has_request(self) -> bool:
        """Whether a complete request is buffered."""
        return bool(self._frames)

    def fork_connected_child(self) -> int:
        """Like `os.fork`, but the child keeps the connection to the host."""
        self._is_forking_connected_child = True
        try:
            return os.fork()
        finally:
            self._is_forking_connected_child = False

    def read_frames(self, timeout: int | None = None) -> bool:
        """Read from the request pipe once, buffer the frames that are complete, and return whether there was data.

        `timeout` is None to block, or 0. Reading directly saves the system call of a `poll` in either mode.
        """
        if (is_blocking := timeout is None) is not self._is_blocking:
            os.set_blocking(self.request_fd, is_blocking)
            self._is_blocking = is_blocking
        if received_bytes := self._read_into(self._frame_reader.receive_buffer):
            frames = self._frame_reader.extract_frames(received_bytes)
            self._frames += self._filter_frames(frames) if self._filter_frames else frames
            return True
        if received_bytes is not None:
            raise EOFError
        self._is_blocking = False
        return False

    def read_available_frames(self) -> None:
        """Like `read_frames`, but never block, even if other threads also read."""
        with self.read_lock:
            self.read_frames(0)

    def set_frame_filter(self, filter_frames: Callable[[list[memoryview]], list[memoryview]]) -> None:
        """Buffer only the frames that `filter_frames` returns. Reads may then occur while frames are buffered."""
        self._filter_frames = filter_frames
        if self._frames:
            self._frames = deque(memoryview(bytes(frame)) for frame in self._frames)

    def receive_start_request(self) -> StartRequest:
        """Wait for the host's first message."""
        while not self._frames:
            self.read_frames()
        return _decode_start_request(self._frames.popleft())

    def receive_request(self) -> Request:
        """Wait for the next request. Its `value` points into the receive buffer, so decode it before the next read."""
        while not self._frames:
            if not self._busy_poller.poll_events(self.read_frames):
                if self._frame_reader.is_enlarged and not self._poller.poll(_IDLE_TIMEOUT_MILLISECONDS):
                    self._frame_reader.shrink_buffer()
                self.read_frames()
        request: Request = _decode_request(self._frames.popleft())
        return request

    def send_response(self, response: WorkerMessage, encoded_value: bytes = b"") -> None:
        """Write `response` as one frame. A non-empty `encoded_value` replaces its `value`, which must be `NIL`."""
        head, tail = frame = build_frame(_encode_response(response), encoded_value)
        with self._send_lock:
            if not tail:
                os.write(self._response_fd, head)
                return
            unsent_buffers = get_unsent_buffers(frame, os.writev(self._response_fd, frame))
            while unsent_buffers:
                unsent_buffers = get_unsent_buffers(unsent_buffers, os.writev(self._response_fd, unsent_buffers))

    def send_small_message(self, message: bytes) -> bool:
        """Write an encoded message if one atomic write can hold it, and return whether it was sent."""
        if len(message) > _MAX_SMALL_MESSAGE_BYTES or not self.is_connected:
            return False
        os.write(self._response_fd, len(message).to_bytes(4, "big") + message)
        return True

    def _disconnect_after_fork(self) -> None:
        """Replace both pipes with /dev/null in a child that the tool has forked.

        If that child returns into the request loop, its response is discarded, and it then reads EOF and exits.
        """
        self._send_lock, self.read_lock, self._is_blocking = RLock(), RLock(), None
        if not self._is_forking_connected_child:
            self.is_connected = False
            null_fd = os.open(os.devnull, os.O_RDWR)
            os.dup2(null_fd, self.request_fd, inheritable=False)
            os.dup2(null_fd, self._response_fd, inheritable=False)
            os.close(null_fd)
