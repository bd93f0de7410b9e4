"""Enforces what a tool declares about a model's use of it: that a call needs approval, or that it is unavailable.

A declaration protects the caller from a model, not from the tool, which could omit it.
"""

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

import msgspec

from toolrun.errors import CallRefused, WorkerCrashed
from toolrun_runtimes.formatting import escape_control_characters, quote_shell_argument
from toolrun_worker.protocol.declarations import ToolDeclaration
from toolrun_worker.protocol.messages import DeclarationRequest

if TYPE_CHECKING:
    from toolrun.execution.interfaces import ToolHandle
    from toolrun.executor import Executor
    from toolrun.supervisor.protocol import PendingCall

_MAX_REASON_LENGTH = 500


def get_declaration(executor: Executor, handle: ToolHandle) -> ToolDeclaration:
    """Return the tool's declaration. The first use starts the tool, because only its worker can read it."""
    return _get_cached_declaration(executor, handle) or _store_declaration(
        executor, handle, handle.send_request(DeclarationRequest, None)
    )


async def get_declaration_async(executor: Executor, handle: ToolHandle) -> ToolDeclaration:
    """The asynchronous version of `get_declaration`."""
    return _get_cached_declaration(executor, handle) or _store_declaration(
        executor, handle, await handle.send_request_async(DeclarationRequest, None, None)
    )


def list_unavailable_names(executor: Executor) -> set[str]:
    """Return the names of the tools whose latest declaration says that they are unavailable."""
    return {name for name, (_, declaration) in executor._declarations.copy().items() if declaration.unavailable_reason}


def check_model_call(executor: Executor, name: str, declaration: ToolDeclaration, arguments: dict[str, Any]) -> None:
    """Raise `CallRefused` if the tool is unavailable, or needs an approval that `approve_call` does not give."""
    if declaration.unavailable_reason:
        raise CallRefused(f"`{name}` was not run: {declaration.unavailable_reason}.", tool=name)
    if not declaration.needs_approval:
        return
    if executor.approve_call is None:
        raise CallRefused(
            f"`{name}` was not run: it declares that a call needs approval. The user can allow it with "
            f"`approve_call=`, or with `toolrun serve --approve {quote_shell_argument(name)}`.",
            tool=name,
        )
    decision = executor.approve_call(name, arguments)
    if isinstance(decision, Awaitable):
        raise TypeError("`approve_call` must be a synchronous function that returns True or False.")
    if decision is not True:
        raise CallRefused(f"`{name}` was not run: it needs approval, and this call was not approved.", tool=name)


def _get_cached_declaration(executor: Executor, handle: ToolHandle) -> ToolDeclaration | None:
    """An unavailable tool is asked again, because it may be waiting for a service."""
    group_key, declaration = executor._declarations.get(handle.binding.name, ("", None))
    is_current = group_key == handle.binding.tool_group.key
    return declaration if declaration and is_current and not declaration.unavailable_reason else None


def _store_declaration(executor: Executor, handle: ToolHandle, call: PendingCall) -> ToolDeclaration:
    name = handle.binding.name
    try:
        declaration = msgspec.convert(call.redactor.redact_schema(call.value), ToolDeclaration)
    except msgspec.ValidationError:
        raise WorkerCrashed(f"The worker of `{name}` sent a malformed declaration.", tool=name) from None
    host_declaration = handle.binding.tool_group.read_host_declaration(handle.binding.tool_name) or declaration
    reason = declaration.unavailable_reason or host_declaration.unavailable_reason
    declaration = msgspec.structs.replace(
        declaration,
        needs_approval=declaration.needs_approval or host_declaration.needs_approval,
        unavailable_reason=escape_control_characters(reason[:_MAX_REASON_LENGTH]),
    )
    executor._declarations[name] = handle.binding.tool_group.key, declaration
    return declaration
