"""The adapter for PraisonAI: `@tool` and `BaseTool`, with `run` or only `_run`."""

from __future__ import annotations

from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, Registration, UnwrappedTool, get_agent_tools
from toolrun_worker.frameworks.declarations import check_availability


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    if function := getattr(tool, "_func", None):
        return UnwrappedTool(_wrap_with_result_conversion(function), tool.description)
    return UnwrappedTool(
        _wrap_with_result_conversion(tool.run),
        tool.description,
        type(tool).parameters or _get_declared_parameters(tool),
    )


def _get_declared_parameters(tool: Any) -> Any:
    """Return the instance's `parameters` schema, or None if it equals the schema that PraisonAI infers."""
    infer_schema = getattr(tool, "_generate_parameters_schema", None)
    return tool.parameters if infer_schema and tool.parameters and tool.parameters != infer_schema() else None


def _wrap_with_result_conversion(function: Any) -> Any:
    """Wrap `function` so that a `ToolResult` is returned as a dict."""

    def convert_result(result: Any) -> Any:
        return result.to_dict() if type(result).__name__ == "ToolResult" else result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return convert_result(await function(*args, **kwargs))

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return convert_result(function(*args, **kwargs))

    return wraps(function)(call_async if iscoroutinefunction(function) else call_sync)


def _list_registrations(instance: Any) -> list[Registration]:
    if not hasattr(type(instance), "check_availability"):
        return []
    return [Registration((instance,), check=partial(check_availability, lambda: instance.check_availability()[0]))]


ADAPTER = FrameworkAdapter(
    base_class_names=("BaseTool",),
    builder_names=("FunctionTool",),
    has_prebuilt_tools=True,
    mixes_functions_and_classes=True,
    unwrap_tool=_unwrap_tool,
    get_member_tools=get_agent_tools,
    # Outside an agent's run, PraisonAI passes an empty dict, even if the parameter has a default.
    injected_parameters={"Injected": lambda request: {}},
    list_registrations=_list_registrations,
    distributions_by_module={
        "praisonai": "praisonai",
        "praisonai_tools": "praisonai-tools",
        "praisonaiagents": "praisonaiagents",
    },
)
