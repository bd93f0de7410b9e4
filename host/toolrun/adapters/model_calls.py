"""Makes the calls that a model asks for: checks the tool's declaration, and redacts credentials from the outcome.

A `Result` is public, so it does not hold the credentials of its worker. These functions therefore use the executor's
internal methods, which return the `PendingCall`. They also redact the credentials of the executor's other policies,
because a tool can return what another tool wrote to a shared file.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from toolrun.adapters.declarations import check_model_call, get_declaration, get_declaration_async
from toolrun.errors import ToolError, ToolrunError, WorkerCrashed
from toolrun.execution.arrival_order import Arrival
from toolrun.execution.hooks import CallHookContext
from toolrun.permissions.credentials import UnreadableCredential, find_policy_credentials
from toolrun.permissions.redaction import Redactor
from toolrun.results import Result
from toolrun_worker.protocol.declarations import ModelResult, ToolDeclaration
from toolrun_worker.protocol.messages import CallRequest, ModelCallRequest, Request

if TYPE_CHECKING:
    from toolrun.executor import Executor
    from toolrun.supervisor.protocol import PendingCall

_PLAIN_DECLARATION = ToolDeclaration()


class ModelCallResult(Result, frozen=True):
    """A redacted `Result` whose `value` is for a model. Its own fields are as in `ModelResult`."""

    structured_content: dict[str, Any] | None = None
    content_blocks: list[dict[str, Any]] | None = None


def send_model_call(
    executor: Executor, name: str, arguments: dict[str, Any], is_from_code: bool = False
) -> tuple[PendingCall, ModelResult]:
    """Call a tool if its declaration allows that, and return the completed call and its unredacted result.

    If `is_from_code`, the result is the tool's return value, and not what its framework would give to a model.
    """
    handle = executor._get_tool_handle(name)
    with (hook_context := CallHookContext(executor._observer, handle.binding, arguments)):
        declaration = get_declaration(executor, handle)
        check_model_call(executor, name, declaration, arguments)
        declaration = _PLAIN_DECLARATION if is_from_code else declaration
        call = handle.send_request(_select_request_type(declaration), arguments, None)
        hook_context.record_result(call)
        return call, _parse_model_result(name, declaration, call.value)


async def send_model_call_async(
    executor: Executor, name: str, arguments: dict[str, Any], is_from_code: bool = False
) -> tuple[PendingCall, ModelResult]:
    """The asynchronous version of `send_model_call`."""
    with ExitStack() as exit_stack:
        with Arrival(executor._arrivals_by_loop, name) as arrival:
            handle = executor._get_cached_handle(name) or await executor._get_tool_handle_in_thread(name)
            exit_stack.enter_context(hook_context := CallHookContext(executor._observer, handle.binding, arguments))
            declaration = await get_declaration_async(executor, handle)
            await arrival.wait_for_turn(handle.binding)
        check_model_call(executor, name, declaration, arguments)
        declaration = _PLAIN_DECLARATION if is_from_code else declaration
        call = await handle.send_request_async(_select_request_type(declaration), arguments, None)
        hook_context.record_result(call)
        return call, _parse_model_result(name, declaration, call.value)


def call_tool_redacted(executor: Executor, name: str, arguments: dict[str, Any]) -> ModelCallResult:
    """Like `Executor.call`, for a model."""
    with redact_errors(executor):
        return build_redacted_result(executor, *send_model_call(executor, name, arguments))


async def call_tool_redacted_async(executor: Executor, name: str, arguments: dict[str, Any]) -> ModelCallResult:
    """Like `Executor.acall`, for a model."""
    with redact_errors(executor):
        return build_redacted_result(executor, *await send_model_call_async(executor, name, arguments))


def call_tool_for_code(executor: Executor, name: str, arguments: dict[str, Any]) -> object:
    """Like `Executor.run`, for a nested call. The caller must redact an error."""
    call, _ = send_model_call(executor, name, arguments, is_from_code=True)
    return _create_redactor(executor, call).redact_value(call.unwrap_value())


async def call_tool_for_code_async(executor: Executor, name: str, arguments: dict[str, Any]) -> object:
    """The asynchronous version of `call_tool_for_code`."""
    call, _ = await send_model_call_async(executor, name, arguments, is_from_code=True)
    return _create_redactor(executor, call).redact_value(call.unwrap_value())


async def run_code_redacted_async(executor: Executor, source: str) -> ModelCallResult:
    """Like `Executor.arun_code`, for a model."""
    with redact_errors(executor):
        handle = executor._get_router().inline_code_handle
        call = await executor._send_call_async(handle, {"source": source, "inputs": {}}, None)
    return build_redacted_result(executor, call, ModelResult(call.value))


@contextmanager
def redact_errors(executor: Executor) -> Iterator[None]:
    """Redact the credentials of all of the executor's policies from a `ToolrunError` that the body raises."""
    try:
        yield
    except ToolrunError as error:
        redact_text = Redactor(find_executor_credentials(executor)).redact_text
        error.args = (redact_text(str(error)),)
        error.stdout, error.stderr = redact_text(error.stdout), redact_text(error.stderr)
        if isinstance(error, ToolError):
            error.traceback = redact_text(error.traceback)
        raise


def _select_request_type(declaration: ToolDeclaration) -> type[Request]:
    return ModelCallRequest if declaration.has_model_results else CallRequest


def _parse_model_result(name: str, declaration: ToolDeclaration, value: object) -> ModelResult:
    try:
        return msgspec.convert(value, ModelResult) if declaration.has_model_results else ModelResult(value)
    except msgspec.ValidationError:
        raise WorkerCrashed(f"The worker of `{name}` sent a malformed result.", tool=name) from None


def find_executor_credentials(executor: Executor) -> frozenset[str]:
    """Return the credentials of all policies and MCP servers. The redactor of a call adds those that it can read."""
    server_credentials = executor._server_lists.source.credentials if executor._server_lists else frozenset()
    policies = (executor.policy, *executor.policies.values())
    return frozenset(map(UnreadableCredential, server_credentials.union(*map(find_policy_credentials, policies))))


def _create_redactor(executor: Executor, call: PendingCall) -> Redactor:
    # Of two equal credentials, the union keeps the first, whose truncated forms are redacted too.
    return Redactor(call.redactor.credentials | find_executor_credentials(executor))


def build_redacted_result(executor: Executor, call: PendingCall, result: ModelResult) -> ModelCallResult:
    """Return the outcome of the successful `call` for a model."""
    redactor = _create_redactor(executor, call)
    stdout, stderr = (redactor.redact_text(call.get_output_text(fd)) for fd in (1, 2))
    return ModelCallResult(
        redactor.redact_value(result.value),
        stdout,
        stderr,
        call.elapsed_seconds,
        redactor.redact_denials(call.denials),
        tuple(map(redactor.redact_value, call.images)),
        tuple(map(redactor.redact_value, call.files)),
        structured_content=redactor.redact_value(result.structured_content),
        content_blocks=redactor.redact_value(result.content_blocks),
    )
