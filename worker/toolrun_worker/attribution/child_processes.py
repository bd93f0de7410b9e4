"""Labels the output of each child process and binary tool with the owner of the code that started it.

A child that would inherit one of the host's pipes gets a pipe of its own, and a relay thread forwards the data as
records. The output then reaches the right caller while calls overlap, and goes to the log once its call has returned.
The thread exists only while such a pipe is open.
"""

from __future__ import annotations

import _thread
import functools
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import Any

from toolrun_worker.attribution import CallContext, get_current_call, streams
from toolrun_worker.attribution.propagation import register_stdlib_patch

# The relay thread counts toward `Policy.processes`. Under a lower limit, the tool may need every slot.
MIN_PROCESS_LIMIT = 16

_READ_BYTES = 2**16
# Starting a thread would add a fifth to the time of a short binary tool.
_MAX_DEFERRAL_SECONDS = 0.005
# Enough to empty a pipe of the maximum size. A child that writes continuously must not block the end of a call.
_MAX_READS = 16
# The indexes of the child's stdout and stderr in the arguments of `Popen._execute_child`. They are -1 if inherited.
_STDOUT_INDEX, _STDERR_INDEX = 13, 15


class _OutputRelay:
    def __init__(self) -> None:
        self.is_enabled = False
        # Held from a read until its data is forwarded. Reentrant, because a signal handler may print.
        self._lock = _thread.RLock()
        # Maps the read end of each pipe to the host's pipe and the owner.
        self._destinations: dict[int, tuple[int, CallContext]] = {}
        # Set while a pipe is open.
        self._epoll: select.epoll | None = None
        self._is_thread_deferred = False

    def create_pipe(self, pipe_fd: int, call: CallContext, defers_thread: bool) -> int:
        """Return the write end of a pipe whose data is forwarded to `pipe_fd` as output of `call`.

        With `defers_thread`, the caller must call `relay_in_current_thread` afterwards.
        """
        with self._lock, ExitStack() as on_error:
            read_fd, write_fd = os.pipe()
            on_error.callback(os.close, read_fd)
            on_error.callback(os.close, write_fd)
            os.set_blocking(read_fd, False)
            epoll = self._epoll or on_error.enter_context(select.epoll())
            epoll.register(read_fd, select.EPOLLIN)
            if not self._epoll:
                if not defers_thread:
                    _thread.start_new_thread(self._relay_until_closed, (epoll,))
                self._epoll, self._is_thread_deferred = epoll, defers_thread
                streams.before_write_callbacks.append(self.forward_output)
            self._destinations[read_fd] = pipe_fd, call
            on_error.pop_all()
        return write_fd

    def relay_in_current_thread(self) -> None:
        """Do the work of a deferred thread, and start that thread only if a pipe stays open for long."""
        if self._is_thread_deferred and (epoll := self._epoll):
            self._is_thread_deferred = False
            if not self._relay_until_closed(epoll, monotonic() + _MAX_DEFERRAL_SECONDS):
                try:
                    _thread.start_new_thread(self._relay_until_closed, (epoll,))
                except RuntimeError:
                    self._relay_until_closed(epoll)

    def forward_output(self) -> None:
        """Forward what the children have written so far."""
        with self._lock:
            for read_fd, _ in self._epoll.poll(0) if self._epoll else ():
                self._forward_pipe(read_fd)

    def reset_after_fork(self) -> None:
        """Leave the pipes to the parent, in the child process after a fork."""
        if self._epoll:
            self._epoll.close()
            for read_fd in self._destinations:
                os.close(read_fd)
        streams.before_write_callbacks.clear()
        self._lock, self._destinations, self._epoll = _thread.RLock(), {}, None

    def _forward_pipe(self, read_fd: int) -> bool:
        """Return whether all writers have closed the pipe."""
        pipe_fd, call = self._destinations[read_fd]
        try:
            for _ in range(_MAX_READS):
                if not (data := os.read(read_fd, _READ_BYTES)):
                    return True
                streams.write_text(pipe_fd, call, data)
        except (BlockingIOError, MemoryError):
            pass
        return False

    def _relay_until_closed(self, epoll: select.epoll, deadline: float | None = None) -> bool:
        """Return True once all pipes are closed, or False at `deadline`."""
        while deadline is None or monotonic() < deadline:
            events = epoll.poll(None if deadline is None else _MAX_DEFERRAL_SECONDS)
            with self._lock:
                for read_fd, _ in events:
                    if self._forward_pipe(read_fd):
                        del self._destinations[read_fd]
                        epoll.unregister(read_fd)
                        os.close(read_fd)
                if not self._destinations:
                    self._epoll = None
                    streams.before_write_callbacks.clear()
                    epoll.close()
                    return True
        return False


