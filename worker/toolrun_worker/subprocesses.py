"""Runs a program as a child of the worker, whose sandbox and limits it inherits.

`spawn_process` starts a program on the given descriptors. `run_process` also feeds its stdin, collects its output and
waits for it. `subprocess` is imported on first use, because the fork server preloads this module.
"""

from __future__ import annotations

import errno
import os
import select
import signal
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from toolrun_worker.attribution import get_current_call, streams
from toolrun_worker.cleanup import list_child_pids
from toolrun_worker.denial_tracking.dns import query_handlers
from toolrun_worker.errors import InvalidArgumentsError, LimitExceededError
from toolrun_worker.protocol.commands import CommandOutcome
from toolrun_worker.sandbox.syscalls import PR_SET_CHILD_SUBREAPER, prctl, syscall

if TYPE_CHECKING:
    from subprocess import Popen

_CHUNK_BYTES = 2**16
# The process substitution in `tee >(sort)` writes after its shell has exited.
_IDLE_TIMEOUT_MILLISECONDS = 250


class SpawnError(OSError):
    """`exec` failed, or the working directory is not accessible."""


def spawn_process(
    argv: Sequence[str | bytes],
    stdio_fds: Sequence[int],
    env: Mapping[str, str] | None = None,
    cwd: str | bytes | None = None,
    start_new_session: bool = True,
) -> Popen[bytes]:
    """Start `argv` with `stdio_fds` as its descriptors 0, 1 and 2.

    `env` is added to the worker's environment. A program name without a slash is searched for in the resulting `PATH`.

    Raises:
        InvalidArgumentsError: `argv` and the environment exceed the kernel's size limit.
        SpawnError: The program could not be started.
    """
    from subprocess import Popen

    stdin_fd, stdout_fd, stderr_fd = stdio_fds
    full_env = {**os.environ, **env} if env else None
    try:
        return Popen(
            argv,
            stdin=stdin_fd,
            stdout=stdout_fd,
            stderr=stderr_fd,
            env=full_env,
            cwd=cwd,
            start_new_session=start_new_session,
        )
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise InvalidArgumentsError(
                "the kernel limits one argument to 128 KiB, and all of them to about 2 MiB. Pass the data on stdin."
            ) from None
        # `Popen` sets `filename` only for an error in the child process.
        if error.filename is None:
            raise
        raise SpawnError(error.errno, error.strerror, os.fsdecode(error.filename)) from None


def kill_process_tree(process: Popen[bytes]) -> None:
    """Kill and reap `process`, and kill its process group. The worker's other children keep running."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return
    if process.returncode is not None:
        return
    # Without namespaces, `setsid` has no effect. A subreaper receives the children of each process that it kills.
    other_pids = _read_child_pids() - {process.pid}
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        process.kill()
        process.wait()
        while orphan_pids := _read_child_pids() - other_pids:
            for pid in orphan_pids:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0)


def run_process(argv: Sequence[bytes], stdin: bytes | None, max_output_bytes: int) -> CommandOutcome:
    """Run `argv` until it exits. Its output is also sent to the host as that of the current call.

    If `stdin` is None, descriptor 0 is /dev/null. The caller must kill the processes that remain.

    Raises:
        InvalidArgumentsError: As for `spawn_process`.
        SpawnError: The program could not be started.
        LimitExceededError: stdout and stderr together exceeded `max_output_bytes`.
    """
    with closing(_StdioPipes(stdin, max_output_bytes)) as pipes:
        process = spawn_process(argv, pipes.child_fds)
        try:
            pipes.close_child_fds()
            pipes.transfer_until_exit(process.pid)
            exit_code = process.wait()
            pipes.read_remaining_output()
        except BaseException:
            kill_process_tree(process)
            raise
    return CommandOutcome(exit_code, *map(b"".join, pipes.output_chunks))


class _StdioPipes:
    """The pipes of one child. `child_fds` are its descriptors 0, 1 and 2."""

    def __init__(self, stdin: bytes | None, max_output_bytes: int) -> None:
        self.output_chunks: tuple[list[bytes], list[bytes]] = [], []
        self._max_output_bytes = max_output_bytes
        self._output_bytes = 0
        self._unsent_input = memoryview(stdin or b"")
        self._poller = select.poll()
        self._input_fd: int | None = None
        if stdin is None:
            self.child_fds = [os.open(os.devnull, os.O_RDONLY)]
        else:
            read_fd, self._input_fd = os.pipe()
            self.child_fds = [read_fd]
            os.set_blocking(self._input_fd, False)
            self._poller.register(self._input_fd, select.POLLOUT)
        # Maps each output pipe that has not reached EOF to its index in `output_chunks`.
        self._stream_indexes: dict[int, int] = {}
        for stream_index in range(2):
            read_fd, write_fd = os.pipe()
            self.child_fds.append(write_fd)
            self._stream_indexes[read_fd] = stream_index
            self._poller.register(read_fd, select.POLLIN)

    def close_child_fds(self) -> None:
        """Close this process's copies of `child_fds`."""
        while self.child_fds:
            os.close(self.child_fds.pop())

    def transfer_until_exit(self, pid: int) -> None:
        """Write the input, read the output and answer DNS queries, until the child `pid` exits."""
        pid_fd = syscall("pidfd_open", pid, 0)
        for fd in (pid_fd, *query_handlers):
            self._poller.register(fd, select.POLLIN)
        try:
            while pid_fd not in (ready_fds := dict(self._poller.poll())):
                for fd in ready_fds:
                    self._transfer_chunk(fd)
        finally:
            self._poller.unregister(pid_fd)
            os.close(pid_fd)

    def read_remaining_output(self) -> None:
        """Continue until both output pipes reach EOF, or a background process has left them idle."""
        while self._stream_indexes and (events := self._poller.poll(_IDLE_TIMEOUT_MILLISECONDS)):
            for fd, _ in events:
                self._transfer_chunk(fd)

    def close(self) -> None:
        """Close the pipes."""
        self.close_child_fds()
        self._close_input()
        for fd in self._stream_indexes:
            os.close(fd)

    def _transfer_chunk(self, fd: int) -> None:
        if fd == self._input_fd:
            self._write_input(fd)
        elif fd in query_handlers:
            query_handlers[fd]()
        else:
            self._read_output(fd)

    def _write_input(self, fd: int) -> None:
        try:
            self._unsent_input = self._unsent_input[os.write(fd, self._unsent_input) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._close_input()
        if not self._unsent_input:
            self._close_input()

    def _close_input(self) -> None:
        if (fd := self._input_fd) is not None:
            self._input_fd = None
            self._poller.unregister(fd)
            os.close(fd)

    def _read_output(self, fd: int) -> None:
        stream_index = self._stream_indexes[fd]
        if not (chunk := os.read(fd, _CHUNK_BYTES)):
            del self._stream_indexes[fd]
            self._poller.unregister(fd)
            os.close(fd)
            return
        self.output_chunks[stream_index].append(chunk)
        self._output_bytes += len(chunk)
        if call := get_current_call():
            streams.write_text(streams.pipe_fds[stream_index], call, chunk)
        if self._output_bytes > self._max_output_bytes:
            raise LimitExceededError("output", f"more than {self._max_output_bytes:,} bytes on stdout and stderr")


def _read_child_pids() -> set[int]:
    """Return the children of the main thread, or an empty set if the sandbox hides /proc."""
    with suppress(OSError):
        return set(list_child_pids())
    return set()
