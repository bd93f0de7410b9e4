"""Converts a failed `PendingCall` to the `ToolrunError` subclass for its cause, and denied accesses to `Denial`s."""

from typing import Any

from toolrun.errors import (
    InvalidArguments,
    LimitExceeded,
    SetupError,
    ToolError,
    ToolNotFound,
    ToolrunError,
    WorkerCrashed,
)
from toolrun.limits.violation import LIMIT_NAMES, LimitViolation
from toolrun.permissions.denials import build_denials, find_protected_accesses, parse_denials_from_stderr
from toolrun.results import Denial
from toolrun.supervisor.denial_attribution import iter_call_denials
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.tls_handshakes import wait_for_handshakes
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun_runtimes.formatting import log_warning
from toolrun_worker.protocol.messages import START_REQUEST_ID, ErrorResponse

# The `state_names` of the pool of a workspace.
WORKSPACE_STATE_NAMES = ("the variables of a workspace",)
_MAX_QUOTED_LENGTH = 2000
_MAX_WARNINGS_PER_WORKER = 20
# What C, Go, Rust and shell programs write to stderr when they reach an rlimit. A rejected allocation or a program
# that has already exited leaves no usage to measure.
_LIMIT_ERROR_PATTERNS = {
    "memory": ("cannot allocate memory", "out of memory", "bad_alloc", "memory allocation of", "memory exhausted"),
    "disk": ("no space left on device", "file size limit exceeded"),
    "processes": ("cannot fork", "fork: resource temporarily unavailable", "failed to create new os thread"),
}


def find_limit_violation(worker: WorkerHandle, call: PendingCall) -> LimitViolation | None:
    """Return the violation that explains the error response of `call`. The host's own measurement takes priority."""
    response = call.error_response
    if response is None or response.category == "arguments":
        return None
    if measured_violation := worker.check_call_limits(call, exact=response.category == "limit"):
        return measured_violation
    if response.category == "limit" and response.limit_name == "timeout":
        description = f"was still running after {call.elapsed_seconds:.2f} s, so it was cancelled"
        return LimitViolation("timeout", description, limit_value=round(call.timeout_seconds, 6))
    if response.category == "limit" and response.limit_name in LIMIT_NAMES:
        verb = "returned" if response.limit_name == "output" else "failed with"
        return LimitViolation(response.limit_name, f"{verb} {response.message}")
    if response.category == "binary":
        stderr_tail = call.get_output_text(2)[-_MAX_QUOTED_LENGTH:].lower()
        for limit_name, patterns in _LIMIT_ERROR_PATTERNS.items():
            for pattern in patterns:
                if pattern in stderr_tail:
                    return LimitViolation(limit_name, f'reported "{pattern}" and failed ({response.message})')
    return None


def collect_denials(worker: WorkerHandle, call: PendingCall, tool_name: str) -> tuple[Denial, ...]:
    """Return the denials of `call`. Entries of `denied_accesses` that are warnings are logged instead."""
    wait_for_handshakes(call)
    denied_accesses = []
    for access in iter_call_denials(call):
        if access.access_type != "warning":
            denied_accesses.append(access)
        elif access not in worker.logged_warnings and len(worker.logged_warnings) < _MAX_WARNINGS_PER_WORKER:
            worker.logged_warnings.add(access)
            warning = call.redactor.redact_text(access.target.decode(errors="replace"))
            log_warning(f"In `{tool_name}`, {warning[:_MAX_QUOTED_LENGTH]}.")
    if not worker.policy.isolate:
        return ()
    response = call.error_response
    if response or call.is_aborted or _is_failing_command(call):
        denied_accesses += worker.collect_proxy_diagnostics(call)
    error_text = f"{response.message}\n{response.traceback}" if response else ""
    stderr = f"{call.get_output_text(2)}\n{response.message if response else ''}"
    if call.command:
        # Imported here for start-up time.
        from toolrun.permissions.command_denials import build_command_denials

        # `toolrun sandbox` collects denials before the response.
        denied_accesses += call.ensure_captured_output().early_denials
        return call.redactor.redact_denials(
            build_command_denials(
                tool_name, call.command, stderr, denied_accesses, worker.policy, worker.accessible_paths, call.is_done
            )
        )
    denied_accesses += parse_denials_from_stderr(stderr, worker.accessible_paths.cwd)
    denied_accesses += find_protected_accesses(stderr, worker.accessible_paths.cwd, worker.accessible_paths)
    denials = build_denials(tool_name, denied_accesses, worker.policy, worker.accessible_paths, error_text)
    return call.redactor.redact_denials(denials)