_relay = _OutputRelay()
_run_shell = os.system


def enable_relay() -> None:
    """Enable `relay_child_output`, and patch `subprocess` and `os` to use it."""
    _relay.is_enabled = True
    os.register_at_fork(after_in_child=_relay.reset_after_fork)
    register_stdlib_patch("subprocess", _patch_popen)
    # `pickle` finds a function by these names, as in `pool.map(os.system, commands)`.
    functools.update_wrapper(_run_shell_with_relay, _run_shell).__module__ = "os"
    vars(os)["system"] = _run_shell_with_relay


@contextmanager
def relay_child_output(stdout_fd: int, stderr_fd: int, may_block: bool = False) -> Iterator[dict[int, int]]:
    """Map each descriptor that is a pipe of the host to its replacement, for a child that is spawned in the block.

    A caller that is about to wait for the child sets `may_block`. The end of the block then waits briefly for output.
    """
    replacement_fds: dict[int, int] = {}
    write_fds_by_pipe_fd: dict[int, int] = {}
    try:
        if _relay.is_enabled and (call := get_current_call()):
            # Without a free descriptor or thread, the child writes descriptor output.
            with suppress(OSError, RuntimeError):
                for fd in (stdout_fd, stderr_fd):
                    if (pipe_fd := streams.find_pipe_fd(fd)) is not None:
                        if pipe_fd not in write_fds_by_pipe_fd:
                            write_fds_by_pipe_fd[pipe_fd] = _relay.create_pipe(pipe_fd, call, may_block)
                        replacement_fds[fd] = write_fds_by_pipe_fd[pipe_fd]
        yield replacement_fds
    finally:
        for write_fd in write_fds_by_pipe_fd.values():
            os.close(write_fd)
        if may_block:
            _relay.relay_in_current_thread()


def _run_shell_with_relay(command: Any) -> int:
    """Like libc's `system`, which cannot give the shell other descriptors. A background job outlives the shell."""
    # `posix_spawn` can inherit the changes of `os.putenv` only from Python 3.13.
    env: Any = None if sys.version_info >= (3, 13) else os.environ
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        # A handler must not reap the shell.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        with relay_child_output(1, 2) as replacement_fds:
            actions = [(os.POSIX_SPAWN_DUP2, write_fd, fd) for fd, write_fd in replacement_fds.items()]
            try:
                pid = os.posix_spawn(
                    "/bin/sh", ["sh", "-c", command], env, file_actions=actions, setsigmask=original_mask
                )
            except OSError:
                return _run_shell(command)
        try:
            return os.waitpid(pid, 0)[1]
        except ChildProcessError:
            # The tool ignores SIGCHLD.
            return -1
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        _relay.forward_output()


def _patch_popen(subprocess: Any) -> None:
    execute_child, wait = subprocess.Popen._execute_child, subprocess.Popen.wait

    def execute_child_with_relay(self: Any, *args: Any) -> None:
        arguments = list(args)
        stdout_fd = 1 if args[_STDOUT_INDEX] == -1 else args[_STDOUT_INDEX]
        stderr_fd = 2 if args[_STDERR_INDEX] == -1 else args[_STDERR_INDEX]
        with relay_child_output(stdout_fd, stderr_fd) as replacement_fds:
            arguments[_STDOUT_INDEX] = replacement_fds.get(stdout_fd, args[_STDOUT_INDEX])
            arguments[_STDERR_INDEX] = replacement_fds.get(stderr_fd, args[_STDERR_INDEX])
            execute_child(self, *arguments)

    @functools.wraps(wait)
    def wait_and_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return wait(self, *args, **kwargs)
        finally:
            _relay.forward_output()

    subprocess.Popen._execute_child, subprocess.Popen.wait = execute_child_with_relay, wait_and_forward
