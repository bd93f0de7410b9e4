"""Message framing. A frame is a 4-byte big-endian length, followed by one msgpack message of that many bytes."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Sequence
from contextlib import suppress

MAX_FRAME_BYTES = 2**32 - 1

# The head and the tail of a frame. The tail is empty if and only if a write of the frame to a pipe is atomic.
Frame = tuple[bytes, bytes]

_UINT32 = struct.Struct(">I")
_pack_length = _UINT32.pack
_unpack_length = _UINT32.unpack_from
_DEFAULT_BUFFER_BYTES = 8192
# Twice the usual size of a huge page, so that the buffer contains an aligned one.
_MIN_HUGE_PAGE_BUFFER_BYTES = 4 * 2**20
# `PIPE_BUF` on Linux, less the length prefix.
_MAX_ATOMIC_MESSAGE_BYTES = 4096 - 4


class FrameTooLargeError(Exception):
    """A length prefix exceeds the `max_frame_bytes` of a `FrameReader`."""


def build_frame(message: bytes, encoded_value: bytes = b"") -> Frame:
    """Return the frame of `message`.

    A non-empty `encoded_value` replaces the last byte of `message`, which must be a msgpack nil. This avoids copying a
    large value into the message.
    """
    if encoded_value:
        message = message[:-1]
    if (length := len(message) + len(encoded_value)) <= _MAX_ATOMIC_MESSAGE_BYTES:
        return _pack_length(length) + message + encoded_value, b""
    return (_pack_length(length) + message, encoded_value) if encoded_value else (_pack_length(length), message)


def pack_array(encoded_items: list[bytes]) -> bytes:
    """Return a msgpack array (in the `array 32` format) of items that are already encoded."""
    return b"".join([b"\xdd", _pack_length(len(encoded_items)), *encoded_items])


def get_unsent_buffers(buffers: Sequence[bytes | memoryview], sent_bytes: int) -> list[memoryview]:
    """Return the part of `buffers` that remains after a partial write of `sent_bytes`."""
    unsent_buffers = []
    for buffer in buffers:
        if sent_bytes < len(buffer):
            unsent_buffers.append(memoryview(buffer)[sent_bytes:])
        sent_bytes = max(sent_bytes - len(buffer), 0)
    return unsent_buffers


def _allocate_buffer(size_bytes: int) -> memoryview:
    """Return a writable buffer. A large one uses huge pages, because page faults cost more than filling it does."""
    if size_bytes >= _MIN_HUGE_PAGE_BUFFER_BYTES:
        # The kernel or the build of Python may lack huge pages. Without memory, `bytearray` raises `MemoryError`.
        with suppress(OSError, AttributeError):
            mapping = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
            mapping.madvise(mmap.MADV_HUGEPAGE)
            return memoryview(mapping)
    return memoryview(bytearray(size_bytes))


class FrameReader:
    """Splits a byte stream into frames. Read into `receive_buffer`, then pass the byte count to `extract_frames`.

    A frame's length is checked against `max_frame_bytes` before memory is allocated for it. That limit must be at
    least `_DEFAULT_BUFFER_BYTES`, so a frame that fits in the buffer needs no check.
    """

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self._max_frame_bytes = max_frame_bytes
        # The size of the incomplete frame at the start of `_buffer`. `receive_buffer` is the free space after it.
        self._buffered_bytes = 0
        self._buffer = self.receive_buffer = memoryview(bytearray(_DEFAULT_BUFFER_BYTES))

    @property
    def has_incomplete_frame(self) -> bool:
        """Whether a frame has been received in part."""
        return self._buffered_bytes > 0

    @property
    def is_enlarged(self) -> bool:
        """Whether the buffer was enlarged for a large frame."""
        return len(self._buffer) > _DEFAULT_BUFFER_BYTES

    def extract_frames(self, received_bytes: int) -> list[memoryview]:
        """Return the messages of all complete frames. They are views that stay valid until the next read."""
        buffer = self._buffer
        # Fast path: the read returned exactly one frame.
        if not self._buffered_bytes and received_bytes - 4 == _unpack_length(buffer)[0]:
            return [buffer[4:received_bytes]]
        buffered_bytes, frame_start, required_bytes = self._buffered_bytes + received_bytes, 0, 0
        frames = []
        while buffered_bytes - frame_start >= 4:
            (length,) = _unpack_length(buffer, frame_start)
            if length > self._max_frame_bytes:
                raise FrameTooLargeError(f"a frame of {length} bytes")
            frame_end = frame_start + 4 + length
            if frame_end > buffered_bytes:
                required_bytes = frame_end - frame_start
                break
            frames.append(buffer[frame_start + 4 : frame_end])
            frame_start = frame_end
        self._buffered_bytes = remaining_bytes = buffered_bytes - frame_start
        if remaining_bytes and (frame_start or required_bytes > len(buffer)):
            self._buffer = _allocate_buffer(max(required_bytes, _DEFAULT_BUFFER_BYTES))
            self._buffer[:remaining_bytes] = buffer[frame_start:buffered_bytes]
        self.receive_buffer = self._buffer[remaining_bytes:] if remaining_bytes else buffer
        return frames

    def shrink_buffer(self) -> None:
        """Free an empty buffer that was enlarged for a large frame. Until this is called, later frames reuse it."""
        if not self._buffered_bytes and self.is_enlarged:
            self._buffer = self.receive_buffer = memoryview(bytearray(_DEFAULT_BUFFER_BYTES))
