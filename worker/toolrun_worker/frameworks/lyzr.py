"""The adapter for Lyzr: `Tool(name=..., parameters=..., function=...)`."""

from __future__ import annotations

from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, UnwrappedTool


def _remove_inferred_properties(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return `schema` with `{}` for each property that Lyzr inferred, since the inferred types are often wrong.

    Returns None if every property was inferred.
    """
    properties = schema.get("properties")
    if not isinstance(properties, dict) or not properties:
        return schema
    inferred_names = {
        name for name, property_schema in properties.items() if _is_inferred_property(name, property_schema)
    }
    if len(inferred_names) == len(properties):
        return None
    return {**schema, "properties": {name: {} if name in inferred_names else properties[name] for name in properties}}


def _is_inferred_property(name: str, property_schema: object) -> bool:
    return (
        isinstance(property_schema, dict)
        and property_schema.keys() == {"type", "description"}
        and str(property_schema["description"]).replace(":", "") == f"Parameter {name}"
    )


ADAPTER = FrameworkAdapter(
    builder_names=("Tool",),
    unwrap_tool=lambda tool: UnwrappedTool(
        tool.function, tool.description, _remove_inferred_properties(tool.parameters)
    ),
    distributions_by_module={"lyzr": "lyzr-adk"},
)
