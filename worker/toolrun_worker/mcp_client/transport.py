"""`ServerTransport`: the process of an MCP server, and its stdio as the two streams of the SDK's `ClientSession`.

The SDK's own stdio transport buffers a line of any length, and does not report the exit status. The server's stderr is
the worker's, so the host attributes it to the call that is running.
"""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from subprocess import Popen
from typing import Any

import mcp_types as types
from mcp.shared.message import SessionMessage

from toolrun_worker.sandbox.syscalls import syscall
from toolrun_worker.serialization import to_json
from toolrun_worker.subprocesses import spawn_process

_READ_BYTES = 2**16
# Many servers print a few lines that are not messages, such as a banner. Beyond this size in a row, they are discarded.
_MAX_FORWARDED_BYTES = 2**16
# How long a server has to exit after the end of its stdin, and again after each signal.
_EXIT_TIMEOUT_SECONDS = 2.0


class ServerTransport:
    """Starts `argv`, and is both the read stream and the write stream for it.

    `max_line_bytes` limits one message, and consecutive lines that are not messages.

    Attributes:
        closed_event: Set once no more messages can be received.
        flood_description: If the server's output exceeded a limit, a noun phrase that describes that output.
        intercept_message: Receives each decoded message first, and returns whether it has handled it.
    """

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: str | None, max_line_bytes: int) -> None:
        self.closed_event = asyncio.Event()
        self.flood_description = ""
        self.intercept_message: Callable[[dict[str, Any]], bool] = lambda fields: False
        self._max_line_bytes = max_line_bytes
        self._loop = asyncio.get_running_loop()
        self._lines: deque[bytes] = deque()
        self._partial_line = bytearray()
        self._invalid_bytes = 0
        self._unsent_data = bytearray()
        self._is_at_end = False
        self._has_unyielded_message = False
        self._lines_future: asyncio.Future[None] | None = None
        self._exited_event = asyncio.Event()
        (stdin_fd, self._write_fd), (self._read_fd, stdout_fd) = os.pipe(), os.pipe()
        try:
            self._process: Popen[bytes] = spawn_process(argv, (stdin_fd, stdout_fd, 2), env, cwd)
        finally:
            os.close(stdin_fd)
            os.close(stdout_fd)
        os.set_blocking(self._write_fd, False)
        os.set_blocking(self._read_fd, False)
        self._pid_fd = syscall("pidfd_open", self._process.pid, 0)
        self._loop.add_reader(self._pid_fd, self._handle_exit)
        self._loop.add_reader(self._read_fd, self._read_lines)

    async def send(self, item: SessionMessage, /) -> None:
        """Write a message of the SDK."""
        self.write_message(item.message.model_dump(mode="json", by_alias=True, exclude_unset=True))

    def write_message(self, fields: dict[str, Any]) -> None:
        """Write a message to the server's stdin, or buffer it while that pipe is full."""
        was_empty = not self._unsent_data
        self._unsent_data += to_json(fields) + b"\n"
        if was_empty and not self._write_unsent_data():
            self._loop.add_writer(self._write_fd, self._resume_writing)

    async def receive(self) -> SessionMessage:
        """Return the next message. Raise `StopAsyncIteration` after the last one."""
        while not self.flood_description:
            if self._lines:
                if message := self._parse_line(self._lines.popleft()):
                    # The SDK starts a task for each notification. Those must run before the next message is handled.
                    if self._has_unyielded_message:
                        await asyncio.sleep(0)
                    self._has_unyielded_message = True
                    return message
            elif self._is_at_end:
                break
            else:
                self._has_unyielded_message, self._lines_future = False, self._loop.create_future()
                await self._lines_future
        self.closed_event.set()
        raise StopAsyncIteration

    __anext__ = receive

    def __aiter__(self) -> ServerTransport:
        return self

    async def aclose(self) -> None:
        """Do nothing. `stop_server` ends the streams."""

    async def __aenter__(self) -> ServerTransport:
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        pass

    async def stop_server(self) -> int:
        """Close the server's stdin, and signal the server if it does not exit. Return its exit code, or `-SIGNAL`."""
        if self._write_fd >= 0:
            self._loop.remove_writer(self._write_fd)
            os.close(self._write_fd)
            self._write_fd = -1
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    self._exited_event.wait(), 0 if self.flood_description else _EXIT_TIMEOUT_SECONDS
                )
            self._process.send_signal(signal_number)
        return self._process.wait()

    def _write_unsent_data(self) -> bool:
        """Return whether the buffer is empty."""
        try:
            del self._unsent_data[: os.write(self._write_fd, self._unsent_data)]
        except BlockingIOError:
            pass
        except OSError:
            # The server has closed its stdin. It may still answer the earlier requests.
            self._unsent_data.clear()
        return not self._unsent_data

    def _resume_writing(self) -> None:
        if self._write_unsent_data():
            self._loop.remove_writer(self._write_fd)

    def _handle_exit(self) -> None:
        """A child of the server may keep its stdout open, so the end of that pipe may never come."""
        self._loop.remove_reader(self._pid_fd)
        self._exited_event.set()
        self._read_lines()

    def _read_lines(self) -> None:
        # The pipe stays readable, so the event loop calls this again. Until then, the server blocks.
        if self._lines and not self._exited_event.is_set() and not self.closed_event.is_set():
            return
        try:
            data = os.read(self._read_fd, _READ_BYTES)
        except BlockingIOError:
            if not self._exited_event.is_set():
                return
            data = b""
        *lines, remainder = data.split(b"\n") if data else (b"", b"")
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        if self._invalid_bytes > _MAX_FORWARDED_BYTES and b"jsonrpc" not in data and len(lines) > 1:
            # Parsing each of millions of short lines would take until the timeout.
            self._invalid_bytes += data.rindex(b"\n") - data.index(b"\n")
            del lines[1:]
        self._lines += lines
        self._partial_line += remainder
        if len(self._partial_line) > self._max_line_bytes:
            self.flood_description = f"a message of more than {self._max_line_bytes:,} bytes"
        if not data or self.flood_description or self.closed_event.is_set():
            self._is_at_end = True
            self._loop.remove_reader(self._read_fd)
        elif self._exited_event.is_set():
            self._loop.call_soon(self._read_lines)
        if (self._lines or self._is_at_end) and self._lines_future and not self._lines_future.done():
            self._lines_future.set_result(None)

    def _parse_line(self, line: bytes) -> SessionMessage | None:
        """Return the message in `line`, unless it is intercepted. Any other line becomes the stdout of the call."""
        text = line.decode(errors="replace")
        try:
            fields = json.loads(text) if text.lstrip().startswith("{") else {}
            if "jsonrpc" in fields:
                is_intercepted = self.intercept_message(fields)
                message = (
                    None if is_intercepted else types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
                )
                self._invalid_bytes = 0
                return SessionMessage(message) if message else None
        except (ValueError, RecursionError):
            pass
        self._invalid_bytes += len(line) + 1
        if self._invalid_bytes > self._max_line_bytes:
            self.flood_description = f"more than {self._max_line_bytes:,} bytes of output that is not JSON-RPC"
        elif text.strip() and self._invalid_bytes <= _MAX_FORWARDED_BYTES:
            sys.stdout.write(text + "\n")
        return None
