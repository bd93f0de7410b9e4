"""Parsing of string arguments, such as the command line's `key=value`, according to the types in a JSON Schema.

The schema may be untrusted and malformed. Parsing never rejects a value: that is left to validation.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from math import isfinite
from typing import Any

from toolrun_worker.arguments.converters import ConversionError, JsonSchema, get_json_type
from toolrun_worker.arguments.scalars import BOOLEAN_CONVERTER, INTEGER_CONVERTER, NUMBER_CONVERTER
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import from_json

NULL_TEXT = "null"

_CONVERTERS_BY_JSON_TYPE = {"integer": INTEGER_CONVERTER, "number": NUMBER_CONVERTER, "boolean": BOOLEAN_CONVERTER}


def parse_arguments_by_schema(string_arguments: dict[str, str], json_schema: Any) -> dict[str, Any]:
    """Parse each string as a type that its property allows. A string that matches no such type stays unchanged."""
    root_schema = json_schema if isinstance(json_schema, dict) else {}
    alternatives = iter_schema_alternatives(root_schema, root_schema)
    object_schema = next((subschema for _, subschema in alternatives if "properties" in subschema), root_schema)
    properties = object_schema["properties"] if isinstance(object_schema.get("properties"), dict) else {}
    extra_schema = object_schema.get("additionalProperties")
    return {
        name: _parse_string(string, list(iter_schema_alternatives(properties.get(name, extra_schema), root_schema)))
        for name, string in string_arguments.items()
    }


def coerce_scalar_strings(arguments: dict[str, Any], json_schema: Any) -> dict[str, Any]:
    """Return `arguments` with strings such as `"5"` parsed where the schema allows only numbers, booleans or null."""
    properties = json_schema.get("properties")
    if not isinstance(properties, dict):
        return arguments
    string_arguments = {
        name: value
        for name, value in arguments.items()
        if type(value) is str
        if {json_type for json_type, _ in iter_schema_alternatives(properties.get(name), json_schema)}
        <= {"null", *_CONVERTERS_BY_JSON_TYPE}
    }
    return arguments | parse_arguments_by_schema(string_arguments, json_schema) if string_arguments else arguments


def replace_null_text(arguments: dict[str, Any], json_schema: Any) -> dict[str, Any]:
    """Return `arguments` without the string `"null"` where the schema does not allow that string.

    Models often send it for an optional parameter. It becomes None if the property is nullable, and is otherwise
    omitted unless the property is required.
    """
    properties, required_names = json_schema.get("properties"), json_schema.get("required")
    replaced_arguments = dict(arguments)
    for name, value in arguments.items() if isinstance(properties, dict) else ():
        if value != NULL_TEXT:
            continue
        alternatives = list(iter_schema_alternatives(properties.get(name), json_schema))
        json_types = {json_type for json_type, _ in alternatives}
        if "any" in json_types or _parse_string(value, [*alternatives, ("null", {})]) is not None:
            continue
        if "null" in json_types:
            replaced_arguments[name] = None
        elif not (isinstance(required_names, list) and name in required_names):
            del replaced_arguments[name]
    return replaced_arguments


def iter_schema_alternatives(
    schema: Any, root_schema: JsonSchema, visited_ids: set[int] | None = None
) -> Iterator[tuple[str, JsonSchema]]:
    """Yield each JSON type that `schema` allows, or "any", with the subschema that allows it.

    A `$ref` is resolved in `root_schema`. `visited_ids` holds the `id` of each visited subschema, which ends a cycle.
    """
    visited_ids = set() if visited_ids is None else visited_ids
    if not isinstance(schema, dict):
        yield "any", {}
        return
    if id(schema) in visited_ids:
        return
    visited_ids.add(id(schema))
    options = [schema["const"]] if "const" in schema else schema.get("enum")
    subschemas = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(options, list):
        yield from ((get_json_type(option), {"enum": options}) for option in options)
    elif json_types := schema.get("type"):
        yield from (
            (str(json_type), schema) for json_type in (json_types if isinstance(json_types, list) else [json_types])
        )
    elif isinstance(subschemas, list):
        for subschema in subschemas:
            yield from iter_schema_alternatives(subschema, root_schema, visited_ids)
    elif isinstance(reference := schema.get("$ref"), str):
        target: Any = root_schema
        for segment in reference.split("/")[1:]:
            target = target.get(segment) if isinstance(target, dict) else None
        yield from iter_schema_alternatives(target, root_schema, visited_ids)
    else:
        yield "any", schema


def _parse_string(string: str, alternatives: list[tuple[str, JsonSchema]]) -> object:
    """Parse `string` as the first allowed type that matches: array or object, null, string, then other scalars."""
    json_types = {json_type for json_type, _ in alternatives}
    json_value: object = string
    with suppress(SerializationError):
        json_value = from_json(string)
    # "NaN" is not valid JSON, and "12e999" is more likely a hash than infinity.
    if isinstance(json_value, float) and not isfinite(json_value):
        json_value = string
    if isinstance(json_value, (list, dict)) and get_json_type(json_value) in json_types:
        return json_value
    string_schemas = [
        subschema
        for json_type, subschema in alternatives
        if json_type == "string" and string in subschema.get("enum", [string])
    ]
    # "null" stays a string if it is a valid one, which it is not for a format such as "date".
    if json_value is None and "null" in json_types and all("format" in subschema for subschema in string_schemas):
        return None
    if string_schemas:
        return string
    for json_type, converter in _CONVERTERS_BY_JSON_TYPE.items():
        if json_type in json_types:
            with suppress(ConversionError):
                is_integer_for_number = type(json_value) is int and converter is NUMBER_CONVERTER
                return (INTEGER_CONVERTER if is_integer_for_number else converter).convert_value(string, True)
    # Only an untyped property receives the JSON value.
    return string if json_types <= {"string", "null", "array", "object", *_CONVERTERS_BY_JSON_TYPE} else json_value
