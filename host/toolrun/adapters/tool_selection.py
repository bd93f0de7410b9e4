"""Selects the tools that are exposed to a model. A model cannot call any other tool.

A tool's *exposed name* is its name, adjusted so that every model API accepts it. An `exposed_tools` dict maps exposed
names to the executor's tool names.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jsonschema_rs
import msgspec

from toolrun.adapters.declarations import get_declaration, list_unavailable_names
from toolrun.adapters.model_formats import sanitize_function_names
from toolrun.errors import SetupError, ToolNotFound, ToolrunError
from toolrun.results import ToolSpec
from toolrun_runtimes.formatting import log_warning
from toolrun_worker.errors import SerializationError
from toolrun_worker.protocol.declarations import ToolDeclaration
from toolrun_worker.serialization.json_codec import to_json
from toolrun_worker.serialization.normalization import is_deeper_than

if TYPE_CHECKING:
    from toolrun.executor import Executor

ToolNames = str | Iterable[str] | None

_VALID_NAME = re.compile("[A-Za-z_][A-Za-z0-9_-]{0,63}")
# Gemini rejects a name that starts with a digit or a hyphen.
_INVALID_NAME_START = re.compile("^(?![A-Za-z_])")
_MAX_NAMES_IN_ERROR = 50
_MAX_SCHEMA_DEPTH = 64


class ExposedSpec(ToolSpec, frozen=True):
    """The spec of a tool under its exposed name, with what the tool declares about a model's use of it."""

    declaration: ToolDeclaration = ToolDeclaration()


def load_exposed_tools(executor: Executor, names: ToolNames = None) -> tuple[dict[str, str], list[ExposedSpec]]:
    """Return `exposed_tools` and their specs. A tool or MCP server that fails is omitted only if `names` is None."""
    names = None if names is None else [names] if isinstance(names, str) else list(names)
    if server_lists := executor._server_lists:
        for server_name, error in server_lists.update_lists(executor, names).items():
            if names is not None:
                raise error
            log_omitted_server(server_name, error)
    exposed_tools = select_exposed_tools(executor, names)
    return exposed_tools, describe_exposed_tools(executor, exposed_tools, raise_on_error=names is not None)


def log_omitted_server(server_name: str, error: ToolrunError) -> None:
    """Log that a model is not offered the tools of an MCP server."""
    log_warning(f"Omitted the MCP server {server_name!r}: {error}")


def select_exposed_tools(executor: Executor, names: ToolNames = None) -> dict[str, str]:
    """Return `exposed_tools` for `names`, or for the default selection. Installs nothing and runs no tool code.

    The default selection, and the name of an MCP server, have its tools only once it has sent its list to `executor`.
    """
    if names is None:
        names = _list_default_tools(executor)
    tool_names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    if executor._server_lists:
        tool_names = executor._server_lists.expand_server_names(executor, tool_names)
    return assign_exposed_names(tool_names)


def assign_exposed_names(tool_names: list[str]) -> dict[str, str]:
    """Return `exposed_tools` for the distinct `tool_names`."""
    # Valid names sort first, so that a collision never renames them.
    sorted_names = sorted(tool_names, key=lambda name: (not _VALID_NAME.fullmatch(name), name))
    sanitized_names = sanitize_function_names(_INVALID_NAME_START.sub("_", name) for name in sorted_names)
    exposed_names = dict(zip(sorted_names, sanitized_names, strict=True))
    return {exposed_names[name]: name for name in tool_names}


def resolve_exposed_name(executor: Executor, exposed_tools: Mapping[str, str], name: object) -> str:
    """Return the tool name for the unvalidated `name` in a model's call, or raise `ToolNotFound`."""
    if isinstance(name, str) and name in exposed_tools:
        return exposed_tools[name]
    unavailable_names = list_unavailable_names(executor)
    names = [exposed_name for exposed_name, tool_name in exposed_tools.items() if tool_name not in unavailable_names]
    available_names = ", ".join(names[:_MAX_NAMES_IN_ERROR]) + (", ..." if len(names) > _MAX_NAMES_IN_ERROR else "")
    raise ToolNotFound(f"No tool is named {name!r:.200}. Available tools: {available_names or 'none'}.")


def describe_exposed_tools(
    executor: Executor, exposed_tools: Mapping[str, str], *, raise_on_error: bool = False
) -> list[ExposedSpec]:
    """Return a validated spec for each tool, under its exposed name.

    A tool that fails to load or has an invalid schema is logged and omitted, unless `raise_on_error` is true. A tool
    that declares that it is unavailable is always logged and omitted.
    """
    specs = []
    for exposed_name, tool_name in exposed_tools.items():
        try:
            declaration = get_declaration(executor, executor._get_tool_handle(tool_name))
            if declaration.unavailable_reason:
                log_warning(f"Omitted the tool {tool_name!r}: {declaration.unavailable_reason}.")
                continue
            spec = _validate_spec(executor.describe(tool_name))
            specs.append(ExposedSpec(exposed_name, spec.description, spec.input_schema, declaration))
        except ToolrunError as error:
            if raise_on_error:
                raise
            log_warning(f"Omitted the tool {tool_name!r}: {error}")
    return specs


def validate_object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a tool's `schema`. Raise `ValueError` unless it is a valid schema of an object."""
    # The validator would fetch the URL in `$schema`.
    schema = {"type": "object"} | {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    if is_deeper_than(schema, _MAX_SCHEMA_DEPTH):
        raise ValueError(f"it is nested more than {_MAX_SCHEMA_DEPTH} levels deep")
    jsonschema_rs.meta.validate(schema)
    if schema["type"] != "object":
        raise ValueError('its type must be "object"')
    return schema


def _list_default_tools(executor: Executor) -> list[str]:
    """Return the names of the tools in the caller's files, registries and servers, or else of the built-in tools."""
    tools = executor.resolver.list_exposed_definitions()
    names = [tool.name for tool in tools if tool.source != "builtin"]
    if executor._server_lists:
        return names + executor._server_lists.list_names(executor)
    return names or [tool.name for tool in tools]


def _validate_spec(spec: ToolSpec) -> ToolSpec:
    """Return a normalized copy of `spec`, or raise `SetupError` if its schema is invalid.

    The schema comes from the tool, and APIs and clients reject the entire tool list if one schema is invalid.
    """
    try:
        spec = msgspec.json.decode(to_json(spec), type=ToolSpec)
        schema = validate_object_schema({"type": "object", "properties": {}} | spec.input_schema)
    except (ValueError, SerializationError) as error:
        reason = str(error).partition("\n")[0]
        message = f"The input schema of `{spec.name}` is not valid JSON Schema 2020-12: {reason:.300}"
        raise SetupError(message, tool=spec.name) from None
    # `true` and `false` are valid schemas, but some clients do not support them.
    properties: Any = schema["properties"]
    schema["properties"] = {
        name: {} if subschema is True else subschema for name, subschema in properties.items() if subschema is not False
    }
    return ToolSpec(spec.name, spec.description, schema)
