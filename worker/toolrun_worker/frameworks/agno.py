"""The adapter for Agno: `@tool`, `Function` and `Toolkit`."""

from __future__ import annotations

import inspect
from types import MethodType
from typing import Any

from toolrun_worker.arguments.signatures import get_parameters
from toolrun_worker.frameworks.adapter import (
    FrameworkAdapter,
    ResultParts,
    UnwrappedTool,
    ValueFactory,
    get_agent_tools,
)
from toolrun_worker.frameworks.placeholder_context import create_placeholder

_FACTORIES_BY_PARAMETER_NAME: dict[str, ValueFactory] = {
    **dict.fromkeys(("agent", "team", "run_context"), create_placeholder),
    # The media that the user attached to the run.
    **dict.fromkeys(("images", "videos", "audios", "files"), lambda request: None),
}


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    function = _remove_library_wrappers(tool.entrypoint)
    # Agno wraps the function when it infers the schema, so an unwrapped function with a schema has declared it.
    is_declared = (function is tool.entrypoint or _is_variadic(function)) and tool.parameters.get("properties")
    return UnwrappedTool(function, tool.description, tool.parameters if is_declared else None)


def _remove_library_wrappers(function: Any) -> Any:
    """Remove the wrappers for logging and validation. The latter would reject a placeholder for `RunContext`."""
    while getattr(function, "__globals__", {}).get("__name__", "").startswith(("agno.tools.", "pydantic.")):
        if function.__code__.co_name == "bound":
            # A toolkit binds a decorated method with a closure.
            variables = inspect.getclosurevars(function).nonlocals
            return MethodType(_remove_library_wrappers(variables["func"]), variables["instance"])
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


def _is_variadic(function: Any) -> bool:
    return any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in get_parameters(function))


def _unwrap_function(function: Any) -> UnwrappedTool | None:
    # The function may not be meant for Agno, so a parameter such as `team: str` stays an ordinary one.
    factories = {
        parameter.name: _FACTORIES_BY_PARAMETER_NAME[parameter.name]
        for parameter in get_parameters(function)
        if parameter.name in _FACTORIES_BY_PARAMETER_NAME
        if parameter.annotation is Any or "agno." in repr(parameter.annotation)
    }
    return UnwrappedTool(function, injected_parameters=factories) if factories else None


def _get_member_tools(container: Any) -> dict[str, Any] | None:
    if hasattr(container, "functions"):
        return {**getattr(container, "async_functions", {}), **container.functions}
    return get_agent_tools(container)


def _split_result(result: Any, tool: Any) -> ResultParts | None:
    if type(result).__name__ != "ToolResult":
        return None
    media = [item for name in ("images", "audios", "videos", "files") for item in getattr(result, name, None) or ()]
    return ResultParts([result.content, *media], is_error=getattr(result, "is_error", False))


ADAPTER = FrameworkAdapter(
    builder_names=("Function", "Function.from_callable"),
    toolkit_class_names=("Toolkit",),
    injects_into_functions=True,
    unwrap_tool=_unwrap_tool,
    unwrap_function=_unwrap_function,
    get_member_tools=_get_member_tools,
    injected_parameters={
        **_FACTORIES_BY_PARAMETER_NAME,
        **dict.fromkeys(("Agent", "Team", "RunContext", "FunctionCall"), create_placeholder),
    },
    split_result=_split_result,
    distributions_by_module={"agno": "agno"},
)
