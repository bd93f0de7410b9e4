"""The adapter for pydantic-ai: `@agent.tool`, `@agent.tool_plain`, `Tool` and `FunctionToolset`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, Registration, ResultParts, UnwrappedTool
from toolrun_worker.frameworks.argument_wrappers import unwrap_dict_handler
from toolrun_worker.frameworks.declarations import check_availability, list_reachable_instances, list_targets
from toolrun_worker.frameworks.placeholder_context import PlaceholderContext, create_call_context
from toolrun_worker.protocol.declarations import ToolDeclaration


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    function_schema = tool.function_schema
    # `Tool.from_schema` has a validator that accepts any dict. Its context is passed by position, with any annotation.
    if getattr(function_schema.validator, "title", "") not in ("any", "dict[any,any]"):
        return UnwrappedTool(tool.function, tool.description)
    if not tool.takes_ctx:
        return UnwrappedTool(tool.function, tool.description, function_schema.json_schema)
    return unwrap_dict_handler(
        function_schema.call,
        tool.description,
        function_schema.json_schema,
        create_call_context,
    )


def _list_registrations(instance: Any) -> Iterator[Registration]:
    context = PlaceholderContext("ctx")
    if _is_tool(instance) and instance.prepare:
        check = partial(check_availability, instance.prepare, context, instance.tool_def)
        yield Registration(list_targets(instance), check=check)
    if type(instance).__name__ in ("ApprovalRequiredToolset", "FilteredToolset"):
        for tool in filter(_is_tool, list_reachable_instances([instance.wrapped])):
            if hasattr(instance, "filter_func"):
                check = partial(check_availability, instance.filter_func, context, tool.tool_def)
                yield Registration(list_targets(tool), check=check)
            else:
                yield Registration(list_targets(tool), ToolDeclaration(needs_approval=True))


def _is_tool(instance: Any) -> bool:
    return hasattr(type(instance), "prepare_tool_def")


def _split_result(result: Any, tool: Any) -> ResultParts | None:
    """A model never receives the `metadata` of a `ToolReturn`."""
    if type(result).__name__ != "ToolReturn":
        return None
    extra_content = [result.content] if isinstance(result.content, str) else result.content or []
    return ResultParts([result.return_value, *extra_content])


ADAPTER = FrameworkAdapter(
    builder_names=("Tool", "Tool.from_schema"),
    unwrap_tool=_unwrap_tool,
    get_member_tools=lambda container: getattr(getattr(container, "_function_toolset", container), "tools", None),
    injected_parameters={"RunContext": create_call_context},
    list_registrations=_list_registrations,
    split_result=_split_result,
    distributions_by_module={"pydantic_ai": "pydantic-ai"},
)
