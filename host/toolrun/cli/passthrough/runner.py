"""Runs one command through the call path, with this process's stdio and signals in place of arguments and results."""

import math
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import cast, override

from toolrun.cli.passthrough.denials import DenialReporter
from toolrun.cli.passthrough.relays import InputRelay, OutputRelay, StreamRelay
from toolrun.cli.passthrough.signals import forward_signals
from toolrun.errors import LimitExceeded, SetupError, ToolrunError, WorkerCrashed
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.commands import CommandBinding, build_command_arguments, build_command_result
from toolrun.execution.local_handle import LocalToolHandle
from toolrun.execution.pool import WorkerPool
from toolrun.executor import Executor
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import CALL_CANCELLED, STOPPED_BY_CALLER
from toolrun_runtimes.commands import StreamingCommandTool
from toolrun_runtimes.programs.program import NOT_EXECUTABLE_EXIT_CODE, ProgramUnavailable
from toolrun_worker.protocol.commands import CLOSED_STREAM_INDEX
from toolrun_worker.protocol.messages import CallRequest, Request

# How long to wait for a reader that takes no output, if the command has been killed.
_DRAIN_TIMEOUT_SECONDS = 1.0


def run_with_passthrough(executor: Executor, argv: list[str]) -> int:
    """Run `argv`, and return its exit code or the negated number of the signal that killed it. Call it only once.

    Raises:
        ToolrunError: The command could not start or exceeded a limit, or one of its streams was truncated.
    """
    arguments = build_command_arguments(argv, stdin=None)
    router = executor._get_router()
    tool = StreamingCommandTool(argv, router.settings.cwd)
    policy = executor.policies.get(tool.name) or executor.policy
    # With `scope="call"`, HOME is deleted afterwards.
    policy = replace(policy, scope="file" if router.settings.home else "call", workers=1)
    binding = CommandBinding(tool.name, tool, tool, policy)
    pool = cast(WorkerPool, router.attach_pool(binding, tool.key, None).pool)
    runner = _PassthroughRunner(binding, pool)
    handle = LocalToolHandle(binding, pool, runner)
    try:
        call = executor._send_request(handle, CallRequest, arguments, None)
    except WorkerCrashed:
        if runner.is_process_group_killed:
            return -signal.SIGKILL
        raise
    exit_code = build_command_result(call, text=False).exit_code
    if not -signal.NSIG < exit_code < 256:
        raise WorkerCrashed(f"The worker of `{tool.name}` sent an invalid exit code.", tool=tool.name)
    return exit_code


class _PassthroughRunner(CallRunner):
    """The call includes the transfer of the command's last output, so that hooks get every denial and error."""

    # The worker shares the command's process group, so it does not survive `kill -KILL 0` to report the exit code.
    is_process_group_killed = False

    @override
    def send_and_wait(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        call = worker.send_request(request_type, self._tool_name, payload, timeout_seconds)
        deadline = monotonic() + timeout_seconds
        reporter = DenialReporter(worker, call, self.binding.name)
        worker.set_denial_callback(reporter.request_scan)
        exit_fd = os.eventfd(0)
        relays, stream_indexes = _create_relays(exit_fd, reporter)
        assert worker.handshake_socket
        try:
            with forward_signals(worker.handshake_socket.fileno()) as received_signals:
                # If the worker has exited, `finalize_call` reports why.
                with suppress(ConnectionError):
                    socket.send_fds(worker.handshake_socket, [stream_indexes], [relay.child_fd for relay in relays])
                for relay in relays:
                    os.close(relay.child_fd)
                    relay.start()
                worker.wait_for_response(call)
        except BaseException:
            worker.kill(CALL_CANCELLED)
            raise
        os.eventfd_write(exit_fd, 1)
        result = None if call.is_aborted or call.error_response else build_command_result(call, text=True)
        is_killed = result is None or -result.exit_code in received_signals
        drain_deadline = monotonic() + _DRAIN_TIMEOUT_SECONDS
        for relay in relays:
            # A read of stdin stays blocked if another process, such as a pager, has taken the input first.
            relay.join_until(drain_deadline if is_killed or isinstance(relay, InputRelay) else deadline)
        denials = reporter.finish_reporting(_DRAIN_TIMEOUT_SECONDS if is_killed else None)
        # The user has seen this output.
        call.ensure_captured_output().clear_output(2)
        try:
            self.finalize_call(worker, call)
            _raise_if_truncated(relays, math.inf if is_killed else timeout_seconds)
        except ToolrunError as error:
            self.is_process_group_killed = worker.is_killed_externally
            # `reporter` has printed the denials.
            error.args, error.denied = (str(error).rsplit("\n", len(error.denied))[0],), denials
            if isinstance(error, SetupError) and call.error_response:
                raise error from ProgramUnavailable(str(error), NOT_EXECUTABLE_EXIT_CODE)
            raise
        finally:
            # An orderly shutdown would have no timeout either, and the worker has nothing to finalize.
            worker.kill(STOPPED_BY_CALLER)
        call.denials = denials
        return call


def _create_relays(exit_fd: int, reporter: DenialReporter) -> tuple[list[StreamRelay], bytes]:
    """Return the relays, and the index among them of the relay for each of the descriptors 0, 1 and 2."""
    relays: dict[int, StreamRelay] = {}
    # One pipe preserves the order of the writes to both streams.
    is_merged = bool(sys.__stdout__ and sys.__stderr__) and os.path.sameopenfile(1, 2)
    if sys.__stdin__:
        relays[0] = InputRelay(exit_fd)
    if sys.__stdout__:
        relays[1] = OutputRelay(1, exit_fd, reporter.record_stderr if is_merged else None)
    if sys.__stderr__ and not is_merged:
        relays[2] = OutputRelay(2, exit_fd, reporter.record_stderr)
    indexes = {fd: index for index, fd in enumerate(relays)}
    return [*relays.values()], bytes(indexes.get(fd, CLOSED_STREAM_INDEX) for fd in (0, 1, 1 if is_merged else 2))


def _raise_if_truncated(relays: list[StreamRelay], timeout_seconds: float) -> None:
    for relay in relays:
        if relay.error_message:
            raise ToolrunError(relay.error_message)
        if isinstance(relay, OutputRelay) and relay.is_alive() and timeout_seconds < math.inf:
            message = f"The command exited, but its output did not end within {timeout_seconds:g} s. Raise `--timeout`."
            raise LimitExceeded(message, limit="timeout")
