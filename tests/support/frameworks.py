"""Compares toolrun's names, schemas and results with those that a framework itself gives for the same file.

The tool file defines `async def _get_schemas()` and `async def _call_tool(name, arguments)` with the framework's own
API. `QUERY_TOOL_SOURCE` adds a tool that calls them, so that the framework is imported only once, and in the sandbox.
"""

import json
from contextlib import suppress

from toolrun_worker.arguments.string_arguments import iter_schema_alternatives

QUERY_TOOL_NAME = "query_library"
QUERY_TOOL_SOURCE = f"""
def tool_plain(function): return function

@tool_plain
async def {QUERY_TOOL_NAME}(calls: dict):
    return await _get_schemas(), {{name: await _call_tool(name, arguments) for name, arguments in calls.items()}}
"""


def assert_matches_library(executor, calls):
    """Assert that both offer the same tools and parameters, and give the same result for each of `calls`."""
    schemas, results = executor.run(QUERY_TOOL_NAME, {"calls": calls})
    offered_names = {entry["function"]["name"] for entry in executor.schemas("openai")} - {QUERY_TOOL_NAME}
    # The model APIs do not accept a space in a name.
    assert offered_names == {name.replace(" ", "_") for name in schemas}
    for name, expected_schema in schemas.items():
        assert _summarize_schema(executor.describe(name).input_schema) == _summarize_schema(expected_schema), name
    for name, arguments in calls.items():
        assert _parse_result(executor.run(name, arguments)) == _parse_result(results[name]), name


def _summarize_schema(schema):
    """Return the required names and each property's JSON types. Frameworks differ in whether they include null."""
    json_types = {
        name: {json_type for json_type, _ in iter_schema_alternatives(property_schema, schema)} - {"null"}
        for name, property_schema in schema.get("properties", {}).items()
    }
    return set(schema.get("required") or ()), json_types


def _parse_result(result):
    """Parse `result` if it is JSON text, which is how many frameworks pass a result to a model."""
    with suppress(TypeError, ValueError):
        return json.loads(result)
    return result
