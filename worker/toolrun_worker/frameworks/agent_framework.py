"""The adapter for Microsoft Agent Framework: `@tool` and `FunctionTool`."""

from __future__ import annotations

from types import MethodType
from typing import Any

from toolrun_worker.errors import ToolLoadError
from toolrun_worker.frameworks.adapter import FrameworkAdapter, UnwrappedTool
from toolrun_worker.frameworks.argument_wrappers import wrap_with_model_dump
from toolrun_worker.frameworks.placeholder_context import create_placeholder


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    if getattr(tool, "func", None) is None:
        raise ToolLoadError(f"this {type(tool).__name__} has no function to run: pass one as `func`")
    function = wrap_with_model_dump(tool.func, exclude_unset=True)
    declared_schema = (tool.input_model or tool.parameters()) if tool._input_model_explicitly_provided else None
    return UnwrappedTool(
        function if tool._instance is None else MethodType(function, tool._instance),
        tool.description,
        declared_schema,
        {tool._context_parameter_name: create_placeholder} if tool._context_parameter_name else {},
    )


def _get_member_tools(agent: Any) -> dict[str, Any] | None:
    tools = getattr(agent, "default_options", {}).get("tools")
    return tools and {getattr(tool, "name", ""): tool for tool in tools}


ADAPTER = FrameworkAdapter(
    builder_names=("FunctionTool",),
    unwrap_tool=_unwrap_tool,
    get_member_tools=_get_member_tools,
    injected_parameters={"FunctionInvocationContext": create_placeholder},
    distributions_by_module={"agent_framework": "agent-framework-core"},
)
