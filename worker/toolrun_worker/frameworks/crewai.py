"""The adapter for CrewAI: `@tool` and `BaseTool`."""

from __future__ import annotations

from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, UnwrappedTool, get_agent_tools


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    function = getattr(tool, "func", None) or tool._run
    # Some versions prepend the tool's name and schema to the author's description.
    description = tool.description.rpartition("\nTool Description: ")[2]
    # A model that CrewAI inferred is less precise than the function's signature, so it is ignored.
    is_inferred = tool.args_schema.__module__.partition(".")[0] in ("crewai", "abc")
    return UnwrappedTool(function, description, None if is_inferred else tool.args_schema)


ADAPTER = FrameworkAdapter(
    base_class_names=("BaseTool",),
    builder_names=("Tool", "from_function"),
    has_prebuilt_tools=True,
    unwrap_tool=_unwrap_tool,
    get_member_tools=get_agent_tools,
    distributions_by_module={"crewai": "crewai", "crewai_tools": "crewai-tools"},
)
