"""Support for tools that were written for other agent frameworks.

The host uses a `FrameworkAdapter` to find tools in source code, and the worker uses it to call them. No module here
imports the framework that it supports.

- `adapter`: the `FrameworkAdapter` type.
- `unwrapping`: builds a `LoadedTool` from a function, a class or a framework's tool object.
- `injection`: parameters whose values a framework supplies.
- `placeholder_context`: the substitute for a framework's context object.
- `members`: finds a tool in a class, a toolset or a wrapper object of an unknown library.
- `argument_wrappers`: wrappers that pass arguments in the form that a framework uses.
- `declared_tool`: adds declarations and result types to a loaded function.
- `declarations`, `mcp_registrations`: whether a tool needs approval or is unavailable, and the fields of an MCP tool.
- `results`: converts a framework's result types for a model.
- The keys of `_PACKAGES_BY_ADAPTER_MODULE`: one adapter each.

To support another framework, add a module that defines `ADAPTER`, and list it in `_PACKAGES_BY_ADAPTER_MODULE`.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolrun_worker.frameworks.adapter import FrameworkAdapter

# The packages that each adapter module handles, with at most one dot. `langchain` also matches `langchain_*`.
_PACKAGES_BY_ADAPTER_MODULE = {
    "agent_framework": ("agent_framework",),
    "agno": ("agno",),
    "claude_agent_sdk": ("claude_agent_sdk",),
    "crewai": ("crewai",),
    "google_adk": ("google.adk",),
    "langchain": ("langchain", "langgraph"),
    # `workflows` alone is also a common name for a project module.
    "llama_index": ("llama_index", "workflows.context", "workflows.Context"),
    "lyzr": ("lyzr",),
    "mcp": ("mcp", "fastmcp"),
    "open_webui": ("open_webui",),
    "openai_agents": ("agents",),
    "praisonai": ("praisonai", "praisonaiagents"),
    "pydantic_ai": ("pydantic_ai",),
    "smolagents": ("smolagents",),
    "strands": ("strands",),
}
_ADAPTER_MODULES_BY_PACKAGE = {
    package: module_name for module_name, packages in _PACKAGES_BY_ADAPTER_MODULE.items() for package in packages
}
# The methods that can run a tool class, in order of precedence.
RUN_METHOD_NAMES = ("_run", "run", "forward", "_arun", "run_async", "acall")


def find_framework_adapter(dotted_name: str) -> FrameworkAdapter | None:
    """Return the adapter for the framework that contains the module or member `dotted_name`, or None."""
    package, _, remainder = dotted_name.partition(".")
    module_name = (
        _ADAPTER_MODULES_BY_PACKAGE.get(package)
        or _ADAPTER_MODULES_BY_PACKAGE.get(package.partition("_")[0])
        or _ADAPTER_MODULES_BY_PACKAGE.get(f"{package}.{remainder.partition('.')[0]}")
    )
    return import_module(f"{__name__}.{module_name}").ADAPTER if module_name else None


def find_class_adapter(cls: type) -> FrameworkAdapter | None:
    """Return the adapter for the framework that defines `cls` or one of its base classes, or None."""
    return _find_cached_class_adapter(cls)


@lru_cache(maxsize=512)
def _find_cached_class_adapter(cls: type) -> FrameworkAdapter | None:
    return next(filter(None, (find_framework_adapter(str(base.__module__)) for base in cls.__mro__)), None)


def is_any_framework_imported() -> bool:
    """Return whether this process has imported a supported framework."""
    return any(package in sys.modules for package in (*_ADAPTER_MODULES_BY_PACKAGE, "langchain_core"))
