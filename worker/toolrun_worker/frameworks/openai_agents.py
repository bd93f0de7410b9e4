"""The adapter for the OpenAI Agents SDK: `@function_tool` and `FunctionTool`."""

from __future__ import annotations

import inspect
import json
from functools import partial
from typing import Any

from toolrun_worker.frameworks.adapter import (
    FrameworkAdapter,
    InjectionRequest,
    Registration,
    UnwrappedTool,
    get_agent_tools,
)
from toolrun_worker.frameworks.argument_wrappers import unwrap_dict_handler
from toolrun_worker.frameworks.declarations import check_availability
from toolrun_worker.frameworks.placeholder_context import PlaceholderContext
from toolrun_worker.serialization import to_json


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    # `on_invoke_tool` converts an exception into a result, so call the function directly if it can be found.
    if function := getattr(tool, "__wrapped__", None) or _find_function_in_closure(tool.on_invoke_tool):
        return UnwrappedTool(function, tool.description)

    return unwrap_dict_handler(
        lambda arguments, context: tool.on_invoke_tool(context, json.dumps(arguments)),
        tool.description,
        tool.params_json_schema,
        _create_context,
    )


def _create_context(request: InjectionRequest) -> PlaceholderContext:
    return PlaceholderContext(
        request.parameter_name,
        tool_name=request.tool_name,
        tool_call_id=request.call_id,
        tool_arguments=to_json(request.arguments).decode(),
    )


def _find_function_in_closure(invoker: Any) -> Any:
    """Return the tool's function, or None. SDK versions without `__wrapped__` keep it in two nested closures."""
    invoker = getattr(invoker, "_invoke_tool_impl", invoker)
    closure_variables = inspect.getclosurevars(invoker).nonlocals if inspect.isfunction(invoker) else {}
    inner_invoker = closure_variables.get("_on_invoke_tool_impl")
    return _find_function_in_closure(inner_invoker) if inner_invoker else closure_variables.get("the_func")


def _list_registrations(instance: Any) -> list[Registration]:
    if not hasattr(instance, "on_invoke_tool") or (is_enabled := getattr(instance, "is_enabled", True)) is True:
        return []
    predicate = is_enabled if callable(is_enabled) else lambda context, agent: is_enabled
    check = partial(check_availability, predicate, PlaceholderContext("context"), PlaceholderContext("agent"))
    return [Registration((instance,), check=check)]


ADAPTER = FrameworkAdapter(
    builder_names=("FunctionTool",),
    unwrap_tool=_unwrap_tool,
    get_member_tools=get_agent_tools,
    injected_parameters={"RunContextWrapper": _create_context, "ToolContext": _create_context},
    list_registrations=_list_registrations,
    distributions_by_module={"agents": "openai-agents"},
)
