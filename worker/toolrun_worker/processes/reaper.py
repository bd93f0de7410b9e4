"""The reaper: the trusted parent of one worker. It runs no tool code, and the tool cannot signal or trace it.

It is PID 1 of the PID namespace, or a subreaper if there are no namespaces, so every process of the tool remains its
descendant. While the worker runs, the reaper runs the syscall broker, and suspends or resumes the process tree for the
monitor. It kills the tree when the worker exits, the monitor reports a violation or dies, or the host shuts down the
control socket or dies. It then deletes the temporary directory and reports `WorkerExited`.
"""

from __future__ import annotations

# The wrappers in `signal` convert values to enums, which would trigger copy-on-write of their pages in each reaper.
import _signal as signal  # type: ignore[import-not-found]
import mmap
import os
import select
import socket
from contextlib import suppress
from typing import NoReturn

import msgspec

from toolrun_worker.cleanup import clear_directory, kill_descendants
from toolrun_worker.processes.worker import ChildPipes, run_worker
from toolrun_worker.protocol.control import (
    MAX_PACKET_BYTES,
    ReaperConfig,
    RecountMappings,
    SandboxSetupFailed,
    SuspendTree,
    UsageViolation,
    WorkerExited,
)
from toolrun_worker.protocol.shared_page import PAGE_BYTES, RECOUNTED_MAPPING_BYTES, SHARED_MAPPING_BYTES, SharedPage
from toolrun_worker.sandbox import privileges
from toolrun_worker.sandbox.broker import SyscallBroker
from toolrun_worker.sandbox.egress import SIGNAL_CHECK_INTERVAL_MS, EgressRedirector
from toolrun_worker.sandbox.setup import LinuxSandbox
from toolrun_worker.sandbox.syscalls import PR_SET_CHILD_SUBREAPER, PR_SET_DUMPABLE, prctl

_decode_reaper_config = msgspec.msgpack.Decoder(ReaperConfig).decode
_decode_monitor_command = msgspec.msgpack.Decoder(RecountMappings | SuspendTree | UsageViolation).decode

_MONITOR_EXITED = UsageViolation("monitor_failure", detail="the monitor process exited")


def run_reaper(sandbox: LinuxSandbox, pipes: ChildPipes) -> NoReturn:
    """Fork the worker, supervise it until it exits or the host disconnects, and exit."""
    try:
        # Descriptors 0 to 2 are the fork server's socket, through which a tool could request an unsandboxed worker.
        os.dup2(pipes.stderr_fd, 0)
        os.dup2(pipes.stdout_fd, 1)
        os.dup2(pipes.stderr_fd, 2)
        # A new session has no controlling terminal.
        os.setsid()
        # /proc is still the host's, so this is the PID outside the PID namespace.
        reaper_pid = int(os.readlink("/proc/self"))
        privileges.maximize_oom_score()
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        # Without CAP_SYS_PTRACE, no process can trace a non-dumpable process or open its memory through /proc.
        prctl(PR_SET_DUMPABLE, 0)
        # The fork server ignores SIGCHLD, which would discard the worker's exit status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The worker sends its seccomp listener over this pair. If there is no broker, it only closes its socket.
        parent_socket, child_socket = socket.socketpair()
        worker_pid = os.fork()
        if not worker_pid:
            parent_socket.close()
            run_worker(sandbox, pipes, child_socket, reaper_pid)
        child_socket.close()
        for fd in (pipes.request_fd, pipes.response_fd, pipes.stdout_fd, pipes.stderr_fd):
            os.close(fd)
        with parent_socket:
            listener_fds = socket.recv_fds(parent_socket, 1, 1)[1]
        if sandbox.mode.is_isolated:
            # The broker must act with the tool's permissions, but it also has to read the tool's memory.
            privileges.drop_capabilities(retained_mask=privileges.CAP_SYS_PTRACE_MASK)
        _Reaper(
            pipes, worker_pid, SyscallBroker(listener_fds[0], worker_pid) if listener_fds else None
        ).supervise_worker()
    except OSError as error:
        pipes.send_report(SandboxSetupFailed("worker", str(error)))
    finally:
        os._exit(0)


