"""The adapter for FastMCP and the MCP SDK. In most versions, `@server.tool` returns the function unchanged."""

from __future__ import annotations

import inspect
import sys
import weakref
from functools import wraps
from typing import Any

from toolrun_worker.attribution.progress import send_progress
from toolrun_worker.frameworks.adapter import FrameworkAdapter, ResultParts, UnwrappedTool
from toolrun_worker.frameworks.mcp_registrations import list_mcp_registrations
from toolrun_worker.frameworks.placeholder_context import PlaceholderContext, log_to_stderr


class _LoggingContext(PlaceholderContext):
    """A `Context` whose logging methods write to stderr, and whose progress goes to the host."""

    debug = info = warning = error = log = staticmethod(log_to_stderr)
    # The libraries read these two while they resolve dependencies.
    is_background_task = False
    protocol_version = None

    async def report_progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        send_progress(progress, total, message)

    @property
    def _request_state(self) -> dict[str, object]:
        """FastMCP reads this when the tool calls a server in the same process."""
        return {}


def _unwrap_tool(tool: Any) -> UnwrappedTool:
    unwrapped = _unwrap_function(tool.fn)
    return UnwrappedTool(unwrapped.function if unwrapped else tool.fn, tool.description)


def _unwrap_function(function: Any) -> UnwrappedTool | None:
    context_module, server = sys.modules.get("fastmcp.server.context"), _find_server(function)
    if context_module and (server or hasattr(function, "__fastmcp__")):
        # `get_context()` and `CurrentContext()` return the value of this variable.
        # FastMCP reads `request_context` when the tool is a client of a server in the same process.
        attributes = {"request_context": None} | ({"fastmcp": server} if server else {})
        context_module._current_context.set(_LoggingContext("get_context()", **attributes))
    wrapper = _wrap_with_dependencies(function) or _wrap_with_resolvers(function)
    return wrapper and UnwrappedTool(wrapper)


def _find_server(function: Any) -> Any:
    module_values = getattr(inspect.unwrap(function), "__globals__", {}).values()
    return next((value for value in module_values if type(value).__name__ == "FastMCP"), None)


def _wrap_with_dependencies(function: Any) -> Any:
    """Return a wrapper in which FastMCP resolves `Depends(...)` and the like, or None if `function` has none."""
    library: Any = sys.modules.get("fastmcp.server.dependencies")
    if not hasattr(library, "get_dependency_parameters"):
        return None
    try:
        dependencies = library.get_dependency_parameters(function).values()
    except NameError:
        # An annotation needs a `TYPE_CHECKING` import, so FastMCP cannot have registered the function.
        return None
    if all(type(dependency).__name__.endswith("CurrentContext") for dependency in dependencies):
        return None
    resolving_function = library.without_injected_parameters(library.transform_context_annotations(function))
    server = _find_server(function)

    @wraps(function)
    async def call_with_dependencies(**arguments: object) -> object:
        # `Progress()` and `CurrentFastMCP()` need the server.
        library._current_server.set(server and weakref.ref(server))
        return await resolving_function(**arguments)

    call_with_dependencies.__signature__ = resolving_function.__signature__  # type: ignore[attr-defined]
    return call_with_dependencies


def _wrap_with_resolvers(function: Any) -> Any:
    """Return a wrapper in which the MCP SDK resolves `Annotated[T, Resolve(...)]`, or None if `function` has none."""
    library: Any = sys.modules.get("mcp.server.mcpserver.resolve")
    if not (resolved_parameters := library and library.find_resolved_parameters(function)):
        return None
    parameters = inspect.signature(function).parameters
    plans = library.build_resolver_plans(resolved_parameters, parameters.keys() - resolved_parameters.keys())
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    @wraps(function)
    async def call_with_resolvers(**arguments: object) -> object:
        from asyncio import to_thread

        context = _LoggingContext("context")
        arguments |= await library.resolve_arguments(resolved_parameters, plans, defaults | arguments, context)
        result = await to_thread(function, **arguments)
        return await result if inspect.isawaitable(result) else result

    return call_with_resolvers


def _split_result(result: Any, tool: Any) -> ResultParts | None:
    if not any(base.__name__ in ("ToolResult", "CallToolResult") for base in type(result).__mro__):
        return None
    # Version 1 of the SDK uses the field names of the protocol.
    fields = vars(result)
    structured_content = fields.get("structured_content", fields.get("structuredContent"))
    return ResultParts(list(result.content), structured_content, bool(fields.get("is_error", fields.get("isError"))))


ADAPTER = FrameworkAdapter(
    builder_names=("Tool.from_function", "FunctionTool.from_function", "mcp_tool"),
    unwrap_tool=_unwrap_tool,
    unwrap_function=_unwrap_function,
    injected_parameters={
        "Context": lambda request: _LoggingContext(request.parameter_name, request_id=request.call_id),
        # The wrappers above supply these.
        **dict.fromkeys(("Depends", "Shared", "Resolve", "Progress", "TokenClaim")),
        **dict.fromkeys(f"Current{name}" for name in ("AccessToken", "Context", "FastMCP", "Headers", "Request")),
    },
    list_registrations=list_mcp_registrations,
    split_result=_split_result,
    # Version 2 of the SDK has no `mcp.server.fastmcp`.
    distributions_by_module={"fastmcp": "fastmcp", "mcp": "mcp", "mcp.server.fastmcp": "mcp<2"},
)
