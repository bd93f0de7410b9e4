"""The adapter for Google's Agent Development Kit: ordinary functions, `FunctionTool` and `BaseTool`."""

from __future__ import annotations

from typing import Any

from toolrun_worker.errors import ToolLoadError
from toolrun_worker.frameworks.adapter import FrameworkAdapter, InjectionRequest, UnwrappedTool, get_agent_tools
from toolrun_worker.frameworks.argument_wrappers import unwrap_dict_handler
from toolrun_worker.frameworks.placeholder_context import PlaceholderContext


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    if function := getattr(tool, "func", None):
        return UnwrappedTool(function, tool.description)
    if (declaration := tool._get_declaration()) is None:
        raise ToolLoadError(f"{type(tool).__name__} declares no function, so only ADK can run it: remove it")
    schema = declaration.parameters_json_schema or {"type": "object", "properties": {}}
    if declaration.parameters:
        schema = declaration.parameters.json_schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    return unwrap_dict_handler(
        lambda arguments, context: tool.run_async(args=arguments, tool_context=context),
        declaration.description or tool.description,
        schema,
        _create_context,
    )


def _create_context(request: InjectionRequest) -> PlaceholderContext:
    return PlaceholderContext(request.parameter_name, function_call_id=request.call_id)


ADAPTER = FrameworkAdapter(
    base_class_names=("BaseTool",),
    builder_names=("FunctionTool", "LongRunningFunctionTool"),
    mixes_functions_and_builders=True,
    injects_into_functions=True,
    unwrap_tool=_unwrap_tool,
    unwrap_function=lambda function: UnwrappedTool(function, injected_parameters={"tool_context": _create_context}),
    get_member_tools=get_agent_tools,
    injected_parameters=dict.fromkeys(("tool_context", "ToolContext", "CallbackContext", "Context"), _create_context),
    distributions_by_module={"google.adk": "google-adk", "google.genai": "google-genai"},
)
