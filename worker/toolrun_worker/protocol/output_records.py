"""The records that a worker embeds in its stdout and stderr pipes.

A record is the worker's random marker, a header and a payload. It fits in one atomic pipe write, so threads and forked
children need no lock. The bytes between records are *descriptor output*, which was written directly to descriptor 1
or 2. One pipe carries both, so their order is preserved, and whatever was written before a crash reaches the host.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from select import PIPE_BUF

# The record types. Each has a request ID.
# The payload is output of that request.
TEXT = 0
# From here on, the descriptor output on this pipe belongs to that request.
DESCRIPTOR_OWNER = 1
# The output so far on this pipe is from items of that batch which have succeeded.
NEXT_BATCH_ITEM = 2
# The payload is an encoded `DeniedAccess`. The response repeats it, unless the worker is killed first.
DENIAL = 3
# That request occupies the worker's main thread. The payload is `DEADLINE_PAYLOAD`.
DEADLINE = 4
# The payload is a msgpack array of the progress, the total and a message. Each may be nil.
PROGRESS = 5
# Not a record: `RecordParser` uses this type for descriptor output.
DESCRIPTOR_OUTPUT = -1

NO_REQUEST_ID = -1
# The `time.monotonic()` values at which the request started, and at which the host should kill the worker.
DEADLINE_PAYLOAD = struct.Struct(">dd")

_MARKER_BYTES = 12
# The marker, the record type, the request ID and the length of the payload.
_HEADER = struct.Struct(f">{_MARKER_BYTES}sBqH")
MAX_PAYLOAD_BYTES = PIPE_BUF - _HEADER.size


def create_marker() -> bytes:
    """Return a random marker, so that no data that a tool copies to a descriptor is parsed as a record."""
    return b"\xff" + os.urandom(_MARKER_BYTES - 1)


def build_record(marker: bytes, record_type: int, request_id: int, payload: bytes) -> bytes:
    """Return one record. `payload` has at most `MAX_PAYLOAD_BYTES`."""
    return _HEADER.pack(marker, record_type, request_id, len(payload)) + payload


class RecordParser:
    """Splits the bytes of one pipe into records and descriptor output. It buffers at most one incomplete record."""

    def __init__(self, marker: bytes) -> None:
        self._marker = marker
        self._incomplete_record = b""

    def parse_records(self, data: bytes, is_pipe_empty: bool) -> Iterator[tuple[int, int, bytes]]:
        """Yield the type, request ID and payload of each part of `data`, which is the result of one read.

        Unless that read left the pipe empty, `data` may end in the middle of a marker.
        """
        data, self._incomplete_record, offset = self._incomplete_record + data, b"", 0
        while (record_offset := data.find(self._marker, offset)) >= 0:
            if record_offset > offset:
                yield DESCRIPTOR_OUTPUT, NO_REQUEST_ID, data[offset:record_offset]
            payload_offset = offset = record_offset + _HEADER.size
            if payload_offset <= len(data):
                _, record_type, request_id, payload_bytes = _HEADER.unpack_from(data, record_offset)
                offset += payload_bytes
            if offset > len(data):
                self._incomplete_record = data[record_offset:]
                return
            yield record_type, request_id, data[payload_offset:offset]
        end_offset = len(data) if is_pipe_empty else max(offset, len(data) - _MARKER_BYTES)
        self._incomplete_record = data[end_offset:]
        if end_offset > offset:
            yield DESCRIPTOR_OUTPUT, NO_REQUEST_ID, data[offset:end_offset]
