"""The adapter for smolagents: `@tool`, and `Tool` with `inputs` and `forward`."""

from __future__ import annotations

import inspect
from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, UnwrappedTool


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    if type(tool).__module__ == "smolagents.tools" and hasattr(tool.forward, "__wrapped__"):
        return UnwrappedTool(tool.forward.__wrapped__, tool.description)
    if not getattr(tool, "is_initialized", False):
        tool.setup()
    parameters = inspect.signature(tool.forward).parameters
    optional_names = {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
    schema = {
        "type": "object",
        "properties": {name: _build_property_schema(declaration) for name, declaration in tool.inputs.items()},
        "required": [name for name in tool.inputs if name not in optional_names],
    }
    return UnwrappedTool(tool.forward, tool.description, schema)


def _build_property_schema(declaration: dict[str, Any]) -> dict[str, Any]:
    """Convert an entry of `inputs`, which extends JSON Schema with `nullable` and three types, to JSON Schema."""
    schema = {key: value for key, value in declaration.items() if key not in ("type", "nullable")}
    type_names = [declaration["type"]] if isinstance(declaration["type"], str) else [*declaration["type"]]
    if {"any", "image", "audio"}.isdisjoint(type_names):
        type_names += ["null"] if declaration.get("nullable") and "null" not in type_names else []
        schema["type"] = type_names[0] if len(type_names) == 1 else type_names
    return schema


ADAPTER = FrameworkAdapter(
    base_class_names=("Tool", "PipelineTool"),
    has_prebuilt_tools=True,
    unwrap_tool=_unwrap_tool,
    distributions_by_module={"smolagents": "smolagents"},
)
