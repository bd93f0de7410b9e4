"""Builds the `tools` parameter of a model API request, and runs the tool calls in the response.

Every pending call gets a result message. An error by the model or the tool becomes the text of that message, and only
an error by the caller is raised.
"""

# `build_schemas` needs neither, and they take 30 ms to import.
__lazy_modules__ = ["asyncio", "concurrent.futures"]

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from toolrun.adapters.declarations import get_declaration
from toolrun.adapters.model_calls import call_tool_redacted_async, redact_errors
from toolrun.adapters.model_formats import (
    JsonObject,
    ModelFormat,
    ToolCall,
    add_missing_array_items,
    build_parameter_aliases,
    flatten_schema_branches,
    get_model_format,
    rename_schema_parameters,
)
from toolrun.adapters.pending_calls import find_pending_calls
from toolrun.adapters.tool_results import build_reply_with_images
from toolrun.adapters.tool_selection import (
    ToolNames,
    describe_exposed_tools,
    load_exposed_tools,
    resolve_exposed_name,
    select_exposed_tools,
)
from toolrun.errors import InvalidArguments, ToolrunError
from toolrun.execution.hooks import model_call_id
from toolrun.results import Result, ToolSpec
from toolrun_runtimes.formatting import log_warning
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.json_codec import from_json

if TYPE_CHECKING:
    from toolrun.executor import Executor


class _CallTarget(Struct, frozen=True):
    """The tool that a model's call resolves to."""

    tool_name: str
    # Maps each parameter alias that was declared to the model to the tool's name for that parameter.
    parameters_by_alias: dict[str, str]


def build_schemas(executor: Executor, format_name: str, names: ToolNames = None) -> list[JsonObject]:
    """Return the `tools` parameter of a request. Installs and loads each tool, because its worker builds the schema."""
    model_format = get_model_format(format_name)
    _, specs = load_exposed_tools(executor, names)
    if len(specs) > model_format.max_tools:
        log_warning(
            f"The {format_name!r} API accepts at most {model_format.max_tools} tools, but {len(specs)} are exposed. "
            "Pass `names` to select a subset."
        )
    return build_declarations(model_format, specs)


def build_declarations(model_format: ModelFormat, specs: Sequence[ToolSpec]) -> list[JsonObject]:
    """Return the `tools` parameter for `specs`, which must have valid schemas."""
    return model_format.build_tool_declarations([_adapt_spec(spec, model_format) for spec in specs])


def handle_calls(
    executor: Executor, response: object, format_name: str | None = None, names: ToolNames = None
) -> list[JsonObject]:
    """Run `ahandle_calls` on a new event loop, and block until it returns."""

    def run_on_new_loop() -> list[JsonObject]:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(ahandle_calls(executor, response, format_name, names))

    if asyncio._get_running_loop() is None:
        return run_on_new_loop()
    for pool in executor._router.backend.registry.pools.copy().values() if executor._router else ():
        pool.suspend_loop_leases()
    # A thread cannot run two event loops.
    with ThreadPoolExecutor(1) as thread_pool:
        return thread_pool.submit(copy_context().run, run_on_new_loop).result()


async def ahandle_calls(
    executor: Executor, response: object, format_name: str | None = None, names: ToolNames = None
) -> list[JsonObject]:
    """Run the pending calls of `response` concurrently, and return the result messages, or `[]` if it has no calls."""
    model_format, calls = parse_response(response, format_name)
    if not calls:
        return []
    targets = await asyncio.to_thread(_resolve_call_targets, executor, names, model_format, calls)
    outcomes = await asyncio.gather(*map(partial(_run_call, executor), calls, targets, strict=True))
    return build_messages(executor, model_format, calls, outcomes)


def parse_response(response: object, format_name: str | None) -> tuple[ModelFormat, list[ToolCall]]:
    """Return the format and the pending calls of `response`. If `format_name` is None, the format is detected."""
    calls_by_format = find_pending_calls(response)
    format_name = format_name or next(iter(calls_by_format), "openai")
    model_format = get_model_format(format_name)
    if other_formats := calls_by_format.keys() - {format_name}:
        raise InvalidArguments(
            f"Expected tool calls in the format {format_name!r}, but found calls in the format {min(other_formats)!r}."
        )
    return model_format, calls_by_format.get(format_name, [])


