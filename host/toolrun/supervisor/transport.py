"""Moves bytes between the file descriptors of one worker and its `HostProtocol`, and tracks its `WorkerState`.

A caller that waits for a response does the reading, and queues the events of other callers as well as its own.
Nothing here has a timeout: the watchdog kills a worker that misses a deadline, which aborts its pending calls.
A call is entered in the shared page before it is sent, so the monitor enforces its limits if the host then stalls.

`lock` guards all mutable state, and no thread blocks on I/O while it holds it. A `KeyboardInterrupt` releases the
lock but may discard data that was just read, so an interrupted caller must kill the worker.
"""

import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from toolrun.supervisor.locks import InterruptSafeLock
from toolrun.supervisor.pipes import DEFAULT_PIPE_BYTES, ENLARGED_PIPE_BYTES, WorkerPipes
from toolrun.supervisor.poll_set import PollSet
from toolrun.supervisor.protocol import HostProtocol, PendingCall, ProtocolError
from toolrun.supervisor.reaper_reports import ReaperReports
from toolrun.supervisor.request_writer import RequestWriter
from toolrun.supervisor.worker_state import STOPPED_BY_CALLER, KillCause, KillReason, WorkerState
from toolrun_runtimes.formatting import log_warning
from toolrun_worker.protocol.busy_poll import BusyPoller, PollEvents
from toolrun_worker.protocol.framing import Frame
from toolrun_worker.protocol.messages import Request, StartRequest
from toolrun_worker.protocol.shared_page import DEADLINE, REQUEST_ID, SharedPage

_LARGE_READ_BYTES = DEFAULT_PIPE_BYTES // 2
# A worker has five file descriptors in its epoll set. By default, each `poll` allocates room for 1,023.
_MAX_READY_FDS = 8
_EXIT_POLL_SECONDS = 0.05
_FALLBACK_POLL_SECONDS = 0.005
# After this long without a request, the output pipes are emptied before the next one is sent.
_MIN_IDLE_SECONDS = 0.001
# If sending a request takes longer than this, the host was stopped or was waiting for the GIL.
_STALL_SECONDS = 0.01

# Every call tests the state several times, and a global is faster to load than an enum member.
_RUNNING = WorkerState.RUNNING
_LIVE_STATES = (WorkerState.RUNNING, WorkerState.STOPPING)


class WorkerUnavailableError(Exception):
    """The worker was not running when a request was sent, so the request did not start and is safe to retry."""


