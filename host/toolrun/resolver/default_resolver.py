"""Module-level shortcuts for `ToolResolver` methods.

There is one default resolver for each combination of `contextvars` context and working directory.
"""

import os
from collections.abc import Iterable, Mapping
from contextvars import ContextVar

from toolrun.resolver.tool_resolver import ProxyFunction, ToolResolver

# The mapping is replaced and never mutated, because a copied context refers to the same object.
_resolvers_by_directory: ContextVar[Mapping[str, ToolResolver]] = ContextVar("toolrun_resolvers")


def resolve_tool(name: str, resolver: ToolResolver | None = None) -> ProxyFunction | None:
    """Look up one tool, as `ToolResolver.resolve` does.

    Args:
        name: The tool name.
        resolver: The resolver to use instead of the default one.

    Returns:
        A proxy function, or a proxy class for a tool class. None if the tool does not exist or cannot be read.
    """
    return (resolver or _get_default_resolver()).resolve(name)


def resolve_many(names: Iterable[str], resolver: ToolResolver | None = None) -> list[ProxyFunction]:
    """Look up several tools, as `ToolResolver.resolve_many` does.

    Args:
        names: The tool names. An unknown name is logged and omitted.
        resolver: The resolver to use instead of the default one.

    Returns:
        The proxy functions, in the order of `names`.
    """
    return (resolver or _get_default_resolver()).resolve_many(names)


def list_available(resolver: ToolResolver | None = None) -> dict[str, str]:
    """List the available tools, as `ToolResolver.list_available` does.

    Args:
        resolver: The resolver to use instead of the default one.

    Returns:
        The first line of each tool's description, by tool name.
    """
    return (resolver or _get_default_resolver()).list_available()


def reset_default_resolver() -> None:
    """Discard the default resolvers of the current context. Proxy functions that they returned remain valid."""
    _resolvers_by_directory.set({})


def _get_default_resolver() -> ToolResolver:
    resolvers, working_directory = _resolvers_by_directory.get({}), os.getcwd()
    if working_directory not in resolvers:
        resolvers = {**resolvers, working_directory: ToolResolver()}
        _resolvers_by_directory.set(resolvers)
    return resolvers[working_directory]
