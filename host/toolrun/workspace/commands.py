"""Runs the commands of a workspace. They share the worker of its interpreter, and overlap with all other calls."""

import re
import threading
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, override

from toolrun.errors import SetupError
from toolrun.execution.binding import ToolBinding
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.commands import CommandBinding
from toolrun.execution.lease import WorkerLease
from toolrun.execution.local_handle import LocalToolHandle
from toolrun.execution.pool import WorkerPool
from toolrun.policy import Policy
from toolrun.results import Denial
from toolrun.supervisor.command_channel import RunningCommand
from toolrun.supervisor.live_output import CallListener, LiveOutput
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.workspace.preloading import PreloadingHandle
from toolrun_runtimes.inline_code import WorkspaceTool
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME
from toolrun_worker.protocol.messages import Request

_LOOPBACK_HOST = re.compile(rb"\b(?:localhost|127\.0\.0\.1)\b")
# In a row of /proc/net/tcp: the local port, the remote address and the state TCP_LISTEN.
_LISTENING_PORT = re.compile(r":(\w{4}) 0+:0000 0A ")
_DENIED_BIND = re.compile(r"(?is)\b(?:bind|listen)\b.{0,200}(?:permission denied|EACCES)")
_NO_LOOPBACK_NOTE = (
    b"toolrun: without user namespaces, a workspace has no private loopback interface, so it cannot listen on a port. "
    b"Enable them (see `toolrun doctor`), or share the host's network with `Policy(network=True)`.\n"
)


def create_command_binding(policy: Policy) -> CommandBinding:
    """Return the binding of the commands of a workspace, which have the environment and the policy of its code."""
    tool = WorkspaceTool()
    binding = CommandBinding(COMMAND_TOOL_NAME, tool, tool, policy)
    binding.tool_name = COMMAND_TOOL_NAME
    return binding


class WorkspacePool(WorkerPool):
    """A pool with one worker, in which a command waits only for the start of that worker."""

    @override
    def serve_lease(self, lease: WorkerLease) -> bool:
        if super().serve_lease(lease):
            return True
        return bool(
            lease.tool_name == COMMAND_TOOL_NAME and self.workers and self.assign_worker(self.workers[0], lease)
        )

    @override
    def _enqueue_lease(self, lease: WorkerLease, notify_waiter: Callable[[], object]) -> None:
        if lease.tool_name == COMMAND_TOOL_NAME:
            self._waiters[lease] = self
            self._waiters.move_to_end(lease, last=False)
        super()._enqueue_lease(lease, notify_waiter)

    @override
    def _require_no_deadlock(self, tool_name: str) -> None:
        if tool_name != COMMAND_TOOL_NAME:
            super()._require_no_deadlock(tool_name)


class CommandHandle(LocalToolHandle):
    """Runs commands in the sandbox of `code_handle`.

    A command counts as a first call without imports, because a later restart would end its background jobs.
    """

    def __init__(self, runner: CommandRunner, code_handle: PreloadingHandle) -> None:
        super().__init__(runner.binding, runner.pool, runner)
        self._code_handle = code_handle

    @override
    def send_request(self, request_type: type[Request], value: object, timeout: float | None = None) -> PendingCall:
        self._code_handle.prepare_first_call("")
        return super().send_request(request_type, value, timeout)

    @override
    def send_request_async(
        self, request_type: type[Request], value: object, timeout: float | None = None
    ) -> Coroutine[Any, Any, PendingCall]:
        self._code_handle.prepare_first_call("")
        return super().send_request_async(request_type, value, timeout)


