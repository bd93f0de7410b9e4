"""What FastMCP and the MCP SDK record about a tool: its title, annotations, output schema, visibility and auth."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from toolrun_worker.frameworks.adapter import Registration
from toolrun_worker.frameworks.declarations import check_availability, list_reachable_instances, list_targets
from toolrun_worker.protocol.declarations import ToolDeclaration

_AUTH_REASON = "it is behind an authorization check"


def list_mcp_registrations(instance: Any) -> Iterator[Registration]:
    """Yield the registrations of a server, a provider, a tool object, or the options of FastMCP's plain `@tool`."""
    if _is_tool(instance) or type(instance).__name__ == "ToolMeta":
        yield read_tool_registration(instance)
    elif hasattr(instance, "transforms"):
        yield from _list_hidden_tools(instance)


def _is_tool(instance: Any) -> bool:
    return hasattr(instance, "fn") and hasattr(instance, "parameters") and hasattr(instance, "run")


def read_tool_registration(tool: Any) -> Registration:
    """Return the registration of an object that has some of the attributes of FastMCP's `Tool`."""
    annotations = getattr(tool, "annotations", None)
    if annotations is not None and not isinstance(annotations, dict):
        annotations = annotations.model_dump(mode="json", by_alias=True, exclude_none=True)
    # A client checks each result against the output schema, so only the library's own conversion can be relied on.
    convert_result = getattr(getattr(tool, "fn_metadata", tool), "convert_result", None)
    output_schema = getattr(tool, "output_schema", None) if convert_result else None
    disabled_reason = "" if getattr(tool, "enabled", True) else "it is disabled"
    declaration = ToolDeclaration(
        unavailable_reason=_AUTH_REASON if getattr(tool, "auth", None) else disabled_reason,
        title=getattr(tool, "title", None),
        annotations=annotations,
        output_schema=output_schema,
    )
    build_content = partial(_build_structured_content, convert_result) if convert_result and output_schema else None
    return Registration(list_targets(tool), declaration, build_content)


def _build_structured_content(convert_result: Callable[[object], Any], result: object) -> Any:
    converted = convert_result(result)
    # Version 1 of the SDK returns the content and the structured content as a pair.
    return converted[1] if isinstance(converted, tuple) else getattr(converted, "structured_content", None)


def _list_hidden_tools(server: Any) -> Iterator[Registration]:
    """Apply the visibility rules and the authorization middleware of a FastMCP server, for an anonymous client."""
    rules = [transform for transform in server.transforms if type(transform).__name__ == "Visibility"]
    checks = [
        middleware.auth
        for middleware in getattr(server, "middleware", ())
        if any(base.__name__ == "AuthMiddleware" for base in type(middleware).__mro__)
    ]
    for tool in filter(_is_tool, list_reachable_instances([server]) if rules or checks else ()):
        if rules:
            yield Registration(list_targets(tool), check=partial(check_availability, _is_visible, tool, rules))
        if checks:
            yield Registration(list_targets(tool), check=partial(_check_authorization, tool, checks))


def _check_authorization(tool: Any, checks: list[Any]) -> ToolDeclaration:
    is_denied = check_availability(_is_authorized, tool, checks).unavailable_reason
    return ToolDeclaration(unavailable_reason=_AUTH_REASON if is_denied else "")


async def _is_visible(tool: Any, rules: list[Any]) -> object:
    for rule in rules:
        (tool,) = await rule.list_tools([tool])
    return sys.modules["fastmcp.server.transforms.visibility"].is_enabled(tool)


async def _is_authorized(tool: Any, checks: list[Any]) -> bool:
    library = sys.modules["fastmcp.server.middleware.authorization"]
    context = library.AuthContext(token=None, component=tool)
    return all([await library.run_auth_checks(check, context) for check in checks])
