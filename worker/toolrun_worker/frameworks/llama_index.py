"""The adapter for LlamaIndex: `FunctionTool`, other tool classes, and `BaseToolSpec`."""

from __future__ import annotations

from typing import Any

from toolrun_worker.frameworks.adapter import FrameworkAdapter, UnwrappedTool, ValueFactory
from toolrun_worker.frameworks.argument_wrappers import unwrap_dict_handler
from toolrun_worker.frameworks.placeholder_context import create_placeholder


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    metadata = tool.metadata
    if not hasattr(tool, "real_fn"):

        async def call_tool(arguments: dict[str, Any], context: None) -> object:
            return (await tool.acall(**arguments)).content

        return unwrap_dict_handler(call_tool, metadata.description, metadata.get_parameters_dict(), None)
    # The default description is the signature followed by the docstring. It is ignored, and so is an inferred model.
    is_default_description = metadata.description.startswith(f"{metadata.name}(")
    is_inferred = getattr(metadata.fn_schema, "__module__", "llama_index.core.").startswith("llama_index.core.")
    return UnwrappedTool(
        tool.real_fn,
        None if is_default_description else metadata.description,
        None if is_inferred else metadata.fn_schema,
        {name: _create_constant_factory(value) for name, value in tool.partial_params.items()},
    )


def _create_constant_factory(value: object) -> ValueFactory:
    return lambda request: value


def _get_member_tools(container: Any) -> dict[str, Any] | None:
    tools = container.to_tool_list() if hasattr(container, "to_tool_list") else getattr(container, "tools", None)
    return tools and {tool.metadata.name: tool for tool in tools}


ADAPTER = FrameworkAdapter(
    base_class_names=("BaseTool", "AsyncBaseTool"),
    builder_names=(
        "FunctionTool",
        "FunctionTool.from_defaults",
        "QueryEngineTool",
        "QueryEngineTool.from_defaults",
        "RetrieverTool",
        "RetrieverTool.from_defaults",
    ),
    toolkit_class_names=("BaseToolSpec",),
    unwrap_tool=_unwrap_tool,
    get_member_tools=_get_member_tools,
    injected_parameters={"Context": create_placeholder},
    distributions_by_module={"llama_index.core": "llama-index-core"},
)
