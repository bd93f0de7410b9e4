"""The host's side of the commands of a workspace. `toolrun_worker.protocol.command_status` describes the messages.

Each command has its own pipes, and a thread that does their I/O and enforces the timeout. It therefore overlaps with
other commands and with the interpreter's call, and a blocked event loop or callback neither stalls it nor extends its
timeout. The command server is untrusted, so no operation here blocks on it without a deadline.
"""

import fcntl
import itertools
import os
import select
import socket
import threading
import weakref
from array import array
from collections.abc import Callable
from io import FileIO
from time import monotonic

import msgspec

from toolrun.supervisor.command_processes import kill_command
from toolrun.supervisor.live_output import LiveOutput
from toolrun.supervisor.output_router import CapturedOutput
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerTransport, WorkerUnavailableError
from toolrun_worker.protocol.command_status import CommandDenied, CommandExited, CommandStarted, CommandStatus
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME, CommandArguments
from toolrun_worker.protocol.framing import FrameReader, FrameTooLargeError
from toolrun_worker.protocol.messages import CANCELLATION_GRACE_SECONDS, CallRequest, ErrorResponse
from toolrun_worker.protocol.shared_page import COMMAND_COUNT

_READ_BYTES = 2**16
_MAX_STATUS_BYTES = 2**16
_MAX_WAIT_SECONDS = 3600
_CANCELLATION_POLL_SECONDS = 0.02
# The process substitution in `tee >(sort)` writes after its shell has exited. A background job may never stop writing.
_IDLE_OUTPUT_SECONDS = 0.25
_MAX_LATE_OUTPUT_SECONDS = 1.0

_decode_status = msgspec.msgpack.Decoder(CommandStatus).decode
_running_commands: weakref.WeakSet[RunningCommand] = weakref.WeakSet()


class CommandChannel:
    """Starts commands in the sandbox of `transport`. Each may write `max_output_bytes`. It is thread-safe."""

    def __init__(self, transport: WorkerTransport, max_output_bytes: int) -> None:
        self._transport = transport
        self._max_output_bytes = max_output_bytes
        self._command_numbers = itertools.count(1)
        self._start_lock = threading.Lock()

    def create_command(self, payload: bytes, timeout_seconds: float) -> RunningCommand:
        """Return the command that `CommandBinding` has encoded as `payload`. Its timeout starts here."""
        transport, command_number, now = self._transport, next(self._command_numbers), monotonic()
        # The IDs are negative, so that none is that of a request to the interpreter.
        call = PendingCall(
            -command_number,
            COMMAND_TOOL_NAME,
            now,
            now + timeout_seconds,
            timeout_seconds,
            CapturedOutput(),
            transport.protocol.redactor,
            CallRequest,
            command=msgspec.msgpack.decode(payload, type=CommandArguments),
        )
        transport.page[COMMAND_COUNT] = command_number
        stdin = msgspec.msgpack.decode(payload)["stdin"] or b""
        return RunningCommand(transport, call, stdin, self._max_output_bytes, self._start_lock)