def _is_failing_command(call: PendingCall) -> bool:
    """Return whether a command has a nonzero exit code, or is still running and has written to stderr."""
    if not call.command:
        return False
    return bool(call.value.get("exit_code") if isinstance(call.value, dict) else call.get_output_text(2))


def build_call_error(
    worker: WorkerHandle,
    call: PendingCall,
    tool_name: str,
    violation: LimitViolation | None,
    lost_state_names: tuple[str, ...] = (),
) -> ToolrunError:
    """Return the error for a call that failed, was aborted or caused `violation`.

    `lost_state_names` describes the in-memory state that was lost with the worker, if any.
    """
    attributes: dict[str, Any] = {
        "tool": tool_name,
        "stdout": call.get_output_text(1),
        "stderr": call.get_output_text(2),
        "denied": collect_denials(worker, call, tool_name),
        "state_lost": bool(lost_state_names),
    }
    state_loss = _format_state_loss(lost_state_names)
    fatal_violation = worker.kill_reason.violation if worker.kill_reason else None
    if call.is_aborted and fatal_violation and fatal_violation.request_id in (None, call.id):
        violation = fatal_violation
    if violation:
        message = f"`{tool_name}` {violation.format_message(worker.policy)}{state_loss}"
        return LimitExceeded(message, limit=violation.limit, **attributes)
    if call.error_response:
        return _convert_error_response(call, call.error_response, tool_name, state_loss, attributes)
    if call.id == START_REQUEST_ID:
        message = f"While `{tool_name}` was being imported, its worker {worker.describe_exit()}"
    else:
        message = f"`{tool_name}` did not respond: its worker {worker.describe_exit()}{state_loss}"
    return WorkerCrashed(message, **attributes)


def build_worker_lost_error(message: str, tool_name: str, lost_state_names: tuple[str, ...]) -> WorkerCrashed:
    """Return a `WorkerCrashed` with `message`. If the tool is stateful, the error also reports the state loss."""
    message += _format_state_loss(lost_state_names)
    return WorkerCrashed(message, tool=tool_name, state_lost=bool(lost_state_names))


def _format_state_loss(state_names: tuple[str, ...]) -> str:
    if not state_names:
        return ""
    if state_names == WORKSPACE_STATE_NAMES:
        return (
            " The interpreter restarts: its variables, imports and background jobs were lost, and the workspace's "
            "files were kept."
        )
    return f" Its state ({', '.join(state_names)}) was lost, and the next call starts a new worker."


def _convert_error_response(
    call: PendingCall, response: ErrorResponse, tool_name: str, state_loss: str, attributes: dict[str, Any]
) -> ToolrunError:
    is_binary, quotation = response.category == "binary", ""
    quoted_output = (attributes["stdout"] + attributes["stderr"]).strip()[-_MAX_QUOTED_LENGTH:] if is_binary else ""
    if quoted_output:
        attributes["quoted_output"], quotation = quoted_output, f"\nIt printed: {quoted_output}"
    if call.id == START_REQUEST_ID or response.category == "setup":
        message = f"`{tool_name}` could not be loaded: {response.message}\n{response.traceback}".rstrip()
        return SetupError(message + quotation + state_loss, **attributes)
    if response.category == "not_found":
        return ToolNotFound(f"No tool is named {tool_name!r}. {response.message}", **attributes)
    if response.category == "arguments":
        return InvalidArguments(f"Invalid arguments for `{tool_name}`: {response.message}{state_loss}", **attributes)
    message = f"`{tool_name}` {'raised' if response.traceback else 'failed:'} {response.message}{quotation}"
    return ToolError(message + state_loss, type=response.exception_type, traceback=response.traceback, **attributes)
