"""`scope="call"`: each call runs in a new fork of the worker that imported the tool, its *template*.

A fork must be equivalent to a new process. If the import has side effects that break this, the worker reports that it
is not reusable, and the host starts a new worker for each call. A worker that only spawns commands needs no fork.
"""

from __future__ import annotations

import gc
import os
import select
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from toolrun_worker.cleanup import kill_descendants, kill_namespace_processes, propagate_exit
from toolrun_worker.command_scratch import ScratchCleaner
from toolrun_worker.denial_tracking.dns import reject_pending_queries
from toolrun_worker.protocol.control import FLUSH_FAILED_EXIT_CODE
from toolrun_worker.protocol.messages import SuccessResponse, WorkerResponse
from toolrun_worker.sandbox.syscalls import PR_SET_CHILD_SUBREAPER, prctl
from toolrun_worker.server.connection import HostConnection
from toolrun_worker.server.exceptions import build_error_response
from toolrun_worker.server.finalization import finalize_tool, find_finalizable_objects
from toolrun_worker.server.fork_safety import ImportSideEffectDetector
from toolrun_worker.server.request_loop import RequestLoop

# Whether this process is a template or one of its forks. The host reads it with a call.
is_using_template = False


def serve_only_call(connection: HostConnection, request_loop: RequestLoop) -> NoReturn:
    """Serve one call in this process, which cannot be forked. Exit when the host disconnects."""
    if final_response := _run_call_and_finalize(connection, request_loop):
        connection.send_response(*final_response)
        # The host would count an earlier exit as a crash, and may still request that a failed stream be closed.
        request_loop.send_response = connection.send_response
        request_loop.run()
    elif finalize_tool():
        os._exit(FLUSH_FAILED_EXIT_CODE)
    os._exit(0)


def run_fork_per_call_loop(
    connection: HostConnection, request_loop: RequestLoop, detector: ImportSideEffectDetector, handshake_fd: int
) -> NoReturn:
    """Run `request_loop` in a new child process for each call.

    Each child is forked in advance, and blocks on an eventfd until the processes and scratch files of the previous call
    are removed. It reports that to the host on the socket `handshake_fd`, which it closes before it reads a request.
    If a child exits without a response, this process exits with the same status.
    """
    import mmap

    global is_using_template
    is_using_template = True
    # Shared with the children. The flag is the first byte, but a call can write to the whole page.
    response_flag = mmap.mmap(-1, mmap.PAGESIZE)
    empty_page = bytes(mmap.PAGESIZE)

    def prefork_child(is_first: bool = False) -> tuple[int, int]:
        """Return the PID of a new child, and the eventfd that starts it."""
        start_fd = os.eventfd(0)
        if child_pid := connection.fork_connected_child():
            return child_pid, start_fd
        detector.randomness.prepare_generators()
        os.eventfd_read(start_fd)
        os.close(start_fd)
        if not is_first:
            _perform_handshake(handshake_fd, connection.request_fd)
        os.close(handshake_fd)
        if final_response := _run_call_and_finalize(connection, request_loop, frozen_objects):
            response_flag[0] = 1
            connection.send_response(*final_response)
        elif request_loop.streams.open_streams and finalize_tool(frozen_objects):
            os._exit(FLUSH_FAILED_EXIT_CODE)
        os._exit(0)

    prctl(PR_SET_CHILD_SUBREAPER, 1)
    frozen_objects = find_finalizable_objects()
    gc.freeze()
    os.set_blocking(handshake_fd, False)
    next_pid, start_fd = prefork_child(is_first=True)
    while True:
        os.eventfd_write(start_fd, 1)
        os.close(start_fd)
        active_pid, (next_pid, start_fd) = next_pid, prefork_child()
        exit_code = os.waitstatus_to_exitcode(os.waitpid(active_pid, 0)[1])
        if not response_flag[0]:
            propagate_exit(exit_code)
        kill_descendants(excluded_pid=next_pid)
        response_flag[:] = empty_page
        detector.reset_scratch()


def run_command_loop(connection: HostConnection, request_loop: RequestLoop, handshake_fd: int) -> NoReturn:
    """Serve each call in this process, for `SandboxConfig.runs_commands`. A fork would double the time of a command.

    Only the children of this process run untrusted code. They cannot read its memory or obtain `handshake_fd`.
    """
    scratch_cleaner = ScratchCleaner()
    cpu_affinity = os.sched_getaffinity(0)

    def end_call(response: WorkerResponse, encoded_value: bytes) -> None:
        kill_namespace_processes()
        connection.send_response(response, encoded_value)
        reject_pending_queries()
        # A command can set the affinity of this process, which the next command would inherit.
        with suppress(OSError):
            os.sched_setaffinity(0, cpu_affinity)
        if not scratch_cleaner.reset_scratch():
            os._exit(0)
        _perform_handshake(handshake_fd, connection.request_fd)

    os.set_blocking(handshake_fd, False)
    request_loop.send_response = end_call
    request_loop.run()
    os._exit(0)


def _perform_handshake(handshake_fd: int, request_fd: int) -> None:
    """Report that no process of the previous call exists, and wait until the host starts the next call.

    Exit if the host disconnects, or if the request pipe becomes readable first: that data is from the previous call.
    """
    poller = select.poll()
    poller.register(handshake_fd, select.POLLIN)
    poller.register(request_fd, select.POLLIN)
    with suppress(OSError):
        os.write(handshake_fd, b"R")
        poller.poll()
        if os.read(handshake_fd, 1):
            return
    os._exit(0)


def _run_call_and_finalize(
    connection: HostConnection, request_loop: RequestLoop, frozen_objects: Sequence[object] = ()
) -> tuple[WorkerResponse, bytes] | None:
    """Serve one call, finalize the tool and return the last response unsent. Return None if the host disconnects."""
    final_responses: list[tuple[WorkerResponse, bytes]] = []

    def defer_final_response(response: WorkerResponse, encoded_value: bytes) -> None:
        # All requests of a stream belong to one call.
        if request_loop.streams.open_streams:
            connection.send_response(response, encoded_value)
            return
        if not connection.is_connected:
            os._exit(0)
        final_responses.append((response, encoded_value))
        request_loop.stop_serving()

    request_loop.send_response = defer_final_response
    request_loop.run()
    if not final_responses:
        return None
    response, encoded_value = final_responses[0]
    if (write_error := finalize_tool(frozen_objects)) and isinstance(response, SuccessResponse):
        return build_error_response(response.id, write_error), b""
    return response, encoded_value
