"""Adds parameter descriptions from a Google, NumPy or Sphinx docstring to a JSON Schema.

The input comes from a worker and is untrusted, so every type is checked and every size is bounded.
"""

from typing import Any

from toolrun_runtimes.formatting import log_warning

# The regular expressions of `docstring_parser` take quadratic time or worse on a long line.
_MAX_DOCSTRING_LENGTH = 20_000
_MAX_LINE_LENGTH = 1_000
_MAX_WARNING_COUNT = 20


def apply_docstring_descriptions(describe_response: object) -> dict[str, Any]:
    """Return the `description` and `input_schema` of `describe_response`, completed from its `docstring`.

    A description that the tool declares takes precedence over the docstring. A field of the wrong type is replaced
    by an empty default. The `warnings` of the response, about annotations that the worker cannot check, are logged.
    """
    describe_response = describe_response if isinstance(describe_response, dict) else {}
    warnings = describe_response.get("warnings")
    for warning in warnings[:_MAX_WARNING_COUNT] if isinstance(warnings, list) else ():
        if isinstance(warning, str):
            log_warning(f"{warning[:_MAX_LINE_LENGTH]}.")
    description, schema, docstring = map(describe_response.get, ("description", "input_schema", "docstring"))
    description = description if isinstance(description, str) else ""
    schema = schema if isinstance(schema, dict) else {"type": "object"}
    properties = schema.get("properties")
    if isinstance(docstring, str) and isinstance(properties, dict):
        leading_text, parameter_descriptions = _parse_docstring(docstring)
        description = leading_text if description == docstring else description
        schema = schema | {"properties": properties | _add_missing_descriptions(properties, parameter_descriptions)}
    return {"description": description, "input_schema": schema}


def _add_missing_descriptions(properties: dict[str, Any], parameter_descriptions: dict[str, str]) -> dict[str, Any]:
    """Return updated copies of only those `properties` that gain a description."""
    return {
        name: property_schema | {"description": parameter_descriptions[name]}
        for name, property_schema in properties.items()
        if name in parameter_descriptions and isinstance(property_schema, dict) and "description" not in property_schema
    }


def _parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the text before the first section, and the parameter descriptions by name."""
    lines = docstring[:_MAX_DOCSTRING_LENGTH].splitlines()
    if len(docstring) > _MAX_DOCSTRING_LENGTH or len(lines) < 2 or max(map(len, lines)) > _MAX_LINE_LENGTH:
        return docstring, {}
    # Deferred to reduce start-up time: a one-line docstring does not need the parser.
    from docstring_parser import parse

    try:
        # The parser dedents every line except the first. Without the newline, a section that starts on the first line
        # would lose the indentation of its body.
        parsed_docstring = parse("\n" + docstring)
    except Exception:
        return docstring, {}
    parameter_descriptions = {
        name.strip(" *\\"): parameter.description.strip()
        for parameter in parsed_docstring.params
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    return (parsed_docstring.description or "").strip() or docstring, parameter_descriptions
