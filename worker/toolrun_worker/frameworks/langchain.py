"""The adapter for LangChain: `@tool`, `BaseTool`, `Tool` and `StructuredTool.from_function`."""

from __future__ import annotations

from typing import Any

from toolrun_worker.attribution.progress import send_progress
from toolrun_worker.frameworks.adapter import (
    FrameworkAdapter,
    InjectionRequest,
    Registration,
    ResultParts,
    UnwrappedTool,
)
from toolrun_worker.frameworks.placeholder_context import PlaceholderContext
from toolrun_worker.protocol.declarations import ToolDeclaration


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or _select_run_method(tool)
    # A model that LangChain inferred is less precise than the function's signature, so it is ignored.
    is_inferred = getattr(tool.args_schema, "__module__", "").startswith("langchain_core.")
    return UnwrappedTool(function, tool.description, None if is_inferred else tool.args_schema)


def _select_run_method(tool: Any) -> Any:
    # LangChain requires `_run`, so an async-only tool defines a stub that only raises `NotImplementedError`.
    is_stub = getattr(tool._run, "__code__", _select_run_method.__code__).co_names == ("NotImplementedError",)
    return tool._arun if is_stub and not tool._arun.__module__.startswith("langchain_core.") else tool._run


def _create_runtime(request: InjectionRequest) -> PlaceholderContext:
    return PlaceholderContext(
        request.parameter_name,
        tool_call_id=request.call_id,
        config={"configurable": {}},
        stream_writer=lambda chunk: send_progress(message=chunk),
    )


def _list_registrations(instance: Any) -> list[Registration]:
    """`HumanInTheLoopMiddleware` holds the names of the tools that need approval."""
    tool_names = tuple(getattr(instance, "__dict__", {}).get("interrupt_on") or ())
    return [Registration(tool_names, ToolDeclaration(needs_approval=True))] if tool_names else []


def _split_result(result: Any, tool: Any) -> ResultParts | None:
    """A model never receives an artifact."""
    if type(result).__name__ == "ToolMessage":
        return ResultParts(result.content, is_error=result.status == "error")
    if getattr(tool, "response_format", None) == "content_and_artifact":
        if not isinstance(result, tuple) or len(result) != 2:
            return ResultParts("a `content_and_artifact` tool must return a tuple of two items", is_error=True)
        return ResultParts(result[0])
    is_block_list = isinstance(result, list) and all(isinstance(item, dict) and "type" in item for item in result)
    return ResultParts(result) if is_block_list and any("image" in str(item["type"]) for item in result) else None


ADAPTER = FrameworkAdapter(
    base_class_names=("BaseTool", "StructuredTool", "Tool"),
    builder_names=("Tool", "StructuredTool", "from_function"),
    has_prebuilt_tools=True,
    unwrap_tool=_unwrap_tool,
    injected_parameters={
        "RunnableConfig": lambda request: {"configurable": {}},
        "run_manager": lambda request: None,
        "BaseCallbackManager": lambda request: None,
        "ToolRuntime": _create_runtime,
        "InjectedToolCallId": lambda request: request.call_id,
        "InjectedToolArg": None,
    },
    list_registrations=_list_registrations,
    split_result=_split_result,
    distributions_by_module={
        "langchain": "langchain",
        "langchain_classic": "langchain-classic",
        "langchain_community": "langchain-community",
        "langchain_core": "langchain-core",
        "langchain_text_splitters": "langchain-text-splitters",
        "langgraph": "langgraph",
    },
)