class RunningCommand:
    """One command. Its caller calls `start_thread`, waits until `has_ended`, and always calls `close`.

    The monitor charges each descriptor in flight to the sandbox's memory, with the largest size of a pipe. So a command
    holds `start_lock` until the server has received its descriptors.

    Attributes:
        call: Receives the outcome. If `is_aborted`, the sandbox has been killed, and may not have exited yet.
        live_output: If set, it buffers the output.
        has_ended: Whether `call` or `error` has the outcome.
        error: A `WorkerUnavailableError` if the sandbox is not running, or an `OSError` if the host has too many open
            files. The command did not start.
    """

    def __init__(
        self,
        transport: WorkerTransport,
        call: PendingCall,
        stdin: bytes,
        max_output_bytes: int,
        start_lock: threading.Lock,
    ) -> None:
        self.call = call
        self.live_output: LiveOutput | None = None
        self.has_ended = False
        self.error: Exception | None = None
        self._transport = transport
        self._stdin = stdin
        self._max_output_bytes = self._remaining_bytes = max_output_bytes
        self._start_lock = start_lock
        self._holds_start_lock = self._is_cancelled = False
        self._thread: threading.Thread | None = None
        self._poller = select.poll()
        # Closing this pipe's write end wakes the thread.
        self._cancellation_writer: FileIO | None = None
        self._files: list[FileIO] = []
        self._unsent_inputs: dict[int, tuple[FileIO, memoryview]] = {}
        # Maps the host's end of each open output pipe to the command's descriptor number.
        self._output_fds: dict[int, int] = {}
        self._outputs = {1: bytearray(), 2: bytearray()}
        self._status_fd = -1
        self._frame_reader = FrameReader(_MAX_STATUS_BYTES)
        # Set while the command's own process is running.
        self._pid: int | None = None
        # Set once that process has exited: its exit code, and the time of the report.
        self._exit_status: tuple[int, float] | None = None
        _running_commands.add(self)

    def start_thread(self, notify_caller: Callable[[], None]) -> None:
        """Run the command. `notify_caller` must not block, and is called for live output and once `has_ended`."""
        if self.live_output:
            self.live_output.set_notifier(notify_caller)
        self._thread = threading.Thread(
            target=self._run_command, args=(notify_caller,), name="toolrun-command", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self.error, self.has_ended = OSError(str(error)), True

    def close(self) -> None:
        """Kill the command unless it has ended."""
        self._is_cancelled = True
        if self._cancellation_writer:
            self._cancellation_writer.close()
        # A thread that is waiting for `start_lock` checks `_is_cancelled` before it sends the command.
        if self._thread and (self._holds_start_lock or self._files) and not self.has_ended:
            self._thread.join()

    def close_files(self) -> None:
        """Close the pipes. The server then kills a command whose start it had not reported."""
        for file in self._files:
            file.close()

    def _run_command(self, notify_caller: Callable[[], None]) -> None:
        call = self.call
        try:
            while not (self._is_cancelled or call.is_done):
                if self._files:
                    self._process_io()
                elif self._start_lock.acquire(timeout=_CANCELLATION_POLL_SECONDS):
                    self._holds_start_lock = True
                    if not self._is_cancelled:
                        self._send_request()
                self._check_deadline()
            if self._holds_start_lock and self._files and not call.is_done:
                self._wait_for_start_report()
        except Exception as error:
            self.error = error
        finally:
            self._release_start_lock()
            self._kill_processes()
            with self._transport.lock:
                self._transport.protocol.output_router.command_calls.discard(call)
            self.close_files()
            self.has_ended = True
            notify_caller()

    def _wait_for_start_report(self) -> None:
        """Without namespaces, only the host can find the descendants of a command, and it needs the PID for that."""
        poller = select.poll()
        poller.register(self._status_fd, select.POLLIN)
        if poller.poll(1000 * CANCELLATION_GRACE_SECONDS):
            self._read_status()

    def _release_start_lock(self) -> None:
        if self._holds_start_lock:
            self._holds_start_lock = False
            self._start_lock.release()

    def _send_request(self) -> None:
        """Create the pipes, and pass their other ends to the server."""
        assert self.call.command
        cancellation_reader, self._cancellation_writer = self._create_pipe()
        self._register_reader(cancellation_reader)
        request_reader = self._create_input_pipe(msgspec.msgpack.encode(self.call.command.argv))
        stdin_reader = self._create_input_pipe(self._stdin)
        status_reader, status_writer = self._create_pipe()
        self._status_fd = self._register_reader(status_reader)
        output_readers, output_writers = zip(self._create_pipe(), self._create_pipe(), strict=True)
        for fd, reader in enumerate(output_readers, 1):
            # The server could make a shared file description blocking.
            self._files.append(own_reader := FileIO(f"/proc/self/fd/{reader.fileno()}"))
            self._output_fds[self._register_reader(own_reader)] = fd
        fds = [
            file.fileno() for file in (request_reader, status_writer, stdin_reader, *output_writers, *output_readers)
        ]
        transport = self._transport
        with transport.lock:
            if transport.stopping_since or transport.has_exited or not transport.pipes.handshake_socket:
                raise WorkerUnavailableError
            transport.protocol.output_router.command_calls.add(self.call)
            try:
                _send_fds(transport.pipes.handshake_socket, fds)
            except ConnectionError:
                transport.kill(None)
                raise WorkerUnavailableError from None
        for file in (status_writer, *output_writers, *output_readers):
            file.close()

    def _process_io(self) -> None:
        """Wait until a pipe is ready or the deadline has passed, and transfer what is ready."""
        call = self.call
        events = self._poller.poll(1000 * min(max(call.deadline - monotonic(), 0), _MAX_WAIT_SECONDS))
        for fd, _ in events:
            if call.is_done:
                break
            if fd == self._status_fd:
                self._read_status()
            elif fd in self._unsent_inputs:
                self._write_input(fd)
            elif fd in self._output_fds and not self._exit_status:
                self._read_output(fd, _READ_BYTES)
            elif fd in self._output_fds and self._remaining_bytes > 0:
                # A background job cannot make its finished command exceed the limit.
                self._read_output(fd, min(_READ_BYTES, self._remaining_bytes))
        if self._exit_status and not call.is_done:
            exit_code, exited_at = self._exit_status
            call.deadline = min(monotonic() + _IDLE_OUTPUT_SECONDS, exited_at + _MAX_LATE_OUTPUT_SECONDS)
            is_output_pending = events and self._output_fds and self._remaining_bytes > 0
            if not is_output_pending or call.error_response or monotonic() >= call.deadline:
                self._finish_call(exit_code)

    def _check_deadline(self) -> None:
        call = self.call
        if not (call.is_done or self._exit_status) and monotonic() >= call.deadline:
            # The second deadline is that of the exit report, which a stopped server would never send.
            call.is_done = call.error_response is not None or not self._files
            self._enforce_limit("timeout", "")

    def _create_pipe(self) -> tuple[FileIO, FileIO]:
        read_fd, write_fd = os.pipe()
        self._files += (files := (FileIO(read_fd), FileIO(write_fd, "w")))
        return files

    def _create_input_pipe(self, data: bytes) -> FileIO:
        """Return the read end. It stays open here, so that no write raises SIGPIPE."""
        reader, writer = self._create_pipe()
        os.set_blocking(fd := writer.fileno(), False)
        self._unsent_inputs[fd] = writer, memoryview(data)
        self._poller.register(fd, select.POLLOUT)
        self._write_input(fd)
        return reader

    def _register_reader(self, reader: FileIO) -> int:
        os.set_blocking(reader.fileno(), False)
        self._poller.register(reader, select.POLLIN)
        return reader.fileno()

    def _write_input(self, fd: int) -> None:
        writer, data = self._unsent_inputs.pop(fd)
        if data := data[writer.write(data) or 0 :]:
            self._unsent_inputs[fd] = writer, data
        else:
            self._poller.unregister(fd)
            writer.close()

    def _read_output(self, pipe_fd: int, max_bytes: int) -> None:
        try:
            data = os.read(pipe_fd, max_bytes)
        except BlockingIOError:
            return
        fd = self._output_fds[pipe_fd]
        if not data:
            del self._output_fds[pipe_fd]
            self._poller.unregister(pipe_fd)
            return
        self.call.ensure_captured_output().append_output(fd, data)
        if self.live_output:
            self.live_output.append_output(fd, data)
        if not self.call.error_response:
            self._outputs[fd] += data
            self._remaining_bytes -= len(data)
            if self._remaining_bytes < 0:
                self._enforce_limit("output", f"more than {self._max_output_bytes:,} bytes on stdout and stderr")

    def _read_status(self) -> None:
        try:
            if not (byte_count := os.readv(self._status_fd, [self._frame_reader.receive_buffer])):
                raise EOFError
            statuses = [_decode_status(frame) for frame in self._frame_reader.extract_frames(byte_count)]
        except BlockingIOError:
            return
        except EOFError, FrameTooLargeError, ValueError, RecursionError, msgspec.DecodeError:
            # Without its server, the sandbox can run no commands.
            self._transport.kill(None)
            self._pid, self.call.error_response, self.call.is_aborted = None, None, True
            self._read_buffered_output()
            self._finish_call(exit_code=0)
            return
        self._release_start_lock()
        for status in statuses:
            if self.call.is_done or self._exit_status:
                break
            if isinstance(status, CommandStarted):
                self._pid = status.pid
            elif isinstance(status, CommandDenied):
                self.call.ensure_captured_output().record_denied_accesses([status.access])
            elif isinstance(status, CommandExited):
                self._pid = None
                self._read_buffered_output()
                self._exit_status = status.exit_code, monotonic()
                self._poller.unregister(self._status_fd)
            else:
                self.call.set_error_response(msgspec.structs.replace(status, denied_accesses=msgspec.Raw()))
                self._finish_call(exit_code=0)
        # A limit may have been exceeded before the start was reported.
        if self.call.error_response:
            self._kill_processes()

    def _read_buffered_output(self) -> None:
        """Read only what the pipes hold, because a background job may keep them open."""
        for pipe_fd in list(self._output_fds):
            self._read_output(pipe_fd, fcntl.fcntl(pipe_fd, fcntl.F_GETPIPE_SZ))

    def _finish_call(self, exit_code: int) -> None:
        self.call.value = {"exit_code": exit_code, "stdout": bytes(self._outputs[1]), "stderr": bytes(self._outputs[2])}
        self.call.is_done = True

    def _enforce_limit(self, limit_name: str, message: str) -> None:
        if not self.call.error_response:
            self.call.error_response = ErrorResponse(self.call.id, "limit", message, limit_name=limit_name)
            self.call.deadline = monotonic() + CANCELLATION_GRACE_SECONDS
            self._kill_processes()

    def _kill_processes(self) -> None:
        pid, self._pid, transport = self._pid, None, self._transport
        if pid and transport.reports.sandbox_report and not transport.has_exited:
            kill_command(transport.reports.sandbox_report, pid)


def _send_fds(server_socket: socket.socket, fds: list[int]) -> None:
    """`socket.send_fds` ignores its `flags` argument."""
    fd_array = array("i", fds)
    server_socket.sendmsg([b"C"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd_array)], socket.MSG_NOSIGNAL)


def _close_command_pipes() -> None:
    """A forked child's copy of a pipe would hide the end of the input from the command."""
    for command in list(_running_commands):
        command.close_files()


os.register_at_fork(after_in_child=_close_command_pipes)
