"""Wraps each tool in a Python function that an agent framework can use.

Frameworks read a function's signature, annotations and docstring, so these are generated from the tool's input schema.
An annotation accepts at least the values that the schema accepts. Only the worker validates the arguments.
"""

import copy
import keyword
import re
from collections.abc import Callable
from functools import partial, reduce
from inspect import Parameter, Signature
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal, override

from toolrun.adapters.model_calls import call_tool_redacted
from toolrun.adapters.tool_results import build_reply
from toolrun.adapters.tool_selection import ToolNames, load_exposed_tools
from toolrun.errors import ToolrunError
from toolrun.results import Result, ToolSpec
from toolrun_worker.serialization.json_codec import to_json

if TYPE_CHECKING:
    from toolrun.executor import Executor

_PYTHON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "null": type(None),
    "array": list,
    "object": dict,
}
# At least one framework drops, injects or fails on a parameter with one of these names.
_RESERVED_PARAMETER_NAMES = {"self", "cls", "args", "kwargs", "config", "callbacks", "run_manager", "model_config"}
# Frameworks mishandle `**kwargs`, so one dict parameter with this schema holds the additional properties.
_EXTRA_ARGUMENTS_SCHEMA = {
    "type": "object",
    "additionalProperties": True,
    "description": "Any other arguments, by name.",
}


def build_framework_functions(executor: Executor, names: ToolNames = None) -> list[Callable[..., Any]]:
    """Return one function per exposed tool.

    A model reads the return value, so a failed call returns a string that starts with "Error:" instead of raising.
    """
    exposed_tools, specs = load_exposed_tools(executor, names)
    return [build_function(spec, partial(_call_tool, executor, exposed_tools[spec.name])) for spec in specs]


def _call_tool(executor: Executor, tool_name: str, arguments: dict[str, Any]) -> Any:
    outcome: Result | ToolrunError
    try:
        outcome = call_tool_redacted(executor, tool_name, arguments)
    except ToolrunError as error:
        outcome = error
    return build_reply(outcome, max_characters=executor.max_result_characters).data


def build_function(spec: ToolSpec, call_with_arguments: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """Return a function with the name, signature and description in `spec`, which passes its arguments as a dict."""
    schema = spec.input_schema
    required = schema.get("required", ())
    properties = schema["properties"] | {field: {} for field in required if field not in schema["properties"]}
    if schema.get("additionalProperties", not properties) is not False:
        # The key None cannot collide with the name of a property.
        properties[None] = _EXTRA_ARGUMENTS_SCHEMA
    fields_by_parameter = _assign_parameter_names(sorted(properties, key=lambda field: field not in required))
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if field in required else properties[field].get("default"),
            annotation=_build_annotation(properties[field] if field in required else _add_default(properties[field])),
        )
        for name, field in fields_by_parameter.items()
    ]
    signature = Signature(parameters)

    def call_tool(*args: Any, **kwargs: Any) -> Any:
        # Frameworks pass defaults explicitly. Omit them, so that the worker applies the tool's actual defaults,
        # which may have no JSON representation.
        arguments = {
            fields_by_parameter[name]: value
            for name, value in signature.bind(*args, **kwargs).arguments.items()
            if not _is_default_value(value, signature.parameters[name].default)
        }
        extra_arguments = arguments.pop(None, {})
        return call_with_arguments({**extra_arguments, **arguments})

    call_tool.__name__ = call_tool.__qualname__ = spec.name
    call_tool.__doc__ = _build_docstring(spec, {name: properties[field] for name, field in fields_by_parameter.items()})
    call_tool.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call_tool.__signature__ = signature  # type: ignore[attr-defined]
    return call_tool


def _assign_parameter_names(fields: list[Any]) -> dict[str, Any]:
    """Map a unique, valid parameter name to each field: `from_` to `from`, and `file_name` to `file-name`."""
    fields_by_parameter: dict[str, Any] = {}
    for field in fields:
        name = "arguments" if field is None else re.sub(r"\W", "_", field).lstrip("_")
        name = name if name.isidentifier() else "field_" + re.sub(r"\W", "_", name, flags=re.A)
        while (
            name in fields_by_parameter
            or name in _RESERVED_PARAMETER_NAMES
            or keyword.iskeyword(name)
            or (name != field and name in fields)
        ):
            name += "_"
        fields_by_parameter[name] = field
    return fields_by_parameter


def _add_default(schema: dict[str, Any]) -> dict[str, Any]:
    """If the schema of an optional parameter has no `default`, make it nullable with the default None."""
    return schema if "default" in schema else {"anyOf": [schema, {"type": "null"}], "default": None}


def _is_default_value(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _build_docstring(spec: ToolSpec, parameter_schemas: dict[str, dict[str, Any]]) -> str:
    argument_lines = [
        f"    {name}: {' '.join(schema['description'].split())}"
        for name, schema in parameter_schemas.items()
        if schema.get("description")
    ]
    return "\n".join([spec.description or spec.name, *(["", "Args:", *argument_lines] if argument_lines else [])])


class _SchemaOverride:
    """`Annotated` metadata that makes pydantic, which most frameworks use, emit the tool's schema unchanged.

    The annotated type alone would lose the nested fields, bounds and formats.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema

    def __get_pydantic_json_schema__(self, core_schema: object, handler: object) -> dict[str, Any]:
        return copy.deepcopy(self._schema)

    @override
    def __repr__(self) -> str:
        return repr(self._schema)


def _build_annotation(schema: dict[str, Any]) -> Any:
    """Return the annotation for a parameter. `schema` must be valid JSON Schema."""
    # pydantic fails on a `$ref` that it did not generate.
    if b'"$ref"' in to_json(schema):
        return _build_type(schema)
    return Annotated[_build_type(schema), _SchemaOverride(schema)]


def _build_type(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return Any
    enum_values = schema.get("enum")
    if enum_values and all(isinstance(value, str | int | None) for value in enum_values):
        return Literal[tuple(enum_values)]
    json_type = schema.get("type")
    if isinstance(json_type, list):
        return _build_union([schema | {"type": member_type} for member_type in json_type])
    if json_type == "array" and "prefixItems" not in schema:
        return list[_build_type(schema.get("items"))]  # type: ignore[misc]
    return _PYTHON_TYPES[json_type] if json_type else _build_union(schema.get("anyOf") or schema.get("oneOf") or [True])


def _build_union(schemas: list[Any]) -> Any:
    member_types = [_build_type(schema) for schema in schemas]
    return Any if Any in member_types else reduce(or_, member_types)
