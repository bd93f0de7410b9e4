"""Copies bytes between the standard descriptors of this process and the pipes of a command, one thread per stream.

Other processes share the user's descriptors, so their flags are never changed, and they may be in either blocking mode.
A thread holds one chunk at a time, which gives back pressure. When one side of a stream closes, so does the other.
"""

import codecs
import errno
import fcntl
import os
import select
import signal
import stat
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from time import monotonic
from typing import override

from toolrun_runtimes.formatting import escape_control_characters
from toolrun_worker.sandbox.syscalls import libc

_STREAM_NAMES = ("stdin", "stdout", "stderr")
_CHUNK_BYTES = 2**18
_DEFAULT_PIPE_BYTES = 2**16
# Up to this offset, a pipe on stdin loses only the bytes that the command has read. Such a transfer is slower.
_MAX_PEEKED_BYTES = 2**16
# The process substitution in `tee >(sort)` writes after its shell has exited.
_LINGER_MILLISECONDS = 250
_FOREGROUND_POLL_MILLISECONDS = 100


class StreamRelay(Thread):
    """The thread for the descriptor `user_fd`. It ends some time after `exit_fd` has become readable.

    Attributes:
        child_fd: The command's end of the pipe, which the caller must close.
        error_message: Set if an I/O error has truncated the stream.
    """

    child_fd: int
    _pipe_fd: int

    def __init__(self, user_fd: int, exit_fd: int) -> None:
        super().__init__(name=f"toolrun-{_STREAM_NAMES[user_fd]}", daemon=True)
        self.error_message = ""
        self._user_fd = user_fd
        self._exit_fd = exit_fd
        self._mode = os.fstat(user_fd).st_mode
        self._is_pipe_enlarged = False

    def join_until(self, deadline: float) -> None:
        """Wait for the thread to end, at most until `deadline`, which is a `monotonic()` value or infinity."""
        while self.is_alive() and (remaining_seconds := deadline - monotonic()) > 0:
            self.join(min(remaining_seconds, 3600))

    def _enlarge_pipe_if_full(self, byte_count: int) -> None:
        if byte_count >= _DEFAULT_PIPE_BYTES and not self._is_pipe_enlarged:
            self._is_pipe_enlarged = True
            _resize_pipe(self._pipe_fd, _CHUNK_BYTES)

    def _record_error(self, verb: str, error: OSError) -> None:
        self.error_message = f"Cannot {verb} {_STREAM_NAMES[self._user_fd]}: {error.strerror}."


class InputRelay(StreamRelay):
    """Copies stdin. If that is a file or a pipe, the bytes that the command has not read remain for the next reader."""

    def __init__(self, exit_fd: int) -> None:
        super().__init__(0, exit_fd)
        self.child_fd, self._pipe_fd = os.pipe()
        os.set_blocking(self._pipe_fd, False)
        self._unsent_data = memoryview(b"")
        # A second read end would hide EPIPE, which only a writer to stdin needs.
        self._read_fd = os.dup(self.child_fd) if stat.S_ISREG(self._mode) else None
        self._is_peeking = False
        if stat.S_ISFIFO(self._mode):
            # A pipe with a capacity of one page is writable only when it is empty.
            with suppress(OSError):
                self._is_peeking = bool(fcntl.fcntl(self._pipe_fd, fcntl.F_SETPIPE_SZ, 1))

    @override
    def run(self) -> None:
        # A background job that reads its terminal then gets EIO, and is not stopped.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        try:
            if not self._is_peeking:
                self._copy_chunks()
            elif self._copy_with_peeking():
                self._splice_chunks()
        except OSError as error:
            # `nohup` provides a write-only stdin.
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EBADF):
                self._record_error("read", error)
        os.close(self._pipe_fd)
        if self._read_fd is not None:
            _wait_for_events({self._exit_fd: select.POLLIN})
            with suppress(OSError):
                os.lseek(0, -len(self._unsent_data) - _count_unread_bytes(self._read_fd), os.SEEK_CUR)
            os.close(self._read_fd)
        _replace_with_null_device(0)

    def _wait_until_ready(self, fd: int, event_mask: int) -> bool:
        """Return False if the command has exited or has closed its stdin."""
        events = _wait_for_events({self._exit_fd: select.POLLIN, self._pipe_fd: 0, fd: event_mask})
        return self._exit_fd not in events and not events.get(self._pipe_fd, 0) & select.POLLERR

    def _copy_with_peeking(self) -> bool:
        """Duplicate each page with `tee`, and consume it once the command has. Return whether to continue copying."""
        total_bytes = 0
        while total_bytes < _MAX_PEEKED_BYTES:
            if not self._wait_until_ready(0, select.POLLIN):
                return False
            # `_splice_chunks` handles EOF and errors.
            if (byte_count := libc.tee(0, self._pipe_fd, select.PIPE_BUF, os.SPLICE_F_NONBLOCK)) <= 0:
                break
            is_running = self._wait_until_ready(self._pipe_fd, select.POLLOUT)
            unread_bytes = _count_unread_bytes(self._pipe_fd)
            _read_chunk(0, byte_count if is_running else max(byte_count - unread_bytes, 0))
            if not is_running:
                return False
            # The command has enlarged the pipe.
            if unread_bytes:
                break
            total_bytes += byte_count
        _resize_pipe(self._pipe_fd, _DEFAULT_PIPE_BYTES)
        return True

    def _splice_chunks(self) -> None:
        """Move pages from pipe to pipe, without copying them."""
        while True:
            try:
                if not (byte_count := os.splice(0, self._pipe_fd, _CHUNK_BYTES, flags=os.SPLICE_F_NONBLOCK)):
                    return
                self._enlarge_pipe_if_full(byte_count)
            except BlockingIOError:
                if not (
                    self._wait_until_ready(0, select.POLLIN) and self._wait_until_ready(self._pipe_fd, select.POLLOUT)
                ):
                    return

    def _copy_chunks(self) -> None:
        while self._wait_until_ready(0, select.POLLIN):
            try:
                chunk = _read_chunk(0, _CHUNK_BYTES)
            except OSError as error:
                if error.errno != errno.EIO or not stat.S_ISCHR(self._mode):
                    raise
                # This job is in the background, or the terminal has hung up and its next read returns EOF.
                _wait_for_events({self._exit_fd: select.POLLIN}, _FOREGROUND_POLL_MILLISECONDS)
                continue
            if chunk == b"":
                return
            self._unsent_data = memoryview(chunk or b"")
            self._enlarge_pipe_if_full(len(self._unsent_data))
            while self._unsent_data:
                try:
                    self._unsent_data = self._unsent_data[os.write(self._pipe_fd, self._unsent_data) :]
                except BlockingIOError:
                    if not self._wait_until_ready(self._pipe_fd, select.POLLOUT):
                        return


