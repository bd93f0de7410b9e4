"""Passes the output and progress of a running call to the `on_output` and `on_progress` callbacks.

The thread that reads a worker's pipes only buffers. The caller's thread or task runs the callbacks, with no lock held.
While a callback blocks, the watchdog reads in its place, so the tool is not blocked and its response is not late.
"""

from collections import deque
from collections.abc import Callable, Iterable
from threading import Lock

import msgspec

from toolrun.errors import InvalidPolicy
from toolrun.permissions.redaction import Redactor
from toolrun.permissions.stream_redaction import StreamRedactor
from toolrun_runtimes.formatting import log_exception

OutputCallback = Callable[[str, str, str], object]
ProgressCallback = Callable[[str, float, float | None, str | None], object]

# More than one read of both pipes can return, so a callback that keeps up loses nothing.
MAX_BUFFERED_BYTES = 2**22
# What each buffered update costs in addition to its text.
UPDATE_OVERHEAD_BYTES = 64
_MAX_CHUNK_BYTES = 2**16
_CO_COROUTINE = 0x80
_STREAM_NAMES = {1: "stdout", 2: "stderr"}


class OutputUpdate(msgspec.Struct, frozen=True):
    """Redacted output. `stream` is "stdout" or "stderr"."""

    stream: str
    text: str


class ProgressUpdate(msgspec.Struct, frozen=True):
    """A redacted progress report."""

    progress: float
    total: float | None
    message: str | None


Update = OutputUpdate | ProgressUpdate

OVERFLOW_UPDATE = OutputUpdate("stderr", "\n[toolrun dropped output here, because it was not consumed fast enough]\n")


class CallListener(msgspec.Struct, frozen=True):
    """The `on_output` and `on_progress` callbacks of one executor."""

    on_output: OutputCallback | None
    on_progress: ProgressCallback | None


def create_listener(on_output: OutputCallback | None, on_progress: ProgressCallback | None) -> CallListener | None:
    """Return None if there is no callback. Raise `InvalidPolicy` if one is not a synchronous function."""
    for name, callback in {"on_output": on_output, "on_progress": on_progress}.items():
        # `inspect.iscoroutinefunction` would add 10 ms to the start of the `toolrun` command.
        code_flags = getattr(getattr(callback, "__code__", None), "co_flags", 0)
        if callback is not None and (not callable(callback) or code_flags & _CO_COROUTINE):
            raise InvalidPolicy(
                f"`{name}` must be a synchronous function. To reach a coroutine, put the arguments in a queue."
            )
    return CallListener(on_output, on_progress) if on_output or on_progress else None


class UpdateSender:
    """Runs the callbacks of `listener` for one call. Only the first exception from them is logged."""

    def __init__(self, listener: CallListener, tool_name: str) -> None:
        self._listener = listener
        self._tool_name = tool_name
        self._has_logged_failure = False

    def send_updates(self, updates: Iterable[Update]) -> None:
        """Pass each of `updates` to its callback."""
        on_output, on_progress = self._listener.on_output, self._listener.on_progress
        for update in updates:
            try:
                if isinstance(update, OutputUpdate) and on_output:
                    on_output(self._tool_name, update.stream, update.text)
                elif isinstance(update, ProgressUpdate) and on_progress:
                    on_progress(self._tool_name, update.progress, update.total, update.message)
            except Exception:
                if not self._has_logged_failure:
                    self._has_logged_failure = True
                    name = "on_output" if isinstance(update, OutputUpdate) else "on_progress"
                    log_exception(f"The `{name}` callback failed during a call of `{self._tool_name}`.")


class LiveOutput:
    """The undelivered output and progress of one call or stream. If they exceed the limit, the oldest are dropped."""

    def __init__(self, listener: CallListener, tool_name: str, redactor: Redactor) -> None:
        # The encoded ID of the stream, or empty for a call.
        self.stream_id = b""
        self._redactor = redactor
        self._notify_caller: Callable[[], None] | None = None
        self._is_caller_notified = False
        self._listener = listener
        self._sender = UpdateSender(listener, tool_name)
        self._lock = Lock()
        # A tuple is a descriptor number and unredacted output.
        self._entries: deque[tuple[int, bytearray] | ProgressUpdate] = deque()
        self._buffered_bytes = 0
        self._has_dropped_output = False
        self._stream_redactors: dict[int, StreamRedactor] = {}
        self._last_progress = 0.0

    def set_notifier(self, notify_caller: Callable[[], None] | None) -> None:
        """Set the function that makes the caller run `deliver_updates`. It must not block."""
        self._notify_caller, self._is_caller_notified = notify_caller, False

    def append_output(self, fd: int, data: bytes) -> None:
        """Buffer `data` from stream `fd` (1 or 2)."""
        if not (self._listener.on_output and data):
            return
        with self._lock:
            last_entry = self._entries[-1] if self._entries else None
            if isinstance(last_entry, tuple) and last_entry[0] == fd and len(last_entry[1]) < _MAX_CHUNK_BYTES:
                last_entry[1].extend(data)
                self._add_buffered_bytes(len(data))
            else:
                self._entries.append((fd, bytearray(data)))
                self._add_buffered_bytes(len(data) + UPDATE_OVERHEAD_BYTES)

    def append_progress(self, progress: float | None, total: float | None, message: str | None) -> None:
        """Buffer a progress report. If `progress` is None, it is one more than that of the previous report."""
        if self._listener.on_progress:
            with self._lock:
                self._last_progress = self._last_progress + 1 if progress is None else progress
                self._entries.append(ProgressUpdate(self._last_progress, total, message))
                self._add_buffered_bytes(len(message or "") + UPDATE_OVERHEAD_BYTES)

    def deliver_updates(self, is_final: bool = False) -> None:
        """Run the callbacks for all that is buffered. With `is_final`, include the text that redaction has held."""
        with self._lock:
            updates: list[Update] = [OVERFLOW_UPDATE] if self._has_dropped_output else []
            self._has_dropped_output = self._is_caller_notified = False
            updates += [self._pop_update() for _ in range(len(self._entries))]
            for fd, stream_redactor in self._stream_redactors.items() if is_final else ():
                updates.append(OutputUpdate(_STREAM_NAMES[fd], stream_redactor.redact_chunk(b"", is_final=True)))
        self._sender.send_updates(update for update in updates if isinstance(update, ProgressUpdate) or update.text)

    def _add_buffered_bytes(self, byte_count: int) -> None:
        self._buffered_bytes += byte_count
        while self._buffered_bytes > MAX_BUFFERED_BYTES:
            # Dropped output passes through redaction too, because a credential may begin in it.
            self._has_dropped_output |= isinstance(self._pop_update(), OutputUpdate)
        if self._notify_caller and not self._is_caller_notified:
            self._is_caller_notified = True
            self._notify_caller()

    def _pop_update(self) -> Update:
        entry = self._entries.popleft()
        if isinstance(entry, ProgressUpdate):
            self._buffered_bytes -= len(entry.message or "") + UPDATE_OVERHEAD_BYTES
            return msgspec.structs.replace(entry, message=entry.message and self._redactor.redact_text(entry.message))
        fd, data = entry
        self._buffered_bytes -= len(data) + UPDATE_OVERHEAD_BYTES
        if fd not in self._stream_redactors:
            self._stream_redactors[fd] = StreamRedactor(self._redactor)
        return OutputUpdate(_STREAM_NAMES[fd], self._stream_redactors[fd].redact_chunk(data))
