"""The adapter for the Claude Agent SDK: `@tool(name, description, input_schema)` and `SdkMcpTool`."""

from __future__ import annotations

import sys
from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, ResultParts, UnwrappedTool
from toolrun_worker.frameworks.argument_wrappers import unwrap_dict_handler
from toolrun_worker.frameworks.mcp_registrations import read_tool_registration


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    # `input_schema` is a JSON Schema, a `TypedDict` or a dict of Python types.
    schema = sys.modules["claude_agent_sdk"]._build_input_schema(tool)
    return unwrap_dict_handler(lambda arguments, context: tool.handler(arguments), tool.description, schema, None)


def _split_result(result: Any, tool: Any) -> ResultParts | None:
    is_result = isinstance(result, dict) and isinstance(result.get("content"), list)
    return ResultParts(result["content"], is_error=bool(result.get("is_error"))) if is_result else None


ADAPTER = FrameworkAdapter(
    builder_names=("SdkMcpTool",),
    passes_argument_dict=True,
    unwrap_tool=_unwrap_tool,
    list_registrations=lambda instance: [read_tool_registration(instance)] if hasattr(instance, "handler") else [],
    split_result=_split_result,
    distributions_by_module={"claude_agent_sdk": "claude-agent-sdk"},
)