class _Reaper:
    def __init__(self, pipes: ChildPipes, worker_pid: int, broker: SyscallBroker | None) -> None:
        self._pipes = pipes
        self._worker_pid = worker_pid
        self._broker = broker
        self._temporary_directory: str | None = None
        self._page: SharedPage | None = None
        self._violation: UsageViolation | None = None
        self._control_socket = socket.socket(fileno=pipes.control_fd)
        self._poller = select.poll()

    def supervise_worker(self) -> None:
        """Run the event loop, then kill the process tree, clean up and report the worker's exit code."""
        try:
            self._run_event_loop()
        finally:
            # The worker is not reaped yet, so its PID cannot have been reused for another process group.
            with suppress(ProcessLookupError):
                os.killpg(self._worker_pid, signal.SIGKILL)
            wait_status = kill_descendants()[self._worker_pid]
            if self._temporary_directory:
                with suppress(OSError):
                    clear_directory(self._temporary_directory)
                    os.rmdir(self._temporary_directory)
            self._pipes.send_report(WorkerExited(os.waitstatus_to_exitcode(wait_status), self._violation))

    def _run_event_loop(self) -> None:
        """Handle events until the worker exits or must be killed."""
        wakeup_read_fd, wakeup_write_fd = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Without SA_RESTART, the exit of an orphan could interrupt one of the broker's ioctls and fail a tool's call.
        signal.siginterrupt(signal.SIGCHLD, False)
        broker = self._broker
        for fd in (
            self._pipes.control_fd,
            self._pipes.monitor_fd,
            wakeup_read_fd,
            *([broker.listener_fd] if broker else ()),
        ):
            self._poller.register(fd, select.POLLIN)
        while self._reap_orphans():
            timeout_ms = None
            if broker and broker.egress and broker.egress.has_pending_connects:
                broker.egress.interrupt_signaled_connects()
                timeout_ms = SIGNAL_CHECK_INTERVAL_MS
            for fd, event_mask in self._poller.poll(timeout_ms):
                if fd == self._pipes.control_fd:
                    if not self._receive_config():
                        return
                elif fd == self._pipes.monitor_fd:
                    if not self._handle_monitor_command():
                        return
                elif fd == wakeup_read_fd:
                    os.read(wakeup_read_fd, 4096)
                elif broker and fd == broker.listener_fd:
                    if event_mask & select.POLLIN:
                        broker.handle_notification()
                        if self._page:
                            self._page[SHARED_MAPPING_BYTES] = broker.shared_mappings.charged_bytes
                elif broker and broker.egress and not broker.egress.handle_proxy_response():
                    return

    def _reap_orphans(self) -> bool:
        """Reap exited children other than the worker. Return whether the worker is still running."""
        while exited_child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited_child.si_pid == self._worker_pid:
                return False
            os.waitpid(exited_child.si_pid, 0)
        return True

    def _handle_monitor_command(self) -> bool:
        """Receive and apply a message from the monitor. Return false if the process tree must be killed."""
        packet = b""
        with suppress(ConnectionError):
            packet = os.read(self._pipes.monitor_fd, 8192)
        command = _decode_monitor_command(packet) if packet else _MONITOR_EXITED
        if isinstance(command, UsageViolation):
            self._violation = command
            return False
        if isinstance(command, RecountMappings):
            if self._broker and self._page:
                (ledger := self._broker.shared_mappings).recount_mappings()
                self._page[SHARED_MAPPING_BYTES] = self._page[RECOUNTED_MAPPING_BYTES] = ledger.charged_bytes
            return True
        # For PID 1 of a namespace, -1 means every other process in it. Otherwise the tool is one process group.
        target = -1 if os.getpid() == 1 else -self._worker_pid
        with suppress(ProcessLookupError):
            os.kill(target, signal.SIGSTOP if command.is_suspended else signal.SIGCONT)
        return True

    def _receive_config(self) -> bool:
        """Receive and apply a `ReaperConfig`. Return false if the host has shut down the control socket."""
        try:
            packet, fds, _, _ = socket.recv_fds(self._control_socket, MAX_PACKET_BYTES, 2)
        except ConnectionError:
            return False
        if packet:
            config = _decode_reaper_config(packet)
            self._temporary_directory = config.temporary_directory
            page_fd, *proxy_fds = fds
            self._page = memoryview(mmap.mmap(page_fd, PAGE_BYTES)).cast("d")
            os.close(page_fd)
            if self._broker:
                self._broker.writable_paths = config.writable_paths
                self._broker.private_tmp_directory = config.private_tmp_directory
                self._broker.protection = config.protection
                for proxy_fd in proxy_fds:
                    self._broker.egress = EgressRedirector(proxy_fd, has_network_namespace=os.getpid() == 1)
                    self._poller.register(proxy_fd, select.POLLIN)
        return bool(packet)
