"""Offers a workspace to a model as `run_python` and `run_shell`: its `schemas`, `handle`, `ahandle` and `functions`.

The calls of one response run in order, because each may use the state of the previous one. The synchronous
functions use the synchronous call path, so host functions run on the caller's thread.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from toolrun.adapters import model_apis
from toolrun.adapters.framework_functions import build_function
from toolrun.adapters.model_calls import (
    ModelCallResult,
    build_redacted_result,
    find_executor_credentials,
    redact_errors,
)
from toolrun.adapters.model_formats import JsonObject, ToolCall, get_model_format
from toolrun.adapters.python_signatures import format_function_stub, format_tool_stub
from toolrun.adapters.tool_results import build_reply_with_images
from toolrun.adapters.tool_selection import ExposedSpec, ToolNames, describe_exposed_tools
from toolrun.errors import InvalidArguments, ToolNotFound, ToolrunError
from toolrun.execution.commands import build_command_result
from toolrun.execution.hooks import model_call_id
from toolrun.permissions.redaction import Redactor
from toolrun.results import CommandResult
from toolrun_worker.protocol.declarations import ModelResult

if TYPE_CHECKING:
    from toolrun.supervisor.protocol import PendingCall
    from toolrun.workspace.workspace import Workspace

PYTHON_TOOL_NAME = "run_python"
PYTHON_TOOL_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python source."}},
    "required": ["code"],
    "additionalProperties": False,
}
SHELL_TOOL_NAME = "run_shell"
SHELL_TOOL_SPEC = ExposedSpec(
    SHELL_TOOL_NAME,
    "Run a shell command in a sandbox, and return its exit code, stdout and stderr. Each command starts in a new shell "
    "in the working directory. Files persist between calls. To keep a server running, start it with `&` and redirect "
    "its output to a file.",
    {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The command line."}},
        "required": ["command"],
        "additionalProperties": False,
    },
)

_DESCRIPTION = (
    "Run Python code in a sandbox. Variables, imports and the files in the working directory persist between calls. "
    "Returns the value of the last expression, stdout, stderr, any Matplotlib figures, and the names of the files that "
    "the code created or changed."
)
_FUNCTIONS_DESCRIPTION = (
    "The code can call the functions below without importing them. Each returns plain data, or raises an exception. "
    "To run several at once, use `await asyncio.gather(name.call_async(...), ...)`."
)


def build_python_spec(workspace: Workspace, tool_specs: list[ExposedSpec] | None = None) -> ExposedSpec:
    """Return the spec of `run_python`. Without `tool_specs`, this starts each callable tool to get its schema."""
    executor, functions, stubs = workspace.executor, workspace._nested_functions, list[str]()
    if functions:
        if tool_specs is None:
            tool_specs = describe_exposed_tools(executor, functions.tool_names, raise_on_error=True)
        stubs += map(format_tool_stub, tool_specs)
        stubs += [format_function_stub(name, function) for name, function in functions.host_functions.items()]
    description = "\n\n".join([_DESCRIPTION, _FUNCTIONS_DESCRIPTION, *stubs] if stubs else [_DESCRIPTION])
    description = Redactor(find_executor_credentials(executor)).redact_value(description)
    return ExposedSpec(PYTHON_TOOL_NAME, description, PYTHON_TOOL_SCHEMA)


def build_schemas(workspace: Workspace, format_name: str, names: ToolNames) -> list[JsonObject]:
    """Return the `tools` parameter of a request."""
    model_format = get_model_format(format_name)
    return model_apis.build_declarations(model_format, [_build_spec(workspace, name) for name in _select_names(names)])


def handle_calls(workspace: Workspace, response: object, format_name: str | None, names: ToolNames) -> list[JsonObject]:
    """Run the pending calls of `response`, and return the result messages."""
    exposed_names, (model_format, calls) = _select_names(names), model_apis.parse_response(response, format_name)
    outcomes = [run_tool(workspace, call.qualified_name, _parse_call(call, exposed_names)) for call in calls]
    model_call_id.set(None)
    return model_apis.build_messages(workspace.executor, model_format, calls, outcomes, include_diagnostics=True)


async def ahandle_calls(
    workspace: Workspace, response: object, format_name: str | None, names: ToolNames
) -> list[JsonObject]:
    """The asynchronous version of `handle_calls`."""
    exposed_names, (model_format, calls) = _select_names(names), model_apis.parse_response(response, format_name)
    outcomes = [
        await run_tool_async(workspace, call.qualified_name, _parse_call(call, exposed_names)) for call in calls
    ]
    model_call_id.set(None)
    return model_apis.build_messages(workspace.executor, model_format, calls, outcomes, include_diagnostics=True)


def build_functions(workspace: Workspace, names: ToolNames) -> list[Callable[..., Any]]:
    """Return a function for each selected tool. Frameworks have no common form for images, so it returns none."""

    def call_tool(name: str, arguments: dict[str, Any]) -> Any:
        outcome, max_characters = run_tool(workspace, name, arguments), workspace.executor.max_result_characters
        reply = build_reply_with_images(outcome, include_diagnostics=True, max_characters=max_characters)
        return f"{reply.text}\n\nImages cannot be shown here. Save them to files." if reply.images else reply.data

    return [build_function(_build_spec(workspace, name), partial(call_tool, name)) for name in _select_names(names)]


def run_tool(
    workspace: Workspace, name: str, arguments: Mapping[str, Any] | ToolrunError
) -> ModelCallResult | ToolrunError:
    """Run a model's call of the workspace's tool `name`, and return the redacted result or error."""
    try:
        with redact_errors(workspace.executor):
            if name == SHELL_TOOL_NAME:
                call = workspace._send_command(_get_command_argument(arguments), None, None)
            else:
                call = workspace._send_code(get_source_argument(arguments), None, None)
            return _build_model_result(workspace, call)
    except ToolrunError as error:
        return error


async def run_tool_async(
    workspace: Workspace, name: str, arguments: Mapping[str, Any] | ToolrunError
) -> ModelCallResult | ToolrunError:
    """The asynchronous version of `run_tool`."""
    try:
        with redact_errors(workspace.executor):
            if name == SHELL_TOOL_NAME:
                call = await workspace._send_command_async(_get_command_argument(arguments), None, None)
            else:
                call = await workspace._send_code_async(get_source_argument(arguments), None, None)
            return _build_model_result(workspace, call)
    except ToolrunError as error:
        return error


def build_redacted_command_result(workspace: Workspace, call: PendingCall) -> CommandResult[str]:
    """Return the result of a command as a model may see it."""
    result = build_command_result(call, text=True)
    redactor = Redactor(call.redactor.credentials | find_executor_credentials(workspace.executor))
    stdout, stderr = map(redactor.redact_text, (result.stdout, result.stderr))
    return CommandResult(result.exit_code, stdout, stderr, redactor.redact_denials(result.denied))


def get_source_argument(arguments: Mapping[str, Any] | ToolrunError) -> str:
    """Return the code in the arguments of `run_python`. Raise `arguments` if it is the error from parsing them."""
    return _get_only_argument(arguments, PYTHON_TOOL_NAME, "code", "Python source")


def _get_command_argument(arguments: Mapping[str, Any] | ToolrunError) -> str:
    return _get_only_argument(arguments, SHELL_TOOL_NAME, "command", "a command line")


def _get_only_argument(arguments: Mapping[str, Any] | ToolrunError, tool_name: str, name: str, meaning: str) -> str:
    if isinstance(arguments, ToolrunError):
        raise arguments
    if arguments.keys() != {name} or not isinstance(value := arguments[name], str):
        raise InvalidArguments(f"`{tool_name}` takes one argument, `{name}`, which is {meaning} as a string.")
    return value


def _build_model_result(workspace: Workspace, call: PendingCall) -> ModelCallResult:
    if not call.command:
        return build_redacted_result(workspace.executor, call, ModelResult(call.value))
    result = build_redacted_command_result(workspace, call)
    value = f"exit code: {result.exit_code}"
    return ModelCallResult(value, result.stdout, result.stderr, call.elapsed_seconds, result.denied)


def _build_spec(workspace: Workspace, name: str) -> ExposedSpec:
    return SHELL_TOOL_SPEC if name == SHELL_TOOL_NAME else build_python_spec(workspace)


def _select_names(names: ToolNames) -> list[str]:
    selected_names = [PYTHON_TOOL_NAME] if names is None else [names] if isinstance(names, str) else list(names)
    for name in selected_names:
        if name not in (PYTHON_TOOL_NAME, SHELL_TOOL_NAME):
            raise ToolNotFound(
                f"A workspace offers `{PYTHON_TOOL_NAME}` and `{SHELL_TOOL_NAME}`, not {name!r:.200}. To make a tool "
                "callable from its code, pass it in `tools` to `create_workspace`."
            )
    return list(dict.fromkeys(selected_names))


def _parse_call(call: ToolCall, exposed_names: list[str]) -> Mapping[str, Any] | ToolrunError:
    if call.qualified_name not in exposed_names:
        available_names = ", ".join(exposed_names) or "none"
        return ToolNotFound(f"No tool is named {call.qualified_name!r:.200}. Available tools: {available_names}.")
    try:
        return model_apis.start_call(call)
    except InvalidArguments as error:
        return error