class CommandRunner(CallRunner):
    """Runs commands in the worker of `pool`. An interrupted caller kills its command, and not the worker."""

    def __init__(self, binding: ToolBinding, pool: WorkerPool, listener: CallListener | None) -> None:
        super().__init__(binding, pool)
        self._listener = listener

    @override
    def send_and_wait(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        ready_event = threading.Event()
        with closing(self._create_command(worker, payload, timeout_seconds)) as command:
            command.start_thread(ready_event.set)
            while not _deliver_updates(command):
                ready_event.wait()
                ready_event.clear()
        if command.call.is_aborted:
            worker.wait_for_exit()
        return self.finalize_call(worker, command.call)

    @override
    async def send_and_wait_async(
        self, worker: WorkerHandle, request_type: type[Request], payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        import asyncio

        loop, ready_event = asyncio.get_running_loop(), asyncio.Event()

        def notify_task() -> None:
            # The event loop may have been closed with this task pending.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(ready_event.set)

        with closing(self._create_command(worker, payload, timeout_seconds)) as command:
            command.start_thread(notify_task)
            while not _deliver_updates(command):
                await ready_event.wait()
                ready_event.clear()
        if command.call.is_aborted:
            await asyncio.to_thread(worker.wait_for_exit)
        return self.finalize_call(worker, command.call)

    @override
    def finalize_call(self, worker: WorkerHandle, call: PendingCall) -> PendingCall:
        assert call.command
        if call.error_response and call.error_response.category == "setup":
            name = call.command.argv[0].decode(errors="replace")
            denials = _find_program_denials(worker, call, f"{name}: not found")
            suggestion = "Add its package to `requirements`, or grant read access to its files and pass its path."
            raise SetupError(
                f"The program {name!r} cannot be run in the workspace: {call.error_response.message:.200}."
                + ("" if denials else f" {suggestion}"),
                tool=COMMAND_TOOL_NAME,
                denied=denials,
            )
        super().finalize_call(worker, call)
        if call.value["stderr"]:
            program_denials = _find_program_denials(worker, call, call.get_output_text(2))
            call.denials = tuple(dict.fromkeys(call.denials + program_denials))
        if call.denials and (endpoints := _list_own_endpoints(worker)):
            # A client that waits for the workspace's own server is denied until that server listens.
            call.denials = tuple(denial for denial in call.denials if denial.target not in endpoints)
        if call.value["exit_code"] and _has_no_loopback(worker) and _uses_loopback(call):
            call.value["stderr"] += _NO_LOOPBACK_NOTE
        return call

    def _create_command(self, worker: WorkerHandle, payload: bytes, timeout_seconds: float) -> RunningCommand:
        assert worker.command_channel
        worker.check_protected_paths()
        worker.enable_fast_polling()
        command = worker.command_channel.create_command(payload, timeout_seconds)
        if self._listener:
            command.live_output = LiveOutput(self._listener, COMMAND_TOOL_NAME, command.call.redactor)
        return command


def _deliver_updates(command: RunningCommand) -> bool:
    """Run the callbacks for the buffered output of `command`. Return whether it has ended, or raise its error."""
    has_ended = command.has_ended
    if command.live_output:
        command.live_output.deliver_updates(is_final=has_ended)
    if has_ended and isinstance(command.error, OSError):
        message = f"Could not start a command: {command.error}. Run fewer commands at once, or raise `ulimit -n`."
        raise SetupError(message, tool=COMMAND_TOOL_NAME)
    if has_ended and command.error:
        raise command.error
    return has_ended


def _find_program_denials(worker: WorkerHandle, call: PendingCall, stderr: str) -> tuple[Denial, ...]:
    # Imported here for start-up time.
    from toolrun.permissions.workspace_programs import find_program_denials

    assert call.command
    return find_program_denials(call.command.argv, stderr, worker.accessible_paths) if worker.policy.isolate else ()


def _list_own_endpoints(worker: WorkerHandle) -> set[str]:
    """Return each spelling of the loopback endpoints on which the private network namespace of `worker` listens."""
    report, ports = worker.sandbox_report, list[str]()
    if report and report.process_group_id is None:
        for table_name in ("tcp", "tcp6"):
            with suppress(OSError):
                ports += _LISTENING_PORT.findall(Path(f"/proc/{report.reaper_pid}/net/{table_name}").read_text())
    return {f"{host}:{int(port, 16)}" for port in ports for host in ("localhost", "127.0.0.1", "[::1]")}


def _has_no_loopback(worker: WorkerHandle) -> bool:
    has_namespaces = worker.sandbox_report and worker.sandbox_report.process_group_id is None
    return worker.policy.isolate and worker.policy.network is not True and not has_namespaces


def _uses_loopback(call: PendingCall) -> bool:
    assert call.command
    return any(map(_LOOPBACK_HOST.search, call.command.argv)) or bool(_DENIED_BIND.search(call.get_output_text(2)))
