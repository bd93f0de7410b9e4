"""Formats tools and host functions as Python stubs, for a model that writes code which calls them."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from textwrap import indent
from typing import Any

from toolrun.results import ToolSpec
from toolrun_worker.arguments.parameters import get_wrapper_chain
from toolrun_worker.serialization.json_codec import to_json

_TYPE_NAMES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "array": "list",
    "object": "dict",
}
# The annotation and the default express these.
_SIGNATURE_KEYWORDS = frozenset(("type", "enum", "default", "title", "description", "items", "anyOf"))


def format_tool_stub(spec: ToolSpec) -> str:
    """Return the stub of a tool with a valid schema. The docstring has the constraints that no annotation expresses."""
    schema, parameters, notes = spec.input_schema, [], []
    for name, subschema in schema["properties"].items():
        default = f" = {subschema['default']!r}" if "default" in subschema else " = ..."
        parameters.append(f"{name}: {_format_type(subschema)}{'' if name in schema.get('required', ()) else default}")
        constraints = {keyword: value for keyword, value in subschema.items() if keyword != "description"}
        details = [subschema.get("description", ""), "" if _is_simple(subschema) else to_json(constraints).decode()]
        if any(details):
            notes.append(f"{name}: {' '.join(filter(None, details))}")
    if schema.get("additionalProperties", not parameters) is not False:
        parameters.append("**kwargs")
    if "$defs" in schema:
        notes.append(f"$defs: {to_json(schema['$defs']).decode()}")
    return _format_stub(f"{spec.name}({', '.join(parameters)})", f"{spec.description}\n\n" + "\n".join(notes))


def format_function_stub(name: str, function: Callable[..., Any]) -> str:
    """Return the stub of a host function, without the arguments of a `partial` and the defaults that may be private."""
    wrappers = get_wrapper_chain(function)
    bound_names = {keyword for wrapper in wrappers if isinstance(wrapper, partial) for keyword in wrapper.keywords}
    documented: Any = function
    while isinstance(documented, partial) and "__doc__" not in vars(documented):
        documented = documented.func
    try:
        signature = inspect.signature(function, annotation_format=Format.STRING)
    except ValueError, TypeError:
        return _format_stub(f"{name}(*args, **kwargs)", inspect.getdoc(documented) or "")
    parameters = [
        parameter if _is_public_default(parameter.default) else parameter.replace(default=...)
        for parameter in signature.parameters.values()
        if parameter.name not in bound_names
    ]
    text = signature.replace(parameters=parameters).format(quote_annotation_strings=False)
    return _format_stub(name + text.replace("Ellipsis", "..."), inspect.getdoc(documented) or "")


def _format_stub(signature: str, docstring: str) -> str:
    if not (docstring := docstring.strip()):
        return f"def {signature}: ..."
    return f"def {signature}:\n" + indent(f'"""{docstring}"""', "    ")


def _is_public_default(default: object) -> bool:
    """A string or an object may be a credential or a connection of the host."""
    return default is inspect.Parameter.empty or type(default) in (type(None), bool, int, float)


def _is_simple(schema: Any) -> bool:
    """Return whether `_format_type` expresses all of `schema`."""
    if not isinstance(schema, dict):
        return True
    return schema.keys() <= _SIGNATURE_KEYWORDS and all(
        map(_is_simple, [schema.get("items"), *schema.get("anyOf", ())])
    )


def _format_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    if enum_values := schema.get("enum"):
        return f"Literal{enum_values!r}"
    json_type = schema.get("type")
    if isinstance(json_type, list):
        return " | ".join(_format_type(schema | {"type": member_type}) for member_type in json_type)
    if json_type == "array" and schema.get("items"):
        return f"list[{_format_type(schema['items'])}]"
    if json_type:
        return _TYPE_NAMES[json_type]
    return " | ".join(map(_format_type, schema.get("anyOf") or schema.get("oneOf") or [True]))