def build_messages(
    executor: Executor,
    model_format: ModelFormat,
    calls: list[ToolCall],
    outcomes: Sequence[Result | ToolrunError],
    include_diagnostics: bool = False,
) -> list[JsonObject]:
    """Return the result messages for `calls`, given the redacted outcome of each."""
    build_reply = partial(
        build_reply_with_images,
        include_diagnostics=include_diagnostics,
        max_characters=executor.max_result_characters,
        has_image_limits=True,
    )
    return (
        model_format.build_result_messages(list(zip(calls, map(build_reply, outcomes), strict=True))) if calls else []
    )


def _adapt_spec(spec: ToolSpec, model_format: ModelFormat) -> ToolSpec:
    """Return a copy of `spec` with a schema that the API accepts."""
    schema = add_missing_array_items(flatten_schema_branches(spec.input_schema))
    aliases = build_parameter_aliases(schema["properties"], model_format.parameter_name_pattern)
    return ToolSpec(spec.name, spec.description, rename_schema_parameters(schema, aliases))


def _resolve_call_targets(
    executor: Executor, names: ToolNames, model_format: ModelFormat, calls: list[ToolCall]
) -> list[_CallTarget | ToolrunError]:
    """Return, for each call, its target or the error from resolving it."""
    server_lists, server_errors = executor._server_lists, dict[str, ToolrunError]()
    if server_lists:
        names = None if names is None else [names] if isinstance(names, str) else list(names)
        # A model's call must not start a server that `names` excludes.
        exposed_servers = server_lists.select_server_names(executor, names)
        called_names = [
            call.qualified_name
            for call in calls
            if server_lists.find_server_name(executor, call.qualified_name) in exposed_servers
        ]
        server_errors = server_lists.update_lists(executor, called_names)
    exposed_tools = select_exposed_tools(executor, names)

    @cache
    def resolve_target(tool_name: str) -> _CallTarget:
        declaration = get_declaration(executor, executor._get_tool_handle(tool_name))
        if not model_format.parameter_name_pattern or declaration.unavailable_reason:
            return _CallTarget(tool_name, {})
        specs = describe_exposed_tools(executor, {tool_name: tool_name}, raise_on_error=True)
        parameters = flatten_schema_branches(specs[0].input_schema)["properties"]
        aliases = build_parameter_aliases(parameters, model_format.parameter_name_pattern)
        return _CallTarget(tool_name, {alias: name for name, alias in aliases.items()})

    targets: list[_CallTarget | ToolrunError] = []
    for call in calls:
        try:
            with redact_errors(executor):
                if (
                    server_lists
                    and (name := server_lists.find_server_name(executor, call.qualified_name)) in server_errors
                ):
                    raise server_errors[name]
                targets.append(resolve_target(resolve_exposed_name(executor, exposed_tools, call.qualified_name)))
        except ToolrunError as error:
            targets.append(error)
    return targets


async def _run_call(executor: Executor, call: ToolCall, target: _CallTarget | ToolrunError) -> Result | ToolrunError:
    if isinstance(target, ToolrunError):
        return target
    try:
        arguments = start_call(call)
        arguments = {target.parameters_by_alias.get(name, name): value for name, value in arguments.items()}
        return await call_tool_redacted_async(executor, target.tool_name, arguments)
    except ToolrunError as error:
        return error


def start_call(call: ToolCall) -> Mapping[str, Any]:
    """Return the decoded arguments of `call`, and give its ID to the next span.

    Raises:
        InvalidArguments: The call must be skipped, or its arguments are neither a mapping nor None.
    """
    if call.skip_reason:
        raise InvalidArguments(f"`{call.name}` was not run: {call.skip_reason}. Call it again if it is needed.")
    model_call_id.set(call.id)
    try:
        arguments = from_json(call.arguments.strip() or "{}") if isinstance(call.arguments, str) else call.arguments
    except SerializationError as error:
        raise InvalidArguments(
            f"Cannot parse the arguments for `{call.name}`: {error}. Call it again with one JSON object."
        ) from None
    if arguments is None or isinstance(arguments, Mapping):
        return arguments or {}
    raise InvalidArguments(
        f"The arguments for `{call.name}` must be a dict of names to values, not {type(arguments).__name__}."
    )