class WorkerTransport:
    """The I/O of one worker. `WorkerHandle` documents the methods that it delegates to this class."""

    def __init__(self, pipes: WorkerPipes, page: SharedPage, output_limit: int, memory_limit: int) -> None:
        self.lock = InterruptSafeLock()
        self.protocol = HostProtocol(output_limit, memory_limit)
        self.protocol.after_notification = self._read_ready_output
        self.state = WorkerState.RUNNING
        # None after an orderly shutdown, and if the worker closed a pipe or exited by itself.
        self.kill_reason: KillReason | None = None
        # When the shutdown was requested, or the worker was killed.
        self.stopping_since = 0.0
        # Whether the worker was asked to exit by itself. It stays set if the worker is killed afterwards.
        self.is_shutdown_requested = False
        self.reports = ReaperReports(pipes)
        self.page = page
        # Returns the egress proxy's reports since a monotonic time that may explain a failed call.
        self.collect_proxy_diagnostics: Callable[[float], list[str]] | None = None
        self.pipes = pipes
        self._poll_set = PollSet()
        self._writer = RequestWriter(pipes, self._poll_set, page)
        self.epoll = self._poll_set.epoll
        self.poll_io = self.epoll.poll
        # It tests the response pipe first, so when it reports a response, it also reports the output that preceded it.
        self._poll_in_order = self._poll_set.ordered_poller.poll
        self.busy_poller = BusyPoller()
        # Maps the host's end of each open output pipe to the worker's file descriptor number.
        self._output_fds = {pipes.stdout_fd: 1, pipes.stderr_fd: 2}
        # The usual result of `poll_io`, for which a call skips the loop in `_handle_ready_fds`.
        self._only_response_ready = [(pipes.response_fd, select.EPOLLIN)]
        self._last_sent_at = 0.0
        for fd in (pipes.response_fd, *self._output_fds, pipes.control_socket.fileno()):
            self._poll_set.register_fd(fd, select.POLLIN)

    @property
    def has_exited(self) -> bool:
        """Whether `state` is `EXITED` or `CLOSED`."""
        return self.state not in _LIVE_STATES

    @property
    def is_finalizing(self) -> bool:
        """Whether the worker may still be running tool code after `request_shutdown`."""
        return self.is_shutdown_requested and self.state is WorkerState.STOPPING and self.kill_reason is None

    def send_start_request(self, start_request: StartRequest, tool_name: str, timeout_seconds: float) -> PendingCall:
        """Send the request that applies the sandbox and loads the tool."""
        with self.lock:
            call, frame = self.protocol.create_start_request(start_request, tool_name, monotonic(), timeout_seconds)
            self.page[DEADLINE] = call.deadline
            # If the worker has already exited, the control socket reports the cause.
            with suppress(BrokenPipeError):
                self._writer.write_frame(frame)
        return call

    def send_request(
        self,
        request_type: type[Request],
        tool_name: str,
        payload: bytes,
        timeout_seconds: float,
    ) -> PendingCall:
        """Send a request without blocking. Raise `WorkerUnavailableError` if the worker is not running."""
        with self.lock:
            if self.state is not _RUNNING:
                raise WorkerUnavailableError
            if (now := monotonic()) > self._last_sent_at + _MIN_IDLE_SECONDS:
                self._read_ready_output()
            self._last_sent_at = now
            call, frame = self.protocol.create_request(request_type, tool_name, payload, now, timeout_seconds)
            page = self.page
            if not page[DEADLINE]:
                page[REQUEST_ID] = call.id
                page[DEADLINE] = call.deadline
            elif call.deadline < page[DEADLINE]:
                page[DEADLINE] = call.deadline
            if monotonic() - now > _STALL_SECONDS:
                call.restart_clock(monotonic())
            try:
                self._writer.write_frame(frame)
            except BrokenPipeError:
                del self.protocol.pending_calls[call.id]
                self.kill(None)
                raise WorkerUnavailableError from None
            # If the worker has read the request, the stall came after the write and the call has been running.
            if monotonic() - call.started_at > _STALL_SECONDS and self.pipes.has_unread_request():
                call.restart_clock(monotonic())
        return call

    def send_notification(self, request_type: type[Request], call: PendingCall, payload: bytes = b"") -> None:
        """Send a message about `call`, if it is still pending."""
        with self.lock:
            self.send_frame(call, self.protocol.create_notification(request_type, call, payload))

    def send_frame(self, call: PendingCall, frame: Frame) -> int:
        """Send a frame about `call`, if it is still pending. Return the number of unsent bytes. Requires `lock`."""
        if call.id in self.protocol.pending_calls and self.state is _RUNNING:
            try:
                self._writer.write_frame(frame)
            except BrokenPipeError:
                return 0
        return sum(map(len, self._writer.unsent_buffers)) if self._writer.unsent_buffers else 0

    def wait_as_only_caller(self, call: PendingCall) -> None:
        """Block until `call` is done. No other thread may read from the running worker in the meantime."""
        while not call.is_done:
            if call.events:
                call.events.pop(0).dispatch()
                continue
            ready_fds = self.busy_poller.poll_events(self._poll_in_order) or self._poll_in_order()
            with self.lock:
                if ready_fds == self._only_response_ready and self.state is _RUNNING:
                    self._read_responses(is_output_read=True)
                    continue
                if self.state in _LIVE_STATES:
                    self._handle_ready_fds(ready_fds)
            self._log_unattributed_output()

    def poll_for_response(self, call: PendingCall) -> None:
        """Busy-poll briefly, and process what arrives. Other threads may read from the worker in the meantime."""
        protocol = self.protocol
        is_only_call = len(protocol.pending_calls) == 1
        # epoll keeps the response pipe on its ready list after a read. A poll that starts with that stale entry can
        # report a response without the output before it. This one removes the entry while the worker is busy.
        if self.poll_io(0, _MAX_READY_FDS):
            self.process_io()
        elif ready_fds := self.busy_poller.poll_events(self.poll_io):
            with self.lock:
                is_only_call = is_only_call and protocol.last_request_id == call.id and self.state is _RUNNING
                if is_only_call and ready_fds == self._only_response_ready:
                    self._read_responses(is_output_read=True)
                    return
            self.process_io()

    def wait_as_concurrent_caller(self, call: PendingCall) -> None:
        """Block until `call` is done. Another thread that reads its events wakes this one through an eventfd."""
        try:
            wakeup_fd = os.eventfd(0)
        except OSError:
            # Raising would kill the worker and lose its state, only because the host is out of file descriptors.
            while not call.is_done:
                self.wait_and_process_io(_FALLBACK_POLL_SECONDS)
                call.dispatch_events()
            return
        try:
            with self.lock:
                call.wake_caller = lambda: os.eventfd_write(wakeup_fd, 1)
            poller = select.poll()
            poller.register(wakeup_fd, select.POLLIN)
            poller.register(self.epoll, select.POLLIN)
            while not call.is_done:
                if not call.events:
                    ready_fds = self.busy_poller.poll_events(poller.poll) or poller.poll()
                    if (wakeup_fd, select.POLLIN) in ready_fds:
                        os.eventfd_read(wakeup_fd)
                    self.process_io()
                call.dispatch_events()
        finally:
            with self.lock:
                call.wake_caller = None
            os.close(wakeup_fd)

    def wait_for_exit(self) -> None:
        """Block until all processes of the worker have exited. Another thread may close it in the meantime."""
        while not self.has_exited:
            self.wait_and_process_io(_EXIT_POLL_SECONDS)

    def process_io(self) -> None:
        """Read from and write to the file descriptors that are ready, without blocking."""
        with self.lock:
            if self.state is not WorkerState.CLOSED:
                self._handle_ready_fds(self.poll_io(0))
        self._log_unattributed_output()

    def process_io_for_watchdog(self) -> None:
        """Like `process_io`, but do nothing if that could consume the only data that would wake a caller.

        This does read on behalf of a blocked event loop, whose completed calls would otherwise time out.
        """
        with self.lock:
            calls = self.protocol.pending_calls.values()
            # When a worker stops, EOF on its control socket wakes every caller.
            if self.state is not _RUNNING or all(call.wake_caller for call in calls):
                self.process_io()
        self._log_unattributed_output()

    def record_denied_host(self, target: str) -> None:
        """Record that the egress proxy denied a connection to `target`."""
        with self.lock:
            self.protocol.output_router.record_denied_host(target)
        self._log_unattributed_output()

    def kill(self, reason: KillReason | None, pending_request_id: int | None = None) -> None:
        """Shut down the control socket for writing, which makes the reaper kill the process tree."""
        with self.lock:
            # `reason` is None for a closed pipe, which is expected during a shutdown.
            can_kill = self.state is _RUNNING or (self.is_finalizing and reason is not None)
            if can_kill and pending_request_id in (None, *self.protocol.pending_calls):
                self.kill_reason, self.stopping_since, self.state = reason, monotonic(), WorkerState.STOPPING
                with suppress(OSError):
                    self.pipes.control_socket.shutdown(socket.SHUT_WR)

    def request_shutdown(self) -> None:
        """Close the request pipe, on which the worker finalizes its tool and exits. Kill it if a call is pending."""
        with self.lock:
            if self.protocol.pending_calls:
                self.kill(STOPPED_BY_CALLER)
            elif self.state is _RUNNING:
                self.stopping_since, self.state, self._writer.unsent_buffers = monotonic(), WorkerState.STOPPING, []
                self.is_shutdown_requested = True
                self.pipes.close_request_pipe()

    def escalate_shutdown(self, force: bool) -> None:
        """Repeat the request to kill a worker that is slow to exit. With `force`, also send SIGKILL to the reaper."""
        with self.lock, suppress(OSError):
            if not self.has_exited:
                self.pipes.control_socket.shutdown(socket.SHUT_RDWR if force else socket.SHUT_WR)
                if force and self.reports.sandbox_report:
                    os.kill(self.reports.sandbox_report.reaper_pid, signal.SIGKILL)

    def close(self) -> None:
        """Close all file descriptors. Idempotent."""
        with self.lock:
            self.state = WorkerState.CLOSED
            self.epoll.close()
            self.pipes.close()

    def wait_and_process_io(self, timeout_seconds: float) -> None:
        """Like `process_io`, after waiting at most `timeout_seconds` for a file descriptor to be ready."""
        # Another thread may have closed `epoll`.
        with suppress(ValueError, OSError):
            self.poll_io(timeout_seconds)
        self.process_io()

    def _handle_ready_fds(self, ready_fds: PollEvents) -> None:
        """Responses are read last, because output that precedes a response belongs to that call."""
        has_response = False
        for fd, _ in ready_fds:
            if fd == self.pipes.response_fd:
                has_response = True
            elif fd in self._output_fds:
                self._read_output(fd)
            elif fd == self.pipes.request_fd:
                self._writer.write_unsent_buffers()
            elif fd == self.pipes.control_socket.fileno() and not self.has_exited:
                is_reaper_running = self.reports.read_report(self.kill)
                if not is_reaper_running:
                    self._handle_reaper_exit()
        if has_response and self.state in _LIVE_STATES:
            self._read_responses()

    def _read_ready_output(self) -> None:
        for fd, _ in self.poll_io(0, _MAX_READY_FDS):
            if fd in self._output_fds:
                self._read_output(fd)

    def _read_output(self, fd: int) -> None:
        for _ in range(ENLARGED_PIPE_BYTES // DEFAULT_PIPE_BYTES + 1):
            try:
                data = os.read(fd, DEFAULT_PIPE_BYTES)
            except BlockingIOError:
                data = None
            is_pipe_empty = not data or len(data) < DEFAULT_PIPE_BYTES
            self.protocol.output_router.receive_output(self._output_fds[fd], data or b"", is_pipe_empty)
            if data == b"":
                self._poll_set.unregister_fd(fd)
                del self._output_fds[fd]
            if is_pipe_empty:
                return

    def _log_unattributed_output(self) -> None:
        """A log handler is the application's code, so do nothing if this thread holds `lock`."""
        output_log = self.protocol.output_router.log
        if (output_log.has_complete_lines or self.state not in _LIVE_STATES) and not self.lock._recursion_count():
            with self.lock:
                messages = output_log.drain_messages(self.has_exited)
            for message in messages:
                log_warning(message)

    def _read_responses(self, is_output_read: bool = False) -> bool:
        """Read once from the response pipe. Return whether it may hold more data.

        Output that precedes a response must be read before its call is removed, and may have arrived since the last
        poll. `is_output_read` means that the output before the first frame has been read.
        """
        try:
            byte_count = os.readinto(self.pipes.response_fd, self.protocol.frame_reader.receive_buffer)
        except BlockingIOError:
            return False
        if byte_count and self.kill_reason is None:
            if byte_count >= _LARGE_READ_BYTES:
                self.pipes.enlarge_message_pipes()
            if not is_output_read:
                self._read_ready_output()
            try:
                for event in self.protocol.receive_data(byte_count):
                    call = event.call
                    call.last_event_at = monotonic()
                    call.events.append(event)
                    if call.wake_caller:
                        call.wake_caller()
                if not self.protocol.pending_calls:
                    self.page[DEADLINE] = 0
                return True
            except ProtocolError as error:
                self.kill(KillReason(KillCause.PROTOCOL_VIOLATION, f"violated the protocol by sending {error}."))
        with suppress(FileNotFoundError):
            self._poll_set.unregister_fd(self.pipes.response_fd)
        if not byte_count:
            self.kill(None)
        return False

    def _handle_reaper_exit(self) -> None:
        for fd in list(self._output_fds):
            self._read_output(fd)
        while self.protocol.pending_calls and self._read_responses():
            pass
        # Only after the responses that were complete before the kill, which a `kill_reason` would discard.
        self.kill_reason = self.kill_reason or self.reports.get_monitor_kill_reason()
        self.state = WorkerState.EXITED
        for event in self.protocol.receive_eof():
            event.call.last_event_at = monotonic()
            event.call.events.append(event)
            if event.call.wake_caller:
                event.call.wake_caller()