class OutputRelay(StreamRelay):
    """Copies to stdout or stderr, and escapes what goes to a terminal. `on_chunk` is called after each write."""

    def __init__(self, user_fd: int, exit_fd: int, on_chunk: Callable[[bytes], object] | None) -> None:
        super().__init__(user_fd, exit_fd)
        self._pipe_fd, self.child_fd = os.pipe()
        self._on_chunk = on_chunk
        self._escaper = TerminalEscaper() if os.isatty(user_fd) else None

    @override
    def run(self) -> None:
        try:
            transfer_chunk = (
                self._splice_chunk if stat.S_ISFIFO(self._mode) and not self._on_chunk else self._copy_chunk
            )
            while self._wait_for_output() and (byte_count := transfer_chunk()):
                self._enlarge_pipe_if_full(byte_count)
            if self._escaper:
                write_all(self._user_fd, self._escaper.escape_chunk(b""))
        except ConnectionError:
            pass
        except OSError as error:
            self._record_error("write", error)
        # The command's next write gets SIGPIPE.
        os.close(self._pipe_fd)
        # The reader gets EOF. stderr stays open for toolrun's own messages.
        if self._user_fd == 1:
            _replace_with_null_device(1)

    def _wait_for_output(self) -> bool:
        """Return False if the reader has gone, or if the pipe is idle after the command's exit."""
        events = _wait_for_events({self._pipe_fd: select.POLLIN, self._user_fd: 0, self._exit_fd: select.POLLIN})
        if events.keys() == {self._exit_fd}:
            events = _wait_for_events({self._pipe_fd: select.POLLIN, self._user_fd: 0}, _LINGER_MILLISECONDS)
        return self._pipe_fd in events and self._user_fd not in events

    def _copy_chunk(self) -> int:
        chunk = os.read(self._pipe_fd, _CHUNK_BYTES)
        if chunk:
            write_all(self._user_fd, self._escaper.escape_chunk(chunk) if self._escaper else chunk)
            if self._on_chunk:
                self._on_chunk(chunk)
        return len(chunk)

    def _splice_chunk(self) -> int:
        while True:
            try:
                return os.splice(self._pipe_fd, self._user_fd, _CHUNK_BYTES)
            except BlockingIOError:
                _wait_for_events({self._user_fd: select.POLLOUT})


class TerminalEscaper:
    """Escapes a byte stream for a terminal. The result does not depend on how the stream is divided into chunks."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        # A carriage return is escaped unless a newline follows it.
        self._held_text = ""

    def escape_chunk(self, chunk: bytes) -> bytes:
        """Return the bytes to display. An empty `chunk` ends the stream."""
        text = self._held_text + self._decoder.decode(chunk, final=not chunk)
        self._held_text = "\r" if chunk and text.endswith("\r") else ""
        text = escape_control_characters(text.removesuffix(self._held_text))
        # In an 8-bit locale, the continuation bytes of UTF-8 would be control characters.
        return text.encode(sys.getfilesystemencoding(), "backslashreplace")


def write_all(fd: int, data: bytes) -> None:
    """Block until `data` is written, even if `fd` is non-blocking."""
    unsent_data = memoryview(data)
    while unsent_data:
        try:
            unsent_data = unsent_data[os.write(fd, unsent_data) :]
        except BlockingIOError:
            _wait_for_events({fd: select.POLLOUT})


def _wait_for_events(event_masks: dict[int, int], timeout_milliseconds: int | None = None) -> dict[int, int]:
    """Return the events by descriptor. A mask of 0 selects only errors and hang-ups."""
    poller = select.poll()
    for fd, event_mask in event_masks.items():
        poller.register(fd, event_mask)
    return dict(poller.poll(timeout_milliseconds))


def _read_chunk(fd: int, max_bytes: int) -> bytes | None:
    """Return None if another process has taken the data of a non-blocking `fd`."""
    with suppress(BlockingIOError):
        return os.read(fd, max_bytes)
    return None


def _count_unread_bytes(pipe_fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe_fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def _resize_pipe(pipe_fd: int, size_bytes: int) -> None:
    """The kernel limits the total pipe capacity of each user, so this may have no effect."""
    with suppress(OSError):
        fcntl.fcntl(pipe_fd, fcntl.F_SETPIPE_SZ, size_bytes)


def _replace_with_null_device(fd: int) -> None:
    """Close `fd` without making its number available to another file."""
    null_fd = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_fd, fd)
    os.close(null_fd)
