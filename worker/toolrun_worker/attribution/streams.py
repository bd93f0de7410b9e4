"""`sys.stdout` and `sys.stderr`, which send each write to the host as records with the ID of its owner.

Like the streams of `python -u`, they have no buffer, which would mix the text of several calls and be lost in a crash.
"""

from __future__ import annotations

import io
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from toolrun_worker.attribution import CallContext, get_current_call
from toolrun_worker.protocol.output_records import MAX_PAYLOAD_BYTES, TEXT, build_record

# A write that blocks for this long is waiting for a host that is not running.
_MIN_STALL_SECONDS = 0.1
_STREAM_NAMES = ("stdout", "stderr")

# Called before each write to a stream, to forward the earlier output of child processes.
before_write_callbacks: list[Callable[[], None]] = []
# Duplicates of descriptors 1 and 2, which still refer to the host's pipes after the tool has redirected those.
pipe_fds: list[int] = []

_streams: list[io.TextIOWrapper] = []
_marker = b""
# Maps the device and the inode of each of the host's pipes to its entry in `pipe_fds`.
_pipe_fds_by_inode: dict[tuple[int, int], int] = {}


class _AttributedFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        call = get_current_call()
        # If the tool has redirected the descriptor, its file must receive the plain data.
        if call is None or find_pipe_fd(self.fileno()) is None:
            return super().write(data)
        for callback in before_write_callbacks:
            callback()
        data = data if type(data) is bytes else memoryview(data).tobytes()
        write_text(self.fileno(), call, data)
        return len(data)


def replace_standard_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr`. They behave like the originals until `connect_to_host` is called."""
    for fd, name in enumerate(_STREAM_NAMES, 1):
        original_stream, file = getattr(sys, name), _AttributedFile(fd, "w", closefd=False)
        file.name = f"<{name}>"
        stream = io.TextIOWrapper(file, original_stream.encoding, original_stream.errors, "\n", write_through=True)
        vars(stream)["mode"] = "w"
        vars(sys).update({name: stream, f"__{name}__": stream})
        _streams.append(stream)


def connect_to_host(marker: bytes) -> None:
    """Register descriptors 1 and 2 as the host's pipes, whose records start with `marker`."""
    global _marker
    _marker = marker
    for pipe_fd in map(os.dup, (1, 2)):
        stat_result = os.fstat(pipe_fd)
        _pipe_fds_by_inode[stat_result.st_dev, stat_result.st_ino] = pipe_fd
        pipe_fds.append(pipe_fd)


def find_pipe_fd(fd: int) -> int | None:
    """Return the entry of `pipe_fds` for the pipe that `fd` refers to, or None if `fd` is closed or another file."""
    try:
        stat_result = os.fstat(fd)
    except OSError:
        return None
    return _pipe_fds_by_inode.get((stat_result.st_dev, stat_result.st_ino))


def write_text(fd: int, call: CallContext, data: bytes) -> None:
    """Write `data` as output of `call` to `fd`, which must refer to one of the host's pipes."""
    call.has_output = True
    for offset in range(0, len(data), MAX_PAYLOAD_BYTES):
        started_at = monotonic()
        _write_record(fd, TEXT, call.request_id, data[offset : offset + MAX_PAYLOAD_BYTES])
        if (elapsed_seconds := monotonic() - started_at) > _MIN_STALL_SECONDS:
            call.stalled_seconds += elapsed_seconds


def send_record(record_type: int, request_id: int, payload: bytes = b"", to_both_pipes: bool = False) -> None:
    """Send a record that is not output. Do nothing if the tool has closed the descriptors, as a daemon does."""
    for pipe_fd in pipe_fds if to_both_pipes else pipe_fds[:1]:
        if find_pipe_fd(pipe_fd) == pipe_fd:
            with suppress(OSError):
                _write_record(pipe_fd, record_type, request_id, payload)


def flush_output() -> None:
    """Send the output that is still in the worker: that of child processes, and that in the tool's own streams."""
    if before_write_callbacks or sys.stdout is not _streams[0] or sys.stderr is not _streams[1]:
        for callback in before_write_callbacks:
            callback()
        for name in _STREAM_NAMES:
            # `reconfigure` flushes. `io.TextIOWrapper(sys.stdout.buffer)` is a common way to select an encoding.
            with suppress(Exception):
                stream = getattr(sys, name)
                if not stream.write_through and find_pipe_fd(stream.fileno()) is not None:
                    stream.reconfigure(write_through=type(stream.buffer) is _AttributedFile)


def _write_record(fd: int, record_type: int, request_id: int, payload: bytes) -> None:
    record = build_record(_marker, record_type, request_id, payload)
    while True:
        try:
            os.write(fd, record)
            return
        except BlockingIOError:
            # A child process can set `O_NONBLOCK`, because it shares the open file description.
            poller = select.poll()
            poller.register(fd, select.POLLOUT)
            poller.poll()
