"""The adapter for Strands Agents: `@tool`, and a module with a `TOOL_SPEC`."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from typing import Any

from toolrun_worker.attribution.progress import send_progress
from toolrun_worker.frameworks.adapter import FrameworkAdapter, InjectionRequest, ResultParts, UnwrappedTool
from toolrun_worker.frameworks.argument_wrappers import unwrap_dict_handler, wrap_with_model_dump
from toolrun_worker.frameworks.placeholder_context import PlaceholderContext, create_placeholder


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    function, spec, metadata = tool._tool_func, tool.tool_spec, getattr(tool, "_metadata", None)
    if metadata is None:
        return _unwrap_spec_function(function, spec)
    if inspect.isasyncgenfunction(function):
        function = _wrap_with_last_item(function)
    inferred_spec = metadata.extract_metadata()
    return UnwrappedTool(
        function if getattr(metadata, "_typed_input", False) else wrap_with_model_dump(function),
        None if spec["description"] == inferred_spec["description"] else spec["description"],
        None if spec["inputSchema"] == inferred_spec["inputSchema"] else _get_input_schema(spec),
        {metadata._context_param: _create_context} if metadata._context_param else {},
    )


def _create_tool_object(function: Any) -> object:
    spec = getattr(inspect.unwrap(function), "__globals__", {}).get("TOOL_SPEC")
    is_spec_function = isinstance(spec, dict) and spec.get("name") == function.__name__
    tool_class = sys.modules["strands.tools.tools"].PythonAgentTool
    return tool_class(function.__name__, spec, function) if is_spec_function else None


def _unwrap_spec_function(function: Any, spec: Any) -> UnwrappedTool:
    """Unwrap a function that receives a `ToolUse`, whose input `spec` declares."""

    async def call_function(arguments: dict[str, Any], context: Any) -> object:
        from asyncio import to_thread

        result = await to_thread(function, context.tool_use)
        return await result if inspect.isawaitable(result) else result

    return unwrap_dict_handler(call_function, spec.get("description"), _get_input_schema(spec), _create_context)


def _get_input_schema(spec: Any) -> Any:
    return spec["inputSchema"].get("json", spec["inputSchema"])


def _wrap_with_last_item(function: Any) -> Any:
    """Wrap an asynchronous generator function. Its last item is the result, and the others only report progress."""

    @wraps(function)
    async def get_last_item(*args: Any, **kwargs: Any) -> object:
        last_item = None
        async for item in function(*args, **kwargs):
            # Which item is the last is known only afterwards.
            if last_item is not None:
                send_progress(message=last_item)
            last_item = item
        return last_item

    return get_last_item


def _create_context(request: InjectionRequest) -> PlaceholderContext:
    tool_use = {"toolUseId": request.call_id, "name": request.tool_name, "input": request.arguments}
    return PlaceholderContext(request.parameter_name, tool_use=tool_use)


def _split_result(result: Any, tool: Any) -> ResultParts | None:
    if not (isinstance(result, dict) and "status" in result and isinstance(result.get("content"), list)):
        return None
    return ResultParts(list(map(_get_block_value, result["content"])), is_error=result["status"] == "error")


def _get_block_value(block: Any) -> object:
    match block:
        case {"text": value} | {"json": value} | {"image": {"source": {"bytes": value}}}:
            return value
    return block


ADAPTER = FrameworkAdapter(
    builder_names=("PythonAgentTool",),
    unwrap_tool=_unwrap_tool,
    create_tool_object=_create_tool_object,
    get_member_tools=lambda agent: getattr(getattr(agent, "tool_registry", None), "registry", None),
    injected_parameters={"agent": create_placeholder, "ToolContext": _create_context},
    split_result=_split_result,
    distributions_by_module={"strands": "strands-agents", "strands_tools": "strands-agents-tools"},
)
